"""Local context (GMC's LCR): a small object is also learned with a margin of its surroundings."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from nearfar.core import boxes as geometry
from nearfar.core.boxes import FloatArray
from nearfar.core.config import Names, Settings
from nearfar.core.errors import UsageError, suggest_name
from nearfar.core.scene import Scene

_COCO_AREA = 32 * 32
_SOD_AREA_FRACTION = 0.0058


class LocalContext(Settings):
    """The `local` section of a context config.

    >>> LocalContext(enlarge=0.2).enlarge_boxes(np.array([[10.0, 10, 20, 30]])).tolist()
    [[9.0, 8.0, 21.0, 32.0]]
    """

    standard: Literal["sod", "coco"] = "sod"
    """The definition of small: under 0.58% of the image, or under 32×32 pixels."""
    enlarge: float = Field(0.15, gt=0, le=1)
    """The fraction by which a small box's width and height grow: the paper's α or β."""
    classes: Names = ()
    """The classes whose small boxes grow. By default, all."""

    def map_names(self, members: Callable[[str], Iterable[str]]) -> Self:
        """Return a copy in which each name is replaced by its `members`."""
        classes = tuple(member for name in self.classes for member in members(name))
        return self.model_copy(update={"classes": classes})

    def check_classes(
        self, members: Callable[[str], Iterable[str]], classes: Sequence[str], origin: str
    ) -> None:
        """Require a member of each name in `classes`. A preset lists several spellings."""
        for name in self.classes:
            if set(members(name)).isdisjoint(classes):
                hint = suggest_name(name, classes)
                raise UsageError(f"{origin}: local.classes: unknown class {name!r}{hint}")

    def get_small_area(self, image_area: float) -> float:
        return _SOD_AREA_FRACTION * image_area if self.standard == "sod" else _COCO_AREA

    def applies_to(self, labels: Sequence[str] | NDArray[np.object_]) -> NDArray[np.bool_]:
        return np.array([not self.classes or name in self.classes for name in labels], dtype=bool)

    def is_small(self, scene: Scene) -> NDArray[np.bool_]:
        limit = self.get_small_area(scene.width * scene.height)
        return (geometry.box_areas(scene.boxes) < limit) & self.applies_to(scene.labels)

    def enlarge_boxes(self, boxes: FloatArray) -> FloatArray:
        """Return `boxes` enlarged about their centers, without clipping."""
        centers = np.tile(geometry.box_centers(boxes), 2)
        return centers + (boxes - centers) * (1 + self.enlarge)
