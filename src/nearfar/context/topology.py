"""Spatial predicates between two boxes: directions, and Egenhofer's topology with a tolerance."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nearfar.context.rules import RelationSpec
from nearfar.core.boxes import FloatArray

_DIRECTIONS = ("above", "under", "left", "right", "beside", "on", "near")
_PREDICATES = (*_DIRECTIONS, "disjoint", "touch", "overlap", "edge")
BIT = {name: 1 << index for index, name in enumerate(_PREDICATES)}
_TOPOLOGY_BITS = {None: 0, "disjoint": BIT["disjoint"], "touch": BIT["touch"]}
_TOPOLOGY_BITS |= dict.fromkeys(("covered_by", "covers"), BIT["overlap"] | BIT["edge"])
OF_ANCHOR, OF_TARGET, OF_UNION = range(3)
_OVERLAP_TYPES = {"within": OF_TARGET, "covered_by": OF_TARGET, "equal": OF_UNION}
# Edges coincide within this fraction of the shortest side of the two boxes.
_EDGE_TOLERANCE = 0.05
# `on` lets the target end this fraction of the anchor's height below it, as a rider's foot does.
_ON_OVERHANG = 0.1


class PairGeometry(NamedTuple):
    """The geometry of P (target, anchor) pairs."""

    predicates: NDArray[np.int64]
    """A bitmask of the `BIT` of each predicate that holds."""
    overlaps: FloatArray
    """(3, P) the intersection area over that of the anchor, the target and their union."""
    size_ratio: FloatArray
    """The square root of the target's area over the anchor's."""
    offset: FloatArray
    """(2, P) from the anchor's center to the target's."""
    target_size: FloatArray
    anchor_size: FloatArray

    @classmethod
    def from_boxes(cls, targets: FloatArray, anchors: FloatArray) -> Self:
        """Compute the geometry from two (4, P) arrays of x1, y1, x2, y2."""
        target_size, anchor_size = targets[2:] - targets[:2], anchors[2:] - anchors[:2]
        overlap = np.minimum(targets[2:], anchors[2:]) - np.maximum(targets[:2], anchors[:2])
        offset = targets[:2] - anchors[:2] + (target_size - anchor_size) / 2
        gap = -np.minimum(*overlap)
        tolerance = _EDGE_TOLERANCE * np.minimum(target_size, anchor_size).min(axis=0)
        in_x, in_y = overlap > 0
        centered = 2 * np.abs(offset[0]) <= anchor_size[0]
        near = 2 * gap <= np.maximum(target_size, anchor_size).max(axis=0)
        rests_on = targets[3] <= anchors[3] + _ON_OVERHANG * anchor_size[1]
        predicates = [
            in_x & (offset[1] < 0),
            in_x & (offset[1] > 0),
            in_y & (offset[0] < 0),
            in_y & (offset[0] > 0),
            in_y & near & ~centered,
            centered & rests_on & (gap <= tolerance),
            near,
            gap > tolerance,
            np.abs(gap) <= tolerance,
            gap < 0,
            np.abs(targets - anchors).min(axis=0) <= tolerance,
        ]
        intersection = np.multiply(*np.maximum(overlap, 0))
        area, anchor_area = (w * h + 1e-12 for w, h in (target_size, anchor_size))
        overlaps = intersection / np.array([anchor_area, area, area + anchor_area - intersection])
        low, high = np.packbits(predicates, axis=0, bitorder="little").astype(np.int64)
        size_ratio = np.sqrt(area / anchor_area)
        return cls(low | high << 8, overlaps, size_ratio, offset, target_size, anchor_size)


def get_required_predicates(meaning: RelationSpec) -> int:
    """Return the bitmask of the predicates that must hold for `meaning`."""
    direction = BIT[meaning.direction] if meaning.direction else 0
    return direction | _TOPOLOGY_BITS.get(meaning.topology, BIT["overlap"])


def get_overlap_type(meaning: RelationSpec) -> int:
    """Return the index into `overlaps` that the `overlap` threshold of a rule applies to."""
    return _OVERLAP_TYPES.get(meaning.topology or "", OF_ANCHOR)
