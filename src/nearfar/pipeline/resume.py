"""The journal of a batch, stored beside its output so that an interrupted run can resume.

A scene is keyed by the job's options and by its input's name, size and times, so a changed option
or file is processed again. SQLite keeps each entry atomic if the process is killed.
"""

import logging
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path
from typing import Self

import orjson

from nearfar.backends.model_directory import find_model
from nearfar.core.errors import InputError, UsageError
from nearfar.core.files import remove_temporary_files
from nearfar.core.scene import Scene
from nearfar.formats.detections.scenes import scene_from_dict, to_line
from nearfar.formats.file_discovery import list_files
from nearfar.formats.kitti_calibration import find_image_calibration
from nearfar.formats.media.sources import VISUALIZATION_SUFFIX
from nearfar.pipeline.worker import FrameResult, FrameResults, Job, Task

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS steps (key, number, scene, untracked, PRIMARY KEY (key, number));
CREATE TABLE IF NOT EXISTS done (key PRIMARY KEY, drawing);
"""

logger = logging.getLogger("nearfar")


class Journal:
    """A context manager. Its directory is created with the first scene, and removed on success."""

    def __init__(self, output_path: Path, job: Job, *, resume: bool):
        self._output_path, self._resume = output_path, resume
        self.directory = output_path.with_name(f".{output_path.name}.unfinished")
        self._job_hash = _hash_job(job, output_path)
        self._database: sqlite3.Connection | None = None
        self._is_complete = False

    def __enter__(self) -> Self:
        if not self.directory.exists():
            self._resume = False
            return self
        self._open_database()  # Its lock shows that no other run is writing the output.
        remove_temporary_files(self._output_path)
        if not self._resume:
            self._execute_query("DELETE FROM done")
            self._execute_query("DELETE FROM steps")
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._database is None:
            return
        query = "SELECT 1 FROM steps LIMIT 1"
        is_obsolete = not error and (self._is_complete or not self._execute_query(query).fetchone())
        self._database.close()
        if is_obsolete:
            shutil.rmtree(self.directory)
        elif not error:
            logger.warning("to resume, run the same command again")

    def run_tasks(
        self, tasks: Sequence[Task], run: Callable[[list[Task]], Iterator[FrameResults]]
    ) -> FrameResults:
        """Yield the results of each task: from the journal, or from `run` while recording them."""
        # Computed before any file is read, so that no scene is stored under a newer file's key.
        keys = [self._compute_key(task) for task in tasks]
        done = list(map(self._is_done, keys, tasks))
        if any(done):
            logger.warning(f"resuming: {sum(done):,} of {len(tasks):,} inputs were done")
        pending = run([task for task, is_done in zip(tasks, done, strict=True) if not is_done])
        for key, task, is_done in zip(keys, tasks, done, strict=True):
            if is_done:
                yield from self._load_results(key)
            else:
                yield from self._record_results(key, task, next(pending))
        self._is_complete = True

    def load_cached_frame(self, task: Task, frame_index: int) -> FrameResult | None:
        if not self._resume:
            return None
        query = "SELECT scene, untracked FROM steps WHERE key = ? AND number = ?"
        row = self._execute_query(query, self._compute_key(task), frame_index).fetchone()
        return row and FrameResult(_decode_scene(row[0]), row[1] and _decode_scene(row[1]))

    def _is_done(self, key: bytes | None, task: Task) -> bool:
        """The visualization must be unchanged too, since another run may have replaced it."""
        if not self._resume:
            return False
        query = "SELECT 1 FROM done WHERE key = ? AND drawing = ?"
        signature = _get_file_signature(task.visualization_path)
        return bool(self._execute_query(query, key, signature).fetchone())

    def _load_results(self, key: bytes | None) -> Iterator[FrameResult]:
        query = "SELECT scene FROM steps WHERE key = ? ORDER BY number"
        return (FrameResult(_decode_scene(line)) for (line,) in self._execute_query(query, key))

    def _record_results(self, key: bytes | None, task: Task, results: FrameResults) -> FrameResults:
        with closing(results):
            for item in results:
                if isinstance(item.result, InputError):
                    key = None  # A failed task is retried on resume.
                elif key:
                    lines = _encode_scene(item.result), _encode_scene(item.untracked)
                    query = "REPLACE INTO steps VALUES (?, ?, ?, ?)"
                    self._execute_query(query, key, item.result.frame or 0, *lines)
                yield item
        if key:
            signature = _get_file_signature(task.visualization_path)
            self._execute_query("REPLACE INTO done VALUES (?, ?)", key, signature)

    def _compute_key(self, task: Task) -> bytes | None:
        """Return None for a stream, and for a frame file, which depends on the earlier frames."""
        if not isinstance(task.source, Path) or task.frame_index is not None:
            return None
        files = task.source, find_image_calibration(task.source)
        inputs = (
            self._job_hash,
            task.source,
            task.visualization_path,
            *map(_get_file_signature, files),
        )
        return blake2b(ascii(inputs).encode(), digest_size=16).digest()

    def _execute_query(self, query: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._open_database().execute(query, values)
        except sqlite3.Error as error:
            raise OSError(f"{self.directory}: {error}") from None

    def _open_database(self) -> sqlite3.Connection:
        if self._database is None:
            self.directory.mkdir(parents=True, exist_ok=True)
            try:
                database = sqlite3.connect(self.directory / "journal", 0, isolation_level=None)
                database.executescript(_SCHEMA)
            except sqlite3.Error as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    raise UsageError(f"another run is writing {self._output_path}") from None
                raise OSError(f"{self.directory}: {error}: delete it to start again") from None
            self._database = database
        return self._database


def _hash_job(job: Job, output_path: Path) -> bytes:
    """Hash all that determines a scene: the options, and the files of models, maps and masks."""
    names = [job.model, *job.load_options.values(), job.context, job.stuff]
    paths = [find_model(name) or Path(name) for name in names if isinstance(name, str | Path)]
    signatures = [
        _get_file_signature(file)
        for path in paths
        for file in list_files(path, [""], nested=True) or [path]
        if not (file.stem.endswith(VISUALIZATION_SUFFIX) or file.name == output_path.name)
    ]
    job = replace(job, threads=None, timeout_s=0, reconnect=None)
    inputs = (version("nearfar"), job, signatures)
    return blake2b(ascii(inputs).encode()).digest()


def _get_file_signature(path: Path | None) -> str:
    """Copying and renaming can preserve a file's size and mtime, but not its ctime."""
    with suppress(OSError):
        if status := path and path.stat():
            return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ""


def _encode_scene(scene: Scene | None) -> bytes | None:
    return None if scene is None else to_line(scene, relations=False)


def _decode_scene(line: bytes) -> Scene:
    return scene_from_dict(orjson.loads(line))
