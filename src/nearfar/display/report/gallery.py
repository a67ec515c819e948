"""Selecting a page's scenes from a stream of any length, in bounded memory."""

import heapq
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from io import BytesIO
from os import PathLike
from os.path import commonprefix

from jinja2.utils import htmlsafe_json_dumps
from PIL import Image

from nearfar.core.scene import Scene
from nearfar.display.report.scene_data import SceneData, truncate_text
from nearfar.display.report.thumbnails import encode_data_url, encode_jpeg, read_thumbnail
from nearfar.formats.media.images import ImageLike

_MAX_SCENES = 1000
_MAX_BYTES = 18_500_000
_MAX_DATA_BYTES = 10_000_000
# The leading scenes are viewed most, so they get more of the image byte budget.
_LEADING_SCENE_COUNT, _LEADING_WEIGHT = 40, 5
_WORKER_COUNT = 4
_ROOT = r"(?:[A-Za-z]:)?[/\\]+"
# A directory name may have spaces, but in a message, punctuation and a space end the path.
_ABSOLUTE_DIRECTORY = re.compile(
    rf"""(?<![^\s('"=]){_ROOT}(?=\S)(?:(?:(?![:,'"] )[^/\\\n])*(?<![ '"(])[/\\])*"""
)


@dataclass(order=True)
class _Entry:
    priority: tuple[float, ...]
    scene_number: int
    data: SceneData = field(compare=False)
    data_bytes: int = field(compare=False)
    empty_scene: Scene = field(compare=False)
    image: bytes | str | PathLike[str] | None = field(compare=False)
    """JPEG bytes, or a path that is read at the end if the entry was not evicted."""


class Gallery:
    """Keeps the scenes of the highest priority, as many as a page can hold."""

    def __init__(self) -> None:
        self.scene_count = 0
        self._heap: list[_Entry] = []
        self._data_bytes = 0
        self._min_priority: tuple[float, ...] = ()

    def add_scene(
        self,
        priority: tuple[float, ...],
        scene: Scene,
        image: ImageLike | None,
        build_data: Callable[[], SceneData],
    ) -> None:
        self.scene_count += 1
        if priority < self._min_priority:
            return
        if image is None or isinstance(image, str | PathLike):
            stored: bytes | str | PathLike[str] | None = image
        else:
            thumbnail = read_thumbnail(scene, image)
            stored = encode_jpeg(thumbnail) if thumbnail else None
        data = build_data()
        size = len(encode_json(data))
        empty_scene = Scene.of(
            [], [], width=scene.width, height=scene.height, source=scene.source, frame=scene.frame
        )
        entry = _Entry(priority, self.scene_count, data, size, empty_scene, stored)
        heapq.heappush(self._heap, entry)
        self._data_bytes += size
        while len(self._heap) > _MAX_SCENES or self._data_bytes > _MAX_DATA_BYTES:
            evicted = heapq.heappop(self._heap)
            self._data_bytes -= evicted.data_bytes
            self._min_priority = evicted.priority

    def build_scenes(self, *, by_priority: bool) -> list[SceneData]:
        """Return the scenes' data with thumbnails, and names without their common directory."""
        entries = sorted(self._heap, reverse=True)
        if not by_priority:
            entries.sort(key=lambda entry: entry.scene_number)
        weights = [_LEADING_WEIGHT if i < _LEADING_SCENE_COUNT else 1 for i in range(len(entries))]
        unit_bytes = (_MAX_BYTES - self._data_bytes) / max(sum(weights), 1)
        with ThreadPoolExecutor(_WORKER_COUNT) as pool:
            urls = list(pool.map(_encode_thumbnail, entries, (w * unit_bytes for w in weights)))
        names = [entry.data["name"] for entry in entries]
        prefix = commonprefix(names)  # noqa: RUF071 (a name may be a URL, or from Windows)
        start = len(re.sub(r"[^/\\]*\Z", "", prefix))
        # Absolute paths may share only their root, or be mixed with relative ones.
        is_root = re.fullmatch(_ROOT, prefix[:start])
        names = [remove_directories(name if is_root else name[start:]) for name in names]
        return [
            entry.data
            | {"name": truncate_text(name or f"scene {entry.scene_number}")}
            | {"image": image}
            for entry, name, image in zip(entries, names, urls, strict=True)
        ]


def remove_directories(text: str) -> str:
    """Reduce each absolute path in `text` to its file name, since a report is often shared.

    >>> remove_directories("/home/a b/1.png: not in 'C:/sets/val', unlike p/2.png")
    "1.png: not in 'val', unlike p/2.png"
    """
    return _ABSOLUTE_DIRECTORY.sub("", text)


def encode_json(content: object) -> str:
    """Return JSON that is safe inside a script element."""
    return htmlsafe_json_dumps(content, separators=(",", ":"))


def _encode_thumbnail(entry: _Entry, max_bytes: float) -> str | None:
    if isinstance(entry.image, bytes):
        return encode_data_url(Image.open(BytesIO(entry.image)), max_bytes)
    image = read_thumbnail(entry.empty_scene, entry.image)
    return encode_data_url(image, max_bytes) if image else None
