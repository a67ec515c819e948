"""`nearfar eval`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from nearfar.cli import options
from nearfar.cli.output import log_message, print_json, print_text, show_progress
from nearfar.core.errors import UsageError


@options.expand_ordering_options
def evaluate(
    dataset: Annotated[
        Path, Argument(help="A dataset: COCO, YOLO, KITTI, VOC, MOT, CVAT, labelme and others.")
    ],
    model: options.ModelName = None,
    predictions: Annotated[
        Path | None,
        Option(help="Scenes, COCO results, or YOLO, KITTI or MOT text files, in place of --model."),
    ] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="By default val, or all if there is no val.")
    ] = None,
    sample: Annotated[
        int | None, Option(metavar="N", min=1, help="Score only N images, spread evenly.")
    ] = None,
    images: options.Images = None,
    format: options.Format = None,
    dataset_format: options.DatasetFormat = None,
    category_ids: options.CategoryIds = None,
    same_depth: options.SameDepth = None,
    threshold: options.Threshold = None,
    tile_size: options.TileSize = None,
    miss_rate: Annotated[
        bool, Option("--miss-rate", help="Add CityPersons' log-average miss rate.")
    ] = False,
    breakdown: Annotated[
        bool, Option("--breakdown", help="Add the errors by cause, class, range and occlusion.")
    ] = False,
    robustness: Annotated[
        bool, Option("--robustness", help="Add the scores under noise, light, roll and warps.")
    ] = False,
    context: options.Context = None,
    stuff: options.Stuff = None,
    focal_px: options.FocalPx = None,
    fov_deg: options.FovDeg = None,
    camera_height_m: options.CameraHeightM = None,
    *,
    ordering: dict[str, Any],
    lenient: Annotated[
        str | None,
        Option(metavar="FILE|PRESET", help="Add GMC's count-once AP, by this context's margin."),
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a page of charts and worst scenes.")
    ] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    threads: options.Threads = None,
    device: options.Device = "cpu",
) -> None:
    """Score a model, or stored predictions, against labels."""
    if (model is None) == (predictions is None):
        raise UsageError("pass either --model (such as street) or --predictions")
    model_options = {"focal_px": focal_px, "fov_deg": fov_deg, "camera_height_m": camera_height_m}
    if predictions and any(value is not None for value in (model_options | ordering).values()):
        raise UsageError("--predictions are scored as they are: order them with `nearfar order`")
    if stuff and not context:
        raise UsageError("--stuff provides masks to a context: pass --context too")
    if robustness and (ordering["depth_maps"] or stuff):
        raise UsageError("--robustness warps the images, but not --depth-maps or --stuff")

    from nearfar.context.class_checks import check_scene_classes
    from nearfar.context.config import read_config
    from nearfar.formats.datasets import read_dataset
    from nearfar.formats.detections.reader import read_detections
    from nearfar.metrics import evaluation
    from nearfar.metrics.lenient import resolve_local_context
    from nearfar.metrics.perturbations import STUDY
    from nearfar.pipeline.api import load_context
    from nearfar.pipeline.worker import Job

    page = None
    if report:
        from nearfar.display.report.scores import ScoreReport

        page = ScoreReport(report, filter(None, (dataset, predictions)), overwrite=overwrite)
    format, dataset_format = options.resolve_formats(format, dataset_format, predictions)
    ground_truth = read_dataset(dataset, split, images=images, dataset_format=dataset_format)
    local = resolve_local_context(read_config(lenient), ground_truth.classes) if lenient else None
    predictor: Any
    stored_context = None
    if predictions:
        predictor = read_detections(
            predictions,
            ground_truth,
            images=images,
            format=format,
            category_ids=category_ids,
            scoring=True,
        )
        if context:
            stored_context = load_context(
                context, stuff=stuff, images=images, device=device, threads=threads
            )
            predictor = check_scene_classes(stored_context, predictor)
    else:
        predictor = Job(
            model=str(model),
            load_options=ordering,
            predict_options=model_options,
            context=context,
            stuff=stuff,
            device=device,
            threads=threads,
        ).load_predictor()
    if sample and sample < (image_count := len(ground_truth.images)):
        sampled = [ground_truth.images[index * image_count // sample] for index in range(sample)]
        ground_truth = replace(ground_truth, images=sampled)
    with show_progress("scoring", len(ground_truth.images)) as on_progress:
        result = evaluation.evaluate(
            ground_truth,
            predictor,
            threshold=threshold,
            same_depth=same_depth,
            context=stored_context,
            tile_size=tile_size,
            miss_rate=miss_rate,
            lenient=local,
            breakdown=breakdown or robustness or bool(page and evaluation.has_order(ground_truth)),
            robustness=STUDY if robustness else None,
            watch=page.add if page else None,
            on_progress=on_progress,
        )

    if json:
        print_json(result.figures)
    else:
        _print_tables(result.figures)
    for level, messages in (("note", result.notes), ("error", result.errors)):
        for message in messages:
            log_message(f"{level}: {message}")
    if page:
        for error in result.errors:
            page.add_error(error)
        names = (Path(path).resolve().name for path in (predictions or str(model), dataset))
        log_message(f"writing {page.path}")
        page.write(result.figures, " on ".join(names))
    if result.errors:
        raise Exit(1)


def _print_tables(metrics: dict[str, Any]) -> None:
    from rich.console import Console

    from nearfar.display.scores import build_score_tables

    console = Console()
    with console.capture() as captured:
        for table in build_score_tables(metrics):
            console.print(table, "")
    print_text(captured.get())
