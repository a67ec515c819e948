"""The keypoint network with its decoding, as it is exported: from an image to its detections."""

import torch
from pydantic import Field
from torch import Tensor, nn

from nearfar.backends.networks import box_ops
from nearfar.backends.networks.keypoint.ground import GroundPlane
from nearfar.backends.networks.keypoint.heads import DenseOutput
from nearfar.backends.networks.keypoint.network import KeypointNetwork
from nearfar.backends.networks.nms import compute_keep_mask
from nearfar.core.config import Settings

_OUTPUT_NAMES = ("boxes", "scores", "classes")
_ORDER_OUTPUT_NAMES = ("order", "spread")
_CANDIDATE_COUNT, _DETECTION_COUNT = 384, 128
_NMS_ROUNDS = 3
_BOX_VOTING_IOU = 0.7


class DecodingConfig(Settings):
    nms_iou: float = Field(0.5, gt=0, lt=1)
    """The IoU above which a box suppresses a lower-scoring one of its class."""
    cross_class_nms_iou: float = Field(0.5, gt=0, lt=1)
    """The same between classes. A high value keeps a dog on a couch."""
    summed_classes: int = Field(2, ge=1, le=2)
    """With 2, an object that is either a car or a truck scores the sum of both probabilities."""


class KeypointDetectorModule(nn.Module):
    """Maps (1, H, W, 3) RGB bytes to `output_names`: 128 rows each, by descending score."""

    def __init__(
        self,
        network: KeypointNetwork,
        decoding: DecodingConfig,
        ground: GroundPlane | None = None,
        *,
        has_order: bool = True,
    ):
        super().__init__()
        self.network, self.decoding, self.ground = network, decoding, ground
        self.output_names = _OUTPUT_NAMES + (_ORDER_OUTPUT_NAMES if has_order else ())

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        output = self.network(image.permute(0, 3, 1, 2).float())
        return self.decode_image(output, 0, image.shape[1])

    def decode_image(self, output: DenseOutput, index: int, height: int) -> tuple[Tensor, ...]:
        """Decode image `index` of a batch whose canvas is `height` pixels high."""
        logits, config = output.logits[index], self.decoding
        cells = logits.amax(1).topk(_CANDIDATE_COUNT).indices
        top_logits, classes = logits[cells].topk(min(config.summed_classes, logits.shape[1]))
        scores, ranking = top_logits.sigmoid().sum(1).topk(_CANDIDATE_COUNT)
        scores, classes, cells = scores.clamp(max=1), classes[ranking, 0], cells[ranking]
        boxes, order, log_error = self.network.head.decode_geometry(
            output.geometry[index, cells], output.grid[cells]
        )

        ious = box_ops.compute_iou(boxes[:, None], boxes)
        max_iou: Tensor | float = config.nms_iou
        if config.cross_class_nms_iou != config.nms_iou:
            max_iou = torch.where(classes[:, None] == classes, max_iou, config.cross_class_nms_iou)
        overlapping = ious > max_iou
        kept_scores, kept = (scores * compute_keep_mask(overlapping, _NMS_ROUNDS)).topk(
            _DETECTION_COUNT
        )
        # Box voting: the suppressed duplicates of a detection average out its errors.
        is_duplicate = ious[kept] > _BOX_VOTING_IOU
        if max(config.nms_iou, config.cross_class_nms_iou) > _BOX_VOTING_IOU:
            is_duplicate = is_duplicate & overlapping[kept]
        votes = is_duplicate * (scores + 1e-6)
        values = torch.cat([boxes, order[:, None], log_error.exp()[:, None]], 1)
        merged = votes @ values / votes.sum(1, keepdim=True)
        boxes, classes, order, error = merged[:, :4], classes[kept], merged[:, 4], merged[:, 5]
        if self.network.enlargement:
            boxes = self.network.enlargement.restore_boxes(boxes, classes)
        if self.ground:
            order = self.ground(boxes, kept_scores, classes, order, error, height)
        return (boxes, kept_scores, classes, order, error)[: len(self.output_names)]
