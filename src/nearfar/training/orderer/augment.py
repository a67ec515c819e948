"""Scenes with ground truth, and augmentations that imitate real detections and missing inputs."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from nearfar.core.boxes import FloatArray
from nearfar.core.camera import estimate_focal
from nearfar.ordering.classes import PROVIDED_SIZE_STD, UNKNOWN_CLASS
from nearfar.ordering.features import SceneBatch

UNANNOTATED = 2
"""Marks a pair without an annotated `Relation`."""
_MAX_ROTATION_DEG = 22
_MAX_LEVEL_ROLL = 0.06
_LABEL_BUCKETS = 32


class SceneExamples(NamedTuple):
    inputs: SceneBatch
    depth_m: FloatArray
    """(B, N) NaN where unknown."""
    relations: NDArray[np.int8]
    """(B, N, N) the annotated relations."""
    roll: FloatArray
    """(B,) in radians, clockwise; NaN where unknown."""
    is_metric: NDArray[np.bool_]
    """(B,) False where the focal length is unknown, so that only depth ratios are supervised."""

    @classmethod
    def from_depths(cls, inputs: SceneBatch, depth_m: FloatArray, roll: FloatArray) -> Self:
        relations = np.full((*depth_m.shape, depth_m.shape[1]), UNANNOTATED, np.int8)
        return cls(inputs, depth_m, relations, roll, inputs.focal_known)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        inputs, *targets = zip(*parts, strict=True)
        merged = SceneBatch(*map(np.concatenate, zip(*inputs, strict=True)))
        return cls(merged, *map(np.concatenate, targets))

    def replace_inputs(self, **changes: ArrayLike) -> Self:
        return self._replace(inputs=self.inputs._replace(**changes))  # type: ignore[arg-type]


def normalize_weights(weights: ArrayLike) -> FloatArray:
    return np.asarray(weights) / np.sum(weights)


def clip_to_image(boxes: FloatArray, size_px: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the clipped (B, N, 4) boxes, and the fraction of each area that remains."""
    clipped = boxes.clip(0, np.tile(size_px, 2)[:, None])
    before, after = ((corners[..., 2:] - corners[..., :2]).prod(-1) for corners in (boxes, clipped))
    return clipped, after / before.clip(1e-9)


def rotate_scenes(examples: SceneExamples, fraction: float, rng: Generator) -> SceneExamples:
    """Rotate a random `fraction` of the images, replacing each box by its enclosing box."""
    inputs, count = examples.inputs, len(examples.roll)
    rotated = (rng.random(count) < fraction) & ~(abs(examples.roll) > _MAX_LEVEL_ROLL)
    angle = np.radians(rng.uniform(-_MAX_ROTATION_DEG, _MAX_ROTATION_DEG, count)) * rotated
    matrix = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    matrix, image_center = np.moveaxis(matrix, -1, 0), inputs.size_px[:, None] / 2
    starts, ends = inputs.boxes[..., :2], inputs.boxes[..., 2:]
    centers = ((starts + ends) / 2 - image_center) @ matrix + image_center
    half = (ends - starts) / 2 @ abs(matrix)
    boxes = np.concatenate([centers - half, centers + half], -1)
    clipped, visible = clip_to_image(boxes, inputs.size_px)
    cropped = (rotated & (rng.random(count) < 0.4))[:, None]
    return examples._replace(roll=examples.roll + angle).replace_inputs(
        boxes=np.where(cropped[..., None], clipped, boxes),
        present=inputs.present & ~(cropped & (visible < 0.1)),
    )


def jitter_boxes(examples: SceneExamples, std: float, rng: Generator) -> SceneExamples:
    """Shift each edge by about `std` times its box's size. Edges on the image border stay fixed."""
    boxes, size_px = examples.inputs.boxes, np.tile(examples.inputs.size_px, 2)[:, None]
    sizes = np.tile(boxes[..., 2:] - boxes[..., :2], 2)
    scene_std = std * np.exp(rng.normal(0, 0.7, (len(boxes), 1, 1)))
    shift = rng.normal(size=boxes.shape) * scene_std * (sizes + size_px[..., :1] / 50)
    moved = boxes + shift.clip(-sizes / 3, sizes / 3)
    border = (boxes == 0) | (boxes == size_px)
    return examples.replace_inputs(boxes=np.where(border, boxes, moved))


def drop_inputs(examples: SceneExamples, rng: Generator) -> SceneExamples:
    """Randomly drop labels, the focal length, the camera height and object heights."""
    inputs, label_ids, count = examples.inputs, examples.inputs.label_ids, len(examples.roll)

    def gather_by_label(values: NDArray[np.generic]) -> NDArray[np.generic]:
        return np.take_along_axis(values, label_ids % _LABEL_BUCKETS, 1)

    def sample_label_mask(probabilities: list[float]) -> NDArray[np.bool_]:
        fraction = rng.choice([0, 0.4, 1], (count, 1), p=probabilities)
        return gather_by_label(rng.random((count, _LABEL_BUCKETS)) < fraction)  # type: ignore[return-value]

    unknown = sample_label_mask([0.79, 0.08, 0.13])
    provided = sample_label_mask([0.92, 0.04, 0.04])
    provided |= unknown & sample_label_mask([0.72, 0.08, 0.2])
    # A user provides one height per label, which may be that of a scale model.
    same_label = (label_ids[..., None] == label_ids[:, None]) & inputs.present[:, None]
    heights = (same_label * inputs.heights_m[:, None]).sum(-1) / same_label.sum(-1).clip(1)
    noise = rng.normal(0, PROVIDED_SIZE_STD / 2, (count, _LABEL_BUCKETS))
    heights *= np.exp(gather_by_label(noise))
    scalable = ((provided | unknown) | ~inputs.present).all(1) & (inputs.camera_height_m > 0)
    scale = np.exp(rng.normal(0, 1.2, count) * (scalable & (rng.random(count) < 0.25)))

    known = inputs.focal_known & (rng.random(count) < 0.8)
    default_focal = estimate_focal(1, 1) * inputs.size_px.max(1)
    focal_px = np.where(known, inputs.focal_px, default_focal)
    # The camera height matters most where no object size is known.
    has_camera_height = rng.random(count) < np.where((unknown & ~provided).all(1), 0.55, 0.2)
    height_m = inputs.camera_height_m * scale * np.exp(rng.normal(0, 0.015, count))
    depth_m = examples.depth_m * (scale * focal_px / inputs.focal_px)[:, None]
    return examples._replace(depth_m=depth_m).replace_inputs(
        class_ids=np.where(unknown, UNKNOWN_CLASS, inputs.class_ids),
        heights_m=np.where(provided & (heights > 0), heights * scale[:, None], np.nan),
        focal_px=focal_px,
        focal_known=known,
        camera_height_m=np.where(has_camera_height, height_m, np.nan),
    )
