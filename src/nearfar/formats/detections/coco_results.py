"""COCO results: one list of boxes, which refer to images and classes by id only."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.boxes import compute_iou, to_xywh
from nearfar.core.errors import InputError, UsageError, build_ambiguity_error
from nearfar.core.scene import REQUIRED_FIELDS, Scene
from nearfar.formats.datasets import yolo
from nearfar.formats.datasets.coco import (
    Entry,
    get_entries,
    get_rotation,
    parse_boxes,
    parse_labels,
)
from nearfar.formats.detections.optional_fields import parse_object_fields
from nearfar.formats.detections.scenes import apply_stored_order, build_image_scene
from nearfar.formats.file_discovery import AnnotationIndex
from nearfar.formats.image_index import ImageIndex, get_stem
from nearfar.formats.validation import check_storable

_KEYS = frozenset({"image_id", "category_id", "bbox", "same_depth", *REQUIRED_FIELDS})
_COCO91_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
_ORDER_KEYS = ("order", "order_std", "rank", "layer", "depth_m", "lateral_m")
_MIN_MATCH_IOU = 0.5
_MIN_VOTE_RATIO = 3


def resolve_class_ids(
    results: list[Any], path: Path, dataset: Dataset, category_ids: str | None
) -> Mapping[int | str, str]:
    """Return the class name of each `category_id`, by the numbering that fits all `results`.

    Raises:
        InputError: If several numberings fit, and `category_ids` does not select one.
    """
    records = [result for result in results if isinstance(result, dict)]
    used_ids = {str(result.get("category_id")).removesuffix(".0") for result in records}
    names = list_classes_by_id(dataset)
    numberings: dict[str, Mapping[int | str, str]] = {
        "dataset": dataset.class_ids,
        "zero-based": dict(enumerate(names)),
        "one-based": dict(enumerate(names, 1)),
    }
    if len(names) == len(_COCO91_IDS) and (names[0], names[-1]) == ("person", "toothbrush"):
        numberings["coco91"] = dict(zip(_COCO91_IDS, names, strict=True))
    if category_ids:
        if category_ids not in numberings:
            choices = ", ".join(numberings)
            raise UsageError(f"`category_ids={category_ids!r}`: {dataset.path} allows {choices}")
        return numberings[category_ids]
    if records and all(isinstance(result.get("category_name"), str) for result in records):
        pairs = {(str(result.get("category_id")), result["category_name"]) for result in records}
        if len(pairs) > len(used_ids):
            raise InputError(f"{path}: results with one category_id differ in category_name")
        return {_parse_id(key): name for key, name in sorted(pairs)}
    fitting = {key: ids for key, ids in numberings.items() if used_ids <= set(map(str, ids))}
    if dataset.format != "yolo":
        # The dataset's ids are the format's definition, unless some that it lacks suggest a shift.
        labeled = {str(key): name for key, name in dataset.class_ids.items()}
        is_shifted = any(
            str(key) in used_ids and labeled.get(str(key), name if key else None) != name
            for ids in fitting.values()
            for key, name in ids.items()
        )
        if "dataset" in fitting or not is_shifted:
            return dataset.class_ids
        fitting = {"dataset": dataset.class_ids} | fitting
    elif "coco91" in fitting and _is_coco_benchmark(dataset):
        return fitting["coco91"]
    elif dataset.class_ids == numberings["zero-based"]:
        fitting.pop("dataset", None)
    readings = {key: {str(i): name for i, name in ids.items()} for key, ids in fitting.items()}
    for used_id in sorted(used_ids):
        labels = {f"category_ids={key!r}": ids.get(used_id) for key, ids in readings.items()}
        if len(set(labels.values())) > 1:
            choices_by_setting = {key: label or "no class" for key, label in labels.items()}
            raise build_ambiguity_error(f"{path}: category_id {used_id}", choices_by_setting)
    if not fitting:
        raise InputError(
            f"{path}: no numbering of the {len(names)} classes of {dataset.path} has every "
            "category_id: pass the detector's own `dataset`, or `category_ids`"
        )
    return next(iter(fitting.values()))


def list_classes_by_id(dataset: Dataset) -> list[str]:
    """Return the classes in the order of a detector's outputs, which is that of their ids."""
    ids: list[Any] = list(dataset.class_ids)
    ids = sorted(ids, key=int) if all(str(key).isdecimal() for key in ids) else ids
    return [name for key in ids if (name := dataset.class_ids[key]) in dataset.classes]


def read_results(
    results: list[Any],
    path: Path,
    dataset: Dataset,
    classes: Mapping[int | str, str],
    format: str | None,
) -> Iterator[Scene | InputError]:
    """Yield a scene for each image that has results, with its `image_id` in `extras`."""
    grouped: dict[tuple[str, str], list[Entry]] = {}
    for entry in get_entries({"results": results}, "results", ("image_id", "category_id"), path):
        key = str(entry["image_id"]), str(entry.get("file_name") or "")
        grouped.setdefault(key, []).append(entry)
    by_name, by_id = AnnotationIndex(dataset), AnnotationIndex(dataset)
    # Ultralytics uses the file stem as the id, and writes 000007 as 7.
    by_id |= {name.lstrip("0") or "0": matches for name, matches in by_name.items()} | by_name
    if dataset.format in ("coco", "citypersons"):
        dataset_ids = ImageIndex(dataset.images, lambda sample: str(sample.image_id), str)
        if format not in ("coco-id", "coco-stem"):
            unnamed = {key: records for (key, name), records in grouped.items() if not name}
            format = _detect_id_format(unnamed, dataset_ids, by_id, path)
        if format == "coco-id":
            by_id |= dataset_ids
    names = {str(key): name for key, name in classes.items()}
    for (image_id, file_name), records in grouped.items():
        location = f"{path}, image {records[0]['image_id']!r}"
        try:
            if file_name:  # A name outranks an id, which may be only the name's stem.
                annotations = by_name.get_unique(
                    file_name, f"{location}, {file_name}", get_stem(file_name)
                )
            else:
                annotations = by_id.get_unique(image_id, location)
            if dataset.is_normalized and not annotations.has_size:
                raise InputError(f"{location}: the image size is missing: its image was not found")
            yield _read_scene(records, annotations.scene, names, location)
        except InputError as error:
            yield error


def to_coco_results(scene: Scene, category_ids: list[int | str]) -> Iterator[Entry]:
    """Yield the scene's objects as COCO results, with their order in extra keys."""
    data = scene.to_dict(relations=False)
    boxes = to_xywh(scene.boxes).round(6).tolist()
    for obj, category, box in zip(data["objects"], category_ids, boxes, strict=True):
        order_fields = {key: obj[key] for key in ("score", *_ORDER_KEYS) if obj[key] is not None}
        if scene.same_depth:
            order_fields["same_depth"] = data["same_depth"]
        extras = {key: value for key, value in obj.items() if key not in _KEYS}
        if "annotation_id" in extras:
            extras["id"] = extras.pop("annotation_id")
        result = {"image_id": data["image_id"], "category_id": category, "bbox": box}
        yield result | order_fields | extras


def _detect_id_format(
    grouped: Mapping[str, list[Entry]],
    by_id: ImageIndex[Annotations],
    by_stem: ImageIndex[Annotations],
    path: Path,
) -> str:
    """Return whether each `image_id` is a dataset's id (coco-id) or a file's stem (coco-stem).

    If the ids do not decide, each id that refers to two images votes for the one whose labeled
    boxes its results overlap more.
    """
    fits_ids, fits_stems = grouped.keys() <= by_id.keys(), grouped.keys() <= by_stem.keys()
    if fits_ids != fits_stems:
        return "coco-id" if fits_ids else "coco-stem"
    conflicts = {
        key: {"coco-id": by_id[key][0].scene, "coco-stem": by_stem[key][0].scene}
        for key in grouped
        if key in by_id and key in by_stem
        if all(sample is not by_id[key][0] for sample in by_stem[key])
    }
    if not conflicts:
        return "coco-id"
    votes = Counter[str]()
    for key, readings in conflicts.items():
        with suppress(InputError):  # It is reported when the scene is read.
            boxes, overlaps = parse_boxes(grouped[key], str(path)), {}
            for name, scene in readings.items():
                ious = compute_iou(scene.boxes, boxes).max(axis=1, initial=0)
                overlaps[name] = ious[ious >= _MIN_MATCH_IOU].sum() / max(len(scene), 1)
            votes.update(name for name in readings if overlaps[name] > min(overlaps.values()))
    for name, count in votes.items():
        if count >= _MIN_VOTE_RATIO * (votes.total() - count):
            return name
    key, readings = next(iter(conflicts.items()))
    settings = {f"format={name!r}": str(scene.source) for name, scene in readings.items()}
    raise build_ambiguity_error(f"{path}: image_id {key}", settings)


def _is_coco_benchmark(dataset: Dataset) -> bool:
    """Ultralytics writes COCO's 91-class ids for a dataset with these image lists."""
    config = yolo.read_config(dataset.path)
    return any(
        str(config.get(split)).endswith(("val2017.txt", "test-dev2017.txt"))
        for split in ("val", "test")
    )


def _parse_id(text: str) -> int | str:
    text = text.removesuffix(".0")
    return int(text) if text.isdecimal() else text


def _read_scene(
    records: list[Entry], image: Scene, names: Mapping[str, str], location: str
) -> Scene:
    # A result's `id` is file-wide or constant, so it cannot serve as an object id.
    objects = [obj | {"annotation_id": obj["id"]} if "id" in obj else obj for obj in records]
    # The box becomes the enclosing one, which must not be rotated again when it is read back.
    objects = [
        obj | {"attributes": obj["attributes"] | {"rotation": 0}} if get_rotation(obj) else obj
        for obj in objects
    ]
    scene = build_image_scene(
        image,
        parse_boxes(records, location),
        parse_labels(records, names, location),
        [result.get("score") for result in records],
        location=location,
        extras={"image_id": records[0]["image_id"]},
        **parse_object_fields(objects, _KEYS),
    )
    if scene.object_extras is not None:
        check_storable(records, location)
    return apply_stored_order(scene, records, records[0].get("same_depth"), location)
