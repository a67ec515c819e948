"""A pinhole camera whose optical axis passes through the image center."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from nearfar.core.errors import UsageError

_FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
_TYPICAL_FOV_DEG = 70.0
# Resizing rounds each side: to an integer, or in video to an even one.
_RESIZE_ROUNDING_PX = 2

FocalSource = Literal["option", "camera", "exif", "calibration", "scene"]


@dataclass(frozen=True, kw_only=True)
class Intrinsics:
    """A camera's parameters in pixels, with the image size for which they hold.

    >>> full = Intrinsics(width=1280, height=720, focal_px=1000.0, source="option")
    >>> full.scale_to(640, 360).focal_px, full.scale_to(720, 720)
    (500.0, None)
    """

    width: int
    height: int
    focal_px: float
    source: FocalSource

    def scale_to(self, width: int, height: int) -> Self | None:
        """Return the intrinsics of a resized image, or None for another aspect ratio.

        Such an image was cropped, padded or stretched, and its size does not tell which.
        """
        if not is_resized_copy((self.width, self.height), (width, height)):
            return None
        scale = max(width, height) / max(self.width, self.height)
        return replace(self, width=width, height=height, focal_px=self.focal_px * scale)


def is_resized_copy(
    size: tuple[float, float], other_size: tuple[float, float], tolerance: float = 0.0
) -> bool:
    """Return whether two sizes have the same aspect ratio, up to rounding or a relative error."""
    small, large = sorted((size, other_size), key=max)
    scale = max(small) / max(large)
    return all(
        math.isclose(side, large_side * scale, rel_tol=tolerance, abs_tol=_RESIZE_ROUNDING_PX)
        for side, large_side in zip(small, large, strict=True)
    )


def focal_from_fov(fov_deg: float, width: float) -> float:
    """Return the focal length in pixels for an image `width` and a horizontal field of view."""
    if not 0 < fov_deg < 180:
        raise UsageError(f"`fov_deg={fov_deg}` must lie between 0 and 180 degrees")
    return width / 2 / math.tan(math.radians(fov_deg) / 2)


def focal_from_35mm(equivalent_mm: float, width: int, height: int) -> float:
    """Return the focal length in pixels for a 35 mm equivalent, defined by the diagonal."""
    return equivalent_mm * math.hypot(width, height) / _FULL_FRAME_DIAGONAL_MM


def estimate_focal(width: int, height: int) -> float:
    """Return a default focal length. It may decide relations, but never gives `depth_m`."""
    return focal_from_fov(_TYPICAL_FOV_DEG, max(width, height))


def resolve_focal(focal_px: float | None, fov_deg: float | None, width: int) -> float | None:
    """Return the focal length in pixels from `focal_px` or `fov_deg`, or None without either."""
    if focal_px is not None and fov_deg is not None:
        raise UsageError("pass `focal_px` or `fov_deg`, not both")
    if focal_px is not None and not 0 < focal_px < math.inf:
        raise UsageError(f"`focal_px={focal_px}` must be a positive number of pixels")
    focal = focal_px if fov_deg is None else focal_from_fov(fov_deg, width)
    return None if focal is None else float(focal)
