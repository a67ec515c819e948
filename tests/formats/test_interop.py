import numpy as np
import pytest
import supervision as sv

from nearfar import InputError, Scene, Tolerance, UsageError, load_context, to_supervision
from nearfar.formats.detections.interop import to_scene

BOXES = [[600, 180, 660, 225], [200, 170, 420, 320], [800, 160, 830, 250]]
LABELS, SCORES, CLASSES = ["car", "car", "person"], [0.5, 0.75, 0.25], [2, 2, 1]
NAMES = ["background", "person", "car"]
SIZE = (1242, 375)


def assert_expected_scene(scene):
    assert (scene.width, scene.height) == SIZE
    np.testing.assert_allclose(scene.boxes, BOXES, atol=0.01)
    assert scene.labels.tolist() == LABELS
    np.testing.assert_allclose(scene.scores, SCORES, atol=1e-6)
    assert scene.ids.tolist() == [0, 1, 2]


def order_scene(scene):
    depth = [30.0, 8.0, 14.0][: len(scene)]
    return scene.ordered(depth, Tolerance.parse("10%"), depth_m=depth)


def make_tracked_detections():
    masks = np.zeros((3, 375, 1242), dtype=bool)
    masks[[0, 1, 2], 0, [0, 1, 2]] = True
    return sv.Detections(
        np.float32(BOXES),
        mask=masks,
        confidence=np.float32(SCORES),
        class_id=np.array(CLASSES),
        tracker_id=np.array([7, 8, 9]),
        data={"class_name": np.array(LABELS), "plate": ["A", "B", "C"]},
        metadata={"camera": "north"},
    )


def test_to_scene_accepts_boxes_and_labels():
    assert_expected_scene(to_scene(BOXES, LABELS, scores=SCORES, image_size=SIZE))
    arrays = np.array(BOXES), np.float32(CLASSES)
    names = dict(enumerate(NAMES))
    assert_expected_scene(to_scene(*arrays, scores=SCORES, class_names=names, image_size=SIZE))
    assert to_scene(BOXES, CLASSES, image_size=SIZE).labels.tolist() == ["2", "2", "1"]


def test_to_scene_accepts_scene_and_dict():
    scene = Scene.of(BOXES, LABELS, SCORES, width=1242, height=375)
    assert to_scene(scene, image_size=SIZE) is scene
    assert_expected_scene(to_scene(scene.to_dict()))
    assert_expected_scene(to_scene({"objects": scene.to_dict()["objects"]}, image_size=SIZE))


def test_to_supervision_sorts_nearest_first_and_keeps_fields():
    detections = make_tracked_detections()
    scene = to_scene(detections, image_size=SIZE)
    assert_expected_scene(scene)
    assert [obj["track"] for obj in scene.to_dict()["objects"]] == [7, 8, 9]

    converted = to_supervision(order_scene(scene))
    added = {
        key: converted.data.pop(key) for key in ("order", "rank", "layer", "depth_m", "lateral_m")
    }
    assert converted == make_tracked_detections()[[1, 2, 0]]
    assert converted.metadata == {"camera": "north"}
    assert added["depth_m"].tolist() == [8, 14, 30]
    assert added["rank"].tolist() == [1, 2, 3]
    assert detections == make_tracked_detections()


def test_to_supervision_keeps_masks_of_filtered_scene():
    converted = to_supervision(
        order_scene(to_scene(make_tracked_detections(), image_size=SIZE)).above(0.4)
    )
    assert converted.data["plate"] == ["B", "A"]
    assert converted.mask[:, 0, :3].argmax(axis=1).tolist() == [1, 0]


def test_to_supervision_output_can_be_annotated():
    scene = order_scene(Scene.of(BOXES, LABELS, SCORES, width=1242, height=375))
    detections = to_supervision(scene)
    assert detections["class_name"].tolist() == ["car", "person", "car"]
    assert detections.class_id[0] == detections.class_id[2] != detections.class_id[1]
    assert sv.BoxAnnotator().annotate(np.zeros((375, 1242, 3), np.uint8), detections).any()


@pytest.mark.parametrize("detections", [sv.Detections.empty(), [], np.zeros((0, 4))])
def test_to_scene_accepts_empty_detections(detections):
    assert len(to_supervision(order_scene(to_scene(detections, image_size=SIZE)))) == 0


def test_to_scene_accepts_torchvision_output():
    import torch
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3).eval()
    output = model([torch.rand(3, 375, 1242)])
    scene = to_scene(output, class_names=NAMES, image_size=SIZE)
    assert len(scene) > 0
    assert scene.boxes.tolist() == output[0]["boxes"].tolist()
    assert scene.labels.tolist() == [NAMES[class_id] for class_id in output[0]["labels"]]


def test_to_scene_accepts_transformers_outputs(tmp_path):
    import transformers
    from helpers.tiny_models import make_blob_image, save_detr

    pipeline = transformers.pipeline("object-detection", str(save_detr(tmp_path)))
    image, processor, model = make_blob_image(*SIZE), pipeline.image_processor, pipeline.model
    predictions = pipeline(image, threshold=0)
    outputs = model(**processor(image, return_tensors="pt"))
    results = processor.post_process_object_detection(outputs, 0, [SIZE[::-1]])
    first = to_scene(predictions, image_size=SIZE)
    second = to_scene(results, class_names=model.config.id2label, image_size=SIZE)
    assert first.labels.tolist() == second.labels.tolist() == [obj["label"] for obj in predictions]
    assert first.boxes[0].tolist() == list(predictions[0]["box"].values())
    np.testing.assert_allclose(first.boxes, second.boxes, atol=1)
    np.testing.assert_allclose(first.scores, second.scores, atol=1e-5)


def test_to_scene_accepts_ultralytics_results(monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    results = pytest.importorskip("ultralytics.engine.results", reason="Ultralytics is AGPL")
    import torch

    image, names = np.zeros((375, 1242, 3), np.uint8), dict(enumerate(NAMES))
    rows = torch.tensor(np.c_[BOXES, [7, 8, 9], SCORES, CLASSES])
    result = results.Results(image, "street.jpg", names, boxes=rows)
    scene = to_scene([result])
    assert_expected_scene(scene)
    assert (scene.source, scene.objects[2].track) == ("street.jpg", 9)
    assert_expected_scene(to_scene(result.boxes, class_names=names))
    assert_expected_scene(to_scene(result.numpy()))

    rotated = torch.tensor([[100, 100, 40, 20, np.pi / 2, 0.5, 2]])
    scene = to_scene(results.Results(image, "a.jpg", names, obb=rotated))
    np.testing.assert_allclose(scene.boxes, [[90, 80, 110, 120]], atol=0.01)
    with pytest.raises(InputError, match="has no boxes"):
        to_scene(results.Results(image, "a.jpg", names, probs=torch.ones(3)))


NAN_SCENE = Scene.of([[0, 0, np.nan, 9]], ["car"], width=1242, height=375, source="a.jpg")


@pytest.mark.parametrize(
    ("detections", "options", "message"),
    [
        (BOXES, {"image_size": None}, "image size is missing"),
        (BOXES, {"image_size": SIZE[::-1]}, r"image_size is \(width, height\)"),
        (BOXES, {"labels": ["car"]}, "3 boxes came with 1 labels"),
        (BOXES, {"labels": "car"}, "a list of labels"),
        (BOXES, {"labels": [0, 1, 5], "class_names": NAMES}, "no name for class 5"),
        (BOXES, {"labels": [0, 1, -1], "class_names": NAMES}, "no name for class -1"),
        (np.ones((3, 6)), {}, "four numbers"),
        ([[0.1, 0.1, 0.5, 0.9]], {}, "fractions"),
        ([[50, 50, 20, 20]], {}, "inverted"),
        (NAN_SCENE, {}, r"a\.jpg: .* NaN"),
        (Scene.of([], [], width=375, height=1242), {}, "375 wide and 1242 high"),
    ],
)
def test_to_scene_rejects_invalid_detections(detections, options, message):
    with pytest.raises(InputError, match=message):
        to_scene(detections, **{"image_size": SIZE, **options})


@pytest.mark.parametrize(
    ("detections", "options", "message"),
    [
        ([{"boxes": BOXES}] * 2, {}, "2 images"),
        ("scenes.jsonl", {}, "reads files"),
        (None, {}, "NoneType is not a supported type"),
        (BOXES, {"image_size": (375, 1242, 3)}, r"must be \(width, height\)"),
    ],
)
def test_to_scene_rejects_invalid_arguments(detections, options, message):
    with pytest.raises(UsageError, match=message):
        to_scene(detections, **{"image_size": SIZE, **options})


@pytest.mark.parametrize("names", [{"1": "person", "2": "car"}, dict(enumerate(NAMES)).values()])
def test_to_scene_accepts_class_names_from_json_or_iterable(names):
    assert_expected_scene(
        to_scene(BOXES, CLASSES, scores=SCORES, class_names=names, image_size=SIZE)
    )


def test_to_scene_keeps_ids_of_object_list():
    objects = [{"id": name, "box": box} for name, box in zip("xyz", BOXES, strict=True)]
    assert to_scene(objects, image_size=SIZE).ids.tolist() == ["x", "y", "z"]


def test_to_supervision_includes_derived_objects(tmp_path):
    (tmp_path / "rules.yaml").write_text("rules: [{rule: person on bicycle, makes: cyclist}]")
    boxes = np.array([[20.0, 10, 40, 60], [10, 40, 50, 80], [70, 0, 90, 20]])
    detections = sv.Detections(
        boxes, confidence=np.array([0.9, 0.8, 0.1]), class_id=np.array([0, 1, 0])
    )
    detections.data["note"] = np.array(["rider", "bike", "weak"])
    scene = load_context(tmp_path / "rules.yaml").refine(
        detections, threshold=0.5, image_size=(100, 100), class_names=["person", "bicycle"]
    )
    converted = to_supervision(scene)
    assert converted["class_name"].tolist() == ["person", "bicycle", "cyclist"]
    assert converted["note"].tolist() == ["rider", "bike", "rider"]
    assert converted.xyxy[2].tolist() == [10, 10, 50, 80] and len(set(converted.class_id)) == 3


def test_to_supervision_class_ids_index_the_class_names():
    scene = order_scene(to_scene(BOXES, CLASSES, scores=SCORES, class_names=NAMES, image_size=SIZE))
    detections = to_supervision(scene)
    matrix = sv.ConfusionMatrix.from_detections([detections], [detections], NAMES, 0.1).matrix
    assert matrix.diagonal().tolist() == [0, 1, 2, 0]
    assert to_supervision(scene, ["person"]).class_id.tolist() == [1, 0, 1]


def test_to_supervision_keeps_speeds_links_and_ids():
    context = load_context({"rules": ["person on bicycle"]})
    objects = [
        {"id": "a", "label": "person", "box": [20, 10, 40, 60], "closing_speed_mps": 1.5},
        {"id": "b", "label": "bicycle", "box": [10, 40, 50, 80], "closing_speed_mps": 2.5},
    ]
    scene = context.refine({"width": 100, "height": 100, "objects": objects})
    detections = to_supervision(scene)
    assert detections["id"].tolist() == ["a", "b"]
    assert detections["closing_speed_mps"].tolist() == [1.5, 2.5]
    assert detections["links"][1] == [{"rule": "person on bicycle", "target": "a", "anchor": "b"}]


def test_to_supervision_of_empty_detections_has_class_name():
    scene = to_scene(sv.Detections.empty(), image_size=SIZE)
    assert to_supervision(scene)["class_name"].tolist() == []
