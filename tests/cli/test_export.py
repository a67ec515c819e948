from pathlib import Path

import pytest

from nearfar.backends import model_directory


@pytest.fixture
def export(tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()
    Path("mine", model_directory.NETWORK).write_text("network")
    model_directory.write_manifest(
        Path("mine"), model_directory.Manifest(kind="keypoint"), [model_directory.NETWORK]
    )

    return lambda *arguments: run_command("export", "mine", *arguments)[0]


@pytest.mark.parametrize(
    ("arguments", "file"),
    [("", "mine.onnx"), ("--out new/", "new/mine.onnx"), ("--out new/a.onnx", "new/a.onnx")],
)
def test_export_writes_to_the_requested_path(export, arguments, file):
    assert export(*arguments.split()) == 0
    assert Path(file).read_text() == "network"


def test_export_rejects_a_non_onnx_output(export):
    Path("photo.jpg").write_text("photo")
    assert export("--out", "photo.jpg") == 2
    assert Path("photo.jpg").read_text() == "photo"
