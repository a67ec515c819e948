"""`nearfar refine`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from nearfar.cli import options
from nearfar.cli.output import write_results
from nearfar.core.outputs import Progress


def refine(
    detections: options.Detections,
    context: Annotated[
        str, Option(metavar="DIR|FILE|PRESET", help="A fitted context, a config or a preset.")
    ],
    dataset: options.Dataset = None,
    images: options.Images = None,
    image_size: options.ImageSize = None,
    format: options.Format = None,
    dataset_format: options.DatasetFormat = None,
    category_ids: options.CategoryIds = None,
    fps: options.Fps = None,
    stuff: options.Stuff = None,
    threshold: options.Threshold = None,
    classes: options.Classes = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    out: options.DetectionsOut = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    no_relations: options.NoRelations = False,
) -> None:
    """Rescore and link another detector's boxes by their context."""
    from nearfar.formats.detections.reader import read_detections
    from nearfar.pipeline.api import load_context
    from nearfar.pipeline.output_paths import create_writer
    from nearfar.pipeline.predictor import Predictor
    from nearfar.pipeline.stored_detections import process_detections

    loaded = load_context(context, stuff=stuff, images=images, device=device, threads=threads)
    predictor = Predictor(context=loaded).configure(threshold=threshold, classes=classes)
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
    relations, inputs = not no_relations, [Path(stuff)] if stuff else []
    progress = Progress()
    write_scenes = create_writer(
        out, stored, relations=relations, inputs=inputs, overwrite=overwrite, progress=progress
    )
    results = process_detections(predictor, stored)
    raise Exit(
        write_results(results, progress, json=json, relations=relations, write_scenes=write_scenes)
    )
