"""GMC's semantic context fusion (SCF): its settings, and the label co-occurrence graph."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from nearfar.context.priors import count_cooccurrences
from nearfar.core.boxes import FloatArray
from nearfar.core.config import Names, Settings
from nearfar.core.scene import Scene


class SemanticFusion(Settings):
    """The `semantic` section of a context config."""

    classes: Names = ()
    """Annotated classes that join the graph in addition to the detector's own, such as road."""
    graph: Literal["binary", "conditional"] = "binary"
    """The paper's relation descriptor. `binary` joins class i to j where P(j given i) reaches
    `threshold`; `conditional` weighs every edge by that probability."""
    threshold: float = Field(0.4, gt=0, le=1)
    neighbours: float = Field(0.25, ge=0)
    """The total weight of a class's neighbors, relative to 1 for the class itself."""
    vectors: str = "glove.6B.300d.txt"
    """A file in GloVe's text format, or a sentence encoder's hub id or directory."""
    words: dict[str, str] = {}  # noqa: RUF012
    """The text to embed for a class whose name is out of vocabulary or misleading."""

    def build_adjacency(self, scenes: Iterable[Scene], classes: Sequence[str]) -> FloatArray:
        """Return the normalized (classes, classes) adjacency. Row i aggregates into class i."""
        edges = compute_cooccurrence(scenes, classes) * (1 - np.eye(len(classes)))
        if self.graph == "binary":
            edges = (edges >= self.threshold).astype(float)
        edges *= self.neighbours / np.maximum(edges.sum(1, keepdims=True), 1e-12)
        edges += np.eye(len(classes))
        scale = edges.sum(1) ** -0.5
        return scale[:, None] * edges * scale


def compute_cooccurrence(scenes: Iterable[Scene], classes: Sequence[str]) -> FloatArray:
    """Return P(j given i) at [i, j]: the fraction of images with class i that contain class j."""
    ids = {name: index for index, name in enumerate(classes)}
    images = ([ids[name] for name in scene.labels if name in ids] for scene in scenes)
    counts = count_cooccurrences((np.array(row, np.intp) for row in images), len(classes))
    return counts / np.maximum(counts.diagonal(), 1)[:, None]
