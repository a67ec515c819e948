"""Pascal VOC: one XML file per image, in the challenge's layout or next to the images."""

from pathlib import Path

import numpy as np

from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.errors import InputError
from nearfar.formats.datasets import cvat
from nearfar.formats.datasets.splits import SPLIT_NAMES, read_split, select_split
from nearfar.formats.file_discovery import list_files, map_images_by_stem
from nearfar.formats.image_index import get_stem
from nearfar.formats.media.images import read_image_size
from nearfar.formats.text import MB, disable_gc, parse_numbers
from nearfar.formats.validation import validate_scene
from nearfar.formats.xml_files import read_xml

MAX_XML_BYTES = 8 * MB
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_UNSPLIT = ""


def find_label_directories(path: Path) -> dict[str, Path]:
    """Return the single directory of XML files, or one per split, as annotation tools export."""
    years = list(path.glob("VOC*/Annotations"))
    for directory in (path / "Annotations", path / "annotations", path, *years[: len(years) == 1]):
        if set(list_files(directory, {".xml"})) - {cvat.find_label_file(directory)}:
            return {_UNSPLIT: directory}
    return {name: path / name for name in SPLIT_NAMES if list_files(path / name, {".xml"})}


@disable_gc()
def read_dataset(
    path: Path, directories: dict[str, Path], split: str | None, image_directory: Path | None
) -> Dataset:
    # Every file is read, so that all splits have the same classes.
    by_split = {name: _read_directory(directories[name], image_directory) for name in directories}
    samples = [sample for split_samples in by_split.values() for sample in split_samples]
    scenes = (scene for sample in samples for scene in (sample.scene, sample.ignored) if scene)
    classes = tuple(sorted({label for scene in scenes for label in scene.labels}))
    if directory := directories.get(_UNSPLIT):
        files = list_files(directory.absolute().parent / "ImageSets" / "Main", {".txt"})
        split_files = {file.stem: file for file in files}
        if selected := select_split(split, split_files, path):
            by_stem = {str(sample.image_id): sample for sample in samples}
            stems = read_split(split_files[selected], by_stem, directory, ".xml")
            samples = [by_stem[name] for name in stems]
    elif selected := select_split(split, by_split, path):
        samples = by_split[selected]
    return Dataset(path=path, format="voc", images=samples, classes=classes)


def _read_directory(directory: Path, image_directory: Path | None) -> list[Annotations]:
    parent = directory.absolute().parent
    defaults = [parent / "images", parent / "JPEGImages", directory]
    images: dict[str, Path] = {}
    for search_directory in [image_directory] if image_directory else defaults:
        images |= map_images_by_stem(search_directory)
    return [_read_sample(file, images) for file in list_files(directory, {".xml"})]


def _read_sample(file: Path, images: dict[str, Path]) -> Annotations:
    root = read_xml(file, MAX_XML_BYTES)
    if root.tag != "annotation":
        raise InputError(f"{file} is not Pascal VOC's XML, which starts with <annotation>")
    # `filename` is stale after an image and its XML file are renamed, so it is the fallback.
    image = images.get(file.stem) or images.get(get_stem(root.findtext("filename", "").strip()))
    size_fields = [root.findtext(f"size/{side}", "").strip() or 0 for side in ("width", "height")]
    size = parse_numbers(size_fields, f"{file}, size")
    width, height = size if all(size) else read_image_size(image) if image else (None, None)
    boxes, labels, difficult = [], [], []
    for object_number, element in enumerate(root.findall("object"), 1):
        location = f"{file}, object {object_number}"
        box = next(iter(element.findall("bndbox")), element)
        corners = [box.findtext(tag) for tag in _CORNER_TAGS]
        if None in corners or not (name := element.findtext("name", "").strip()):
            tags = ", ".join(_CORNER_TAGS)
            raise InputError(f"{location}: it needs a name, and a bndbox with {tags}")
        boxes.append(parse_numbers(corners, location))
        labels.append(name)
        difficult.append(element.findtext("difficult", "").strip().lower() in ("1", "true"))
    source = str(image) if image else file.stem
    scene = validate_scene(
        boxes, labels, width=width, height=height, location=str(file), source=source
    )
    is_difficult = np.array(difficult, dtype=bool)
    return Annotations(
        scene=scene.select(~is_difficult) if any(difficult) else scene,
        ignored=scene.select(is_difficult) if any(difficult) else None,
        image=image,
        file=file,
        image_id=file.stem,
    )
