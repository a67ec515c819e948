"""Softmax cross-entropy with a background class and ignore regions."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nearfar.backends.networks.targets import Targets

BACKGROUND = -1


def compute_class_losses(logits: Tensor, labels: Tensor, boxes: Tensor, targets: Targets) -> Tensor:
    """Return (B, N) losses from (B, N, classes + 1) logits, with the background last.

    `labels` is (B, N) class ids or `BACKGROUND`. For a background box that lies at least half
    inside an ignore region, the region's classes count as correct too.
    """
    regions, pred = targets.ignored_boxes[:, None], boxes.detach()[targets.ignored_image_indices]
    overlap = pred[..., 2:].minimum(regions[..., 2:]) - pred[..., :2].maximum(regions[..., :2])
    inside = 2 * overlap.relu().prod(-1) >= (pred[..., 2:] - pred[..., :2]).prod(-1)
    class_count = logits.shape[-1] - 1
    region_classes = targets.ignored_classes.tile(class_count // targets.ignored_classes.shape[1])
    ignored = logits.new_zeros(*labels.shape, class_count).index_add_(
        0, targets.ignored_image_indices, inside[..., None] * region_classes[:, None]
    )
    one_hot = labels[..., None] == torch.arange(class_count, device=labels.device)
    as_background = F.pad(ignored, (0, 1), value=1) > 0
    allowed = torch.where((labels == BACKGROUND)[..., None], as_background, F.pad(one_hot, (0, 1)))
    return -logits.log_softmax(-1).masked_fill(~allowed, -torch.inf).logsumexp(-1)
