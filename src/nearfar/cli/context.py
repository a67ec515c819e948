"""`nearfar context fit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from nearfar.cli import options
from nearfar.cli.output import log_message, print_json, print_text, show_progress
from nearfar.core.errors import UsageError

app = typer.Typer(help="Learn a context, which refine and predict use.", no_args_is_help=True)
_LEAKAGE_NOTE = (
    "A detector that was trained on these images scores higher on them than on new ones, so "
    "this gain may not generalize. If yours was, fit on its output for held-out images "
    "(--split), or check the gain there with nearfar eval."
)


@app.command()
def fit(
    dataset: Annotated[
        Path, Argument(help="A KITTI or Pascal VOC directory, a COCO file or a data.yaml.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The directory to write.")],
    detections: Annotated[
        Path | None,
        Option(help="A detector's output on the dataset, with its low-confidence candidates."),
    ] = None,
    config: Annotated[
        str | None, Option(metavar="FILE|PRESET", help="Your own rules, to fit beside mined ones.")
    ] = None,
    split: Annotated[
        str, Option(metavar="NAME", help="The split of the dataset to fit on.")
    ] = "train",
    images: options.Images = None,
    format: options.Format = None,
    dataset_format: options.DatasetFormat = None,
    category_ids: options.CategoryIds = None,
    stuff: options.Stuff = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Mine rules from labels, and learn a rescorer from a detector's output on them."""
    from nearfar.context.config import CONFIG, PRESETS, ContextConfig, get_config_path, read_config
    from nearfar.context.masks import load_masks
    from nearfar.core.files import reject_overwrite
    from nearfar.formats.datasets import read_dataset
    from nearfar.formats.detections.reader import read_detections
    from nearfar.training.context_fit import fitting
    from nearfar.training.context_fit.summary import format_fit, summarize_fit

    settings = read_config(config) if config else ContextConfig()
    if config and config not in PRESETS:
        reject_overwrite(out / CONFIG, [get_config_path(config)])
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file, and a context is a directory: choose another --out")
    if not overwrite:
        fitting.reject_edited_config(out)
    masks = None
    if stuff:
        masks = load_masks(stuff, settings.stuff, images=images, device=device, threads=threads)
    format, dataset_format = options.resolve_formats(format, dataset_format, detections)
    ground_truth = read_dataset(dataset, split, images=images, dataset_format=dataset_format)
    stored = (
        read_detections(
            detections, ground_truth, images=images, format=format, category_ids=category_ids
        )
        if detections
        else None
    )
    with show_progress("fitting", fitting.STEPS if detections else None) as on_progress:
        result = fitting.fit_context(
            ground_truth, stored, settings, masks=masks, on_progress=on_progress
        )
    result.save(out)

    if json:
        print_json(summarize_fit(result))
    else:
        print_text(format_fit(result, out))
        if result.config.rules and result.config.scores == "rules" and not result.gains:
            print_text("Pass --detections to measure the gain, and to train a rescorer.\n")
    for note in result.notes + [_LEAKAGE_NOTE] * bool(result.gains and split == "train"):
        log_message(f"note: {note}")
