"""GMC's count-once AP50: a small object may be detected at its true or its enlarged size."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nearfar.context.config import ContextConfig
from nearfar.core import boxes as geometry
from nearfar.core.annotations import Annotations
from nearfar.core.errors import UsageError
from nearfar.core.local_context import LocalContext
from nearfar.core.matching import UNMATCHED, get_scores, match_boxes
from nearfar.core.scene import Scene
from nearfar.metrics.detection import AveragePrecision
from nearfar.metrics.evaluator import Sample


def resolve_local_context(config: ContextConfig, classes: Sequence[str]) -> LocalContext:
    """Return the config's `local` section, validated against the dataset's `classes`."""
    if config.local is None:
        raise UsageError(f"{config.origin} has no `local` section to define the enlarged boxes")
    config.local.check_classes(config.get_members, classes, config.origin)
    return config.local.map_names(config.get_members)


def apply_count_once(annotations: Annotations, detections: Scene, local: LocalContext) -> Scene:
    """Return `detections` adjusted to the paper's protocol, for any evaluator at IoU 0.5.

    A small object has two ground truth boxes. The higher-scoring match of either is moved onto
    the true box, and a match of the other is ignored.
    """
    ground_truth = annotations.scene
    small = np.flatnonzero(local.is_small(ground_truth))
    enlarged = local.enlarge_boxes(ground_truth.boxes[small])
    enlarged = geometry.clip_boxes(enlarged, ground_truth.width, ground_truth.height)
    object_indices = np.concatenate([np.arange(len(ground_truth)), small])
    same_class = detections.labels[:, None] == ground_truth.labels[object_indices]
    matches = match_boxes(detections, np.vstack([ground_truth.boxes, enlarged]), same_class)

    ranking = np.argsort(-get_scores(detections), kind="stable")
    matched = ranking[matches[ranking] != UNMATCHED]
    objects, first = np.unique(object_indices[matches[matched]], return_index=True)
    boxes, keep = detections.boxes.copy(), matches == UNMATCHED
    boxes[matched[first]], keep[matched[first]] = ground_truth.boxes[objects], True
    return replace(detections, boxes=boxes).select(keep)


class LenientEvaluator:
    """Average precision at IoU 0.5 under that protocol."""

    def __init__(self, classes: Sequence[str], local: LocalContext) -> None:
        self._average_precision, self._local = AveragePrecision(classes), local

    def add_sample(self, sample: Sample) -> None:
        detections = apply_count_once(sample.annotations, sample.candidates, self._local)
        self._average_precision.add_image(sample.annotations, detections)

    def compute_metrics(self) -> dict[str, Any]:
        metrics = self._average_precision.compute_metrics()
        classes = {name: {"ap50": row["ap50"]} for name, row in metrics["classes"].items()}
        return {"lenient": {"ap50": metrics["ap50"], "classes": classes}}
