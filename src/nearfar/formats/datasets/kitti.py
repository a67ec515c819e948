"""KITTI's object detection layout: one label file and one calibration file per frame."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nearfar.core.annotations import ANY_CLASS, Annotations, Dataset
from nearfar.core.errors import InputError
from nearfar.core.scene import Scene
from nearfar.formats.datasets.splits import read_split, select_split
from nearfar.formats.file_discovery import list_files, map_images_by_stem
from nearfar.formats.kitti_calibration import find_calibration, read_focal_length
from nearfar.formats.media.images import read_image_size
from nearfar.formats.tables import read_columns
from nearfar.formats.text import disable_gc, parse_numbers, read_rows
from nearfar.formats.validation import check_object_count, validate_boxes

CLASSES = ("person", "cyclist", "car", "truck", "train")
_DEFAULT_SIZE = (1242, 375)
_CLASS_MAPPING = {
    "van": "car",
    "pedestrian": "person",
    "person_sitting": "person",
    "tram": "train",
    "dontcare": ANY_CLASS,
    "misc": ANY_CLASS,
}
_NATIVE_HEIGHTS = range(370, 377)
_MIN_HEIGHT_PX = 25
_UNKNOWN_DEPTH = -1000
# Indices into the values that follow a row's class.
_BOX, _POSITION, _DEPTH, _SCORE = slice(3, 7), slice(10, 13), 12, 14


class KittiRow(NamedTuple):
    label: str
    box: list[float]
    depth_m: float
    score: float
    fields: list[str]


def find_label_directory(path: Path) -> Path | None:
    """Return `label_2`, if `path` is KITTI's root, its `training` or that directory itself."""
    candidates = (path / "training" / "label_2", path / "label_2", path.absolute())
    return next((path for path in candidates if path.name == "label_2" and path.is_dir()), None)


@disable_gc()
def read_dataset(
    path: Path, label_directory: Path, split: str | None, image_directory: Path | None
) -> Dataset:
    files = {file.stem: file for file in list_files(label_directory, {".txt"})}
    if not files:
        raise InputError(f"{label_directory} contains no label file")
    parent = label_directory.parent
    root = parent.parent if parent.name == "training" else parent
    split_files = {file.stem: file for file in list_files(root / "ImageSets", {".txt"})}
    stems = list(files)
    if selected := select_split(split, split_files, path):
        stems = read_split(split_files[selected], files, label_directory, ".txt")
    images = map_images_by_stem(image_directory or parent / "image_2")
    drives = _read_drives(root / "drives.csv")
    samples = [
        _read_sample(files[name], images.get(name), drives.get(name.lstrip("0"))) for name in stems
    ]
    extra_classes = {label for sample in samples for label in sample.scene.labels} - set(CLASSES)
    return Dataset(
        path=path,
        format="kitti",
        images=samples,
        classes=(*CLASSES, *sorted(extra_classes)),
        ignored_classes=frozenset({"bicycle", "motorcycle"} - extra_classes),
    )


def read_objects(file: Path) -> list[KittiRow]:
    """Return the rows of a label or result file, with nearfar's class names."""
    rows: list[KittiRow] = []
    for location, fields in read_rows(file):
        check_object_count(len(rows) + 1, location)
        if len(fields) not in (15, 16):
            raise InputError(f"{location}: a KITTI row has 15 or 16 fields, not {len(fields)}")
        values = parse_numbers(fields[1:], location)
        box, depth = values[_BOX], values[_DEPTH]
        if box[2] < box[0] or box[3] < box[1]:
            validate_boxes([box], location)
        # 2D tools fill the 3D position with -1000, -1 or 0.
        if depth == _UNKNOWN_DEPTH or values[_POSITION] in ([0, 0, 0], [-1, -1, -1]):
            depth = np.nan
        name, fields = fields[0].lower(), [field.replace(",", ".") for field in fields]
        score = values[_SCORE] if len(values) > _SCORE else np.nan
        rows.append(KittiRow(_CLASS_MAPPING.get(name, name), box, depth, score, fields))
    return rows


def _read_sample(file: Path, image: Path | None, drive: str | None) -> Annotations:
    rows = read_objects(file)
    width, height = read_image_size(image) if image else _DEFAULT_SIZE

    def build_scene(selected: Sequence[KittiRow], **fields: Any) -> Scene:
        boxes, labels = [row.box for row in selected], [row.label for row in selected]
        return Scene.of(boxes, labels, width=width, height=height, **fields)

    objects = [row for row in rows if row.label != ANY_CLASS]
    depths = np.array([row.depth_m for row in objects])
    scale = 1 if height in _NATIVE_HEIGHTS else height / _DEFAULT_SIZE[1]
    focal_px = read_focal_length(find_calibration(file), (width, height) if image else None)
    return Annotations(
        scene=build_scene(
            objects,
            source=str(image) if image else file.stem,
            focal_px=focal_px,
            focal_source="calibration" if focal_px else None,
            depth_m=None if objects and np.isnan(depths).all() else depths,
        ),
        ignored=build_scene([row for row in rows if row.label == ANY_CLASS]),
        image=image,
        file=file,
        image_id=file.stem,
        group=drive,
        has_size=image is not None,
        min_height_px=_MIN_HEIGHT_PX * scale,
    )


def _read_drives(file: Path) -> dict[str, str]:
    rows = read_columns(file, ("id", "drive")) if file.is_file() else ()
    # Spreadsheets strip an id's leading zeros.
    return {frame_id.lstrip("0"): drive for _, (frame_id, drive) in rows if drive}
