"""The two pipeline stages of a context: rescoring and linking."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from nearfar.context.config import ContextConfig, get_config_path, read_config
from nearfar.context.features import Evidence
from nearfar.context.links import Linker
from nearfar.context.mask_relations import Masks
from nearfar.context.masks import MaskSource, load_masks
from nearfar.context.promotion import BOOST, STUFF_BOOST, promote_targets
from nearfar.context.rescorer import RESCORER, Rescorer
from nearfar.context.rule_matcher import STUFF, Matches, RuleMatcher
from nearfar.context.rules import Rule
from nearfar.core.boxes import FloatArray
from nearfar.core.class_names import normalize_label
from nearfar.core.context_results import DroppedObject
from nearfar.core.errors import InputError, UsageError
from nearfar.core.scene import REQUIRED_FIELDS, Scene, to_object_array
from nearfar.formats.media.images import Frame

MAX_OBJECTS = 3000
SCORE_DECIMALS = 6
_MAX_LISTED_CLASSES = 8


class ContextStages:
    """A compiled context config. It is thread-safe.

    Rescoring runs before the threshold, on low-confidence candidates too. Linking runs last.
    """

    def __init__(
        self,
        config: ContextConfig,
        rescorer: Rescorer | None = None,
        masks: MaskSource | None = None,
    ):
        self.config, self.rescorer, self.mask_source = config, rescorer, masks
        self.matcher = RuleMatcher(config.rules, config.classes, list(config.stuff))
        self.linker = Linker(self.matcher)
        self.derived_classes = tuple(dict.fromkeys(r.makes for r in config.rules if r.makes))
        self._boosts = np.array([self._get_boost(*pair) for pair in enumerate(config.rules)])
        self._unchanged_classes = {normalize_label(name) for name in config.leave_alone}
        self._evidence = rescorer and Evidence(self.matcher, rescorer.classes)
        self._unused_rules: dict[tuple[str, ...], list[Rule]] = {}

    @classmethod
    def load(
        cls,
        name: str | PathLike[str] | Mapping[str, Any],
        *,
        stuff: str | Path | None = None,
        **mask_options: Any,
    ) -> Self:
        """Read a fitted context, a config or a preset. `mask_options` go to `load_masks`."""
        config, rescorer = read_config(name), None
        if config.scores == "rescorer":
            if isinstance(name, Mapping):
                raise UsageError("scores: rescorer needs a fitted context's directory, not a dict")
            rescorer = Rescorer.from_file(get_config_path(name).parent / RESCORER)
        masks = None if stuff is None else load_masks(stuff, config.stuff, **mask_options)
        return cls(config, rescorer, masks)

    def __repr__(self) -> str:
        return f"<Context {self.config.origin!r}: {len(self.config.rules)} rules>"

    def validate_classes(self, classes: Iterable[str]) -> list[Rule]:
        """Return the rules that a detector of `classes` cannot use.

        Raises:
            UsageError: If the context does not fit `classes`.
        """
        if (names := tuple(classes)) in self._unused_rules:
            return self._unused_rules[names]
        if self.rescorer and not any(map(self.rescorer.has_class, names)):
            fitted = ", ".join(self.rescorer.classes[:_MAX_LISTED_CLASSES])
            raise UsageError(
                f"{self.config.origin} was fitted on other classes "
                f"({fitted}) than these ({', '.join(names[:_MAX_LISTED_CLASSES])})"
            )
        is_mined = self.rescorer and all(rule.support for rule in self.config.rules)
        unused = [] if is_mined else self.config.for_classes(list(names))[1]
        return self._unused_rules.setdefault(names, unused)

    def get_masks(self, scene: Scene, frame: Frame | None) -> Masks:
        return self.mask_source(scene, frame) if self.mask_source else {}

    def rescore_scene(self, scene: Scene, masks: Masks) -> tuple[Scene, Matches]:
        """Return `scene` with new scores, `detector_score` and `reasons`, and the rule matches."""
        if len(scene) > MAX_OBJECTS:
            raise InputError(
                f"{scene.source or 'the scene'} has {len(scene):,} objects, and a context takes up "
                f"to {MAX_OBJECTS:,}: remove those with the lowest scores"
            )
        matches = self.matcher.find_matches(scene, masks)
        scores, reasons = self.compute_scores(scene, matches)
        detector_score = scene.scores.copy()
        if scene.detector_score is not None and scene.reasons is not None:
            # After a second context, `detector_score` is still the detector's.
            for row in np.flatnonzero(~np.isnan(scene.detector_score)).tolist():
                if scene.reasons[row] is not None:
                    detector_score[row] = scene.detector_score[row]
                    reasons[row] = scene.reasons[row] + reasons[row]
        rescored = replace(
            scene, scores=scores, detector_score=detector_score, reasons=to_object_array(reasons)
        )
        return rescored, matches

    @staticmethod
    def find_dropped_objects(scene: Scene, threshold: float) -> tuple[DroppedObject, ...]:
        """Return the objects of a rescored scene that only rescoring moved below `threshold`."""
        assert scene.detector_score is not None
        is_dropped = (scene.scores < threshold) & (scene.detector_score >= threshold)
        if not is_dropped.any():
            return ()
        omitted = set(REQUIRED_FIELDS) - set(DroppedObject._fields)
        entries = (
            {key: value for key, value in obj.items() if key not in omitted}
            for obj in scene.select(is_dropped).to_dict(relations=False)["objects"]
            if obj["reasons"]
        )
        return tuple(filter(None, map(DroppedObject.from_dict, entries)))

    def compute_scores(self, scene: Scene, matches: Matches) -> tuple[FloatArray, list[list[str]]]:
        """Return each row's new score, and the reasons why it differs from the old one."""
        old = scene.scores
        if self.config.scores != "keep" and ((old < 0) | (old > 1)).any():
            raise InputError(f"{scene.source or 'the scene'}: scores must lie between 0 and 1")
        if self.rescorer and self._evidence:
            new, reasons = self.rescorer.rescore_scene(scene, matches, self._evidence)
        else:
            new, reasons = old.copy(), [[] for _ in range(len(scene))]
        if (self._boosts > 1).any():
            self._promote_in_place(scene, new, reasons, matches)
        is_unchanged = ~(np.abs(new - old) >= 10**-SCORE_DECIMALS)
        if self._unchanged_classes:
            labels = map(normalize_label, scene.labels)
            is_unchanged |= np.array([label in self._unchanged_classes for label in labels], bool)
        for row in np.flatnonzero(is_unchanged).tolist():
            reasons[row] = []
        return np.where(is_unchanged, old, new.round(SCORE_DECIMALS)), reasons

    def _promote_in_place(
        self, scene: Scene, scores: FloatArray, reasons: list[list[str]], matches: Matches
    ) -> None:
        promoted = promote_targets(scores, matches, self._boosts)
        for row, rule, anchor in zip(promoted.rows, promoted.rule, promoted.anchor, strict=True):
            reason = f"raised: {self.matcher.titles[rule]}"
            if anchor != STUFF:
                score = "" if np.isnan(scores[anchor]) else f" at {scores[anchor]:.2f}"
                reason += f" ({scene.labels[anchor]}{score})"
            reasons[row].append(reason)
        scores[promoted.rows] = promoted.scores

    def _get_boost(self, rule_index: int, rule: Rule) -> float:
        is_learned = self.config.scores == "rescorer" and rule.support and rule.boost is None
        if self.config.scores == "keep" or is_learned or not rule.is_spatial:
            return 1
        return rule.boost or (STUFF_BOOST if rule_index in self.matcher.stuff else BOOST)
