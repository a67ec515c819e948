"""Writing scenes as Label Studio pre-annotations, for manual correction."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
import orjson

from nearfar.core import boxes as geometry
from nearfar.core.errors import UsageError
from nearfar.core.outputs import Progress, write_output
from nearfar.core.relations import Relation
from nearfar.core.scene import Scene

SUFFIX = ".ls.json"
LOCAL_FILES_URL = "/data/local-files/"
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
"""What Label Studio prepends to the name of an uploaded file."""
_INVALID_XML_CHARACTER = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def write_tasks(
    scenes: Iterable[Scene],
    path: Path,
    *,
    relations: bool = True,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write one task per image to `path`, and the labeling config to `config_path(path)`."""
    classes: set[str] = set()
    write = partial(write_output, overwrite=overwrite, progress=progress)
    with write(path) as temporary_path, temporary_path.open("wb") as stream:
        stream.write(b"[")
        for index, scene in enumerate(scenes):
            classes.update(scene.labels)
            task = orjson.dumps(_build_task(scene, relations=relations))
            stream.write((b",\n" if index else b"\n") + task)
        stream.write(b"\n]\n")
    with write(get_config_path(path)) as temporary_path:
        temporary_path.write_bytes(_build_labeling_config(sorted(classes)).encode())


def get_config_path(path: Path) -> Path:
    return path.with_suffix(".xml")


def _build_task(scene: Scene, *, relations: bool = True) -> dict[str, Any]:
    """Return a task whose prediction has the boxes, and an arrow from each to the next farther.

    Arrows between all pairs would cover the image, and adjacent pairs determine the entire order.
    """
    if scene.frame is not None or not scene.source:
        raise UsageError(
            f"Label Studio needs an image file, and {scene.source or 'this scene'} is not one: "
            "save a video's frames as images first"
        )
    items = list(_build_rectangles(scene))
    if relations and scene.order is not None:
        items += _build_arrows(scene)
    data: dict[str, Any] = {"image": _build_local_url(Path(scene.source))}
    if scene.focal_px:
        data["focal_px"] = float(scene.focal_px)
    return {"data": data, "predictions": [{"model_version": "nearfar", "result": items}]}


def _build_labeling_config(classes: Iterable[str]) -> str:
    """Return the XML of the labeling interface, whose tags the tasks refer to by name."""
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true")
    labels = SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in classes:
        SubElement(labels, "Label", value=_replace_invalid_characters(name))
    choices = SubElement(view, "Relations", choice="single")
    for relation in Relation:
        SubElement(choices, "Relation", value=relation.name)
    indent(view)
    return tostring(view, encoding="unicode") + "\n"


def _replace_invalid_characters(label: str) -> str:
    """XML cannot hold most control characters, even escaped. Tasks must use the same labels."""
    return _INVALID_XML_CHARACTER.sub("\ufffd", label)


def _build_local_url(image: Path) -> str:
    """Label Studio's document root is assumed to be the working directory."""
    image, root = image.absolute(), Path.cwd()
    path = image.relative_to(root) if image.is_relative_to(root) else image
    return f"{LOCAL_FILES_URL}?d={quote(path.as_posix(), errors='surrogateescape')}"


def _build_rectangles(scene: Scene) -> Iterator[dict[str, Any]]:
    clipped = geometry.to_xywh(geometry.clip_boxes(scene.boxes, scene.width, scene.height))
    percentages = (100 * clipped / np.tile([scene.width, scene.height], 2)).round(6).tolist()
    for index, (box, scene_object) in enumerate(zip(percentages, scene.objects, strict=True)):
        value = dict(zip(("x", "y", "width", "height"), box, strict=True))
        yield {
            "id": f"object{index}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": int(scene.width),
            "original_height": int(scene.height),
            "value": value
            | {"rotation": 0, "rectanglelabels": [_replace_invalid_characters(scene_object.label)]},
            **({} if scene_object.score is None else {"score": scene_object.score}),
        }


def _build_arrows(scene: Scene) -> Iterator[dict[str, Any]]:
    """Arrows have no labels, so that reversing one is enough to correct it."""
    rows = np.arange(len(scene))
    relations, _ = scene.relate_pairs(rows[:-1], rows[1:])
    for (nearer, farther), relation in zip(pairwise(rows), relations, strict=True):
        yield {
            "type": "relation",
            "from_id": f"object{nearer}",
            "to_id": f"object{farther}",
            "direction": "bi" if relation == Relation.same_depth else "right",
        }
