"""nearfar detects the objects in an image and orders them by depth."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nearfar.core import notebook

if TYPE_CHECKING:
    from nearfar.core.errors import InputError, NearfarError, UsageError
    from nearfar.core.relations import Tolerance, Triplet
    from nearfar.core.scene import Scene, SceneObject
    from nearfar.display.draw import draw
    from nearfar.formats.detections.interop import to_supervision
    from nearfar.formats.media.video import read_video
    from nearfar.pipeline.api import load_context, order
    from nearfar.pipeline.factory import load
    from nearfar.tracking.tracker import Tracker, track

# Each name is imported on first use, so that the command starts without NumPy.
_MODULES = {
    "InputError": "core.errors",
    "NearfarError": "core.errors",
    "Scene": "core.scene",
    "SceneObject": "core.scene",
    "Tolerance": "core.relations",
    "Tracker": "tracking.tracker",
    "Triplet": "core.relations",
    "UsageError": "core.errors",
    "draw": "display.draw",
    "load": "pipeline.factory",
    "load_context": "pipeline.api",
    "order": "pipeline.api",
    "read_video": "formats.media.video",
    "to_supervision": "formats.detections.interop",
    "track": "tracking.tracker",
}
__all__ = [
    "InputError",
    "NearfarError",
    "Scene",
    "SceneObject",
    "Tolerance",
    "Tracker",
    "Triplet",
    "UsageError",
    "draw",
    "load",
    "load_context",
    "order",
    "read_video",
    "to_supervision",
    "track",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nearfar' has no attribute {name!r}")
    return getattr(import_module(f"nearfar.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def _render_scene(scene: "Scene") -> dict[str, str]:
    from nearfar.display.report.notebook import build_mime_bundle

    return build_mime_bundle(scene)


notebook.scene_renderer = _render_scene
