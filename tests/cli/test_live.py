"""Live sources on loopback: reconnecting, recording, signals and TLS."""

import errno
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler
from itertools import islice
from pathlib import Path

import av
import pytest
from helpers import fake_model
from helpers.cameras import (
    encode_jpeg,
    find_free_port,
    serve_http,
    serve_mjpeg,
    serve_rtsp,
    wait_until,
)
from helpers.videos import decode_video, make_noise_frames, write_video
from PIL import Image

from nearfar import InputError, read_video
from nearfar.cli import output
from nearfar.formats.media import reconnect
from nearfar.formats.media.mp4 import Mp4Writer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
TOKEN = "Zx9TOKENq7"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def start_predict(*arguments):
    command = [sys.executable, fake_model.__file__, "predict", *arguments]
    with (
        Path("log.txt").open("a") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def read_scenes(path="rec/scenes.jsonl"):
    """Return the complete lines of a file that may be growing."""
    lines = Path(path).read_text().split("\n")[:-1] if Path(path).exists() else []
    return list(map(json.loads, lines))


@pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs mediamtx, from conda-forge")
def test_predict_records_an_rtsp_server_that_drops_and_returns(tmp_path):
    port, path = find_free_port(), f"{TOKEN}/live"

    def count_scenes(has_objects):
        return sum(bool(scene["objects"]) == has_objects for scene in read_scenes())

    with serve_rtsp(tmp_path, port, path, level=0) as server:
        url = f"rtsp://127.0.0.1:{port}/{path}"
        with start_predict(url, "--out", "rec", "--report", "rec/r.html") as process:
            wait_until(lambda: count_scenes(False) >= 5)
            server.kill()
            wait_until(lambda: "refused" in Path("log.txt").read_text())
            with serve_rtsp(tmp_path, port, path, level=7):
                wait_until(lambda: count_scenes(True) >= 5)
                process.send_signal(signal.SIGHUP)
                assert process.wait(30) == 129

    scenes = read_scenes()
    times, resumed = [scene["time_s"] for scene in scenes], count_scenes(False)
    assert times == sorted(set(times)) and times[resumed] - times[resumed - 1] > 1.5
    video_times = [time_s for time_s, _ in decode_video(*Path("rec").glob("*.mp4"))]
    assert video_times == pytest.approx([time_s - times[0] for time_s in times], abs=0.005)
    outputs = [Path("log.txt"), *Path("rec").iterdir()]
    assert len(outputs) == 4
    assert not any(TOKEN.encode() in bytes(path) + path.read_bytes() for path in outputs)


def test_predict_recording_survives_sigkill_and_a_second_run():
    with serve_mjpeg([999, 999]) as host:
        with start_predict(f"http://{host}/live", "--out", "rec"):
            wait_until(lambda: len(read_scenes()) >= 40)
        first = {path: path.read_bytes() for path in Path("rec").iterdir()}
        scenes, frames = read_scenes(), decode_video(*Path("rec").glob("*.mp4"))
        assert len(first) == 2 and scenes[-1]["time_s"] - scenes[0]["time_s"] - frames[-1][0] < 1

        with start_predict(f"http://{host}/live", "--out", "rec", "--overwrite") as process:
            wait_until(lambda: any(map(read_scenes, Path("rec").glob("scenes-2*Z.jsonl"))))
            process.terminate()
            assert process.wait(30) == 143
    assert all(path.read_bytes() == content for path, content in first.items())
    assert len(list(Path("rec").glob("*.nearfar.mp4"))) == 2


def test_predict_stops_during_an_outage_and_its_json_list_is_always_valid():
    with serve_mjpeg([8]) as host, start_predict(f"http://{host}", "--out", "s.json") as process:
        wait_until(lambda: "Server returned 5XX" in Path("log.txt").read_text())
        wait_until(lambda: Path("s.json").read_text().count("\n") == 10)
        assert len(json.loads(Path("s.json").read_text())) == 8
        process.terminate()
        assert process.wait(10) == 143
    assert len(json.loads(Path("s.json").read_text())) == 8


@pytest.mark.parametrize("stall", [False, True])
def test_read_video_reconnects_with_exponential_backoff(monkeypatch, caplog, stall):
    monkeypatch.setattr(reconnect, "_MIN_DELAY_S", 0.01)
    with (
        serve_mjpeg([6, 0, 0, 6, 6], stall=stall) as host,
        closing(read_video(f"http://{host}", timeout_s=0.4)) as video,
    ):
        frames = list(islice(video, 13))
    assert [frame.rgb[0, 0, 0] for frame in frames] == [1] * 6 + [4] * 6 + [5]
    assert [frame.index for frame in frames if frame.cut] == [6, 12]
    delays = [record.args[2] for record in caplog.records if "reconnecting" in record.msg]
    assert delays[:4] == [0.01, 0.02, 0.04, 0.01]


def test_read_video_retries_the_first_connection_only_on_request(monkeypatch):
    monkeypatch.setattr(reconnect, "_MIN_DELAY_S", 0.01)
    with serve_mjpeg([0, 0, 6]) as host:
        with pytest.raises(InputError, match="5XX"):
            next(read_video(f"http://{host}"))
        assert next(read_video(f"http://{host}", reconnect=True)).rgb[0, 0, 0] == 3


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, and a server context that presents it."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    key, certificate = (tmp_path_factory.mktemp("tls") / name for name in ("key", "certificate"))
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    command += " -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return str(certificate), context


def serve_directory(tls_context=None):
    return serve_http(partial(SimpleHTTPRequestHandler, directory=Path.cwd()), tls_context)


def test_https_verifies_against_pythons_certificate_file(tls, monkeypatch):
    write_video("a.ts", make_noise_frames(5))
    with serve_directory(tls[1]) as host:
        with pytest.raises(InputError):
            list(read_video(f"https://{host}/a.ts"))
        monkeypatch.setenv("SSL_CERT_FILE", tls[0])
        assert len(list(read_video(f"https://{host}/a.ts"))) == 5


@pytest.mark.parametrize(("scheme", "greeting"), [("rtsps", b"O"), ("rtmps", b"\x03")])
@pytest.mark.parametrize("is_trusted", [False, True])
def test_tls_stream_talks_only_to_a_trusted_server(tls, monkeypatch, scheme, greeting, is_trusted):
    received = []

    def receive_greeting():
        with suppress(OSError), tls[1].wrap_socket(server.accept()[0], server_side=True) as client:
            received.append(client.recv(1))

    if is_trusted:
        monkeypatch.setenv("SSL_CERT_FILE", tls[0])
    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=receive_greeting, daemon=True)).start()
        with pytest.raises(InputError):
            next(read_video(f"{scheme}://127.0.0.1:{server.getsockname()[1]}/a/b"))
        thread.join(10)
    assert b"".join(received) == greeting * is_trusted


def test_read_video_names_a_protocol_that_the_build_lacks(monkeypatch):
    def raise_missing_protocol(*_, **__):
        raise av.error.ProtocolNotFoundError(1330794744, "Protocol not found")

    monkeypatch.setattr(av, "open", raise_missing_protocol)
    with pytest.raises(InputError, match="this build of PyAV lacks the protocol"):
        next(read_video("srt://127.0.0.1:1"))


@pytest.mark.parametrize(("fps", "expected"), [(None, "30"), (60, "60")])
def test_avfoundation_camera_gets_a_frame_rate(monkeypatch, fps, expected):
    def report_options(_, format, options, **__):
        raise av.error.OSError(errno.EIO, f"{format} at {options['framerate']}")

    monkeypatch.setattr(av, "open", report_options)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(InputError, match=f"avfoundation at {expected}$"):
        next(read_video("camera:0", fps=fps))


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO], ids=["Windows pipe", "terminal"])
def test_print_ignores_a_closed_standard_output(monkeypatch, code):
    def raise_closed(_):
        raise OSError(code, "closed")

    with open("/dev/null", "w") as stream:  # noqa: PTH123
        monkeypatch.setattr(stream.buffer, "write", raise_closed)
        monkeypatch.setattr(sys, "stdout", stream)
        assert output._write_stdout(b"text") is False


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_read_video_ends_with_a_finite_hls_playlist(tls, monkeypatch, scheme):
    write_video("a.m3u8", make_noise_frames(10), hls_playlist_type="vod")
    monkeypatch.setenv("SSL_CERT_FILE", tls[0])
    with serve_directory(tls[1] if scheme == "https" else None) as host:
        assert len(list(islice(read_video(f"{scheme}://{host}/a.m3u8"), 11))) == 10


def test_read_video_downloads_an_mjpeg_file_once_without_times():
    Path("a.mjpeg").write_bytes(encode_jpeg(1) * 30)
    with serve_directory() as host:
        frames = list(islice(read_video(f"http://{host}/a.mjpeg"), 31))
    assert [frame.time_s for frame in frames] == [None] * 30


def test_recording_spans_an_outage_of_two_days():
    times = [0, 0.1, 172_800, 172_800.1, 172_801]
    with Mp4Writer(Path("a.mp4"), is_live=True) as writer:
        for time_s in times:
            writer.write_frame(Image.new("RGB", (64, 48)), time_s)
    assert [frame.time_s for frame in read_video("a.mp4")] == pytest.approx(times, abs=1e-3)


def test_reconnecting_leaks_no_file_descriptor(monkeypatch):
    process = pytest.importorskip("psutil").Process()
    monkeypatch.setattr(reconnect, "_MIN_DELAY_S", 0.001)
    with serve_mjpeg([4] * 12) as host, closing(read_video(f"http://{host}")) as video:
        counts = [process.num_fds() for _ in islice(video, 40)]
    assert counts[-1] <= counts[2] + 3


def test_predict_finishes_its_outputs_when_the_terminal_closes():
    import pty

    terminal, device = pty.openpty()
    with serve_mjpeg([999]) as host:
        command = [sys.executable, fake_model.__file__, "predict", f"http://{host}", "--json"]
        command += ["--out", "s.jsonl", "--report", "r.html"]
        with subprocess.Popen(command, stdout=device, stderr=device) as process:
            os.close(device), os.read(terminal, 1), os.close(terminal)
            try:
                wait_until(lambda: len(read_scenes("s.jsonl")) >= 30)
                process.send_signal(signal.SIGHUP)
                process.wait(30)
            finally:
                process.kill()
    assert process.returncode == 129 and "data:image" in Path("r.html").read_text()
