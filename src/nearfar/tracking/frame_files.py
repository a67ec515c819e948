"""Recognizing the image files that are frames of one video, by their names."""

import re
from typing import NamedTuple

from nearfar.formats.media.sources import IMAGE_SUFFIXES

_ROBOFLOW_HASH = re.compile(r"\.rf\.\w+$")
_NUMBER = re.compile(r"(\d+)(?![^/\\]*[/\\])")
_WORD_END = re.compile(r"[A-Za-z]{2}[-_]?$")
_MAX_CAMERA_DIGITS = 2


class FrameFile(NamedTuple):
    """An image's path, split at the numbers in its file name."""

    texts: list[str]
    numbers: list[str]

    def count_changed_numbers(self, other: "FrameFile | None") -> int | None:
        """Return how many numbers differ in `other`, or None if it belongs to another video.

        >>> first = parse_frame_file("cam1_12-59.jpg")
        >>> first.count_changed_numbers(parse_frame_file("cam1_13-00.jpg"))
        2
        >>> first.count_changed_numbers(parse_frame_file("cam2_13-00.jpg")) is None
        True
        """
        if other is None or other.texts != self.texts:
            return None
        changed = [i for i, number in enumerate(self.numbers) if number != other.numbers[i]]
        # If another number counts the frames, a short one after a word names the camera.
        is_other_camera = len(changed) > 1 and any(
            len(self.numbers[i]) <= _MAX_CAMERA_DIGITS and _WORD_END.search(self.texts[i])
            for i in changed
        )
        return None if is_other_camera else len(changed)


def parse_frame_file(source: str | None) -> FrameFile | None:
    """Return None if `source` is not the path of an image."""
    stem, _, suffix = (source or "").rpartition(".")
    if f".{suffix.lower()}" not in IMAGE_SUFFIXES:
        return None
    parts = _NUMBER.split(_ROBOFLOW_HASH.sub("", stem))
    return FrameFile(parts[::2], parts[1::2])
