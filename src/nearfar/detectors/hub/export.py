"""Exports a transformers detector for `exported_detr.py`, and verifies the export."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from nearfar.backends.hub.onnx_export import ExportError, Uint8Network, export_body_and_head
from nearfar.detectors.hub.exported_detr import BODY_FILE, HEAD_FILE, ExportedDetr, ProcessorConfig
from nearfar.detectors.hub.torch_detector import TorchDetector
from nearfar.formats.media.images import Frame

_SUPPORTED_SIZE_KEYS = ({"height", "width"}, {"shortest_edge", "longest_edge"})
# The largest mean absolute error of each compared quantity.
_TOLERANCES = {"input": 0.02, "logits": 0.02, "raw boxes": 0.002, "scores": 1e-4, "boxes": 0.1}


def export_detector(detector: TorchDetector, directory: Path) -> ProcessorConfig:
    """Write the body and the head into `directory`, or raise if their outputs would differ."""
    model = detector.model
    network = Uint8Network(model.network, model.processor).eval()
    frames = [_create_test_frame(*size) for size in ((331, 500), (1242, 375), (640, 480))]
    config = _extract_processor_config(detector, frames[0])
    inputs = [config.resize_frame(frame) for frame in frames]
    for frame, pixels in zip(frames, inputs, strict=True):
        expected = model.preprocess_frame(frame)["pixel_values"].numpy()
        _verify_close("input", network.normalize_array(pixels), expected)
    with TemporaryDirectory(dir=directory) as temporary:
        paths = Path(temporary, BODY_FILE), Path(temporary, HEAD_FILE)
        export_body_and_head(network, inputs[-1], *paths, dynamic="width" not in config.size)
        outputs = ExportedDetr(Path(temporary), config, verifying=True).run_network(inputs[0])
        references = network.run_array(inputs[0])
        for name, actual, expected in zip(
            ("logits", "raw boxes"), outputs, references, strict=True
        ):
            # Sorted, since models that select their queries by score may break ties differently.
            _verify_close(name, np.sort(actual, axis=0), np.sort(expected, axis=0))
        for path in paths:
            path.replace(directory / path.name)
    return config


def _extract_processor_config(detector: TorchDetector, frame: Frame) -> ProcessorConfig:
    processor, outputs = detector.model.processor, detector.model(frame)
    size = {key: value for key, value in dict(processor.size).items() if value}
    if not processor.do_resize or set(size) not in _SUPPORTED_SIZE_KEYS:
        raise ExportError(f"its processor's resize settings are not supported: size={size}")
    result = processor.post_process_object_detection(outputs, -1, [(frame.height, frame.width)])[0]
    config = ProcessorConfig(
        names=detector.names,
        size=size,
        resample=int(processor.resample),
        top_k=None if detector.uses_softmax else len(result["scores"]),
    )
    # A test frame has no objects, so the decoding is compared on random logits.
    logits = np.random.default_rng(0).standard_normal(outputs.logits.shape, dtype=np.float32)
    outputs.logits = outputs.logits.new_tensor(logits)
    actual = config.decode_outputs(frame, logits[0], outputs.pred_boxes[0].numpy())
    expected = detector.decode_outputs(frame, outputs)
    _verify_close("scores", actual.scores, expected.scores)
    _verify_close("boxes", np.sort(actual.boxes, axis=0), np.sort(expected.boxes, axis=0))
    return config


def _verify_close(name: str, actual: Any, expected: Any) -> None:
    if actual.shape != expected.shape or (
        actual.size and not np.abs(actual - expected).mean() <= _TOLERANCES[name]
    ):
        raise ExportError(f"its export differs in the {name}")


def _create_test_frame(width: int, height: int) -> Frame:
    noise = np.random.default_rng(0).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    rgb = np.asarray(Image.fromarray(noise).resize((width, height)))
    return Frame(rgb=rgb, width=width, height=height)
