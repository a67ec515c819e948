"""MOTChallenge's detection and track files, as the frames of one video per file."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nearfar.core.annotations import Dataset
from nearfar.core.boxes import FloatArray, from_xywh, to_xywh
from nearfar.core.errors import InputError, UsageError, capture_input_error
from nearfar.core.scene import Scene, to_object_array
from nearfar.formats.datasets import mot
from nearfar.formats.detections.scenes import build_frame_fields, get_frame_index
from nearfar.formats.file_discovery import NotInDataset, map_videos
from nearfar.formats.text import read_lines
from nearfar.formats.validation import MAX_NORMALIZED_COORDINATE, validate_scene

_FORMAT_DETECTION_LINES = 5


def is_mot_file(file: Path) -> bool:
    """Return whether a leading line is a frame, an id and a box in pixels.

    A YOLO polygon in pixels starts alike, but has no comma and no -1.
    """
    for line in islice(read_lines(file), _FORMAT_DETECTION_LINES):
        with suppress(ValueError):
            values = [float(field) for field in re.findall(r"[^\s,;]+", line)]
            if (
                len(values) in mot.FIELD_COUNTS
                and not (values[mot.FRAME] % 1 or values[mot.TRACK] % 1)
                and min(values[mot.BOX][2:]) > MAX_NORMALIZED_COORDINATE
                and (-1 in values or file.stem in ("det", "gt") or _has_only_commas(line))
            ):
                return True
    return False


def _has_only_commas(line: str) -> bool:
    """With another delimiter, a comma separates decimals."""
    return re.search(r"[^,\s]\s+[^,\s]|;", line) is None


def read_files(
    files: Sequence[Path],
    dataset: Dataset | None,
    images: Path | None,
    image_size: tuple[int, int] | None,
    fps: float | None,
) -> Iterator[Scene | InputError]:
    videos = map_videos(dataset)
    for file in files:
        try:
            info, table = mot.read_sequence_info(file, images), mot.read_table(file)
            name, size = info.name, image_size or info.size
            if dataset and videos:
                if len(videos) == len(files) == 1 and not info.frame_count:
                    name = str(next(iter(videos)))
                if name not in videos:
                    raise NotInDataset(f"{file}: {dataset.path} has no sequence {name!r}")
                scene, label_file = videos[name].scene, videos[name].file
                size = size or (scene.width, scene.height)
                if dataset.format == "mot" and label_file and not info.fps:
                    info = info._replace(fps=mot.read_sequence_info(label_file, None).fps)
            if not size:
                raise InputError(
                    f"{file}: the image size is missing: no seqinfo.ini was found. "
                    "Pass `image_size`, `images` or `dataset`"
                )
            info = info._replace(name=name, size=size, fps=fps or info.fps)
            yield from _read_sequence(file, table, info, dataset.class_ids if dataset else {})
        except InputError as error:
            yield error


def encode_mot_lines(scenes: Iterable[Scene]) -> Iterator[bytes]:
    """Yield the lines of each scene, which must all be frames of one video."""
    sources = set()
    for scene in scenes:
        sources.add(scene.source)
        if len(sources) > 1:
            raise UsageError(f"a MOT file holds one video, and {scene.source} is a second")
        yield "".join(f"{row}\n" for row in _to_rows(scene)).encode()


def _to_rows(scene: Scene) -> Iterator[str]:
    """Yield a row per object, with -1 for an unknown id or score. Frames count from 1."""
    if (frame_index := get_frame_index(scene)) is None:
        raise UsageError(f"MOT rows are for video frames, and {scene.source} has no frame")
    extras: Any = [{}] * len(scene) if scene.object_extras is None else scene.object_extras
    for obj, box, object_extras in zip(scene.objects, to_xywh(scene.boxes), extras, strict=True):
        if not isinstance(track := -1 if obj.track is None else obj.track, int):
            raise UsageError(f"a MOT id is an integer, not {track!r}: write .jsonl or .csv")
        values = [*box.round(3), -1 if obj.score is None else round(obj.score, 6)]
        fields = [frame_index + 1, track, *(f"{value:.10g}" for value in values)]
        class_id = object_extras.get("mot_class")
        yield ",".join(map(str, [*fields, class_id if type(class_id) is int else -1, -1, -1]))


def _read_sequence(
    file: Path, table: FloatArray, info: mot.SequenceInfo, names: Mapping[int | str, str]
) -> Iterator[Scene | InputError]:
    has_classes, has_tracks = mot.has_class_column(table), (table[:, mot.TRACK] >= 0).any()
    first_frame, flags = mot.get_first_frame(table), table[:, mot.SCORE]
    has_visibility = np.isnan(table[:, -1]).all() and (table[:, mot.VISIBILITY] >= 0).all()
    # In ground truth, the score column is a flag, and classes count from 1.
    if (file.stem == "gt" or (has_visibility and table[:, mot.CLASS].all())) and np.isin(
        flags, (0, 1)
    ).all():
        table, names = table[flags != 0], mot.read_class_names(file)
        table[:, mot.SCORE] = np.nan
    table[table[:, mot.SCORE] == -1, mot.SCORE] = np.nan
    width, height = info.size or (None, None)

    def build_scene(frame: int, rows: FloatArray) -> Scene:
        labels, extras = [mot.DEFAULT_CLASS] * len(rows), None
        if has_classes:
            class_ids = rows[:, mot.CLASS].astype(int).tolist()
            labels = [names.get(class_id, str(class_id)) for class_id in class_ids]
            extras = to_object_array({"mot_class": class_id} for class_id in class_ids)
        return validate_scene(
            from_xywh(rows[:, mot.BOX]).round(6),
            labels,
            rows[:, mot.SCORE],
            width=width,
            height=height,
            location=f"{file}, frame {frame}",
            source=info.name,
            track=to_object_array(map(int, rows[:, mot.TRACK])) if has_tracks else None,
            object_extras=extras,
            **build_frame_fields(frame, first_frame, info.fps),
        )

    for frame, rows in mot.group_frames(table, info.frame_count).items():
        yield capture_input_error(build_scene, frame, rows)
