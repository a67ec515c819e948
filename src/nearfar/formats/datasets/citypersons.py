"""CityPersons: its `anno_*.mat`, and the COCO-like `val_gt.json` of its benchmark."""

import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from nearfar.core.annotations import ANY_CLASS, Annotations, Dataset
from nearfar.core.boxes import to_xywh
from nearfar.core.errors import InputError
from nearfar.core.scene import Scene
from nearfar.formats.datasets import coco
from nearfar.formats.file_discovery import find_images
from nearfar.formats.media.images import read_image_size
from nearfar.formats.text import MB, check_file_size
from nearfar.formats.validation import validate_boxes, validate_numbers, validate_size

CLASS_IDS: dict[int | str, str] = {
    1: "pedestrian",
    2: "rider",
    3: "sitting person",
    4: "other person",
}
_DEFAULT_SIZE = (2048, 1024)
_MAX_MAT_BYTES = 8 * MB
_MAX_DECOMPRESSED_BYTES = 32 * MB
_MAT_HEADER_BYTES, _COMPRESSED_TYPE = 128, 15
# A row of `bbs`: class, full box, instance id, visible box.
_ROW_LENGTH, _FULL_BOX, _VISIBLE_BOX = 10, slice(1, 5), slice(6, 10)
_MIN_AREA = 1e-12
_IMAGE_DIRECTORIES = ("leftImg8bit", "leftImg8bit_trainvaltest")
_IGNORED_NAMES = ("ignore region", "people group")


def is_json(content: Any) -> bool:
    images = content.get("images") if isinstance(content, dict) else None
    return isinstance(images, list) and any(
        isinstance(image, dict) and "im_name" in image for image in images[:1]
    )


def read_mat(path: Path, image_directory: Path | None) -> Dataset:
    """Images get the ids 1, 2, 3..., as in the benchmark's JSON."""
    from mat4py import loadmat

    check_file_size(path, _MAX_MAT_BYTES)
    images, annotations = [], []
    try:
        _check_decompressed_size(path)
        content = loadmat(str(path))
        cells = next(value for key, value in content.items() if key.startswith("anno"))
        for image_id, cell in enumerate(_list_cells(cells), 1):
            images.append({"id": image_id, "im_name": cell["im_name"]})
            annotations += [
                {
                    "image_id": image_id,
                    "category_id": int(row[0]),
                    "ignore": int(row[0]) not in CLASS_IDS,
                    "bbox": row[_FULL_BOX],
                    "vis_bbox": row[_VISIBLE_BOX],
                }
                for row in np.array(cell["bbs"], dtype=float).reshape(-1, _ROW_LENGTH).tolist()
            ]
    except InputError:
        raise
    except Exception as error:  # mat4py raises arbitrary exceptions for a corrupt file.
        raise InputError(
            f"{path} is not CityPersons' MATLAB 5 file, one cell per image with im_name and bbs: "
            f"{error!r}"
        ) from None
    return read_json(path, {"images": images, "annotations": annotations}, image_directory)


def read_json(path: Path, content: Any, image_directory: Path | None) -> Dataset:
    images = coco.get_entries(content, "images", ("id", "im_name"), path)
    class_ids = CLASS_IDS
    if content.get("categories"):
        categories = coco.parse_categories(content, path)
        class_ids = {key: name for key, name in categories.items() if name not in _IGNORED_NAMES}
    annotations = coco.group_annotations(content, images, path)
    roots = path.absolute().parents[:3]
    defaults = [root / name for root in roots for name in _IMAGE_DIRECTORIES]
    directories = [image_directory] if image_directory else defaults
    files = find_images([str(image["im_name"]) for image in images], directories, recursive=True)
    names = {str(key): name for key, name in class_ids.items()}
    samples = [
        _read_sample(image, file, annotations[str(image["id"])], names, path)
        for image, file in zip(images, files, strict=True)
    ]
    classes = tuple(class_ids.values())
    return Dataset(
        path=path, format="citypersons", images=samples, classes=classes, class_ids=class_ids
    )


def to_json(dataset: Dataset) -> dict[str, Any]:
    """Return the dataset in the format of `val_gt.json`, which `read_json` reads."""
    ids = {name: key for key, name in dataset.class_ids.items()}
    images = []
    annotations: list[coco.Entry] = []
    for sample in dataset.images:
        scene = sample.scene
        name, size = Path(scene.source or "").name, {"width": scene.width, "height": scene.height}
        images.append({"id": sample.image_id, "im_name": name, **size})
        visibility = np.ones(len(scene)) if sample.visibility is None else sample.visibility
        for objects, ignore in ((scene, 0), (sample.ignored, 1)):
            for row, box in enumerate(to_xywh(objects.boxes).tolist() if objects else ()):
                label = objects.labels[row]  # type: ignore[union-attr]
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": sample.image_id,
                        "category_id": ids.get(label, 0),
                        "bbox": box,
                        "height": box[3],
                        "vis_ratio": 1.0 if ignore else float(visibility[row]),
                        "ignore": int(label == ANY_CLASS),
                        "iscrowd": int(ignore and label != ANY_CLASS),
                    }
                )
    categories = [{"id": key, "name": name} for key, name in dataset.class_ids.items()]
    return {"images": images, "annotations": annotations, "categories": categories}


def _check_decompressed_size(path: Path) -> None:
    """mat4py decompresses each variable in memory, where it can grow a thousandfold."""
    remaining_bytes = _MAX_DECOMPRESSED_BYTES
    with path.open("rb") as file:
        tag = struct.Struct("<II" if file.read(_MAT_HEADER_BYTES).endswith(b"IM") else ">II")
        while len(header := file.read(tag.size)) == tag.size:
            data_type, size = tag.unpack(header)
            variable = file.read(min(size, _MAX_MAT_BYTES))
            if data_type == _COMPRESSED_TYPE:
                decompressed = zlib.decompressobj().decompress(variable, remaining_bytes + 1)
                remaining_bytes -= len(decompressed)
            if remaining_bytes < 0:
                raise InputError(
                    f"{path} decompresses to over the limit of {_MAX_DECOMPRESSED_BYTES // MB} MB"
                )


def _list_cells(variable: Any) -> list[Any]:
    """mat4py unwraps a single cell, and returns an array of structs as one struct of lists."""
    if isinstance(variable, list):
        return variable
    if isinstance(variable["im_name"], str):
        return [variable]
    pairs = zip(variable["im_name"], variable["bbs"], strict=True)
    return [{"im_name": name, "bbs": rows} for name, rows in pairs]


def _read_sample(
    image: coco.Entry,
    file: Path | None,
    entries: list[coco.Entry],
    names: dict[str, str],
    path: Path,
) -> Annotations:
    location = f"{path}, image {image['id']!r}"
    size = image.get("width"), image.get("height")
    width, height = size if all(size) else read_image_size(file) if file else _DEFAULT_SIZE
    ignore, crowd, visibility = (
        validate_numbers([entry.get(key) for entry in entries], key, location)
        for key in ("ignore", "iscrowd", "vis_ratio")
    )
    labels = [
        ANY_CLASS if ignored else coco.parse_labels([entry], names, location)[0]
        for entry, ignored in zip(entries, ignore > 0, strict=True)
    ]
    width, height = validate_size(width, height, location)
    boxes = validate_boxes(coco.parse_boxes(entries, location), location)
    scene = Scene.of(
        boxes, labels, width=width, height=height, source=str(file or image["im_name"])
    )
    is_ignored = (scene.labels == ANY_CLASS) | (crowd > 0)
    for row in np.flatnonzero(np.isnan(visibility)):
        key = "vis_bbox" if "vis_bbox" in entries[row] else "bbox"
        full, visible = to_xywh(
            np.vstack([scene.boxes[row], coco.parse_boxes([entries[row]], location, key)])
        )
        visibility[row] = visible[2] * visible[3] / max(full[2] * full[3], _MIN_AREA)
    return Annotations(
        scene=scene.select(~is_ignored),
        ignored=scene.select(is_ignored),
        visibility=visibility[~is_ignored],
        image=file,
        file=path,
        image_id=image["id"],
        group=Path(str(image["im_name"])).name.partition("_")[0],
        has_size=all(size) or file is not None,
    )
