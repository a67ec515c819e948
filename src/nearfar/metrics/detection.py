"""Detection metrics: COCO's average precision, and precision and recall by class."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nearfar.core.annotations import ANY_CLASS, Annotations
from nearfar.core.boxes import FloatArray, box_areas, to_xywh
from nearfar.core.matching import UNMATCHED, find_ignored, get_scores, match_boxes, safe_divide
from nearfar.core.scene import Scene
from nearfar.metrics.evaluator import Sample

# Indices into COCO's precision array: IoU thresholds, and area range.
_PRECISION_INDICES: dict[str, tuple[Any, int]] = {
    "ap": (slice(None), 0),
    "ap50": (0, 0),
    "ap75": (5, 0),
    "ap_small": (slice(None), 1),
    "ap_medium": (slice(None), 2),
    "ap_large": (slice(None), 3),
}


def score_detection(
    images: Iterable[tuple[Annotations, Scene]], classes: Sequence[str]
) -> dict[str, Any]:
    """Return the metrics of `AveragePrecision` over (annotations, candidates) pairs."""
    evaluator = AveragePrecision(classes)
    for annotations, detections in images:
        evaluator.add_image(annotations, detections)
    return evaluator.compute_metrics()


class AveragePrecision:
    """COCO's AP over `classes`, from every candidate. Ignore regions count as crowds."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._class_ids = {name: class_id for class_id, name in enumerate(classes, 1)}
        self._images: list[tuple[Any, FloatArray, FloatArray]] = []

    def add_image(self, annotations: Annotations, detections: Scene) -> None:
        scene, ignored = annotations.scene, annotations.ignored
        area = box_areas(scene.boxes) if annotations.areas is None else annotations.areas
        ground_truth = [self._to_rows(scene, area, np.zeros(len(scene)))]
        if ignored:
            crowds = self._to_rows(ignored, box_areas(ignored.boxes), np.ones(len(ignored)))
            ground_truth.append(crowds)
            # A crowd region affects only the classes detected in this image.
            for label in self._class_ids.keys() & set(detections.labels):
                ground_truth.append(crowds[ignored.labels == ANY_CLASS])
                ground_truth[-1][:, -1] = self._class_ids[label]
        detection_rows = self._to_rows(detections, get_scores(detections))
        self._images.append((annotations.image_id, np.vstack(ground_truth), detection_rows))

    def compute_metrics(self) -> dict[str, Any]:
        """Return fractions, or None where there is no ground truth."""
        precision = self._compute_precision()
        by_class = {
            name: {
                "ap50": _average_valid(precision[0, :, row, 0]),
                "ap": _average_valid(precision[:, :, row, 0]),
            }
            for row, name in enumerate(self._class_ids)
        }
        metrics = {
            key: _average_valid(precision[iou, ..., area])
            for key, (iou, area) in _PRECISION_INDICES.items()
        }
        return {**metrics, "classes": by_class}

    def _to_rows(self, scene: Scene, *columns: FloatArray) -> FloatArray:
        """Return rows of x, y, width, height, `columns`, and the class id (0 if unknown)."""
        class_ids = [self._class_ids.get(label, 0) for label in scene.labels]
        # Rounding restores the file's exact widths, which decide an IoU at a threshold.
        return np.column_stack([to_xywh(scene.boxes).round(8), *columns, class_ids])

    def _compute_precision(self) -> FloatArray:
        """Return shape (IoU thresholds, recalls, classes, areas); -1 without ground truth."""
        from hotcoco import COCO, COCOeval

        images = self._images
        if all(isinstance(image_id, int) for image_id, *_ in images):
            # COCO breaks ties of score by the image's id.
            images = sorted(images, key=lambda image: image[0])
        ground_truth = _stack_rows([image[1] for image in images], 8)
        detections = _stack_rows([image[2] for image in images], 7)
        if not len(ground_truth):
            return np.full((10, 1, len(self._class_ids), 4), -1.0)
        coco = COCO.from_arrays(
            images=[{"id": index + 1, "width": 1, "height": 1} for index in range(len(images))],
            categories=[
                {"id": class_id, "name": name} for name, class_id in self._class_ids.items()
            ],
            image_ids=ground_truth[:, 0].astype(int),
            category_ids=ground_truth[:, 7].astype(int),
            boxes=ground_truth[:, 1:5],
            area=ground_truth[:, 5],
            iscrowd=ground_truth[:, 6].astype(bool),
        )
        evaluation: Any = COCOeval(coco, coco.load_res(detections), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        return np.asarray(evaluation.eval["precision"])[..., -1]


class DetectionEvaluator:
    """AP of the candidates, and each class's precision and recall of the reported objects."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes, self._average_precision = classes, AveragePrecision(classes)
        self._object_counts = Counter[str]()
        self._true_positives, self._false_positives = Counter[str](), Counter[str]()

    def add_sample(self, sample: Sample) -> None:
        annotations, detections = sample.annotations, sample.reported
        self._average_precision.add_image(annotations, sample.candidates)
        same_class = detections.labels[:, None] == annotations.scene.labels
        is_matched = match_boxes(detections, annotations.scene.boxes, same_class) != UNMATCHED
        self._object_counts.update(annotations.scene.labels)
        self._true_positives.update(detections.labels[is_matched])
        is_ignored = find_ignored(detections, annotations.ignored)
        self._false_positives.update(detections.labels[~is_matched & ~is_ignored])

    def compute_metrics(self) -> dict[str, Any]:
        metrics = self._average_precision.compute_metrics()
        for name in self._classes:
            matched, object_count = self._true_positives[name], self._object_counts[name]
            metrics["classes"][name] = {
                "objects": object_count,
                "precision": safe_divide(matched, matched + self._false_positives[name]),
                "recall": safe_divide(matched, object_count),
                **metrics["classes"][name],
            }
        return metrics


def _stack_rows(images: list[FloatArray], column_count: int) -> FloatArray:
    """Stack the rows of evaluated classes, each prefixed with its image id."""
    rows = [np.insert(rows, 0, image_id, axis=1) for image_id, rows in enumerate(images, 1)]
    table = np.vstack([np.zeros((0, column_count)), *rows])
    return table[table[:, -1] > 0]


def _average_valid(precision: FloatArray) -> float | None:
    valid = precision[precision >= 0]
    # COCO adds an epsilon to each denominator, so perfect detections would not score 1.
    return round(float(valid.mean()), 12) if valid.size else None
