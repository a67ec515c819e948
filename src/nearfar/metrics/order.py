"""Depth order metrics: over the detected objects, and end to end."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nearfar.core.annotations import Annotations
from nearfar.core.matching import UNMATCHED, safe_divide
from nearfar.core.pair_matching import MatchResult, PairMatcher, score_confusion
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.metrics.evaluator import Sample

_BIN_COUNT = 10


def score_order(
    images: Iterable[tuple[Annotations, Scene]],
    same_depth: str | Tolerance | None = None,
    *,
    is_ignored_class: Callable[[str], bool] | None = None,
) -> dict[str, Any]:
    """Return the metrics of `OrderEvaluator` over (annotations, reported scene) pairs."""
    evaluator, matcher = OrderEvaluator(), PairMatcher(same_depth, is_ignored_class)
    for annotations, detections in images:
        evaluator.add_sample(Sample(annotations, detections, detections, matcher))
    return evaluator.compute_metrics()


class OrderEvaluator:
    """Compares reported relations with labelled depths or pairs."""

    def __init__(self) -> None:
        self._confusion = np.zeros((3, 3), dtype=np.int64)
        self._calibration_bins = np.zeros((3, _BIN_COUNT))
        self._labeled_count = self._reported_count = self._object_count = self._detected_count = 0
        self._depth_errors: list[float] = []

    def add_sample(self, sample: Sample) -> None:
        if not sample.has_order:
            return
        matches = sample.matches
        actual, errors = matches.true_relations, matches.depth_errors
        predicted = matches.predictions.relations[matches.pair_indices]
        np.add.at(self._confusion, (actual + 1, predicted + 1), 1)
        self._update_calibration(matches)
        self._reported_count += len(actual) + len(matches.false_positive_pairs)
        self._labeled_count += len(matches.pairs)
        self._object_count += len(sample.annotations.scene)
        self._detected_count += int((matches.detection_indices != UNMATCHED).sum())
        self._depth_errors += errors[~np.isnan(errors)].tolist()

    def compute_metrics(self) -> dict[str, Any]:
        """Return fractions, or None for a zero denominator. Empty without labelled order."""
        if not self._labeled_count and not self._depth_errors:
            return {}
        correct, evaluated = int(self._confusion.trace()), self._confusion.sum()
        labeled, reported = self._labeled_count, self._reported_count
        counts, confidence_sums, correct_counts = self._calibration_bins
        return {
            "end_to_end_f1": safe_divide(2 * correct, labeled + reported),
            "coverage": safe_divide(evaluated, labeled),
            "found": safe_divide(self._detected_count, self._object_count),
            "ece": safe_divide(np.abs(confidence_sums - correct_counts).sum(), counts.sum()),
            "abs_rel": safe_divide(sum(self._depth_errors), len(self._depth_errors)),
            **score_confusion(self._confusion),
            "pairs": {"labelled": labeled, "reported": reported, "right": correct},
            "calibration": [
                {"pairs": int(count), "confidence": total / count, "accuracy": hits / count}
                for count, total, hits in self._calibration_bins.T.tolist()
                if count
            ],
        }

    def _update_calibration(self, matches: MatchResult) -> None:
        confidence = matches.predictions.confidence[matches.pair_indices]
        has_confidence = ~np.isnan(confidence)
        bins = (confidence[has_confidence] * _BIN_COUNT).astype(int).clip(0, _BIN_COUNT - 1)
        weights = (None, confidence[has_confidence], matches.is_correct[has_confidence])
        self._calibration_bins += [np.bincount(bins, weight, _BIN_COUNT) for weight in weights]
