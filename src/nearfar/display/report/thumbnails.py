"""Downscaled and compressed images that fit a page's byte budget."""

import math
from base64 import b64encode
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from nearfar.core.errors import InputError
from nearfar.core.scene import Scene
from nearfar.formats.media.images import ImageLike, read_frame
from nearfar.formats.media.sources import IMAGE_SUFFIXES

_MAX_PIXELS = 1280 * 720
_MAX_SIDE = 4096
_DATA_URL_PREFIX = "data:image/webp;base64,"
# Of a street scene in Base64, at the lower of the two qualities.
_TYPICAL_BYTES_PER_PIXEL = 0.1


def read_thumbnail(scene: Scene, source: ImageLike | None) -> Image.Image | None:
    """Read `source`, or the scene's file. Return None if unreadable or of another aspect ratio."""
    try:
        if source is None:
            source = Path(scene.source or "")
            is_video = scene.frame is not None and source.suffix.lower() not in IMAGE_SUFFIXES
            if is_video or not source.is_file():
                return None
        frame = read_frame(source, pixels=_MAX_PIXELS)
    except (InputError, OSError):
        return None
    if not math.isclose(frame.width / frame.height, scene.width / scene.height, rel_tol=0.01):
        return None
    image = Image.fromarray(frame.rgb)
    return image.resize(_fit_size(image.size, _MAX_PIXELS), reducing_gap=2)


def create_placeholder(scene: Scene) -> Image.Image:
    return Image.new("RGB", _fit_size((scene.width, scene.height), _MAX_PIXELS), "#30353d")


def encode_jpeg(image: Image.Image) -> bytes:
    return _encode_image(image, "JPEG", quality=88)


def encode_data_url(image: Image.Image, max_bytes: float) -> str:
    """Return a WebP data URL at the highest resolution that fits `max_bytes`."""
    pixels = max_bytes / _TYPICAL_BYTES_PER_PIXEL
    quality = 80 if pixels > 3 * image.width * image.height else 45
    while True:
        resized = image.resize(_fit_size(image.size, pixels))
        url = (
            _DATA_URL_PREFIX
            + b64encode(_encode_image(resized, "WEBP", quality=quality, method=2)).decode()
        )
        if len(url) <= max_bytes or max(resized.size) == 1:
            return url
        pixels = 0.9 * resized.width * resized.height * max_bytes / len(url)


def _fit_size(size: tuple[int, int], pixels: float) -> tuple[int, int]:
    scale = min(1, math.sqrt(pixels / math.prod(size)), _MAX_SIDE / max(size))
    return max(int(size[0] * scale), 1), max(int(size[1] * scale), 1)


def _encode_image(image: Image.Image, image_format: str, **options: Any) -> bytes:
    image.save(content := BytesIO(), image_format, **options)
    return content.getvalue()
