"""Faster R-CNN's RPN and RoI head losses, with torchvision's thresholds, batched over images."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nearfar.backends.networks import box_ops
from nearfar.backends.networks.class_loss import BACKGROUND, compute_class_losses
from nearfar.backends.networks.faster_rcnn.network import FasterRcnn, RpnOutput
from nearfar.backends.networks.targets import Targets

_RPN_SAMPLES, _RPN_POSITIVES = 256, 128
_ROI_SAMPLES, _ROI_POSITIVES = 128, 32
_SMOOTH_L1_BETA = 1 / 9


def compute_losses(network: FasterRcnn, images: Tensor, targets: Targets) -> dict[str, Tensor]:
    maps, rpn = network.forward_rpn(images)
    with torch.autocast(images.device.type, enabled=False):
        proposals = network.propose_regions(rpn, images)
        rpn_losses = _compute_rpn_losses(network, rpn, targets)
        return rpn_losses | _compute_roi_losses(network, maps, proposals, targets)


def _compute_rpn_losses(network: FasterRcnn, rpn: RpnOutput, targets: Targets) -> dict[str, Tensor]:
    matcher = network.rpn.proposal_matcher
    ious = box_ops.compute_iou(targets.boxes[:, None], rpn.anchors)
    # A target's best anchors are positive whatever their IoU (low-quality matches).
    ious = ious + (ious == ious.amax(1, keepdim=True)) * (ious > 0)
    best, matches = _match_targets(ious, targets.image_indices, len(rpn.logits))
    indices, positive, valid = _sample_balanced(
        best >= matcher.high_threshold, best < matcher.low_threshold, _RPN_SAMPLES, _RPN_POSITIVES
    )
    rows = torch.arange(len(indices), device=indices.device)[:, None]
    matched = _pad_target_boxes(targets)[matches[rows, indices]].flatten(0, 1)
    target_deltas = network.rpn.box_coder.encode_single(matched, rpn.anchors[indices.flatten()])
    objectness = F.binary_cross_entropy_with_logits(
        rpn.logits[rows, indices], positive.float(), reduction="none"
    )
    box = _compute_box_losses(rpn.deltas[rows, indices], target_deltas, positive)
    return {"objectness": _masked_mean(objectness, valid), "proposal_box": _masked_mean(box, valid)}


def _compute_roi_losses(
    network: FasterRcnn, maps: dict[str, Tensor], proposals: Tensor, targets: Targets
) -> dict[str, Tensor]:
    heads, count = network.roi_heads, len(proposals)
    rows = torch.arange(count, device=proposals.device)[:, None]
    # All ground-truth boxes are appended to each image's proposals; only its own are valid.
    regions = torch.cat([proposals, targets.boxes.expand(count, -1, -1)], 1)
    allowed = F.pad(targets.image_indices == rows, (proposals.shape[1], 0), value=True)
    ious = box_ops.compute_iou(targets.boxes[:, None], regions[targets.image_indices])
    best, matches = _match_targets(ious, targets.image_indices, count)
    is_match = best >= heads.proposal_matcher.high_threshold
    indices, positive, valid = _sample_balanced(
        is_match & allowed, ~is_match & allowed, _ROI_SAMPLES, _ROI_POSITIVES
    )
    regions, matches = regions[rows, indices], matches[rows, indices]

    logits, deltas = network.classify_regions(maps, regions)
    classes = torch.where(positive, F.pad(targets.classes, (0, 1))[matches], BACKGROUND)
    matched = _pad_target_boxes(targets)[matches].flatten(0, 1)
    target_deltas = heads.box_coder.encode_single(matched, regions.flatten(0, 1))
    deltas = deltas.gather(2, (classes + 1)[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]
    class_losses = compute_class_losses(logits.roll(-1, -1), classes, regions, targets)
    box_losses = _compute_box_losses(deltas, target_deltas, positive)
    return {"classes": _masked_mean(class_losses, valid), "box": _masked_mean(box_losses, valid)}


def _match_targets(ious: Tensor, image_ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Reduce (T, N) IoUs to each image's (B, N) maximum and its target index, or -1."""
    scatter_index = image_ids[:, None].expand_as(ious)
    best = ious.new_zeros(count, ious.shape[1]).scatter_reduce_(0, scatter_index, ious, "amax")
    target_index = torch.arange(len(ious), device=ious.device, dtype=ious.dtype)[:, None]
    winners = torch.where(ious == best[image_ids], target_index, -1)
    return best, torch.full_like(best, -1).scatter_reduce_(0, scatter_index, winners, "amax").long()


def _sample_balanced(
    positive: Tensor, negative: Tensor, count: int, max_positives: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (B, count) sampled indices, the mask of positives, and the mask of non-padding."""
    noise = 1 - torch.rand(positive.shape, device=positive.device) / 2
    top_noise, indices = (noise * positive).topk(min(max_positives, noise.shape[1]), 1)
    priority = (noise * negative).scatter_add_(1, indices, 2.0 * (top_noise > 0))
    priority, indices = priority.topk(min(count, noise.shape[1]), 1)
    return indices, priority > 1, priority > 0


def _pad_target_boxes(targets: Targets) -> Tensor:
    """Append a dummy box for index -1, so that an image without targets needs no branch."""
    return torch.cat([targets.boxes, torch.arange(4.0, device=targets.boxes.device)[None]])


def _compute_box_losses(deltas: Tensor, target_deltas: Tensor, positive: Tensor) -> Tensor:
    expected = target_deltas.view_as(deltas)
    errors = F.smooth_l1_loss(deltas, expected, beta=_SMOOTH_L1_BETA, reduction="none")
    return errors.sum(-1) * positive


def _masked_mean(terms: Tensor, valid: Tensor) -> Tensor:
    return (terms * valid).sum() / valid.sum().clamp(min=1)
