"""MOTChallenge: one text file per sequence, with the rows `frame, id, left, top, width, height`."""

import math
from collections.abc import Mapping
from configparser import ConfigParser, Error
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nearfar.core.annotations import ANY_CLASS, Annotations, Dataset
from nearfar.core.boxes import FloatArray, from_xywh
from nearfar.core.errors import InputError
from nearfar.formats.datasets.splits import SPLIT_NAMES, select_split
from nearfar.formats.datasets.yolo import read_class_list
from nearfar.formats.file_discovery import map_images_by_stem
from nearfar.formats.media.images import read_image_size
from nearfar.formats.text import disable_gc, parse_numbers, read_lines, read_rows
from nearfar.formats.validation import check_frame_count, validate_scene

FRAME, TRACK, BOX, SCORE, CLASS, VISIBILITY = 0, 1, slice(2, 6), 6, 7, 8
"""The columns. In ground truth, `SCORE` is a flag: 0 excludes the row from evaluation."""
FIELD_COUNTS = range(6, 11)
DEFAULT_CLASS = "person"
_CLASSES = (
    *(DEFAULT_CLASS, "person on vehicle", "car", "bicycle", "motorcycle", "non-motorized vehicle"),
    *("static person", "distractor", "occluder", "occluder on the ground", "full occluder"),
    *("reflection", "crowd"),
)
# The benchmark neither rewards nor penalizes a detection of these.
_DISTRACTORS = ("person on vehicle", "static person", "distractor", "reflection", "crowd")
_GROUND_TRUTH = "gt/gt.txt"


class SequenceInfo(NamedTuple):
    """The contents of `seqinfo.ini`. What it does not state is None."""

    name: str
    size: tuple[float, float] | None
    fps: float | None
    frame_count: int | None
    images: Mapping[int, Path]
    """The image of each frame number."""


def read_sequence_info(file: Path, image_directory: Path | None) -> SequenceInfo:
    """Describe the sequence of `file`, which is in the sequence's directory or one below it."""
    parent = file.absolute().parent
    is_nested = parent.name in ("gt", "det") or (parent.parent / "seqinfo.ini").is_file()
    root = parent.parent if is_nested and not (parent / "seqinfo.ini").is_file() else parent
    config, path = ConfigParser(interpolation=None, strict=False), root / "seqinfo.ini"
    try:
        config.read_file(read_lines(path) if path.is_file() else (), str(path))
    except Error as error:
        raise InputError(f"{path} is not a valid INI file: {error}") from None
    section = dict(config["Sequence"]) if "Sequence" in config else {}
    fields = [section.get(key) or 0 for key in ("imwidth", "imheight", "framerate", "seqlength")]
    width, height, fps, frame_count = parse_numbers(fields, str(path))
    if fps < 0:
        raise InputError(f"{path}: frameRate must be positive, not {fps:g}")
    check_frame_count(frame_count, str(path))
    by_stem = map_images_by_stem(image_directory or root / section.get("imdir", "img1"))
    images = {int(stem): image for stem, image in by_stem.items() if stem.isdecimal()}
    size = (width, height) if width and height else None
    return SequenceInfo(
        section.get("name") or (root.name if is_nested else file.stem),
        size or (read_image_size(images[min(images)]) if images else None),
        fps or None,
        int(frame_count) or None,
        images,
    )


def read_table(file: Path) -> FloatArray:
    """Return the (N, 10) rows, with NaN for the columns that a row omits."""
    rows: list[list[float]] = []
    for location, fields in read_rows(file):
        if not rows and fields[0].lower().startswith("frame"):  # A header.
            continue
        if len(fields) not in FIELD_COUNTS:
            raise InputError(f"{location}: a MOT row has 6 to 10 fields, not {len(fields)}")
        values = parse_numbers(fields, location)
        if values[FRAME] < 0 or values[FRAME] % 1 or values[TRACK] % 1:
            raise InputError(f"{location}: the frame must be an integer >= 0, the id an integer")
        if min(values[BOX][2:]) < 0:
            raise InputError(f"{location}: the box is inverted: width or height is negative")
        rows.append(values + [math.nan] * (FIELD_COUNTS[-1] - len(values)))
    return np.array(rows).reshape(-1, FIELD_COUNTS[-1])


def group_frames(table: FloatArray, frame_count: int | None) -> dict[int, FloatArray]:
    """Return the rows of each frame, in frame order. With `frame_count`, empty frames too."""
    table = table[table[:, FRAME].argsort(kind="stable")]
    frames, starts = np.unique(table[:, FRAME], return_index=True)
    groups = dict(zip(map(int, frames), np.split(table, starts[1:]), strict=False))
    first_frame = get_first_frame(table)
    empty = dict.fromkeys(range(first_frame, first_frame + (frame_count or 0)), table[:0])
    return dict(sorted((empty | groups).items()))


def get_first_frame(table: FloatArray) -> int:
    """The format counts frames from 1, but a frame 0 shows that this file does not."""
    return int(table[:, FRAME].min(initial=1))


def has_class_column(table: FloatArray) -> bool:
    """The eighth column holds a class id, or else -1 or a world coordinate."""
    has_zero_positions = (table[:, CLASS:] == 0).all()  # Also true without rows.
    return bool(
        not has_zero_positions and ((table[:, CLASS] >= 0) & (table[:, CLASS] % 1 == 0)).all()
    )


def read_class_names(file: Path) -> dict[int | str, str]:
    """Return the ground truth's classes: the benchmark's, or those of CVAT's `labels.txt`."""
    class_list = file.with_name("labels.txt")
    names = read_class_list(class_list).values() if class_list.is_file() else _CLASSES
    return dict(enumerate(names, 1))


def find_label_files(path: Path) -> dict[str, list[Path]]:
    """Return each split's ground truth files. The key is empty if there are no splits."""
    if path.is_file():
        return {"": [path]}
    if files := [*path.glob(_GROUND_TRUTH)] or sorted(path.glob(f"*/{_GROUND_TRUTH}")):
        return {"": files}
    by_split = {name: sorted(path.glob(f"{name}/*/{_GROUND_TRUTH}")) for name in SPLIT_NAMES}
    return {name: files for name, files in by_split.items() if files}


@disable_gc()
def read_dataset(path: Path, split: str | None, image_directory: Path | None) -> Dataset:
    by_split = find_label_files(path)
    selected = select_split(split, by_split.keys() - {""}, path)
    files = [file for name in by_split if selected in (None, name) for file in by_split[name]]
    if image_directory and len(files) > 1:
        raise InputError(f"{path} has {len(files)} sequences, and `images` holds the frames of one")
    samples = [sample for file in files for sample in _read_sequence(file, image_directory)]
    classes = sorted({label for sample in samples for label in sample.scene.labels})
    class_ids = read_class_names(files[0])
    return Dataset(
        path=path, format="mot", images=samples, classes=tuple(classes), class_ids=class_ids
    )


def _read_sequence(file: Path, image_directory: Path | None) -> list[Annotations]:
    info, table = read_sequence_info(file, image_directory), read_table(file)
    if len(table) and (table[:, TRACK] < 0).all():
        raise InputError(f"{file} holds detections, not ground truth: every id is -1")
    names, first_frame = read_class_names(file), get_first_frame(table)
    is_benchmark = tuple(names.values()) == _CLASSES
    if not has_class_column(table):  # As in MOT15.
        table[:, CLASS], table[:, VISIBILITY] = 1, math.nan
    if unknown := set(table[:, CLASS].tolist()) - names.keys():
        raise InputError(f"{file}: class {min(unknown):g} has no name: list them in labels.txt")
    # CVAT's export without images states no size.
    extent = from_xywh(table[:, BOX])[:, 2:].max(axis=0, initial=1)
    width, height = info.size or np.ceil(extent).tolist()
    samples = []
    for frame, rows in group_frames(table, info.frame_count or len(info.images)).items():
        image = info.images.get(frame)
        labels = [names[int(class_id)] for class_id in rows[:, CLASS]]
        is_distractor = np.isin(labels, _DISTRACTORS) & is_benchmark
        is_object = (rows[:, SCORE] != 0) & ~is_distractor
        scene = validate_scene(
            from_xywh(rows[:, BOX]),
            labels,
            width=width,
            height=height,
            location=f"{file}, frame {frame}",
            source=str(image or f"{info.name}/img1/{frame:06d}.jpg"),
            frame=frame - first_frame,
            track=rows[:, TRACK].astype(int).astype(object),
        )
        ignored = scene.select(~is_object)
        ignored_labels = np.where(is_distractor[~is_object], ANY_CLASS, ignored.labels)
        visibility = rows[is_object, VISIBILITY]
        samples.append(
            Annotations(
                scene=scene.select(is_object),
                ignored=replace(ignored, labels=ignored_labels),
                visibility=visibility if (visibility >= 0).all() else None,
                image=image,
                file=file,
                image_id=f"{info.name}/{frame}",
                group=info.name,
                has_size=bool(info.size),
            )
        )
    return samples
