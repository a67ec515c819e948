"""YOLO's text rows, and the files that name their classes."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nearfar.core.boxes import FloatArray, as_boxes, box_centers, box_sizes
from nearfar.core.errors import InputError
from nearfar.core.scene import Scene
from nearfar.formats.text import parse_numbers, read_lines, read_rows
from nearfar.formats.validation import check_object_count

CLASS_LIST = "classes.txt"
_MAX_CLASS_COUNT = 100_000
BOX_FIELD_COUNT = 5  # class, x, y, width, height
_MAX_EMPTY_ROW_FIELD_COUNT = 3  # class, score, id
# Annotation tools overshoot the border slightly. Beyond this margin, a row is in pixels.
_MAX_OVERSHOOT = 0.5


class YoloRow(NamedTuple):
    label: str
    corners: tuple[float, ...]
    """Normalized x1, y1, x2, y2."""
    score: float | None
    track: int | None


class RowLayout(NamedTuple):
    """The values that follow a row's box or polygon. Any row may omit its score and id."""

    keypoint_value_count: int = 0
    has_scores: bool = True
    has_tracks: bool = False
    has_empty_masks: bool = False
    """Whether a row may have no coordinates, as Ultralytics writes for an empty mask."""


def read_objects(file: Path, names: Mapping[int | str, str], layout: RowLayout) -> list[YoloRow]:
    """Parse each row by its own length: a box or a polygon, and then the values of `layout`."""
    keypoints = layout.keypoint_value_count
    rows: list[YoloRow] = []
    for location, fields in read_rows(file):
        check_object_count(len(rows) + 1, location)
        if len(fields) > 1 and fields[1][0].isalpha() and fields[0][1:2] == ".":
            raise InputError(f"{location}: the row is a classification result, which has no box")
        if layout.has_empty_masks and len(fields) <= _MAX_EMPTY_ROW_FIELD_COUNT:
            continue
        if len(fields) < BOX_FIELD_COUNT:
            raise InputError(f"{location}: a YOLO row has a class and at least four numbers")
        if keypoints and len(fields) >= BOX_FIELD_COUNT + keypoints:
            del fields[BOX_FIELD_COUNT : BOX_FIELD_COUNT + keypoints]
        if keypoints and len(fields) > BOX_FIELD_COUNT + 2:  # A score and a track id may remain.
            raise InputError(f"{location}: the row's keypoint count does not match kpt_shape")
        values = parse_numbers(fields, location)
        class_id = values.pop(0)
        if class_id < 0 or not class_id.is_integer() or (names and class_id not in names):
            expected = f"one of the {len(names)} named classes" if names else "an integer >= 0"
            raise InputError(f"{location}: class {fields[0]} is not {expected}")
        # One value after the coordinates makes their count odd, and two keep it even.
        is_id_position = len(values) > 4 and len(values) % 2 != layout.has_scores
        has_track = (
            layout.has_tracks and is_id_position and values[-1] >= 0 and values[-1].is_integer()
        )
        track = int(values.pop()) if has_track else None
        score = values.pop() if len(values) % 2 else None
        if max(values) > 1 + _MAX_OVERSHOOT or min(values) < -_MAX_OVERSHOOT:
            raise InputError(f"{location}: the row looks like pixels, not fractions of the image")
        if len(values) == 4:
            x, y, width, height = values
            if width < 0 or height < 0:
                raise InputError(f"{location}: the box is inverted: width or height is negative")
            corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        else:
            corners = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        label = names[int(class_id)] if names else str(int(class_id))
        rows.append(YoloRow(label, corners, score, track))
    return rows


def to_pixel_boxes(rows: list[YoloRow], width: int, height: int) -> FloatArray:
    """Return the rows' (N, 4) boxes in pixels, clipped to the image."""
    normalized = as_boxes([row.corners for row in rows]).clip(0, 1)
    return (normalized * [width, height, width, height]).round(4)


def to_rows(scene: Scene, class_ids: list[int | str]) -> Iterator[str]:
    size = [scene.width, scene.height]
    boxes = np.hstack([box_centers(scene.boxes) / size, box_sizes(scene.boxes) / size])
    rows = zip(class_ids, boxes, scene.scores, scene.tracks, strict=True)
    for class_id, box, score, track in rows:
        values = [*box] if np.isnan(score) else [*box, score]
        track_fields = [str(track)] if type(track) is int and track >= 0 else []
        yield " ".join([str(class_id), *(f"{value:.6f}" for value in values), *track_fields])


def read_class_list(file: Path) -> dict[int | str, str]:
    return dict(enumerate(filter(None, map(str.strip, read_lines(file)))))


def parse_class_names(config: Mapping[str, Any], path: Path) -> dict[int | str, str]:
    names = config.get("names")
    if names is None and isinstance(config.get("nc"), int) and config["nc"] <= _MAX_CLASS_COUNT:
        names = [f"class_{index}" for index in range(config["nc"])]
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(str(key).isdecimal() for key in names):
        raise InputError(f"{path}: names must list the classes, or map class ids to them")
    if not all(isinstance(name, str | int | float) for name in names.values()):
        raise InputError(f"{path}: each entry of names must be a string")
    return {int(key): str(names[key]) for key in sorted(names, key=int)}


def count_keypoint_values(config: Mapping[str, Any], path: Path) -> int:
    shape = config.get("kpt_shape") or [0]
    if not isinstance(shape, list) or not all(isinstance(n, int) and n >= 0 for n in shape):
        raise InputError(f"{path}: kpt_shape must be two integers, such as [17, 3]")
    return math.prod(shape)


def read_config(path: Path) -> dict[str, Any]:
    """Read a `data.yaml`, or Darknet's `obj.data` or a class list as the equivalent keys."""
    if path.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in read_lines(path))
        config: dict[str, Any] = {key.strip(): value.strip() for key, _, value in pairs}
        name = config.get("names", "obj.names").replace("\\", "/")
        class_list = path.parent / name
        class_list = class_list if class_list.is_file() else path.parent / class_list.name
        return config | {"names": read_class_list(class_list)}
    if path.suffix.lower() not in (".yaml", ".yml"):
        return {"names": read_class_list(path)}
    from nearfar.formats.yaml_files import read_yaml  # pydantic is slow to import

    return read_yaml(path, last_key_wins=True)
