"""Builds the optimizer of a schedule."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from nearfar.backends.networks.devices import supports_bf16
from nearfar.training.schedule import Schedule

_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
# The RMS of AdamW's updates. Muon's are scaled to it, so that one learning rate serves both.
_ADAMW_UPDATE_RMS = 0.2
_MIN_MATRIX_SIDE, _MAX_MATRIX_ASPECT_RATIO = 4, 128


class Muon(AdamW):
    """Muon (Jordan et al., 2024) for weight matrices, and AdamW for all other parameters.

    Unlike timm's and PyTorch's, it orthogonalizes equal shapes as one batch, which saves most
    kernel launches on a GPU, and in any `dtype`: emulated bfloat16 is slower than the network.
    """

    # AdamW's own expects a step count in every parameter's state.
    __setstate__ = Optimizer.__setstate__

    def __init__(self, groups: list[dict[str, Any]], momentum: float, dtype: torch.dtype):
        super().__init__(groups, betas=(0.9, 0.95), fused=True)
        self._momentum, self._dtype = momentum, dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None and _is_matrix(parameter):
                    by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                self._update_matrices(parameters, group["lr"], group["weight_decay"])
        return super().step(closure)

    def _update_matrices(self, parameters: list[Tensor], rate: float, weight_decay: float) -> None:
        """Update parameters of one shape, and clear their gradients so that AdamW skips them."""
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
            if not self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        buffers = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        torch._foreach_lerp_(buffers, gradients, 1 - self._momentum)
        torch._foreach_lerp_(gradients, buffers, self._momentum)  # Nesterov momentum.
        stacked = torch.stack(gradients)
        updates = orthogonalize_matrices(stacked.flatten(2), self._dtype)
        step_size = rate * _ADAMW_UPDATE_RMS * max(updates.shape[1:]) ** 0.5
        torch._foreach_mul_(parameters, 1 - rate * weight_decay)
        torch._foreach_add_(parameters, updates.reshape(stacked.shape).unbind(), alpha=-step_size)


def orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the singular values of (B, M, N) matrices to about 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT, dtype).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = (matrices / (norms + 1e-7)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x.bmm(x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def _is_matrix(parameter: Tensor) -> bool:
    """False for biases, norms, depthwise kernels and very narrow matrices."""
    if parameter.dim() < 2 or parameter.shape[1] == 1:
        return False
    short_side, long_side = sorted((len(parameter), parameter.shape[1:].numel()))
    return short_side >= _MIN_MATRIX_SIDE and long_side <= _MAX_MATRIX_ASPECT_RATIO * short_side


def build_optimizer(objective: nn.Module, schedule: Schedule, device: torch.device) -> Optimizer:
    """Each parameter group has an `lr_scale`, which multiplies the schedule's learning rate."""
    by_settings: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad:
            scale = schedule.backbone_rate if "backbone" in name.split(".") else 1.0
            decay = schedule.weight_decay if parameter.dim() > 1 else 0.0
            by_settings[scale, decay].append(parameter)
    groups = [
        {"params": parameters, "lr_scale": scale, "weight_decay": decay}
        for (scale, decay), parameters in by_settings.items()
    ]
    if schedule.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=schedule.momentum, foreach=True)
    if schedule.optimizer == "muon":
        dtype = torch.bfloat16 if supports_bf16(device) else torch.float32
        return Muon(groups, schedule.momentum, dtype)
    return AdamW(groups, betas=(schedule.momentum, 0.999), fused=True)
