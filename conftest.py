"""The environment of the tests and of the doctests in src."""

import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    os.environ["NEARFAR_CACHE"] = str(tmp_path_factory.mktemp("cache"))
