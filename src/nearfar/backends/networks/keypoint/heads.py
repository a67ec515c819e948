"""Prediction heads: the paper's keypoint heatmap, and dense box regression (votes)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nearfar.backends.manifests import ORDER_PER_LOG_DEPTH
from nearfar.backends.networks.keypoint.architecture import KeypointConfig
from nearfar.backends.networks.keypoint.decoders import build_conv_block

# The initial probability that a cell holds an object, divided evenly among the classes.
_PRIOR_OBJECT_PROBABILITY = 0.006
# An untrained network starts at a person's or a car's height, and at 20 m with KITTI's camera.
_PRIOR_LOG_HEIGHT_M = math.log(1.6)
_PRIOR_LOG_DEPTH_PER_FOCAL = math.log(20 / 720)
_PRIOR_LOG_SIZE_CELLS = 2
_SUPPRESSED_LOGIT = -1e4
# An edge distance may be slightly negative, since a thin object can lie between cell centers.
_EDGE_SCALE_CELLS, _EDGE_OFFSET_CELLS = 3, -0.5
_GEOMETRY_CHANNELS = 6


class DenseOutput(NamedTuple):
    """The head's output at each of N cells, over all strides."""

    logits: Tensor
    """(B, N, classes)"""
    geometry: Tensor
    """(B, N, 6) raw regression values, for the head's `decode_geometry`."""
    grid: Tensor
    """(N, 3) each cell's center in pixels, and its stride."""


class DecodedGeometry(NamedTuple):
    boxes: Tensor
    """(..., 4) in pixels."""
    order: Tensor
    log_expected_error: Tensor
    """The logarithm of the predicted mean absolute error of `order`."""


class HeatmapHead(nn.Module):
    """The paper's heads: B for keypoints, L for their offsets, S for size and ordering value."""

    def __init__(self, architecture: KeypointConfig, class_count: int):
        super().__init__()
        self.stride = min(architecture.widths)
        width = architecture.widths[self.stride]
        self.towers = nn.ModuleList(build_conv_block(width, width, 3) for _ in "BLS")
        self.classifiers = nn.ModuleList([_build_classifier(width, class_count)])
        self.regressors = nn.ModuleList(_build_output_layer(width, count) for count in (2, 4))

    def forward(self, levels: dict[int, Tensor]) -> DenseOutput:
        features = levels[self.stride]
        output_layers = [*self.classifiers, *self.regressors]
        heatmap, *geometry = (
            _run_in_float32(layer, tower(features))
            for tower, layer in zip(self.towers, output_layers, strict=True)
        )
        if not self.training:
            is_peak = heatmap == F.max_pool2d(heatmap, 3, 1, 1)
            heatmap = torch.where(is_peak, heatmap, _SUPPRESSED_LOGIT)
        return _flatten_level(heatmap, torch.cat(geometry, 1), self.stride)

    @staticmethod
    def decode_geometry(geometry: Tensor, grid: Tensor) -> DecodedGeometry:
        offset, log_size, order, log_error = geometry.split([2, 2, 1, 1], -1)
        center, stride = grid.split([2, 1], -1)
        x, y = (center + offset * stride).unbind(-1)
        width, height = ((log_size + _PRIOR_LOG_SIZE_CELLS).exp() * stride).unbind(-1)
        boxes = torch.stack([x - width / 2, y - height, x + width / 2, y], -1)
        order = ORDER_PER_LOG_DEPTH * (order + _PRIOR_LOG_DEPTH_PER_FOCAL)
        return DecodedGeometry(boxes, order[..., 0], log_error[..., 0])


class VoteHead(nn.Module):
    """Each cell regresses the distances to its object's four edges, and so its bottom keypoint.

    An occluded object's keypoint lies on its occluder, but some cell still covers the object.
    """

    def __init__(self, architecture: KeypointConfig, class_count: int):
        super().__init__()
        self.strides = sorted(architecture.widths)
        widths = [architecture.widths[stride] for stride in self.strides]
        self.towers = nn.ModuleList(build_conv_block(width, width, 3) for width in widths)
        self.box_towers = nn.ModuleList(
            build_conv_block(width, width, 3) for width in widths if architecture.separate_towers
        )
        self.classifiers = nn.ModuleList(_build_classifier(width, class_count) for width in widths)
        self.regressors = nn.ModuleList(
            _build_output_layer(width, _GEOMETRY_CHANNELS) for width in widths
        )

    def forward(self, levels: dict[int, Tensor]) -> DenseOutput:
        outputs = []
        for index, stride in enumerate(self.strides):
            features = self.towers[index](levels[stride])
            logits = _run_in_float32(self.classifiers[index], features)
            if self.box_towers:
                features = self.box_towers[index](levels[stride])
            geometry = _run_in_float32(self.regressors[index], features)
            outputs.append(_flatten_level(logits, geometry, stride))
        return DenseOutput(*(torch.cat(column, -2) for column in zip(*outputs, strict=True)))

    @staticmethod
    def decode_geometry(geometry: Tensor, grid: Tensor) -> DecodedGeometry:
        edges, log_height_m, log_error = geometry.split([4, 1, 1], -1)
        center, stride = grid.split([2, 1], -1)
        distances = (_EDGE_SCALE_CELLS * F.softplus(edges) + _EDGE_OFFSET_CELLS) * stride
        left_top, right_bottom = distances.split(2, -1)
        right_bottom = torch.maximum(right_bottom, 1 - left_top)
        # Depth over focal length equals real height over height in pixels, at any scale.
        # The height is detached, since depth gradients slow the box regression down.
        height_px = (left_top + right_bottom)[..., 1:].detach()
        order = ORDER_PER_LOG_DEPTH * (log_height_m + _PRIOR_LOG_HEIGHT_M - height_px.log())
        boxes = torch.cat([center - left_top, center + right_bottom], -1)
        return DecodedGeometry(boxes, order[..., 0], log_error[..., 0])


def _build_classifier(inputs: int, class_count: int) -> nn.Conv2d:
    prior_logit = math.log(_PRIOR_OBJECT_PROBABILITY / class_count)
    return _build_output_layer(inputs, class_count, prior_logit)


def _build_output_layer(inputs: int, outputs: int, bias: float = 0.0) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 1)
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.constant_(layer.get_parameter("bias"), bias)
    return layer


def _run_in_float32(layer: nn.Module, features: Tensor) -> Tensor:
    """bfloat16 has steps of nearly 1%, too coarse for boxes and depth."""
    if not torch.is_autocast_enabled(features.device.type):
        return layer(features)
    with torch.autocast(features.device.type, enabled=False):
        return layer(features.float())


def _flatten_level(logits: Tensor, geometry: Tensor, stride: int) -> DenseOutput:
    """Convert one stride's (B, C, H, W) maps to (B, H × W, C), and add their grid."""
    rows, columns = (torch.arange(side, device=logits.device) for side in logits.shape[2:])
    y, x = torch.meshgrid((rows + 0.5) * stride, (columns + 0.5) * stride, indexing="ij")
    grid = torch.stack([x, y, torch.full_like(x, stride)], -1).flatten(0, 1)
    logits, geometry = (maps.permute(0, 2, 3, 1).flatten(1, 2) for maps in (logits, geometry))
    return DenseOutput(logits, geometry, grid)
