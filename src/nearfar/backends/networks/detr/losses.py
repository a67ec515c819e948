"""DETR's set prediction loss (Carion et al., 2020), with one GPU synchronization per step."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert

from nearfar.backends.networks import box_ops
from nearfar.backends.networks.class_loss import BACKGROUND, compute_class_losses
from nearfar.backends.networks.detr.network import Detr, denormalize_boxes
from nearfar.backends.networks.targets import Targets

_L1_WEIGHT, _GIOU_WEIGHT = 5.0, 2.0
_BACKGROUND_WEIGHT, _MAX_COST = 0.1, 1e6


def compute_losses(network: Detr, images: Tensor, targets: Targets) -> dict[str, Tensor]:
    """Return the class, L1 and GIoU losses, summed over decoder layers, by their logged names."""
    logits, normalized = network(images, all_layers=True)
    with torch.autocast(images.device.type, enabled=False):
        height, width = images.shape[2:]
        x, y, w, h = box_convert(targets.boxes, "xyxy", "cxcywh").unbind(1)
        target_boxes = torch.stack([x / width, y / height, w / width, h / height], 1)
        boxes = denormalize_boxes(normalized, images)

        # (L, T, queries): each target against the queries of its own image.
        cost_bbox = (normalized[:, targets.image_indices] - target_boxes[:, None]).abs().sum(-1)
        cost_giou = 1 - box_ops.compute_giou(
            boxes[:, targets.image_indices], targets.boxes[:, None]
        )
        probabilities = logits.softmax(-1).mT[:, targets.image_indices, targets.classes]
        costs = _L1_WEIGHT * cost_bbox + _GIOU_WEIGHT * cost_giou - probabilities
        layers, objects, queries = match_hungarian(costs, targets.image_indices)

        labels = torch.full(logits.shape[:3], BACKGROUND, device=logits.device)
        labels[layers, targets.image_indices[objects], queries] = targets.classes[objects]
        outputs = zip(logits, labels, boxes, strict=True)
        terms = torch.stack([compute_class_losses(*layer, targets) for layer in outputs])
        weights = 1 - (1 - _BACKGROUND_WEIGHT) * (labels == BACKGROUND)
        count = max(len(objects) / len(logits), 1)
        return {
            "classes": len(logits) * (terms * weights).sum() / weights.sum(),
            "distance": _L1_WEIGHT * cost_bbox[layers, objects, queries].sum() / count,
            "overlap": _GIOU_WEIGHT * cost_giou[layers, objects, queries].sum() / count,
        }


def match_hungarian(costs: Tensor, image_indices: Tensor) -> Tensor:
    """Match (L, T, queries) costs one to one. Return (3, M) layer, target and query indices."""
    # NaN must not raise here: the training loop reports divergence from the loss.
    table = costs.detach().nan_to_num(_MAX_COST, _MAX_COST, _MAX_COST).cpu().numpy()
    images = image_indices.cpu().numpy()
    matches = [np.zeros((3, 0), dtype=np.int64)]
    for image in np.unique(images):
        objects = np.flatnonzero(images == image)
        for layer, cost in enumerate(table[:, objects]):
            rows, queries = linear_sum_assignment(cost)
            matches.append(np.stack([np.full_like(rows, layer), objects[rows], queries]))
    return torch.from_numpy(np.hstack(matches)).to(costs.device)
