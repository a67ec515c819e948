"""Class priors from an annotated dataset: box geometry, frequency and co-occurrence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nearfar.context.rule_matcher import IndexArray
from nearfar.core.boxes import FloatArray
from nearfar.core.scene import Scene

Float32Array = NDArray[np.float32]
# Each class's statistics are shrunk toward those of all classes by this many pseudo-observations.
_PSEUDO_COUNT = 3
_SCALE_ITERATIONS = 8
_MIN_SIDE_PX, _STD_OFFSET = 0.1, 0.01


class Priors(NamedTuple):
    means: Float32Array
    """(3, classes) of `compute_box_geometry`, like `stds`."""
    stds: Float32Array
    scale: Float32Array
    """Each class's log size relative to other objects in the same image."""
    frequency: Float32Array
    """The log of each class's fraction of the annotations."""
    log_lift: Float32Array
    """(classes, classes) log lift: how much more often two classes co-occur than by chance."""


def compute_box_geometry(
    boxes: FloatArray, width: float | FloatArray, height: float | FloatArray
) -> FloatArray:
    """Return (3, N): log size relative to the image, log aspect ratio, and normalized center y."""
    log_width, log_height = np.log(np.maximum(boxes[:, 2:] - boxes[:, :2], _MIN_SIDE_PX)).T
    size = (log_width + log_height - np.log(width * height)) / 2
    return np.array([size, log_width - log_height, (boxes[:, 1] + boxes[:, 3]) / (2 * height)])


def count_cooccurrences(images: Iterable[IndexArray], class_count: int) -> FloatArray:
    """Return the (classes, classes) number of images with both, given each image's class ids."""
    counts = np.zeros((class_count, class_count))
    for class_ids in images:
        counts[class_ids[:, None], class_ids] += 1  # A repeated index counts once.
    return counts


@dataclass(frozen=True)
class LabelStatistics:
    """The class id, image index and geometry of every annotated object of a dataset."""

    class_count: int
    class_ids: IndexArray
    image_indices: IndexArray
    geometry: FloatArray

    @classmethod
    def from_scenes(cls, scenes: Sequence[Scene], classes: Sequence[str]) -> Self:
        ids = {name: index for index, name in enumerate(classes)}
        class_ids = np.array([ids[name] for scene in scenes for name in scene.labels], np.intp)
        images = np.repeat(np.arange(len(scenes)), [len(scene) for scene in scenes])
        width, height = np.array([(scene.width, scene.height) for scene in scenes])[images].T
        boxes = np.vstack([scene.boxes for scene in scenes])
        return cls(len(classes), class_ids, images, compute_box_geometry(boxes, width, height))

    def compute_priors(self, image_mask: NDArray[np.bool_]) -> Priors:
        """Compute the priors from the images that `image_mask` selects."""
        used = image_mask[self.image_indices]
        class_ids, geometry = self.class_ids[used], self.geometry[:, used]
        totals = np.bincount(class_ids, minlength=self.class_count)

        def average_by_class(column: FloatArray) -> FloatArray:
            prior_sum = _PSEUDO_COUNT * column.sum() / max(len(column), 1)
            sums = np.bincount(class_ids, column, self.class_count)
            return (sums + prior_sum) / (totals + _PSEUDO_COUNT)

        means = np.array([average_by_class(row) for row in geometry])
        squared_errors = (geometry - means[:, class_ids]) ** 2
        stds = np.sqrt([average_by_class(row) for row in squared_errors]) + _STD_OFFSET
        _, images = np.unique(self.image_indices[used], return_inverse=True)
        scale = means[0]
        for _ in range(_SCALE_ITERATIONS):
            image_scale = np.bincount(images, geometry[0] - scale[class_ids]) / np.bincount(images)
            scale = average_by_class(geometry[0] - image_scale[images])
        frequency = np.log((totals + 1) / (totals.sum() + self.class_count))
        lift = self._compute_log_lift(images, class_ids, image_mask.sum())
        return Priors(*(x.astype(np.float32) for x in (means, stds, scale, frequency, lift)))

    def _compute_log_lift(
        self, images: IndexArray, class_ids: IndexArray, image_count: int
    ) -> FloatArray:
        by_image = np.split(class_ids, np.flatnonzero(np.diff(images)) + 1)
        counts = count_cooccurrences(by_image, self.class_count)
        expected = np.outer(counts.diagonal(), counts.diagonal()) / max(image_count, 1)
        lift = np.log((counts + 1) / (expected + 1))
        np.fill_diagonal(lift, 0)
        return lift
