"""Fine-tunes a DETR, or trains only its semantic fusion, and writes the model directory."""

import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Self

import torch
from pydantic import model_validator

from nearfar.backends.networks.detr.losses import compute_losses
from nearfar.backends.networks.detr.network import Detr, DetrModule
from nearfar.backends.networks.loading import load_detr
from nearfar.backends.networks.semantic import fuse_projection
from nearfar.core.class_names import ClassMapper
from nearfar.training.data import DataPath, TrainingData, load_training_data
from nearfar.training.detection_recipe import DetectionRecipe
from nearfar.training.detectors.objective import fit_detector
from nearfar.training.loop import Run


class DetrRecipe(DetectionRecipe):
    kind: Literal["detr"]
    model: str = "facebook/detr-resnet-50"
    """The hub id or directory of the DETR to start from."""
    frozen: bool = False
    """Train semantic fusion alone. The model keeps its weights and its classes."""

    @model_validator(mode="after")
    def _validate_frozen(self) -> Self:
        if self.frozen and not self.context.semantic:
            raise ValueError("a frozen DETR learns only semantic fusion: add context.semantic")
        if self.frozen and (self.context.local or self.classes):
            raise ValueError("a frozen DETR cannot learn context.local or other classes")
        return self


def train_detr(recipe: DetrRecipe, paths: Sequence[DataPath], run: Run) -> None:
    network, data = fit_detr(recipe, paths, run)
    if network is not None:
        from nearfar.training.detectors.export import export_detector  # ONNX is slow to import

        files = _save_detr(network.cpu(), recipe.pixels, run.directory)
        # OpenVINO fuses plain attention, but not the guards that PyTorch adds to its own.
        network.detr.set_attn_implementation("eager")
        detector = DetrModule(network, recipe.enlargement_ratio)
        export_detector(detector, {}, files, data, run)


def fit_detr(
    recipe: DetrRecipe, paths: Sequence[DataPath], run: Run
) -> tuple[Detr | None, TrainingData]:
    network, data = initialize_detr(recipe, paths)
    if recipe.frozen:
        network.freeze_layers()
    if data.graph:
        fuse_projection(network.detr.model.input_projection, data.graph)
    return fit_detector(network, compute_losses, data, run), data


def initialize_detr(recipe: DetrRecipe, paths: Sequence[DataPath]) -> tuple[Detr, TrainingData]:
    """Return the pretrained network with a classifier for the data's classes, and the data."""
    network, known = load_detr(recipe.model)
    data = load_training_data(recipe, paths, tuple(filter(None, known)) if recipe.frozen else ())
    enlarged = [f"{name} (grown)" for name in data.classes if recipe.context.local]
    classes, names = [*data.classes, *enlarged], ClassMapper(known)
    rows = {
        index: known.index(names[name])
        for index, name in enumerate(classes)
        if names[name] in known
    }
    torch.manual_seed(recipe.schedule.seed)
    network.replace_classifier(classes, rows)
    return network, data


def _save_detr(network: Detr, pixels: int, output_directory: Path) -> list[str]:
    """Save in transformers' format, with a size that gives a 4:3 image the training area."""
    from nearfar.backends.hub.pretrained import suppress_logs

    short_side = round(math.sqrt(pixels * 3 / 4))
    processor = type(network.processor).from_dict(
        network.processor.to_dict()
        | {"size": {"shortest_edge": short_side, "longest_edge": 2 * short_side}}
    )
    with TemporaryDirectory(dir=output_directory) as temporary_directory, suppress_logs():
        network.detr.save_pretrained(temporary_directory)
        processor.save_pretrained(temporary_directory)
        return [
            path.replace(output_directory / path.name).name
            for path in sorted(Path(temporary_directory).iterdir())
        ]
