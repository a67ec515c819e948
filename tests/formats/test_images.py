import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from nearfar import InputError
from nearfar.formats.media.images import read_frame

# Four gray quadrants, so that each of the eight orientations looks different.
UPRIGHT = np.kron([[0, 80], [160, 240]], np.ones((32, 16))).astype(np.uint8)
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.T,
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].T,
    8: np.rot90(UPRIGHT, -1),
}
RGB = np.dstack([UPRIGHT] * 3)


def make_exif(orientation=1, **camera):
    tags = Image.Exif()
    tags[Tag.Orientation] = orientation
    tags.get_ifd(IFD.Exif).update({Tag[name]: value for name, value in camera.items()})
    return tags.tobytes()


def make_png_chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def save_image(path, image, **options):
    pillow_heif.register_heif_opener()
    image.save(path, **options)
    return path


def assert_pixels_close(rgb, expected):
    assert rgb.dtype == np.uint8 and rgb.shape == expected.shape
    assert np.abs(rgb.astype(int) - expected).mean() < 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
@pytest.mark.parametrize("orientation", STORED)
def test_read_frame_applies_every_orientation(tmp_path, orientation, suffix):
    stored = Image.fromarray(STORED[orientation]).convert("RGB")
    path = save_image(tmp_path / f"a.{suffix}", stored, exif=make_exif(orientation))
    with Image.open(path) as opened:
        for frame in (read_frame(path), read_frame(opened), read_frame(opened)):
            assert (frame.width, frame.height) == (32, 64)
            assert_pixels_close(frame.rgb, RGB)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_read_frame_scales_16_bit_grayscale(tmp_path, suffix):
    values_16_bit = np.array([[0, 32896, 65535]], dtype=np.uint16)
    for image in (
        save_image(tmp_path / f"a.{suffix}", Image.fromarray(values_16_bit)),
        values_16_bit.astype(">u2"),
    ):
        assert read_frame(image).rgb.tolist() == [[[0] * 3, [128] * 3, [255] * 3]]


@pytest.mark.parametrize(
    "image",
    [
        UPRIGHT,
        UPRIGHT[..., None],
        np.dstack([RGB, np.full_like(UPRIGHT, 255)]),
        RGB.transpose(2, 0, 1),
        RGB / 255,
        RGB.astype(np.float32),
        RGB.astype(np.int64),
        RGB.astype(np.uint16) * 257,
        *(Image.fromarray(UPRIGHT).convert(mode) for mode in "L LA P RGBA CMYK I F".split()),  # noqa: SIM905
    ],
)
def test_read_frame_converts_all_layouts_and_dtypes(image):
    frame = read_frame(image)
    assert (frame.width, frame.height, frame.source) == (32, 64, None)
    np.testing.assert_array_equal(frame.rgb, RGB, strict=True)


def test_read_frame_does_not_copy_rgb_array():
    assert read_frame(RGB).rgb is RGB


def test_read_frame_converts_cmyk_jpeg(tmp_path):
    path = save_image(tmp_path / "a.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)))
    assert_pixels_close(read_frame(path).rgb, np.full((8, 8, 3), [255, 0, 0]))


def test_read_frame_composites_transparency_on_white(tmp_path):
    rgba = np.array([[[9, 9, 9, 0], [0, 0, 0, 128], [9, 9, 9, 255]]], dtype=np.uint8)
    assert read_frame(rgba).rgb[0, :, 0].tolist() == [255, 127, 9]
    path = save_image(tmp_path / "a.png", Image.new("P", (2, 2), 0), transparency=0)
    assert read_frame(path).rgb.min() == 255


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (RGB[None], r"shape \(1, 64, 32, 3\)"),
        (RGB[:0], "empty"),
        (RGB / 127.5 - 1, "from -1 to"),
        (RGB / 200, "from 0 to 1.2"),
        (RGB.astype(int) * 9, "from 0 to 2160"),
        (RGB * np.nan, "nan"),
        (RGB.astype(str), "not an image"),
        (None, "not NoneType"),
        (b"\xff\xd8", "the image data: not an image"),
        (b"", "empty"),
        (io.StringIO("a.jpg"), "StringIO is not a binary file"),
        (UPRIGHT.astype(np.uint16) + 7000, "from 7000 to 7240 leave under 32 gray levels"),
    ],
)
def test_read_frame_rejects_invalid_input(image, cause):
    with pytest.raises(InputError, match=cause):
        read_frame(image)


def test_read_frame_detects_heic_and_imports_decoder_lazily(tmp_path):
    heic = save_image(tmp_path / "phone.jpg", Image.fromarray(RGB), format="HEIF")
    jpeg = save_image(tmp_path / "plain.jpg", Image.fromarray(RGB))
    script = (
        "import sys; from nearfar.formats.media.images import read_frame\n"
        "for path in sys.argv[1:]: print(read_frame(path).width, 'pillow_heif' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, jpeg, heic], text=True)
    assert output.splitlines() == ["32 False", "32 True"]


PHONE = {"FocalLengthIn35mmFilm": 26, "ExifImageWidth": 4032, "ExifImageHeight": 3024}


# 20 mm on a sensor 22.3 mm wide: 20 / 22.3 × 768 = 688.8 px.
CANON = {"FocalLength": 20.0, "FocalPlaneXResolution": 768 / 22.3 * 25.4}
CANON |= {"FocalPlaneResolutionUnit": 2, "ExifImageWidth": 768, "ExifImageHeight": 576}


def record_size(tags, width, height):
    return tags | {"ExifImageWidth": width, "ExifImageHeight": height}


EXIF_CASES = {
    "phone": ((4032, 3024), make_exif(**PHONE), 3029, 3029),
    "upright": ((4032, 3024), make_exif(6, FocalLengthIn35mmFilm=26), 3029, 3029),
    "resized or cropped": ((1008, 756), make_exif(**PHONE), None, 757.2),
    "resized and rotated": ((302, 403), make_exif(**PHONE), None, 302.9),
    "cropped": ((403, 200), make_exif(**PHONE), None, None),
    "size rewritten": ((300, 200), make_exif(**record_size(PHONE, 300, 200)), None, 216.7),
    "square without size": ((800, 800), make_exif(FocalLengthIn35mmFilm=26), None, 679.9),
    "zoomed": ((4032, 3024), make_exif(**PHONE, DigitalZoomRatio=2.0), None, None),
    "unknown": ((800, 600), make_exif(FocalLengthIn35mmFilm=0), None, None),
    "no sensor size": ((800, 600), make_exif(FocalLength=4.2), None, None),
    "corrupt": ((800, 600), b"Exif\0\0corrupt", None, None),
    "focal plane": ((768, 576), make_exif(**CANON), 688.8, 688.8),
    "focal plane, resized": ((384, 288), make_exif(**CANON), None, 344.4),
    "focal plane, size rewritten": (
        (384, 288),
        make_exif(**record_size(CANON, 384, 288)),
        None,
        None,
    ),
}


@pytest.mark.parametrize("case", EXIF_CASES)
def test_read_frame_computes_focal_length_from_exif(tmp_path, case):
    size, tags, *focal_lengths = EXIF_CASES[case]
    path = save_image(tmp_path / "a.jpg", Image.new("L", size), exif=tags)
    for exif_resized, expected in zip((False, True), focal_lengths, strict=True):
        frame = read_frame(path, pixels=10_000, exif_resized=exif_resized)
        assert frame.focal_px == (expected and pytest.approx(expected, rel=0.002))
        assert frame.focal_source == (expected and "exif")


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14])
def test_read_frame_scales_sensor_values_in_16_bit_file(tmp_path, bit_depth):
    values = UPRIGHT.astype(np.uint16) << bit_depth - 8
    for image in (values, save_image(tmp_path / "a.png", Image.fromarray(values))):
        np.testing.assert_array_equal(read_frame(image).rgb, RGB)


@pytest.mark.parametrize("is_after_pixels", [False, True])
def test_read_frame_accepts_png_with_large_text(tmp_path, is_after_pixels):
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    content = save_image(tmp_path / "a.png", Image.fromarray(RGB)).read_bytes()
    chunk = make_png_chunk(b"zTXt", b"workflow\0\0" + zlib.compress(b"x" * 1_200_000))
    offset = -12 if is_after_pixels else 33
    np.testing.assert_array_equal(read_frame(content[:offset] + chunk + content[offset:]).rgb, RGB)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_read_frame_tolerates_corrupt_exif(tmp_path):
    intact = make_exif(**PHONE)
    for offset in range(6, len(intact)):
        for byte in (b"\0", b"\2", b"\xe5"):
            tags = intact[:offset] + byte + intact[offset + 1 :]
            path = save_image(tmp_path / "a.jpg", Image.new("L", (8, 8), 99), exif=tags)
            assert (read_frame(path).rgb == 99).all()


@pytest.mark.parametrize(
    ("pixels", "shape"), [(5000, (101, 51)), (5200, (201, 101)), (10**6, (801, 401))]
)
def test_read_frame_downscales_jpeg_and_keeps_original_size(tmp_path, pixels, shape):
    path = save_image(tmp_path / "a.jpg", Image.new("RGB", (801, 401)), exif=make_exif(6))
    frame = read_frame(path, pixels=pixels - 100)
    assert (frame.width, frame.height, frame.rgb.shape[:2]) == (401, 801, shape)


@pytest.mark.filterwarnings("error")
def test_read_frame_accepts_200_megapixels_and_restores_pillow_limit(tmp_path):
    limit = Image.MAX_IMAGE_PIXELS
    content = save_image(tmp_path / "a.jpg", Image.new("L", (48, 32))).read_bytes()
    # The decoder fills in the blocks that are missing before the end marker.
    large = content.replace(struct.pack(">BHH", 8, 32, 48), struct.pack(">BHH", 8, 12240, 16320))
    (tmp_path / "a.jpg").write_bytes(large)
    frame = read_frame(tmp_path / "a.jpg", pixels=10**6)
    assert (frame.width, frame.rgb.shape[1]) == (16320, 2040)
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 100_000])
def test_read_frame_rejects_oversized_image_from_header(tmp_path, side):
    content = save_image(tmp_path / "a.png", Image.new("L", (1, 1))).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    checksum = struct.pack(">I", zlib.crc32(header))
    (tmp_path / "a.png").write_bytes(content[:12] + header + checksum + content[33:])
    with pytest.raises(InputError, match=r"a\.png: .*limit of 250 megapixels"):
        read_frame(tmp_path / "a.png")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic", "bmp", "gif"])
@pytest.mark.parametrize("kept_fraction", [0.01, 0.6])
def test_read_frame_reports_truncated_file(tmp_path, suffix, kept_fraction):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    path = save_image(tmp_path / f"cut.{suffix}", Image.fromarray(noise))
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    with pytest.raises(InputError, match=rf"cut\.{suffix}: .*corrupt"):
        read_frame(path)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "empty"), (b"<html>", "not an image"), (None, "No such file")]
)
def test_read_frame_reports_unreadable_file(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.jpg: .*{cause}"):
        read_frame(tmp_path / "a.jpg")


def encode_16_bit_rgb_png(values):
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(make_png_chunk(*chunk) for chunk in chunks)


def test_read_frame_rejects_10_bit_color_in_16_bit_png():
    values = RGB.astype(np.uint16)
    np.testing.assert_array_equal(read_frame(encode_16_bit_rgb_png(values * 257)).rgb, RGB)
    with pytest.raises(InputError, match="16-bit color values under 1024"):
        read_frame(encode_16_bit_rgb_png(values * 4))


def test_read_frame_scales_pgm_by_its_maximum_value():
    content = b"P5 32 64 1023\n" + (UPRIGHT.astype(">u2") * 4).astype(">u2").tobytes()
    assert_pixels_close(read_frame(content).rgb, RGB)


@pytest.mark.parametrize(
    ("tags", "software", "focal_px"),
    [
        ({"FocalPlaneResolutionUnit": 3, "FocalPlaneXResolution": 768 / 2.23}, "Ver.1.00", 688.8),
        ({}, "Adobe Photoshop 25.0 (Windows)", None),
        ({"FocalLengthIn35mmFilm": 16}, "", None),
    ],
    ids=["centimeters", "edited", "contradicting equivalent"],
)
def test_read_frame_checks_focal_plane_tags(tmp_path, tags, software, focal_px):
    exif = Image.Exif()
    exif[Tag.Software] = software
    exif.get_ifd(IFD.Exif).update({Tag[name]: value for name, value in (CANON | tags).items()})
    path = save_image(tmp_path / "a.jpg", Image.new("L", (768, 576)), exif=exif)
    assert read_frame(path).focal_px == focal_px


def test_read_frame_reads_unseekable_stream(tmp_path):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, save_image(tmp_path / "a.png", Image.fromarray(RGB)).read_bytes())
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb") as stream:
        np.testing.assert_array_equal(read_frame(stream).rgb, RGB)
