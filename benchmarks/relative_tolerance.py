"""Chooses a metric model's same-depth tolerance for images without a focal length.

python benchmarks/relative_tolerance.py KITTI [MODEL]

It predicts evenly spaced frames of `train` with the focal length withheld, and sweeps a relative
tolerance against the ground truth's 2.5 m. `val` is not used, since the result is a default.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import nearfar
from nearfar.formats.datasets import read_dataset
from nearfar.formats.media.images import read_frame
from nearfar.metrics.order import score_order

PERCENTAGES = (4, 6, 8, 9, 10, 11, 12, 14, 16, 20)
METRICS = ("macro_f1", "same_f1", "accuracy", "ece")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kitti", type=Path)
    parser.add_argument("model", nargs="?", default="street")
    parser.add_argument("--stride", type=int, default=6)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    dataset = read_dataset(args.kitti, "train")
    images = dataset.images[:: args.stride]
    model = nearfar.load(args.model, threads=args.threads)
    # An array has no calibration file.
    scenes = [model.predict(read_frame(annotations.image).rgb) for annotations in images]
    print(f"{len(images)} frames\n\n| tolerance |", " | ".join(METRICS), "|")
    print("| --- " * (1 + len(METRICS)) + "|")
    for percentage in PERCENTAGES:
        tolerance = nearfar.Tolerance(percentage, "%")
        predictions = (replace(scene, same_depth=tolerance) for scene in scenes)
        metrics = score_order(
            zip(images, predictions, strict=True), is_ignored_class=dataset.is_ignored_class
        )
        print(f"| {tolerance} |", " | ".join(f"{metrics[key]:.3f}" for key in METRICS), "|")


if __name__ == "__main__":
    main()
