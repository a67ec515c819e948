"""Datasets as annotation tools export them. Each has one image with one car."""

import json

import numpy as np
import pytest
from helpers.datasets import make_coco, write_file, write_image, write_lines

from nearfar.core.errors import InputError, UsageError
from nearfar.formats.datasets import read_dataset

BOX = [80, 30, 120, 70]
ROW = "0 0.5 0.5 0.2 0.4\n"
IMAGE = None
CVAT_BOX = 'xtl="80" ytl="30" xbr="120" ybr="70"'
VOC = (
    "<annotation><object><name>car</name><bndbox><xmin>80</xmin><ymin>30</ymin><xmax>120</xmax>"
    "<ymax>70</ymax></bndbox></object></annotation>"
)


def make_labelme(*shapes):
    keys = ("label", "shape_type", "points", "group_id")
    shapes = [dict(zip(keys, shape, strict=False)) for shape in shapes]
    return {"shapes": shapes, "imagePath": "a.jpg", "imageWidth": 200, "imageHeight": 100}


def make_cvat(shapes, attributes='name="a.jpg"'):
    return (
        f'<annotations><image {attributes} width="200" height="100">{shapes}</image></annotations>'
    )


def make_cvat_video(tracks, task="<size>4</size>"):
    size = "<original_size><width>200</width><height>100</height></original_size>"
    return f"<annotations><meta><task>{task}{size}</task></meta>{tracks}</annotations>"


def write_files(root, files):
    for name, content in files.items():
        write_image(root / name, (200, 100)) if content is IMAGE else write_file(
            root / name, content
        )
    return root


def read_boxes(root, files):
    return [sample.scene.boxes.tolist() for sample in read_dataset(write_files(root, files)).images]


LABELME = make_labelme(("car", "rectangle", [[120, 70], [80, 30]]))
COCO = make_coco([("a", 3, [80, 30, 40, 40], {})], images=["a"])
EXPORTS = {
    "CVAT Ultralytics": {
        "data.yaml": "names: {0: car}\npath: .\ntrain: train.txt",
        "train.txt": "data/images/train/a.jpg",
        "images/train/a.jpg": IMAGE,
        "labels/train/a.txt": ROW,
    },
    "CVAT Darknet": {
        "obj.data": "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/",
        "obj.names": "car",
        "train.txt": "data/obj_train_data/a.jpg",
        "obj_train_data/a.jpg": IMAGE,
        "obj_train_data/a.txt": ROW,
    },
    "supervision": {"data.yaml": "names: [car]\nnc: 1", "images/a.jpg": IMAGE, "labels/a.txt": ROW},
    "Label Studio YOLO": {
        "classes.txt": "car",
        "notes.json": {"categories": [{"id": 0, "name": "car"}]},
        "images/a.jpg": IMAGE,
        "labels/a.txt": ROW,
    },
    "labelImg": {"classes.txt": "car", "a.jpg": IMAGE, "a.txt": ROW},
    "Roboflow YOLO": {
        "data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [car]",
        "valid/images/a.jpg": IMAGE,
        "valid/labels/a.txt": ROW,
    },
    "Roboflow Darknet": {"valid/_darknet.labels": "car", "valid/a.jpg": IMAGE, "valid/a.txt": ROW},
    "Roboflow COCO": {
        "train/_annotations.coco.json": make_coco([]),
        "valid/_annotations.coco.json": COCO,
    },
    "labelme": {"a.json": LABELME, "a.jpg": IMAGE},
    "CVAT XML": {"annotations.xml": make_cvat(f'<box label="car" {CVAT_BOX}/>')},
    "CVAT without images, with a named subset": {
        "data.yaml": "Validation: Validation.txt\nnames: {0: car}\npath: .",
        "Validation.txt": "data/images/Validation/a.png",
        "labels/Validation/a.txt": ROW,
    },
    "CVAT Darknet without images": {
        "obj.data": "names = obj.names\ntrain = train.txt",
        "obj.names": "car",
        "train.txt": "obj_train_data/a.jpg",
        "obj_train_data/a.txt": ROW,
    },
    "Label Studio YOLO without images": {"classes.txt": "car", "labels/a.txt": ROW},
    "Label Studio YOLO upload": {"classes.txt": "car", "labels/ab12cd34-a.txt": ROW},
    "Label Studio COCO": {"result.json": COCO, "images/a.jpg": IMAGE},
    "CVAT COCO": {"annotations/instances_default.json": COCO},
    "supervision with an annotations directory": {
        "data.yaml": "names: [car]",
        "images/a.jpg": IMAGE,
        "annotations/a.txt": ROW,
    },
    "labelme in nested directories": {"day/1/a.json": LABELME, "day/1/a.jpg": IMAGE},
    "CVAT project": {
        "annotations.xml": make_cvat(
            f'<box label="car" {CVAT_BOX}/>', 'name="a.jpg" subset="Test"'
        ),
        "images/Test/a.jpg": IMAGE,
    },
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_scores_full_ap_against_its_own_box(tmp_path, run_command, name):
    objects = [{"label": "car", "score": 0.9, "box": BOX}]
    scene = {"source": "a.jpg", "width": 200, "height": 100, "objects": objects}
    predictions = write_lines(tmp_path / "scenes.jsonl", [scene])
    root = write_files(tmp_path / "set", EXPORTS[name])
    status, output, error = run_command("eval", root, "--predictions", predictions, "--json")
    assert not status, error
    assert json.loads(output)["ap"] == pytest.approx(1)


def test_directory_with_two_formats_needs_dataset_format(tmp_path):
    root = write_files(tmp_path, {"a.json": LABELME, "a.xml": VOC, "a.jpg": IMAGE})
    with pytest.raises(InputError, match=r"dataset_format='voc'`.*dataset_format='labelme'`"):
        read_dataset(root)
    for name in ("voc", "labelme"):
        assert read_dataset(root, dataset_format=name).format == name
    with pytest.raises(UsageError, match="not a directory in the kitti format"):
        read_dataset(root, dataset_format="kitti")


def test_missing_validation_directory_is_not_replaced_by_training_split(tmp_path):
    config = "train: ../train/images\nval: ../valid/images\nnames: [car]"
    write_files(tmp_path, {"data.yaml": config, "train/labels/a.txt": ROW})
    with pytest.raises(UsageError, match="pass another `split`"):
        read_dataset(tmp_path)
    assert len(read_dataset(tmp_path, "train").images) == 1


def test_labelme_reads_shapes_groups_and_ignore_regions(tmp_path, caplog):
    content = make_labelme(
        ("ball", "circle", [[50, 50], [53, 54]]),
        ("car", "polygon", [[80, 30], [90, 30], [90, 50]], 0),
        ("car", "polygon", [[100, 60], [120, 70], [110, 50]], 0),
        ("lane", "line", [[0, 0], [9, 9]]),
        ("__ignore__", "rectangle", [[0, 0], [9, 9]]),
    )
    (sample,) = read_dataset(write_file(tmp_path / "a.json", content)).images
    assert sample.scene.boxes.tolist() == [[45, 45, 55, 55], BOX]
    assert sample.ignored.boxes.tolist() == [[0, 0, 9, 9]]
    assert "1 shapes 'line' are skipped" in caplog.text


def test_labelme_error_names_file_and_shape(tmp_path):
    with pytest.raises(InputError, match=r"a\.json, shape 1: 'x' is not a number"):
        read_boxes(tmp_path, {"a.json": make_labelme(("car", "polygon", [[1, 2], ["x", 4]]))})


def test_cvat_reads_each_shape_as_enclosing_box(tmp_path):
    shapes = (
        '<box label="car" xtl="60" ytl="40" xbr="140" ybr="60" rotation="90"/>'
        '<ellipse label="car" cx="50" cy="50" rx="10" ry="10" rotation="45"/>'
        '<polygon label="car" points="80,30;120,40;100,70"/>'
        '<mask label="car" rle="0, 6" left="5" top="6" width="2" height="3"/>'
        '<tag label="day"/><polyline label="lane" points="0,0;9,9"/>'
    )
    assert read_boxes(tmp_path, {"annotations.xml": make_cvat(shapes)}) == [
        [[90, 10, 110, 90], [40, 40, 60, 60], BOX, [5, 6, 7, 9]]
    ]


def test_cvat_tracks_are_interpolated_and_match_video_frames(tmp_path, run_command):
    tracks = (
        f'<track id="4" label="car"><box frame="0" {CVAT_BOX}/>'
        '<box frame="2" xtl="100" ytl="30" xbr="140" ybr="70" outside="1"/></track>'
    )
    expected = [[BOX], [[90, 30, 130, 70]], [], []]
    assert read_boxes(tmp_path, {"annotations.xml": make_cvat_video(tracks)}) == expected
    video = {"source": "clip.mp4", "width": 200, "height": 100}
    scenes = [
        video | {"frame": frame, "objects": [{"label": "car", "box": box} for box in boxes]}
        for frame, boxes in enumerate(expected)
    ]
    predictions = write_lines(tmp_path / "scenes.jsonl", scenes)
    status, output, _ = run_command("eval", tmp_path, "--predictions", predictions, "--json")
    assert not status and json.loads(output)["ap"] == pytest.approx(1)


def test_label_studio_minimal_export_gives_boxes_and_note(tmp_path, caplog):
    size = {"original_width": 200, "original_height": 100}
    shape = {"x": 40, "y": 30, "width": 20, "height": 40, "rectanglelabels": ["car"]} | size
    entries = [
        {"id": 1, "image": "/data/upload/1/a.jpg", "annotator": 1, "label": [shape]},
        {"id": 2, "image": "/data/upload/1/background.jpg", "annotator": 1},
        {"id": 3, "image": "/data/upload/1/unannotated.jpg"},
    ]
    car, background = read_dataset(write_file(tmp_path / "min.json", entries)).images
    np.testing.assert_allclose(car.scene.boxes, [BOX])
    assert len(background.scene) == 0 and "JSON-MIN export drops relations" in caplog.text
