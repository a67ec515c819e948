"""Writing a stream of scenes: as scenes, as CSV, or in the format that they were read from."""

import csv
import io
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path, PureWindowsPath
from typing import Any

import orjson

from nearfar.core.errors import InputError, UsageError, capture_input_error
from nearfar.core.files import reject_overwrite
from nearfar.core.outputs import Progress, check_outputs, write_output
from nearfar.core.scene import Scene
from nearfar.formats import label_studio
from nearfar.formats.datasets import yolo
from nearfar.formats.detections import coco_results, mot_results, text_results
from nearfar.formats.detections.reader import STDIN, Detections
from nearfar.formats.detections.scenes import to_line
from nearfar.formats.image_index import get_stem, normalize_stem

_SUFFIXES = (".csv", ".json", ".jsonl", ".ndjson")
_PER_IMAGE_FORMATS = ("yolo", "kitti")
_SCENE_COLUMNS = ("source", "frame", "time_s", "width", "height", "focal_px")
_OBJECT_COLUMNS = (
    *("id", "label", "score", "x1", "y1", "x2", "y2", "order", "rank", "layer"),
    *("depth_m", "lateral_m", "track", "closing_speed_mps", "detector_score"),
)
# Last, so that the other columns keep their indices.
_TRAILING_SCENE_COLUMNS = ("focal_source",)
_JSON_LIST_END = b"\n]\n"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")

logger = logging.getLogger("nearfar")


def write_detections(
    scenes: Iterable[Scene],
    out: Path,
    like: Detections | None = None,
    *,
    relations: bool = True,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Stream `scenes` to `out`, in the format that its suffix selects.

    `.jsonl` has one scene per line and `.csv` one object per row. `.json` is a list of scenes, or
    has the format of `like` if that is JSON too. A directory or a `.txt` takes the YOLO or KITTI
    format of `like`. Any other `.txt` holds the MOT rows of one video. `.ls.json` holds Label
    Studio tasks. `overwrite` and `progress` are as in `write_output`.
    """
    check_destination(out, like, overwrite=overwrite, is_live=bool(progress and progress.is_live))
    input_format, suffix = like.format if like else None, out.suffix.lower()
    if out.name.lower().endswith(label_studio.SUFFIX):
        label_studio.write_tasks(
            scenes, out, relations=relations, overwrite=overwrite, progress=progress
        )
        return
    if like and input_format == "mot" and suffix not in (*_SUFFIXES, ".txt"):
        for source, frames in groupby(scenes, lambda scene: scene.source):
            file_name = f"{PureWindowsPath(source or '').name}.txt"
            write_detections(frames, out / file_name, overwrite=overwrite, progress=progress)
        return
    if like and input_format in _PER_IMAGE_FORMATS and suffix not in _SUFFIXES:
        _write_text_files(scenes, out, like, overwrite)
        return
    lines: Iterable[bytes] = _encode_scene_lines(scenes, relations, progress)
    is_list = suffix == ".json" and not (
        like and input_format == "scene lines" and like.files[0].suffix.lower() == ".json"
    )
    if suffix == ".csv":
        lines = _encode_csv_lines(scenes)
    elif suffix == ".txt":
        lines = mot_results.encode_mot_lines(scenes)
    elif is_list and like and input_format == "coco":
        lines = _encode_coco_results(scenes, like)
    end = _JSON_LIST_END if is_list else b""
    with write_output(out, overwrite=overwrite, progress=progress) as path, path.open("wb") as file:
        for line in _encode_json_items(lines) if is_list else lines:
            file.write(line)
            if progress and progress.is_live:  # A recording is valid after every scene.
                file.write(end)
                file.flush()
                file.seek(-len(end), os.SEEK_CUR)
        file.write(end)


def check_destination(
    out: Path, like: Detections | None, *, overwrite: bool = False, is_live: bool = False
) -> None:
    """Reject an `out` of unknown format, or one that would overwrite an input or a user's file."""
    inputs, paths = [*like.files, *like.label_files] if like else [], [out]
    if STDIN in inputs and _is_standard_input(out):
        inputs.append(out)
    reject_overwrite(out, inputs)
    if out.name.lower().endswith(label_studio.SUFFIX):
        paths.append(label_studio.get_config_path(out))
        reject_overwrite(paths[-1], inputs)
    suffix = out.suffix.lower()
    if like and like.format == "mot" and suffix not in (*_SUFFIXES, ".txt"):
        reject_overwrite(out, {file.parent for file in inputs})
        paths = [] if out.is_dir() else paths  # Each video's file is checked when it is written.
    elif not like or like.format not in _PER_IMAGE_FORMATS or suffix in _SUFFIXES:
        if out.is_dir() or suffix not in (*_SUFFIXES, ".txt"):
            raise UsageError(
                f"{out} must be a file that ends in .jsonl, .json or .csv (or .txt, for MOT)"
            )
    elif suffix != ".txt":
        reject_overwrite(out, {file.parent for file in inputs if file.suffix.lower() == ".txt"})
        if out.exists() and not out.is_dir():
            raise UsageError(f"{out} is a file: pass a directory, or a .jsonl, .json or .csv file")
        paths = [out / file.name for file in like.files]
    elif len(like.files) > 1:
        raise UsageError(f"{out} can hold only one image's rows: pass a directory as `out`")
    check_outputs([] if is_live else paths, overwrite=overwrite)


def _is_standard_input(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))
    return False


def _encode_scene_lines(
    scenes: Iterable[Scene], relations: bool, progress: Progress | None
) -> Iterator[bytes]:
    """With `progress`, a scene whose relations exhaust memory is counted as failed, and omitted."""
    for scene in scenes:
        line = capture_input_error(partial(to_line, relations=relations), scene)
        if not isinstance(line, InputError):
            yield line
        elif progress is None:
            raise line
        else:
            logger.error("error: %s: pass `relations=False`", line)
            progress.done_count -= 1
            progress.failed_count += 1


def _encode_json_items(values: Iterable[bytes]) -> Iterator[bytes]:
    """Yield a JSON list without its end."""
    yield b"["
    for index, value in enumerate(values):
        yield (b",\n" if index else b"\n") + value.rstrip()


def _encode_coco_results(scenes: Iterable[Scene], like: Detections) -> Iterator[bytes]:
    ids = {name: key for key, name in like.class_ids.items()}
    for scene in scenes:
        for result in coco_results.to_coco_results(scene, _get_class_ids(scene, ids)):
            yield orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY)


def _get_class_ids(scene: Scene, ids: dict[str, int | str]) -> list[int | str]:
    try:
        return [ids[label] if ids else int(label) for label in scene.labels]
    except (KeyError, ValueError):
        unknown = next(name for name in scene.labels if name not in ids and not name.isdecimal())
        raise UsageError(
            f"the input's format has no id for the class {unknown!r}: write .jsonl or .csv"
        ) from None


def _write_text_files(
    scenes: Iterable[Scene], out: Path, like: Detections, overwrite: bool
) -> None:
    unused_names = {file.stem: file.name for file in like.files}
    padded_stems = {re.sub(r"_0+(?=\d+$)", "_", stem): stem for stem in unused_names}
    is_single_file = out.suffix.lower() == ".txt"
    ids = {name: key for key, name in like.class_ids.items()}
    for scene in scenes:
        if like.format == "kitti":
            rows = text_results.to_kitti_rows(scene)
        else:
            rows = yolo.to_rows(scene, _get_class_ids(scene, ids))
        file = out if is_single_file else out / _pop_file_name(scene, unused_names, padded_stems)
        with write_output(file, overwrite=overwrite) as path:
            path.write_bytes("".join(f"{row}\n" for row in rows).encode())


def _pop_file_name(scene: Scene, unused_names: dict[str, str], padded_stems: dict[str, str]) -> str:
    """Return the name of the text file that `scene` was read from, by its stem."""
    name = PureWindowsPath(scene.source or "").name
    if scene.frame is not None:  # The number may have leading zeros.
        name = padded_stems.get(f"{name}_{scene.frame}", name)
    for stem in (name, get_stem(name)):
        if stem in unused_names:
            return unused_names.pop(stem)
    for stem in unused_names:
        if normalize_stem(stem) == normalize_stem(name):
            return unused_names.pop(stem)
    raise UsageError(f"the scene {scene.source} has no text file of its own: write .jsonl or .csv")


def _encode_csv_lines(scenes: Iterable[Scene]) -> Iterator[bytes]:
    yield _encode_csv_rows([_SCENE_COLUMNS + _OBJECT_COLUMNS + _TRAILING_SCENE_COLUMNS])
    for scene in scenes:
        data = scene.to_dict(relations=False)
        scene_cells = [data.get(key) for key in _SCENE_COLUMNS]
        trailing_cells = [data.get(key) for key in _TRAILING_SCENE_COLUMNS]
        objects = (
            obj | dict(zip(("x1", "y1", "x2", "y2"), obj["box"], strict=True))
            for obj in data["objects"]
        )
        yield _encode_csv_rows(
            [*scene_cells, *map(obj.get, _OBJECT_COLUMNS), *trailing_cells] for obj in objects
        )


def _encode_csv_rows(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue().encode(errors="replace")


def _escape_formula(cell: Any) -> Any:
    """Prefix a quote to a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
