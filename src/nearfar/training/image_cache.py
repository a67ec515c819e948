"""A fixed-size cache of decoded training images, shared by forked data loader workers."""

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfar.core.annotations import Annotations
from nearfar.formats.file_discovery import read_annotated_frame

_HEADER_BYTES = 8


class ImageCache:
    """Decodes each image on first use, and keeps those that fit in `max_bytes`.

    A large JPEG is decoded at a reduced size of at least `pixels`. Each slot starts with the
    height and width of its image. The height is written last, and marks the slot as filled.
    """

    def __init__(self, images: Sequence[Annotations], pixels: int, max_bytes: int):
        self._images, self._pixels = images, pixels
        areas = np.array([image.scene.width * image.scene.height for image in images], np.int64)
        # A reduced JPEG has under four times `pixels`.
        slot_bytes = _HEADER_BYTES * (2 + 3 * np.minimum(areas, 4 * pixels) // _HEADER_BYTES)
        ends = slot_bytes.cumsum()
        self._offsets = np.append(0, ends[ends <= max_bytes])
        self._memory = np.frombuffer(mmap.mmap(-1, int(self._offsets[-1]) + 1), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker cannot share the memory, and reads from disk instead of copying it."""
        return ImageCache, (self._images, self._pixels, 0)

    def read_image(self, index: int) -> NDArray[np.uint8]:
        """Return (H, W, 3) RGB, which the caller must not modify."""
        if index + 1 >= len(self._offsets):
            return self._decode_image(index)
        slot = self._memory[self._offsets[index] : self._offsets[index + 1]]
        shape, data = slot[:_HEADER_BYTES].view(np.int32), slot[_HEADER_BYTES:]
        if not shape[0]:
            rgb = self._decode_image(index)
            if rgb.size > len(data):
                return rgb
            data[: rgb.size] = rgb.ravel()
            shape[1] = rgb.shape[1]
            shape[0] = rgb.shape[0]
        height, width = shape.tolist()
        return data[: height * width * 3].reshape(height, width, 3)

    def _decode_image(self, index: int) -> NDArray[np.uint8]:
        return read_annotated_frame(self._images[index], pixels=self._pixels).rgb
