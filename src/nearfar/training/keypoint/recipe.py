"""The recipe of a keypoint network. docs/train.md explains each key."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, field_validator

from nearfar.backends.networks.keypoint.architecture import KeypointConfig
from nearfar.backends.networks.keypoint.detector import DecodingConfig
from nearfar.core.annotations import TRUE_SAME_DEPTH
from nearfar.core.config import Settings
from nearfar.core.relations import Tolerance
from nearfar.training.detection_recipe import DetectionRecipe, ExportConfig, PixelCount

_PAPER_TOLERANCE = Tolerance(1.5, "")
_PAIR_WEIGHT_WITH_DEPTH = 0.05
FITTED = "fitted"


class LossWeights(Settings):
    classes: NonNegativeFloat = 1.0
    box: NonNegativeFloat = 5.0
    """The vote head's generalized IoU."""
    offset: NonNegativeFloat = 1.0
    size: NonNegativeFloat = 0.1
    pairs: NonNegativeFloat | None = None
    """By default 1; or 0.05 with depth labels, which a stronger pair loss would bias."""
    depth: NonNegativeFloat = 0.3
    spread: NonNegativeFloat = 0.2

    def resolve_weights(self, *, metric: bool) -> dict[str, float]:
        pairs = (_PAIR_WEIGHT_WITH_DEPTH if metric else 1.0) if self.pairs is None else self.pairs
        return self.model_dump() | {"pairs": pairs} | ({} if metric else {"depth": 0, "spread": 0})


class KeypointExportConfig(ExportConfig):
    int8: bool = True
    decoding: DecodingConfig = DecodingConfig()
    ground: dict[str, NonNegativeFloat] = {}  # noqa: RUF012
    """Classes on a common ground plane, with the meters from the nearest foot to the center."""
    same_depth: str | float | None = None
    """By default 2.5m, or the paper's T = 1.5 for a model trained without depth.
    `fitted` is the default too, unless enough held-out pairs show a better one."""

    @field_validator("same_depth")
    @classmethod
    def _validate_tolerance(cls, value: str | float | None) -> str | float | None:
        return value if value in (None, FITTED) else str(Tolerance.parse(str(value)))

    def resolve_tolerance(self, *, metric: bool) -> Tolerance:
        default = TRUE_SAME_DEPTH if metric else _PAPER_TOLERANCE
        is_explicit = self.same_depth not in (None, FITTED)
        return default.resolve_override(str(self.same_depth) if is_explicit else None)


class KeypointRecipe(DetectionRecipe):
    kind: Literal["keypoint"]
    start: str | None = None
    """A model to fine-tune, by name or directory. It sets the defaults of `network`, `pixels`."""
    network: KeypointConfig = KeypointConfig()
    pretrained: bool = True
    pixels: PixelCount = 1248 * 384
    typical_size_m: dict[str, tuple[PositiveFloat, PositiveFloat]] = {}  # noqa: RUF012
    """A class's maximum width and its height: a weak depth label where a source has none."""
    loss: LossWeights = LossWeights()
    finish: KeypointExportConfig = KeypointExportConfig()
