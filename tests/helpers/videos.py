"""Small videos, and a loopback server that serves one and may stall."""

import socket
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
import numpy as np


def write_video(path, images, times=None, *, codec="libx264", prepare=None, **options):
    """Encode the RGB arrays `images` at 25 fps, or at the timestamps `times`."""
    images = list(images)
    time_base = Fraction(1, 25 if times is None else 1000)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=25)
        context = stream.codec_context
        context.height, context.width = images[0].shape[:2]
        context.time_base, context.pix_fmt = time_base, "yuv420p"
        if codec == "libx264":
            context.options = {"qp": "1", "bf": "0" if times else "2"}
        if prepare:
            prepare(stream)
        for index, rgb in enumerate(images):
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            frame.pts, frame.time_base = (
                round(times[index] / time_base) if times else index,
                time_base,
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_gray_frame(level, size=(160, 120)):
    return np.full((size[1], size[0], 3), level, np.uint8)


def make_noise_frames(count, size=(64, 48)):
    """Return random frames, which all encode to about the same number of bytes."""
    return np.random.default_rng(0).integers(0, 255, (count, size[1], size[0], 3), np.uint8)


def decode_video(path):
    """Return the timestamps and RGB arrays that FFmpeg decodes, as a reference."""
    with av.open(str(path)) as container:
        return [
            (frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)
        ]


@contextmanager
def serve_once(content, *, stall=False, head=b"HTTP/1.0 200 OK\r\n\r\n"):
    """Yield the `host:port` of a server that responds to one request, then closes or stalls."""
    stop_event = threading.Event()

    def handle_request():
        with suppress(OSError), server.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(head + content)
            stop_event.wait(60 if stall else 0)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=handle_request, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.getsockname()[1]}"
        finally:
            stop_event.set()
