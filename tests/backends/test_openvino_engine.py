import shutil
import subprocess
import sys

import numpy as np
import pytest

from nearfar.backends.model_directory import BUNDLED, NETWORK
from nearfar.backends.openvino_engine import Engine, import_openvino

INPUT, EXPECTED = np.float32([10, 20]), [11, 22]


@pytest.fixture
def network(tmp_path, monkeypatch):
    """y = x + (1, 2), in OpenVINO's own format, so that the tests need no extra."""
    monkeypatch.setenv("NEARFAR_CACHE", str(tmp_path / "cache"))
    openvino = import_openvino()
    x = openvino.opset13.parameter([-1], np.float32)
    y = openvino.opset13.add(x, np.float32([1, 2]))
    y.output(0).set_names({"y"})
    openvino.save_model(openvino.Model([y], [x]), tmp_path / "a.xml", compress_to_fp16=False)
    return tmp_path / "a.xml"


# A separate process, since only a process's first arrays can deadlock.
CONCURRENT_SCRIPT = """
import builtins, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from nearfar.backends.openvino_engine import Engine, import_openvino

Engine(Path(sys.argv[1]))
barrier, byte = threading.Barrier(2), import_openvino().Type.u8
# OpenVINO imports while it initializes. A sleep there lets the other thread run.
original = builtins.__import__
builtins.__import__ = lambda *args, **kwargs: time.sleep(0.01) or original(*args, **kwargs)
def get_item_size(_):
    barrier.wait()
    return byte.to_dtype().itemsize
print(*ThreadPoolExecutor(2).map(get_item_size, range(2)))
"""


def test_engine_does_not_deadlock_on_concurrent_first_inputs(network):
    assert (
        subprocess.check_output([sys.executable, "-c", CONCURRENT_SCRIPT, network], timeout=30)
        == b"1 1\n"
    )


CORRUPTIONS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("suffixes", [".xml", ".bin", ".blob", ".bin .blob", ".xml .bin .blob"])
def test_engine_compiles_again_with_a_corrupt_cache(network, tmp_path, suffixes, corruption):
    Engine(network)(INPUT)
    paths = [path for suffix in suffixes.split() for path in tmp_path.glob(f"cache/**/*{suffix}")]
    assert len(paths) == len(suffixes.split())
    for path in paths:
        path.chmod(0o600)
        CORRUPTIONS[corruption](path)
    assert Engine(network)(INPUT)["y"].tolist() == EXPECTED
    assert next(tmp_path.glob("cache/**/network.xml")).read_text().endswith("</net>\n")


def test_engine_runs_if_the_cache_is_deleted_after_loading(network, tmp_path):
    Engine(network)(INPUT)
    engine = Engine(network)
    shutil.rmtree(tmp_path / "cache")
    assert engine(INPUT)["y"].tolist() == EXPECTED


@pytest.mark.parametrize(
    ("default", "allow_bfloat16", "expected"),
    [("f16", True, "f32"), ("bf16", True, "bf16"), ("bf16", False, "f32")],
)
def test_engine_never_selects_float16(network, monkeypatch, default, allow_bfloat16, expected):
    openvino, hints = import_openvino(), []
    compile_model = openvino.Core.compile_model

    def record_hint(core, model, device, settings):
        hints.append(settings["INFERENCE_PRECISION_HINT"])
        return compile_model(core, model, device)

    monkeypatch.setattr(openvino.Core, "get_property", lambda *_: getattr(openvino.Type, default))
    monkeypatch.setattr(openvino.Core, "compile_model", record_hint)
    Engine(network, allow_bfloat16=allow_bfloat16, any_shape=True)(INPUT)
    assert hints == [expected]


CONVERT_SCRIPT = """
import sys, nearfar
def reject_socket(event, _):
    assert not event.startswith("socket.")
sys.addaudithook(reject_socket)
nearfar.load()
import openvino
assert "openvino.tools.ovc" not in sys.modules and not hasattr(openvino, "missing")
from openvino import convert_model
print(convert_model(sys.argv[1]).input().any_name, "openvino_telemetry" in sys.modules)
"""


def test_load_keeps_convert_model_available_without_telemetry():
    network = BUNDLED / "street" / NETWORK
    assert (
        subprocess.check_output([sys.executable, "-c", CONVERT_SCRIPT, network]) == b"image False\n"
    )
