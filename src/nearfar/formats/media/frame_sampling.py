"""The `fps` and `frame_stride` options, for videos, frame files and stored detections."""

import math
from dataclasses import dataclass
from numbers import Integral

from nearfar.core.errors import UsageError


@dataclass(frozen=True)
class FrameSampling:
    fps: float | None = None
    """The frame rate of an input that stores no times. Stored times always take precedence."""
    stride: int = 1

    def __post_init__(self) -> None:
        if self.fps is not None and not 0 < self.fps < math.inf:
            raise UsageError(f"`fps={self.fps}` must be a positive number of frames per second")
        if not (isinstance(self.stride, Integral) and self.stride >= 1):
            raise UsageError(f"`frame_stride={self.stride!r}` must be a positive integer")

    @property
    def is_set(self) -> bool:
        """Whether an option states that the inputs are frames, and not unrelated images."""
        return self.fps is not None or self.stride > 1

    def compute_time(self, frame_index: int) -> float | None:
        return None if self.fps is None else round(frame_index / self.fps, 6)
