"""State that changes during a run: the frozen backbone, and the count of loss plateaus."""

import math

import torch
from accelerate.utils import reduce
from torch import Tensor, nn

from nearfar.training.schedule import Schedule


class BackboneFreezer:
    """Freezes the weights and the normalization statistics of each module named `backbone`."""

    def __init__(self, objective: nn.Module):
        self._backbones = nn.ModuleList(
            module
            for name, module in objective.named_modules()
            if name.rpartition(".")[2] == "backbone"
        )
        self._trainable = [p for p in self._backbones.parameters() if p.requires_grad]
        self._frozen = False

    def set_frozen(self, frozen: bool) -> None:
        if frozen != self._frozen:
            self._frozen = frozen
            self._backbones.train(not frozen)
            for parameter in self._trainable:
                parameter.requires_grad_(not frozen)


class PlateauCounter(nn.Module):
    """Counts the intervals whose loss did not improve on the best. Checkpoints store it."""

    total: Tensor
    best: Tensor
    stalls: Tensor

    def __init__(self, schedule: Schedule):
        super().__init__()
        self._schedule = schedule
        self.register_buffer("total", torch.tensor(0.0))
        self.register_buffer("best", torch.tensor(math.inf))
        # On the CPU, where reading it at every step needs no synchronization.
        self.register_buffer("stalls", torch.tensor(0))

    def record_loss(self, step: int, loss: Tensor) -> None:
        schedule, step_count = self._schedule, step + 1
        if schedule.plateau is None:
            return
        self.total = self.total.to(loss.device) + reduce(loss.detach(), "mean")
        phase_start = 0 if step_count < schedule.frozen_steps else schedule.frozen_steps
        if step_count == schedule.frozen_steps:
            # An unfrozen backbone starts at the full rate, and earlier losses do not compare.
            self.load_state_dict(PlateauCounter(schedule).state_dict())
        elif (step_count - phase_start) % schedule.count_interval_steps(schedule.plateau) == 0:
            total = self.total.cpu()
            self.stalls += total >= self.best
            self.best, self.total = self.best.minimum(total), torch.tensor(0.0)
