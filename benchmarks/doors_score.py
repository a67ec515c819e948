"""The evaluation step of doors.py. It prints Markdown tables, in points of AP."""

from itertools import groupby

import numpy as np
import orjson
from doors_train import LOCAL, get_dataset_path, get_detector_name

from nearfar import Scene
from nearfar.context.config import parse_config
from nearfar.core.boxes import compute_ioa
from nearfar.core.local_context import LocalContext
from nearfar.core.matching import UNMATCHED, match_boxes
from nearfar.formats.datasets import read_dataset
from nearfar.metrics.detection import score_detection
from nearfar.metrics.lenient import apply_count_once
from nearfar.pipeline.api import Context
from nearfar.training.context_fit.fitting import fit_context

DOORS = ["door", "cabinet door", "refrigerator door"]
CONFIG = {"classes": {"any door": DOORS}, "rules": ["handle within any door"]}
RESAMPLE_COUNT, COCO_RESAMPLE_COUNT = 1000, 200
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
MAX_AP_MISMATCH = 2e-3
COLUMNS = ("mAP50", "gain", "handle", "gain", "lenient", "handle", "SCR")


def evaluate_jobs(jobs, data, runs):
    detections = {job: orjson.loads((runs / job / "detections.json").read_bytes()) for job in jobs}
    for detector, names in groupby(jobs, get_detector_name):
        print_table = print_frozen_table if detector == "frozen" else print_doors_table
        print_table({name: detections[name] for name in names}, data)


def print_doors_table(rows, data):
    train, val = (
        read_dataset(get_dataset_path("doors", data, split), split) for split in ("train", "val")
    )
    weights = sample_image_weights(len(val.images), RESAMPLE_COUNT)
    local, handle_id = LocalContext(**LOCAL), val.classes.index("handle")
    baseline = None
    print_header(get_detector_name(next(iter(rows))), *COLUMNS)
    for name, stored in rows.items():
        detections = load_scenes(val, stored["val"])
        for suffix, refine, method in build_contexts(stored, train):
            images = [(labels, refine(scene)) for labels, scene in detections]
            class_aps = compute_ap50(images, val.classes, weights)
            expected = score_detection(images, val.classes)["ap50"]
            assert abs(np.nanmean(class_aps[0]) - expected) < MAX_AP_MISMATCH
            metrics = np.column_stack([np.nanmean(class_aps, 1), class_aps[:, handle_id]])
            baseline = metrics if baseline is None else baseline
            images = [(labels, apply_count_once(labels, scene, local)) for labels, scene in images]
            lenient = compute_ap50(images, val.classes, weights[:1])[0]
            print_row(
                (name + suffix).partition("+")[2] or "baseline",
                *format_cells(metrics, baseline),
                *(f"{100 * value:.1f}" for value in (np.nanmean(lenient), lenient[handle_id])),
                method,
            )
    images = load_scenes(val, next(iter(rows.values()))["val"])
    filtered = [(labels, select_inside_doors(labels, scene)) for labels, scene in images]
    upper_bound = compute_ap50(filtered, ["handle"], weights[:1])
    print(f"\nBaseline handle AP50, inside ground truth doors only: {100 * upper_bound[0, 0]:.1f}")


def select_inside_doors(annotations, detections):
    """Return the detections inside ground truth doors: the rule's upper bound."""
    doors = annotations.scene.boxes[np.isin(annotations.scene.labels, DOORS)]
    return detections.select(compute_ioa(detections.boxes, doors).max(1, initial=0) > 0.5)


def build_contexts(stored, train):
    """Yield (suffix, refine, method) for no context, the paper's rule, and `context fit`."""
    yield "", lambda scene: scene, ""
    single_rule = fit_context(train, config=parse_config(CONFIG | {"mine": False}, "the rule"))
    yield "+rule", Context(single_rule.config).refine, "one rule"
    holdout = [scene for _, scene in load_scenes(train, stored["held"])]
    fitted = fit_context(train, holdout, parse_config(CONFIG, "the rule"))
    yield "+scr", fitted.context.refine, fitted.config.scores


def print_frozen_table(rows, data):
    val = read_dataset(get_dataset_path("frozen", data, "val"))
    baseline = None
    print_header("DETR on COCO", "AP", "gain", "AP small", "gain")
    for name, stored in rows.items():
        images = load_scenes(val, stored["val"])
        results = (
            score_detection([images[i] for i in np.arange(len(images)).repeat(counts)], val.classes)
            for counts in sample_image_weights(len(images), COCO_RESAMPLE_COUNT)
        )
        metrics = np.array([[result["ap"], result["ap_small"]] for result in results], dtype=float)
        baseline = metrics if baseline is None else baseline
        print_row(name, *format_cells(metrics, baseline))


def load_scenes(dataset, stored):
    """Return (annotations, detections) for each image that is in `stored`."""
    pairs = []
    for annotations in dataset.images:
        if annotations.image.name in stored:
            scene = annotations.scene
            metadata = {"width": scene.width, "height": scene.height, "source": scene.source}
            pairs.append((annotations, Scene.of(*stored[annotations.image.name], **metadata)))
    return pairs


def sample_image_weights(image_count, sample_count):
    """Return (1 + samples, images) counts: all ones, then seeded bootstrap resamples."""
    probabilities = [1 / image_count] * image_count
    weights = np.random.default_rng(0).multinomial(image_count, probabilities, sample_count)
    return np.vstack([np.ones(image_count, dtype=int), weights])


def compute_ap50(images, classes, weights):
    """Return (samples, classes) COCO AP at IoU 0.5. Matching runs once for all resamples."""
    result = np.full((len(weights), len(classes)), np.nan)
    for column, name in enumerate(classes):
        matches, object_counts = [], []
        for image_index, (annotations, detections) in enumerate(images):
            ground_truth = annotations.scene.boxes[annotations.scene.labels == name]
            scene = detections.select(detections.labels == name)
            is_correct = match_boxes(scene, ground_truth) != UNMATCHED
            matches.append(np.column_stack([scene.scores, is_correct, [image_index] * len(scene)]))
            object_counts.append(len(ground_truth))
        scores, is_correct, image_indices = np.vstack(matches).T
        by_score = np.argsort(-scores, kind="stable")
        is_correct, image_indices = is_correct[by_score], image_indices[by_score].astype(int)
        for sample_index, counts in enumerate(weights):
            if total := counts @ object_counts:
                true_positives = (counts[image_indices] * is_correct).cumsum()
                detection_counts = counts[image_indices].cumsum()
                precision = np.append(true_positives / np.maximum(detection_counts, 1), 0)
                envelope = np.maximum.accumulate(precision[::-1])[::-1]
                cutoffs = (true_positives / total).searchsorted(RECALL_THRESHOLDS)
                result[sample_index, column] = envelope[cutoffs].mean()
    return result


def format_cells(metrics, baseline):
    """Yield each metric and its gain over `baseline`, each with its 95% interval."""

    def format_interval(values, sign):
        low, high = 100 * np.nanpercentile(values[1:], [2.5, 97.5])
        return f"{100 * values[0]:{sign}.1f} ({low:{sign}.1f} to {high:{sign}.1f})"

    for values, reference in zip(metrics.T, baseline.T, strict=True):
        yield format_interval(values, "")
        yield "" if metrics is baseline else format_interval(values - reference, "+")


def print_row(*columns):
    print("|", " | ".join(columns), "|", flush=True)


def print_header(*columns):
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))
