"""The keypoint network's parts, against the paper's equations worked by hand."""

import math

import pytest
import torch
from torchvision.ops import generalized_box_iou, nms

from nearfar import UsageError
from nearfar.backends.networks import box_ops
from nearfar.backends.networks.keypoint import losses
from nearfar.backends.networks.keypoint.architecture import KeypointConfig
from nearfar.backends.networks.keypoint.assigner import assign_cells
from nearfar.backends.networks.keypoint.detector import DecodingConfig, KeypointDetectorModule
from nearfar.backends.networks.keypoint.heads import DenseOutput, HeatmapHead, VoteHead
from nearfar.backends.networks.keypoint.network import KeypointNetwork
from nearfar.backends.networks.nms import compute_keep_mask
from nearfar.backends.networks.pair_loss import partition_sorting_loss
from nearfar.backends.networks.targets import Targets


def build_targets(boxes, classes, ignored=(), ignored_classes=()):
    return Targets(
        image_indices=torch.zeros(len(boxes), dtype=torch.long),
        boxes=torch.tensor(boxes, dtype=torch.float).view(-1, 4),
        classes=torch.tensor(classes, dtype=torch.long),
        order=torch.full((len(boxes),), math.nan),
        order_uncertainty=torch.zeros(len(boxes)),
        pairs=torch.zeros(0, 3, dtype=torch.long),
        ignored_image_indices=torch.zeros(len(ignored), dtype=torch.long),
        ignored_boxes=torch.tensor(ignored, dtype=torch.float).view(-1, 4),
        ignored_classes=torch.tensor(ignored_classes, dtype=torch.float).view(-1, 2),
    )


def build_zero_output(head):
    """16 × 16 cells of stride 4 that know two classes, with all logits 0."""
    cells = head(KeypointConfig.model_construct(widths={4: 8}), 2)({4: torch.zeros(1, 8, 16, 16)})
    return cells._replace(logits=torch.zeros(1, 256, 2, requires_grad=True))


def generate_boxes(count, seed):
    corners = torch.rand(count, 4, generator=torch.Generator().manual_seed(seed))
    return torch.cat([corners[:, :2] * 200, corners[:, :2] * 200 + 30 + corners[:, 2:] * 20], 1)


def test_equation_6_puts_a_gaussian_on_the_bottom_keypoint():
    # 8 × 8 cells, so σ = 2 cells. The keypoint (34, 42) is the middle of column 8, row 10.
    targets = build_targets([[18, 10, 50, 42]], [1])
    heatmap = losses.render_gaussian_heatmap(
        build_zero_output(HeatmapHead), targets, torch.tensor([168])
    )
    plane = heatmap[0, :, 1].view(16, 16)
    assert plane[10, 8] == 1
    assert plane[10, 10] == pytest.approx(math.exp(-4 / 8))
    assert plane[7, 12] == pytest.approx(math.exp(-25 / 8))
    assert not heatmap[0, :, 0].any()


def test_heatmap_takes_maximum_of_overlapping_gaussians():
    targets = build_targets([[18, 10, 50, 42], [26, 10, 58, 42]], [0, 0])
    heatmap = losses.render_gaussian_heatmap(
        build_zero_output(HeatmapHead), targets, torch.tensor([168, 170])
    )
    assert heatmap[0, 169, 0] == pytest.approx(math.exp(-1 / 8))


def test_equation_7_focal_loss():
    terms = losses.compute_focal_loss(torch.tensor([0.8, 0.3]).logit(), torch.tensor([1, 0.5]))
    assert terms.tolist() == pytest.approx(
        [-(0.2**2) * math.log(0.8), -(0.5**4) * 0.3**2 * math.log(0.7)], rel=1e-5
    )


def test_equations_8_to_10_are_smooth_l1_in_cells():
    # The keypoint is a quarter cell right of its cell's middle; a blank head says e² cells a side.
    terms = losses.compute_heatmap_losses(
        build_zero_output(HeatmapHead), build_targets([[19, 2, 51, 42]], [0])
    )
    assert terms["offset"].item() == pytest.approx(0.5 * 0.25**2, rel=1e-4)
    wide, high = 8 - math.e**2, 10 - math.e**2
    assert terms["size"].item() == pytest.approx(0.5 * wide**2 + high - 0.5, rel=1e-4)


def test_equation_11_partition_sorting_loss():
    order = torch.tensor([1.0, 3.0, 3.5])
    pairs = torch.tensor([[0, 1, -1], [0, 2, 1], [1, 2, 0]])
    expected = math.log(1 + math.exp(1 - 3)) + math.log(1 + math.exp(-1 + 3.5)) + 0.5**2
    assert partition_sorting_loss(order, pairs).item() == pytest.approx(expected / 3)
    assert partition_sorting_loss(order, pairs[:0]) == 0


@pytest.mark.parametrize(
    ("head", "loss"),
    [(HeatmapHead, losses.compute_heatmap_losses), (VoteHead, losses.compute_vote_losses)],
)
def test_ignore_region_is_not_background_for_its_classes(head, loss):
    cells = build_zero_output(head)
    sum(loss(cells, build_targets([], [], [[0, 0, 32, 64]], [[0, 1]])).values()).backward()
    is_negative = cells.logits.grad.view(16, 16, 2) > 0
    assert is_negative[:, :, 0].all() and is_negative[:, 8:, 1].all()
    assert not is_negative[:, :8, 1].any()


def test_assigner_gives_cells_to_overlapping_and_thin_objects():
    targets = build_targets([[8, 8, 30, 30], [14, 10, 36, 32], [51.9, 40, 53.1, 60]], [0, 0, 1])
    output = build_zero_output(VoteHead)
    cells, weights = assign_cells(output, targets.image_indices, targets.boxes, targets.classes)
    assert (weights.amax(1) > 0).all()
    assert len(cells[weights > 0].unique()) == (weights > 0).sum()


def test_giou_matches_torchvision():
    a, b = generate_boxes(30, 0), generate_boxes(20, 1)
    torch.testing.assert_close(box_ops.compute_giou(a[:, None], b), generalized_box_iou(a, b))


@pytest.mark.parametrize("seed", range(5))
def test_matrix_nms_equals_greedy_nms(seed):
    boxes = generate_boxes(100, seed)
    keep_mask = compute_keep_mask(box_ops.compute_iou(boxes[:, None], boxes) > 0.5, 3)
    greedy = nms(boxes, torch.linspace(1, 0, 100), 0.5)
    assert len(greedy) < 100
    assert keep_mask.nonzero()[:, 0].tolist() == greedy.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "resnet18", "decoder": "deconvolution", "widths": {4: 8, 8: 8, 16: 8}},
        {"backbone": "efficientnet_lite0"},
        {"head": "heatmap", "backbone": "test_resnet", "blocks": {32: 1}, "bottom_up": True},
    ],
)
def test_output_stride_is_four_for_any_backbone(options):
    cells = KeypointNetwork(KeypointConfig(**options), 3)(torch.zeros(2, 3, 64, 96))
    assert cells.logits.shape == (2, 16 * 24, 3)
    assert cells.grid[[0, -1]].tolist() == [[2, 2, 4], [94, 62, 4]]


def test_decoding_keeps_other_classes_and_overlapping_people_but_drops_duplicates():
    objects = [  # Box and class id, by descending score.
        ([0, 0, 100, 100], 0),  # A couch,
        ([5, 10, 95, 95], 1),  # a dog on it with IoU 0.77,
        ([0, 1, 100, 100], 2),  # and the couch again under another class.
        ([200, 0, 260, 150], 2),  # A person,
        ([218, 0, 278, 150], 2),  # a second with IoU 0.54,
        ([200, 4, 260, 150], 2),  # and the first again.
        ([225, 30, 235, 80], 1),  # A tie.
    ]
    boxes = torch.tensor([box for box, _ in objects], dtype=torch.float)
    logits, geometry = torch.full((1, 400, 3), -20.0), torch.zeros(1, 400, 6)
    grid = torch.tensor([[-99.0, -99, 8]]).repeat(400, 1)
    for index, (_, class_id) in enumerate(objects):
        logits[0, index, class_id] = 3 - 0.1 * index
    grid[: len(boxes), :2] = (boxes[:, :2] + boxes[:, 2:]) / 2
    half_sizes_cells = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2) / 16
    geometry[0, : len(boxes), :4] = ((half_sizes_cells + 0.5) / 3).expm1().log()
    network = KeypointNetwork(KeypointConfig(backbone="test_resnet", head="votes"), 3)
    config = DecodingConfig(nms_iou=0.6, cross_class_nms_iou=0.9, summed_classes=1)
    detector = KeypointDetectorModule(network, config, has_order=False)
    decoded, scores, classes = detector.decode_image(DenseOutput(logits, geometry, grid), 0, 160)
    assert classes[scores > 0.1].tolist() == [0, 1, 2, 2, 1]
    torch.testing.assert_close(decoded[:5], boxes[[0, 1, 3, 4, 6]], atol=2, rtol=0)


def test_backbone_rejects_misspelled_name():
    with pytest.raises(UsageError, match=r"'resnet5O'.*did you mean 'resnet50'"):
        KeypointNetwork(KeypointConfig(backbone="resnet5O"), 1)
