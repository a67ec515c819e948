"""Listing files, and finding the images that annotations refer to."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.errors import InputError
from nearfar.formats.directory_walk import walk_directory
from nearfar.formats.image_index import ImageIndex, normalize_stem, select_maxima
from nearfar.formats.media.images import Frame, read_frame
from nearfar.formats.media.sources import IMAGE_SUFFIXES, is_visualization

EVERY_SPLIT = "all"


class NotInDataset(InputError):
    """Detections refer to an image that is not in the dataset, or not in this split of it."""


def list_files(directory: Path, suffixes: Collection[str], *, nested: bool = False) -> list[Path]:
    """Return the sorted visible files with these suffixes. A missing directory has none."""
    files = walk_directory(directory, tuple(suffixes), set(), recursive=nested)
    return sorted((file for file in files if isinstance(file, Path)), key=str)


def find_text_file(path: Path) -> Path | None:
    """Return the `.txt` path, or else its `.TXT` variant, if it is an existing file."""
    if path.is_file():
        return path
    return upper_case if (upper_case := path.with_suffix(".TXT")).is_file() else None


def list_images(directory: Path, *, recursive: bool = False) -> list[Path]:
    """Return the sorted image files, without nearfar's own visualizations."""
    files = list_files(directory, IMAGE_SUFFIXES, nested=recursive)
    return [file for file in files if not is_visualization(file)]


def map_images_by_stem(directory: Path, *, nested: bool = False) -> dict[str, Path]:
    return {path.stem: path for path in list_images(directory, recursive=nested)}


def find_images(
    names: Sequence[str], search_directories: Sequence[Path], *, recursive: bool
) -> list[Path | None]:
    """Return each name's image, by relative path or else by stem; None if missing or ambiguous.

    Only the first of `search_directories` that has any of the images is used.
    """
    names = [name.replace("\\", "/") for name in names]
    for directory in filter(Path.is_dir, dict.fromkeys(search_directories)):
        index = ImageIndex(list_images(directory, recursive=recursive), get_key=normalize_stem)
        files = [
            directory / name
            if "/" in name and os.path.isfile(directory / name)  # noqa: PTH113 (for a long name)
            else _break_tie(name, index.find_matches(name))
            for name in (names if index or any("/" in name for name in names) else ())
        ]
        if any(files):
            return files
    return [None] * len(names)


def _break_tie(name: str, matches: list[Path]) -> Path | None:
    """Prefer shared directory names at any level, the exact file name, then the shortest path."""
    *directories, file_name = name.split("/")
    best = select_maxima(matches, lambda file: len({*directories} & {*file.parts}))
    best = select_maxima(best, lambda file: (file.name == file_name, -len(file.parts)))
    return best[0] if best and all(file.parent == best[0].parent for file in best[1:]) else None


def read_annotated_frame(annotations: Annotations, *, pixels: int | None = None) -> Frame:
    """Read the annotated image, with the annotated focal length. Its size must be as annotated."""
    scene = annotations.scene
    if annotations.image is None:
        raise InputError(f"{annotations.file}: the image {scene.source} was not found")
    frame = read_frame(annotations.image, pixels=pixels)
    if (frame.width, frame.height) != (scene.width, scene.height):
        raise InputError(
            f"{annotations.file} says that {annotations.image} is {scene.width}×{scene.height}, "
            f"but upright it is {frame.width}×{frame.height}"
        )
    if scene.focal_px is None:
        return frame
    return replace(frame, focal_px=scene.focal_px, focal_source=scene.focal_source or "scene")


def get_source(annotations: Annotations) -> str:
    return annotations.scene.source or ""


def map_videos(dataset: Dataset | None) -> dict[str, Annotations]:
    """Return one annotated frame of each of the dataset's videos, by the video's name."""
    samples = dataset.images if dataset else ()
    return {str(sample.group): sample for sample in samples if sample.scene.frame is not None}


class AnnotationIndex(ImageIndex[Annotations]):
    """A dataset's annotations, for detections that identify their image only by a stem or an id."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset.images, get_source)
        self._dataset_path = dataset.path

    def get_unique(self, name: str, location: object, key: str | None = None) -> Annotations:
        if not (matches := self.find_matches(name, key=key or name)):
            raise NotInDataset(f"{location}: {self._dataset_path} has no such image")
        if len(set(map(get_source, matches))) > 1:
            raise InputError(f"{location}: {self._dataset_path} has several images of this name")
        return matches[0]
