"""The timing step of doors.py: the latency of semantic fusion after folding."""

from functools import partial

from speed import EXAMPLE_IMAGE, measure_median_ms

from nearfar.formats.media.images import read_frame
from nearfar.pipeline.factory import load_detector


def time_fusion(jobs, runs, threads):
    frame = read_frame(EXAMPLE_IMAGE)
    for job in ("faster-rcnn", "frozen"):
        names = job, f"{job}+scf"
        if {*names} <= {*jobs}:
            detectors = {
                name: partial(load_detector(runs / name, threads=threads).detect, frame)
                for name in names
            }
            baseline_ms, fused_ms = measure_median_ms(detectors).values()
            print(f"\n{job}: {baseline_ms:.0f} ms, and {fused_ms:.0f} ms with fusion")
