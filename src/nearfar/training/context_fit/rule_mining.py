"""Mines spatial rules from annotations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nearfar.context.priors import LabelStatistics
from nearfar.context.rule_matcher import IndexArray
from nearfar.context.rules import Rule, Sentence, Support
from nearfar.context.topology import BIT, OF_TARGET, PairGeometry
from nearfar.core.boxes import FloatArray, box_areas
from nearfar.core.scene import Scene

MIN_SUPPORT = 5
MIN_MARGIN = 0.2
"""The margin by which the lower bound of a class's match rate must exceed other classes' rate."""
# A more specific relation is preferred if it keeps this fraction of the best margin.
_SPECIFIC_FRACTION = 0.8
_BASE_RATE_PRIOR = 0.3
_MAX_ANCHORS = 8
_WITHIN_OVERLAP = 0.8
# The boost grows with both support fractions: most doors have a handle, but few people a tie.
_MAX_BOOST = 5.0
_SIZE_MARGINS, _SIZE_QUANTILES = (0.8, 1.25), (0.05, 0.95)
_WILSON_Z = 1.5
# Relations are ordered from most to least specific.
_WEAK_RELATIONS = ("beside", "near")
_RELATIONS = ("within", "under", "above", "on", "overlaps", *_WEAK_RELATIONS)
# How many of the relations each mining round tries.
_ROUNDS = (len(_RELATIONS), *[len(_RELATIONS) - len(_WEAK_RELATIONS)] * 2)


@dataclass(frozen=True)
class RuleMiner:
    """Every pair of nearby annotated objects of different classes, and the relations that hold."""

    classes: Sequence[str]
    class_ids: IndexArray
    """Each object's class id."""
    images: IndexArray
    """Each object's image index."""
    near_area: FloatArray
    """The fraction of its image that is near each object."""
    target: IndexArray
    anchor: IndexArray
    holds: NDArray[np.bool_]
    """(relations, pairs)"""
    size: FloatArray

    @classmethod
    def from_scenes(
        cls, scenes: Sequence[Scene], classes: Sequence[str], statistics: LabelStatistics
    ) -> Self:
        class_ids, counts = statistics.class_ids, [len(scene) for scene in scenes]
        boxes = np.vstack([np.zeros((0, 4)), *(scene.boxes for scene in scenes)])
        nonempty = box_areas(boxes) > 0
        parts = []
        for target, anchor in _enumerate_pairs(counts):
            kept = (class_ids[target] != class_ids[anchor]) & nonempty[target] & nonempty[anchor]
            target, anchor = target[kept], anchor[kept]
            geometry = PairGeometry.from_boxes(boxes[target].T, boxes[anchor].T)
            holds = _evaluate_relations(geometry)
            near = holds[-1]
            parts.append((target[near], anchor[near], holds[:, near], geometry.size_ratio[near]))
        columns = (np.concatenate(column, axis=-1) for column in zip(*parts, strict=True))
        extents = np.exp(statistics.geometry[0] + np.outer([0.5, -0.5], statistics.geometry[1]))
        near_area = np.minimum(extents + extents.max(axis=0), 1).prod(axis=0)
        return cls(classes, class_ids, statistics.image_indices, near_area, *columns)

    def mine_rules(self, image_mask: NDArray[np.bool_] | None = None) -> list[Rule]:
        """Return at most one rule per class pair, by descending support, from the selected images.

        A rule must distinguish its target from other classes: everything is near a person, but only
        ties lie within one. Later rounds consider only the objects that no rule explains yet: few
        handles are on a refrigerator, but many of those that are not on a cabinet.
        """
        used = np.ones(len(self.class_ids), bool) if image_mask is None else image_mask[self.images]
        totals = np.bincount(self.class_ids[used], minlength=len(self.classes))
        pairs = np.flatnonzero(used[self.target])
        if not len(pairs):
            return []
        keys = self.class_ids[self.target[pairs]] * len(totals) + self.class_ids[self.anchor[pairs]]
        order = np.argsort(keys, kind="stable")
        distinct, starts = np.unique(keys[order], return_index=True)
        groups = np.split(pairs[order], starts[1:])
        target, anchor = np.divmod(distinct, len(totals))
        rest = totals.sum() - totals[target] - totals[anchor]
        others = [self._count_anchored(pairs[holds[pairs]], distinct)[1] for holds in self.holds]
        base_rate = (np.array(others) + _BASE_RATE_PRIOR) / (rest + 1)
        larger = np.add.reduceat(np.sign(self.size[pairs[order]] - 1), starts) > 0
        # Objects are near a large anchor by chance, in proportion to its size.
        near_area = np.bincount(self.class_ids[used], self.near_area[used], len(totals))
        near_area = np.where(larger, 1, near_area[anchor] / len(np.unique(self.images[used])))
        weak_rows = slice(-len(_WEAK_RELATIONS), None)
        base_rate[weak_rows] = np.maximum(base_rate[weak_rows], near_area)

        rules: dict[frozenset[int], Rule] = {}
        anchors, unexplained = np.zeros(len(totals), int), used.copy()
        for relations in _ROUNDS:
            remaining = np.bincount(self.class_ids[unexplained], minlength=len(totals))
            pairs = pairs[unexplained[self.target[pairs]]]
            counts = [self._count_anchored(pairs[mask[pairs]], distinct)[0] for mask in self.holds]
            lower_bounds = _compute_wilson_bound(np.array(counts), remaining[target])
            margins = (lower_bounds - base_rate)[:relations]
            best = margins.max(axis=0)
            accepted = np.argsort(-best, kind="stable")[: np.count_nonzero(best >= MIN_MARGIN)]
            # Of a rule and its inverse, prefer the one whose target is the smaller object.
            for key in sorted(accepted, key=larger.__getitem__):
                class_pair = frozenset((target[key], anchor[key]))
                if class_pair in rules or anchors[target[key]] == _MAX_ANCHORS:
                    continue
                relation = int(np.argmax(margins[:, key] >= _SPECIFIC_FRACTION * best[key]))
                matched = groups[key][self.holds[relation, groups[key]]]
                if rule := self._build_rule(matched, _RELATIONS[relation], totals):
                    rules[class_pair] = rule
                    anchors[target[key]] += 1
                    unexplained[self.target[matched]] = False
        return sorted(rules.values(), key=lambda rule: -rule.support.pairs if rule.support else 0)

    def _count_anchored(self, pairs: IndexArray, keys: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Count, per class pair, the objects of the first class and of others with that anchor."""
        class_count = len(self.classes)
        # `np.unique` hashes, which takes many times as long as sorting these.
        codes = np.sort(self.target[pairs] * class_count + self.class_ids[self.anchor[pairs]])
        objects, anchors = np.divmod(codes[np.diff(codes, prepend=-1) > 0], class_count)
        pair_keys = np.sort(self.class_ids[objects] * class_count + anchors)
        counts = np.searchsorted(pair_keys, keys, "right") - np.searchsorted(pair_keys, keys)
        return counts, np.bincount(anchors, minlength=class_count)[keys % class_count] - counts

    def _build_rule(self, pairs: IndexArray, relation: str, totals: IndexArray) -> Rule | None:
        low, high = np.quantile(self.size[pairs], _SIZE_QUANTILES) * _SIZE_MARGINS
        size = (float(f"{min(low, 1000):.2g}"), float(f"{min(high, 1000):.2g}"))
        pairs = pairs[(self.size[pairs] >= size[0]) & (self.size[pairs] <= size[1])]
        targets, anchors = np.unique(self.target[pairs]), np.unique(self.anchor[pairs])
        if len(np.unique(self.images[targets])) < MIN_SUPPORT:
            return None
        target, anchor = self.class_ids[targets[0]], self.class_ids[anchors[0]]
        sentence = Sentence(self.classes[target], relation, self.classes[anchor])
        if any('"' in name or not name.strip() for name in (sentence.target, sentence.anchor)):
            return None
        of_targets = round(len(targets) / totals[target], 2)
        of_anchors = round(len(anchors) / totals[anchor], 2)
        return Rule(
            rule=str(sentence),
            topology="overlap" if relation in ("under", "above") else None,
            overlap=_WITHIN_OVERLAP if relation == "within" else None,
            size=size,
            boost=round(1 + (_MAX_BOOST - 1) * of_targets * of_anchors, 1),
            links="none" if relation in _WEAK_RELATIONS else None,
            support=Support(pairs=len(targets), targets=of_targets, anchors=of_anchors),
        )


def _compute_wilson_bound(count: IndexArray, total: IndexArray) -> FloatArray:
    """Return the lower bound of the Wilson score interval for `count / total`."""
    rate, weight = count / np.maximum(total, 1), _WILSON_Z**2 / np.maximum(total, 1)
    half_width = (weight * rate * (1 - rate) + weight**2 / 4) ** 0.5
    return (rate + weight / 2 - half_width) / (1 + weight)


def _enumerate_pairs(counts: Sequence[int], chunk_size: int = 200_000) -> Iterator[IndexArray]:
    """Yield (2, P) indices of all pairs of objects in the same image, in chunks."""
    ends = np.cumsum(counts)
    first, image_sizes = np.repeat(ends - counts, counts), np.repeat(counts, counts)
    batches = np.flatnonzero(np.diff(image_sizes.cumsum() // chunk_size)) + 1
    for objects in np.split(np.arange(len(image_sizes)), batches):
        sizes = image_sizes[objects]
        nth = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        yield np.array([objects.repeat(sizes), first[objects].repeat(sizes) + nth])


def _evaluate_relations(geometry: PairGeometry) -> NDArray[np.bool_]:
    predicates = {name: geometry.predicates & bit > 0 for name, bit in BIT.items()}
    predicates["within"] = geometry.overlaps[OF_TARGET] >= _WITHIN_OVERLAP
    predicates["overlaps"] = predicates["overlap"]
    for direction in ("under", "above"):
        predicates[direction] &= predicates["overlap"]
    return np.array([predicates[name] for name in _RELATIONS])
