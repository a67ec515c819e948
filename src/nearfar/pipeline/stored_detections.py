"""Running a `Predictor` on a detections file, as `nearfar order` and `nearfar refine` do."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace

from nearfar.core.errors import InputError
from nearfar.core.scene import Scene
from nearfar.formats.detections.reader import LOOKAHEAD_SCENES, Detections
from nearfar.formats.detections.scenes import get_frame_index
from nearfar.formats.media.frame_sampling import FrameSampling
from nearfar.ordering.orderer import load_orderer
from nearfar.ordering.stages import BoxOrder
from nearfar.pipeline.class_filter import check_requested_classes, reject_unknown_classes
from nearfar.pipeline.predictor import Predictor

_ORDER_BATCH_SIZE = 256

logger = logging.getLogger("nearfar")


def process_detections(
    predictor: Predictor,
    detections: Detections,
    *,
    track: bool = False,
    fps: float | None = None,
    frame_stride: int = 1,
) -> Iterator[Scene | InputError]:
    """Yield each scene of `detections` after the predictor's stages, or its error.

    Class names in the context and in the options are checked against the detections. Those that
    have no effect are logged as warnings on the `nearfar` logger.
    """
    context, options = predictor.context, predictor.options
    # A pipe may carry a live camera, whose scenes must not wait for later ones.
    is_file = detections.files[0].is_file()
    scenes: Iterable[Scene | InputError] = detections
    if context:
        from nearfar.context.class_checks import check_scene_classes

        scenes = check_scene_classes(context, detections)
    if (sampling := FrameSampling(fps, frame_stride)).is_set:
        scenes = _sample_frames(scenes, sampling)
    if requested := tuple(options.classes or ()):
        derived = context.derived_classes if context else ()
        if detections.class_ids:
            reject_unknown_classes(requested, [*detections.class_ids.values(), *derived])
        else:
            scenes = check_requested_classes(scenes, requested, derived, LOOKAHEAD_SCENES * is_file)
    if options.sizes:
        scenes = _log_unused_sizes(scenes, predictor)
    is_batched = is_file and isinstance(predictor.order_stage, BoxOrder)
    return predictor.run_on_scenes(
        scenes, track=track, batch_size=_ORDER_BATCH_SIZE if is_batched else 1
    )


def _sample_frames(
    scenes: Iterable[Scene | InputError], sampling: FrameSampling
) -> Iterator[Scene | InputError]:
    """Yield every `stride`-th frame, with its time. A scene without `frame` takes its index."""
    for index, scene in enumerate(scenes):
        if isinstance(scene, InputError):
            yield scene
            continue
        frame_index = index if (stored := get_frame_index(scene)) is None else stored
        if frame_index % sampling.stride == 0:
            time_s = sampling.compute_time(frame_index) if scene.time_s is None else scene.time_s
            yield replace(scene, frame=index if stored is None else scene.frame, time_s=time_s)


def _log_unused_sizes(
    scenes: Iterable[Scene | InputError], predictor: Predictor
) -> Iterator[Scene | InputError]:
    """A misspelled label would otherwise be ignored silently."""
    labels: set[str] = set()
    for scene in scenes:
        if isinstance(scene, Scene):
            labels.update(scene.labels)
        yield scene
    table = (predictor.orderer or load_orderer()).table
    for label, height_m in (predictor.options.sizes or {}).items():
        if height_m not in table.resolve_heights(labels, {label: height_m}):
            logger.warning("note: `sizes` %s was not used: no object has that label", label)
