import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers.tiny_models import make_blob_image, save_detr

from nearfar import UsageError
from nearfar.backends.hub import download
from nearfar.backends.hub.embeddings import load_embeddings
from nearfar.detectors.hub import export, loading
from nearfar.detectors.hub.exported_detr import ExportedDetr, ProcessorConfig
from nearfar.detectors.hub.loading import load_hub_detector
from nearfar.detectors.hub.torch_detector import TorchDetector
from nearfar.formats.media.images import read_frame


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    return save_detr(tmp_path_factory.mktemp("detr"))


@pytest.fixture
def detr_copy(detr, tmp_path):
    return shutil.copytree(detr, tmp_path / "copy")


@pytest.mark.parametrize("size", [(300, 170), (90, 400), (48, 64)])
def test_exported_detector_matches_the_transformers_pipeline(detr, size):
    import transformers

    detector = load_hub_detector(detr)
    assert isinstance(detector, ExportedDetr)
    assert detector.classes == ("person", "car", "Tür")
    scene = detector.detect(read_frame(make_blob_image(*size)))
    expected = transformers.pipeline("object-detection", str(detr))(
        make_blob_image(*size), threshold=0.02
    )
    assert scene.labels.tolist() == [item["label"] for item in expected] != []
    scores = sorted(item["score"] for item in expected)
    boxes = np.clip([list(item["box"].values()) for item in expected], 0, size * 2)
    np.testing.assert_allclose(np.sort(scene.scores), scores, atol=0.02)
    np.testing.assert_allclose(np.sort(scene.boxes, 0), np.sort(boxes, 0), atol=1 + max(size) / 100)


def test_exported_detector_runs_without_pytorch(detr):
    load_hub_detector(detr)
    script = (
        "import sys, numpy, nearfar\n"
        "scene = nearfar.load(sys.argv[1]).predict(numpy.zeros((50, 70), 'uint8'), threshold=0)\n"
        "assert scene.order is not None and not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, detr], check=True)


def test_hub_detectors_can_be_pickled(detr):
    frame = read_frame(make_blob_image(90, 70))
    for detector in load_hub_detector(detr), TorchDetector("", detr, device="cpu", threads=None):
        expected = detector.detect(frame).scores.tolist()
        assert pickle.loads(pickle.dumps(detector)).detect(frame).scores.tolist() == expected != []


def test_decode_outputs_matches_transformers_for_sigmoid_scores(tmp_path):
    directory = save_detr(tmp_path, "ConditionalDetr")
    detector, frame = (
        TorchDetector("", directory, device="cpu", threads=None),
        read_frame(make_blob_image(90, 70)),
    )
    outputs = detector.model(frame)
    config = ProcessorConfig(names=detector.names, size={}, resample=2, top_k=100)
    actual = config.decode_outputs(frame, outputs.logits[0].numpy(), outputs.pred_boxes[0].numpy())
    expected = detector.detect(frame)
    assert not detector.uses_softmax
    assert actual.labels.tolist() == expected.labels.tolist() != []
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.02)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)


def test_load_hub_detector_falls_back_to_pytorch_and_caches_the_failure(tmp_path, monkeypatch):
    directory = save_detr(tmp_path, pad_size={"height": 96, "width": 96})
    assert isinstance(load_hub_detector(directory), TorchDetector)
    monkeypatch.setattr(export, "export_detector", lambda *_: pytest.fail("exported again"))
    assert len(load_hub_detector(directory).detect(read_frame(make_blob_image(90, 70)))) > 0


def test_load_hub_detector_exports_changed_weights_again(detr_copy, monkeypatch):
    exported = []
    monkeypatch.setattr(export, "export_detector", lambda _, directory: exported.append(directory))
    load_hub_detector(detr_copy)
    load_hub_detector(detr_copy)
    save_detr(detr_copy, seed=1)
    load_hub_detector(detr_copy)
    assert len(exported) == 2


def test_load_hub_detector_retries_a_failed_export_after_an_upgrade(detr_copy, monkeypatch):
    exported = []
    monkeypatch.setattr(export, "export_detector", lambda _, directory: exported.append(directory))
    for onnxscript_version, expected_count in (("1", 1), ("1", 1), ("2", 2)):
        monkeypatch.setattr(loading, "version", {"onnxscript": onnxscript_version}.get)
        load_hub_detector(detr_copy)
        assert len(exported) == expected_count


@pytest.mark.parametrize("name", ["body.onnx", "head.onnx", "export.json"])
def test_load_hub_detector_exports_again_if_a_cached_file_is_empty(
    detr_copy, tmp_path, monkeypatch, name
):
    exported = []

    def write_export(_, directory):
        exported.append(directory)
        for file_name in ("body.onnx", "head.onnx"):
            (directory / file_name).write_text("network")
        return ProcessorConfig(names=("car",), size={}, resample=2, top_k=None)

    monkeypatch.setenv("NEARFAR_CACHE", str(tmp_path))
    monkeypatch.setattr(export, "export_detector", write_export)
    load_hub_detector(detr_copy), load_hub_detector(detr_copy)
    (exported[0] / name).write_text("")
    load_hub_detector(detr_copy)
    assert len(exported) == 2


def test_load_hub_detector_uses_pytorch_with_an_unwritable_cache(detr_copy, monkeypatch):
    monkeypatch.setattr(loading, "get_cache_directory", lambda: detr_copy / "config.json")
    assert isinstance(load_hub_detector(detr_copy), TorchDetector)


def test_load_hub_detector_rejects_pickled_weights(detr_copy):
    (detr_copy / "model.safetensors").rename(detr_copy / "pytorch_model.bin")
    with pytest.raises(UsageError, match="never opens pickled weights"):
        load_hub_detector(detr_copy)


def test_load_hub_detector_never_runs_remote_code(detr_copy):
    (detr_copy / "own.py").write_text(f"open({str(detr_copy / 'ran')!r}, 'w')")
    (detr_copy / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}'
    )
    with pytest.raises(UsageError, match="cannot be loaded"):
        load_hub_detector(detr_copy)
    assert not (detr_copy / "ran").exists()


def test_load_hub_detector_rejects_missing_weights(detr_copy):
    from safetensors.numpy import load_file, save_file

    weights = load_file(detr_copy / "model.safetensors")
    save_file(
        {k: v for k, v in weights.items() if "bbox" not in k}, detr_copy / "model.safetensors"
    )
    with pytest.raises(UsageError, match="its weights lack bbox"):
        load_hub_detector(detr_copy)


def test_load_hub_detector_rejects_an_absent_gpu(detr):
    with pytest.raises(UsageError, match="no such GPU"):
        load_hub_detector(detr, device="cuda:99")


def test_load_hub_detector_reports_an_unknown_id_without_telemetry(monkeypatch):
    import huggingface_hub

    def raise_not_found(*_, **__):
        assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
        raise OSError("404 Client Error")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_not_found)
    with pytest.raises(UsageError, match=r"'facebook/detr-resnet-5' .* check its spelling"):
        load_hub_detector("facebook/detr-resnet-5")
    assert os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"


@pytest.mark.parametrize(
    ("error_type", "message", "expected"),
    [("ProxyError", "403 Forbidden", "403 Forbidden"), ("ReadTimeout", "", "ReadTimeout")],
)
def test_hub_loaders_report_an_http_client_error(monkeypatch, error_type, message, expected):
    import huggingface_hub
    import transformers
    from huggingface_hub.utils import httpx

    def raise_error(*_, **__):
        raise getattr(httpx, error_type)(message)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_error)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", raise_error)
    with pytest.raises(UsageError, match=f"'owner/name' .*{expected}"):
        load_hub_detector("owner/name")
    with pytest.raises(UsageError, match=f"owner/name .*{expected}"):
        load_embeddings(["door"], "owner/name")


def test_load_hub_detector_names_the_missing_extra(monkeypatch):
    monkeypatch.setattr(download, "find_spec", lambda _: None)
    with pytest.raises(UsageError, match=r"\[torch\] extra"):
        load_hub_detector("facebook/detr-resnet-50")
