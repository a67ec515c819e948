"""The hook through which a notebook renders a `Scene`.

Drawing is a higher layer than `Scene`, so the package's `__init__` registers the renderer here.
"""

from collections.abc import Callable
from typing import Any

scene_renderer: Callable[[Any], dict[str, str]]
"""Maps a `Scene` to a MIME bundle."""
