"""`nearfar.load`: from a model's name or path to a `Predictor`."""

from pathlib import Path

from nearfar.backends import model_directory
from nearfar.backends.hub import download
from nearfar.backends.manifests import DetectorManifest, KeypointManifest
from nearfar.backends.openvino_engine import Engine
from nearfar.core.errors import UsageError, suggest_name
from nearfar.core.optional_dependencies import require_extra
from nearfar.detectors.base import Detector, Network
from nearfar.detectors.hub.loading import load_hub_detector
from nearfar.detectors.keypoint import KeypointDetector
from nearfar.detectors.onnx_detector import OnnxDetector
from nearfar.detectors.yolo import YoloDetector
from nearfar.ordering.depth_sources import load_depth_source
from nearfar.ordering.orderer import load_orderer
from nearfar.pipeline.predictor import Predictor

DEFAULT_MODEL = "street"
GENERAL = "facebook/detr-resnet-50"
_MODEL_NAMES = tuple(dict.fromkeys((DEFAULT_MODEL, "street", "general")))


def load(
    model: str | Path = DEFAULT_MODEL,
    *,
    device: str = "cpu",
    threads: int | None = None,
    orderer: str | Path | None = None,
    depth_maps: str | Path | None = None,
    depth_model: str | Path | None = None,
    depth_kind: str | None = None,
    depth_scale: float | None = None,
    depth_method: str | None = None,
) -> Predictor:
    """Load a model, which detects objects and orders them by depth.

    Args:
        model: The name of a bundled model, `general`, a directory that `nearfar train` wrote, a
            transformers detector by hub id or directory, or a YOLO exported to ONNX.
        device: "cpu", "cuda" or "cuda:N".
        threads: The number of CPU threads. By default, every core.
        orderer: Order the boxes with this orderer, in place of the model's own order.
        depth_maps: Order them by the depth maps in this directory, named like the images.
        depth_model: Order them by the depth maps of this transformers model.
        depth_kind: As in `nearfar.order`.
        depth_scale: As in `nearfar.order`.
        depth_method: As in `nearfar.order`.

    Returns:
        A predictor, with the methods `predict`, `predict_many` and `predict_video`.

    Raises:
        UsageError: If the model cannot be found or loaded, or the options conflict.

    Example:
        >>> "person" in load("street").classes
        True
    """
    depth_source = load_depth_source(
        depth_maps=depth_maps,
        depth_model=depth_model,
        depth_kind=depth_kind,
        depth_scale=depth_scale,
        depth_method=depth_method,
        device=device,
        threads=threads,
    )
    return Predictor(
        orderer=None if orderer is None else load_orderer(orderer),
        detector=load_detector(model, device, threads),
        depth_source=depth_source,
    )


def load_detector(model: str | Path, device: str = "cpu", threads: int | None = None) -> Detector:
    """Load only the detect stage of a model. The arguments are those of `load`."""
    if directory := model_directory.find_model(model):
        return _load_model_directory(directory, device, threads)
    if model == "general" or download.is_hub_model(model):
        name = GENERAL if model == "general" else model
        return load_hub_detector(name, device=device, threads=threads)
    path = Path(model)
    if path.suffix.lower() == ".onnx" and path.is_file():
        if device not in ("cpu", "auto"):
            raise UsageError(f"an ONNX file runs on the CPU, not on `device={device!r}`")
        return YoloDetector(path, threads=threads)
    if path.suffix.lower() in (".pt", ".pth"):
        raise UsageError(
            f"{path} is a pickle, which nearfar never opens: export a YOLO with "
            f"`yolo export model={path.name} format=onnx`, and pass the .onnx file"
        )
    if (path / model_directory.WEIGHTS).is_file() or (path / model_directory.NETWORK).is_file():
        raise UsageError(
            f"{path} is corrupt, or still in training: {model_directory.MANIFEST} is missing"
        )
    is_bare_name = str(model).isidentifier() and not path.exists()
    raise UsageError(
        f"no model {str(model)!r}: pass {', '.join(_MODEL_NAMES)}, a hub id, a YOLO's .onnx file, "
        f"or a directory with {model_directory.MANIFEST} or {download.CONFIG}"
        + (suggest_name(str(model), _MODEL_NAMES) if is_bare_name else "")
    )


def _load_model_directory(directory: Path, device: str, threads: int | None) -> Detector:
    kind = model_directory.read_model_type(directory)
    if kind == "keypoint":
        keypoint = model_directory.read_manifest(directory, KeypointManifest)
        return KeypointDetector(keypoint, _load_network(directory, keypoint, device, threads))
    if kind in ("faster_rcnn", "detr"):
        manifest = model_directory.read_manifest(directory, DetectorManifest)
        return OnnxDetector(manifest, _load_network(directory, manifest, device, threads))
    raise UsageError(f"{directory} holds a model of kind {kind!r}, which does not find objects")


def _load_network(
    directory: Path, manifest: KeypointManifest | DetectorManifest, device: str, threads: int | None
) -> Network:
    """Return the ONNX file in OpenVINO for the CPU, and the same graph in PyTorch otherwise."""
    if device == "cpu":
        path = model_directory.verify_file(directory, manifest, model_directory.NETWORK)
        return Engine(path, threads=threads, any_shape=manifest.kind == "detr")
    with require_extra("torch", f"`device={device!r}`"):
        if isinstance(manifest, KeypointManifest):
            from nearfar.backends.networks.keypoint import loading as keypoint_loading

            return keypoint_loading.load_engine(directory, manifest, device)
        from nearfar.backends.networks import loading

        return loading.load_engine(directory, manifest, device)
