import json
import math

import numpy as np
import pytest
from helpers.datasets import make_coco, write_file
from helpers.videos import write_video
from PIL import Image

import nearfar
from nearfar import Scene, Tolerance
from nearfar.core.boxes import compute_iou
from nearfar.core.camera import estimate_focal
from nearfar.detectors.base import Detector, build_scene
from nearfar.detectors.crops import CropDetections, merge_crops
from nearfar.detectors.tiling import plan_tiles
from nearfar.pipeline import factory
from nearfar.pipeline.predictor import Predictor

WIDTH, HEIGHT, TILE_SIZE, OBJECT_HEIGHT_M = 1600, 900, 300, 1.7


class RectangleDetector(Detector):
    """Detects each gray level as an object, if it is 12 px high after resizing to `pixels`."""

    classes, threshold, same_depth, pixels = ("car", "person"), 0.3, Tolerance(2.5, "m"), 300**2

    def __init__(self):
        self.input_shapes = []

    def detect(self, frame):
        self.input_shapes.append(frame.rgb.shape[:2])
        gray, boxes = frame.rgb[..., 0], []
        for level in np.flatnonzero(np.bincount(gray.ravel()))[1:] if gray.min() == 0 else ():
            columns, rows = (np.flatnonzero((gray == level).any(axis)) for axis in (0, 1))
            if len(rows) * math.sqrt(self.pixels / (frame.width * frame.height)) >= 12:
                boxes.append([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1])
        scene = build_scene(frame, boxes, ["car"] * len(boxes), [0.9] * len(boxes))
        focal_px = frame.focal_px or estimate_focal(frame.width, frame.height)
        order = focal_px * OBJECT_HEIGHT_M / (scene.boxes[:, 3] - scene.boxes[:, 1])
        return scene.ordered(order, self.same_depth, depth_m=frame.focal_px and order)


def draw_rectangles(boxes):
    rgb = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for level, (left, top, right, bottom) in enumerate(boxes, 1):
        rgb[top:bottom, left:right] = level
    return rgb


def merge_objects(full, region, cropped):
    """Merge two passes, each a list of (label, box, score, depth)."""

    def to_scene(objects):
        labels, boxes, scores, depths = zip(*objects, strict=True)
        scene = Scene.of(boxes, labels, scores, width=600, height=600, focal_px=500)
        return scene.ordered(depths, Tolerance(2.5, "m"), depth_m=depths)

    crop = CropDetections(region, to_scene(cropped), np.zeros(len(cropped), bool))
    return merge_crops(RectangleDetector(), to_scene(full), [crop])


@pytest.mark.parametrize("size", [(3840, 2160), (961, 10), (500, 2000), (1681, 1680)])
def test_plan_tiles_covers_the_image_with_a_quarter_of_overlap(size):
    tiles = np.array(plan_tiles(*size, 960))
    assert (tiles[:, 2:] - tiles[:, :2] == np.minimum(size, 960)).all()
    assert (*tiles.min(0)[:2], *tiles.max(0)[2:]) == (0, 0, *size)
    assert all((np.diff(np.unique(starts)) <= 720).all() for starts in tiles.T[:2])


@pytest.mark.parametrize("seed", range(4))
def test_predict_tile_size_detects_each_object_once_with_full_image_depths(seed):
    # One rectangle per cell. Many are wider than the overlap, and too low for the full image.
    random = np.random.default_rng(seed)
    cells = np.array([(x, y) for x in range(0, WIDTH, 400) for y in range(0, HEIGHT, 225)])
    corners = cells + random.integers(0, (200, 100), cells.shape)
    boxes = np.hstack([corners, corners + random.integers((10, 16), (190, 70), cells.shape)])
    predictor, image = Predictor(RectangleDetector()), draw_rectangles(boxes)
    scene = predictor.predict(image, tile_size=TILE_SIZE)
    assert len(predictor.predict(image)) < len(boxes)
    assert sorted(scene.boxes.tolist()) == sorted(boxes.tolist())
    expected = estimate_focal(WIDTH, HEIGHT) * OBJECT_HEIGHT_M / np.diff(scene.boxes[:, 1::2])[:, 0]
    assert scene.order == pytest.approx(expected, abs=1e-3)
    assert (scene.depth_m, scene.focal_px) == (None, None)


def test_predict_tile_size_keeps_an_object_larger_than_a_tile_in_one_piece():
    box, predictor = [200, 100, 1100, 700], Predictor(RectangleDetector())
    scene = predictor.predict(draw_rectangles([box]), tile_size=TILE_SIZE, focal_px=600)
    assert (scene.boxes.tolist(), scene.depth_m.tolist()) == ([box], [1.7])


def test_merge_crops_keeps_overlapping_classes_and_merges_a_class_change():
    box, other = [100, 100, 160, 160], [200, 100, 260, 160]
    full = [("car", box, 0.9, 10), ("car", other, 0.5, 20)]
    cropped = [("person", box, 0.8, 11), ("car", box, 0.6, 10), ("person", other, 0.7, 20)]
    scene = merge_objects(full, (0, 0, 300, 300), cropped)
    assert [(obj.label, obj.score) for obj in scene.objects] == [
        ("car", 0.9),
        ("person", 0.8),
        ("person", 0.7),
    ]


def test_merge_crops_removes_a_fragment_that_ends_short_of_the_border():
    full, fragment = ("car", [250, 100, 400, 160], 0.5, 10), ("car", [250, 100, 290, 160], 0.9, 15)
    assert merge_objects([full], (0, 0, 300, 300), [fragment]).boxes.tolist() == [full[1]]


def test_merge_crops_brings_crop_depths_to_the_scale_of_the_full_image():
    boxes = [[left, 100, left + 40, 160] for left in (10, 60, 110, 160)]
    full = [("car", box, 0.5, 10) for box in boxes[:3]]
    cropped = [("car", box, 0.9, depth) for box, depth in zip(boxes, [20, 20, 20, 40], strict=True)]
    # Three references halve the crop's depths, against a prior that weighs as much as one.
    expected = [10, 10, 10, 40 * 0.5 ** (3 / 4)]
    assert merge_objects(full, (0, 0, 300, 300), cropped).depth_m == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("name", ["a.jpg", "a.mp4"])
def test_tile_size_flag_decodes_at_full_size(tmp_path, monkeypatch, run_command, name):
    detector, path, image = RectangleDetector(), tmp_path / name, draw_rectangles([])
    monkeypatch.setattr(factory, "load", lambda *_, **__: Predictor(detector))
    write_video(path, [image]) if name == "a.mp4" else Image.fromarray(image).save(path)
    assert run_command("predict", path, "--tile-size", 900)[0] == 0
    assert detector.input_shapes == [(HEIGHT, WIDTH)] + [(900, 900)] * 3
    status, _, errors = run_command("predict", path, "--tile-size", 0)
    assert (status, "--tile-size 0 must be an integer of at least 64" in errors) == (2, True)


def test_eval_tile_size_detects_small_objects(tmp_path, monkeypatch, run_command):
    monkeypatch.setattr(factory, "load", lambda *_, **__: Predictor(RectangleDetector()))
    content = make_coco([(1, 3, [700, 400, 20, 20], {})])
    content["images"][0] |= {"file_name": "1.png", "width": WIDTH, "height": HEIGHT}
    Image.fromarray(draw_rectangles([[700, 400, 720, 420]])).save(tmp_path / "1.png")
    command = ("eval", write_file(tmp_path / "set.json", content), "--model", "street", "--json")
    results = [run_command(*command, *flags)[1] for flags in ([], ["--tile-size", TILE_SIZE])]
    assert [json.loads(result)["ap50"] for result in results] == pytest.approx([0, 1])


def test_street_tile_size_detects_small_objects_in_a_large_image(request):
    example = Image.open(request.config.rootpath / "examples" / "street.jpg")
    image, predictor = Image.new("RGB", (3000, 2000), (114, 114, 114)), nearfar.load("street")
    image.paste(example, (1000, 600))
    expected = predictor.predict(example, focal_px=1000, threshold=0.5)
    (scene,) = predictor.predict_many([image], focal_px=1000, tile_size=800)
    overlaps = compute_iou(expected.boxes + np.tile([1000, 600], 2), scene.boxes)
    assert len(expected) >= 6
    assert (overlaps > 0.5).sum(axis=1).tolist() == [1] * len(expected)
    # The bound on street's depths for a resized image.
    assert np.median(scene.depth_m[overlaps.argmax(1)] / expected.depth_m) == pytest.approx(1, 0.15)
