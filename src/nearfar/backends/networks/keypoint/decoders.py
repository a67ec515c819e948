"""Decoders: from the backbone's feature maps to semantically strong maps at finer strides."""

from torch import Tensor, nn
from torch.nn import functional as F

from nearfar.backends.networks.keypoint.architecture import KeypointConfig

_EXPANSION_RATIO = 4


def build_conv_block(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return _add_norm_and_relu(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False))


def _add_norm_and_relu(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU(inplace=True))


class InvertedResidual(nn.Sequential):
    """A depthwise convolution and a pointwise MLP. It starts as the identity."""

    def __init__(self, width: int, kernel: int = 5):
        hidden_width = _EXPANSION_RATIO * width
        super().__init__(
            nn.Conv2d(width, width, kernel, padding=kernel // 2, groups=width, bias=False),
            nn.BatchNorm2d(width),
            build_conv_block(width, hidden_width, 1),
            nn.Conv2d(hidden_width, width, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        nn.init.zeros_(self[-1].get_parameter("weight"))

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class FeaturePyramid(nn.Module):
    """A feature pyramid network (FPN), with an optional bottom-up path (PANet).

    Attribute names are stored as weight names: `across` holds the lateral convolutions, `down`
    the top-down projections, and `mix` the output convolutions.
    """

    def __init__(self, channels: dict[int, int], architecture: KeypointConfig):
        super().__init__()
        widths = architecture.widths
        self.strides = sorted(widths, reverse=True)
        finer = self.strides[1:]
        self.across = nn.ModuleList(
            build_conv_block(channels[s], widths[s], 1) for s in self.strides
        )
        self.down = nn.ModuleList(build_conv_block(widths[2 * s], widths[s], 1) for s in finer)
        self.mix = nn.ModuleList(build_conv_block(widths[s], widths[s], 3) for s in finer)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(InvertedResidual(widths[s]) for _ in range(architecture.blocks.get(s, 0)))
            )
            for s in self.strides
        )
        self.bottom_up = nn.ModuleList(
            build_conv_block(widths[s], widths[2 * s], 3, stride=2)
            for s in (reversed(finer) if architecture.bottom_up else ())
        )

    def forward(self, features: dict[int, Tensor]) -> dict[int, Tensor]:
        levels: dict[int, Tensor] = {}
        for index, stride in enumerate(self.strides):
            level = self.across[index](features[stride])
            if index:
                upsampled = F.interpolate(self.down[index - 1](levels[2 * stride]), scale_factor=2)
                level = self.mix[index - 1](level + upsampled)
            levels[stride] = self.blocks[index](level)
        for stride, downsample in zip(reversed(self.strides), self.bottom_up, strict=False):
            levels[2 * stride] = levels[2 * stride] + downsample(levels[stride])
        return levels


class DeconvolutionDecoder(nn.Module):
    """The paper's decoder: stages of a 4×4 transposed convolution and a 3×3 convolution.

    The paper leaves their order open. This order gives its 33 million parameters; the other, 30.
    """

    def __init__(self, channels: dict[int, int], architecture: KeypointConfig):
        super().__init__()
        widths = architecture.widths
        self.strides = sorted(widths, reverse=True)
        inputs = channels | widths
        self.stages = nn.ModuleList(
            nn.Sequential(
                _add_norm_and_relu(
                    nn.ConvTranspose2d(inputs[2 * s], widths[s], 4, 2, 1, bias=False)
                ),
                build_conv_block(widths[s], widths[s], 3),
            )
            for s in self.strides
        )

    def forward(self, features: dict[int, Tensor]) -> dict[int, Tensor]:
        levels = dict(features)
        for stride, stage in zip(self.strides, self.stages, strict=True):
            levels[stride] = stage(levels[2 * stride])
        return {stride: levels[stride] for stride in self.strides}
