"""Average precision on the held-out images, during training."""

from functools import cached_property
from itertools import groupby

import numpy as np
import torch

from nearfar.backends.letterbox import PAD_VALUE, letterbox_image
from nearfar.backends.networks.keypoint.detector import KeypointDetectorModule
from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.scene import Scene
from nearfar.metrics.detection import AveragePrecision
from nearfar.training.data import TrainingData
from nearfar.training.keypoint.objective import KeypointObjective
from nearfar.training.keypoint.recipe import KeypointRecipe
from nearfar.training.source_dataset import read_sample_frames

_MAX_IMAGES, _BATCH_SIZE = 320, 16


class Validator:
    """Scores a fixed sample of each dataset's held-out images, which it keeps letterboxed."""

    def __init__(self, recipe: KeypointRecipe, data: TrainingData):
        self._recipe, self._data = recipe, data

    @cached_property
    def _samples(self) -> dict[str, tuple[Dataset, list]]:
        """By dataset name, with the dataset's number where several share one."""
        names, samples = self._data.names, {}
        for number, (name, split) in enumerate(zip(names, self._data.splits, strict=True), 1):
            key = name if names.count(name) == 1 else f"{name}_{number}"
            samples[key] = split.holdout, self._read_samples(split.holdout)
        return samples

    @torch.inference_mode()
    def __call__(self, objective: KeypointObjective) -> dict[str, float]:
        """Return `NAME/ap` and `NAME/ap50` for each dataset that has held-out objects."""
        detector = KeypointDetectorModule(objective.network, self._recipe.finish.decoding)
        metrics: dict[str, float] = {}
        # Tuning kernels for each validation shape would take longer than running them.
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):
            for name, (dataset, samples) in self._samples.items():
                result = self._evaluate_samples(detector, samples, dataset)
                if result["ap"] is not None:
                    metrics |= {f"{name}/{key}": round(result[key], 4) for key in ("ap", "ap50")}
        return metrics

    def _read_samples(self, dataset: Dataset) -> list:
        """Return (annotations, canvas, size on the canvas) triples, landscape before portrait."""
        pixels = self._recipe.pixels
        frames = read_sample_frames(dataset, _MAX_IMAGES, pixels)
        samples = [(image, *letterbox_image(frame.rgb, pixels)) for image, frame in frames]
        return sorted(samples, key=lambda sample: _is_portrait(sample[0]))

    def _evaluate_samples(
        self, detector: KeypointDetectorModule, samples: list, dataset: Dataset
    ) -> dict:
        labels = np.array(self._data.classes, dtype=object)
        evaluator = AveragePrecision([name for name in labels if name in dataset.classes])
        device = next(detector.parameters()).device
        for _, items in groupby(samples, lambda sample: _is_portrait(sample[0])):
            group = list(items)
            shape = np.max([canvas.shape for _, canvas, _ in group], axis=0)
            for start in range(0, len(group), _BATCH_SIZE):
                batch = group[start : start + _BATCH_SIZE]
                rgb = np.full((len(batch), *shape), PAD_VALUE, np.uint8)
                for padded, (_, canvas, _) in zip(rgb, batch, strict=True):
                    padded[: canvas.shape[0], : canvas.shape[1]] = canvas
                images = torch.from_numpy(rgb).to(device).permute(0, 3, 1, 2).float()
                output = detector.network(images)
                for index, (annotations, _, resized) in enumerate(batch):
                    decoded = detector.decode_image(output, index, shape[0])
                    boxes, scores, classes = (column.cpu().numpy() for column in decoded[:3])
                    width, height = annotations.scene.width, annotations.scene.height
                    boxes = (boxes / np.tile(resized, 2)).clip(0, 1) * ((width, height) * 2)
                    scene = Scene.of(boxes, labels[classes], scores, width=width, height=height)
                    evaluator.add_image(annotations, scene)
        return evaluator.compute_metrics()


def _is_portrait(annotations: Annotations) -> bool:
    return annotations.scene.height > annotations.scene.width
