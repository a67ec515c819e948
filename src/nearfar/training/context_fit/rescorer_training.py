"""Trains a rescorer by k-fold cross-validation, which also gives each image held-out scores."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nearfar.context.features import BASELINE_WIDTH, WIDTH, Candidates, Evidence, compute_features
from nearfar.context.mlp import Ensemble, train_mlp
from nearfar.context.priors import Float32Array, Priors
from nearfar.context.rescorer import FeatureScaler, Rescorer, ScoreCalibrator
from nearfar.context.rule_matcher import IndexArray, Matches
from nearfar.core.activations import sigmoid
from nearfar.core.annotations import Annotations
from nearfar.core.boxes import FloatArray
from nearfar.core.scene import Scene
from nearfar.training.context_fit.cross_validation import FOLD_COUNT, compute_iou_targets

# Exponents of the sample weights: AP weights classes equally, and depends most on high scores.
# Larger exponents only added noise.
_RARITY_EXPONENT, _SCORE_EXPONENT = 0.15, 0.5
_INFERENCE_BATCH_SIZE = 10_000
Callback = Callable[[], object]


class RescorerExample(NamedTuple):
    """One image, with rule matches and priors that were fitted without its annotations."""

    annotations: Annotations
    detections: Scene
    fold: int
    matches: Matches
    evidence: Evidence
    priors: Priors


class TrainedRescorer(NamedTuple):
    rescorer: Rescorer
    held_out: list[FloatArray]
    """Each image's scores from the ensemble member that was not trained on it."""


def train_rescorers(
    examples: Sequence[RescorerExample], classes: list[str], priors: Priors, on_progress: Callback
) -> dict[str, TrainedRescorer]:
    """Train the `rescorer`, and the `own` baseline that uses only a box's score and size.

    Returns an empty dict if the training targets of any fold are constant.
    """
    ids = {name: index for index, name in enumerate(classes)}
    candidates, columns, iou_targets = [], [], []
    for annotations, detections, _, matches, evidence, fold_priors in examples:
        class_ids = np.array([ids.get(name, -1) for name in detections.labels], dtype=np.intp)
        candidates.append(item := Candidates.from_scene(detections, class_ids, 0))
        if len(item.rows):
            columns.append(compute_features(item, fold_priors, matches, evidence).columns)
            ranked = Scene.of(item.boxes, detections.labels[item.rows], width=1, height=1)
            iou_targets.append(compute_iou_targets(ranked, annotations))
    counts = [len(item.rows) for item in candidates]
    folds = np.repeat([example.fold for example in examples], counts)
    targets = np.concatenate([[], *iou_targets]).astype(np.float32)
    for fold in range(FOLD_COUNT):
        if len(np.unique(targets[(folds != fold) & ~np.isnan(targets)])) < 2:
            return {}
    scores = np.concatenate([item.scene.scores[item.rows] for item in candidates])
    class_ids = np.concatenate([item.classes for item in candidates])
    rarity = np.exp(-_RARITY_EXPONENT * priors.frequency[class_ids])
    weights = rarity * (scores + 1e-3) ** _SCORE_EXPONENT
    inputs = np.ascontiguousarray(np.vstack(columns))
    mean, inverse_std = FeatureScaler.fit(inputs)

    def split_by_image(logits: FloatArray) -> list[FloatArray]:
        new = [example.detections.scores.copy() for example in examples]
        parts = np.split(sigmoid(logits), np.cumsum(counts)[:-1])
        for image_scores, item, part in zip(new, candidates, parts, strict=True):
            image_scores[item.rows] = part
        return new

    def train_variant(width: int) -> TrainedRescorer:
        """Train on the first `width` features, with the others set to zero."""
        scaler = FeatureScaler(mean, inverse_std * (np.arange(WIDTH) < width))
        scaled = scaler(inputs)
        network, logits = _train_folds(scaled, targets, weights, folds, on_progress)
        parts = np.array_split(scaled, len(inputs) // _INFERENCE_BATCH_SIZE + 1)
        joint_logits = np.concatenate([network(part) for part in parts])
        calibrator = ScoreCalibrator.fit(joint_logits, scores, class_ids, len(classes))
        rescorer = Rescorer(classes, float(scores.min()), priors, scaler, network, calibrator)
        return TrainedRescorer(rescorer, split_by_image(logits))

    return {"own": train_variant(BASELINE_WIDTH), "rescorer": train_variant(WIDTH)}


def _train_folds(
    inputs: Float32Array,
    targets: Float32Array,
    weights: FloatArray,
    folds: IndexArray,
    on_progress: Callback,
) -> tuple[Ensemble, FloatArray]:
    members, logits = [], np.zeros(len(inputs))
    for fold in range(FOLD_COUNT):
        used = (folds != fold) & ~np.isnan(targets)
        members.append(train_mlp(inputs[used], targets[used], weights[used], seed=fold))
        logits[folds == fold] = members[-1](inputs[folds == fold])
        on_progress()
    return Ensemble.concatenate(members), logits
