from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

from nearfar.core.annotations import ANY_CLASS, Annotations
from nearfar.core.errors import UsageError
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.formats.detections.scenes import scene_from_dict
from nearfar.metrics.order import score_order

TOLERANCE = Tolerance(2.5, "m")


def make_box(index, height=50):
    return [100 * index, 0, 100 * index + 50, height]


def make_scene(boxes, labels=None, confidences=None, **fields):
    labels = labels or ["car"] * len(boxes)
    return Scene.of(boxes, labels, confidences, width=2000, height=400, **fields)


def make_annotations(*depths, **fields):
    objects = make_scene(
        [make_box(index) for index in range(len(depths))], depth_m=np.array(depths, float)
    )
    return Annotations(scene=objects, **fields)


def make_detections(indices, depths, tolerance=TOLERANCE):
    return make_scene([make_box(index) for index in indices]).ordered(
        depths, tolerance, depth_m=depths
    )


def test_order_metrics_match_worked_example():
    # One object is missed, with one false positive. Of 3 evaluated pairs, (10 m, 12 m) is wrong.
    metrics = score_order(
        [(make_annotations(10, 12, 30, 50), make_detections([0, 1, 2, 9], [10, 15, 33, 70]))]
    )
    assert metrics["pairs"] == {"labelled": 6, "reported": 6, "right": 2}
    assert metrics["end_to_end_f1"] == pytest.approx(2 * 2 / 12)
    assert (metrics["coverage"], metrics["same_f1"]) == (0.5, 0)
    assert metrics["accuracy"] == pytest.approx(2 / 3)
    assert metrics["macro_f1"] == pytest.approx((0.8 + 0 + 0.8) / 3)
    assert metrics["abs_rel"] == pytest.approx((0 + 0.25 + 0.1) / 3)
    # Equation 13 gives the wrong pair a confidence of 0.3, and the two correct ones 1.
    assert metrics["ece"] == pytest.approx(0.3 / 3, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_order_metrics_match_scikit_learn_over_both_directions(seed):
    rng = np.random.default_rng(seed)
    actual = np.sort(rng.uniform(5, 30, 12))
    predicted = actual + rng.normal(0, 2, 12)
    labeled, prediction = (
        [np.sign(a - b) * (abs(a - b) > 2.5) for a, b in permutations(depths, 2)]
        for depths in (actual, predicted)
    )
    metrics = score_order([(make_annotations(*actual), make_detections(range(12), predicted))])
    table = np.array([list(row.values()) for row in metrics["relations"].values()])
    assert pytest.approx(np.array(precision_recall_fscore_support(labeled, prediction))) == table.T
    assert metrics["accuracy"] == pytest.approx(accuracy_score(labeled, prediction))
    assert metrics["macro_f1"] == pytest.approx(table[:, 2].mean())


@pytest.mark.parametrize(
    ("extra", "label", "reported"),
    [
        (make_box(5), "car", 3),
        (make_box(5), "bus", 3),
        (make_box(5), "bicycle", 1),
        (make_box(5, height=24.9), "car", 1),
        (make_box(5, height=25), "car", 3),
        ([775, 0, 825, 50], "car", 1),
        ([774, 0, 824, 50], "car", 3),
        (make_box(9), "person", 1),
        (make_box(9), "car", 3),
        (make_box(0), "car", 3),
    ],
)
def test_unmatched_detection_is_false_positive_unless_ignored(extra, label, reported):
    regions = make_scene([make_box(8), make_box(9)], [ANY_CLASS, "person"])
    prediction = make_scene(
        [make_box(0), make_box(1), extra], ["car", "car", label], [0.9, 0.9, 0.5]
    )
    labels = make_annotations(10, 20, ignored=regions, min_height_px=25)
    metrics = score_order([(labels, prediction.ordered([10, 20, 40], TOLERANCE))])
    assert metrics["pairs"] == {"labelled": 1, "reported": reported, "right": 1}


def test_matching_prefers_highest_score_of_any_class():
    prediction = make_scene(
        [make_box(0), make_box(0, height=30), make_box(1)], ["car", "dog", "car"], [0.5, 0.9, 0.9]
    )
    assert (
        score_order([(make_annotations(10, 20), prediction.ordered([10, 40, 20], TOLERANCE))])[
            "accuracy"
        ]
        == 0
    )


def test_same_depth_applies_to_ground_truth_and_predictions():
    images = [(make_annotations(50, 54), make_detections([0, 1], [50, 54], Tolerance(10, "%")))]
    assert score_order(images)["accuracy"] == 0
    assert score_order(images, "10%")["same_f1"] == score_order(images, "1m")["accuracy"] == 1
    unitless = make_scene([make_box(0), make_box(1)]).ordered([0, 3], Tolerance(1.5, ""))
    assert score_order([(make_annotations(50, 54), unitless)])["accuracy"] == 1
    with pytest.raises(UsageError, match="needs distances"):
        score_order([(make_annotations(50, 54), unitless)], "2.5m")


def test_unlabeled_pairs_are_ignored():
    labels = Annotations(
        scene=make_scene([make_box(0), make_box(1), make_box(2)]), pairs=np.array([[2, 0, 1]])
    )
    metrics = score_order([(labels, make_detections([0, 1, 2], [5, 9, 20]))])
    assert (metrics["end_to_end_f1"], metrics["abs_rel"]) == (1, None)
    assert score_order([(replace(labels, pairs=None), make_detections([0], [5]))]) == {}


def make_third_party_scene(column=None, values=(None,) * 3, **keys):
    objects = [
        {"label": "car", "box": make_box(n), column: value} for n, value in enumerate(values)
    ]
    return scene_from_dict({"width": 2000, "height": 400, "objects": objects, **keys}, scoring=True)


def make_relations(*triplets):
    return [
        dict(zip(("subject", "object", "relation"), triplet, strict=True)) for triplet in triplets
    ]


CORRECT_RELATIONS = make_relations((0, 1, "behind"), (2, 0, "behind"), (1, 2, "in_front_of"))


@pytest.mark.parametrize(
    ("prediction", "coverage", "accuracy"),
    [
        (make_third_party_scene("depth_m", [20, 10, 30]), 1, 1),
        (make_third_party_scene("depth_m", [20, 10, None]), 1 / 3, 1),
        (make_third_party_scene("order", [20, 10, 30]), 1, 1),
        (make_third_party_scene("rank", [2, 1, 3]), 1, 1),
        (make_third_party_scene(relations=CORRECT_RELATIONS), 1, 1),
        (make_third_party_scene(relations=CORRECT_RELATIONS[:1]), 1 / 3, 1),
        (make_third_party_scene("order", [0.2, 0.1, 0.3], relations=CORRECT_RELATIONS), 1, 1),
        (
            make_third_party_scene(
                "depth_m", [20, 10, 30], relations=make_relations((0, 1, "same_depth"))
            ),
            1,
            2 / 3,
        ),
    ],
)
def test_score_order_accepts_third_party_scenes(prediction, coverage, accuracy):
    metrics = score_order([(make_annotations(20, 10, 30), prediction)])
    assert (metrics["coverage"], metrics["accuracy"]) == pytest.approx((coverage, accuracy))
