"""The AP gain of context for DETR on COCO: fitted on train, evaluated on val's original labels.

python benchmarks/context_gain.py DATA [--bootstrap 200]

DATA contains `coco`, with `annotations/instances_SPLIT.json` and `detections/SPLIT.json`.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from nearfar import load_context
from nearfar.context.config import ContextConfig
from nearfar.formats.datasets import read_dataset
from nearfar.formats.detections.reader import read_detections
from nearfar.metrics.detection import score_detection
from nearfar.pipeline.api import Context
from nearfar.training.context_fit.dataset_alignment import align_detections
from nearfar.training.context_fit.fitting import fit_context

METRICS = ("ap", "ap50", "ap_small")


def read_split(data, split):
    dataset = read_dataset(data / "coco" / "annotations" / f"instances_{split}.json")
    return dataset, list(read_detections(data / "coco" / "detections" / f"{split}.json", dataset))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--bootstrap", type=int, default=0, help="resamples of the val images")
    args = parser.parse_args()

    wall_s, cpu_s = time.perf_counter(), time.process_time()
    train, detections = read_split(args.data, "train")
    fitted = fit_context(train, detections)
    wall_s, cpu_s = time.perf_counter() - wall_s, time.process_time() - cpu_s
    print(f"reading and fitting: {wall_s:.1f} s ({cpu_s:.1f} s of CPU)")
    print("held out in train:", {k: round(100 * gain.ap, 2) for k, gain in fitted.gains.items()})

    contexts = {
        "coco preset": load_context("coco"),
        "mined rules": fit_context(train).context,
        "own score and size": Context(ContextConfig(scores="rescorer"), fitted.baseline_rescorer),
        "fitted context": fitted.context,
    }
    val, detections = read_split(args.data, "val")
    scenes = align_detections(val, detections, ContextConfig()).scenes
    baseline = [
        (annotations, scenes.get(index, annotations.scene.select(slice(0))))
        for index, annotations in enumerate(val.images)
    ]
    before = score_detection(baseline, val.classes)
    print(f"\n{'detector':20}", *(f"{key} {100 * before[key]:.2f} " for key in METRICS))
    for name, context in contexts.items():
        refined = [(annotations, context.refine(scene)) for annotations, scene in baseline]
        after = score_detection(refined, val.classes)
        print(f"{name:20}", *(f"{key} {100 * (after[key] - before[key]):+.2f} " for key in METRICS))

    gains = {
        name: 100 * (after["classes"][name]["ap"] - row["ap"])
        for name, row in before["classes"].items()
        if row["ap"] is not None
    }
    counts = [sum(sign * gain > 0 for gain in gains.values()) for sign in (1, -1)]
    print(f"\nof {len(gains)} classes, {counts[0]} gain and {counts[1]} lose")
    print(", ".join(f"{name} {gains[name]:+.1f}" for name in sorted(gains, key=gains.get)[::-1]))
    if args.bootstrap:
        low, high = bootstrap_gain_interval(baseline, refined, val.classes, args.bootstrap)
        print(f"\n95% interval of the fitted context's gain: {low:+.2f} to {high:+.2f}")


def bootstrap_gain_interval(baseline, refined, classes, resample_count):
    def compute_ap(images, indices):
        sample = [(replace(images[i][0], image_id=None), images[i][1]) for i in indices]
        return 100 * score_detection(sample, classes)["ap"]

    samples = np.random.default_rng(0).integers(len(baseline), size=(resample_count, len(baseline)))
    gains = [compute_ap(refined, indices) - compute_ap(baseline, indices) for indices in samples]
    return np.percentile(gains, [2.5, 97.5])


if __name__ == "__main__":
    main()
