"""Input features of the set network, computed from boxes and labels in training and inference.

Arrays hold B scenes of N objects. Positions are in focal lengths from the image center. Lengths are
relative to the scene's reference scale, so that a table top and a street have similar features.
Stored weights depend on the column order and on the gains and offsets that bring each column to
about unit range.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfar.core.boxes import FloatArray
from nearfar.ordering.classes import PROVIDED_SIZE_STD, ClassTable

OBJECT_FEATURES = 24
PAIR_FEATURES = 13
MAX_KEYS = 128
"""A larger scene attends to an evenly spaced subset, so that time grows linearly."""
_MIN_BOX_SIDE = 1e-4
_OUTWARD_SIGNS = np.array([-1.0, -1.0, 1.0, 1.0])


class SceneBatch(NamedTuple):
    """A batch of scenes before feature extraction. NaN marks a value that was not provided."""

    boxes: FloatArray
    """(B, N, 4) in pixels."""
    present: NDArray[np.bool_]
    """(B, N) False for padding."""
    class_ids: NDArray[np.intp]
    """(B, N) indices into the class table."""
    label_ids: NDArray[np.intp]
    """(B, N) equal for objects with the same label."""
    heights_m: FloatArray
    """(B, N) heights that the user provided."""
    size_px: FloatArray
    """(B, 2) width and height."""
    focal_px: FloatArray
    """(B,) the known focal length, or else a typical one."""
    focal_known: NDArray[np.bool_]
    camera_height_m: FloatArray


class NetworkInputs(NamedTuple):
    """The network's inputs: NumPy arrays in inference, tensors in training."""

    objects: Any
    """(B, N, OBJECT_FEATURES)"""
    pairs: Any
    """(B, PAIR_FEATURES, N, K) for K attention keys. The last feature is 1, and all features are 0
    for an object paired with itself or with padding.
    """
    class_ids: Any
    groups: Any
    present: Any
    """(B, N, 1) ones and zeros."""
    centers: Any
    """(B, N, 2)"""
    sizes: Any
    """(B, N, 2) widths and heights of the boxes."""
    half_size: Any
    """(B, 1, 2) half the image's width and height."""
    log_height: Any
    """(B, N, 1) the log of each object's expected height, relative to the reference scale."""
    log_reference_m: Any
    """(B, 1) the camera height if provided, or else the weighted mean object height."""


def select_keys(count: int) -> slice:
    """Return the slice of `count` objects that serve as attention keys."""
    return slice(None, None, -(-count // MAX_KEYS))


def compute_features(batch: SceneBatch, table: ClassTable) -> NetworkInputs:
    focal = batch.focal_px[:, None, None]
    half_size = batch.size_px[:, None] / (2 * focal)
    half_sizes = np.concatenate([half_size, half_size], -1)
    boxes = batch.boxes / focal - half_sizes
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2
    sizes = np.maximum(boxes[..., 2:] - boxes[..., :2], _MIN_BOX_SIDE)

    log_sizes, is_provided = np.log(table.sizes_m[batch.class_ids]), batch.heights_m > 0
    log_height = np.where(is_provided, np.log(batch.heights_m), log_sizes[..., 0])
    std = np.where(is_provided, PROVIDED_SIZE_STD, table.log_size_stds[batch.class_ids])
    has_size, has_camera = ~np.isnan(log_height), batch.camera_height_m[:, None] > 0
    weights = (has_size & batch.present) / std
    mean_height = (np.where(has_size, log_height, 0) * weights).sum(1, keepdims=True)
    mean_height /= weights.sum(1, keepdims=True) + 1e-9
    reference = np.where(has_camera, np.log(batch.camera_height_m)[:, None], mean_height)
    log_height = np.where(has_size, log_height - reference, 0)

    pairs = _compute_pair_features(boxes, sizes, batch)
    margins = (half_sizes - boxes * _OUTWARD_SIGNS) / half_size.max(-1, keepdims=True)
    objects = np.empty((*batch.class_ids.shape, OBJECT_FEATURES), np.float32)
    objects[..., 0:4] = np.exp(-np.abs(margins) * 100)
    objects[..., 4:8] = np.tanh(margins * 10)
    objects[..., 8:10] = np.log(half_size) + 0.7
    objects[..., 10:12] = np.nan_to_num(log_sizes[..., 1:] - log_sizes[..., :1])
    objects[..., 12] = log_height
    objects[..., 13] = np.log(std) + 2
    for column, flag in enumerate((has_size, is_provided, has_camera), 14):
        objects[..., column] = flag
    objects[..., 17] = batch.focal_known[:, None]
    objects[..., 18] = np.tanh(reference / 2) * 2
    objects[..., 19] = np.log(batch.present.sum(1, keepdims=True).clip(1, 48)) - 2
    objects[..., 20:23] = pairs[:, :3].max(-1).swapaxes(1, 2) * 2
    objects[..., 23] = pairs[:, 2].min(-1) * 2
    present, log_height = batch.present[..., None], log_height[..., None]
    geometry = (present, centers, sizes, half_size, log_height, reference)
    groups = table.groups[batch.class_ids]
    return NetworkInputs(objects, pairs, batch.class_ids, groups, *map(np.float32, geometry))


def _compute_pair_features(
    boxes: FloatArray, sizes: FloatArray, batch: SceneBatch
) -> NDArray[np.float32]:
    """Return the overlap, offset and similarity features of each (query, key) pair."""
    count = boxes.shape[1]
    keys = select_keys(count)
    columns = np.concatenate([boxes, sizes], -1).swapaxes(1, 2)
    query = columns.astype(np.float32, order="C")[..., None]
    key = query[:, :, None, keys, 0]
    valid = batch.present[:, None, keys] & (np.arange(count)[:, None] != np.arange(count)[keys])
    overlap = np.minimum(query[:, 2:4], key[:, 2:4]) - np.maximum(query[:, :2], key[:, :2])
    intersection = np.maximum(overlap[:, 0], 0) * np.maximum(overlap[:, 1], 0) * valid
    # Differences of top, bottom, width and height, relative to the sum of the two sizes.
    spans = query[:, 4:] + key[:, 4:]
    offsets = (key[:, 1:4:2] - query[:, 1:4:2]) / spans[:, 1:]
    differences = np.concatenate([offsets, (key[:, 4:] - query[:, 4:]) / spans], 1)

    pairs = np.empty((len(boxes), PAIR_FEATURES, *intersection.shape[1:]), np.float32)
    pairs[:, 0] = intersection / (query[:, 4] * query[:, 5])
    pairs[:, 1] = intersection / (key[:, 4] * key[:, 5])
    pairs[:, 3:7] = np.tanh(differences * 6)
    pairs[:, 2] = np.sqrt(pairs[:, 0]) * pairs[:, 4]
    pairs[:, 7:10] = 2 / (1 + np.abs(differences[:, [0, 1, 3]]) * 40)
    pairs[:, 10] = np.tanh(overlap[:, 0] / spans[:, 0])
    pairs[:, 11] = batch.label_ids[..., None] == batch.label_ids[:, None, keys]
    pairs[:, 12] = 1
    return pairs * valid[:, None]
