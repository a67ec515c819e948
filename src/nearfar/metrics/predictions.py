"""Pairing each annotated image with its predictions, from a model or from stored scenes."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.errors import InputError
from nearfar.core.scene import Scene
from nearfar.formats.detections.scenes import get_frame_index
from nearfar.formats.file_discovery import NotInDataset, get_source, map_videos
from nearfar.formats.image_index import ImageIndex, get_stem
from nearfar.formats.label_studio import UPLOAD_PREFIX
from nearfar.formats.media.images import Frame


class Prediction(NamedTuple):
    image_index: int
    """The image's index in the dataset."""
    candidates: Scene
    """Includes low-confidence detections, for the metrics that sweep the score threshold."""
    reported: Scene
    frame: Frame | None = None
    """The decoded image, if the prediction comes from a model."""


def from_scenes(
    dataset: Dataset, scenes: Iterable[Scene | InputError]
) -> Iterator[Prediction | InputError]:
    """Match scenes to annotations by the stem of the image or of its label file, or by frame."""
    index = ImageIndex(range(len(dataset.images)), lambda i: get_source(dataset.images[i]))
    for image_index, annotations in enumerate(dataset.images):
        # In Pascal VOC, the stem of a label file may differ from its image's.
        name = annotations.file.stem if annotations.file else ""
        if name == annotations.image_id and image_index not in index.setdefault(name, []):
            index[name].append(image_index)
    stems = dict.fromkeys(index)
    for stem in stems:
        if (original := UPLOAD_PREFIX.sub("", stem)) not in stems:
            index.setdefault(original, []).extend(index[stem])
    frames = {
        (sample.group, sample.scene.frame): image_index
        for image_index, sample in enumerate(dataset.images)
        if sample.scene.frame is not None
    }
    videos = map_videos(dataset)
    matched: set[int] = set()
    for scene in scenes:
        try:
            if isinstance(scene, InputError):
                raise scene
            if frames and scene.frame is not None and not index.find_matches(scene.source or ""):
                image_index = _find_frame_index(scene, frames, videos, dataset)
            else:
                image_index = _find_image_index(scene, index, dataset)
            if image_index in matched:
                raise InputError(f"{scene.source} has more than one scene")
            _check_size(scene, dataset.images[image_index])
            matched.add(image_index)
            yield Prediction(image_index, scene, scene)
        except InputError as error:
            yield error


def match_image_size(predicted: Scene, annotations: Annotations, dataset: Dataset) -> Annotations:
    """Rescale normalized annotations, whose image size is unknown, to the size of `predicted`."""
    if annotations.has_size or not dataset.is_normalized:
        return annotations
    scene, width, height = annotations.scene, predicted.width, predicted.height
    boxes = scene.boxes * (2 * [width / scene.width, height / scene.height])
    return replace(annotations, scene=replace(scene, boxes=boxes, width=width, height=height))


def _find_image_index(scene: Scene, index: ImageIndex[int], dataset: Dataset) -> int:
    if scene.source is None:
        raise InputError("a scene has no source, so its image is unknown")
    if not (matches := index.find_matches(scene.source)):
        raise NotInDataset(f"{scene.source}: {dataset.path} has no image of this name")
    if len(matches) > 1:
        raise InputError(f"{scene.source}: {dataset.path} has several images of this name")
    return matches[0]


def _find_frame_index(
    scene: Scene, frames: Mapping[tuple[Any, Any], int], videos: Collection[str], dataset: Dataset
) -> int:
    name = get_stem(scene.source or "")
    video = name if name in videos else Path(name).stem
    if len(videos) == 1 and video not in videos:  # Labels need not record their video's name.
        (video,) = videos
    if (image_index := frames.get((video, get_frame_index(scene)))) is None:
        raise NotInDataset(f"{scene.source}: {dataset.path} has no frame {scene.frame} of it")
    return image_index


def _check_size(predicted: Scene, annotations: Annotations) -> None:
    width, height = annotations.scene.width, annotations.scene.height
    if annotations.has_size and (predicted.width, predicted.height) != (width, height):
        raise InputError(
            f"{predicted.source}: the scene is {predicted.width}×{predicted.height}, "
            f"but the labels in {annotations.file} are for {width}×{height}"
        )
