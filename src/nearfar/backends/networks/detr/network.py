"""A pretrained DETR with input normalization, whose prediction heads run in float32."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from nearfar.backends.networks.local import merge_enlarged_classes
from nearfar.backends.networks.nms import apply_class_nms


class Detr(nn.Module):
    """Takes (B, 3, H, W) RGB from 0 to 255. `detr` is a `DetrForObjectDetection`."""

    mean: Tensor
    std: Tensor

    def __init__(self, detr: Any, processor: Any):
        super().__init__()
        self.detr, self.processor, self._frozen = detr, processor, False
        for name, values in (("mean", processor.image_mean), ("std", processor.image_std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def freeze_layers(self) -> None:
        """Disable gradients and dropout."""
        self.requires_grad_(False)
        self._frozen = True

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self._frozen)

    def replace_classifier(self, classes: Sequence[str], known: Mapping[int, int]) -> None:
        """Replace the classifier. `known` maps a new class id to the pretrained id it copies."""
        old = self.detr.class_labels_classifier
        new = nn.Linear(old.in_features, len(classes) + 1)
        with torch.no_grad():
            for target, source in ((new.weight, old.weight), (new.bias, old.bias)):
                target[-1] = source[-1]
                target[list(known)] = source[list(known.values())]
        self.detr.class_labels_classifier = new
        self.detr.config.id2label = dict(enumerate(classes))
        self.detr.config.label2id = {name: index for index, name in enumerate(classes)}

    def forward(self, images: Tensor, *, all_layers: bool = False) -> tuple[Tensor, Tensor]:
        """Return (L, B, queries, classes + 1) logits and (..., 4) normalized cx, cy, w, h.

        L is the number of decoder layers with `all_layers`, and 1 otherwise.
        """
        detr, hidden = self.detr, []
        # transformers' `auxiliary_loss` inserts a norm between layers that were trained without
        # one.
        hooks = [
            layer.register_forward_hook(lambda _, __, state: hidden.append(_unwrap_output(state)))
            for layer in (detr.model.decoder.layers[:-1] if all_layers else ())
        ]
        last = detr.model(pixel_values=(images - self.mean) / self.std).last_hidden_state
        for hook in hooks:
            hook.remove()
        with torch.autocast(images.device.type, enabled=False):
            normed = [detr.model.decoder.layernorm(state.float()) for state in hidden]
            states = torch.stack([*normed, last.float()])
            return detr.class_labels_classifier(states), detr.bbox_predictor(states).sigmoid()


def denormalize_boxes(boxes: Tensor, images: Tensor) -> Tensor:
    """Convert (..., 4) normalized cx, cy, w, h to x1, y1, x2, y2 in pixels of `images`."""
    left, top, right, bottom = box_convert(boxes, "cxcywh", "xyxy").unbind(-1)
    height, width = images.shape[2:]
    return torch.stack([left * width, top * height, right * width, bottom * height], -1)


class DetrModule(nn.Module):
    """The inference graph, from a (1, H, W, 3) uint8 RGB image to `nms.OUTPUTS`.

    `enlarge` is the margin of the enlarged-box classes, if the network has any.
    """

    def __init__(self, network: Detr, enlarge: float | None):
        super().__init__()
        self.network, self._enlarge = network, enlarge

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        images = image.permute(0, 3, 1, 2).float()
        logits, normalized = (output[0, 0] for output in self.network(images))
        probs, boxes = logits.softmax(1)[:, :-1], denormalize_boxes(normalized, images)
        if self._enlarge:
            # Two queries were trained on each small object, so duplicates need NMS.
            class_boxes = boxes[:, None].expand(-1, probs.shape[1], -1)
            probs, class_boxes = merge_enlarged_classes(probs, class_boxes, self._enlarge)
            is_top = probs == probs.amax(1, keepdim=True)
            return apply_class_nms(probs * is_top, class_boxes)
        scores, indices = probs.amax(1).topk(len(probs))
        return boxes[indices], scores, probs[indices].argmax(1)


def _unwrap_output(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
