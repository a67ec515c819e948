import json

import pytest
from helpers.datasets import write_file, write_lines

from nearfar.core.errors import InputError
from nearfar.formats.datasets import read_dataset
from nearfar.formats.detections.reader import read_detections

INFO = "[Sequence]\nname=S-01\nframeRate=10\nseqLength=3\nimWidth=640\nimHeight=480\n"
DETECTIONS = "3,-1,103,200,50,150,0.97,-1,-1,-1\n1,-1,100,200,50,150,2.5,-1,-1,-1\n"
GROUND_TRUTH = (
    "1,1,100,200,50,150,1,1,0.5\n3,1,103,200,50,150,1,1,1\n"
    "1,2,400,200,50,150,0,7,1\n1,3,500,200,50,50,0,3,1\n"
)


@pytest.fixture
def sequence(tmp_path):
    root = tmp_path / "train" / "S-01"
    write_file(root / "seqinfo.ini", INFO)
    write_file(root / "det/det.txt", DETECTIONS)
    write_file(root / "gt/gt.txt", GROUND_TRUTH)
    return root


def test_mot_detections_take_size_and_rate_from_seqinfo(sequence):
    for path in (sequence, sequence / "det/det.txt", sequence.parent):
        scenes = list(read_detections(path))
        assert [(scene.frame, scene.time_s, scene.scores.tolist()) for scene in scenes] == [
            (1, 0, [2.5]),
            (2, 0.1, []),
            (3, 0.2, [0.97]),
        ]
        assert (scenes[0].source, scenes[0].width, scenes[0].track) == ("S-01", 640, None)
        assert scenes[0].boxes.tolist() == [[100, 200, 150, 350]]


def test_mot_detections_without_seqinfo_need_size_and_have_no_times(tmp_path):
    file = write_file(tmp_path / "det.txt", DETECTIONS)
    (error,) = read_detections(file)
    assert "the image size is missing" in str(error)
    assert [scene.time_s for scene in read_detections(file, image_size=(640, 480))] == [None] * 2


def test_mot_ground_truth_ignores_distractors(sequence):
    for path in (sequence, sequence / "gt/gt.txt", sequence.parent, sequence.parents[1]):
        first, empty, _ = read_dataset(path).images
        assert (first.scene.labels.tolist(), first.scene.tracks) == (["person"], [1])
        assert (first.ignored.labels.tolist(), first.visibility.tolist()) == (["", "car"], [0.5])
        assert len(empty.scene) == 0
    first, *_ = read_detections(sequence / "gt/gt.txt")
    assert [(obj.label, obj.score, obj.track) for obj in first.objects] == [("person", None, 1)]
    with pytest.raises(InputError, match="holds detections, not ground truth"):
        read_dataset(sequence / "det/det.txt")


def test_mot_results_score_against_their_sequence(sequence, tmp_path, run_command):
    file = write_file(tmp_path / "tracker.txt", "1,5,400,200,50,150,9,-1,-1,-1\n" + DETECTIONS)
    status, output, _ = run_command("eval", sequence, "--predictions", file, "--json")
    assert not status and json.loads(output)["ap"] == pytest.approx(1)


def test_mot_rows_round_trip_directly_and_through_scenes(tmp_path, run_command):
    rows = "1,7,100.5,200,50,150,0.98,2,-1,-1\n2,7,103,200,50,150,0.5,2,-1,-1\n"
    file = write_file(tmp_path / "in.txt", rows)
    for out in ("a.txt", "a.jsonl", "directory"):
        run_command("order", file, "--image-size", "640x480", "--out", tmp_path / out)
    run_command("order", tmp_path / "a.jsonl", "--out", tmp_path / "b.txt")
    for out in ("a.txt", "b.txt", "directory/in.txt"):
        assert (tmp_path / out).read_text() == rows


def test_mot_output_counts_frames_from_one_and_holds_one_video(tmp_path, run_command):
    objects = [{"label": "car", "box": [10, 20, 40, 60], "track": 3}]
    scene = {"source": "a.mp4", "frame": 0, "width": 640, "height": 480, "objects": objects}
    run_command("order", write_lines(tmp_path / "a.jsonl", [scene]), "--out", tmp_path / "a.txt")
    assert (tmp_path / "a.txt").read_text() == "1,3,10,20,30,40,-1,-1,-1,-1\n"
    file = write_lines(tmp_path / "b.jsonl", [scene, scene | {"source": "b.mp4"}])
    status, _, error = run_command("order", file, "--out", tmp_path / "b.txt")
    assert status and "one video" in error and not (tmp_path / "b.txt").exists()


@pytest.mark.parametrize(
    ("row", "cause"),
    [("4,-1,5,5,-9,9,1", "the box is inverted"), ("4,-1,,5,9,9,1,-1", "a field is empty")],
)
def test_mot_error_names_line(tmp_path, row, cause):
    file = write_file(tmp_path / "det.txt", f"{row}\n{DETECTIONS}")
    (error,) = read_detections(file, image_size=(640, 480))
    assert f"det.txt, line 1: {cause}" in str(error)


def test_cvat_mot_export_takes_classes_from_labels_file(tmp_path):
    write_file(tmp_path / "gt/labels.txt", "cat\ndog\n")
    write_file(tmp_path / "gt/gt.txt", "1,1,10,20,30,40,1,2,1.0\n")
    (sample,) = read_dataset(tmp_path).images
    assert (sample.scene.labels.tolist(), sample.has_size) == (["dog"], False)


def test_boxmot_rows_are_space_delimited_with_class(tmp_path):
    """Their scores are truncated to integers, so they resemble the flags of ground truth."""
    file = write_file(tmp_path / "clip.txt", "1 1 10 20 30 40 0 2 -1\n")
    (scene,) = read_detections(file, image_size=(640, 480))
    assert (scene.labels.tolist(), scene.tracks) == (["2"], [1])


def test_mot_zero_positions_are_no_class_ids(tmp_path):
    file = write_file(tmp_path / "clip.txt", "1,1,10,20,30,40,0.9,0,0,0\n")
    (scene,) = read_detections(file, image_size=(200, 100))
    assert scene.labels.tolist() == ["person"]
