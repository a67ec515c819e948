"""The link stage: associates objects by rule, evaluates negations, and derives new objects."""

from dataclasses import replace
from typing import Any

import numpy as np

from nearfar.context.mask_relations import Masks
from nearfar.context.rule_matcher import (
    STUFF,
    Matches,
    RuleMatcher,
    argmax_per_group,
    group_by_label,
)
from nearfar.context.rules import Rule
from nearfar.core.boxes import FloatArray
from nearfar.core.class_names import normalize_label
from nearfar.core.context_results import Link
from nearfar.core.errors import UsageError
from nearfar.core.matching import get_scores
from nearfar.core.relations import Relation, compute_relations
from nearfar.core.scene import Scene, to_object_array

# Assignment modes: which of a rule's matches become links.
_NONE, _ALL, _BEST_ANCHOR, _BEST_TARGET, _ONE_TO_ONE = range(5)
_NO_DEPTH = 2
MAX_ROUNDS = 50
# The terms of the affinity of a match.
_OVERLAP_OFFSET, _TIGHTNESS_EXPONENT, _OFFSET_WEIGHT, _EPSILON = 0.1, 0.25, 0.5, 1e-9


class Linker:
    def __init__(self, matcher: RuleMatcher):
        self._matcher = matcher
        rules = matcher.rules
        self._modes = np.array([_get_assignment_mode(rule) for rule in rules], dtype=int)
        self._is_negated = np.array([rule.sentence.negated for rule in rules], dtype=bool)
        self._negations: dict[str, list[int]] = {}
        for index in np.flatnonzero(self._is_negated).tolist():
            for label in matcher.get_labels(rules[index].sentence.target):
                self._negations.setdefault(label, []).append(index)
        self._is_with_rule = np.array([rule.sentence.relation == "with" for rule in rules], bool)
        depths = (Relation[name] if (name := rule.meaning.depth) else _NO_DEPTH for rule in rules)
        self._depth_relations = np.fromiter(depths, int)
        self._derived_classes = {normalize_label(rule.makes) for rule in rules if rule.makes}
        self._titles = frozenset(matcher.titles)
        self._rounds = _schedule_rounds(matcher, self._modes)
        self.needs_order = bool((self._depth_relations != _NO_DEPTH).any())

    def link_objects(self, scene: Scene, masks: Masks, matches: Matches | None = None) -> Scene:
        """Return `scene` with derived objects and `links`. `matches` may be precomputed."""
        if derived := list(self._find_derived_objects(scene)):
            scene, matches = scene.select(np.setdiff1d(range(len(scene)), derived)), None
        links = self._get_existing_links(scene)
        for active in self._rounds:
            if matches is None:
                matches = self._matcher.find_matches(scene, masks)
            assigned = self._assign_round(scene, matches, active, masks)
            triples = self._list_triples(scene, assigned, active, masks)
            links += self._build_links(scene, triples)
            scene, matches = self._add_derived_objects(scene, triples), None
        return replace(scene, links=tuple(links))

    def _assign_round(
        self, scene: Scene, matches: Matches, active: np.ndarray, masks: Masks
    ) -> Matches:
        """Return the assigned matches of the rules that are `active` in this round."""
        with_rules = active & self._is_with_rule
        if not with_rules.any() or (proxy := self._build_proxy_scene(scene)) is None:
            return self._assign_matches(scene, matches, active)
        assigned = self._assign_matches(proxy, self._matcher.find_matches(proxy, masks), with_rules)
        assigned = assigned.select_rows(np.maximum(assigned.target, assigned.anchor) < len(scene))
        others = self._assign_matches(scene, matches, active & ~with_rules)
        return Matches.from_parts([assigned, others])

    def _assign_matches(self, scene: Scene, matches: Matches, active: np.ndarray) -> Matches:
        matches = matches.select_rows(active[matches.rule])
        if self.needs_order and scene.order is not None and scene.same_depth is not None:
            expected = self._depth_relations[matches.rule]
            target_order, anchor_order = scene.order[matches.target], scene.order[matches.anchor]
            actual = compute_relations(target_order, anchor_order, scene.same_depth)
            matches = matches.select_rows((expected == _NO_DEPTH) | (expected == actual))
        rule, target, anchor, _ = matches
        if not len(rule):
            return matches
        modes, affinity = self._modes[rule], _compute_affinity(scene, matches)
        # A mask links to any number of objects.
        modes[(target == STUFF) | (anchor == STUFF)] = _ALL
        kept = modes == _ALL
        groups = rule * (len(scene) + 1) + np.where(modes == _BEST_TARGET, anchor, target)
        best = argmax_per_group(groups, affinity)
        kept[best] |= modes[best] != _ONE_TO_ONE
        used: set[tuple[int, int, str]] = set()
        one_to_one = np.flatnonzero(modes == _ONE_TO_ONE)
        for row in one_to_one[np.argsort(-affinity[one_to_one], kind="stable")].tolist():
            endpoints = {(rule[row], target[row], "target"), (rule[row], anchor[row], "anchor")}
            if used.isdisjoint(endpoints):
                kept[row] = True
                used |= endpoints
        return matches.select_rows(kept)

    def _list_triples(
        self, scene: Scene, assigned: Matches, active: np.ndarray, masks: Masks
    ) -> list[tuple[int, int | None, int | None]]:
        """Return (rule, target, anchor) indices. A negation's anchor is None; stuff is `STUFF`."""
        positive = assigned.select_rows(~self._is_negated[assigned.rule])
        triples: list[Any] = sorted(zip(*(column.tolist() for column in positive[:3]), strict=True))
        if not self._negations:
            return triples
        satisfied = set(zip(assigned.rule.tolist(), assigned.target.tolist(), strict=True))
        return triples + sorted(
            (rule, target, None)
            for label, targets in group_by_label(scene).items()
            for rule in self._negations.get(label, ())
            if active[rule] and self._matcher.can_evaluate(rule, masks)
            for target in targets
            if (rule, target) not in satisfied
        )

    def _build_links(self, scene: Scene, triples: list[Any]) -> list[Link]:
        ids = dict(enumerate(scene.ids.tolist()))
        fields = []
        for rule, target, anchor in triples:
            stuff = self._matcher.stuff[rule] if STUFF in (target, anchor) else None
            fields.append((self._matcher.titles[rule], ids.get(target), ids.get(anchor), stuff))
        return [Link(*values) for values in dict.fromkeys(fields)]

    def _add_derived_objects(self, scene: Scene, triples: list[Any]) -> Scene:
        """A derived object encloses its parts, with their lower score and the target's depth."""
        rules = self._matcher.rules
        derived: dict[tuple[str, int], tuple[str, list[int]]] = {}
        for rule, target, anchor in triples if self._derived_classes else ():
            if label := rules[rule].makes:
                # Two rules may derive one class: a rider on a bicycle, and one on a motorcycle.
                parts = [target] if anchor is None else [target, anchor]
                derived.setdefault((label, target), (self._matcher.titles[rule], parts))
        if not derived:
            return scene
        titles, groups = zip(*derived.values(), strict=True)
        first_id = max((value for value in scene.ids if isinstance(value, int)), default=-1) + 1
        part_boxes = (scene.boxes[parts] for parts in groups)
        return _append_objects(
            scene,
            [parts[0] for parts in groups],
            boxes=[[*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)] for boxes in part_boxes],
            labels=[label for label, _ in derived],
            scores=[np.fmin.reduce(scene.scores[parts]) for parts in groups],
            ids=list(range(first_id, first_id + len(derived))),
            parts=[scene.ids[parts].tolist() for parts in groups],
            reasons=[[title] for title in titles],
        )

    def _build_proxy_scene(self, scene: Scene) -> Scene | None:
        """Return the scene on which `with` rules are matched, or None without derived objects.

        A derived rider has only its person's box. The other people are appended as proxies of the
        same class, so that a pedestrian's helmet is not assigned to the rider behind them.
        """
        if not (derived := self._find_derived_objects(scene)):
            return None
        rows = {object_id: row for row, object_id in enumerate(scene.ids.tolist())}
        base_rows = {row: rows.get(parts[0], row) for row, parts in derived.items()}
        boxes = scene.boxes.copy()
        bases: dict[tuple[str, str], set[int]] = {}
        for row, base_row in base_rows.items():
            for _ in self._rounds:  # The part may itself be derived, in an earlier round.
                base_row = base_rows.get(base_row, base_row)
            boxes[row] = scene.boxes[base_row]
            bases.setdefault((scene.labels[row], scene.labels[base_row]), set()).add(base_row)
        proxies = [
            (row, label)
            for (label, base_label), used in bases.items()
            for row in np.flatnonzero(scene.labels == base_label).tolist()
            if row not in used
        ]
        copied = [*range(len(scene)), *(row for row, _ in proxies)]
        labels = [*scene.labels, *(label for _, label in proxies)]
        scores = scene.scores[copied]
        return Scene.of(boxes[copied], labels, scores, width=scene.width, height=scene.height)

    def _find_derived_objects(self, scene: Scene) -> dict[int, list[Any]]:
        """Return the parts of each object that these rules derived, by row."""
        if not self._derived_classes or scene.parts is None:
            return {}
        return {
            row: parts
            for row, parts in enumerate(scene.parts)
            if parts and normalize_label(scene.labels[row]) in self._derived_classes
        }

    def _get_existing_links(self, scene: Scene) -> list[Link]:
        """Return the links of other contexts' rules, if their objects still exist."""
        ids = {None, *scene.ids.tolist()}
        return [
            link
            for link in scene.links or ()
            if link.rule not in self._titles and ids.issuperset((link.target, link.anchor))
        ]


def _get_assignment_mode(rule: Rule) -> int:
    is_with_rule = rule.sentence.relation == "with"
    if rule.links == "one_to_one" or (is_with_rule and rule.sentence.negated and not rule.links):
        return _ONE_TO_ONE
    if rule.links == "none" and not rule.makes:
        return _NONE
    if rule.links == "all" or (not rule.links and not rule.is_spatial):
        return _ALL
    # The inner object is assigned to at most one outer object.
    return _BEST_TARGET if rule.meaning.topology in ("contains", "covers") else _BEST_ANCHOR


def _schedule_rounds(matcher: RuleMatcher, modes: np.ndarray) -> list[np.ndarray]:
    """Return a mask of the active rules per round. A rule follows those that derive its classes."""
    pending = {index: rule for index, rule in enumerate(matcher.rules) if modes[index] != _NONE}
    rounds: list[np.ndarray] = []
    while pending:
        if len(rounds) == MAX_ROUNDS:
            raise UsageError(
                f"the rule {next(iter(pending.values())).title!r} depends on derived objects "
                f"that are nested over {MAX_ROUNDS} deep"
            )
        pending_classes = {normalize_label(rule.makes) for rule in pending.values() if rule.makes}
        active = [
            index
            for index, rule in pending.items()
            if pending_classes.isdisjoint(
                matcher.get_labels(rule.sentence.target) + matcher.get_labels(rule.sentence.anchor)
            )
        ] or [next(index for index, rule in pending.items() if rule.makes)]
        rounds.append(np.isin(np.arange(len(matcher.rules)), active))
        for index in active:
            del pending[index]
    return rounds


def _compute_affinity(scene: Scene, matches: Matches) -> FloatArray:
    """Rank matches by score, overlap, tightness of the enclosing box and horizontal alignment."""
    corners, scores = scene.boxes.T, get_scores(scene)
    target, anchor = corners[:, matches.target], corners[:, matches.anchor]
    enclosing = np.maximum(target[2:], anchor[2:]) - np.minimum(target[:2], anchor[:2]) + _EPSILON
    min_area = np.minimum((target[2:] - target[:2]).prod(0), (anchor[2:] - anchor[:2]).prod(0))
    x_offset = np.abs(target[0] + target[2] - anchor[0] - anchor[2]) / enclosing[0]
    mean_score = np.sqrt(np.abs(scores[matches.target] * scores[matches.anchor]))
    tightness = (min_area / enclosing.prod(0)) ** _TIGHTNESS_EXPONENT
    overlap = matches.overlap + _OVERLAP_OFFSET
    return mean_score * overlap * tightness / (1 + _OFFSET_WEIGHT * x_offset)


def _append_objects(scene: Scene, target_rows: list[int], **values: list[Any]) -> Scene:
    """Append objects with these column `values`, and with the depths of `target_rows`."""
    columns: dict[str, Any] = {name: np.full(len(scene), None) for name in values}
    columns |= scene.get_columns()
    values |= {"object_extras": [{} for _ in target_rows], "track": [np.nan] * len(target_rows)}
    for name, column in columns.items():
        if name in ("order", "order_std", "depth_m"):
            added = column[target_rows]
        else:
            cells = values.get(name, [None] * len(target_rows))
            added = to_object_array(cells) if column.dtype == object else np.array(cells, float)
        columns[name] = np.concatenate([column, added])
    if scene.order is not None:
        rows = np.argsort(columns["order"], kind="stable")
        columns = {name: column[rows] for name, column in columns.items()}
    return replace(scene, **columns)
