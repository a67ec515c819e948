"""Writes a trained Faster R-CNN's or DETR's model directory, with a fitted threshold."""

from typing import Any

from torch import nn

from nearfar.backends import model_directory
from nearfar.backends.manifests import DetectorManifest
from nearfar.backends.networks.nms import OUTPUTS
from nearfar.backends.openvino_engine import Engine
from nearfar.core.files import write_atomic
from nearfar.detectors.onnx_detector import OnnxDetector
from nearfar.training import calibration
from nearfar.training.data import TrainingData
from nearfar.training.loop import Run
from nearfar.training.onnx_export import export_to_onnx, serialize_with_metadata

_DEFAULT_THRESHOLD = 0.5
# A softmax gives higher scores than the keypoint network does.
_THRESHOLDS = [step / 20 for step in range(2, 20)]


def export_detector(
    detector: nn.Module,
    architecture: dict[str, Any],
    weight_files: list[str],
    data: TrainingData,
    run: Run,
) -> None:
    """`weight_files` must be in the run's directory already."""
    recipe, path = data.recipe, run.directory / model_directory.NETWORK
    manifest = DetectorManifest(
        kind=recipe.kind,  # type: ignore[attr-defined]
        classes=data.classes,
        architecture=architecture,
        pixels=recipe.pixels,
        threshold=_DEFAULT_THRESHOLD,
        local=recipe.context.local,
    )
    exported = export_to_onnx(detector, OUTPUTS)
    if (threshold := recipe.finish.threshold) is None:
        write_atomic(path, exported.SerializeToString())
        engine = Engine(path, threads=run.threads, cached=False)
        results = calibration.detect_holdout(OnnxDetector(manifest, engine), data)
        fitted = calibration.fit_threshold(results, recipe.finish.f_beta, _THRESHOLDS)
        threshold = fitted or _DEFAULT_THRESHOLD
    manifest = manifest.model_copy(update={"threshold": threshold})
    metadata = manifest.model_dump(include={"classes", "pixels", "threshold"})
    write_atomic(path, serialize_with_metadata(exported, metadata))
    files = [model_directory.NETWORK, *weight_files]
    model_directory.write_manifest(run.directory, manifest, files)
