"""The bundled model, as it ships."""

import io
import json
import math
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import nearfar
from nearfar.backends import model_directory
from nearfar.backends.letterbox import letterbox_image
from nearfar.backends.networks.keypoint.loading import load_engine
from nearfar.backends.openvino_engine import Engine
from nearfar.core.boxes import compute_iou
from nearfar.detectors.keypoint import KeypointDetector
from nearfar.formats.datasets import read_dataset
from nearfar.formats.media.images import read_frame
from nearfar.metrics.order import score_order
from nearfar.pipeline.predictor import Predictor
from nearfar.training.model_export import export_model

ROOT = Path(__file__).parents[2]
EXAMPLE, STREET = ROOT / "examples" / "street.jpg", model_directory.BUNDLED / "street"
# The example's pedestrians, from the lowest bottom edge to the highest, then its two vehicles.
OBJECTS = np.array(
    [
        [336, 383, 391, 527],
        [494, 236, 531, 336],
        [644, 200, 681, 299],
        [355, 154, 386, 230],
        [176, 157, 209, 231],
        [116, 140, 145, 214],
        [648, 44, 723, 101],
        [733, 50, 768, 95],
    ]
)
LABELS = ["person"] * 6 + ["car"] * 2


@pytest.fixture(scope="module")
def street():
    return nearfar.load()


def get_object_depths(scene, scale=1):
    overlaps = compute_iou(OBJECTS * scale, scene.boxes)
    assert (overlaps.max(1) > 0.6).all()
    return scene.order[overlaps.argmax(1)]


def test_predict_ranks_example_objects_by_depth(street):
    scene = street.predict(EXAMPLE)
    assert scene.labels[compute_iou(OBJECTS, scene.boxes).argmax(1)].tolist() == LABELS
    assert len(scene) <= len(OBJECTS) + 4  # The model card lists the false positives.
    depths = get_object_depths(scene)
    assert depths[0] < depths[1] < depths[2] < min(depths[3:6]) < max(depths[3:6]) < min(depths[6:])
    assert scene.ids.tolist() == list(range(len(scene)))
    assert scene.depth_m is None and len(scene.relations) == math.comb(len(scene), 2)


def test_predict_depth_scales_with_focal_length_and_not_resolution(street):
    image = Image.open(EXAMPLE)
    depths_m = get_object_depths(street.predict(image, focal_px=1000))
    telephoto = street.predict(image, focal_px=np.float32(2000))
    assert get_object_depths(telephoto) == pytest.approx(2 * depths_m, rel=1e-3)
    assert (
        json.loads(json.dumps(telephoto.to_dict()))["objects"][0]["depth_m"] == telephoto.order[0]
    )
    half = street.predict(image.reduce(2), focal_px=500, threshold=0.15)
    assert get_object_depths(half, 0.5) == pytest.approx(depths_m, rel=0.15)


def test_predict_reads_focal_length_from_kitti_calibration(street, tmp_path):
    for name in ("image_2", "calib"):
        (tmp_path / name).mkdir()
    image = shutil.copy(EXAMPLE, tmp_path / "image_2" / "000007.jpg")
    (tmp_path / "calib" / "000007.txt").write_text("P2: 700 0 384 0 0 700 288 0 0 0 1 0\n")
    assert street.predict(image).focal_px == 700
    assert street.predict(image, focal_px=900).focal_px == 900


def test_predict_many_matches_predict(street, tmp_path):
    (tmp_path / "broken.jpg").write_text("not an image")
    rgb = np.asarray(Image.open(EXAMPLE))
    images = [EXAMPLE, rgb[:, ::-1], tmp_path / "broken.jpg", Image.open(EXAMPLE), np.zeros(7), rgb]
    actual = list(street.predict_many(images, focal_px=900))
    assert "broken.jpg" in str(actual[2])
    assert all(isinstance(actual[index], nearfar.InputError) for index in (2, 4))
    for index in (0, 1, 3, 5):
        assert actual[index].to_dict() == street.predict(images[index], focal_px=900).to_dict()
    with pytest.raises(nearfar.UsageError, match="a list of images"):
        next(street.predict_many(EXAMPLE))


def test_predict_many_accepts_a_reused_buffer(street):
    rgb = np.asarray(Image.open(EXAMPLE))
    buffer = np.empty_like(rgb)

    def refill_buffer():
        for image in (rgb, 0, rgb, 0):
            buffer[:] = image
            yield buffer

    counts = [len(scene) for scene in street.predict_many(refill_buffer())]
    assert counts == [len(street.predict(rgb)), 0] * 2


def test_predict_ignores_stale_cached_outputs(street):
    frame = street.detector.precompute_outputs(read_frame(EXAMPLE))
    assert len(street.predict(frame)) >= len(OBJECTS)
    assert len(street.predict(replace(frame, rgb=np.zeros_like(frame.rgb)))) == 0


def test_predict_accepts_negative_strides(street):
    rgb = np.asarray(Image.open(EXAMPLE))
    bgr = rgb[..., ::-1].copy()
    assert street.predict(bgr[..., ::-1]).to_dict() == street.predict(rgb).to_dict()


@pytest.mark.parametrize("shape", [(1, 1), (2, 9000), (3000, 20), (375, 1242)])
def test_predict_returns_empty_scene_for_blank_image(street, shape):
    assert street.predict(np.full((*shape, 3), 128, np.uint8)).to_dict()["objects"] == []


def test_order_is_finite_when_no_candidate_stands_on_the_ground(street):
    noise = (np.random.default_rng(0).integers(0, 2, (375, 1242, 3)) * 255).astype(np.uint8)
    assert np.isfinite(street.predict(noise, threshold=0).order).all()


@pytest.mark.parametrize("size", [(100, 100), (640, 480), (1242, 375), (1080, 1920), (8000, 900)])
def test_letterbox_preserves_aspect_ratio(size):
    canvas, resized_size = letterbox_image(np.zeros((*size[::-1], 3), np.uint8), 160_000)
    assert resized_size[0] / resized_size[1] == pytest.approx(size[0] / size[1], rel=0.005)
    assert resized_size[0] * resized_size[1] == pytest.approx(160_000, rel=0.01)
    assert (canvas == 0).all(2).sum() == resized_size[0] * resized_size[1]
    assert canvas.shape[0] % 32 == canvas.shape[1] % 32 == 0


def load_in_onnx_runtime(street, path):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return KeypointDetector(
        street.detector.manifest,
        lambda image: dict(zip(names, session.run(None, {"image": image}), strict=True)),
    )


@pytest.mark.parametrize(("float32", "atol_px", "rtol"), [(True, 0.02, 1e-3), (False, 4, 0.1)])
def test_export_matches_pytorch(street, tmp_path, float32, atol_px, rtol):
    export_model("street", tmp_path / "street.onnx", float32=float32)
    assert {node.domain for node in onnx.load(tmp_path / "street.onnx").graph.node} == {""}
    image = Image.open(EXAMPLE).crop((100, 180, 740, 540))
    in_pytorch = KeypointDetector(
        street.detector.manifest, load_engine(STREET, street.detector.manifest, "cpu")
    )
    expected = Predictor(in_pytorch).predict(image, threshold=0.45)
    assert len(expected) >= 2
    exported = Predictor(load_in_onnx_runtime(street, tmp_path / "street.onnx"))
    for model in [exported] if float32 else [exported, street]:
        actual = model.predict(image)
        rows = compute_iou(expected.boxes, actual.boxes).argmax(1)
        assert actual.boxes[rows] == pytest.approx(expected.boxes, abs=atol_px)
        assert actual.order[rows] == pytest.approx(expected.order, rel=rtol)


def test_export_runs_standalone_as_documented(tmp_path, monkeypatch, capsys):
    export_model("street", tmp_path / "street.onnx")
    shutil.copytree(EXAMPLE.parent, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "export.md").read_text(), re.S)[0], {})
    printed = re.findall(r"(\w+) \[(.*)\]", capsys.readouterr().out)
    overlaps = compute_iou(OBJECTS, np.array([box.split() for _, box in printed], dtype=float))
    assert (overlaps.max(1) > 0.6).all() and overlaps[0].argmax() == 0
    assert [printed[row][0] for row in overlaps.argmax(1)] == LABELS


def test_engine_cache_preserves_results_and_detects_changed_file(street, tmp_path, monkeypatch):
    monkeypatch.setenv("NEARFAR_CACHE", str(tmp_path / "cache"))
    path = shutil.copy(STREET / "network.onnx", tmp_path / "network.onnx")
    image = np.asarray(Image.open(EXAMPLE))[None, 128:352, :320].copy()
    expected = Engine(path, cached=False)(image)
    for _ in ("cold", "warm"):
        np.testing.assert_equal(Engine(path)(image), expected)
    path.write_bytes(b"no network")
    with pytest.raises(nearfar.UsageError, match="cannot be run"):
        Engine(path)(image)


def test_engine_result_is_independent_of_previous_shapes(tmp_path, monkeypatch):
    monkeypatch.setenv("NEARFAR_CACHE", str(tmp_path))
    images = [
        np.asarray(Image.open(EXAMPLE))[None, 128:352, :width].copy() for width in (320, 352, 384)
    ]
    engine = Engine(STREET / "network.onnx")
    last = [engine(image) for image in images][-1]
    assert len(list(tmp_path.glob("compiled/*/network.xml"))) == 2
    np.testing.assert_equal(last, Engine(STREET / "network.onnx")(images[-1]))


def test_predict_imports_neither_pytorch_nor_telemetry():
    script = f"""
import sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and print(event))
import nearfar
assert len(nearfar.load().predict({str(EXAMPLE)!r}))
print(*{{"torch", "cv2", "onnxruntime", "openvino_telemetry"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("network.onnx", lambda content: content[:-9], "corrupt: network.onnx is not the file"),
        ("model.json", lambda content: content[:40], "corrupt: model.json"),
        ("model.json", lambda content: content.replace(b'"pixels"', b'"pixel"'), "corrupt"),
        ("model.json", lambda content: content.replace(b'mat": 1', b'mat": 2'), "upgrade nearfar"),
    ],
)
def test_load_rejects_corrupt_or_newer_directory(tmp_path, name, corrupt, message):
    copy = shutil.copytree(STREET, tmp_path / "copy")
    (copy / name).write_bytes(corrupt((copy / name).read_bytes()))
    with pytest.raises(nearfar.UsageError, match=message):
        nearfar.load(copy)


def test_bundled_recipe_equals_committed_recipe():
    committed = ROOT / "recipes" / "street-second.yaml"
    assert (STREET / "recipe.yaml").read_bytes() == committed.read_bytes()


def test_predict_meets_accuracy_bounds_on_kitti(street, shared_data):
    images = read_dataset(shared_data / "kitti", "val").images
    scenes = street.predict_many(annotations.image for annotations in images)
    metrics = score_order(zip(images, scenes, strict=True))
    assert metrics["end_to_end_f1"] > 0.585 and metrics["abs_rel"] < 0.08


def test_predict_reads_bytes_and_file_objects(street):
    content = Path(EXAMPLE).read_bytes()
    expected = street.predict(EXAMPLE).to_dict() | {"source": None}

    def open_files():
        with Path(EXAMPLE).open("rb") as file:
            yield file
        written = io.BytesIO()
        written.write(content)
        yield from (written, bytearray(content), memoryview(content))

    scenes = [street.predict(content), *street.predict_many(open_files())]
    assert [scene.to_dict() for scene in scenes] == [expected] * 5
    assert nearfar.draw(scenes[0], content).tobytes() == nearfar.draw(scenes[0], EXAMPLE).tobytes()
    for single in (content, io.BytesIO(content)):
        with pytest.raises(nearfar.UsageError, match="a list of images"):
            next(street.predict_many(single))
