"""What an earlier nearfar saved loads completely, and gives the same results.

The files stand for those on users' disks, so they are never made again: if a test here fails,
fix the code, or raise the format's version and add a directory for it. The networks have random
weights, and the context was fitted on synthetic scenes.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import nearfar
from nearfar.backends import model_directory
from nearfar.backends.manifests import DetectorManifest, KeypointManifest
from nearfar.backends.networks import loading as detectors
from nearfar.backends.networks.keypoint import loading as keypoint
from nearfar.detectors.keypoint import KeypointDetector
from nearfar.detectors.onnx_detector import OnnxDetector
from nearfar.formats.detections.reader import read_detections
from nearfar.formats.media.images import Frame, read_frame

STORED = Path(__file__).parent / "format1"
SCENES = [json.loads(line) for line in (STORED / "scenes.jsonl").read_bytes().splitlines()]
PYTORCH_LOADERS = {
    "keypoint": (KeypointManifest, KeypointDetector, keypoint.load_engine),
    "faster_rcnn": (DetectorManifest, OnnxDetector, detectors.load_engine),
}


@pytest.mark.parametrize("kind", PYTORCH_LOADERS)
def test_stored_model_reproduces_detections_in_onnx_and_pytorch(tmp_path, kind):
    shutil.unpack_archive(STORED / f"{kind}.zip", tmp_path)
    manifest_type, model_type, engine = PYTORCH_LOADERS[kind]
    manifest = model_directory.read_manifest(tmp_path, manifest_type)
    frame = Frame(rgb=read_frame(STORED / "picture.png").rgb, width=192, height=160, focal_px=200)
    recorded = json.loads((STORED / "detections.json").read_text())[kind]
    for model in (
        nearfar.load(tmp_path).detector,
        model_type(manifest, engine(tmp_path, manifest, "cpu")),
    ):
        assert model.classes == ("post", "crate")
        ranked = sorted(model.detect(frame).objects, key=lambda obj: -obj.score)
        for actual, expected in zip(ranked[: len(recorded)], recorded, strict=True):
            assert actual.label == expected["label"]
            for key in expected.keys() - {"label"}:
                assert getattr(actual, key) == pytest.approx(expected[key], rel=2e-3), key


@pytest.mark.parametrize("data", SCENES)
def test_stored_orderer_reproduces_depths(data):
    objects = [{key: obj[key] for key in ("id", "label", "box")} for obj in data["objects"]]
    scene = nearfar.order(data | {"objects": objects[::-1]}, orderer=STORED / "orderer")
    for actual, expected in zip(scene.objects, data["objects"], strict=True):
        assert (actual.id, actual.depth_m is None) == (expected["id"], expected["depth_m"] is None)
        stored = [expected["order"], expected["order_std"]]
        assert [actual.order, actual.order_std] == pytest.approx(stored, rel=5e-3)


def test_stored_context_reproduces_scores():
    data = json.loads((STORED / "context-scene.json").read_text())
    scene = nearfar.load_context(STORED / "context").refine(data)
    expected = [obj["expected"] for obj in data["objects"]]
    np.testing.assert_allclose(scene.scores, expected, atol=2e-4)
    assert {"rule": "handle within door", "target": 1, "anchor": 0} in scene.extras["links"]


def test_stored_scenes_round_trip_every_key():
    for scene, data in zip(read_detections(STORED / "scenes.jsonl"), SCENES, strict=True):
        assert scene.to_dict() == data


def test_newer_model_format_requests_an_upgrade(tmp_path):
    manifest_path = (
        shutil.copytree(STORED / "orderer", tmp_path / "later") / model_directory.MANIFEST
    )
    manifest_path.write_text(
        json.dumps(json.loads(manifest_path.read_text()) | {"format": model_directory.FORMAT + 1})
    )
    with pytest.raises(nearfar.UsageError, match="upgrade nearfar"):
        nearfar.order(SCENES[0], orderer=manifest_path.parent)
