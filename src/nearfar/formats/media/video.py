"""Videos, streams and cameras as upright RGB frames, decoded in a thread."""

import math
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nearfar.core.errors import InputError, UsageError
from nearfar.formats.media.frame_sampling import FrameSampling
from nearfar.formats.media.images import Frame
from nearfar.formats.media.sources import format_source
from nearfar.formats.media.stream_urls import (
    SCHEMES,
    StreamUrl,
    format_missing_path,
    parse_stream_url,
)

if TYPE_CHECKING:
    from nearfar.formats.media.video_decoder import DecodedFrame

TIMEOUT_S = 10.0
_QUEUE_SIZE, _LIVE_QUEUE_SIZE = 4, 16
_POLL_INTERVAL_S = 0.1
_THUMBNAIL_SIZE = (32, 18)
# At a cut, the thumbnail's mean absolute difference exceeds this many gray levels, and this
# multiple of the previous difference. The ratio excludes fast pans, whose difference is steady.
_MIN_CUT_DIFFERENCE, _MIN_CUT_RATIO = 18, 3

Video = str | os.PathLike[str] | StreamUrl


@dataclass(frozen=True, kw_only=True, eq=False)
class VideoFrame(Frame):
    """A frame of a video, with its index and its time."""

    index: int
    time_s: float | None
    """Relative to the first frame. None if the video stores no times, and `fps` is not given."""
    first_size: tuple[int, int]
    """The width and height of the video's first frame, to which a given focal length refers."""
    cut: bool
    """Whether it starts a new shot."""
    to_full_rgb: Callable[[], NDArray[np.uint8]]
    """Returns the pixels at full resolution; `rgb` may be downscaled."""


def read_video(
    video: Video,
    *,
    pixels: int | None = None,
    timeout_s: float = TIMEOUT_S,
    reconnect: bool | None = None,
    fps: float | None = None,
    frame_stride: int = 1,
    should_stop: Callable[[], bool] | None = None,
) -> Generator[VideoFrame, None, None]:
    """Yield the upright RGB frames of a video file, a stream or a camera.

    If a live source is faster than its consumer, the oldest buffered frames are dropped.

    Args:
        video: A path, a stream URL, or a camera such as `camera:0`.
        pixels: The approximate maximum pixel count of each frame's `rgb`; None for full size.
        timeout_s: The maximum time to wait for a stream's data.
        reconnect: Whether to reopen a stream that fails or ends, without limit. By default, if it
            is evidently live and has given a frame. True also states that it is live.
        fps: The frame rate of a video that stores no times.
        frame_stride: Yield every N-th frame. Each keeps its index and its time.
        should_stop: Polled while waiting for a stream. If it returns True, the iteration ends.

    Yields:
        Frames that `predict` and `draw` accept as images.

    Raises:
        InputError: The video cannot be opened, is corrupt or truncated, or timed out. The frames
            that can be decoded are yielded first.
        UsageError: `timeout_s`, `fps` or `frame_stride` is not positive and finite.

    Example:
        >>> times = [frame.time_s for frame in read_video("street.mp4")]  # doctest: +SKIP
    """
    from nearfar.formats.media.reconnect import decode_connections

    sampling, stop = FrameSampling(fps, frame_stride), threading.Event()
    source = parse_stream_url(video) or Path(video)  # type: ignore[arg-type]
    name = format_source(source)
    if not 0 < timeout_s < math.inf:
        raise UsageError(f"`timeout_s={timeout_s}` must be a positive number of seconds")
    if isinstance(source, StreamUrl) and not (source.camera or source.scheme in SCHEMES):
        raise InputError(f"{name}: a stream URL must start with one of {', '.join(SCHEMES)}")
    if isinstance(source, Path) and not os.path.lexists(source):
        name = format_missing_path(name)
    decoded = decode_connections(
        source, timeout_s=timeout_s, fps=fps, reconnect=reconnect, stop=stop
    )
    frames = _convert_frames(decoded, name, pixels, sampling.stride)
    try:
        yield from _prefetch_frames(frames, stop, should_stop)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _convert_frames(
    frames: Generator["DecodedFrame", None, None], name: str, pixels: int | None, stride: int
) -> Generator[tuple[VideoFrame, bool], None, None]:
    """Yield every `stride`-th frame, and whether its source is live."""
    from av import FFmpegError
    from av.video.reformatter import VideoReformatter

    # Each reformatter caches its tables for one size; `frame.reformat` rebuilds them every time.
    to_reduced, to_full = ((VideoReformatter(), VideoReformatter()) for _ in range(2))
    to_thumbnail = VideoReformatter()
    first_size, previous, previous_difference, is_resumed = None, None, math.inf, False
    with closing(frames):
        for frame_index, frame in enumerate(frames):
            is_resumed |= frame.is_resumed
            if frame_index % stride:
                continue
            image, size = frame.image, frame.size
            try:
                small = to_thumbnail.reformat(image, *_THUMBNAIL_SIZE, "gray", interpolation="AREA")
                rgb = _convert_to_rgb(image, *to_reduced, _compute_reduced_size(size, pixels))
            except FFmpegError as error:
                raise InputError(
                    f"frame {frame_index} cannot be converted to RGB from {image.format.name} "
                    f"with color matrix {image.colorspace}: {error.strerror}"
                ) from None
            # Subtracting the mean keeps an exposure change from being detected as a cut.
            gray = small.to_ndarray().astype(np.float32)
            gray -= gray.mean()
            difference = math.inf if previous is None else float(np.abs(gray - previous).mean())
            is_cut = difference > max(_MIN_CUT_DIFFERENCE, _MIN_CUT_RATIO * previous_difference)
            width, height = size[::-1] if _count_quarter_turns(image) % 2 else size
            first_size = first_size or (width, height)
            converted = VideoFrame(
                rgb=rgb,
                width=width,
                height=height,
                source=name,
                index=frame_index,
                time_s=frame.time_s,
                first_size=first_size,
                cut=is_cut or is_resumed,
                to_full_rgb=partial(_convert_to_rgb, image, *to_full, size),
            )
            yield converted, frame.is_live
            previous, previous_difference, is_resumed = gray, difference, False


def _compute_reduced_size(size: tuple[int, int], pixels: int | None) -> tuple[int, int]:
    """Return a size of about `pixels`, with even sides, which FFmpeg converts fastest."""
    if not pixels or pixels >= math.prod(size):
        return size
    width, height = (2 * math.ceil(side * math.sqrt(pixels / math.prod(size)) / 2) for side in size)
    return width, height


def _count_quarter_turns(decoded: Any) -> int:
    return round(decoded.rotation / 90) % 4


def _convert_to_rgb(
    decoded: Any, scaler: Any, to_rgb: Any, size: tuple[int, int]
) -> NDArray[np.uint8]:
    # Scaling YUV and then converting it takes a quarter of the time of a single call.
    scaled = scaler.reformat(decoded, *size, None if "yuv" in decoded.format.name else "rgb24")
    turns = _count_quarter_turns(decoded)
    rgb = np.rot90(to_rgb.reformat(scaled, format="rgb24").to_ndarray(), turns)
    if (matrix := decoded.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        if a * d < b * c:  # Mirrored, as by some front cameras.
            rgb = rgb[:, ::-1] if turns % 2 else rgb[::-1]
    return rgb


def _prefetch_frames(
    frames: Generator[tuple[VideoFrame, bool], None, None],
    stop: threading.Event,
    should_stop: Callable[[], bool] | None,
) -> Iterator[VideoFrame]:
    buffer: queue.Queue[VideoFrame | Exception | None] = queue.Queue(_QUEUE_SIZE)

    def enqueue(item: VideoFrame | Exception | None, is_live: bool) -> None:
        if is_live:
            buffer.maxsize = _LIVE_QUEUE_SIZE
            if buffer.full():
                with suppress(queue.Empty):
                    buffer.get_nowait()
        buffer.put(item)

    def produce_frames() -> None:
        failure, is_live = None, False
        try:
            for frame, is_live in frames:
                enqueue(frame, is_live)
                if stop.is_set():
                    return frames.close()
        except Exception as error:
            failure = error
        return enqueue(failure, is_live)

    producer = threading.Thread(target=produce_frames, name="nearfar-video", daemon=True)
    producer.start()
    try:
        while True:
            try:
                item = buffer.get(timeout=_POLL_INTERVAL_S)
            except queue.Empty:
                if should_stop and should_stop():
                    return
                continue
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        stop.set()
        for _ in range(buffer.qsize()):
            with suppress(queue.Empty):
                buffer.get_nowait()
        producer.join(1)  # A short timeout, since it may be blocked on a stalled stream.
