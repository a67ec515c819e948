"""The ground plane, on scenes projected from 3D."""

import numpy as np
import pytest
import torch

from nearfar.backends.networks.keypoint.ground import GroundPlane
from nearfar.backends.openvino_engine import Engine
from nearfar.training.onnx_export import export_to_onnx

FOCAL, CANVAS_HEIGHT = 850, 4000
PLANE = GroundPlane(["person", "kite"], {"person": 0})


def project_pedestrians(height_m, roll_deg, seed, count=12):
    """True depths, boxes, and the depths that each one's size alone suggests."""
    random = np.random.default_rng(seed)
    depth, lateral = random.uniform(8, 30, count), random.uniform(-8, 8, count)
    heights = 1.7 * np.exp(random.normal(0, 0.07, count))
    cos, sin = np.cos(np.radians(roll_deg)), np.sin(np.radians(roll_deg))
    x, y = FOCAL * np.array([[cos, -sin], [sin, cos]]) @ [lateral / depth, height_m / depth]
    boxes = np.column_stack([x - 10, y - FOCAL * heights / depth, x + 10, y]) + 900
    return depth, boxes, depth * 1.7 / heights


def refine_depths(boxes, initial_depth, classes=None, scores=None):
    ones = torch.ones(len(boxes))
    order = PLANE(
        torch.tensor(boxes).float(),
        ones if scores is None else torch.tensor(scores).float(),
        torch.tensor(classes or [0] * len(boxes)),
        torch.tensor(10 * np.log(initial_depth / FOCAL)).float(),
        0.55 * ones,
        CANVAS_HEIGHT,
    )
    return FOCAL * np.exp(order.numpy() / 10)


@pytest.mark.parametrize(("height_m", "roll_deg"), [(1.5, 0), (1.5, 8), (7, 0), (7, -8)])
def test_ground_plane_reduces_depth_error(height_m, roll_deg):
    before, after = [], []
    for seed in range(20):
        depth, boxes, initial_depth = project_pedestrians(height_m, roll_deg, seed)
        before.append(np.log(initial_depth / depth).std())
        after.append(np.log(refine_depths(boxes, initial_depth) / depth).std())
    assert np.mean(after) < 0.7 * np.mean(before)


def test_ground_plane_keeps_depth_of_single_object():
    _, boxes, initial_depth = project_pedestrians(1.5, 0, 0, count=1)
    assert refine_depths(boxes, initial_depth) == pytest.approx(initial_depth, rel=1e-4)
    assert refine_depths(boxes, initial_depth, scores=[0]) == pytest.approx(initial_depth, rel=0.02)


@pytest.mark.parametrize("label", [0, 1])
def test_ground_plane_ignores_outlier(label):
    _, boxes, initial_depth = project_pedestrians(1.5, 0, 1)
    grounded = refine_depths(boxes[1:], initial_depth[1:])
    boxes[0, 1::2] -= 4 * FOCAL / initial_depth[0]
    refined = refine_depths(boxes, initial_depth, [label] + [0] * 11)
    assert refined[0] == pytest.approx(initial_depth[0], rel=0.06)
    assert refined[1:] == pytest.approx(grounded, rel=0.06)


def test_exported_ground_plane_keeps_depths_when_no_object_is_on_the_ground(tmp_path):
    class TruncatedPedestrians(torch.nn.Module):
        def forward(self, image):
            ones = image[0, 0, :2, 0].float()
            boxes = torch.tensor([[10.0, 100, 30, 160], [50, 120, 60, 160]]) * ones[:, None]
            return PLANE(boxes, ones, torch.tensor([0, 0]), -20 * ones, ones, image.shape[1])

    path = tmp_path / "ground.onnx"
    path.write_bytes(export_to_onnx(TruncatedPedestrians(), ["order"]).SerializeToString())
    outputs = Engine(path, cached=False)(np.ones((1, 160, 160, 3), np.uint8))
    assert outputs["order"].tolist() == [-20, -20]
