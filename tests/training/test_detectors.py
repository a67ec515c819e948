"""Local context and semantic fusion on three detectors, from recipe to model directory."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml
from helpers.datasets import write_file
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from torchvision.ops import box_convert

import nearfar
from nearfar.backends import model_directory
from nearfar.backends.manifests import DetectorManifest
from nearfar.backends.networks.engine import ModuleEngine
from nearfar.backends.networks.faster_rcnn.network import FasterRcnn
from nearfar.backends.networks.keypoint import detector as keypoint_detector
from nearfar.backends.networks.keypoint.network import KeypointNetwork
from nearfar.backends.networks.loading import load_engine
from nearfar.backends.networks.targets import Targets
from nearfar.core import boxes
from nearfar.core.errors import UsageError
from nearfar.detectors.onnx_detector import OnnxDetector
from nearfar.formats.media.images import read_frame
from nearfar.formats.yaml_files import read_yaml
from nearfar.training import recipes
from nearfar.training.augment import ColorJitterConfig
from nearfar.training.context import TrainingContext
from nearfar.training.data import load_training_data, parse_data_path
from nearfar.training.detectors import detr, faster_rcnn
from nearfar.training.keypoint import train as keypoint
from nearfar.training.loop import Run
from nearfar.training.model_export import export_model

RECIPES = Path(__file__).parents[2] / "recipes"
SIDE = 160
GROUND_TRUTH = {"car": [20, 30, 80, 130], "person": [110, 70, 130, 90]}
# So wide a margin that a box left enlarged misses its label.
LOCAL = {"standard": "coco", "enlarge": 0.6}


@pytest.fixture
def data(tmp_path):
    image = Image.new("RGB", (SIDE, SIDE), "white")
    for box, color in zip(GROUND_TRUTH.values(), ("blue", "red"), strict=True):
        ImageDraw.Draw(image).rectangle(box, color)
    corners = boxes.as_boxes(list(GROUND_TRUTH.values())) / SIDE
    rows = np.column_stack([[0, 1], boxes.box_centers(corners), boxes.box_sizes(corners)])
    text = "".join(f"{row[0]:.0f} {' '.join(map(str, row[1:]))}\n" for row in rows)
    (tmp_path / "images" / "train").mkdir(parents=True)
    for name in "abcd":
        image.save(tmp_path / "images" / "train" / f"{name}.png")
        write_file(tmp_path / "labels" / "train" / f"{name}.txt", text)
    write_file(tmp_path / "words.txt", "car 1 0 0\nperson 0 1 0\ntür 0 0 1\n")
    return write_file(tmp_path / "data.yaml", "train: images/train\nnames: [car, person]\n")


def save_detr(directory):
    """Random, but able to learn in a moment: few tokens, and queries that start apart."""
    torch.manual_seed(0)
    stages = {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "out_features": ["stage4"]}
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(embedding_size=8, layer_type="basic", **stages),
        d_model=32,
        num_queries=4,
        id2label={0: "N/A", 1: "person", 2: "car", 3: "Tür"},
        init_std=0.15,
        dropout=0.0,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
    )
    model = transformers.DetrForObjectDetection(config)
    torch.nn.init.normal_(model.model.query_position_embeddings.weight, std=3)
    model.save_pretrained(directory)
    transformers.DetrImageProcessor().save_pretrained(directory)
    return directory


def build_recipe(data, kind, steps, rate=0.005, **overrides):
    no_augmentation = {"split_rows": 0, "split_columns": 0, "flip": 0, "stretch": 0, "roll": 0}
    return {
        "kind": kind,
        "context": {"local": LOCAL, "semantic": {"vectors": str(data.parent / "words.txt")}},
        "pixels": SIDE * SIDE,
        "sources": {"yolo": {"scale": [1, 1]}},
        "layout": {"width": SIDE, "height": SIDE, **no_augmentation},
        "appearance": dict.fromkeys(ColorJitterConfig.model_fields, 0),
        "schedule": {"steps": steps, "batch": 1, "learning_rate": rate, "precision": "f32"},
        **overrides,
    }


def read_first_image(data):
    return read_frame(data.parent / "images" / "train" / "a.png")


def assert_matches_ground_truth(detections):
    assert sorted(detections.labels[:2]) == list(GROUND_TRUTH)
    expected = boxes.as_boxes([GROUND_TRUTH[label] for label in detections.labels[:2]])
    assert boxes.compute_iou(detections.boxes[:2], expected).diagonal().min() > 0.65


def build_detector(engine, kind="faster_rcnn"):
    manifest = DetectorManifest(kind=kind, classes=tuple(GROUND_TRUTH), pixels=SIDE**2, threshold=0)
    return OnnxDetector(manifest, engine)


def run_training(content, data):
    model_path = data.parent / "model"
    recipes.train_model(
        write_file(data.parent / "recipe.yaml", yaml.safe_dump(content)), [data], model_path
    )
    return model_path


def assert_pytorch_agrees(model, model_path, frame):
    manifest = model_directory.read_manifest(model_path, DetectorManifest)
    ours, theirs = (
        model.detector.detect(frame),
        build_detector(load_engine(model_path, manifest, "cpu"), manifest.kind).detect(frame),
    )
    assert ours.labels[:2].tolist() == theirs.labels[:2].tolist()
    assert ours.boxes[:2] == pytest.approx(theirs.boxes[:2], abs=0.1)
    assert ours.scores[:2] == pytest.approx(theirs.scores[:2], abs=1e-3)


def test_faster_rcnn_trains_loads_and_exports(data):
    network = {"backbone": "test_resnet", "width": 16, "hidden": 32, "proposals": 24}
    content = build_recipe(
        data, "faster_rcnn", 130, network=network, pretrained=False, holdout=0.25
    )
    model_path = run_training(content, data)
    model = nearfar.load(model_path)
    assert model.classes == tuple(GROUND_TRUTH)
    assert_matches_ground_truth(model.detector.detect(read_first_image(data)))
    scene = model.predict(data.parent / "images" / "train" / "a.png")
    assert scene.labels.tolist() == ["car", "person"]
    assert scene.relation(0, 1).relation == "in_front_of"
    assert_pytorch_agrees(
        model,
        model_path,
        read_frame(np.pad(read_first_image(data).rgb, [(0, 0), (0, 90), (0, 0)], "edge")),
    )
    FasterRcnn(faster_rcnn.FasterRcnnRecipe(**content).network, 4).load_state_dict(
        load_file(model_path / model_directory.WEIGHTS)
    )
    export_model(model_path, data.parent / "plain.onnx")
    assert (data.parent / "plain.onnx").read_bytes() == (
        model_path / model_directory.NETWORK
    ).read_bytes()


def test_keypoint_network_trains_on_enlarged_boxes_and_restores_size(data):
    network = {"backbone": "test_resnet", "widths": {8: 16, 16: 16, 32: 16}, "head": "votes"}
    recipe = keypoint.KeypointRecipe(
        **build_recipe(data, "keypoint", 70, 0.01, network=network, pretrained=False)
    )
    loaded = load_training_data(recipe, [parse_data_path(data)])
    manifest, run = keypoint.build_manifest(recipe, loaded), Run(data.parent / "run", "", "cpu")
    trained = keypoint.fit_keypoint_network(recipe, loaded, manifest, run)
    detector = keypoint_detector.KeypointDetectorModule(trained, recipe.finish.decoding)
    engine = ModuleEngine(detector, detector.output_names, "cpu")
    assert not manifest.has_order
    assert_matches_ground_truth(build_detector(engine).detect(read_first_image(data)))
    KeypointNetwork(recipe.network, 2).load_state_dict(trained.state_dict())
    trained.enlargement = None
    enlarged = build_detector(engine).detect(read_first_image(data))
    assert boxes.box_sizes(enlarged.boxes[enlarged.labels == "person"])[0] == pytest.approx(
        [32, 32], abs=4
    )


def test_detr_trains_loads_and_exports(data):
    start = save_detr(data.parent / "start")
    model_path = run_training(build_recipe(data, "detr", 150, 0.005, model=str(start)), data)
    model = nearfar.load(model_path)
    assert_matches_ground_truth(model.detector.detect(read_first_image(data)))
    assert_pytorch_agrees(model, model_path, read_first_image(data))


def test_set_loss_matches_transformers(data):
    network = detr.load_detr(save_detr(data.parent / "start"))[0].eval()
    del network.detr.model.decoder.layers[1:]
    images, corners = torch.rand(2, 3, 64, 96) * 255, torch.tensor([*GROUND_TRUTH.values()]) / 2
    none = torch.zeros(0)
    ignored = none.long(), none.view(0, 4), none.view(0, 4)
    targets = Targets(
        torch.tensor([1, 1]), corners, torch.tensor([2, 1]), none, none, none, *ignored
    )
    ours = detr.compute_losses(network, images, targets)
    fractions = box_convert(corners, "xyxy", "cxcywh") / torch.tensor([96, 64, 96, 64])
    labels = [{"class_labels": targets.classes[:n], "boxes": fractions[:n]} for n in (0, 2)]
    theirs = network.detr((images - network.mean) / network.std, labels=labels).loss
    assert sum(ours.values()).item() == pytest.approx(theirs.item(), rel=1e-4)


def test_detr_input_has_no_padding():
    def detect_full_input(image):
        assert (image == 255).all()
        box = [[0.0, 0, image.shape[2], image.shape[1]]]
        return {"boxes": np.array(box), "scores": np.ones(1), "classes": np.zeros(1, int)}

    detections = build_detector(detect_full_input, "detr").detect(
        read_frame(Image.new("RGB", (301, 200), "white"))
    )
    assert detections.boxes.tolist() == [[0, 0, 301, 200]]


def test_frozen_detr_updates_only_input_projection(data):
    content = build_recipe(
        data, "detr", 3, model=str(save_detr(data.parent / "start")), frozen=True
    )
    del content["context"]["local"]
    recipe = detr.DetrRecipe(**content)
    before = detr.initialize_detr(recipe, [parse_data_path(data)])[0].state_dict()
    trained, training_data = detr.fit_detr(
        recipe, [parse_data_path(data)], Run(data.parent / "run", "", "cpu")
    )
    after = trained.state_dict()
    assert training_data.classes == ("person", "car", "Tür")
    assert before.keys() == after.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed == ["detr.model.input_projection.weight"]


def test_detr_keeps_class_weights_for_name_variants(data):
    start = save_detr(data.parent / "start")
    write_file(data, "train: images/train\nnames: [Car, pedestrian, knob]\n")
    recipe = detr.DetrRecipe(**build_recipe(data, "detr", 1, model=str(start), context=None))
    initial_rows = detr.load_detr(start)[0].detr.class_labels_classifier.weight
    rows = detr.initialize_detr(recipe, [parse_data_path(data)])[
        0
    ].detr.class_labels_classifier.weight
    assert torch.equal(rows[[0, 1, 3]], initial_rows[[2, 1, 4]])


def test_preset_selects_enlarged_boxes():
    stages = TrainingContext.model_validate(
        {"preset": "citypersons", "local": {"classes": ["pedestrian"]}}
    )
    stages.validate_classes(["car", "person"], ["car", "person"])
    assert stages.local.applies_to(["car", "person"]).tolist() == [False, True]
    with pytest.raises(UsageError, match="unknown class 'pedestrian'"):
        stages.validate_classes(["car"], ["car"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"context": {"local": {"enlarg": 0.1}}},
            "context: local: unknown key 'enlarg'.*'enlarge'",
        ),
        ({"context": "storfront"}, "did you mean 'storefront'"),
        ({"context": {"local": {"classes": ["persn"]}}}, "unknown class 'persn'.*'person'"),
        ({"context": "storefront"}, "no file glove.6B.300d.txt"),
        ({"kind": "detr", "frozen": True}, "frozen DETR cannot learn context.local"),
    ],
)
def test_train_rejects_invalid_keys(data, changes, message):
    with pytest.raises(UsageError, match=message):
        run_training(build_recipe(data, "faster_rcnn", 1) | changes, data)


def test_config_resolves_vectors_relative_to_its_path(data):
    config = write_file(data.parent / "context.yaml", "semantic: {vectors: words.txt}\n")
    recipe = faster_rcnn.FasterRcnnRecipe(
        **build_recipe(data, "faster_rcnn", 1, context=str(config))
    )
    assert recipe.context.semantic.vectors == str(data.parent / "words.txt")
    assert recipe.context.local is None


@pytest.mark.parametrize(
    "path", [*RECIPES.glob("gmc*"), *RECIPES.glob("doors*")], ids=lambda p: p.stem
)
def test_committed_recipes_are_valid(path):
    recipe = recipes.read_recipe(path)[0]
    assert recipe.kind.replace("_", "-") in path.stem


@pytest.mark.parametrize("name", ["gmc-faster-rcnn", "gmc-detr"])
def test_gmc_recipes_accept_a_vectors_override(data, monkeypatch, name):
    module, contexts = detr if "detr" in name else faster_rcnn, []
    monkeypatch.setattr(
        module,
        f"train_{name[4:].replace('-', '_')}",
        lambda recipe, *_: contexts.append(recipe.context),
    )
    changes = ["context.semantic.vectors=elsewhere.txt"]
    recipes.train_model(RECIPES / f"{name}.yaml", [data], data.parent / "model", overrides=changes)
    assert (contexts[0].semantic.vectors, contexts[0].local.enlarge) == ("elsewhere.txt", 0.15)


@pytest.mark.parametrize("image_count", [992, 200])
def test_gmc_learning_rate_decays_by_four_every_eight_epochs(image_count):
    schedule = faster_rcnn.FasterRcnnRecipe(**read_yaml(RECIPES / "gmc-faster-rcnn.yaml")).schedule
    schedule = schedule.resolve_epochs(image_count)
    rates = [
        schedule.compute_learning_rate(epoch * image_count // schedule.batch)
        for epoch in (7, 8, 15, 16, 39)
    ]
    assert rates == pytest.approx([0.005 * 0.25**drops for drops in (0, 1, 1, 2, 4)])
