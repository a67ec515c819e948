"""Exports PyTorch modules to ONNX, in float32 or with 8-bit convolutions."""

import json
import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnx_ir.passes.common
import torch
from numpy.typing import NDArray
from torch import nn

from nearfar.backends.letterbox import MIN_SIDE, PAD_VALUE, STRIDE

OPSET = 18
IMAGE = "image"


def export_to_onnx(detector: nn.Module, outputs: Sequence[str]) -> onnx.ModelProto:
    """Export a module that takes (1, H, W, 3) bytes, for any H and W that are multiples of 32."""
    rows, columns = (
        STRIDE * torch.export.Dim(name, min=MIN_SIDE // STRIDE) for name in ("rows", "columns")
    )
    with _suppress_warnings():
        program = torch.onnx.export(
            detector.eval(),
            (torch.zeros(1, 224, 320, 3, dtype=torch.uint8),),
            input_names=[IMAGE],
            output_names=outputs,
            dynamic_shapes=[{1: rows, 2: columns}],
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    # The exporter notes stack traces, with this machine's paths, on every node.
    onnx_ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    return program.model_proto


def serialize_with_metadata(exported: onnx.ModelProto, metadata: dict[str, Any]) -> bytes:
    """Serialize with JSON `metadata`, which another runtime needs to interpret the outputs."""
    onnx.helper.set_model_props(
        exported, {key: json.dumps(value) for key, value in metadata.items()}
    )
    return exported.SerializeToString()


def quantize_model(network: onnx.ModelProto, images: Iterable[NDArray[Any]]) -> onnx.ModelProto:
    """Quantize to 8 bits up to the last convolutions, with ranges calibrated on `images`.

    Those and the decoding stay in float32, which boxes and depth need. The first convolution must
    take the image minus `PAD_VALUE`, and nothing else: see `Backbone.fold_normalization`.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization

    class CalibrationReader(quantization.CalibrationDataReader):
        feeds = ({IMAGE: image} for image in images)

        def get_next(self) -> Any:
            return next(self.feeds, None)

    byte_quantization = {
        "scale": np.array(1, np.float32),
        "zero_point": np.array(PAD_VALUE, np.uint8),
    }
    overrides = {_find_first_convolution(network.graph).input[0]: [byte_quantization]}
    with TemporaryDirectory() as directory, _suppress_warnings():
        float_path, int8_path = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        onnx.save(network, float_path)
        quantization.quantize_static(
            float_path,
            int8_path,
            CalibrationReader(),
            op_types_to_quantize=["Conv", "ConvTranspose", "Add", "Relu", "Resize", "MaxPool"],
            nodes_to_quantize=_find_nodes_before_convolutions(network.graph),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            # Processors without VNNI overflow on full 8-bit weights.
            reduce_range=True,
            extra_options={"CalibMovingAverage": True, "TensorQuantOverrides": overrides},
        )
        return _feed_bytes_directly(onnx.load(int8_path))


def _feed_bytes_directly(network: onnx.ModelProto) -> onnx.ModelProto:
    """Treat the input bytes as already quantized, which saves three passes over the image."""
    graph = network.graph
    channels_first = _find_first_convolution(graph).input[0]
    index = next(index for index, node in enumerate(graph.node) if channels_first in node.output)
    dequantize = graph.node[index]
    dequantize.input[0], dequantize.output[0] = IMAGE, "levels"
    transpose = onnx.helper.make_node("Transpose", ["levels"], [channels_first], perm=[0, 3, 1, 2])
    graph.node.insert(index + 1, transpose)
    model = onnx_ir.from_proto(network)
    onnx_ir.passes.common.RemoveUnusedNodesPass()(model)
    return onnx_ir.to_proto(model)


def _find_first_convolution(graph: onnx.GraphProto) -> onnx.NodeProto:
    return next(node for node in graph.node if node.op_type == "Conv")


def _find_nodes_before_convolutions(graph: onnx.GraphProto) -> list[str]:
    needed: set[str] = set()
    names = []
    for node in reversed(graph.node):
        if feeds_convolution := not needed.isdisjoint(node.output):
            names.append(node.name)
        if feeds_convolution or node.op_type == "Conv":
            needed.update(node.input)
    return names


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """The exporter and the quantizer print advice that is meant for their own developers."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
