import numpy as np
import pytest
from helpers.tiny_models import make_blob_image, save_yolo

from nearfar import UsageError
from nearfar.core import boxes
from nearfar.detectors.yolo import YoloDetector
from nearfar.formats.media.images import read_frame

# A 200×100 image fills rows 16 to 48 of a 64×64 input, at 0.32 of its size.
FRAME = read_frame(make_blob_image(200, 100))
# Center, size and two class scores. The second row repeats the first; the third is another class.
CLASSIC = np.array(
    [
        [16, 32, 16, 16, 0.9, 0.1],
        [16.5, 32, 16, 16, 0.8, 0.1],
        [16, 32, 16, 16, 0.1, 0.7],
        [60, 44, 16, 16, 0.6, 0.0],
        [40, 32, 8, 8, 0.001, 0.0],
        [32, 4, 8, 8, 0.5, 0.0],
        [0, 0, 0, 0, 0.0, 0.0],
    ]
)
END_TO_END = [[8, 24, 24, 40, 0.9, 0], [8, 24, 24, 40, 0.7, 1], [52, 36, 68, 52, 0.6, 0], [0] * 6]
MASK_COLUMNS = np.full((7, 32), 5.0)


@pytest.mark.parametrize(
    ("output", "metadata"),
    [
        (CLASSIC.T, {}),
        (np.hstack([CLASSIC, MASK_COLUMNS]).T, {"task": "segment"}),
        (END_TO_END, {"end2end": True}),
        (END_TO_END, {}),
        (np.hstack([END_TO_END, MASK_COLUMNS[:4]]), {"task": "segment", "args": {"nms": True}}),
        (np.insert(CLASSIC * [1, 1, 1, 1, 2, 2], 4, 0.5, axis=1), {"task": None, "imgsz": None}),
    ],
    ids=["classic", "segment", "end to end", "YOLOv10", "embedded NMS", "YOLOv5"],
)
def test_yolo_decodes_every_output_layout_to_the_same_boxes(tmp_path, output, metadata):
    detector = YoloDetector(save_yolo(tmp_path / "best.onnx", output, **metadata))
    scene = detector.detect(FRAME)
    assert detector.classes == ("person", "Tür")
    assert scene.labels.tolist() == ["person", "Tür", "person"]
    assert scene.scores.tolist() == [0.9, 0.7, 0.6]
    assert scene.boxes.tolist() == [[25, 25, 75, 75], [25, 25, 75, 75], [162.5, 62.5, 200, 100]]


def test_yolo_pads_a_dynamic_input_only_to_its_stride(tmp_path):
    path = save_yolo(tmp_path / "best.onnx", [[8, 8, 24, 24, 0.9, 0]], ("n", 3, "h", "w"))
    assert YoloDetector(path).detect(FRAME).boxes.tolist() == [[25, 25, 75, 75]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"names": None}, "does not name its classes"),
        ({"names": None, "classes": '["car"]'}, "it is for other runtimes"),
        ({"names": "open('x')"}, "'names' in its metadata cannot be read"),
        ({"task": "obb"}, "no upright boxes"),
        ({"head": "RTDETRDecoder"}, "RT-DETR"),
        ({"shape": (4, 3, 64, 64)}, "batch=1"),
        ({"names": list("abcdef")}, "not that of a YOLO with 6 classes"),
    ],
)
def test_yolo_rejects_other_networks(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        YoloDetector(save_yolo(tmp_path / "best.onnx", CLASSIC.T, **settings)).detect(FRAME)


def test_yolo_names_a_corrupt_file(tmp_path):
    (tmp_path / "best.onnx").write_text("version https://git-lfs")
    with pytest.raises(UsageError, match=r"best\.onnx cannot be run"):
        YoloDetector(tmp_path / "best.onnx")


@pytest.mark.parametrize(
    ("network", "settings"),
    [("yolo11n", {}), ("yolo11n-seg", {"dynamic": True}), ("yolo26n", {"nms": False})],
)
def test_yolo_matches_ultralytics(tmp_path, monkeypatch, network, settings):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.chdir(tmp_path)
    ultralytics = pytest.importorskip("ultralytics", reason="Ultralytics is AGPL: not a dependency")
    import torch

    torch.manual_seed(0)
    model = ultralytics.YOLO(f"{network}.yaml")
    # Untrained, it detects nothing. With batch norms fitted to the image, it gives detections.
    image, padded = make_blob_image(160, 96), np.full((1, 160, 160, 3), 114, dtype=np.float32)
    padded[0, 32:128] = image
    for name, layer in model.model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
        elif "cv3" in name and getattr(layer, "out_channels", 0) == 80 and layer.bias is not None:
            layer.bias.data.fill_(-2)
    with torch.no_grad():
        model.model.train()(torch.from_numpy(padded / 255).permute(0, 3, 1, 2))
    path = tmp_path / model.export(format="onnx", imgsz=160, simplify=False, **settings)

    expected = ultralytics.YOLO(path).predict(image, imgsz=160, conf=0.1)[0].boxes[:20]
    actual = YoloDetector(path).detect(read_frame(image))
    has_area = boxes.box_areas(expected.xyxy.numpy()) > 1
    gaps = np.abs(expected.data.numpy()[has_area, None, :5] - np.c_[actual.boxes, actual.scores])
    assert has_area.sum() >= 5
    assert (gaps <= [0.1, 0.1, 0.1, 0.1, 1e-3]).all(axis=2).any(axis=1).all()
