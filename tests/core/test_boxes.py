import numpy as np
from numpy.testing import assert_allclose
from pycocotools import mask

from nearfar.core import boxes


def test_box_conversions_match_worked_example():
    box = boxes.from_xywh([10, 20, 30, 40])
    assert box.tolist() == [[10, 20, 40, 60]]
    assert boxes.to_xywh(box).tolist() == [[10, 20, 30, 40]]
    assert boxes.box_centers(box).tolist() == [[25, 40]]
    assert boxes.bottom_keypoints(box).tolist() == [[25, 60]]
    assert boxes.box_areas(box).tolist() == [1200]
    assert boxes.clip_boxes(box - 15, 20, 30).tolist() == [[0, 5, 20, 30]]


def test_overlaps_match_pycocotools():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(1, 50, (30, 4)), rng.uniform(1, 50, (20, 4))
    corners = boxes.from_xywh(a), boxes.from_xywh(b)
    assert_allclose(boxes.compute_iou(*corners), mask.iou(a, b, [0] * 20))
    assert_allclose(boxes.compute_ioa(*corners), mask.iou(a, b, [1] * 20))


def test_box_operations_accept_empty_and_zero_area_boxes():
    empty, point = boxes.as_boxes([]), boxes.as_boxes([5, 5, 5, 5])
    assert boxes.compute_iou(empty, point).shape == (0, 1)
    assert boxes.warp_boxes(empty, np.eye(3)).shape == (0, 4)
    assert boxes.compute_iou(point, point) == boxes.compute_ioa(point, point) == 0


def test_warp_returns_axis_aligned_enclosing_box():
    box = boxes.as_boxes([10, 20, 40, 60])
    rotation_90 = np.array([[0, -1, 100], [1, 0, 0], [0, 0, 1.0]])
    assert_allclose(boxes.warp_boxes(box, rotation_90), [[40, 10, 80, 40]])
    perspective = np.array([[1, 0, 0], [0, 1, 0], [0, 0.05, 1]])
    assert_allclose(boxes.warp_boxes(box, perspective), [[2.5, 10, 20, 15]])
