"""The manual's examples, run as written and in each page's order, on small fixture files."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import supervision as sv
import typer
import yaml
from helpers.datasets import (
    format_kitti_row,
    make_coco,
    write_file,
    write_image,
    write_kitti,
    write_lines,
)
from helpers.synthetic_scenes import draw_streets
from helpers.videos import make_gray_frame, write_video
from PIL import Image
from scipy.io import savemat

from nearfar import Scene
from nearfar.cli.app import app
from nearfar.context.config import parse_config
from nearfar.formats.datasets import read_dataset, yolo
from nearfar.training.recipes import read_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
IMAGE_SIZE, BOXES = (200, 100), [[20, 30, 90, 90], [120, 40, 135, 70]]
# These download, train or need missing inputs. For such a command, only the options are parsed.
SKIP_PATTERN = re.compile(
    r"general|PekingU|rtsp:|--ray|nearfar train|runs/(?!detect)|test\.json|citypersons_plus\."
)


def write_doors_dataset(directory):
    """Write a YOLO dataset of the stored keypoint model's classes, and that model."""
    shutil.unpack_archive(ROOT / "tests/stored/format1/keypoint.zip", directory / "best.onnx")
    for split, count in (("train", 20), ("val", 2)):
        dataset = read_dataset(draw_streets(directory / split, count))
        shutil.copytree(directory / split / "images", directory / "doors/images" / split)
        for labels in dataset.images:
            rows = yolo.to_rows(labels.scene, [*map(dataset.classes.index, labels.scene.labels)])
            write_file(directory / f"doors/labels/{split}/{labels.image.stem}.txt", "\n".join(rows))
    write_file(
        directory / "doors/data.yaml", "train: images/train\nval: images/val\nnames: [post, crate]"
    )


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    write_doors_dataset(directory)
    for name in ("photos/a.jpg", "test/b.jpg", "more/c/d.png", "hall.jpg"):
        write_image(directory / name, IMAGE_SIZE)
    shutil.copytree(ROOT / "examples", directory / "examples")
    shutil.copytree(ROOT / "tests/stored/format1/orderer", directory / "my-orderer")
    for name in ("dashcam.mp4", "drive.mp4", "examples/street.mp4"):
        write_video(directory / name, [make_gray_frame(100, IMAGE_SIZE)] * 2)
    cars = format_kitti_row("Car", BOXES[0], 9) + format_kitti_row("Car", BOXES[1], 20)
    write_kitti(directory / "kitti", {"000000": cars}, (160, 96))
    write_file(directory / "kitti/ImageSets/val.txt", "000000")
    for name in ("val.json", "coco/annotations/instances_val2017.json"):
        write_file(directory / name, make_coco([(1, 1, [20, 30, 70, 60], {})]))
    detection = {"image_id": 1, "category_id": 1, "bbox": [20, 30, 70, 60], "score": 0.9}
    write_file(directory / "results.json", [detection])
    pedestrian = np.uint16([[1, *BOXES[0], 1, *BOXES[0]]])
    cells = [[{"cityname": "a", "im_name": f"{name}.png", "bbs": pedestrian} for name in "ab"]]
    savemat(directory / "anno_val.mat", {"anno_val_aligned": np.array(cells, dtype=object)})
    for name in ("scenes.jsonl", "detections.jsonl"):
        write_lines(directory / name, [build_namespace()["scenes"][0].to_dict()])
    write_file(directory / "runs/detect/predict/labels/a.txt", "0 0.5 0.5 0.2 0.4 0.9")
    (directory / "depth").mkdir()
    Image.fromarray(np.full(IMAGE_SIZE[::-1], 9000, np.uint16)).save(directory / "depth/a.png")
    return directory


def build_namespace():
    labels = np.array(["car", "person"])
    scores, data = np.array([0.9, 0.6]), {"class_name": labels}
    detections = sv.Detections(np.array(BOXES, dtype=float), confidence=scores, data=data)
    scene = Scene.of(
        BOXES, labels.tolist(), scores, width=IMAGE_SIZE[0], height=IMAGE_SIZE[1], source="a.jpg"
    )
    return {
        "detections": detections,
        "your_frames": [(0.0, detections), (0.1, detections)],
        "scenes": [scene],
        "size": IMAGE_SIZE,
        "depth": np.full(IMAGE_SIZE[::-1], 9.0),
    }


def check_options(arguments):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    params = command.make_context("nearfar", arguments).params
    if "recipe" in params:
        file = ROOT / params["recipe"]
        read_recipe(file if file.is_file() else params["recipe"], params["overrides"] or ())


def run_script(script, run_command):
    for line in script.splitlines():
        tokens = shlex.split(line.partition(" > ")[0], comments=True)
        if "nearfar" in tokens:
            arguments = tokens[tokens.index("nearfar") + 1 :]
            if SKIP_PATTERN.search(line) or " data.yaml" in line:
                check_options(arguments)
            else:
                status, _, errors = run_command(*arguments)
                assert status == 0, (line, errors)
        assert all((ROOT / token).exists() for token in tokens if token.startswith("benchmarks/"))


def run_python(program, namespace):
    for statement in ast.parse(program).body:
        if not SKIP_PATTERN.search(source := ast.unparse(statement)):
            exec(source, namespace)


def validate_yaml(text):
    content = yaml.safe_load(text)
    if "kind" in content:
        read_recipe(write_file(Path("recipe.yaml"), text))
    else:
        parse_config(content.get("context", content), "the manual")
        write_file(Path("rules.yaml"), text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run(page, example_files, tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "cwd"))
    namespace = build_namespace()
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M):
        if language == "sh":
            run_script(text, run_command)
        elif language == "python":
            run_python(text, namespace)
        elif language == "yaml":
            validate_yaml(text)
    if page.stem == "context":
        assert Path("better.jsonl").read_text().count('"links"') == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs
