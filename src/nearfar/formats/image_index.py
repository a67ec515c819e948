"""The index from an image's name, as a label, result or pair file writes it, to the image."""

import unicodedata
from collections.abc import Callable, Iterable
from itertools import takewhile
from operator import eq
from typing import Any, TypeVar

from nearfar.formats.media.sources import IMAGE_SUFFIXES

Item = TypeVar("Item")


def get_stem(name: str) -> str:
    """Return a POSIX or Windows path without its directories and its image suffix."""
    name = name.replace("\\", "/").rstrip("/").rpartition("/")[2]
    prefix, dot, suffix = name.rpartition(".")
    return prefix if prefix and (dot + suffix).lower() in IMAGE_SUFFIXES else name


def normalize_stem(name: str) -> str:
    """Return the stem, case-folded and in NFC: macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", get_stem(name)).casefold()


class ImageIndex(dict[str, list[Item]]):
    """Items that have an image path, grouped by `get_key` of that path.

    >>> index = ImageIndex(["data/train/1.jpg", "data/val/1.jpg"])
    >>> index.find_matches("val/1.png"), len(index.find_matches("1")), index.find_matches("2")
    (['data/val/1.jpg'], 2, [])
    """

    def __init__(
        self,
        items: Iterable[Item],
        get_path: Callable[[Item], str] = str,
        get_key: Callable[[str], str] = get_stem,
    ) -> None:
        self._get_path, self._get_key = get_path, get_key
        for item in items:
            self.setdefault(get_key(get_path(item)), []).append(item)

    def find_matches(self, name: str, key: str | None = None) -> list[Item]:
        """Return the items whose paths match `name` best: several if it is ambiguous.

        The candidates are those under `key`, by default the key of `name`. They are ranked by
        their directories, innermost first, and then by their exact stem and file name.
        """
        candidates = self.get(self._get_key(name) if key is None else key, [])
        return select_maxima(candidates, lambda item: _score_match(name, self._get_path(item)))


def select_maxima(items: list[Item], score: Callable[[Item], Any]) -> list[Item]:
    """Return all items that tie for the highest score."""
    if len(items) < 2:
        return items
    best_score = max(scores := [score(item) for item in items])
    return [item for item, value in zip(items, scores, strict=True) if value == best_score]


def have_compatible_directories(first: str, second: str) -> bool:
    """Return whether one path's directories end with all of the other's, in any letter case."""
    directories = (_split_reversed(path.casefold())[1:] for path in (first, second))
    return all(left == right for left, right in zip(*directories, strict=False))


def _score_match(name: str, path: str) -> tuple[int, ...]:
    return (
        _count_common_directories(name.casefold(), path.casefold()),
        _count_common_directories(name, path),
        get_stem(name) == get_stem(path),
        # An equal suffix is no evidence for a path in another directory.
        _split_reversed(name)[:1] == _split_reversed(path)[:1]
        and have_compatible_directories(name, path),
    )


def _count_common_directories(first: str, second: str) -> int:
    return sum(takewhile(bool, map(eq, _split_reversed(first)[1:], _split_reversed(second)[1:])))


def _split_reversed(path: str) -> list[str]:
    """Return the file name, then the directories, innermost first."""
    return [part for part in path.replace("\\", "/").split("/")[::-1] if part not in ("", ".")]
