import os
import sys
from pathlib import Path

import pytest

from nearfar.cli.app import main

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(os.environ.get("NEARFAR_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("needs the KITTI and COCO samples: set NEARFAR_DATA to their directory")
    return directory


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Run `nearfar` in this process, and return its exit status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["nearfar", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run
