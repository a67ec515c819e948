"""torchvision's Faster R-CNN, with batched, fixed-shape versions of its stages.

torchvision's `forward` loops over images, synchronizes with the GPU many times in each, and decodes
boxes in the precision of the features. These stages compute the same values, and export to ONNX.
"""

from collections import OrderedDict
from typing import NamedTuple, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torchvision import ops
from torchvision.models.detection import faster_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator

from nearfar.backends.networks import box_ops
from nearfar.backends.networks.backbone import Backbone
from nearfar.backends.networks.local import merge_enlarged_classes
from nearfar.backends.networks.nms import apply_class_nms, compute_keep_mask
from nearfar.core.config import Settings

_PRE_NMS_COUNT, _NMS_ITERATIONS = 800, 5
_ROI_SIZE, _SAMPLING_RATIO = 7, 2


class FasterRcnnConfig(Settings):
    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    """A timm name."""
    without: tuple[str, ...] = ()
    """Backbone layers to remove."""
    width: PositiveInt = 64
    """The feature pyramid's channels."""
    hidden: PositiveInt = 256
    """The width of the RoI head."""
    anchors: dict[int, tuple[PositiveFloat, ...]] = {  # noqa: RUF012
        8: (14, 22, 34),
        16: (52, 76, 110),
        32: (160, 230, 340),
    }
    """The anchor sizes in pixels, by stride."""
    ratios: tuple[PositiveFloat, ...] = Field((0.4, 1, 2.5), min_length=3)
    """The anchors' aspect ratios (height over width)."""
    proposals: int = Field(200, ge=16, le=_PRE_NMS_COUNT)

    @model_validator(mode="after")
    def _validate_anchors(self) -> Self:
        if (strides := sorted(self.anchors)) not in ([8, 16, 32], [4, 8, 16, 32]):
            raise ValueError(f"anchors needs strides 8, 16, 32 and optionally 4, got {strides}")
        if len(set(map(len, self.anchors.values()))) > 1 or not self.anchors[8]:
            raise ValueError("anchors needs the same nonzero number of sizes at each stride")
        return self


class RpnOutput(NamedTuple):
    """The region proposal network's output for A anchors."""

    logits: Tensor
    """(B, A)"""
    deltas: Tensor
    """(B, A, 4)"""
    anchors: Tensor
    """(A, 4)"""


class _FpnBackbone(nn.Module):
    def __init__(self, architecture: FasterRcnnConfig, pretrained: bool):
        super().__init__()
        self.out_channels, strides = architecture.width, sorted(architecture.anchors)
        self.body = Backbone(
            architecture.backbone, strides, without=architecture.without, pretrained=pretrained
        )
        self.fpn = ops.FeaturePyramidNetwork(
            list(self.body.channels.values()), self.out_channels, norm_layer=nn.BatchNorm2d
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.fpn(OrderedDict((str(key), maps) for key, maps in self.body(images).items()))


class FasterRcnn(faster_rcnn.FasterRCNN):
    """Takes (B, 3, H, W) RGB from 0 to 255, where H and W are multiples of 32."""

    cell_anchors: Tensor

    def __init__(self, architecture: FasterRcnnConfig, classes: int, *, pretrained: bool = False):
        strides = sorted(architecture.anchors)
        sizes = tuple(architecture.anchors[stride] for stride in strides)
        generator = AnchorGenerator(sizes, (architecture.ratios,) * len(strides))
        super().__init__(
            _FpnBackbone(architecture, pretrained),
            image_mean=[0.0] * 3,
            image_std=[1.0] * 3,
            rpn_anchor_generator=generator,
            box_roi_pool=ops.MultiScaleRoIAlign([*map(str, strides)], _ROI_SIZE, _SAMPLING_RATIO),
            box_head=faster_rcnn.TwoMLPHead(architecture.width * _ROI_SIZE**2, architecture.hidden),
            box_predictor=faster_rcnn.FastRCNNPredictor(architecture.hidden, classes + 1),
        )
        self.strides, self.proposals = strides, architecture.proposals
        self.register_buffer("cell_anchors", torch.stack(generator.cell_anchors), persistent=False)
        nn.init.normal_(self.roi_heads.box_predictor.bbox_pred.weight, std=0.001)

    def forward_rpn(self, images: Tensor) -> tuple[dict[str, Tensor], RpnOutput]:
        """Return the feature maps by stride, and the RPN's output."""
        maps = self.backbone(images)
        logits, deltas = (
            torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in levels], 1).float()
            for levels in self.rpn.head(list(maps.values()))
        )
        anchors = []
        for stride, level, cell in zip(self.strides, maps.values(), self.cell_anchors, strict=True):
            rows, columns = (torch.arange(n, device=cell.device) * stride for n in level.shape[2:])
            y, x = torch.meshgrid(rows, columns, indexing="ij")
            anchors.append((torch.stack([x, y, x, y], -1).view(-1, 1, 4) + cell).view(-1, 4))
        return maps, RpnOutput(logits, deltas.unflatten(1, (-1, 4)), torch.cat(anchors))

    def propose_regions(self, rpn: RpnOutput, images: Tensor) -> Tensor:
        """Return (B, proposals, 4) boxes. Call this and `classify_regions` outside autocast."""
        count = min(_PRE_NMS_COUNT, len(rpn.anchors)) if self.training else _PRE_NMS_COUNT
        logits, indices = rpn.logits.detach().topk(count, 1)
        deltas = rpn.deltas.detach().gather(1, indices[..., None].expand(-1, -1, 4))
        boxes = self.rpn.box_coder.decode_single(
            deltas.flatten(0, 1), rpn.anchors[indices.flatten()]
        ).view(-1, count, 4)
        limits = torch.stack([boxes.new_full((), images.shape[axis]) for axis in (3, 2)])
        starts = boxes[..., :2].relu().minimum(limits - 1)
        boxes = torch.cat([starts, boxes[..., 2:].minimum(limits).maximum(starts + 1)], -1)
        overlap_mask = box_ops.compute_iou(boxes[:, :, None], boxes[:, None]) > self.rpn.nms_thresh
        scores = logits.sigmoid() * compute_keep_mask(overlap_mask, _NMS_ITERATIONS)
        kept = scores.topk(min(self.proposals, count), 1)[1]
        return boxes.gather(1, kept[..., None].expand(-1, -1, 4))

    def classify_regions(self, maps: dict[str, Tensor], regions: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, N, 1 + classes) logits and (..., 4) deltas for (B, N, 4) `regions`."""
        heads, maps = self.roi_heads, {name: level.float() for name, level in maps.items()}
        if self.training:
            size = tuple(side * 32 for side in maps["32"].shape[2:])
            pooled = heads.box_roi_pool(maps, list(regions), [size])
        else:
            pooled = self._pool_regions(maps, regions[0])
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        return logits.view(*regions.shape[:2], -1), deltas.view(*regions.shape[:2], -1, 4)

    def _pool_regions(self, maps: dict[str, Tensor], regions: Tensor) -> Tensor:
        """RoIAlign one image's regions at every stride, and select each region's FPN level."""
        pool = self.roi_heads.box_roi_pool
        width, height = (regions[:, 2:] - regions[:, :2]).unbind(1)
        ideal_stride = (width * height).sqrt() / pool.canonical_scale * 2**pool.canonical_level
        rois = nn.functional.pad(regions, (1, 0))
        pooled, *coarser = (
            ops.roi_align(maps[str(stride)], rois, _ROI_SIZE, 1 / stride, _SAMPLING_RATIO)
            for stride in self.strides
        )
        for stride, level in zip(self.strides[1:], coarser, strict=True):
            pooled = torch.where((ideal_stride >= stride).view(-1, 1, 1, 1), level, pooled)
        return pooled


class FasterRcnnModule(nn.Module):
    """The inference graph, from a (1, H, W, 3) uint8 RGB image to `nms.OUTPUTS`.

    `enlarge` is the margin of the enlarged-box classes, if the network has any.
    """

    def __init__(self, network: FasterRcnn, enlarge: float | None):
        super().__init__()
        self.network, self._enlarge = network, enlarge

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        network, images = self.network, image.permute(0, 3, 1, 2).float()
        maps, rpn = network.forward_rpn(images)
        regions = network.propose_regions(rpn, images)
        logits, deltas = network.classify_regions(maps, regions)
        boxes = network.roi_heads.box_coder.decode_single(deltas[0, :, 1:].flatten(1), regions[0])
        outputs = logits[0].softmax(1)[:, 1:], boxes.unflatten(1, (-1, 4))
        if self._enlarge:
            outputs = merge_enlarged_classes(*outputs, self._enlarge)
        return apply_class_nms(*outputs)
