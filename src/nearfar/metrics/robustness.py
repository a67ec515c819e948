"""The order metrics of a model on perturbed images."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from nearfar.core.class_names import ClassMapper
from nearfar.core.errors import InputError
from nearfar.core.matching import safe_divide
from nearfar.formats.media.images import Frame
from nearfar.formats.media.sources import prefetch_map
from nearfar.metrics.evaluator import Sample
from nearfar.metrics.order import OrderEvaluator
from nearfar.metrics.perturbations import Perturbation
from nearfar.pipeline.predictor import Predictor

_METRIC_KEYS = (
    *("end_to_end_f1", "found", "coverage", "accuracy"),
    *("macro_precision", "macro_recall", "macro_f1", "same_f1", "abs_rel"),
)
# A larger image is downscaled first, because a perturbation may double its size.
_MAX_PIXELS = 16_000_000


class RobustnessEvaluator:
    """Evaluates `predictor` on each perturbed copy of an image, relative to `clean`."""

    def __init__(
        self,
        perturbations: Mapping[str, Perturbation],
        predictor: Predictor,
        names: ClassMapper,
        clean: OrderEvaluator,
    ) -> None:
        self._perturbations, self._predictor, self._names = perturbations, predictor, names
        self._clean, self._evaluators = clean, {name: OrderEvaluator() for name in perturbations}

    def add_sample(self, sample: Sample) -> None:
        """Without a frame, the objects count as missed, as they do in the clean metrics."""
        frame, seed = sample.frame and _limit_size(sample.frame), sample.image_index
        detector = self._predictor.detector
        frames = prefetch_map(
            lambda item: frame and detector.precompute_outputs(item.transform_frame(frame, seed)),
            self._perturbations.values(),
            threads=detector.stream_count,
        )
        for name, perturbed in zip(self._perturbations, frames, strict=True):
            if isinstance(perturbed, InputError):
                raise perturbed
            reported = sample.annotations.scene.select(slice(0))
            if perturbed:
                reported = self._names.map_names(self._predictor.run_stages(perturbed))
            annotations = self._perturbations[name].transform_annotations(sample.annotations, seed)
            perturbed_sample = Sample(annotations, reported, reported, sample.matcher)
            self._evaluators[name].add_sample(perturbed_sample)

    def compute_metrics(self) -> dict[str, Any]:
        """Return a row per condition. `kept` is its `end_to_end_f1` divided by the clean one."""
        clean = self._clean.compute_metrics()
        results = {
            name: evaluator.compute_metrics() for name, evaluator in self._evaluators.items()
        }
        rows = {
            name: {"kept": safe_divide(metrics.get("end_to_end_f1") or 0, clean["end_to_end_f1"])}
            | {key: metrics.get(key) for key in _METRIC_KEYS}
            for name, metrics in ({"clean": clean} | results).items()
        }
        return {"robustness": rows}


def _limit_size(frame: Frame) -> Frame:
    factor = math.ceil(math.sqrt(frame.rgb[..., 0].size / _MAX_PIXELS))
    if factor == 1:
        return frame
    return replace(frame, rgb=np.asarray(Image.fromarray(frame.rgb).reduce(factor)))
