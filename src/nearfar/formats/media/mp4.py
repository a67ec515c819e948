"""Writing browser-compatible H.264 video in MP4."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageOps

from nearfar.core.errors import InputError
from nearfar.core.files import remove_temporary_files
from nearfar.core.outputs import Progress, write_output

# A frame's duration has 31 bits, so a recording counts milliseconds to span an outage of weeks.
_TICKS_PER_SECOND, _LIVE_TICKS_PER_SECOND = 90_000, 1000
_MAX_FRAME_TICKS = 2**31 - 2
_DEFAULT_FRAME_RATE = 25
# Without B-frames, the duration is also correct at a variable frame rate.
_ENCODER_OPTIONS = {"preset": "superfast", "crf": "21", "bf": "0"}
_LIVE_ENCODER_OPTIONS = _ENCODER_OPTIONS | {"tune": "zerolatency"}
# With the index first, playback can start before the download ends.
_MUXER_OPTIONS = {"movflags": "+faststart"}
# Each fragment is readable once it is written. The index of a trailer would grow in memory.
_LIVE_MUXER_OPTIONS = {
    "movflags": "+empty_moov+default_base_moof+skip_trailer",
    "frag_duration": "500000",
    "flush_packets": "1",
}
_BT709, _LIMITED_RANGE = 1, 1


class Mp4Writer:
    """A context manager that writes `path` at the first frame's size; nothing without a frame.

    The frames before an exception are kept as a partial result: see `write_output`. With
    `is_live`, the file is a fragmented MP4 that is readable while it grows.
    """

    def __init__(self, path: Path, *, overwrite: bool = False, is_live: bool = False):
        self._path, self._overwrite, self._progress = path, overwrite, Progress(is_live=is_live)
        self._stack, self._reformatter = ExitStack(), VideoReformatter()
        self._stream: Any = None
        self._ticks_per_second = _LIVE_TICKS_PER_SECOND if is_live else _TICKS_PER_SECOND
        self._last_pts, self._frame_duration = -1, self._ticks_per_second // _DEFAULT_FRAME_RATE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._progress.failed_count = int(isinstance(error, InputError))
        self._progress.is_interrupted = bool(error) and not self._progress.failed_count
        if self._stream is not None:
            with self._wrap_errors(), self._stack:
                self._mux_frame(None)

    def write_frame(self, image: Image.Image, time_s: float | None) -> None:
        """Frames without times are played at 25 per second."""
        with self._wrap_errors():
            if self._stream is None:
                self._open_stream(image.size)
            if time_s is None:
                time_s = self._progress.done_count / _DEFAULT_FRAME_RATE
            self._encode_frame(image, time_s)
            self._progress.done_count += 1

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, av.FFmpegError) as error:
            self._stream = None
            with suppress(OSError, av.FFmpegError):
                self._stack.__exit__(type(error), error, None)
            raise InputError(f"{self._path} cannot be written: {error.strerror}") from None

    def _encode_frame(self, image: Image.Image, time_s: float) -> None:
        if image.size != self._size:
            image = ImageOps.pad(image, self._size)
        rgb = np.asarray(image)
        if image.width % 2 or image.height % 2:  # 4:2:0 chroma needs an even size.
            rgb = np.pad(rgb, ((0, image.height % 2), (0, image.width % 2), (0, 0)), "edge")
        frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(rgb, "rgb24"),
            format="yuv420p",
            dst_colorspace="ITU709",
            dst_color_range="MPEG",
        )
        interval = round(time_s * self._ticks_per_second) - self._last_pts
        interval = min(max(interval, 1), _MAX_FRAME_TICKS)
        if self._last_pts >= 0 and not self._progress.is_live:
            self._frame_duration = interval
        frame.pts = self._last_pts = self._last_pts + interval
        frame.time_base = Fraction(1, self._ticks_per_second)
        self._mux_frame(frame)

    def _open_stream(self, size: tuple[int, int]) -> None:
        self._size, is_live = size, self._progress.is_live
        remove_temporary_files(self._path)
        output = write_output(self._path, overwrite=self._overwrite, progress=self._progress)
        path = self._stack.enter_context(output).absolute()
        options = _LIVE_MUXER_OPTIONS if is_live else _MUXER_OPTIONS
        options = options | {"video_track_timescale": str(self._ticks_per_second)}
        self._container = self._stack.enter_context(av.open(path, "w", "mp4", options=options))
        options = _LIVE_ENCODER_OPTIONS if is_live else _ENCODER_OPTIONS
        self._stream = self._container.add_stream("libx264", options=options)
        codec = self._stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in size)
        codec.pix_fmt, codec.color_range = "yuv420p", _LIMITED_RANGE
        codec.thread_type = "SLICE" if is_live else "FRAME"
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.time_base = self._stream.time_base = Fraction(1, self._ticks_per_second)

    def _mux_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._frame_duration  # The muxer uses it for the last frame only.
            self._container.mux(packet)
