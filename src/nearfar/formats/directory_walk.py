"""Directory traversal that skips hidden entries and follows symbolic links."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nearfar.core.errors import InputError

SYSTEM_DIRECTORY_PREFIXES = ("__MACOSX", "@eaDir", "$RECYCLE", "System Volume Information")


def walk_directory(
    directory: Path,
    suffixes: tuple[str, ...],
    visited: set[str],
    *,
    recursive: bool = True,
    sort_key: Callable[[str], Any] = str,
) -> Iterator[Path | InputError]:
    """Yield the files with one of `suffixes`, depth first, and an error per unreadable directory.

    Suffixes match in any letter case, and `sort_key` orders the names within a directory.
    `visited` collects the real paths of the directories, so that a cycle of links terminates.
    """
    if (real_path := os.path.realpath(directory)) in visited:
        return
    visited.add(real_path)
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: sort_key(entry.name))
    except OSError as error:
        yield InputError(f"{directory}: {error.strerror}")
        return
    for entry in entries:
        if (name := entry.name).startswith("."):
            continue
        # `entry.is_dir` needs no system call, but raises for a link that cannot be resolved.
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # noqa: PTH112
            if name.lower().endswith(suffixes):
                yield directory / name
        elif recursive and not name.startswith(SYSTEM_DIRECTORY_PREFIXES):
            yield from walk_directory(directory / name, suffixes, visited, sort_key=sort_key)
