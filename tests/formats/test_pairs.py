"""Pairs from a CSV beside a dataset, and the detection of contradictory pairs."""

import itertools
import json

import numpy as np
import pytest
from PIL import Image

from nearfar import InputError, UsageError
from nearfar.core.annotations import Annotations
from nearfar.core.scene import Scene
from nearfar.formats.datasets import read_dataset
from nearfar.formats.datasets.pair_consistency import add_consistent_pairs

HEADER = "image,subject,object,relation\n"


def write_coco(directory, rows, depths=(None,) * 4):
    annotations = [
        {"id": 11 + index, "image_id": 1, "category_id": 1, "bbox": [10 * index, 5, 8, 8]}
        | {"iscrowd": int(index == 0), "depth_m": depth}
        for index, depth in enumerate(depths)
    ]
    images = [{"id": 1, "file_name": "007.jpg", "width": 64, "height": 48}]
    categories = [{"id": 1, "name": "crate"}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "labels.json").write_text(json.dumps(content))
    (directory / "pairs.csv").write_bytes(rows.encode())
    return directory / "labels.json"


def read_pairs(path, split=None):
    """Return each pair as the left edges of its two boxes and its relation."""
    (labels,) = read_dataset(path, split).images
    left = labels.scene.boxes[:, 0].round().tolist()
    return [(left[a], left[b], relation) for a, b, relation in labels.get_true_pairs().tolist()]


@pytest.mark.parametrize(
    "rows",
    [
        HEADER + "007.jpg,12,14,in_front_of\n007.jpg,13,14,same_depth\n",
        HEADER + "007,14,12,behind\n007,12,14,nearer than\nphotos\\007.JPG,14,13,level\n",
        "\ufeffMarks\r\n\r\nRelation;Image;Subject;Object\r\nIn front of;7;12.0;14\r\nSame;7;13;14",
        "Pairs, image, 2026\nimage;subject;object;relation\n7;12;14;nearer\n7;13;14;same\n",
    ],
)
def test_csv_uses_coco_annotation_ids(tmp_path, rows):
    assert read_pairs(write_coco(tmp_path, rows)) == [(10, 30, -1), (20, 30, 0)]


def test_csv_uses_label_file_row_numbers(tmp_path):
    (tmp_path / "label_2").mkdir()
    rows = [("Misc", 10), ("Car", 20), ("Car", 30)]
    kitti = "".join(f"{name} 0 0 0 {x} 5 {x + 8} 40 0 0 0 0 0 0 0\n" for name, x in rows)
    (tmp_path / "label_2" / "a.txt").write_text(kitti)
    (tmp_path / "pairs.csv").write_text(HEADER + "a,2,3,behind\n")
    assert read_pairs(tmp_path) == [(20, 30, 1)]

    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "a.txt").write_text("0 .1 .5 .2 .2\n0 0,1 .5 .2 .2\n0 .6 .5 .2 .2\n")
    (tmp_path / "data.yaml").write_text("{val: images, names: [crate]}")
    (tmp_path / "data.pairs.csv").write_text(HEADER + "a,1,3,behind\n")
    assert read_dataset(tmp_path / "data.yaml").images[0].pairs.tolist() == [[0, 1, 1]]


def write_yolo_with_shared_names(directory, rows):
    for split in ("train", "val"):
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / split).mkdir(parents=True)
        for name in ("Yard", split):
            Image.new("RGB", (64, 48)).save(directory / "images" / split / f"{name}.png")
            boxes = "".join(f"0 .{x} .5 .1 .1\n" for x in (2, 5, 8))
            (directory / "labels" / split / f"{name}.txt").write_text(boxes)
    splits = "train: images/train, val: images/val, test: images/missing"
    (directory / "data.yaml").write_text(f"{{{splits}, names: [crate]}}")
    (directory / "data.pairs.csv").write_text(HEADER + rows)
    return directory


@pytest.mark.parametrize("template", ["images/{}/Yard.png", "{}/Yard", "{}\\YARD.PNG"])
def test_csv_row_is_assigned_to_split_of_its_directory(tmp_path, template):
    rows = f"{template.format('train')},1,2,behind\n{template.format('val')},2,3,nearer\n"
    directory = write_yolo_with_shared_names(tmp_path, rows)
    for split, pair in (("train", [0, 1, 1]), ("val", [1, 2, -1])):
        assert [sample.pairs.tolist() for sample in read_dataset(directory, split).images] == [
            [pair],
            [],
        ]


def test_csv_rejects_ambiguous_image_name(tmp_path):
    with pytest.raises(InputError, match="line 2: several images are named 'Yard"):
        read_dataset(write_yolo_with_shared_names(tmp_path, "Yard.png,1,2,behind"), "train")


def test_csv_skips_row_for_other_coco_directory(tmp_path):
    path = write_coco(tmp_path, HEADER + "train/007.jpg,12,13,behind\nval/007.jpg,13,14,behind\n")
    path.write_text(path.read_text().replace("007.jpg", "val/007.jpg"))
    assert read_pairs(path) == [(20, 30, 1)]


@pytest.mark.parametrize(
    ("rows", "depths", "kept_count"),
    [
        ("007,12,13,level", (1, 8, 52, None), 0),
        ("007,12,13,level", (1, 48, 52, None), 1),
        ("007,12,13,level", (1, 1, 3, None), 1),
        ("007,13,14,nearer\n007,14,12,nearer", (1, 8, 52, None), 0),
        ("007,12,14,nearer\n007,14,13,nearer", (1, 8, 52, None), 2),
        ("007,13,14,nearer\n007,14,12,nearer", (1, 8, 52, None, 20), 0),
    ],
)
def test_pairs_must_agree_with_labeled_depths(tmp_path, caplog, rows, depths, kept_count):
    assert (
        len(read_dataset(write_coco(tmp_path, HEADER + rows, depths)).images[0].pairs) == kept_count
    )
    assert ("the labelled depths" in caplog.text) == (not kept_count)


def test_pair_overrides_tolerance_but_not_depth_order(tmp_path, caplog):
    rows = HEADER + "007,12,13,in_front_of\n007,14,12,in_front_of\n"
    assert read_pairs(write_coco(tmp_path, rows, (1, 5, 6, 20))) == [
        (10, 20, -1),
        (10, 30, -1),
        (20, 30, -1),
    ]
    assert "they contradict the labelled depths: crate 12 is behind crate 14" in caplog.text


def test_cycle_is_logged_and_dropped(tmp_path, caplog):
    rows = HEADER + "007,12,13,behind\n007,13,14,behind\n007,14,12,behind\n007,12,15,behind\n"
    assert read_pairs(write_coco(tmp_path, rows + "008,1,2,behind\n", [None] * 5)) == [(10, 40, 1)]
    assert "007.jpg: dropped, since they contradict each other: crate 12 is behind" in caplog.text
    assert "1 pairs are of images outside this split, such as '008'" in caplog.text


def test_pairs_are_kept_iff_satisfiable():
    labels = Annotations(scene=Scene.of([[0, 0, 9, 9]] * 4, ["crate"] * 4, width=64, height=48))
    indices = np.array(list(itertools.combinations(range(4), 2)))
    gaps = np.array(list(itertools.product(range(16), repeat=4)))[:, indices] @ [1, -1]
    feasible = np.unique((gaps > 4).astype(int) - (gaps < -4), axis=0)
    rng = np.random.default_rng(0)
    for _ in range(300):
        pairs = np.column_stack([indices, rng.integers(-1, 2, 6)])
        is_annotated = rng.random(6) < 0.85
        kept = add_consistent_pairs(labels, pairs[is_annotated].tolist(), "abcd", "a.jpg").pairs
        is_kept = (pairs[:, None] == kept).all(2).any(1)
        assert (feasible == pairs[:, 2])[:, is_kept].all(1).any()
        assert (is_kept == is_annotated).all() == (feasible == pairs[:, 2])[:, is_annotated].all(
            1
        ).any()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (HEADER + "007,11,12,behind", "line 2: the image has no object '11'; it has 12, 13, 14"),
        (HEADER + "007,12,12,behind", "line 2: object 12 is paired with itself"),
        (HEADER + "007,12,13,beside", "line 2: 'beside' is not in_front_of, behind or same_depth"),
        ("007,12,13,behind", "image, subject, object, relation"),
    ],
)
def test_csv_error_names_line_and_cause(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_coco(tmp_path, rows))


def test_read_dataset_rejects_csv_path(tmp_path):
    write_coco(tmp_path, HEADER)
    with pytest.raises(UsageError, match="beside the labels"):
        read_dataset(tmp_path / "pairs.csv")
