"""`nearfar order`."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from nearfar.cli import options
from nearfar.cli.output import AddToReport, collect_report, log_message, write_results
from nearfar.core.errors import InputError, UsageError
from nearfar.core.outputs import Progress

if TYPE_CHECKING:
    from nearfar.core.scene import Scene


@options.expand_ordering_options
def order(
    detections: options.Detections,
    dataset: options.Dataset = None,
    images: options.Images = None,
    image_size: options.ImageSize = None,
    format: options.Format = None,
    dataset_format: options.DatasetFormat = None,
    category_ids: options.CategoryIds = None,
    focal_px: options.FocalPx = None,
    fov_deg: options.FovDeg = None,
    camera_height_m: options.CameraHeightM = None,
    size: Annotated[
        list[str] | None,
        Option(metavar="LABEL=METRES", help="The real height of a class. Repeat it for several."),
    ] = None,
    same_depth: options.SameDepth = None,
    threshold: options.Threshold = None,
    classes: options.Classes = None,
    *,
    ordering: dict[str, Any],
    threads: options.Threads = None,
    device: options.Device = "cpu",
    out: options.DetectionsOut = None,
    overwrite: options.Overwrite = False,
    report: options.Report = None,
    json: options.Json = False,
    no_relations: options.NoRelations = False,
    no_track: options.NoTrack = False,
    fps: options.Fps = None,
    frame_stride: options.FrameStride = 1,
) -> None:
    """Order the boxes that another detector found."""
    from nearfar.formats.detections.reader import read_detections
    from nearfar.ordering.depth_sources import load_depth_source
    from nearfar.ordering.orderer import load_orderer
    from nearfar.pipeline.output_paths import create_writer
    from nearfar.pipeline.predictor import Predictor
    from nearfar.pipeline.stored_detections import process_detections

    if device != "cpu" and ordering["depth_model"] is None:
        raise UsageError("--device is for --depth-model: boxes are ordered on the CPU")
    orderer, sizes = load_orderer(ordering.pop("orderer") or "orderer"), _parse_sizes(size or [])
    stored = read_detections(
        detections,
        dataset,
        images=images,
        image_size=options.parse_image_size(image_size),
        format=format,
        dataset_format=dataset_format,
        category_ids=category_ids,
        fps=fps,
    )
    progress = Progress()
    write_scenes = create_writer(
        out, stored, relations=not no_relations, overwrite=overwrite, progress=progress
    )
    depth_source = load_depth_source(**ordering, images=images, device=device, threads=threads)
    if stored.format == "yolo" and not (stored.class_ids or size or depth_source):
        log_message(
            "note: the classes are only numbers, so their real sizes are unknown: "
            "name them with --dataset, or in a classes.txt beside the files"
        )
    predictor = Predictor(orderer=orderer, depth_source=depth_source).configure(
        focal_px=focal_px,
        fov_deg=fov_deg,
        camera_height_m=camera_height_m,
        sizes=sizes,
        same_depth=same_depth,
        threshold=threshold,
        classes=classes,
    )
    results = process_detections(
        predictor, stored, track=not no_track, fps=fps, frame_stride=frame_stride
    )
    with collect_report(report, stored.files, overwrite, progress) as add_to_report:
        status = write_results(
            _report_results(results, add_to_report, images if report else None),
            progress,
            json=json,
            relations=not no_relations,
            write_scenes=write_scenes,
            has_other_outputs=bool(report),
        )
    raise Exit(status)


def _report_results(
    results: Iterable["Scene | InputError"], add_to_report: AddToReport, images: Path | None
) -> Iterator["Scene | InputError"]:
    from nearfar.formats.file_discovery import map_images_by_stem
    from nearfar.formats.image_index import get_stem

    image_paths = map_images_by_stem(images) if images else {}
    for result in results:
        source = None if isinstance(result, InputError) else result.source
        add_to_report(result, image_paths.get(get_stem(source or "")))
        yield result


def _parse_sizes(arguments: list[str]) -> dict[str, float]:
    heights_m = {}
    for text in arguments:
        if not (match := re.fullmatch(r"(.+)=\s*(\d+\.?\d*|\.\d+)\s*m?\s*", text)):
            raise UsageError(f"--size {text!r} is not a label and its height, such as pallet=0.15")
        heights_m[match[1].strip()] = float(match[2])
    return heights_m
