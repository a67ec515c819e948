"""Trains an orderer from a recipe with `kind: orderer`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, field_validator
from safetensors.torch import save
from torch.utils.data import default_convert

from nearfar.backends import model_directory
from nearfar.core.annotations import Annotations
from nearfar.core.config import Settings
from nearfar.core.errors import UsageError
from nearfar.core.files import write_atomic
from nearfar.core.relations import Tolerance
from nearfar.formats.datasets import read_dataset
from nearfar.ordering.classes import CLASSES_FILE, ClassTable
from nearfar.ordering.network import GEOMETRY_STAGES, HEAD_COUNT
from nearfar.ordering.orderer import Orderer, OrdererManifest, load_orderer
from nearfar.training.data import DataPath
from nearfar.training.loop import Run, fit_network
from nearfar.training.orderer.class_statistics import update_class_table
from nearfar.training.orderer.objective import OrdererObjective
from nearfar.training.orderer.samples import OrdererDataset
from nearfar.training.orderer.set_network import SetModule
from nearfar.training.schedule import Schedule


class OrdererRecipe(Settings):
    kind: Literal["orderer"]
    start: str | None = "orderer"
    """The initial orderer, by name or directory. If null, `width` and `blocks` define a new one."""
    width: int = Field(64, ge=HEAD_COUNT, le=512, multiple_of=HEAD_COUNT)
    blocks: int = Field(4, gt=GEOMETRY_STAGES, le=16)
    same_depth: str = "5%"
    """The model's default tolerance, and the one assumed for pair annotations."""
    simulated: float = Field(0.25, ge=0, le=1)
    """The fraction of objects that come from simulated scenes."""
    turned: float = Field(0.25, ge=0, le=1)
    """The fraction of images that are rotated, by up to 22 degrees."""
    reframed: bool = False
    """Whether to warp the boxes of annotated pairs, so that a long run cannot memorize them."""
    stated_weight: NonNegativeFloat = 1.0
    """The loss weight of an annotated pair, relative to an object with a depth."""
    schedule: Schedule

    @field_validator("same_depth")
    @classmethod
    def _validate_tolerance(cls, text: str) -> str:
        tolerance = Tolerance.parse(text)
        if not (tolerance.unit and tolerance.value):
            raise ValueError(f"must be positive and have a unit, such as 2.5m or 5%, got {text!r}")
        return text


def train_orderer(recipe: OrdererRecipe, paths: Sequence[DataPath], run: Run) -> None:
    """Train on the depths and pairs in `paths`, and write a model directory."""
    images = [image for _, path in paths for image in _read_ordered_images(path)]
    if not images and recipe.simulated < 1:
        raise UsageError("pass `data` with depths or pairs, or set simulated: 1 in the recipe")
    initial = load_orderer(recipe.start) if recipe.start else None
    table = (
        initial.table if initial else ClassTable.from_file(Path(__file__).with_name(CLASSES_FILE))
    )
    if initial:
        table = update_class_table(table, images)
    same_depth = Tolerance.parse(recipe.same_depth)
    is_metric = recipe.simulated > 0 or any(
        image.scene.depth_m is not None and image.scene.focal_px for image in images
    )
    if same_depth.unit == "m" and not is_metric:
        raise UsageError(
            f"same_depth: {same_depth} requires depths with a focal length, which the data lacks"
        )

    torch.manual_seed(recipe.schedule.seed)
    network = _build_network(recipe, initial, table)
    objective = OrdererObjective(network, same_depth, recipe.stated_weight)
    dataset = OrdererDataset(
        images,
        table,
        simulated_fraction=recipe.simulated,
        rotated_fraction=recipe.turned,
        seed=recipe.schedule.seed,
        warp=recipe.reframed,
    )
    # The dataset returns whole batches, which `default_convert` passes through.
    if trained := fit_network(objective, dataset, default_convert, recipe.schedule, run):
        manifest = OrdererManifest(same_depth=str(same_depth), metres=is_metric)
        weights = {name: t.cpu().contiguous() for name, t in trained.network.state_dict().items()}
        write_atomic(run.directory / model_directory.WEIGHTS, save(weights))
        write_atomic(run.directory / CLASSES_FILE, table.to_csv())
        model_directory.write_manifest(
            run.directory, manifest, [model_directory.WEIGHTS, CLASSES_FILE]
        )


def _read_ordered_images(path: Path) -> list[Annotations]:
    images = [
        image
        for image in read_dataset(path, "train").images
        if (image.pairs is not None and len(image.pairs))
        or (image.scene.depth_m is not None and (image.scene.depth_m > 0).any())
    ]
    if not images:
        raise UsageError(f"{path} has neither depths nor pairs to train an orderer on")
    return images


def _build_network(recipe: OrdererRecipe, initial: Orderer | None, table: ClassTable) -> SetModule:
    counts = len(table.priors), len(table.group_names)
    if initial is None:
        return SetModule(recipe.width, recipe.blocks, *counts)
    weights = {name: torch.tensor(array) for name, array in initial.weights.items()}
    embeddings = weights["classes"]
    new_rows = embeddings[:1].expand(len(table.priors) - len(embeddings), -1)
    weights["classes"] = torch.cat([embeddings, new_rows])
    network = SetModule(embeddings.shape[1], len(weights["pair_attention"]), *counts)
    network.load_state_dict(weights)
    return network
