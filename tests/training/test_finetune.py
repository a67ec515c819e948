"""Fine-tuning from a trained model, on boxes and a few pairs."""

import json
import re

import numpy as np
import pytest
import torch
from helpers.synthetic_scenes import draw_streets

from nearfar import UsageError
from nearfar.backends import model_directory
from nearfar.backends.manifests import KeypointManifest
from nearfar.backends.networks.keypoint.architecture import KeypointConfig
from nearfar.backends.networks.keypoint.network import KeypointNetwork
from nearfar.backends.networks.weights import save_weights
from nearfar.core.annotations import Annotations
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.training import calibration
from nearfar.training.data import load_training_data, parse_data_path
from nearfar.training.keypoint import export
from nearfar.training.keypoint.finetune import InitialModel
from nearfar.training.recipes import read_recipe, train_model

NETWORK = KeypointConfig(backbone="test_resnet", widths={8: 16, 16: 16, 32: 16}, head="votes")
NETWORK_OUTPUTS = {
    "boxes": np.array([[20.0 * index, 0, 20 * index + 9, 9] for index in range(4)]),
    "order": 10 * np.log([0.01, 0.02, 0.03, 0.04]),
    "classes": np.zeros(4, dtype=int),
    "scores": np.ones(4),
    "spread": np.ones(4),
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """A metric model's directory and its network. Its engine always gives `NETWORK_OUTPUTS`."""
    monkeypatch.setattr(
        "nearfar.training.keypoint.finetune.Engine", lambda *_, **__: lambda _: NETWORK_OUTPUTS
    )
    torch.manual_seed(1)
    network, path = KeypointNetwork(NETWORK, 3), tmp_path / "start"
    for layer in network.head.classifiers:
        torch.nn.init.normal_(layer.bias)
    save_weights(network, path / model_directory.WEIGHTS)
    manifest = KeypointManifest(
        classes=("car", "bus", "Post"),
        architecture=NETWORK.model_dump(mode="json"),
        pixels=192 * 160,
        metric=True,
        same_depth="2.5m",
        threshold=0.3,
        std_per_spread=1,
        ground={"Post": 0.1, "car": 2},
    )
    (path / model_directory.NETWORK).touch()
    model_directory.write_manifest(
        path, manifest, [model_directory.WEIGHTS, model_directory.NETWORK]
    )
    return path, network


@pytest.fixture
def pair_dataset(tmp_path):
    """Drawn streets without their depths, and a pair in every other image."""
    path = draw_streets(tmp_path / "data", 8)
    content, rows = json.loads(path.read_text()), ["image,subject,object,relation"]
    depths = np.reshape([entry.pop("depth_m") for entry in content["annotations"]], (-1, 2))
    for image in range(0, 8, 2):
        nearer, farther = 2 * image + depths[image].argsort()
        rows.append(f"{image}.png,{nearer},{farther},in_front_of")
    path.write_text(json.dumps(content))
    path.with_name("pairs.csv").write_text("\n".join(rows))
    return path


@pytest.fixture
def finetune(start, tmp_path, monkeypatch):
    """Runs the bundled recipe, and gives what would be exported."""
    exports = []
    monkeypatch.setattr(
        export, "export_keypoint_model", lambda *arguments: exports.append(arguments)
    )
    small = ["schedule.steps=2", "layout.width=160", "layout.height=128", f"start={start[0]}"]

    def run(data, *overrides):
        train_model(
            "finetune", [data], tmp_path / "out", overrides=[*small, *overrides], device="cpu"
        )
        return exports[-1]

    return run


def test_finetune_keeps_shared_class_weights_and_new_class_is_not_metric(
    start, pair_dataset, finetune, tmp_path, capfd
):
    network, manifest, *_ = finetune(pair_dataset, "schedule.learning_rate=1.0e-9")
    assert (manifest.classes, manifest.metric, manifest.pixels) == (
        ("post", "crate"),
        False,
        192 * 160,
    )
    for name, before in start[1].named_parameters():
        after = network.get_parameter(name)
        if "classifiers" in name:
            before, after = before[2], after[0]
        torch.testing.assert_close(after, before, atol=1e-4, rtol=0)
    assert network.head.classifiers[0].bias[1].sigmoid() < 0.01
    messages = capfd.readouterr().err
    assert all(
        words in messages for words in ("kept: post", "new: crate", "dropped: car, bus", "lost")
    )
    assert json.loads((tmp_path / "out" / "log.jsonl").read_text())["pairs"] > 0
    assert "steps: 2" in (tmp_path / "out" / "recipe.yaml").read_text()


def test_finetune_inherits_metric_depth_and_ground_for_known_classes(pair_dataset, finetune):
    manifest = finetune(pair_dataset, "classes=[post]")[1]
    assert manifest.metric and manifest.ground == {"post": 0.1}


def test_initial_model_estimates_depths_unless_a_pair_conflicts(start, pair_dataset):
    boxes = [*NETWORK_OUTPUTS["boxes"], [100, 100, 120, 120]]
    scene = Scene.of(boxes, ["post", "car", "car", "crate", "car"], width=192, height=160)
    pairs = np.array([[0, 1, -1], [1, 2, 1]])
    labels = Annotations(scene=scene, image=pair_dataset.parent / "images" / "0.png", pairs=pairs)
    depths = InitialModel(str(start[0])).estimate_depths(labels)
    np.testing.assert_allclose(depths, [0.01, np.nan, np.nan, np.nan, np.nan])


def test_finetune_stays_metric_with_partial_depths(pair_dataset, finetune, tmp_path):
    content = json.loads(pair_dataset.read_text())
    for entry in content["annotations"][::2]:
        entry["depth_m"] = 8
    pair_dataset.write_text(json.dumps(content))
    assert finetune(pair_dataset)[1].metric is True
    losses = json.loads((tmp_path / "out" / "log.jsonl").read_text())
    assert losses["depth"] > 0 and losses["pairs"] > 0


def test_objective_drops_same_depth_pairs_of_measured_objects(finetune, tmp_path):
    data = draw_streets(tmp_path / "room", 8)
    finetune(data, "sources.coco.same_depth=1000m")
    assert json.loads((tmp_path / "out" / "log.jsonl").read_text())["pairs"] == 0


def test_training_data_unifies_class_name_variants(tmp_path):
    def write_dataset(directory, *names):
        path = draw_streets(tmp_path / directory, 4)
        path.write_text(path.read_text().replace('"post"', names[0]).replace('"crate"', names[1]))
        return path

    data = [write_dataset("a", '"Pedestrian"', '"car"'), write_dataset("b", '"Van"', '"Car"')]
    data.append(write_dataset("c", '"person"', '"dog"'))
    loaded = load_training_data(read_recipe("finetune")[0], list(map(parse_data_path, data)))
    assert loaded.classes == ("Pedestrian", "car", "Van", "dog")
    labels = [
        {n for image in training.images for n in image.scene.labels}
        for training, _ in loaded.splits
    ]
    assert labels == [{"Pedestrian", "car"}, {"Van", "car"}, {"Pedestrian", "dog"}]


def test_resume_rejects_changed_pairs_file(pair_dataset, finetune):
    finetune(pair_dataset)
    with pair_dataset.with_name("pairs.csv").open("a") as file:
        file.write("\n1.png,2,3,behind")
    with pytest.raises(UsageError, match="other data"):
        finetune(pair_dataset)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("start=orderer", "start: 'orderer' is neither street nor a keypoint model"),
        ("network.head=heatmap", "network.head: 'heatmap' is not that of"),
        ("schedule.steps", "is not KEY=VALUE"),
        ("kind.of=1", "a scalar or a list at kind"),
        ("schedule.step=9", "did you mean 'steps'"),
    ],
)
def test_read_recipe_rejects_invalid_override(pair_dataset, finetune, override, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        finetune(pair_dataset, override)


def test_unknown_recipe_error_lists_bundled_recipes(tmp_path):
    with pytest.raises(UsageError, match="finetune, pairs, psortnet"):
        train_model("fine-tune", [], tmp_path)


@pytest.mark.parametrize(("image_count", "expected"), [(20, Tolerance(2.5, "")), (19, None)])
def test_fit_tolerance_requires_enough_same_depth_pairs(image_count, expected):
    boxes = [[20 * index, 0, 20 * index + 9, 9] for index in range(3)]
    scene = Scene.of(boxes, ["post"] * 3, [0.9] * 3, width=64, height=48)
    labels = Annotations(scene=scene, pairs=np.array([[0, 1, 0], [1, 2, -1]]))
    image = (labels, scene.ordered([0, 2.4, 5], Tolerance(1.5, "")))
    assert calibration.fit_tolerance([image] * image_count) == expected


@pytest.mark.parametrize(("focal_px", "expected"), [(700, "1m"), (None, "10%")])
def test_fit_tolerance_uses_meters_only_with_a_focal_length(focal_px, expected):
    boxes = [[20 * index, 0, 20 * index + 9, 9] for index in range(3)]
    scene = Scene.of(boxes, ["post"] * 3, [0.9] * 3, width=64, height=48, focal_px=focal_px)
    annotations = Annotations(scene=scene, pairs=np.array([[0, 1, 0], [1, 2, -1]]))
    image = (annotations, scene.ordered([10, 10.9, 14], Tolerance(2.5, "m")))
    assert str(calibration.fit_tolerance([image] * 20)) == expected


def test_fit_threshold_keeps_true_positives_with_sparse_pairs():
    boxes = [[20 * index, 0, 20 * index + 9, 9] for index in range(7)]
    detections = Scene.of(boxes, ["post"] * 7, [0.9, 0.9] + [0.4] * 5, width=160, height=48)
    labels = Annotations(scene=detections.select(slice(6)), pairs=np.array([[0, 1, -1]]))
    images = [(labels, detections.ordered(np.arange(7) * 5, Tolerance(1.5, "")))]
    result = calibration.HoldoutResult(images, ["post"])
    assert calibration.fit_threshold([result], choices=[0.3, 0.6]) == 0.3
    for weight in (1, 0):
        results = [result._replace(weight=weight)]
        assert calibration.fit_threshold(results, beta=0.1, choices=[0.3, 0.6]) == 0.6


def test_false_positives_in_empty_images_raise_the_threshold():
    boxes, size = [[0, 0, 9, 9], [20, 0, 29, 9]], {"width": 64, "height": 48}
    detections = Scene.of(boxes, ["post"] * 2, [0.9, 0.4], **size)
    with_objects = (Annotations(scene=detections), detections)
    empty = (Annotations(scene=Scene.of([], [], **size)), detections.select(slice(1, 2)))
    for empty_count, expected in ((1, 0.3), (3, 0.6)):
        result = calibration.HoldoutResult([with_objects, *[empty] * empty_count], ["post"])
        assert calibration.fit_threshold([result], choices=[0.3, 0.6]) == expected


def test_copy_weights_transfers_tensors_of_equal_shape(start, pair_dataset, finetune):
    overrides = ("network.widths={8: 16, 16: 16, 32: 24}", "network.blocks={16: 1}")
    network = finetune(pair_dataset, *overrides, "schedule.learning_rate=1.0e-9")[0]
    assert network.head.towers[2][0].out_channels == 24 and len(network.decoder.blocks[1]) == 1
    for name in ("head.towers.0.0.weight", "decoder.mix.0.0.weight"):
        expected = start[1].get_parameter(name)
        torch.testing.assert_close(network.get_parameter(name), expected, atol=1e-4, rtol=0)


def test_new_classes_without_depths_or_pairs_have_no_order(
    pair_dataset, finetune, monkeypatch, capfd
):
    pair_dataset.with_name("pairs.csv").unlink()
    monkeypatch.setattr(InitialModel, "estimate_depths", lambda *_: pytest.fail("no loss uses it"))
    assert finetune(pair_dataset)[1].has_order is False
    assert "the bundled orderer provides it" in capfd.readouterr().err


def test_resume_rejects_a_stage_that_now_restores_a_default(pair_dataset, finetune):
    finetune(pair_dataset, "stages=[{start_fraction: 0.5, layout: {flip: 0}}]")
    with pytest.raises(UsageError, match="another recipe"):
        finetune(pair_dataset, "stages=[{start_fraction: 0.5, layout: {flip: 0, width: 512}}]")


def test_resume_rejects_a_dataset_under_another_source_key(pair_dataset, finetune):
    finetune(pair_dataset, "sources.voc.scale=[1, 1]")
    with pytest.raises(UsageError, match="other data"):
        finetune(f"voc={pair_dataset}", "sources.voc.scale=[1, 1]")
