"""Order errors by cause, and by object group."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfar.core.annotations import Annotations
from nearfar.core.boxes import FloatArray, box_areas, box_sizes, compute_iou, intersect_boxes
from nearfar.core.matching import MIN_IOU, UNMATCHED, match_boxes, safe_divide
from nearfar.core.pair_matching import CAUSES
from nearfar.core.relations import Relation
from nearfar.metrics.evaluator import Sample

_LOOSE_IOU = MIN_IOU / 2
_EDGE_PX = 2


def _format_bins(edges: Sequence[int], unit: str) -> list[str]:
    between = (f"{low}–{high}{unit}" for low, high in pairwise(edges))
    return [f"under {edges[0]}{unit}", *between, f"over {edges[-1]}{unit}"]


_RANGES_M, _HEIGHTS_PX, _OCCLUSION_PERCENTS = (10, 20, 30, 50), (25, 50, 100), (1, 25, 50, 75)
_GROUPS = {
    "range": _format_bins(_RANGES_M, " m"),
    "height": _format_bins(_HEIGHTS_PX, " px"),
    "cover": _format_bins(_OCCLUSION_PERCENTS, "%"),
    "half_cover": _format_bins([50], "%"),
    "truncation": ["inside", "at the edge"],
}


class BreakdownEvaluator:
    """Attributes each lost pair to the object that caused it, or half to each if both did."""

    def __init__(self) -> None:
        self._causes = Counter[str]()
        self._sums: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(float))

    def add_sample(self, sample: Sample) -> None:
        if not sample.has_order:
            return
        matches, annotations, detections = sample.matches, sample.annotations, sample.reported
        count, missed = len(annotations.scene), matches.detection_indices == UNMATCHED
        lost = _attribute_pairs(matches.pairs[:, :2], missed)
        evaluated = matches.pairs[matches.is_evaluated, :2]
        misordered = evaluated[~matches.is_correct]
        all_objects, errors = np.ones(count, dtype=bool), matches.depth_errors
        columns = [all_objects, ~missed, ~np.isnan(errors), np.nan_to_num(errors), lost]
        columns += [_attribute_pairs(pairs, all_objects) for pairs in (evaluated, misordered)]
        rows = np.column_stack(columns)
        for grouping, names in _assign_groups(annotations).items():
            for name, row in zip(names, rows, strict=True):
                self._sums[grouping][name] += row

        overlaps = compute_iou(detections.boxes, annotations.scene.boxes) >= _LOOSE_IOU
        unmatched = ~np.isin(np.arange(len(detections)), matches.detection_indices)
        low_score = np.isin(
            np.arange(count), match_boxes(sample.candidates, annotations.scene.boxes)
        )
        loose = overlaps[unmatched].any(axis=0) & ~low_score
        false_pairs = _attribute_pairs(matches.false_positive_pairs, matches.is_false_positive)
        predicted = matches.predictions.relations[matches.pair_indices]
        actual = matches.true_relations
        counts = {
            "missed_weak": lost[low_score],
            "missed_loose": lost[loose],
            "missed_unseen": lost[~low_score & ~loose],
            "unrelated": ~matches.is_evaluated & ~missed[matches.pairs[:, :2]].any(axis=1),
            "reversed": predicted * actual < 0,
            "merged": (predicted == 0) & (actual != 0),
            "split": (predicted != 0) & (actual == 0),
            "false_loose": false_pairs[overlaps.any(axis=1)],
            "false_unlabelled": false_pairs[~overlaps.any(axis=1)],
        }
        self._causes.update({cause: values.sum().item() for cause, values in counts.items()})

    def compute_metrics(self) -> dict[str, Any]:
        """In `breakdown`, `causes` counts pairs, and each other key groups the objects."""
        tables: dict[str, Any] = {"causes": {cause: float(self._causes[cause]) for cause in CAUSES}}
        for grouping in ("class", *_GROUPS):
            sums = self._sums[grouping]
            names = _GROUPS.get(grouping) or sorted(sums, key=lambda name: (-sums[name][0], name))
            tables[grouping] = {
                name: _compute_group_metrics(*sums[name].tolist()) for name in names if name in sums
            }
        return {"breakdown": tables}


def compute_occlusion(annotations: Annotations) -> FloatArray:
    """Return the fraction of each labelled box that the union of nearer boxes covers.

    It is NaN for a box that overlaps another whose relative depth is unknown.
    """
    boxes, depth = annotations.scene.boxes, annotations.scene.depth_m
    occludes = np.zeros((len(boxes), len(boxes)), dtype=bool)
    known = np.eye(len(boxes), dtype=bool)
    if depth is not None:
        occludes = depth[:, None] < depth
        known |= ~np.isnan(depth[:, None] - depth)
    if annotations.pairs is not None:
        subjects, others, relation = annotations.pairs.T
        occludes[subjects, others] = relation == Relation.in_front_of
        occludes[others, subjects] = relation == Relation.behind
        known[subjects, others] = known[others, subjects] = True
    overlaps = intersect_boxes(boxes, boxes) > 0
    occludes &= overlaps
    occluded_areas = [
        _compute_union_area(boxes[nearer].clip(np.tile(box[:2], 2), np.tile(box[2:], 2)))
        for box, nearer in zip(boxes, occludes.T, strict=True)
    ]
    fractions = occluded_areas / np.maximum(box_areas(boxes), 1e-12)
    return np.where((overlaps & ~known).any(1), np.nan, fractions)


def _compute_union_area(boxes: FloatArray) -> float:
    """The box edges form a grid, whose cells are either fully covered or not at all."""
    xs, ys = np.unique(boxes[:, ::2]), np.unique(boxes[:, 1::2])
    covers_x = (boxes[:, :1] <= xs[:-1]) & (xs[1:] <= boxes[:, 2:3])
    covers_y = (boxes[:, 1:2] <= ys[:-1]) & (ys[1:] <= boxes[:, 3:])
    return float(np.diff(xs) @ (covers_x.T @ covers_y) @ np.diff(ys))


def _assign_groups(annotations: Annotations) -> dict[str, list[Any]]:
    """Return each object's group in every grouping; "" for an unknown depth or occlusion."""
    scene, occlusion = annotations.scene, 100 * compute_occlusion(annotations)
    margins = np.hstack([scene.boxes[:, :2], (scene.width, scene.height) - scene.boxes[:, 2:]])
    bin_indices = {
        "height": np.digitize(box_sizes(scene.boxes)[:, 1], _HEIGHTS_PX),
        "cover": np.digitize(occlusion, _OCCLUSION_PERCENTS),
        "half_cover": occlusion >= 50,
        "truncation": (margins <= _EDGE_PX).any(axis=1),
    }
    groups = {key: np.take(_GROUPS[key], indices).tolist() for key, indices in bin_indices.items()}
    for grouping in ("cover", "half_cover"):
        groups[grouping] = np.where(np.isnan(occlusion), "", groups[grouping]).tolist()
    if scene.depth_m is not None:
        ranges: Any = np.take(_GROUPS["range"], np.digitize(scene.depth_m, _RANGES_M))
        groups["range"] = np.where(np.isnan(scene.depth_m), "", ranges).tolist()
    return groups | {"class": scene.labels.tolist()}


def _attribute_pairs(pairs: NDArray[Any], is_cause: NDArray[np.bool_]) -> FloatArray:
    """Return each object's count of `pairs`, each split among its `is_cause` objects."""
    weights = is_cause[pairs] / np.maximum(is_cause[pairs].sum(axis=1, keepdims=True), 1)
    return np.bincount(pairs.ravel(), weights.ravel(), len(is_cause)).astype(float)


def _compute_group_metrics(
    objects: float,
    detected: float,
    depth_count: float,
    error_sum: float,
    missed: float,
    evaluated: float,
    misordered: float,
) -> dict[str, Any]:
    return {
        "objects": int(objects),
        "found": safe_divide(detected, objects),
        "accuracy": safe_divide(evaluated - misordered, evaluated),
        "abs_rel": safe_divide(error_sum, depth_count),
        "missed": missed,
        "misordered": misordered,
    }
