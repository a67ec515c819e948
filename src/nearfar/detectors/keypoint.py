"""The keypoint network as a detector. It also predicts depth order, unless `has_order` is false."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfar.backends.letterbox import letterbox_image
from nearfar.backends.manifests import ORDER_PER_LOG_DEPTH, KeypointManifest
from nearfar.backends.openvino_engine import Engine
from nearfar.core import boxes as geometry
from nearfar.core.camera import estimate_focal
from nearfar.core.errors import InputError
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.detectors.base import MIN_SCORE, AnyFrame, Detector, Network, build_scene
from nearfar.formats.media.images import Frame


class _CachedOutputs(NamedTuple):
    rgb: NDArray[np.uint8]
    """The pixels that `outputs` belong to. A copy of the frame may hold others."""
    outputs: dict[str, NDArray[Any]]
    resized_size: tuple[int, int]


class KeypointDetector(Detector):
    pixels: int

    def __init__(self, manifest: KeypointManifest, network: Network):
        self.manifest, self._network = manifest, network
        self.classes, self.pixels = manifest.classes, manifest.pixels
        self.threshold = manifest.threshold
        self.same_depth = Tolerance.parse(manifest.same_depth) if manifest.has_order else None
        self._labels = np.array(self.classes, dtype=object)
        self._multistream_network = network
        if isinstance(network, Engine):
            self._multistream_network = network.split_into_streams()
            self.stream_count = self._multistream_network.stream_count

    def precompute_outputs(self, frame: AnyFrame) -> AnyFrame:
        return replace(frame, cached_outputs=self._run_network(self._multistream_network, frame))

    def detect(self, frame: Frame) -> Scene:
        is_cached = (
            isinstance(frame.cached_outputs, _CachedOutputs)
            and frame.cached_outputs.rgb is frame.rgb
        )
        _, outputs, resized_size = (
            frame.cached_outputs if is_cached else self._run_network(self._network, frame)
        )
        scale = np.divide(resized_size, (frame.width, frame.height))
        boxes = outputs["boxes"] / np.tile(scale, 2)
        boxes = geometry.clip_boxes(boxes, frame.width, frame.height).round(2)
        keep = (outputs["scores"] >= MIN_SCORE) & (geometry.box_sizes(boxes).min(1) > 0)
        scores = outputs["scores"][keep].astype(float).round(4)
        scene = build_scene(frame, boxes[keep], self._labels[outputs["classes"][keep]], scores)
        if self.same_depth is None:
            return scene

        order, spread = (outputs[name][keep].astype(float) for name in ("order", "spread"))
        if np.isnan(order).any():
            raise InputError(f"{frame.source or 'the image'}: the network's `order` output is NaN")
        std = spread * (self.manifest.std_per_spread or np.nan)
        if self.manifest.metric:
            focal_px = frame.focal_px or estimate_focal(frame.width, frame.height)
            order = focal_px * scale[1] * np.exp(order / ORDER_PER_LOG_DEPTH)
            std = std * order / ORDER_PER_LOG_DEPTH
        order = order.round(3)
        return scene.ordered(
            order,
            self.same_depth,
            order_std=std.round(3) if self.manifest.std_per_spread else None,
            depth_m=order if self.manifest.metric and frame.focal_px else None,
        )

    def _run_network(self, network: Network, frame: Frame) -> _CachedOutputs:
        canvas, resized_size = letterbox_image(frame.rgb, self.pixels)
        return _CachedOutputs(frame.rgb, network(canvas[None]), resized_size)
