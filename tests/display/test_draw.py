import numpy as np
import pytest
from PIL import Image

import nearfar
from nearfar import InputError, Scene, Tolerance
from nearfar.core.boxes import intersect_boxes
from nearfar.display.primitives import LabelBox

GRAY = (90, 90, 90)
TOLERANCE = Tolerance(2.5, "m")


def make_scene(boxes, depths, size=(640, 480), labels=None):
    scene = Scene.of(boxes, labels or ["car"] * len(boxes), width=size[0], height=size[1])
    return scene.ordered(depths, TOLERANCE, depth_m=depths)


def make_random_scene(count, size, seed=0):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-0.1, 1, (count, 2)) * size
    boxes = np.hstack([corners, corners + rng.uniform(0, 0.25, (count, 2)) * size])
    return make_scene(boxes, rng.uniform(2, 60, count), size)


def draw_on_gray(scene, size=None, **options):
    source = Image.new("RGB", size or (scene.width, scene.height), GRAY)
    return nearfar.draw(scene, source, **options)


@pytest.fixture
def drawn_labels(monkeypatch):
    """The badge, text and rectangle of each drawn label, except the legend's."""
    labels, draw_at = [], LabelBox.draw_at

    def record_label(label_box, canvas, left, top):
        if label_box.text not in ("near", "far"):
            labels.append(
                (label_box.badge, label_box.text, [left, top, *np.add((left, top), label_box.size)])
            )
        draw_at(label_box, canvas, left, top)

    monkeypatch.setattr(LabelBox, "draw_at", record_label)
    return labels


TWO_CARS = make_scene([[400, 200, 460, 260], [100, 200, 300, 400]], [30.0, 8.0])


@pytest.mark.parametrize("scale", [0.5, 1, 4])
def test_draw_colors_near_warm_and_far_cool_at_any_scale(scale):
    image = draw_on_gray(TWO_CARS, (int(640 * scale), int(480 * scale)))
    near, far, inside = (image.getpixel((x * scale, 230 * scale)) for x in (100, 400, 200))
    assert near[0] > near[2] + 100 and far[2] > far[0] + 50 and inside == GRAY


def test_draw_centers_keypoint_on_bottom_edge():
    pixel_row = np.asarray(draw_on_gray(TWO_CARS))[402, 100:300]
    assert np.flatnonzero((pixel_row != GRAY).any(axis=1)).mean() == pytest.approx(100, abs=1)


def test_draw_fades_occluded_edge():
    image = draw_on_gray(make_scene([[100, 200, 300, 400], [250, 250, 400, 350]], [8.0, 30.0]))
    occluded, visible = (image.getpixel((x, 349))[2] for x in (270, 370))
    assert GRAY[2] < occluded < visible == 255


def test_draw_labels_show_rank_depth_and_relation(drawn_labels):
    without_arrows = draw_on_gray(TWO_CARS)
    assert [label[:2] for label in drawn_labels] == [("1", "car 8.0 m"), ("2", "car 30.0 m")]
    assert draw_on_gray(TWO_CARS, arrows=True) != without_arrows
    assert drawn_labels[-1][:2] == ("100%", "1 in front of 2")


def test_draw_arrows_join_adjacent_ranks_in_large_scene(drawn_labels):
    boxes = [[60 * n, 200, 60 * n + 40, 300] for n in range(10)]
    draw_on_gray(make_scene(boxes, np.arange(1.0, 11) * 5), arrows=True)
    pairs = [text for badge, text, _ in drawn_labels if badge.endswith("%")]
    assert pairs == [f"{rank} < {rank + 1}" for rank in range(1, 10)]


@pytest.mark.parametrize("size", [(96, 64), (1242, 375), (720, 1280)])
@pytest.mark.parametrize("count", [4, 30, 300])
def test_draw_keeps_labels_inside_image_without_overlap(drawn_labels, size, count):
    draw_on_gray(make_random_scene(count, size, seed=count), arrows=True)
    rectangles = np.array([rectangle for *_, rectangle in drawn_labels], dtype=float)
    assert len(rectangles) >= (3 if size[0] < 100 else min(count * 0.8, 80))
    assert (rectangles >= 0).all() and (rectangles[:, 2:] <= size).all()
    assert not np.triu(intersect_boxes(rectangles, rectangles), 1).any()


def test_draw_accepts_every_image_type_without_modifying_it(tmp_path):
    image = Image.new("RGB", (640, 480), GRAY)
    image.save(tmp_path / "a.png")
    array = np.array(image)
    for source in (image, array, array[..., 0], tmp_path / "a.png"):
        assert nearfar.draw(TWO_CARS, source) == draw_on_gray(TWO_CARS)
    assert image.getcolors() == [(640 * 480, GRAY)] and (array == 90).all()


def test_draw_handles_empty_and_degenerate_scenes(drawn_labels):
    assert draw_on_gray(make_scene([], []), arrows=True).getcolors() == [(640 * 480, GRAY)]
    assert draw_on_gray(make_random_scene(5, (1, 1)), arrows=True).size == (1, 1)
    draw_on_gray(Scene.of([[9, 99, 50, 150]], ["tür"], width=640, height=480), arrows=True)
    assert [label[:2] for label in drawn_labels] == [("", "tür")]
    boxes = [[0, 0, 640, 480], [0, 0, 640, 480], [-90, -90, -9, -9], [5, 5, 5, 5]]
    draw_on_gray(make_scene(boxes, [5, 5, 9, 9], labels=["a\nb", "x" * 999, "", "c"]), arrows=True)
    assert {badge for badge, *_ in drawn_labels[1:3]} == {"1", "2"}


def test_draw_rejects_other_aspect_ratio():
    with pytest.raises(InputError, match=r"640×480 and the image is 480×640"):
        draw_on_gray(TWO_CARS, (480, 640))
