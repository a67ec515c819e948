"""CityPersons+ (GMC, section 5.1): CityPersons with context classes from Cityscapes' labels."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from nearfar.core.annotations import Annotations
from nearfar.core.boxes import FloatArray, as_boxes
from nearfar.core.errors import InputError, UsageError
from nearfar.core.files import reject_overwrite, write_atomic
from nearfar.core.scene import Scene
from nearfar.formats.datasets import citypersons, read_dataset
from nearfar.formats.file_discovery import get_source, list_files
from nearfar.formats.image_index import get_stem
from nearfar.formats.media.images import read_values

CLASSES = (
    *("pedestrian on road", "pedestrian on sidewalk"),
    *("rider with bicycle", "rider with motorcycle"),
    *("sitting person", "other person"),
    *("bicycle", "motorcycle", "vehicle"),
)
# Keyed by Cityscapes' label ids. In its instance maps, instance n of a class is 1000 × id + n.
_SUBCLASSES = {
    "pedestrian": {8: "pedestrian on sidewalk", 7: "pedestrian on road"},
    "rider": {33: "rider with bicycle", 32: "rider with motorcycle"},
}
_THING_CLASSES = {26: "vehicle", 27: "vehicle", 28: "vehicle", 32: "motorcycle", 33: "bicycle"}
_IDS_PER_CLASS = 1000
_INSTANCE_MAP_SUFFIX = "_gtFine_instanceIds"
# Search margins around a person's feet, in multiples of the box height.
_SEARCH_MARGINS = (0.1, 0.25, 0.5, 1, 2)


def build(
    annotations: str | PathLike[str], gt_fine: str | PathLike[str], out: str | PathLike[str]
) -> None:
    """Write CityPersons+ as a JSON dataset.

    People keep their boxes. Pedestrians are subdivided by the ground class at their feet, and
    riders by their vehicle. Bicycles, motorcycles and vehicles (cars, trucks, buses) are added.

    Args:
        annotations: CityPersons' `anno_*.mat`.
        gt_fine: Cityscapes' `gtFine` directory.
        out: The JSON file to write.

    Raises:
        UsageError: `annotations` is not a CityPersons file, or `out` would overwrite it.
        InputError: An image's instance map is missing or has another size than the image.

    Example:
        >>> build("anno_val.mat", "gtFine", "citypersons_plus.json")  # doctest: +SKIP
    """
    reject_overwrite(Path(out), [Path(annotations)])
    dataset = read_dataset(annotations)
    if dataset.format != "citypersons":
        raise UsageError(f"{annotations} is not a CityPersons file")
    files = {file.stem: file for file in list_files(Path(gt_fine), {".png"}, nested=True)}
    samples = []
    for sample in dataset.images:
        name = get_stem(get_source(sample)).removesuffix("_leftImg8bit") + _INSTANCE_MAP_SUFFIX
        if name not in files:
            raise InputError(f"{gt_fine} has no {name}.png")
        samples.append(_add_context(sample, _read_instance_map(files[name], sample.scene)))
    dataset = replace(dataset, images=samples, class_ids=dict(enumerate(CLASSES, 1)))
    write_atomic(Path(out), orjson.dumps(citypersons.to_json(dataset)))


def _read_instance_map(file: Path, scene: Scene) -> NDArray[Any]:
    instance_map = read_values(file).astype(np.int32)
    if instance_map.shape != (scene.height, scene.width):
        raise InputError(f"{file} must have one channel, at {scene.width}×{scene.height} pixels")
    return instance_map


def _add_context(sample: Annotations, instance_map: NDArray[Any]) -> Annotations:
    class_map, people = _get_class_ids(instance_map), sample.scene
    subclasses = [
        _classify_person(box, _SUBCLASSES[label], class_map) if label in _SUBCLASSES else label
        for label, box in zip(people.labels, people.boxes, strict=True)
    ]
    ids, boxes = _compute_instance_boxes(instance_map, np.isin(class_map, list(_THING_CLASSES)))
    is_group = ids < _IDS_PER_CLASS  # Cityscapes gives no instance number to a crowd region.
    labels = np.array([_THING_CLASSES[class_id] for class_id in _get_class_ids(ids)], object)
    info: dict[str, Any] = {"width": people.width, "height": people.height, "source": people.source}
    ignored = sample.ignored or Scene.of([], [], **info)
    visibility = np.ones(len(people)) if sample.visibility is None else sample.visibility
    boxes, group_boxes = boxes[~is_group], boxes[is_group]
    scene = Scene.of([*people.boxes, *boxes], [*subclasses, *labels[~is_group]], **info)
    ignored = Scene.of([*ignored.boxes, *group_boxes], [*ignored.labels, *labels[is_group]], **info)
    visibility = np.concatenate([visibility, np.ones(len(boxes))])
    return replace(sample, scene=scene, ignored=ignored, visibility=visibility)


def _get_class_ids(instance_ids: NDArray[Any]) -> NDArray[Any]:
    return np.where(instance_ids < _IDS_PER_CLASS, instance_ids, instance_ids // _IDS_PER_CLASS)


def _classify_person(box: FloatArray, subclasses: dict[int, str], class_map: NDArray[Any]) -> str:
    """Return the subclass with the most pixels around the feet, or the first if none has any."""
    left, top, right, bottom = box
    for relative_margin in _SEARCH_MARGINS:
        margin = relative_margin * (bottom - top)
        window = [left - margin, bottom - margin, right + margin, bottom + margin]
        x1, y1, x2, y2 = np.maximum(window, 0).round().astype(int)
        crop = class_map[y1:y2, x1:x2]
        counts = {name: int((crop == class_id).sum()) for class_id, name in subclasses.items()}
        if any(counts.values()):
            break
    return max(counts, key=counts.__getitem__)


def _compute_instance_boxes(
    instance_map: NDArray[Any], mask: NDArray[np.bool_]
) -> tuple[NDArray[Any], FloatArray]:
    """Return the (N,) instance ids within `mask`, and their (N, 4) bounding boxes."""
    rows, columns = np.nonzero(mask)
    ids = np.unique(pixel_ids := instance_map[mask])
    pixels = ((columns[pixel_ids == instance], rows[pixel_ids == instance]) for instance in ids)
    return ids, as_boxes([(x.min(), y.min(), x.max() + 1, y.max() + 1) for x, y in pixels])
