"""Vectorized matching of many spatial rules against a scene."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfar.context import mask_relations
from nearfar.context.rules import Rule
from nearfar.context.topology import PairGeometry, get_overlap_type, get_required_predicates
from nearfar.core.boxes import FloatArray
from nearfar.core.class_names import normalize_label
from nearfar.core.errors import InputError
from nearfar.core.scene import Scene

STUFF = -1
"""Replaces an object index where that side of a rule is a mask."""
IndexArray = NDArray[np.intp]
# The minimum overlap of a rule that specifies none and was not fitted.
_DEFAULT_OVERLAP = {"within": 0.8, "covered_by": 0.8, "contains": 0.8, "covers": 0.8, "equal": 0.8}
_WITH_OVERLAP = 0.3
# The search area is centered on the midpoint of the anchor's edge that faces the target.
_EDGES = {"above": (0, -1), "on": (0, -1), "under": (0, 1), "left": (-1, 0), "right": (1, 0)}
_EPSILON = 1e-9
_PAIRS_PER_CHUNK = 200_000
MAX_PAIRS = 20_000_000


class Matches(NamedTuple):
    """The pairs for which a rule's geometry holds, as indices of the rule and the two objects."""

    rule: IndexArray
    target: IndexArray
    anchor: IndexArray
    overlap: FloatArray

    @staticmethod
    def from_parts(parts: Sequence["Matches"]) -> "Matches":
        return Matches._make(np.concatenate(column) for column in zip(*parts, strict=True))

    def select_rows(self, selection: NDArray[np.bool_] | IndexArray) -> "Matches":
        return Matches._make(column[selection] for column in self)


_NO_MATCHES = Matches(np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0))


class RuleMatcher:
    """Matches rule geometry on normalized labels. The caller applies depth and negation."""

    def __init__(
        self,
        rules: Sequence[Rule],
        classes: Mapping[str, Sequence[str]] | None = None,
        stuff_names: Sequence[str] = (),
    ):
        self.rules = rules
        self.titles = [rule.title for rule in rules]
        self._classes = classes or {}
        self._by_target: dict[str, list[tuple[str, int]]] = {}
        self.stuff: dict[int, str] = {}
        """The name of the mask that a rule requires, by rule index."""
        masks = {normalize_label(name) for name in stuff_names}
        for index, rule in enumerate(rules):
            target, _, anchor, _ = rule.sentence
            if normalize_label(target) in masks or normalize_label(anchor) in masks:
                self.stuff[index] = target if normalize_label(target) in masks else anchor
                continue
            for label in self.get_labels(target):
                anchors = [(anchor_label, index) for anchor_label in self.get_labels(anchor)]
                self._by_target.setdefault(label, []).extend(anchors)
        self._predicates = np.array([get_required_predicates(r.meaning) for r in rules], np.int64)
        self._overlap_types = np.array([get_overlap_type(r.meaning) for r in rules], np.intp)
        self._limits = np.array([_get_limits(rule) for rule in rules]).reshape(-1, 3).T.copy()
        self._search_areas = np.array([*map(_get_search_area, rules)]).reshape(-1, 8).T.copy()
        self._has_search_area = any(rule.search_width or rule.search_height for rule in rules)

    def get_labels(self, name: str) -> list[str]:
        """Return the normalized labels that a name in a rule refers to."""
        return list(dict.fromkeys(map(normalize_label, self._classes.get(name, (name,)))))

    def find_objects(self, name: str, scene: Scene) -> IndexArray:
        labels = self.get_labels(name)
        return np.flatnonzero([normalize_label(label) in labels for label in scene.labels])

    def can_evaluate(self, rule: int, masks: mask_relations.Masks) -> bool:
        """Return whether `rule` can be evaluated: without its mask it is neither true nor false."""
        name = self.stuff.get(rule)
        return name is None or mask_relations.get_mask(masks, name) is not None

    def find_matches(self, scene: Scene, masks: mask_relations.Masks | None = None) -> Matches:
        corners = scene.boxes.T.copy()
        parts = [self._match_pairs(corners, *chunk) for chunk in self._enumerate_pairs(scene)]
        parts += [self._match_stuff(scene, masks, index) for index in self.stuff] if masks else []
        return Matches.from_parts(parts) if parts else _NO_MATCHES

    def _enumerate_pairs(self, scene: Scene) -> Iterator[tuple[IndexArray, IndexArray, IndexArray]]:
        """Yield (rule, target, anchor) indices of all pairs of each rule's classes, in chunks."""
        grouped: list[int] = []
        spans = {}
        for label, indices in group_by_label(scene).items():
            spans[label] = (len(grouped), len(indices))
            grouped += indices
        active = [
            (rule, *span, *spans[anchor_label])
            for label, span in spans.items()
            for anchor_label, rule in self._by_target.get(label, ())
            if anchor_label in spans
        ]
        if not active:
            return
        table, objects = np.array(active).T, np.array(grouped)
        counts = table[2] * table[4]
        ends = counts.cumsum()
        if (total := int(ends[-1])) > MAX_PAIRS:
            raise InputError(
                f"{scene.source or 'the scene'}: the rules cover {total:,} pairs of objects, "
                f"and the limit is {MAX_PAIRS:,}: remove low-scoring objects"
            )
        for start in range(0, total, _PAIRS_PER_CHUNK):
            pair_ids = np.arange(start, min(start + _PAIRS_PER_CHUNK, total))
            block = ends.searchsorted(pair_ids, "right")
            rule, first_target, _, first_anchor, anchors = table.take(block, axis=1)
            nth_target, nth_anchor = np.divmod(pair_ids - (ends - counts)[block], anchors)
            yield rule, objects[first_target + nth_target], objects[first_anchor + nth_anchor]

    def _match_pairs(
        self, corners: FloatArray, rule: IndexArray, target: IndexArray, anchor: IndexArray
    ) -> Matches:
        pairs = PairGeometry.from_boxes(corners.take(target, axis=1), corners.take(anchor, axis=1))
        overlap = pairs.overlaps[self._overlap_types[rule], np.arange(len(rule))]
        min_overlap, min_size, max_size = self._limits.take(rule, axis=1)
        required = self._predicates[rule]
        holds = (pairs.predicates & required == required) & (target != anchor)
        holds &= overlap >= min_overlap
        holds &= (pairs.size_ratio >= min_size) & (pairs.size_ratio <= max_size)
        if self._has_search_area:
            areas = self._search_areas.take(rule, axis=1)
            edge, of_anchor, of_target, margin = areas.reshape(4, 2, -1)
            extent = of_anchor * pairs.anchor_size + of_target * pairs.target_size + margin
            holds &= (np.abs(2 * pairs.offset - edge * pairs.anchor_size) <= extent).all(axis=0)
        return Matches(rule, target, anchor, overlap).select_rows(holds)

    def _match_stuff(self, scene: Scene, masks: mask_relations.Masks, index: int) -> Matches:
        rule = self.rules[index]
        target, _, anchor, _ = rule.sentence
        is_target = target == self.stuff[index]
        mask = mask_relations.get_mask(masks, self.stuff[index])
        indices = self.find_objects(anchor if is_target else target, scene)
        if mask is None or not len(indices):
            return _NO_MATCHES
        selected = scene.select(indices)
        holds, overlap = mask_relations.relate_to_mask(selected, mask, rule.meaning, is_target)
        holds &= overlap >= self._limits[0, index]
        stuff_side = np.full(len(indices), STUFF)
        targets, anchors = (stuff_side, indices) if is_target else (indices, stuff_side)
        return Matches(np.full(len(indices), index), targets, anchors, overlap).select_rows(holds)


def group_by_label(scene: Scene) -> dict[str, list[int]]:
    """Return object indices by normalized label, sorted by box so that ties ignore input order."""
    indices: dict[str, list[int]] = {}
    order = np.lexsort((scene.scores, *scene.boxes.T))
    for index, label in zip(order.tolist(), scene.labels[order].tolist(), strict=True):
        indices.setdefault(normalize_label(label), []).append(index)
    return indices


def argmax_per_group(groups: IndexArray, values: FloatArray) -> IndexArray:
    """Return the index of the largest value in each group."""
    order = np.lexsort((-values, groups))
    starts = np.ones(len(order), dtype=bool)
    starts[1:] = groups[order[1:]] != groups[order[:-1]]
    return order[starts]


def _get_limits(rule: Rule) -> tuple[float, ...]:
    is_with = rule.sentence.relation == "with"
    default = _WITH_OVERLAP if is_with else _DEFAULT_OVERLAP.get(rule.meaning.topology or "", 0)
    overlap = default if rule.overlap is None else rule.overlap
    return (overlap - _EPSILON, *(rule.size or (0, math.inf)))


def _get_search_area(rule: Rule) -> tuple[float, ...]:
    """Return x and y of: the edge, the anchor's factor, the target's factor, and the margin."""
    extents = (rule.search_width, rule.search_height)
    return (
        *_EDGES.get(rule.meaning.direction or "", (0, 0)),
        *(extent.anchor if extent else 0 for extent in extents),
        *(extent.target if extent else 0 for extent in extents),
        *(_EPSILON if extent else math.inf for extent in extents),
    )
