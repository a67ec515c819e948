"""Label Studio's export as a dataset, and scenes as its pre-annotations."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from nearfar import InputError, UsageError
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.formats.datasets import read_dataset
from nearfar.formats.label_studio import write_tasks

SIZE = {"original_width": 400, "original_height": 200}


def make_box(name, x=10, size=SIZE, **overrides):
    value = {"x": x, "y": 10, "width": 25, "height": 20, "rectanglelabels": ["crate"]} | overrides
    return {"id": name, "type": "rectanglelabels", "value": value, **size}


def make_arrow(start="a", end="b", direction="right", **overrides):
    return {"type": "relation", "from_id": start, "to_id": end, "direction": direction, **overrides}


def make_task(*items, image="a.jpg"):
    return {"id": 7, "data": {"image": image}, "annotations": [{"result": list(items)}]}


def read_export(directory, *tasks):
    (directory / "export.json").write_text(json.dumps(tasks))
    return read_dataset(directory / "export.json").images


def test_export_rotates_rectangle_in_pixels_about_corner(tmp_path):
    (labels,) = read_export(tmp_path, make_task(make_box("a", 50), make_box("b", 50, rotation=90)))
    assert labels.scene.boxes.tolist() == [[200, 20, 300, 60], [160, 20, 200, 120]]


def test_export_logs_skipped_regions(tmp_path, caplog):
    ellipse = {"id": "c", "type": "ellipselabels", "value": {"x": 5, "y": 5, "radiusX": 2}}
    weather = {"id": "d", "type": "choices", "value": {"choices": ["rain"]}}
    (labels,) = read_export(
        tmp_path, make_task(make_box("a"), make_box("b", height=None), ellipse, weather)
    )
    assert len(labels.scene) == 1 and len(caplog.messages) == 2
    assert "1 regions 'rectanglelabels' are skipped" in caplog.text
    assert "1 regions 'ellipselabels' are skipped" in caplog.text
    (labels,) = read_export(
        tmp_path,
        make_task(make_box("a"), make_box("b", 50), ellipse, make_arrow("a", "c"), make_arrow()),
    )
    assert labels.pairs.tolist() == [[0, 1, -1]]
    assert "1 relations are skipped with a region" in caplog.text


def test_export_merges_items_with_same_id(tmp_path):
    shape = make_box("a", rectanglelabels=[]) | {"type": "rectangle"}
    label_item = make_box("a", rectanglelabels=[], labels=["post"]) | {"type": "labels"}
    depth = make_box("a", number=4.5) | {"type": "number", "from_name": "depth_m"}
    outline = {"id": "b", "value": {"points": [[0, 50], [50, 0], [25, 75]], "labels": ["crate"]}}
    weather = {"id": "c", "type": "choices", "value": {"choices": ["rain"]}}
    (labels,) = read_export(tmp_path, make_task(shape, label_item, depth, outline, weather))
    assert labels.scene.labels.tolist() == ["post", "crate"]
    assert labels.scene.boxes[1].tolist() == [0, 0, 200, 150]
    np.testing.assert_equal(labels.scene.depth_m, [4.5, np.nan])


@pytest.mark.parametrize(
    ("arrows", "relations"),
    [
        ([make_arrow()], [-1]),
        ([make_arrow(labels=[])], [-1]),
        ([make_arrow(direction="left")], [1]),
        ([make_arrow("b", "a", "left")], [-1]),
        ([make_arrow(direction="bi")], [0]),
        ([make_arrow(labels=["Behind"])], [1]),
        ([make_arrow(direction="left", labels=["behind"])], [-1]),
        ([make_arrow(direction="bi", labels=["same_depth"])], [0]),
        ([make_arrow(labels=["holds"])], []),
        ([make_arrow(direction="bi", labels=["behind"])], []),
        ([make_arrow(), make_arrow("b", "a")], []),
    ],
)
def test_export_maps_arrows_to_relations(tmp_path, caplog, arrows, relations):
    (labels,) = read_export(tmp_path, make_task(*arrows, make_box("a"), make_box("b", 60)))
    assert labels.pairs.tolist() == [[0, 1, relation] for relation in relations]
    assert bool(caplog.text) == (not relations)


def test_export_uses_latest_submitted_annotation(tmp_path, caplog):
    annotations = [
        {"result": [make_box("a", 25)], "updated_at": "2025-02-01"},
        {"result": [make_box("a", 50)], "updated_at": "2025-01-01"},
        {"result": [], "updated_at": "2025-03-01", "was_cancelled": True},
    ]
    predicted = make_task() | {"annotations": [], "predictions": [{"result": [make_box("a")]}, 12]}
    cancelled = make_task() | {"annotations": annotations[2:]}
    revised, empty = read_export(
        tmp_path, make_task() | {"annotations": annotations}, predicted, cancelled, make_task()
    )
    assert revised.scene.boxes[:, 0].tolist() == [100] and not len(empty.scene)
    assert "2 of 4 tasks are not annotated" in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "/data/local-files/?d=photos/day%202/a%20b.png",
        "/data/local-files/?d=elsewhere/day%202/a%20b.png",
        "/data/upload/3/0a1b2c3d-a_b.png",
        "https://me:secret@example.invalid/day%202/a%20b.png?token=secret",
        "C:\\photos\\day 2\\a b.png",
    ],
)
def test_export_resolves_image_url_and_reads_size(tmp_path, url):
    image_path = tmp_path / "photos" / "day 2" / "a b.png"
    image_path.parent.mkdir(parents=True)
    Image.new("RGB", (200, 100)).save(image_path)
    (labels,) = read_export(tmp_path, make_task(make_box("a", size={}), image=url))
    assert labels.image == image_path and labels.scene.boxes.tolist() == [[20, 10, 70, 30]]


@pytest.mark.parametrize(
    ("invalid", "message"),
    [
        ({"image": "a.jpg", "annotation_id": 1, "label": []}, "JSON-MIN export drops relations"),
        (
            make_task(make_box("a"), make_arrow()),
            "task 7, a.jpg: relation endpoint 'b' is not a box",
        ),
        (make_task(make_box("a", rectanglelabels=[])), "region a: the box has no label"),
        (
            make_task(make_box("a", "left")),
            "task 1: annotations.0.result.0.value.x: Input should be",
        ),
        (make_task(make_box("a", size={}, rotation=9)), "a rotated box needs the image size"),
        (make_task() | {"data": {"text": "hello"}}, "contains no image"),
        (make_task() | {"annotations": []}, "no task has been annotated"),
    ],
)
def test_export_error_names_task_and_cause(tmp_path, invalid, message):
    with pytest.raises(InputError, match=message):
        read_export(tmp_path, invalid)


@pytest.fixture
def scene():
    boxes, labels = [[-8, 20, 100, 60], [200, 50, 300, 150], [40, 0, 80, 10]], ["<a>", "b", "b"]
    unordered = Scene.of(boxes, labels, width=400, height=200, source="photos/a & b.png")
    return unordered.ordered([30, 10, 11], Tolerance.parse("2.5m"))


def test_write_tasks_matches_config_and_round_trips(tmp_path, scene):
    write_tasks([scene], tmp_path / "tasks.ls.json")
    (written,) = json.loads((tmp_path / "tasks.ls.json").read_text())
    nearest = written["predictions"][0]["result"][0]
    assert written["data"] == {"image": "/data/local-files/?d=photos/a%20%26%20b.png"}
    assert [nearest["value"][key] for key in ("x", "y", "width", "height")] == [50, 25, 25, 50]
    config = ElementTree.parse(tmp_path / "tasks.ls.xml")
    assert config.find("Image").get("name") == nearest["to_name"]
    assert config.find("RectangleLabels").get("name") == nearest["from_name"]
    assert [label.get("value") for label in config.iter("Label")] == ["<a>", "b"]

    (labels,) = read_dataset(tmp_path / "tasks.ls.json").images
    assert labels.scene.source == scene.source
    assert labels.scene.boxes.tolist() == scene.boxes.clip(0).tolist()
    assert labels.pairs.tolist() == [[0, 1, 0], [1, 2, -1]]


def test_write_tasks_rejects_video_frame(tmp_path, scene):
    with pytest.raises(UsageError, match="frames as images"):
        write_tasks([replace(scene, frame=3)], tmp_path / "tasks.ls.json")
    assert not list(tmp_path.iterdir())


def test_labeling_config_is_well_formed_with_control_characters(tmp_path):
    scene = Scene.of([[0, 0, 9, 9]], ["\x1b[2J<car>"], width=64, height=48, source="a.jpg")
    write_tasks([scene], tmp_path / "t.ls.json")
    label = ElementTree.parse(tmp_path / "t.ls.xml").find(".//Label").get("value")
    (sample,) = read_dataset(tmp_path / "t.ls.json").images
    assert label == sample.scene.labels[0] == "\ufffd[2J<car>"
