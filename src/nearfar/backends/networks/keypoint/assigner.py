"""Task-aligned assignment of cells to objects (Feng et al., TOOD, 2021)."""

import torch
from torch import Tensor

from nearfar.backends.networks import box_ops
from nearfar.backends.networks.keypoint.heads import DenseOutput, VoteHead

_CELLS_PER_OBJECT = 9
_SCORE_EXPONENT, _IOU_EXPONENT = 0.5, 6
_MIN_IOU = 1e-3
# A box is widened to this half size, so that even the thinnest one contains a cell center.
_MIN_HALF_SIZE_CELLS = 0.75
_TIE_BREAK = 1e-13


@torch.no_grad()
def assign_cells(
    output: DenseOutput, image_indices: Tensor, boxes: Tensor, classes: Tensor
) -> tuple[Tensor, Tensor]:
    """Assign to each of T objects the k cells in its box whose predictions align best with it.

    Returns:
        Cell indices (T, k) and weights (T, k). An object's highest weight equals its best IoU.
        A cell that two objects select has weight 0 for the one with the lower IoU.
    """
    predicted = VoteHead.decode_geometry(output.geometry, output.grid).boxes
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    margin = _MIN_HALF_SIZE_CELLS * output.grid[0, 2]
    regions = torch.cat(
        [boxes[:, :2].minimum(centers - margin), boxes[:, 2:].maximum(centers + margin)], 1
    )
    inside = box_ops.contains_points(regions, output.grid[:, :2])
    ious = (
        box_ops.compute_iou(predicted[image_indices], boxes[:, None]).clamp(min=_MIN_IOU) * inside
    )
    scores = output.logits[image_indices, :, classes].sigmoid()
    alignment, cells = (scores**_SCORE_EXPONENT * ious**_IOU_EXPONENT).topk(_CELLS_PER_OBJECT, 1)

    ious = ious.gather(1, cells)
    flat_cells = image_indices[:, None] * len(output.grid) + cells
    object_indices = torch.arange(len(boxes), device=boxes.device).double()
    priority = ious.double() + _TIE_BREAK * object_indices[:, None]
    highest = priority.new_zeros(predicted.shape[:2].numel())
    highest.scatter_reduce_(0, flat_cells.flatten(), priority.flatten(), "amax")
    is_assigned = priority == highest[flat_cells]
    alignment, ious = alignment * is_assigned, ious * is_assigned
    weights = alignment / (alignment.amax(1, keepdim=True) + 1e-30) * ious.amax(1, keepdim=True)
    return cells, weights
