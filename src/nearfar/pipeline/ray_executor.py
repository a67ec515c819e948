"""Runs a batch's workers as a pool of actors under Ray Data."""

import logging
import math
import os
import pickle
import sys
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from nearfar.core.errors import InputError, UsageError
from nearfar.core.optional_dependencies import require_extra
from nearfar.formats.media.sources import format_source, is_video
from nearfar.pipeline.worker import FrameResult, FrameResults, Job, Task, Worker

_MAX_IMAGES_PER_BLOCK = 64
_BLOCKS_PER_WORKER = 8
_MAX_ATTEMPTS = 3
_CRASH_MESSAGE = f"crashed the worker in all {_MAX_ATTEMPTS} attempts, possibly for lack of memory"
_FATAL_ERROR = -1
"""The task index of a row that carries an error which ends the run."""


@contextmanager
def connect_cluster(address: str) -> Iterator[None]:
    """The address `local` starts a cluster on this machine, which uses only loopback."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray's core logs a harmless error about Ray Data's own actors.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if address == "local":
        # Despite its name, this variable applies on every system. If it is set to 1, Ray finds its
        # address from the route to a public DNS server, and listens there.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with require_extra("ray", f"`ray={address!r}`"):
        import ray
        import ray.data
        from ray._private import node, worker
    log_options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    # No option prevents these two. Ray reports a dead worker on stdout. And even with the dashboard
    # and usage statistics off, it starts the dashboard's process, which queries cloud metadata.
    with (
        _replace_attribute(worker, "print_to_stdstream", lambda *args, **kwargs: None),
        _replace_attribute(node.Node, "start_api_server", lambda *args, **kwargs: None),
    ):
        try:
            with redirect_stdout(sys.stderr):
                ray.init(address, include_dashboard=False, **log_options)
        except Exception as error:  # Ray raises `Exception` itself when a node does not start.
            raise OSError(f"`ray={address!r}`: {error}") from None
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            ray.shutdown()


def run_tasks(job: Job, tasks: Sequence[Task]) -> Iterator[FrameResults]:
    """Yield the results of `Worker.run_tasks`, in the same order, from the connected cluster."""
    import ray

    uses_gpu = job.device != "cpu"
    job = replace(job, threads=job.threads or 1)
    required = {"CPU": job.threads or 1} | ({"GPU": 1} if uses_gpu else {})
    available = ray.cluster_resources()
    worker_count = int(min(available.get(name, 0) // count for name, count in required.items()))
    if not worker_count:
        raise UsageError(f"the cluster lacks the resources for one worker: {required}")
    block_size = math.ceil(len(tasks) / (worker_count * _BLOCKS_PER_WORKER))
    block_size = min(block_size, _MAX_IMAGES_PER_BLOCK)
    blocks = [{"tasks": pickle.dumps(block)} for block in _split_into_blocks(tasks, block_size)]

    counter = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_AttemptCounter).remote()
    settings = ray.data.DataContext.get_current()
    settings.execution_options.preserve_order = True
    settings.enable_progress_bars = settings.print_on_execution_start = False
    dataset = ray.data.from_items(blocks, override_num_blocks=len(blocks)).flat_map(
        _Actor,
        fn_constructor_args=(job, Path.cwd(), counter),
        compute=ray.data.ActorPoolStrategy(size=min(worker_count, len(blocks))),
        num_cpus=job.threads,
        num_gpus=int(uses_gpu),
    )
    for _, rows in groupby(_iterate_rows(dataset), itemgetter("task_index")):
        yield (pickle.loads(row["result"]) for row in rows)


@contextmanager
def _replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _iterate_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    from ray.exceptions import RayError

    try:
        for row in dataset.iter_rows():
            if row["task_index"] == _FATAL_ERROR:
                raise pickle.loads(row["result"])
            yield row
    except RayError as error:
        raise OSError(f"the cluster failed: {str(error).strip().splitlines()[-1]}") from None


def _split_into_blocks(tasks: Sequence[Task], block_size: int) -> Iterator[list[tuple[int, Task]]]:
    """Yield lists of (index, task). A video ends its block, since it takes as long as a block."""
    block: list[tuple[int, Task]] = []
    for index, task in enumerate(tasks):
        block.append((index, task))
        is_long = not isinstance(task.source, InputError) and is_video(task.source)
        if is_long or len(block) == block_size or index == len(tasks) - 1:
            yield block
            block = []


class _AttemptCounter:
    """Counts unfinished attempts. It is an actor of its own, so it outlives a crashed worker."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()

    def start_attempt(self, key: Hashable) -> int:
        self._counts[key] += 1
        return self._counts[key] - 1

    def finish_attempt(self, key: Hashable) -> None:
        self._counts -= Counter([key])


class _Actor:
    """Ray retries a crashed actor's block without limit. A retry runs its tasks one at a time,
    without prefetching, so that a further crash is attributed to one file."""

    def __init__(self, job: Job, working_directory: Path, counter: Any):
        self._job, self._working_directory, self._counter = job, working_directory, counter
        self._worker: Worker | None = None

    def __call__(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        return [
            {"task_index": index, "result": pickle.dumps(result)}
            for index, result in self._process_block(pickle.loads(row["tasks"]))
        ]

    def _process_block(self, block: list[tuple[int, Task]]) -> Iterator[tuple[int, object]]:
        indices, tasks = zip(*block, strict=True)
        try:
            # Loaded here and not in `__init__`, so that a `UsageError` reaches the driver intact.
            worker = self._worker = self._worker or self._load_worker(indices[0])
            with self._count_crashes("block", indices[0]) as crash_count:
                results_by_task = (
                    (self._run_isolated(worker, *item) for item in block)
                    if crash_count
                    else worker.run_tasks(tasks)
                )
                for index, results in zip(indices, results_by_task, strict=True):
                    yield from ((index, result._replace(frame=None)) for result in results)
        except (UsageError, OSError) as error:
            yield _FATAL_ERROR, error

    def _load_worker(self, block_index: int) -> Worker:
        with self._count_crashes("load", block_index) as crash_count:
            if crash_count >= _MAX_ATTEMPTS:
                raise OSError(f"loading `model={self._job.model}` {_CRASH_MESSAGE}")
            os.chdir(self._working_directory)
            return Worker(self._job)

    def _run_isolated(self, worker: Worker, index: int, task: Task) -> FrameResults:
        with self._count_crashes("task", index) as crash_count:
            if crash_count >= _MAX_ATTEMPTS:
                yield FrameResult(InputError(f"{format_source(task.source)}: it {_CRASH_MESSAGE}"))
            else:
                yield from next(worker.run_tasks([task]))

    @contextmanager
    def _count_crashes(self, *key: Hashable) -> Iterator[int]:
        """Yield the number of processes that died inside this context with the same `key`."""
        import ray

        crash_count = ray.get(self._counter.start_attempt.remote(key))
        try:
            yield crash_count
        finally:
            ray.get(self._counter.finish_attempt.remote(key))
