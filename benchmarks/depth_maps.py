"""Order from depth maps that are rendered from KITTI's 3D labels, by both methods.

    python benchmarks/depth_maps.py KITTI_DIRECTORY

Each object is a rounded block within its 3D box, on a flat road before a far wall. So boxes contain
road and background as real ones do, and objects occlude each other as they do in the image.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from nearfar.core.pair_matching import PairMatcher
from nearfar.formats.datasets import kitti, read_dataset
from nearfar.formats.media.depth import DepthMap
from nearfar.formats.text import read_rows
from nearfar.metrics.evaluator import Sample
from nearfar.metrics.order import OrderEvaluator
from nearfar.ordering.depth_maps import order_by_map
from nearfar.ordering.orderer import load_orderer

METHODS = ("central-mean", "robust")
BACKGROUND_DEPTH_M = 120
CAMERA_HEIGHT_M = 1.65
# The ellipsoid that rounds a block's corners, in half extents. At sqrt(3) it has no effect.
ROUNDING_RADIUS = 1.25


def render_depth_map(annotations, label_directory):
    """Return (H, W) meters along the optical axis, by ray casting."""
    name, scene = f"{annotations.image_id}.txt", annotations.scene
    calibration = {row[0]: row[1:] for _, row in read_rows(label_directory.parent / "calib" / name)}
    projection = np.array(calibration["P2:"], dtype=float).reshape(3, 4)
    camera_center = -np.linalg.solve(projection[:, :3], projection[:, 3])
    xs = (np.arange(scene.width) + 0.5 - projection[0, 2]) / projection[0, 0]
    ys = (np.arange(scene.height) + 0.5 - projection[1, 2]) / projection[1, 1]
    rows = [row for row in kitti.read_objects(label_directory / name) if not np.isnan(row.depth_m)]
    blocks = np.array([row.fields[8:15] for row in rows], dtype=float).reshape(-1, 7)
    road_depth = blocks[:, 4].max(initial=CAMERA_HEIGHT_M) / np.maximum(ys, 1e-6)
    depth = np.tile(np.minimum(road_depth, BACKGROUND_DEPTH_M)[:, None], (1, scene.width))
    for row, (height, width, length, x, y, z, yaw) in zip(rows, blocks, strict=True):
        left, top, right, bottom = np.round(row.box).astype(int)
        window = np.s_[top : bottom + 1, left : right + 1]
        rays = np.stack(np.broadcast_arrays(xs[window[1]], ys[window[0], None], 1.0), axis=-1)
        cos, sin = np.cos(yaw), np.sin(yaw)
        to_block = (
            np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]]) * 2 / [length, height, width]
        )
        hit_depths = intersect_rays(
            (camera_center - [x, y - height / 2, z]) @ to_block, rays @ to_block
        )
        depth[window] = np.minimum(depth[window], hit_depths)
    return depth.astype(np.float32)


def intersect_rays(origin, rays):
    """Return t where each ray enters the cube [-1, 1]³ clipped by the rounding sphere, or inf."""
    with np.errstate(divide="ignore", invalid="ignore"):
        t_faces = np.stack([(-1 - origin) / rays, (1 - origin) / rays])
        squared_norms, projections = (rays**2).sum(-1), rays @ origin
        half_chord = np.sqrt(
            projections**2 - squared_norms * (origin @ origin - ROUNDING_RADIUS**2)
        )
        t_enter = np.maximum(t_faces.min(0).max(-1), (-projections - half_chord) / squared_norms)
        t_exit = np.minimum(t_faces.max(0).min(-1), (-projections + half_chord) / squared_norms)
    return np.where((t_enter > 0) & (t_enter <= t_exit), t_enter, np.inf)


def generate_conditions(depth, scene, rng):
    """Yield (name, depth map) for the exact map and for each degradation."""
    yield "exact", depth
    noise = 1 + 0.03 * rng.standard_normal(depth.shape, dtype=np.float32)
    uniform = rng.random(depth.shape, dtype=np.float32)
    yield "3% noise, 30% holes", np.where(uniform < 0.3, 0, depth * noise)
    yield "5% of pixels, as from lidar", np.where(uniform < 0.05, depth, 0)
    # Undetected occluders, each across the center of a box at half its depth.
    posts = depth.copy()
    for (left, _, right, _), distance in list(zip(scene.boxes, scene.depth_m, strict=True))[::3]:
        columns = np.s_[:, round(0.7 * left + 0.3 * right) : round(0.3 * left + 0.7 * right)]
        posts[columns] = np.minimum(posts[columns], max(distance / 2, 0.5))
    yield "a post before every third box", posts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kitti", type=Path)
    parser.add_argument("--split", default="val")
    parser.add_argument("--every", type=int, default=1, help="use every Nth frame")
    args = parser.parse_args()
    images = read_dataset(args.kitti, args.split).images[:: args.every]
    label_directory, estimate_order = kitti.find_label_directory(args.kitti), load_orderer().order
    rng = np.random.default_rng(0)
    matcher = PairMatcher("2.5m")
    evaluators, seconds = defaultdict(OrderEvaluator), defaultdict(float)
    for annotations in images:
        detections = replace(annotations.scene, depth_m=None)
        for condition, depth in generate_conditions(
            render_depth_map(annotations, label_directory), annotations.scene, rng
        ):
            for method in METHODS:
                start_time = time.process_time()
                scene = order_by_map(
                    detections,
                    DepthMap(depth),
                    fallback_order=estimate_order,
                    method=method,
                    same_depth="2.5m",
                )
                seconds[condition, method] += time.process_time() - start_time
                evaluators[condition, method].add_sample(Sample(annotations, scene, scene, matcher))
    metrics = ("accuracy", "macro_f1", "abs_rel", "ece")
    print(f"{len(images)} frames\n\n| map | method | {' | '.join(metrics)} | ms per frame |")
    print("| --- " * 7 + "|")
    for key, evaluator in evaluators.items():
        scores = " | ".join(f"{evaluator.compute_metrics()[metric]:.3f}" for metric in metrics)
        print(f"| {' | '.join(key)} | {scores} | {1000 * seconds[key] / len(images):.1f} |")


if __name__ == "__main__":
    main()
