"""Matching detections to ground truth boxes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfar.core.annotations import ANY_CLASS
from nearfar.core.boxes import FloatArray, compute_ioa, compute_iou
from nearfar.core.scene import Scene

MIN_IOU = 0.5
UNMATCHED = -1
_MIN_IGNORED_FRACTION = 0.5


def get_scores(detections: Scene) -> FloatArray:
    """Return the scores, with 1 for a detection that has none."""
    return np.nan_to_num(detections.scores, nan=1.0)


def match_boxes(
    detections: Scene, ground_truth: FloatArray, allowed: NDArray[np.bool_] | bool = True
) -> NDArray[np.intp]:
    """Return the index of each detection's ground truth box, or `UNMATCHED`.

    By descending score, a detection takes the unmatched `allowed` box with the highest IoU.
    """
    matches = np.full(len(detections), UNMATCHED)
    if not len(ground_truth):
        return matches
    overlaps = compute_iou(detections.boxes, ground_truth) * allowed
    max_iou = overlaps.max(axis=1)
    # Ties go to the higher IoU, so that the result does not depend on the input order.
    ranking = np.lexsort((-max_iou, -get_scores(detections)))
    for row in ranking[max_iou[ranking] >= MIN_IOU]:
        column = overlaps[row].argmax()
        if overlaps[row, column] >= MIN_IOU:
            matches[row], overlaps[:, column] = column, 0
    return matches


def find_ignored(detections: Scene, ignored: Scene | None) -> NDArray[np.bool_]:
    """Return which detections lie half inside an ignore region for their class."""
    if ignored is None:
        return np.zeros(len(detections), dtype=bool)
    applies = (ignored.labels == ANY_CLASS) | (detections.labels[:, None] == ignored.labels)
    is_inside = compute_ioa(detections.boxes, ignored.boxes) >= _MIN_IGNORED_FRACTION
    return (is_inside & applies).any(axis=1)


def safe_divide(numerator: Any, denominator: Any) -> float | None:
    """Return the ratio, or None and not 0 if there was nothing to count."""
    return float(numerator / denominator) if denominator else None
