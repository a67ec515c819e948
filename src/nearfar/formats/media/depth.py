"""Depth maps from arrays, NPY and NPZ files, and 16-bit PNG files."""

import math
import zlib
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearfar.core.errors import InputError, UsageError
from nearfar.formats.file_discovery import list_files
from nearfar.formats.image_index import get_stem
from nearfar.formats.media.exif import DECODER_ERRORS
from nearfar.formats.media.images import Frame, read_values
from nearfar.formats.media.pillow_limits import MAX_PIXELS

_SUFFIXES = (".npy", ".npz", ".png")
# What tools append to the image's stem, by precedence: Depth Anything gives the plain stem to a
# visualization. A suffix that states the other kind of map does not match.
_METRIC_STEM_SUFFIXES = ("_raw_depth_meter", "", "_depth")
_INVERSE_STEM_SUFFIXES = ("", "_disp", "_depth")
_KINDS = ("metres", "inverse")


@dataclass(frozen=True, eq=False)
class DepthMap:
    """An (H, W) depth map, with its values as stored."""

    values: NDArray[Any]
    inverse: bool = False
    """Whether larger is nearer. Such a map orders objects, but is not metric."""
    scale: float = 1.0

    def get_distances(self, rows: slice, columns: slice) -> NDArray[np.float32]:
        """Return a crop in which larger is farther, and invalid values (<= 0, inf) are NaN."""
        stored = self.values[rows, columns]
        values = stored.astype(np.float32)
        is_invalid = ~(np.isfinite(values) & (values > np.finfo(np.float32).tiny))
        if stored.dtype == np.uint16 and not self.inverse:
            is_invalid |= stored == 0xFFFF  # Sensors write it for "out of range".
        values[is_invalid] = np.nan
        return np.reciprocal(values) if self.inverse else values / np.float32(self.scale)


@dataclass(frozen=True)
class DepthReader:
    """Reads depth maps of an explicit kind: a wrong guess would misscale or reverse the order."""

    kind: str | None
    scale: float | None = None
    """The stored value of one metre."""

    def __post_init__(self) -> None:
        if self.kind not in (*_KINDS, "meters"):
            raise UsageError(
                "say what the depth maps hold, with `depth_kind`: "
                "metres, or inverse if larger is nearer"
            )
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise UsageError(f"the depth scale must be a positive number, not {self.scale}")

    def read_map(self, source: ArrayLike | str | PathLike[str]) -> DepthMap:
        if isinstance(source, str | PathLike):
            name, values = str(source), _read_file(Path(source))
        else:
            name, values = "the depth map", np.ma.filled(source, 0)
        if values.ndim != 2:
            values = values.squeeze()
        if values.ndim != 2 or values.dtype.kind not in "uif":
            raise InputError(
                f"{name} must hold one number per pixel, not {values.dtype} in shape {values.shape}"
            )
        if self.kind != "inverse" and self.scale is None and values.dtype.kind != "f":
            raise UsageError(
                f"{name} holds integers: pass the value of one metre with `depth_scale`, "
                "such as 1000 for millimetres or 256 for KITTI"
            )
        return DepthMap(values, self.kind == "inverse", self.scale or 1.0)


class DepthFiles:
    """A directory of depth maps named like their images, or a single map for a single image.

    A video's maps are named `NAME_FRAME`, where the frame index may have leading zeros.
    """

    def __init__(self, path: Path, reader: DepthReader):
        self._path, self._reader = path, reader
        if not path.exists():
            raise UsageError(f"{path}: no such depth map or directory")
        self.files = [path] if path.is_file() else list_files(path, _SUFFIXES)
        self._by_stem: dict[str, list[Path]] = {}
        self._by_frame: dict[tuple[str, int], list[Path]] = {}
        self._owners: dict[Path, tuple[str | None, int | None]] = {}
        for suffix in _INVERSE_STEM_SUFFIXES if reader.kind == "inverse" else _METRIC_STEM_SUFFIXES:
            preferred_stems = set(self._by_stem)
            for file in self.files:
                stem = file.stem.removesuffix(suffix)
                if file.stem.endswith(suffix) and stem not in preferred_stems:
                    self._by_stem.setdefault(stem, []).append(file)
        for stem, files in self._by_stem.items():
            video, _, digits = stem.rpartition("_")
            if digits.isdecimal():
                self._by_frame.setdefault((video, int(digits)), []).extend(files)

    def __call__(self, frame: Frame) -> DepthMap:
        if frame.source is None and self._path.is_dir():
            raise UsageError(
                "an array has no name to find its depth map by: "
                "pass the map itself to nearfar.order, with the scene"
            )
        return self.read_map(frame.source)

    def read_map(self, source: str | None, frame_index: int | None = None) -> DepthMap:
        try:
            return self._reader.read_map(self._find_file(source, frame_index))
        except InputError as error:
            raise InputError(f"{source or 'the scene'}: {error}") from None

    def _find_file(self, source: str | None, frame_index: int | None) -> Path:
        name = get_stem(source or "")
        files = self.files if self._path.is_file() else self._by_stem.get(name, [])
        if frame_index is not None and not files:
            video = Path(name).stem
            name, files = f"{video}_{frame_index}", self._by_frame.get((video, frame_index), [])
        if not files:
            raise InputError(f"{self._path} has no depth map {name}.npy or {name}.png")
        if len(files) > 1:
            raise InputError(f"both {files[0]} and {files[1].name} could be its depth map")
        owner = self._owners.setdefault(files[0], (source, frame_index))
        if owner != (source, frame_index):
            raise InputError(
                f"{files[0]} was the depth map of {owner[0]}: each image needs its own"
            )
        return files[0]


def _read_file(path: Path) -> NDArray[Any]:
    if path.suffix.lower() == ".npz":
        return _read_archive(path)
    if path.suffix.lower() != ".npy":
        if (values := read_values(path)).dtype.itemsize == 1:
            raise InputError(
                f"{path} is not a 16-bit grayscale PNG: an 8-bit visualization has lost the depths"
            )
        return values.astype(np.uint16, copy=False)
    try:
        # Memory-mapped, so that only the pixels near boxes are read. This also rejects pickles.
        values = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (OSError, ValueError, SyntaxError, TokenError) as error:
        cause = getattr(error, "strerror", None) or f"not an NPY of numbers ({error})"
        raise InputError(f"{path}: {cause}") from None
    if values.size > MAX_PIXELS:
        raise InputError(f"{path} has more than the limit of {MAX_PIXELS // 10**6} megapixels")
    return values


def _read_archive(path: Path) -> NDArray[Any]:
    """Return the array `depth` of an NPZ file, as Depth Pro writes it."""
    try:
        with ZipFile(path) as archive, archive.open("depth.npy") as file:
            if archive.getinfo("depth.npy").file_size <= MAX_PIXELS * np.float32().itemsize:
                return np.lib.format.read_array(file, allow_pickle=False)
    except (*DECODER_ERRORS, BadZipFile, TokenError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"not an NPZ with an array 'depth' ({error})"
        raise InputError(f"{path}: {cause}") from None
    raise InputError(f"{path} has more than the limit of {MAX_PIXELS // 10**6} megapixels")
