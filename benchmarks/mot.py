"""HOTA and IDF1 of nearfar's tracker and of ByteTrack, on the same detections.

    pip install trackeval==1.3.0 supervision==0.27.0 trackers==2.6.1
    python benchmarks/mot.py MOT16-02 MOT16-04 MOT16-11 [--model street --cache DIRECTORY]

Use an environment of its own: later releases of supervision leave ByteTrack to `trackers`, and
both implementations are scored. Each argument is a MOTChallenge sequence directory. The detections
are its det/det.txt, with scores mapped by a sigmoid, or the people that `--model` finds.
Each tracker's score threshold is the best of a grid on the first sequence, by HOTA. ByteTrack also
gets the detections below its threshold. An object without a track id is not part of any result.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import supervision as sv
import trackers
import trackeval
from rich import box
from rich.console import Console
from rich.table import Table

import nearfar
from nearfar.core import boxes
from nearfar.core.activations import sigmoid
from nearfar.formats.datasets.mot import read_sequence_info
from nearfar.formats.detections.reader import read_detections
from nearfar.formats.detections.scenes import to_line
from nearfar.ordering.orderer import load_orderer

MIN_SCORE = 0.05
THRESHOLDS = np.arange(0.15, 0.71, 0.05).round(2).tolist()


class Sequence:
    """A sequence's ordered detections, with one scene per frame, and its ground truth."""

    def __init__(self, directory, model, cache_directory, stride):
        info = read_sequence_info(directory / "det/det.txt", None)
        self.directory, self.stride = directory, stride
        fps, self.frame_count = info.fps, info.frame_count
        if model:
            scenes = detect_people(directory, model, cache_directory)
        else:
            scenes = read_public_detections(directory)
        self.fps = fps / stride
        self.scenes = [
            replace(scene, source=directory.name, frame=index, time_s=index / fps)
            for index, scene in enumerate(scenes)
        ][::stride]

    def evaluate_tracks(self, results):
        """Return TrackEval's metrics for `results`: (boxes, track ids) for each scene."""
        rows = [
            [scene.frame + 1, track, *xywh, 1, -1, -1, -1]
            for scene, (corners, tracks) in zip(self.scenes, results, strict=True)
            for xywh, track in zip(boxes.to_xywh(corners), tracks, strict=True)
            if track is not None and track >= 0
        ]
        name = self.directory.name
        with tempfile.TemporaryDirectory() as temporary:
            ground_truth = np.loadtxt(self.directory / "gt/gt.txt", delimiter=",")
            ground_truth = ground_truth[(ground_truth[:, 0] - 1) % self.stride == 0]
            for file, table in ((f"{name}.txt", rows), ("gt.txt", ground_truth)):
                np.savetxt(Path(temporary, file), table, fmt="%g", delimiter=",")
            dataset = trackeval.datasets.MotChallenge2DBox(
                {
                    "GT_LOC_FORMAT": f"{temporary}/gt.txt",
                    "TRACKERS_FOLDER": temporary,
                    "TRACKERS_TO_EVAL": [""],
                    "TRACKER_SUB_FOLDER": "",
                    "SKIP_SPLIT_FOL": True,
                    "SEQ_INFO": {name: self.frame_count},
                    "BENCHMARK": "MOT16",
                    "PRINT_CONFIG": False,
                }
            )
            data = dataset.get_preprocessed_seq_data(
                dataset.get_raw_seq_data("", name), "pedestrian"
            )
        hota = trackeval.metrics.HOTA().eval_sequence(data)
        identity = trackeval.metrics.Identity({"PRINT_CONFIG": False}).eval_sequence(data)
        metrics = {key: 100 * hota[key].mean() for key in ("HOTA", "DetA", "AssA")}
        return metrics | {"IDF1": 100 * identity["IDF1"], "tracks": data["num_tracker_ids"]}


def read_public_detections(directory):
    scenes = read_detections(directory / "det/det.txt")
    return load_orderer().order_all(
        [replace(scene, scores=sigmoid(scene.scores)) for scene in scenes]
    )


def detect_people(directory, model, cache_directory):
    cache_path = cache_directory / f"{directory.name}.jsonl"
    if not cache_path.exists():
        images = sorted((directory / "img1").glob("*.jpg"))
        scenes = nearfar.load(model).predict_many(images, threshold=MIN_SCORE)
        cache_path.write_bytes(b"".join(to_line(scene, relations=False) for scene in scenes))
    return [scene.select_classes(["person"]) for scene in read_detections(cache_path)]


def run_nearfar(sequence, threshold):
    scenes = nearfar.track(scene.above(threshold) for scene in sequence.scenes)
    return [(scene.boxes, scene.tracks) for scene in scenes]


def run_supervision(sequence, threshold):
    tracker = sv.ByteTrack(track_activation_threshold=threshold, frame_rate=sequence.fps)
    return run_bytetrack(sequence, tracker.update_with_detections)


def run_trackers(sequence, threshold):
    # Its default thresholds are also 0.1 apart, as supervision's always are.
    tracker = trackers.ByteTrackTracker(
        frame_rate=sequence.fps,
        high_conf_det_threshold=threshold,
        track_activation_threshold=threshold + 0.1,
    )
    return run_bytetrack(sequence, tracker.update)


def run_bytetrack(sequence, update):
    results = (
        update(sv.Detections(scene.boxes, confidence=scene.scores)) for scene in sequence.scenes
    )
    return [(result.xyxy, result.tracker_id) for result in results]


TRACKERS = {"nearfar": run_nearfar, "supervision": run_supervision, "trackers": run_trackers}


def select_threshold(run, sequence, grid):
    def compute_hota(threshold):
        return sequence.evaluate_tracks(run(sequence, threshold))["HOTA"]

    return max(grid, key=compute_hota)


def main(directories, model, cache_directory, stride, names, grid):
    sequences = [Sequence(path, model, cache_directory, stride) for path in directories]
    thresholds = {name: select_threshold(TRACKERS[name], sequences[0], grid) for name in names}
    columns = ("sequence", "tracker", "threshold", "HOTA", "DetA", "AssA", "IDF1", "tracks", "ms")
    table = Table(*columns, box=box.MARKDOWN)
    for sequence in sequences:
        for name, threshold in thresholds.items():
            start_s = time.process_time()
            results = TRACKERS[name](sequence, threshold)
            frame_ms = 1000 * (time.process_time() - start_s) / len(results)
            values = (*sequence.evaluate_tracks(results).values(), frame_ms)
            cells = (f"{value:.1f}" if isinstance(value, float) else str(value) for value in values)
            table.add_row(sequence.directory.name, name, str(threshold), *cells)
    Console(width=120).print(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--model")
    parser.add_argument("--cache", dest="cache_directory", type=Path, default=Path())
    parser.add_argument("--frame-stride", dest="stride", type=int, default=1)
    parser.add_argument("--trackers", dest="names", nargs="+", choices=TRACKERS, default=TRACKERS)
    parser.add_argument("--thresholds", dest="grid", nargs="+", type=float, default=THRESHOLDS)
    main(**vars(parser.parse_args()))
