import csv
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import fake_model
from helpers.videos import decode_video, make_gray_frame, make_noise_frames, serve_once, write_video

import nearfar
from nearfar.ordering.depth_sources import load_depth_source
from nearfar.pipeline import factory
from nearfar.pipeline.predictor import Predictor

# At this gray level the detector returns as many cars, ±1 from video compression.
CAR_COUNT = 7


@pytest.fixture
def run(tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(factory, "load", fake_model.load_predictor)

    return lambda line: run_command(*line.split())


def parse_scenes(text):
    return [json.loads(line) for line in text.splitlines()]


def write_long_clip(name, count, **options):
    images = make_noise_frames(count, (128, 96))
    images[:, :32, :32] = CAR_COUNT
    return write_video(name, images, **options)


def test_predict_rotated_video_yields_upright_scenes_and_keeps_timestamps(run):
    def set_rotation(stream):
        stream.set_display_rotation(-90)

    write_video("a.mov", [make_gray_frame(CAR_COUNT)] * 3, [0, 0.04, 0.5], prepare=set_rotation)
    status, out, err = run("predict a.mov --json --focal-px 100 --out o")
    assert (status, err) == (0, "")
    scenes = parse_scenes(out)
    assert [(s["frame"], s["time_s"], s["width"], s["height"]) for s in scenes] == [
        (index, time, 120, 160) for index, time in enumerate([0, 0.04, 0.5])
    ]
    assert [item["track"] for item in scenes[2]["objects"]][:5] == [1, 2, 3, 4, 5]
    assert scenes[2]["objects"][0]["closing_speed_mps"] == 0
    in_python = fake_model.load_predictor().predict_video("a.mov", focal_px=100)
    assert [scene.to_dict() for scene in in_python] == scenes

    assert sorted(item.name for item in Path("o").iterdir()) == ["a.nearfar.mp4", "scenes.jsonl"]
    times, images = zip(*decode_video("o/a.nearfar.mp4"), strict=True)
    assert times == (0, 0.04, 0.5) and images[0].shape == (160, 120, 3)
    assert images[2][:80].max() > 200 and images[2][130:].max() < 30


def test_predict_no_track_keeps_timestamps_without_tracks(run):
    write_video("a.mp4", [make_gray_frame(CAR_COUNT)] * 2)
    last = parse_scenes(run("predict a.mp4 --json --no-track")[1])[1]
    assert last["time_s"] == 0.04 and "track" not in last["objects"][0]
    assert "frame 1, 0.04 s" in (table := run("predict a.mp4")[1]) and "track" in table


def test_predict_truncated_video_keeps_its_frames_and_the_batch_continues(run):
    content = Path(write_long_clip("a.mkv", 20)).read_bytes()
    Path("a.mkv").write_bytes(content[: len(content) // 2])
    write_video("b.mp4", [make_gray_frame(CAR_COUNT)])
    status, _, err = run("predict a.mkv b.mp4 --out o")
    *cut, other = parse_scenes(Path("o/scenes.jsonl").read_text())
    assert status == 1 and f"a.mkv: it is truncated: {len(cut)} frames" in err
    assert len(decode_video("o/a.nearfar.mp4")) == len(cut) > 4 and other["source"] == "b.mp4"


def test_predict_omits_the_stream_password_from_every_output(run):
    content = Path(write_long_clip("a.ts", 40)).read_bytes()
    with serve_once(content, stall=True) as host:
        address = f"http://admin:hunter2@{host}/live?key=hunter2"
        status, out, err = run(f"predict {address} --timeout-s 0.5 --out o --report o/r.html")
    assert status == 1 and "timed out" in err and f"http://{host}#" in out
    written = list(Path("o").iterdir())
    assert len(written) == 3
    assert b"hunter2" not in f"{out}{err}{written}".encode() + b"".join(
        map(Path.read_bytes, written)
    )


@pytest.mark.parametrize(
    "command",
    [
        "predict a.mp4 rtsp:/admin:hunter2@127.0.0.1/live --report r.html",
        "predict admin:hunter2@127.0.0.1/live",
        "predict http:/127.0.0.1/live?key=hunter2",
        "predict a.mp4 --out rtmp://admin:hunter2@127.0.0.1/live",
        "order rtsp://admin:hunter2@127.0.0.1/live",
    ],
)
def test_predict_omits_the_password_of_a_malformed_url(run, command):
    write_video("a.mp4", [make_gray_frame(CAR_COUNT)])
    status, out, err = run(command)
    pages = [page.read_text() for page in Path().glob("*.html")]
    assert status and "hunter2" not in f"{out}{err}{pages}{list(Path().rglob('*'))}"


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_predict_sigterm_keeps_the_stream_recording(run):
    with serve_once(Path(write_long_clip("a.ts", 60)).read_bytes(), stall=True) as host:
        command = [sys.executable, fake_model.__file__, "predict", f"http://{host}", "--out", "o"]
        with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, bufsize=0) as process:
            process.stdout.read(1)
            process.terminate()
            process.communicate()
    saved = parse_scenes(Path("o/scenes.jsonl").read_text())
    assert (
        process.returncode == 143 and len(saved) == len(decode_video(*Path("o").glob("*.mp4"))) > 0
    )


def test_predict_csv_escapes_formula_like_names(run):
    write_video("=1+1.mp4", [make_gray_frame(CAR_COUNT)] * 2)
    run("predict =1+1.mp4 --out t.csv")
    *_, row = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert (row["source"], row["time_s"], row["track"]) == ("'=1+1.mp4", "0.04", row["rank"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--out a.mp4", "is an input"),
        ("--out b.jpg", "drawn as .mp4"),
        ("--out b.ls.json", "needs images"),
        ("--report b.txt", ".html"),
        ("--timeout-s 0 --out o", "positive"),
        ("camera:63 --ray local", "is for files"),
    ],
)
def test_predict_invalid_video_arguments_write_nothing(run, options, cause):
    write_video("a.mp4", [make_gray_frame(CAR_COUNT)])
    status, _, err = run(f"predict a.mp4 {options}")
    assert status == 2 and cause in err and list(Path().iterdir()) == [Path("a.mp4")]


def test_predict_rejects_a_video_and_suggests_predict_video():
    with pytest.raises(nearfar.UsageError, match="predict_video"):
        fake_model.load_predictor().predict("a.mp4")


def test_order_tracks_video_frames_but_not_images(run):
    def scene(source, frame):
        height = 170 / (20 - (frame or 0) * 0.5) * 10
        boxes = [[900, 400 - height, 900 + height / 3, 400], [200, 300, 260, 470]]
        objects = [{"label": "person", "box": box} for box in boxes]
        timing = {} if frame is None else {"frame": frame, "time_s": frame / 10}
        return {"source": source, "width": 1280, "height": 720, "objects": objects, **timing}

    lines = [*(scene("a.mp4", frame) for frame in range(12)), scene("b.jpg", None)]
    Path("d.jsonl").write_text("\n".join(map(json.dumps, lines)))
    *frames, image_scene = parse_scenes(
        run("order d.jsonl --json --focal-px 1000 --report r.html")[1]
    )
    assert {(item["id"], item["track"]) for s in frames for item in s["objects"]} == {
        (1, 1),
        (0, 2),
    }
    assert frames[-1]["objects"][1]["closing_speed_mps"] == pytest.approx(5, abs=2)
    untracked = parse_scenes(run("order d.jsonl --json --focal-px 1000 --no-track")[1])
    assert image_scene == untracked[-1] and "track" not in str(untracked)
    assert "b.jpg" in Path("r.html").read_text()


def test_predict_finds_depth_maps_by_frame(tmp_path):
    clip = write_video(tmp_path / "a.mp4", [make_gray_frame(CAR_COUNT)] * 2)
    for index, meters in enumerate([5.0, 9.0]):
        np.save(tmp_path / f"a_{index}.npy", np.full((120, 160), meters))
    depth_source = load_depth_source(depth_maps=tmp_path, depth_kind="metres")
    model = Predictor(fake_model.CountingDetector(), depth_source=depth_source)
    assert [scene.depth_m[0] for scene in model.predict_video(clip, track=False)] == [5, 9]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_predict_sigint_leaves_matching_video_and_scenes(run):
    write_long_clip("a.mp4", 60)
    command = [sys.executable, fake_model.__file__, "predict", "a.mp4", "--json", "--out", "o"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        process.communicate()
    saved = parse_scenes(Path("o/scenes.jsonl").read_text())
    assert process.returncode == 130 and 0 < len(saved) == len(decode_video("o/a.nearfar.mp4")) < 60
