"""`nearfar predict`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from nearfar.cli import options
from nearfar.cli.output import AddToReport, collect_report, log_message, write_results
from nearfar.core.errors import InputError, UsageError

if TYPE_CHECKING:
    from nearfar.core.scene import Scene
    from nearfar.pipeline.batch import Batch


@options.expand_ordering_options
def predict(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE", help="Images, videos, directories, patterns, streams or camera:0."
        ),
    ],
    out: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="A directory for visualizations and scenes.jsonl; a .jsonl, .json or .csv file "
            "for scenes; .ls.json for Label Studio; or a .jpg, .png or .mp4 for one visualization.",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    arrows: Annotated[bool, Option("--arrows", help="Draw the relations too.")] = False,
    report: options.Report = None,
    json: options.Json = False,
    no_relations: options.NoRelations = False,
    no_track: options.NoTrack = False,
    fps: options.Fps = None,
    frame_stride: options.FrameStride = 1,
    model: options.ModelName = None,
    threshold: options.Threshold = None,
    classes: options.Classes = None,
    tile_size: options.TileSize = None,
    context: options.Context = None,
    stuff: options.Stuff = None,
    same_depth: options.SameDepth = None,
    focal_px: options.FocalPx = None,
    fov_deg: options.FovDeg = None,
    exif_resized: Annotated[
        bool, Option("--exif-resized", help="Use the EXIF of resized copies that are not cropped.")
    ] = False,
    camera_height_m: options.CameraHeightM = None,
    *,
    ordering: dict[str, Any],
    threads: options.Threads = None,
    device: options.Device = "cpu",
    timeout_s: Annotated[float, Option(help="A stream's read timeout, in seconds.")] = 10,
    reconnect: Annotated[
        bool | None, Option(help="Reopen a stream that fails; by default, if it is evidently live.")
    ] = None,
    resume: Annotated[bool, Option(help="Resume an interrupted run of the same command.")] = True,
    ray: Annotated[
        str | None,
        Option(metavar="local|auto|ADDRESS", help="Distribute the work over a Ray cluster."),
    ] = None,
) -> None:
    """Detect the objects in images and videos, nearest first."""
    from nearfar.pipeline.batch import Batch
    from nearfar.pipeline.factory import DEFAULT_MODEL
    from nearfar.pipeline.worker import Job

    job = Job(
        model=model or DEFAULT_MODEL,
        load_options=ordering,
        predict_options={
            "focal_px": focal_px,
            "fov_deg": fov_deg,
            "exif_resized": exif_resized,
            "camera_height_m": camera_height_m,
            "threshold": threshold,
            "same_depth": same_depth,
            "classes": classes,
            "tile_size": tile_size,
        },
        context=context,
        stuff=stuff,
        track=not no_track,
        draw=_draw_scene,
        draw_options={"arrows": arrows},
        device=device,
        threads=threads,
        timeout_s=timeout_s,
        reconnect=reconnect,
        fps=fps,
        frame_stride=frame_stride,
    )
    batch = Batch(
        sources, job, out, relations=not no_relations, overwrite=overwrite, resume=resume, ray=ray
    )
    if arrows and batch.inputs and not batch.plan.visualizations:
        raise UsageError("--arrows is for visualizations: pass a directory, image or MP4 as --out")
    with collect_report(report, batch.files, overwrite, batch.progress) as add_to_report, batch:
        status = write_results(
            _iterate_results(batch, add_to_report),
            batch.progress,
            json=json,
            relations=not no_relations,
            write_scenes=batch.write_scenes,
            has_other_outputs=bool(batch.plan.visualizations or report),
        )
    raise Exit(status)


def _draw_scene(*args: Any, **kwargs: Any) -> Any:
    """`nearfar.draw`, imported only if an output needs it."""
    from nearfar.display.draw import draw

    return draw(*args, **kwargs)


def _iterate_results(batch: "Batch", add_to_report: AddToReport) -> Iterator["Scene | InputError"]:
    """List the classes once if a scene is empty, since the model may lack the object's class."""
    hint = f"The classes searched for: {', '.join(batch.classes)}"
    was_logged = has_frame = has_object = False
    for result, _, frame in batch.results:
        add_to_report(result, frame)
        yield result
        if isinstance(result, InputError):
            continue
        has_frame |= result.frame is not None
        has_object |= len(result) > 0
        if not (was_logged or len(result) or result.frame is not None):
            was_logged = True
            log_message(f"{result.source}: nothing found. {hint}")
    if has_frame and not (was_logged or has_object):
        log_message(f"nothing found in any frame. {hint}")
