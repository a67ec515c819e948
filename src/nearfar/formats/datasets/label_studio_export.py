"""Label Studio's JSON export as a dataset: rectangles, and the arrows between them."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
from pydantic import BaseModel, FiniteFloat, ValidationError

from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.errors import InputError
from nearfar.core.relations import Relation
from nearfar.formats.datasets.coco import Entry
from nearfar.formats.datasets.pair_consistency import Pair, add_consistent_pairs
from nearfar.formats.datasets.pairs import parse_relation
from nearfar.formats.file_discovery import list_images
from nearfar.formats.image_index import ImageIndex
from nearfar.formats.label_studio import LOCAL_FILES_URL, UPLOAD_PREFIX
from nearfar.formats.media.images import read_image_size
from nearfar.formats.media.sources import IMAGE_SUFFIXES
from nearfar.formats.validation import validate_scene, validate_size

_DEFAULT_SIZE = (1024, 768)

logger = logging.getLogger("nearfar")


class _Value(BaseModel):
    x: FiniteFloat | None = None
    y: FiniteFloat | None = None
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None
    rotation: FiniteFloat | None = None
    points: list[tuple[FiniteFloat, FiniteFloat]] = []
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    labels: list[str] = []
    number: FiniteFloat | None = None


class _ResultItem(BaseModel, coerce_numbers_to_str=True):
    type: str = ""
    id: str | None = None
    from_name: str = ""
    original_width: float | None = None
    original_height: float | None = None
    value: _Value = _Value()
    from_id: str = ""
    to_id: str = ""
    direction: Literal["right", "left", "bi"] | None = None
    labels: list[str] | None = None


class _Annotation(BaseModel):
    result: list[_ResultItem] | None = None
    was_cancelled: bool | None = None
    ground_truth: bool | None = None
    updated_at: str | None = None


class _Task(BaseModel):
    id: int | str | None = None
    data: dict[str, Any]
    annotations: list[_Annotation] | None = None
    predictions: list[_Annotation | int] | None = None
    """An export may contain only their ids."""


def read_dataset(path: Path, content: Any, image_directory: Path | None) -> Dataset:
    entries = content if isinstance(content, list) else [content]
    if not any(isinstance(entry, dict) and "data" in entry for entry in entries):
        message = f"{path}: the JSON-MIN export drops relations: export as JSON"
        if not (entries := _expand_minimal_export(entries)):
            raise InputError(message)
        logger.warning(f"note: {message} to keep them")
    tasks = [_parse_task(entry, f"{path}, task {n}") for n, entry in enumerate(entries, 1)]
    is_annotated = any(task.annotations for task in tasks)
    resolver, skipped, samples = _ImageResolver(path, image_directory), Counter[str](), []
    for number, task in enumerate(tasks, 1):
        candidates = task.annotations if is_annotated else task.predictions
        if annotation := _select_annotation(candidates or []):
            location = f"{path}, task {number if task.id is None else task.id}"
            sample = _read_sample(task, annotation.result or [], resolver, skipped, location)
            samples.append(replace(sample, file=path))
    if not samples:
        raise InputError(f"{path}: no task has been annotated")
    if not is_annotated:
        logger.warning(f"note: {path} has no annotation, so its predictions are the ground truth")
    if count := len(tasks) - len(samples):
        logger.warning(f"note: {path}: {count:,} of {len(tasks):,} tasks are not annotated")
    for description, count in skipped.items():
        logger.warning(f"note: {path}: {count:,} {description}")
    classes = sorted({label for sample in samples for label in sample.scene.labels})
    return Dataset(path=path, format="label_studio", images=samples, classes=tuple(classes))


def _expand_minimal_export(entries: list[Any]) -> list[Entry]:
    """Convert JSON-MIN, which has one flat entry per annotation, to tasks. Empty without shapes."""
    tasks: dict[str, Entry] = {}
    shape_count = 0
    for index, entry in enumerate(entries):
        fields = entry if isinstance(entry, dict) else {}
        shapes = [
            value | {"value": value, "type": "labels", "labels": None}
            for values in fields.values()
            if isinstance(values, list)
            for value in values
            if isinstance(value, dict) and value.keys() & {"x", "points"}
        ]
        shape_count += len(shapes)
        task: Entry = {"id": fields.get("id"), "data": fields, "annotations": []}
        task = tasks.setdefault(str(fields.get("id", f"#{index}")), task)
        if shapes or fields.get("annotator") or fields.get("annotation_id"):
            task["annotations"].append({"result": shapes, "updated_at": fields.get("updated_at")})
    return list(tasks.values()) if shape_count else []


def _parse_task(entry: Any, location: str) -> _Task:
    try:
        return _Task.model_validate(entry)
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"]))
        raise InputError(f"{location}: {key}: {detail['msg']}") from None


def _select_annotation(entries: Sequence[_Annotation | int]) -> _Annotation | None:
    """Return the annotation that is flagged as ground truth, or else the latest."""
    valid = [e for e in entries if isinstance(e, _Annotation) and not e.was_cancelled]
    return max(
        reversed(valid),
        key=lambda entry: (bool(entry.ground_truth), entry.updated_at or ""),
        default=None,
    )


def _read_sample(
    task: _Task,
    items: list[_ResultItem],
    resolver: "_ImageResolver",
    skipped: Counter[str],
    location: str,
) -> Annotations:
    name = _get_image_path(task.data, location)
    image, location = resolver.resolve_path(name, location), f"{location}, {name.name}"
    sizes = ((item.original_width, item.original_height) for item in items)
    # Label Studio writes 1×1 for an image that had not loaded.
    size: Any = next((size for size in sizes if all(size) and size != (1, 1)), None)
    size = size or (image and read_image_size(image))
    width, height = size or _DEFAULT_SIZE
    width, height = validate_size(width, height, location)

    groups = defaultdict(list)
    for index, item in enumerate(items):
        if item.type != "relation":
            groups[item.id or f"#{index}"].append(item)
    regions = {key: group for key, group in groups.items() if any(map(_has_geometry, group))}
    skipped.update(
        f"regions {item.type!r} are skipped: they have no complete rectangle or polygon"
        for key, group in groups.items()
        for item in group
        if key not in regions and item.type.endswith("labels")
    )
    if not size and any(item.value.rotation for item in items):
        raise InputError(f"{location}: a rotated box needs the image size: pass `images`")
    shapes = (next(filter(_has_geometry, group)).value for group in regions.values())
    scene = validate_scene(
        [_compute_box(shape, width, height) for shape in shapes],
        [_get_label(group, f"{location}, region {key}") for key, group in regions.items()],
        width=width,
        height=height,
        location=location,
        source=str(image or name),
        focal_px=task.data.get("focal_px"),
    )
    depths = np.array([_get_depth(group) for group in regions.values()])
    if not np.isnan(depths).all():
        scene = replace(scene, depth_m=depths)
    indices = {key: index for index, key in enumerate(regions)}
    pairs = list(_parse_pairs(items, indices, groups, skipped, location))
    sample = Annotations(scene=scene, image=image, image_id=task.id, has_size=bool(size))
    return add_consistent_pairs(sample, pairs, list(regions), location)


def _has_geometry(item: _ResultItem) -> bool:
    value = item.value
    return bool(value.points) or None not in (value.x, value.y, value.width, value.height)


def _compute_box(value: Any, width: int, height: int) -> list[float]:
    """Return the bounding box of a polygon, or of a rectangle rotated about its top left corner."""
    scale = np.array([width, height]) / 100  # Coordinates are percentages; rotation is in pixels.
    if value.points:
        corners = value.points * scale
    else:
        angle = math.radians(value.rotation or 0)
        cos, sin = math.cos(angle), math.sin(angle)
        offsets = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * [value.width, value.height] * scale
        corners = [value.x, value.y] * scale + offsets @ np.array([[cos, sin], [-sin, cos]])
    return np.concatenate([corners.min(0), corners.max(0)]).round(3).tolist()


def _get_label(region: Sequence[_ResultItem], location: str) -> str:
    for value in (item.value for item in region):
        if names := value.rectanglelabels or value.polygonlabels or value.labels:
            return names[0]
    raise InputError(f"{location}: the box has no label")


def _get_depth(region: Sequence[_ResultItem]) -> float:
    values = (item.value.number for item in region if item.from_name == "depth_m")
    return next(filter(None, values), math.nan)


def _parse_pairs(
    items: Sequence[_ResultItem],
    indices: Mapping[str, int],
    item_ids: Container[str],
    skipped: Counter[str],
    location: str,
) -> Iterator[Pair]:
    """An unlabelled arrow points from near to far, and a bidirectional one means same depth."""
    for arrow in (item for item in items if item.type == "relation"):
        relations = {name: parse_relation(name) for name in arrow.labels or ()}
        unknown = (name for name, relation in relations.items() if relation is None)
        skipped.update(f"relations {name!r} are not depth relations" for name in unknown)
        default = Relation.same_depth if arrow.direction == "bi" else Relation.in_front_of
        for relation in set(relations.values()) if relations else {default}:
            if relation is None:
                continue
            for region_id in (arrow.from_id, arrow.to_id):
                if region_id not in item_ids:
                    raise InputError(f"{location}: relation endpoint {region_id!r} is not a box")
            if arrow.from_id not in indices or arrow.to_id not in indices:
                skipped["relations are skipped with a region that they connect"] += 1
                continue
            if arrow.from_id == arrow.to_id:
                raise InputError(f"{location}: region {arrow.from_id} is paired with itself")
            subject, other = indices[arrow.from_id], indices[arrow.to_id]
            if arrow.direction != "left":
                yield subject, other, relation
            if arrow.direction in ("left", "bi"):
                yield other, subject, relation


def _get_image_path(data: Mapping[str, Any], location: str) -> PurePosixPath:
    """Return the path of the image's URL, without credentials or query. Nothing is fetched."""
    names = {key: _parse_url_path(value) for key, value in data.items() if isinstance(value, str)}
    images = (name for name in names.values() if name.suffix.lower() in IMAGE_SUFFIXES)
    if name := names.get("image") or next(images, None):
        return name
    raise InputError(f"{location}: its data contains no image")


def _parse_url_path(url: str) -> PurePosixPath:
    if re.match(r"/data/|\w[\w+.-]+://[^\[\]/]*/", url):
        parts = urlsplit(url)
        query = parse_qs(parts.query, errors="surrogateescape")
        is_local = parts.path.endswith(LOCAL_FILES_URL) and "d" in query
        url = query["d"][0] if is_local else unquote(parts.path)
    return PurePosixPath(url.replace("\\", "/"))


class _ImageResolver:
    """Finds a task's image by its path, or else by the longest matching suffix of that path."""

    def __init__(self, export_path: Path, image_directory: Path | None):
        self._roots = [image_directory] if image_directory else [export_path.parent, Path()]

    def resolve_path(self, name: PurePosixPath, location: str) -> Path | None:
        if file := next((root / name for root in self._roots if (root / name).is_file()), None):
            return file
        if (key := _sanitize_name(name.name)) not in self._index:
            key = _sanitize_name(UPLOAD_PREFIX.sub("", name.name))
        matches = self._index.find_matches(str(name), key)
        if len(matches) > 1:
            raise InputError(f"{location}: {name.name} may be {matches[0]} or {matches[1]}")
        return matches[0] if matches else None

    @cached_property
    def _index(self) -> ImageIndex[Path]:
        return ImageIndex(list_images(self._roots[0], recursive=True), get_key=_sanitize_name)


def _sanitize_name(path: str) -> str:
    """Return the file name as Label Studio stores an upload, apart from its random prefix."""
    return re.sub(r"[^-\w.]", "", Path(path).name.replace(" ", "_"))
