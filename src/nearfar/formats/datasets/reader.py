"""The entry point for all dataset formats, which detects the format from the path and content."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from nearfar.core.annotations import ANY_CLASS, Annotations, Dataset
from nearfar.core.errors import InputError, UsageError, build_ambiguity_error
from nearfar.formats.datasets import (
    citypersons,
    coco,
    cvat,
    kitti,
    labelme,
    mot,
    pairs,
    voc,
    vrd,
    yolo_dataset,
)
from nearfar.formats.datasets.splits import SPLIT_NAMES, select_split
from nearfar.formats.datasets.yolo import CLASS_LIST
from nearfar.formats.file_discovery import EVERY_SPLIT
from nearfar.formats.text import parse_numbers, read_json, read_rows

RANDOM_SPLITS = ("random-train", "random-val", "random-test")
_RANDOM_SPLIT_WEIGHTS = (10, 1, 1)
_ROBOFLOW_COCO = "_annotations.coco.json"
# From each format to a function whose result is true for a directory in that format.
_DIRECTORY_FORMATS: dict[str, Callable[[Path], Any]] = {
    "yolo": yolo_dataset.find_config,
    "vrd": vrd.find_object_files,
    "kitti": kitti.find_label_directory,
    "voc": voc.find_label_directories,
    "cvat": cvat.find_label_file,
    "labelme": labelme.find_label_files,
    "mot": mot.find_label_files,
    "coco": lambda path: _find_coco_files(path),
}
_SUFFIX_FORMATS = {".mat": "citypersons", ".xml": "cvat", ".txt": "mot"}
_SUFFIX_FORMATS |= dict.fromkeys((".yaml", ".yml", ".data", ".names"), "yolo")
FORMATS = (*_DIRECTORY_FORMATS, "citypersons", "label-studio")


def read_dataset(
    path: str | PathLike[str],
    split: str | None = None,
    *,
    images: Path | None = None,
    dataset_format: str | None = None,
) -> Dataset:
    """Read one split of a dataset, with the pairs of a CSV file next to it.

    Args:
        path: A KITTI, YOLO, Pascal VOC, MOT, labelme or 2.5VRD directory, a YOLO `data.yaml`,
            a COCO or CityPersons file, or a CVAT, Label Studio or Roboflow export.
        split: By default `val`, or the entire dataset if it has no such split. "all" is the
            entire dataset, and so is "train" if there are no splits. A COCO file is its own
            split. "random-train", "random-val" and "random-test" partition the entire dataset
            10:1:1, as SFBR-PSortNet does.
        images: The image directory, if it is not in the format's default location.
        dataset_format: Overrides the detection: coco, yolo, kitti, voc, mot, cvat, labelme,
            label-studio, citypersons or vrd.

    Returns:
        The classes, and the annotations of each image. No pixels are loaded.

    Raises:
        UsageError: `path`, `images` or `split` does not exist, or the format is unknown.
        InputError: A label file is invalid, the split is empty, or `path` has several formats.

    Example:
        >>> read_dataset("kitti", "train").classes  # doctest: +SKIP
        ('person', 'cyclist', 'car', 'truck', 'train')
    """
    path = Path(path)
    if not path.exists():
        raise UsageError(f"{path}: no such dataset")
    if images is not None and not images.is_dir():
        raise UsageError(f"{images}: no such image directory")
    content = read_json(path) if path.suffix.lower() == ".json" else None
    stored_split = EVERY_SPLIT if split in RANDOM_SPLITS else split
    name = dataset_format or _detect_format(path, content)
    if name not in FORMATS:
        raise UsageError(f"`dataset_format={name!r}` is not one of {', '.join(FORMATS)}")
    find_labels = _DIRECTORY_FORMATS.get(name)
    if path.is_dir() and name != "labelme" and not (find_labels and find_labels(path)):
        raise UsageError(f"{path} is not a directory in the {name} format")
    dataset = _read_by_format(name, path, content, stored_split, images)
    if not (name == "coco" and path.is_dir()) and (file := pairs.find_pairs_file(path)):
        # YOLO's splits have separate directories, so their images may share names.
        is_partial = dataset.format == "yolo" and stored_split != EVERY_SPLIT
        all_splits = (
            _read_by_format(name, path, content, EVERY_SPLIT, images) if is_partial else dataset
        )
        dataset = pairs.add_csv_pairs(dataset, all_splits, file, _make_id_getter(dataset, content))
    if split in RANDOM_SPLITS:
        dataset = _split_randomly(dataset, split)
    if not dataset.images:
        raise InputError(f"{path} lists no image")
    return dataset


def _split_randomly(dataset: Dataset, split: str) -> Dataset:
    count = len(dataset.images)
    # NumPy guarantees that the legacy generator's stream never changes.
    permutation = np.random.RandomState(0).permutation(count)
    ends = np.cumsum(count * np.array(_RANDOM_SPLIT_WEIGHTS) // sum(_RANDOM_SPLIT_WEIGHTS))
    indices = np.split(permutation, ends)[RANDOM_SPLITS.index(split)]
    return replace(dataset, images=[dataset.images[index] for index in np.sort(indices)])


def _make_id_getter(dataset: Dataset, content: Any) -> Callable[[Annotations], Sequence[str]]:
    """Return a function that gives an image's object ids as a pairs CSV writes them.

    They are COCO's annotation ids, or else 1-based row numbers in the label file, which also
    count the rows that the reader drops.
    """
    if dataset.format == "coco":
        annotations = coco.group_annotations(content, content["images"], dataset.path)

    def get_object_ids(sample: Annotations) -> list[str]:
        rows = sample.scene.ids.tolist()
        if dataset.format == "coco":
            entries = annotations[str(sample.image_id)]
            ids = [str(entries[row].get("id", row + 1)).removesuffix(".0") for row in rows]
            if len(set(ids)) < len(ids):
                raise InputError(f"{dataset.path}: annotations of {sample.image_id!r} share an id")
            return ids
        if dataset.format == "kitti" and sample.file:
            objects = kitti.read_objects(sample.file)
            rows = [index for index, row in enumerate(objects) if row.label != ANY_CLASS]
        if dataset.format == "yolo" and sample.file and rows:
            rows = _find_unique_rows(sample.file, len(rows))
        return [str(row + 1) for row in rows]

    return get_object_ids


def _find_unique_rows(file: Path, object_count: int) -> list[int]:
    first_indices: dict[tuple[float, ...], int] = {}
    for index, (location, fields) in enumerate(read_rows(file)):
        first_indices.setdefault(tuple(parse_numbers(fields, location)), index)
    if len(first_indices) != object_count:
        raise InputError(
            f"{file} repeats a box, so row numbers are ambiguous: delete the duplicate"
        )
    return list(first_indices.values())


def _detect_format(path: Path, content: Any) -> str:
    suffix = path.suffix.lower()
    if path.is_dir():
        if (
            path / "data.yaml"
        ).is_file():  # It declares the format, whatever it was converted from.
            return "yolo"
        names = [name for name, find_labels in _DIRECTORY_FORMATS.items() if find_labels(path)]
        if len(names) > 1:
            readings = {f"dataset_format={name!r}": f"its {name} labels" for name in names}
            raise build_ambiguity_error(f"{path}: the format", readings)
        if names or labelme.find_label_files(path, nested=True):
            return names[0] if names else "labelme"
    elif suffix == ".json":
        first = content[0] if isinstance(content, list) and content else content
        keys = first.keys() if isinstance(first, dict) else set()
        if "images" not in keys and keys & {"data", "annotation_id", "annotator", "image"}:
            return "label-studio"
        if "shapes" in keys:
            return "labelme"
        return "citypersons" if citypersons.is_json(content) else "coco"
    elif suffix == ".csv":
        raise UsageError(
            f"{path} is not a dataset: save pairs as pairs.csv beside the labels of their "
            "boxes, and pass those labels (Label Studio must export JSON)"
        )
    elif suffix in _SUFFIX_FORMATS:
        return "yolo" if path.name == CLASS_LIST else _SUFFIX_FORMATS[suffix]
    hint = next((f"; did you mean {file}?" for file in path.glob("annotations/*val*.json")), "")
    raise UsageError(
        f"{path} is not a KITTI, YOLO, Pascal VOC, MOT or labelme directory, a COCO or CityPersons "
        f"file, or a CVAT, Label Studio or Roboflow export{hint}"
    )


def _read_by_format(
    name: str, path: Path, content: Any, split: str | None, images: Path | None
) -> Dataset:
    if name == "coco" and path.is_dir():
        files = _find_coco_files(path)
        selected = select_split(split, files.keys() - {""}, path)
        parts = [
            read_dataset(files[key], images=images) for key in files if selected in (None, key)
        ]
        if any(part.class_ids != parts[0].class_ids for part in parts):
            raise InputError(f"{path}: the splits have different categories: pass one's file")
        return replace(parts[0], images=[sample for part in parts for sample in part.images])
    if name == "citypersons" and path.suffix.lower() == ".mat":
        return citypersons.read_mat(path, images)
    if name in ("coco", "citypersons", "label-studio"):
        content = read_json(path) if content is None else content
        if name == "label-studio":
            from nearfar.formats.datasets import label_studio_export  # pydantic is slow to import

            return label_studio_export.read_dataset(path, content, images)
        return (coco.read_dataset if name == "coco" else citypersons.read_json)(
            path, content, images
        )
    if name == "kitti" and (label_directory := kitti.find_label_directory(path)):
        return kitti.read_dataset(path, label_directory, split, images)
    if name == "voc" and (label_directories := voc.find_label_directories(path)):
        return voc.read_dataset(path, label_directories, split, images)
    readers: dict[str, Any] = {"yolo": yolo_dataset, "mot": mot, "cvat": cvat, "labelme": labelme}
    if name not in readers and not path.is_dir():
        raise UsageError(f"{path} is a file, and a {name} dataset is a directory")
    return readers.get(name, vrd).read_dataset(path, split, images)


def _find_coco_files(directory: Path) -> dict[str, Path]:
    """Return each split's file in an export of Roboflow, CVAT or Label Studio."""
    files = {name: directory / name / _ROBOFLOW_COCO for name in ("", *SPLIT_NAMES)}
    for file in sorted(directory.glob("annotations/instances_*.json")):
        if (name := file.stem.removeprefix("instances_").lower()) in ("default", *SPLIT_NAMES):
            files[name.removeprefix("default")] = file
    if (directory / "result.json").is_file() and (directory / "images").is_dir():
        files[""] = directory / "result.json"
    return {name: file for name, file in files.items() if file.is_file()}
