"""Training batches for the orderer, mixed from simulated and annotated scenes.

One sample is 48 object slots: one crowded scene, or sixteen scenes of three objects. All scenes of
a batch come from the same size bucket, which keeps padding low.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset

from nearfar.core.annotations import Annotations
from nearfar.core.boxes import FloatArray
from nearfar.core.camera import estimate_focal
from nearfar.ordering.classes import ClassTable
from nearfar.ordering.features import NetworkInputs, SceneBatch, compute_features
from nearfar.training.orderer import augment
from nearfar.training.orderer.augment import UNANNOTATED, SceneExamples, normalize_weights
from nearfar.training.orderer.simulation import Simulator

_SLOTS = np.array([3, 6, 12, 24, 48])
_SIMULATED_BUCKET_WEIGHTS = (14, 34, 34, 14, 4)
_ANNOTATED_JITTER, _SIMULATED_JITTER = 0.005, 0.01


class OrdererBatch(NamedTuple):
    inputs: NetworkInputs
    log_depth: Tensor
    """(B, N) NaN where unknown."""
    relations: Tensor
    roll: Tensor
    is_metric: Tensor


class OrdererDataset(Dataset[OrdererBatch]):
    def __init__(
        self,
        images: Sequence[Annotations],
        table: ClassTable,
        *,
        simulated_fraction: float,
        rotated_fraction: float,
        seed: int,
        warp: bool = False,
    ):
        self._table, self._simulator = table, Simulator(table)
        self._rotated_fraction, self._warp, self._seed = rotated_fraction, warp, seed
        buckets: list[list[SceneExamples]] = [[] for _ in _SLOTS]
        for annotations in images:
            bucket = min(int(np.searchsorted(_SLOTS, len(annotations.scene))), len(_SLOTS) - 1)
            for start in range(0, len(annotations.scene), _SLOTS[bucket]):
                buckets[bucket].append(_build_example(annotations, start, _SLOTS[bucket], table))
        self._stacks = [SceneExamples.concatenate(parts) if parts else None for parts in buckets]
        slot_counts = np.array([len(examples) for examples in buckets]) * _SLOTS
        annotated = (1 - simulated_fraction) * slot_counts / max(slot_counts.sum(), 1)
        simulated = simulated_fraction * normalize_weights(_SIMULATED_BUCKET_WEIGHTS)
        self._bucket_weights = annotated + simulated
        self._annotated_fraction = annotated / self._bucket_weights.clip(1e-12)

    def __getitems__(self, indices: Sequence[int]) -> OrdererBatch:
        rng = np.random.default_rng([self._seed, indices[0]])
        bucket = rng.choice(len(_SLOTS), p=normalize_weights(self._bucket_weights))
        count = len(indices) * _SLOTS[-1] // _SLOTS[bucket]
        annotated = rng.binomial(count, self._annotated_fraction[bucket])
        parts = []
        if annotated and (stack := self._stacks[bucket]):
            sampled = _sample_scenes(stack, annotated, self._warp, rng)
            parts.append(augment.jitter_boxes(sampled, _ANNOTATED_JITTER, rng))
        if annotated < count:
            sampled = self._simulator(count - annotated, _SLOTS[bucket], rng)
            parts.append(augment.jitter_boxes(sampled, _SIMULATED_JITTER, rng))
        examples = SceneExamples.concatenate(parts)
        examples = augment.rotate_scenes(examples, self._rotated_fraction, rng)
        return self._to_tensors(augment.drop_inputs(examples, rng))

    def _to_tensors(self, examples: SceneExamples) -> OrdererBatch:
        inputs = examples.inputs
        padding = ~inputs.present
        # An empty scene keeps one unsupervised box, so that attention has a key.
        present = inputs.present.copy()
        present[:, 0] |= padding.all(1)
        placeholder = (np.tile(inputs.size_px, 2) * [0.4, 0.6, 0.6, 0.8])[:, None]
        boxes = np.where(padding[..., None], placeholder, inputs.boxes)
        features = compute_features(inputs._replace(boxes=boxes, present=present), self._table)
        has_depth = inputs.present & (examples.depth_m > 0)
        log_depth = np.log(np.where(has_depth, examples.depth_m, np.nan))
        relations = np.where(padding[..., None] | padding[:, None], UNANNOTATED, examples.relations)
        targets = (log_depth, relations, examples.roll, examples.is_metric)
        return OrdererBatch(
            NetworkInputs(*map(torch.from_numpy, features)),
            *(torch.from_numpy(target).float() for target in targets),
        )


def _build_example(
    annotations: Annotations, start: int, slots: int, table: ClassTable
) -> SceneExamples:
    """Return up to `slots` of an image's objects, from index `start`, as a batch of one."""
    scene, slot_indices = annotations.scene, np.arange(start, start + slots)
    indices = slot_indices.clip(max=len(scene) - 1)[None]
    relations = np.full((1, slots, slots), UNANNOTATED, np.int8)
    for subject, other, relation in () if annotations.pairs is None else annotations.pairs.tolist():
        if start <= min(subject, other) and max(subject, other) < start + slots:
            relations[0, subject - start, other - start] = relation
            relations[0, other - start, subject - start] = -relation
    class_ids, label_ids = table.encode_labels(scene.labels)
    unknown = np.full(indices.shape, np.nan)
    inputs = SceneBatch(
        boxes=scene.boxes[indices],
        present=slot_indices[None] < len(scene),
        class_ids=class_ids[indices],
        label_ids=label_ids[indices],
        heights_m=unknown,
        size_px=np.array([[scene.width, scene.height]], float),
        focal_px=np.array([scene.focal_px or estimate_focal(scene.width, scene.height)]),
        focal_known=np.array([scene.focal_px is not None]),
        camera_height_m=unknown[:, 0],
    )
    depth_m = unknown if scene.depth_m is None else scene.depth_m[indices]
    return SceneExamples(inputs, depth_m, relations, unknown[:, 0], inputs.focal_known)


def _sample_scenes(stack: SceneExamples, count: int, warp: bool, rng: Generator) -> SceneExamples:
    """Sample annotated scenes, with random flips, dropped objects and focal lengths."""
    indices = rng.integers(len(stack.roll), size=count)
    inputs = SceneBatch._make(column[indices] for column in stack.inputs)
    examples = SceneExamples._make([inputs, *(column[indices] for column in stack[1:])])
    flipped = inputs.boxes[..., [2, 1, 0, 3]] * [-1, 1, -1, 1]
    flipped[..., ::2] += inputs.size_px[:, None, :1]
    boxes = np.where(rng.random((count, 1, 1)) < 0.5, flipped, inputs.boxes)
    # Pair annotations hold for any focal length and aspect ratio. Randomize both, or the network
    # could identify the dataset from them.
    pairs_only = ~inputs.focal_known & np.isnan(examples.depth_m).all(1)
    size_px = inputs.size_px * np.exp(rng.normal(0, 0.15, (count, 2)) * pairs_only[:, None])
    normalized = boxes / np.tile(inputs.size_px, 2)[:, None]
    warped = _warp_coordinates(normalized, rng)
    normalized = np.where(pairs_only[:, None, None] & warp, warped, normalized)
    return examples.replace_inputs(
        boxes=normalized * np.tile(size_px, 2)[:, None],
        size_px=size_px,
        present=inputs.present & (rng.random(inputs.present.shape) > 0.05),
        focal_px=inputs.focal_px * np.exp(rng.normal(0.2, 0.25, count) * pairs_only),
        focal_known=inputs.focal_known | (pairs_only & (rng.random(count) < 0.3)),
    )


def _warp_coordinates(normalized: FloatArray, rng: Generator) -> FloatArray:
    """Warp normalized coordinates monotonically, preserving overlap, alignment and borders."""
    curvature = np.tile(rng.uniform(-1, 1, (len(normalized), 1, 2)) * [0.4, 0.1], 2)
    inner = normalized.clip(0, 1)
    return normalized + curvature * inner * (1 - inner)
