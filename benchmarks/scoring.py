"""CPU time of evaluating COCO results in nearfar and pycocotools, and of scene I/O.

python benchmarks/scoring.py LABELS.json RESULTS.json
"""

import io
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from nearfar.core.scene import Scene
from nearfar.formats.datasets import read_dataset
from nearfar.formats.detections.reader import read_detections
from nearfar.formats.detections.writers import write_detections
from nearfar.metrics.evaluation import evaluate


def evaluate_nearfar(labels_path, results_path):
    dataset = read_dataset(labels_path)
    return evaluate(dataset, read_detections(results_path, dataset, scoring=True)).figures["ap"]


def evaluate_pycocotools(labels_path, results_path):
    with redirect_stdout(io.StringIO()):
        ground_truth = COCO(labels_path)
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(results_path), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[0]


def time_best_of_three(function, *arguments):
    seconds = []
    for _ in range(3):
        start = time.process_time()
        result = function(*arguments)
        seconds.append(time.process_time() - start)
    return min(seconds), result


def main(labels_path, results_path):
    for evaluate_results in (evaluate_nearfar, evaluate_pycocotools):
        seconds, ap = time_best_of_three(evaluate_results, labels_path, results_path)
        print(f"{evaluate_results.__name__:<22}{seconds:6.2f} s   AP {ap:.6f}")

    corners = np.random.default_rng(0).uniform(0, 500, (10_000, 20, 2)).round(1)
    scenes = [
        Scene.of(
            np.hstack([top_left, top_left + 50]), ["car"] * 20, [0.5] * 20, width=640, height=640
        )
        for top_left in corners
    ]
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "scenes.jsonl")
        write_s, _ = time_best_of_three(write_detections, scenes, file)
        read_s, _ = time_best_of_three(lambda: list(read_detections(file)))
    print(f"10,000 scenes of 20 boxes: written in {write_s:.2f} s, read in {read_s:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
