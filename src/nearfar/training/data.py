"""Reads a recipe's datasets, unifies their classes, and builds the training samples."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from nearfar.backends.networks.semantic import ClassGraph
from nearfar.core.annotations import Dataset
from nearfar.core.class_names import ClassMapper
from nearfar.core.errors import UsageError, suggest_name
from nearfar.formats.datasets import reader
from nearfar.training.detection_recipe import DetectionRecipe, StageOverrides, apply_overrides
from nearfar.training.holdout import DatasetSplit, split_holdout
from nearfar.training.mosaic import MosaicDataset, MosaicStage
from nearfar.training.source_dataset import (
    PseudoLabeler,
    SourceConfig,
    SourceDataset,
    TargetBuilder,
)

FORMATS = tuple(name.replace("-", "_") for name in reader.FORMATS)


class DataPath(NamedTuple):
    """A dataset, and its key in a recipe's `sources`."""

    name: str
    """Empty for a dataset that is named after its format."""
    path: Path


def parse_data_path(argument: str | Path) -> DataPath:
    """Parse `NAME=PATH`. A plain path is named after its stem, or the directory of a data.yaml."""
    path = Path(argument)
    if (match := re.fullmatch(r"([\w.-]+)=(.+)", str(argument))) and not path.exists():
        return DataPath(match[1], Path(match[2]).expanduser())
    name = path.absolute().parent.name if path.stem == "data" else path.absolute().stem
    # `sources.coco` must not apply to the YOLO labels of coco/data.yaml.
    return DataPath("" if name in FORMATS else name, path)


@dataclass(frozen=True)
class TrainingData:
    recipe: DetectionRecipe
    classes: tuple[str, ...]
    labeled_classes: tuple[str, ...]
    """Every class of the data, trained or not."""
    names: Sequence[str]
    splits: Sequence[DatasetSplit]
    stages: Sequence[MosaicStage]
    graph: ClassGraph | None

    def build_mosaics(
        self,
        typical_size_m: Mapping[str, tuple[float, float]],
        estimate_depths: PseudoLabeler | None = None,
    ) -> MosaicDataset:
        recipe, configs = self.recipe, self.stages[0].sources
        validate_class_names("typical_size_m", typical_size_m, self.labeled_classes)
        areas = [
            sum(image.scene.width * image.scene.height for image in split.training.images)
            for split in self.splits
        ]
        sources = []
        for (dataset, _), config, area in zip(self.splits, configs, areas, strict=True):
            builder = TargetBuilder(
                dataset.classes, config, self.classes, typical_size_m, estimate_depths
            )
            cache_bytes = int(recipe.cache_gb * 2**30 * area / sum(areas))
            sources.append(SourceDataset(dataset, builder, recipe.pixels, cache_bytes))
        return MosaicDataset(sources, self.stages, recipe.schedule)


def load_training_data(
    recipe: DetectionRecipe, data: Sequence[DataPath], fixed_classes: tuple[str, ...] = ()
) -> TrainingData:
    """Read and split the datasets. `fixed_classes` are those of a network that has no others."""
    if not data:
        raise UsageError("a detector needs labelled images: give `data`")
    datasets = [reader.read_dataset(path, recipe.split) for _, path in data]
    names = [name or dataset.format for (name, _), dataset in zip(data, datasets, strict=True)]
    stages = _resolve_stages(recipe, names, [dataset.format for dataset in datasets])
    configs = stages[0].sources
    datasets = _unify_class_names(datasets, configs, recipe.classes)
    labeled = tuple(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    if unlabeled := [name for name in recipe.classes if name not in labeled]:
        raise UsageError(
            f"classes: no dataset labels {unlabeled[0]!r}, only {', '.join(labeled)}: "
            "add `data` that does, or remove it from the recipe"
        )
    classes = fixed_classes or recipe.classes or labeled
    recipe.context.validate_classes(classes, labeled)
    splits = []
    for dataset, config in zip(datasets, configs, strict=True):
        fraction = recipe.holdout if config.holdout is None else config.holdout
        splits.append(split_holdout(dataset, fraction, recipe.schedule.seed, classes))
    graph = recipe.context.build_graph(classes, [split.training for split in splits])
    return TrainingData(recipe, classes, labeled, names, splits, stages, graph)


def validate_class_names(key: str, names: Iterable[str], labeled: Sequence[str]) -> None:
    for name in names:
        if name not in labeled:
            raise UsageError(f"{key}: no dataset labels {name!r}{suggest_name(name, labeled)}")


def _resolve_stages(
    recipe: DetectionRecipe, names: Sequence[str], formats: Sequence[str]
) -> list[MosaicStage]:
    """Apply the recipe's keys and then each stage's overrides, cumulatively."""
    stages = [MosaicStage(0, recipe.layout, recipe.appearance, [SourceConfig()] * len(names))]
    all_overrides: list[DetectionRecipe | StageOverrides] = [recipe, *recipe.stages]
    for overrides in all_overrides:
        start = overrides.start_fraction if isinstance(overrides, StageOverrides) else 0
        for key in overrides.sources.keys() - {*names, *FORMATS}:
            raise UsageError(
                f"sources: {key!r} is neither a format nor one of the datasets "
                f"{', '.join(names)}: give `data={key}=PATH`{suggest_name(key, [*names, *FORMATS])}"
            )
        previous, entries = stages[-1], overrides.sources
        sources = [
            apply_overrides(config, entries.get(name) or entries.get(format_name) or config)
            for config, name, format_name in zip(previous.sources, names, formats, strict=True)
        ]
        if not any(config.share for config in sources):
            raise UsageError(f"sources: every share is 0 from start_fraction {start}")
        layout = apply_overrides(previous.layout, overrides.layout)
        color_jitter = apply_overrides(previous.color_jitter, overrides.appearance)
        stages.append(MosaicStage(start, layout, color_jitter, sources))
    return stages[1:]


def _unify_class_names(
    datasets: Sequence[Dataset], configs: Sequence[SourceConfig], classes: Sequence[str]
) -> list[Dataset]:
    """Give each class its first name. Classes that a dataset separates merge only by `rename`."""
    known, unified = list(classes), []
    for dataset, config in zip(datasets, configs, strict=True):
        validate_class_names("sources: rename", config.rename, dataset.classes)
        earlier, names = ClassMapper(known), ClassMapper(dataset.classes)
        same_spelling = [name for name in dataset.classes if earlier[name].lower() == name.lower()]
        for name in dict.fromkeys([*same_spelling, *dataset.classes]):
            if earlier[name] not in names.values():
                names[name] = earlier[name]
        names.update(config.rename)
        unified.append(_rename_classes(dataset, names))
        known += unified[-1].classes
    return unified


def _rename_classes(dataset: Dataset, names: ClassMapper) -> Dataset:
    classes = tuple(dict.fromkeys(names[name] for name in dataset.classes))
    if classes == dataset.classes:
        return dataset
    images = [
        replace(
            annotations,
            scene=names.map_names(annotations.scene),
            ignored=annotations.ignored and names.map_names(annotations.ignored),
        )
        for annotations in dataset.images
    ]
    return replace(dataset, classes=classes, images=images)
