"""Causal estimation of each track's depth and closing rate with a bank of Kalman filters.

Low process noise lags behind a sudden move, and high process noise passes measurement noise. Each
track therefore has several filters, weighted by their recent log-likelihood. One follows the median
rate of all tracks: from a moving camera, all static objects approach at the same speed.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfar.core.boxes import FloatArray
from nearfar.tracking.kalman import KalmanState

# Per filter, in units of the scene's median distance so that all scales behave alike: the rate's
# change per second, and a new track's rate std.
_PROCESS_NOISES = np.array([0.01, 0.03, 0.15, 0.8])
_RATE_STDS = np.array([0.04, 0.6, 0.6, 0.6])
_LOG_PRIORS = np.array([0.0, 0.0, 0.0, -2.0])
_EGO_MOTION_FILTER, _SMOOTH_FILTER = 0, 1
_MEMORY_S = 3.0
# Only a fraction of a depth's reported std varies between frames. It is estimated online, from a
# prior worth a few samples and then from the latest few hundred.
_PRIOR_FRACTION, _PRIOR_SAMPLES, _MAX_SAMPLES = 1.0, 3, 300
_FRACTION_RANGE = (0.2, 3.0)
# A mean absolute error is 0.8 std, and temporally correlated noise is partly unobserved.
_STD_PER_MEAN_ERROR = 1.7
# An innovation of this many standard deviations means another object under the same id.
_GATE_STDS = 6


class NoiseEstimator:
    """Estimates the fraction of the reported std that is independent between frames."""

    def __init__(self) -> None:
        self.fraction, self._samples = _PRIOR_FRACTION, _PRIOR_SAMPLES

    def update_fraction(self, depths: FloatArray, times: FloatArray, std: FloatArray) -> None:
        """Update from (N, 3) consecutive depths, by the middle one's interpolation residual."""
        usable = times[:, 2] > times[:, 0]
        (first, second, last), times = depths[usable].T, times[usable].T
        t = (times[1] - times[0]) / (times[2] - times[0])
        noise_gain = np.hypot(1, np.hypot(t, 1 - t))
        residuals = np.abs(first + t * (last - first) - second) / noise_gain
        fractions = (_STD_PER_MEAN_ERROR * residuals / std[usable]).clip(max=4 * self.fraction)
        fraction = (self.fraction * self._samples + fractions.sum()) / (
            self._samples + len(fractions)
        )
        self.fraction = float(np.clip(fraction, *_FRACTION_RANGE))
        self._samples = min(self._samples + len(fractions), _MAX_SAMPLES)


class DepthFilter(NamedTuple):
    """The filter bank, with one row per track and one column per filter."""

    filters: KalmanState
    evidence: FloatArray

    @classmethod
    def from_measurement(
        cls, measured: FloatArray, std: FloatArray, rate: float, scale: float
    ) -> "DepthFilter":
        evidence = np.zeros((len(measured), len(_PROCESS_NOISES)))
        filters = KalmanState.from_measurement(
            measured[:, None] + evidence, std[:, None], rate, _RATE_STDS * scale
        )
        return cls(filters, evidence)

    def select_rows(self, indices: NDArray[np.intp] | NDArray[np.bool_]) -> "DepthFilter":
        return DepthFilter(self.filters.select_rows(indices), self.evidence[indices])

    def append_rows(self, other: "DepthFilter") -> "DepthFilter":
        evidence = np.vstack([self.evidence, other.evidence])
        return DepthFilter(self.filters.append_rows(other.filters), evidence)

    def replace_rows(self, indices: NDArray[np.intp], other: "DepthFilter") -> "DepthFilter":
        evidence = self.evidence.copy()
        evidence[indices] = other.evidence
        return DepthFilter(self.filters.replace_rows(indices, other.filters), evidence)

    def predict(self, seconds: FloatArray, scale: float) -> "DepthFilter":
        """Run the Kalman predict step of each filter, and decay the log-likelihoods."""
        filters = self.filters.predict(seconds[:, None], _PROCESS_NOISES * scale)
        return DepthFilter(filters, self.evidence * np.exp(-seconds[:, None] / _MEMORY_S))

    def compute_nis(self, measured: FloatArray, std: FloatArray) -> FloatArray:
        """Return each filter's normalized innovation squared (NIS)."""
        innovation = measured[:, None] - self.filters.value
        return innovation**2 / (self.filters.variance + std[:, None] ** 2)

    def is_outlier(self, measured: FloatArray, std: FloatArray) -> NDArray[np.bool_]:
        return self.compute_nis(measured, std).min(axis=1) > _GATE_STDS**2

    def update(self, measured: FloatArray, std: FloatArray) -> "DepthFilter":
        """Run the Kalman update step of each filter, and accumulate the log-likelihoods."""
        log_variance = np.log(self.filters.variance + std[:, None] ** 2)
        evidence = self.evidence - (self.compute_nis(measured, std) + log_variance) / 2
        filters = self.filters.update(measured[:, None], std[:, None])
        return DepthFilter(filters, evidence - evidence.max(axis=1, keepdims=True))

    def compute_median_rate(self) -> float:
        """Return the median rate over tracks, weighted by inverse std, which favors old tracks."""
        rates = self.filters.rate[:, _SMOOTH_FILTER]
        weights = self.filters.rate_variance[:, _SMOOTH_FILTER] ** -0.5
        # `np.quantile` does the same, but takes a twentieth of the tracker's time.
        order = rates.argsort()
        cumulative = weights[order].cumsum()
        return float(rates[order[cumulative.searchsorted(cumulative[-1] / 2)]])

    def add_ego_rate(self, change: float) -> None:
        self.filters.rate[:, _EGO_MOTION_FILTER] += change

    def average_filters(self) -> KalmanState:
        """Return each track's state, averaged over the filters by posterior probability."""
        weights = np.exp(self.evidence + _LOG_PRIORS)
        return KalmanState(*(np.array(self.filters) * weights).sum(-1) / weights.sum(-1))
