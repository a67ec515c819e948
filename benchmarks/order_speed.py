"""The time of `nearfar.order` by input type, and of `nearfar order` with its startup.

python benchmarks/order_speed.py
"""

import resource
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import supervision
import torch
from orderer_speed import generate_street_scene

import nearfar

SCENE_COUNT = 10_000
COMMAND = [sys.executable, "-c", "from nearfar.cli.app import main; main()", "order"]


def generate_inputs(scene):
    names, class_ids = np.unique(scene.labels.astype(str), return_inverse=True)
    scores, corners = np.linspace(0.3, 0.9, len(scene)), scene.boxes.astype(np.float32)
    tracked = supervision.Detections(corners, None, scores, class_ids, np.arange(len(scene)))
    tensors = {"boxes": corners, "labels": class_ids, "scores": scores}
    yield "Scene", scene, {}
    yield "dict", scene.to_dict(), {}
    yield "lists", corners.tolist(), {"labels": scene.labels.tolist()}
    yield "supervision", tracked, {"class_names": names}
    yield "torchvision", {k: torch.tensor(v) for k, v in tensors.items()}, {"class_names": names}


def time_python(count):
    for input_type, detections, options in generate_inputs(generate_street_scene(count)):
        call = partial(nearfar.order, detections, image_size=(1920, 1080), focal_px=1e3, **options)
        times = np.array(timeit.repeat(call, number=1, repeat=max(5, 10_000 // count))) * 1000
        median, best = np.median(times), min(times)
        print(f"{count:5} boxes, {input_type:12} median {median:7.3f} ms, best {best:7.3f}")


def time_command(directory):
    scene, rng = generate_street_scene(20), np.random.default_rng(0)
    with (directory / "in.jsonl").open("wb") as file:
        for index in range(SCENE_COUNT):
            boxes = (scene.boxes + np.tile(rng.normal(0, 9, (20, 2)), 2)).round(1).tolist()
            rows = zip(scene.labels, boxes, strict=True)
            objects = [{"label": label, "score": 0.8, "box": box} for label, box in rows]
            data = {"source": f"{index}.jpg", "width": 1920, "height": 1080, "objects": objects}
            file.write(orjson.dumps(data) + b"\n")
    for arguments in ("--json", "--json --out out.jsonl", "--out out.csv"):
        wall, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [*COMMAND, "in.jsonl", "--no-relations", "--focal-px", "1000", *arguments.split()]
        subprocess.run(command, cwd=directory, stdout=subprocess.DEVNULL, check=True)
        wall = time.perf_counter() - wall
        cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu
        print(
            f"{SCENE_COUNT} scenes of 20 boxes, {arguments:24} {wall:5.1f} s, {cpu:5.1f} s of CPU"
        )


if __name__ == "__main__":
    time_python(20)
    time_python(1000)
    with tempfile.TemporaryDirectory() as temp_directory:
        time_command(Path(temp_directory))
