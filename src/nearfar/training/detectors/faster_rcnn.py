"""Trains a Faster R-CNN from its recipe, and writes the model directory."""

from collections.abc import Sequence
from typing import Literal

import torch

from nearfar.backends import model_directory
from nearfar.backends.networks.faster_rcnn.losses import compute_losses
from nearfar.backends.networks.faster_rcnn.network import (
    FasterRcnn,
    FasterRcnnConfig,
    FasterRcnnModule,
)
from nearfar.backends.networks.semantic import fuse_classifier
from nearfar.backends.networks.weights import save_weights
from nearfar.training.data import DataPath, TrainingData, load_training_data
from nearfar.training.detection_recipe import DetectionRecipe
from nearfar.training.detectors.objective import fit_detector
from nearfar.training.loop import Run


class FasterRcnnRecipe(DetectionRecipe):
    kind: Literal["faster_rcnn"]
    network: FasterRcnnConfig = FasterRcnnConfig()
    pretrained: bool = True


def train_faster_rcnn(recipe: FasterRcnnRecipe, paths: Sequence[DataPath], run: Run) -> None:
    network, data = fit_faster_rcnn(recipe, paths, run)
    if network is not None:
        from nearfar.training.detectors.export import export_detector  # ONNX is slow to import

        save_weights(network.cpu(), run.directory / model_directory.WEIGHTS)
        architecture = recipe.network.model_dump(mode="json")
        detector = FasterRcnnModule(network, recipe.enlargement_ratio)
        export_detector(detector, architecture, [model_directory.WEIGHTS], data, run)


def fit_faster_rcnn(
    recipe: FasterRcnnRecipe, paths: Sequence[DataPath], run: Run
) -> tuple[FasterRcnn | None, TrainingData]:
    data = load_training_data(recipe, paths)
    class_count, has_enlarged = len(data.classes), recipe.context.local is not None
    torch.manual_seed(recipe.schedule.seed)
    network = FasterRcnn(
        recipe.network, class_count * (1 + has_enlarged), pretrained=recipe.pretrained
    )
    if data.graph:
        classifier = network.roi_heads.box_predictor.cls_score
        fuse_classifier(classifier, data.graph, class_count, first=1, has_enlarged=has_enlarged)
    return fit_detector(network, compute_losses, data, run), data
