"""Builders of small annotated datasets with blank images."""

import json

from PIL import Image

CALIBRATION = "P0: 1 0 0 0 0 1 0 0 0 0 1 0\nP2: 700 0 600 45 0 700 170 0.2 0 0 1 0.003\n"


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def write_lines(path, scenes):
    return write_file(path, "".join(json.dumps(scene) + "\n" for scene in scenes))


def write_image(path, size, orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    Image.new("RGB", size).save(path, exif=exif)
    return path


def format_kitti_row(name, box, z, score=""):
    return f"{name} 0.00 0 1.5 {' '.join(map(str, box))} 1.5 1.6 4.0 1.0 1.7 {z} 1.6 {score}\n"


def write_kitti(root, frames, size=(1242, 375)):
    """`frames` maps a name to its label file's text. A size of None omits the images."""
    for name, text in frames.items():
        write_file(root / "training" / "label_2" / f"{name}.txt", text)
        write_file(root / "training" / "calib" / f"{name}.txt", CALIBRATION)
        if size:
            write_image(root / "training" / "image_2" / f"{name}.png", size)
    return root


def make_coco(annotations, images=(1,), size=(200, 100)):
    """`annotations` are (image id, category id, bbox, extra keys); 1 is person, 3 is car."""
    return {
        "images": [
            {"id": image_id, "file_name": f"{image_id}.jpg", "width": size[0], "height": size[1]}
            for image_id in images
        ],
        "annotations": [
            {"id": annotation_id, "image_id": image, "category_id": category, "bbox": box, **extras}
            for annotation_id, (image, category, box, extras) in enumerate(annotations, 1)
        ],
        "categories": [{"id": 1, "name": "person"}, {"id": 3, "name": "car"}],
    }


def write_yolo(root, files, size=(200, 100)):
    """`files` maps a val image's name to its label file's text, or to None for no file."""
    for name, text in files.items():
        if size:
            write_image(root / "images" / "val" / f"{name}.jpg", size)
        if text is not None:
            write_file(root / "labels" / "val" / f"{name}.txt", text)
    return write_file(root / "data.yaml", "val: images/val\nnames: [door, handle]\n")
