"""The latency and AP of `general` and of the transformers pipeline, on images of mixed sizes.

    python benchmarks/general.py COCO_JSON [--images 200] [--threads N]

Both read each file, with the same input size and minimum score. Their runs are interleaved,
so that background load affects both. nearfar's time includes ordering.
"""

import argparse
import contextlib
import io
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import nearfar
from nearfar.backends.hub.download import resolve_directory
from nearfar.core import boxes
from nearfar.detectors.base import MIN_SCORE
from nearfar.formats.datasets import read_dataset
from nearfar.pipeline.factory import GENERAL


def load_pipeline():
    pipeline = transformers.pipeline(
        "object-detection", str(resolve_directory(GENERAL)), device="cpu"
    )
    # The pipeline truncates coordinates to integers, which would lower its AP.
    pipeline._get_bounding_box = lambda box: box.tolist()

    def detect(path):
        detections = pipeline(str(path), threshold=MIN_SCORE)
        return [[detection[key] for detection in detections] for key in ("box", "label", "score")]

    return detect


def load_general(threads):
    model = nearfar.load("general", threads=threads)

    def detect(path):
        scene = model.predict(path, threshold=MIN_SCORE)
        return scene.boxes, scene.labels, scene.scores

    return detect


def to_coco_results(annotations, detections, class_ids):
    corners, names, scores = detections
    corners = boxes.clip_boxes(
        boxes.as_boxes(corners), annotations.scene.width, annotations.scene.height
    )
    return [
        {
            "image_id": annotations.image_id,
            "category_id": class_ids[name],
            "bbox": box,
            "score": score,
        }
        for box, name, score in zip(boxes.to_xywh(corners).tolist(), names, scores, strict=True)
        if name in class_ids
    ]


def compute_ap(path, image_ids, results):
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(path)
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        evaluator.params.imgIds = image_ids
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return 100 * evaluator.stats[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    dataset = read_dataset(args.coco)
    images = dataset.images[: args.images]
    class_ids = {name: key for key, name in dataset.class_ids.items()}
    if args.threads:
        torch.set_num_threads(args.threads)
    detectors = {"pipeline": load_pipeline(), "general": load_general(args.threads)}
    seconds, results = {name: [] for name in detectors}, {name: [] for name in detectors}
    for detect in detectors.values():
        detect(dataset.images[-1].image)
    for annotations in images:
        for name, detect in detectors.items():
            wall, cpu = time.perf_counter(), time.process_time()
            detections = detect(annotations.image)
            seconds[name].append((time.perf_counter() - wall, time.process_time() - cpu))
            results[name] += to_coco_results(annotations, detections, class_ids)

    sizes = {(annotations.scene.width, annotations.scene.height) for annotations in images}
    print(f"{len(images)} images of {len(sizes)} sizes\n")
    print("| | ms per image | CPU ms per image | AP |\n| --- | --- | --- | --- |")
    means = {name: 1000 * np.mean(seconds[name], axis=0) for name in detectors}
    for name, (wall, cpu) in means.items():
        ap = compute_ap(args.coco, [image.image_id for image in images], results[name])
        print(f"| {name} | {wall:.0f} | {cpu:.0f} | {ap:.2f} |")
    print("| speedup | {:.2f} | {:.2f} | |".format(*means["pipeline"] / means["general"]))


if __name__ == "__main__":
    main()
