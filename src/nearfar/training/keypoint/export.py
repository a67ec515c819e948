"""Writes a trained keypoint network's model directory: export, quantization and calibration."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nearfar.backends import model_directory
from nearfar.backends.letterbox import PAD_VALUE, letterbox_image
from nearfar.backends.manifests import KeypointManifest
from nearfar.backends.networks.keypoint.loading import build_module, load_module
from nearfar.backends.networks.keypoint.network import KeypointNetwork
from nearfar.backends.networks.weights import save_weights
from nearfar.backends.openvino_engine import Engine
from nearfar.core.annotations import Dataset
from nearfar.core.files import write_atomic
from nearfar.detectors.keypoint import KeypointDetector
from nearfar.training import calibration
from nearfar.training.data import TrainingData
from nearfar.training.keypoint.recipe import FITTED, KeypointExportConfig
from nearfar.training.loop import Run
from nearfar.training.onnx_export import export_to_onnx, quantize_model, serialize_with_metadata
from nearfar.training.source_dataset import read_sample_frames

_METADATA_KEYS = {"classes", "pixels", "metric", "same_depth", "threshold", "std_per_spread"}
_QUANTIZATION_IMAGE_COUNT = 48


def export_keypoint_model(
    network: KeypointNetwork,
    manifest: KeypointManifest,
    config: KeypointExportConfig,
    data: TrainingData,
    run: Run,
) -> None:
    network_path = run.directory / model_directory.NETWORK
    save_weights(network, run.directory / model_directory.WEIGHTS)
    if config.int8:
        network = copy.deepcopy(network)
        network.backbone.fold_normalization(PAD_VALUE)
    detector = build_module(network, manifest)
    exported = export_to_onnx(detector, detector.output_names)
    if config.int8:
        datasets = [split.training for split in data.splits]
        exported = quantize_model(exported, _sample_images(datasets, manifest.pixels))
    write_atomic(network_path, exported.SerializeToString())

    engine = Engine(network_path, threads=run.threads, cached=False)
    results = calibration.detect_holdout(KeypointDetector(manifest, engine), data)
    manifest = manifest.model_copy(update=_calibrate_model(results, manifest, config))
    metadata = manifest.model_dump(include=_METADATA_KEYS)
    write_atomic(network_path, serialize_with_metadata(exported, metadata))
    files = [model_directory.NETWORK, model_directory.WEIGHTS]
    model_directory.write_manifest(run.directory, manifest, files)


def export_float32_onnx(path: Path, manifest: KeypointManifest) -> bytes:
    detector = load_module(path, manifest)
    exported = export_to_onnx(detector, detector.output_names)
    return serialize_with_metadata(exported, manifest.model_dump(include=_METADATA_KEYS))


def _calibrate_model(
    results: Sequence[calibration.HoldoutResult],
    manifest: KeypointManifest,
    config: KeypointExportConfig,
) -> dict[str, float | str]:
    """Return the manifest's fitted values."""
    if (threshold := config.threshold) is None:
        threshold = calibration.fit_threshold(results, config.f_beta) or manifest.threshold
    fitted: dict[str, float | str] = {"threshold": threshold}
    if not manifest.has_order:
        return fitted
    images = [
        (annotations, candidates.above(threshold))
        for result in results
        for annotations, candidates in result.images
    ]
    if config.same_depth == FITTED and (tolerance := calibration.fit_tolerance(images)):
        fitted["same_depth"] = str(tolerance)
        images = [(image, replace(scene, same_depth=tolerance)) for image, scene in images]
    if manifest.metric:
        fitted["std_per_spread"] = calibration.fit_std_scale(images) or 1.0
    return fitted


def _sample_images(datasets: Sequence[Dataset], pixels: int) -> Iterator[NDArray[np.uint8]]:
    count = math.ceil(_QUANTIZATION_IMAGE_COUNT / len(datasets))
    for dataset in datasets:
        for _, frame in read_sample_frames(dataset, count, pixels):
            yield letterbox_image(frame.rgb, pixels)[0][None]
