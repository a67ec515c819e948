"""The depth state of all tracks within one shot of a video."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfar.core.boxes import FloatArray
from nearfar.core.scene import Scene
from nearfar.tracking import hysteresis
from nearfar.tracking.association import NEW, Association, IndexArray
from nearfar.tracking.depth_filter import DepthFilter, NoiseEstimator
from nearfar.tracking.ground import GroundEstimator
from nearfar.tracking.kalman import KalmanState

_MIN_AGE_FOR_SPEED_S = 0.25
# The relative standard deviation of a distance without `order_std`, and its minimum with one.
_DEFAULT_RELATIVE_STD, _MIN_RELATIVE_STD = 0.06, 0.002
# Ordering values without a unit: the paper's T is about a sixth of the distance.
_DISTANCE_PER_TOLERANCE = 6
_MIN_TOLERANCE = 0.1
_BORDER_MARGIN_PX = 2
_MIN_BIAS_VARIANCE_FRACTION = 0.25
_JITTER_RANGE = (0.5, 2)
# Another label replaces a track's once it has this many net detections, or more than the track's.
_MAX_LABEL_VOTES = 30
_MIN_LABEL_OFFSET = -0.9
# `times_s` and `depths` hold a track's last three observations, oldest first.
_TRACK_DTYPE = np.dtype(
    [
        *(("start_s", float), ("times_s", float, 3), ("depths", float, 3), ("label", object)),
        *(("label_votes", int), ("latest_label", object), ("label_offset", float)),
    ]
)


class TrackUpdate(NamedTuple):
    """The filtered values, with one entry per row of the scene."""

    order: FloatArray
    order_std: FloatArray
    rates: FloatArray
    """The change of `order` per second; NaN for a track that is too new."""


class TrackState:
    """One row per track, in the order of `BoxTracker`'s rows."""

    def __init__(self) -> None:
        self._tracks = np.zeros(0, _TRACK_DTYPE)
        self._depths = DepthFilter.from_measurement(np.zeros(0), np.zeros(0), 0, 0)
        self._relation_states = np.zeros((0, 0), np.int8)
        self._grounds: dict[str, GroundEstimator] = defaultdict(GroundEstimator)
        self._jitter, self._clock_s, self._median_rate = NoiseEstimator(), 0.0, 0.0

    def update(self, scene: Scene, association: Association, elapsed_s: float) -> TrackUpdate:
        self._clock_s = now = self._clock_s + elapsed_s
        matched, lost = association.matched, association.lost
        rows = np.flatnonzero(matched != NEW)
        tracks = np.zeros(len(scene), _TRACK_DTYPE)
        tracks["start_s"], tracks["times_s"] = now, np.nan
        tracks["label"] = tracks["latest_label"] = scene.labels
        tracks[rows] = self._tracks[matched[rows]]
        depths, std = self._filter_depths(scene, tracks, matched)

        # `NEW` indexes the padding, where no pair has a relation state.
        kept = np.concatenate([matched, lost])
        self._relation_states = np.pad(self._relation_states, (0, 1))[np.ix_(kept, kept)]
        self._tracks = np.concatenate([tracks, self._tracks[lost]], dtype=_TRACK_DTYPE)
        self._depths = depths.append_rows(self._depths.select_rows(lost))

        estimate = depths.average_filters()
        if len(rows):
            median_rate = depths.select_rows(rows).compute_median_rate()
            self._depths.add_ego_rate(median_rate - self._median_rate)
            self._median_rate = median_rate
        # Filtering removes the jitter, but not the bias.
        bias_variance = std**2 * max(1 - self._jitter.fraction**2, _MIN_BIAS_VARIANCE_FRACTION)
        return TrackUpdate(
            self._apply_hysteresis(scene, estimate, tracks["depths"][:, -1]),
            np.sqrt(bias_variance + estimate.variance).clip(max=std),
            np.where(now - tracks["start_s"] >= _MIN_AGE_FOR_SPEED_S, estimate.rate, np.nan),
        )

    def _filter_depths(
        self, scene: Scene, tracks: NDArray[Any], matched: IndexArray
    ) -> tuple[DepthFilter, FloatArray]:
        """Return the filters updated with `scene`, and the standard deviation of its `order`."""
        assert scene.order is not None and scene.same_depth is not None
        measured = distance = scene.order
        if not scene.same_depth.unit:
            tolerance = max(scene.same_depth.value, _MIN_TOLERANCE)
            distance = np.full(len(scene), tolerance * _DISTANCE_PER_TOLERANCE)
        median_distance = _compute_median(distance)
        order_std = distance * _DEFAULT_RELATIVE_STD if scene.order_std is None else scene.order_std
        order_std = order_std.clip(distance * _MIN_RELATIVE_STD)
        if scene.same_depth.unit:
            measured = self._correct_by_ground(replace(scene, order_std=order_std), matched == NEW)

        rows = np.flatnonzero(matched != NEW)
        idle_s = self._clock_s - tracks["times_s"][rows, -1]
        predicted = self._depths.select_rows(matched[rows]).predict(idle_s, median_distance)
        is_relabeled = _vote_labels(tracks, scene.labels)
        tracks["start_s"][is_relabeled], tracks["times_s"][is_relabeled] = self._clock_s, np.nan
        # A depth from a box depends on the class's size. While the label is not the track's, the
        # step that the flip caused is subtracted, so that it does not count as motion.
        scale = measured if scene.same_depth.unit else distance
        is_other_label = scene.labels != tracks["label"]
        is_flip = is_other_label & (scene.labels != tracks["latest_label"])
        if is_flip.any():
            expected = predicted.average_filters().value[is_flip[rows]]
            offsets = (expected - measured[is_flip]) / scale[is_flip]
            tracks["label_offset"][is_flip] = offsets.clip(_MIN_LABEL_OFFSET)
        offsets, tracks["latest_label"] = is_other_label * tracks["label_offset"], scene.labels
        measured, unfiltered = measured + offsets * scale, scene.order + offsets * distance
        for key, latest in (("times_s", self._clock_s), ("depths", unfiltered)):
            tracks[key][:, :-1], tracks[key][:, -1] = tracks[key][:, 1:], latest

        # The larger a depth's relative error, the larger the fraction of it that is jitter.
        relative_std = order_std / distance
        std = order_std * np.sqrt(relative_std / _compute_median(relative_std)).clip(*_JITTER_RANGE)
        self._jitter.update_fraction(tracks["depths"], tracks["times_s"], std)
        std *= self._jitter.fraction
        is_inlier = ~predicted.is_outlier(measured[rows], np.maximum(order_std, std)[rows])
        is_inlier &= ~is_relabeled[rows]
        updated = predicted.update(measured[rows], std[rows])
        if is_flip.any():  # The frame of a flip measures the step, and not the depth.
            flips = np.flatnonzero(is_flip[rows])
            updated = updated.replace_rows(flips, predicted.select_rows(flips))
        if is_inlier.sum() == len(scene):
            return updated, order_std
        initial = DepthFilter.from_measurement(measured, std, self._median_rate, median_distance)
        return initial.replace_rows(rows[is_inlier], updated.select_rows(is_inlier)), order_std

    def _correct_by_ground(self, scene: Scene, is_new: NDArray[np.bool_]) -> FloatArray:
        assert scene.order is not None and scene.order_std is not None
        corrected = scene.order.copy()
        is_on_ground = scene.boxes[:, 3] < scene.height - _BORDER_MARGIN_PX
        for label in set(scene.labels[is_on_ground]):
            rows = is_on_ground & (scene.labels == label)
            corrected[rows] = self._grounds[label].correct_depths(
                scene.boxes[rows] / scene.height,
                scene.order[rows],
                scene.order_std[rows],
                self._clock_s,
                int(is_new[rows].sum()),
            )
        return corrected

    def _apply_hysteresis(
        self, scene: Scene, estimate: KalmanState, measured: FloatArray
    ) -> FloatArray:
        assert scene.same_depth is not None
        tolerance, count = scene.same_depth, len(scene)
        if not count:
            return estimate.value
        # The filter's prediction can overshoot to behind the camera.
        min_order = measured / 2 if tolerance.unit else np.full(count, -np.inf)
        order = estimate.value.clip(min_order)
        is_ratio, states = tolerance.unit == "%", self._relation_states[:count, :count]
        estimate = estimate._replace(value=order)
        on_axis = estimate.to_log() if is_ratio else estimate
        adjusted = hysteresis.apply_hysteresis(on_axis, states, tolerance.limit)
        order = (np.exp(adjusted) if is_ratio else adjusted).clip(min_order)
        order = order.round(max(3, 3 - math.floor(math.log10(np.abs(order).min() or 1))))
        states[:] = hysteresis.compute_states(tolerance.to_axis(order), tolerance.limit)
        return order


def _vote_labels(tracks: NDArray[Any], labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Run a Boyer-Moore majority vote on each track's label. Return which labels changed."""
    votes = tracks["label_votes"] + np.where(labels == tracks["label"], 1, -1)
    is_relabeled: NDArray[np.bool_] = votes < 0
    tracks["label"][is_relabeled] = labels[is_relabeled]
    tracks["label_votes"] = np.minimum(np.abs(votes), _MAX_LABEL_VOTES)
    return is_relabeled


def _compute_median(values: FloatArray) -> float:
    return float(np.sort(values)[len(values) // 2]) if len(values) else 1.0
