"""Normalization of class names, and the mapping of a detector's labels to a dataset's classes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from nearfar.core.scene import Scene

# COCO's name first, then those of Pascal VOC, KITTI and CityPersons.
_SYNONYM_GROUPS = (
    ("person", "pedestrian", "personsitting"),
    ("cyclist", "rider"),
    ("car", "van"),
    ("train", "tram"),
    ("motorcycle", "motorbike"),
    ("airplane", "aeroplane"),
    ("couch", "sofa"),
    ("tv", "tvmonitor"),
)


@lru_cache(4096, typed=True)
def normalize_label(label: object, separator: str = " ") -> str:
    """Return `label` case-folded, with its words joined by `separator`.

    Whitespace, `_` and `-` all separate words.

    >>> normalize_label("Traffic_Light"), normalize_label("Traffic_Light", separator="")
    ('traffic light', 'trafficlight')
    """
    return separator.join(re.findall(r"[^\s_-]+", str(label))).casefold()


class ClassMapper(dict[str, str]):
    """Maps a label to the class with the same normalized name or a synonym, or else to itself.

    >>> names = ClassMapper(["pedestrian", "diningtable"])
    >>> names["Person"], names["dining table"], names["dog"]
    ('pedestrian', 'diningtable', 'dog')
    """

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__({name: name for name in classes})
        self._by_key = {normalize_label(name, separator=""): name for name in reversed(classes)}

    def __missing__(self, label: str) -> str:
        key = normalize_label(label, separator="")
        keys = (key, *next((group for group in _SYNONYM_GROUPS if key in group), ()))
        self[label] = next((self._by_key[key] for key in keys if key in self._by_key), label)
        return self[label]

    def map_names(self, scene: Scene) -> Scene:
        """Return `scene` with each label replaced by its class."""
        return replace(scene, labels=np.array([self[name] for name in scene.labels], dtype=object))
