"""nearfar's own scenes as JSON: one per line, or one value that is a scene or a list of them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import orjson

from nearfar.core.annotations import TRUE_SAME_DEPTH
from nearfar.core.boxes import FloatArray
from nearfar.core.errors import InputError, UsageError, capture_input_error
from nearfar.core.relations import Relation, Tolerance, Triplet
from nearfar.core.scene import REQUIRED_FIELDS, Scene
from nearfar.formats.detections.optional_fields import parse_object_fields, parse_scene_fields
from nearfar.formats.text import parse_json
from nearfar.formats.validation import check_storable, validate_numbers, validate_scene

_SCENE_KEYS = frozenset(
    {"source", "frame", "width", "height", "focal_px", "same_depth", "objects", "relations"}
)
_OBJECT_KEYS = frozenset(REQUIRED_FIELDS)


def parse_lines(
    lines: Iterable[tuple[int, bytes]], name: str, scoring: bool
) -> Iterator[Scene | InputError]:
    for line_number, line in lines:
        location = f"{name}, line {line_number}"
        data = capture_input_error(parse_json, line.rstrip(), location)
        yield capture_input_error(_parse_scene, data, location, scoring)


def parse_list(entries: list[Any], name: str, scoring: bool) -> Iterator[Scene | InputError]:
    for number, data in enumerate(entries, 1):
        yield capture_input_error(_parse_scene, data, f"{name}, scene {number}", scoring)


def to_line(scene: Scene, *, relations: bool = True) -> bytes:
    options = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
    data = scene.to_dict(relations=relations)
    if scene.source:  # JSON cannot hold the non-UTF-8 bytes that a file name may have.
        name = scene.source.encode(errors="surrogateescape")
        data["source"] = name.decode(errors="backslashreplace")
    return orjson.dumps(data, option=options)


def scene_from_dict(data: Any, location: str = "scene", *, scoring: bool = False) -> Scene:
    """The inverse of `Scene.to_dict`. Unknown keys are kept; keys derived from `order` are not.

    With `scoring`, `relations` is kept as `stored_relations`, and `layer` or `rank` is the
    fallback for a missing `order`.

    >>> data = {"width": 64, "height": 48, "objects": [{"label": "cup", "box": [1, 2, 9, 9]}]}
    >>> scene_from_dict(data).labels.tolist()
    ['cup']
    """
    if not isinstance(data, Mapping):
        raise InputError(f"{location}: expected a JSON object with width, height and objects")
    source, frame, objects = data.get("source"), data.get("frame"), data.get("objects")
    if source is not None:
        location = f"{location} ({source})"
    if not isinstance(source, str | None) or not isinstance(frame, int | None):
        raise InputError(f"{location}: source must be a string, and frame an integer")
    if not isinstance(objects, list) or not all(isinstance(obj, dict) for obj in objects):
        raise InputError(f"{location}: objects must be a list, each with a label and a box")
    scene = validate_scene(
        [obj.get("box") for obj in objects],
        [str(name) if type(name := obj.get("label")) is int else name for obj in objects],
        [obj.get("score") for obj in objects],
        _fill_missing_ids(objects) if any("id" in obj for obj in objects) else None,
        width=data.get("width"),
        height=data.get("height"),
        location=location,
        source=source,
        frame=frame,
        focal_px=data.get("focal_px"),
        **parse_scene_fields({key: data[key] for key in data if key not in _SCENE_KEYS}),
        **parse_object_fields(objects, _OBJECT_KEYS),
    )
    if scoring and data.get("relations"):
        triplets = _parse_relations(data["relations"], set(scene.ids.tolist()), location)
        scene = replace(scene, stored_relations=tuple(triplets))
    scene = apply_stored_order(scene, objects, data.get("same_depth"), location)
    if scoring and scene.order is None and scene.depth_m is None:
        for key in ("layer", "rank"):
            values = _parse_column(objects, key, location)
            if values is not None and not np.isnan(values).any():
                return scene.ordered(values, Tolerance(0, ""))
    return scene


def build_image_scene(image: Scene, *columns: Any, **fields: Any) -> Scene:
    """Call `validate_scene` with the size, source and focal length of `image`."""
    names = ("width", "height", "source", "focal_px", "focal_source")
    fields |= {name: getattr(image, name) for name in names}
    return validate_scene(*columns, **fields)


def build_frame_fields(frame: int, first_frame: int, fps: float | None) -> dict[str, Any]:
    """Return the `Scene` fields of a frame that keeps its file's numbering, from `first_frame`."""
    time_s = round((frame - first_frame) / fps, 6) if fps else None
    return {"frame": frame, "time_s": time_s, "extras": {"first_frame": first_frame}}


def get_frame_index(scene: Scene) -> int | None:
    """Return the 0-based index of the scene's frame, or None for an image."""
    return None if scene.frame is None else scene.frame - (scene.extras.get("first_frame") == 1)


def apply_stored_order(
    scene: Scene, objects: list[dict[str, Any]], same_depth: Any, location: str
) -> Scene:
    """Return `scene` with the `depth_m` of `objects`, and ordered if they all have an `order`."""
    order, depth = (_parse_column(objects, key, location) for key in ("order", "depth_m"))
    if not objects and same_depth is not None:
        order = np.zeros(0)
    if order is None or np.isnan(order).any():
        return scene if depth is None else replace(scene, depth_m=depth)
    if same_depth is None:
        # Another tool's `order` has an unknown scale, so use `depth_m` if it sorts the same.
        tolerance = TRUE_SAME_DEPTH
        if depth is not None and (np.diff(depth[np.lexsort((depth, order))]) >= 0).all():
            order = depth if not np.isnan(depth).any() else order
    else:
        try:
            tolerance = Tolerance.parse(str(same_depth))
        except UsageError as error:
            raise InputError(f"{location}: {error}") from None
    if tolerance.unit == "%" and (order <= 0).any():
        raise InputError(f"{location}: with same_depth {tolerance}, each order must be positive")
    std = _parse_column(objects, "order_std", location)
    std = None if std is None or np.isnan(std).any() else std
    return scene.ordered(order, tolerance, order_std=std, depth_m=depth)


def _parse_scene(data: Any, location: str, scoring: bool) -> Scene:
    scene = scene_from_dict(data, location, scoring=scoring)
    if scene.extras or scene.dropped or scene.object_extras is not None:
        check_storable(data, f"{location} ({scene.source})")
    return scene


def _parse_column(objects: list[dict[str, Any]], key: str, location: str) -> FloatArray | None:
    values = [obj.get(key) for obj in objects]
    return None if values.count(None) == len(values) else validate_numbers(values, key, location)


def _fill_missing_ids(objects: list[dict[str, Any]]) -> list[Any]:
    ids = [obj.get("id") for obj in objects]
    if None not in ids:
        return ids
    used_ids = {object_id for object_id in ids if isinstance(object_id, int)}
    free_ids = (object_id for object_id in count() if object_id not in used_ids)
    return [next(free_ids) if object_id is None else object_id for object_id in ids]


def _parse_relations(entries: Any, ids: set[int | str], location: str) -> list[Triplet]:
    try:
        triplets = [
            Triplet(
                entry["subject"],
                entry["object"],
                Relation[entry["relation"]].name,
                np.nan if (confidence := entry.get("confidence")) is None else float(confidence),
            )
            for entry in entries
        ]
        unknown = {object_id for triplet in triplets for object_id in triplet[:2]} - ids
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{location}: each of the relations needs a subject, an object and a relation: "
            "in_front_of, behind or same_depth"
        ) from None
    if unknown:
        raise InputError(f"{location}: a relation has the unknown object id {unknown.pop()!r}")
    if any(triplet.confidence < 0 or triplet.confidence > 1 for triplet in triplets):
        raise InputError(f"{location}: a relation's confidence must lie between 0 and 1")
    return triplets
