"""Tiny random models, built from their configs, and synthetic YOLO files."""

import numpy as np
from PIL import Image

NAMES = {0: "N/A", 1: "person", 2: "car", 3: "Tür"}


def make_blob_image(width, height, seed=1):
    small = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(small).resize((width, height))


def save_detr(directory, kind="Detr", seed=0, **processing):
    import torch
    import transformers

    torch.manual_seed(seed)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic", out_features=["stage1"]
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = getattr(transformers, f"{kind}Config")(
        backbone_config=backbone,
        d_model=32,
        num_queries=8,
        id2label=NAMES,
        init_std=0.3,
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
    )
    getattr(transformers, f"{kind}ForObjectDetection")(config).save_pretrained(directory)
    processing = {"size": {"shortest_edge": 48, "longest_edge": 80}, **processing}
    getattr(transformers, f"{kind}ImageProcessor")(**processing).save_pretrained(directory)
    return directory


def save_depth_anything(directory, estimates):
    import torch
    import transformers

    torch.manual_seed(0)
    backbone = transformers.Dinov2Config(
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=56,
        out_indices=[1, 2],
        reshape_hidden_states=False,
    )
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=8,
        reassemble_factors=[2, 1],
        neck_hidden_sizes=[4, 4],
        fusion_hidden_size=8,
        head_hidden_size=4,
        depth_estimation_type=estimates,
        max_depth=80,
        initializer_range=0.15,
    )
    model = transformers.DepthAnythingForDepthEstimation(config)
    model.head.conv3.weight.data.abs_()
    model.save_pretrained(directory)
    transformers.DPTImageProcessor(size={"height": 56, "width": 56}).save_pretrained(directory)
    return directory


def save_yolo(path, output, shape=(1, 3, 64, 64), **metadata):
    """Save a network with the constant `output`, with the metadata that Ultralytics writes."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    output = np.asarray(output, dtype=np.float32)[None]
    constants = {"rows": output, "zero": np.float32(0)}
    graph = helper.make_graph(
        [
            helper.make_node("ReduceMean", ["images"], ["mean"], keepdims=0),
            helper.make_node("Mul", ["mean", "zero"], ["zeroed"]),
            helper.make_node("Add", ["rows", "zeroed"], ["output0"]),
        ],
        "yolo",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("output0", TensorProto.FLOAT, output.shape)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    properties = {
        "task": "detect",
        "stride": 32,
        "imgsz": [64, 64],
        "names": {0: "person", 1: "Tür"},
    }
    properties = {
        key: str(value) for key, value in (properties | metadata).items() if value is not None
    }
    helper.set_model_props(model, properties)
    onnx.save(model, path)
    return path
