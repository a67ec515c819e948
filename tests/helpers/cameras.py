"""Live sources on loopback: an MJPEG camera, and an RTSP server with a publisher."""

import io
import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import av
from helpers.videos import make_gray_frame
from PIL import Image

FRAME_INTERVAL_S = 0.04


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"the condition was false for {timeout_s} s"
        time.sleep(0.02)


def encode_jpeg(level):
    Image.fromarray(make_gray_frame(level)).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


@contextmanager
def serve_http(handler_class, tls_context=None):
    """Yield the `host:port` of a threaded server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def serve_mjpeg(frame_counts, *, stall=False):
    """Send each connection the next of `frame_counts` frames, then close it or stall.

    The frames of connection N have the gray level N. Later connections get status 503.
    """
    connections, stopped = enumerate(frame_counts, 1), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            level, frame_count = next(connections, (0, 0))
            if not frame_count:
                self.send_error(503)
                return
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=x")
            self.end_headers()
            jpeg = encode_jpeg(level)
            head = b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
            with suppress(OSError):
                for _ in range(frame_count):
                    self.wfile.write(head + jpeg + b"\r\n")
                    time.sleep(FRAME_INTERVAL_S)
            stopped.wait(60 if stall else 0)

    with serve_http(Handler) as host:
        try:
            yield host
        finally:
            stopped.set()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def serve_rtsp(directory, port, path, level):
    """Run mediamtx with only its RTSP listener, and publish gray frames. It is killed on exit."""
    disabled = ("api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt")
    config = dict.fromkeys(disabled, False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "paths": {"all_others": {}},
    }
    (config_path := directory / "mediamtx.yml").write_text(json.dumps(config))
    is_published, stopped = threading.Event(), threading.Event()

    def publish_frames():
        url, options = f"rtsp://127.0.0.1:{port}/{path}", {"rtsp_transport": "tcp"}
        with suppress(av.FFmpegError), av.open(url, "w", "rtsp", options=options) as output:
            stream = output.add_stream("libx264", 25, {"tune": "zerolatency", "g": "5"})
            stream.codec_context.width, stream.codec_context.height = 160, 120
            for index in count():
                frame = av.VideoFrame.from_ndarray(make_gray_frame(level), "rgb24")
                frame.pts = index
                output.mux(stream.encode(frame))
                is_published.set()
                if stopped.wait(FRAME_INTERVAL_S):
                    return

    command, publisher = ["mediamtx", config_path], threading.Thread(target=publish_frames)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=directory) as server:
        try:
            assert any("[RTSP]" in line for line in server.stdout), "mediamtx did not start"
            publisher.start()
            assert is_published.wait(30)
            yield server
        finally:
            server.kill()
            stopped.set()
    publisher.join()
