"""Write docs/api.md and docs/fields.md from docstrings: python scripts/generate_reference.py"""

import ast
import inspect
import re
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from textwrap import dedent

import nearfar
from nearfar.core.context_results import DroppedObject, Link

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Generated from docstrings by scripts/generate_reference.py. -->"
# The import paths that the manual shows besides `nearfar.__all__`, and the classes they return.
IMPORT_PATHS = """
    pipeline.predictor.Predictor pipeline.api.Context
    ordering.orderer.load_orderer ordering.orderer.Orderer
    formats.datasets.read_dataset formats.citypersons_plus.build
    metrics.evaluation.evaluate metrics.evaluation.Evaluation
    metrics.perturbations.STUDY metrics.perturbations.Noise metrics.perturbations.Warp
    display.report.Report display.report.scores.ScoreReport
"""
PUBLIC_NAMES = [f"nearfar.{name}" for name in (*nearfar.__all__, *IMPORT_PATHS.split())]
INTERNAL_METHODS = {
    "resolve_override",
    "resolve_for_focal",
    "to_axis",
    "transform_annotations",
    "transform_frame",
}


def parse_definition(value):
    return ast.parse(dedent(inspect.getsource(value))).body[0]


def read_attribute_docs(statements):
    """Return the docstring of each annotated assignment and property, by name."""
    docs = {}
    for node, following in pairwise([*statements, None]):
        if isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr):
            docs[node.target.id] = inspect.cleandoc(following.value.value)
        elif is_property(node):
            docs[node.name] = ast.get_docstring(node)
    return {name: text for name, text in docs.items() if not name.startswith("_")}


def is_property(node):
    return "property" in map(ast.unparse, getattr(node, "decorator_list", ()))


def iter_public_definitions():
    """Yield (name, syntax node, docstring) for each public name and method; no node if constant."""
    for path in PUBLIC_NAMES:
        value = resolve_name(path)
        if not callable(value):
            module, _, name = path.rpartition(".")
            statements = ast.parse(inspect.getsource(resolve_name(module))).body
            yield path, None, read_attribute_docs(statements)[name]
            continue
        definition = parse_definition(value)
        yield path, definition, ast.get_docstring(definition) or ""
        for node in definition.body if inspect.isclass(value) else ():
            is_method = isinstance(node, ast.FunctionDef) and not is_property(node)
            if is_method and not node.name.startswith("_") and node.name not in INTERNAL_METHODS:
                yield f"{definition.name}.{node.name}", node, ast.get_docstring(node) or ""


def format_section(match):
    title, body = match[1], dedent(match[2]).strip()
    if title == "Example":
        return f"```pycon\n{re.sub(r'  # doctest:.*', '', body)}\n```\n\n"
    body = re.sub(r"\n\s+", " ", body)
    if title in ("Args", "Raises"):
        return f"**{title}**\n\n" + re.sub(r"(?m)^([\w*]+):", r"- `\1`:", body) + "\n\n"
    return f"**{title}** {body}\n\n"


def format_definition(name, node, docstring):
    blocks = [f"{'##' if name.startswith('nearfar.') else '###'} {name}"]
    if isinstance(node, ast.FunctionDef):
        parameters = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args))
        blocks.append(f"`{node.name}({parameters}) -> {ast.unparse(node.returns)}`")
    blocks.append(
        re.sub(r"(?m)^(\w+):\n((?: +.*\n|\n)+)", format_section, docstring + "\n").strip()
    )
    if node and node.name in ("SceneObject", "Triplet"):
        blocks.append("See [its fields](fields.md).")
    elif isinstance(node, ast.ClassDef):
        docs = read_attribute_docs(node.body)
        if node.name == "Scene":
            docs = {key: docs[key] for key in docs if key not in read_scene_fields()}
            blocks.append("Besides [its fields](fields.md), it has these columns and attributes.")
        items = [f"- `{key}`: {' '.join(text.split())}" for key, text in docs.items()]
        blocks += ["**Attributes**", "\n".join(items)] if items else []
    return "\n\n".join(filter(None, blocks))


def read_scene_fields():
    """Return the docstrings of the `Scene` attributes that are JSON keys."""
    docs = read_attribute_docs(parse_definition(nearfar.Scene).body)
    keys = (
        "source frame time_s cut width height focal_px focal_source same_depth objects relations "
        "links dropped"
    )
    return {key: docs[key] for key in keys.split()}


def build_api_page():
    sections = [format_definition(*definition) for definition in iter_public_definitions()]
    links = ", ".join(
        f"[{path.rpartition('.')[2]}](#{path.replace('.', '').lower()})" for path in PUBLIC_NAMES
    )
    return "\n\n".join(["# Python reference", NOTICE, links, *sections]) + "\n"


def build_fields_page():
    records = {
        "object": nearfar.SceneObject,
        "relation": nearfar.Triplet,
        "link": Link,
        "dropped object": DroppedObject,
    }
    fields = {"scene": read_scene_fields()}
    for owner, record in records.items():
        docs = read_attribute_docs(parse_definition(record).body)
        fields[owner] = {name: docs[name] for name in record._fields if name != "extras"}
    rows = [
        f"| `{name}` | {owner} | {' '.join(text.split())} |"
        for owner, docs in fields.items()
        for name, text in docs.items()
    ]
    introduction = (
        "Each field is a JSON key and a Python attribute. An unknown value is None (null).\n"
        "JSON omits the fields of tracking and context from a scene that had neither."
    )
    table = "\n".join(["| field | of | meaning |", "| --- | --- | --- |", *rows])
    return "\n\n".join(["# Scene fields", NOTICE, introduction, table]) + "\n"


PAGES = {DOCS / "api.md": build_api_page, DOCS / "fields.md": build_fields_page}

if __name__ == "__main__":
    for page, build_page in PAGES.items():
        page.write_text(build_page(), "utf-8")
