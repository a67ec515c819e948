"""Fine-tuning: initializes a network from a trained model, which may have other classes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from nearfar.backends import model_directory
from nearfar.backends.manifests import KeypointManifest
from nearfar.backends.networks.keypoint.architecture import KeypointConfig
from nearfar.backends.networks.keypoint.detector import DecodingConfig
from nearfar.backends.networks.keypoint.loading import load_module
from nearfar.backends.networks.keypoint.network import KeypointNetwork
from nearfar.backends.openvino_engine import Engine
from nearfar.core.annotations import Annotations
from nearfar.core.boxes import FloatArray
from nearfar.core.class_names import ClassMapper
from nearfar.core.config import parse_settings
from nearfar.core.errors import UsageError
from nearfar.core.matching import UNMATCHED, match_boxes
from nearfar.detectors.keypoint import KeypointDetector
from nearfar.formats.file_discovery import read_annotated_frame
from nearfar.training.detection_recipe import apply_overrides
from nearfar.training.keypoint.recipe import KeypointRecipe

# Any value serves, since only depth / focal length is used.
_FOCAL_PX = 1000.0
_FIXED_ARCHITECTURE_KEYS = ("backbone", "without", "decoder", "head")


class InitialModel:
    """The model that a recipe's `start` names."""

    def __init__(self, name: str, threads: int | None = None):
        path = model_directory.find_model(name)
        if path is None or model_directory.read_model_type(path) != "keypoint":
            raise UsageError(f"start: {name!r} is neither street nor a keypoint model's directory")
        self.name, self._path, self._threads = name, path, threads
        self.manifest = model_directory.read_manifest(path, KeypointManifest)
        self._class_names = ClassMapper(self.manifest.classes)

    def complete_recipe(self, recipe: KeypointRecipe) -> KeypointRecipe:
        """Fill in this model's `network`, `pixels` and `finish.decoding` where they are unset."""
        initial = parse_settings(KeypointConfig, self.manifest.architecture, self.name)
        network = apply_overrides(initial, recipe.network)
        for key in _FIXED_ARCHITECTURE_KEYS:
            if (value := getattr(network, key)) != getattr(initial, key):
                raise UsageError(f"network.{key}: {value!r} is not that of {self.name}: remove it")
        pixels = recipe.pixels if "pixels" in recipe.model_fields_set else self.manifest.pixels
        decoding = apply_overrides(
            parse_settings(DecodingConfig, self.manifest.decoding, self.name),
            recipe.finish.decoding,
        )
        finish = recipe.finish.model_copy(update={"decoding": decoding})
        return recipe.model_copy(
            update={"network": network, "pixels": pixels, "pretrained": False, "finish": finish}
        )

    def inherit_ground(self, recipe: KeypointRecipe, classes: Sequence[str]) -> KeypointRecipe:
        """Fill in this model's `finish.ground`, for `classes`, unless the recipe sets it."""
        if "ground" in recipe.finish.model_fields_set:
            return recipe
        offsets_m, names = self.manifest.ground, self._class_names
        ground = {name: offsets_m[names[name]] for name in classes if names[name] in offsets_m}
        finish = recipe.finish.model_copy(update={"ground": ground})
        return recipe.model_copy(update={"finish": finish})

    def has_order_for(self, classes: Sequence[str]) -> bool:
        return self.manifest.has_order and len(self.map_class_ids(classes)) == len(classes)

    @cached_property
    def _detector(self) -> KeypointDetector:
        network = model_directory.verify_file(self._path, self.manifest, model_directory.NETWORK)
        return KeypointDetector(self.manifest, Engine(network, threads=self._threads))

    def estimate_depths(self, annotations: Annotations) -> FloatArray:
        """Return depth / focal length for each labelled object that this model detects, or NaN.

        As pseudo-labels, these prevent a few pairs from erasing the depth that the network has
        learned. Two estimates that contradict a labelled pair are both dropped.
        """
        scene = annotations.scene
        frame = read_annotated_frame(annotations, pixels=self.manifest.pixels)
        detections = self._detector.detect(replace(frame, focal_px=_FOCAL_PX))
        matches, depths = match_boxes(detections, scene.boxes), np.full(len(scene), np.nan)
        if detections.depth_m is not None:
            depths[matches[matches != UNMATCHED]] = detections.depth_m[matches != UNMATCHED]
        is_known = [self._class_names[name] in self.manifest.classes for name in scene.labels]
        depths = np.where(is_known, depths, np.nan)
        pairs = annotations.get_true_pairs()
        is_inverted = (depths[pairs[:, 0]] - depths[pairs[:, 1]]) * pairs[:, 2] < 0
        depths[pairs[is_inverted, :2]] = np.nan
        return depths / _FOCAL_PX

    def map_class_ids(self, classes: Sequence[str]) -> dict[int, int]:
        """Map the index of each of `classes` that this model has to its index in this model."""
        names, initial_classes = self._class_names, self.manifest.classes
        return {
            index: initial_classes.index(names[name])
            for index, name in enumerate(classes)
            if names[name] in initial_classes
        }

    def copy_weights(self, network: KeypointNetwork, classes: Sequence[str]) -> None:
        """Copy every tensor of equal name and shape, and the classifier rows of shared classes."""
        initial = load_module(self._path, self.manifest).network.state_dict()
        class_ids = torch.tensor(list(self.map_class_ids(classes).items()), dtype=torch.long)
        new_ids, initial_ids = class_ids.view(-1, 2).T
        for name, tensor in network.state_dict().items():
            if (source := initial.get(name)) is None:
                continue
            if not name.startswith("head.classifiers."):
                if source.shape == tensor.shape:
                    tensor.copy_(source)
            elif source.shape[1:] == tensor.shape[1:]:
                tensor[new_ids] = source[initial_ids]

    def describe_transfer(self, manifest: KeypointManifest, *, measured: bool) -> str:
        """Describe what the new model of `manifest` keeps of this one, and what it loses."""
        classes, metric = manifest.classes, manifest.metric
        class_ids = self.map_class_ids(classes)
        groups = {
            "kept": [classes[index] for index in class_ids],
            "new": [name for index, name in enumerate(classes) if index not in class_ids],
            "dropped": [
                name
                for index, name in enumerate(self.manifest.classes)
                if index not in class_ids.values()
            ],
        }
        lines = [f"starting from {self.name}"]
        lines += [f"  classes {key}: {', '.join(names)}" for key, names in groups.items() if names]
        if metric and measured:
            lines.append("  metres: learned from the depths in the data")
        elif metric:
            lines.append(f"  metres: kept as {self.name} estimates them; no depth checks them")
        elif not manifest.has_order:
            lines.append("  order: no depths or pairs teach it, so the bundled orderer provides it")
        elif self.manifest.metric:
            lines.append("  metres: lost, as pairs give no scale; depth_m will be null")
        return "\n".join(lines)
