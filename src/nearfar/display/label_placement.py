"""Greedy label placement: near the object, inside the image, and without overlaps."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfar.core.boxes import FloatArray, as_boxes, box_areas, compute_ioa, intersect_boxes

# Candidate offsets from the ideal position, in label widths (x) and label heights (y).
_X_OFFSETS = np.array([0, -0.25, 0.25, -0.45, 0.45, -0.8, 0.8, -1.2, 1.2])
_Y_OFFSETS = np.arange(8)
# Cost weights, relative to 1 per label height of distance between a label and its object.
_BOX_OCCLUSION_COST = 14.0
_LEADER_COST = 0.6
_CROSSING_COST = 2.5
_BOX_OVERLAP_COST = 2.5
_BELOW_COST = 1.5
_OFFSET_COST = 0.5
_LINE_OFFSET_COST = 3
_LINE_OCCLUSION_COST = 8
_MIN_LEADER_LENGTH = 0.1


class Placement(NamedTuple):
    label: list[int]
    leader: FloatArray | None
    """The (2, 2) endpoints of a leader line to the object, or None if the label touches it."""


class LabelPlacer:
    """Assigns each label in turn the free position of lowest cost."""

    def __init__(
        self, width: int, height: int, boxes: FloatArray, keypoints: FloatArray, gap: int
    ) -> None:
        self._size = np.array([width, height])
        self._gap = gap
        self._boxes = boxes
        self._keypoints = keypoints
        self._labels = as_boxes([])
        self._leaders = as_boxes([])

    def reserve_area(self, rectangle: list[int]) -> None:
        padded = np.add(rectangle, np.array([-1, -1, 1, 1]) * self._gap)
        self._labels = np.vstack([self._labels, padded])

    def place_near_box(
        self, box: FloatArray, size: tuple[int, int], max_cost: float
    ) -> Placement | None:
        """Place a label on the top edge of `box`, or else above or below it with a leader."""
        (left, top, right, bottom), (width, height) = box, size
        center_x, step = (left + right) / 2, height + self._gap
        # A label that fits on the box is left-aligned, and a wider one is centered.
        ideal = left if width <= right - left else center_x - width / 2
        lefts = np.append(ideal + _X_OFFSETS * width, [left, right - width])
        tops = np.append(
            top - height - _Y_OFFSETS * step, bottom + 3 * self._gap + _Y_OFFSETS * step
        )
        labels = self._build_candidates(np.tile(lefts, len(tops)), tops.repeat(len(lefts)), size)
        labels = labels[self._is_free(labels)]

        below = labels[:, 1] >= bottom
        inset = min((right - left) / 2, height / 2)
        ends_x = ((labels[:, 0] + labels[:, 2]) / 2).clip(left + inset, right - inset)
        ends = np.column_stack([np.where(below, center_x, ends_x), np.where(below, bottom, top)])
        cost = _OFFSET_COST * np.abs(labels[:, 0] - ideal) / height + _BELOW_COST * below
        return self._reserve_best(labels, ends, cost, max_cost)

    def place_on_line(
        self, points: FloatArray, size: tuple[int, int], max_cost: float
    ) -> Placement | None:
        """Place a label on the center of a polyline, or else beside it with a leader."""
        width, height = size
        count = len(points)
        point_indices, y_offsets = (
            axis.ravel()
            for axis in np.meshgrid(range(count // 4, count - count // 4), range(-5, 7))
        )
        ends = points[point_indices]
        labels = self._build_candidates(
            ends[:, 0] - width / 2, ends[:, 1] + y_offsets * (height + self._gap) - height / 2, size
        )
        # Penalize a label that hides more than half of the line.
        hidden = ((points >= labels[:, None, :2]) & (points <= labels[:, None, 2:])).all(axis=2)
        cost = _LINE_OFFSET_COST * np.abs(point_indices / (count - 1) - 0.5)
        cost += _LINE_OCCLUSION_COST * np.maximum(hidden.mean(axis=1) - 0.5, 0)
        free = self._is_free(labels)
        return self._reserve_best(labels[free], ends[free], cost[free], max_cost)

    def _build_candidates(
        self, lefts: FloatArray, tops: FloatArray, size: tuple[int, int]
    ) -> FloatArray:
        corners = np.column_stack([lefts, tops]).round().clip(0, (self._size - size).clip(0))
        return np.hstack([corners, corners + size])

    def _is_free(self, labels: FloatArray) -> NDArray[np.bool_]:
        inside = (labels[:, 2] <= self._size[0]) & (labels[:, 3] <= self._size[1])
        return inside & ~intersect_boxes(labels, self._labels).any(axis=1)

    def _reserve_best(
        self, labels: FloatArray, ends: FloatArray, cost: FloatArray, max_cost: float
    ) -> Placement | None:
        """Reserve the lowest-cost candidate. `ends` holds each candidate's leader endpoint."""
        if not len(labels):
            return None
        height = labels[0, 3] - labels[0, 1]
        inset = np.array([height / 3, 0])
        starts = ends.clip(labels[:, :2] + inset, labels[:, 2:] - inset)
        leaders = np.hstack([np.minimum(starts, ends) - 1, np.maximum(starts, ends) + 1])
        length = np.hypot(*(starts - ends).T) / height
        needs_leader = length > _MIN_LEADER_LENGTH
        crossings = (
            needs_leader * np.count_nonzero(intersect_boxes(leaders, self._labels), axis=1)
            + np.count_nonzero(intersect_boxes(labels, self._leaders), axis=1)
            + compute_ioa(self._keypoints, labels).sum(axis=0)
        )
        overlaps = intersect_boxes(labels, self._boxes)
        cost = (
            cost
            + length
            + _LEADER_COST * needs_leader
            + _CROSSING_COST * crossings
            + _BOX_OCCLUSION_COST * (overlaps / box_areas(self._boxes)).sum(axis=1)
            + _BOX_OVERLAP_COST * overlaps.max(axis=1) / box_areas(labels)
        )
        best = cost.argmin()
        if cost[best] > max_cost:
            return None
        label = labels[best].astype(int).tolist()
        self.reserve_area(label)
        if not needs_leader[best]:
            return Placement(label, None)
        self._leaders = np.vstack([self._leaders, leaders[best]])
        return Placement(label, np.array([starts[best], ends[best]]))
