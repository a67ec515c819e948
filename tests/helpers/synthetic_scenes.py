"""A synthetic dataset with exact ground truth: colored rectangles on a ground plane."""

import json

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT, FOCAL = 192, 160, 200.0
COLORS = {"post": (230, 30, 30), "crate": (30, 30, 230)}
SIZES_M = {"post": (0.8, 2.0), "crate": (1.4, 1.2)}


def draw_streets(directory, count, seed=0):
    """Write images and their COCO file, with depths, and return the file's path."""
    rng = np.random.default_rng(seed)
    (directory / "images").mkdir(parents=True)
    images, annotations = [], []
    for image_id in range(count):
        image = Image.new("RGB", (WIDTH, HEIGHT), (114, 114, 114))
        for center_x in (48, 144):
            category = int(rng.integers(2))
            name, depth = list(COLORS)[category], rng.uniform(4, 12)
            width, height = (round(FOCAL * side / depth) for side in SIZES_M[name])
            left, top = center_x - width // 2, 70 + round(FOCAL * 1.5 / depth) - height
            corners = (left, top, left + width - 1, top + height - 1)
            ImageDraw.Draw(image).rectangle(corners, COLORS[name])
            box = {"bbox": [left, top, width, height], "depth_m": depth}
            annotations.append(
                {"id": len(annotations), "image_id": image_id, "category_id": category, **box}
            )
        image.save(directory / "images" / f"{image_id}.png")
        camera = {"width": WIDTH, "height": HEIGHT, "focal_px": FOCAL}
        images.append({"id": image_id, "file_name": f"{image_id}.png", **camera})
    categories = [{"id": index, "name": name} for index, name in enumerate(COLORS)]
    path = directory / "labels.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return path
