"""Printing: scenes on standard output, messages on standard error, and the exit status."""

import errno
import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from stat import S_ISREG
from typing import TYPE_CHECKING, Any, TextIO

from nearfar.cli.flags import convert_parameters_to_flags
from nearfar.core.errors import InputError, capture_input_error
from nearfar.core.outputs import Progress
from nearfar.core.text import to_printable

if TYPE_CHECKING:
    from nearfar.core.scene import Scene
    from nearfar.formats.media.images import ImageLike

AddToReport = Callable[["Scene | InputError", "ImageLike | None"], None]
_SIGNAL_STATUS_OFFSET = 128
# A closed pipe, the same on Windows, and a closed terminal.
_CLOSED_OUTPUT_ERRORS = (errno.EPIPE, errno.EINVAL, errno.EIO)


def log_message(message: object) -> None:
    """Print `message` on standard error, with flags for its parameters and no control codes."""
    lines = convert_parameters_to_flags(str(message)).split("\n")
    with _ignore_closed_stream(sys.stderr):
        print("\n".join(map(to_printable, lines)), file=sys.stderr)


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log_message(record.getMessage())


@contextmanager
def forward_library_logs() -> Iterator[None]:
    """Print the records of the `nearfar` logger with `log_message`."""
    logger, handler = logging.getLogger("nearfar"), _MessageHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def print_json(data: Any) -> None:
    import orjson

    _write_stdout(orjson.dumps(data, option=orjson.OPT_APPEND_NEWLINE))


def print_text(text: str) -> None:
    _write_stdout(text.encode(sys.stdout.encoding or "utf-8", errors="backslashreplace"))


@contextmanager
def show_progress(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Yield a callback that advances a progress bar, which only a terminal shows."""
    from rich.console import Console
    from rich.progress import Progress as ProgressBar

    is_hidden = not sys.stderr.isatty()
    with ProgressBar(console=Console(stderr=True), transient=True, disable=is_hidden) as progress:
        yield partial(progress.advance, progress.add_task(title, total=total))


@contextmanager
def collect_report(
    path: Path | None, inputs: Iterable[Path], overwrite: bool, progress: Progress
) -> Iterator[AddToReport]:
    """Yield a callback for each result, and write the report on exit unless every input failed."""
    if path is None:
        yield lambda result, image: None
        return
    from nearfar.display.report import Report

    report, has_scene = Report(path, inputs, overwrite=overwrite, progress=progress), False

    def add_result(result: "Scene | InputError", image: "ImageLike | None") -> None:
        nonlocal has_scene
        if isinstance(result, InputError):
            report.add_error(result)
        else:
            has_scene = True
            report.add(result, image)

    yield add_result
    if has_scene:
        report.write()


def write_results(
    results: Iterable["Scene | InputError"],
    progress: Progress,
    *,
    json: bool,
    relations: bool,
    write_scenes: Callable[[Iterator["Scene"]], object] | None,
    has_other_outputs: bool = False,
) -> int:
    """Print each scene or error as it arrives, and return the exit status.

    Args:
        results: The scenes, and the errors of the inputs that failed.
        progress: Updated as the results arrive. If it is live, SIGTERM, as from `docker stop`,
            and SIGHUP end the stream like Ctrl-C.
        json: Whether to print JSON lines in place of tables.
        relations: Whether to print the relations.
        write_scenes: Consumes the stream of scenes. Ctrl-C ends that stream early, so the file is
            still valid. It is not called if every input failed, which keeps earlier results.
        has_other_outputs: Whether to finish even if standard output is closed.
    """
    encode_scene = _create_formatter(json, relations)

    def print_results() -> Iterator["Scene"]:
        is_open = True
        for result in results:
            # Encoding a scene with millions of relations can exhaust memory.
            content = capture_input_error(encode_scene, result)
            if isinstance(content, InputError):
                progress.failed_count += 1
                log_message(f"error: {content}")
            elif not isinstance(result, InputError):
                separator = b"\n" if progress.done_count and not json else b""
                is_open = is_open and _write_stdout(separator + content)
                progress.done_count += 1
                yield result
            if progress.is_interrupted or not (is_open or write_scenes or has_other_outputs):
                return

    with _defer_signals(progress) as get_signal:
        scenes = print_results()
        if write_scenes is None:
            deque(scenes, maxlen=0)
        elif (first := next(scenes, None)) is not None:
            write_scenes(chain([first], scenes))
        elif not (progress.failed_count or progress.is_interrupted):
            write_scenes(iter(()))

    done_count, failed_count = progress.done_count, progress.failed_count
    if get_signal():
        log_message(f"interrupted: {done_count:,} done")
        return _SIGNAL_STATUS_OFFSET + get_signal()
    if not (done_count or failed_count):
        log_message("note: the input holds no scene")
    if failed_count and done_count + failed_count > 1:
        log_message(f"{done_count:,} done, {failed_count:,} failed")
    return int(failed_count > 0)


def _create_formatter(json: bool, relations: bool) -> Callable[["Scene"], bytes]:
    if json:
        from nearfar.formats.detections.scenes import to_line

        return partial(to_line, relations=relations)
    from rich.console import COLOR_SYSTEMS, Console

    from nearfar.display.table import format_scene

    console = Console()
    palette = None if console.no_color else COLOR_SYSTEMS.get(console.color_system or "")
    return lambda scene: format_scene(scene, relations=relations, palette=palette).encode(
        console.encoding, errors="backslashreplace"
    )


def _write_stdout(content: bytes) -> bool:
    """Return False if the reader has closed the pipe, as `head` does."""
    with _ignore_closed_stream(sys.stdout):
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
        return True
    return False


@contextmanager
def _ignore_closed_stream(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # In a regular file, EIO is a disk failure.
        if error.errno not in _CLOSED_OUTPUT_ERRORS or S_ISREG(os.fstat(stream.fileno()).st_mode):
            raise
        # Python flushes again at exit, which would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def _defer_signals(progress: Progress) -> Iterator[Callable[[], int]]:
    """Yield a function that returns the received signal, or 0. A second Ctrl-C raises at once."""
    received = 0

    def handle_signal(number: int, _: object) -> None:
        nonlocal received
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received, progress.is_interrupted = number, True

    signals = [signal.SIGINT, signal.SIGTERM] if progress.is_live else [signal.SIGINT]
    # Windows has no SIGHUP, and `nohup` ignores it.
    if (
        progress.is_live
        and sys.platform != "win32"
        and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    ):
        signals.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signals}
    try:
        yield lambda: received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
