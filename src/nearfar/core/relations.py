"""From ordering values to relations, their confidence, and layers.

The equations named here are SFBR-PSortNet's.
"""

import math
import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nearfar.core.activations import sigmoid
from nearfar.core.boxes import FloatArray
from nearfar.core.errors import UsageError

# Equation 13 reaches full confidence at a gap of G = 10 for T = 1.5. This is in tolerances.
_FULL_CONFIDENCE_GAP = 10 / 1.5
_LOGISTIC_SCALE_PER_STD = math.sqrt(3) / math.pi
# A gap exactly equal to the tolerance, such as 12.6 − 10.1, can exceed it in floating point.
_EPSILON = 1e-9
# It replaces a default in meters, and has the best macro F1 in benchmarks/relative_tolerance.py.
_PERCENT_WITHOUT_FOCAL = 14.0


class Relation(IntEnum):
    """The depth of the subject relative to the object (equation 1). Negation swaps the two."""

    in_front_of = -1
    same_depth = 0
    behind = 1


class Triplet(NamedTuple):
    """The depth relation of one pair of objects.

    Example:
        >>> subject, other, relation, confidence = Triplet(1, 0, "in_front_of", 0.9)
        >>> relation
        'in_front_of'
    """

    subject: int | str
    """The id of the first object."""
    object: int | str
    """The id of the second object."""
    relation: str
    """The subject's depth relative to the object: `in_front_of`, `same_depth` or `behind`."""
    confidence: float
    """From 0 to 1. With `order_std`, the probability that `relation` is correct."""


@dataclass(frozen=True)
class Tolerance:
    """The largest gap between two objects that counts as the same depth.

    Args:
        value: The gap, in `unit`.
        unit: "m" for meters, "%" for percent of the nearer object's distance, or "" for ordering
            values that are not distances (the paper's T).

    Example:
        >>> str(Tolerance(10, "%"))
        '10%'
    """

    value: float
    unit: Literal["m", "%", ""]

    @classmethod
    def parse(cls, text: str | Self) -> Self:
        """Parse a string such as "2.5m", "10%" or "1.5".

        Args:
            text: The string, or a `Tolerance`, which is returned unchanged.

        Returns:
            The tolerance.

        Raises:
            UsageError: If `text` is not a non-negative number with an optional unit.

        Example:
            >>> Tolerance.parse("2.5 m")
            Tolerance(value=2.5, unit='m')
        """
        if not isinstance(text, str | int | float):
            return text
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(m|%|)\s*", str(text).lower())
        if not match:
            raise UsageError(f"`same_depth={text!r}` is not a tolerance such as 2.5m or 10%")
        return cls(float(match[1]), match[2])  # type: ignore[arg-type]

    def __str__(self) -> str:
        return f"{self.value:g}{self.unit}"

    def resolve_override(self, requested: str | Self | None) -> Self:
        """Return `requested` in place of this default, if its unit fits the ordering values."""
        if requested is None:
            return self
        requested = self.parse(requested)
        if self.unit and not requested.unit:
            raise UsageError(f"`same_depth={requested}` needs a unit: {requested}m or {requested}%")
        if requested.unit and not self.unit:
            raise UsageError(
                f"`same_depth={requested}` needs distances, and these ordering values are not: "
                f"pass a number without a unit, such as the default {self}"
            )
        return requested

    def resolve_for_focal(self, requested: str | Self | None, focal_px: float | None) -> Self:
        """`resolve_override` for distances from perspective, which scale with the focal length."""
        tolerance = self.resolve_override(requested)
        if focal_px is not None or tolerance.unit != "m":
            return tolerance
        relative = type(self)(_PERCENT_WITHOUT_FOCAL, "%")
        if requested is not None:
            raise UsageError(
                f"`same_depth={tolerance}` needs a focal length, and an input has none: "
                f"pass `focal_px` or `fov_deg`, or a percentage such as {relative}"
            )
        return relative

    @property
    def limit(self) -> float:
        """The largest same-depth gap along `to_axis`."""
        return (math.log1p(self.value / 100) if self.unit == "%" else self.value) + _EPSILON

    def to_axis(self, order: FloatArray) -> FloatArray:
        """Return `order` on a scale where the tolerance is the same at every distance."""
        return np.log(order) if self.unit == "%" else order


def compute_relations(
    subject: FloatArray, other: FloatArray, tolerance: Tolerance
) -> NDArray[np.int8]:
    """Return the `Relation` of each pair of ordering values (equation 12). The arrays broadcast."""
    gap = tolerance.to_axis(subject) - tolerance.to_axis(other)
    return (gap > tolerance.limit).astype(np.int8) - (gap < -tolerance.limit)


def compute_confidence(
    order: FloatArray,
    order_std: FloatArray | None,
    subjects: NDArray[np.intp],
    others: NDArray[np.intp],
    tolerance: Tolerance,
) -> FloatArray:
    """Return the confidence in the relation of each pair of indices.

    With `order_std` it is the probability that the true gap falls in the same relation. The
    error is taken as logistic, since depth errors have heavier tails than a normal's. Without
    it, it is the paper's equation 13.
    """
    axis, limit = tolerance.to_axis(order), tolerance.limit
    gap = np.abs(axis[subjects] - axis[others])
    if order_std is None:
        separation = np.minimum(gap / (limit * _FULL_CONFIDENCE_GAP), 1)
        return np.where(gap <= limit, 1 - gap / limit, separation)
    std = order_std / order if tolerance.unit == "%" else order_std
    scale = np.maximum(np.hypot(std[subjects], std[others]) * _LOGISTIC_SCALE_PER_STD, _EPSILON)
    p_different = sigmoid((gap - limit) / scale)
    return np.where(gap <= limit, sigmoid((gap + limit) / scale) - p_different, p_different)


def assign_layers(order: FloatArray, tolerance: Tolerance) -> NDArray[np.int64]:
    """Partition sorting: the nearest remaining object and all within its tolerance are a layer."""
    axis, limit = tolerance.to_axis(order), tolerance.limit
    pivots: list[float] = []
    for value in np.sort(axis).tolist():
        if not pivots or value - pivots[-1] > limit:
            pivots.append(value)
    return np.searchsorted(pivots, axis, side="right")
