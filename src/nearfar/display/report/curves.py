"""Two of SFBR-PSortNet's figures: the sweep of the tolerance, and depth by keypoint height."""

from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from nearfar.core.boxes import FloatArray
from nearfar.core.pair_matching import MatchResult, score_confusion

_TOLERANCE_FACTORS = np.arange(13) / 4
_DEGREE = 4


class ToleranceSweep:
    """The metrics under scaled prediction tolerances, with the ground truth's fixed."""

    def __init__(self) -> None:
        self._confusions = np.zeros((len(_TOLERANCE_FACTORS), 3, 3), dtype=np.int64)

    def add_matches(self, matches: MatchResult) -> None:
        gaps = matches.predictions.gaps[matches.pair_indices]
        gaps, actual = gaps[~np.isnan(gaps)], matches.true_relations[~np.isnan(gaps)]
        predicted = np.sign(gaps).astype(int) * (np.abs(gaps) > _TOLERANCE_FACTORS[:, None])
        np.add.at(
            self._confusions,
            (np.arange(len(_TOLERANCE_FACTORS))[:, None], actual + 1, predicted + 1),
            1,
        )

    def compute_metrics(self) -> dict[float, dict[str, Any]]:
        """Return the metrics by tolerance factor. Empty without an evaluated pair."""
        steps = zip(_TOLERANCE_FACTORS.tolist(), self._confusions, strict=True)
        return {factor: score_confusion(counts) for factor, counts in steps if counts.any()}


class KeypointFit(NamedTuple):
    heights: FloatArray
    """The bottom keypoints' heights above the lower image edge, as fractions of the image."""
    depths_m: FloatArray
    curve: Polynomial
    r_squared: float


class KeypointCurve:
    """The quartic of equation 3, fitted to the labels."""

    def __init__(self) -> None:
        self._points = [np.zeros((2, 0))]

    def add_matches(self, matches: MatchResult) -> None:
        scene = matches.annotations.scene
        if scene.depth_m is not None:
            points = np.array([1 - scene.boxes[:, 3] / scene.height, scene.depth_m])
            self._points.append(points[:, scene.depth_m > 0])

    def compute_metrics(self) -> KeypointFit | None:
        heights, depths = np.hstack(self._points)
        if len(np.unique(heights)) <= _DEGREE + 1 or not np.ptp(depths):
            return None
        curve = Polynomial.fit(heights, depths, _DEGREE)
        residual_fraction = np.mean((curve(heights) - depths) ** 2) / depths.var()
        return KeypointFit(heights, depths, curve, float(1 - residual_fraction))
