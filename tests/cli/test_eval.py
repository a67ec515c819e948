import json

import numpy as np
import pytest
from helpers.datasets import (
    format_kitti_row,
    make_coco,
    write_file,
    write_image,
    write_kitti,
    write_lines,
    write_yolo,
)

from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.detectors.base import Detector
from nearfar.pipeline import factory
from nearfar.pipeline.predictor import Predictor

BOXES = [[0, 0, 50, 50], [60, 0, 110, 50], [120, 0, 170, 50]]
DEPTHS = [10, 11, 30]
FRAME = "".join(format_kitti_row("Car", box, z) for box, z in zip(BOXES, DEPTHS, strict=True))


class ThreeCarDetector(Detector):
    """Two cars score high and the third low. Depths are correct at a focal length of 700."""

    classes, threshold, same_depth = ("car", "bicycle"), 0.3, Tolerance(2.5, "m")

    def detect(self, frame):
        size = {"width": frame.width, "height": frame.height, "focal_px": frame.focal_px}
        depth = np.array(DEPTHS) * (frame.focal_px or 700) / 700
        scene = Scene.of(BOXES, ["car"] * 3, [0.9, 0.8, 0.1], **size)
        return scene.ordered(depth, self.same_depth, depth_m=frame.focal_px and depth)


@pytest.fixture
def run(monkeypatch, run_command):
    monkeypatch.setattr(factory, "load", lambda *_, **__: Predictor(ThreeCarDetector()))

    def run_eval(*arguments, as_json=True):
        status, out, errors = run_command("eval", *arguments, *["--json"] * as_json)
        return status, json.loads(out) if out and as_json else out, errors

    return run_eval


def scene(source, label="car", size=(1242, 375), extra=()):
    objects = [{"label": label, "box": b, "depth_m": z} for b, z in zip(BOXES, DEPTHS, strict=True)]
    return {"source": source, "width": size[0], "height": size[1], "objects": [*objects, *extra]}


def test_eval_model_metrics_use_reported_objects_and_ap_uses_all_candidates(tmp_path, run):
    kitti = write_kitti(tmp_path, {"a": FRAME})
    status, metrics, errors = run(kitti, "--model", "street")
    assert (status, metrics["ap"], metrics["abs_rel"], metrics["end_to_end_f1"]) == (0, 1, 0, 0.5)
    assert metrics["classes"]["car"]["recall"] == pytest.approx(2 / 3)
    assert "The model knows 1 of the dataset's 5 classes" in errors
    assert run(kitti, "--model", "street", "--threshold", 0.05)[1]["end_to_end_f1"] == 1


def test_eval_invalid_image_is_reported_and_counts_as_missed(tmp_path, run):
    cars = [(image, 3, [0, 0, 50, 50], {}) for image in (1, 2, 3, 4)]
    dataset = write_file(tmp_path / "set.json", make_coco(cars, [1, 2, 3, 4]))
    assert run(dataset, "--model", "street")[0] == 2
    write_image(tmp_path / "1.jpg", (200, 100))
    write_image(tmp_path / "2.jpg", (200, 100), orientation=6)
    write_file(tmp_path / "3.jpg", "no picture")
    status, metrics, errors = run(dataset, "--model", "street")
    assert (status, metrics["classes"]["car"]["recall"]) == (1, 0.25)
    assert "accuracy" not in metrics
    for cause in ("2.jpg is 200×100, but upright", "3.jpg: not an image", "4.jpg was not found"):
        assert cause in errors


def test_eval_stored_scenes_match_by_stem_without_images(tmp_path, run):
    kitti = write_kitti(tmp_path, {"a": FRAME, "b": FRAME}, None)
    scenes = [scene("C:\\shots\\a.PNG", "Van"), scene("/shots/b.jpg", size=(1224, 370))]
    status, metrics, errors = run(kitti, "--predictions", write_lines(tmp_path / "p.jsonl", scenes))
    assert (status, errors) == (0, "")
    assert {metrics[key] for key in ("end_to_end_f1", "macro_f1", "same_f1", "ap", "ap50")} == {1}
    metrics = run(kitti, "--predictions", write_lines(tmp_path / "p.jsonl", scenes[:1]))[1]
    assert metrics["coverage"] == 0.5
    assert "1 of 2 images have no prediction" in metrics["notes"][0]


@pytest.mark.parametrize(
    ("scenes", "cause"),
    [
        ([scene("other.png")], "no image of this name"),
        ([scene("a.png", "0")], "none of the predictions' classes (0)"),
        ([scene("a.png", size=(640, 192))], "the scene is 640×192"),
        ([], "there are none"),
    ],
)
def test_eval_mismatched_predictions_raise_an_error(tmp_path, run, scenes, cause):
    predictions = write_lines(tmp_path / "p.jsonl", scenes)
    status, out, errors = run(write_kitti(tmp_path, {"a": FRAME}), "--predictions", predictions)
    assert (status, out) == (1, "")
    assert cause in errors


@pytest.mark.parametrize(("names", "expected"), [("abc", 0), ("ac", 1), ("aab", 1)])
def test_eval_extra_scenes_are_allowed_only_if_the_split_is_complete(
    tmp_path, run, names, expected
):
    kitti = write_kitti(tmp_path, {"a": FRAME, "b": FRAME}, None)
    predictions = write_lines(tmp_path / "p.jsonl", map(scene, names))
    assert run(kitti, "--predictions", predictions)[0] == expected


def test_eval_kitti_ignore_rules_apply_only_to_kitti(tmp_path, run):
    def count_false_pairs(dataset, label, height, size):
        extra = [{"label": label, "box": [0, 60, 20, 60 + height], "depth_m": 50}]
        predictions = write_lines(tmp_path / "p.jsonl", [scene("1", size=size, extra=extra)])
        return run(dataset, "--predictions", predictions)[1]["pairs"]["reported"] - 3

    native, double, small = (1242, 375), (2484, 750), (200, 100)
    kitti = write_kitti(tmp_path / "kitti", {"1": FRAME})
    cars = [(1, 3, [box[0], 0, 50, 50], {"depth_m": 9}) for box in BOXES]
    content = make_coco(cars)
    content["categories"].append({"id": 2, "name": "bicycle"})
    other = write_file(tmp_path / "set.json", content)
    detections = [("car", 20), ("bicycle", 30), ("bus", 30)]
    assert [count_false_pairs(kitti, *detection, native) for detection in detections] == [0, 0, 3]
    assert [count_false_pairs(other, *detection, small) for detection in detections] == [3, 3, 0]
    assert (
        count_false_pairs(write_kitti(tmp_path / "double", {"1": FRAME}, double), "car", 45, double)
        == 0
    )


def test_eval_yolo_dataset_without_images(tmp_path, run):
    dataset = write_yolo(tmp_path, {"a": "0 0.125 0.25 0.25 0.5"}, size=None)
    scenes = write_lines(tmp_path / "p.jsonl", [scene("a.jpg", "door", (200, 100))])
    for predictions in (scenes, tmp_path / "labels/val"):
        metrics = run(dataset, "--predictions", predictions)[1]
        assert (metrics["ap"], metrics["ap_large"]) == (1, None)


def test_eval_images_with_the_same_name_are_matched_by_directory(tmp_path, run):
    dataset = write_yolo(tmp_path, {"left/0": "0 0.125 0.25 0.25 0.5", "right/0": ""})
    right = scene("x/right/0.jpg", size=(200, 100)) | {"objects": []}
    scenes = write_lines(tmp_path / "p.jsonl", [right, scene("x/left/0.jpg", "door", (200, 100))])
    status, metrics, _ = run(dataset, "--predictions", scenes)
    assert (status, metrics["ap"]) == (0, 1)


def test_eval_unordered_predictions_have_no_order_metrics(tmp_path, run):
    write_file(tmp_path / "results/a.txt", format_kitti_row("Car", BOXES[0], -1000, score=0.5))
    metrics = run(write_kitti(tmp_path, {"a": FRAME}, None), "--predictions", tmp_path / "results")[
        1
    ]
    assert "end_to_end_f1" not in metrics
    assert "no order" in metrics["notes"][0]


def test_eval_miss_rate_appears_in_json_and_tables(tmp_path, run):
    people = [{"image_id": 1, "category_id": 1, "bbox": [x, 0, 40, 100]} for x in (0, 100)]
    ground_truth = {"images": [{"id": 1, "im_name": "a.png"}], "annotations": people}
    results = write_file(tmp_path / "results.json", [people[0] | {"score": 0.9}])
    call = (
        write_file(tmp_path / "val_gt.json", ground_truth),
        "--predictions",
        results,
        "--miss-rate",
    )
    rates = run(*call)[1]["miss_rate"]
    assert (rates["reasonable"], rates["heavy"]) == (pytest.approx(0.5), None)
    rows = [line.split() for line in run(*call, as_json=False)[1].splitlines()]
    assert ["reasonable", "0.500"] in rows
    assert ["pedestrian", "2", "1.000", "0.500", "0.505", "0.505"] in rows


def test_eval_table_escapes_class_names(tmp_path, run):
    content = make_coco([(1, 1, [0, 0, 50, 50], {})])
    content["categories"][0]["name"] = "[/red]\x1b[2J"
    dataset = write_file(tmp_path / "set.json", content)
    assert "[/red]\\x1b[2J" in run(dataset, "--predictions", dataset, as_json=False)[1]


def test_eval_rejects_invalid_arguments(tmp_path, run):
    doors = write_yolo(tmp_path / "doors", {"a": ""})
    for arguments, cause in [
        ([doors], "either --model"),
        ([doors, "--model", "street"], "none of the model's classes (car, bicycle)"),
        ([doors, "--model", "street", "--miss-rate"], "--miss-rate needs a pedestrian class"),
        ([doors, "--predictions", tmp_path / "none.json"], "no such file"),
        ([doors, "--predictions", doors.parent / "labels/val", "--same-depth", "x"], "tolerance"),
        ([tmp_path, "--model", "street"], "is not a KITTI"),
    ]:
        status, out, errors = run(*arguments)
        assert (status, out) == (2, "")
        assert cause in errors


def test_eval_robustness_on_a_sample_writes_tables_and_report(tmp_path, run):
    kitti, page = write_kitti(tmp_path, dict.fromkeys("abc", FRAME)), tmp_path / "out" / "r.html"
    options = ("--model", "street", "--sample", 1, "--robustness", "--report", page)
    status, tables, _ = run(kitti, *options, as_json=False)
    assert status == 0
    assert all(word in tables for word in ("1 image ", "missed_weak", "under 50%", "roll_30"))
    assert "<h1>street on " in page.read_text("utf-8")
    assert ">doubled<" in page.read_text("utf-8")


def test_eval_box_only_dataset_has_a_report_but_no_breakdown(tmp_path, run):
    dataset = write_file(tmp_path / "set.json", make_coco([(1, 3, [0, 0, 50, 50], {})]))
    scenes = write_lines(tmp_path / "p.jsonl", [scene("1", size=(200, 100))])
    assert run(dataset, "--predictions", scenes, "--report", tmp_path / "r.html")[0] == 0
    assert "2 false" in (tmp_path / "r.html").read_text("utf-8")
    status, _, errors = run(dataset, "--predictions", scenes, "--breakdown")
    assert (status, "has no depths or pairs" in errors) == (2, True)


def test_eval_scores_pair_annotations_beside_a_box_dataset(tmp_path, run):
    cars = [(1, 3, [box[0], 0, 50, 50], {"id": 7 + row}) for row, box in enumerate(BOXES)]
    dataset = write_file(tmp_path / "set.json", make_coco(cars))
    scenes = write_lines(tmp_path / "p.jsonl", [scene("1", size=(200, 100))])
    pair_rows = ["image,subject,object,relation", "1.jpg,9,7,behind", "1.jpg,7,8,in front of"]
    for count, accuracy, sparse in ((1, 1, True), (2, 0.5, False)):
        write_file(tmp_path / "pairs.csv", "\n".join(pair_rows[: count + 1]))
        status, metrics, errors = run(dataset, "--predictions", scenes, "--breakdown")
        assert (status, metrics["accuracy"], metrics["abs_rel"]) == (0, accuracy, None)
        assert metrics["breakdown"]["causes"]["merged"] == count - 1
        assert ("Most pairs are not labelled" in errors) == sparse


def test_eval_scores_a_label_studio_export(tmp_path, run):
    def region(name, left):
        value = {"x": left, "y": 0, "width": 25, "height": 50, "rectanglelabels": ["car"]}
        return {"id": name, "type": "rectanglelabels", "value": value}

    arrow = {"type": "relation", "from_id": "a", "to_id": "b", "labels": ["in front of"]}
    result = [region("a", 0), region("b", 60), arrow]
    task = {"id": 1, "data": {"image": "1.jpg"}, "annotations": [{"result": result}]}
    scenes = write_lines(tmp_path / "p.jsonl", [scene("1", size=(200, 100))])
    options = ("--predictions", scenes, "--report", tmp_path / "r.html")
    status, metrics, _ = run(write_file(tmp_path / "export.json", [task]), *options)
    assert (status, metrics["pairs"]) == (0, {"labelled": 1, "reported": 3, "right": 1})


def test_eval_report_replaces_a_users_page_only_with_overwrite(tmp_path, run):
    kitti, page = write_kitti(tmp_path / "k", {"a": FRAME}), write_file(tmp_path / "r.html", "own")
    arguments = (kitti, "--model", "street", "--report", page)
    assert run(*arguments)[0] == 2 and page.read_text() == "own"
    assert run(*arguments, "--overwrite")[0] == 0 and "<h1>" in page.read_text()
