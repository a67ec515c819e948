import numpy as np
import pytest

from nearfar import Scene
from nearfar.context.semantic import SemanticFusion, compute_cooccurrence
from nearfar.core.local_context import LocalContext


def make_scene(*labels):
    return Scene.of([[0, 0, 5, 5]] * len(labels), labels, width=9, height=9)


@pytest.mark.parametrize(("standard", "small_count"), [("coco", 1), ("sod", 3)])
def test_is_small_follows_coco_and_sod_standards(standard, small_count):
    boxes = [[0, 0, side, side] for side in (31.9, 32, 76, 76.3)]  # 0.58% is 76.16 a side
    scene = Scene.of(boxes, ["knob"] * 4, width=1000, height=1000)
    assert LocalContext(standard=standard).is_small(scene).tolist() == [
        index < small_count for index in range(4)
    ]
    assert not LocalContext(standard=standard, classes=("door",)).is_small(scene).any()


def test_cooccurrence_graph_matches_worked_example():
    scenes = [
        make_scene("door", "knob", "knob"),
        make_scene("door"),
        make_scene("door"),
        make_scene(),
    ]
    classes = ["door", "knob", "stair"]
    assert compute_cooccurrence(scenes, classes) == pytest.approx(
        np.array([[1, 1 / 3, 0], [1, 1, 0], [0, 0, 0]])
    )
    # Only knob to door reaches 0.4, so the degrees are 1, 1.25 and 1.
    assert SemanticFusion().build_adjacency(scenes, classes) == pytest.approx(
        np.array([[1, 0, 0], [0.25 / 1.25**0.5, 0.8, 0], [0, 0, 1]])
    )
    assert SemanticFusion(graph="conditional").build_adjacency(scenes, classes)[
        0, 1
    ] == pytest.approx(0.2)
