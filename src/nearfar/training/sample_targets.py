"""The training targets of one image or mosaic, and their geometric transforms."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfar.core import boxes as geometry
from nearfar.core.boxes import FloatArray

Window = tuple[int, int, int, int]
_MIN_VISIBLE_FRACTION = 0.3
_MIN_SIDE_PX = 2


class SampleTargets(NamedTuple):
    """T objects and R ignore regions."""

    boxes: FloatArray
    classes: NDArray[np.int64]
    log_depth: FloatArray
    """(T,) log(depth / focal length in pixels), which follows the pixels when scaled; or NaN."""
    uncertainty: FloatArray
    """(T,) the expected error of `log_depth`: 0 where it was measured."""
    pairs: NDArray[np.int64]
    ignored_boxes: FloatArray
    ignored_classes: NDArray[np.bool_]
    """(R, classes) true for each class that may be present in the region without a label."""

    def select_objects(self, mask: NDArray[np.bool_]) -> "SampleTargets":
        """Keep the objects where `mask` is true, their pairs, and every ignore region."""
        pairs = self.pairs
        if len(pairs):
            pairs = pairs[mask[pairs[:, :2]].all(1)]
            pairs[:, :2] = (mask.cumsum() - 1)[pairs[:, :2]]
        columns = self.boxes[mask], self.classes[mask], self.log_depth[mask], self.uncertainty[mask]
        return SampleTargets(*columns, pairs, self.ignored_boxes, self.ignored_classes)

    def drop_ignore_regions(self) -> "SampleTargets":
        return self._replace(
            ignored_boxes=self.ignored_boxes[:0], ignored_classes=self.ignored_classes[:0]
        )

    def apply_affine(self, matrix: FloatArray, window: Window) -> "SampleTargets":
        """Transform by a 3×3 `matrix` and clip to `window`. Mostly clipped objects are ignored."""
        count, class_count = len(self.boxes), self.ignored_classes.shape[1]
        boxes = np.concatenate([self.boxes, self.ignored_boxes])
        # An affine map moves a box's center, and mixes its sides by the absolute coefficients.
        centers = geometry.box_centers(boxes) @ matrix[:2, :2].T + matrix[:2, 2]
        sizes = geometry.box_sizes(boxes) @ np.abs(matrix[:2, :2].T)
        clipped = np.concatenate([centers - sizes / 2, centers + sizes / 2], 1)
        clipped = np.minimum(np.maximum(clipped, window[:2] * 2), window[2:] * 2)
        widths, heights = geometry.box_sizes(clipped).T
        is_object = widths * heights >= _MIN_VISIBLE_FRACTION * sizes[:, 0] * sizes[:, 1]
        is_object = (is_object & (np.minimum(widths, heights) >= _MIN_SIDE_PX))[:count]
        is_region = widths * heights > 0
        is_region[:count] &= ~is_object
        one_hot = self.classes[:, None] == np.arange(class_count)
        return SampleTargets(
            clipped[:count],
            self.classes,
            self.log_depth - math.log(math.hypot(matrix[1, 0], matrix[1, 1])),
            self.uncertainty,
            self.pairs,
            clipped[is_region],
            np.concatenate([one_hot, self.ignored_classes])[is_region],
        ).select_objects(is_object)


def concatenate_targets(parts: Sequence[SampleTargets]) -> SampleTargets:
    shifted, offset = [], 0
    for part in parts:
        pairs = part.pairs + np.array([offset, offset, 0]) if len(part.pairs) else part.pairs
        shifted.append(part._replace(pairs=pairs))
        offset += len(part.boxes)
    return SampleTargets(*map(np.concatenate, zip(*shifted, strict=True)))
