import io
import re
import threading
import traceback
from contextlib import closing
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from helpers.videos import decode_video, make_gray_frame, make_noise_frames, serve_once, write_video
from PIL import Image

from nearfar import InputError, read_video
from nearfar.formats.media.mp4 import Mp4Writer
from nearfar.formats.media.stream_urls import StreamUrl


def read_until_error(video, **options):
    frames = []
    with pytest.raises(InputError) as raised:
        frames.extend(read_video(video, **options))
    return frames, "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_read_video_keeps_variable_frame_times(tmp_path, suffix):
    clip = write_video(tmp_path / f"a.{suffix}", [make_gray_frame(50)] * 3, [0, 0.04, 0.5])
    timestamps = [(frame.index, frame.time_s) for frame in read_video(clip)]
    assert timestamps == [(0, 0), (1, 0.04), (2, 0.5)]


@pytest.mark.parametrize("suffix", ["h264", "avi", "ts"])
def test_read_video_times_increase_with_missing_or_reset_timestamps(tmp_path, suffix):
    clip = write_video(tmp_path / f"a.{suffix}", make_noise_frames(6))
    if suffix == "ts":
        clip.write_bytes(clip.read_bytes() * 2)
    times = [frame.time_s for frame in read_video(clip)]
    assert times == pytest.approx(np.arange(12 if suffix == "ts" else 6) * 0.04)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_read_video_applies_display_matrix(tmp_path, degrees, mirrored):
    stored = make_gray_frame(0, (64, 32))
    stored[:16, :16] = 255
    clip = write_video(
        tmp_path / "a.mov",
        [stored],
        prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored),
    )
    expected = np.asarray(Image.fromarray(stored).rotate(degrees, expand=True))
    expected = expected[:, ::-1] if mirrored else expected
    (frame,) = read_video(clip, pixels=512)
    assert (frame.height, frame.width) == expected.shape[:2]
    assert ((frame.to_full_rgb() > 128) == (expected > 128)).all()
    assert ((frame.rgb > 128) == (expected[::2, ::2] > 128)).all()


def test_read_video_applies_pixel_aspect_ratio(tmp_path):
    def set_pixel_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    (frame,) = read_video(
        write_video(tmp_path / "a.mp4", [make_gray_frame(9, (64, 48))], prepare=set_pixel_aspect)
    )
    assert (frame.width, frame.height, frame.rgb.shape) == (96, 48, (48, 96, 3))


def test_cut_detection_ignores_pan_and_exposure_change(tmp_path):
    blobs = (
        Image.fromarray(noise).resize((400, 48), Image.BICUBIC)
        for noise in make_noise_frames(2, (25, 3))
    )
    first_shot, second_shot = (
        np.where(np.asarray(blob) > 128, 160, 0).astype(np.uint8) for blob in blobs
    )
    pan = [first_shot[:, left : left + 64] for left in range(0, 20, 2)]
    brightened = [second_shot[:, :64] + offset for offset in (0, 0, 90, 90)]
    frames = read_video(write_video(tmp_path / "a.mp4", pan + brightened))
    assert [frame.index for frame in frames if frame.cut] == [10]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "empty_moov", "frag_size": "20000"}),
        ("a.mkv", {}),
        ("a.avi", {"codec": "mpeg4"}),
    ],
)
def test_read_video_yields_frames_before_truncation_error(tmp_path, name, options):
    clip = write_video(tmp_path / name, make_noise_frames(40), **options)
    assert len(list(read_video(clip))) == 40
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 6 // 10])
    frames, error = read_until_error(clip)
    assert 10 <= len(frames) < 30
    assert f"{name}: it is" in error and f"truncated: {len(frames)} frames were read" in error


@pytest.mark.parametrize(
    "content",
    [b"", b"text", b"ffconcat version 1.0\nfile other.mp4\n"],
    ids=["empty", "text", "list"],
)
def test_read_video_rejects_non_video_file(tmp_path, content):
    write_video(tmp_path / "other.mp4", [make_gray_frame(9)])
    (tmp_path / "a.avi").write_bytes(content)
    frames, error = read_until_error(tmp_path / "a.avi")
    assert not frames and "a.avi: not a video" in error


def test_read_video_treats_file_name_literally(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", [make_gray_frame(9)]).rename("cam1:100%d.mp4")
    assert len(list(read_video("cam1:100%d.mp4"))) == 1


def test_read_video_stops_thread_on_close(tmp_path):
    with closing(read_video(write_video(tmp_path / "a.mp4", make_noise_frames(30)))) as frames:
        next(frames)
    assert "nearfar-video" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("copy_count", [0, 1])
def test_stalled_stream_times_out_without_leaking_password(tmp_path, copy_count):
    content = write_video(tmp_path / "a.ts", make_noise_frames(60)).read_bytes() * copy_count
    with serve_once(content, stall=True) as host:
        url = f"http://admin:hunter2@{host}/live?token=hunter2"
        frames, error = read_until_error(url, timeout_s=0.5)
    assert len(frames) >= 58 * copy_count
    assert re.search(rf"http://{host}#\w{{4}}: timed out after 0.5 s", error)
    assert "hunter2" not in error + "".join(frame.source for frame in frames)


def test_live_stream_drops_oldest_frames_for_slow_consumer():
    def encode_part(level):
        Image.fromarray(make_gray_frame(level)).save(jpeg := io.BytesIO(), "JPEG")
        head = b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % jpeg.tell()
        return head + jpeg.getvalue() + b"\r\n"

    head = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=x\r\n\r\n"
    with serve_once(b"".join(map(encode_part, range(60))), head=head) as host:
        frames = read_video(f"http://{host}/video", reconnect=False)
        first = next(frames)
        for reader in (
            thread for thread in threading.enumerate() if thread.name == "nearfar-video"
        ):
            reader.join(20)
        rest = list(islice(frames, 15))
    assert [frame.index for frame in rest] == list(range(45, 60))
    assert rest[-1].time_s > first.time_s


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:p@ss@cam:554/1?channel=2", "rtsp://cam:554#"),
        ("rtsp://admin:a/b?c#d@cam/1", "rtsp://***"),
        ("rtsp://admin:12/34@cam/1", "rtsp://***"),
        ("rtsp://admin:a=b@[::1]:554/1", "rtsp://[::1]:554#"),
        ("http://cam:80/v?user=me&pwd=a@b", "http://***"),
        ("rtsp://cam/user=admin_password=abc_channel=1.sdp", "rtsp://cam#"),
        ("http://cam/v?token&pwd=a&b", "http://cam#"),
        ("rtmp://me:pw@host:1935/live/key?sign=a", "rtmp://host:1935#"),
        ("RTMPS://host/app/instance/key", "RTMPS://host#"),
        ("rtmp://host/key/", "rtmp://host#"),
        ("rtmp://host playpath=key", "rtmp://***"),
        ("rtmp://host", "rtmp://host"),
        ("rtmp://host/live/k@ey", "rtmp://host#"),
        ("rtmp://host:1935/live/k@ey", "rtmp://***"),
        ("rtmp://me:pw@host/live/k@ey", "rtmp://***"),
        ("https://host/me@home/a.mp4", "https://host#"),
        ("rtsp://admin:hunter2", "rtsp://***"),
        ("admin:hunter2@cam/v?next=http://a", "admin://***"),
    ],
)
def test_stream_url_redacts_secrets(url, expected):
    assert str(StreamUrl(url)) == repr(StreamUrl(url))
    assert re.sub("(?<=#)[0-9a-f]{4}$", "", str(StreamUrl(url))) == expected


def test_stream_url_tag_depends_on_the_channel_but_not_on_a_password():
    first, second, third = (
        str(StreamUrl(f"rtsp://cam/v?channel={channel}&pwd={password}"))
        for channel, password in ((1, "abc"), (1, "xyz"), (2, "abc"))
    )
    assert first == second != third


@pytest.mark.parametrize("url", ["rtsp://admin:hunter2@cam/live", "rtmp://cam/live/hunter2"])
def test_url_passed_as_path_is_redacted_in_traceback(url):
    assert "hunter2" not in read_until_error(Path(url))[1]


def test_read_video_detects_truncated_flv_from_duration(tmp_path):
    path = write_video(tmp_path / "a.flv", make_noise_frames(30))
    assert len(list(read_video(path))) == 30
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames, error = read_until_error(path)
    assert f"truncated: {len(frames)} frames" in error


def test_mp4_writer_preserves_times_and_colors_in_browser_format(tmp_path):
    path, color = tmp_path / "out.mp4", (255, 107, 90)
    with Mp4Writer(path) as writer:
        for time_s, size in ((0, (65, 49)), (0.04, (65, 49)), (0.5, (130, 98))):
            writer.write_frame(Image.new("RGB", size, color), time_s)
    times, images = zip(*decode_video(path), strict=True)
    assert times == (0, 0.04, 0.5) and np.abs(np.array(images) - color).max() <= 4
    assert all(
        np.abs(frame.rgb - np.array(color)).max() <= 4 for frame in read_video(path, pixels=600)
    )
    with av.open(path) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 66, 50)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    assert list(tmp_path.iterdir()) == [path]
