import pytest
from helpers.datasets import format_kitti_row, write_file, write_kitti

from nearfar.core.errors import InputError, UsageError
from nearfar.formats.datasets import read_dataset

BOX = [10, 20, 110, 80.5]
CAR = format_kitti_row("Car", BOX, 12.5)


def test_kitti_maps_classes_and_reads_depth_and_focal_length(tmp_path):
    names = ["Car", "Van", "Pedestrian", "Person_sitting", "Cyclist", "Truck", "Tram"]
    text = "".join(format_kitti_row(name, BOX, z) for z, name in enumerate(names, 5))
    text += format_kitti_row("Misc", [0, 0, 5, 5], 9) + format_kitti_row(
        "DontCare", [1, 1, 9, 9], -1000
    )
    write_file(tmp_path / "drives.csv", "id,drive\n7,north\n")
    dataset = read_dataset(write_kitti(tmp_path, {"000007": text}, size=(1224, 370)))
    (labels,) = dataset.images
    scene = labels.scene
    assert " ".join(scene.labels) == "car car person person cyclist truck train"
    assert set(dataset.classes) == set(scene.labels)
    assert scene.depth_m.tolist() == [5, 6, 7, 8, 9, 10, 11]
    assert scene.boxes[0].tolist() == BOX
    assert (scene.width, scene.height, scene.focal_px, labels.group) == (1224, 370, 700, "north")
    assert labels.ignored.boxes.tolist() == [[0, 0, 5, 5], [1, 1, 9, 9]]


@pytest.mark.parametrize(
    "text",
    [
        format_kitti_row("Car", BOX, 12.5, score=0),
        "\ufeff" + CAR.replace("\n", "\r\n\r\n"),
        CAR.replace(" ", "\t"),
        CAR.strip().replace(" ", ","),
        CAR.upper(),
    ],
)
def test_kitti_accepts_text_variants(tmp_path, text):
    (obj,) = read_dataset(write_kitti(tmp_path, {"a": text}, None)).images[0].scene.objects
    assert (obj.label, obj.box, obj.depth_m, obj.score) == ("car", BOX, 12.5, None)


def test_kitti_drives_ignore_leading_zeros_and_empty_cells(tmp_path):
    write_kitti(tmp_path, dict.fromkeys(["0000000000", "7", "a", "b"], CAR), None)
    write_file(tmp_path / "drives.csv", "id,drive\n0,north\n7,east\na,south\nb,\n")
    groups = [labels.group for labels in read_dataset(tmp_path).images]
    assert groups == ["north", "east", "south", None]


def test_kitti_selects_splits_from_image_sets(tmp_path):
    write_kitti(tmp_path, dict.fromkeys("abc", CAR), None)

    def read_ids(split, path=tmp_path):
        return "".join(labels.image_id for labels in read_dataset(path, split).images)

    assert read_ids(None) == read_ids("train") == "abc"
    with pytest.raises(UsageError, match="no split 'val'"):
        read_ids("val")
    write_file(tmp_path / "ImageSets" / "train.txt", "a\nb\n")
    write_file(tmp_path / "ImageSets" / "val.txt", "c\n")
    assert (read_ids(None), read_ids("train"), read_ids(None, tmp_path / "training")) == (
        "c",
        "ab",
        "c",
    )
    with pytest.raises(UsageError, match="did you mean 'train'"):
        read_ids("trian")
    write_file(tmp_path / "ImageSets" / "val.txt", "c\nd\n")
    with pytest.raises(InputError, match=r"val.txt, line 2: .* has no d.txt"):
        read_ids("val")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("Car 1 2 3", "15 or 16 fields, not 4"),
        (format_kitti_row("Car", BOX, "nan"), "'nan' is not a finite number"),
        (format_kitti_row("Car", [9, 0, 1, 5], 3), "inverted"),
    ],
)
def test_kitti_error_names_line_and_cause(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"a.txt, line 2: .*{cause}"):
        read_dataset(write_kitti(tmp_path, {"a": CAR + row}, None))


def test_kitti_2d_export_has_no_depth_and_keeps_extra_classes(tmp_path):
    dataset = read_dataset(write_kitti(tmp_path, {"a": "Bicycle 0 0 0 1 2 30 40" + " 0" * 7}, None))
    assert dataset.images[0].scene.depth_m is None
    assert not dataset.is_ignored_class("bicycle")
    assert dataset.is_ignored_class("motorcycle")


def test_kitti_same_depth_fraction_matches_paper(shared_data):
    samples = read_dataset(shared_data / "kitti").images
    relations = [relation for labels in samples for relation in labels.get_true_pairs()[:, 2]]
    assert len(samples) == 1038
    assert relations.count(0) / len(relations) == pytest.approx(0.106, abs=0.015)
