"""The recipe keys that all detectors share. docs/train.md explains each."""

from typing import Annotated, Self, TypeVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from nearfar.core.config import Settings
from nearfar.training.augment import ColorJitterConfig
from nearfar.training.context import TrainingContext
from nearfar.training.mosaic import MosaicConfig
from nearfar.training.schedule import Schedule
from nearfar.training.source_dataset import SourceConfig

Config = TypeVar("Config", bound=Settings)
PixelCount = Annotated[PositiveInt, Field(ge=128 * 128)]
_STAGE_SOURCE_KEYS = {"share", "scale", "balanced", "paste"}


class StageOverrides(Settings):
    """Keys that change from `start_fraction` of the steps. All others keep their last value."""

    start_fraction: float = Field(gt=0, lt=1)
    layout: MosaicConfig = MosaicConfig()
    appearance: ColorJitterConfig = ColorJitterConfig()
    sources: dict[str, SourceConfig] = {}  # noqa: RUF012

    @model_validator(mode="after")
    def _validate_source_keys(self) -> Self:
        for name, source in self.sources.items():
            if fixed := source.model_fields_set - _STAGE_SOURCE_KEYS:
                raise ValueError(f"sources.{name}.{min(fixed)} cannot change between stages")
        return self


class ExportConfig(Settings):
    """A recipe's `finish`: how trained weights become a model. It may change after training."""

    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    """By default, the best one on the held-out images."""
    f_beta: PositiveFloat = 1
    """The beta of the F-score that the threshold maximizes. Below 1, precision counts more."""


class DetectionRecipe(Settings):
    classes: tuple[str, ...] = ()
    """By default, every class of the data."""
    context: TrainingContext = TrainingContext()
    pixels: PixelCount = 768 * 576
    """The area that an image is scaled to when the model predicts."""
    sources: dict[str, SourceConfig] = {}  # noqa: RUF012
    """By a dataset's name, or by format for all datasets that have no entry of their own."""
    split: str = "train"
    holdout: Annotated[float, Field(ge=0, lt=0.5)] = 0.05
    layout: MosaicConfig = MosaicConfig()
    appearance: ColorJitterConfig = ColorJitterConfig()
    schedule: Schedule
    stages: tuple[StageOverrides, ...] = ()
    cache_gb: NonNegativeFloat = 6
    """The memory for decoded images, over all datasets."""
    finish: ExportConfig = ExportConfig()

    @model_validator(mode="after")
    def _validate_stage_order(self) -> Self:
        starts = [stage.start_fraction for stage in self.stages]
        if starts != sorted(set(starts)):
            raise ValueError(f"stages: start_fraction must increase, got {starts}")
        return self

    @property
    def enlargement_ratio(self) -> float | None:
        return self.context.local.enlarge if self.context.local else None


def apply_overrides(base: Config, overrides: Config) -> Config:
    """Return `base` with the fields that were set explicitly in `overrides`."""
    return base.model_copy(
        update={key: getattr(overrides, key) for key in overrides.model_fields_set}
    )
