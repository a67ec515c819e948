"""CityPersons' log-average miss rate of pedestrians, on its subsets of height and visibility."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfar.core.annotations import ANY_CLASS
from nearfar.core.boxes import FloatArray, box_sizes, compute_ioa
from nearfar.core.matching import UNMATCHED, get_scores, match_boxes
from nearfar.core.scene import Scene
from nearfar.metrics.evaluator import Sample


class Subset(NamedTuple):
    """Inclusive ranges."""

    height_px: tuple[float, float]
    visibility: tuple[float, float]


SUBSETS = {
    "reasonable": Subset((50, math.inf), (0.65, math.inf)),
    "small": Subset((50, 75), (0.65, math.inf)),
    "heavy": Subset((50, math.inf), (0.2, 0.65)),
    "heavy_gmc": Subset((50, math.inf), (0, 0.65)),
    "all": Subset((20, math.inf), (0.2, math.inf)),
}
# False positives per image (FPPI), evenly spaced in log space.
_REFERENCE_FPPI = (0.01, 0.0178, 0.0316, 0.0562, 0.1, 0.1778, 0.3162, 0.5623, 1)
_MAX_DETECTIONS = 1000
_HEIGHT_MARGIN = 1.25
_MIN_IGNORED_FRACTION = 0.5
_OTHER_PEOPLE = ("rider", "cyclist", "sitting person", "other person")


def is_pedestrian(label: str) -> bool:
    return label.lower() == "person" or label.lower().startswith("pedestrian")


class MissRateEvaluator:
    """Other classes of people are ignored, and unknown visibility counts as 1."""

    def __init__(self) -> None:
        self._image_count = 0
        self._object_counts = dict.fromkeys(SUBSETS, 0)
        self._detections: dict[str, list[FloatArray]] = {name: [] for name in SUBSETS}

    def add_sample(self, sample: Sample) -> None:
        annotations, detections = sample.annotations, sample.candidates
        self._image_count += 1
        detections = detections.select(_to_mask(map(is_pedestrian, detections.labels)))
        ranking = np.argsort(-get_scores(detections), kind="stable")
        detections = detections.select(ranking[:_MAX_DETECTIONS])
        heights, ground_truth = _compute_heights(detections), annotations.scene
        regions = annotations.ignored or ground_truth.select(slice(0))
        if (visibility := annotations.visibility) is None:
            visibility = np.ones(len(ground_truth))
        pedestrians = _to_mask(map(is_pedestrian, ground_truth.labels))
        people, region_boxes = _find_people(ground_truth), regions.boxes[_find_people(regions)]
        for name, subset in SUBSETS.items():
            in_subset = pedestrians & _is_within(_compute_heights(ground_truth), subset.height_px)
            in_subset &= _is_within(visibility, subset.visibility)
            low, high = subset.height_px
            is_near_range = (heights >= low / _HEIGHT_MARGIN) & (heights < high * _HEIGHT_MARGIN)
            kept = detections.select(is_near_range)
            is_matched = match_boxes(kept, ground_truth.boxes[in_subset]) != UNMATCHED
            ignored = np.vstack([ground_truth.boxes[people & ~in_subset], region_boxes])
            is_ignored = (compute_ioa(kept.boxes, ignored) >= _MIN_IGNORED_FRACTION).any(axis=1)
            counted = is_matched | ~is_ignored
            self._object_counts[name] += int(in_subset.sum())
            self._detections[name].append(np.column_stack([get_scores(kept), is_matched])[counted])

    def compute_metrics(self) -> dict[str, Any]:
        """Return the miss rate of each subset, or None if it has no pedestrians."""
        return {"miss_rate": {name: self._compute_log_average(name) for name in SUBSETS}}

    def _compute_log_average(self, subset: str) -> float | None:
        if not self._object_counts[subset]:
            return None
        scores, is_matched = np.vstack(self._detections[subset]).T
        is_matched = is_matched[np.argsort(-scores, kind="stable")]
        fppi = np.cumsum(1 - is_matched) / self._image_count
        recall = np.concatenate([[0], np.cumsum(is_matched) / self._object_counts[subset]])
        miss_rates = 1 - recall[np.searchsorted(fppi, _REFERENCE_FPPI, side="right")]
        return float(miss_rates.prod() ** (1 / len(miss_rates)))


def _find_people(scene: Scene) -> NDArray[np.bool_]:
    return _to_mask(
        label == ANY_CLASS or is_pedestrian(label) or label.lower().startswith(_OTHER_PEOPLE)
        for label in scene.labels
    )


def _compute_heights(scene: Scene) -> FloatArray:
    # (y + 50) − y is not always 50.
    return box_sizes(scene.boxes)[:, 1].round(8)


def _is_within(values: FloatArray, bounds: tuple[float, float]) -> NDArray[np.bool_]:
    return (values >= bounds[0]) & (values <= bounds[1])


def _to_mask(flags: Iterable[bool]) -> NDArray[np.bool_]:
    return np.fromiter(flags, dtype=bool)
