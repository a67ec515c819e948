"""Recognizing the files that Ultralytics writes for a video's frames: `VIDEO_1.txt` and so on."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, islice, pairwise
from pathlib import Path

import numpy as np

from nearfar.core.boxes import as_boxes, compute_iou
from nearfar.core.errors import InputError
from nearfar.formats.datasets import yolo
from nearfar.formats.file_discovery import list_files
from nearfar.formats.media.sources import VIDEO_SUFFIXES

_FRAME_NAME = re.compile(r"(.+)_(\d{1,9})")
_COMPARED_FRAME_COUNT = 20
_MIN_CONSECUTIVE_IOU = 0.75


def find_video_frames(
    files: Sequence[Path], layout: yolo.RowLayout, *, is_video: bool
) -> dict[Path, tuple[str, int]]:
    """Return the video name and frame number of each file that is a frame, in frame order.

    Images have such names too. Unless `is_video`, a video needs track ids, or else numbers
    without padding and either the saved video or boxes that persist from frame to frame.
    A camera's photo counter, as in IMG_4411, starts far above the file count.
    """
    matches = ((_FRAME_NAME.fullmatch(file.stem), file) for file in files)
    numbered = sorted((match[1], int(match[2]), file) for match, file in matches if match)
    run_directory = files[0].absolute().parent.parent
    saved_videos = {video.stem for video in list_files(run_directory, VIDEO_SUFFIXES)}
    frames: dict[Path, tuple[str, int]] = {}
    for name, group in groupby(numbered, lambda item: item[0]):
        video = {file: (name, number) for _, number, file in group}
        is_padded = any(file.stem != f"{name}_{number}" for file, (_, number) in video.items())
        starts_early = min(number for _, number in video.values()) <= len(video)
        if (
            is_video
            or layout.has_tracks
            or (not is_padded and name in saved_videos)
            or (not is_padded and starts_early and _do_boxes_persist(list(video), layout))
        ):
            frames |= video
    return frames


def _do_boxes_persist(files: Sequence[Path], layout: yolo.RowLayout) -> bool:
    boxes = []
    for file in islice(files, _COMPARED_FRAME_COUNT):
        with suppress(InputError):  # It is reported when the file is read.
            boxes.append(as_boxes([row.corners for row in yolo.read_objects(file, {}, layout)]))
    ious = [iou for pair in pairwise(boxes) for iou in compute_iou(*pair).max(axis=1, initial=0)]
    return bool(ious) and np.median(ious).item() >= _MIN_CONSECUTIVE_IOU
