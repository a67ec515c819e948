"""Reads a recipe, and runs the trainer for its kind of model."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from pydantic_core import to_json

from nearfar.backends import model_directory
from nearfar.core.config import Settings, parse_settings
from nearfar.core.errors import UsageError
from nearfar.core.files import reject_overwrite, write_atomic
from nearfar.core.outputs import check_outputs
from nearfar.formats.datasets import pairs
from nearfar.formats.yaml_files import read_yaml
from nearfar.ordering.classes import CLASSES_FILE
from nearfar.training.checkpoint import CHECKPOINT
from nearfar.training.data import DataPath, parse_data_path
from nearfar.training.loop import Run

BUNDLED_RECIPES = Path(__file__).parents[1] / "recipes"
_MODEL_FILES = (
    *(model_directory.NETWORK, model_directory.WEIGHTS, CLASSES_FILE),
    *("config.json", "model.safetensors", "preprocessor_config.json"),  # Those of a DETR.
)
_KINDS = ("detr", "faster_rcnn", "keypoint", "orderer")
# Stored checkpoints are identified by a keypoint recipe's JSON, with its keys in this order.
_KEYPOINT_KEY_ORDER = (
    *("kind", "start", "classes", "context", "network", "pretrained", "pixels", "sources"),
    *("typical_size_m", "split", "holdout", "layout", "appearance", "loss", "schedule"),
)

Trainer = Callable[[Any, Sequence[DataPath], Run], None]


def train_model(
    recipe: str | Path,
    data: Sequence[str | Path],
    output_directory: Path,
    *,
    overrides: Sequence[str] = (),
    device: str = "auto",
    threads: int | None = None,
    overwrite: bool = False,
) -> None:
    """Train a model, and write its directory. The same call resumes an interrupted run.

    Args:
        recipe: A YAML file, a bundled recipe's name, or a model whose recipe to follow.
        data: Datasets, each as a path or as `NAME=PATH`, where NAME is a key of `sources`.
        overrides: Recipe keys to set, such as `schedule.steps=500`.
        overwrite: Whether a new run may replace files in `output_directory`.
    """
    config, text = read_recipe(recipe, overrides)
    datasets = [parse_data_path(argument) for argument in data]
    paths = [path for _, path in datasets]
    reject_overwrite(output_directory, paths)
    if not (overwrite or (output_directory / CHECKPOINT).exists()):
        _reject_existing_files(output_directory, text)
    if threads:
        torch.set_num_threads(threads)
    digests = {"labels": _hash_label_files(paths), "overrides": _hash_overrides(config, datasets)}
    run = Run(output_directory, compute_run_identity(config, paths), device, threads, digests)
    _import_trainer(config.kind)[1](config, datasets, run)
    write_atomic(output_directory / model_directory.RECIPE, text)


def read_recipe(recipe: str | Path, overrides: Sequence[str] = ()) -> tuple[Any, bytes]:
    """Return the validated recipe and its text, both with `overrides` applied."""
    path = _find_recipe(recipe)
    content = read_yaml(path)
    for override in overrides:
        _apply_override(override, content)
    if (kind := content.get("kind")) not in _KINDS:
        raise UsageError(f"{path}: kind: must be one of {list(_KINDS)}, not {kind!r}")
    config = parse_settings(_import_trainer(kind)[0], content, path)
    text = yaml.safe_dump(content, sort_keys=False).encode() if overrides else path.read_bytes()
    return config, text


def compute_run_identity(recipe: Any, paths: Sequence[Path]) -> str:
    """Hash what determines the weights. Paths count by name, so that a run can change machine."""
    schedule_keys = {"compile", "stop_after_steps", "validate_every_s"}
    excluded: Any = {"finish": True, "cache_gb": True, "schedule": schedule_keys}
    values = recipe.model_dump(mode="json", exclude=excluded, exclude_defaults=True)
    if recipe.kind == "keypoint":
        values = {key: values[key] for key in _KEYPOINT_KEY_ORDER if key in values} | values
    names = "".join(path.resolve().name for path in paths)
    return hashlib.sha256(to_json(values) + names.encode()).hexdigest()


def _reject_existing_files(directory: Path, recipe_text: bytes) -> None:
    """Without a checkpoint, the files that a model would replace cannot be made again."""
    if (directory / model_directory.MANIFEST).exists():
        raise UsageError(
            f"{directory} already holds a model: choose another `out`, or pass `overwrite=True`"
        )
    files = [directory / name for name in _MODEL_FILES]
    recipe_file = directory / model_directory.RECIPE
    if recipe_file.is_file() and recipe_file.read_bytes() != recipe_text:
        files.append(recipe_file)
    check_outputs(files)


def _import_trainer(kind: str) -> tuple[type[Settings], Trainer]:
    """Each kind needs other heavy libraries: transformers, torchvision or timm."""
    if kind == "detr":
        from nearfar.training.detectors.detr import DetrRecipe, train_detr

        return DetrRecipe, train_detr
    if kind == "faster_rcnn":
        from nearfar.training.detectors.faster_rcnn import FasterRcnnRecipe, train_faster_rcnn

        return FasterRcnnRecipe, train_faster_rcnn
    if kind == "keypoint":
        from nearfar.training.keypoint.train import KeypointRecipe, train_keypoint_model

        return KeypointRecipe, train_keypoint_model
    from nearfar.training.orderer.train import OrdererRecipe, train_orderer

    return OrdererRecipe, train_orderer


def _find_recipe(recipe: str | Path) -> Path:
    if model := model_directory.find_model(recipe):
        return model / model_directory.RECIPE
    if Path(recipe).is_file():
        return Path(recipe)
    bundled = {file.stem: file for file in BUNDLED_RECIPES.glob("*.yaml")}
    if str(recipe) not in bundled:
        names = ", ".join(sorted(bundled))
        raise UsageError(f"no recipe {str(recipe)!r}: give a YAML file, a model, or one of {names}")
    return bundled[str(recipe)]


def _apply_override(override: str, content: dict[str, Any]) -> None:
    key, separator, text = override.partition("=")
    *parents, name = key.strip().split(".")
    try:
        for parent in parents:
            content = content.setdefault(parent, {})
        content[name] = yaml.safe_load(text)
    except (AttributeError, TypeError):
        raise UsageError(
            f"override {override!r}: the recipe has a scalar or a list at {'.'.join(parents)}, "
            "or above it, and no keys to set"
        ) from None
    except yaml.YAMLError:
        separator = ""
    if not separator:
        raise UsageError(f"override {override!r} is not KEY=VALUE, such as schedule.steps=500")


def _hash_overrides(recipe: Any, datasets: Sequence[DataPath]) -> str:
    """Hash what the identity omits: defaults that override a stage or `start`, and source keys."""
    values = recipe.model_dump(include={"stages", "network", "pixels"}, exclude_unset=True)
    keys = [name if name in getattr(recipe, "sources", ()) else "" for name, _ in datasets]
    return hashlib.sha256(to_json([values, keys])).hexdigest()


def _hash_label_files(paths: Sequence[Path]) -> str:
    """Hash the files that users export again under the same name as they label more images."""
    digest = hashlib.sha256()
    for path in filter(Path.exists, paths):
        export_file = path if path.suffix.lower() == ".json" and path.is_file() else None
        for file in filter(None, (export_file, pairs.find_pairs_file(path))):
            digest.update(file.read_bytes())
    return digest.hexdigest()
