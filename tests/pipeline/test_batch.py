import json
from pathlib import Path

import pytest
from helpers import fake_model
from PIL import Image

import nearfar
from nearfar.pipeline import factory
from nearfar.pipeline.batch import Batch
from nearfar.pipeline.worker import Job


def test_batch_run_writes_outputs_and_returns_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(factory, "load", fake_model.load_predictor)
    for car_count in (1, 2):
        Image.new("L", (99, 99), car_count).save(f"{car_count}.png")
    Path("3.png").touch()
    with pytest.raises(nearfar.UsageError, match="set the job's `draw`"):
        Batch(["*.png"], Job(), "out/")

    (error,) = Batch(["*.png"], Job(draw=nearfar.draw), "out/").run()
    scenes = map(json.loads, Path("out/scenes.jsonl").read_text().splitlines())
    assert "3.png" in str(error)
    assert [len(scene["objects"]) for scene in scenes] == [1, 2]
    names = sorted(path.name for path in Path("out").iterdir())
    assert names == ["1.nearfar.jpg", "2.nearfar.jpg", "scenes.jsonl"]
