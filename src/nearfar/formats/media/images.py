"""Reading files, PIL images and arrays as upright 8-bit RGB, and writing images."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from inspect import iscoroutinefunction
from io import BufferedReader, BytesIO, TextIOBase
from os import PathLike
from pathlib import Path
from typing import IO, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from nearfar.core.camera import FocalSource
from nearfar.core.errors import InputError
from nearfar.core.outputs import write_output
from nearfar.formats.media import exif
from nearfar.formats.media.pillow_limits import MAX_PIXELS, raise_pillow_limits
from nearfar.formats.media.sources import format_source

_TOO_LARGE_MESSAGE = f"it has more than the limit of {MAX_PIXELS // 10**6} megapixels"
_IN_MEMORY_NAME = "the image data"
# Pillow's other formats are not used for photographs, and one of them runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "AVIF", "WEBP", "TIFF", "JPEG2000")
_ORIENTATION_TRANSFORMS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
# Chroma subsampling would blur thin lines and small text.
_FULL_CHROMA = {"quality": 92, "subsampling": "4:4:4"}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    **dict.fromkeys((".jpg", ".jpeg", ".avif"), _FULL_CHROMA),
    ".webp": {"quality": 92},
    ".png": {"compress_level": 2},
}
_FORMATS_WITH_HEADER_SIZE = ("JPEG", "MPO", "PNG", "BMP", "AVIF", "WEBP", "HEIF")
# Floats with a maximum between 1 and this are standardized or overshoot, not near black.
_MAX_NORMALIZED_VALUE = 4
# Sensors store values of these bit depths in 16-bit files, unscaled.
_BIT_DEPTHS = (8, 10, 12, 14, 16)
_MIN_GRAY_LEVELS = 32


@dataclass(frozen=True, kw_only=True, eq=False)
class Frame:
    """One image's pixels, with its size, source and focal length."""

    rgb: NDArray[np.uint8]
    """(H, W, 3). It may be downscaled: `width` and `height` are those of the original."""
    width: int
    height: int
    source: str | None = None
    focal_px: float | None = None
    focal_source: FocalSource | None = None
    cached_outputs: Any = None
    """Opaque to all but the detector whose `precompute_outputs` set it."""


_Encoded = str | PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
ImageLike = _Encoded | Image.Image | NDArray[Any] | Frame
# The upright RGB image, the original size, and its EXIF tags.
_Decoded = tuple[Image.Image, tuple[int, int], Mapping[int, Any]]


def read_frame(
    source: ImageLike, *, pixels: int | None = None, exif_resized: bool = False
) -> Frame:
    """Return the upright image. A large JPEG is decoded at reduced size, to at least `pixels`.

    A uint8 RGB array is not copied, so `rgb` may be read-only or have any strides.
    `exif_resized` is as in `exif.compute_focal_length`.

    >>> read_frame(np.zeros((20, 40), dtype=np.uint16)).rgb.shape
    (20, 40, 3)
    """
    if isinstance(source, Frame):
        return source
    if is_encoded(source) or isinstance(source, Image.Image):
        decoded, size, tags = _load_image(source, pixels)
        focal_px = exif.compute_focal_length(tags, size, exif_resized=exif_resized)
        return Frame(
            rgb=np.asarray(decoded),
            width=size[0],
            height=size[1],
            source=format_source(source) if isinstance(source, str | PathLike) else None,
            focal_px=focal_px,
            focal_source="exif" if focal_px else None,
        )
    if not hasattr(source, "__array__"):
        raise InputError(
            "expected a path, bytes, a binary file, a PIL image or an array, "
            f"not {type(source).__name__}"
        )
    rgb = _convert_array_to_rgb(np.asarray(source))
    return Frame(rgb=rgb, width=rgb.shape[1], height=rgb.shape[0])


def read_image(source: ImageLike) -> Image.Image:
    """Return the upright image as a new RGB PIL image without metadata."""
    if not (is_encoded(source) or isinstance(source, Image.Image)):
        return Image.fromarray(read_frame(source).rgb)
    image = _load_image(source, None)[0]
    # `_new` shares the pixel buffer: a copy of a 48-megapixel image takes 190 MB.
    image = image.copy() if image is source else image._new(image.im)
    image.info = {}
    return image


def is_encoded(source: object) -> TypeGuard[_Encoded]:
    """Return whether `source` is an image file: its path, its bytes or a file object."""
    is_path_or_bytes = isinstance(source, str | PathLike | bytes | bytearray | memoryview)
    return is_path_or_bytes or hasattr(source, "read")


def copy_image(source: ImageLike, *, exif_resized: bool = False) -> ImageLike:
    """Return an input of `read_frame` that stays valid if `source` is reused or closed."""
    if isinstance(source, str | PathLike):
        return source
    if is_encoded(source):
        with _wrap_errors(_IN_MEMORY_NAME):
            return _read_bytes(source)
    frame = read_frame(source, exif_resized=exif_resized)
    return replace(frame, rgb=frame.rgb.copy())


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the upright width and height, without decoding where the format allows."""
    with _open_image(path) as image:
        if image.format not in _FORMATS_WITH_HEADER_SIZE:
            return _decode_image(image, None)[1]
        swaps_axes = exif.read_orientation(image, may_decode=False) in _TRANSPOSED_ORIENTATIONS
        return (image.height, image.width) if swaps_axes else image.size


def read_values(path: Path) -> NDArray[Any]:
    """Return the raw values of a PNG, such as depths or class ids, without color conversion."""
    with _open_image(path) as image:
        if image.format != "PNG":
            raise InputError(f"it is a {image.format}, and must be a PNG")
        return np.asarray(image)


def write_image(image: Image.Image, path: Path, *, overwrite: bool = False) -> None:
    """Save the image with `write_output`, in the format of the path's suffix."""
    try:
        with write_output(path, overwrite=overwrite) as temporary_path:
            image.save(temporary_path, **_SAVE_OPTIONS.get(path.suffix.lower(), {}))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be written: {cause}") from None


def _load_image(source: _Encoded | Image.Image, pixels: int | None) -> _Decoded:
    if isinstance(source, Image.Image):
        with _wrap_errors(getattr(source, "filename", None) or "the PIL image"):
            return _decode_image(source, None)
    with _open_image(source) as image:
        return _decode_image(image, pixels)


@contextmanager
def _open_image(source: _Encoded) -> Iterator[Image.Image]:
    path = source if isinstance(source, str | PathLike) else None
    with (
        _wrap_errors(_IN_MEMORY_NAME if path is None else format_source(path)),
        BufferedReader(BytesIO(_read_bytes(source))) if path is None else open(path, "rb") as file,  # noqa: PTH123
        raise_pillow_limits(),
    ):
        image = _parse_header(file)
        _check_size(*image.size)
        yield image


def _read_bytes(source: Any) -> bytes:
    """Return a buffer's bytes, or a file object's: from its start if it can seek, as in Pillow."""
    if hasattr(source, "read"):
        if isinstance(source, TextIOBase) or iscoroutinefunction(source.read):
            raise InputError(f"{type(source).__name__} is not a binary file: pass its bytes")
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)
        source = source.read()
    return bytes(source)


@contextmanager
def _wrap_errors(source: str) -> Iterator[None]:
    """Convert any decoder exception to an InputError that names `source`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except Image.DecompressionBombError:
        raise InputError(f"{source}: {_TOO_LARGE_MESSAGE}") from None
    except exif.DECODER_ERRORS as error:
        cause = getattr(error, "strerror", None) or f"corrupt image: {str(error).strip()}"
        raise InputError(f"{source}: {cause}") from None


def _parse_header(file: "BufferedReader[Any]") -> Image.Image:
    if not file.peek(1):
        raise InputError("the file is empty")
    Image.preinit()
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=_FORMATS)
    import pillow_heif

    pillow_heif.register_heif_opener()
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=["HEIF"])
    raise InputError("not an image (JPEG, PNG, HEIC, AVIF, WebP, TIFF...), or a corrupt one")


def _decode_image(image: Image.Image, pixels: int | None) -> _Decoded:
    width, height = image.size
    _check_size(width, height)
    if pixels and pixels < width * height:
        scale = math.sqrt(pixels / (width * height))
        image.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
    is_reduced = image.size != (width, height)
    is_16_bit_color = any("RGB;16" in str(tile.args) for tile in getattr(image, "tile", ()))
    with raise_pillow_limits():
        image.load()
    # Pillow keeps only the high byte, so the values of a 10- or 12-bit sensor cannot be rescaled.
    if is_16_bit_color and 0 < (high := int(np.max(image.getextrema()))) < _MIN_GRAY_LEVELS:
        raise InputError(f"16-bit color values under {(high + 1) << 8}: rescale them to 0 to 255")
    if not is_reduced:
        width, height = image.size
    # Read after loading: the TIFF and HEIC decoders apply the orientation, and drop the tag.
    orientation, tags = exif.read_orientation(image), exif.read_camera_tags(image)
    image = _convert_image_to_rgb(image)
    if orientation in _ORIENTATION_TRANSFORMS:
        image = image.transpose(_ORIENTATION_TRANSFORMS[orientation])
        if orientation in _TRANSPOSED_ORIENTATIONS:
            width, height = height, width
    return image, (width, height), tags


def _convert_image_to_rgb(image: Image.Image) -> Image.Image:
    # Pillow would clip high-bit-depth grayscale at 255 instead of scaling it.
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        is_16_bit = image.mode == "I" and image.format == "PPM"
        gray = np.asarray(image, dtype=np.uint16 if is_16_bit else None)
        return Image.fromarray(_convert_to_uint8(gray)).convert("RGB")
    if image.has_transparency_data:
        rgba, background = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        background.paste(rgba, mask=rgba)
        return background
    return image if image.mode == "RGB" else image.convert("RGB")


def _check_size(width: int, height: int) -> None:
    if not width * height:
        raise InputError(f"the image is empty: {width}×{height} pixels")
    if width * height > MAX_PIXELS:
        raise InputError(f"the image is {width}×{height}: {_TOO_LARGE_MESSAGE}")


def _convert_array_to_rgb(array: NDArray[Any]) -> NDArray[np.uint8]:
    shape = array.shape
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and shape[0] in (1, 3, 4) and shape[2] > 4:
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        raise InputError(
            f"an array of shape {shape} is not one image: pass (height, width) for grayscale, "
            "or (height, width, 3) for RGB"
        )
    _check_size(array.shape[1], array.shape[0])
    array = _convert_to_uint8(array)
    if array.shape[2] == 1:
        return array.repeat(3, axis=2)
    if array.shape[2] == 4:
        return np.asarray(_convert_image_to_rgb(Image.fromarray(array)))
    return array


def _convert_to_uint8(array: NDArray[Any]) -> NDArray[np.uint8]:
    kind = array.dtype.kind
    if array.dtype == np.uint8:
        return array
    if kind == "u" and array.dtype.itemsize == 2:
        return _reduce_bit_depth(array)
    if kind not in "buif":
        raise InputError(f"an array of {array.dtype} is not an image")
    low, high = float(array.min()), float(array.max())
    if kind in "bf" and 0 <= low <= high <= 1:
        return np.rint(array * np.float32(255)).astype(np.uint8)
    if 0 <= low <= high <= 255 and (kind != "f" or high > _MAX_NORMALIZED_VALUE):
        return np.rint(array).astype(np.uint8)
    raise InputError(
        f"{array.dtype} values from {low:g} to {high:g} are not pixel values: "
        "pass 0 to 255, floats from 0 to 1, or uint16"
    )


def _reduce_bit_depth(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the 8 high bits of the smallest of `_BIT_DEPTHS` that holds the uint16 values."""
    low, high = int(array.min()), int(array.max())
    shift = next(bit_depth for bit_depth in _BIT_DEPTHS if high < 1 << bit_depth) - 8
    if (high - low) >> shift < _MIN_GRAY_LEVELS <= high - low:
        raise InputError(
            f"16-bit values from {low} to {high} leave under {_MIN_GRAY_LEVELS} gray levels in "
            "8 bits: rescale them to 0 to 255"
        )
    return (array >> shift).astype(np.uint8)
