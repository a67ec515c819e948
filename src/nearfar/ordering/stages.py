"""The order stage of the pipeline, with one implementation per source of depth."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nearfar.core.annotations import TRUE_SAME_DEPTH
from nearfar.core.errors import InputError, UsageError, capture_input_error
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.formats.media.images import Frame
from nearfar.ordering.depth_maps import order_by_map
from nearfar.ordering.depth_sources import DepthSource
from nearfar.ordering.orderer import Orderer, load_orderer


class OrderStage(ABC):
    @abstractmethod
    def order_scene(self, scene: Scene, frame: Frame | None) -> Scene:
        """Return `scene` sorted nearest first. `frame` is None for stored detections."""

    def order_scenes(self, scenes: Sequence[Scene]) -> list[Scene | InputError]:
        """Order stored scenes. One that fails is replaced by its error."""
        return [capture_input_error(self.order_scene, scene, None) for scene in scenes]


@dataclass(frozen=True)
class DetectorOrder(OrderStage):
    """Keeps the order that the detector predicted."""

    default: Tolerance
    requested: str | Tolerance | None

    def order_scene(self, scene: Scene, frame: Frame | None) -> Scene:
        tolerance = self.default.resolve_for_focal(self.requested, scene.focal_px)
        return replace(scene, same_depth=tolerance)


@dataclass(frozen=True)
class StoredOrder(OrderStage):
    """Keeps a scene's order. If one `is_required`, falls back to `depth_m`, then to the orderer."""

    is_required: bool

    def order_scene(self, scene: Scene, frame: Frame | None) -> Scene:
        if scene.order is not None or not self.is_required:
            return scene
        if scene.depth_m is not None and (scene.depth_m > 0).all():
            return scene.ordered(scene.depth_m, TRUE_SAME_DEPTH, depth_m=scene.depth_m)
        return load_orderer().order(scene)


@dataclass(frozen=True)
class BoxOrder(OrderStage):
    """Orders by perspective, from the boxes and labels alone."""

    orderer: Orderer
    same_depth: str | Tolerance | None = None
    camera_height_m: float | None = None
    sizes: Mapping[str, float] | None = None
    default: Tolerance | None = None
    """The default tolerance, in place of the orderer's."""

    def order_scene(self, scene: Scene, frame: Frame | None = None) -> Scene:
        (result,) = self.order_scenes([scene])
        if isinstance(result, InputError):
            raise result
        return result

    def order_scenes(self, scenes: Sequence[Scene]) -> list[Scene | InputError]:
        results = self.orderer.order_all(
            scenes,
            camera_height_m=self.camera_height_m,
            sizes=self.sizes,
            same_depth=self.same_depth,
        )
        if self.default is None:
            return results
        resolve = partial(self.default.resolve_for_focal, self.same_depth)
        return [
            item
            if isinstance(item, InputError)
            else replace(item, same_depth=resolve(item.focal_px))
            for item in results
        ]


@dataclass(frozen=True)
class DepthMapOrder(OrderStage):
    """Orders by a depth map. `fallback` places the objects that lie entirely in holes."""

    source: DepthSource
    fallback: BoxOrder
    same_depth: Tolerance

    def __post_init__(self) -> None:
        if (height := self.fallback.camera_height_m) is not None:
            raise UsageError(
                f"`camera_height_m={height}` cannot be combined with a depth map: pass only one"
            )

    def order_scene(self, scene: Scene, frame: Frame | None) -> Scene:
        depth_map = self.source.load_map(scene, frame)
        try:
            return order_by_map(
                scene,
                depth_map,
                fallback_order=self.fallback.order_scene,
                method=self.source.method or "robust",
                same_depth=self.same_depth,
                masks=self.source.masks,
            )
        except InputError as error:
            raise InputError(f"{scene.source or 'the scene'}: {error}") from None
