"""The `reasons` of a rescored object, from the attributions of its feature groups."""

import math
from functools import cached_property

import numpy as np

from nearfar.context.features import GROUPS, START, Candidates, Description, Evidence
from nearfar.context.priors import Float32Array
from nearfar.context.rule_matcher import Matches, argmax_per_group

_GROUP_NAMES = [name for name in GROUPS if name != "score"]
_COLUMN_GROUPS = np.repeat(list(GROUPS), list(GROUPS.values()))
_MEMBERSHIP = (_COLUMN_GROUPS[:, None] == _GROUP_NAMES).astype(np.float32)
# A second reason needs this fraction of the attribution of the first.
_MIN_RELATIVE_ATTRIBUTION = 0.5
_MAX_REASONS, _MAX_GROUPS = 2, 4
_DEFAULT_REASON = "how often such a score is right for its class"
_MIN_OVERLAP = 0.1
_MIN_CROSS_CLASS_IOU = 0.3
_TOP_RANK_FRACTION = 0.25
_MAX_SIZE_RESIDUAL, _MIN_DEPTH_WEIGHT = 0.3, 0.1


def explain_scores(
    candidates: Candidates,
    description: Description,
    attributions: Float32Array,
    raised: np.ndarray,
    matches: Matches,
    evidence: Evidence,
) -> list[list[str]]:
    """Describe, per candidate, the feature groups that contributed most to its score change."""
    group_attributions = attributions @ _MEMBERSHIP * np.where(raised, 1, -1)[:, None]
    describer = _FeatureDescriber(candidates, description, matches, evidence)
    describe_functions = [getattr(describer, f"describe_{name}") for name in _GROUP_NAMES]
    rankings = np.argsort(-group_attributions, axis=1)[:, :_MAX_GROUPS].tolist()
    reasons = []
    candidate_values = zip(raised.tolist(), rankings, group_attributions.tolist(), strict=True)
    for row, (is_raised, ranking, attribution) in enumerate(candidate_values):
        statements: list[str] = []
        min_attribution = 0.0
        for group in ranking:
            if attribution[group] <= min_attribution or len(statements) == _MAX_REASONS:
                break
            if statement := describe_functions[group](row, is_raised):
                statements.append(statement)
                min_attribution = _MIN_RELATIVE_ATTRIBUTION * attribution[group]
        direction = "raised" if is_raised else "lowered"
        reasons.append([f"{direction}: {text}" for text in statements or [_DEFAULT_REASON]])
    return reasons


class _FeatureDescriber:
    """Has a method `describe_<group>` for each feature group of `GROUPS`.

    Each returns an empty string if its statement would not explain the direction of the change.
    """

    def __init__(
        self, candidates: Candidates, description: Description, matches: Matches, evidence: Evidence
    ):
        self._candidates, self._evidence = candidates, evidence
        self._columns, self._cross_class_iou, self._cooccurrence, self._others = description
        self._labels = candidates.scene.labels[candidates.rows].tolist()
        self._matches = matches

    @cached_property
    def _best_rules(self) -> dict[int, int]:
        """The matched rule with the highest support, by scene row."""
        rule, target, anchor, _ = self._matches
        rows, support = np.concatenate([target, anchor]), self._evidence.shares[:, rule].ravel()
        best = argmax_per_group(rows, support)
        best = best[support[best] > 0]
        return dict(zip(rows[best].tolist(), np.tile(rule, 2)[best].tolist(), strict=True))

    def _get_value(self, row: int, group: str, column: int = 0) -> float:
        return self._columns.item(row, START[group] + column)

    def describe_size(self, row: int, is_raised: bool) -> str:
        left, top, right, bottom = self._candidates.boxes[row].tolist()
        return f"its size, {right - left:.0f}×{bottom - top:.0f} px"

    def describe_shape(self, row: int, is_raised: bool) -> str:
        return f"its size, shape and place, for the class {self._labels[row]}"

    def describe_duplicates(self, row: int, is_raised: bool) -> str:
        if (iou := self._get_value(row, "duplicates")) < _MIN_OVERLAP:
            return f"it repeats no surer {self._labels[row]}" * is_raised
        return f"it overlaps a surer {self._labels[row]} (IoU {iou:.2f})" * (not is_raised)

    def describe_agreement(self, row: int, is_raised: bool) -> str:
        if (iou := self._get_value(row, "agreement")) < _MIN_OVERLAP:
            return "no weaker box disputes its edges" * is_raised
        verb = "backs" if is_raised else "disputes"
        return f"a weaker {self._labels[row]} {verb} it (IoU {iou:.2f})"

    def describe_nesting(self, row: int, is_raised: bool) -> str:
        inside, contains = self._get_value(row, "nesting", 2), self._get_value(row, "nesting", 3)
        if max(inside, contains) < _MIN_OVERLAP:
            return f"it stands clear of any other {self._labels[row]}" * is_raised
        relation = "lies partly in" if inside > contains else "takes in part of"
        return f"it {relation} another {self._labels[row]}" * (not is_raised)

    def describe_cross_class(self, row: int, is_raised: bool) -> str:
        other = self._cross_class_iou[row].argmax()
        if (iou := self._cross_class_iou.item(row, other)) < _MIN_CROSS_CLASS_IOU:
            return "no other class claims its place" * is_raised
        verb = "backs" if is_raised else "claims"
        return f"a box of the class {self._labels[other]} {verb} its place (IoU {iou:.2f})"

    def describe_same_class(self, row: int, is_raised: bool) -> str:
        rank = round(math.expm1(self._get_value(row, "same_class", 0))) + 1
        count = round(math.expm1(self._get_value(row, "same_class", 1)))
        if not is_raised:
            return f"it is one of {count} candidates for {self._labels[row]}" * (count > 1)
        is_top_ranked = rank - 1 < count * _TOP_RANK_FRACTION
        return f"it ranks {rank} of {count} candidates for {self._labels[row]}" * is_top_ranked

    def describe_cooccurrence(self, row: int, is_raised: bool) -> str:
        lifts, label = self._cooccurrence[row], self._labels[row]
        other = lifts.argmax() if is_raised else lifts.argmin()
        if (lift := lifts.item(other)) == 0 or (lift > 0) != is_raised:
            return f"little that usually comes with {label} is in sight" * (not is_raised)
        other_label = self._labels[self._others[other]]
        return f"{label} is {'often' if is_raised else 'rarely'} seen with {other_label}"

    def describe_depth(self, row: int, is_raised: bool) -> str:
        residual = max(self._get_value(row, "depth", 0), self._get_value(row, "depth", 3), key=abs)
        if abs(residual) > _MAX_SIZE_RESIDUAL:
            return f"it is {'large' if residual > 0 else 'small'} for its depth" * (not is_raised)
        weight = self._get_value(row, "depth", 2) + self._get_value(row, "depth", 5)
        return "its size fits its depth" * (is_raised and weight > _MIN_DEPTH_WEIGHT)

    def describe_rules(self, row: int, is_raised: bool) -> str:
        titles, class_id = self._evidence.matcher.titles, self._candidates.classes[row]
        if (rule := self._best_rules.get(int(self._candidates.rows[row]))) is not None:
            return titles[rule] * is_raised
        if is_raised or not self._evidence.expected[:, class_id].any():
            return ""
        return f"not met: {titles[self._evidence.expected_rule[class_id]]}"
