"""Ids and columns come from evidence in the input, or else the reader names the deciding option."""

import json

import numpy as np
import pytest
from helpers.datasets import make_coco, write_file, write_image, write_yolo

from nearfar.core.errors import InputError, UsageError
from nearfar.formats.datasets import read_dataset
from nearfar.formats.detections.reader import read_detections

SIZE = (200, 100)
BOX = [80, 30, 120, 70]
COCO_NAMES = ["person", *(f"class {index}" for index in range(1, 79)), "toothbrush"]
KEYPOINTS = np.random.default_rng(0).uniform([0.4, 0.3, 0], [0.6, 0.7, 1], (17, 3))
SHAPES = {
    "detect": [0.5, 0.5, 0.2, 0.4],
    "obb": [0.5, 0.3, 0.6, 0.5, 0.5, 0.7, 0.4, 0.5],
    "segment": [0.5, 0.3, 0.4, 0.4, 0.4, 0.6, 0.5, 0.7, 0.6, 0.6, 0.6, 0.4],
    "pose": [0.5, 0.5, 0.2, 0.4, *KEYPOINTS.ravel()],
    "pose without visibility": [0.5, 0.5, 0.2, 0.4, *KEYPOINTS[:, :2].ravel()],
}


def format_row(*values):
    return " ".join(f"{value:g}" for value in values) + "\n"


def make_result(category_id, image_id="a", **extras):
    return {"image_id": image_id, "category_id": category_id, "bbox": [5, 5, 9, 9]} | extras


def read_results(tmp_path, results, dataset, **options):
    return list(read_detections(write_file(tmp_path / "r.json", results), dataset, **options))


def read_rows(tmp_path, files, **options):
    for name, text in files.items():
        write_file(tmp_path / "labels" / f"{name}.txt", text)
    return list(read_detections(tmp_path / "labels", image_size=SIZE, **options))


@pytest.mark.parametrize(("ids", "labels"), [([0], ["door"]), ([1, 2], ["door", "handle"])])
def test_category_ids_follow_the_only_numbering_that_fits(tmp_path, ids, labels):
    (scene,) = read_results(tmp_path, [*map(make_result, ids)], write_yolo(tmp_path, {"a": ""}))
    assert scene.labels.tolist() == labels


def test_ambiguous_category_ids_error_names_flag_that_decides(tmp_path, run_command):
    results = write_file(tmp_path / "r.json", [make_result(1)])
    arguments = ("order", results, "--dataset", write_yolo(tmp_path, {"a": ""}), "--json")
    status, _, error = run_command(*arguments)
    assert status and "--category-ids zero-based for handle, or --category-ids one-based" in error
    _, output, _ = run_command(*arguments, "--category-ids", "one-based")
    assert json.loads(output)["objects"][0]["label"] == "door"


def test_coco91_ids_follow_from_image_list_or_id_range(tmp_path):
    config = write_yolo(tmp_path, {"a": ""})
    write_file(tmp_path / "val2017.txt", "./images/val/a.jpg")
    write_file(config, {"val": "val2017.txt", "names": COCO_NAMES})
    assert read_results(tmp_path, [make_result(18)], config)[0].labels.tolist() == ["class 16"]
    write_file(config, {"val": "images/val", "names": COCO_NAMES})
    (scene,) = read_results(tmp_path, [make_result(18), make_result(90)], config)
    assert scene.labels.tolist() == ["class 16", "toothbrush"]
    with pytest.raises(InputError, match="coco91'` for class 16"):
        read_results(tmp_path, [make_result(18)], config)


def test_file_name_outranks_image_id(tmp_path):
    content = make_coco([], images=[1, 2])
    for image, name in zip(content["images"], ("002.jpg", "001.jpg"), strict=True):
        image["file_name"] = name
    dataset = write_file(tmp_path / "set.json", content)
    results = [make_result(1, 2, file_name="002.jpg"), make_result(1, 1, file_name="other.jpg")]
    scene, error = read_results(tmp_path, results, dataset)
    assert scene.source == "002.jpg" and "has no such image" in str(error)


def test_coco_rotated_box_is_read_as_enclosing_box(tmp_path):
    content = make_coco([(1, 1, [60, 40, 80, 20], {"attributes": {"rotation": 90.0}})])
    (sample,) = read_dataset(write_file(tmp_path / "set.json", content)).images
    assert sample.scene.boxes.tolist() == [[90, 10, 110, 90]]


@pytest.mark.parametrize("tracks", [[], [1, 2]])
@pytest.mark.parametrize("score", [None, 0.75])
@pytest.mark.parametrize("task", SHAPES)
def test_every_ultralytics_row_is_read(tmp_path, task, score, tracks):
    tails = [filter(None, (score, track)) for track in tracks or (None, None)]
    text = "".join(format_row(0, *SHAPES[task], *tail) for tail in tails)
    scenes = read_rows(tmp_path, dict.fromkeys(("clip_10", "clip_2", "clip_1"), text), fps=10)
    assert [(scene.source, scene.frame, scene.time_s) for scene in scenes] == [
        ("clip", 1, 0),
        ("clip", 2, 0.1),
        ("clip", 10, 0.9),
    ]
    assert [(obj.box, obj.score, obj.track) for obj in scenes[0].objects] == [
        (BOX, score, track) for track in tracks or (None, None)
    ]


def test_classification_rows_are_rejected(tmp_path):
    (error,) = read_rows(tmp_path, {"a": "0.93 tabby\n0.04 lynx\n"})
    assert "line 1: the row is a classification result" in str(error)


def test_last_column_of_ones_needs_format(tmp_path):
    files = {"a": format_row(0, *SHAPES["detect"], 1)}
    with pytest.raises(InputError, match=r"yolo-score'` for a score, or .*yolo-track'` for a"):
        read_rows(tmp_path, files)
    for name, expected in (("yolo-score", (1, None)), ("yolo-track", (None, 1))):
        (obj,) = read_rows(tmp_path, files, format=name)[0].objects
        assert (obj.score, obj.track) == expected


def test_custom_keypoints_need_format(tmp_path):
    files = {"a": format_row(0, *SHAPES["detect"], *KEYPOINTS[:5].ravel(), 0.75)}
    with pytest.raises(InputError, match=r"yolo-pose'` for a box with keypoints, or .*segment"):
        read_rows(tmp_path, files)
    (obj,) = read_rows(tmp_path, files, format="yolo-pose")[0].objects
    assert (obj.box, obj.score) == (BOX, 0.75)


def test_numbered_files_are_frames_only_with_evidence(tmp_path):
    left, right = "0 0.2 0.5 0.2 0.4", "0 0.8 0.5 0.2 0.4"

    def read_frames(first, second, **options):
        scenes = read_rows(tmp_path, {"a_1": first, "a_2": second}, **options)
        return [scene.frame for scene in scenes]

    assert read_frames(left, left) == read_frames(left, right, format="yolo-video") == [1, 2]
    assert read_frames(left, right) == read_frames(left, left, format="yolo-images") == [None] * 2
    write_image(tmp_path / "images/a_1.jpg", SIZE)
    assert read_frames(left, left) == [None] * 2


@pytest.mark.parametrize("options", [{"format": "csv"}, {"fps": 0}, {"category_ids": "coco91"}])
def test_read_detections_rejects_invalid_option(tmp_path, options):
    with pytest.raises(UsageError, match=f"`{next(iter(options))}"):
        read_rows(tmp_path, {"a": "0 0.5 0.5 0.2 0.4"}, **options)


def test_category_name_outranks_category_id(tmp_path):
    results = [make_result(1, category_name="handle")]
    (scene,) = read_results(tmp_path, results, write_yolo(tmp_path, {"a": ""}))
    assert scene.labels.tolist() == ["handle"]


def test_zero_based_results_do_not_shift_coco_classes(tmp_path):
    dataset = write_file(tmp_path / "set.json", make_coco([]))
    results = [make_result(0, 1), make_result(1, 1)]
    with pytest.raises(InputError, match="zero-based'` for person"):
        read_results(tmp_path, results, dataset)
    (scene,) = read_results(tmp_path, results, dataset, category_ids="zero-based")
    assert scene.labels.tolist() == ["person", "car"]


def test_one_based_results_do_not_shift_coco_classes(tmp_path):
    """Ultralytics numbers the classes from 1, whatever ids the COCO file has."""
    content = make_coco([], images=[1, 2])
    content["categories"] = [{"id": i, "name": name} for i, name in enumerate("abc")]
    results = [make_result(1, 1), make_result(3, 2)]
    with pytest.raises(InputError, match="one-based'`"):
        read_results(tmp_path, results, write_file(tmp_path / "set.json", content))


def test_stems_as_image_ids_are_not_mixed_with_dataset_ids(tmp_path):
    content = make_coco([], images=[1, 2])
    for image, name in zip(content["images"], ("002.jpg", "003.jpg"), strict=True):
        image["file_name"] = name
    results = [make_result(1, 2), make_result(1, 3)]
    scenes = read_results(tmp_path, results, write_file(tmp_path / "set.json", content))
    assert [scene.source for scene in scenes] == ["002.jpg", "003.jpg"]


def test_untracked_rows_among_tracked_ones_keep_their_score(tmp_path):
    box = SHAPES["detect"]
    scenes = read_rows(
        tmp_path, {"v_1": format_row(0, *box, 0.3), "v_2": format_row(0, *box, 1, 1)}
    )
    assert [(scene.scores[0], scene.tracks) for scene in scenes] == [(0.3, [None]), (1, [1])]


def test_polygon_that_ends_on_bottom_edge_has_no_track(tmp_path):
    text = "0 0.1 0.5 0.3 0.5 0.3 1 0.1 1\n0 0.6 0.2 0.8 0.2 0.7 0.4\n"
    (scene,) = read_rows(tmp_path, {"a": text})
    assert (scene.boxes[0].tolist(), scene.tracks) == ([20, 50, 60, 100], [None, None])


def test_row_of_empty_mask_is_skipped(tmp_path):
    (scene,) = read_rows(tmp_path, {"a": "0 0.31\n" + format_row(0, *SHAPES["segment"], 0.75)})
    assert (scene.boxes.tolist(), scene.scores.tolist()) == ([BOX], [0.75])


def test_tracked_image_sequence_keeps_its_image_names(tmp_path):
    """`model.track` on a directory writes one file per image, without a video's name."""
    text = format_row(0, *SHAPES["detect"], 7)
    scenes = read_rows(tmp_path, dict.fromkeys(("1", "2"), text))
    assert [(scene.source, scene.tracks) for scene in scenes] == [("1", [7]), ("2", [7])]


def test_roboflow_supercategory_does_not_shift_yolo_classes(tmp_path):
    content = make_coco([], images=["a"])
    content["categories"] = [
        {"id": 0, "name": "things", "supercategory": "none"},
        {"id": 1, "name": "door", "supercategory": "things"},
    ]
    dataset = write_file(tmp_path / "set.json", content)
    (scene,) = read_rows(tmp_path, {"a": "0 0.5 0.5 0.2 0.4"}, dataset=dataset)
    assert scene.labels.tolist() == ["door"]


def test_cvat_yolo_track_id_is_no_score(tmp_path):
    """CVAT numbers tracks from 0, and appends the id to the rows of its Ultralytics export."""
    box = SHAPES["detect"]
    (scene,) = read_rows(
        tmp_path, {"frame_000000": format_row(0, *box, 0) + format_row(0, *box, 2)}
    )
    assert [(obj.score, obj.track) for obj in scene.objects] == [(None, 0), (None, 2)]


def test_label_rows_with_track_ids_load_as_dataset(tmp_path):
    (sample,) = read_dataset(write_yolo(tmp_path, {"a": "0 0.5 0.5 0.2 0.4 17"})).images
    assert sample.scene.boxes.tolist() == [BOX]


def test_frames_are_written_under_their_own_file_names(tmp_path, run_command):
    rows = {"v_01": "0 0.500000 0.500000 0.200000 0.400000 2\n", "v_10": ""}
    read_rows(tmp_path, rows)
    run_command("order", tmp_path / "labels", "--image-size", "200x100", "--out", tmp_path / "out")
    assert {file.stem: file.read_text() for file in (tmp_path / "out").glob("*.txt")} == rows


def write_swapped_stems(tmp_path, annotations):
    """The image with the id 1 is 002.jpg, and the one with the id 2 is 001.jpg."""
    content = make_coco(annotations, images=[1, 2])
    for image, name in zip(content["images"], ("002.jpg", "001.jpg"), strict=True):
        image["file_name"] = name
    return write_file(tmp_path / "set.json", content)


@pytest.mark.parametrize("image_id", [1, 2], ids=["dataset id", "stem"])
def test_conflicting_image_ids_follow_overlap_with_labels(tmp_path, image_id):
    dataset = write_swapped_stems(tmp_path, [(1, 1, [5, 5, 9, 10], {}), (2, 1, [50, 5, 9, 9], {})])
    (scene,) = read_results(tmp_path, [make_result(1, image_id)], dataset)
    assert scene.source == "002.jpg"


def test_conflicting_image_ids_without_evidence_need_format(tmp_path, run_command):
    results = write_file(tmp_path / "r.json", [make_result(1, 1)])
    arguments = ("order", results, "--dataset", write_swapped_stems(tmp_path, []), "--json")
    status, _, error = run_command(*arguments)
    assert status and "--format coco-id for 002.jpg, or --format coco-stem for 001.jpg" in error
    for name, expected in (("coco-id", "002.jpg"), ("coco-stem", "001.jpg")):
        assert json.loads(run_command(*arguments, "--format", name)[1])["source"] == expected


def test_coco_label_file_uses_its_own_image_ids(tmp_path):
    labels = write_swapped_stems(tmp_path, [(1, 1, [5, 5, 9, 9], {}), (2, 1, [5, 5, 9, 9], {})])
    assert [scene.source for scene in read_detections(labels)] == ["002.jpg", "001.jpg"]


def test_numbered_photos_with_centered_objects_are_no_video(tmp_path):
    first, second = "0 0.5 0.5 0.6 0.7", "0 0.5 0.5 0.5 0.55"
    files = {"IMG_4411": first, "IMG_4412": first, "cat_1": first, "cat_2": second}
    assert [scene.source for scene in read_rows(tmp_path, files)] == list(files)


@pytest.mark.parametrize(("score_field", "score"), [("", None), ("0.75", 0.75)])
def test_track_ids_with_zero_fraction_are_no_scores(tmp_path, score_field, score):
    text = "".join(f"0 0.5 0.5 0.2 0.4 {score_field} {track:f}\n" for track in (1, 2))
    (scene,) = read_rows(tmp_path, {"a": text})
    assert [(obj.box, obj.score, obj.track) for obj in scene.objects] == [
        (BOX, score, 1),
        (BOX, score, 2),
    ]


def test_pose_with_keypoints_outside_its_box_is_no_polygon(tmp_path):
    keypoints = KEYPOINTS.copy()
    keypoints[9:, 1] = 0.95
    files = {"a": format_row(0, *SHAPES["detect"], *keypoints.ravel(), 0.75)}
    with pytest.raises(InputError, match="yolo-pose'` for a box with keypoints"):
        read_rows(tmp_path, files)
    (obj,) = read_rows(tmp_path, files, format="yolo-pose")[0].objects
    assert (obj.box, obj.score) == (BOX, 0.75)


def test_pose_box_may_extend_outside_image(tmp_path):
    (scene,) = read_rows(tmp_path, {"a": format_row(0, 0.5, 0.6, 0.2, 0.9, *KEYPOINTS.ravel())})
    assert scene.boxes.tolist() == [[80, 15, 120, 100]]
