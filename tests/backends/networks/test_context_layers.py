import copy

import pytest
import torch
from torch import nn

from nearfar.backends.networks import semantic
from nearfar.backends.networks.detr.losses import match_hungarian
from nearfar.backends.networks.local import BoxEnlarger, merge_enlarged_classes
from nearfar.core.local_context import LocalContext

GRAPH = semantic.ClassGraph(torch.eye(3, 5) + 0.1, torch.eye(3) * 0.8 + 0.1)


def test_fuse_classifier_matches_equation_3():
    layer, features = nn.Linear(4, 5, bias=False), torch.randn(7, 4)
    original = layer.weight.detach().clone()
    semantic.fuse_classifier(layer, GRAPH, 2, first=1, has_enlarged=True)
    space = layer.parametrizations.weight[0].space
    words = GRAPH.words / GRAPH.words.norm(dim=1, keepdim=True)
    hidden = GRAPH.adjacency @ words @ space.first.weight.T
    rows = (GRAPH.adjacency @ torch.maximum(hidden, 0.2 * hidden) @ space.second.weight.T)[:2]
    expected = torch.cat([original[:1], rows, rows + original[3:]])
    torch.testing.assert_close(layer(features), features @ expected.T)


def test_fuse_projection_is_identity_at_initialization():
    layer, maps = nn.Conv2d(6, 4, 1), torch.randn(1, 6, 3, 3)
    before = layer(maps)
    semantic.fuse_projection(layer, GRAPH)
    assert torch.equal(layer(maps), before)


def test_fold_preserves_outputs_and_restores_layer_types():
    torch.manual_seed(0)
    unfused = nn.Sequential(nn.Conv2d(6, 4, 1), nn.Conv2d(4, 3, 1), nn.Flatten(), nn.Linear(3, 4))
    fused, maps = copy.deepcopy(unfused), torch.randn(2, 6, 1, 1)
    semantic.fuse_projection(fused[0], GRAPH)
    semantic.fuse_classifier(fused[1], GRAPH, 3)
    semantic.fuse_classifier(fused[3], GRAPH, 3, first=1)
    for parameter in fused.parameters():
        nn.init.normal_(parameter, std=0.3)
    folded = copy.deepcopy(fused)
    semantic.fold_fusion(folded)
    assert torch.equal(folded(maps), fused(maps))
    assert [type(layer) for layer in folded.modules()] == [
        type(layer) for layer in unfused.modules()
    ]
    unfused.load_state_dict(folded.state_dict())


@pytest.mark.parametrize("enlarge", [0.1, 0.15, 1.0])
def test_enlargement_matches_lcr_for_small_boxes_and_is_invertible(enlarge):
    local = LocalContext(standard="coco", enlarge=enlarge, classes=("knob",))
    enlarger = BoxEnlarger(local, ["door", "knob"], 640 * 480)
    extents = torch.arange(1.0, 200, 0.5)[:, None]
    boxes = 50 + torch.cat([0 * extents, 0 * extents, extents / 2, extents * 2], 1)
    knobs = torch.ones(len(boxes)).long()
    enlarged, small = enlarger.enlarge_boxes(boxes, knobs), extents[:, 0] < 32
    assert enlarged[small].numpy() == pytest.approx(
        local.enlarge_boxes(boxes[small].numpy()), abs=1e-3
    )
    torch.testing.assert_close(enlarged[-1], boxes[-1])
    torch.testing.assert_close(enlarger.restore_boxes(enlarged, knobs), boxes, atol=1e-3, rtol=0)
    torch.testing.assert_close(enlarger.enlarge_boxes(boxes, 0 * knobs), boxes)


def test_merge_enlarged_classes_sums_probabilities_and_restores_size():
    boxes = torch.tensor([[[10.0, 10, 20, 30], [9, 8, 21, 32]]])
    scores, merged = merge_enlarged_classes(torch.tensor([[0.3, 0.6]]), boxes, 0.2)
    assert scores.item() == pytest.approx(0.9)
    torch.testing.assert_close(merged, boxes[:, :1])


def test_hungarian_matching_is_per_image_and_tolerates_nan():
    costs = torch.tensor([[[1.0, 2], [1, 9], [float("nan"), 5]]])
    assert match_hungarian(costs, torch.tensor([0, 0, 1])).tolist() == [
        [0, 0, 0],
        [0, 1, 2],
        [1, 0, 1],
    ]
