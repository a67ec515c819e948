"""YOLO datasets, in the layouts of Ultralytics, Darknet and the annotation tools' exports."""

import os
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.errors import InputError, UsageError
from nearfar.core.scene import Scene
from nearfar.formats.datasets import yolo
from nearfar.formats.datasets.coco import get_default_columns
from nearfar.formats.datasets.splits import SPLIT_NAMES, select_split
from nearfar.formats.file_discovery import find_images, find_text_file, list_files, list_images
from nearfar.formats.media.images import read_image_size
from nearfar.formats.text import disable_gc, read_lines

_DEFAULT_SIZE = (1000, 1000)
_CONFIGS = ("data.yaml", "data.yml", "dataset.yaml", "obj.data")
_CLASS_LISTS = (yolo.CLASS_LIST, "obj.names", f"labels/{yolo.CLASS_LIST}", "_darknet.labels")


class _SampleFiles(NamedTuple):
    image: Path | None
    has_label_file: bool


def find_config(directory: Path) -> Path | None:
    """Return the file that names the classes of the YOLO dataset in `directory`."""
    if config := next(filter(Path.is_file, (directory / name for name in _CONFIGS)), None):
        return config
    roots = [directory, *(directory / name for name in SPLIT_NAMES)]
    class_lists = (root / name for root in roots for name in _CLASS_LISTS)
    if class_list := next(filter(Path.is_file, class_lists), None):
        # Other formats come with a class list too.
        files = list_files(class_list.parent, {".txt"})
        stems = {image.stem for image in list_images(class_list.parent)}
        if (directory / "labels").is_dir() or any(file.stem in stems for file in files):
            return class_list
        if (directory / "train" / "labels").is_dir():
            return class_list
    return None


@disable_gc()
def read_dataset(path: Path, split: str | None, image_directory: Path | None) -> Dataset:
    """Read the dataset in the directory `path`, or the one that the file `path` describes."""
    config_path = find_config(path) if path.is_dir() else path
    if config_path is None:
        raise UsageError(f"{path} has no data.yaml, obj.data or {yolo.CLASS_LIST} with labels")
    root, path = path if path.is_dir() else path.parent, config_path
    config = yolo.read_config(path)
    names = yolo.parse_class_names(config, path)
    splits = _list_splits(config, root)
    selected = select_split(split, splits.keys() - {""}, path)
    files: dict[Path, _SampleFiles] = {}
    for name in [selected] if selected else splits:
        for entry in splits[name] if isinstance(splits[name], list) else [splits[name]]:
            if not isinstance(entry, str):
                raise InputError(f"{path}: {name} must be a path or a list of paths")
            if split_path := _resolve_split_path(entry, config.get("path"), root):
                files |= _list_sample_files(split_path, image_directory)
            elif selected:  # When all splits are read, some may not have been downloaded.
                raise UsageError(
                    f"{path}: {entry} was not found: check it, or pass another `split`"
                )
    if not any(sample.has_label_file for sample in files.values()):
        example = f", such as {next(iter(files))}" if files else ""
        raise InputError(f"{path}: the {selected or 'entire'} set has no label file{example}")
    layout = yolo.RowLayout(yolo.count_keypoint_values(config, path))
    samples = [_read_sample(file, *sample, names, layout) for file, sample in files.items()]
    classes = tuple(dict.fromkeys(names.values()))
    return Dataset(path=path, format="yolo", images=samples, classes=classes, class_ids=names)


def replace_directory(path: Path, old: str, new: str) -> Path:
    """Replace the last component named `old`, as from `images` to the matching `labels`."""
    parts = list(Path(os.path.abspath(path)).parts)  # noqa: PTH100 (links must not be resolved)
    if old not in parts:
        return path
    parts[len(parts) - 1 - parts[::-1].index(old)] = new
    return Path(*parts)


def _list_splits(config: Mapping[str, Any], root: Path) -> dict[str, Any]:
    """Return each split's paths, from `config` or else from the directories in `root`."""
    # CVAT uses the names of its subsets, such as Train or default.
    splits = {
        str(key).lower(): value
        for key, value in config.items()
        if (value and str(key).lower() in SPLIT_NAMES) or value == f"{key}.txt"
    }
    patterns = ("images/{}", "labels/{}", "{}/images", "{}")
    for pattern in () if splits else patterns:
        entries = {name: pattern.format(name) for name in SPLIT_NAMES}
        if splits := {name: entry for name, entry in entries.items() if (root / entry).is_dir()}:
            break
    return splits or {"": "images" if (root / "labels").is_dir() else "."}


def _resolve_split_path(entry: str, root: Any, parent: Path) -> Path | None:
    """Return a split's directory or list file. Exports prefix it with an extra `../` or `data/`."""
    entry = entry.replace("\\", "/")
    # The `path` key often refers to the machine on which the dataset was created.
    roots = [parent / str(root), Path(str(root)), parent] if root else [parent]
    entries = (entry, entry.removeprefix("../"), entry.removeprefix("data/"))
    candidates = [base / rest for base in roots for rest in entries]
    label_directories = (replace_directory(path, "images", "labels") for path in candidates)
    return next(filter(Path.exists, [*candidates, *label_directories]), None)


def _resolve_listed_image(line: str, parent: Path) -> Path:
    """Drop the leading directories that do not exist here: CVAT's `data/`, or another machine's."""
    if line[:2] != "./" and Path(line).exists():
        return Path(line)
    parts = Path(line).parts
    # The file name alone could be that of another split's image.
    for image in (parent.joinpath(*parts[start:]) for start in range(len(parts) - 1)):
        label_file = replace_directory(image, "images", "labels").with_suffix(".txt")
        if image.is_file() or label_file.is_file():
            return image
    return parent / line


def _list_sample_files(split_path: Path, image_directory: Path | None) -> dict[Path, _SampleFiles]:
    """Return the split's samples, keyed by their label files, which need not exist."""
    if split_path.is_file():
        lines = filter(None, (line.strip().replace("\\", "/") for line in read_lines(split_path)))
        images = [_resolve_listed_image(line, split_path.parent) for line in lines]
    else:
        images = list_images(split_path, recursive=True)
    get_label_directory = cache(partial(replace_directory, old="images", new="labels"))
    files = {}
    for image in images:
        default = get_label_directory(image.parent) / f"{image.stem}.txt"
        file = find_text_file(default) or find_text_file(image.with_suffix(".txt"))
        file = file or find_text_file(  # supervision's examples use this name.
            get_label_directory(image.parent, new="annotations") / default.name
        )
        files[file or default] = _SampleFiles(image if image.is_file() else None, file is not None)
    if not images:
        for file in list_files(get_label_directory(split_path), {".txt"}, nested=True):
            if file.name.lower() != yolo.CLASS_LIST:
                files[file] = _SampleFiles(None, file.is_file())
    if image_directory:
        names = [f"{file.parent.parent.name}/{file.parent.name}/{file.stem}.jpg" for file in files]
        matches = zip(files, find_images(names, [image_directory], recursive=True), strict=True)
        return {file: files[file]._replace(image=image) for file, image in matches}
    return files


def _read_sample(
    file: Path,
    image: Path | None,
    exists: bool,
    names: Mapping[int | str, str],
    layout: yolo.RowLayout,
) -> Annotations:
    rows = list(dict.fromkeys(yolo.read_objects(file, names, layout))) if exists else []
    width, height = read_image_size(image) if image else _DEFAULT_SIZE
    scene = Scene(
        boxes=yolo.to_pixel_boxes(rows, width, height),
        labels=np.array([row.label for row in rows], dtype=object),
        width=width,
        height=height,
        source=str(image) if image else file.stem,
        **get_default_columns(len(rows)),
    )
    return Annotations(
        scene=scene, image=image, file=file, image_id=file.stem, has_size=bool(image)
    )
