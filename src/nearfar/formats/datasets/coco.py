"""COCO's annotation JSON, extended by `depth_m` on annotations and `focal_px` on images."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.boxes import FloatArray, box_areas, from_xywh
from nearfar.core.errors import InputError
from nearfar.core.scene import Scene
from nearfar.formats import validation
from nearfar.formats.datasets.shapes import enclose_rotated_box
from nearfar.formats.file_discovery import find_images
from nearfar.formats.media.images import read_image_size
from nearfar.formats.text import disable_gc, parse_numbers

Entry = dict[str, Any]
# A larger integer that was parsed as a float has lost its last digits.
_MAX_FLOAT_ID = 2**53


class _Columns(NamedTuple):
    """Annotations as arrays. Validating the entire file at once is far faster than per image."""

    boxes: FloatArray
    labels: NDArray[np.object_]
    depth_m: FloatArray
    areas: FloatArray
    is_crowd: NDArray[np.bool_]

    @classmethod
    def from_entries(cls, rows: Sequence[Entry], names: Mapping[str, str], location: str) -> Self:
        boxes = validation.validate_corners(parse_boxes(rows, location), location)
        labels = np.array(parse_labels(rows, names, location), dtype=object)
        depth, area, crowd = (
            validation.validate_numbers([entry.get(key, np.nan) for entry in rows], key, location)
            for key in ("depth_m", "area", "iscrowd")
        )
        return cls(
            boxes, labels, depth, np.where(np.isnan(area), box_areas(boxes), area), crowd > 0
        )


@disable_gc()
def read_dataset(path: Path, content: Any, image_directory: Path | None) -> Dataset:
    images = get_entries(content, "images", ("id",), path)
    class_ids = parse_categories(content, path)
    annotations = list(group_annotations(content, images, path).values())
    class_names = {str(key): name for key, name in class_ids.items()}
    locations = [f"{path}, image {image['id']!r}" for image in images]
    try:
        all_columns = _Columns.from_entries([*chain(*annotations)], class_names, str(path))
    except InputError:  # Repeat per image, so that the error names the image.
        for rows, location in zip(annotations, locations, strict=True):
            _Columns.from_entries(rows, class_names, location)
        raise
    has_depth = any("depth_m" in entry for entry in chain(*annotations))

    names = [str(image.get("file_name", image["id"])) for image in images]
    directories = [image_directory] if image_directory else _list_default_directories(path)
    files = find_images(names, directories, recursive=image_directory is not None)
    samples, end = [], 0
    for image, name, file, rows, location in zip(
        images, names, files, annotations, locations, strict=True
    ):
        span = slice(end, end := end + len(rows))
        columns = _Columns._make([column[span] for column in all_columns])
        scene = _build_scene(image, columns, file, str(file or name), has_depth, location)
        ignored, area = None, columns.areas
        if True in (is_crowd := columns.is_crowd).tolist():
            scene, ignored, area = scene.select(~is_crowd), scene.select(is_crowd), area[~is_crowd]
        samples.append(
            Annotations(
                scene=scene,
                ignored=ignored,
                areas=area,
                image=file,
                file=path,
                image_id=image["id"],
            )
        )
    names = list(class_ids.values())
    # Roboflow lists the supercategory of all classes as category 0, which is no class.
    parents = {category.get("supercategory") == names[0] for category in content["categories"][1:]}
    if next(iter(class_ids), None) == 0 and parents == {True}:
        names = names[not any(str(entry["category_id"]) == "0" for entry in chain(*annotations)) :]
    classes = tuple(dict.fromkeys(names))
    return Dataset(path=path, format="coco", images=samples, classes=classes, class_ids=class_ids)


def parse_categories(content: Any, path: Path) -> dict[int | str, str]:
    names: dict[int | str, str] = {}
    for category in get_entries(content, "categories", ("id", "name"), path):
        key, name = category["id"], str(category["name"]).strip()
        if names.setdefault(key, name) != name:
            raise InputError(f"{path}: {names[key]!r} and {name!r} both have the id {key!r}")
    return names


def get_entries(content: Any, key: str, required_keys: Sequence[str], path: Path) -> list[Entry]:
    """Return the list `content[key]`, after checking that each entry has `required_keys`."""
    rows = content.get(key) if isinstance(content, dict) else None
    if not isinstance(rows, list):
        raise InputError(f"{path} is not a COCO annotation file: it has no list of {key}")
    for name in required_keys:
        for index, entry in enumerate(rows):
            value = entry.get(name) if isinstance(entry, dict) else None
            if type(value) is int or (type(value) is str and value):
                continue
            if not isinstance(value, float) or not value.is_integer():
                raise InputError(f"{path}: {key}[{index}] has no {name}")
            if abs(value) > _MAX_FLOAT_ID:
                raise InputError(f"{path}: the {name} of {key}[{index}] is too long: quote it")
            entry[name] = int(value)  # An id from a float array is written as 7.0.
    return rows


def group_annotations(content: Any, images: list[Entry], path: Path) -> dict[str, list[Entry]]:
    """Group the annotations by image id as a string, since tools mix 7 and "7" in one file."""
    groups: dict[str, list[Entry]] = {}
    for image in images:
        if str(image["id"]) in groups:
            raise InputError(f"{path}: two images have the id {image['id']!r}")
        groups[str(image["id"])] = []
    if "annotations" not in content:  # As in the image lists of test sets.
        return groups
    for entry in get_entries(content, "annotations", ("image_id", "category_id"), path):
        if (group := groups.get(str(entry["image_id"]))) is None:
            raise InputError(
                f"{path}: an annotation refers to image {entry['image_id']!r}, which is not listed"
            )
        group.append(entry)
    return groups


def parse_boxes(rows: Sequence[Entry], location: str, key: str = "bbox") -> FloatArray:
    boxes = [entry.get(key) for entry in rows]
    try:
        corners = from_xywh(np.array(boxes, dtype=float).reshape(len(boxes), 4))
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{location}: each {key} must be x, y, width and height") from None
    for index, entry in enumerate(rows):
        if "attributes" in entry and (degrees := get_rotation(entry)):
            corners[index] = enclose_rotated_box(
                corners[index], *parse_numbers([degrees], location)
            )
    return corners


def get_rotation(entry: Entry) -> Any:
    """CVAT stores a rotated box as the unrotated one, and its angle among the attributes."""
    attributes = entry.get("attributes")
    return attributes.get("rotation") if isinstance(attributes, dict) else None


def parse_labels(rows: Sequence[Entry], class_names: Mapping[str, str], location: str) -> list[str]:
    try:
        return [class_names[str(entry["category_id"])] for entry in rows]
    except KeyError as error:
        raise InputError(f"{location}: the dataset has no category {error.args[0]}") from None


@lru_cache
def get_default_columns(object_count: int) -> Mapping[str, Any]:
    """Return a scene's default `ids` and `scores`. Columns are read-only, so scenes share them."""
    return {"ids": np.arange(object_count).astype(object), "scores": np.full(object_count, np.nan)}


def _list_default_directories(path: Path) -> list[Path]:
    def list_split_directories(root: Path) -> Iterator[Path]:
        for split in (path.stem.rpartition("_")[2], path.stem):
            yield from (root / split, root / "images" / split)

    parent = path.parent
    root = parent.parent if parent.name not in ("", "..") else parent / ".."
    split_directories = [*list_split_directories(root), *list_split_directories(parent)]
    return [*split_directories, parent / "images", parent, parent / "data", root / "images"]


def _build_scene(
    image: Entry, columns: _Columns, file: Path | None, source: str, has_depth: bool, location: str
) -> Scene:
    size, boxes, labels = (image.get("width"), image.get("height")), columns.boxes, columns.labels
    if file and not all(size):
        size = read_image_size(file)
    width, height = validation.validate_size(*size, location)
    validation.check_focal_length(focal_px := image.get("focal_px"), location)
    validation.check_object_count(count := len(boxes), location)
    if count and boxes[0, 2] <= validation.MAX_NORMALIZED_COORDINATE:
        validation.validate_scene(boxes, labels, width=width, height=height, location=location)
    has_depth = has_depth and (not count or not np.isnan(columns.depth_m).all())
    return Scene(
        width=width,
        height=height,
        source=source,
        focal_px=focal_px,
        boxes=boxes,
        labels=labels,
        depth_m=columns.depth_m if has_depth else None,
        **get_default_columns(count),
    )
