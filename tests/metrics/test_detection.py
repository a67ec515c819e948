import numpy as np
import pytest
from helpers.datasets import make_coco, write_file
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from nearfar.core.annotations import ANY_CLASS, Annotations
from nearfar.core.scene import Scene
from nearfar.formats.datasets import read_dataset
from nearfar.formats.detections.reader import read_detections
from nearfar.metrics.detection import DetectionEvaluator, score_detection
from nearfar.metrics.evaluation import evaluate
from nearfar.metrics.evaluator import Sample

KEYS = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")


def assert_equal_to_pycocotools(labels, results):
    ground_truth = COCO(labels)
    reference = COCOeval(ground_truth, ground_truth.loadRes(str(results)), "bbox")
    for step in (reference.evaluate, reference.accumulate, reference.summarize):
        step()
    dataset = read_dataset(labels)
    metrics = evaluate(dataset, read_detections(results, dataset)).figures
    assert [metrics[key] for key in KEYS] == pytest.approx(reference.stats[:6], abs=1e-9)
    person = reference.eval["precision"][0, :, 0, 0, -1].mean()
    assert metrics["classes"]["person"]["ap50"] == pytest.approx(person, abs=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_ap_matches_pycocotools_with_crowds_ties_and_over_100_detections(tmp_path, seed):
    rng = np.random.default_rng(seed)
    images, annotations, results = rng.permutation(12).tolist(), [], []
    for index in range(90):
        image, category = int(rng.choice(images[1:])), int(rng.choice([1, 3]))
        box = np.r_[rng.uniform(0, 400, 2), rng.uniform(8, 150) * rng.uniform(1, 1.5, 2)]
        fields = {"iscrowd": int(index % 9 == 0), "area": 0.7 * box[2] * box[3]}
        annotations.append((image, category, box.round(1).tolist(), fields))
        for _ in range(rng.integers(3) if index else 130):
            jittered = (box + rng.normal(0, 0.07 * box[2], 4)).round(1).tolist()
            result = {"image_id": image, "category_id": category, "bbox": jittered}
            results.append(result | {"score": round(rng.random(), 1)})
    content = make_coco(annotations, images, (640, 640)) | {"info": {}}
    assert_equal_to_pycocotools(
        write_file(tmp_path / "set.json", content), write_file(tmp_path / "results.json", results)
    )


def test_ap_matches_pycocotools_on_real_detections(shared_data):
    coco = shared_data / "coco"
    assert_equal_to_pycocotools(
        coco / "annotations/instances_val.json", coco / "detections/val.json"
    )


def make_scene(indices, labels, scores=None):
    boxes = [[100 * index, 0, 100 * index + 50, 50] for index in indices]
    return Scene.of(boxes, labels, scores, width=1000, height=100)


def test_detection_metrics_match_worked_example():
    labels = Annotations(
        scene=make_scene([0, 1, 2], ["car", "car", "cat"]), ignored=make_scene([5], [ANY_CLASS])
    )
    detections = make_scene([5, 2, 0, 7], ["car", "car", "car", "dog"], [0.95, 0.9, 0.8, 0.7])
    metrics = score_detection([(labels, detections)], ["car", "cat", "cow"])
    # Precision is a half at 51 of COCO's 101 steps of recall.
    by_class = [row["ap50"] for row in metrics["classes"].values()]
    assert by_class == [pytest.approx(0.5 * 51 / 101), 0, None]
    assert metrics["ap_small"] is None
    evaluator = DetectionEvaluator(["car", "cat"])
    evaluator.add_sample(Sample(labels, detections, detections))
    assert evaluator.compute_metrics()["classes"] == {
        "car": {"objects": 2, "precision": 0.5, "recall": 0.5, **metrics["classes"]["car"]},
        "cat": {"objects": 1, "precision": None, "recall": 0, "ap50": 0, "ap": 0},
    }


def test_ap_is_zero_without_detections_and_none_without_objects():
    empty, one_car = make_scene([], []), make_scene([0], ["car"])
    assert score_detection([(Annotations(scene=one_car), empty)], ["car"])["ap"] == 0
    assert score_detection([(Annotations(scene=empty), one_car)], ["car"])["ap"] is None
