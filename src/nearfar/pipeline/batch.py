"""`Batch`: what `nearfar predict` does with many inputs, for Python callers too."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

from nearfar.core.errors import InputError, UsageError
from nearfar.core.outputs import Progress, check_outputs
from nearfar.core.scene import Scene
from nearfar.formats.media.sources import expand_sources, is_video
from nearfar.pipeline import ray_executor
from nearfar.pipeline.output_paths import OutputPlan, create_writer, exclude_outputs, plan_outputs
from nearfar.pipeline.resume import Journal
from nearfar.pipeline.worker import FrameResult, FrameResults, Job, Task, Worker

SceneWriter = Callable[[Iterator[Scene]], object]


class Batch:
    """Runs a `Job` over files, directories, glob patterns and streams.

    The constructor plans the outputs. `run` then does all the work. To handle each result as it
    arrives, enter the batch as a context manager, iterate over `results`, and pass the scenes to
    `write_scenes`.

    Args:
        sources: The inputs, as for `nearfar predict`.
        job: The model and its options.
        out: A directory, a scene file or one visualization, as for `--out`.
        relations: Whether the scene file includes the relations.
        overwrite: Whether to replace files that nearfar did not write, or that were edited.
        resume: Whether to continue an interrupted run with the same `out`.
        ray: "local", "auto" or the address of a Ray cluster to distribute the work over.

    Raises:
        UsageError: If `out` is invalid or would overwrite an input or a user's file.
    """

    results: FrameResults
    """Every scene and error, in input order."""
    write_scenes: SceneWriter | None
    """Consumes a stream of scenes into the scene file, if there is one."""
    progress: Progress
    """Whoever consumes `results` updates it. Setting `is_interrupted` ends a stream."""
    classes: Sequence[str] = ()
    """The classes that the job can report."""

    def __init__(
        self,
        sources: Sequence[str | Path],
        job: Job,
        out: str | Path | None = None,
        *,
        relations: bool = True,
        overwrite: bool = False,
        resume: bool = True,
        ray: str | None = None,
    ):
        self._job, self._resume, self._ray = job, resume, ray
        names, output = list(map(str, sources)), None if out is None else str(out)
        expanded = list(expand_sources(exclude_outputs(names, output)))
        self.inputs = [item for item in expanded if not isinstance(item, InputError)]
        self._errors = [item for item in expanded if isinstance(item, InputError)]
        self.files = [item for item in self.inputs if isinstance(item, Path)]
        self.progress = Progress(is_live=len(self.files) < len(self.inputs))
        maps = [Path(path) for path in (job.load_options.get("depth_maps"), job.stuff) if path]
        self.plan = plan_outputs(output, self.inputs, names, maps) if self.inputs else OutputPlan()
        if self.plan.visualizations and not job.draw:
            raise UsageError(f"`out={output!r}` includes visualizations: set the job's `draw`")
        if ray and self.progress.is_live:
            raise UsageError(f"`ray={ray!r}` is for files: read a camera or a stream without it")
        visualizations = self.plan.visualizations
        items = [item for item in expanded if item not in self.plan.stale_outputs]
        tasks = [Task(item, visualizations.get(item), overwrite) for item in items]  # type: ignore[arg-type]
        self._tasks = list(_number_frame_files(tasks, job))
        if ray and job.track and any(task.frame_index is not None for task in self._tasks):
            raise UsageError("frame files are tracked in one process: `ray` needs `track=False`")
        self.write_scenes = create_writer(
            self.plan.scenes, relations=relations, overwrite=overwrite, progress=self.progress
        )
        check_outputs(filter(None, map(visualizations.get, self.files)), overwrite=overwrite)

    def run(self) -> list[InputError]:
        """Process every input, write the outputs, and return the errors of those that failed."""
        errors: list[InputError] = []

        def iterate_scenes() -> Iterator[Scene]:
            for item in self.results:
                if isinstance(item.result, InputError):
                    errors.append(item.result)
                    self.progress.failed_count += 1
                else:
                    self.progress.done_count += 1
                    yield item.result

        with self:
            scenes = iterate_scenes()
            # If every input fails, an earlier scene file is kept.
            for scene in scenes:
                if self.write_scenes:
                    self.write_scenes(chain([scene], scenes))
        return errors

    def __enter__(self) -> Self:
        self._stack, journal = ExitStack(), None
        if not self.inputs:
            self.results = (FrameResult(error) for error in self._errors)
            return self
        if self.plan.journal_output:
            journal = Journal(self.plan.journal_output, self._job, resume=self._resume)
        # With Ray, this worker only validates the options before the cluster starts.
        job = replace(self._job, device="cpu") if self._ray else self._job
        worker = Worker(job, journal.load_cached_frame if journal else None, self.progress)
        self.classes = tuple(worker.predictor.options.classes or worker.predictor.classes)
        with ExitStack() as stack:
            if journal:
                stack.enter_context(journal)
            run_tasks: Callable[[list[Task]], Iterator[FrameResults]] = worker.run_tasks
            if self._ray:
                stack.enter_context(ray_executor.connect_cluster(self._ray))
                run_tasks = partial(ray_executor.run_tasks, self._job)
            if journal:
                results = journal.run_tasks(self._tasks, run_tasks)
            else:
                results = _flatten_results(run_tasks(self._tasks))
            self.results = stack.enter_context(closing(results))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)


def _number_frame_files(tasks: Iterable[Task], job: Job) -> Iterator[Task]:
    """With `fps` or `frame_stride`, the images of each directory are the frames of a video."""
    frame_counts: Counter[Path] = Counter()
    for task in tasks:
        source = task.source
        if not job.sampling.is_set or not isinstance(source, Path) or is_video(source):
            yield task
            continue
        if frame_counts[source.parent] % job.frame_stride == 0:
            yield task._replace(frame_index=frame_counts[source.parent])
        frame_counts[source.parent] += 1


def _flatten_results(results_by_task: Iterable[FrameResults]) -> FrameResults:
    """Unlike `itertools.chain`, closing this generator closes the current task's."""
    for results in results_by_task:
        yield from results
