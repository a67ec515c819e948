import json
from types import SimpleNamespace

import numpy as np
import pytest
import supervision
from helpers.datasets import write_lines
from PIL import Image

import nearfar
from nearfar import InputError, UsageError

NEAR, FAR = [40, 30, 120, 110], [70, 20, 150, 90]


def make_depth_map(*objects, background=50.0):
    depth = np.full((120, 200), background, dtype=np.float32)
    for (left, top, right, bottom), depth_m in objects:
        depth[top:bottom, left:right] = depth_m
    return depth


def order_boxes(boxes, depth, kind="metres", **settings):
    labels = ["car"] * len(boxes)
    return nearfar.order(
        boxes, labels, image_size=(200, 120), depth_map=depth, depth_kind=kind, **settings
    )


def get_depths(scene):
    return scene.depth_m[np.argsort(scene.ids)].tolist()


OCCLUDED = make_depth_map((FAR, 20), (NEAR, 5))


def test_robust_method_ignores_large_occluder():
    scene = order_boxes([FAR, NEAR], OCCLUDED)
    assert get_depths(scene) == [20, 5]
    assert scene.relation(1, 0)[2:] == ("in_front_of", 1)


def test_robust_method_ignores_undetected_occluder():
    assert get_depths(order_boxes([FAR], OCCLUDED)) == [20]


def test_robust_method_separates_nested_boxes():
    bus, person = [20, 10, 180, 110], [40, 15, 160, 108]
    assert get_depths(order_boxes([bus, person], make_depth_map((bus, 12), (person, 3)))) == [12, 3]


def test_robust_method_separates_thin_object_from_background():
    cross = make_depth_map(([95, 20, 105, 100], 7), ([60, 55, 140, 65], 7))
    assert get_depths(order_boxes([[60, 20, 140, 100]], cross)) == [7]


def test_central_mean_averages_central_region():
    # The central region of FAR is 40 columns wide, and NEAR occludes 30 of them.
    assert get_depths(order_boxes([FAR], OCCLUDED, depth_method="central-mean")) == [
        (30 * 5 + 10 * 20) / 40
    ]


@pytest.mark.parametrize("method", ["robust", "central-mean"])
@pytest.mark.parametrize("hole", [0, -1, np.nan, np.inf])
def test_methods_ignore_invalid_pixels(method, hole):
    depth = make_depth_map((NEAR, 5))
    depth[np.random.default_rng(0).random(depth.shape) < 0.97] = hole
    assert get_depths(order_boxes([NEAR], depth, depth_method=method)) == [5]


def test_object_without_valid_pixels_falls_back_to_orderer():
    small, large = [150, 58, 160, 66], [20, 50, 100, 115]
    scene = order_boxes([small, large], make_depth_map((small, 0), (large, 0.5)))
    assert [(obj.id, obj.depth_m) for obj in scene.objects] == [(1, 0.5), (0, None)]
    assert 1 < scene.order[1] < 10


def test_inverse_depth_gives_order_without_metric_depth():
    scene = order_boxes([FAR, NEAR], 300 / OCCLUDED, "inverse")
    assert (scene.ids.tolist(), scene.depth_m) == ([1, 0], None)
    assert scene.order[1] / scene.order[0] == pytest.approx(4)
    with pytest.raises(UsageError, match="inverse depth has none"):
        order_boxes([FAR], OCCLUDED, "inverse", same_depth="2.5m")


def test_depth_map_formats_give_equal_depths(tmp_path):
    millimeters = (OCCLUDED * 1000).astype(np.uint16)
    millimeters[::2] = 65535
    Image.fromarray(millimeters).save(tmp_path / "mm.png")
    np.save(tmp_path / "m.npy", np.asfortranarray(OCCLUDED[None, ..., None].astype(">f8")))
    assert get_depths(order_boxes([FAR, NEAR], tmp_path / "mm.png", depth_scale=1000)) == [20, 5]
    assert get_depths(order_boxes([FAR, NEAR], tmp_path / "m.npy")) == [20, 5]
    assert get_depths(order_boxes([FAR, NEAR], OCCLUDED.astype(np.float16).tolist())) == [20, 5]


def test_order_is_invariant_to_input_order_with_degenerate_boxes():
    boxes = np.array([FAR, NEAR, [-30, -30, 20, 20], [10, 10, 10, 10], [300, 5, 320, 30]])
    first = order_boxes(boxes, OCCLUDED)
    for seed in range(3):
        shuffled = order_boxes(np.random.default_rng(seed).permutation(boxes), OCCLUDED)
        assert shuffled.boxes.tolist() == first.boxes.tolist()
        assert shuffled.order.tolist() == first.order.tolist()
    assert len(order_boxes([], OCCLUDED)) == 0


def test_order_rejects_invalid_depth_maps(tmp_path):
    Image.new("L", (200, 120)).save(tmp_path / "gray.png")
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    (tmp_path / "empty.npy").touch()
    np.savez(tmp_path / "other.npz", normals=OCCLUDED)
    for depth, message in [
        (OCCLUDED.T, "the image is 200×120, but its depth map is 120×200"),
        (OCCLUDED * 0, "only holes"),
        (np.dstack([OCCLUDED] * 3), "one number per pixel"),
        (tmp_path / "gray.png", "not a 16-bit grayscale PNG"),
        (tmp_path / "pickle.npy", "not an NPY of numbers"),
        (tmp_path / "empty.npy", "not an NPY of numbers"),
        (tmp_path / "other.npz", "not an NPZ with an array 'depth'"),
        (tmp_path / "absent.png", "No such file"),
    ]:
        with pytest.raises(InputError, match=message):
            order_boxes([FAR], depth)


@pytest.mark.parametrize(
    ("depth", "settings", "message"),
    [
        (OCCLUDED, {"kind": None}, "say what the depth maps hold"),
        (OCCLUDED.astype(np.uint16), {}, "the value of one metre"),
        (OCCLUDED, {"depth_scale": 0}, "positive"),
        (OCCLUDED, {"depth_method": "central"}, "did you mean 'central-mean'"),
        (OCCLUDED, {"camera_height_m": 2}, "cannot be combined with a depth map"),
        (None, {}, "need a `depth_map`"),
    ],
)
def test_order_rejects_missing_or_conflicting_depth_options(depth, settings, message):
    with pytest.raises(UsageError, match=message):
        order_boxes([FAR], depth, **settings)


@pytest.mark.parametrize("method", ["robust", "central-mean"])
@pytest.mark.parametrize("depth", [OCCLUDED[::2, ::2], OCCLUDED.repeat(3, 0).repeat(3, 1)])
def test_resized_depth_map_gives_equal_depths(depth, method):
    expected = get_depths(order_boxes([FAR, NEAR], OCCLUDED, depth_method=method))
    actual = get_depths(order_boxes([FAR, NEAR], depth, depth_method=method))
    assert actual == pytest.approx(expected)


def order_files(run_command, directory, kind="metres"):
    """Return the depths of FAR and NEAR in `a.jpg`, by the maps in `directory`."""
    objects = [{"label": "car", "box": box} for box in (FAR, NEAR)]
    scene = {"source": "a.jpg", "width": 200, "height": 120, "objects": objects}
    path = write_lines(directory / "in.jsonl", [scene])
    arguments = ("--depth-maps", directory, "--depth-kind", kind, "--json")
    status, out, errors = run_command("order", path, *arguments)
    assert (status, errors) == (0, "")
    return [obj["order"] for obj in sorted(json.loads(out)["objects"], key=lambda obj: obj["id"])]


def test_depth_anything_map_is_preferred_to_its_visualization(tmp_path, run_command):
    np.save(tmp_path / "a_raw_depth_meter.npy", OCCLUDED)
    Image.new("RGB", (450, 120)).save(tmp_path / "a.png")
    assert order_files(run_command, tmp_path) == [20, 5]


# A frame at 7 m around an opening at 30 m, which fills most of the box and ends inside it.
FRAME_BOX = [60, 20, 140, 100]
FRAME_DEPTH = make_depth_map((FRAME_BOX, 7), ([64, 24, 136, 96], 30))
FRAME_MASK = FRAME_DEPTH == 7


def order_masks(masks, depth=FRAME_DEPTH):
    boxes = np.array([FRAME_BOX] * len(masks), dtype=float)
    detections = supervision.Detections(boxes, np.array(masks), class_id=np.arange(len(masks)))
    return nearfar.order(detections, image_size=(200, 120), depth_map=depth, depth_kind="metres")


@pytest.mark.parametrize("depth", [FRAME_DEPTH, FRAME_DEPTH[::2, ::2]])
def test_order_measures_supervision_detections_under_their_masks(depth):
    assert get_depths(order_boxes([FRAME_BOX], depth)) == [30]
    is_opening, is_empty = FRAME_DEPTH == 30, FRAME_DEPTH == 0
    assert get_depths(order_masks([is_opening, FRAME_MASK, is_empty], depth)) == [30, 7, 30]


def test_order_gives_no_depth_for_mask_over_holes():
    scene = order_masks([FRAME_MASK, FRAME_DEPTH == 30], np.where(FRAME_MASK, 0, FRAME_DEPTH))
    assert {obj.id: obj.depth_m for obj in scene.objects} == {0: None, 1: 30}


def test_order_rejects_mask_of_another_aspect_ratio():
    with pytest.raises(InputError, match=r"a mask has the shape \(200, 120\)"):
        order_masks([FRAME_MASK.T])


def test_order_reads_depth_pro_archive(tmp_path, run_command):
    np.savez_compressed(tmp_path / "a", depth=OCCLUDED)
    assert order_files(run_command, tmp_path) == [20, 5]


def test_order_reads_monodepth2_disparity(tmp_path, run_command):
    np.save(tmp_path / "a_disp.npy", 1 / OCCLUDED[None, None, ::2, ::2])
    assert order_files(run_command, tmp_path, "inverse") == pytest.approx([20, 5])


def test_order_accepts_map_rounded_to_patch_size():
    resized = Image.fromarray(OCCLUDED).resize((62 * 14, 37 * 14), Image.Resampling.NEAREST)
    assert get_depths(order_boxes([FAR, NEAR], np.asarray(resized))) == [20, 5]


def test_order_measures_ultralytics_result_under_letterboxed_mask():
    boxes = SimpleNamespace(xyxy=np.array([FRAME_BOX]), cls=np.zeros(1), conf=np.ones(1))
    masks = SimpleNamespace(data=np.pad(FRAME_MASK[::2, ::2], [(20, 20), (0, 0)])[None] * 1.0)
    result = SimpleNamespace(orig_shape=(120, 200), names={0: "gate"}, boxes=boxes, masks=masks)
    assert get_depths(nearfar.order([result], depth_map=FRAME_DEPTH, depth_kind="metres")) == [7]


def test_order_measures_torchvision_output_under_soft_mask():
    output = {"boxes": [FRAME_BOX], "masks": np.where(FRAME_MASK, 0.9, 0.1)[None, None]}
    options = {"image_size": (200, 120), "depth_map": FRAME_DEPTH, "depth_kind": "metres"}
    assert get_depths(nearfar.order(output, **options)) == [7]
