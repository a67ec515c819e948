"""The shapes that annotation tools draw, as enclosing boxes."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from nearfar.core.annotations import Annotations, Dataset

logger = logging.getLogger("nearfar")


def enclose_points(points: ArrayLike) -> list[float]:
    corners = np.reshape(points, (-1, 2))
    return [*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()]


def enclose_rotated_box(box: ArrayLike, degrees: float, *, is_ellipse: bool = False) -> list[float]:
    """Return the box that encloses `box`, or its ellipse, after a rotation about its center.

    >>> enclose_rotated_box([60, 40, 140, 60], 90)
    [90.0, 10.0, 110.0, 90.0]
    """
    start, end = np.reshape(box, (2, 2))
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    projections = np.array([[cos, sin], [sin, cos]]) * (end - start)
    size = np.hypot(*projections.T) if is_ellipse else projections.sum(axis=1)
    return (np.concatenate([start + end - size, start + end + size]) / 2).round(6).tolist()


def build_dataset(
    path: Path,
    format: str,
    samples: Sequence[Annotations],
    classes: Iterable[str],
    skipped: Counter[str],
) -> Dataset:
    """Return the dataset, and log the count of each type of shape that has no box."""
    for shape_type, count in skipped.items():
        logger.warning(
            f"note: {path}: {count:,} shapes {shape_type!r} are skipped: they have no area"
        )
    return Dataset(path=path, format=format, images=samples, classes=tuple(dict.fromkeys(classes)))
