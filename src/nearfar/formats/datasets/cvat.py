"""CVAT's XML: "for images", with shapes per image, and "for video", with shapes per track."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.errors import InputError
from nearfar.core.scene import to_object_array
from nearfar.formats.datasets.shapes import build_dataset, enclose_points, enclose_rotated_box
from nearfar.formats.datasets.splits import select_split
from nearfar.formats.file_discovery import find_images
from nearfar.formats.media.images import read_image_size
from nearfar.formats.text import MAX_TEXT_BYTES, disable_gc, parse_numbers
from nearfar.formats.validation import check_frame_count, validate_scene
from nearfar.formats.xml_files import read_xml

_ATTRIBUTES = {
    "box": ("xtl", "ytl", "xbr", "ybr"),
    "ellipse": ("cx", "cy", "rx", "ry"),
    "mask": ("left", "top", "width", "height"),
    "cuboid": [f"{x}{y}{face}" for face in "12" for y in ("tl", "bl", "tr", "br") for x in "xy"],
}
_HEAD_BYTES = 1024


class _Object(NamedTuple):
    label: str
    box: list[float]
    track: int | None = None


class _Image(NamedTuple):
    name: str
    size: list[float]
    objects: list[_Object]
    subset: str = ""
    frame: int | None = None


def find_label_file(path: Path) -> Path | None:
    file = path if path.is_file() else path / "annotations.xml"
    with suppress(OSError), file.open("rb") as stream:
        return file if b"<annotations" in stream.read(_HEAD_BYTES) else None
    return None


@disable_gc()
def read_dataset(path: Path, split: str | None, image_directory: Path | None) -> Dataset:
    file, skipped = find_label_file(path) or path, Counter[str]()
    root = read_xml(file, MAX_TEXT_BYTES)
    if root.tag != "annotations":
        raise InputError(
            f"{file} is not CVAT's XML, which starts with <annotations>: "
            "for Pascal VOC, pass the directory"
        )
    if root.find("image") is None:
        entries = list(_parse_video(root, file, skipped))
    else:
        entries = [_parse_image(image, file, skipped) for image in root.findall("image")]
    classes = [name.text for name in root.findall("meta//label/name") if name.text]
    classes += sorted({obj.label for entry in entries for obj in entry.objects})
    if selected := select_split(split, {entry.subset for entry in entries} - {"", "default"}, file):
        entries = [entry for entry in entries if entry.subset == selected]
    directories = [image_directory] if image_directory else [file.parent / "images", file.parent]
    names = [f"{entry.subset}/{entry.name}".removeprefix("/") for entry in entries]
    images = find_images(names, directories, recursive=True)
    video = Path(root.findtext("meta//source") or root.findtext("meta/task/name") or file.stem).stem
    samples = []
    for entry, image in zip(entries, images, strict=True):
        size: Any = entry.size if all(entry.size) else image and read_image_size(image)
        width, height = size or (None, None)
        is_frame = entry.frame is not None
        scene = validate_scene(
            [obj.box for obj in entry.objects],
            [obj.label for obj in entry.objects],
            width=width,
            height=height,
            location=f"{file}, {entry.name}",
            source=str(image or entry.name),
            frame=entry.frame,
            track=to_object_array(obj.track for obj in entry.objects) if is_frame else None,
        )
        group = video if is_frame else None
        samples.append(
            Annotations(scene=scene, image=image, file=file, image_id=entry.name, group=group)
        )
    return build_dataset(file, "cvat", samples, classes, skipped)


def _parse_image(image: Element, file: Path, skipped: Counter[str]) -> _Image:
    name = image.get("name", "")
    location = f"{file}, {name}"
    objects = [
        _Object(shape.get("label", ""), box)
        for shape in image
        if (box := _parse_box(shape, location, skipped))
    ]
    size = parse_numbers([image.get(side) or 0 for side in ("width", "height")], location)
    return _Image(name, size, objects, image.get("subset", "").lower())


def _parse_video(root: Element, file: Path, skipped: Counter[str]) -> Iterator[_Image]:
    """Yield every annotated frame. Between two shapes of a track, the box is interpolated."""
    if len(root.findall("meta//tasks/task")) > 1:
        raise InputError(f"{file} holds the tracks of several videos: export each task")
    tags = ("original_size/width", "original_size/height", "start_frame", "stop_frame", "size")
    fields = [root.findtext(f"meta//{tag}") or 0 for tag in tags]
    *size, start, stop, count = parse_numbers(fields, f"{file}, meta")
    match = re.search(r"step=([1-9]\d{0,8})", root.findtext("meta//frame_filter") or "")
    step, stop = int(match[1]) if match else 1, stop + 1 if stop else start + count
    check_frame_count(stop - start, str(file))
    frames = defaultdict[int, list[_Object]](list)
    frames |= {frame: [] for frame in range(int(start), int(stop), step)}
    for track in root.findall("track"):
        location = f"{file}, track {track.get('id')}"
        track_id, *numbers = map(
            int,
            parse_numbers([track.get("id"), *(shape.get("frame") for shape in track)], location),
        )
        shapes = sorted(zip(numbers, track, strict=True), key=lambda item: item[0])
        keyframes = [
            (frame, shape, _parse_box(shape, location, skipped)) for frame, shape in shapes
        ]
        for (frame, shape, box), following in zip_longest(keyframes, keyframes[1:]):
            if not box or shape.get("outside") == "1":
                continue
            end, _, end_box = following or (frame + 1, shape, box)
            check_frame_count(end, location)
            for index in range(frame, end, step):
                offset = np.subtract(end_box or box, box) * (index - frame) / (end - frame)
                frames[index].append(
                    _Object(track.get("label", ""), (box + offset).tolist(), track_id)
                )
    for frame, objects in sorted(frames.items()):
        yield _Image(f"frame_{frame:06d}", size, objects, frame=frame)


def _parse_box(shape: Element, location: str, skipped: Counter[str]) -> list[float] | None:
    if shape.tag == "polygon":
        values = parse_numbers(re.split("[,;]", shape.get("points", "")), location)
        if len(values) % 2:
            raise InputError(f"{location}: each point of a polygon must be x,y")
        return enclose_points(values)
    if shape.tag not in _ATTRIBUTES:
        skipped.update([shape.tag] * (shape.tag != "tag"))
        return None
    if missing := [name for name in _ATTRIBUTES[shape.tag] if name not in shape.attrib]:
        raise InputError(f"{location}: a {shape.tag} has no {missing[0]}")
    fields = [*map(shape.get, _ATTRIBUTES[shape.tag]), shape.get("rotation") or 0]
    *values, degrees = parse_numbers(fields, location)
    if shape.tag in ("ellipse", "mask"):
        x, y, width, height = values
        start = [x, y] if shape.tag == "mask" else [x - width, y - height]
        values = [*start, x + width, y + height]
    box = enclose_points(values)
    return enclose_rotated_box(box, degrees, is_ellipse=shape.tag == "ellipse") if degrees else box
