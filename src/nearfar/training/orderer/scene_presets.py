"""Presets of simulated scenes: the camera's pose and the objects in front of it."""

from collections.abc import Mapping
from typing import NamedTuple


class Preset(NamedTuple):
    """One type of scene. A pair is a uniform range; a triple is (min, mode, max)."""

    weight: float
    camera_height_m: tuple[float, float, float]
    pitch_deg: tuple[float, float, float]
    """Positive downward."""
    fov_deg: tuple[float, float, float]
    farthest_m: tuple[float, float]
    lane_probability: float
    """The probability that vehicles line up in road lanes."""
    raised_probability: float
    """The probability that an object stands above the ground."""
    parts_probability: float
    """The probability that parts and carried objects have boxes too."""
    class_weights: Mapping[str, float]
    """The relative frequency of each class, or of each group written as `any GROUP`."""


_TRAFFIC = {
    "car": 60, "van": 6, "truck": 3, "pickup": 1, "bus": 1.5, "train": 0.7, "any vehicle": 1,
    "person": 14, "cyclist": 4, "child": 0.4, "sitting person": 0.5, "any cycle": 2,
    "any post": 1, "any sign": 3,
}  # fmt: skip
_PEOPLE = {
    "person": 50, "man": 5, "woman": 5, "child": 5, "sitting person": 4, "cyclist": 3, "car": 10,
    "van": 1, "any vehicle": 4, "any cycle": 5, "any post": 3, "any furniture": 6,
    "any animal": 3, "any sign": 1,
}  # fmt: skip
_OUTDOORS = {
    "person": 25, "man": 6, "woman": 5, "child": 5, "car": 14, "any vehicle": 6, "any cycle": 5,
    "any animal": 18, "any flier": 4, "any craft": 2, "any post": 4, "any scenery": 4,
    "any plant": 3, "any sign": 2, "any gear": 3,
}  # fmt: skip
_INDOORS = {
    "person": 14, "man": 3, "woman": 3, "child": 3, "sitting person": 10, "chair": 12, "dog": 2,
    "cat": 2, "any furniture": 22, "any table": 12, "any fixture": 10, "any plant": 3,
    "any gear": 4,
}  # fmt: skip
_TABLE_TOP = {
    "cup": 8, "bottle": 8, "any tableware": 35, "any food": 28, "any device": 22, "any flower": 4,
    "any footwear": 1,
}  # fmt: skip

PRESETS = (
    # Dashcams, then cameras on robots, trucks and bicycles.
    Preset(0.40, (1.15, 1.5, 2.0), (-4, 0, 4), (40, 75, 110), (35, 90), 0.9, 0, 0.02, _TRAFFIC),
    Preset(0.06, (0.4, 1.3, 3.2), (-8, 2, 16), (25, 70, 120), (20, 150), 0.7, 0, 0.05, _TRAFFIC),
    # Surveillance cameras above traffic or people.
    Preset(0.07, (3.5, 6, 30), (4, 16, 75), (25, 60, 100), (40, 150), 0.8, 0, 0.05, _TRAFFIC),
    Preset(0.11, (2.2, 3.5, 14), (5, 22, 75), (30, 65, 105), (10, 60), 0.2, 0.02, 0.1, _PEOPLE),
    # Handheld cameras.
    Preset(0.13, (0.6, 1.5, 2.2), (-12, 3, 25), (15, 60, 90), (7, 45), 0.2, 0.05, 0.4, _OUTDOORS),
    Preset(0.09, (0.4, 1.4, 2.6), (-5, 10, 40), (45, 68, 105), (4, 12), 0.2, 0.08, 0.6, _INDOORS),
    # Tabletop cameras.
    Preset(0.14, (0.1, 0.4, 1.1), (3, 30, 80), (30, 62, 90), (0.7, 2.2), 0.1, 0.1, 0, _TABLE_TOP),
)

# (class, alternative label, probability): what detectors and datasets also call a class.
ALIASES = (
    ("van", "car", 0.7),
    ("van", "truck", 0.3),
    ("pickup", "truck", 0.7),
    ("cyclist", "person", 0.5),
    ("sitting person", "person", 0.9),
    ("child", "person", 0.5),
)

# The range of heights above the ground, in meters, of suspended objects.
HANGING_M = {"sign": (1.8, 5.0), "fixture": (0.5, 1.7), "flier": (0.0, 3.0)}

# For each parent group: the groups of its parts, each with the range of its center's height as a
# fraction of the parent's height. None means on top of the parent.
PARTS: dict[str, dict[str, tuple[float, float] | None]] = {
    "person": {
        "head": (0.88, 0.94),
        "clothing": (0.4, 0.7),
        "footwear": (0.02, 0.06),
        "gear": (0.3, 0.8),
    },
    "vehicle": {"wheel": (0.17, 0.23), "fitting": (0.25, 0.6)},
    "cycle": {"wheel": (0.27, 0.33)},
    "table": {"tableware": None, "device": None, "food": None},
}
