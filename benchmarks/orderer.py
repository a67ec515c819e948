"""The accuracy of the orderer and of the baselines, on ground truth boxes.

python benchmarks/orderer.py DATA [--orderer DIR] [--fitted DIR]

DATA contains `kitti`, `cameras` and `vrd`. `--fitted` is an orderer trained on KITTI's train split.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from rich import box, print
from rich.table import Table

from nearfar.core import boxes
from nearfar.core.relations import Tolerance
from nearfar.formats.datasets import read_dataset
from nearfar.metrics.order import score_order
from nearfar.ordering.orderer import load_orderer

SAME_DEPTH = Tolerance.parse("2.5m")
KITTI_CAMERA_HEIGHT_M = 1.65
ROLL_DEG = 15
METRICS = ("accuracy", "macro_f1", "same_f1", "abs_rel", "ece")


def replace_scene_fields(annotations, /, **changes):
    return replace(annotations, scene=replace(annotations.scene, **changes))


def rename_to_coco(images):
    """Rename cyclist to person. The reader already maps Van to car and Tram to train."""
    return [
        replace_scene_fields(
            image, labels=np.where(image.scene.labels == "cyclist", "person", image.scene.labels)
        )
        for image in images
    ]


def rename_to_unknown(images):
    return [
        replace_scene_fields(image, labels="unheard-of " + image.scene.labels) for image in images
    ]


def roll_boxes(images, degrees, *, clipped=False):
    """Rotate each box about the image center, and replace it by its enclosing box."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    for annotations in images:
        scene = annotations.scene
        center, matrix = np.array([scene.width, scene.height]) / 2, np.eye(3)
        matrix[:2, :2] = [[cos, -sin], [sin, cos]]
        matrix[:2, 2] = center - matrix[:2, :2] @ center
        scene = replace(scene, boxes=boxes.warp_boxes(scene.boxes, matrix))
        if clipped:
            scene = replace(scene, boxes=boxes.clip_boxes(scene.boxes, scene.width, scene.height))
            scene = scene.select(boxes.box_areas(scene.boxes) > 0)
        yield replace(annotations, scene=scene)


def roll_both_directions(images, **options):
    return [*roll_boxes(images, ROLL_DEG, **options), *roll_boxes(images, -ROLL_DEG, **options)]


def evaluate_method(images, method, same_depth=SAME_DEPTH):
    ordered = (
        (annotations, method(replace(annotations.scene, depth_m=None))) for annotations in images
    )
    return score_order(ordered, same_depth)


def build_depth_method(estimate_depths):
    def method(scene):
        depths = estimate_depths(scene).clip(0.1)
        return scene.ordered(depths, SAME_DEPTH, depth_m=depths)

    return method


def fit_polynomial(images, degree):
    """Fit equation 3, depth from the bottom keypoint's row. Return the method and its R²."""
    rows = np.concatenate([annotations.scene.boxes[:, 3] for annotations in images])
    depths = np.concatenate([annotations.scene.depth_m for annotations in images])
    curve = np.polynomial.Polynomial.fit(rows, depths, degree)
    r_squared = 1 - np.var(depths - curve(rows)) / np.var(depths)
    return build_depth_method(lambda scene: curve(scene.boxes[:, 3])), r_squared


def fit_class_heights(images):
    """Return the method: depth = focal length × median class height / box height."""
    heights = defaultdict(list)
    for scene in (annotations.scene for annotations in images):
        heights_m = scene.depth_m * boxes.box_sizes(scene.boxes)[:, 1] / scene.focal_px
        for label, height in zip(scene.labels, heights_m, strict=True):
            heights[label].append(height)
    median = defaultdict(lambda: median["car"], {k: np.median(v) for k, v in heights.items()})

    def estimate_depths(scene):
        typical_heights_m = np.array([median[label] for label in scene.labels])
        return scene.focal_px * typical_heights_m / boxes.box_sizes(scene.boxes)[:, 1].clip(1)

    return build_depth_method(estimate_depths)


def order_by_bottom_edge(scene):
    return scene.ordered(-scene.boxes[:, 3], Tolerance(0.01 * scene.height, ""))


def print_table(title, rows):
    table = Table("method", *METRICS, title=title, box=box.MARKDOWN)
    for name, metrics in rows:
        cells = ("" if metrics[key] is None else f"{metrics[key]:.3f}" for key in METRICS)
        table.add_row(name, *cells)
    print(table)


def evaluate_orderer(val, orderer):
    order = orderer.order
    yield "orderer", evaluate_method(val, order)
    order_with_height = partial(order, camera_height_m=KITTI_CAMERA_HEIGHT_M)
    yield "orderer, camera height given", evaluate_method(val, order_with_height)
    yield (
        "orderer, focal length withheld",
        evaluate_method(val, lambda s: order(replace(s, focal_px=None))),
    )
    yield (
        "orderer, unknown labels, camera height",
        evaluate_method(rename_to_unknown(val), order_with_height),
    )
    yield f"orderer, rolled ±{ROLL_DEG}°", evaluate_method(roll_both_directions(val), order)
    yield (
        f"orderer, rolled ±{ROLL_DEG}° and clipped",
        evaluate_method(roll_both_directions(val, clipped=True), order),
    )


def evaluate_baselines(train, val):
    for degree in range(1, 7):
        method, r_squared = fit_polynomial(train, degree)
        yield (
            f"polynomial of order {degree}, R² {r_squared:.3f}",
            evaluate_method(val, method) | {"ece": None},
        )
    for name, images in (("", val), (f", rolled ±{ROLL_DEG}°", roll_both_directions(val))):
        yield (
            f"class height{name}",
            evaluate_method(images, fit_class_heights(train)) | {"ece": None},
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--orderer", default="orderer")
    parser.add_argument("--fitted")
    args = parser.parse_args()
    orderer = load_orderer(args.orderer)

    train, val = (read_dataset(args.data / "kitti", split).images for split in ("train", "val"))
    rows = [*evaluate_baselines(train, val), *evaluate_orderer(rename_to_coco(val), orderer)]
    if args.fitted:
        fitted = load_orderer(args.fitted).order
        rows.append(("fitted on KITTI train", evaluate_method(val, fitted)))
        rows.append(
            (
                f"fitted on KITTI train, rolled ±{ROLL_DEG}°",
                evaluate_method(roll_both_directions(val), fitted),
            )
        )
    print_table("KITTI val, same depth within 2.5 m", rows)

    cameras = read_dataset(args.data / "cameras" / "instances.json").images
    rows = [
        ("class height", evaluate_method(cameras, fit_class_heights(train)) | {"ece": None}),
        ("orderer", evaluate_method(cameras, orderer.order)),
    ]
    print_table("Other cameras, same depth within 2.5 m", rows)

    vrd = read_dataset(args.data / "vrd", "val").images
    rows = [
        ("lower bottom edge", evaluate_method(vrd, order_by_bottom_edge, None) | {"ece": None}),
        ("orderer", evaluate_method(vrd, orderer.order, None)),
    ]
    print_table("2.5VRD, held-out images, defaults", rows)


if __name__ == "__main__":
    main()
