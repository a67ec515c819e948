"""A detector in PyTorch that stands in for its exported file: the same input, the same outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from nearfar.backends.networks.devices import find_device


class ModuleEngine:
    def __init__(self, detector: nn.Module, outputs: Sequence[str], device: str):
        self._device, self._outputs = find_device(device), outputs
        self._detector = detector.to(self._device).eval()

    @torch.inference_mode()
    def __call__(self, image: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        results = self._detector(torch.from_numpy(image).to(self._device))
        return {
            name: tensor.cpu().numpy() for name, tensor in zip(self._outputs, results, strict=True)
        }
