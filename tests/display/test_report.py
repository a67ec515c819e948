import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

from nearfar import Scene, Tolerance, UsageError
from nearfar.core.annotations import Annotations
from nearfar.core.pair_matching import PairMatcher
from nearfar.display.report import Report, build_mime_bundle, gallery
from nearfar.display.report.curves import KeypointCurve, ToleranceSweep
from nearfar.formats.media.images import Frame

SIZE = {"width": 160, "height": 120}
TOLERANCE = Tolerance(2.5, "m")


def make_scene(count, **fields):
    boxes = [[column, 10, column + 1, 50] for column in range(count)]
    scene = Scene.of(boxes, ["car"] * count, np.linspace(0.1, 0.9, count), **SIZE, **fields)
    return scene.ordered(np.arange(count) + 1, TOLERANCE)


def write_and_parse(report):
    report.write()
    page = report.path.read_text("utf-8")
    return page, json.loads(re.search(r'id="scene-data">(.*?)</script>', page)[1])


def decode_image(text):
    return Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])))


def test_report_samples_long_stream_evenly(tmp_path):
    report = Report(tmp_path / "r.html")
    for frame in range(5000):
        report.add(Scene.of([], [], source="clip.mp4", frame=frame, **SIZE))
    page, scenes = write_and_parse(report)
    frames = [data["frame"] for data in scenes]
    assert len(frames) == 1000
    assert set(np.diff([-1, *frames, 5000])) <= set(range(1, 9))
    assert "5,000 scenes" in page
    assert "holds 1,000 of them" in page


def test_report_limits_total_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "_MAX_BYTES", 120_000)
    monkeypatch.setattr(gallery, "_MAX_DATA_BYTES", 100_000)
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), dtype=np.uint8)
    report = Report(tmp_path / "r.html")
    for _ in range(8):
        report.add(make_scene(150), Frame(rgb=noise, **SIZE))
    page, scenes = write_and_parse(report)
    assert 1 < len(scenes) < 8
    assert len(page) < 120_000 + len(write_and_parse(Report(tmp_path / "empty.html"))[0]) + 500
    assert all(decode_image(data["image"]).width > 50 for data in scenes)
    assert scenes[0]["summary"][0] == "the 100 highest-scoring of 150 objects"
    assert [scenes[0]["objects"][row]["score"] for row in (0, -1)] == ["0.37", "0.90"]


def test_report_reads_image_file_of_matching_aspect_ratio(tmp_path):
    (tmp_path / "left").mkdir()
    Image.new("RGB", (320, 240), "red").save(tmp_path / "left" / "a.png")
    Image.new("RGB", (120, 160), "red").save(tmp_path / "rotated.png")
    (tmp_path / "broken.png").write_text("not an image")
    report, names = Report(tmp_path / "r.html"), ["left/a.png", "rotated.png", "broken.png", "gone"]
    for name in names:
        report.add(make_scene(1, source=f"{tmp_path.as_posix()}/{name}"))
    page, scenes = write_and_parse(report)
    assert decode_image(scenes[0]["image"]).getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=5)
    assert [data["image"] for data in scenes[1:]] == [None] * 3
    assert [data["name"] for data in scenes] == names
    assert tmp_path.name not in page


def test_report_ignores_unknown_extras(tmp_path):
    object_extras = np.array(
        [{"detector_score": "high", "reasons": 3, "closing_speed_mps": "fast"}]
    )
    extras = {"links": [7, {"target": [0]}], "dropped": "none", "time_s": "noon"}
    report = Report(tmp_path / "r.html")
    report.add(
        Scene.of([[-9, 0, 500, 60]], ["car"], object_extras=object_extras, extras=extras, **SIZE)
    )
    assert write_and_parse(report)[1][0]["objects"][0]["box"] == [0, 0, 100, 50]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("r.pdf", "ends in .html"), ("in.html/r.html", "not a directory"), ("in.html", "is an input")],
)
def test_report_rejects_invalid_path(tmp_path, name, cause):
    (tmp_path / "in.html").touch()
    with pytest.raises(UsageError, match=cause):
        Report(tmp_path / name, [tmp_path / "in.html"])


def test_mime_bundle_draws_on_image_or_gray(tmp_path):
    Image.new("RGB", (160, 120), "blue").save(tmp_path / "a.png")
    for source, corner in ((str(tmp_path / "a.png"), (0, 0, 255)), (None, (48, 53, 61))):
        bundle = build_mime_bundle(Scene.of([[20, 40, 100, 100]], ["car"], source=source, **SIZE))
        image = decode_image(bundle["image/jpeg"])
        assert image.getpixel((159, 119)) == pytest.approx(corner, abs=5)
        assert image.getpixel((20, 80))[1] > 100
        assert "car" in bundle["text/plain"]


def test_curves_match_direct_count_and_polyfit():
    rng = np.random.default_rng(0)
    bottoms = rng.uniform(60, 120, 30)
    actual = 600 / (bottoms - 50)
    predicted = actual + rng.normal(0, 1.5, 30)
    boxes = [[5 * row, 0, 5 * row + 4, bottom] for row, bottom in enumerate(bottoms)]
    scene = Scene.of(boxes, ["car"] * 30, depth_m=actual, **SIZE)
    matches = PairMatcher()(Annotations(scene=scene), scene.ordered(predicted, TOLERANCE))
    sweep, curve = ToleranceSweep(), KeypointCurve()
    sweep.add_matches(matches)
    curve.add_matches(matches)

    def compute_relations(depths, limit):
        gaps = [a - b for row, a in enumerate(depths) for b in depths[:row]]
        return np.digitize(gaps, [-limit, limit])

    for factor, metrics in sweep.compute_metrics().items():
        expected = np.mean(
            compute_relations(actual, 2.5) == compute_relations(predicted, 2.5 * factor)
        )
        assert metrics["accuracy"] == pytest.approx(expected)
    fitted = np.polyval(np.polyfit(bottoms, actual, 4), bottoms)
    assert curve.compute_metrics().r_squared == pytest.approx(
        np.corrcoef(fitted, actual)[0, 1] ** 2
    )
