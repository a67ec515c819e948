"""A user's YOLO, from the ONNX file that Ultralytics or YOLOv5 exported."""

import ast
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nearfar.backends.openvino_engine import Engine
from nearfar.core import boxes
from nearfar.core.errors import UsageError
from nearfar.core.scene import Scene
from nearfar.detectors.base import MIN_SCORE, Detector, build_candidates, convert_cxcywh
from nearfar.formats.media.images import Frame

# The values that YOLO is trained and validated with.
_PADDING_GRAY = 114
_NMS_IOU = 0.7
_MAX_DETECTIONS = 300
_TASKS_WITH_BOXES = ("detect", "segment", "pose")


class YoloDetector(Detector):
    """Only the boxes of a segmentation or pose model are used."""

    threshold = 0.25

    def __init__(self, path: Path, *, threads: int | None = None):
        self._path = path
        self._engine = Engine(path, threads=threads)
        shape, self._metadata = self._engine.read_metadata()
        if "classes" in self._metadata and "names" not in self._metadata:
            raise UsageError(
                f"{path} is not a YOLO. If nearfar exported it, it is for other runtimes: "
                "pass the model's name or directory"
            )
        names = self._parse_metadata("names")
        names = dict(enumerate(names)) if isinstance(names, list) else names
        if not isinstance(names, dict) or set(names) != set(range(len(names))) or len(shape) != 4:
            raise UsageError(
                f"{path} does not name its classes, as a YOLO export does: "
                "make it with `yolo export model=best.pt format=onnx`"
            )
        self._validate_network(batch=shape[0])
        self.classes = tuple(str(names[index]) for index in range(len(names)))
        self._labels = np.array(self.classes, dtype=object)
        self._is_grayscale = shape[1] == 1
        rows, columns = self._parse_metadata("imgsz") or (640, 640)
        self._input_size = (shape[3] or columns, shape[2] or rows)
        # A network with dynamic shapes is padded to its stride, and not to the full square.
        self._stride = None if shape[2] and shape[3] else self._parse_metadata("stride") or 32
        self.pixels = math.prod(self._input_size)

    def detect(self, frame: Frame) -> Scene:
        pixels, offset, scale = self._letterbox_frame(frame)
        output = next(iter(self._engine(pixels).values()))[0]
        corners, scores, classes = self._decode_output(output)
        corners = (corners - np.tile(offset, 2)) / np.tile(scale, 2)
        return build_candidates(frame, corners, self._labels[classes], scores)

    def _letterbox_frame(
        self, frame: Frame
    ) -> tuple[NDArray[np.float32], NDArray[Any], NDArray[Any]]:
        """Return the (1, C, H, W) input, and the offset and scale of the image within it."""
        image_size, canvas_size = np.array([frame.width, frame.height]), np.array(self._input_size)
        resized_size = np.maximum(
            (image_size * (canvas_size / image_size).min()).round().astype(int), 1
        )
        if self._stride:
            canvas_size = resized_size + (canvas_size - resized_size) % self._stride
        offset = (canvas_size - resized_size) // 2
        image, size = Image.fromarray(frame.rgb), tuple(resized_size.tolist())
        if image.size != size:
            # Unlike `resize`, this does not smooth first, and neither does YOLO's training.
            extent = (0, 0, *image.size)
            image = image.transform(size, Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR)
        canvas = Image.new("RGB", tuple(canvas_size.tolist()), (_PADDING_GRAY,) * 3)
        canvas.paste(image, tuple(offset.tolist()))
        planes = np.asarray(canvas.convert("L") if self._is_grayscale else canvas)
        planes = np.atleast_3d(planes).transpose(2, 0, 1)
        return (
            np.divide(planes, 255, dtype=np.float32, order="C")[None],
            offset,
            resized_size / image_size,
        )

    def _decode_output(
        self, output: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Return corners in input pixels, scores and class ids, after NMS."""
        class_count, export_args = len(self.classes), self._parse_metadata("args") or {}
        if output.ndim != 2:
            raise self._build_output_error(output)
        if "task" not in self._metadata and output.shape[1] == 5 + class_count:
            class_scores = output[:, 5:] * output[:, 4:5]  # YOLOv5 has an objectness score.
        elif output.shape[1] == 6 or self._parse_metadata("end2end") or export_args.get("nms"):
            return output[:, :4], output[:, 4], output[:, 5].astype(int)
        elif 4 + class_count <= len(output) and (
            "task" in self._metadata or len(output) == 4 + class_count
        ):
            output = output.T
            class_scores = output[:, 4 : 4 + class_count]
        else:
            raise self._build_output_error(output)
        scores = class_scores.max(axis=1)
        rows = np.flatnonzero(scores >= MIN_SCORE)
        corners, classes = convert_cxcywh(output[rows]), class_scores[rows].argmax(axis=1)
        keep = _apply_nms(corners, scores[rows], classes)
        return corners[keep], scores[rows][keep], classes[keep]

    def _parse_metadata(self, key: str) -> Any:
        """Return a metadata value, which the exporter writes as a Python literal."""
        try:
            return ast.literal_eval(self._metadata.get(key, "None"))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise UsageError(f"{self._path}: {key!r} in its metadata cannot be read") from None

    def _validate_network(self, batch: int | None) -> None:
        task = self._metadata.get("task", "detect")
        if task not in _TASKS_WITH_BOXES:
            raise UsageError(
                f"{self._path} is a YOLO for {task!r}, which predicts no upright boxes"
            )
        if "rtdetr" in str(self._metadata.get("head") or self._metadata.get("description")).lower():
            raise UsageError(f"{self._path} is an RT-DETR: pass its transformers directory instead")
        if batch not in (1, None):
            raise UsageError(f"{self._path} has a batch size of {batch}: export it with batch=1")

    def _build_output_error(self, output: NDArray[Any]) -> UsageError:
        return UsageError(
            f"{self._path}: an output of shape {output.shape} is not that of a YOLO with "
            f"{len(self.classes)} classes"
        )


def _apply_nms(
    corners: boxes.FloatArray, scores: NDArray[Any], classes: NDArray[Any]
) -> NDArray[np.intp]:
    """Return the indices that class-wise non-maximum suppression (NMS) keeps."""
    keep: list[int] = []
    remaining = np.argsort(-scores, kind="stable")
    while len(remaining) and len(keep) < _MAX_DETECTIONS:
        best, rest = remaining[0], remaining[1:]
        keep.append(best)
        overlap = boxes.compute_iou(corners[best, None], corners[rest])[0]
        remaining = rest[(overlap <= _NMS_IOU) | (classes[rest] != classes[best])]
    return np.array(keep, dtype=np.intp)
