"""The source of each image's depth map: stored files or a depth model."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nearfar.backends.hub.depth import DepthModel
from nearfar.core.errors import InputError, UsageError
from nearfar.core.scene import Scene
from nearfar.formats.file_discovery import map_images_by_stem
from nearfar.formats.image_index import get_stem
from nearfar.formats.media.depth import DepthFiles, DepthMap, DepthReader
from nearfar.formats.media.images import Frame, read_frame
from nearfar.ordering.depth_maps import find_method


class DepthSource(NamedTuple):
    load_map: Callable[[Scene, Frame | None], DepthMap]
    """The frame is None for stored detections."""
    method: str | None
    """How a box is measured in the map."""
    masks: Mapping[Any, NDArray[Any]] | None = None
    """The instance masks of a single scene, by object id."""


def load_depth_source(
    *,
    depth_maps: str | Path | None = None,
    depth_model: str | Path | None = None,
    depth_kind: str | None = None,
    depth_scale: float | None = None,
    depth_method: str | None = None,
    images: Path | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> DepthSource | None:
    """Return the source that the arguments of `nearfar.load` name, if any.

    A depth model reads a stored scene's image from the directory `images`, or from its `source`.
    """
    if depth_method is not None:
        find_method(depth_method)
    if depth_maps is not None and depth_model is not None:
        raise UsageError("pass `depth_maps` or `depth_model`, not both")
    if depth_maps is not None:
        files = DepthFiles(Path(depth_maps), DepthReader(depth_kind, depth_scale))
        return DepthSource(partial(_read_stored_map, files), depth_method)
    if depth_scale is not None:
        raise UsageError(f"`depth_scale={depth_scale}` applies to stored maps: pass `depth_maps`")
    if depth_model is not None:
        model = DepthModel(depth_model, depth_kind, device=device, threads=threads)
        image_paths = map_images_by_stem(images) if images else None
        return DepthSource(partial(_predict_map, model, image_paths), depth_method)
    if depth_kind or depth_method:
        raise UsageError("`depth_kind` and `depth_method` need `depth_maps` or `depth_model`")
    return None


def _read_stored_map(files: DepthFiles, scene: Scene, frame: Frame | None) -> DepthMap:
    return (
        files(frame) if frame and scene.frame is None else files.read_map(scene.source, scene.frame)
    )


def _predict_map(
    model: DepthModel, image_paths: dict[str, Path] | None, scene: Scene, frame: Frame | None
) -> DepthMap:
    if frame is None:
        name = scene.source or "the scene"
        path = Path(name) if image_paths is None else image_paths.get(get_stem(name))
        if path is None or not path.is_file():
            raise InputError(
                f"{name}: a depth model needs the image: pass its directory as `images`"
            )
        frame = read_frame(path)
    return model(frame)
