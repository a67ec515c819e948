"""Any transformers detection model, run in PyTorch with its own image processor."""

from pathlib import Path
from typing import Any

import numpy as np

from nearfar.backends.hub.pretrained import PretrainedModel
from nearfar.core.errors import UsageError
from nearfar.core.scene import Scene
from nearfar.detectors.base import MIN_SCORE, Detector, build_candidates
from nearfar.detectors.hub.exported_detr import SIGMOID_THRESHOLD, SOFTMAX_THRESHOLD, list_classes
from nearfar.formats.media.images import Frame


class TorchDetector(Detector):
    def __init__(self, name: str, directory: Path, *, device: str, threads: int | None):
        self.model = PretrainedModel(
            name, directory, "ObjectDetection", device=device, threads=threads
        )
        if not hasattr(self.model.processor, "post_process_object_detection"):
            raise UsageError(f"the image processor of {name} does not support object detection")
        self.names = self.model.get_label_names()
        self.classes = list_classes(self.names)
        classifier = getattr(self.model.network, "class_labels_classifier", None)
        # The softmax models share this layer, which has an extra output for the background.
        self.uses_softmax = classifier is not None and (
            list(classifier.parameters())[-1].shape[0] == len(self.names) + 1
        )
        self.threshold = SOFTMAX_THRESHOLD if self.uses_softmax else SIGMOID_THRESHOLD

    def detect(self, frame: Frame) -> Scene:
        return self.decode_outputs(frame, self.model(frame))

    def decode_outputs(self, frame: Frame, outputs: Any) -> Scene:
        result = self.model.processor.post_process_object_detection(
            outputs, threshold=MIN_SCORE, target_sizes=[(frame.height, frame.width)]
        )[0]
        boxes, ids, scores = (result[key].cpu().numpy() for key in ("boxes", "labels", "scores"))
        return build_candidates(frame, boxes, np.array(self.names, dtype=object)[ids], scores)
