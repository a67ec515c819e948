"""Killed runs: the command itself, and one worker of a cluster."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import fake_model
from helpers.videos import decode_video, make_gray_frame, write_video
from PIL import Image

from nearfar import UsageError
from nearfar.pipeline import factory
from nearfar.pipeline.predictor import Predictor

EXAMPLE_IMAGE = Path(__file__).parents[2] / "examples" / "street.jpg"


@pytest.fixture
def predict(tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)

    return lambda *arguments: run_command("predict", *arguments)


@pytest.fixture
def detected_frames(monkeypatch):
    """The frames that the detector receives."""
    frames = []

    class RecordingDetector(fake_model.CountingDetector):
        def detect(self, frame):
            frames.append(frame)
            return super().detect(frame)

    monkeypatch.setattr(factory, "load", lambda *_, **__: Predictor(RecordingDetector()))
    return frames


def start_until_printed(lines, *arguments):
    """Return the process after it has printed `lines` scenes. A full pipe then blocks it."""
    command = [sys.executable, fake_model.__file__, "predict", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    for _ in range(lines):
        assert process.stdout.readline()
    return process


def test_predict_resumed_run_equals_an_uninterrupted_run(predict, detected_frames):
    Path("p").mkdir()
    for index in range(30):
        Image.fromarray(make_gray_frame(20)).save(f"p/{index}.png")
    Path("p/2b.png").write_text("no")
    arguments = ("p", "--json", "--out", "o/s.jsonl")
    with start_until_printed(12, *arguments) as process:
        assert "another run is writing" in predict(*arguments)[2]
        process.kill()
    assert not Path("o/s.jsonl").exists()
    shutil.copytree("o", "other"), shutil.copytree("o", "afresh")
    Image.fromarray(make_gray_frame(3)).save("p/1.png")

    status, out, err = predict(*arguments)
    reprocessed = [frame.source for frame in detected_frames]
    assert status == 1 and "resuming" in err and "2b.png" in err
    assert reprocessed[0] == "p/1.png" and int(Path(reprocessed[1]).stem) >= 12
    assert Path("o/s.jsonl").read_text() == out == predict("p", "--json")[1]
    assert list(Path("o").iterdir()) == [Path("o/s.jsonl")]

    for directory, option in (("other", "--threshold=0.6"), ("afresh", "--no-resume")):
        detected_frames.clear()
        predict("p", "--out", f"{directory}/s.jsonl", option)
        assert len(detected_frames) == 30


def test_predict_resumed_video_continues_with_the_same_tracks(predict, detected_frames):
    write_video("a.mp4", map(make_gray_frame, np.random.default_rng(0).integers(15, 24, 30)))
    arguments = ("a.mp4", "--json", "--focal-px", "90", "--out")
    with start_until_printed(10, *arguments, "o") as process:
        process.kill()
    predict(*arguments, "o")
    assert 10 <= detected_frames[0].index < 29
    predict(*arguments, "unbroken")
    assert Path("o/scenes.jsonl").read_text() == Path("unbroken/scenes.jsonl").read_text()
    assert len(decode_video("o/a.nearfar.mp4")) == 30 and len(list(Path("o").iterdir())) == 2


@pytest.mark.parametrize(
    ("change", "reprocessed"),
    [
        (lambda run_until_failure: None, "c"),
        (lambda run_until_failure: np.save("maps/a.npy", np.ones((9, 9))), "abc"),
        (lambda run_until_failure: Path("calib/a.txt").write_text(f"P2: {'500 ' * 12}"), "ac"),
        (lambda run_until_failure: shutil.copy2("other.bmp", "image_2/b.bmp"), "bc"),
        (lambda run_until_failure: run_until_failure("b", "--arrows"), "ac"),
        (lambda run_until_failure: run_until_failure("b", "--no-resume"), "bc"),
    ],
    ids=["nothing", "a map", "a calibration", "same size and time", "a drawing", "no resume"],
)
def test_predict_resume_reprocesses_changed_inputs(
    predict, detected_frames, monkeypatch, change, reprocessed
):
    for directory in ("image_2", "calib", "maps"):
        Path(directory).mkdir()
    for level, name in enumerate(["image_2/a.bmp", "image_2/b.bmp", "image_2/c.bmp", "other.bmp"]):
        Image.fromarray(make_gray_frame(level + 1)).save(name)
        os.utime(name, (0, 0))
    np.save("maps/a.npy", np.zeros((9, 9)))
    arguments = ("image_2", "--out", "o", "--depth-maps", "maps")
    detect = fake_model.CountingDetector.detect

    def run_until_failure(failing_stem, *options):
        def detect_or_fail(model, frame):
            if Path(frame.source).stem == failing_stem:
                raise UsageError("this error ends the run")
            return detect(model, frame)

        with monkeypatch.context() as patch:
            patch.setattr(fake_model.CountingDetector, "detect", detect_or_fail)
            assert predict(*arguments, *options)[0] == 2

    run_until_failure("c")
    change(run_until_failure)
    detected_frames.clear()
    assert predict(*arguments)[0] == 0
    assert "".join(Path(frame.source).stem for frame in detected_frames) == reprocessed


# As `sitecustomize`, it simulates a decoder crash in any process that opens crash.jpg.
CRASH_HOOK = """
import os, sys
def crash_on_open(event, arguments):
    if event == "open" and str(arguments[0]).endswith("crash.jpg"):
        with open("crashes.txt", "a") as log:
            log.write("x")
        os.kill(os.getpid(), 9)
sys.addaudithook(crash_on_open)
"""


def test_predict_ray_run_survives_crashed_workers_and_equals_a_local_run(predict, monkeypatch):
    pytest.importorskip("ray")
    psutil = pytest.importorskip("psutil")
    Path("p").mkdir()
    image = Image.open(EXAMPLE_IMAGE)
    for index in range(96):
        image.crop((index, 0, index + 640, 480)).save(f"p/{index}.jpg")
    Path("p/7b.jpg").write_text("no")
    write_video("p/50.mp4", [np.asarray(image)] * 3)
    status, local, _ = predict("p", "--json", "--threads", "1")
    assert any(json.loads(line)["objects"] for line in local.splitlines())

    image.save("p/90crash.jpg")
    Path("hook").mkdir(), Path("hook/sitecustomize.py").write_text(CRASH_HOOK)
    monkeypatch.setenv("PYTHONPATH", str(Path("hook").absolute()), prepend=os.pathsep)
    command = [sys.executable, "-m", "nearfar", "predict", "p", "--json", "--out=o", "--ray=local"]
    with (
        Path("stdout").open("wb") as stdout,
        subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE) as process,
    ):
        while len(list(Path("o").glob("*.nearfar.jpg"))) < 10:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.05)
        commands, hosts = {}, set()
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                commands[child] = " ".join(child.cmdline())
                hosts |= {item.laddr.ip for item in child.net_connections("inet")}
        next(child for child, line in commands.items() if "_Actor" in line).kill()
        assert len(list(Path("o").glob("*.nearfar.jpg"))) < 90
        errors = process.communicate(timeout=200)[1].decode()

    assert process.returncode == status == 1 and "7b.jpg: not an image" in errors
    assert "90crash.jpg: it crashed the worker" in errors
    assert Path("crashes.txt").read_text() == "x" * 4  # Once in its block, and three times alone.
    assert Path("o/scenes.jsonl").read_text() == Path("stdout").read_text() == local
    assert len(list(Path("o").glob("*.nearfar.*"))) == 97
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("dashboard.py" in line for line in commands.values())
