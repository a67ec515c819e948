import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from nearfar.core.errors import InputError, UsageError
from nearfar.core.scene import Scene
from nearfar.ordering.orderer import load_orderer

WIDTH, HEIGHT, FOCAL = 1600, 900, 1200.0
CAR, PERSON, CUP, BOTTLE = (
    (1.5, 1.75, 4.2),
    (1.72, 0.55, 0.4),
    (0.1, 0.08, 0.08),
    (0.25, 0.07, 0.07),
)
STREET = [("car", CAR, -3.4, 11), ("car", CAR, 0.2, 22), ("person", PERSON, 5, 16),
          ("car", CAR, 3.6, 38), ("car", CAR, -7, 29)]  # fmt: skip
HALL = [("person", PERSON, x, z) for x, z in [(-2, 6), (1, 8), (4, 10.5), (-4, 13), (0.5, 17)]]
TABLE = [("cup", CUP, -0.15, 0.5), ("bottle", BOTTLE, 0.2, 0.75), ("cup", CUP, 0.1, 0.6),
         ("bottle", BOTTLE, -0.3, 0.95), ("cup", CUP, 0, 1.1)]  # fmt: skip
VIEWS = {"dashcam": (STREET, 1.4, 0), "wall": (HALL, 4.5, 22), "table": (TABLE, 0.4, 25)}


def project_scene(objects, camera_height, pitch_deg, roll_deg=0):
    """Project cuboids on the ground with a pinhole camera. Return the scene and true depths."""
    pitch, roll = np.radians([pitch_deg, roll_deg])
    pitch_matrix = [
        [1, 0, 0],
        [0, np.cos(pitch), -np.sin(pitch)],
        [0, np.sin(pitch), np.cos(pitch)],
    ]
    roll_matrix = [[np.cos(roll), -np.sin(roll), 0], [np.sin(roll), np.cos(roll), 0], [0, 0, 1]]
    boxes, depths = [], []
    for _, (height, width, length), x, z in objects:
        corners = [
            (x + dx * width, camera_height - dy * height, z + dz * length)
            for dx in (-0.5, 0.5)
            for dy in (0, 1)
            for dz in (-0.5, 0.5)
        ]
        points = corners @ (np.array(roll_matrix) @ pitch_matrix).T
        pixels = FOCAL * points[:, :2] / points[:, 2:] + [WIDTH / 2, HEIGHT / 2]
        boxes.append([*pixels.min(0), *pixels.max(0)])
        depths.append(points[:, 2].mean())
    labels = [entry[0] for entry in objects]
    return Scene.of(boxes, labels, width=WIDTH, height=HEIGHT, focal_px=FOCAL), np.array(depths)


def rename_labels(scene, rename):
    return replace(scene, labels=np.array([rename(label) for label in scene.labels], dtype=object))


def make_random_scene(count, seed=0):
    rng = np.random.default_rng(seed)
    starts = rng.uniform(-50, [WIDTH, HEIGHT], (count, 2))
    boxes = np.hstack([starts, starts + rng.uniform(0, 300, (count, 2))])
    labels = rng.choice(["car", "person", "gizmo"], count).tolist()
    return Scene.of(boxes, labels, width=WIDTH, height=HEIGHT, focal_px=FOCAL)


def order_scene(scene, **options):
    return load_orderer().order(scene, **options)


def assert_depths(ordered, depths, tolerance):
    assert ordered.ids.tolist() == np.argsort(depths).tolist()
    assert ordered.depth_m == pytest.approx(np.sort(depths), rel=tolerance)


@pytest.mark.parametrize(
    ("view", "roll_deg"),
    [*((view, 0) for view in VIEWS), ("dashcam", -12), ("wall", -12), ("table", -6)],
)
def test_order_matches_projected_depths(view, roll_deg):
    scene, depths = project_scene(*VIEWS[view], roll_deg)
    assert_depths(order_scene(scene), depths, tolerance=0.2)


@pytest.mark.parametrize("view", VIEWS)
def test_order_ranks_unknown_labels_without_metric_depth(view):
    scene, depths = project_scene(*VIEWS[view])
    ordered = order_scene(rename_labels(scene, lambda label: f"odd {label}"))
    assert ordered.ids.tolist() == np.argsort(depths).tolist()
    assert ordered.depth_m is None


@pytest.mark.parametrize("view", ["dashcam", "wall"])
def test_camera_height_gives_metric_depth_for_unknown_labels(view):
    scene, depths = project_scene(*VIEWS[view])
    scene = rename_labels(scene, lambda label: f"odd {label}")
    assert_depths(order_scene(scene, camera_height_m=VIEWS[view][1]), depths, tolerance=0.3)


def test_order_omits_metric_depth_when_pitch_is_uncertain():
    scene, _ = project_scene(*VIEWS["table"])
    scene = rename_labels(scene, lambda label: f"odd {label}")
    assert order_scene(scene, camera_height_m=VIEWS["table"][1]).depth_m is None


@pytest.mark.parametrize("view", VIEWS)
def test_sizes_give_metric_depth_for_unknown_labels(view):
    objects = VIEWS[view][0]
    scene, depths = project_scene(*VIEWS[view])
    scene = rename_labels(scene, lambda label: f"odd {label}")
    sizes = {f"Odd_{label}": size[0] for label, size, _, _ in objects}
    assert_depths(order_scene(scene, sizes=sizes), depths, tolerance=0.2)


def test_sizes_override_priors_through_synonyms():
    scene, depths = project_scene(*VIEWS["dashcam"])
    scale_models = order_scene(
        scene, sizes={"automobile": CAR[0] / 20, "Pedestrian": PERSON[0] / 20}
    )
    assert_depths(scale_models, depths / 20, tolerance=0.2)


def test_order_omits_metric_depth_without_focal_length_or_size_prior():
    scene, _ = project_scene(*VIEWS["dashcam"])
    assert order_scene(replace(scene, focal_px=None), camera_height_m=1.4).depth_m is None
    assert order_scene(rename_labels(scene, lambda _: "boat")).depth_m is None


def test_order_is_invariant_to_image_scale():
    scene, _ = project_scene(*VIEWS["wall"])
    half = replace(scene, boxes=scene.boxes / 2, width=800, height=450, focal_px=FOCAL / 2)
    assert order_scene(half).depth_m == pytest.approx(order_scene(scene).depth_m, abs=2e-3)


def test_depth_is_proportional_to_focal_length():
    scene, _ = project_scene(*VIEWS["dashcam"])
    doubled = order_scene(replace(scene, focal_px=2 * FOCAL))
    assert doubled.depth_m == pytest.approx(2 * order_scene(scene).depth_m, rel=0.15)


def test_order_is_invariant_to_case_plurals_and_synonyms():
    scene, _ = project_scene(*VIEWS["dashcam"])
    other = rename_labels(scene, {"car": " CARS", "person": "Pedestrian"}.get)
    assert order_scene(other).order.tolist() == order_scene(scene).order.tolist()


@pytest.mark.parametrize("count", [2, 20, 300])
def test_order_is_invariant_to_input_order(count):
    scene = make_random_scene(count)
    shuffled = scene.select(np.random.default_rng(1).permutation(count))
    assert order_scene(shuffled).to_dict(relations=False) == order_scene(scene).to_dict(
        relations=False
    )


def test_order_all_matches_order():
    scenes = [
        make_random_scene(count, seed) for seed, count in enumerate([3, 20, 0, 1, 3, 1, *[20] * 20])
    ]
    scenes[4] = replace(scenes[4], focal_px=None)
    invalid = Scene.of(np.full((3, 4), np.nan), ["car"] * 3, width=64, height=48)
    *batched, error = load_orderer().order_all([*scenes, invalid], sizes={"gizmo": 2})
    assert isinstance(error, InputError)
    for scene, ordered in zip(scenes, batched, strict=True):
        assert ordered.to_dict() == order_scene(scene, sizes={"gizmo": 2}).to_dict()


def test_order_accepts_empty_single_and_degenerate_boxes():
    assert order_scene(make_random_scene(0)).to_dict()["objects"] == []
    assert order_scene(make_random_scene(1)).ranks.tolist() == [1]
    degenerate = Scene.of(
        [[5, 5, 5, 5], [5, 5, 5, 5], [0, 9, 1e6, 9]], ["a", "a", "car"], width=9, height=9
    )
    ordered = order_scene(degenerate)
    assert np.isfinite(ordered.order).all() and (ordered.order_std > 0).all()


def test_same_depth_defaults_to_three_percent_and_can_be_overridden():
    assert str(order_scene(make_random_scene(3)).same_depth) == "3%"
    assert str(order_scene(make_random_scene(3), same_depth="2.5m").same_depth) == "2.5m"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"camera_height_m": 0}, "camera_height_m="),
        ({"camera_height_m": float("nan")}, "camera_height_m="),
        ({"sizes": {"car": -1}}, "size of 'car'"),
        ({"sizes": {"car": "tall"}}, "size of 'car'"),
        ({"same_depth": "3"}, "needs a unit"),
    ],
)
def test_order_rejects_invalid_options(options, message):
    with pytest.raises(UsageError, match=message):
        order_scene(make_random_scene(3), **options)


def test_order_error_names_scene_with_nan_box():
    scene = Scene.of([[0, 0, np.nan, 9]], ["car"], width=64, height=48, source="a.jpg")
    with pytest.raises(InputError, match=r"a\.jpg"):
        order_scene(scene)


def test_load_orderer_caches_and_validates_directory(tmp_path):
    assert load_orderer() is load_orderer("orderer")
    with pytest.raises(UsageError, match="no orderer"):
        load_orderer(tmp_path)
    copy = shutil.copytree(load_orderer().path, tmp_path / "copy")
    (copy / "classes.csv").write_text("name\n")
    with pytest.raises(UsageError, match="corrupt"):
        load_orderer(copy)


def test_load_orderer_imports_neither_torch_nor_openvino():
    code = (
        "import sys; from nearfar.ordering.orderer import load_orderer; load_orderer();"
        "assert not {'torch', 'openvino'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
