"""Detections as one text file per image, in YOLO or KITTI format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nearfar.core.annotations import Dataset
from nearfar.core.errors import InputError, UsageError, capture_input_error
from nearfar.core.scene import Scene
from nearfar.formats.datasets import kitti, yolo, yolo_dataset
from nearfar.formats.detections.coco_results import list_classes_by_id
from nearfar.formats.detections.mot_results import is_mot_file
from nearfar.formats.detections.scenes import build_frame_fields, build_image_scene
from nearfar.formats.detections.yolo_columns import detect_layout
from nearfar.formats.detections.yolo_frames import find_video_frames
from nearfar.formats.file_discovery import (
    AnnotationIndex,
    find_text_file,
    map_images_by_stem,
    map_videos,
)
from nearfar.formats.kitti_calibration import find_calibration, read_focal_length
from nearfar.formats.media.images import read_image_size
from nearfar.formats.text import read_rows
from nearfar.formats.validation import validate_size

_KITTI_NAMES = {"person": "Pedestrian", "train": "Tram"}
_KITTI_PLACEHOLDERS = "-1 -1 -10 0 0 0 0 -1 -1 -1 -1000 -1000 -1000 -10"


def detect_format(files: Sequence[Path], dataset: Dataset | None) -> str:
    """A YOLO row starts with a class id, a MOT row with a frame, and a KITTI row with a name."""
    for file in files:
        try:
            if is_mot_file(file):
                return "mot"
            for _, fields in read_rows(file):
                return "kitti" if fields[0][0].isalpha() and len(fields) >= 15 else "yolo"
        except InputError:
            continue  # `read_files` reports the error.
    return dataset.format if dataset and dataset.format in ("kitti", "mot") else "yolo"


def find_yolo_classes(directory: Path, dataset: Dataset | None) -> Mapping[int | str, str]:
    """Return the name of each class id, from a class list near the files or from `dataset`."""
    for search_directory in (directory, directory.absolute().parent):
        if class_list := find_text_file(search_directory / yolo.CLASS_LIST):
            return yolo.read_class_list(class_list)
    if dataset and dataset.format == "yolo":
        return dataset.class_ids
    if dataset:
        return dict(enumerate(list_classes_by_id(dataset)))
    # A YOLO dataset's labels are one or two directories below its data.yaml.
    if "labels" in directory.absolute().parts[-2:]:
        for config in (parent / "data.yaml" for parent in directory.absolute().parents[:2]):
            if config.is_file():
                return yolo.parse_class_names(yolo.read_config(config), config)
    return {}


def read_files(
    files: Sequence[Path],
    format: str,
    classes: Mapping[int | str, str],
    dataset: Dataset | None,
    images: Path | None,
    image_size: tuple[int, int] | None,
    fps: float | None,
    scoring: bool,
) -> Iterator[Scene | InputError]:
    """Detect the files' columns and videos now, and return their scenes lazily."""
    format_name, *qualifiers = format.split("-")
    is_yolo = format_name == "yolo"
    by_name = dataset and AnnotationIndex(dataset)
    directory = files[0].absolute().parent
    # Later directories take precedence.
    defaults = [directory.parent] if directory.name == "labels" else []
    defaults += directory, directory.parent / "image_2"
    defaults.append(yolo_dataset.replace_directory(directory, "labels", "images"))
    image_paths: dict[str, Path] = {}
    for search_directory in [images] if images else defaults:
        image_paths |= map_images_by_stem(search_directory)

    keypoint_value_count = 0
    if dataset and dataset.format == "yolo":
        keypoint_value_count = yolo.count_keypoint_values(
            yolo.read_config(dataset.path), dataset.path
        )

    layout, frames = yolo.RowLayout(), {}
    if is_yolo:
        layout = detect_layout(files, qualifiers, keypoint_value_count)
        has_image = any(file.stem in image_paths or file.stem in (by_name or ()) for file in files)
        if "video" in qualifiers or not (has_image or "images" in qualifiers):
            frames = find_video_frames(files, layout, is_video="video" in qualifiers or bool(fps))
    if fps and not frames:
        raise UsageError("`fps` is for the frames of a video, in files named VIDEO_1.txt and so on")
    videos = map_videos(dataset)

    # A YOLO dataset's placeholder size is valid only for comparing normalized coordinates.
    is_normalized = dataset and dataset.is_normalized
    allows_placeholder = not image_size and (not is_normalized or (scoring and is_yolo))

    def resolve_image(file: Path) -> Scene:
        """Return a scene with the size, source and focal length of the image of `file`."""
        annotations = by_name.get_unique(file.stem, file) if by_name else None
        image = image_paths.get(file.stem)
        if annotations and (annotations.has_size or (allows_placeholder and not image)):
            return annotations.scene
        if not (size := image_size or (image and read_image_size(image))):
            raise InputError(
                f"{file}: the image size is missing: no image of this name was found. "
                "Pass `images`, `dataset` or `image_size`"
            )
        width, height = validate_size(*size, str(file))
        source = str(image) if image else file.stem
        scene = Scene.of([], [], width=width, height=height, source=source)
        if annotations:
            labeled = annotations.scene
            return replace(scene, focal_px=labeled.focal_px, focal_source=labeled.focal_source)
        focal_px = None if is_yolo else read_focal_length(find_calibration(file), (width, height))
        return replace(scene, focal_px=focal_px, focal_source="calibration") if focal_px else scene

    def resolve_frame(file: Path) -> Scene:
        (source, frame), size = frames[file], image_size
        if not size and (labeled := videos.get(source)) is not None:
            size = labeled.scene.width, labeled.scene.height
        if not size:
            raise InputError(f"{file}: the size of the video is missing: pass `image_size`")
        width, height = validate_size(*size, str(file))
        fields = build_frame_fields(frame, first_frame, fps)
        return Scene.of([], [], width=width, height=height, source=source, **fields)

    def read_file(file: Path) -> Scene:
        if not is_yolo:
            return _read_kitti_file(file, resolve_image(file))
        image = resolve_frame(file) if file in frames else resolve_image(file)
        scene = _read_yolo_file(file, image, classes, layout)
        return replace(scene, frame=image.frame, time_s=image.time_s, extras=image.extras)

    first_frame = min([1, *(frame for _, frame in frames.values())])
    return (capture_input_error(read_file, file) for file in dict.fromkeys([*frames, *files]))


def to_kitti_rows(scene: Scene) -> Iterator[str]:
    """Yield the input rows, updated with the scene's boxes, scores and depths."""
    extras: Any = [{}] * len(scene) if scene.object_extras is None else scene.object_extras
    for obj, object_extras in zip(scene.objects, extras, strict=True):
        name = _KITTI_NAMES.get(obj.label, obj.label.capitalize().replace(" ", "_"))
        fields = object_extras.get("kitti_row", f"{name} {_KITTI_PLACEHOLDERS}").split()[:15]
        fields[4:8] = [f"{corner:.2f}" for corner in obj.box]
        if obj.depth_m is not None and obj.depth_m != float(fields[13]):
            x = y = -1000.0
            if obj.lateral_m is not None and scene.focal_px:
                x = obj.lateral_m
                y = (obj.box[3] - scene.height / 2) * obj.depth_m / scene.focal_px
            fields[11:14] = [f"{value:.2f}" for value in (x, y, obj.depth_m)]
        yield " ".join(fields if obj.score is None else [*fields, f"{obj.score:.6g}"])


def _read_kitti_file(file: Path, image: Scene) -> Scene:
    rows = [row for row in kitti.read_objects(file) if row.fields[0].lower() != "dontcare"]
    depth = np.array([row.depth_m for row in rows])
    return build_image_scene(
        image,
        [row.box for row in rows],
        [row.label or "misc" for row in rows],
        [row.score for row in rows],
        location=str(file),
        depth_m=None if np.isnan(depth).all() else depth,
        object_extras=np.array([{"kitti_row": " ".join(row.fields)} for row in rows], dtype=object),
    )


def _read_yolo_file(
    file: Path, image: Scene, classes: Mapping[int | str, str], layout: yolo.RowLayout
) -> Scene:
    rows = yolo.read_objects(file, classes, layout)
    tracks = [row.track for row in rows]
    return build_image_scene(
        image,
        yolo.to_pixel_boxes(rows, image.width, image.height),
        [row.label for row in rows],
        [np.nan if row.score is None else row.score for row in rows],
        location=str(file),
        track=np.array(tracks, dtype=object) if layout.has_tracks else None,
    )
