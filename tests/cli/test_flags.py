import pytest
from typer.main import get_command

import nearfar
from nearfar.cli.app import app
from nearfar.cli.flags import FLAGS


def list_flags(command):
    flags = {flag for parameter in command.params for flag in parameter.opts}
    return flags.union(*map(list_flags, getattr(command, "commands", {}).values()))


def test_flag_table_names_only_existing_flags():
    assert set(FLAGS.values()) <= list_flags(get_command(app))


def test_error_names_the_parameter_in_python_and_the_flag_in_the_command(run_command, tmp_path):
    with pytest.raises(nearfar.UsageError, match=r"`fov_deg=200\.0` must lie"):
        nearfar.order([], image_size=(9, 9), fov_deg=200.0)
    (path := tmp_path / "in.jsonl").write_text('{"width": 9, "height": 9, "objects": []}')
    assert "error: --fov-deg 200.0 must lie" in run_command("order", path, "--fov-deg", 200)[2]
