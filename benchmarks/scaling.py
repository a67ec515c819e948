"""Whether ten times the input costs at most twelve times the CPU time: readers, fit and refine.

python benchmarks/scaling.py [JOB...] [--shrink 10]

The inputs are synthetic. A job is selected by any substring of its name.
"""

import argparse
import gc
import io
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import orjson
import yaml

from nearfar import Scene, load_context
from nearfar.context.config import read_config
from nearfar.context.semantic import SemanticFusion
from nearfar.core.annotations import Annotations, Dataset
from nearfar.formats.datasets import read_dataset
from nearfar.formats.detections.reader import read_detections
from nearfar.training.context_fit.fitting import fit_context

MAX_GROWTH = 12
IMAGE_SIZE = {"width": 640, "height": 480}
OBJECT_COUNT = 7  # per image, as in COCO
JOBS = {}


def register_job(name, unit, *sizes):
    """Register a function that prepares an input of a given size, and returns what to time."""
    return lambda prepare: JOBS.setdefault(name, (prepare, unit, sizes))[0]


def list_class_names(class_count):
    return [f"class{index}" for index in range(class_count)]


def generate_boxes(image_count, class_count=80, object_count=OBJECT_COUNT):
    """Return (class ids, boxes as x, y, width and height) for each image."""
    rng, shape = np.random.default_rng(0), (image_count, object_count)
    boxes = rng.uniform([0, 0, 10, 10], [480, 320, 160, 160], (*shape, 4)).round(2)
    class_ids = rng.integers(class_count, size=shape)
    return list(zip(class_ids.tolist(), boxes.tolist(), strict=True))


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else orjson.dumps(content))
    return path


def build_coco_entries(image_count, **fields):
    return [
        {
            "id": image * OBJECT_COUNT + row,
            "image_id": image,
            "category_id": class_id,
            "bbox": box,
            **fields,
        }
        for image, objects in enumerate(generate_boxes(image_count))
        for row, (class_id, box) in enumerate(zip(*objects, strict=True))
    ]


def write_coco_file(directory, image_count):
    content = {
        "images": [{"id": i, "file_name": f"{i}.jpg", **IMAGE_SIZE} for i in range(image_count)],
        "annotations": build_coco_entries(image_count, area=100.0, iscrowd=0),
        "categories": [{"id": i, "name": name} for i, name in enumerate(list_class_names(80))],
    }
    return write_file(directory / "annotations" / "instances_val.json", content)


def generate_scenes(image_count, class_count=80, object_count=OBJECT_COUNT):
    labels = np.array(list_class_names(class_count))
    images = generate_boxes(image_count, class_count, object_count)
    return [
        Scene.of(
            [[x, y, x + width, y + height] for x, y, width, height in boxes],
            labels[class_ids].tolist(),
            np.linspace(0.95, 0.1, object_count),
            source=f"{index}.jpg",
            **IMAGE_SIZE,
        )
        for index, (class_ids, boxes) in enumerate(images)
    ]


def generate_dataset(image_count, class_count=80):
    """Return a dataset, and detections that contain every object twice."""
    ground_truth = generate_scenes(image_count, class_count)
    detections = [
        Scene.of(
            [*scene.boxes, *scene.boxes + 2],
            [*scene.labels] * 2,
            [*scene.scores, *scene.scores * 0.9],
            source=scene.source,
            **IMAGE_SIZE,
        )
        for scene in ground_truth
    ]
    images = [Annotations(scene=scene) for scene in ground_truth]
    return Dataset(
        path=Path("set"), format="coco", images=images, classes=list_class_names(class_count)
    ), detections


def write_rules_file(directory, count, relation="overlaps"):
    """Write a config with one rule per class."""
    class_names = list_class_names(count)
    rules = [f"{name} {relation} {class_names[i - 1]}" for i, name in enumerate(class_names)]
    return write_file(directory / "rules.yaml", yaml.safe_dump({"rules": rules}))


@register_job("read COCO", "images", 1000, 10_000, 100_000)
def read_coco(directory, size):
    file = write_coco_file(directory, size)
    return lambda: read_dataset(file)


@register_job("read COCO with pycocotools", "images", 10_000, 100_000)
def read_pycocotools(directory, size):
    from pycocotools.coco import COCO

    file = write_coco_file(directory, size)
    return lambda: COCO(file)


@register_job("read COCO with supervision", "images", 10_000, 100_000)
def read_supervision(directory, size):
    from supervision import DetectionDataset

    file = write_coco_file(directory, size)
    return lambda: DetectionDataset.from_coco(str(directory), str(file))


@register_job("read COCO results", "images", 10_000, 100_000)
def read_results(directory, size):
    dataset = read_dataset(write_coco_file(directory, size))
    file = write_file(directory / "results.json", build_coco_entries(size, score=0.5))
    return lambda: sum(map(len, read_detections(file, dataset)))


@register_job("read scenes", "images", 1000, 10_000)
def read_scenes(directory, size):
    lines = (orjson.dumps(scene.to_dict()).decode() for scene in generate_scenes(size))
    file = write_file(directory / "scenes.jsonl", "\n".join(lines))
    return lambda: sum(map(len, read_detections(file)))


def write_label_files(directory, size, suffix, format_row, template="{}"):
    for index, objects in enumerate(generate_boxes(size)):
        rows = "\n".join(format_row(class_id, *box) for class_id, box in zip(*objects, strict=True))
        write_file(directory / f"{index:06}{suffix}", template.format(rows))


@register_job("read YOLO", "images", 1000, 10_000)
def read_yolo(directory, size):
    def format_row(class_id, *box):
        return " ".join([str(class_id), *(f"{value / 640:.6f}" for value in box)])

    write_label_files(directory / "labels" / "val", size, ".txt", format_row)
    file = write_file(
        directory / "data.yaml",
        yaml.safe_dump({"val": "images/val", "names": list_class_names(80)}),
    )
    return lambda: read_dataset(file)


@register_job("read KITTI", "images", 1000, 10_000)
def read_kitti(directory, size):
    def format_row(class_id, x, y, width, height):
        return (
            f"Car 0 0 0 {x} {y} {x + width:.2f} {y + height:.2f} 1.5 1.6 4 1 1.7 {class_id + 5} 0"
        )

    write_label_files(directory / "label_2", size, ".txt", format_row)
    return lambda: read_dataset(directory)


@register_job("read VOC", "images", 1000, 10_000)
def read_voc(directory, size):
    def format_row(class_id, x, y, width, height):
        corners = {"xmin": x, "ymin": y, "xmax": x + width, "ymax": y + height}
        box = "".join(f"<{tag}>{value:.0f}</{tag}>" for tag, value in corners.items())
        return f"<object><name>class{class_id}</name><bndbox>{box}</bndbox></object>"

    template = "<annotation><size><width>640</width><height>480</height></size>{}</annotation>"
    write_label_files(directory / "Annotations", size, ".xml", format_row, template)
    return lambda: read_dataset(directory)


@register_job("read a config", "rules", 100, 1000, 10_000)
def read_rules(directory, size):
    file = write_rules_file(directory, size)
    return lambda: load_context(file)


@register_job("fit on labels", "images", 1000, 10_000, 100_000)
def fit_labels(directory, size):
    dataset, _ = generate_dataset(size)
    return lambda: fit_context(dataset)


@register_job("fit on detections", "images", 1000, 10_000)
def fit_detections(directory, size):
    dataset, detections = generate_dataset(size)
    return lambda: fit_context(dataset, detections)


@register_job("fit 1,000 images", "classes and rules", 10, 100, 1000)
def fit_classes(directory, size):
    (dataset, detections), config = (
        generate_dataset(1000, size),
        read_config(write_rules_file(directory, size)),
    )
    return lambda: fit_context(dataset, detections, config)


@register_job("graph of 10,000 images", "classes", 10, 100, 1000)
def build_graph(directory, size):
    ground_truth = generate_scenes(10_000, size)
    return lambda: SemanticFusion().build_adjacency(ground_truth, list_class_names(size))


def prepare_refine(file, detections):
    context = load_context(file)
    return lambda: [context.refine(scene) for scene in detections]


@register_job("refine 100 scenes of 100 boxes", "classes and rules", 10, 100, 1000)
def refine_rules(directory, size):
    return prepare_refine(write_rules_file(directory, size), generate_scenes(100, size, 100))


@register_job("refine 100 scenes with negations", "classes and rules", 10, 100, 1000)
def refine_negations(directory, size):
    return prepare_refine(
        write_rules_file(directory, size, "without"), generate_scenes(100, size, 100)
    )


@register_job("refine 10 scenes by 80 rules", "boxes", 10, 100, 1000)
def refine_boxes(directory, size):
    return prepare_refine(write_rules_file(directory, 80), generate_scenes(10, 80, size))


def measure_cpu_seconds(function):
    """Return the mean over a second of runs. The minimum would favor short jobs' many runs."""
    times = []
    while sum(times) < 1 and len(times) < 20:
        gc.collect()
        start = time.process_time()
        with redirect_stdout(io.StringIO()):
            function()
        times.append(time.process_time() - start)
    return sum(times) / len(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[""])
    parser.add_argument("--shrink", type=int, default=1, help="divides the image counts")
    args = parser.parse_args()
    for name, (prepare, unit, sizes) in JOBS.items():
        if not any(part in name for part in args.jobs):
            continue
        previous_s = None
        for size in (size // args.shrink if unit == "images" else size for size in sizes):
            with tempfile.TemporaryDirectory() as directory:
                cpu_s = measure_cpu_seconds(prepare(Path(directory), size))
            growth = f"{cpu_s / previous_s:5.1f}×" if previous_s else ""
            warning = "  superlinear" if previous_s and cpu_s > MAX_GROWTH * previous_s else ""
            print(f"{name:34}{size:8,} {unit:18}{cpu_s:8.3f} s  {growth}{warning}", flush=True)
            previous_s = cpu_s


if __name__ == "__main__":
    main()
