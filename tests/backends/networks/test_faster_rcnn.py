"""The batched Faster R-CNN stages, compared with torchvision's on the same weights."""

import pytest
import torch
from torchvision import ops
from torchvision.models.detection.image_list import ImageList

from nearfar.backends.networks.class_loss import BACKGROUND, compute_class_losses
from nearfar.backends.networks.faster_rcnn import losses
from nearfar.backends.networks.faster_rcnn.network import (
    FasterRcnn,
    FasterRcnnConfig,
    FasterRcnnModule,
)
from nearfar.backends.networks.nms import compute_keep_mask
from nearfar.backends.networks.targets import Targets

TINY = FasterRcnnConfig(backbone="test_resnet", width=8, hidden=16, proposals=24)


def make_targets(image_indices, boxes, classes, ignored=()):
    empty = torch.zeros(0)
    return Targets(
        torch.tensor(image_indices).long(),
        torch.tensor(boxes).float().view(-1, 4),
        torch.tensor(classes).long(),
        empty,
        empty,
        empty,
        torch.zeros(len(ignored)).long(),
        torch.tensor([box for box, _ in ignored]).float().view(-1, 4),
        torch.tensor([class_mask for _, class_mask in ignored]).float().view(-1, 2),
    )


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = FasterRcnn(TINY, 2)
    torch.nn.init.normal_(network.roi_heads.box_predictor.bbox_pred.weight, std=0.3)
    return network


def test_anchors_and_roi_pooling_match_torchvision(network):
    images = torch.rand(1, 3, 480, 512) * 255
    maps, rpn = network.eval().forward_rpn(images)
    expected = network.rpn.anchor_generator(ImageList(images, [(480, 512)]), list(maps.values()))
    assert torch.equal(rpn.anchors, expected[0])
    regions = torch.tensor([[5.0, 5, 30, 40], [0, 10, 250, 260], [10, 0, 500, 470]])
    pooled = network.roi_heads.box_roi_pool(maps, [regions], [(480, 512)])
    torch.testing.assert_close(network._pool_regions(maps, regions), pooled)


@torch.no_grad()
def test_detections_match_torchvision_postprocessing(network):
    image = torch.randint(256, (1, 160, 192, 3), dtype=torch.uint8)
    images = image.permute(0, 3, 1, 2).float()
    maps, rpn = network.eval().forward_rpn(images)
    regions = network.propose_regions(rpn, images)
    # A large image size stops torchvision from clipping: nearfar clips in postprocessing.
    heads = network.roi_heads
    logits, deltas = heads.box_predictor(
        heads.box_head(heads.box_roi_pool(maps, [regions[0]], [(160, 192)]))
    )
    boxes, scores, classes = (
        column[0]
        for column in heads.postprocess_detections(
            logits, deltas, [regions[0] + 500], [(2000, 2000)]
        )
    )
    actual = [column[: len(scores)] for column in FasterRcnnModule(network, None)(image)]
    assert len(scores) > 5
    torch.testing.assert_close(actual[1], scores)
    torch.testing.assert_close(actual[0], boxes - 500, atol=1e-2, rtol=0)
    assert torch.equal(actual[2], classes - 1)


def test_losses_match_torchvision_without_subsampling(network, monkeypatch):
    for name in ("_RPN_SAMPLES", "_RPN_POSITIVES", "_ROI_SAMPLES", "_ROI_POSITIVES"):
        monkeypatch.setattr(losses, name, 10_000)
    for stage in (network.rpn, network.roi_heads):
        stage.fg_bg_sampler.batch_size_per_image = 40_000
    images, sizes = torch.rand(3, 3, 96, 96) * 255, [(96, 96)] * 3
    boxes = [[10.3, 11.1, 51.2, 63.5], [61.7, 20.9, 72.2, 28.4], [5.5, 40.1, 90.6, 80.3]]
    targets = make_targets([0, 0, 2], boxes, [0, 1, 1])
    actual = losses.compute_losses(network, images, targets)

    per_image = [
        {"boxes": targets.boxes[mask], "labels": targets.classes[mask] + 1}
        for mask in targets.image_indices == torch.arange(3)[:, None]
    ]
    maps, rpn = network.forward_rpn(images)
    expected = network.rpn(ImageList(images, sizes), maps, per_image)[1]
    expected |= network.roi_heads(
        maps, list(network.propose_regions(rpn, images)), sizes, per_image
    )[1]
    names = {
        "objectness": "loss_objectness",
        "proposal_box": "loss_rpn_box_reg",
        "classes": "loss_classifier",
        "box": "loss_box_reg",
    }
    for name, torchvision_name in names.items():
        assert actual[name].item() == pytest.approx(expected[torchvision_name].item(), rel=1e-3), (
            name
        )


def test_losses_are_finite_for_empty_batch_in_bfloat16(network):
    with torch.autocast("cpu", torch.bfloat16):
        actual = losses.compute_losses(
            network, torch.rand(2, 3, 64, 64) * 255, make_targets([], [], [])
        )
    sum(actual.values()).backward()
    assert actual["box"] == 0 < actual["classes"]
    assert {loss.dtype for loss in actual.values()} == {torch.float32}
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.grad is not None)


def test_balanced_sampling_limits_positives():
    is_positive = torch.arange(1000).expand(2, -1) < torch.tensor([[300], [3]])
    indices, positive, valid = losses._sample_balanced(is_positive, ~is_positive, 128, 32)
    assert positive.sum(1).tolist() == [32, 3]
    assert valid.all()
    assert torch.equal(is_positive.gather(1, indices), positive)


def test_nms_converges_to_torchvision():
    torch.manual_seed(1)
    corners = torch.rand(200, 2) * 100
    boxes = torch.cat([corners, corners + 20 + torch.rand(200, 2) * 20], 1)
    keep = compute_keep_mask(ops.box_iou(boxes, boxes) > 0.5, 7)
    assert torch.equal(keep.nonzero()[:, 0], ops.nms(boxes, -torch.arange(200.0), 0.5))


def test_class_loss_accepts_ignored_class_inside_ignore_region():
    logits = torch.tensor([0.2, 0.3, 0.5]).log().expand(1, 3, 3)
    boxes = torch.tensor([[[0.0, 0, 9, 9], [50, 50, 60, 60], [0, 0, 9, 9]]])
    targets = make_targets([], [], [], ignored=[([0, 0, 20, 20], [0, 1])])
    actual = compute_class_losses(
        logits, torch.tensor([[BACKGROUND, BACKGROUND, 0]]), boxes, targets
    )
    assert (-actual[0]).exp().tolist() == pytest.approx([0.8, 0.5, 0.2])
