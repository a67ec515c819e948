import numpy as np
import pytest
from helpers.tiny_models import make_blob_image, save_yolo

import nearfar
from nearfar import InputError, Tolerance, UsageError
from nearfar.detectors.base import Detector
from nearfar.formats.media.images import read_frame
from nearfar.pipeline.predictor import Predictor

ROWS = [[40, 30, 43, 38, 0.9, 0], [10, 26, 20, 56, 0.8, 0], [50, 28, 55, 44, 0.1, 0]]
IMAGE = make_blob_image(640, 640)


@pytest.fixture
def yolo_path(tmp_path):
    return save_yolo(tmp_path / "best.onnx", ROWS)


def test_predict_orders_boxes_after_threshold(yolo_path):
    scene = nearfar.load(yolo_path).predict(IMAGE, focal_px=700, camera_height_m=1.4)
    boxes, options = np.multiply(ROWS, 10)[:2, :4], {"focal_px": 700, "camera_height_m": 1.4}
    expected = nearfar.order(boxes, ["person"] * 2, image_size=IMAGE.size, **options)
    assert scene.scores.tolist() == [0.8, 0.9]
    assert scene.depth_m.tolist() == expected.depth_m.tolist()


def test_predict_with_camera_height_replaces_detector_order(yolo_path):
    class ReversedDetector(Detector):
        classes, threshold, same_depth = ("person",), 0.5, Tolerance(2.5, "m")

        def detect(self, frame):
            scene = nearfar.load(yolo_path).detector.detect(frame)
            return scene.ordered(scene.boxes[:, 3], self.same_depth)

    predictor = Predictor(ReversedDetector())
    assert predictor.predict(IMAGE).scores.tolist() == [0.9, 0.8]
    scene = predictor.predict(IMAGE, camera_height_m=1.4, focal_px=100)
    assert (scene.scores.tolist(), str(scene.same_depth)) == ([0.8, 0.9], "2.5m")


def test_predict_finds_depth_map_by_image_stem(yolo_path, tmp_path):
    for name in ("a", "b"):
        IMAGE.save(tmp_path / f"{name}.jpg")
    (maps := tmp_path / "maps").mkdir()
    np.save(maps / "a.npy", np.tile(np.where(np.arange(640) < 320, 9.0, 2.0), (640, 1)))
    model = nearfar.load(yolo_path, depth_maps=maps, depth_kind="metres")
    scene = model.predict(tmp_path / "a.jpg")
    assert (scene.scores.tolist(), scene.depth_m.tolist()) == ([0.9, 0.8], [2, 9])
    with pytest.raises(InputError, match=r"b\.jpg: .* no depth map b\.npy"):
        model.predict(tmp_path / "b.jpg")
    with pytest.raises(UsageError, match="has no name"):
        model.predict(read_frame(IMAGE))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("genral", {}, "did you mean 'general'"),
        ("runs/absent", {}, "no model 'runs/absent'"),
        ("unfinished", {}, "still in training: model.json is missing"),
        ("weights/absent.onnx", {}, "no model"),
        ("best.pt", {}, "yolo export model=best.pt format=onnx"),
        ("best.onnx", {"device": "cuda"}, "runs on the CPU"),
        ("best.onnx", {"depth_kind": "metres"}, "need `depth_maps`"),
        ("best.onnx", {"depth_maps": "runs", "depth_model": "runs"}, "not both"),
        ("orderer", {}, "does not find objects"),
    ],
)
def test_load_rejects_invalid_model(yolo_path, monkeypatch, name, options, message):
    monkeypatch.chdir(yolo_path.parent)
    (yolo_path.parent / "runs").mkdir()
    (yolo_path.parent / "unfinished").mkdir()
    (yolo_path.parent / "unfinished" / "weights.safetensors").touch()
    with pytest.raises(UsageError, match=message):
        nearfar.load(name, **options)
