"""The instance masks that come with other libraries' detections."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfar.core.camera import is_resized_copy
from nearfar.core.errors import InputError
from nearfar.core.scene import Scene

_MASK_THRESHOLD = 0.5


def extract_masks(detections: Any, scene: Scene) -> dict[int, NDArray[np.bool_]]:
    """Return an (H, W) mask by object id. `scene` is the result of `to_scene(detections)`."""
    if isinstance(detections, list | tuple) and len(detections) == 1:
        (detections,) = detections
    is_letterboxed = hasattr(detections, "orig_shape")
    if is_letterboxed:  # Ultralytics
        masks = getattr(getattr(detections, "masks", None), "data", None)
    elif isinstance(detections, Mapping) and "objects" not in detections:  # torchvision
        masks = detections.get("masks")
    else:  # supervision
        masks = getattr(getattr(scene, "original", None), "mask", None)
    by_id = {}
    for object_id, values in enumerate(() if masks is None else masks):
        mask = (
            np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
            > _MASK_THRESHOLD
        )
        mask = mask[0] if mask.ndim == 3 and len(mask) == 1 else mask
        if is_letterboxed:
            mask = _remove_padding(mask, scene.width, scene.height)
        if mask.ndim != 2 or not is_resized_copy(mask.shape[::-1], (scene.width, scene.height)):
            raise InputError(
                f"the image is {scene.width}×{scene.height}, but a mask has the shape {mask.shape}"
            )
        by_id[object_id] = mask
    return by_id


def _remove_padding(mask: NDArray[np.bool_], width: int, height: int) -> NDArray[np.bool_]:
    """Return the part of a network's input that the centered image covers."""
    scale = min(mask.shape[0] / height, mask.shape[1] / width)
    row_count, column_count = round(height * scale), round(width * scale)
    top, left = (mask.shape[0] - row_count) // 2, (mask.shape[1] - column_count) // 2
    return mask[top : top + row_count, left : left + column_count]
