"""Expanding files, directories and glob patterns to input sources, and prefetching them."""

import glob
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from nearfar.core.errors import InputError
from nearfar.formats.directory_walk import SYSTEM_DIRECTORY_PREFIXES, walk_directory
from nearfar.formats.media.stream_urls import StreamUrl, format_missing_path, parse_stream_url

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".heic", ".heif", ".hif", ".avif"}
    | {".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pnm", ".jp2"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".m2ts"}
    | {".ts", ".flv", ".wmv", ".ogv", ".mxf", ".h264", ".264", ".h265", ".hevc", ".mjpeg", ".mjpg"}
)
# Files that often lie beside images in large numbers. Any other unknown suffix is probed.
_DATA_SUFFIXES = frozenset(
    {".txt", ".xml", ".json", ".jsonl", ".ndjson", ".csv", ".yaml", ".yml", ".xmp", ".npy", ".html"}
)
VISUALIZATION_SUFFIX = ".nearfar"
"""The end of a visualization's stem, which excludes it from the inputs of later runs."""

Source = Path | StreamUrl
Item = TypeVar("Item")
Result = TypeVar("Result")


def is_video(source: Source) -> bool:
    """A file of an unknown suffix is identified by its content."""
    if isinstance(source, StreamUrl) or (suffix := source.suffix.lower()) in VIDEO_SUFFIXES:
        return True
    if suffix in IMAGE_SUFFIXES or suffix in _DATA_SUFFIXES or not is_file(source):
        return False
    from nearfar.formats.media.video_decoder import has_video_stream

    return has_video_stream(source)


def is_file(source: str | os.PathLike[str] | StreamUrl) -> bool:
    """Return False for a stream, a camera or a pipe, whose frames must not be buffered."""
    return not isinstance(source, StreamUrl) and os.path.isfile(source)  # noqa: PTH113


def is_visualization(path: Path) -> bool:
    return path.stem.endswith(VISUALIZATION_SUFFIX)


def format_source(source: object) -> str:
    """Return the source as a string, with undecodable bytes escaped for JSON and terminals."""
    return os.fsencode(str(source)).decode(errors="backslashreplace")


def expand_sources(sources: Iterable[str | Path]) -> Iterator[Source | InputError]:
    """Yield each file or stream once, and an error for each source that has none.

    A file is accepted under any name. A directory (recursively) and a glob pattern yield their
    images and videos in natural order, without hidden files and nearfar's own visualizations.
    """
    visited = set()
    for source in sources:
        for expanded in _expand_source(os.fspath(source)):
            key = expanded.absolute() if isinstance(expanded, Path) else expanded
            if key not in visited:
                visited.add(key)
                yield expanded


def prefetch_map(
    function: Callable[[Item], Result], items: Iterable[Item], *, threads: int = 1
) -> Iterator[Result | InputError]:
    """`map`, with `threads` workers that run up to `2 * threads` items ahead of the caller.

    An `InputError` is yielded instead of its item's result, so that the other items still run.

    >>> list(prefetch_map(str.upper, "abc"))
    ['A', 'B', 'C']
    """

    def call_safely(item: Item) -> Result | InputError:
        try:
            return function(item)
        except InputError as error:
            return error

    pending: deque[Future[Result | InputError]] = deque()
    executor = ThreadPoolExecutor(threads, "nearfar-prefetch")
    try:
        try:
            for item in items:
                pending.append(executor.submit(call_safely, item))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
        except InputError:  # The preceding items are valid, as in a truncated video.
            yield from (future.result() for future in pending)
            raise
        yield from (future.result() for future in pending)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def _expand_source(source: str) -> Sequence[Source | InputError]:
    if url := parse_stream_url(source):
        if Path(url.raw).suffix.lower() in IMAGE_SUFFIXES:
            return [InputError(f"{url}: images must be local files: download it first")]
        return [url]
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
    if source and os.path.isdir(path):  # noqa: PTH112 (Path's raises for a long name)
        matches, cause = [path], "no images or videos here"
    elif source and os.path.lexists(path):
        return [path]
    elif glob.escape(source) != source:
        matches = list(filter(_is_visible, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
        cause = "no images or videos match"
    else:
        matches, cause = [], "no such file or directory"
    files: list[Path | InputError] = []
    visited: set[str] = set()
    for match in sorted(matches, key=_get_natural_key):
        if os.path.isdir(match):  # noqa: PTH112
            files += walk_directory(match, ("",), visited, sort_key=_get_natural_key)
        else:
            files.append(match)
    files = [file for file in files if isinstance(file, InputError) or _is_input(file)]
    return files or [InputError(f"{format_missing_path(source)}: {cause}")]


def _is_input(path: Path) -> bool:
    return not is_visualization(path) and (path.suffix.lower() in IMAGE_SUFFIXES or is_video(path))


def _is_visible(path: Path) -> bool:
    is_system = any(part.startswith(SYSTEM_DIRECTORY_PREFIXES) for part in path.parts)
    return not is_system and not path.name.startswith(".")


def _get_natural_key(path: Path | str) -> tuple[list[str | int], str]:
    """Return a sort key that puts frame2 before frame10."""
    parts = re.split(r"([0-9]+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)
