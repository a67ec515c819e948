"""The colors, number formats and pair selection that tables and drawings share."""

import numpy as np

from nearfar.core.scene import Scene

Color = tuple[int, int, int]

# Warm is near. Every stop is light enough as a background for dark text.
_STOPS = ("ff6b5a", "ffa036", "ffdc4a", "74e88e", "45d3f5", "7fb0ff", "c0a0ff")
_COLORMAP = np.array([list(bytes.fromhex(stop)) for stop in _STOPS])
_UNORDERED_COLOR = (69, 211, 245)
_MAX_PAIRS = 20
IN_FRONT, SAME_DEPTH = "in front of", "same depth as"


def sample_colormap(positions: np.ndarray) -> list[Color]:
    """Return the colors at `positions`, from 0 (nearest) to 1 (farthest)."""
    stops = np.linspace(0, 1, len(_COLORMAP))
    channels = [
        np.interp(positions, stops, channel).astype(int).tolist() for channel in _COLORMAP.T
    ]
    return list(zip(*channels, strict=True))


def assign_colors(scene: Scene) -> list[Color]:
    """Return one color per object, by depth layer."""
    layers = scene.layers
    if layers is None:
        return [_UNORDERED_COLOR] * len(scene)
    return sample_colormap((layers - 1) / (layers.max(initial=2) - 1))


def format_meters(value: float) -> str:
    """Format a distance with no more precision than monocular depth has."""
    return f"{value:.{2 if abs(value) < 1 else 1 if abs(value) < 100 else 0}f} m"


def floor_percents(confidences: np.ndarray) -> np.ndarray:
    """Round down, so that 99.6% is not shown as certainty. NaN becomes -1."""
    return np.nan_to_num(confidences * 100 + 1e-6, nan=-1).astype(int)


def format_metric(value: float | None, missing: str = "–") -> str:
    return missing if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def select_pairs(scene: Scene, *, max_objects_for_all: int) -> list[tuple[int, int, str, str]]:
    """Return (subject index, object index, relation, confidence) for the pairs to display.

    A scene of more than `max_objects_for_all` objects gives only the nearest rank-adjacent pairs.
    """
    if scene.order is None:
        return []
    if len(scene) <= max_objects_for_all:
        subjects, others = np.triu_indices(len(scene), 1)
    else:
        subjects = np.arange(min(len(scene) - 1, _MAX_PAIRS))
        others = subjects + 1
    relations, confidences = scene.relate_pairs(subjects, others)
    return [
        (int(subject), int(other), IN_FRONT if relation else SAME_DEPTH, f"{percent}%")
        for subject, other, relation, percent in zip(
            subjects, others, relations, floor_percents(confidences), strict=True
        )
    ]
