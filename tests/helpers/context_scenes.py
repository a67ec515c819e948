"""Synthetic rooms with doors and handles, and detections with low scores for the handles."""

from pathlib import Path

import numpy as np

from nearfar import Scene
from nearfar.context.config import parse_config
from nearfar.core.annotations import Annotations, Dataset
from nearfar.pipeline.api import Context

SIZE = {"width": 640, "height": 480}


def build_scene(*objects, **fields):
    """Build a scene from (label, box) or (label, box, score) tuples."""
    scores = [obj[2] if len(obj) > 2 else 0.9 for obj in objects]
    labels, boxes = [obj[0] for obj in objects], [obj[1] for obj in objects]
    return Scene.of(boxes, labels, scores, **(SIZE | fields))


def build_context(*rules, **settings):
    return Context(parse_config({"rules": list(rules), **settings}, "test.yaml"))


def get_links(scene):
    return [(link["rule"], link["target"], link["anchor"]) for link in scene.extras["links"]]


def generate_rooms(count, seed=0, *, ambiguous=True):
    """Return a dataset and detections. With `ambiguous`, false positives score like true ones."""
    rng = np.random.default_rng(seed)
    annotations, detections = [], []
    for image_id in range(count):
        left, top = rng.uniform(20, 480), rng.uniform(20, 120)
        corners = [(left + rng.uniform(5, 100), top + rng.uniform(100, 200))]
        corners.append(((left + rng.uniform(200, 400)) % 620, top + rng.uniform(100, 200)))
        handle, false_positive = ([x, y, x + 14, y + 20] for x, y in corners)
        x, y = rng.uniform(0, 600), rng.uniform(0, 440)
        ground_truth = [("door", [left, top, left + 120, top + 300]), ("handle", handle)]
        ground_truth.append(("fly", [x, y, x + 30, y + 30]))
        scores = (rng.uniform(0.7, 1), rng.uniform(0.1, 0.6), rng.uniform(0.5, 1))
        detected = [(*obj, score) for obj, score in zip(ground_truth, scores, strict=True)]
        detected.append(("handle", false_positive, rng.uniform(0.1, 0.6) if ambiguous else 0.05))
        annotations.append(
            Annotations(
                scene=build_scene(*ground_truth, source=f"{image_id}.jpg"), image_id=image_id
            )
        )
        detections.append(build_scene(*detected, source=f"{image_id}.jpg"))
    classes = ("door", "handle", "fly")
    dataset = Dataset(path=Path("rooms.json"), format="coco", images=annotations, classes=classes)
    return dataset, detections
