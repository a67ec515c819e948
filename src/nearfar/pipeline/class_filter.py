"""Validation of the `classes` option."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice

from nearfar.core.errors import InputError, UsageError, find_misspelled, suggest_name
from nearfar.core.scene import Scene
from nearfar.ordering.classes import UNKNOWN_CLASS
from nearfar.ordering.orderer import load_orderer

logger = logging.getLogger("nearfar")


def reject_unknown_classes(requested: Iterable[str], classes: Collection[str]) -> None:
    """Raise `UsageError` for a name in `requested` that is not in `classes`."""
    for name in requested:
        if name not in classes:
            raise UsageError(
                f"`classes` has the unknown class {name!r}{suggest_name(name, classes)}"
            )


def reject_misspelled_classes(requested: Iterable[str], labels: Collection[str]) -> None:
    """Raise only for a likely misspelling: without a class list, a valid class may be absent."""
    reject_unknown_classes(find_misspelled(_find_unfamiliar(requested, labels), labels), labels)


def check_requested_classes(
    scenes: Iterable[Scene | InputError],
    requested: Sequence[str],
    derived: Iterable[str],
    lookahead: int,
) -> Iterator[Scene | InputError]:
    """Yield `scenes`, which have no class list, while checking `requested` against their labels.

    A misspelling within the first `lookahead` scenes raises. Any other absent class is logged.
    """
    stream = iter(scenes)
    head = list(islice(stream, lookahead))
    labels = set(derived).union(*(scene.labels for scene in head if isinstance(scene, Scene)))
    if labels and len(head) < lookahead:
        reject_unknown_classes(_find_unfamiliar(requested, labels), labels)
    reject_misspelled_classes(requested, labels)
    for scene in chain(head, stream):
        if isinstance(scene, Scene):
            labels.update(scene.labels)
        yield scene
    for name in requested:
        if name not in labels:
            logger.warning("note: no scene has the class %r%s", name, suggest_name(name, labels))


def _find_unfamiliar(requested: Iterable[str], labels: Collection[str]) -> list[str]:
    """Return the absent names, except classes that the bundled orderer knows and no label means."""
    table = load_orderer().table
    absent = [name for name in requested if name not in labels]
    present_ids = {UNKNOWN_CLASS, *map(table.get_class_id, labels)}
    return [name for name in absent if table.get_class_id(name) in present_ids]
