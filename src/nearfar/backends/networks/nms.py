"""Non-maximum suppression (NMS) with fixed shapes, so it batches and exports to ONNX."""

import torch
from torch import Tensor

from nearfar.backends.networks import box_ops

OUTPUTS = ("boxes", "scores", "classes")
_CANDIDATE_COUNT, _DETECTION_COUNT = 400, 100
_NMS_IOU, _NMS_ROUNDS = 0.5, 7


def compute_keep_mask(overlap_mask: Tensor, rounds: int) -> Tensor:
    """Return the NMS keep mask (..., N), from which score-sorted boxes overlap (..., N, N).

    Each round lets only the previously kept boxes suppress (Zheng et al., Cluster-NMS, 2020).
    """
    overlap_mask = overlap_mask.float().triu(1)
    keep_mask = torch.ones_like(overlap_mask[..., :1, :])
    for _ in range(rounds):
        keep_mask = (keep_mask @ overlap_mask < 0.5).float()
    return keep_mask[..., 0, :]


def apply_class_nms(probabilities: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Per-class NMS of (N, C) probabilities and (N, C, 4) boxes, giving sorted `OUTPUTS`."""
    scores, rows = probabilities.flatten().topk(min(_CANDIDATE_COUNT, probabilities.numel()))
    boxes, classes = boxes.flatten(0, 1)[rows], rows % probabilities.shape[1]
    overlapping = box_ops.compute_iou(boxes[:, None], boxes) > _NMS_IOU
    keep_mask = compute_keep_mask(overlapping & (classes[:, None] == classes), _NMS_ROUNDS)
    scores, kept = (scores * keep_mask).topk(min(_DETECTION_COUNT, len(scores)))
    return boxes[kept], scores, classes[kept]
