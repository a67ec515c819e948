"""The orderer's class table: each class's group and physical size prior."""

import csv
import io
import math
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nearfar.core.boxes import FloatArray
from nearfar.core.class_names import normalize_label
from nearfar.core.errors import UsageError

CLASSES_FILE = "classes.csv"
UNKNOWN_CLASS = 0
PROVIDED_SIZE_STD = 0.04
"""The standard deviation of the log of a height that the user provides."""
MAX_REFERENCE_STD = 0.3
"""A class whose `log_size_std` is at most this determines the metric scale of a scene."""
_CSV_HEADER = ("name", "group", "height_m", "length_m", "width_m", "spread", "synonyms")
_MIN_HEIGHT_M, _MAX_HEIGHT_M = 1e-4, 1e4


class SizePrior(NamedTuple):
    """The size prior of one class. `log_size_std` is the column `spread` of `classes.csv`."""

    name: str
    group: str = ""
    height_m: float = math.nan
    length_m: float = math.nan
    width_m: float = math.nan
    log_size_std: float = 1.0
    synonyms: tuple[str, ...] = ()


class ClassTable:
    """Size priors by class id. Id `UNKNOWN_CLASS` stands for every label that the table lacks."""

    def __init__(self, priors: Iterable[SizePrior]):
        self.priors = (SizePrior(""), *priors)
        self.group_names = list(dict.fromkeys(prior.group for prior in self.priors))
        self.groups = np.array([self.group_names.index(prior.group) for prior in self.priors])
        self.sizes_m = np.array([(p.height_m, p.length_m, p.width_m) for p in self.priors])
        self.log_size_stds = np.array([prior.log_size_std for prior in self.priors])
        self._class_ids = {
            normalize_label(name): class_id
            for class_id, prior in enumerate(self.priors)
            for name in (*prior.synonyms, prior.name)
        }

    @classmethod
    def from_file(cls, path: Path) -> Self:
        _, *rows = csv.reader(io.StringIO(path.read_text(encoding="utf-8")))
        return cls(
            SizePrior(name, group, *map(float, numbers), tuple(filter(None, synonyms.split("|"))))  # type: ignore[call-arg, arg-type]
            for name, group, *numbers, synonyms in rows
        )

    def to_csv(self) -> bytes:
        buffer = io.StringIO()
        rows = [(*prior[:-1], "|".join(prior.synonyms)) for prior in self.priors[1:]]
        csv.writer(buffer, lineterminator="\n").writerows([_CSV_HEADER, *rows])
        return buffer.getvalue().encode()

    def get_class_id(self, label: object) -> int:
        """Return the class id of `label`, its singular, or the first known part of `bus/rv`."""
        name = normalize_label(label)
        if name in self._class_ids:
            return self._class_ids[name]
        for part in map(str.strip, name.split("/")):
            for form in (part, part.removesuffix("s"), part.removesuffix("es")):
                if form in self._class_ids:
                    return self._class_ids[form]
        return UNKNOWN_CLASS

    def encode_labels(self, labels: Collection[object]) -> tuple[NDArray[np.intp], ...]:
        """Return each label's class id, and a label id that only its synonyms share."""
        label_ids: dict[int | str, int] = {}
        class_ids = [self.get_class_id(label) for label in labels]
        keys = (i or normalize_label(label) for i, label in zip(class_ids, labels, strict=True))
        ids = [label_ids.setdefault(key, len(label_ids)) for key in keys]
        return np.array(class_ids, np.intp), np.array(ids, np.intp)

    def resolve_heights(self, labels: Collection[object], sizes: Mapping[str, float]) -> FloatArray:
        """Return the height in `sizes` of each label, or else of a synonym, or else NaN."""
        heights: dict[int | str, float] = {}
        for label, height in sizes.items():
            if not isinstance(height, Real) or not _MIN_HEIGHT_M <= float(height) <= _MAX_HEIGHT_M:
                raise UsageError(
                    f"`sizes`: the size of {label!r} must be a height in meters from "
                    f"{_MIN_HEIGHT_M:g} to {_MAX_HEIGHT_M:g}, got {height!r}"
                )
            heights[self.get_class_id(label)] = heights[normalize_label(label)] = float(height)
        heights[UNKNOWN_CLASS] = math.nan
        by_class = {label: heights.get(self.get_class_id(label), math.nan) for label in labels}
        return np.array([heights.get(normalize_label(label), by_class[label]) for label in labels])
