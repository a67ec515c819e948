import json

import numpy as np
import pytest
from helpers.context_scenes import build_context
from helpers.tiny_models import save_yolo
from PIL import Image

import nearfar

# A door, a low-confidence handle inside it, and one with the same score outside.
ROWS = [[20, 4, 44, 60, 0.95, 0], [40, 30, 43, 34, 0.2, 1], [55, 30, 58, 34, 0.2, 1]]
IMAGE = np.zeros((64, 64, 3), dtype=np.uint8)


@pytest.fixture
def model_file(tmp_path):
    return save_yolo(tmp_path / "best.onnx", ROWS, names="{0: 'door', 1: 'handle'}")


def test_predict_promotes_candidate_and_links_by_final_id(model_file):
    model = nearfar.load(model_file)
    assert model.predict(IMAGE, threshold=0.4).labels.tolist() == ["door"]
    scene = model.predict(IMAGE, threshold=0.4, context=build_context("handle within door"))
    by_label = {obj["label"]: obj for obj in scene.to_dict()["objects"]}
    assert (len(scene), by_label["handle"]["box"][0]) == (2, 40)
    assert by_label["handle"]["detector_score"] == pytest.approx(0.2)
    assert scene.extras["links"] == [
        {
            "rule": "handle within door",
            "target": by_label["handle"]["id"],
            "anchor": by_label["door"]["id"],
        }
    ]


@pytest.mark.parametrize(("rule", "status"), [("handle within door", 0), ("handel within door", 2)])
def test_predict_command_validates_rules_against_model(
    model_file, tmp_path, monkeypatch, run_command, rule, status
):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(IMAGE).save("a.png")
    (tmp_path / "rules.yaml").write_text(f"rules: [{rule}]")
    arguments = "predict a.png --model best.onnx --context rules.yaml --json"
    actual_status, stdout, stderr = run_command(*arguments.split())
    assert actual_status == status
    if status:
        assert "did you mean 'handle'" in stderr
    else:
        assert [link["rule"] for link in json.loads(stdout)["links"]] == [rule]
