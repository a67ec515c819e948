"""GMC's local context representation (LCR) in a network: enlarging boxes, and inverting that."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nearfar.core.local_context import LocalContext

# The enlargement fades to zero over this many margins, which keeps the mapping invertible.
_FADE_MARGINS = 3


def scale_boxes(boxes: Tensor, factor: Tensor | float) -> Tensor:
    """Scale (..., 4) boxes by `factor` about their centers."""
    centers = (boxes + boxes.roll(2, -1)) / 2
    return centers + (boxes - centers) * factor


def merge_enlarged_classes(scores: Tensor, boxes: Tensor, enlarge: float) -> tuple[Tensor, Tensor]:
    """Merge (N, 2C) probabilities and (N, 2C, 4) boxes into C classes.

    The last C are the enlarged-box classes. Softmax splits an object's probability between a class
    and its enlarged-box class, so the two are summed, and the boxes are averaged at true size.
    """
    base, enlarged = scores.clamp(min=1e-12).chunk(2, 1)
    base_boxes, enlarged_boxes = boxes.chunk(2, 1)
    shrunk = scale_boxes(enlarged_boxes, 1 / (1 + enlarge))
    total = base + enlarged
    return total, base_boxes + (shrunk - base_boxes) * (enlarged / total)[..., None]


class BoxEnlarger(nn.Module):
    """An invertible enlargement of small boxes, for a network that predicts one box per object.

    `pixels` is the area of the network's input image.
    """

    enabled: Tensor

    def __init__(self, local: LocalContext, classes: Sequence[str], pixels: int):
        super().__init__()
        self._enlarge, self._small_side = local.enlarge, math.sqrt(local.get_small_area(pixels))
        self.register_buffer("enabled", torch.tensor(local.applies_to(classes)), persistent=False)

    def enlarge_boxes(self, boxes: Tensor, classes: Tensor) -> Tensor:
        side = self._compute_side(boxes)
        fading = self._enlarge - (side - 1) / _FADE_MARGINS
        margin = torch.minimum(self._enlarge * side, fading).relu()
        return scale_boxes(boxes, 1 + margin / side * self.enabled[classes, None])

    def restore_boxes(self, boxes: Tensor, classes: Tensor) -> Tensor:
        side, enlarge = self._compute_side(boxes), self._enlarge
        fading = (_FADE_MARGINS * enlarge + 1 - side) / (_FADE_MARGINS - 1)
        margin = torch.minimum(side * enlarge / (1 + enlarge), fading).relu()
        return scale_boxes(boxes, 1 - margin / side * self.enabled[classes, None])

    def _compute_side(self, boxes: Tensor) -> Tensor:
        """Return (N, 1) sqrt(area), relative to that of the largest box that counts as small."""
        width, height = (boxes[:, 2:] - boxes[:, :2]).split(1, 1)
        return (width * height).clamp(min=1e-6).sqrt() / self._small_side
