"""GMC's ablations: the gain of each context stage for three detectors, on the original labels.

python benchmarks/doors.py DATA RUNS [--only JOB...]

The stages are local context (LCR), semantic fusion (SCF) and spatial reasoning (SCR).
DATA contains `doors`, `coco` and `glove`. Each model and its detections are saved in RUNS, so the
same command resumes an interrupted run, or only prints the tables.
"""

import argparse
from pathlib import Path

from doors_score import evaluate_jobs
from doors_time import time_fusion
from doors_train import JOBS, run_job

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS, metavar="JOB")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    for job in args.only:
        run_job(job, args.data, args.runs / job, args.device, args.threads)
    evaluate_jobs(args.only, args.data, args.runs)
    time_fusion(args.only, args.runs, args.threads)
