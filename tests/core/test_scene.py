import json

import numpy as np
import pytest

from nearfar import Scene, Tolerance, UsageError
from nearfar.core.context_results import Link

METERS = Tolerance(2.5, "m")
UNORDERED = Scene.of(
    [[0, 0, 20, 10], [140, 0, 160, 50], [90, 0, 110, 40]],
    ["bus", "person", "car"],
    [0.9, 0.4, np.nan],
    ids=["b", 7, "c"],
    width=200,
    height=100,
    focal_px=100,
)
SCENE = UNORDERED.ordered([30, 10, 11], METERS, depth_m=[30, 10, np.nan])


def test_to_dict_lists_objects_and_relations():
    data = json.loads(json.dumps(SCENE.to_dict(), allow_nan=False))
    keys = ("id", "label", "score", "rank", "layer", "depth_m", "lateral_m")
    assert [[entry[key] for key in keys] for entry in data["objects"]] == [
        [7, "person", 0.4, 1, 1, 10, 5],
        ["c", "car", None, 2, 1, None, None],
        ["b", "bus", 0.9, 3, 2, 30, -27],
    ]
    assert [tuple(entry.values()) for entry in data["relations"]] == [
        (7, "c", "same_depth", 0.6),
        (7, "b", "in_front_of", 1),
        ("c", "b", "in_front_of", 1),
    ]
    assert "relations" not in SCENE.to_dict(relations=False) | UNORDERED.to_dict()


def test_relation_looks_up_ids_in_either_direction():
    assert SCENE.relation("b", 7) == ("b", 7, "behind", 1)
    with pytest.raises(UsageError, match="no object with id 0"):
        SCENE.relation(0, 7)
    with pytest.raises(UsageError, match="no order"):
        UNORDERED.relation("b", 7)


def test_relation_depends_on_gap_not_layer():
    scene = UNORDERED.ordered([10, 12, 13], METERS)
    assert scene.layers.tolist() == [1, 1, 2] and scene.relation(7, "c").relation == "same_depth"


def test_select_keeps_order_and_above_keeps_unscored():
    assert SCENE.select(np.array([2, 0])).ids.tolist() == [7, "b"]
    assert [(entry.id, entry.rank) for entry in SCENE.above(0.9).objects] == [("c", 1), ("b", 2)]


@pytest.mark.parametrize("count", [0, 1, 2, 30])
def test_ordered_is_permutation_invariant_with_ties(count):
    rng = np.random.default_rng(count)
    corners, order = rng.uniform(0, 99, (count, 2)), rng.integers(1, 9, count)
    scene = Scene.of(np.hstack([corners, corners + 9]), ["car"] * count, width=200, height=200)
    permutation = rng.permutation(count)
    data = scene.ordered(order, METERS).to_dict()
    assert scene.select(permutation).ordered(order[permutation], METERS).to_dict() == data
    assert [entry["order"] for entry in data["objects"]] == sorted(order)
    pairs = {frozenset((entry["subject"], entry["object"])) for entry in data["relations"]}
    assert len(pairs) == len(data["relations"]) == count * (count - 1) // 2
    assert all(entry["relation"] != "behind" for entry in data["relations"])


def test_scene_is_read_only_and_copies_inputs():
    boxes, order = np.array([[0.0, 0, 9, 9]]), np.array([5.0])
    scene = Scene.of(boxes, ["car"], width=9, height=9).ordered(order, METERS)
    boxes[0, 0] = order[0] = 1
    assert (scene.boxes[0, 0], scene.order[0]) == (0, 5)
    with pytest.raises(ValueError, match="read-only"):
        scene.boxes[0, 0] = 1


def test_scene_rejects_columns_of_different_lengths():
    with pytest.raises(UsageError, match="1 boxes came with 2 labels"):
        Scene.of([[0, 0, 9, 9]], ["car", "bus"], width=9, height=9)


@pytest.mark.parametrize(
    ("order", "depth_m", "message"),
    [
        ([1.0], None, "2 boxes came with 1 order"),
        ([1.0, 2.0], [1.0, 2.0, 3.0], "2 boxes came with 3 depth_m"),
        ([1.0, float("nan")], None, "must be numbers"),
        ([1.0, 0.0], None, "positive for a ratio"),
    ],
)
def test_ordered_rejects_invalid_values(order, depth_m, message):
    scene = Scene.of([[0, 0, 5, 5]] * 2, ["car"] * 2, width=9, height=9)
    with pytest.raises(UsageError, match=message):
        scene.ordered(order, Tolerance(10, "%"), depth_m=depth_m)


def test_scene_rejects_duplicate_ids():
    with pytest.raises(UsageError, match="same id"):
        Scene.of([[0, 0, 5, 5]] * 2, ["car"] * 2, ids=[7, 7], width=9, height=9)


def test_above_removes_links_of_removed_objects():
    links = (Link("r", 0, 1), Link("r", 2, 1), Link("r", 2, None))
    scene = Scene.of([[0, 0, 5, 5]] * 3, ["a"] * 3, [0.1, 0.9, 0.9], width=9, height=9, links=links)
    assert scene.above(0.5).links == links[1:]
    assert scene.above(0.5).extras["links"] == [
        {"rule": "r", "target": 2, "anchor": anchor} for anchor in (1, None)
    ]
