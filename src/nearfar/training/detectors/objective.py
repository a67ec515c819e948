"""Trains a detector that can predict two boxes for one object: Faster R-CNN or DETR."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from nearfar.backends.networks.semantic import fold_fusion
from nearfar.backends.networks.targets import Targets
from nearfar.core import boxes as geometry
from nearfar.core.local_context import LocalContext
from nearfar.training.batches import MosaicBatch, augment_batch, collate_mosaics
from nearfar.training.data import TrainingData
from nearfar.training.loop import Run, fit_network
from nearfar.training.mosaic import MosaicSample
from nearfar.training.sample_targets import SampleTargets, concatenate_targets

Network = TypeVar("Network", bound=nn.Module)
LossFunction = Callable[[Any, Tensor, Targets], dict[str, Tensor]]


class DetectorObjective(nn.Module):
    def __init__(self, network: nn.Module, compute_losses: LossFunction):
        super().__init__()
        self.network, self._compute_losses = network, compute_losses

    def forward(self, batch: MosaicBatch) -> dict[str, Tensor]:
        return self._compute_losses(self.network, augment_batch(batch), batch.targets)


def fit_detector(
    network: Network, compute_losses: LossFunction, data: TrainingData, run: Run
) -> Network | None:
    """Return the trained network with semantic fusion folded in; None in all but one process."""
    recipe = data.recipe
    collate: Callable[[list[MosaicSample]], MosaicBatch] = collate_mosaics
    if local := recipe.context.local:
        collate = partial(_collate_with_enlarged_boxes, local, data.classes, recipe.pixels)
    objective = DetectorObjective(network, compute_losses)
    trained = fit_network(objective, data.build_mosaics({}), collate, recipe.schedule, run)
    if trained is None:
        return None
    fold_fusion(trained.network)
    return trained.network  # type: ignore[return-value]


def add_enlarged_boxes(
    targets: SampleTargets, local: LocalContext, classes: Sequence[str], pixels: int
) -> SampleTargets:
    """Apply the paper's LCR: each small box of class `c` gains an enlarged copy of class `C + c`.

    Size is measured after scaling, which is all that the network can observe. A copy may extend
    beyond the canvas, so that shrinking it is exact.
    """
    is_small = geometry.box_areas(targets.boxes) < local.get_small_area(pixels)
    small = targets.select_objects(is_small & local.applies_to(classes)[targets.classes])
    enlarged = small.drop_ignore_regions()._replace(
        boxes=local.enlarge_boxes(small.boxes),
        classes=small.classes + len(classes),
        pairs=small.pairs[:0],
    )
    return concatenate_targets([targets, enlarged])


def _collate_with_enlarged_boxes(
    local: LocalContext, classes: Sequence[str], pixels: int, samples: list[MosaicSample]
) -> MosaicBatch:
    enlarge = partial(add_enlarged_boxes, local=local, classes=classes, pixels=pixels)
    return collate_mosaics([sample._replace(targets=enlarge(sample.targets)) for sample in samples])
