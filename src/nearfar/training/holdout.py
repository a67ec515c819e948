"""Splits a dataset into training and held-out images."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nearfar.core.annotations import Dataset

# One large group would lack variety, and many small ones would cost the training set its own.
_MIN_HELD_OUT_GROUPS = 3


class DatasetSplit(NamedTuple):
    training: Dataset
    holdout: Dataset


def split_holdout(
    dataset: Dataset, fraction: float, seed: int, classes: Sequence[str] = ()
) -> DatasetSplit:
    """Hold out about `fraction` of the images, for validation and calibration.

    No group of images is split, and none of `classes` loses its last training objects.
    """
    images = dataset.images

    def count_labels(indices: Iterable[int]) -> Counter[str]:
        return Counter(name for index in indices for name in images[index].scene.labels.tolist())

    indices_by_group: dict[object, list[int]] = defaultdict(list)
    for index, annotations in enumerate(images):
        indices_by_group[index if annotations.group is None else annotations.group].append(index)
    target_count, groups = int(fraction * len(images)), list(indices_by_group.values())
    np.random.default_rng(seed).shuffle(groups)
    held_out: set[int] = set()
    remaining = count_labels(range(len(images)))
    max_group_size = max(target_count / _MIN_HELD_OUT_GROUPS, 1)
    for group in sorted(groups, key=len, reverse=True):
        if len(held_out) < target_count and len(group) <= max_group_size:
            counts = count_labels(group)
            if all(remaining[name] > counts[name] for name in counts if name in classes):
                held_out.update(group)
                remaining.subtract(counts)
    training = [image for index, image in enumerate(images) if index not in held_out]
    holdout = [images[index] for index in sorted(held_out)]
    return DatasetSplit(replace(dataset, images=training), replace(dataset, images=holdout))
