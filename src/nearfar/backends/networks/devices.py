"""Selection of the PyTorch device."""

import torch

from nearfar.core.errors import UsageError


def find_device(name: str) -> torch.device:
    """Return the device `name`, or raise if it does not exist. `auto` prefers a GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UsageError(f"`device={name!r}` is unknown: use cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"`device={name!r}` was requested, but PyTorch finds no such GPU")
    return device


def supports_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
