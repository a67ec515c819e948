"""The work of one process in a batch: a model, loaded once, over images and videos."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from nearfar.core.errors import InputError, UsageError, isolate_failure
from nearfar.core.outputs import Progress
from nearfar.core.scene import Scene
from nearfar.formats.media.frame_sampling import FrameSampling
from nearfar.formats.media.images import Frame, ImageLike, read_frame, write_image
from nearfar.formats.media.sources import Source, is_file, is_video, prefetch_map
from nearfar.formats.media.video import TIMEOUT_S, VideoFrame, read_video
from nearfar.pipeline import factory
from nearfar.pipeline.predictor import Predictor
from nearfar.tracking.tracker import MAX_VIDEOS, SingleVideoTracker, Tracker


@dataclass(frozen=True, kw_only=True)
class Job:
    """A picklable description of the work, from which any process builds the same predictor."""

    model: str | Path = factory.DEFAULT_MODEL
    load_options: Mapping[str, Any] = field(default_factory=dict)
    """The ordering arguments of `nearfar.load`."""
    predict_options: Mapping[str, Any] = field(default_factory=dict)
    """The options of `Predictor.predict`, except `context` and `tracker`."""
    context: str | Path | None = None
    stuff: str | Path | None = None
    track: bool = True
    draw: Callable[..., Image.Image] | None = field(default=None, repr=False)
    """Renders a scene on its image, for outputs that include visualizations: `nearfar.draw`."""
    draw_options: Mapping[str, Any] = field(default_factory=dict)
    device: str = "cpu"
    threads: int | None = None
    timeout_s: float = TIMEOUT_S
    reconnect: bool | None = None
    fps: float | None = None
    frame_stride: int = 1
    """Like the three fields above, an argument of `nearfar.read_video`."""

    @property
    def sampling(self) -> FrameSampling:
        return FrameSampling(self.fps, self.frame_stride)

    def load_predictor(self) -> Predictor:
        """Load the model and the context, and validate the options before any image is read."""
        if self.stuff and not self.context:
            raise UsageError("`stuff` provides masks to a context: pass `context` too")
        hardware: dict[str, Any] = {"device": self.device, "threads": self.threads}
        predictor = factory.load(self.model, **self.load_options, **hardware)
        context = None
        if self.context:
            from nearfar.context.class_checks import check_detector_classes
            from nearfar.context.stages import ContextStages

            context = ContextStages.load(self.context, stuff=self.stuff, **hardware)
            check_detector_classes(context, predictor.classes)
        return predictor.configure(context=context, **self.predict_options)


class Task(NamedTuple):
    source: Source | InputError
    visualization_path: Path | None
    overwrite: bool = False
    frame_index: int | None = None
    """Set for an image that is a frame of the video which its directory holds."""


class FrameResult(NamedTuple):
    """One scene or error of a task."""

    result: Scene | InputError
    untracked: Scene | None = None
    """The tracker's input, from which a resumed run rebuilds the tracker."""
    frame: Frame | None = None
    """The pixels of a video frame, which has no file of its own."""


FrameResults = Generator[FrameResult, None, None]
CacheLookup = Callable[[Task, int], FrameResult | None]
"""Returns the stored result of a task's frame index, if an earlier run processed it."""


class Worker:
    def __init__(
        self, job: Job, load_cached: CacheLookup | None = None, progress: Progress | None = None
    ):
        self.predictor, self._job = job.load_predictor(), job
        self._load_cached = load_cached or (lambda task, frame_index: None)
        self._progress = progress or Progress()
        self._get_directory_tracker = lru_cache(MAX_VIDEOS)(lambda _: SingleVideoTracker())

    def run_tasks(self, tasks: Iterable[Task]) -> Iterator[FrameResults]:
        """Yield the results of each task, in order."""
        threads = self.predictor.detector.stream_count
        return map(self._run_task, prefetch_map(self._prepare_task, tasks, threads=threads))

    def _prepare_task(self, task: Task) -> tuple[Task, Frame | None]:
        if isinstance(task.source, InputError):
            raise task.source
        with isolate_failure(task.source):
            if isinstance(task.source, Path) and not is_video(task.source):
                frame = self.predictor.read_image(task.source)
                return task, self.predictor.detector.precompute_outputs(frame)
        return task, None

    def _run_task(self, prepared: tuple[Task, Frame | None] | InputError) -> FrameResults:
        try:
            if isinstance(prepared, InputError):
                raise prepared
            task, frame = prepared
            with isolate_failure(task.source):
                yield from self._process_image(task, frame) if frame else self._process_video(task)
        except InputError as error:
            yield FrameResult(error)

    def _process_image(self, task: Task, frame: Frame) -> FrameResults:
        assert isinstance(task.source, Path)
        tracker = None
        if (index := task.frame_index) is not None:
            tracker = self._get_directory_tracker(task.source.parent) if self._job.track else None
            frame = VideoFrame(
                **vars(frame),
                index=index,
                time_s=self._job.sampling.compute_time(index),
                first_size=(frame.width, frame.height),
                cut=False,
                to_full_rgb=lambda: read_frame(task.source).rgb,  # type: ignore[arg-type]
            )
        scene = self.predictor.run_stages(frame, tracker)
        try:
            if task.visualization_path:
                # The detector gets a downscaled copy of a large JPEG, with or without an output.
                is_full_size = frame.rgb.shape[:2] == (frame.height, frame.width)
                image = self._draw_scene(scene, frame if is_full_size else task.source)
                write_image(image, task.visualization_path, overwrite=task.overwrite)
        except Exception:
            yield FrameResult(scene)
            raise
        yield FrameResult(scene)

    def _process_video(self, task: Task) -> FrameResults:
        assert not isinstance(task.source, InputError)
        predictor, tracker, writer = self.predictor, Tracker() if self._job.track else None, None
        job, is_stream = self._job, not isinstance(task.source, Path)
        decoded = read_video(
            task.source,
            pixels=predictor.detector.pixels,
            timeout_s=job.timeout_s,
            reconnect=job.reconnect,
            fps=job.fps,
            frame_stride=job.frame_stride,
            should_stop=lambda: is_stream and self._progress.is_interrupted,
        )
        with closing(decoded), ExitStack() as stack:
            if task.visualization_path:
                from nearfar.formats.media.mp4 import Mp4Writer

                path = task.visualization_path
                writer = Mp4Writer(path, overwrite=task.overwrite, is_live=is_stream)
                stack.enter_context(writer)
            frames = map(predictor.resolve_focal_length, decoded)
            for frame in self._prefetch_uncached(task, frames) if is_file(task.source) else frames:
                if (item := self._load_cached(task, frame.index)) is None:
                    scene = predictor.run_stages(frame, tracker)
                    item = FrameResult(scene, tracker.latest if tracker else None)
                elif tracker and item.untracked is not None:
                    tracker.update(item.untracked)
                if writer and isinstance(item.result, Scene):
                    writer.write_frame(
                        self._draw_scene(item.result, frame.to_full_rgb()), frame.time_s
                    )
                yield item._replace(frame=frame)

    def _prefetch_uncached(self, task: Task, frames: Iterator[VideoFrame]) -> Iterator[VideoFrame]:
        """Run the network only from the first frame that has no stored result."""
        for frame in frames:
            if self._load_cached(task, frame.index):
                yield frame
            else:
                yield from self.predictor.prefetch_frames(chain([frame], frames))

    def _draw_scene(self, scene: Scene, image: ImageLike) -> Image.Image:
        assert self._job.draw is not None
        return self._job.draw(scene, image, **self._job.draw_options)
