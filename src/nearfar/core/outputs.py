"""Writing the files that a user asks for, without losing a file that cannot be made again.

Each output gets a stamp with the SHA-256 of its content, which shows that nearfar wrote the file
and that it is unedited, in any format. The stamp is an extended attribute. Where Python or the
file system has none, it is a file in a hidden directory beside the output.
"""

import hashlib
import logging
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from nearfar.core.errors import InputError, UsageError
from nearfar.core.files import create_temporary_file, replace_file, resolve_links, write_atomic

_STAMP_ATTRIBUTE, _STAMP_DIRECTORY = "user.nearfar.stamp", ".nearfar"
_PARTIAL_PREFIX = "partial."
_COMPOUND_SUFFIX = re.compile(r"(?:\.nearfar|\.ls)?\.[^.]*$|$")

logger = logging.getLogger("nearfar")


@dataclass
class Progress:
    """The state of a run, which decides whether its result may replace an earlier one."""

    is_live: bool = False
    """Whether an input is a stream, which cannot be read again."""
    done_count: int = 0
    failed_count: int = 0
    is_interrupted: bool = False


class _Stamp(NamedTuple):
    done_count: int
    is_interrupted: bool


def check_outputs(paths: Iterable[Path], *, overwrite: bool = False) -> None:
    """Raise `UsageError` if `write_output` would refuse one of `paths`. Call it before the work."""
    for path in paths:
        if cause := _find_conflict(path, overwrite):
            raise UsageError(f"{path} would be overwritten, but {cause}")


@contextmanager
def write_output(
    path: Path, *, overwrite: bool = False, progress: Progress | None = None
) -> Iterator[Path]:
    """Yield the path to write, whose content replaces `path` if the block succeeds.

    Args:
        path: The output. Its mode is kept, and a symbolic link is followed.
        overwrite: Whether to replace a file that nearfar did not write, or that was edited.
        progress: Read when the block ends. A partial result that would replace a more complete
            one is saved as `partial.NAME`. A live run writes directly to a new file.

    Raises:
        UsageError: As `check_outputs` does.
        InputError: If `path` was edited during the block. The result is saved as a partial one.
    """
    progress = progress or Progress()
    if progress.is_live:
        yield _create_recording(path)
        return
    check_outputs([path], overwrite=overwrite)
    with create_temporary_file(path) as temporary_path:
        yield temporary_path
        destination, conflict = path, _find_conflict(path, overwrite)
        if cause := conflict or _find_loss(path, overwrite, progress):
            destination = _get_partial_path(path)
            while _find_conflict(destination, overwrite=False):
                destination = _get_partial_path(destination)
            logger.warning("note: %s was kept, since %s: see %s", path, cause, destination)
        _commit_file(temporary_path, destination, progress)
    if conflict:
        raise InputError(f"{path} changed during the run, and was not replaced")
    partial_path = _get_partial_path(path)
    if destination == path and not progress.is_interrupted and _read_stamp(partial_path):
        partial_path.unlink()


def _find_conflict(path: Path, overwrite: bool) -> str | None:
    """Return why `path` must not be replaced. A directory is left to fail when it is written."""
    try:
        status = path.stat()
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None if stat.S_ISDIR(status.st_mode) else "it is not a regular file"
    # An empty file is a placeholder, as from `mktemp`. But empty labels state "no objects".
    if overwrite or not (status.st_size or path.suffix.lower() == ".txt"):
        return None
    if not status.st_mode & stat.S_IWUSR:
        return "it is read-only (`overwrite=True` replaces it)"
    if not _read_stamp(path):
        return "nearfar did not write it, or it was edited (`overwrite=True` replaces it)"
    return None


def _find_loss(path: Path, overwrite: bool, progress: Progress) -> str | None:
    """Return why the result of `progress` is less complete than `path`."""
    if not (progress.is_interrupted or (progress.failed_count and not overwrite)):
        return None
    if not (path.is_file() and path.stat().st_size):
        return None
    stamp = _read_stamp(path)
    if progress.is_interrupted and not (stamp and stamp.is_interrupted):
        return "this run was interrupted"
    if stamp and stamp.done_count > progress.done_count:
        return f"it has {stamp.done_count:,} results, and this run has {progress.done_count:,}"
    return None


def _get_partial_path(path: Path) -> Path:
    target = resolve_links(path) if path.is_symlink() else path
    return target.with_name(_PARTIAL_PREFIX + target.name)


def _commit_file(temporary_path: Path, path: Path, progress: Progress) -> None:
    text = f"{_hash_file(temporary_path)} {progress.done_count} {progress.is_interrupted:d}"
    try:
        os.setxattr(temporary_path, _STAMP_ATTRIBUTE, text.encode())
    except (AttributeError, OSError):
        replace_file(temporary_path, path)
        write_atomic(_get_stamp_path(path), text.encode())
    else:
        replace_file(temporary_path, path)


def _read_stamp(path: Path) -> _Stamp | None:
    """Return None unless nearfar wrote exactly the current content of `path`."""
    with suppress(OSError, ValueError):
        try:
            text = os.getxattr(path, _STAMP_ATTRIBUTE)
        except (AttributeError, OSError):
            text = _get_stamp_path(path).read_bytes()
        digest, done_count, is_interrupted = text.decode().split()
        if path.is_file() and digest == _hash_file(path):
            return _Stamp(int(done_count), is_interrupted == "1")
    return None


def _get_stamp_path(path: Path) -> Path:
    target = resolve_links(path)
    return target.parent / _STAMP_DIRECTORY / f"{target.name}.stamp"


def _hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _create_recording(path: Path) -> Path:
    """Create `path`, or if it has content, a file with the UTC time in its name.

    A recording has no stamp, so no later run replaces it by default.
    """
    resolve_links(path).parent.mkdir(parents=True, exist_ok=True)
    if path.is_file() and not path.stat().st_size:
        return path
    recording, started_at = resolve_links(path), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    mode = stat.S_IMODE(path.stat().st_mode) | stat.S_IWUSR if path.is_file() else 0o666
    for attempt in count():
        with suppress(FileExistsError):
            recording.touch(mode, exist_ok=False)
            break
        tag = f"-{started_at}-{attempt + 1}" if attempt else f"-{started_at}"
        recording = path.with_name(_COMPOUND_SUFFIX.sub(rf"{tag}\g<0>", path.name, count=1))
    if attempt:
        logger.warning("note: %s exists, so this recording is %s", path, recording)
    return recording
