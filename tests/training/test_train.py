"""`nearfar train`, from a recipe to a model directory that predicts."""

import json
import re
from pathlib import Path

import onnx
import pytest
import yaml
from helpers.synthetic_scenes import FOCAL, draw_streets

import nearfar
from nearfar.formats.datasets import read_dataset
from nearfar.metrics.order import score_order
from nearfar.training.holdout import split_holdout
from nearfar.training.recipes import train_model

RECIPE = {
    "kind": "keypoint",
    "pretrained": False,
    "network": {"backbone": "test_resnet", "widths": {8: 16, 16: 16, 32: 16}, "head": "votes"},
    "pixels": 192 * 160,
    "holdout": 0.2,
    "sources": {"coco": {"scale": [0.9, 1.1]}},
    "layout": {"width": 160, "height": 128, "split_rows": 0, "split_columns": 0, "roll": 0},
    "schedule": {"steps": 350, "batch": 4, "learning_rate": 0.01, "average": 0.9},
}


def write_recipe(directory, recipe):
    (directory / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return directory / "recipe.yaml"


def test_trained_model_detects_and_orders_held_out_objects(tmp_path):
    model_path = tmp_path / "model"
    train_model(
        write_recipe(tmp_path, RECIPE),
        [draw_streets(tmp_path / "train", 60)],
        model_path,
        device="cpu",
    )

    model, unseen = (
        nearfar.load(model_path),
        read_dataset(draw_streets(tmp_path / "val", 20, seed=1)),
    )
    metrics = score_order(
        (image, model.predict(image.image, focal_px=FOCAL)) for image in unseen.images
    )
    assert model.classes == ("post", "crate")
    assert metrics["coverage"] > 0.8 and metrics["accuracy"] > 0.7 and metrics["abs_rel"] < 0.15
    last_entry = json.loads((model_path / "log.jsonl").read_text().splitlines()[-1])
    assert last_entry["step"] == 350 and last_entry["labels/ap50"] > 0.8
    assert yaml.safe_load((model_path / "recipe.yaml").read_text()) == RECIPE
    assert (
        str(Path(nearfar.__file__).parent).encode()
        not in (model_path / "network.onnx").read_bytes()
    )


def test_model_trained_without_order_is_ordered_by_the_bundled_orderer(tmp_path):
    labels = draw_streets(tmp_path / "data", 10)
    dataset = json.loads(labels.read_text())
    for annotation in dataset["annotations"]:
        del annotation["depth_m"]
    labels.write_text(json.dumps(dataset))
    recipe = RECIPE | {"schedule": {"steps": 30, "batch": 2, "learning_rate": 0.01, "average": 0.5}}
    recipe["finish"] = {"int8": True, "threshold": 0.02}
    holdout = split_holdout(read_dataset(labels), RECIPE["holdout"], seed=0).holdout
    holdout.images[-1].image.write_text("corrupt")  # Validation and calibration must skip it.
    train_model(write_recipe(tmp_path, recipe), [labels], tmp_path / "model", device="cpu")

    graph = onnx.load(tmp_path / "model" / "network.onnx").graph
    assert "QuantizeLinear" in {node.op_type for node in graph.node}
    assert [output.name for output in graph.output] == ["boxes", "scores", "classes"]
    scene = nearfar.load(tmp_path / "model").predict(tmp_path / "data/images/0.png", focal_px=FOCAL)
    expected = nearfar.order(
        scene.boxes, scene.labels, scores=scene.scores, image_size=(192, 160), focal_px=FOCAL
    )
    assert len(set(scene.order)) > 1
    assert scene.to_dict() == expected.to_dict() | {"source": scene.source}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"shedule": {}}, "unknown key 'shedule'; did you mean 'schedule'"),
        ({"schedule": {"steps": -1}}, "schedule.steps: Input should be greater than 0"),
        ({"layout": {"width": 100}}, "layout.width: Input should be a multiple of 32"),
        ({"network": {"widths": {4: 8, 32: 8}}}, "network: widths needs strides that double"),
        ({"kind": "keypiont"}, "kind: must be one of"),
        ({"classes": ["posts"]}, "classes: no dataset labels 'posts', only post, crate"),
        ({"finish": {"same_depth": "near"}}, "finish.same_depth: `same_depth='near'` is not"),
        ({"loss": {"depth": 0}, "finish": {"same_depth": "2m"}}, "2m` needs distances"),
        ({"finish": {"ground": {"pots": 1}}}, "finish.ground: no dataset labels 'pots'"),
        ({"sources": {"cocoa": {}}}, "did you mean 'coco'"),
        ({"stages": [{"start_fraction": 0.5}] * 2}, "start_fraction must increase"),
        (
            {"stages": [{"start_fraction": 0.5, "sources": {"coco": {"holdout": 0}}}]},
            "sources.coco.holdout cannot change between stages",
        ),
        ({"network": {"widths": {32: 8}, "blocks": {8: 1}}}, "blocks has stride 8"),
        ({"typical_size_m": {"crates": [1, 1]}}, "did you mean 'crate'"),
    ],
)
def test_train_reports_invalid_recipe_key(tmp_path, override, message):
    data = draw_streets(tmp_path / "data", 2)
    with pytest.raises(nearfar.UsageError, match=re.escape(message)):
        train_model(write_recipe(tmp_path, RECIPE | override), [data], tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_train_does_not_overwrite_a_finished_model(tmp_path):
    (tmp_path / "model.json").write_text("{}")
    with pytest.raises(nearfar.UsageError, match="already holds a model"):
        train_model(write_recipe(tmp_path, RECIPE), [], tmp_path)


@pytest.mark.parametrize("name", ["recipe.yaml", "classes.csv", "config.json", "network.onnx"])
def test_train_replaces_a_users_file_only_with_overwrite(tmp_path, name):
    recipe, directory = write_recipe(tmp_path, RECIPE), tmp_path / "project"
    directory.mkdir()
    (directory / name).write_text("the user's own")
    with pytest.raises(nearfar.UsageError, match=f"{name} would be overwritten"):
        train_model(recipe, [], directory)
    with pytest.raises(nearfar.UsageError, match="needs labelled images"):
        train_model(recipe, [], directory, overwrite=True)
