"""Person tracks and tracking time on a clip: python benchmarks/track_count.py VIDEO GT_TXT

GT_TXT has the clip's MOTChallenge rows. A track follows a person if most of its boxes match one.
"""

import argparse
import time
import timeit
from collections import defaultdict
from itertools import islice

import numpy as np

import nearfar
from nearfar.core.boxes import from_xywh
from nearfar.core.matching import UNMATCHED, match_boxes


def main(video, ground_truth_path, model, frame_count):
    scenes = list(islice(nearfar.load(model).predict_video(video, track=False), frame_count))
    rows = np.loadtxt(ground_truth_path, delimiter=",")
    rows, is_matched = rows[rows[:, 0] <= frame_count], defaultdict(list)
    for scene in nearfar.track(scenes):
        people = scene.select_classes(["person"])
        matches = match_boxes(people, from_xywh(rows[rows[:, 0] == scene.frame + 1, 2:6]))
        for track, match in zip(people.tracks, matches, strict=True):
            is_matched[track].append(match != UNMATCHED)
    true_count = sum(np.mean(flags) > 0.5 for flags in is_matched.values())
    times_s = timeit.repeat(
        lambda: list(nearfar.track(scenes)), timer=time.process_time, number=1, repeat=15
    )
    print(f"{len(set(rows[:, 1]))} people, {len(is_matched)} person tracks, {true_count} on people")
    print(f"{1000 * min(times_s) / len(scenes):.2f} ms per frame")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("ground_truth_path")
    parser.add_argument("--model", default="street")
    parser.add_argument("--frames", dest="frame_count", type=int, default=200)
    main(**vars(parser.parse_args()))
