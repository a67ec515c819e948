"""A model directory's Faster R-CNN or DETR in PyTorch, for GPUs."""

from pathlib import Path

from torch import nn

from nearfar.backends import model_directory
from nearfar.backends.hub.download import resolve_directory
from nearfar.backends.manifests import DetectorManifest
from nearfar.backends.networks.detr import network as detr
from nearfar.backends.networks.engine import ModuleEngine
from nearfar.backends.networks.faster_rcnn import network as faster_rcnn
from nearfar.backends.networks.nms import OUTPUTS
from nearfar.backends.networks.weights import load_weights
from nearfar.core.config import parse_settings
from nearfar.core.errors import UsageError


def load_engine(path: Path, manifest: DetectorManifest, device: str) -> ModuleEngine:
    return ModuleEngine(_load_module(path, manifest), OUTPUTS, device)


def load_detr(name: str | Path) -> tuple[detr.Detr, tuple[str, ...]]:
    """Load a DETR, and return it with the label of each class id: "" for an unused id."""
    directory = resolve_directory(name)
    from nearfar.backends.hub.pretrained import PretrainedModel

    model = PretrainedModel(str(name), directory, "ObjectDetection", device="cpu", threads=None)
    if (model_type := model.network.config.model_type) != "detr":
        raise UsageError(f"model: {name} is a {model_type}, and only DETR itself can be trained")
    return detr.Detr(model.network, model.processor), model.get_label_names()


def _load_module(path: Path, manifest: DetectorManifest) -> nn.Module:
    enlarge = manifest.local.enlarge if manifest.local else None
    if manifest.kind == "detr":
        return detr.DetrModule(load_detr(path)[0], enlarge)
    architecture = parse_settings(
        faster_rcnn.FasterRcnnConfig, manifest.architecture, f"{path} is corrupt"
    )
    network = faster_rcnn.FasterRcnn(architecture, len(manifest.classes) * (2 if enlarge else 1))
    load_weights(network, model_directory.verify_file(path, manifest, model_directory.WEIGHTS))
    return faster_rcnn.FasterRcnnModule(network, enlarge)
