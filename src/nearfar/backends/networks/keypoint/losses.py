"""The keypoint network's losses. Equation numbers are those of SFBR-PSortNet."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nearfar.backends.networks import box_ops
from nearfar.backends.networks.keypoint.assigner import assign_cells
from nearfar.backends.networks.keypoint.heads import (
    DecodedGeometry,
    DenseOutput,
    HeatmapHead,
    VoteHead,
)
from nearfar.backends.networks.pair_loss import partition_sorting_loss
from nearfar.backends.networks.targets import Targets

_FOCAL_ALPHA, _FOCAL_BETA = 2, 4
_BOX_AREA_PER_VARIANCE = 16
_MAX_LOG_ERROR = 3
_EPSILON = 1e-6


def compute_heatmap_losses(output: DenseOutput, targets: Targets) -> dict[str, Tensor]:
    """The paper's four losses, and the depth losses. An object's only cell is its keypoint's."""
    centers, stride = output.grid[:, :2], output.grid[0, 2]
    keypoints, sizes = _get_keypoints_and_sizes(targets.boxes)
    cells = (centers - keypoints[:, None]).square().sum(-1).argmin(1)
    decoded = HeatmapHead.decode_geometry(
        output.geometry[targets.image_indices, cells], output.grid[cells]
    )
    predicted_keypoints, predicted_sizes = _get_keypoints_and_sizes(decoded.boxes)
    object_count = max(len(cells), 1)

    heatmap = render_gaussian_heatmap(output, targets, cells)
    is_supervised = _compute_supervised_mask(output, targets) | (heatmap == 1)
    focal_terms = compute_focal_loss(output.logits, heatmap) * is_supervised
    offset = F.smooth_l1_loss(predicted_keypoints / stride, keypoints / stride, reduction="sum")
    size = F.smooth_l1_loss(predicted_sizes / stride, sizes / stride, reduction="sum")
    per_cell = DecodedGeometry(*(column[:, None] for column in decoded))
    return {
        "classes": focal_terms.sum() / object_count,
        "offset": offset / object_count,
        "size": size / object_count,
        **_compute_order_losses(per_cell, torch.ones_like(per_cell.order), targets),
    }


def render_gaussian_heatmap(output: DenseOutput, targets: Targets, cells: Tensor) -> Tensor:
    """Equation 6 about each object's cell, as (B, N, classes). Overlaps take the maximum."""
    batch_size, cell_count, class_count = output.logits.shape
    centers = output.grid[:, :2]
    areas = _get_keypoints_and_sizes(targets.boxes)[1].prod(1, keepdim=True)
    variance = areas / _BOX_AREA_PER_VARIANCE
    gaussians = torch.exp(-(centers - centers[cells, None]).square().sum(-1) / (2 * variance))
    planes = (targets.image_indices * class_count + targets.classes)[:, None].expand_as(gaussians)
    heatmap = gaussians.new_zeros(batch_size * class_count, cell_count)
    heatmap = heatmap.scatter_reduce(0, planes, gaussians, "amax")
    return heatmap.view(batch_size, class_count, cell_count).mT


def compute_focal_loss(logits: Tensor, heatmap: Tensor) -> Tensor:
    """The terms of equation 7, before their sum."""
    probability = logits.sigmoid()
    positive = (1 - probability) ** _FOCAL_ALPHA * F.logsigmoid(logits)
    negative = (1 - heatmap) ** _FOCAL_BETA * probability**_FOCAL_ALPHA * F.logsigmoid(-logits)
    return -torch.where(heatmap == 1, positive, negative)


def compute_vote_losses(output: DenseOutput, targets: Targets) -> dict[str, Tensor]:
    """Generalized IoU at the assigned cells, and cross-entropy against IoU-aware scores."""
    cells, weights = assign_cells(output, targets.image_indices, targets.boxes, targets.classes)
    images = targets.image_indices[:, None]
    decoded = VoteHead.decode_geometry(output.geometry[images, cells], output.grid[cells])
    total_weight = weights.sum().clamp(min=1)

    scores = torch.zeros_like(output.logits)
    scores.index_put_((images, cells, targets.classes[:, None]), weights, accumulate=True)
    is_supervised = _compute_supervised_mask(output, targets) | (scores.amax(-1, keepdim=True) > 0)
    cross_entropy = F.binary_cross_entropy_with_logits(output.logits, scores, reduction="none")
    generalized_iou = box_ops.compute_giou(decoded.boxes, targets.boxes[:, None])
    return {
        "classes": (cross_entropy * is_supervised).sum() / total_weight,
        "box": ((1 - generalized_iou) * weights).sum() / total_weight,
        **_compute_order_losses(decoded, weights, targets),
    }


def _compute_order_losses(
    decoded: DecodedGeometry, weights: Tensor, targets: Targets
) -> dict[str, Tensor]:
    """The depth, expected-error and pair losses over each object's (T, k) weighted cells."""
    fractions = (weights + _EPSILON) / (weights + _EPSILON).sum(1, keepdim=True)
    uncertainty = targets.order_uncertainty[:, None]
    weights = weights * targets.order.isfinite()[:, None]
    total_weight = weights.sum().clamp(min=1)
    error = (decoded.order - targets.order.nan_to_num()[:, None]).abs()
    expected_error = decoded.log_expected_error.clamp(-_MAX_LOG_ERROR, _MAX_LOG_ERROR).exp()
    # The expected error is the scale of a Laplace likelihood. Weighting the error by its full
    # inverse would let the network ignore hard objects, so the square root is used.
    error_weight = expected_error.detach().rsqrt() / (1 + 2 * uncertainty)
    laplace_nll = torch.hypot(error.detach(), uncertainty) / expected_error + expected_error.log()
    return {
        "depth": (error * error_weight * weights).sum() / total_weight,
        "spread": (laplace_nll * weights).sum() / total_weight,
        "pairs": partition_sorting_loss((decoded.order * fractions).sum(1), targets.pairs),
    }


def _compute_supervised_mask(output: DenseOutput, targets: Targets) -> Tensor:
    """(B, N, classes) true where the absence of a label means background.

    Regions are padded per image and contracted by a matrix product, so that no tensor has the
    shape (R, N, classes).
    """
    batch_size, cell_count, class_count = output.logits.shape
    images = targets.ignored_image_indices
    slots = torch.arange(len(images), device=images.device) - torch.searchsorted(images, images)
    slot_count = targets.max_regions_per_image or len(images)
    inside = output.logits.new_zeros(batch_size, slot_count, cell_count)
    inside[images, slots] = box_ops.contains_points(
        targets.ignored_boxes, output.grid[:, :2]
    ).float()
    classes = output.logits.new_zeros(batch_size, slot_count, class_count)
    classes[images, slots] = targets.ignored_classes
    return inside.mT @ classes == 0


def _get_keypoints_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    left, _, right, bottom = boxes.unbind(1)
    return torch.stack([(left + right) / 2, bottom], 1), boxes[:, 2:] - boxes[:, :2]
