"""Atomic file writes: neither a concurrent reader nor a crash leaves a partial file visible."""

import os
import shutil
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from nearfar.core.errors import UsageError


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    with create_temporary_file(path) as temporary_path:
        yield temporary_path
        replace_file(temporary_path, path)


def write_atomic(path: Path, content: bytes) -> None:
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def create_temporary_file(path: Path) -> Iterator[Path]:
    """Yield a hidden file beside the target of `path`, with its group and its permissions."""
    target = resolve_links(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f"{_get_temporary_prefix(target)}{uuid4().hex}{path.suffix}")
    try:
        temporary_path.touch(0o600 if target.is_file() else 0o666, exist_ok=False)
        if target.is_file():
            status = target.stat()
            # Only root may change the user, and Windows has no `chown`.
            for user_id in (-1, status.st_uid):
                with suppress(OSError, AttributeError):
                    os.chown(temporary_path, user_id, status.st_gid)
            with suppress(OSError):  # Some file systems have no modes.
                shutil.copystat(target, temporary_path)  # It includes the access control list.
                temporary_path.chmod(status.st_mode | stat.S_IRUSR | stat.S_IWUSR)
        yield temporary_path
    except OSError as error:
        if error.filename != str(temporary_path):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_file(source: Path, path: Path) -> None:
    """Rename `source` to the target of `path`, whose mode it takes. A symbolic link is kept."""
    with suppress(OSError):
        shutil.copymode(path, source)
    source.replace(resolve_links(path))


def remove_temporary_files(path: Path) -> None:
    """Remove the files that killed processes left while writing `path`."""
    target = resolve_links(path)
    for temporary_path in target.parent.glob(f"{_get_temporary_prefix(target)}*"):
        temporary_path.unlink(missing_ok=True)


def resolve_links(path: Path) -> Path:
    """Unlike `Path.resolve` before Python 3.13, this does not raise for a cycle of links."""
    return Path(os.path.realpath(path))


def reject_overwrite(output: Path, inputs: Iterable[Path]) -> None:
    """Raise `UsageError` if `output` is the same file as one of `inputs`."""
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise UsageError(f"{output} is an input, and would be overwritten: choose another path")


def _get_temporary_prefix(path: Path) -> str:
    return f".partial-{zlib.crc32(os.fsencode(path.name)):08x}"
