"""The learned rescorer, and its safetensors file."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import orjson
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from nearfar.context.explanations import explain_scores
from nearfar.context.features import WIDTH, Candidates, Evidence, compute_features, to_logits
from nearfar.context.mlp import Ensemble
from nearfar.context.priors import Float32Array, Priors
from nearfar.context.rule_matcher import IndexArray, Matches
from nearfar.core.activations import sigmoid
from nearfar.core.boxes import FloatArray
from nearfar.core.class_names import ClassMapper
from nearfar.core.errors import UsageError
from nearfar.core.scene import Scene

RESCORER = "rescorer.safetensors"
FORMAT = 1
_MAX_Z_SCORE = 6
_QUANTILES = np.linspace(0.005, 0.995, 34)
_KNOT_STEP, _MIN_STD = 1e-3, 1e-4


class FeatureScaler(NamedTuple):
    """Standardizes each feature to zero mean and unit variance, and clips outliers."""

    mean: Float32Array
    inverse_std: Float32Array

    @classmethod
    def fit(cls, features: Float32Array) -> Self:
        std = features.std(axis=0, dtype=float)
        # A feature that was constant in fitting gets zero weight.
        inverse_std = np.where(std > _MIN_STD, 1 / np.maximum(std, _MIN_STD), 0)
        return cls(*np.array([features.mean(axis=0, dtype=float), inverse_std], np.float32))

    def __call__(self, features: Float32Array) -> Float32Array:
        return ((features - self.mean) * self.inverse_std).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)


class ScoreCalibrator(NamedTuple):
    """Maps the network's logits to scores with the detector's distribution (quantile matching).

    A threshold that suited the detector then keeps about as many objects of each class as before.
    Without the per-class `shifts` it would drop the small classes, whose boxes seldom have high
    IoU.
    """

    network_logits: FloatArray
    detector_logits: FloatArray
    shifts: FloatArray
    """One logit offset per class."""

    @classmethod
    def fit(
        cls, logits: np.ndarray, scores: FloatArray, class_ids: IndexArray, class_count: int
    ) -> Self:
        # Strictly increasing knots preserve the network's order even where many scores are equal.
        ramp = np.arange(len(_QUANTILES)) * _KNOT_STEP
        knots = [np.quantile(values, _QUANTILES) + ramp for values in (logits, to_logits(scores))]
        by_score, by_logit = np.lexsort((scores, class_ids)), np.lexsort((logits, class_ids))
        gaps = np.interp(to_logits(scores[by_score]), knots[1], knots[0]) - logits[by_logit]
        sorted_ids, weights = class_ids[by_score], scores[by_score]
        totals = np.bincount(sorted_ids, weights, class_count)
        shifts = np.bincount(sorted_ids, gaps * weights, class_count) / (totals + 1)
        return cls(np.quantile(logits + shifts[class_ids], _QUANTILES) + ramp, knots[1], shifts)

    def __call__(self, logits: np.ndarray, class_ids: IndexArray) -> FloatArray:
        logits = logits + self.shifts[class_ids]
        excess = logits - logits.clip(self.network_logits[0], self.network_logits[-1])
        return sigmoid(np.interp(logits, self.network_logits, self.detector_logits) + excess / 2)


# The tensor names in the file, in the order of each type's fields.
_TENSOR_NAMES: dict[type, tuple[str, ...]] = {
    Priors: ("means", "spreads", "scale", "frequency", "company"),
    FeatureScaler: ("centre", "unit"),
    Ensemble: ("first", "first_bias", "second", "second_bias", "last", "last_bias", "straight"),
    ScoreCalibrator: ("network_odds", "detector_odds", "shifts"),
}


@dataclass(frozen=True, eq=False)
class Rescorer:
    classes: list[str]
    min_score: float
    """The lowest score seen in fitting. Candidates below it are neither rescored nor used."""
    priors: Priors
    scaler: FeatureScaler
    network: Ensemble
    calibrator: ScoreCalibrator

    @cached_property
    def _lookup(self) -> tuple[ClassMapper, dict[str, int]]:
        return ClassMapper(self.classes), {name: index for index, name in enumerate(self.classes)}

    def has_class(self, label: str) -> bool:
        names, ids = self._lookup
        return names[label] in ids

    def rescore_scene(
        self, scene: Scene, matches: Matches, evidence: Evidence
    ) -> tuple[FloatArray, list[list[str]]]:
        """Return each object's new score and reasons. Objects of unknown classes are unchanged."""
        scores, reasons = scene.scores.copy(), [list[str]() for _ in range(len(scene))]
        names, ids = self._lookup
        class_ids = np.array([ids.get(names[label], -1) for label in scene.labels], np.intp)
        candidates = Candidates.from_scene(scene, class_ids, self.min_score)
        if not len(candidates.rows):
            return scores, reasons
        description = compute_features(candidates, self.priors, matches, evidence)
        inputs = self.scaler(description.columns)
        logits, attributions = self.network.predict_with_attributions(inputs)
        scores[candidates.rows] = self.calibrator(logits, candidates.classes)
        raised = (scores > scene.scores)[candidates.rows]
        explanations = explain_scores(
            candidates, description, attributions, raised, matches, evidence
        )
        for index, explanation in zip(candidates.rows.tolist(), explanations, strict=True):
            reasons[index] = explanation
        return scores, reasons

    def _get_tensors(self) -> dict[str, np.ndarray]:
        arrays = (*self.priors, *self.scaler, *self.network, *self.calibrator)
        return dict(zip(chain(*_TENSOR_NAMES.values()), arrays, strict=True))

    def to_bytes(self) -> bytes:
        arrays = {name: np.ascontiguousarray(array) for name, array in self._get_tensors().items()}
        metadata = {"format": FORMAT, "classes": self.classes, "floor": self.min_score}
        return save(arrays, metadata={"nearfar": orjson.dumps(metadata).decode()})

    @classmethod
    def from_file(cls, path: Path) -> Self:
        if not path.is_file():
            raise UsageError(f"{path} is missing, and `scores: rescorer` requires it: refit")
        try:
            with safe_open(path, "numpy") as file:
                metadata = orjson.loads(file.metadata()["nearfar"])
                if metadata["format"] <= FORMAT:
                    parts = [t(*map(file.get_tensor, names)) for t, names in _TENSOR_NAMES.items()]
                    classes, min_score = [*map(str, metadata["classes"])], float(metadata["floor"])
                    return cls(classes, min_score, *parts)._validate_arrays()
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{path} is corrupt: {error}") from None
        version = metadata["format"]
        raise UsageError(f"{path} has format {version}, newer than {FORMAT}: upgrade nearfar")

    def _validate_arrays(self) -> Self:
        count, members = len(self.classes), len(self.network.weight1)
        shapes = [(3, count), (3, count), (count,), (count,), (count, count), (WIDTH,), (WIDTH,)]
        shapes += [(members, *shape) for shape in Ensemble.get_shapes(WIDTH)]
        shapes += [_QUANTILES.shape, _QUANTILES.shape, (count,)]
        for (name, array), shape in zip(self._get_tensors().items(), shapes, strict=True):
            if array.shape != shape or not np.isfinite(array).all():
                raise ValueError(f"tensor {name!r} must be finite and have shape {shape}")
        return self
