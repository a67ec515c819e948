"""Ground truth annotations, as every dataset reader returns them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nearfar.core.boxes import FloatArray
from nearfar.core.relations import Tolerance, compute_relations
from nearfar.core.scene import Scene

# With this tolerance, KITTI's labels reproduce the paper's class frequencies.
TRUE_SAME_DEPTH = Tolerance(2.5, "m")
ANY_CLASS = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class Annotations:
    """One image's annotated objects, in file order."""

    scene: Scene
    """Never ordered. It has `depth_m` and `focal_px` where the dataset does."""
    image: Path | None = None
    """None if the image was not found. Evaluating stored predictions does not need it."""
    file: Path | None = None
    """The file that these labels are from."""
    image_id: int | str | None = None
    group: str | None = None
    """Images of one group, such as a drive, are too correlated to go into different splits."""
    ignored: Scene | None = None
    """Regions that are neither object nor background, for one label or for `ANY_CLASS`."""
    areas: FloatArray | None = None
    """Each object's area, where the dataset states one that is not its box's."""
    visibility: FloatArray | None = None
    """The fraction of each object's box that is not occluded."""
    pairs: NDArray[np.int64] | None = None
    """(P, 3) annotated relations: the subject's index, the object's index, and the `Relation`."""
    has_size: bool = True
    """False if neither the file nor an image gives the size, so the scene's is a placeholder."""
    min_height_px: float = 0
    """Shorter objects are not reliably annotated, so they never count as false positives."""

    def get_true_pairs(self, tolerance: Tolerance = TRUE_SAME_DEPTH) -> NDArray[np.int64]:
        """Return every known relation in the layout of `pairs`: annotated, then from depth."""
        annotated = np.zeros((0, 3), dtype=np.int64) if self.pairs is None else self.pairs
        if (depth := self.scene.depth_m) is None:
            return annotated
        has_depths = np.outer(depth > 0, depth > 0)
        has_depths[annotated[:, 0], annotated[:, 1]] = has_depths[
            annotated[:, 1], annotated[:, 0]
        ] = False
        subjects, others = np.nonzero(np.triu(has_depths, 1))
        relation = compute_relations(depth[subjects], depth[others], tolerance)
        return np.vstack([annotated, np.column_stack([subjects, others, relation])])


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """One split of an annotated dataset."""

    path: Path
    format: str
    images: Sequence[Annotations]
    classes: tuple[str, ...]
    """The exhaustively annotated classes."""
    class_ids: Mapping[int | str, str] = field(default_factory=dict)
    """The file's own id for each class, where it has ids."""
    ignored_classes: frozenset[str] | None = None
    """The classes that occur without annotations, if the dataset is known to have no others."""

    @property
    def is_normalized(self) -> bool:
        """Whether its files hold normalized coordinates, so that boxes depend on the image size."""
        return self.format in ("yolo", "vrd", "label_studio")

    def is_ignored_class(self, label: str) -> bool:
        """Return whether an unmatched detection of class `label` is ignored."""
        return (
            label not in self.classes
            if self.ignored_classes is None
            else label in self.ignored_classes
        )
