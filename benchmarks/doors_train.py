"""The training step of doors.py: one job's model directory, and its detections."""

from pathlib import Path

import orjson

from nearfar.core.files import write_atomic
from nearfar.formats.datasets import read_dataset
from nearfar.formats.file_discovery import read_annotated_frame
from nearfar.pipeline.factory import load_detector
from nearfar.training.holdout import split_holdout
from nearfar.training.recipes import train_model

RECIPES = Path(__file__).parents[1] / "recipes"
LOCAL = {"standard": "sod", "enlarge": 0.15}
# Every model holds out the same images, on which spatial reasoning (SCR) is fitted.
HOLDOUT = 0.2
JOBS = (
    *(f"faster-rcnn{stages}" for stages in ("", "+lcr", "+scf", "+lcr+scf")),
    *(f"{detector}{stages}" for detector in ("keypoint", "detr") for stages in ("", "+lcr+scf")),
    "frozen",
    "frozen+scf",
)


def get_detector_name(job):
    return job.partition("+")[0]


def get_dataset_path(job, data, split):
    coco = data / "coco" / "annotations" / f"instances_{split}.json"
    return coco if get_detector_name(job) == "frozen" else data / "doors" / "data.yaml"


def build_recipe(job, data):
    """Return a recipe's path and its overrides. AP needs no threshold, so none is fitted."""
    overrides = {"finish.threshold": 0.5}
    if get_detector_name(job) == "frozen":
        overrides["context.semantic.vectors"] = data / "glove" / "coco80.json"
        if "+scf" not in job:
            # The fusion starts at zero: this is the pretrained DETR, exported like the other job.
            overrides |= {"schedule.steps": 1, "schedule.learning_rate": "1.0e-30"}
        return RECIPES / "gmc-detr-frozen.yaml", overrides
    overrides["holdout"] = HOLDOUT
    if "+lcr" in job:
        overrides["context.local"] = LOCAL
    if "+scf" in job:
        overrides["context.semantic.vectors"] = data / "glove" / "glove.6B.300d.subset.txt"
    return RECIPES / f"doors-{get_detector_name(job)}.yaml", overrides


def run_job(job, data, output_directory, device, threads):
    if (output_directory / "detections.json").exists():
        return
    source, (recipe, settings) = get_dataset_path(job, data, "train"), build_recipe(job, data)
    overrides = [f"{key}={value}" for key, value in settings.items()]
    train_model(
        recipe, [source], output_directory, overrides=overrides, device=device, threads=threads
    )

    detector = load_detector(output_directory, threads=threads)
    splits = {"val": read_dataset(get_dataset_path(job, data, "val"), "val")}
    if get_detector_name(job) != "frozen":
        splits["held"] = split_holdout(read_dataset(source, "train"), HOLDOUT, seed=0).holdout
    detections = {split: detect_dataset(detector, dataset) for split, dataset in splits.items()}
    write_atomic(output_directory / "detections.json", orjson.dumps(detections))


def detect_dataset(detector, dataset):
    """Return each image's boxes, labels and scores, by file name."""
    detections = {}
    for annotations in dataset.images:
        scene = detector.detect(read_annotated_frame(annotations, pixels=detector.pixels))
        columns = scene.boxes, scene.labels, scene.scores
        detections[annotations.image.name] = [column.tolist() for column in columns]
    return detections
