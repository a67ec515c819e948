"""The orientation and the focal length from an image's EXIF tags."""

import math
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from nearfar.core.camera import focal_from_35mm, is_resized_copy

DECODER_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, RuntimeError),
    *(LookupError, TypeError, ArithmeticError, struct.error),
)
"""The exceptions that Pillow raises for a corrupt file."""
_SENSOR_ASPECT_RATIOS = (4 / 3, 3 / 2, 16 / 9)
_RATIO_TOLERANCE = 0.02
# The long side of a camera's image is at least VGA's, and a whole number of JPEG blocks.
_MIN_CAMERA_SIDE_PX, _JPEG_BLOCK_PX = 640, 8
_MM_PER_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
# The 35 mm equivalent is rounded to whole millimeters, and some makers round it further.
_FOCAL_TOLERANCE = 0.1
_EDITOR_SOFTWARE = re.compile(
    "photoshop|lightroom|gimp|darktable|rawtherapee|capture one|affinity|snapseed|picasa|paint"
    "|editor|pixelmator|luminar|imagemagick|irfanview|acdsee|digikam|shotwell|dxo",
    re.IGNORECASE,
)


def read_orientation(image: Image.Image, *, may_decode: bool = True) -> int:
    """Return the EXIF orientation, or 1 if it is missing or corrupt."""
    with suppress(*DECODER_ERRORS):
        # PNG's own getexif decodes the pixels, in case the tags follow them.
        exif = image.getexif() if may_decode else Image.Image.getexif(image)
        return exif.get(Tag.Orientation, 1)
    return 1


def read_camera_tags(image: Image.Image) -> Mapping[int, Any]:
    """Return the tags of the main and the EXIF directory, or none if they are corrupt."""
    with suppress(*DECODER_ERRORS):
        exif = image.getexif()
        return {**exif, **exif.get_ifd(IFD.Exif)}
    return {}


def compute_focal_length(
    tags: Mapping[int, Any], size: tuple[int, int], *, exif_resized: bool = False
) -> float | None:
    """Return the focal length in pixels, or None unless the image is as the camera wrote it.

    A crop keeps the focal length and a resize scales it, but their tags can be identical.
    `exif_resized` states that the image shows the camera's full field of view, at any size.
    """

    def get_positive(tag: int, default: int = 0) -> float:
        with suppress(TypeError, ValueError, ZeroDivisionError):
            value = float(tags.get(tag, default))
            return value if 0 < value < math.inf else 0
        return 0

    short, long = sorted(size)
    recorded_size = sorted(map(get_positive, (Tag.ExifImageWidth, Tag.ExifImageHeight)))
    recorded_short, recorded_long = recorded_size if all(recorded_size) else (short, long)
    is_original = (
        (recorded_short, recorded_long) == (short, long)
        and _is_camera_size(short, long)
        and not _EDITOR_SOFTWARE.search(str(tags.get(Tag.Software)))
    )
    is_resized = exif_resized and is_resized_copy((recorded_short, recorded_long), (short, long))
    # Only some manufacturers include digital zoom in the focal length.
    if not (is_original or is_resized) or get_positive(Tag.DigitalZoomRatio) > 1 + _RATIO_TOLERANCE:
        return None

    from_equivalent = focal_from_35mm(get_positive(Tag.FocalLengthIn35mmFilm), short, long)
    from_focal_plane = 0.0
    unit_mm = _MM_PER_RESOLUTION_UNIT.get(int(get_positive(Tag.FocalPlaneResolutionUnit, 2)))
    # The resolution refers to the camera's image size, which an editor may have overwritten.
    if unit_mm and all(recorded_size) and (is_original or recorded_long != long):
        pixels_per_mm = get_positive(Tag.FocalPlaneXResolution) / unit_mm * long / recorded_long
        from_focal_plane = get_positive(Tag.FocalLength) * pixels_per_mm
    if from_equivalent and from_focal_plane and not exif_resized:
        # A crop changes the first, and a resize the second.
        is_consistent = math.isclose(from_equivalent, from_focal_plane, rel_tol=_FOCAL_TOLERANCE)
        return round(from_equivalent, 1) if is_consistent else None
    return round(from_equivalent or from_focal_plane, 1) or None


def _is_camera_size(short: int, long: int) -> bool:
    has_sensor_ratio = any(
        math.isclose(long / short, ratio, rel_tol=_RATIO_TOLERANCE)
        for ratio in _SENSOR_ASPECT_RATIOS
    )
    return has_sensor_ratio and long >= _MIN_CAMERA_SIDE_PX and long % _JPEG_BLOCK_PX == 0
