import csv
import json

import numpy as np
import pytest
from helpers.tiny_models import make_blob_image, save_depth_anything
from PIL import Image

import nearfar

FAR, NEAR = [600, 180, 660, 225], [200, 170, 420, 320]


def scene(source, boxes=(FAR, NEAR), **fields):
    scores = (0.01, 0.9)
    objects = [
        {"label": "car", "box": box, "score": score}
        for box, score in zip(boxes, scores, strict=False)
    ]
    return {"source": source, "width": 1242, "height": 375, "objects": objects, **fields}


@pytest.fixture
def run(tmp_path, monkeypatch, run_command):
    """Run `order` in a temporary directory, and return the status, the scenes and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(arguments, *scenes):
        if scenes:
            (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, scenes)))
        status, out, errors = run_command("order", *arguments.split(), "--json")
        return status, list(map(json.loads, out.splitlines())), errors

    return run


def get_column(data, key):
    return [item[key] for item in data["objects"]]


def test_order_keeps_every_object_without_a_threshold(run):
    status, (ordered, empty), _ = run("in.jsonl", scene("a.jpg"), scene("b.jpg", []))
    assert (status, get_column(ordered, "box"), empty["objects"]) == (0, [NEAR, FAR], [])
    assert ordered["relations"][0]["relation"] == "in_front_of"
    _, (ordered, _), _ = run("in.jsonl --threshold 0.5 --no-relations")
    assert get_column(ordered, "box") == [NEAR]
    assert "relations" not in ordered


def test_order_reports_an_invalid_scene_and_continues(run):
    status, scenes_out, errors = run("in.jsonl", scene("a.jpg", [NEAR[::-1]]), scene("b.jpg"))
    assert (status, [item["source"] for item in scenes_out]) == (1, ["b.jpg"])
    assert "a.jpg" in errors
    assert "inverted" in errors


def test_order_preserves_scene_order_across_batches(run):
    scenes = [scene(f"{index}.jpg", [FAR, NEAR][: index % 3]) for index in range(300)]
    _, scenes_out, _ = run("in.jsonl", *scenes)
    assert [item["source"] for item in scenes_out] == [item["source"] for item in scenes]
    assert get_column(scenes_out[299], "order") == pytest.approx(
        nearfar.order(scenes[299]).order, rel=1e-3
    )


def test_order_passes_focal_length_and_sizes_to_the_orderer(run):
    def get_nearest_depth(arguments):
        return run(f"in.jsonl {arguments}", scene("a.jpg"))[1][0]["objects"][0]["depth_m"]

    assert get_nearest_depth("") is None
    # A car 1.5 m high fills 150 px at 7.2 m, and its center is 2 m farther. The toy is a tenth.
    assert get_nearest_depth("--focal-px 721") == pytest.approx(9.2, rel=0.25)
    assert get_nearest_depth("--focal-px 721 --size car=0.15") == pytest.approx(0.92, rel=0.35)


def test_order_round_trips_coco_results(run, tmp_path):
    from pycocotools.coco import COCO

    images = [{"id": 5, "file_name": "a.jpg", "width": 1242, "height": 375}]
    labels = {"images": images, "annotations": [], "categories": [{"id": 3, "name": "car"}]}
    (tmp_path / "set.json").write_text(json.dumps(labels | {"info": {}}))
    boxes = ([600, 180, 60, 45], [200, 170, 220, 150])
    results = [{"image_id": 5, "category_id": 3, "bbox": box, "score": 0.5} for box in boxes]
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert run("results.json --dataset set.json --out ordered.json")[0] == 0
    written = COCO("set.json").loadRes("ordered.json").dataset["annotations"]
    assert [(item["bbox"], item["rank"]) for item in written] == [(boxes[1], 1), (boxes[0], 2)]


def test_order_writes_yolo_input_as_csv_and_as_yolo(run, tmp_path):
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "a.txt").write_text("0 0.5 0.55 0.05 0.1 0.4\n0 0.2 0.7 0.2 0.4 0.8\n")
    run("labels --image-size 1000x500 --out table.csv")
    rows = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert [(row["rank"], float(row["x1"])) for row in rows] == [("1", 100), ("2", 475)]
    run("labels --image-size 1000x500 --out ordered")
    assert np.loadtxt(tmp_path / "ordered" / "a.txt")[:, 5].tolist() == [0.8, 0.4]


@pytest.mark.parametrize(
    "arguments",
    ["results --out set/label_2", "results/a.txt --out set/label_2/a.txt", "results --out results"],
)
def test_order_never_overwrites_dataset_labels(run, tmp_path, arguments):
    row = "Car 0 0 0 200 170 420 320 1.5 1.6 4 0 1.6 9 0\n"
    for directory in (tmp_path / "set/label_2", tmp_path / "results"):
        directory.mkdir(parents=True)
        (directory / "a.txt").write_text(row)
    status, scenes_out, errors = run(f"{arguments} --dataset set")
    assert (status, scenes_out) == (2, [])
    assert "would be overwritten" in errors
    assert [file.read_text() for file in tmp_path.rglob("a.txt")] == [row, row]


def test_order_never_overwrites_an_unused_dataset(run, tmp_path):
    images = [{"id": 5, "file_name": "a.jpg", "width": 1242, "height": 375}]
    labels = json.dumps({"images": images, "annotations": [], "categories": []})
    (tmp_path / "set.json").write_text(labels)
    assert run("in.jsonl --dataset set.json --out set.json", scene("a.jpg"))[0] == 2
    assert (tmp_path / "set.json").read_text() == labels


def test_order_logs_options_without_effect(run, tmp_path):
    _, _, errors = run("in.jsonl --size Automobile=1.4 --size palet=0.15", scene("a.jpg"))
    assert errors == "note: --size palet was not used: no object has that label\n"
    (tmp_path / "a.txt").write_text("0 0.2 0.7 0.2 0.4\n")
    assert "only numbers" in run("a.txt --image-size 1000x500")[2]
    (tmp_path / "classes.txt").write_text("car\n")
    assert run("a.txt --image-size 1000x500")[2] == ""
    (tmp_path / "empty.jsonl").touch()
    assert run("empty.jsonl") == (0, [], "note: the input holds no scene\n")


def test_order_rejects_an_image_and_suggests_predict(run):
    make_blob_image(64, 64).save("a.jpg")
    status, _, errors = run("a.jpg")
    assert status == 2
    assert "nearfar predict" in errors


def test_order_finds_depth_maps_by_image_and_by_frame(run, tmp_path):
    millimeters = np.full((375, 1242), 7000, np.uint16)
    millimeters[:, 500:] = 1500
    (tmp_path / "maps").mkdir()
    for name in ("a", "drive_0003"):
        Image.fromarray(millimeters).save(tmp_path / "maps" / f"{name}.png")
    np.save(tmp_path / "maps" / "small.npy", millimeters[::2, ::3])
    scenes = [scene(name) for name in ("x/a.jpg", "y/a.jpg", "small.jpg", "absent.jpg")]
    arguments = "in.jsonl --depth-maps maps --depth-kind metres --depth-scale 1000"
    status, scenes_out, errors = run(arguments, *scenes, scene("drive.mp4", frame=3))
    assert status == 1
    assert [(get_column(item, "id"), get_column(item, "depth_m")) for item in scenes_out] == [
        ([0, 1], [1.5, 7])
    ] * 2
    assert "y/a.jpg: maps/a.png was the depth map of x/a.jpg" in errors
    assert "small.jpg: the image is 1242×375, but its depth map is 414×188" in errors
    assert "absent.jpg: maps has no depth map" in errors


def test_order_accepts_meters_as_depth_kind(run):
    np.save("a.npy", np.full((375, 1242), 7000))
    arguments = "in.jsonl --depth-maps a.npy --depth-kind meters"
    assert "--depth-scale" in run(arguments, scene("a.jpg"))[2]
    assert get_column(run(f"{arguments} --depth-scale 1000")[1][0], "depth_m") == [7, 7]


def test_order_depth_model_reads_the_images_of_the_scenes(run, tmp_path):
    save_depth_anything(tmp_path / "depth", "metric")
    make_blob_image(1242, 375).save(tmp_path / "a.jpg")
    status, scenes_out, errors = run("in.jsonl --depth-model depth", scene("a.jpg"), scene("b.jpg"))
    assert (status, len(scenes_out)) == (1, 1)
    assert all(0 < meters <= 80 for meters in get_column(scenes_out[0], "depth_m"))
    assert "b.jpg: a depth model needs the image" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out in.jsonl", "would be overwritten"),
        ("--out table.xlsx", ".jsonl, .json or .csv"),
        ("--images nowhere", "no such image directory"),
        ("--image-size 640x480", "is for text files"),
        ("--size car", "pallet=0.15"),
        ("--image-size 640", "1920x1080"),
        ("--same-depth 3", "needs a unit"),
        ("--camera-height-m 0", "positive"),
        ("--depth-maps .", "say what the depth maps hold"),
        ("--device cuda", "--depth-model"),
    ],
)
def test_order_rejects_invalid_arguments(run, arguments, message):
    status, scenes_out, errors = run(f"in.jsonl {arguments}", scene("a.jpg"))
    assert (status, scenes_out) == (2, [])
    assert message in errors
