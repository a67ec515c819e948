import numpy as np
import pytest

from nearfar import Scene, Tolerance
from nearfar.core.annotations import Annotations
from nearfar.metrics.breakdown import BreakdownEvaluator, compute_occlusion
from nearfar.metrics.evaluator import Sample

SIZE = {"width": 1000, "height": 200}


def make_box(index, shift=0):
    return [100 * index + shift, 50, 100 * index + 60 + shift, 110]


def test_breakdown_attributes_each_lost_pair_to_one_cause():
    depths = np.array([5.0, 15, 16, 25, 40, 60])
    names = ["car"] * 3 + ["person"] * 3
    annotations = Annotations(
        scene=Scene.of([make_box(n) for n in range(6)], names, depth_m=depths, **SIZE)
    )
    # The fourth has a low score, the fifth a low IoU and the sixth no detection.
    # The last detection is a false positive.
    boxes = [make_box(0), make_box(1), make_box(2), make_box(3), make_box(4, 30), make_box(8)]
    predicted = [20.0, 15, 19, 25, 40, 70]
    candidates = Scene.of(boxes, names, [0.9, 0.9, 0.9, 0.1, 0.9, 0.9], **SIZE)
    candidates = candidates.ordered(predicted, Tolerance(2.5, "m"), depth_m=predicted)
    breakdown = BreakdownEvaluator()
    breakdown.add_sample(Sample(annotations, candidates, candidates.above(0.5)))
    result = breakdown.compute_metrics()["breakdown"]
    assert result["causes"] == {
        **dict.fromkeys(("missed_weak", "missed_loose", "missed_unseen"), 4),
        **dict.fromkeys(("reversed", "merged", "split"), 1),
        **dict.fromkeys(("false_loose", "false_unlabelled"), 3.5),
        "unrelated": 0,
    }
    columns = ("objects", "found", "missed", "misordered")
    assert [result["class"]["car"][key] for key in columns] == [3, 1, 0, 3]
    assert [result["class"]["person"][key] for key in columns] == [3, 0, 12, 0]
    assert [row["objects"] for row in result["range"].values()] == [1, 2, 1, 1, 1]
    assert result["range"]["under 10 m"]["abs_rel"] == 3
    assert result["truncation"]["at the edge"]["objects"] == 1


def test_compute_occlusion_matches_rasterized_boxes():
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 60, (12, 2))
    boxes = np.hstack([corners, corners + rng.integers(5, 40, (12, 2))])
    depth, mask, expected = rng.permutation(12) + 1.0, np.zeros((100, 100)), np.zeros(12)
    for row in depth.argsort():
        left, top, right, bottom = boxes[row]
        expected[row] = mask[top:bottom, left:right].mean()
        mask[top:bottom, left:right] = 1
    annotations = Annotations(scene=Scene.of(boxes, ["car"] * 12, depth_m=depth, **SIZE))
    assert compute_occlusion(annotations) == pytest.approx(expected)


def test_compute_occlusion_is_nan_for_unknown_order():
    scene = Scene.of([make_box(0), make_box(0, 15), make_box(2)], ["car"] * 3, **SIZE)
    annotations = Annotations(scene=scene, pairs=np.array([[0, 2, 1]]))
    np.testing.assert_equal(compute_occlusion(annotations), [np.nan, np.nan, 0])


def test_compute_occlusion_uses_annotated_pairs():
    scene = Scene.of([make_box(0), make_box(0, 15)], ["car"] * 2, **SIZE)
    assert compute_occlusion(Annotations(scene=scene, pairs=np.array([[0, 1, 1]]))).tolist() == [
        0.75,
        0,
    ]
