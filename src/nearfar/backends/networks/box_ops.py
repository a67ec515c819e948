"""Box geometry on tensors whose last axis is x1, y1, x2, y2. The other axes broadcast."""

import torch
from torch import Tensor

_EPSILON = 1e-6


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    intersection, union = _compute_intersection_and_union(a, b)
    return intersection / union


def compute_giou(a: Tensor, b: Tensor) -> Tensor:
    """IoU minus the empty fraction of the enclosing box, which has a gradient without overlap."""
    intersection, union = _compute_intersection_and_union(a, b)
    enclosing = torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])
    return intersection / union + union / (enclosing[..., 0] * enclosing[..., 1] + _EPSILON) - 1


def contains_points(boxes: Tensor, points: Tensor) -> Tensor:
    """(T, N) whether each of (T, 4) boxes contains each of (N, 2) points."""
    left, top, right, bottom = boxes[:, None].unbind(-1)
    x, y = points.unbind(-1)
    return (x >= left) & (x <= right) & (y >= top) & (y <= bottom)


def _compute_intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    left_a, top_a, right_a, bottom_a = a.unbind(-1)
    left_b, top_b, right_b, bottom_b = b.unbind(-1)
    width = torch.minimum(right_a, right_b) - torch.maximum(left_a, left_b)
    height = torch.minimum(bottom_a, bottom_b) - torch.maximum(top_a, top_b)
    intersection = width.relu() * height.relu()
    area_a = (right_a - left_a) * (bottom_a - top_a)
    area_b = (right_b - left_b) * (bottom_b - top_b)
    return intersection, area_a + _EPSILON + area_b - intersection
