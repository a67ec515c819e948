"""Aligns a detector's output with a dataset's images and classes. Any mismatch is an error."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nearfar.context.config import ContextConfig
from nearfar.context.stages import MAX_OBJECTS
from nearfar.core.annotations import Dataset
from nearfar.core.class_names import ClassMapper, normalize_label
from nearfar.core.errors import InputError, suggest_name
from nearfar.core.scene import Scene
from nearfar.formats.file_discovery import NotInDataset
from nearfar.metrics.predictions import from_scenes


class AlignedDetections(NamedTuple):
    scenes: dict[int, Scene]
    """By image index, with the dataset's class names."""
    names: dict[str, str]
    """The dataset's class name for each of the detector's labels."""


def align_detections(
    dataset: Dataset, detections: Iterable[Scene | InputError], config: ContextConfig
) -> AlignedDetections:
    """Match `detections` to the images of `dataset`, and rename their labels to its classes."""
    names, scenes, errors = ClassMapper(dataset.classes), {}, []
    label_names: dict[str, str] = {}
    for item in from_scenes(dataset, detections):
        if isinstance(item, InputError):
            errors.append(item)
            continue
        scene = item.candidates
        if not ((scene.scores >= 0) & (scene.scores <= 1)).all():
            errors.append(InputError(f"{scene.source}: each detection needs a score from 0 to 1"))
        elif len(scene) > MAX_OBJECTS:
            errors.append(InputError(f"{scene.source} has over {MAX_OBJECTS:,} detections"))
        scenes[item.image_index] = names.map_names(scene)
        label_names |= {label: names[label] for label in scene.labels}
    if errors:
        suffix = f" (and {len(errors) - 1:,} more)" if errors[1:] else ""
        wrong_split = isinstance(errors[0], NotInDataset) and not scenes
        hint = ". If the detections are of another split, pass `split`" if wrong_split else ""
        raise InputError(f"{errors[0]}{suffix}{hint}")
    if not label_names:
        raise InputError(f"there are no detections for the images of {dataset.path}")
    _reject_unknown_classes(np.unique([*label_names.values()]).tolist(), dataset, config)
    return AlignedDetections(dict(sorted(scenes.items())), label_names)


def _reject_unknown_classes(labels: list[str], dataset: Dataset, config: ContextConfig) -> None:
    """Raise for a detected class that the dataset lacks, unless the config names it."""
    named = [name for rule in config.rules for name in rule.sentence[0:3:2]]
    members = (member for name in named for member in config.get_members(name))
    allowed = {normalize_label(name) for name in (*members, *config.leave_alone)}
    unknown = [label for label in labels if label not in dataset.classes]
    if len(unknown) < len(labels):
        unknown = [label for label in unknown if normalize_label(label) not in allowed]
    if unknown:
        raise InputError(
            f"the detections have the class {unknown[0]!r}, which {dataset.path} lacks"
            f"{suggest_name(unknown[0], dataset.classes)} If the detector knows more classes than "
            f"the dataset, add to the config: leave_alone: [{', '.join(unknown)}]"
        )
