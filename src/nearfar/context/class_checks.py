"""Checking that a context fits the classes of a detector, or of stored scenes.

Findings that are not errors are logged as warnings on the `nearfar` logger.
"""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from nearfar.context.stages import ContextStages
from nearfar.core.errors import InputError, find_misspelled
from nearfar.core.scene import Scene
from nearfar.formats.detections.reader import LOOKAHEAD_SCENES, STDIN, Detections

_MAX_LISTED_RULES = 5
_MAX_LISTED_CLASSES = 8

logger = logging.getLogger("nearfar")


def check_detector_classes(context: ContextStages, classes: Iterable[str]) -> None:
    """Raise `UsageError` if `context` does not fit `classes`, and log the rules that are unused."""
    if titles := list(dict.fromkeys(rule.title for rule in context.validate_classes(classes))):
        named, omitted = titles[:_MAX_LISTED_RULES], titles[_MAX_LISTED_RULES:]
        suffix = f" and {len(omitted)} more" if omitted else ""
        logger.warning("note: unused rules, with missing classes: %s%s", "; ".join(named), suffix)
    _log_missing_masks(context)


def check_scene_classes(
    context: ContextStages, detections: Detections
) -> Iterator[Scene | InputError]:
    """Yield `detections` while checking their classes against `context`.

    Without a class list, an absent class may only be rare, so only a likely misspelling raises.
    """
    if detections.class_ids:
        check_detector_classes(context, detections.class_ids.values())
        yield from detections
        return
    _log_missing_masks(context)
    lookahead = 0 if STDIN in detections.files else LOOKAHEAD_SCENES
    head = list(islice(detections, lookahead))
    labels = {label for scene in head if isinstance(scene, Scene) for label in scene.labels}
    _reject_misspelled_classes(context, labels)
    if len(head) < lookahead:
        _reject_unfitted_classes(context, labels)
    for scene in chain(head, detections):
        if isinstance(scene, Scene):
            labels.update(scene.labels)
        yield scene
    _reject_unfitted_classes(context, labels)
    if labels and not context.rescorer and (absent := context.config.find_unmapped(labels)):
        logger.warning(
            "note: in %s, the rules name classes that no scene had: %s. The scenes had: %s",
            context.config.origin,
            ", ".join(absent[:_MAX_LISTED_CLASSES]),
            ", ".join(sorted(labels)[:_MAX_LISTED_CLASSES]),
        )


def _log_missing_masks(context: ContextStages) -> None:
    if not context.mask_source and (
        names := ", ".join(dict.fromkeys(context.matcher.stuff.values()))
    ):
        logger.warning("note: the rules about %s are unused without masks (`stuff`)", names)


def _reject_unfitted_classes(context: ContextStages, labels: set[str]) -> None:
    if context.rescorer and labels and not any(map(context.rescorer.has_class, labels)):
        context.validate_classes(sorted(labels))


def _reject_misspelled_classes(context: ContextStages, labels: set[str]) -> None:
    config = context.config
    names = (name for rule in config.rules for name in (rule.sentence.target, rule.sentence.anchor))
    in_rules = {member for name in names for member in config.get_members(name)}
    absent = [
        member for name in config.find_unmapped(labels) for member in config.get_members(name)
    ]
    if misspelled := find_misspelled(absent, labels - in_rules - {*config.leave_alone}):
        configured = {*in_rules, *chain(*config.classes.values()), *config.leave_alone}
        configured.update(config.local.classes if config.local else ())
        config.for_classes([*labels, *configured.difference(misspelled)])
