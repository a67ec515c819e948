"""Which columns the rows of a YOLO results directory have, by the evidence of all its rows.

Ultralytics writes a class, then a box, a box with keypoints or a polygon, then a score if
`save_conf` is set, then an id if the object is tracked. No header says which.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from nearfar.core.errors import InputError, build_ambiguity_error
from nearfar.formats.datasets.yolo import BOX_FIELD_COUNT, RowLayout
from nearfar.formats.text import parse_numbers, read_rows

_COCO_KEYPOINT_COUNT = 17
_MIN_KEYPOINT_VALUE_COUNT = 7  # With fewer, the row may be a rotated box with a score and an id.
_MAX_KEYPOINT_OFFSET = 0.6  # From the box's center, in box sizes.
_MIN_INSIDE_FRACTION = 0.7
_ROUNDING_MARGIN = 0.005
_ZERO_FRACTION = re.compile(r"\.0+$")


def detect_layout(files: Sequence[Path], qualifiers: Collection[str], keypoints: int) -> RowLayout:
    """Return the layout of the rows.

    Args:
        files: The results files. Unreadable ones are skipped.
        qualifiers: The words after `yolo` in `format`, which override the evidence.
        keypoints: The number of keypoint values per row that the dataset states, or 0.

    Raises:
        InputError: If two layouts fit all rows.
    """
    if not keypoints and "segment" not in qualifiers:
        keypoints = _count_keypoint_values(files, qualifiers)
    lengths = (len(fields) for _, fields in _iter_rows(files))
    has_polygons = not keypoints and any(length > BOX_FIELD_COUNT + 2 for length in lengths)
    layout = RowLayout(keypoints, has_empty_masks=has_polygons)
    if "score" in qualifiers or "track" in qualifiers:
        return layout._replace(has_scores="score" in qualifiers, has_tracks="track" in qualifiers)
    # The last fields of rows that end in one extra value, and of those that end in none or two.
    single, double, is_repeated = set[str](), set[str](), False
    for file in files:
        last_fields = []
        for _, fields in _iter_rows([file]):
            extra_count = len(fields) - BOX_FIELD_COUNT
            extra_count -= keypoints if extra_count >= keypoints else 0
            if extra_count > 0 and extra_count % 2:
                last_fields.append(fields[-1])
            elif extra_count > 0:
                double.add(fields[-1])
        single.update(last_fields)
        is_repeated |= len(set(last_fields)) < len(last_fields)

    if any(map(_is_above_one, single | double)):  # An id from a float array is written as 2.0.
        single = {_ZERO_FRACTION.sub("", field) for field in single}

    def build_error(**readings: str) -> InputError:
        settings = {_format_setting(qualifiers, key): text for key, text in readings.items()}
        return build_ambiguity_error(f"{files[0].parent}: the last column of the rows", settings)

    if any(map(_is_above_one, double)) or (double == {"1"} and (single or not has_polygons)):
        return layout._replace(has_tracks=True)
    if double == {"1"}:
        raise build_error(score="a polygon's coordinate", score_track="a track id after a score")
    if not all(map(str.isdecimal, single)) or single <= {"0"}:
        return layout
    # No score is above 1, and no id repeats within a frame.
    if any(map(_is_above_one, single)) == is_repeated:
        raise build_error(score="a score", track="a track id")
    return layout._replace(has_scores=is_repeated, has_tracks=not is_repeated)


def _count_keypoint_values(files: Sequence[Path], qualifiers: Collection[str]) -> int:
    """Pose rows have one length, a box within the image, and keypoints within that box.

    Hidden keypoints may lie anywhere, so rows of a COCO pose's length are never assumed to be
    polygons.
    """
    is_pose = "pose" in qualifiers
    inside: dict[int, list[float]] = {3: [], 2: []}  # By the number of values per keypoint.
    counts: set[int] = set()
    for location, fields in _iter_rows(files):
        try:
            values = np.array(parse_numbers(fields[1:], location))
        except InputError:
            continue
        center, size, rest = values[:2], values[2:4], values[4:]
        counts.add(len(rest))
        has_coco_length = all(count // 3 == _COCO_KEYPOINT_COUNT for count in counts)
        is_outside = (abs(center - 0.5) + size / 2 > 0.5 + _ROUNDING_MARGIN).any()
        if not is_pose and (
            len(rest) < _MIN_KEYPOINT_VALUE_COUNT
            or max(counts) - min(counts) > 1  # An untracked row has no id.
            or (is_outside and not has_coco_length)
        ):
            return 0
        for stride, fractions in inside.items():
            points = rest[: len(rest) // stride * stride].reshape(-1, stride)[:, :2]
            is_inside = (abs(points - center) <= _MAX_KEYPOINT_OFFSET * size).all(axis=1)
            # A hidden keypoint is written as 0, 0.
            fractions += (is_inside | ~points.any(axis=1)).tolist()
    if not inside[3]:
        return 0
    stride = max(inside, key=lambda stride: np.mean(inside[stride]))
    are_inside = np.mean(inside[stride]) >= _MIN_INSIDE_FRACTION
    if not (is_pose or are_inside or has_coco_length):
        return 0
    # With two values per keypoint, a score and an id look like one more keypoint.
    last_fields = {fields[-1] for _, fields in _iter_rows(files)} if stride == 2 else set()
    has_pair = len(counts) == 1 and min(counts) % 2 == 0 and any(map(_is_above_one, last_fields))
    keypoint_count = min(counts) // stride - has_pair
    if not is_pose and not (are_inside and keypoint_count == _COCO_KEYPOINT_COUNT):
        readings = {"pose": "a box with keypoints", "segment": "a polygon"}
        settings = {_format_setting(qualifiers, key): text for key, text in readings.items()}
        raise build_ambiguity_error(f"{files[0].parent}: the shape in the rows", settings)
    return keypoint_count * stride


def _iter_rows(files: Sequence[Path]) -> Iterator[tuple[str, list[str]]]:
    for file in files:
        with suppress(InputError):  # It is reported when the file is read.
            yield from (row for row in read_rows(file) if len(row[1]) >= BOX_FIELD_COUNT)


def _is_above_one(field: str) -> bool:
    field = _ZERO_FRACTION.sub("", field)
    return field.isdecimal() and field.lstrip("0") not in ("", "1")


def _format_setting(qualifiers: Collection[str], addition: str) -> str:
    return f"format={'-'.join(['yolo', *qualifiers, *addition.split('_')])!r}"
