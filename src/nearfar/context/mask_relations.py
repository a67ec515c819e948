"""Spatial relations between boxes and stuff (road, sidewalk), which is a mask, not a box."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfar.context.rules import RelationSpec
from nearfar.core.boxes import FloatArray, box_centers, box_sizes
from nearfar.core.class_names import normalize_label
from nearfar.core.errors import UsageError
from nearfar.core.scene import Scene

Mask = NDArray[np.bool_]
Masks = Mapping[str, NDArray[Any]]
"""Boolean masks by stuff name. Each covers the whole image, at any resolution."""
# A mask has a hole where an object is, so each box is enlarged by this fraction of its size.
_MARGIN = 0.1


def get_mask(masks: Masks, name: str) -> Mask | None:
    for key, mask in masks.items():
        if normalize_label(key) == normalize_label(name):
            if np.ndim(mask) != 2 or not np.size(mask):
                raise UsageError(
                    f"stuff[{key!r}] must be a non-empty 2-D array, got shape {np.shape(mask)}"
                )
            return np.asarray(mask, dtype=bool)
    return None


def relate_to_mask(
    scene: Scene, mask: Mask, meaning: RelationSpec, is_target: bool
) -> tuple[Mask, FloatArray]:
    """Return whether `meaning` holds for each object, and the fraction of its box on the mask."""
    rows, columns = mask.shape
    boxes = scene.boxes * (2 * [columns / scene.width, rows / scene.height])
    margin = np.maximum(box_sizes(boxes) * _MARGIN, 1)
    enlarged = boxes + np.hstack([-margin, margin])
    crops = (mask[_to_slices(box)] for box in boxes)
    overlap = np.array([np.count_nonzero(crop) / max(crop.size, 1) for crop in crops])
    pixel_count, *centroid = np.array([_compute_centroid(mask, box) for box in enlarged]).T
    # From the object to the stuff around it.
    dx, dy = np.array(centroid) - box_centers(boxes).T
    sign = 1 if is_target else -1
    directions = {
        "above": sign * dy < 0,
        "under": sign * dy > 0,
        "on": sign * dy < 0,
        "left": sign * dx < 0,
        "right": sign * dx > 0,
        "beside": np.abs(dx) > np.abs(dy),
    }
    if meaning.topology == "disjoint":
        return pixel_count == 0, overlap
    holds = (pixel_count > 0) & directions.get(meaning.direction or "", True)
    if meaning.topology == "touch":
        holds &= overlap <= _MARGIN
    elif meaning.topology:
        holds &= overlap > 0
    return holds, overlap


def _to_slices(box: FloatArray) -> tuple[slice, slice]:
    left, top, right, bottom = (max(edge, 0) for edge in box.tolist())
    return slice(math.floor(top), math.ceil(bottom)), slice(math.floor(left), math.ceil(right))


def _compute_centroid(mask: Mask, box: FloatArray) -> tuple[int, float, float]:
    """Return the number of mask pixels in `box`, and their mean x and y."""
    rows, columns = _to_slices(box)
    inside = mask[rows, columns]
    if not (count := np.count_nonzero(inside)):
        return 0, 0, 0
    by_column, by_row = inside.sum(axis=0), inside.sum(axis=1)
    x = columns.start + 0.5 + by_column @ np.arange(len(by_column)) / count
    y = rows.start + 0.5 + by_row @ np.arange(len(by_row)) / count
    return int(count), x, y
