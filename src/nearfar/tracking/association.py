"""Data association: matches a frame's boxes to tracks by predicted box, label and score."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfar.core import boxes
from nearfar.core.boxes import FloatArray
from nearfar.core.matching import get_scores
from nearfar.core.scene import Scene
from nearfar.tracking.kalman import KalmanState

MAX_OBJECTS = 1000
NEW = -1
# A box's Kalman state is (center x, center y, log width, log height). These standard deviations are
# in units of the box's size, and the rates are per second.
_MEASUREMENT_STD = np.array([0.055, 0.055, 0.14, 0.075])
_INITIAL_RATE_STD = np.array([4.0, 1.2, 0.4, 0.4])
_PROCESS_NOISE = np.array([0.15, 0.04, 0.07, 0.07])
# A fast box also accelerates fast, so one model fits a pedestrian and a passing car.
_PROCESS_NOISE_PER_RATE = 0.8
# Extrapolating a lost track's growth would soon give a box of any size.
_LOST_GROWTH_DECAY_PER_S = 0.7
# A longer frame interval counts as this long, so that the gate stays selective for a slow camera.
_MAX_INTERVAL_S = 0.5
# A lost track's timeout grows with its number of detections, so false positives expire early.
_TIMEOUT_PER_HIT_S, _MAX_TIMEOUT_S = 0.2, 1.3
# A box that never left its first position, within this many standard deviations, can be resumed
# there for longer: a parked car behind a passing bus, or an object scored near the threshold.
_STATIONARY_STDS, _STATIONARY_TIMEOUT_S = 4.0, 10.0
# Costs are twice the negative log-likelihood. A label mismatch has a finite cost, since detectors
# alternate between classes such as car and truck.
_LABEL_MISMATCH_COST = 10.0
_MAX_COST = 28.0
# These only rank the pairs inside the gate.
_NEW_TRACK_COST, _LOST_TRACK_COST, _COST_PER_SCORE_STD = 7.0, 2.5, 0.9
_SCORE_MOMENTUM = 0.8
_T_DOF = 8
_MIN_TRACKS_FOR_CUT = _MIN_TRACKS_FOR_CAMERA_MOTION = 3
_TRACK_DTYPE = np.dtype(
    [
        *(("id", int), ("external_id", object), ("label", object), ("hit_count", int)),
        *(("mean_score", float), ("idle_s", float), ("origin", float, 4), ("has_moved", bool)),
    ]
)

IndexArray = NDArray[np.intp]


class TimeStep(NamedTuple):
    """The time between two consecutive scenes of a video."""

    elapsed_s: float
    interval_count: float = 1.0
    """Above 1 where frames were omitted, as detection files do with empty ones."""


class Association(NamedTuple):
    """One frame's result. Indices refer to the previous frame's tracks."""

    ids: list[int]
    matched: IndexArray
    """Each object's track index, or `NEW`."""
    lost: IndexArray
    """The unmatched tracks that are kept. Their rows follow those of the objects."""
    is_cut: bool


class BoxTracker:
    """One row per track, with the latest frame's first. New tracks take ids from `id_counter`."""

    def __init__(self, id_counter: Iterator[int]):
        self._id_counter = id_counter
        self._tracks = np.zeros(0, _TRACK_DTYPE)
        self._states = KalmanState(*np.zeros((5, 0, 4)))
        self._visible_count = 0

    def update(
        self, scene: Scene, external_ids: NDArray[Any], step: TimeStep | None
    ) -> Association:
        """Match `scene` to the tracks, and update them. `step` is None for a new shot."""
        elapsed_s, interval_count = step or TimeStep(0.0)
        interval_s = min(elapsed_s / interval_count, _MAX_INTERVAL_S)
        previous, measured, scores = self._tracks, _encode_boxes(scene.boxes), get_scores(scene)
        # Omitted frames count as misses. Any track survives one miss.
        is_kept = self._expire_tracks(interval_s * (interval_count - 2))
        predicted, std = self._predict_states(interval_s * interval_count)
        has_external_id = np.not_equal(previous["external_id"], np.array(None))
        centers = predicted.value[:, :2]
        is_in_image = ((centers >= 0) & (centers <= (scene.width, scene.height))).all(axis=1)
        is_kept &= is_in_image | (previous["idle_s"] == 0) | has_external_id

        cost, is_in_gate = self._compute_costs(predicted, std, measured, scene.labels, scores)
        is_allowed = is_kept & (external_ids[:, None] == previous["external_id"])
        matched = _assign_tracks(cost, is_allowed & (is_in_gate | has_external_id))
        # Between a slow camera's frames, most objects may change without a cut.
        is_cut = step is None or (elapsed_s < _MAX_INTERVAL_S and self._has_few_matches(matched))
        if is_cut:
            matched[:], is_kept[:] = NEW, False
        rows = np.flatnonzero(matched != NEW)
        indices = matched[rows]
        is_kept[indices] = False
        lost = np.flatnonzero(is_kept)[:MAX_OBJECTS]

        tracks = np.zeros(len(scene), _TRACK_DTYPE)
        tracks["mean_score"], tracks["origin"] = scores, measured
        tracks[rows] = previous[indices]
        tracks["external_id"], tracks["label"], tracks["idle_s"] = external_ids, scene.labels, 0
        tracks["hit_count"] += 1
        tracks["mean_score"] += (1 - _SCORE_MOMENTUM) * (scores - tracks["mean_score"])
        for row in np.flatnonzero(matched == NEW):
            tracks["id"][row] = next(self._id_counter)
        previous["idle_s"] += interval_s * interval_count
        self._tracks = np.concatenate([tracks, previous[lost]], dtype=_TRACK_DTYPE)

        states = predicted.select_rows(indices).update(measured[rows], std[indices])
        is_displaced = (
            np.abs(states.value - tracks["origin"][rows]) > _STATIONARY_STDS * std[indices]
        )
        self._tracks["has_moved"][rows] |= is_displaced.any(axis=1)
        if len(rows) < len(scene):
            states = _initialize_states(measured, states).replace_rows(rows, states)
        self._states = states.append_rows(predicted.select_rows(lost))
        self._states.rate[len(scene) :, 2:] *= np.exp(-_LOST_GROWTH_DECAY_PER_S * interval_s)
        self._visible_count = len(scene)
        return Association(tracks["id"].tolist(), matched, lost, is_cut)

    def _expire_tracks(self, extra_s: float) -> NDArray[np.bool_]:
        """Return which tracks outlive `extra_s` more, and move dormant ones to their origin."""
        tracks = self._tracks
        idle_s = tracks["idle_s"] + extra_s
        is_active = idle_s < np.minimum(_TIMEOUT_PER_HIT_S * tracks["hit_count"], _MAX_TIMEOUT_S)
        is_dormant = ~(is_active | tracks["has_moved"]) & (idle_s < _STATIONARY_TIMEOUT_S)
        if is_dormant.any():
            value, *others = self._states
            value[is_dormant] = tracks["origin"][is_dormant]
            for array in others:
                array[is_dormant] = 0
        is_kept: NDArray[np.bool_] = is_active | is_dormant
        return is_kept

    def _predict_states(self, seconds: float) -> tuple[KalmanState, FloatArray]:
        """Return the predicted states, and the (T, 4) standard deviations of their measurements."""
        scales = _compute_scales(self._states.value)
        noise = _PROCESS_NOISE * scales + _PROCESS_NOISE_PER_RATE * np.abs(self._states.rate)
        return self._states.predict(seconds, noise), _MEASUREMENT_STD * scales

    def _compute_costs(
        self,
        predicted: KalmanState,
        std: FloatArray,
        measured: FloatArray,
        labels: NDArray[Any],
        scores: FloatArray,
    ) -> tuple[FloatArray, NDArray[np.bool_]]:
        """Return the (N, T) costs of N boxes and T tracks, and which pairs are inside the gate."""
        tracks, variance = self._tracks, predicted.variance + std**2
        squared_error = (measured[:, None] - predicted.value) ** 2 / (_T_DOF * variance)
        # A Student's t likelihood: one side of a box jumps when the object becomes occluded.
        cost = (_T_DOF + 1) * np.log1p(squared_error).sum(-1)
        cost += _LABEL_MISMATCH_COST * (labels[:, None] != tracks["label"])
        cost += np.log(variance / std**2).sum(-1)
        is_in_gate = cost < _MAX_COST
        cost += _NEW_TRACK_COST / tracks["hit_count"]
        cost += _LOST_TRACK_COST * (tracks["idle_s"] > 0)
        # An object's score changes slowly. Standardizing makes the detector's scale irrelevant.
        if cost.size and (score_std := np.concatenate([scores, tracks["mean_score"]]).std()):
            cost += _COST_PER_SCORE_STD / score_std * np.abs(scores[:, None] - tracks["mean_score"])
        return cost, is_in_gate

    def _has_few_matches(self, matched: IndexArray) -> bool:
        """Return whether under a third of the possible matches were made, which implies a cut."""
        max_matches = min(self._visible_count, len(matched))
        return max_matches >= _MIN_TRACKS_FOR_CUT and 3 * int((matched != NEW).sum()) < max_matches


def _initialize_states(measured: FloatArray, others: KalmanState) -> KalmanState:
    """Start (N, 4) encoded boxes at the median velocity of `others`, which is camera motion."""
    scales, rate = _compute_scales(measured), np.zeros(4)
    if len(others.rate) >= _MIN_TRACKS_FOR_CAMERA_MOTION:
        rate[:2] = np.median(others.rate[:, :2], axis=0)
    return KalmanState.from_measurement(
        measured, _MEASUREMENT_STD * scales, rate, _INITIAL_RATE_STD * scales
    )


def _assign_tracks(cost: FloatArray, allowed: NDArray[np.bool_]) -> IndexArray:
    """Match greedily by ascending cost. Return each box's track index, or `NEW`."""
    indices, tracks = np.nonzero(allowed)
    order = cost[indices, tracks].argsort(kind="stable")
    assigned, taken = [NEW] * len(cost), set()
    for index, track in zip(indices[order].tolist(), tracks[order].tolist(), strict=True):
        if assigned[index] == NEW and track not in taken:
            assigned[index] = track
            taken.add(track)
    return np.array(assigned, dtype=np.intp)


def _encode_boxes(detections: FloatArray) -> FloatArray:
    return np.hstack([boxes.box_centers(detections), np.log(boxes.box_sizes(detections).clip(1))])


def _compute_scales(states: FloatArray) -> FloatArray:
    scales = np.ones_like(states)
    scales[:, :2] = np.exp(((states[:, 2:3] + states[:, 3:]) / 2).clip(0, 20))
    return scales
