"""Updates a class table's size priors from a user's dataset."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from nearfar.core import boxes
from nearfar.core.annotations import Annotations
from nearfar.core.boxes import FloatArray
from nearfar.core.class_names import normalize_label
from nearfar.ordering.classes import MAX_REFERENCE_STD, PROVIDED_SIZE_STD, ClassTable, SizePrior

_MIN_SAMPLES = 20
# A box is somewhat larger than its object. Beyond this ratio, the label means another object.
_MAX_SIZE_RATIO = 1.5
_STD_PER_MAD = 1.4826


def update_class_table(table: ClassTable, images: Sequence[Annotations]) -> ClassTable:
    """Add frequent labels, and measure the sizes whose prior is missing, wide or contradicted."""
    observed: dict[int | str, list[FloatArray]] = defaultdict(list)
    for scene in (labels.scene for labels in images):
        depth_m = np.full(len(scene), np.nan) if scene.depth_m is None else scene.depth_m
        sizes_m = boxes.box_sizes(scene.boxes) * depth_m[:, None] / (scene.focal_px or np.nan)
        for label, size in zip(scene.labels, sizes_m, strict=True):
            observed[table.get_class_id(label) or normalize_label(label)].append(size)
    priors: dict[int | str, SizePrior] = dict(enumerate(table.priors[1:], 1))
    for key, sizes in observed.items():
        if key and len(sizes) >= _MIN_SAMPLES:
            priors[key] = _fit_size_prior(priors.get(key, SizePrior(str(key))), np.array(sizes))
    return ClassTable(priors.values())


def _fit_size_prior(prior: SizePrior, sizes_m: FloatArray) -> SizePrior:
    log_sizes = np.log(sizes_m[(sizes_m > 0).all(1)])
    if len(log_sizes) < _MIN_SAMPLES:
        return prior
    width, height = np.exp(np.median(log_sizes, 0)).tolist()
    is_consistent = 1 / _MAX_SIZE_RATIO < height / prior.height_m < _MAX_SIZE_RATIO
    if prior.log_size_std <= MAX_REFERENCE_STD and is_consistent:
        return prior
    std = np.median(abs(log_sizes[:, 1] - np.log(height))) * _STD_PER_MAD
    std = round(max(float(std), PROVIDED_SIZE_STD), 3)
    return prior._replace(height_m=height, length_m=width, width_m=width, log_size_std=std)
