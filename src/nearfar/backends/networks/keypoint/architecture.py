"""The configuration of a keypoint network."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from nearfar.core.config import Settings

STRIDES = (4, 8, 16, 32)


class KeypointConfig(Settings):
    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    """A timm model name."""
    without: tuple[str, ...] = ()
    """Backbone layers to remove."""
    decoder: Literal["pyramid", "deconvolution"] = "pyramid"
    """`deconvolution` is the paper's, which reads only the backbone's last feature map."""
    widths: dict[int, PositiveInt] = {4: 32, 8: 64, 16: 96, 32: 128}  # noqa: RUF012
    """The decoder's channel count at each stride."""
    head: Literal["heatmap", "votes"] = "heatmap"
    """`heatmap` is the paper's: a peak at each bottom keypoint, at the finest stride.
    With `votes`, cells inside an object regress its box, at every stride."""
    blocks: dict[int, NonNegativeInt] = {}  # noqa: RUF012
    """The number of extra inverted residual blocks in the pyramid, by stride."""
    bottom_up: bool = False
    """Whether a bottom-up path (PANet) follows the pyramid's top-down path."""
    separate_towers: bool = False
    """Whether the vote head has one tower for classes and another for boxes."""

    @model_validator(mode="after")
    def _validate_strides(self) -> Self:
        strides = tuple(sorted(self.widths))
        valid = STRIDES if self.decoder == "pyramid" else STRIDES[:-1]
        if not strides or strides != valid[-len(strides) :]:
            raise ValueError(f"widths needs strides that double up to {valid[-1]}, not {strides}")
        if unknown := self.blocks.keys() - self.widths.keys():
            raise ValueError(f"blocks has stride {min(unknown)}, which widths lacks")
        if self.decoder != "pyramid" and (self.blocks or self.bottom_up):
            raise ValueError(f"blocks and bottom_up need decoder: pyramid, not {self.decoder}")
        return self
