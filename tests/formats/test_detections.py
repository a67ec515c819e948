import csv
import json
from dataclasses import replace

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
from pycocotools.coco import COCO

from nearfar.core.errors import InputError, UsageError
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.formats.detections.reader import read_detections
from nearfar.formats.detections.writers import write_detections

YOLO_ROWS = "0 0.500000 0.500000 0.200000 0.400000 0.900000\n1 0.1 0.2 0.3 0.1 0.2 0.5 0.25\n"


def order_in_reverse(scenes):
    for scene in scenes:
        depth = 5.0 * np.arange(len(scene), 0, -1)
        yield scene.ordered(depth, Tolerance(10, "%"), depth_m=depth)


def test_coco_results_round_trip_keeps_ids_and_extra_keys(tmp_path):
    dataset = write_file(tmp_path / "set.json", make_coco([], images=["a"]) | {"info": {}})
    results = [
        {"image_id": "a", "category_id": 3, "bbox": [0.1, 0.7, 30.2, 40], "score": 0.5, "id": 8},
        {"image_id": "a", "category_id": 1, "bbox": [5, 5, 9, 9], "score": 0.9, "mood": "calm"},
    ]
    file, out = write_file(tmp_path / "results.json", results), tmp_path / "out.json"
    with pytest.raises(UsageError, match="`dataset`"):
        read_detections(file)
    detections = read_detections(file, dataset)
    write_detections(order_in_reverse(detections), out, detections)
    near, far = json.loads(out.read_text())
    assert near.items() >= (results[1] | {"rank": 1, "depth_m": 5}).items()
    assert far.items() >= (results[0] | {"rank": 2}).items()
    assert len(COCO(dataset).loadRes(str(out)).anns) == 2
    (reloaded,) = read_detections(out, dataset)
    assert (reloaded.order.tolist(), str(reloaded.same_depth), reloaded.width) == (
        [5, 10],
        "10%",
        200,
    )


def test_coco_results_fail_per_image(tmp_path):
    dataset = write_file(tmp_path / "set.json", make_coco([], images=[1, 2]))
    ids = [(1, 1), (2, 2), (9, 1)]
    results = [{"image_id": i, "category_id": c, "bbox": [5, 5, 9, 9]} for i, c in ids]
    scene, category_error, image_error = read_detections(
        write_file(tmp_path / "r.json", results), dataset
    )
    assert scene.labels.tolist() == ["person"]
    assert "image 2: the dataset has no category 2" in str(category_error)
    assert "has no such image" in str(image_error)


@pytest.mark.parametrize("extras", [{}, {"file_name": "007.jpg"}])
def test_coco_results_need_category_ids_if_two_numberings_fit(tmp_path, extras):
    results = [{"image_id": 7, "category_id": 1, "bbox": [5, 5, 9, 9], "score": 1} | extras]
    file, dataset = write_file(tmp_path / "r.json", results), write_yolo(tmp_path, {"007": ""})
    with pytest.raises(InputError, match=r"zero-based'` for handle, or .*one-based'` for door"):
        read_detections(file, dataset)
    for category_ids, label in (("zero-based", "handle"), ("one-based", "door")):
        (scene,) = read_detections(file, dataset, category_ids=category_ids)
        assert scene.labels.tolist() == [label]


def test_yolo_results_round_trip_with_scores(tmp_path):
    dataset = write_yolo(tmp_path / "set", {"a": ""})
    write_file(tmp_path / "run/labels/a.txt", YOLO_ROWS + "0 0.5 0.5 0.1 0.1 0.7 12\n")
    detections = read_detections(tmp_path / "run", dataset)
    (scene,) = detections
    assert [(item.label, item.score, item.box) for item in scene.objects] == [
        ("door", 0.9, [80, 30, 120, 70]),
        ("handle", 0.25, [20, 10, 60, 50]),
        ("door", 0.7, [90, 45, 110, 55]),
    ]
    write_detections(order_in_reverse([scene]), tmp_path / "out", detections)
    tracked, _, far = (tmp_path / "out/a.txt").read_text().splitlines()
    assert (tracked.split()[-1], far) == ("12", YOLO_ROWS.splitlines()[0])


def test_yolo_results_need_image_size(tmp_path):
    file = write_file(tmp_path / "run/a.txt", YOLO_ROWS)
    for dataset in (None, write_yolo(tmp_path / "bare", {"a": ""}, size=None)):
        (error,) = read_detections(file, dataset)
        assert isinstance(error, InputError) and "a.txt: the image size is missing" in str(error)
    (scene,) = read_detections(file, image_size=(100, 10))
    assert (scene.labels.tolist(), scene.boxes[0].tolist()) == (["0", "1"], [40, 3, 60, 7])
    write_yolo(tmp_path / "set", {"a": YOLO_ROWS})
    (scene,) = read_detections(tmp_path / "set/labels/val")
    assert (scene.labels.tolist(), scene.width) == (["door", "handle"], 200)


def test_read_detections_searches_all_dataset_splits(tmp_path):
    config = write_yolo(tmp_path, {"a": "", "duplicate": ""})
    write_file(config, config.read_text() + "train: images/train\ntest: never/downloaded")
    for name in ("b", "duplicate"):
        write_image(tmp_path / f"images/train/{name}.jpg", (64, 48))
        write_file(tmp_path / f"run/{name}.txt", YOLO_ROWS)
    scene, error = read_detections(tmp_path / "run", config)
    assert scene.width == 64
    assert "several images of this name" in str(error)


def test_kitti_results_round_trip(tmp_path):
    dataset = write_kitti(tmp_path / "kitti", {"a": ""}, None)
    write_file(
        tmp_path / "results/a.txt", format_kitti_row("Van", [671, 100, 711, 257.5], 30, score=0)
    )
    detections = read_detections(tmp_path / "results", dataset)
    (scene,) = detections
    obj = scene.objects[0]
    assert (obj.label, obj.score, obj.depth_m, scene.focal_px) == ("car", 0, 30, 700)
    write_detections(order_in_reverse([scene]), tmp_path / "out", detections)
    assert (tmp_path / "out/a.txt").read_text() == (
        "Van 0.00 0 1.5 671.00 100.00 711.00 257.50 1.5 1.6 4.0 0.50 0.50 5.00 1.6 0\n"
    )


def test_yolo_pose_keypoints_are_not_parsed_as_polygon(tmp_path):
    config = write_file(tmp_path / "data.yaml", "val: images\nnames: [person]\nkpt_shape: [2, 3]")
    row = "0 0.5 0.5 0.2 0.4 0.45 0.4 0.99 0.55 0.4 0.98"
    write_file(tmp_path / "labels/a.txt", row)
    file = write_file(tmp_path / "run/a.txt", f"{row} 0.8\n0 0.5 0.5 0.2 0.4 0.7")
    (scene,) = read_detections(file, config, image_size=(100, 100))
    assert (scene.boxes.tolist(), scene.scores.tolist()) == ([[40, 30, 60, 70]] * 2, [0.8, 0.7])


def test_write_detections_rejects_overwriting_input(tmp_path):
    file = write_file(tmp_path / "run/a.txt", YOLO_ROWS)
    lines = write_lines(tmp_path / "s.jsonl", [{"width": 9, "height": 9, "objects": []}])
    for source, out in ((file, file), (file, file.parent), (file.parent,) * 2, (lines, lines)):
        detections = read_detections(source, image_size=None if source == lines else (9, 9))
        with pytest.raises(UsageError, match="would be overwritten"):
            write_detections(detections, out, detections)
    assert file.read_text() == YOLO_ROWS


def test_csv_escapes_formulas(tmp_path):
    labels = ["=1+1", "+a", "-a", "@a", " =a", 'a,"b"\nc']
    scene = Scene.of([[-5, 0, 9, 9]] * 6, labels, width=64, height=48, source="=x.jpg")
    write_detections([scene], tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert [row["label"] for row in rows] == [*(f"'{item}" for item in labels[:5]), labels[5]]
    assert (rows[0]["source"], rows[0]["x1"], rows[0]["score"]) == ("'=x.jpg", "-5.0", "")


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("name", ["out.json", "out.jsonl"])
def test_write_detections_round_trip(tmp_path, name, count):
    scenes = [Scene.of([[0, 0, 9, 9]], ["car"], width=64, height=48)] * count
    write_detections(scenes, tmp_path / name)
    assert [item.to_dict() for item in read_detections(tmp_path / name)] == [
        item.to_dict() for item in scenes
    ]


def test_scene_of_coco_results_has_image_id_before_dropped(tmp_path):
    dataset = write_file(tmp_path / "set.json", make_coco([]))
    results = [{"image_id": 1, "category_id": 1, "bbox": [5, 5, 9, 9]}]
    (scene,) = read_detections(write_file(tmp_path / "r.json", results), dataset)
    keys = list(replace(scene, dropped=(), links=()).to_dict())
    assert keys[-4:] == ["image_id", "dropped", "links", "objects"]
