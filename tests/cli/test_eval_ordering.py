import json

import numpy as np
import pytest
from helpers.tiny_models import make_blob_image, save_yolo

import nearfar

BOXES = [[10, 10, 25, 60], [40, 10, 55, 40]]


@pytest.fixture
def run(tmp_path, monkeypatch, run_command):
    """Two images in which the smaller person is the nearer, and a depth map of the first."""
    monkeypatch.chdir(tmp_path)
    save_yolo(tmp_path / "best.onnx", [[*box, 0.9, 0] for box in BOXES])
    images = [{"id": n, "file_name": f"{n}.png", "width": 64, "height": 64} for n in (1, 2)]
    people = [{"bbox": [10, 10, 15, 50], "depth_m": 9}, {"bbox": [40, 10, 15, 30], "depth_m": 3}]
    annotations = [{"image_id": n, "category_id": 1, **item} for n in (1, 2) for item in people]
    categories = [{"id": 1, "name": "person"}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (tmp_path / "set.json").write_text(json.dumps(content))
    for image in images:
        make_blob_image(64, 64).save(image["file_name"])
    (tmp_path / "maps").mkdir()
    np.save("maps/1.npy", np.tile(np.repeat([9.0, 3.0], 32), (64, 1)))

    def run_eval(arguments):
        status, out, errors = run_command("eval", "set.json", "--json", *arguments.split())
        return status, json.loads(out or "{}"), errors

    return run_eval


def test_eval_orders_by_depth_maps_and_fails_only_the_image_without_one(run):
    assert run("--model best.onnx --orderer orderer --camera-height-m 1.5")[1]["accuracy"] == 0
    status, metrics, errors = run("--model best.onnx --depth-maps maps --depth-kind metres")
    assert (status, metrics["accuracy"], metrics["abs_rel"], metrics["coverage"]) == (1, 1, 0, 0.5)
    assert "no depth map 2.npy" in errors


def test_eval_rejects_ordering_options_for_stored_predictions(run):
    status, _, errors = run("--predictions set.json --camera-height-m 1.5")
    assert status == 2
    assert "nearfar order" in errors


def test_eval_focal_px_option_enables_abs_rel(run):
    assert run("--model best.onnx")[1]["abs_rel"] is None
    depths = nearfar.load("best.onnx").predict("1.png", focal_px=200).depth_m
    expected_error = np.mean(np.abs(depths - [9, 3]) / [9, 3])
    assert run("--model best.onnx --focal-px 200")[1]["abs_rel"] == pytest.approx(expected_error)


def test_eval_rejects_a_unitless_tolerance_for_metric_depths(run):
    status, _, errors = run("--predictions set.json --same-depth 10")
    assert status == 2
    assert "needs a unit" in errors


@pytest.mark.parametrize("source", ["--model best.onnx", "--predictions detections.jsonl"])
def test_eval_rescores_with_the_context_before_scoring(run, tmp_path, source):
    """Only the person in a door is labelled, and scores under the false one until it is raised."""
    rows = [[5, 5, 30, 62, 0.95, 1], [*BOXES[0], 0.3, 0], [*BOXES[1], 0.4, 0]]
    model = nearfar.load(save_yolo(tmp_path / "best.onnx", rows, names="{0: 'person', 1: 'door'}"))
    scenes = [json.dumps(model.predict(name).to_dict()) for name in ("1.png", "2.png")]
    (tmp_path / "detections.jsonl").write_text("\n".join(scenes))
    labels = json.loads((tmp_path / "set.json").read_text())
    labels["annotations"] = labels["annotations"][::2]
    (tmp_path / "set.json").write_text(json.dumps(labels))
    (tmp_path / "rules.yaml").write_text("rules: [person within door]")

    assert run(source)[1]["ap50"] == pytest.approx(0.5)
    metrics = run(f"{source} --context rules.yaml --threshold 0.45")[1]
    assert (metrics["ap50"], metrics["classes"]["person"]["recall"]) == pytest.approx((1, 1))
