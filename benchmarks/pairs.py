"""The paper's method on the small backbone: pairs alone against pairs plus depth, and its T.

python benchmarks/pairs.py KITTI --train runs     trains or resumes both models, and evaluates them
python benchmarks/pairs.py KITTI MODEL...         evaluates any keypoint models

Metrics are on `val`. The ground truth tolerance stays 2.5 m while the model's is swept. A tolerance
that is chosen from the sweep has been fitted on `val`.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import nearfar
from nearfar.core.relations import Tolerance
from nearfar.formats.datasets import read_dataset
from nearfar.formats.file_discovery import read_annotated_frame
from nearfar.metrics.order import score_order

VARIANTS = {"pairs": [], "pairs-depth": ["loss.depth=0.3", "loss.pairs=0.05"]}
TOLERANCES = (0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4)
METRICS = ("macro_f1", "same_f1", "accuracy", "coverage", "end_to_end_f1", "abs_rel")


def train_variants(args):
    from nearfar.training.recipes import train_model

    for name, overrides in VARIANTS.items():
        output_directory, overrides = args.train / name, [*overrides, *args.set]
        train_model(
            "pairs", [args.kitti], output_directory, overrides=overrides, threads=args.threads
        )
        yield output_directory


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def evaluate_model(name, dataset, threads):
    model = nearfar.load(name, threads=threads)
    predictions = [
        (annotations, model.predict(read_annotated_frame(annotations)))
        for annotations in dataset.images
    ]
    for value in sorted({*TOLERANCES, model.same_depth.value}):
        tolerance = Tolerance(value, model.same_depth.unit)
        metrics = score_order(
            (
                (annotations, replace(scene, same_depth=tolerance))
                for annotations, scene in predictions
            ),
            is_ignored_class=dataset.is_ignored_class,
        )
        print_row(
            Path(name).name,
            f"{tolerance} (default)" if tolerance == model.same_depth else str(tolerance),
            *("" if metrics[key] is None else f"{metrics[key]:.3f}" for key in METRICS),
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kitti", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--train", type=Path, metavar="DIR")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if not (args.models or args.train):
        parser.error("pass model directories, or --train")
    models = [*(train_variants(args) if args.train else ()), *args.models]
    dataset = read_dataset(args.kitti, "val")
    print_row("model", "tolerance", *METRICS)
    print_row(*["---"] * (2 + len(METRICS)))
    for name in models:
        evaluate_model(name, dataset, args.threads)


if __name__ == "__main__":
    main()
