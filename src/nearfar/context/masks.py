"""Sources of each image's stuff masks: label images, a COCO file, or a segmentation model."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nearfar.context.mask_relations import Mask, Masks
from nearfar.core.class_names import normalize_label
from nearfar.core.errors import InputError, UsageError, suggest_name
from nearfar.core.scene import Scene
from nearfar.formats.datasets import coco
from nearfar.formats.file_discovery import list_files, map_images_by_stem
from nearfar.formats.image_index import get_stem
from nearfar.formats.media.images import Frame, read_frame, read_values
from nearfar.formats.media.pillow_limits import MAX_PIXELS
from nearfar.formats.text import read_json

MaskSource = Callable[[Scene, Frame | None], Masks]
"""Maps a scene to its masks. The frame is passed when the caller has already decoded it."""
_CITYSCAPES_SUFFIX = re.compile(r"_(leftImg8bit|gt(Fine|Coarse)_labelIds)$")
_ASPECT_TOLERANCE = 0.02


def load_masks(
    source: str | Path,
    stuff: Mapping[str, Sequence[int]],
    *,
    images: Path | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> MaskSource:
    """Open a directory of label images, a COCO file or a segmentation model.

    `stuff` maps each name to its pixel values in label images, as in a context config. A model
    looks for the image of a stored scene in the directory `images`, if provided.
    """
    from nearfar.backends.hub.download import is_hub_model

    if not stuff:
        raise UsageError("masks were provided, but the context config has no 'stuff' section")
    if is_hub_model(source):
        from nearfar.backends.hub.segmentation import Segmenter

        return _ModelMasks(Segmenter(source, list(stuff), device=device, threads=threads), images)
    if Path(source).is_dir():
        return _LabelImageMasks(Path(source), stuff)
    if not Path(source).is_file():
        raise UsageError(f"{source} is not a directory of label images, a COCO file or a hub id")
    return _CocoMasks(Path(source), list(stuff))


class _ModelMasks:
    def __init__(self, model: Callable[[Frame], Masks], images: Path | None):
        self._model = model
        self._image_paths = map_images_by_stem(images, nested=True) if images else {}

    def __call__(self, scene: Scene, frame: Frame | None) -> Masks:
        if frame is None:
            name = scene.source or "the scene"
            if not (path := self._image_paths.get(get_stem(name), Path(name))).is_file():
                raise InputError(f"{name}: segmentation needs the image file: pass `images`")
            frame = read_frame(path)
        return self._model(frame)


class _LabelImageMasks:
    def __init__(self, directory: Path, stuff: Mapping[str, Sequence[int]]):
        for name, values in stuff.items():
            if not values:
                raise UsageError(f"label images need the pixel value of {name!r} in the config")
        self._directory, self._stuff = directory, stuff
        self._files: dict[str, list[Path]] = {}
        for file in list_files(directory, {".png"}, nested=True):
            self._files.setdefault(_get_image_key(file.name), []).append(file)

    def __call__(self, scene: Scene, frame: Frame | None) -> Masks:
        name = _get_image_key(scene.source or "")
        if len(files := self._files.get(name, [])) != 1:
            problem = "several label images" if files else "no label image"
            raise InputError(f"{self._directory} has {problem} named {name}.png")
        values = read_values(files[0])
        if values.ndim != 2:
            raise InputError(f"{files[0]} has color channels: a label image must have one channel")
        _validate_shape(values.shape, scene, files[0])
        return {name: np.isin(values, ids) for name, ids in self._stuff.items()}


class _CocoMasks:
    def __init__(self, path: Path, names: Sequence[str]):
        content = read_json(path)
        images = coco.get_entries(content, "images", ("id", "file_name", "width", "height"), path)
        categories = coco.get_entries(content, "categories", ("id", "name"), path)
        ids = {normalize_label(entry["name"]): str(entry["id"]) for entry in categories}
        for name in names:
            if normalize_label(name) not in ids:
                raise UsageError(f"{path} has no category {name!r}{suggest_name(name, ids)}")
        self._path, self._ids = path, {name: ids[normalize_label(name)] for name in names}
        self._images = {_get_image_key(str(image["file_name"])): image for image in images}
        self._annotations = coco.group_annotations(content, images, path)

    def __call__(self, scene: Scene, frame: Frame | None) -> Masks:
        if (image := self._images.get(_get_image_key(scene.source or ""))) is None:
            raise InputError(f"{self._path} has no image {scene.source}")
        try:
            shape = int(image["height"]), int(image["width"])
            _validate_shape(shape, scene, self._path)
            masks = {name: np.zeros(shape, dtype=bool) for name in self._ids}
            for annotation in self._annotations[str(image["id"])]:
                for name, category in self._ids.items():
                    if str(annotation["category_id"]) == category:
                        masks[name] |= _decode_segmentation(annotation["segmentation"], *shape)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            location = f"{self._path}, image {image['id']!r}"
            raise InputError(f"{location}: a segmentation is missing or corrupt: {error}") from None
        return masks


def _decode_segmentation(segmentation: Any, height: int, width: int) -> Mask:
    """Decode a COCO segmentation: polygons, or compressed or uncompressed RLE."""
    from hotcoco import mask

    if isinstance(segmentation, list):
        segmentation = mask.merge(mask.frPyObjects(segmentation, height, width))
    elif segmentation["size"] != [height, width]:
        raise ValueError(f"size is {segmentation['size']}, expected {[height, width]}")
    elif isinstance(segmentation["counts"], list):
        segmentation = mask.frPyObjects(segmentation, height, width)
    return np.asarray(mask.decode(segmentation), dtype=bool).reshape(height, width)


def _get_image_key(source: str) -> str:
    return _CITYSCAPES_SUFFIX.sub("", get_stem(source))


def _validate_shape(shape: tuple[int, ...], scene: Scene, file: Path) -> None:
    rows, columns = shape
    aspect_error = abs(columns * scene.height - rows * scene.width)
    same_aspect = aspect_error <= _ASPECT_TOLERANCE * rows * scene.width
    if not (same_aspect and 0 < rows * columns <= MAX_PIXELS):
        raise InputError(
            f"{file}: a mask of {columns}×{rows} does not fit {scene.source}, "
            f"which is {scene.width}×{scene.height}"
        )
