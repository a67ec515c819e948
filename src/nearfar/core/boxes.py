"""Box geometry. A box is a row x1, y1, x2, y2 in pixels of the upright image."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]
_MIN_AREA = 1e-12  # Avoids a division by zero.


def as_boxes(rows: ArrayLike) -> FloatArray:
    """Return an (N, 4) array, even if `rows` is empty."""
    return np.asarray(rows, dtype=np.float64).reshape(-1, 4)


def from_xywh(rows: ArrayLike) -> FloatArray:
    boxes = as_boxes(rows)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def to_xywh(boxes: FloatArray) -> FloatArray:
    return np.hstack([boxes[:, :2], box_sizes(boxes)])


def box_sizes(boxes: FloatArray) -> FloatArray:
    """(N, 2) widths and heights."""
    return boxes[:, 2:] - boxes[:, :2]


def box_centers(boxes: FloatArray) -> FloatArray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def box_areas(boxes: FloatArray) -> FloatArray:
    return box_sizes(boxes).prod(axis=1)


def bottom_keypoints(boxes: FloatArray) -> FloatArray:
    """(N, 2) centers of the bottom edges, where objects touch the ground."""
    return np.column_stack([box_centers(boxes)[:, 0], boxes[:, 3]])


def clip_boxes(boxes: FloatArray, width: float, height: float) -> FloatArray:
    return boxes.clip(0, [width, height, width, height])


def intersect_boxes(a: FloatArray, b: FloatArray) -> FloatArray:
    """(A, B) intersection areas of each box of `a` with each box of `b`."""
    widths = np.minimum(a[:, None, 2], b[:, 2]) - np.maximum(a[:, None, 0], b[:, 0])
    heights = np.minimum(a[:, None, 3], b[:, 3]) - np.maximum(a[:, None, 1], b[:, 1])
    return np.maximum(widths, 0) * np.maximum(heights, 0)


def compute_iou(a: FloatArray, b: FloatArray) -> FloatArray:
    """(A, B) intersections over unions."""
    intersection = intersect_boxes(a, b)
    return intersection / np.maximum(box_areas(a)[:, None] + box_areas(b) - intersection, _MIN_AREA)


def compute_ioa(a: FloatArray, b: FloatArray) -> FloatArray:
    """(A, B) fraction of each box of `a` that lies inside each box of `b`."""
    return intersect_boxes(a, b) / np.maximum(box_areas(a), _MIN_AREA)[:, None]


def warp_boxes(boxes: FloatArray, matrix: FloatArray) -> FloatArray:
    """Return the axis-aligned boxes that enclose `boxes` after a 3×3 homography."""
    corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] @ matrix[:, :2].T + matrix[:, 2]
    corners = corners[..., :2] / corners[..., 2:]
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])
