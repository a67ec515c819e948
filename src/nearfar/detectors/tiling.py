"""Tiled inference: detection in overlapping tiles and in the full image, for small objects."""

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfar.core import boxes as geometry
from nearfar.core.scene import Scene
from nearfar.detectors.base import AnyFrame, Detector
from nearfar.detectors.crops import CropDetections, Region, crop_frame, detect_crop, merge_crops
from nearfar.formats.media.images import Frame
from nearfar.formats.media.video import VideoFrame

MIN_TILE_SIZE = 64
# The minimum fraction of a tile that its neighbor overlaps.
_OVERLAP = 0.25
# A truncated box is explained by a complete one of its class that contains this fraction of it.
_MIN_CONTAINED_FRACTION = 0.7


class _PreparedTiles(NamedTuple):
    rgb: NDArray[np.uint8]
    """The pixels that the other fields belong to. A copy of the frame may hold others."""
    full: Frame
    tiles: dict[Region, Frame]


def plan_tiles(width: int, height: int, tile_size: int) -> list[Region]:
    """Return an evenly spaced grid of equal tiles. It is empty if one tile covers the image.

    >>> plan_tiles(1000, 300, 400)
    [(0, 0, 400, 300), (300, 0, 700, 300), (600, 0, 1000, 300)]
    """

    def list_spans(length: int) -> list[tuple[int, int]]:
        size = min(tile_size, length)
        count = math.ceil((length - size) / (size * (1 - _OVERLAP))) + 1
        starts = np.linspace(0, length - size, count).round().astype(int).tolist()
        return [(start, start + size) for start in starts]

    spans = product(list_spans(height), list_spans(width))
    regions = [(left, top, right, bottom) for (top, bottom), (left, right) in spans]
    return regions if len(regions) > 1 else []


class TiledDetector(Detector):
    """Runs `detector` on the full image and on tiles of `tile_size` image pixels.

    `pixels` is None, so images are decoded at full size. Ordering values without a unit cannot be
    compared between tiles, so such a detector's order is discarded.
    """

    def __init__(self, detector: Detector, tile_size: int):
        self._detector, self._tile_size = detector, tile_size
        self.classes, self.threshold = detector.classes, detector.threshold
        self.stream_count = detector.stream_count
        if detector.same_depth and detector.same_depth.unit:
            self.same_depth = detector.same_depth

    def precompute_outputs(self, frame: AnyFrame) -> AnyFrame:
        rgb, full, tiles = self._prepare_tiles(frame)
        precompute = self._detector.precompute_outputs
        tiles = {region: precompute(tile) for region, tile in tiles.items()}
        return replace(frame, cached_outputs=_PreparedTiles(rgb, precompute(full), tiles))

    def detect(self, frame: Frame) -> Scene:
        is_cached = (
            isinstance(frame.cached_outputs, _PreparedTiles)
            and frame.cached_outputs.rgb is frame.rgb
        )
        _, full_frame, tiles = frame.cached_outputs if is_cached else self._prepare_tiles(frame)
        full = self._detector.detect(full_frame)
        if not tiles:
            return full
        crops = [detect_crop(self._detector, full_frame, *tile) for tile in tiles.items()]
        return merge_crops(
            self._detector, full, crops + self._detect_seams(full_frame, full, crops)
        )

    def _prepare_tiles(self, frame: Frame) -> _PreparedTiles:
        full = frame
        if isinstance(frame, VideoFrame) and frame.rgb.shape[:2] != (frame.height, frame.width):
            full = replace(frame, rgb=frame.to_full_rgb())
        regions = plan_tiles(frame.width, frame.height, self._tile_size)
        return _PreparedTiles(frame.rgb, full, {area: crop_frame(full, area) for area in regions})

    def _detect_seams(
        self, frame: Frame, full: Scene, tiles: list[CropDetections]
    ) -> list[CropDetections]:
        """Detect again around each object that every tile cuts and that the full image misses."""
        complete = [full, *(tile.scene.select(~tile.is_truncated) for tile in tiles)]
        complete = [scene.above(self.threshold) for scene in complete]
        boxes = np.concatenate([scene.boxes for scene in complete])
        labels = np.concatenate([scene.labels for scene in complete])
        fragments = []
        for tile in tiles:
            scene = tile.scene.select(tile.is_truncated).above(self.threshold)
            is_inside = geometry.compute_ioa(scene.boxes, boxes) >= _MIN_CONTAINED_FRACTION
            is_explained = (is_inside & (scene.labels[:, None] == labels)).any(axis=1)
            fragments.append(scene.boxes[~is_explained])

        remaining = np.concatenate(fragments)
        image_size = np.array([frame.width, frame.height])
        crops: list[CropDetections] = []
        while len(remaining) and len(crops) < len(tiles):
            # Fragments of one object overlap, since their tiles do.
            is_part = geometry.intersect_boxes(remaining[:1], remaining)[0] > 0
            is_part[0] = True
            start, end = remaining[is_part, :2].min(axis=0), remaining[is_part, 2:].max(axis=0)
            size = np.maximum((end - start) * (1 + _OVERLAP), self._tile_size)
            size = np.minimum(size, image_size).astype(int)
            corner = ((start + end - size) / 2).clip(0, image_size - size).astype(int)
            left, top, right, bottom = np.concatenate([corner, corner + size]).tolist()
            crops.append(detect_crop(self._detector, frame, (left, top, right, bottom)))
            remaining = remaining[~is_part]
        return crops
