import json
from pathlib import Path

import numpy as np
import pytest
from helpers.tiny_models import make_blob_image, save_yolo
from PIL import Image

import nearfar
from nearfar.backends.manifests import KeypointManifest
from nearfar.detectors.keypoint import KeypointDetector
from nearfar.formats.datasets import read_dataset
from nearfar.formats.detections.reader import read_detections
from nearfar.metrics.evaluation import evaluate
from nearfar.pipeline.predictor import Predictor

CLASSES = ("person", "bicycle", "car")
# A rider, a walker, a car, and a low-confidence bicycle under the walker.
ROWS = [
    [10, 10, 20, 44, 0.9, 0],
    [6, 30, 24, 56, 0.8, 1],
    [40, 14, 46, 36, 0.7, 0],
    [48, 20, 62, 30, 0.6, 2],
    [37, 28, 49, 42, 0.03, 1],
]
RULES = "rules: [{rule: person on bicycle, makes: cyclist}, cyclist in front of car]"


@pytest.fixture
def predictor(tmp_path, monkeypatch):
    """A detector of `ROWS`, in a directory with `a.png`, its annotations and `rules.yaml`."""
    monkeypatch.chdir(tmp_path)
    make_blob_image(64, 64).save("a.png")
    Path("rules.yaml").write_text(RULES)
    cyclist = {"image_id": 1, "category_id": 3, "bbox": [6, 10, 18, 46], "depth_m": 5}
    dataset = {
        "images": [{"id": 1, "file_name": "a.png", "width": 64, "height": 64}],
        "categories": [{"id": i, "name": name} for i, name in enumerate((*CLASSES, "cyclist"))],
        "annotations": [cyclist],
    }
    Path("set.json").write_text(json.dumps(dataset))
    return nearfar.load(save_yolo(tmp_path / "best.onnx", ROWS, names=str(list(CLASSES))))


def to_comparable(scene):
    return scene.to_dict() | {"source": None}


def test_evaluate_scenes_equal_those_of_predict_with_derived_objects(predictor):
    predictor, matches = predictor.configure(focal_px=80), []
    result = evaluate(
        read_dataset("set.json"), predictor, context="rules.yaml", watch=matches.append
    )
    expected = predictor.predict("a.png", context="rules.yaml")
    assert to_comparable(matches[0].detections) == to_comparable(expected)
    assert [link.rule for link in expected.links] == [
        "person on bicycle",
        "cyclist in front of car",
    ]
    (cyclist,) = (obj for obj in expected.objects if obj.parts)
    assert (cyclist.box, cyclist.depth_m) == ([6, 10, 24, 56], expected.depth_m[cyclist.parts[0]])
    assert result.figures["classes"]["cyclist"]["ap50"] == pytest.approx(1)


def test_evaluate_stored_scenes_equal_those_of_refine(predictor):
    stored, matches = predictor.predict("a.png", threshold=0), []
    Path("in.jsonl").write_text(json.dumps(stored.to_dict(relations=False)))
    options = {"context": "rules.yaml", "threshold": 0.25, "watch": matches.append}
    evaluate(read_dataset("set.json"), read_detections("in.jsonl"), **options)
    expected = nearfar.load_context("rules.yaml").refine(stored, threshold=0.25)
    assert to_comparable(matches[0].detections) == to_comparable(expected)
    assert expected.labels.tolist().count("cyclist") == 1


def test_keypoint_model_without_order_is_ordered_by_the_bundled_orderer():
    boxes = np.array([[150, 90, 180, 112], [20, 80, 130, 155]], np.float32)
    outputs = {"boxes": boxes, "scores": np.array([0.9, 0.8]), "classes": np.array([2, 2])}
    unused = {"architecture": {}, "metric": False, "same_depth": "1.5", "std_per_spread": None}
    manifest = KeypointManifest(
        classes=CLASSES, pixels=320 * 160, threshold=0.3, has_order=False, **unused
    )
    predictor = Predictor(KeypointDetector(manifest, lambda image: outputs))
    (scene,) = predictor.predict_many([Image.new("RGB", (320, 160))], focal_px=300)
    expected = nearfar.order(boxes, ["car"] * 2, image_size=(320, 160), focal_px=300)
    assert scene.scores.tolist() == [0.8, 0.9]
    assert scene.depth_m.tolist() == expected.depth_m.tolist()
    assert scene.same_depth == expected.same_depth


def test_predict_classes_filters_after_ordering_and_linking(predictor):
    options = {"focal_px": 80, "context": "rules.yaml"}
    full = predictor.predict("a.png", **options)
    scene = predictor.predict("a.png", classes=["car", "cyclist"], **options)
    expected = [(obj.id, obj.depth_m) for obj in full.objects if obj.label in ("car", "cyclist")]
    assert [(obj.id, obj.depth_m) for obj in scene.objects] == expected
    assert scene.ranks.tolist() == [1, 2]
    assert [link["rule"] for link in scene.extras["links"]] == ["cyclist in front of car"]


@pytest.mark.parametrize(
    "command",
    ["predict a.png --model best.onnx", "order in.jsonl", "refine in.jsonl --context rules.yaml"],
)
def test_classes_flag_filters_and_rejects_an_unknown_class(predictor, run_command, command):
    Path("in.jsonl").write_text(json.dumps(predictor.predict("a.png").to_dict()))
    status, out, _ = run_command(*command.split(), "--json", "--classes", "person, car")
    labels = sorted(obj["label"] for obj in json.loads(out)["objects"])
    assert (status, labels) == (0, ["car", "person", "person"])
    status, out, errors = run_command(*command.split(), "--classes", "persn")
    assert (status, out) == (2, "")
    assert "--classes has the unknown class 'persn'; did you mean 'person'?" in errors


def test_order_classes_allows_a_class_that_is_absent_from_one_image():
    def order_cart(classes, **options):
        boxes = [[10, 10, 50, 40]]
        return nearfar.order(boxes, ["cart"], image_size=(64, 64), classes=classes, **options)

    assert [len(order_cart(name)) for name in ("cart", "car", "pallet jack")] == [1, 0, 0]
    with pytest.raises(nearfar.UsageError, match="did you mean 'cart'"):
        order_cart("cartt")
    with pytest.raises(nearfar.UsageError, match="unknown class 'car'"):
        order_cart("car", class_names=["cart", "dog"])
    with pytest.raises(nearfar.UsageError, match="one or more class names"):
        order_cart([])


def test_keypoint_model_with_nan_order_fails_only_its_image():
    def run_network(image):
        order = np.array([1.0 if image[0, 0, 0, 0] else np.nan])
        outputs = {"boxes": np.array([[9, 9, 50, 50]]), "classes": np.array([0]), "order": order}
        return outputs | {"scores": np.ones(1), "spread": np.ones(1)}

    fields = {"architecture": {}, "metric": False, "same_depth": "1.5", "std_per_spread": None}
    manifest = KeypointManifest(classes=CLASSES, pixels=160 * 160, threshold=0.3, **fields)
    images = [Image.new("L", (160, 160), level) for level in (0, 255)]
    error, scene = Predictor(KeypointDetector(manifest, run_network)).predict_many(images)
    assert isinstance(error, nearfar.InputError)
    assert scene.order.tolist() == [1]
