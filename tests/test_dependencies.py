import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
DISTRIBUTIONS = {"PIL": "pillow", "yaml": "pyyaml"}


def test_pyproject_declares_every_imported_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = [*project["dependencies"], *extras["torch"], *extras["ray"]]
    declared = {re.match(r"[\w-]+", item)[0].replace("-", "_") for item in requirements}
    modules = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    undeclared = {DISTRIBUTIONS.get(name, name) for name in packages} - declared
    # Only a caller of `to_supervision` needs supervision.
    assert undeclared == {"nearfar", "supervision"}
