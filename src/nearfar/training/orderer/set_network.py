"""The orderer's set network as a trainable PyTorch module. See `ordering/network.py`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nearfar.ordering import network
from nearfar.ordering.features import NetworkInputs
from nearfar.ordering.network import DepthEstimate, NumPyOperations, SetNetwork


class TorchOperations(NumPyOperations):
    xp = torch

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(x, weight.T, bias)

    def layer_norm(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:])

    def relu(self, x: Tensor) -> Tensor:
        return x.relu()

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    def split_qkv(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.chunk(3, 1)

    def attend(self, scores: Tensor, values: Tensor) -> Tensor:
        # Faster than softmax on short rows. The clamp avoids slow denormal numbers.
        weights = (scores - scores.detach().amax(-1, keepdim=True)).clamp(min=-30).exp()
        return weights @ values / weights.sum(-1, keepdim=True)

    def solve_ridge(self, rows: Tensor, targets: Tensor, ridge: Tensor) -> Tensor:
        rows = rows.double()
        normal = rows.mT @ rows + torch.diag_embed(ridge[:, 0])
        return torch.linalg.solve_ex(normal, rows.mT @ targets.double()).result.float()


class SetModule(nn.Module):
    """Holds the weights under their stored names, which `SetNetwork` reads."""

    def __init__(self, width: int, blocks: int, classes: int, groups: int):
        super().__init__()
        for name, (inputs, outputs) in network.get_layer_shapes(width, blocks).items():
            # Small heads: the untrained network estimates depth from size and ground plane alone.
            gain = 0.02 if name.startswith((network.GEOMETRY_HEAD, network.DEPTH_HEAD)) else 0.5
            weight = torch.randn(inputs, outputs) * gain / inputs**0.5
            self.register_parameter(f"{name}_weight", nn.Parameter(weight))
            self.register_parameter(f"{name}_bias", nn.Parameter(torch.zeros(outputs)))
        for name, shape in network.get_table_shapes(width, blocks, classes, groups).items():
            gain = {"classes": 0.0, "groups": 0.1, network.PAIR_HEAD: 0.05}.get(name, 0.35)
            self.register_parameter(name, nn.Parameter(torch.randn(shape) * gain))

    def forward(self, inputs: NetworkInputs) -> DepthEstimate:
        # bfloat16 is too imprecise for depth, and no faster at this size.
        with torch.autocast(inputs.objects.device.type, enabled=False):
            return SetNetwork(dict(self.named_parameters()), TorchOperations())(inputs)
