from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml

from nearfar.core import boxes
from nearfar.core.errors import UsageError
from nearfar.core.scene import Scene
from nearfar.ordering.features import NetworkInputs, SceneBatch, compute_features
from nearfar.ordering.network import NumPyOperations, SetNetwork
from nearfar.ordering.orderer import load_orderer
from nearfar.training.orderer.augment import rotate_scenes
from nearfar.training.orderer.samples import OrdererDataset
from nearfar.training.orderer.set_network import SetModule
from nearfar.training.orderer.simulation import Simulator
from nearfar.training.recipes import train_model


@pytest.fixture(scope="module")
def table():
    return load_orderer().table


def simulate_scenes(table, scenes=16, slots=6):
    return Simulator(table)(scenes, slots, np.random.default_rng(0))


def train_orderer(tmp_path, data, steps=40, **recipe):
    schedule = {"steps": steps, "batch": 2, "learning_rate": 0.002, "average": 0}
    path = tmp_path / "recipe.yaml"
    path.write_text(yaml.safe_dump({"kind": "orderer", "schedule": schedule, **recipe}))
    train_model(path, data, tmp_path / "model", device="cpu")
    return load_orderer(tmp_path / "model")


def test_padded_pytorch_batch_matches_numpy_network(table):
    weights = load_orderer().weights
    blocks, width = len(weights["pair_attention"]), weights["classes"].shape[1]
    module = SetModule(width, blocks, len(table.priors), len(table.group_names))
    module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    inputs = simulate_scenes(table, slots=12).inputs
    with np.errstate(all="ignore"), torch.no_grad():
        batched = module(NetworkInputs(*map(torch.from_numpy, compute_features(inputs, table))))
    for scene in np.flatnonzero(inputs.present.any(1)):
        present = inputs.present[scene]
        rows = (column[scene, present][None] for column in inputs[:5])
        single = SceneBatch(*rows, *(column[scene : scene + 1] for column in inputs[5:]))
        estimate = SetNetwork(weights, NumPyOperations())(compute_features(single, table))
        for actual, expected in zip(estimate[:3], batched[:3], strict=True):
            assert actual[0] == pytest.approx(expected[scene, present].numpy(), abs=2e-3)


def test_simulator_box_heights_follow_pinhole_model(table):
    examples = simulate_scenes(table, scenes=400)
    inputs = examples.inputs
    far = (
        (inputs.class_ids == table.get_class_id("person"))
        & inputs.present
        & (examples.depth_m > 20)
    )
    far &= inputs.camera_height_m[:, None] < 2
    heights = (inputs.boxes[..., 3] - inputs.boxes[..., 1]) * examples.depth_m
    assert far.sum() > 30
    assert np.median((heights / inputs.focal_px[:, None] / inputs.heights_m)[far]) == pytest.approx(
        1, abs=0.03
    )


def test_rotate_scenes_returns_enclosing_boxes(table):
    before = simulate_scenes(table, scenes=40)
    after = rotate_scenes(before, 1, np.random.default_rng(0))
    angles = after.roll - before.roll
    assert abs(angles).max() > 0.2
    for scene, angle in enumerate(angles):
        size = before.inputs.size_px[scene]
        matrix = np.eye(3)
        matrix[:2, :2] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        matrix[:2, 2] = (size - matrix[:2, :2] @ size) / 2
        enclosing = boxes.clip_boxes(boxes.warp_boxes(before.inputs.boxes[scene], matrix), *size)
        assert boxes.clip_boxes(after.inputs.boxes[scene], *size) == pytest.approx(
            enclosing, abs=1e-6
        )


def test_dataset_batch_is_determined_by_indices(table):
    samples = OrdererDataset([], table, simulated_fraction=1, rotated_fraction=0.2, seed=0)
    first, other, again = (samples.__getitems__(range(n, n + 2)).inputs.objects for n in (0, 2, 0))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert first.isfinite().all()


def test_training_on_depths_learns_size_of_new_class(tmp_path):
    rng = np.random.default_rng(0)

    def sample_widgets():
        depths = rng.uniform(4, 12, 3)
        x, size, bottom = rng.uniform(50, 500, 3), 500 * 0.4 / depths, 240 + 500 * 0.6 / depths
        return np.column_stack([x, bottom - size, x + size, bottom]), depths

    labels, calibration = tmp_path / "set" / "label_2", tmp_path / "set" / "calib"
    labels.mkdir(parents=True), calibration.mkdir()
    for frame in range(30):
        rows = (
            "Widget 0 0 0 {} {} {} {} 1 1 1 0 1 {} 0".format(*box, depth)
            for box, depth in zip(*sample_widgets(), strict=True)
        )
        (labels / f"{frame}.txt").write_text("\n".join(rows))
        (calibration / f"{frame}.txt").write_text("P2: 500 0 0 0 0 500 0 0 0 0 1 0")
    orderer = train_orderer(
        tmp_path, [tmp_path / "set"], steps=80, same_depth="0.5m", simulated=0, turned=0
    )

    rows, depths = sample_widgets()
    scene = Scene.of(rows, ["widget"] * 3, width=1242, height=375, focal_px=500.0)
    assert load_orderer().order(scene).depth_m is None
    assert orderer.order(scene).depth_m == pytest.approx(np.sort(depths), rel=0.2)
    assert str(orderer.same_depth) == "0.5m"


def test_training_on_pairs_learns_order_without_metric_depth(tmp_path):
    """Lamps on a ceiling: the higher box is the nearer, though it is smaller."""
    objects = ["image_id,object_id,entity,xmin,xmax,ymin,ymax"]
    pairs = ["image_id_1,object_id_1,object_id_2,distance"]
    for image, top in enumerate(np.linspace(0.1, 0.3, 30)):
        objects += [f"{image},0,x,0.2,0.27,{top},{top + 0.07}", f"{image},1,x,0.6,0.7,0.5,0.6"]
        pairs.append(f"{image},0,1,1")
    data = tmp_path / "set"
    data.mkdir()
    (data / "within_image_objects_all.csv").write_text("\n".join(objects))
    (data / "within_image_vrd_all.csv").write_text("\n".join(pairs))
    orderer = train_orderer(tmp_path, [data], simulated=0)

    scene = Scene.of(
        [[205, 150, 276, 204], [614, 384, 717, 461]], ["x", "x"], width=1024, height=768
    )
    assert load_orderer().order(scene).ids.tolist() == [1, 0]
    assert orderer.order(scene).relation(0, 1).relation == "in_front_of"
    assert orderer.order(replace(scene, focal_px=900.0), camera_height_m=1.5).depth_m is None
    with pytest.raises(UsageError, match="pairs alone"):
        orderer.order(scene, same_depth="1m")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [({}, "pass `data`"), ({"same_depth": "1.5"}, "have a unit"), ({"simulate": 1}, "simulated")],
)
def test_train_rejects_invalid_recipe(tmp_path, recipe, message):
    with pytest.raises(UsageError, match=message):
        train_orderer(tmp_path, [], **recipe)
