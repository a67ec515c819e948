"""2.5VRD (Su et al.): Open Images boxes, with pairs annotated by relative distance."""

import zlib
from collections import defaultdict
from itertools import permutations
from pathlib import Path

import numpy as np

from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.errors import InputError
from nearfar.core.relations import Relation
from nearfar.core.scene import Scene
from nearfar.formats.datasets.pair_consistency import Pair
from nearfar.formats.datasets.splits import select_split
from nearfar.formats.file_discovery import list_files, map_images_by_stem
from nearfar.formats.media.images import read_image_size
from nearfar.formats.tables import read_columns, read_table
from nearfar.formats.text import disable_gc, parse_numbers
from nearfar.formats.validation import MAX_NORMALIZED_COORDINATE, validate_boxes

_DEFAULT_SIZE = (1024, 768)
_OBJECT_FILE_PREFIX = "within_image_objects_"
_OBJECT_COLUMNS = ("image_id", "object_id", "entity", "xmin", "ymin", "xmax", "ymax")
_PAIR_COLUMNS = ("image_id_1", "object_id_1", "object_id_2", "distance")
_RELATIONS = {1: Relation.in_front_of, 2: Relation.behind, 3: Relation.same_depth}
_UNDECIDED_CODES = (0, -1)
_SPLIT_BUCKET_COUNT = 5

# An image's label and normalized box per object id.
_Objects = dict[str, tuple[str, list[float]]]


def find_object_files(path: Path) -> dict[str, Path]:
    """Return the object table of each split in the directory."""
    files = (
        file for file in list_files(path, {".csv"}) if file.name.startswith(_OBJECT_FILE_PREFIX)
    )
    return {file.stem.removeprefix(_OBJECT_FILE_PREFIX): file for file in files}


@disable_gc()
def read_dataset(path: Path, split: str | None, image_directory: Path | None) -> Dataset:
    """Several object tables are the splits. Of a single table, a fifth of the images are `val`."""
    files = find_object_files(path)
    if len(files) > 1:
        selected = select_split(split, files, path)
        by_image_id = {
            image_id: sample
            for file in ([files[selected]] if selected else files.values())
            for image_id, sample in _read_samples(file, image_directory).items()
        }
    else:
        ((name, file),) = files.items()
        selected = select_split(split, ("train", "val", name), path) if split != name else None
        by_image_id = {
            image_id: sample
            for image_id, sample in _read_samples(file, image_directory).items()
            if selected in (None, _assign_split(image_id))
        }
    samples = list(by_image_id.values())
    classes = sorted({label for sample in samples for label in sample.scene.labels})
    return Dataset(path=path, format="vrd", images=samples, classes=tuple(classes))


def _assign_split(image_id: str) -> str:
    """Hash the id, so that an image's split does not depend on the other images."""
    return "train" if zlib.crc32(image_id.encode()) % _SPLIT_BUCKET_COUNT else "val"


def _read_samples(file: Path, image_directory: Path | None) -> dict[str, Annotations]:
    objects = _read_objects(file)
    pairs = _read_pairs(file.with_name(file.name.replace("_objects_", "_vrd_")), objects)
    images = map_images_by_stem(image_directory) if image_directory else {}
    samples = {}
    for image_id, image_objects in objects.items():
        image = images.get(image_id)
        width, height = read_image_size(image) if image else _DEFAULT_SIZE
        labels, normalized = zip(*image_objects.values(), strict=True)
        boxes = validate_boxes(normalized, f"{file}, image {image_id}") * (2 * [width, height])
        source = str(image or image_id)
        samples[image_id] = Annotations(
            scene=Scene.of(boxes, labels, width=width, height=height, source=source),
            image=image,
            image_id=image_id,
            pairs=np.array(list(pairs[image_id].values()), dtype=np.int64).reshape(-1, 3),
            has_size=image is not None,
        )
    return samples


def _read_objects(file: Path) -> dict[str, _Objects]:
    names = {
        entity.lower(): name.lower()
        for table in list_files(file.parent, {".csv"})
        if "class-descriptions" in table.name
        for _, fields in read_table(table)
        for entity, name in permutations(fields[:2], 2)
        if entity.lower().startswith("/m/") and name
    }
    objects: dict[str, _Objects] = defaultdict(dict)
    for location, (image_id, object_id, entity, *corners) in read_columns(file, _OBJECT_COLUMNS):
        if entity.startswith("/m/") and entity not in names:
            raise InputError(
                f"{location}: entity {entity} has no class name: put Open Images' "
                "class-descriptions-boxable.csv beside it"
            )
        if (object_id := _normalize_id(object_id)) in objects[image_id]:
            raise InputError(f"{location}: image {image_id} already has an object {object_id}")
        if max(box := parse_numbers(corners, location)) > MAX_NORMALIZED_COORDINATE:
            raise InputError(f"{location}: corners must be fractions of the image, not pixels")
        objects[image_id][object_id] = names.get(entity, entity), box
    return dict(objects)


def _read_pairs(file: Path, objects: dict[str, _Objects]) -> dict[str, dict[frozenset[str], Pair]]:
    pairs: dict[str, dict[frozenset[str], Pair]] = defaultdict(dict)
    indices_by_image = {
        image_id: {object_id: index for index, object_id in enumerate(object_ids)}
        for image_id, object_ids in objects.items()
    }
    for location, (image_id, *object_ids, distance) in read_columns(file, _PAIR_COLUMNS):
        first, second = map(_normalize_id, object_ids)
        indices, (code,) = indices_by_image.get(image_id, {}), parse_numbers([distance], location)
        if first == second or first not in indices or second not in indices:
            raise InputError(f"{location}: image {image_id} has no object pair {first}, {second}")
        if code in _RELATIONS:
            pair = indices[first], indices[second], _RELATIONS[int(code)]
            pairs[image_id].setdefault(frozenset((first, second)), pair)
        elif code not in _UNDECIDED_CODES:
            raise InputError(f"{location}: distance must be from -1 to 3, not {distance}")
    return pairs


def _normalize_id(object_id: str) -> str:
    """pandas writes 7 as 7.0 in a column that has a missing value."""
    return object_id.removesuffix(".0")
