"""The interface that `evaluate` loops over."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from nearfar.core.annotations import Annotations
from nearfar.core.pair_matching import MatchResult, PairMatcher
from nearfar.core.scene import Scene
from nearfar.formats.media.images import Frame


@dataclass(frozen=True)
class Sample:
    """One image's annotations, with the fields of its `Prediction`."""

    annotations: Annotations
    candidates: Scene
    reported: Scene
    matcher: PairMatcher = field(default_factory=PairMatcher)
    frame: Frame | None = None
    image_index: int = 0

    @property
    def has_order(self) -> bool:
        return self.annotations.scene.depth_m is not None or self.annotations.pairs is not None

    @cached_property
    def matches(self) -> MatchResult:
        return self.matcher(self.annotations, self.reported)


class Evaluator(Protocol):
    def add_sample(self, sample: Sample) -> None:
        """Accumulate one image."""

    def compute_metrics(self) -> dict[str, Any]:
        """Return this evaluator's top-level entries of `Evaluation.figures`."""
