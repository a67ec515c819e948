"""The effect of tracking on depth order: python benchmarks/tracks.py TRACKS_DIRECTORY

The directory has KITTI's tracking labels. Each box edge is jittered by 3% of the box, track ids
are withheld, and the scenes are ordered as `nearfar order` does, with and without `--no-track`.
A flicker is a change of a pair's relation between two frames where the ground truth has none, so
a real change that is reported a frame early or late counts as one too.
"""

import argparse
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from rich import box, print
from rich.table import Table

from nearfar import Scene, Tolerance, track
from nearfar.core import boxes, relations
from nearfar.core.annotations import Annotations
from nearfar.metrics.order import score_order
from nearfar.ordering.orderer import load_orderer

CAMERA = {"width": 1242, "height": 375, "focal_px": 721.5}
FPS = 10
CLASS_NAMES = {"Car": "car", "Van": "car", "Truck": "truck", "Tram": "train", "Cyclist": "cyclist"}
# The association constants were tuned on all sequences, and the depth filter on these.
DEPTH_TUNING_SEQUENCES = ("0000", "0002", "0013")


def read_sequence(file):
    """Return the ground truth scenes. An object's id is its ground truth track."""
    frames = defaultdict(list)
    for fields in map(str.split, file.read_text().splitlines()):
        if fields[2] not in ("DontCare", "Misc"):
            frames[int(fields[0])].append(fields)
    return [
        Scene.of(
            [list(map(float, row[6:10])) for row in rows],
            [CLASS_NAMES.get(row[2], "person") for row in rows],
            ids=[int(row[1]) for row in rows],
            depth_m=np.array([float(row[15]) for row in rows]),
            source=file.stem,
            frame=frame,
            time_s=frame / FPS,
            **CAMERA,
        )
        for frame, rows in sorted(frames.items())
    ]


def jitter_boxes(scene, relative_std, rng):
    """Add noise and remove depths. The ids stay for evaluation: the tracker never reads them."""
    noise = rng.normal(0, relative_std, scene.boxes.shape) * np.tile(
        boxes.box_sizes(scene.boxes), 2
    )
    return replace(scene, boxes=scene.boxes + noise, depth_m=None)


def compute_pair_relations(ids, values, tolerance):
    matrix = relations.compute_relations(values[:, None], values, tolerance)
    return {(a, b): matrix[i, j] for i, a in enumerate(ids) for j, b in enumerate(ids) if a < b}


def count_changes(ground_truth, predictions, tolerance):
    """Count flickers, ground truth relation changes and id switches."""
    frames = [
        (
            compute_pair_relations(expected.ids, expected.depth_m.clip(0.1), tolerance),
            compute_pair_relations(scene.ids, scene.order, tolerance),
            dict(zip(scene.ids, scene.tracks, strict=True)),
        )
        for expected, scene in zip(ground_truth, predictions, strict=True)
    ]
    counts = Counter()
    for previous, (expected, predicted, tracks) in pairwise(frames):
        old_expected, old_predicted, old_tracks = previous
        for pair in old_expected.keys() & expected.keys():
            has_changed = old_expected[pair] != expected[pair]
            counts["true changes"] += has_changed
            counts["flickers"] += not has_changed and old_predicted[pair] != predicted[pair]
        shared_ids = old_tracks.keys() & tracks.keys()
        counts["id switches"] += sum(old_tracks[key] != tracks[key] for key in shared_ids)
    return counts


def compute_speed_errors(ground_truth, predictions):
    """Yield absolute errors against the central difference of the ground truth depths."""
    depths = [dict(zip(scene.ids, scene.depth_m, strict=True)) for scene in ground_truth]
    for before, scene, after in zip(depths, predictions[1:], depths[2:], strict=False):
        for obj in scene.objects:
            key, speed = obj.id, obj.closing_speed_mps
            if speed is not None and key in before and key in after:
                yield abs(speed - (before[key] - after[key]) * FPS / 2)


def compute_metrics(runs, tolerance):
    """Return formatted metrics over `runs`: (ground truth, predictions) for each sequence."""
    counts = sum((count_changes(*run, tolerance) for run in runs), Counter())
    frames = [pair for run in runs for pair in zip(*run, strict=True)]
    scores = score_order(
        ((Annotations(scene=expected), scene) for expected, scene in frames), tolerance
    )
    errors = [error for run in runs for error in compute_speed_errors(*run)]
    return {
        **{key: f"{counts[key]:,}" for key in ("flickers", "true changes", "id switches")},
        **{key: f"{scores[key]:.3f}" for key in ("macro_f1", "abs_rel", "ece")},
        "median speed error": f"{np.median(errors):.2f} m/s" if errors else "",
    }


def main(directory, jitter, tolerance, seed):
    rng, untracked, tracked = np.random.default_rng(seed), {}, {}
    for file in sorted(directory.glob("*.txt")):
        ground_truth = read_sequence(file)
        predictions = [jitter_boxes(scene, jitter, rng) for scene in ground_truth]
        predictions = load_orderer().order_all(predictions, same_depth=tolerance)
        untracked[file.stem], tracked[file.stem] = (
            (ground_truth, predictions),
            (ground_truth, list(track(predictions))),
        )

    rows = [
        {"sequences": title, "": name}
        | compute_metrics([runs[key] for key in sequences], tolerance)
        for title, sequences in (
            ("all", untracked),
            ("depth filter not tuned on", untracked.keys() - DEPTH_TUNING_SEQUENCES),
        )
        for name, runs in (("--no-track", untracked), ("tracked", tracked))
    ]
    table = Table(*rows[0], box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row.values())
    print(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--jitter", type=float, default=0.03)
    parser.add_argument("--same-depth", dest="tolerance", type=Tolerance.parse, default="2.5m")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
