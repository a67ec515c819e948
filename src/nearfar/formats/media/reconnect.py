"""Decoding a source across its connections: a live one is reopened with exponential backoff."""

import logging
import time
from collections.abc import Generator
from pathlib import Path
from threading import Event

from nearfar.core.errors import InputError
from nearfar.formats.media.stream_urls import StreamUrl
from nearfar.formats.media.video_decoder import DecodedFrame, VideoDecoder

_MIN_DELAY_S, _MAX_DELAY_S = 0.5, 10.0

logger = logging.getLogger("nearfar")


def decode_connections(
    source: Path | StreamUrl,
    *,
    timeout_s: float,
    fps: float | None,
    reconnect: bool | None,
    stop: Event,
) -> Generator[DecodedFrame, None, None]:
    """Yield frames until the source ends, or if it is reconnected, until `stop` is set.

    Times continue across an outage, whose length is measured by this machine's clock. By default,
    a source that never gave a frame is not retried, since its URL or password may be wrong.
    """
    reconnect = reconnect if isinstance(source, StreamUrl) else False
    delay_s, offset_s, last_time_s = _MIN_DELAY_S, 0.0, 0.0
    received_at: float | None = None
    while not stop.is_set():
        decoder, cause, has_frame = None, "the stream ended", False
        try:
            decoder = VideoDecoder(source, timeout_s, fps, is_live=bool(reconnect))
            for frame in decoder:
                is_resumed = not has_frame and received_at is not None
                if is_resumed and received_at is not None:
                    outage_s = time.monotonic() - received_at
                    offset_s = last_time_s + outage_s
                    logger.warning("%s: reconnected after %.1f s", source, outage_s)
                if reconnect is None and decoder.is_live:
                    reconnect = True
                has_frame, received_at = True, time.monotonic()
                if frame.time_s is not None:
                    last_time_s = round(frame.time_s + offset_s, 6)
                    frame = frame._replace(time_s=last_time_s)
                yield frame._replace(is_resumed=is_resumed)
        except InputError as error:
            if reconnect is None and has_frame and decoder and not decoder.has_length:
                raise InputError(f"{error}. If it is live, pass `reconnect=True`") from None
            if not reconnect:
                raise
            cause = str(error)
        if not reconnect or stop.is_set():
            return
        if has_frame:
            delay_s = _MIN_DELAY_S
        if delay_s < _MAX_DELAY_S:  # A long outage does not fill the log.
            logger.warning("%s: %s; reconnecting in %g s", source, cause, delay_s)
        stop.wait(delay_s)
        delay_s = min(2 * delay_s, _MAX_DELAY_S)
