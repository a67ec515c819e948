"""labelme: one JSON file of shapes per image."""

import logging
import math
import os
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from nearfar.core.annotations import ANY_CLASS, Annotations, Dataset
from nearfar.core.errors import InputError, UsageError
from nearfar.core.scene import Scene
from nearfar.formats.datasets.shapes import build_dataset, enclose_points
from nearfar.formats.datasets.splits import SPLIT_NAMES, select_split
from nearfar.formats.file_discovery import list_files, map_images_by_stem
from nearfar.formats.image_index import get_stem
from nearfar.formats.media.images import read_image_size
from nearfar.formats.text import disable_gc, parse_numbers, read_json
from nearfar.formats.validation import validate_boxes, validate_scene

_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_IGNORE_LABEL, _BACKGROUND_LABEL = "__ignore__", "_background_"
_HEAD_BYTES = 4096

logger = logging.getLogger("nearfar")


def find_label_files(path: Path, *, nested: bool = False) -> dict[str, list[Path]]:
    """Return each split's JSON files. The key is empty if there are no splits."""
    if path.is_file():
        return {"": [path]}
    for names in ([""], ["annotations"], ["labels"], SPLIT_NAMES):
        by_name = {name: list_files(path / name, {".json"}) for name in names}
        if by_name := {
            name: files for name, files in by_name.items() if any(map(_has_shapes, files))
        }:
            return by_name if len(names) > 1 else {"": by_name[names[0]]}
    files = [*filter(_has_shapes, list_files(path, {".json"}, nested=True))] if nested else []
    return {"": files} if files else {}


@disable_gc()
def read_dataset(path: Path, split: str | None, image_directory: Path | None) -> Dataset:
    files, skipped = find_label_files(path, nested=True), Counter[str]()
    if not files:
        raise UsageError(f"{path} has no labelme file")
    selected = select_split(split, files.keys() - {""}, path)

    @cache
    def find_images(directory: Path) -> dict[str, Path]:
        images = map_images_by_stem(image_directory or directory.absolute().parent / "images")
        return images if image_directory else images | map_images_by_stem(directory)

    samples, classes = [], set[str]()
    for name, split_files in files.items():  # All are read, so that splits have the same classes.
        for file in split_files:
            content = read_json(file)
            if path.is_dir() and not (isinstance(content, dict) and "shapes" in content):
                logger.warning(f"note: {file} is not a labelme file, and is skipped")
                continue
            sample = _read_sample(file, content, find_images(file.parent), skipped)
            classes.update(sample.scene.labels)
            samples += [sample] * (selected in (None, name))
    return build_dataset(path, "labelme", samples, sorted(classes), skipped)


def _has_shapes(file: Path) -> bool:
    """Look only at both ends, since the directory may hold another format's large files."""
    with suppress(OSError), file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
        stream.seek(max(0, file.stat().st_size - _HEAD_BYTES))
        return b'"shapes":' in head or b'"imagePath"' in head + stream.read(_HEAD_BYTES)
    return False


def _read_sample(
    file: Path, content: Any, images: dict[str, Path], skipped: Counter[str]
) -> Annotations:
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        raise InputError(f"{file} is not a labelme file: it has no list of shapes")
    name = str(content.get("imagePath") or file.stem).replace("\\", "/")
    # `imagePath` is stale after an image and its JSON file are renamed, so it is the fallback.
    image = images.get(file.stem) or images.get(get_stem(name))
    image = image or next(filter(os.path.isfile, [file.parent / name]), None)
    size: Any = content.get("imageWidth"), content.get("imageHeight")
    width, height = read_image_size(image) if image and not all(size) else size
    instances: dict[tuple[str, str], list[float]] = {}
    for number, shape in enumerate(content["shapes"], 1):
        location = f"{file}, shape {number}"
        if not isinstance(shape, dict) or not isinstance(label := shape.get("label"), str):
            raise InputError(f"{location}: it needs a label and points")
        if (shape_type := shape.get("shape_type")) in _SHAPES_WITHOUT_AREA:
            skipped[shape_type] += 1
        elif label != _BACKGROUND_LABEL:
            # Shapes with one label and group are the parts of one object.
            group = f"#{number}" if shape.get("group_id") is None else str(shape["group_id"])
            instances.setdefault((label, group), []).extend(_parse_points(shape, location))
    objects = [(label, enclose_points(points)) for (label, _), points in instances.items()]
    ignored = validate_boxes([box for label, box in objects if label == _IGNORE_LABEL], str(file))
    objects = [(label, box) for label, box in objects if label != _IGNORE_LABEL]
    scene = validate_scene(
        [box for _, box in objects],
        [label for label, _ in objects],
        width=width,
        height=height,
        location=str(file),
        source=str(image or name),
    )
    return Annotations(
        scene=scene,
        ignored=Scene.of(
            ignored, [ANY_CLASS] * len(ignored), width=scene.width, height=scene.height
        ),
        image=image,
        file=file,
        image_id=file.stem,
    )


def _parse_points(shape: dict[str, Any], location: str) -> list[float]:
    """Return x1, y1, x2, y2, ... of points whose enclosing box is the shape's."""
    points = shape.get("points")
    if not isinstance(points, list) or len(points) < 2:
        raise InputError(f"{location}: it needs at least two points")
    if not all(isinstance(point, list) and len(point) == 2 for point in points):
        raise InputError(f"{location}: each point must be x and y")
    values = parse_numbers([value for point in points for value in point], location)
    if shape.get("shape_type") != "circle":
        return values
    (x, y), radius = values[:2], math.dist(values[:2], values[2:4])
    return [x - radius, y - radius, x + radius, y + radius]
