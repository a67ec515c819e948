"""A Faster R-CNN or a DETR that `nearfar train` wrote, as a detector."""

import numpy as np
from PIL import Image

from nearfar.backends.letterbox import letterbox_image
from nearfar.backends.manifests import DetectorManifest
from nearfar.core.scene import Scene
from nearfar.detectors.base import Detector, Network, build_candidates
from nearfar.formats.media.images import Frame


class OnnxDetector(Detector):
    def __init__(self, manifest: DetectorManifest, network: Network):
        self._manifest, self._network = manifest, network
        self.classes, self.pixels = manifest.classes, manifest.pixels
        self.threshold = manifest.threshold

    def detect(self, frame: Frame) -> Scene:
        canvas, size = letterbox_image(frame.rgb, self._manifest.pixels)
        if self._manifest.kind == "detr":
            # DETR treats a gray border as padding, and normalizes its boxes without it.
            size = canvas.shape[1], canvas.shape[0]
            canvas = np.array(Image.fromarray(frame.rgb).resize(size, Image.Resampling.BILINEAR))
        outputs = self._network(canvas[None])
        scale = np.tile(np.divide(size, (frame.width, frame.height)), 2)
        labels = np.array(self.classes, dtype=object)[outputs["classes"]]
        return build_candidates(frame, outputs["boxes"] / scale, labels, outputs["scores"])
