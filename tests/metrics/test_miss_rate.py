import numpy as np
import pytest

from nearfar.core.annotations import ANY_CLASS, Annotations
from nearfar.core.scene import Scene
from nearfar.metrics.evaluator import Sample
from nearfar.metrics.miss_rate import MissRateEvaluator


def make_scene(indices, heights=100, scores=None, label="pedestrian"):
    heights = np.broadcast_to(heights, len(indices))
    boxes = [[100 * x, 14.1, 100 * x + 40, 14.1 + h] for x, h in zip(indices, heights, strict=True)]
    labels = [label] * len(boxes) if isinstance(label, str) else label
    return Scene.of(boxes, labels, scores, width=2048, height=1024)


def compute_miss_rates(labels, detections, empty_image_count=0):
    evaluator = MissRateEvaluator()
    evaluator.add_sample(Sample(labels, detections, detections))
    for _ in range(empty_image_count):
        evaluator.add_sample(
            Sample(Annotations(scene=make_scene([])), make_scene([]), make_scene([]))
        )
    return evaluator.compute_metrics()["miss_rate"]


def test_miss_rate_matches_worked_example():
    # Over 10 images, recall is 1/4 at 0 false positives per image, 2/4 at 0.1 and 3/4 at 0.3.
    detections = make_scene([0, 10, 1, 11, 12, 2], scores=[0.9, 0.8, 0.7, 0.6, 0.5, 0.4])
    rates = compute_miss_rates(
        Annotations(scene=make_scene([0, 1, 2, 3])), detections, empty_image_count=9
    )
    assert rates["reasonable"] == pytest.approx((0.75**4 * 0.5**2 * 0.25**3) ** (1 / 9))


def test_miss_rate_has_zero_recall_before_first_detection():
    rates = compute_miss_rates(
        Annotations(scene=make_scene([0, 1])), make_scene([9, 0], scores=[0.9, 0.8])
    )
    assert rates["all"] == pytest.approx(0.5 ** (1 / 9))


@pytest.mark.parametrize(
    ("height", "visibility", "subsets"),
    [
        (50, 0.65, "reasonable small heavy heavy_gmc all"),
        (75, 1, "reasonable small all"),
        (76, 0.2, "heavy heavy_gmc all"),
        (76, 0, "heavy_gmc"),
        (20, 1, "all"),
        (19, 1, ""),
    ],
)
def test_subsets_include_their_bounds(height, visibility, subsets):
    labels = Annotations(scene=make_scene([0], height), visibility=np.array([visibility]))
    rates = compute_miss_rates(labels, make_scene([]))
    assert [name for name, rate in rates.items() if rate == 1] == subsets.split()


@pytest.mark.parametrize(
    ("index", "height", "is_false_positive"),
    [
        (2, 100, False),
        (3, 100, False),
        (4, 50, False),
        (5, 100, True),
        (9, 39.9, False),
        (9, 40, True),
    ],
)
def test_miss_rate_ignores_detections_on_ignored_people(index, height, is_false_positive):
    ground_truth = make_scene([0, 1, 2, 3, 5], label=[*["pedestrian"] * 3, "rider", "vehicle"])
    visibility, region = np.array([1, 1, 0.3, 1, 1]), make_scene([4], 500, label=ANY_CLASS)
    labels = Annotations(scene=ground_truth, visibility=visibility, ignored=region)
    rates = compute_miss_rates(labels, make_scene([index, 0], [height, 100], [0.9, 0.8]))
    assert rates["reasonable"] == pytest.approx(0.5 ** (1 / 9) if is_false_positive else 0.5)


def test_miss_rate_keeps_top_1000_detections():
    detections = make_scene([9] * 1000 + [0], [5] * 1000 + [100], [0.9] * 1000 + [0.1])
    assert compute_miss_rates(Annotations(scene=make_scene([0])), detections)["reasonable"] == 1
