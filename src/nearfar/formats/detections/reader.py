"""Reading a detector's output in any supported format, which is detected from its content."""

import math
import re
import sys
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from io import TextIOWrapper
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

from nearfar.core.annotations import Dataset
from nearfar.core.errors import InputError, UsageError
from nearfar.core.scene import Scene
from nearfar.formats.datasets import coco, read_dataset
from nearfar.formats.datasets.yolo import CLASS_LIST
from nearfar.formats.detections import coco_results, mot_results, scenes, text_results
from nearfar.formats.file_discovery import EVERY_SPLIT, list_files
from nearfar.formats.media.sources import IMAGE_SUFFIXES, is_video
from nearfar.formats.media.stream_urls import format_missing_path
from nearfar.formats.text import (
    MAX_JSON_BYTES,
    MAX_TEXT_BYTES,
    MB,
    build_encoding_error,
    parse_json,
    read_json,
)

STDIN = Path("-")
LOOKAHEAD_SCENES = 200
"""Scene files have no class list, so this many scenes are read ahead to check a class name."""
_FORMAT_DETECTION_LINES = 20
_JSON_FORMATS = ("scenes", "coco", "coco-id", "coco-stem")
_TEXT_FORMAT = re.compile(r"kitti|mot|yolo(-(pose|segment|score|track|video|images))*")


@dataclass(frozen=True)
class Detections(Iterator[Scene | InputError]):
    """A stream of scenes, which yields an `InputError` for each unreadable one."""

    items: Iterator[Scene | InputError]
    format: str
    """scene lines, scene list, coco, yolo, kitti or mot."""
    files: Sequence[Path]
    """The input files, which no output may overwrite."""
    class_ids: Mapping[int | str, str] = field(default_factory=dict)
    label_files: Sequence[Path] = ()
    """The dataset's files, which no output may overwrite either."""

    def __next__(self) -> Scene | InputError:
        return next(self.items)


def read_detections(
    path: str | PathLike[str],
    dataset: Dataset | str | PathLike[str] | None = None,
    *,
    images: Path | None = None,
    image_size: tuple[int, int] | None = None,
    format: str | None = None,
    dataset_format: str | None = None,
    category_ids: str | None = None,
    fps: float | None = None,
    scoring: bool = False,
) -> Detections:
    """Read scenes or COCO results from a file (`-` is standard input), or text files of rows.

    COCO results need their `dataset`. Text files take each image's size from `dataset`, from
    `image_size` (width, height), or from the image: in `images` or in the default directories.
    `format`, `dataset_format` and `category_ids` override what is detected from the content, and
    `fps` gives times to frames without them. With `scoring`, scenes keep their stored relations.
    """
    if format and not is_detection_format(format):
        raise UsageError(
            f"`format={format!r}` is not scenes, coco, kitti, mot or yolo. "
            "coco may be followed by -id or -stem, and "
            "yolo by -pose, -segment, -score, -track, -video or -images"
        )
    if fps is not None and not 0 < fps < math.inf:
        raise UsageError(f"`fps={fps}` must be a positive number")
    path = Path(path)
    if path != STDIN and not path.exists():
        raise UsageError(f"{format_missing_path(path)}: no such file or directory")
    if path.is_file() and (path.suffix.lower() in IMAGE_SUFFIXES or is_video(path)):
        raise UsageError(f"{path} holds no detections: use `nearfar predict` to detect objects")
    if images is not None and not images.is_dir():
        raise UsageError(f"{images}: no such image directory")
    if dataset is not None and not isinstance(dataset, Dataset):
        dataset = read_dataset(dataset, EVERY_SPLIT, images=images, dataset_format=dataset_format)
    is_text = path.is_dir() or (path.suffix.lower() == ".txt" and not _contains_json(path))
    if format not in _JSON_FORMATS and (format or is_text):
        detections = _read_text_files(path, dataset, images, image_size, format, fps, scoring)
    elif path.is_dir():
        raise UsageError(f"`format={format!r}` needs a file, and {path} is a directory")
    elif image_size:
        raise UsageError("`image_size` is for text files: scenes and COCO files include the size")
    else:
        detections = _read_json(path, dataset, images, format, category_ids, scoring)
        if fps:
            detections = replace(
                detections, items=(_add_time(item, fps) for item in detections.items)
            )
    if category_ids and detections.format != "coco":
        raise UsageError(
            f"`category_ids` is for COCO results, and {path} holds {detections.format}"
        )
    if dataset is None:
        return detections
    label_files = {annotations.file for annotations in dataset.images if annotations.file}
    return replace(detections, label_files=list({dataset.path, *label_files}))


def is_detection_format(name: str) -> bool:
    return name in _JSON_FORMATS or bool(_TEXT_FORMAT.fullmatch(name))


def _add_time(item: Scene | InputError, fps: float) -> Scene | InputError:
    if isinstance(item, InputError) or item.time_s is not None:
        return item
    index = scenes.get_frame_index(item)
    return item if index is None else replace(item, time_s=round(index / fps, 6))


def _read_json(
    path: Path,
    dataset: Dataset | None,
    images: Path | None,
    format: str | None,
    category_ids: str | None,
    scoring: bool,
) -> Detections:
    name = "standard input" if path == STDIN else str(path)
    lines = _read_lines(path)
    head = list(islice(lines, 1))
    content = _try_parse_json(head[0][1]) if head else None
    is_json_lines = not head or _is_scene(content)
    if not is_json_lines:
        # The first line may be an invalid scene, or a tool's log output.
        head += islice(lines, _FORMAT_DETECTION_LINES)
        is_list = content is None and re.match(rb"\s*\[\s*(\{|$)", head[0][1])
        values = (_try_parse_json(line) for _, line in head[1:])
        is_json_lines = not is_list and any(map(_is_scene, values))
        is_json_lines |= content is not None and len(head) > 1
    is_coco = format not in (None, "scenes")
    if is_json_lines and not is_coco:
        items = scenes.parse_lines(chain(head, lines), name, scoring)
        return Detections(items, "scene lines", [path])
    if content is None:
        is_file = path != STDIN and path.is_file()
        content = read_json(path) if is_file else _parse_stream(chain(head, lines), name)
    if isinstance(content, dict) and "annotations" in content and "objects" not in content:
        if dataset is None or "categories" in content:
            dataset = coco.read_dataset(path, content, images)
            format, is_coco, category_ids = "coco-id", True, category_ids or "dataset"
        content = content["annotations"]
    if is_coco and not isinstance(content, list):
        raise InputError(f"{name} holds neither a list of COCO results nor COCO annotations")
    if is_coco or (
        not format and isinstance(content, list) and _are_coco_results(content, dataset)
    ):
        if dataset is None:
            raise UsageError(f"{name} holds COCO results: pass their `dataset` too")
        classes = coco_results.resolve_class_ids(content, path, dataset, category_ids)
        items = coco_results.read_results(content, path, dataset, classes, format)
        return Detections(items, "coco", [path], classes)
    entries = content if isinstance(content, list) else [content]
    items = scenes.parse_list(entries, name, scoring)
    return Detections(items, "scene list" if entries is content else "scene lines", [path])


def _read_text_files(
    path: Path,
    dataset: Dataset | None,
    images: Path | None,
    image_size: tuple[int, int] | None,
    format: str | None,
    fps: float | None,
    scoring: bool,
) -> Detections:
    if path == STDIN:
        raise UsageError(f"`format={format!r}` needs a file: standard input is for JSON")
    files = [path]
    if path.is_dir():
        # Ultralytics saves its rows under labels/, and KITTI's benchmark expects them under data/.
        directories = (path, path / "labels", path / "data")
        listings = (
            [file for file in list_files(directory, {".txt"}) if file.name.lower() != CLASS_LIST]
            for directory in directories
        )
        sequences = [*path.glob("det/det.txt")] or sorted(path.glob("*/det/det.txt"))
        if not (files := sequences or next(filter(None, listings), [])):
            raise UsageError(f"{path} holds no YOLO, KITTI or MOT text file")
    format = format or text_results.detect_format(files, dataset)
    if format == "mot":
        items = mot_results.read_files(files, dataset, images, image_size, fps)
        return Detections(items, format, files)
    format_name = format.partition("-")[0]
    is_yolo = format_name == "yolo"
    classes = text_results.find_yolo_classes(files[0].parent, dataset) if is_yolo else {}
    items = text_results.read_files(
        files, format, classes, dataset, images, image_size, fps, scoring
    )
    return Detections(items, format_name, files, classes)


def _read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the non-blank lines with their line numbers. A pipe can be read only once."""
    # A JSON file may be a single line. A larger file, or a pipe, has a lower limit per line.
    fits_json_limit = path != STDIN and path.is_file() and path.stat().st_size <= MAX_JSON_BYTES
    limit = MAX_JSON_BYTES if fits_json_limit else MAX_TEXT_BYTES
    # Text mode accepts any newline. Latin-1 preserves the bytes, so a bad line fails alone.
    with TextIOWrapper(sys.stdin.buffer if path == STDIN else path.open("rb"), "latin-1") as text:
        lines = iter(lambda: text.readline(limit + 1).encode("latin-1"), b"")
        for line_number, line in enumerate(lines, 1):
            if len(line) > limit:
                raise InputError(
                    f"{path}, line {line_number} is over the limit of {limit // MB} MB for a line "
                    f"in a pipe, or in a file of over {MAX_JSON_BYTES // MB:,} MB"
                )
            if line.startswith((b"\xff\xfe", b"\xfe\xff")):
                raise build_encoding_error(path)
            if (line := line.removeprefix(BOM_UTF8)).strip():
                yield line_number, line


def _parse_stream(lines: Iterator[tuple[int, bytes]], name: str) -> Any:
    """Parse a pipe as one JSON value. Blank lines are restored, to keep errors' line numbers."""
    text, previous_line_number = bytearray(), 0
    for line_number, line in lines:
        text += b"\n" * (line_number - previous_line_number - 1) + line
        previous_line_number = line_number
        if len(text) > MAX_TEXT_BYTES:
            raise InputError(f"{name} is over the limit of {MAX_TEXT_BYTES // MB} MB: pass a file")
    return parse_json(bytes(text), name)


def _try_parse_json(line: bytes) -> Any:
    with suppress(InputError):
        return parse_json(line, "")
    return None


def _is_scene(value: Any) -> bool:
    return isinstance(value, dict) and "objects" in value


def _contains_json(path: Path) -> bool:
    with suppress(InputError):
        return next(_read_lines(path), (0, b""))[1].lstrip().startswith((b"{", b"["))
    return False


def _are_coco_results(entries: list[Any], dataset: Dataset | None) -> bool:
    if not entries:
        return dataset is not None
    first = entries[0]
    return (
        isinstance(first, dict) and "objects" not in first and bool({"bbox", "image_id"} & {*first})
    )
