"""The detector interface: a frame in, scored candidate boxes out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nearfar.core import boxes
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.formats.media.images import Frame

MIN_SCORE = 0.02
"""The minimum score of a candidate."""

AnyFrame = TypeVar("AnyFrame", bound=Frame)
Network = Callable[[NDArray[np.uint8]], dict[str, NDArray[Any]]]
"""Maps a (1, H, W, 3) RGB batch to its outputs by name."""


class Detector(ABC):
    classes: tuple[str, ...]
    threshold: float
    """The default minimum score of a reported object."""
    same_depth: Tolerance | None = None
    """The default tolerance, if `detect` returns ordered scenes. None if it only detects."""
    pixels: int | None = None
    """The network's input area. A larger JPEG need not be decoded at full size."""
    stream_count = 1
    """The number of threads that may call `precompute_outputs` concurrently."""

    def precompute_outputs(self, frame: AnyFrame) -> AnyFrame:
        """Return `frame` with the part of `detect` that a worker thread can do already cached."""
        return frame

    @abstractmethod
    def detect(self, frame: Frame) -> Scene:
        """Return every candidate that scores at least `MIN_SCORE`."""


def build_candidates(
    frame: Frame, corners: NDArray[Any], labels: NDArray[np.object_], scores: NDArray[Any]
) -> Scene:
    """Return a scene of clipped boxes by descending score, without empty boxes or empty labels."""
    corners = boxes.clip_boxes(boxes.as_boxes(corners), frame.width, frame.height).round(2)
    keep = (scores >= MIN_SCORE) & (boxes.box_sizes(corners) > 0).all(axis=1) & labels.astype(bool)
    rows = np.flatnonzero(keep)[np.argsort(-scores[keep], kind="stable")]
    return build_scene(frame, corners[rows], labels[rows], scores[rows].astype(float).round(5))


def build_scene(
    frame: Frame, corners: NDArray[Any], labels: NDArray[np.object_], scores: NDArray[Any]
) -> Scene:
    """Return a scene of these objects, with the size, source and focal length of `frame`."""
    return Scene.of(
        corners,
        labels,
        scores,
        width=frame.width,
        height=frame.height,
        source=frame.source,
        focal_px=frame.focal_px,
    )


def convert_cxcywh(rows: NDArray[Any]) -> boxes.FloatArray:
    """Return (N, 4) corners from rows that start with center x, center y, width and height."""
    centers, half_sizes = rows[:, :2].astype(float), rows[:, 2:4] / 2
    return np.hstack([centers - half_sizes, centers + half_sizes])
