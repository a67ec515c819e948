"""The street model against a nano detector plus a nano depth network, and the paper's network.

    pip install ultralytics   # AGPL: for this benchmark only
    python benchmarks/speed.py [--kitti DIRECTORY] [--model MODEL]

nearfar is timed from a 1242×375 array to `to_dict()`. The others are their networks alone, fused
and exported, in OpenVINO in bfloat16 where the processor has it. Their weights are random, which
does not change their time. With ONEDNN_MAX_CPU_ISA=AVX2, all run as on a processor without AVX-512,
VNNI and bfloat16.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import nearfar
from nearfar.backends.networks.keypoint.architecture import KeypointConfig
from nearfar.backends.networks.keypoint.network import KeypointNetwork
from nearfar.backends.openvino_engine import Engine
from nearfar.formats.datasets import read_dataset

EXAMPLE_IMAGE = Path(__file__).parents[1] / "examples" / "street.jpg"
PAPER_ARCHITECTURE = KeypointConfig(
    backbone="resnet50", decoder="deconvolution", widths={16: 256, 8: 128, 4: 64}
)
ROUND_COUNT, RUNS_PER_ROUND = 10, 15


def build_yolo(name):
    os.environ["YOLO_OFFLINE"] = "1"
    from ultralytics import YOLO

    network = YOLO(f"{name}.yaml").model.eval().fuse(verbose=False)
    for module in network.modules():
        if hasattr(module, "export"):
            module.export, module.format = True, "onnx"
    return network


def compile_in_openvino(network, height, width, path):
    image = torch.rand(1, 3, height, width)
    torch.onnx.export(network.eval(), (image,), path, dynamo=False)
    # OpenVINO would still choose bfloat16, and then find no kernel for it.
    allow_bfloat16 = not os.environ.get("ONEDNN_MAX_CPU_ISA", "").startswith("AVX2")
    return partial(Engine(path, allow_bfloat16=allow_bfloat16, cached=False), image.numpy())


def measure_median_ms(jobs):
    """Return each job's median time. Runs are interleaved, so background load affects all."""
    times = {name: [] for name in jobs}
    for _ in range(ROUND_COUNT):
        for name, job in jobs.items():
            job()
            for _ in range(RUNS_PER_ROUND):
                start = time.perf_counter()
                job()
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * np.median(seconds) for name, seconds in times.items()}


def load_images(kitti):
    if not kitti:
        # The example twice, side by side: a crowded scene, whose relations add to the time.
        return [np.tile(np.asarray(Image.open(EXAMPLE_IMAGE).resize((621, 466)))[:375], (1, 2, 1))]
    images = read_dataset(kitti, "val").images[::20]
    arrays = [np.asarray(Image.open(image.image)) for image in images]
    return [rgb for rgb in arrays if rgb.shape == (375, 1242, 3)]


def main(model, kitti, temp_directory):
    model, arrays = nearfar.load(model), load_images(kitti)
    print(f"{np.mean([len(model.predict(rgb)) for rgb in arrays]):.1f} objects per image")
    image_cycle = cycle(arrays)
    times = measure_median_ms(
        {
            "nearfar, 1242×375, end to end": lambda: model.predict(
                next(image_cycle), focal_px=721.5
            ).to_dict(),
            "YOLO26n, 640×224": compile_in_openvino(
                build_yolo("yolo26n"), 224, 640, temp_directory / "a.onnx"
            ),
            "YOLO26n-depth, 640×224": compile_in_openvino(
                build_yolo("yolo26n-depth"), 224, 640, temp_directory / "b.onnx"
            ),
            "SFBR-PSortNet, 512×512": compile_in_openvino(
                KeypointNetwork(PAPER_ARCHITECTURE, 8), 512, 512, temp_directory / "c.onnx"
            ),
        }
    )
    for name, milliseconds in times.items():
        print(f"{name:32} {milliseconds:7.2f} ms")
    nearfar_ms, detector_ms, depth_ms, paper_ms = times.values()
    yolo_ratio, paper_ratio = (detector_ms + depth_ms) / nearfar_ms, paper_ms / nearfar_ms
    print(f"{yolo_ratio:.2f}× the YOLO pair, {paper_ratio:.1f}× the paper's network")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kitti", type=Path, help="time its val frames, and not the example")
    parser.add_argument("--model", default="street")
    with tempfile.TemporaryDirectory() as directory:
        main(**vars(parser.parse_args()), temp_directory=Path(directory))
