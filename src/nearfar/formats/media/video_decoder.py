"""Decoding video with FFmpeg, with timestamps and detection of truncation and corruption."""

import math
import ssl
import time
from collections.abc import Iterator
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple, cast

import av

from nearfar.core.errors import InputError
from nearfar.formats.media.https_playlists import needs_python_https, open_https
from nearfar.formats.media.stream_urls import SCHEMES, StreamUrl

MAX_PIXELS = 8192 * 4352
# No playlist formats: one with a video's suffix could read other files or the network.
_FILE_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,dv,gif,h264,hevc,mjpeg,mpjpeg,ivf,dhav,"
    "yuv4mpegpipe"
)
_STREAM_PROTOCOLS = ",".join((*SCHEMES, "tls", "rtp", "srtp", "crypto", "httpproxy"))
_DOWNLOAD_SCHEMES = ("http", "https", "tcp")
# It spaces two frames only where a clock restarts, in a stream that states no rate.
_FALLBACK_FPS = 25
# AVFoundation asks for 29.97 by default, which most cameras refuse.
_AVFOUNDATION_FPS = 30
# A video is truncated if it ends earlier than its header states by more than both of these.
_DURATION_TOLERANCE_S, _DURATION_TOLERANCE_FRAMES = 0.1, 2


class DecodedFrame(NamedTuple):
    image: av.VideoFrame
    size: tuple[int, int]
    """The width and height in square pixels, before rotation."""
    time_s: float | None
    is_live: bool
    is_resumed: bool = False
    """Whether it is the first frame after an outage."""


def has_video_stream(path: Path) -> bool:
    """Return whether the file is a video. HEIF images and cover art are streams of one frame."""
    try:
        decoder = VideoDecoder(path, 0)
    except InputError:
        return False
    with decoder.container as container:
        is_cover = decoder.stream.disposition & av.stream.Disposition.attached_pic
        return not (is_cover or decoder.stream.frames == 1 or container.format.name == "gif")


class VideoDecoder:
    """Iterating yields each decodable frame, and then raises any `InputError`.

    Messages omit the source's name, and FFmpeg's full message, which contains the unredacted URL.
    """

    def __init__(
        self,
        source: Path | StreamUrl,
        timeout_s: float,
        fps: float | None = None,
        *,
        is_live: bool = False,
    ):
        scheme = source.scheme if isinstance(source, StreamUrl) else None
        self._timeout_s = None if scheme is None else timeout_s
        self.container = container = self._open_container(source, fps)
        stream: Any = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            container.close()
            raise InputError("it has no video stream that can be decoded")
        self.stream, self._formats = stream, container.format.name.split(",")
        codec, name = stream.codec_context, self._formats[0]
        # The size of an HLS source is that of its playlist.
        has_size = scheme is None or (name != "hls" and (container.size or 0) > 0)
        self.has_length = has_size or bool(container.duration)
        # A download without a length may be a recording, unless its format is made for cameras.
        is_real_time = scheme not in _DOWNLOAD_SCHEMES or name in ("mpjpeg", "mjpeg", "hls")
        self.is_live = is_live or (is_real_time and not self.has_length)
        # For a format without timestamps, FFmpeg invents them at 25 frames per second.
        self._has_timestamps = not container.format.flags & av.format.Flags.no_timestamps.value
        if self._has_timestamps:
            self._fps = float(stream.guessed_rate or stream.average_rate or _FALLBACK_FPS)
        else:
            self._fps = float(codec.framerate or fps or 0)
        self._codec_aspect = codec.sample_aspect_ratio
        self._container_aspect = float(stream.sample_aspect_ratio or 1)
        self._pixel_aspects: dict[tuple[int, int], float] = {}
        codec.options = {"max_pixels": str(MAX_PIXELS)}
        # Frame threading adds latency, which is acceptable only for a file.
        codec.thread_type = "SLICE" if self._timeout_s else "AUTO"

    def __iter__(self) -> Iterator[DecodedFrame]:
        offset, time_s, count = None, 0.0, 0
        has_times = bool(self._fps) or self.is_live
        with self.container:
            try:
                for frame in self._decode_frames():
                    pts_s = self._get_timestamp(frame)
                    next_time_s = time_s + 1 / (self._fps or _FALLBACK_FPS) if count else 0.0
                    if pts_s is not None and (offset is None or pts_s + offset <= time_s):
                        offset = next_time_s - pts_s  # Concatenated files restart their clock.
                    time_s = next_time_s if pts_s is None or offset is None else pts_s + offset
                    count += 1
                    size = max(round(frame.width * self._get_pixel_aspect(frame)), 1), frame.height
                    yield DecodedFrame(frame, size, time_s if has_times else None, self.is_live)
            except InputError as error:
                progress = f"{count:,} frames were read" + f", to {time_s:.2f} s" * has_times
                raise InputError(f"{error}: {progress if count else 'no frame was read'}") from None
        if not count:
            raise InputError("it has no frame")

    def _open_container(
        self, source: Path | StreamUrl, fps: float | None
    ) -> av.container.InputContainer:
        options = {"protocol_whitelist": "file", "format_whitelist": _FILE_FORMATS}
        input_format, target, io_open = None, cast(Any, source), None
        if isinstance(source, StreamUrl):
            url = source.scheme + source.raw[len(source.scheme) :]
            input_format, target = source.camera or (None, url)
            options = {"protocol_whitelist": _STREAM_PROTOCOLS, "tls_verify": "1"}
            options |= {"rtsp_flags": "prefer_tcp", "analyzeduration": "1000000"}
            # PyAV's Linux wheel looks only at Red Hat's path. Python's also follows SSL_CERT_FILE.
            if ca_file := ssl.get_default_verify_paths().cafile:
                options["ca_file"] = ca_file
            if needs_python_https(source):
                io_open = partial(open_https, self._timeout_s or 0)
                options |= {"http_persistent": "0", "http_multiple": "0"}
            if input_format == "avfoundation":
                options["framerate"] = f"{fps or _AVFOUNDATION_FPS:g}"
        started_at = time.monotonic()
        try:
            return av.open(
                target,
                format=input_format,
                options=options,
                timeout=self._timeout_s,
                io_open=io_open,
            )
        except av.error.ProtocolNotFoundError:
            cause = "this build of PyAV lacks the protocol: relay the stream over rtsp"
        except (av.FFmpegError, OSError) as error:
            cause = self._describe_timeout(started_at) or error.strerror or "it cannot be opened"
            if isinstance(source, Path) and not isinstance(error, OSError):
                cause = "not a video, or one that was truncated before its index was written"
        raise InputError(cause)

    def _get_timestamp(self, frame: av.VideoFrame) -> float | None:
        if not self._has_timestamps:
            return time.monotonic() if self.is_live else None
        # AVI stores no presentation times, and those that FFmpeg fills in can be out of order.
        ticks = frame.dts if "avi" in self._formats else frame.pts
        return None if ticks is None else float(ticks * self.stream.time_base)

    def _get_pixel_aspect(self, frame: av.VideoFrame) -> float:
        """PyAV has the ratio only in the codec's state, which may be a few frames ahead."""
        codec, size = self.stream.codec_context, (frame.width, frame.height)
        if frame.key_frame and size == (codec.width, codec.height):
            # The container's ratio overrides the codec's, but describes only the first frames.
            aspect = codec.sample_aspect_ratio
            is_initial = aspect == self._codec_aspect
            self._pixel_aspects[size] = self._container_aspect if is_initial else float(aspect or 1)
        return self._pixel_aspects.get(size, self._container_aspect)

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        corrupt_count, end_s, failure, requested_at = 0, 0.0, None, time.monotonic()
        codec = self.stream.codec_context

        def decode_packet(packet: av.Packet | None) -> list[av.VideoFrame]:
            nonlocal corrupt_count
            try:
                frames = codec.decode(packet)
            except av.FFmpegError:
                corrupt_count += 1
                return []
            corrupt_count += any(frame.is_corrupt for frame in frames)
            return frames

        try:
            for packet in self.container.demux():
                # On a timeout, some demuxers return their buffered data and then block again.
                failure = failure or self._describe_timeout(requested_at)
                if packet.pts is not None and packet.time_base:
                    end = (packet.pts + (packet.duration or 0)) * packet.time_base
                    end_s = max(end_s, float(end))
                if packet.size and packet.stream_index == self.stream.index:
                    yield from decode_packet(packet)
                    requested_at = time.monotonic()  # Audio may continue without the video.
                if failure:
                    break
        except (av.FFmpegError, OSError, HTTPException) as error:
            failure = f"reading failed ({getattr(error, 'strerror', None) or type(error).__name__})"
        failure = self._describe_timeout(requested_at) or failure
        yield from decode_packet(None)
        if self._is_truncated(end_s) and not (failure and self._timeout_s):
            failure = "it is truncated"
        # A stream that is opened between two keyframes always starts with undecodable frames.
        if corrupt_count and not (failure or self._timeout_s):
            failure = "it is corrupt or truncated"
        if failure:
            raise InputError(failure)

    def _describe_timeout(self, started_at: float) -> str | None:
        if self._timeout_s and time.monotonic() - started_at >= self._timeout_s:
            return f"timed out after {self._timeout_s:g} s without data"
        return None

    def _is_truncated(self, end_s: float) -> bool:
        """Return whether the header states more data than exists, which FFmpeg does not report."""
        container, stream = self.container, self.stream
        if "mov" in self._formats:
            size = container.size or math.inf
            ends = (entry.pos + entry.size for entry in stream.index_entries)
            return 0 < size < max(ends, default=0)
        if "avi" in self._formats:
            return (stream.duration or 0) < stream.frames
        duration_s = (container.duration or 0) / av.time_base
        if self._formats[0] not in ("matroska", "flv"):
            return False
        tolerance_s = max(_DURATION_TOLERANCE_S, _DURATION_TOLERANCE_FRAMES / self._fps)
        return end_s < duration_s - tolerance_s
