"""Options that several commands share."""

import re
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nearfar.core.errors import UsageError

ModelName = Annotated[
    str | None,
    Option(
        "--model",
        metavar="NAME|DIR",
        help="A bundled model, general, a model directory, a hub id or a YOLO's ONNX file.",
    ),
]
FocalPx = Annotated[float | None, Option(help="Focal length in pixels, for distances in meters.")]
FovDeg = Annotated[float | None, Option(help="Horizontal field of view, in place of --focal-px.")]
SameDepth = Annotated[
    str | None, Option(metavar="2.5m|10%", help="The largest gap that counts as the same depth.")
]
Threshold = Annotated[
    float | None, Option(min=0, max=1, help="Omit objects that score below this.")
]
Threads = Annotated[int | None, Option(min=1, help="CPU threads; by default, every core.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
Images = Annotated[Path | None, Option(help="The directory of the images.")]
Json = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]
NoRelations = Annotated[bool, Option("--no-relations", help="Omit the relations.")]
NoTrack = Annotated[bool, Option("--no-track", help="Order each frame of a video independently.")]
Report = Annotated[
    Path | None, Option(metavar="FILE.html", help="Write a page of the scenes, to explore offline.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace files that nearfar did not write, or were edited.")
]
Fps = Annotated[
    float | None, Option(help="The frame rate of frame files, and of videos that store no times.")
]
FrameStride = Annotated[int, Option(metavar="N", min=1, help="Process every N-th frame.")]
CameraHeightM = Annotated[
    float | None, Option(help="The camera's height above the ground, for more accurate meters.")
]
Context = Annotated[
    str | None, Option(metavar="DIR|FILE|PRESET", help="Rescore the objects by this context.")
]
Stuff = Annotated[
    str | None,
    Option(
        metavar="DIR|FILE|ID",
        help="Masks for a context's stuff: label images, a COCO file or a segmentation model.",
    ),
]

Detections = Annotated[
    Path,
    Argument(help="Scenes (- for standard input), COCO results, or YOLO, KITTI or MOT text files."),
]
Dataset = Annotated[
    Path | None, Option(help="The dataset that gives the image sizes and the class names.")
]
ImageSize = Annotated[
    str | None, Option(metavar="WIDTHxHEIGHT", help="For text files without their images.")
]
Format = Annotated[
    str | None, Option(metavar="NAME", help="The input's format, instead of the detected one.")
]
DatasetFormat = Annotated[
    str | None, Option(metavar="NAME", help="The dataset's format, instead of the detected one.")
]
CategoryIds = Annotated[
    str | None,
    Option(metavar="NAME", help="Ids of COCO results: dataset, zero-based, one-based or coco91."),
]
DetectionsOut = Annotated[
    Path | None, Option(help="Write scenes (.jsonl), a table (.csv) or the input's own format.")
]

Classes = Annotated[
    str | None,
    Option(metavar="A,B", help="Report only these classes. The others still inform the order."),
]
TileSize = Annotated[
    int | None,
    Option(metavar="PX", help="Also detect in overlapping tiles of this size, for small objects."),
]

_ORDERING_OPTIONS = {
    "orderer": Annotated[
        str | None, Option(metavar="DIR", help="Order the boxes with this trained orderer.")
    ],
    "depth_maps": Annotated[
        Path | None, Option(help="A directory of NPY or 16-bit PNG maps named like the images.")
    ],
    "depth_model": Annotated[
        str | None, Option(metavar="ID|DIR", help="A transformers depth model.")
    ],
    "depth_kind": Annotated[
        str | None, Option(metavar="metres|inverse", help="What the maps hold.")
    ],
    "depth_scale": Annotated[
        float | None, Option(help="The stored value of one metre: 1000 for millimetres.")
    ],
    "depth_method": Annotated[
        str | None,
        Option(metavar="robust|central-mean", help="How a box is measured; by default, robust."),
    ],
}


def expand_ordering_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's keyword-only `ordering` parameter with the ordering options.

    The command receives their values as one dict of arguments for `nearfar.load`.
    """

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        ordering = {name: arguments.pop(name) for name in _ORDERING_OPTIONS}
        command(**arguments, ordering=ordering)

    parameters = list(signature(command).parameters.values())
    index = [parameter.name for parameter in parameters].index("ordering")
    parameters[index : index + 1] = (
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _ORDERING_OPTIONS.items()
    )
    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run_command


def resolve_formats(
    format: str | None, dataset_format: str | None, detections: Path | None
) -> tuple[str | None, str | None]:
    """Return the formats of the detections and of the dataset, which `format` may name too."""
    from nearfar.formats.detections.reader import is_detection_format

    if format and not dataset_format and not (detections and is_detection_format(format)):
        return None, format
    return format, dataset_format


def parse_image_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*[x×,]\s*(\d{1,9})\s*", text.lower())):
        raise UsageError(f"--image-size {text!r} is not a width and height such as 1920x1080")
    return int(match[1]), int(match[2])
