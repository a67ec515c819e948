"""Where a scene's focal length comes from, and which tolerances need one."""

import csv
import json
from pathlib import Path

import pytest
from helpers import fake_model
from helpers.datasets import CALIBRATION, format_kitti_row, write_file, write_image, write_lines
from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

import nearfar
from nearfar.formats.datasets import read_dataset
from nearfar.ordering.orderer import load_orderer
from nearfar.pipeline import factory

STORED = {"width": 640, "height": 480, "objects": [{"label": "car", "box": [9, 250, 99, 320]}]}


@pytest.fixture(autouse=True)
def predictor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(factory, "load", fake_model.load_predictor)
    return fake_model.load_predictor()


def save_phone_image(name, size):
    """Save an image with two cars, and the tags of an 800×600 camera with 601 px focal length."""
    tags = Image.Exif()
    tags.get_ifd(IFD.Exif).update(
        {Tag.FocalLengthIn35mmFilm: 26, Tag.ExifImageWidth: 800, Tag.ExifImageHeight: 600}
    )
    Image.new("L", size, 2).save(name, exif=tags)
    return name


@pytest.mark.parametrize(
    ("arguments", "focal_px", "source"),
    [
        ("full.jpg", 600.9, "exif"),
        ("full.jpg --tile-size 500", 600.9, "exif"),
        ("full.jpg --focal-px 900", 900, "option"),
        ("half.jpg", None, None),
        ("half.jpg --exif-resized", 300.5, "exif"),
    ],
)
def test_predict_writes_focal_source_to_json_and_csv(run_command, arguments, focal_px, source):
    save_phone_image("full.jpg", (800, 600)), save_phone_image("half.jpg", (400, 300))
    scene = json.loads(run_command("predict", *arguments.split(), "--json", "--out", "o.csv")[1])
    assert (scene["focal_px"], scene["focal_source"]) == (focal_px, source)
    rows = csv.DictReader(Path("o.csv").read_text("utf-8-sig").splitlines())
    assert {row["focal_source"] for row in rows} == {source or ""}


def test_predict_many_applies_exif_resized_to_every_input_type(predictor):
    path = Path(save_phone_image("half.jpg", (400, 300)))
    with Image.open(path) as image:
        scenes = predictor.predict_many([path, path.read_bytes(), image], exif_resized=True)
        assert [scene.focal_px for scene in scenes] == [300.5] * 3


@pytest.mark.parametrize(
    ("calibration", "size", "focal_px"),
    [
        (CALIBRATION, (1224, 370), 700),
        (CALIBRATION, (621, 188), 350),
        (CALIBRATION, (800, 375), None),
        ("P2: 700 0 384 0 0 700 288 0 0 0 1 0", (768, 576), 700),
        ("P2: 700 0 384 0 0 700 288 0 0 0 1 0", (384, 288), None),
        ("fx 900", (768, 576), None),
    ],
    ids=["full", "half", "cropped", "other camera", "other camera, half", "unrelated"],
)
def test_predict_uses_calibration_only_for_its_image_size(predictor, calibration, size, focal_px):
    write_file(Path("calib/0.txt"), calibration)
    scene = predictor.predict(write_image(Path("image_2/0.png"), size))
    assert (scene.focal_px, scene.focal_source) == (focal_px, focal_px and "calibration")


def test_calibration_is_scaled_to_slightly_resized_image(predictor):
    write_file(Path("calib/0.txt"), CALIBRATION)
    scene = predictor.predict(write_image(Path("image_2/0.png"), (1150, 347)))
    assert scene.focal_px == pytest.approx(700 * 1150 / 1242, abs=0.1)


def test_resized_kitti_labels_and_results_scale_the_calibration(run_command):
    write_file(Path("kitti/calib/0.txt"), CALIBRATION)
    write_image(Path("kitti/image_2/0.png"), (621, 188))
    write_file(Path("kitti/label_2/0.txt"), format_kitti_row("Car", [9, 90, 60, 120], 20))
    assert read_dataset("kitti").images[0].scene.focal_px == 350
    scene = json.loads(run_command("order", "kitti/label_2", "--json")[1])
    assert (scene["focal_px"], scene["focal_source"]) == (350, "calibration")


@pytest.mark.parametrize(
    ("stored", "options", "source"),
    [
        ({}, {}, None),
        ({"focal_px": 500}, {}, "scene"),
        ({"focal_px": 500, "focal_source": "exif"}, {}, "exif"),
        ({"focal_px": 500, "focal_source": "exif"}, {"fov_deg": 60}, "option"),
    ],
)
def test_order_reports_focal_source_of_stored_scene(stored, options, source):
    scene = nearfar.order(STORED | stored, **options)
    assert scene.focal_source == scene.to_dict()["focal_source"] == source


@pytest.mark.parametrize("options", [{}, {"camera_height_m": 1.5}])
def test_default_tolerance_is_relative_without_focal_length(predictor, options):
    images = [save_phone_image("full.jpg", (800, 600)), save_phone_image("half.jpg", (400, 300))]
    scenes = predictor.predict_many(images, **options)
    assert [str(scene.same_depth) for scene in scenes] == ["2.5m", "14%"]


@pytest.mark.parametrize(
    "command", ["predict a.jpg", "predict a.jpg --camera-height-m 2", "order in.jsonl"]
)
def test_tolerance_in_meters_needs_focal_length(run_command, command):
    save_phone_image("a.jpg", (400, 300)), write_lines(Path("in.jsonl"), [STORED])
    arguments = (*command.split(), "--same-depth", "2m", "--json")
    status, out, errors = run_command(*arguments)
    assert (status, out) == (2, "")
    assert "--same-depth 2m needs a focal length" in errors
    assert json.loads(run_command(*arguments, "--focal-px", 500)[1])["same_depth"] == "2m"


def test_orderer_rejects_tolerance_in_meters_without_focal_length():
    with pytest.raises(nearfar.UsageError, match="needs a focal length"):
        load_orderer().order_all([nearfar.order(STORED)], same_depth="2m")
