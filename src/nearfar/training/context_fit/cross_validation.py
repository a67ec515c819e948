"""The rescorer's IoU targets, and the cross-validated AP gain of a scoring method."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from nearfar.context.rule_matcher import IndexArray
from nearfar.core.annotations import Annotations
from nearfar.core.boxes import FloatArray, compute_iou
from nearfar.core.matching import find_ignored
from nearfar.core.scene import Scene
from nearfar.metrics.detection import score_detection

FOLD_COUNT = 5
_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# In standard errors. The per-class test is stricter, since it is repeated over many classes.
_GAIN_Z, _HARM_Z = 1.5, 2.5
_MIN_FOLDS = 3


def compute_iou_targets(detections: Scene, annotations: Annotations) -> FloatArray:
    """Return, per detection, the fraction of IoU thresholds 0.50:0.05:0.95 at which it matches.

    An unmatched detection in an ignore region gets NaN. `detections` must be sorted by descending
    score.
    """
    labeled, levels = annotations.scene, np.arange(len(_IOU_THRESHOLDS))
    same_class = detections.labels[:, None] == labeled.labels
    overlaps = compute_iou(detections.boxes, labeled.boxes) * same_class
    unmatched = np.ones((len(levels), len(labeled)), dtype=bool)
    targets = np.zeros(len(detections))
    for index in np.flatnonzero((overlaps >= _IOU_THRESHOLDS[0]).any(axis=1)):
        available = overlaps[index] * unmatched
        best = available.argmax(axis=1)
        matched = available[levels, best] >= _IOU_THRESHOLDS
        unmatched[levels[matched], best[matched]] = False
        targets[index] = matched.sum() / len(_IOU_THRESHOLDS)
    return np.where((targets == 0) & find_ignored(detections, annotations.ignored), np.nan, targets)


@dataclass(frozen=True)
class FoldAps:
    """COCO AP per class, over all images and per fold. NaN for a class without annotations."""

    class_aps: FloatArray
    folds: FloatArray
    """(FOLD_COUNT, classes)"""
    ap50: float

    @classmethod
    def evaluate(
        cls, images: list[tuple[Annotations, Scene]], folds: IndexArray, classes: Sequence[str]
    ) -> Self:
        parts = ([images[i] for i in np.flatnonzero(folds == fold)] for fold in range(FOLD_COUNT))
        results = [score_detection(part, classes) for part in (images, *parts)]
        table = np.array([[row["ap"] for row in r["classes"].values()] for r in results], float)
        return cls(table[0], table[1:], results[0]["ap50"] or 0)

    @property
    def ap(self) -> float:
        return float(_average_folds(self.class_aps))


@dataclass(frozen=True)
class Gain:
    before: FoldAps
    after: FoldAps

    @property
    def ap(self) -> float:
        return self.after.ap - self.before.ap

    @property
    def error(self) -> float:
        """The standard error of `ap`, from its variation between folds."""
        return float(_compute_error(_average_folds((self.after.folds - self.before.folds).T)))

    @property
    def is_significant(self) -> bool:
        return self.ap > _GAIN_Z * self.error

    @property
    def harmed_classes(self) -> IndexArray:
        """The ids of the classes whose AP decreases significantly."""
        gains = self.after.folds - self.before.folds
        decreased = self.after.class_aps < self.before.class_aps
        is_significant = _average_folds(gains) < -_HARM_Z * _compute_error(gains)
        return np.flatnonzero(decreased & is_significant)


def _average_folds(values: FloatArray) -> FloatArray:
    """Return the mean over axis 0, ignoring NaN, without NumPy's warning for an empty slice."""
    counts = (~np.isnan(values)).sum(axis=0)
    return np.where(counts, np.nansum(values, axis=0) / np.maximum(counts, 1), np.nan)


def _compute_error(values: FloatArray) -> FloatArray:
    counts = (~np.isnan(values)).sum(axis=0)
    variance = _average_folds((values - _average_folds(values)) ** 2) / np.maximum(counts - 1, 1)
    return np.where(counts >= _MIN_FOLDS, np.sqrt(variance), 1.0)
