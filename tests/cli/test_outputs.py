"""What a command may replace, and what it keeps."""

import json
import os
import signal
import stat
import sys
from pathlib import Path

import pytest
from helpers import fake_model
from helpers.datasets import write_file
from helpers.videos import decode_video, make_gray_frame, make_noise_frames, write_video
from PIL import Image

from nearfar.core.scene import Scene
from nearfar.pipeline import factory

YOLO_ROW = "0 0.5 0.5 0.2 0.4 0.9\n"
KITTI_ROW = "Car 0 0 0 10 10 40 30 1.5 1.6 4 0 1.6 20 0 0.9\n"
SCENE = {"source": "a.jpg", "width": 64, "height": 48, "objects": []}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs modes, links and signals")


@pytest.fixture
def run(tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(factory, "load", fake_model.load_predictor)
    for index in range(4):
        Path("p").mkdir(exist_ok=True)
        Image.fromarray(make_gray_frame(2)).save(f"p/{index}.png")
    write_video("v.mp4", [make_gray_frame(7)] * 4)
    write_file(Path("yolo/a.txt"), YOLO_ROW), write_file(Path("kitti/a.txt"), KITTI_ROW)
    write_file(Path("in.jsonl"), json.dumps(SCENE))
    return lambda line: run_command(*line.split())


def read_tree():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def count_lines(path):
    return len(Path(path).read_text().splitlines())


def interrupt_at(monkeypatch, call_count):
    """Send SIGINT during this call of the detector."""
    calls, detect = iter(range(1, 99)), fake_model.CountingDetector.detect

    def detect_and_interrupt(detector, frame):
        if next(calls) == call_count:
            signal.raise_signal(signal.SIGINT)
        return detect(detector, frame)

    monkeypatch.setattr(fake_model.CountingDetector, "detect", detect_and_interrupt)


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("predict p --out o", "o/scenes.jsonl"),
        ("predict p --out o", "o/3.nearfar.jpg"),
        ("predict p/0.png --out o/a.png", "o/a.png"),
        ("predict v.mp4 --out o/a.mp4", "o/a.mp4"),
        ("predict p --out o/t.ls.json", "o/t.ls.xml"),
        ("predict p --report o/r.html", "o/r.html"),
        ("order yolo --image-size 64x48 --out o", "o/a.txt"),
        ("order kitti --image-size 64x48 --out o", "o/a.txt"),
        ("refine in.jsonl --context coco --out o/s.csv", "o/s.csv"),
        ("export street --out o/m.onnx", "o/m.onnx"),
    ],
)
def test_command_replaces_only_its_own_unedited_output(run, command, output):
    write_file(Path(output), "a user's file")
    before = read_tree()
    status, out, err = run(command)
    assert (status, out, read_tree()) == (2, "", before)
    assert str(Path(output)) in err and "--overwrite" in err
    assert run(f"{command} --overwrite")[0] == run(command)[0] == 0
    with Path(output).open("r+b") as file:
        assert file.read(6) != b"a user"
        file.write(b"edited")
    before = read_tree()
    assert (run(command)[0], read_tree()) == (2, before)


def test_ownership_without_extended_attributes_uses_a_hidden_directory(run, monkeypatch):
    for name in ("setxattr", "getxattr"):
        monkeypatch.delattr(os, name, raising=False)
    assert run("predict p --out p")[0] == run("predict p --out p")[0] == 0
    assert count_lines("p/scenes.jsonl") == 4
    Path("p/scenes.jsonl").write_text("edited")
    assert run("predict p --out p")[0] == 2


def test_order_rejects_the_file_on_standard_input(run, monkeypatch):
    run("order in.jsonl --out x.jsonl")
    with Path("x.jsonl").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        status, _, err = run("order - --out x.jsonl --overwrite")
    assert status == 2 and "is an input" in err


def test_order_writes_one_text_file_per_input(run):
    names = ["clip.v1.txt", "shot.jpg.txt", "shot.png.txt"]
    for count, name in enumerate(names, 1):
        write_file(Path("rows", name), YOLO_ROW * count)
    assert run("order rows --image-size 64x48 --out o")[0] == 0
    assert [count_lines(f"o/{name}") for name in names] == [1, 2, 3]


@posix_only
@pytest.mark.parametrize(
    ("source", "name"), [("p", "s.jsonl"), ("p/0.png", "a.jpg"), ("v.mp4", "a.mp4")]
)
def test_predict_keeps_mode_and_symbolic_link(run, source, name):
    target = Path("private", name)
    target.parent.mkdir(), target.touch(0o600), Path(name).symlink_to(target)
    assert run(f"predict {source} --out {name}")[0] == 0
    assert Path(name).is_symlink() and target.stat().st_size > 0
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


@pytest.mark.parametrize("source", ["p", "v.mp4"])
def test_interrupted_rerun_keeps_the_complete_outputs(run, monkeypatch, source):
    command = f"predict {source} --out o --report o/r.html"
    run(command)
    complete = read_tree()
    interrupt_at(monkeypatch, 2)
    status, _, err = run(f"{command} --overwrite")
    assert status == 130 and complete.items() <= read_tree().items()
    assert "partial.scenes.jsonl" in err and count_lines("o/partial.scenes.jsonl") == 2
    assert run(command)[0] == 0 and read_tree() == complete


def test_rerun_with_failed_inputs_keeps_the_longer_result(run):
    run("predict p --out s.jsonl")
    Path("p/new.png").touch()
    assert run("predict p --out s.jsonl --focal-px 77")[0] == 1
    assert '"focal_px":77' in Path("s.jsonl").read_text()
    Path("p/0.png").write_text("corrupt")
    assert run("predict p --out s.jsonl")[0] == 1
    assert (count_lines("s.jsonl"), count_lines("partial.s.jsonl")) == (4, 3)
    run("predict p --out s.jsonl --overwrite")
    assert count_lines("s.jsonl") == 3


@pytest.mark.parametrize("sources", ["{0}/p {0}/gone.jpg", "{0}/p/0.png p/1.png {0}/p/bad.png"])
def test_report_has_no_absolute_path(run, tmp_path, sources):
    Path("p/bad.png").touch()
    assert run(f"predict {sources.format(tmp_path)} --report r.html")[0] == 1
    page = Path("r.html").read_text()
    assert "bad.png: the file is empty" in page and tmp_path.name not in page


@pytest.mark.parametrize("error", [MemoryError, RuntimeError("bad_alloc")])
def test_predict_names_an_input_that_raises_and_continues(run, monkeypatch, error):
    detect = fake_model.CountingDetector.detect

    def detect_or_raise(detector, frame):
        if Path(frame.source).stem in ("1", "v"):
            raise error
        return detect(detector, frame)

    monkeypatch.setattr(fake_model.CountingDetector, "detect", detect_or_raise)
    status, _, err = run("predict v.mp4 p --out o")
    assert status == 1 and "1.png: " in err and "v.mp4: " in err
    assert count_lines("o/scenes.jsonl") == 3


def test_order_keeps_an_empty_label_file(run):
    write_file(Path("labels/a.txt"), "")
    assert run("order yolo --image-size 64x48 --out labels")[0] == 2
    assert Path("labels/a.txt").read_text() == ""


def test_order_names_the_text_files_of_video_frames_like_their_inputs(run):
    names = ["clip_1.txt", "clip_2.txt", "clip_10.txt"]
    for count, name in enumerate(names, 1):
        write_file(Path("rows", name), YOLO_ROW * count)
    assert run("order rows --image-size 64x48 --fps 10 --out o")[0] == 0
    assert [count_lines(f"o/{name}") for name in names] == [1, 2, 3]


@posix_only
def test_predict_keeps_a_read_only_output_and_a_fifo(run):
    run("predict p --out s.jsonl")
    Path("s.jsonl").chmod(0o444), os.mkfifo("fifo.jsonl")
    assert "read-only" in run("predict p --out s.jsonl")[2]
    assert "not a regular file" in run("predict p --out fifo.jsonl --overwrite")[2]
    assert run("predict p --out s.jsonl --overwrite")[0] == 0
    assert stat.S_IMODE(Path("s.jsonl").stat().st_mode) == 0o444 and Path("fifo.jsonl").is_fifo()


@posix_only
def test_predict_writes_through_a_dangling_link(run):
    Path("latest.jsonl").symlink_to("runs/1.jsonl")
    assert run("predict p --out latest.jsonl")[0] == 0
    assert Path("latest.jsonl").is_symlink() and count_lines("runs/1.jsonl") == 4


def test_predict_keeps_an_output_that_is_edited_during_the_run(run, monkeypatch):
    detect = fake_model.CountingDetector.detect

    def detect_and_edit(detector, frame):
        if frame.source.endswith("2.png"):
            Path("s.jsonl").write_text("edited")
        return detect(detector, frame)

    monkeypatch.setattr(fake_model.CountingDetector, "detect", detect_and_edit)
    status, _, err = run("predict p --out s.jsonl")
    assert (Path("s.jsonl").read_text(), count_lines("partial.s.jsonl")) == ("edited", 4)
    assert status == 1 and "partial.s.jsonl" in err


def test_predict_truncated_video_keeps_the_complete_visualization(run):
    content = Path(write_video("a.mkv", make_noise_frames(20) // 64)).read_bytes()
    run("predict a.mkv --out a.mp4")
    Path("a.mkv").write_bytes(content[: len(content) // 2])
    assert run("predict a.mkv --out a.mp4")[0] == 1
    assert len(decode_video("a.mp4")) == 20 > len(decode_video("partial.a.mp4"))


@pytest.mark.parametrize("stage", [(Scene, "to_dict"), (Scene, "ordered")])
def test_order_names_a_scene_that_exhausts_memory_and_continues(run, monkeypatch, stage):
    original = getattr(*stage)

    def call_or_raise(scene, *args, **kwargs):
        if scene.source == "big.jpg":
            raise MemoryError
        return original(scene, *args, **kwargs)

    monkeypatch.setattr(*stage, call_or_raise)
    scene = SCENE | {"objects": [{"label": "car", "box": [1, 20, 9, 30]}]}
    lines = (json.dumps(scene | {"source": name}) for name in ("a.jpg", "big.jpg", "z.jpg"))
    Path("in.jsonl").write_text("\n".join(lines))
    status, _, err = run("order in.jsonl --out s.jsonl")
    assert status == 1 and "big.jpg: out of memory" in err and "2 done, 1 failed" in err
    assert count_lines("s.jsonl") == 2
