"""Fits a model's threshold, tolerance and uncertainty scale on held-out images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nearfar.core.annotations import Annotations
from nearfar.core.matching import UNMATCHED, find_ignored, match_boxes
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.detectors.base import Detector
from nearfar.metrics.order import score_order
from nearfar.training.data import TrainingData
from nearfar.training.source_dataset import read_sample_frames

_MAX_DATASET_IMAGES = 500
_THRESHOLDS = np.arange(0.1, 0.71, 0.025).round(3).tolist()
_STD_SCALES = np.geomspace(0.5, 4, 25).round(2).tolist()
_TOLERANCES = (0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4)
_PERCENTAGES = (1, 2, 3, 5, 7, 10, 14, 20, 30)
_MIN_SAME_DEPTH_PAIRS = 20
_MIN_LABELED_PAIR_FRACTION = 0.9

ImageResults = Sequence[tuple[Annotations, Scene]]


class HoldoutResult(NamedTuple):
    """One dataset's held-out annotations with their candidates, and the dataset's weight."""

    images: ImageResults
    classes: Sequence[str]
    weight: float = 1.0


def detect_holdout(detector: Detector, data: TrainingData) -> list[HoldoutResult]:
    results = []
    for (_, dataset), config in zip(data.splits, data.stages[-1].sources, strict=True):
        images = []
        for annotations, frame in read_sample_frames(dataset, _MAX_DATASET_IMAGES, detector.pixels):
            scene = detector.detect(frame)
            images.append((annotations, scene.select(np.isin(scene.labels, dataset.classes))))
        if images:
            results.append(HoldoutResult(images, data.classes, config.share))
    return results


def fit_threshold(
    results: Sequence[HoldoutResult], beta: float = 1, choices: Sequence[float] = _THRESHOLDS
) -> float | None:
    """Return the threshold with the best weighted mean F-score over the datasets.

    A dataset scores by end-to-end F1 if most of its pairs are labelled, and else by the F-beta
    of its objects. With few labelled pairs a true detection earns nothing end to end, while a
    false one still costs, so the best model would be one that reports nothing.
    """
    if not any(result.weight for result in results):
        results = [result._replace(weight=1) for result in results]

    def score_threshold(threshold: float) -> float:
        total = 0.0
        for candidates, classes, weight in results:
            images = [(annotations, scene.above(threshold)) for annotations, scene in candidates]
            score = score_order(images).get("end_to_end_f1") if _has_dense_pairs(images) else None
            total += weight * (score or _compute_object_f_score(images, classes, beta))
        return total

    return max(choices, key=score_threshold) if results else None


def fit_tolerance(images: ImageResults) -> Tolerance | None:
    """Return the tolerance with the best macro F1, if enough same-depth pairs were detected."""
    if not (images and (default := images[0][1].same_depth)):
        return None
    if default.unit:
        # Pairs derived from depths would follow each tolerance, so only explicit pairs count.
        images = [
            (replace(annotations, scene=replace(annotations.scene, depth_m=None)), scene)
            for annotations, scene in images
        ]
    # Meters would not apply to these images at prediction.
    unit = default.unit and (default.unit if all(scene.focal_px for _, scene in images) else "%")
    choices = (Tolerance(value, unit) for value in (_PERCENTAGES if unit == "%" else _TOLERANCES))
    metrics = {tolerance: score_order(images, tolerance) for tolerance in choices}
    best = max(metrics, key=lambda tolerance: metrics[tolerance].get("macro_f1") or 0)
    # Each pair counts in both directions.
    pair_count = metrics[best]["relations"]["same_depth"]["pairs"] // 2 if metrics[best] else 0
    return best if pair_count >= _MIN_SAME_DEPTH_PAIRS else None


def fit_std_scale(images: ImageResults) -> float | None:
    """Return the factor of `order_std` that minimizes the calibration error of `confidence`."""

    def compute_ece(scale: float) -> float | None:
        return score_order(
            (annotations, replace(scene, order_std=scene.order_std * scale))
            for annotations, scene in images
            if scene.order_std is not None
        ).get("ece")

    errors = {scale: ece for scale in _STD_SCALES if (ece := compute_ece(scale)) is not None}
    return min(errors, key=errors.__getitem__, default=None)


def _has_dense_pairs(images: ImageResults) -> bool:
    """Whether the scenes are ordered, and most pairs of the images that have any are labelled."""
    scored = [
        annotations
        for annotations, scene in images
        if scene.order is not None
        and (annotations.pairs is not None or annotations.scene.depth_m is not None)
    ]
    possible = sum(math.comb(len(annotations.scene), 2) for annotations in scored)
    labeled = sum(len(annotations.get_true_pairs()) for annotations in scored)
    return bool(scored) and labeled >= _MIN_LABELED_PAIR_FRACTION * possible


def _compute_object_f_score(images: ImageResults, classes: Sequence[str], beta: float) -> float:
    true_positives = label_count = detection_count = 0
    for annotations, detections in images:
        labels = annotations.scene.labels
        same_class = detections.labels[:, None] == labels
        is_matched = match_boxes(detections, annotations.scene.boxes, same_class) != UNMATCHED
        true_positives += is_matched.sum()
        label_count += sum(label in classes for label in labels)
        detection_count += (is_matched | ~find_ignored(detections, annotations.ignored)).sum()
    return (1 + beta**2) * true_positives / max(beta**2 * label_count + detection_count, 1)
