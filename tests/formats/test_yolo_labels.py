import pytest
from helpers.datasets import write_file, write_image, write_yolo

from nearfar.core.errors import InputError
from nearfar.formats.datasets import read_dataset

ROW = "0 0.5 0.5 0.2 0.4\n"
BOX = [80, 30, 120, 70]


def read_boxes(config):
    return [labels.scene.boxes.tolist() for labels in read_dataset(config).images]


def test_yolo_reads_boxes_and_polygons_and_drops_duplicates(tmp_path):
    text = ROW + "1 0.1 0.2 0.3 0.1 0.2 0.5\n1 0.9 0.5 0.206 1.003\n" + ROW
    assert read_boxes(write_yolo(tmp_path, {"a": text})) == [
        [BOX, [20, 10, 60, 50], [159.4, 0, 200, 100]]
    ]


def test_yolo_treats_empty_or_missing_label_file_as_background(tmp_path):
    assert read_boxes(write_yolo(tmp_path, {"a": ROW, "b": "", "c": None})) == [[BOX], [], []]


def test_yolo_rejects_dataset_without_label_files(tmp_path):
    with pytest.raises(InputError, match="has no label file"):
        read_dataset(write_yolo(tmp_path, {"a": None}))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 100 50 40 40", "looks like pixels"),
        ("2 0.5 0.5 0.1 0.1", "class 2 is not one of the 2"),
        ("0 0.5 0.5 0.1", "at least four numbers"),
        ("0 0.5 0.5 -0.1 0.1", "inverted"),
        ("0 0.5 half 0.1 0.1", "'half' is not a number"),
        ("0 0,5 0,5 0,1 1,000", "decimals or thousands"),
    ],
)
def test_yolo_error_names_line_and_cause(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"a.txt, line 2: .*{cause}"):
        read_dataset(write_yolo(tmp_path, {"a": ROW + row}))


@pytest.mark.parametrize(
    "config",
    [
        "train: ../train/images\nval: ../valid/images\nnc: 1\nnames: ['door']",
        "path: /on/another/machine\nval: valid/images\nnames: {0: door}",
        "path: valid\nval: [images]\nnames: {'0': door}",
        "val: valid\\images\nnames: [door]",
        "val: list.txt\nnames: [door]",
    ],
)
def test_yolo_resolves_paths_like_ultralytics(tmp_path, config):
    write_image(tmp_path / "set/valid/images/a.rf.1.JPG", (200, 100))
    write_file(tmp_path / "set/valid/labels/a.rf.1.txt", ROW)
    write_file(tmp_path / "set/list.txt", "./valid/images/a.rf.1.JPG\r\n")
    assert (
        read_boxes(write_file(tmp_path / "set/data.yaml", config))
        == read_boxes(tmp_path / "set")
        == [[BOX]]
    )


@pytest.mark.parametrize("key", ["valid", "validation"])
def test_yolo_accepts_validation_split_aliases(tmp_path, key):
    config = write_file(
        write_yolo(tmp_path, {"a": ROW}), f"train: none\n{key}: images/val\nnames: [door]"
    )
    assert read_dataset(config, "val").images[0].scene.boxes.tolist() == [BOX]


def test_yolo_scales_boxes_to_upright_image(tmp_path):
    config = write_yolo(tmp_path, {"a": ROW})
    write_image(tmp_path / "images/val/a.jpg", (100, 200), orientation=6)
    assert read_boxes(config) == [[BOX]]


def test_yolo_reads_boxes_of_pose_dataset(tmp_path):
    config = write_yolo(tmp_path, {"a": ROW.strip() + " 0.5 0.5 2 0.4 0.4 2"})
    assert read_boxes(write_file(config, config.read_text() + "kpt_shape: [2, 3]")) == [[BOX]]
    with pytest.raises(InputError, match=r"line 1: .* kpt_shape"):
        read_boxes(write_file(config, config.read_text().replace("[2, 3]", "[17, 3]")))


def test_yolo_reads_labels_next_to_images_and_tolerates_broken_image_link(tmp_path):
    config = write_yolo(tmp_path, {"a": None})
    write_file(tmp_path / "images/val/a.txt", ROW)
    write_file(tmp_path / "labels/val/b.txt", ROW)
    (tmp_path / "images/val/b.jpg").symlink_to("b.jpg")
    adjacent, broken = read_dataset(config).images
    assert adjacent.scene.boxes.tolist() == [BOX]
    assert (broken.image, broken.has_size, broken.scene.labels.tolist()) == (None, False, ["door"])
