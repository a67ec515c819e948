"""The optimization settings that every recipe shares."""

import math
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from nearfar.core.config import Settings


class StepDecay(Settings):
    factor: float = Field(gt=0, le=1)
    every: float = Field(gt=0, le=1)
    """A fraction of the steps: 0.2 is every 8 epochs of 40."""


class Phase(Settings):
    steps: PositiveInt = 0
    epochs: PositiveFloat | None = None
    """Instead of `steps`. An epoch has as many samples as there are images."""
    batch: PositiveInt = 16
    """Samples per step, over all processes."""

    @model_validator(mode="after")
    def _validate_length(self) -> Self:
        if bool(self.steps) == bool(self.epochs):
            raise ValueError("give either steps or epochs")
        return self

    def resolve_epochs(self, image_count: int) -> Self:
        steps = math.ceil(self.epochs * image_count / self.batch) if self.epochs else self.steps
        return self.model_copy(update={"steps": steps, "epochs": None})


class Schedule(Phase):
    frozen: Phase | None = None
    """A phase before the main one, in which the backbone is frozen."""
    seed: NonNegativeInt = 0
    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"
    momentum: float = Field(0.9, ge=0, lt=1)
    learning_rate: PositiveFloat = 2e-3
    decay: StepDecay | None = None
    """Instead of the cosine."""
    plateau: StepDecay | None = None
    """Instead of the cosine: a decay after each interval in which the loss did not improve."""
    final_learning_rate: NonNegativeFloat = 1e-5
    warmup: float = Field(0.03, ge=0, lt=1)
    """The fraction of the steps over which the learning rate rises."""
    backbone_rate: NonNegativeFloat = 1.0
    """Scales the learning rate of parameters under a module named `backbone`."""
    weight_decay: NonNegativeFloat = 0.05
    clip_norm: PositiveFloat = 10.0
    average: float = Field(0.999, ge=0, lt=1)
    """The decay of the weights' exponential moving average (EMA); 0 keeps the last weights."""
    precision: Literal["auto", "bf16", "f32"] = "auto"
    """`auto` takes bfloat16 where the device computes it natively."""
    compile: bool = False
    """Whether to run the network through `torch.compile`, which pays in a long run on a GPU."""
    stop_after_steps: PositiveInt | None = None
    """Ends the run early, with a model. Without it, the same run resumes on the full schedule."""
    checkpoint_every_s: NonNegativeFloat = 120
    validate_every_s: NonNegativeFloat = 600

    @model_validator(mode="after")
    def _validate_decay(self) -> Self:
        if self.decay and self.plateau:
            raise ValueError("give decay or plateau, not both")
        return self

    def resolve_epochs(self, image_count: int) -> Self:
        frozen = self.frozen and self.frozen.resolve_epochs(image_count)
        return super().resolve_epochs(image_count).model_copy(update={"frozen": frozen})

    @property
    def frozen_steps(self) -> int:
        return self.frozen.steps if self.frozen else 0

    @property
    def total_steps(self) -> int:
        return self.frozen_steps + self.steps

    @property
    def end_step(self) -> int:
        return min(self.stop_after_steps or self.total_steps, self.total_steps)

    def count_samples_before(self, step: int) -> int:
        frozen_steps = min(step, self.frozen_steps)
        return frozen_steps * (self.frozen or self).batch + (step - frozen_steps) * self.batch

    def count_interval_steps(self, decay: StepDecay) -> int:
        return max(round(decay.every * self.total_steps), 1)

    def compute_learning_rate(self, step: int, plateau_count: int = 0) -> float:
        """Linear warmup, then step decay, decay on each of `plateau_count`, or a cosine."""
        peak, final = self.learning_rate, self.final_learning_rate
        warmup = min(1.0, (step + 1) / (self.warmup * self.total_steps + 1))
        if self.decay:
            decay_count = step // self.count_interval_steps(self.decay)
            return warmup * peak * self.decay.factor**decay_count
        if self.plateau:
            return warmup * max(peak * self.plateau.factor**plateau_count, final)
        cosine = (1 + math.cos(math.pi * step / self.total_steps)) / 2
        return warmup * (cosine * peak + (1 - cosine) * final)
