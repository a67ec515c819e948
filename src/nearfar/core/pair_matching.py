"""Matching one image's detections and their relations against its annotations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfar.core import relations
from nearfar.core.annotations import TRUE_SAME_DEPTH, Annotations
from nearfar.core.boxes import FloatArray, box_sizes
from nearfar.core.matching import UNMATCHED, find_ignored, match_boxes, safe_divide
from nearfar.core.relations import Relation, Tolerance
from nearfar.core.scene import Scene

UNKNOWN = 2
"""The `Relation` value of a pair for which a scene has no prediction."""
CAUSES = {
    "missed_weak": "missed: a candidate scores below the threshold",
    "missed_loose": "missed: the IoU of the reported box is too low",
    "missed_unseen": "missed: no detection there",
    "unrelated": "both detected, but no relation predicted",
    "reversed": "misordered: front and back swapped",
    "merged": "misordered: predicted same depth, but apart",
    "split": "misordered: predicted apart, but same depth",
    "false_loose": "false positive: a loose or duplicate box",
    "false_unlabelled": "false positive: no annotation there",
}
# Nearer than this, the annotation's own error dominates a relative error.
_MIN_DEPTH_M = 2.0


class PairPredictions(NamedTuple):
    """The predictions for every pair of objects, as (N, N) arrays."""

    relations: NDArray[np.int8]
    confidence: FloatArray
    """NaN where there is none."""
    gaps: FloatArray
    """The row's ordering value minus the column's, in tolerances. NaN where there is none."""


@dataclass(frozen=True, kw_only=True, eq=False)
class MatchResult:
    """One image's annotations, its reported detections, and how they correspond."""

    annotations: Annotations
    detections: Scene
    predictions: PairPredictions
    detection_indices: NDArray[np.intp]
    """For each labelled object, the index of its detection or `UNMATCHED`."""
    is_false_positive: NDArray[np.bool_]
    """The detections that are unmatched and not ignored."""
    false_positive_pairs: NDArray[np.intp]
    """(F, 2) indices of the reported pairs that include a false positive."""
    pairs: NDArray[np.int64]
    """(P, 3) the labelled pairs, as `Annotations.get_true_pairs` returns them."""
    is_evaluated: NDArray[np.bool_]
    """The labelled pairs with both objects detected and a relation predicted."""
    depth_errors: FloatArray
    """Each labelled object's relative error of depth, or NaN."""

    @property
    def pair_indices(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The row and column indices of the evaluated pairs in the arrays of `predictions`."""
        subjects, others = self.detection_indices[self.pairs[self.is_evaluated, :2].T]
        return subjects, others

    @property
    def true_relations(self) -> NDArray[np.int64]:
        """The labelled relation of each evaluated pair."""
        return self.pairs[self.is_evaluated, 2]

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        """Whether each evaluated pair is correct."""
        return np.equal(self.predictions.relations[self.pair_indices], self.true_relations)


class PairMatcher:
    """Matches detections to annotations whatever their class, and compares their relations.

    Args:
        same_depth: The tolerance of both sides. By default the ground truth has 2.5 m, and a
            scene its own.
        is_ignored_class: `Dataset.is_ignored_class`. The default is KITTI's.
    """

    def __init__(
        self,
        same_depth: str | Tolerance | None = None,
        is_ignored_class: Callable[[str], bool] | None = None,
    ) -> None:
        self._requested = None if same_depth is None else Tolerance.parse(same_depth)
        self._tolerance = (
            self._requested if self._requested and self._requested.unit else TRUE_SAME_DEPTH
        )
        self._is_ignored_class = is_ignored_class or {"bicycle", "motorcycle"}.__contains__

    def __call__(self, annotations: Annotations, detections: Scene) -> MatchResult:
        matches = match_boxes(detections, annotations.scene.boxes)
        matched = matches != UNMATCHED
        detection_indices = np.full(len(annotations.scene), UNMATCHED)
        detection_indices[matches[matched]] = np.flatnonzero(matched)
        predictions = self.predict_pairs(detections)

        pairs = annotations.get_true_pairs(self._tolerance)
        subjects, others = detection_indices[pairs[:, 0]], detection_indices[pairs[:, 1]]
        is_evaluated = (subjects != UNMATCHED) & (others != UNMATCHED)
        has_relation = predictions.relations != UNKNOWN
        is_evaluated[is_evaluated] = has_relation[subjects[is_evaluated], others[is_evaluated]]

        # A pair of true positives without an annotated relation is ignored.
        is_false_positive = ~matched & ~self._find_ignored(annotations, detections)
        counted = matched | is_false_positive
        counted_pairs = np.outer(counted, counted) & ~np.outer(matched, matched)

        depth_errors = np.full(len(annotations.scene), np.nan)
        if detections.depth_m is not None and (actual := annotations.scene.depth_m) is not None:
            rows = np.flatnonzero((detection_indices != UNMATCHED) & (actual > _MIN_DEPTH_M))
            depths = detections.depth_m[detection_indices[rows]]
            depth_errors[rows] = np.abs(depths - actual[rows]) / actual[rows]
        return MatchResult(
            annotations=annotations,
            detections=detections,
            predictions=predictions,
            detection_indices=detection_indices,
            is_false_positive=is_false_positive,
            false_positive_pairs=np.argwhere(np.triu(counted_pairs & has_relation, 1)),
            pairs=pairs,
            is_evaluated=is_evaluated,
            depth_errors=depth_errors,
        )

    def predict_pairs(self, detections: Scene) -> PairPredictions:
        predicted = np.full((len(detections), len(detections)), UNKNOWN, dtype=np.int8)
        confidence, gaps = np.full((2, *predicted.shape), np.nan)
        values, std, tolerance = self._get_order_values(detections)
        if values is not None:
            known = np.flatnonzero(values > 0 if tolerance.unit == "%" else ~np.isnan(values))
            grid = np.ix_(known, known)
            values, std = values[known], None if std is None else std[known]
            predicted[grid] = relations.compute_relations(values[:, None], values, tolerance)
            rows, axis = np.arange(len(known)), tolerance.to_axis(values)
            confidence[grid] = relations.compute_confidence(
                values, std, rows[:, None], rows, tolerance
            )
            gaps[grid] = (axis[:, None] - axis) / tolerance.limit
        # Stored relations take precedence, unless a requested tolerance requires new ones.
        if values is None or self._requested in (None, detections.same_depth):
            rows_by_id = {object_id: row for row, object_id in enumerate(detections.ids.tolist())}
            for subject, other, name, stored_confidence in detections.stored_relations:
                if subject in rows_by_id and other in rows_by_id:
                    a, b = rows_by_id[subject], rows_by_id[other]
                    predicted[a, b], predicted[b, a] = Relation[name], -Relation[name]
                    confidence[a, b] = confidence[b, a] = stored_confidence
        return PairPredictions(predicted, confidence, gaps)

    def _find_ignored(self, annotations: Annotations, detections: Scene) -> NDArray[np.bool_]:
        is_ignored = np.fromiter(map(self._is_ignored_class, detections.labels), dtype=bool)
        is_too_small = box_sizes(detections.boxes)[:, 1] < annotations.min_height_px
        return is_ignored | is_too_small | find_ignored(detections, annotations.ignored)

    def _get_order_values(
        self, scene: Scene
    ) -> tuple[FloatArray | None, FloatArray | None, Tolerance]:
        depths = scene.depth_m
        if scene.order is None or scene.same_depth is None:
            if depths is not None:
                return depths, None, TRUE_SAME_DEPTH.resolve_override(self._requested)
            return None, None, self._tolerance
        if depths is not None and not scene.same_depth.unit and self._requested is self._tolerance:
            return depths, None, self._tolerance
        return scene.order, scene.order_std, scene.same_depth.resolve_override(self._requested)


def score_confusion(confusion: NDArray[np.int64]) -> dict[str, Any]:
    """Return the paper's Table 1, from pair counts by actual and by predicted relation."""
    # Each pair counts in both directions, or "always in front" would score on a sorted file.
    symmetric = confusion + confusion[::-1, ::-1]
    counts = zip(symmetric.diagonal(), symmetric.sum(0), symmetric.sum(1), strict=True)
    by_relation = {
        relation.name: {
            "precision": safe_divide(correct, predicted),
            "recall": safe_divide(correct, actual),
            "f1": safe_divide(2 * correct, predicted + actual),
            "pairs": int(actual),
        }
        for relation, (correct, predicted, actual) in zip(Relation, counts, strict=True)
    }
    occurring = [row for row in by_relation.values() if row["f1"] is not None]
    return {
        "accuracy": safe_divide(confusion.trace(), confusion.sum()),
        **{
            f"macro_{key}": safe_divide(sum(row[key] or 0 for row in occurring), len(occurring))
            for key in ("precision", "recall", "f1")
        },
        "same_f1": by_relation["same_depth"]["f1"],
        "relations": by_relation,
        "confusion": symmetric.tolist(),
    }
