"""Exports a transformers detection network to ONNX, split into a body and a head."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx.utils import Extractor

from nearfar.backends.hub.pretrained import suppress_logs

_INPUT, _OUTPUTS = "pixels", ["logits", "boxes"]
_BODY_MODULES = (".backbone'", ".encoder'")


class ExportError(Exception):
    """The export would not be equivalent to the model."""


class Uint8Network(torch.nn.Module):
    """The network with its input normalization, which OpenVINO runs faster than the processor."""

    def __init__(self, network: torch.nn.Module, processor: Any):
        super().__init__()
        self.network = network
        mean, std = (
            (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        )
        rescale = processor.rescale_factor if processor.do_rescale else 1
        means, stds = (torch.tensor(value).float().reshape(-1, 1, 1) for value in (mean, std))
        self.scale, self.shift = rescale / stds, -means / stds

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Map (1, H, W, 3) bytes to (1, queries, classes) logits and (1, queries, 4) boxes."""
        outputs = self.network(pixel_values=self._normalize_tensor(pixels))
        return outputs.logits, outputs.pred_boxes

    def normalize_array(self, pixels: NDArray[np.uint8]) -> NDArray[Any]:
        return self._normalize_tensor(torch.from_numpy(pixels)).numpy()

    @torch.inference_mode()
    def run_array(self, pixels: NDArray[np.uint8]) -> list[NDArray[Any]]:
        """Return the outputs of `forward` without their batch dimension."""
        return [output[0].numpy() for output in self(torch.from_numpy(pixels))]

    def _normalize_tensor(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.permute(0, 3, 1, 2).float() * self.scale + self.shift


def export_body_and_head(
    network: Uint8Network, example: NDArray[np.uint8], body: Path, head: Path, *, dynamic: bool
) -> None:
    """Write the backbone and encoder to `body`, and the rest to `head`.

    With `dynamic`, the input may have any height and width.
    """
    model = _convert_to_onnx(network, torch.from_numpy(example), dynamic)
    features = _find_body_outputs(model.graph)
    if not features:
        raise ExportError("it has no backbone")
    extractor = Extractor(model)
    onnx.save(extractor.extract_model([_INPUT], features), body)
    onnx.save(extractor.extract_model([_INPUT, *features], _OUTPUTS), head)


def _convert_to_onnx(
    network: Uint8Network, example: torch.Tensor, dynamic: bool
) -> onnx.ModelProto:
    any_length = torch.export.Dim.DYNAMIC
    disabled_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), suppress_logs():
            # OpenVINO fuses eager attention, but not the guards that PyTorch adds to its own.
            network.network.set_attn_implementation("eager")  # type: ignore[operator]
            program = torch.onnx.export(
                network,
                (example,),
                input_names=[_INPUT],
                output_names=_OUTPUTS,
                dynamic_shapes=({1: any_length, 2: any_length},) if dynamic else None,
                verbose=False,
            )
    finally:
        logging.disable(disabled_level)
    assert program is not None
    return program.model_proto


def _find_body_outputs(graph: onnx.GraphProto) -> list[str]:
    """Return the features that the backbone and the encoder pass to the rest of the network."""
    floats = {
        value.name
        for value in graph.value_info
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    features: set[str] = set()
    in_body: set[str] = set()
    for node in graph.node:
        if node.op_type == "Conv" or features.intersection(node.input):
            features.update(floats.intersection(node.output))
            modules = "".join(p.value for p in node.metadata_props if p.key.endswith("name_scopes"))
            if any(module in modules for module in _BODY_MODULES):
                in_body.update(floats.intersection(node.output))
    required = set(_OUTPUTS)
    for node in reversed(graph.node):
        if (required - in_body).intersection(node.output):
            required.update(node.input)
    return sorted(required & in_body)
