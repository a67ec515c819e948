"""A loaded model in forked and spawned processes."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import nearfar
from nearfar.backends.model_directory import BUNDLED

EXAMPLE = Path(__file__).parents[2] / "examples" / "street.jpg"
PREAMBLE = """
import gc, multiprocessing, os, sys, threading, nearfar
image, model = sys.argv[1], nearfar.load("street")
def predict_boxes(model):
    return [scene.boxes.tolist() for scene in model.predict_many([image, image])]
expected = predict_boxes(model)
assert expected[0]
def run_forked(function):
    if not (pid := os.fork()):
        sys.exit(0 if function() else 1)  # Unlike multiprocessing, this runs destructors.
    assert os.waitpid(pid, 0)[1] == 0
    return True
def is_correct():
    return predict_boxes(model) == expected
"""
SCRIPTS = {
    "fork": "run_forked(is_correct); assert is_correct()",
    "nested fork": "run_forked(lambda: is_correct() and run_forked(is_correct))",
    "child deletes the model": "run_forked(lambda: globals().pop('model') and gc.collect() >= 0)",
    "parent deleted another model": """
predict_boxes(nearfar.load("street")), gc.collect()
run_forked(is_correct)
""",
    "fork during inference": """
results = model.predict_many([image] * 20)
next(results)
run_forked(is_correct)
assert len(list(results)) == 19
""",
    "spawn": """
with multiprocessing.get_context("spawn").Pool(1) as pool:
    assert pool.apply(model.predict, [image]).to_dict() == model.predict(image).to_dict()
""",
}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("name", SCRIPTS)
def test_predictor_runs_in_a_child_process(name):
    command = [sys.executable, "-c", PREAMBLE + SCRIPTS[name], EXAMPLE]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            assert process.wait(30) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "options",
    [{"context": "citypersons"}, {"tile_size": 640}, {"camera_height_m": 5, "fov_deg": 60}],
    ids=lambda options: next(iter(options)),
)
def test_predictor_pickles_with_its_options(options):
    model = nearfar.load("street").configure(**options)
    expected = model.predict(EXAMPLE).to_dict()
    assert pickle.loads(pickle.dumps(model)).predict(EXAMPLE).to_dict() == expected


def test_predictor_unpickles_in_another_working_directory(tmp_path, monkeypatch):
    shutil.copytree(BUNDLED / "street", tmp_path / "mine")
    monkeypatch.chdir(tmp_path)
    model = nearfar.load("./mine")
    expected = model.predict(EXAMPLE).to_dict()
    monkeypatch.chdir(tmp_path / "mine")
    assert pickle.loads(pickle.dumps(model)).predict(EXAMPLE).to_dict() == expected
