"""The latency of `refine`: COCO's fitted context on real scenes, and a large synthetic context.

python benchmarks/context_speed.py DATA [--context DIR]
"""

import argparse
import time
from pathlib import Path

import numpy as np
from context_gain import read_split

from nearfar import Scene, load_context
from nearfar.context.config import parse_config
from nearfar.core.annotations import Annotations, Dataset
from nearfar.training.context_fit.fitting import fit_context


def time_refine_ms(context, scenes, repeats=5):
    """Return the median over `scenes` of each scene's minimum CPU time."""

    def time_scene(scene):
        start = time.process_time()
        context.refine(scene)
        return time.process_time() - start

    return 1000 * np.median([min(time_scene(scene) for _ in range(repeats)) for scene in scenes])


def generate_scene(rng, count, classes):
    corners = rng.uniform(0, 900, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 200, (count, 2))])
    labels = rng.choice(classes, count).tolist()
    return Scene.of(boxes, labels, rng.uniform(0.05, 1, count), width=1100, height=1100)


def fit_large_context(rng, classes):
    """Return a context with one rule per class, and a rescorer fitted on duplicate detections."""
    images, detections = [], []
    for index in range(500):
        ground_truth = generate_scene(rng, 20, classes)
        metadata = {
            "width": ground_truth.width,
            "height": ground_truth.height,
            "source": f"{index}.jpg",
        }
        images.append(
            Annotations(scene=Scene.of(ground_truth.boxes, ground_truth.labels, **metadata))
        )
        boxes = np.vstack([ground_truth.boxes, ground_truth.boxes + 2])
        scores = np.append(ground_truth.scores, ground_truth.scores * 0.9)
        detections.append(Scene.of(boxes, [*ground_truth.labels] * 2, scores, **metadata))
    dataset = Dataset(path=Path("synthetic"), format="coco", images=images, classes=classes)
    rules = [f"{name} overlaps {classes[index - 1]}" for index, name in enumerate(classes)]
    start = time.process_time()
    fitted = fit_context(dataset, detections, parse_config({"rules": rules}, "synthetic"))
    print(f"fitting 1,000 classes and rules: {time.process_time() - start:.1f} s of CPU")
    assert fitted.rescorer
    return fitted.context


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--context", help="a context that is already fitted on COCO")
    args = parser.parse_args()
    fitted = load_context(args.context or fit_context(*read_split(args.data, "train")).context)
    _, scenes = read_split(args.data, "val")
    full_scenes = [scene for scene in scenes if len(scene) == 100]
    for name, context in (("fitted context", fitted), ("coco preset", load_context("coco"))):
        time_ms = time_refine_ms(context, full_scenes)
        print(f"{name}, 100 detections: {time_ms:.2f} ms ({len(full_scenes)} scenes)")

    rng = np.random.default_rng(0)
    crowd = generate_scene(rng, 1000, ["person"] * 4 + ["chair", "dining table", "cup", "tie"])
    time_ms = time_refine_ms(fitted, [crowd], 3)
    print(f"fitted context, 1,000 boxes, half people: {time_ms:.0f} ms")
    classes = tuple(f"class{index}" for index in range(1000))
    large_context = fit_large_context(rng, classes)
    for count in (100, 1000):
        time_ms = time_refine_ms(large_context, [generate_scene(rng, count, classes)], 3)
        print(f"1,000 classes and rules, {count:,} boxes: {time_ms:.1f} ms")


if __name__ == "__main__":
    main()
