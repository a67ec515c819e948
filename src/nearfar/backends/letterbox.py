"""Resizing an image to a network's input area, with its aspect ratio preserved."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

PAD_VALUE = 114
STRIDE = 32
MIN_SIDE = 160
_MAX_SIDE = 4096
_MAX_SCALE = 4.0
# At a scale within this range, a resize is not worth its time.
_NO_RESIZE_RANGE = (0.98, 1.08)


def letterbox_image(
    rgb: NDArray[np.uint8], pixels: int
) -> tuple[NDArray[np.uint8], tuple[int, int]]:
    """Resize `rgb` to about `pixels`, and pad it with gray on the right and at the bottom.

    Returns:
        The (H, W, 3) canvas, and the (width, height) of the image on it.
    """
    height, width = rgb.shape[:2]
    scale = math.sqrt(pixels / (width * height))
    scale = min(scale, _MAX_SCALE, _MAX_SIDE / max(width, height))
    if not _NO_RESIZE_RANGE[0] <= scale <= _NO_RESIZE_RANGE[1]:
        width, height = max(round(width * scale), 1), max(round(height * scale), 1)
        resized = Image.fromarray(rgb).resize(
            (width, height), Image.Resampling.BILINEAR, reducing_gap=2
        )
        rgb = np.asarray(resized)
    rows, columns = (max(-(-side // STRIDE) * STRIDE, MIN_SIDE) for side in (height, width))
    canvas = np.empty((rows, columns, 3), dtype=np.uint8)
    canvas[:height, :width] = rgb
    canvas[:height, width:] = canvas[height:] = PAD_VALUE
    return canvas, (width, height)
