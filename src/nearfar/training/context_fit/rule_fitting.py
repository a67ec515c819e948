"""Fits a user's rules to annotations: a missing `overlap` threshold, and the support."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from nearfar.context.config import ContextConfig
from nearfar.context.masks import MaskSource
from nearfar.context.rule_matcher import STUFF, Matches, RuleMatcher, argmax_per_group
from nearfar.context.rules import Rule, Support
from nearfar.core.annotations import Annotations
from nearfar.core.class_names import normalize_label
from nearfar.metrics.miss_rate import SUBSETS
from nearfar.training.context_fit.rule_mining import MIN_SUPPORT

# The lower bound of a fitted overlap, by topology: below 0.5, an object is not within another.
_MIN_OVERLAP = dict.fromkeys(("within", "covered_by", "contains", "covers", "equal"), 0.5)
_MIN_OVERLAP["overlap"] = 0
_OVERLAP_QUANTILE = 0.05
# The fitted overlap is scaled by this, since detected boxes are less exact than annotations.
_OVERLAP_FACTOR = 0.9
_SUBSET_NAMES = {"reasonable": "reasonable", "heavy": "heavy_gmc"}
_VISIBILITY = {key: SUBSETS[name].visibility for key, name in _SUBSET_NAMES.items()}


def fit_rules(
    config: ContextConfig, images: Sequence[Annotations], masks: MaskSource | None
) -> list[Rule]:
    """Return the config's rules, fitted. Negations and depth relations are unchanged."""
    if not config.rules:
        return []
    relaxed = [
        rule.model_copy(update={"overlap": _MIN_OVERLAP[rule.meaning.topology or ""]})
        if _lacks_overlap(rule)
        else rule
        for rule in config.rules
    ]
    matcher = RuleMatcher(relaxed, config.classes, list(config.stuff))
    parts, offset = [], 0
    for image in images:
        matched = matcher.find_matches(image.scene, masks(image.scene, None) if masks else None)
        target, anchor = (np.where(side == STUFF, STUFF, side + offset) for side in matched[1:3])
        parts.append(Matches(matched.rule, target, anchor, matched.overlap))
        offset += len(image.scene)
    matches = Matches.from_parts(parts)
    by_image = [
        np.full(len(image.scene), np.nan) if image.visibility is None else image.visibility
        for image in images
    ]
    visibility = np.concatenate([*by_image, [np.nan]])
    counts = Counter(normalize_label(label) for image in images for label in image.scene.labels)
    order = np.argsort(matches.rule, kind="stable")
    by_rule = np.split(order, matches.rule[order].searchsorted(range(1, len(relaxed))))

    fitted = []
    for index, rule in enumerate(config.rules):
        names = (rule.sentence.target, rule.sentence.anchor)
        totals = [sum(counts[label] for label in matcher.get_labels(name)) for name in names]
        annotated = bool(masks and any(totals)) if index in matcher.stuff else all(totals)
        if rule.is_spatial and annotated:
            rule = _fit_rule(rule, matches.select_rows(by_rule[index]), visibility, totals)
        fitted.append(rule)
    return fitted


def _lacks_overlap(rule: Rule) -> bool:
    is_fittable = rule.sentence.relation != "with" and rule.meaning.topology in _MIN_OVERLAP
    return rule.overlap is None and rule.is_spatial and is_fittable


def _fit_rule(rule: Rule, matches: Matches, visibility: np.ndarray, totals: list[int]) -> Rule:
    overlap = rule.overlap
    if _lacks_overlap(rule):
        # The subset selects anchors, and includes those of unknown visibility.
        low, high = _VISIBILITY.get(rule.subset or "", (-np.inf, np.inf))
        visible = visibility[np.where(matches.anchor == STUFF, matches.target, matches.anchor)]
        used = matches.select_rows(~((visible < low) | (visible > high)))
        by_anchor = rule.meaning.topology in ("contains", "covers") or (used.target == STUFF).any()
        best = used.overlap[
            argmax_per_group(used.anchor if by_anchor else used.target, used.overlap)
        ]
        if len(best) >= MIN_SUPPORT:
            overlap = round(float(np.quantile(best, _OVERLAP_QUANTILE)) * _OVERLAP_FACTOR, 2)
    matches = matches.select_rows(matches.overlap >= (overlap or 0) - 1e-9)
    counts = [len(np.setdiff1d(side, [STUFF])) for side in (matches.target, matches.anchor)]
    targets, anchors = (
        round(count / max(total, count, 1), 2) for count, total in zip(counts, totals, strict=True)
    )
    support = Support(pairs=counts[0] or counts[1], targets=targets, anchors=anchors)
    return rule.model_copy(update={"overlap": overlap, "support": support})
