"""Runs a transformers detector that `export.py` wrote, without PyTorch.

The export has two files. The body does nearly all the computation, in bfloat16 where the processor
supports it. The head regresses the boxes, which needs float32.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nearfar.backends.openvino_engine import Engine
from nearfar.core.activations import sigmoid
from nearfar.core.config import Settings
from nearfar.core.scene import Scene
from nearfar.detectors.base import Detector, build_candidates, convert_cxcywh
from nearfar.formats.media.images import Frame

BODY_FILE = "body.onnx"
HEAD_FILE = "head.onnx"
# A softmax over each query's classes also gives high scores to duplicates and false positives.
SOFTMAX_THRESHOLD, SIGMOID_THRESHOLD = 0.9, 0.4


class ProcessorConfig(Settings):
    """The preprocessing and postprocessing of the model's image processor."""

    names: tuple[str, ...]
    """The label of each class id, or "" for an unused id."""
    size: dict[str, int]
    """`height` and `width`, or `shortest_edge` and `longest_edge`."""
    resample: int
    top_k: int | None
    """The number of (box, class) pairs to keep, if each class has its own sigmoid score.
    None for a softmax, whose last class is the background."""

    def resize_frame(self, frame: Frame) -> NDArray[np.uint8]:
        """Return the network's (1, H, W, 3) input."""
        image = Image.fromarray(frame.rgb)
        return np.array(image.resize(self._compute_input_size(frame), self.resample))[None]

    def decode_outputs(self, frame: Frame, logits: NDArray[Any], boxes: NDArray[Any]) -> Scene:
        """Return the scene for (queries, classes) logits and (queries, 4) normalized boxes."""
        if self.top_k is None:
            exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
            scores = (exponentials / exponentials.sum(axis=1, keepdims=True))[:, :-1]
            queries, class_ids = np.arange(len(scores)), scores.argmax(axis=1)
        else:
            scores = sigmoid(logits)
            indices = np.argsort(-logits, axis=None, kind="stable")[: self.top_k]
            queries, class_ids = np.divmod(indices, logits.shape[1])
        corners = convert_cxcywh(boxes[queries]) * np.tile([frame.width, frame.height], 2)
        labels = np.array(self.names, dtype=object)[class_ids]
        return build_candidates(frame, corners, labels, scores[queries, class_ids])

    def _compute_input_size(self, frame: Frame) -> tuple[int, int]:
        if "width" in self.size:
            return self.size["width"], self.size["height"]
        short, long = sorted((frame.width, frame.height))
        target = min(self.size["shortest_edge"], self.size["longest_edge"] * short / long)
        if round(target) != short:
            short, long = max(round(target), 1), int(target * long / short)
        return (long, short) if frame.width > frame.height else (short, long)


def list_classes(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the unique, non-empty `names`."""
    return tuple(dict.fromkeys(filter(None, names)))


class ExportedDetr(Detector):
    """With `verifying`, everything runs in float32 and the compilation is not cached."""

    def __init__(
        self,
        directory: Path,
        config: ProcessorConfig,
        *,
        threads: int | None = None,
        verifying: bool = False,
    ):
        self._config = config
        create_engine = partial(Engine, threads=threads, any_shape=True, cached=not verifying)
        self._body = create_engine(directory / BODY_FILE, allow_bfloat16=not verifying)
        self._head = create_engine(directory / HEAD_FILE)
        self.classes = list_classes(config.names)
        self.threshold = SOFTMAX_THRESHOLD if config.top_k is None else SIGMOID_THRESHOLD
        self.pixels = int(np.prod(list(config.size.values())))

    def detect(self, frame: Frame) -> Scene:
        outputs = self.run_network(self._config.resize_frame(frame))
        return self._config.decode_outputs(frame, *outputs)

    def run_network(self, pixels: NDArray[np.uint8]) -> tuple[NDArray[Any], NDArray[Any]]:
        logits, boxes = self._head(pixels, *self._body(pixels).values()).values()
        return logits[0], boxes[0]
