"""The rescorer's input features. Stored rescorers depend on these columns and their order."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nearfar.context.priors import Float32Array, Priors, compute_box_geometry
from nearfar.context.rule_matcher import STUFF, IndexArray, Matches, RuleMatcher
from nearfar.core.boxes import FloatArray
from nearfar.core.class_names import normalize_label
from nearfar.core.scene import Scene

GROUPS = {
    "score": 3,
    "size": 3,
    "shape": 10,
    "duplicates": 7,
    "agreement": 6,
    "nesting": 5,
    "cross_class": 8,
    "same_class": 7,
    "cooccurrence": 5,
    "depth": 6,
    "rules": 5,
}
"""The number of columns in each feature group, in column order."""
START = dict(zip(GROUPS, np.cumsum([0, *GROUPS.values()]).tolist(), strict=False))
WIDTH = sum(GROUPS.values())
BASELINE_WIDTH = START["shape"]
"""The number of leading columns that use only the box's own score and size, and no context."""
_EPSILON = 1e-5
_BORDER_MARGIN = 0.02
_CONFIDENT_SCORE = 0.8
_SAME_OBJECT_IOU = 0.3


class Candidates(NamedTuple):
    """The objects of a scene that a rescorer can score, by descending score."""

    rows: IndexArray
    boxes: FloatArray
    scores: Float32Array
    logits: Float32Array
    classes: IndexArray
    scene: Scene

    @classmethod
    def from_scene(cls, scene: Scene, class_ids: IndexArray, min_score: float) -> Self:
        """`class_ids` has one id per object of `scene`: -1 for a class unknown to the rescorer."""
        # Ties are broken by the box, so that the result does not depend on the input order.
        indices = np.lexsort((class_ids, *scene.boxes.T, -scene.scores))
        indices = indices[(class_ids[indices] >= 0) & (scene.scores[indices] >= min_score)]
        scores = scene.scores[indices]
        scores, logits = np.array([scores, to_logits(scores)], dtype=np.float32)
        return cls(indices, scene.boxes[indices], scores, logits, class_ids[indices], scene)


class Evidence:
    """The support statistics of fitted rules, by rule and by class."""

    def __init__(self, matcher: RuleMatcher, classes: list[str]):
        self.matcher = matcher
        self.shares = np.zeros((2, len(matcher.rules)))
        """(2, rules) the fraction of targets with an anchor, and of anchors with a target."""
        self.expected = np.zeros((2, len(classes)))
        """(2, classes) the largest such fraction for each class, as a target and as an anchor."""
        self.expected_rule = np.zeros(len(classes), dtype=int)
        ids = {normalize_label(name): class_id for class_id, name in enumerate(classes)}
        for index, rule in enumerate(matcher.rules):
            if rule.support is None or not rule.is_spatial:
                continue
            self.shares[:, index] = rule.support.targets, rule.support.anchors
            for side, name in enumerate((rule.sentence.target, rule.sentence.anchor)):
                for class_id in (ids[label] for label in matcher.get_labels(name) if label in ids):
                    if self.shares[side, index] > self.expected[:, class_id].max():
                        self.expected_rule[class_id] = index
                    fraction = max(self.expected[side, class_id], self.shares[side, index])
                    self.expected[side, class_id] = fraction


class Description(NamedTuple):
    columns: Float32Array
    """(candidates, WIDTH)"""
    cross_class_iou: Float32Array
    """(candidates, candidates) IoU with the boxes of other classes."""
    cooccurrence: Float32Array
    """(candidates, classes present) the log lift with each class, weighted by its best score."""
    others: IndexArray


def to_logits(scores: NDArray[np.floating]) -> FloatArray:
    scores = np.minimum(np.maximum(scores, _EPSILON), 1 - _EPSILON)
    return np.log(scores / (1 - scores))


def compute_features(
    candidates: Candidates, priors: Priors, matches: Matches, evidence: Evidence
) -> Description:
    scene, scores, classes = candidates.scene, candidates.scores, candidates.classes
    boxes = (candidates.boxes / min(scene.width, scene.height)).astype(np.float32)
    left, top, right, bottom = boxes.T.copy()
    width, height = np.maximum(right - left, 1e-4), np.maximum(bottom - top, 1e-4)
    area = width * height
    overlap_x = np.minimum(right[:, None], right) - np.maximum(left[:, None], left)
    overlap_y = np.minimum(bottom[:, None], bottom) - np.maximum(top[:, None], top)
    intersection = np.maximum(overlap_x, 0) * np.maximum(overlap_y, 0)
    np.fill_diagonal(intersection, 0)
    iou = intersection / (area[:, None] + area - intersection)
    same_class = (classes[:, None] == classes).astype(np.float32)
    higher = np.tri(len(scores), k=-1, dtype=np.float32)
    same_iou = iou * same_class
    other_iou, inside = iou - same_iou, intersection / area[:, None]
    nested = inside * same_class
    duplicates = same_iou * higher

    starts, ends = candidates.boxes[:, :2], candidates.boxes[:, 2:]
    margins = np.minimum(starts, [scene.width, scene.height] - ends)
    truncated = (margins < _BORDER_MARGIN * (ends - starts)).any(axis=1)
    geometry = compute_box_geometry(candidates.boxes, scene.width, scene.height)
    mean, std = priors.means[:, classes], priors.stds[:, classes]
    z_scores = (geometry - mean) / std

    present, best_indices = np.unique(classes, return_index=True)
    lifts, weights = priors.log_lift[classes][:, present], scores[best_indices] ** 2
    weighted_lifts = lifts * weights
    groups = np.searchsorted(present, classes)
    touching = lifts[:, groups] * (intersection > 0) * scores**2

    # Objects whose bottom edges share an image row are at about the same depth.
    same_depth = np.exp(np.abs(bottom[:, None] - bottom) * (-2 / height)[:, None]) * scores**2
    same_depth *= iou < _SAME_OBJECT_IOU
    np.fill_diagonal(same_depth, 0)
    log_scale = (geometry[0] - priors.scale[classes]).astype(np.float32)
    same_depth_class = same_depth * same_class
    extents = np.array([width, height] * 2).T

    columns = [
        *(candidates.logits, scores, np.log(1.001 - scores)),
        *(np.log(width), np.log(height), truncated),
        *(*geometry[:2], *z_scores, *np.abs(z_scores[:2])),
        *(priors.frequency[classes], mean[0], std[1]),
        *_describe_duplicates(duplicates, candidates, area),
        *_describe_agreement(same_iou - duplicates, iou, scores, boxes, extents),
        *_describe_containment(nested, higher, scores),
        *_describe_other_classes(other_iou, inside - nested, higher, scores),
        *_describe_same_class(same_class, higher, candidates, best_indices[groups]),
        weighted_lifts.sum(1) / (weights.sum() + 0.5),
        *(sign * _max_per_row(sign * x) for x in (weighted_lifts, touching) for sign in (1, -1)),
        *_describe_size_residual(same_depth_class, log_scale),
        *_describe_size_residual(same_depth - same_depth_class, log_scale),
        *_describe_rules(candidates, matches, evidence),
    ]
    return Description(np.array(columns, np.float32).T, other_iou, weighted_lifts, best_indices)


def _max_per_row(matrix: Float32Array) -> Float32Array:
    """Return each row's maximum. For short rows this is three times as fast as `max`."""
    return matrix[np.arange(len(matrix)), matrix.argmax(axis=1)]


def _sum_overlap_scores(iou: Float32Array, scores: Float32Array) -> list[Float32Array]:
    """Return log sums of the scores of overlapping boxes, weighted by IoU, IoU² and IoU⁴."""
    squared = iou * iou
    return [np.log1p(power @ scores) for power in (iou, squared, squared * squared)]


def _describe_duplicates(
    iou: Float32Array, candidates: Candidates, area: Float32Array
) -> list[Float32Array]:
    closest = iou.argmax(axis=1)
    max_iou = iou[np.arange(len(iou)), closest]
    gaps = (candidates.logits[closest] - candidates.logits, np.log(area[closest] / area))
    sums = _sum_overlap_scores(iou, candidates.scores)
    return [max_iou, _max_per_row(iou * candidates.scores), *(gap * max_iou for gap in gaps), *sums]


def _describe_agreement(
    lower_iou: Float32Array,
    iou: Float32Array,
    scores: Float32Array,
    boxes: Float32Array,
    extents: Float32Array,
) -> list[Float32Array]:
    votes = iou * iou * scores
    total = votes.sum(axis=1, keepdims=True)
    shift = (votes @ boxes - total * boxes) / (total + scores[:, None] + _EPSILON)
    relative_shift = (np.abs(shift) / extents).sum(axis=1)
    maxima = map(_max_per_row, (lower_iou, lower_iou * scores))
    return [*maxima, *_sum_overlap_scores(lower_iou, scores), relative_shift]


def _describe_containment(
    inside: Float32Array, higher: Float32Array, scores: Float32Array
) -> list[Float32Array]:
    contains = inside.T * higher
    sums = (inside @ scores, scores @ inside, contains @ scores)
    return [*map(_max_per_row, (inside * higher * scores, contains * scores)), *np.log1p(sums)]


def _describe_other_classes(
    iou: Float32Array, inside: Float32Array, higher: Float32Array, scores: Float32Array
) -> list[Float32Array]:
    squared = iou * iou
    sums = []
    for power in (squared, squared * squared):
        higher_sum = (power * higher) @ scores
        sums += [higher_sum, power @ scores - higher_sum]
    maxima = (_max_per_row(iou * higher), _max_per_row(iou * scores), _max_per_row(inside * scores))
    return [*maxima, *np.log1p([*sums, scores @ inside])]


def _describe_same_class(
    same_class: Float32Array, higher: Float32Array, candidates: Candidates, best: IndexArray
) -> list[Float32Array]:
    scores, ones = candidates.scores, np.ones_like(candidates.scores)
    count, confident = same_class @ ones, same_class @ (ones * (scores > _CONFIDENT_SCORE))
    return [
        *np.log1p([(same_class * higher) @ ones, count, confident]),
        candidates.logits[best],
        same_class @ scores / count,
        ones * np.log(len(scores)),
        ones * (scores.sum() / len(scores)),
    ]


def _describe_size_residual(
    same_depth: Float32Array, log_scale: Float32Array
) -> list[Float32Array]:
    """Return each box's log size relative to objects at its depth, and that estimate's weight."""
    total_weight = same_depth.sum(axis=1)
    residual = (log_scale * total_weight - same_depth @ log_scale) / (total_weight + 0.3)
    return [residual, np.abs(residual), total_weight / (total_weight + 1)]


def _describe_rules(candidates: Candidates, matches: Matches, evidence: Evidence) -> FloatArray:
    # `STUFF` (-1) indexes the appended score of 1.
    scores = np.append(np.nan_to_num(candidates.scene.scores, nan=1.0), 1)
    of_targets, of_anchors = evidence.shares[:, matches.rule]
    support = np.zeros((3, len(scores)))
    np.maximum.at(support[0], matches.target, scores[matches.anchor] * of_targets)
    np.maximum.at(support[1], matches.anchor, scores[matches.target] * of_anchors)
    np.maximum.at(support[2], matches.target, scores[matches.anchor] * of_anchors)
    support = support[:, :STUFF][:, candidates.rows]
    return np.vstack([support, evidence.expected[:, candidates.classes] - support[:2]])
