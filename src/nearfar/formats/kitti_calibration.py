"""KITTI's calibration files. Separate from the dataset readers, which `predict` does not load."""

from pathlib import Path

from nearfar.core.camera import Intrinsics, is_resized_copy
from nearfar.core.errors import InputError
from nearfar.formats.file_discovery import find_text_file
from nearfar.formats.text import parse_numbers, read_rows

_PROJECTION_MATRIX_SIZE = 12
_KITTI_SIZE = (1242, 375)
# The principal point's distance from the image center, as fractions of the width and the height.
# Rectification and cropping the sky or the hood move it mostly vertically.
_MAX_CENTER_OFFSETS = (0.05, 0.25)


def find_calibration(file: Path) -> Path | None:
    """Return the file in `../calib` for a frame's image, label or result file, if it exists."""
    return find_text_file(file.absolute().parent.parent / "calib" / f"{file.stem}.txt")


def find_image_calibration(image: Path) -> Path | None:
    """Like `find_calibration`, for any image: only one in `image_2` is treated as KITTI's."""
    return find_calibration(image) if image.absolute().parent.name == "image_2" else None


def read_focal_length(calibration: Path | None, size: tuple[int, int] | None) -> float | None:
    """Return the left color camera's focal length for an image of `size`, or None if unknown.

    The file states no image size, so its principal point must lie near the center of this image,
    or of a KITTI image of which this is a resized copy. A `size` of None is the calibrated size.
    """
    if calibration is None:
        return None
    location, fields = _find_projection_row(calibration)
    matrix = parse_numbers(fields, location)
    if len(matrix) != _PROJECTION_MATRIX_SIZE or matrix[0] <= 0:
        raise InputError(f"{location}: P2 must be 12 numbers, the first a focal length")
    focal_px, center_x, center_y = matrix[0], matrix[2], matrix[6]
    if size is None:
        return focal_px
    sizes = [size, _KITTI_SIZE] if is_resized_copy(size, _KITTI_SIZE) else [size]
    # Both fit a slightly resized copy, so the one with the nearer center is tried first.
    for width, height in sorted(sizes, key=lambda other: abs(center_x / other[0] - 0.5)):
        offset_x, offset_y = abs(center_x / width - 0.5), abs(center_y / height - 0.5)
        if offset_x <= _MAX_CENTER_OFFSETS[0] and offset_y <= _MAX_CENTER_OFFSETS[1]:
            camera = Intrinsics(width=width, height=height, focal_px=focal_px, source="calibration")
            scaled = camera.scale_to(*size)
            return scaled.focal_px if scaled else None
    return None


def read_image_focal_length(image: Path, size: tuple[int, int]) -> float | None:
    """Like `read_focal_length`, for any image: a `calib` file of another format is ignored."""
    if (calibration := find_image_calibration(image)) is None:
        return None
    try:
        _find_projection_row(calibration)
    except InputError:
        return None
    return read_focal_length(calibration, size)


def _find_projection_row(calibration: Path) -> tuple[str, list[str]]:
    for location, fields in read_rows(calibration):
        if fields[0].upper().rstrip(":") == "P2":
            return location, fields[1:]
    raise InputError(f"{calibration} has no P2 line")
