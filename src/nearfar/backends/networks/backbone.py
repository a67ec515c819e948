"""Any timm network as a source of feature feature_maps by stride."""

import logging
from collections.abc import Collection

import timm
import timm.data
import torch
from torch import Tensor, nn

from nearfar.core.errors import UsageError, suggest_name

_PROBE_SIDE_PX = 64
# timm warns that a feature extractor has no use for the classifier's weights.
logging.getLogger("timm.models._builder").setLevel(logging.ERROR)


class _DepthwiseConv(nn.Conv2d):
    """On a CPU, wide or strided ones have bfloat16 gradients ten times slower than float32's."""

    def forward(self, input: Tensor) -> Tensor:
        is_slow = self.kernel_size[0] > 3 or self.stride[0] > 1
        if not (is_slow and self.training and torch.is_autocast_enabled("cpu")):
            return super().forward(input)
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float()).to(input.dtype)


class Backbone(nn.Module):
    """Takes (B, 3, H, W) RGB from 0 to 255, and normalizes it as the weights expect.

    `without` names layers to remove, such as a last block that only widens features for a
    classifier.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, strides: Collection[int], *, without: Collection[str], pretrained: bool
    ):
        super().__init__()
        if not timm.is_model(name):
            raise UsageError(
                f"timm has no backbone {name!r}{suggest_name(name, timm.list_models())}"
            )
        try:
            self.layers = timm.create_model(name, features_only=True, pretrained=pretrained)
            for layer_name in without:
                self.layers.set_submodule(layer_name, nn.Identity(), strict=True)
        except Exception as error:  # The errors of the hub's HTTP clients share no base class.
            raise UsageError(f"backbone {name!r} cannot be built: {error}") from None
        for layer in self.layers.modules():
            if type(layer) is nn.Conv2d and layer.groups > 1:
                layer.__class__ = _DepthwiseConv
        data_config = timm.data.resolve_model_data_config(self.layers)
        for statistic in ("mean", "std"):
            values = torch.tensor(data_config[statistic]) * 255
            self.register_buffer(statistic, values.view(3, 1, 1))

        side = _PROBE_SIDE_PX
        with torch.no_grad():
            feature_maps = self.layers.eval()(torch.zeros(1, 3, side, side))
        self._index_by_stride = {
            side // features.shape[2]: index for index, features in enumerate(feature_maps)
        }
        if missing := set(strides) - set(self._index_by_stride):
            raise UsageError(f"backbone {name!r} has no features at stride {min(missing)}")
        self.channels = {
            stride: feature_maps[self._index_by_stride[stride]].shape[1] for stride in strides
        }

    @torch.no_grad()
    def fold_normalization(self, level: int) -> None:
        """Fold it into the first convolution, except for subtracting the gray `level`."""
        first_conv = next(layer for layer in self.layers.modules() if isinstance(layer, nn.Conv2d))
        first_conv.weight /= self.std
        shift = (first_conv.weight * (level - self.mean)).sum((1, 2, 3))
        first_conv.bias = nn.Parameter(
            shift if first_conv.bias is None else first_conv.bias + shift
        )
        self.mean.fill_(level)
        self.std.fill_(1)

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        feature_maps = self.layers((images - self.mean) / self.std)
        return {stride: feature_maps[self._index_by_stride[stride]] for stride in self.channels}
