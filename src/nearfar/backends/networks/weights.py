"""A module's weights as a safetensors file."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import nn

from nearfar.core.errors import UsageError
from nearfar.core.files import write_atomic


def save_weights(module: nn.Module, path: Path) -> None:
    """Kernels are stored in float16, for half the size, and `module` is rounded to match."""
    stored = {
        name: tensor.detach()
        .cpu()
        .to(torch.half if tensor.dim() == 4 else tensor.dtype)
        .contiguous()
        for name, tensor in module.state_dict().items()
    }
    write_atomic(path, save(stored))
    module.load_state_dict(stored)


def load_weights(module: nn.Module, path: Path) -> None:
    try:
        module.load_state_dict(load_file(path))
    except RuntimeError as error:
        raise UsageError(f"{path} does not fit the network: {error}") from None
