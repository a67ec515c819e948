"""The generated reference is current, and the docstrings behind it are complete."""

import ast
import re

import pytest
from generate_reference import PAGES, iter_public_definitions, read_scene_fields

from nearfar import Scene, Tolerance

DEFINITIONS = list(iter_public_definitions())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_is_current(page):
    assert page.read_text("utf-8") == PAGES[page](), "run scripts/generate_reference.py"


@pytest.mark.parametrize(
    ("name", "node", "docstring"), DEFINITIONS, ids=[name for name, *_ in DEFINITIONS]
)
def test_docstring_has_args_returns_and_example(name, node, docstring):
    assert re.search(r"^Example:\n +>>> ", docstring, re.M)
    if isinstance(node, ast.FunctionDef):
        parameters = {item.arg for item in ast.walk(node.args) if isinstance(item, ast.arg)}
        section = "".join(re.findall(r"^Args:\n((?: +.*\n)+)", docstring, re.M))
        assert set(re.findall(r"^    \**(\w+):", section, re.M)) == parameters - {"self", "cls"}
        if ast.unparse(node.returns) != "None":
            assert re.search(r"^(Returns|Yields):$", docstring, re.M)


def test_scene_fields_equal_json_keys():
    scene = Scene.of([], [], width=9, height=9, time_s=0.0, cut=True, links=(), dropped=())
    assert scene.ordered([], Tolerance(1, "m")).to_dict().keys() == read_scene_fields().keys()
