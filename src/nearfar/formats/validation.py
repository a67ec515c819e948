"""Validation of external boxes, shared by all file formats and library adapters."""

import math
from collections import Counter
from numbers import Real
from typing import Any

import numpy as np
import orjson
from numpy.typing import ArrayLike

from nearfar.core.boxes import FloatArray
from nearfar.core.errors import InputError
from nearfar.core.scene import Scene

MAX_OBJECTS = 10_000
MAX_FRAMES = 1_000_000
MAX_IMAGE_SIDE = 1_000_000
_MAX_COORDINATE = 10 * MAX_IMAGE_SIDE
MAX_NESTING = 250
# Over 1, since a normalized box may extend beyond the image.
MAX_NORMALIZED_COORDINATE = 1.5


def validate_scene(
    boxes: ArrayLike,
    labels: Any,
    scores: Any = None,
    ids: Any = None,
    *,
    width: Any,
    height: Any,
    location: str,
    **fields: Any,
) -> Scene:
    """`Scene.of` for untrusted input. An InputError names the location `where` and the cause.

    >>> validate_scene([[9, 0, 1, 5]], ["car"], width=64, height=48, location="a.jpg")
    Traceback (most recent call last):
    nearfar.core.errors.InputError: a.jpg: box [9, 0, 1, 5] is inverted: boxes are x1, y1, x2, y2
    """
    width, height = validate_size(width, height, location)
    rows = validate_boxes(boxes, location)
    # Detectors with a fixed number of outputs pad them with zeros.
    if min(width, height) > 2 and 0 < np.abs(rows).max(initial=0) <= MAX_NORMALIZED_COORDINATE:
        raise InputError(
            f"{location}: the boxes look like fractions of the image: "
            f"pass them in pixels of its {width}×{height}"
        )
    if not all(isinstance(label, str) and label for label in labels):
        raise InputError(f"{location}: each object needs a label, as a string")
    if scores is not None:
        scores = validate_numbers(scores, "score", location)
    if ids is not None:
        _check_ids(ids, location)
    for name, column in (("labels", labels), ("scores", scores), ("ids", ids)):
        if column is not None and len(column) != len(rows):
            raise InputError(f"{location}: {len(rows)} boxes came with {len(column)} {name}")
    check_focal_length(fields.get("focal_px"), location)
    return Scene.of(rows, labels, scores, ids, width=width, height=height, **fields)


def check_focal_length(focal_px: Any, location: str) -> None:
    if focal_px is not None and not (_is_number(focal_px) and 0 < focal_px < math.inf):
        raise InputError(f"{location}: focal_px must be a positive number, not {focal_px!r}")


def check_object_count(object_count: int, location: str) -> None:
    if object_count > MAX_OBJECTS:
        raise InputError(f"{location}: too many objects: the limit is {MAX_OBJECTS:,} per image")


def check_frame_count(frame_count: float, location: str) -> None:
    """Bound a stated length, since each of its frames becomes a scene."""
    if not 0 <= frame_count <= MAX_FRAMES:
        raise InputError(f"{location}: the frame count must be from 0 to {MAX_FRAMES:,}")


def check_storable(extras: Any, location: str) -> None:
    """Check that unknown keys can be written back: orjson's nesting limit is lower for output."""
    try:
        orjson.dumps([extras])
    except orjson.JSONEncodeError:
        raise InputError(
            f"{location}: a value is nested over {MAX_NESTING} deep, or is too large a number"
        ) from None


def validate_size(width: Any, height: Any, location: str) -> tuple[int, int]:
    if width is None or height is None:
        raise InputError(f"{location}: the image size is missing: specify its width and height")
    # Converters from XML leave sizes as strings.
    width, height = (
        int(side) if isinstance(side, str) and side.isdecimal() and len(side) < 10 else side
        for side in (width, height)
    )
    for side in (width, height):
        if not (_is_number(side) and 1 <= side <= MAX_IMAGE_SIDE and side == int(side)):
            raise InputError(
                f"{location}: the image size must be integers from 1 to {MAX_IMAGE_SIDE:,}, "
                f"not {width!r}×{height!r}"
            )
    return int(width), int(height)


def validate_boxes(boxes: ArrayLike, location: str) -> FloatArray:
    """Return (N, 4) finite, non-inverted boxes. They may exceed the image or have zero area."""
    try:
        rows = np.asarray(boxes, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        rows = np.zeros(1)
    if rows.shape == (0,):
        return rows.reshape(0, 4)
    if rows.ndim != 2 or rows.shape[1] != 4:
        raise InputError(f"{location}: each object needs a box of four numbers")
    check_object_count(len(rows), location)
    return validate_corners(rows, location)


def validate_corners(rows: FloatArray, location: str) -> FloatArray:
    if not (is_valid := np.abs(rows) <= _MAX_COORDINATE).all():
        box = _format_invalid_box(rows, is_valid)
        raise InputError(f"{location}: box {box} has a corner that is NaN, missing or out of range")
    if not (is_valid := rows[:, 2:] >= rows[:, :2]).all():
        box = _format_invalid_box(rows, is_valid)
        raise InputError(f"{location}: box {box} is inverted: boxes are x1, y1, x2, y2")
    return rows


def validate_numbers(values: Any, name: str, location: str) -> FloatArray:
    """Return one float per object, with NaN for None."""
    try:
        column = np.asarray(values, dtype=np.float64)
        if column.ndim == 1 and not np.isinf(column).any():
            return column
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{location}: each {name} must be one finite number")


def _check_ids(ids: Any, location: str) -> None:
    if not all(isinstance(object_id, int | str | np.integer) for object_id in ids):
        raise InputError(f"{location}: an id must be an integer or a string")
    if len(set(ids)) < len(ids):
        duplicate = Counter(ids).most_common(1)[0][0]
        raise InputError(f"{location}: two objects have the id {duplicate!r}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or (isinstance(value, Real) and not isinstance(value, bool))


def _format_invalid_box(rows: FloatArray, is_valid: Any) -> str:
    return "[{:g}, {:g}, {:g}, {:g}]".format(*rows[is_valid.all(axis=1).argmin()])
