"""Trains a keypoint network from its recipe, and writes the model directory."""

from collections.abc import Iterator, Sequence

import torch

from nearfar.backends.manifests import KeypointManifest
from nearfar.backends.networks.keypoint.network import KeypointNetwork
from nearfar.backends.networks.local import BoxEnlarger
from nearfar.backends.networks.semantic import fold_fusion, fuse_classifier
from nearfar.core.annotations import Annotations
from nearfar.training.batches import collate_mosaics
from nearfar.training.data import DataPath, TrainingData, load_training_data, validate_class_names
from nearfar.training.keypoint.finetune import InitialModel
from nearfar.training.keypoint.objective import KeypointObjective
from nearfar.training.keypoint.recipe import KeypointRecipe
from nearfar.training.keypoint.validation import Validator
from nearfar.training.loop import Run, fit_network
from nearfar.training.progress import log_message

_DEFAULT_THRESHOLD = 0.3


def train_keypoint_model(recipe: KeypointRecipe, paths: Sequence[DataPath], run: Run) -> None:
    initial = InitialModel(recipe.start, run.threads) if recipe.start else None
    recipe = initial.complete_recipe(recipe) if initial else recipe
    data = load_training_data(recipe, paths)
    recipe = initial.inherit_ground(recipe, data.classes) if initial else recipe
    manifest = build_manifest(recipe, data, initial)
    if (network := fit_keypoint_network(recipe, data, manifest, run, initial)) is not None:
        from nearfar.training.keypoint.export import export_keypoint_model  # ONNX is slow to import

        export_keypoint_model(network.cpu(), manifest, recipe.finish, data, run)


def build_manifest(
    recipe: KeypointRecipe, data: TrainingData, initial: InitialModel | None = None
) -> KeypointManifest:
    """Describe the model before calibration. An invalid `finish` raises here, before training."""
    validate_class_names("finish.ground", recipe.finish.ground, data.classes)
    inherits_order = initial is not None and initial.has_order_for(data.classes)
    inherits_metric = initial is not None and initial.manifest.metric and inherits_order
    metric = recipe.loss.depth > 0 and (inherits_metric or _has_measured_depth(data))
    has_pairs = any(len(annotations.get_true_pairs()) for annotations in _iterate_images(data))
    return KeypointManifest(
        classes=data.classes,
        architecture=recipe.network.model_dump(mode="json"),
        decoding=recipe.finish.decoding.model_dump(),
        pixels=recipe.pixels,
        has_order=metric or inherits_order or (has_pairs and recipe.loss.pairs != 0),
        metric=metric,
        same_depth=str(recipe.finish.resolve_tolerance(metric=metric)),
        threshold=_DEFAULT_THRESHOLD,
        std_per_spread=1.0 if metric else None,
        ground=recipe.finish.ground if metric else {},
        local=recipe.context.local,
    )


def fit_keypoint_network(
    recipe: KeypointRecipe,
    data: TrainingData,
    manifest: KeypointManifest,
    run: Run,
    initial: InitialModel | None = None,
) -> KeypointNetwork | None:
    """Return the trained network; None in all processes but the first."""
    classes, metric = data.classes, manifest.metric
    torch.manual_seed(recipe.schedule.seed)
    network = KeypointNetwork(recipe.network, len(classes), pretrained=recipe.pretrained)
    estimate_depths = None
    if initial:
        initial.copy_weights(network, classes)
        log_message(initial.describe_transfer(manifest, measured=_has_measured_depth(data)))
        has_depths = initial.manifest.metric and initial.map_class_ids(classes)
        if has_depths and recipe.loss.depth and manifest.has_order:
            estimate_depths = initial.estimate_depths
    if recipe.context.local:
        network.enlargement = BoxEnlarger(recipe.context.local, classes, recipe.pixels)
    if data.graph:
        for classifier in network.head.classifiers:
            fuse_classifier(classifier, data.graph, len(classes))
    weights = recipe.loss.resolve_weights(metric=metric or estimate_depths is not None)
    if not manifest.has_order:
        weights |= {"depth": 0, "spread": 0, "pairs": 0}
    mosaics = data.build_mosaics(recipe.typical_size_m, estimate_depths)
    objective, validator = KeypointObjective(network, weights), Validator(recipe, data)
    trained = fit_network(objective, mosaics, collate_mosaics, recipe.schedule, run, validator)
    if trained is None:
        return None
    fold_fusion(trained.network)
    return trained.network


def _has_measured_depth(data: TrainingData) -> bool:
    scenes = (annotations.scene for annotations in _iterate_images(data))
    return any(scene.depth_m is not None and scene.focal_px for scene in scenes)


def _iterate_images(data: TrainingData) -> Iterator[Annotations]:
    return (image for split in data.splits for dataset in split for image in dataset.images)
