"""The keypoint network: backbone, decoder and head."""

from torch import Tensor, nn

from nearfar.backends.networks.backbone import Backbone
from nearfar.backends.networks.keypoint.architecture import STRIDES, KeypointConfig
from nearfar.backends.networks.keypoint.decoders import DeconvolutionDecoder, FeaturePyramid
from nearfar.backends.networks.keypoint.heads import DenseOutput, HeatmapHead, VoteHead
from nearfar.backends.networks.local import BoxEnlarger


class KeypointNetwork(nn.Module):
    """Takes (B, 3, H, W) RGB from 0 to 255, where H and W are multiples of 32."""

    enlargement: BoxEnlarger | None
    """Set if the network is trained on enlarged small boxes (local context)."""

    def __init__(self, architecture: KeypointConfig, class_count: int, *, pretrained: bool = False):
        super().__init__()
        self.enlargement = None
        is_pyramid = architecture.decoder == "pyramid"
        self.backbone = Backbone(
            architecture.backbone,
            architecture.widths if is_pyramid else STRIDES[-1:],
            without=architecture.without,
            pretrained=pretrained,
        )
        decoder_type = FeaturePyramid if is_pyramid else DeconvolutionDecoder
        self.decoder = decoder_type(self.backbone.channels, architecture)
        head_type = VoteHead if architecture.head == "votes" else HeatmapHead
        self.head: HeatmapHead | VoteHead = head_type(architecture, class_count)

    def forward(self, images: Tensor) -> DenseOutput:
        return self.head(self.decoder(self.backbone(images)))
