"""Conversion of other libraries' detections to a `Scene`, and of a `Scene` to supervision's.

Each type is recognized by its attributes, so that reading it imports no such library.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from nearfar.core.errors import InputError, UsageError
from nearfar.core.scene import Scene, to_object_array
from nearfar.formats.detections.scenes import scene_from_dict
from nearfar.formats.validation import validate_scene

ClassNames = Mapping[int, str] | Sequence[str]
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_NO_LABEL = "object"
_MAX_CLASS_ID = 100_000
# Annotators color by class id, so a label that its class list lacks keeps one id per process.
_ASSIGNED_CLASS_IDS: dict[tuple[str, ...], dict[str, int]] = {}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _SupervisionScene(Scene):
    """Keeps what `Scene` has no field for, such as masks. Ids are indices into `original`."""

    original: Any


class _InputColumns(NamedTuple):
    boxes: Any
    labels: Any = None
    scores: Any = None
    tracks: Any = None
    names: ClassNames | None = None
    size: tuple[int, int] | None = None
    source: str | None = None
    ids: Any = None


def to_scene(
    detections: Any,
    labels: Any = None,
    *,
    scores: Any = None,
    class_names: ClassNames | None = None,
    image_size: tuple[int, int] | None = None,
) -> Scene:
    """Convert and validate one image's detections. The default id of an object is its index."""
    detections = _unwrap_single_image(detections)
    if image_size is not None and np.shape(image_size) != (2,):
        raise UsageError(f"image_size must be (width, height), not {image_size!r}")
    explicit_size = None if image_size is None else tuple(_to_array(image_size))
    if isinstance(detections, Scene) or _has_key(detections, "objects"):
        if labels is not None or scores is not None or class_names is not None:
            raise UsageError("`labels`, `scores` and `class_names` cannot be combined with a scene")
        return _validate_scene(detections, explicit_size)

    columns = _extract_columns(detections)
    location = columns.source or "the detections"
    width, height = _resolve_size(columns.size, explicit_size, location)
    boxes = _to_array(columns.boxes)
    labels = _to_array(columns.labels if labels is None else labels)
    names = columns.names if class_names is None else class_names
    names = names if names is None or isinstance(names, Mapping) else list(names)
    scene = validate_scene(
        boxes,
        [_NO_LABEL] * len(boxes) if labels is None else _map_class_ids(labels, names, location),
        _to_array(columns.scores if scores is None else scores),
        columns.ids,
        width=width,
        height=height,
        location=location,
        source=columns.source,
        class_names=_list_class_names(names),
        track=_parse_tracks(_to_array(columns.tracks)),
    )
    _reject_swapped_size(scene, location)
    if hasattr(detections, "tracker_id"):
        return _SupervisionScene(**vars(scene), original=copy.copy(detections))
    return scene


def to_supervision(scene: Scene, class_names: ClassNames | None = None) -> Any:
    """Convert a scene to `supervision.Detections`, in the scene's row order.

    Args:
        scene: One that came from supervision keeps its masks, ids, data and metadata.
        class_names: The list that `class_id` indexes. By default, the detector's classes.
            Other labels follow it, in the order in which this process first converts them.

    Returns:
        The detections. For an ordered scene, `data` gains `order`, `rank`, `layer`, `depth_m` and
        `lateral_m`, with NaN for an unknown distance. It also gains `id`, and `closing_speed_mps`,
        `parts` and each object's `links` if the scene has them.

    Raises:
        UsageError: If supervision is not installed.

    Example:
        >>> scene = Scene.of([[0, 0, 9, 9]], ["car"], [0.5], width=64, height=48)
        >>> to_supervision(scene)["class_name"].tolist()
        ['car']
    """
    tracks, names = scene.tracks, _list_class_names(class_names) or scene.class_names
    if isinstance(scene, _SupervisionScene):
        detections = _select_original_rows(scene)
        if class_names is not None:
            detections.class_id = _get_class_ids(scene.labels, names)
    else:
        try:
            import supervision
        except ModuleNotFoundError:
            raise UsageError("to_supervision needs supervision: pip install supervision") from None
        detections = supervision.Detections(
            scene.boxes, class_id=_get_class_ids(scene.labels, names)
        )
        detections.data["id"] = scene.ids.copy()
    if "class_name" not in detections.data:
        detections.data = detections.data | {"class_name": scene.labels.astype(str)}
    # Later stages may have moved boxes, rescored them or tracked them.
    detections.xyxy = scene.boxes.astype(np.result_type(detections.xyxy, np.float32))
    if not len(scene) or not np.isnan(scene.scores).all():
        dtype = float if detections.confidence is None else detections.confidence.dtype
        detections.confidence = scene.scores.astype(dtype)
    if any(type(track) is int for track in tracks) or (scene.track is not None and not len(scene)):
        ids = [track if type(track) is int else -1 for track in tracks]
        detections.tracker_id = np.array(ids, dtype=int)
    detections.data = detections.data | _build_optional_data(scene)
    if scene.order is not None:
        added = {"order": scene.order, "rank": scene.ranks, "layer": scene.layers}
        added |= {"depth_m": scene.depth_m, "lateral_m": scene.lateral_m}
        unknown = np.full(len(scene), np.nan)
        detections.data = detections.data | {
            key: np.array(unknown if column is None else column) for key, column in added.items()
        }
    return detections


def _select_original_rows(scene: _SupervisionScene) -> Any:
    """Select the rows of `scene.original`. A derived object copies that of its first part."""
    first_parts = {obj.id: obj.parts[0] for obj in scene.objects if obj.parts}
    rows = scene.ids.astype(int)
    is_derived = np.isin(rows, list(first_parts))
    for row in np.flatnonzero(is_derived):
        while rows[row] in first_parts:
            rows[row] = first_parts[rows[row]]
    detections = scene.original[rows]
    if is_derived.any():
        detections.data["class_name"] = scene.labels.astype(str)
        if detections.class_id is not None:
            detections.class_id = detections.class_id.copy()
            names = scene.class_names or ("",) * (scene.original.class_id.max() + 1)
            detections.class_id[is_derived] = _get_class_ids(scene.labels[is_derived], names)
    return detections


def _build_optional_data(scene: Scene) -> dict[str, Any]:
    """Return the columns that tracking and context add, which supervision has no field for."""
    columns = {"closing_speed_mps": scene.closing_speed_mps, "parts": scene.parts}
    if any(isinstance(track, str) for track in scene.tracks):
        columns["track"] = scene.track
    if scene.links is not None:
        links: dict[Any, list[Any]] = {}
        for link in scene.links:
            for object_id in (link.target, link.anchor):
                links.setdefault(object_id, []).append(link.to_dict())
        columns |= {"id": scene.ids, "links": to_object_array(links.get(i, []) for i in scene.ids)}
    return {key: np.array(column) for key, column in columns.items() if column is not None}


def _get_class_ids(labels: Any, names: tuple[str, ...]) -> Any:
    if not names and all(label.isdecimal() and len(label) < 6 for label in labels):
        return np.array(labels, dtype=int)  # Class ids that came without names.
    known = {name: index for index, name in reversed(list(enumerate(names)))}
    assigned = _ASSIGNED_CLASS_IDS.setdefault(names, {})
    for label in sorted(set(labels) - known.keys()):
        assigned.setdefault(label, len(names) + len(assigned))
    return np.array([known.get(label, assigned.get(label)) for label in labels], dtype=int)


def _list_class_names(names: ClassNames | None) -> tuple[str, ...]:
    """Return the names by class id, with an empty name for an unused id."""
    if not isinstance(names, Mapping):
        return () if names is None else tuple(map(str, names))
    by_id = {int(key): str(name) for key, name in names.items() if str(key).isdecimal()}
    count = max(by_id, default=-1) + 1
    return tuple(by_id.get(i, "") for i in range(count)) if count <= _MAX_CLASS_ID else ()


def _unwrap_single_image(detections: Any) -> Any:
    """Detectors return a list with one item per image, even for a single image."""
    if isinstance(detections, str | PathLike):
        raise UsageError("pass the detections, not a path: `nearfar order` reads files")
    if isinstance(detections, list | tuple) and detections:
        first = detections[0]
        is_image_result = hasattr(first, "orig_shape") or hasattr(first, "tracker_id")
        if is_image_result or isinstance(first, Scene) or _has_key(first, "boxes", "objects"):
            if len(detections) > 1:
                raise UsageError(f"got detections of {len(detections)} images: pass one at a time")
            return first
    return detections


def _extract_columns(detections: Any) -> _InputColumns:
    if hasattr(detections, "tracker_id"):
        labels = detections.data.get("class_name", detections.class_id)
        return _InputColumns(detections.xyxy, labels, detections.confidence, detections.tracker_id)
    if hasattr(detections, "orig_shape"):
        return _extract_ultralytics_columns(detections)
    if _has_key(detections, "boxes"):
        # torchvision, and transformers' post-processing. Its zero-shot models name the labels.
        key = "labels" if detections.get("text_labels") is None else "text_labels"
        return _InputColumns(detections["boxes"], detections.get(key), detections.get("scores"))
    is_sequence = isinstance(detections, list | tuple)
    if is_sequence and detections and all(_has_key(item, "box") for item in detections):
        # transformers' pipeline.
        boxes = [item["box"] for item in detections]
        has_ids = all("id" in item for item in detections)
        return _InputColumns(
            [[*map(box.get, _CORNERS)] if isinstance(box, Mapping) else box for box in boxes],
            [item.get("label", _NO_LABEL) for item in detections],
            [item.get("score") for item in detections],
            ids=[item["id"] for item in detections] if has_ids else None,
        )
    if is_sequence or np.ndim(_to_array(detections)):
        return _InputColumns(detections)
    raise UsageError(
        f"{type(detections).__name__} is not a supported type of detections: pass a scene, "
        "supervision's, Ultralytics', torchvision's or transformers', or boxes and labels"
    )


def _extract_ultralytics_columns(result: Any) -> _InputColumns:
    source = getattr(result, "path", None)
    containers = (getattr(result, "boxes", None), getattr(result, "obb", None), result)
    boxes = next((item for item in containers if hasattr(item, "xyxy")), None)
    if boxes is None:
        raise InputError(f"{source}: the Ultralytics result has no boxes: use a detection model")
    height, width = result.orig_shape[:2]
    names, size = getattr(result, "names", None), (width, height)
    tracks = getattr(boxes, "id", None)
    return _InputColumns(
        boxes.xyxy, boxes.cls, boxes.conf, tracks, names, size, source and str(source)
    )


def _validate_scene(value: Any, size: tuple[Any, Any] | None) -> Scene:
    if not isinstance(value, Scene):
        data = value if size is None else {"width": size[0], "height": size[1], **value}
        scene = scene_from_dict(data)
    else:
        scene, location = value, value.source or "the scene"
        camera = {"width": scene.width, "height": scene.height, "focal_px": scene.focal_px}
        validate_scene(scene.boxes, scene.labels, location=location, **camera)
    _resolve_size((scene.width, scene.height), size, scene.source or "the scene")
    return scene


def _resolve_size(size: Any, explicit: Any, location: str) -> tuple[Any, Any]:
    if size is None and explicit is None:
        raise InputError(f"{location}: the image size is missing: pass image_size=(width, height)")
    if size and explicit and size != explicit:
        raise InputError(
            f"{location}: the image is {size[0]} wide and {size[1]} high, "
            f"but image_size is {explicit[0]} and {explicit[1]}"
        )
    return size or explicit


def _reject_swapped_size(scene: Scene, location: str) -> None:
    """`image.shape[:2]` is (height, width), which is detectable if a box falls outside."""
    if not len(scene):
        return
    left, top, right, bottom = scene.boxes.max(axis=0)
    is_outside = left >= scene.width or top >= scene.height
    if is_outside and right <= scene.height + 1 and bottom <= scene.width + 1:
        raise InputError(
            f"{location}: a box lies outside an image {scene.width} wide and {scene.height} high: "
            "image_size is (width, height)"
        )


def _map_class_ids(labels: Any, names: ClassNames | None, location: str) -> list[Any]:
    """Map class ids to names. Without `names`, the id is the label."""
    if isinstance(labels, str) or not hasattr(labels, "__len__"):
        raise InputError(f"{location}: pass a list of labels, one for each box")
    mapped = labels.tolist() if isinstance(labels, np.ndarray) else list(labels)
    lookup = None
    if names is not None:
        # A mapping that was loaded from JSON has string keys.
        pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
        lookup = {str(class_id): name for class_id, name in pairs}
    for index, label in enumerate(mapped):
        if isinstance(label, int | float | np.integer | np.floating) and label % 1 == 0:
            name = int(label) if lookup is None else lookup.get(str(int(label)))
            if name is None:
                raise InputError(f"{location}: class_names has no name for class {int(label)}")
            mapped[index] = str(name)
    return mapped


def _parse_tracks(tracks: Any) -> Any:
    """An unconfirmed object keeps its -1, which tells `Tracker` that the ids are external."""
    return None if tracks is None else to_object_array(map(int, tracks.tolist()))


def _to_array(values: Any) -> Any:
    """Convert a tensor of any device and dtype to an array. Return other values unchanged."""
    return values.detach().cpu().double().numpy() if hasattr(values, "detach") else values


def _has_key(value: Any, *keys: str) -> bool:
    return isinstance(value, Mapping) and any(key in value for key in keys)
