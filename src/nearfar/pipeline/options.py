"""The options of a `Predictor`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral

from nearfar.core.errors import UsageError
from nearfar.core.relations import Tolerance
from nearfar.detectors.tiling import MIN_TILE_SIZE


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """None selects the default. `Predictor.predict` and `nearfar.order` document each option."""

    focal_px: float | None = None
    fov_deg: float | None = None
    exif_resized: bool | None = None
    camera_height_m: float | None = None
    sizes: Mapping[str, float] | None = None
    threshold: float | None = None
    same_depth: str | Tolerance | None = None
    classes: Iterable[str] | None = None
    """Stored as a tuple. A string is split at commas."""
    tile_size: int | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise UsageError(f"`threshold={self.threshold}` must lie between 0 and 1")
        size = self.tile_size
        if size is not None and not (isinstance(size, Integral) and size >= MIN_TILE_SIZE):
            raise UsageError(f"`tile_size={size!r}` must be an integer of at least {MIN_TILE_SIZE}")
        if self.classes is not None:
            names = self.classes.split(",") if isinstance(self.classes, str) else list(self.classes)
            if not names or not all(isinstance(name, str) and name.strip() for name in names):
                raise UsageError(f"`classes={self.classes!r}` must list one or more class names")
            object.__setattr__(self, "classes", tuple(name.strip() for name in names))
