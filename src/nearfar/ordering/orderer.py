"""Depth ordering from boxes and labels alone."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from nearfar.backends import model_directory
from nearfar.core.boxes import FloatArray
from nearfar.core.camera import estimate_focal
from nearfar.core.errors import InputError, UsageError
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.ordering.classes import CLASSES_FILE, MAX_REFERENCE_STD, ClassTable
from nearfar.ordering.features import SceneBatch, compute_features
from nearfar.ordering.network import NumPyOperations, SetNetwork

# `depth_m` is omitted where the standard deviation of the log depth exceeds this.
_MAX_LOG_DEPTH_STD = 0.4
# Large enough to amortize NumPy's call overhead, and small enough to fit the CPU cache.
_OBJECTS_PER_BATCH = 640


class _Options(NamedTuple):
    camera_height_m: float
    sizes: Mapping[str, float] | None
    same_depth: str | Tolerance | None


class OrdererManifest(model_directory.Manifest):
    kind: Literal["orderer"] = "orderer"
    same_depth: str
    metres: bool
    """Whether the model was trained on metric depths, rather than on pair annotations alone."""


class Orderer:
    """Orders the boxes of any detector by depth. Thread-safe. Create one with `load_orderer`.

    Example:
        >>> boxes = [[600, 180, 660, 225], [200, 170, 420, 320]]
        >>> scene = Scene.of(boxes, ["car", "car"], width=1242, height=375)
        >>> load_orderer().order(scene).ids.tolist()
        [1, 0]
    """

    def __init__(self, path: Path):
        manifest = model_directory.read_manifest(path, OrdererManifest)
        self.path = path
        self.same_depth = Tolerance.parse(manifest.same_depth)
        self.is_metric = manifest.metres
        self.table = ClassTable.from_file(model_directory.verify_file(path, manifest, CLASSES_FILE))
        self.weights = load_file(
            model_directory.verify_file(path, manifest, model_directory.WEIGHTS)
        )
        self._network = SetNetwork(self.weights, NumPyOperations())

    def order(
        self,
        scene: Scene,
        *,
        camera_height_m: float | None = None,
        sizes: Mapping[str, float] | None = None,
        same_depth: str | Tolerance | None = None,
    ) -> Scene:
        """Order the objects of one scene by depth.

        Args:
            scene: The boxes, labels and image size, and optionally the focal length.
            camera_height_m: The camera's height above the surface that the objects stand on.
            sizes: The real height in meters of the objects of a label, by label.
            same_depth: The same-depth tolerance, such as `"2.5m"` or `"10%"`. Defaults to the
                model's. Meters need the scene's focal length.

        Returns:
            The scene, nearest object first, with `depth_m` where the focal length and the metric
                scale are known.

        Raises:
            UsageError: An option is invalid.
            InputError: The boxes, image size or focal length give no finite depth.

        Example:
            >>> scene = Scene.of([[600, 180, 660, 225]], ["car"], width=1242, height=375)
            >>> load_orderer().order(scene, same_depth="10%").ranks.tolist()
            [1]
        """
        options = self._validate_options(camera_height_m, sizes, same_depth)
        (ordered,) = self._order_batch([scene], options)
        if isinstance(ordered, InputError):
            raise ordered
        return ordered

    def order_all(
        self,
        scenes: Sequence[Scene],
        *,
        camera_height_m: float | None = None,
        sizes: Mapping[str, float] | None = None,
        same_depth: str | Tolerance | None = None,
    ) -> list[Scene | InputError]:
        """Order many scenes in batches, with the same results as `order` but faster.

        Args:
            scenes: The scenes, which may differ in image size and object count.
            camera_height_m: As in `order`, for every scene.
            sizes: As in `order`.
            same_depth: As in `order`.

        Returns:
            For each scene, the ordered scene or the `InputError` that `order` would raise.

        Raises:
            UsageError: An option is invalid.

        Example:
            >>> scene = Scene.of([[600, 180, 660, 225]], ["car"], width=1242, height=375)
            >>> [len(result) for result in load_orderer().order_all([scene, scene])]
            [1, 1]
        """
        options = self._validate_options(camera_height_m, sizes, same_depth)
        by_count = defaultdict(list)
        for index, scene in enumerate(scenes):
            by_count[len(scene)].append(index)
        results: dict[int, Scene | InputError] = {}
        for count, indices in by_count.items():
            batch_size = max(1, _OBJECTS_PER_BATCH // max(count, 1))
            for start in range(0, len(indices), batch_size):
                chunk = indices[start : start + batch_size]
                ordered = self._order_batch([scenes[index] for index in chunk], options)
                results.update(zip(chunk, ordered, strict=True))
        return [results[index] for index in range(len(scenes))]

    def _validate_options(
        self,
        camera_height_m: float | None,
        sizes: Mapping[str, float] | None,
        same_depth: str | Tolerance | None,
    ) -> _Options:
        tolerance = self.same_depth.resolve_override(same_depth)
        if tolerance.unit == "m" and not self.is_metric:
            raise UsageError(
                f"`same_depth={tolerance}` requires meters, but {self.path} was trained on "
                f"pairs alone: pass a percentage, such as the default {self.same_depth}"
            )
        if camera_height_m is not None and not 0 < camera_height_m < math.inf:
            raise UsageError(f"`camera_height_m={camera_height_m}` must be positive and finite")
        return _Options(camera_height_m or math.nan, sizes, same_depth)

    def _order_batch(self, scenes: list[Scene], options: _Options) -> list[Scene | InputError]:
        """Order scenes of equal object count. Without padding, batching changes no result."""
        resolve_tolerance = partial(self.same_depth.resolve_for_focal, options.same_depth)
        tolerances = [resolve_tolerance(scene.focal_px) for scene in scenes]
        if not len(scenes[0]):
            return [
                scene.ordered([], tolerances[i], order_std=[]) for i, scene in enumerate(scenes)
            ]
        # Floating-point sums depend on the order of their terms, so sort objects canonically.
        sort_orders = [np.lexsort((scene.labels.astype(str), *scene.boxes.T)) for scene in scenes]
        batch = self._collate_scenes(scenes, sort_orders, options)
        with np.errstate(all="ignore"):
            estimate = self._network(compute_features(batch, self.table))
        columns = np.array([np.exp(estimate.log_depth), *estimate[1:3]], dtype=np.float64)
        has_size = self.table.log_size_stds[batch.class_ids] <= MAX_REFERENCE_STD
        has_scale = (has_size | (batch.heights_m > 0)).any(1) | (batch.camera_height_m > 0)
        is_metric = has_scale & batch.focal_known & self.is_metric
        return [
            _apply_estimate(scene, columns[:, i, order.argsort()], is_metric[i], tolerances[i])
            for i, (scene, order) in enumerate(zip(scenes, sort_orders, strict=True))
        ]

    def _collate_scenes(
        self, scenes: list[Scene], sort_orders: list[NDArray[np.intp]], options: _Options
    ) -> SceneBatch:
        items = list(zip(scenes, sort_orders, strict=True))
        labels = [scene.labels[order].tolist() for scene, order in items]
        class_ids, label_ids = np.array([*map(self.table.encode_labels, labels)]).swapaxes(0, 1)
        heights_m = np.full(class_ids.shape, np.nan)
        if options.sizes:
            heights_m[:] = [self.table.resolve_heights(names, options.sizes) for names in labels]
        focals = [scene.focal_px or estimate_focal(scene.width, scene.height) for scene in scenes]
        return SceneBatch(
            boxes=np.array([scene.boxes[order] for scene, order in items]),
            present=np.ones(class_ids.shape, bool),
            class_ids=class_ids,
            label_ids=label_ids,
            heights_m=heights_m,
            size_px=np.array([(scene.width, scene.height) for scene in scenes], float),
            focal_px=np.array(focals),
            focal_known=np.array([scene.focal_px is not None for scene in scenes]),
            camera_height_m=np.full(len(scenes), options.camera_height_m),
        )


def _apply_estimate(
    scene: Scene, columns: FloatArray, is_metric: bool, same_depth: Tolerance
) -> Scene | InputError:
    """Return `scene` ordered by `columns`, rounded to millimeters or 4 significant digits."""
    distance, relative_std, absolute_std = columns
    nearest = distance.min()
    if not 0 < nearest <= distance.max() < math.inf:
        return InputError(
            f"{scene.source or 'the scene'}: no finite depth can be estimated: the boxes, "
            "image size and focal length must be finite and in pixels"
        )
    decimals = max(3, 3 - math.floor(math.log10(nearest)))
    distance, std = distance.round(decimals), (distance * relative_std).round(decimals)
    is_confident = absolute_std <= _MAX_LOG_DEPTH_STD
    depth_m = np.where(is_confident, distance, np.nan) if is_metric and is_confident.any() else None
    return scene.ordered(distance, same_depth, order_std=std, depth_m=depth_m)


def load_orderer(name_or_directory: str | Path = "orderer") -> Orderer:
    """Load an orderer, or return the cached one if its files are unchanged.

    Args:
        name_or_directory: `"orderer"` for the bundled model, or a model directory that `nearfar
            train` wrote.

    Returns:
        The orderer.

    Raises:
        UsageError: There is no such model, it is of another type, or its files are corrupt.

    Example:
        >>> str(load_orderer().same_depth)
        '3%'
    """
    path = model_directory.find_model(name_or_directory)
    if path is None:
        raise UsageError(
            f"no orderer {str(name_or_directory)!r}: "
            f"expected a directory with {model_directory.MANIFEST}"
        )
    manifest = (path / model_directory.MANIFEST).stat()
    return _load_cached(path.absolute(), manifest.st_mtime_ns, manifest.st_ino)


@lru_cache(8)
def _load_cached(path: Path, *_version: int) -> Orderer:
    if (model_type := model_directory.read_model_type(path)) != "orderer":
        raise UsageError(f"{path} holds a model of type {model_type!r}, not an orderer")
    return Orderer(path)
