"""Detection quality away from KITTI: other dashcams, night, and images without road users.

python benchmarks/generalization.py MODEL --bdd BDD/data.yaml --voc VOC2012 [--images 1000]

Both datasets' `val` splits are used. BDD100K's YOLO labels do not state the time of day, so a frame
counts as night if its top third is dark.
"""

import argparse
from dataclasses import replace

import numpy as np

import nearfar
from nearfar.core.boxes import box_sizes
from nearfar.core.class_names import ClassMapper
from nearfar.core.matching import UNMATCHED, match_boxes
from nearfar.formats.datasets import read_dataset
from nearfar.formats.file_discovery import read_annotated_frame
from nearfar.metrics.detection import score_detection

MIN_HEIGHT_PX = 25
MAX_NIGHT_GRAY_LEVEL = 60
VOC_ROAD_USERS = {"person", "bicycle", "motorbike", "car", "bus", "train"}
ROAD_USERS = ["person", "cyclist", "bicycle", "motorcycle", "car", "truck", "bus", "train"]


def iterate_candidates(detector, dataset, image_count):
    """Yield the annotations, frame and candidates of evenly spaced images."""
    stride = -(-len(dataset.images) // image_count)
    for annotations in dataset.images[::stride]:
        frame = read_annotated_frame(annotations, pixels=detector.pixels)
        yield annotations, frame, detector.detect(frame)


def drop_short_boxes(annotations, candidates):
    """Make short objects ignore regions, and drop the short candidates that match no tall one."""
    scene = annotations.scene
    is_tall = box_sizes(scene.boxes)[:, 1] >= MIN_HEIGHT_PX
    tall = scene.select(is_tall)
    keep = box_sizes(candidates.boxes)[:, 1] >= MIN_HEIGHT_PX
    keep |= match_boxes(candidates, tall.boxes) != UNMATCHED
    return replace(annotations, scene=tall, ignored=scene.select(~is_tall)), candidates.select(keep)


def evaluate_bdd(detector, path, image_count):
    subsets = {"all": [], "day": [], "night": []}
    dataset = read_dataset(path, "val")
    for annotations, frame, candidates in iterate_candidates(detector, dataset, image_count):
        is_night = frame.rgb[: len(frame.rgb) // 3].mean() <= MAX_NIGHT_GRAY_LEVEL
        for name in ("all", "night" if is_night else "day"):
            subsets[name].append(drop_short_boxes(annotations, candidates))
    for name, images in subsets.items():
        classes = score_detection(images, ["car", "person"])["classes"]
        values = ", ".join(f"{label} {row['ap50']:.3f}" for label, row in classes.items())
        print(f"BDD, {name}, {len(images)} frames, AP50 from {MIN_HEIGHT_PX} px: {values}")


def evaluate_voc(detector, path, image_count):
    dataset, images, false_positive_counts = read_dataset(path, "val"), [], []
    mapper = ClassMapper(dataset.classes)
    for annotations, _, candidates in iterate_candidates(detector, dataset, image_count):
        images.append((annotations, mapper.map_names(candidates)))
        ignored_labels = annotations.ignored.labels if annotations.ignored else ()
        if VOC_ROAD_USERS.isdisjoint([*annotations.scene.labels, *ignored_labels]):
            labels = candidates.above(detector.threshold).labels
            false_positive_counts.append(np.isin(labels, ROAD_USERS).sum())
    classes = sorted({mapper[name] for name in detector.classes} & set(dataset.classes))
    ap50 = score_detection(images, classes)["ap50"]
    print(f"VOC, {len(images)} images, AP50 over {len(classes)} classes: {ap50:.3f}")
    print(
        f"VOC, {len(false_positive_counts)} images without a road user: "
        f"{np.mean(false_positive_counts):.2f} road users detected per image"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--bdd")
    parser.add_argument("--voc")
    parser.add_argument("--images", type=int, default=1000, help="the most images per dataset")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    detector = nearfar.load(args.model, threads=args.threads).detector
    if args.bdd:
        evaluate_bdd(detector, args.bdd, args.images)
    if args.voc:
        evaluate_voc(detector, args.voc, args.images)


if __name__ == "__main__":
    main()
