"""GMC's spatial context reasoning (SCR): an anchor raises the score of its best target."""

from typing import NamedTuple

import numpy as np

from nearfar.context.rule_matcher import STUFF, IndexArray, Matches, argmax_per_group
from nearfar.core.boxes import FloatArray

BOOST = 4.0
"""The factor on a target's odds from an anchor of score 1: a score of 0.2 becomes 0.5."""
STUFF_BOOST = 2.0
"""Smaller, since stuff promotes every object on it rather than one candidate."""
MIN_ANCHOR_SCORE = 0.3


class Promotions(NamedTuple):
    rows: IndexArray
    scores: FloatArray
    rule: IndexArray
    anchor: IndexArray


def promote_targets(scores: FloatArray, matches: Matches, boosts: FloatArray) -> Promotions:
    """Return the raised scores. `boosts` has one factor per rule; a target gets only its largest.

    An anchor promotes nothing if its best target already scores at least as high as itself.
    """
    rule, target, anchor, _ = matches.select_rows(boosts[matches.rule] > 1)
    on_stuff = (target == STUFF) | (anchor == STUFF)
    target, anchor = np.maximum(target, anchor * on_stuff), np.where(on_stuff, STUFF, anchor)
    filled = np.nan_to_num(scores, nan=1.0)
    strength = np.where(on_stuff, 1, filled[anchor])
    groups = rule * len(scores) + np.where(on_stuff, target, anchor)
    best = argmax_per_group(groups, filled[target])
    best = best[(strength[best] >= MIN_ANCHOR_SCORE) & (filled[target[best]] < strength[best])]
    factors = boosts[rule[best]] ** strength[best]
    strongest = argmax_per_group(target[best], factors)
    best, factors = best[strongest], factors[strongest]
    old = filled[target[best]]
    new = old * factors / (1 + old * (factors - 1))
    return Promotions(target[best], new, rule[best], anchor[best])
