"""Variants of dataset files that other operating systems, spreadsheets and tools produce."""

import json
import unicodedata

import pillow_heif
import pytest
from helpers.datasets import (
    CALIBRATION,
    format_kitti_row,
    make_coco,
    write_file,
    write_image,
    write_kitti,
    write_yolo,
)
from PIL import Image

from nearfar.core.errors import InputError
from nearfar.formats.datasets import read_dataset
from nearfar.formats.detections.reader import read_detections
from nearfar.formats.media.images import read_image_size
from nearfar.formats.tables import read_columns
from nearfar.metrics.detection import score_detection

ROW = "0 0.5 0.5 0.2 0.4\n"
BOX = [80, 30, 120, 70]


def read_boxes(path, **options):
    return [labels.scene.boxes.tolist() for labels in read_dataset(path, **options).images]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + ROW.replace("\n", "\r\n\r\n"),
        "\r" + ROW.replace("\n", "\r"),
        ROW.replace(" ", "\t"),
        ROW.replace(" ", ","),
        ROW.replace(" ", ", "),
        ROW.replace(".", ","),
        ROW.replace(".", ",").replace(" ", ";") + ";;;;\n",
        ROW.replace(".", ",").replace(" ", "; "),
        "# class x y width height\n0.0 5e-1 .5 0.2 0.4",
    ],
)
def test_yolo_accepts_delimiter_and_newline_variants(tmp_path, text):
    assert read_boxes(write_yolo(tmp_path, {"a": text})) == [[BOX]]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["data.yaml", "set.json", "labels/val/a.txt"])
def test_non_utf8_file_is_read_or_reported(tmp_path, name, encoding):
    config = write_file(write_yolo(tmp_path, {"a": "# é\n" + ROW}), "val: images/val\nnames: [é]")
    coco = write_file(tmp_path / "set.json", json.dumps(make_coco([])).replace("car", "é"))
    (tmp_path / name).write_text((tmp_path / name).read_text("utf-8"), encoding)
    if (name, encoding) == ("data.yaml", "utf-16"):
        assert read_dataset(config).classes == ("é",)
    else:
        with pytest.raises(ValueError, match=f"{name} is not UTF-8 text"):
            read_dataset(coco if name == "set.json" else config)


def test_label_suffix_may_be_upper_case(tmp_path):
    config = write_yolo(tmp_path, {"a": ROW, "b": None})
    write_file(tmp_path / "labels/val/b.TXT", ROW)
    assert read_boxes(config) == [[BOX], [BOX]]
    write_file(tmp_path / "kitti/label_2/a.TXT", format_kitti_row("Car", BOX, 9))
    write_file(tmp_path / "kitti/calib/a.TXT", CALIBRATION)
    assert read_dataset(tmp_path / "kitti").images[0].scene.focal_px == 700


def test_image_listing_skips_system_files_and_follows_links(tmp_path):
    config = write_yolo(tmp_path, {"a": ROW})
    for name in ("._a.jpg", "a.nearfar.jpg", "@eaDir/a.jpg/THUMB.jpg", "__MACOSX/a.jpg"):
        write_image(tmp_path / "images/val" / name, (8, 8))
    write_file(tmp_path / "images/val/Thumbs.db", "")
    write_image(tmp_path / "disk/b.jpg", (200, 100))
    write_file(tmp_path / "labels/val/more/b.txt", ROW)
    (tmp_path / "images/val/more").symlink_to(tmp_path / "disk")
    (tmp_path / "disk/back").symlink_to(tmp_path / "images/val")
    assert read_boxes(config) == [[BOX], [BOX]]


def test_split_file_allows_spaces_and_extra_columns(tmp_path):
    names = ["Straße 1", "b", "c"]
    write_kitti(tmp_path, dict.fromkeys([*names, "Straße"], ""), None)
    write_file(tmp_path / "ImageSets/val.txt", "Straße 1\r\nb -1\r\n\r\nimage_2\\c.png\r\n")
    assert [labels.image_id for labels in read_dataset(tmp_path).images] == names


def test_image_lookup_ignores_case_and_unicode_normalization(tmp_path):
    content = make_coco([])
    content["images"][0]["file_name"] = "C:\\photos\\Café 1.JPG"
    image = write_image(tmp_path / unicodedata.normalize("NFD", "café 1.jpg"), (200, 100))
    assert read_dataset(write_file(tmp_path / "set.json", content)).images[0].image.samefile(image)


def test_image_lookup_disambiguates_by_directory_or_returns_none(tmp_path):
    expected, _ = (
        write_image(tmp_path / f"far/{name}/1.jpg", (200, 100)) for name in ("val", "zoo")
    )
    config = write_yolo(tmp_path / "set", {"1": ROW}, size=None)
    assert read_dataset(config, images=tmp_path / "far").images[0].image == expected
    coco = write_file(tmp_path / "set.json", make_coco([]))
    assert read_dataset(coco, images=tmp_path / "far").images[0].image is None
    shallowest = write_image(tmp_path / "far/1.jpg", (200, 100))
    assert read_dataset(coco, images=tmp_path / "far").images[0].image == shallowest


def test_image_size_applies_heic_orientation(tmp_path):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 32)).save(tmp_path / "a.heic", exif=exif.tobytes())
    assert read_image_size(tmp_path / "a.heic") == (32, 64)


def test_minimal_coco_file_with_string_ids_is_scored(tmp_path):
    dataset = read_dataset(
        write_file(tmp_path / "set.json", make_coco([("07", 1, BOX, {})], ["07"]))
    )
    results = [{"image_id": "07", "category_id": 1, "bbox": BOX, "score": 0.5}]
    (scene,) = read_detections(write_file(tmp_path / "results.json", results), dataset)
    assert scene.extras["image_id"] == dataset.images[0].image_id == "07"
    assert score_detection([(dataset.images[0], scene)], dataset.classes)["ap"] == 1


def test_coco_accepts_missing_annotations_and_zero_padded_results(tmp_path):
    content = make_coco([])
    del content["annotations"]
    results = [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 0, 0], "score": 0}]
    detections = read_detections(
        write_file(tmp_path / "r.json", results), write_file(tmp_path / "s.json", content)
    )
    assert next(detections).boxes.tolist() == [[0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"categories": [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]}, "both have the id 1"),
        ({"images": [{"id": 10**25 + 1}]}, "too long"),
    ],
)
def test_coco_rejects_duplicate_and_overlong_ids(tmp_path, overrides, cause):
    with pytest.raises(InputError, match=cause):
        read_dataset(write_file(tmp_path / "set.json", make_coco([]) | overrides))


def test_citypersons_accepts_flags_as_strings(tmp_path):
    content = make_coco([(1, 1, BOX, {"ignore": flag, "iscrowd": "0"}) for flag in "01"])
    content["images"][0]["im_name"] = "a.png"
    (labels,) = read_dataset(write_file(tmp_path / "val_gt.json", content)).images
    assert (len(labels.scene), len(labels.ignored)) == (1, 1)


def test_vrd_accepts_spreadsheet_export(tmp_path):
    names = write_file(tmp_path / "class-descriptions.CSV", "Name;Id\nCar;/m/1\n")
    objects = "image_id;object_id;entity;xmin;xmax;ymin;ymax\na;7;/m/1;0;0,5;0;1\na;8;/m/1;0;1;0;1"
    write_file(tmp_path / "within_image_objects_test.csv", objects)
    pairs = "image_id_1,object_id_1,object_id_2,distance\na,8.0,7.0,3.0"
    write_file(tmp_path / "within_image_vrd_test.csv", pairs)
    (labels,) = read_dataset(tmp_path, "test").images
    assert (labels.scene.labels[0], labels.scene.boxes[0, 2]) == ("car", 512)
    assert labels.pairs.tolist() == [[1, 0, 0]]
    write_file(names, "/m/2,Dog\n")
    with pytest.raises(InputError, match="line 2: entity /m/1 has no class name"):
        read_dataset(tmp_path, "test")


def test_read_columns_skips_title_with_other_delimiter(tmp_path):
    text = 'Drives, north\nMade in May, 2024\n\n"Drive";"ID"\n"a;\nb";1\n;\n'
    rows = read_columns(write_file(tmp_path / "drives.csv", text), ("id", "drive"))
    assert [fields for _, fields in rows] == [["1", "a;\nb"]]
