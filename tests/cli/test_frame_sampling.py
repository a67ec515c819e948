"""Frame times, `--fps` and `--frame-stride`, and videos whose properties change."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from helpers import fake_model
from helpers.cameras import encode_jpeg
from helpers.videos import decode_video, make_gray_frame, make_noise_frames, write_video
from PIL import Image

from nearfar import UsageError, read_video
from nearfar.ordering.depth_sources import load_depth_source
from nearfar.pipeline import factory
from nearfar.pipeline.predictor import Predictor


@pytest.fixture
def run(tmp_path, monkeypatch, run_command):
    """Run a command with `--json`, and return its scenes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(factory, "load", fake_model.load_predictor)

    def run_for_scenes(line, expected_status=0):
        status, out, run_for_scenes.err = run_command(*line.split(), "--json")
        assert status == expected_status, run_for_scenes.err
        return list(map(json.loads, out.splitlines()))

    return run_for_scenes


def get_timing(scenes):
    return [(scene["frame"], scene["time_s"]) for scene in scenes]


def concatenate_videos(*parts):
    """Write a.ts from parts of five frames, each with a size and a pixel aspect ratio."""
    content = b""
    for size, aspect in parts:

        def set_aspect(stream, aspect=aspect):
            stream.codec_context.sample_aspect_ratio = Fraction(aspect)

        write_video("a.ts", [make_gray_frame(7, size)] * 5, prepare=set_aspect)
        content += Path("a.ts").read_bytes()
    Path("a.ts").write_bytes(content)


def test_predict_raw_mjpeg_has_times_only_with_fps(run):
    Path("a.mjpeg").write_bytes(encode_jpeg(2) * 6)
    scenes = run("predict a.mjpeg --focal-px 100 --out a.mp4")
    assert get_timing(scenes) == [(index, None) for index in range(6)]
    assert scenes[5]["objects"][0]["closing_speed_mps"] is None and len(decode_video("a.mp4")) == 6
    scenes = run("predict a.mjpeg --focal-px 100 --fps 4 --frame-stride 2")
    assert get_timing(scenes) == [(0, 0), (2, 0.5), (4, 1)]
    assert scenes[2]["objects"][0]["closing_speed_mps"] == 0


def test_predict_stored_times_take_precedence_over_fps(run):
    write_video("a.mp4", [make_gray_frame(7)] * 4, [0, 0.1, 0.2, 0.7])
    scenes = run("predict a.mp4 --fps 99 --frame-stride 3")
    assert get_timing(scenes) == [(0, 0), (3, 0.7)]
    in_python = fake_model.load_predictor().predict_video("a.mp4", fps=99, frame_stride=3)
    assert [scene.to_dict() for scene in in_python] == scenes


def test_predict_tracks_the_frame_files_of_each_directory(run):
    for directory in ("left", "right"):
        Path(directory).mkdir()
        for number in range(8, 13):
            Image.fromarray(make_gray_frame(1)).save(f"{directory}/{number}.png")
    scenes = run("predict left right --fps 5 --frame-stride 2 --focal-px 100 --out o")
    assert [Path(scene["source"]).stem for scene in scenes] == ["8", "10", "12"] * 2
    assert get_timing(scenes) == [(0, 0), (2, 0.4), (4, 0.8)] * 2
    speeds = [scene["objects"][0]["closing_speed_mps"] for scene in scenes]
    assert speeds[0] is speeds[3] is None and speeds[2] == speeds[5] == 0


@pytest.mark.parametrize("has_frames", [False, True])
def test_order_takes_times_from_fps(run, has_frames):
    scene = {"width": 640, "height": 480, "objects": [{"label": "car", "box": [9, 250, 99, 300]}]}
    scenes = (
        scene | ({"source": "a.mp4", "frame": index} if has_frames else {"source": f"{index}.jpg"})
        for index in range(5)
    )
    Path("s.jsonl").write_text("\n".join(map(json.dumps, scenes)))
    ordered = run("order s.jsonl --fps 10 --frame-stride 2 --focal-px 500")
    assert get_timing(ordered) == [(0, 0), (2, 0.2), (4, 0.4)]
    assert ordered[2]["objects"][0]["closing_speed_mps"] == 0


@pytest.mark.parametrize("options", [{"fps": 0}, {"fps": np.nan}, {"frame_stride": 1.5}])
def test_read_video_rejects_invalid_sampling(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        next(read_video("a.mp4", **options))


def test_predict_focal_length_follows_a_change_of_resolution(run):
    concatenate_videos(((160, 120), 1), ((80, 60), 1), ((160, 90), 1))
    scenes = run("predict a.ts --focal-px 100")
    assert [scene["focal_px"] for scene in scenes] == [100] * 5 + [50] * 5 + [None] * 5


def test_read_video_follows_a_change_of_pixel_aspect_ratio(run):
    concatenate_videos(((160, 120), 1), ((80, 120), 2), ((160, 120), 1))
    assert [(frame.width, frame.height) for frame in read_video("a.ts")] == [(160, 120)] * 15


def test_predict_names_a_video_with_an_unsupported_color_matrix(run):
    def set_ycgco(stream):
        stream.codec_context.options |= {"x264-params": "colormatrix=YCgCo"}

    write_video("a.ts", [make_gray_frame(7)], prepare=set_ycgco)
    write_video("b.ts", [make_gray_frame(7)])
    assert [scene["source"] for scene in run("predict .", 1)] == ["b.ts"]
    assert "a.ts: frame 0 cannot be converted" in run.err


def test_predict_identifies_a_video_of_unknown_suffix_by_its_content(run):
    for name in ("a.insv", "b"):
        Path(write_video("x.mp4", make_noise_frames(2) // 32)).rename(name)
    Path("image").write_bytes(encode_jpeg(1)), Path("notes.md").write_text("text")
    assert [scene["source"] for scene in run("predict .")] == ["a.insv"] * 2 + ["b"] * 2
    assert [scene["frame"] for scene in run("predict b image")] == [0, 1, None]


def test_read_video_raw_hevc_without_timing_has_no_times(run):
    def omit_timing(stream):
        stream.codec_context.options = {"x265-params": "vui-timing-info=0:log-level=none"}

    write_video("a.hevc", [make_gray_frame(7)] * 3, codec="libx265", prepare=omit_timing)
    assert [frame.time_s for frame in read_video("a.hevc")] == [None] * 3


def test_read_video_saved_multipart_stream_has_no_times(run):
    head = b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(encode_jpeg(1))
    Path("a.mjpg").write_bytes((head + encode_jpeg(1) + b"\r\n") * 3)
    assert [frame.time_s for frame in read_video("a.mjpg")] == [None] * 3


def test_read_video_accepts_metadata_that_is_not_utf8(run):
    def set_title(stream):
        stream.container.metadata["title"] = "cafeX"

    content = Path(write_video("a.avi", make_noise_frames(2), prepare=set_title)).read_bytes()
    Path("a.avi").write_bytes(content.replace(b"cafeX", b"caf\xe9s"))
    assert len(list(read_video("a.avi"))) == 2


@pytest.mark.parametrize("image_format", ["AVIF", "GIF", "PNG"])
def test_predict_reads_an_image_without_a_suffix_as_an_image(run, image_format):
    Image.fromarray(make_gray_frame(1)).save("image", image_format)
    assert [scene["frame"] for scene in run("predict image")] == [None]


def test_predict_frame_files_find_their_depth_maps_and_thumbnails(run, monkeypatch):
    def load_with_depth_maps(*_, **__):
        depth_source = load_depth_source(depth_maps="maps", depth_kind="metres")
        return Predictor(fake_model.CountingDetector(), depth_source=depth_source)

    Path("p").mkdir(), Path("maps").mkdir()
    for name, meters in (("10", 5.0), ("11", 9.0)):
        Image.fromarray(make_gray_frame(1)).save(f"p/{name}.png")
        np.save(f"maps/{name}.npy", np.full((120, 160), meters))
    monkeypatch.setattr(factory, "load", load_with_depth_maps)
    scenes = run("predict p --fps 5 --no-track --report r.html")
    assert [scene["objects"][0]["depth_m"] for scene in scenes] == [5, 9]
    assert Path("r.html").read_text().count("data:image/webp") == 2
