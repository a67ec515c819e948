"""Pillow's global limits, raised while nearfar decodes an image."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, PngImagePlugin

MAX_PIXELS = 250_000_000
_MAX_PNG_TEXT_BYTES = 64 << 20
_lock = threading.Lock()
# One entry per active context. The first holds the application's own limits.
_saved_limits: list[tuple[int | None, int]] = []


@contextmanager
def raise_pillow_limits() -> Iterator[None]:
    """Accept a 200-megapixel image, and a PNG with over 1 MB of text. Threads may overlap."""
    with _lock:
        _saved_limits.append((Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK))
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = MAX_PIXELS, _MAX_PNG_TEXT_BYTES
    try:
        yield
    finally:
        with _lock:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = _saved_limits.pop()
