"""A vectorized constant-velocity Kalman filter over many independent scalar quantities."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearfar.core.boxes import FloatArray


class KalmanState(NamedTuple):
    """The Kalman state (value, rate) and its 2×2 covariance, as arrays with one row per track.

    >>> state = KalmanState.from_measurement(np.array([10.0]), std=1, rate=2, rate_std=0)
    >>> predicted = state.predict(seconds=1, process_noise=0)
    >>> predicted.value.tolist(), predicted.update(np.array([14.0]), np.ones(1)).value.tolist()
    ([12.0], [13.0])
    """

    value: FloatArray
    rate: FloatArray
    variance: FloatArray
    covariance: FloatArray
    rate_variance: FloatArray

    @classmethod
    def from_measurement(
        cls, value: FloatArray, std: ArrayLike, rate: ArrayLike, rate_std: ArrayLike
    ) -> "KalmanState":
        return cls(*np.broadcast_arrays(value, rate, np.square(std), 0.0, np.square(rate_std)))

    def select_rows(self, indices: NDArray[Any]) -> "KalmanState":
        return KalmanState(*(array[indices] for array in self))

    def append_rows(self, other: "KalmanState") -> "KalmanState":
        return KalmanState(*map(np.concatenate, zip(self, other, strict=True)))

    def replace_rows(self, indices: NDArray[Any], other: "KalmanState") -> "KalmanState":
        stacked = np.array(self)
        stacked[:, indices] = other
        return KalmanState(*stacked)

    def to_log(self) -> "KalmanState":
        """Return the state of log(value), linearized at the current value."""
        value, rate, *variances = self
        return KalmanState(np.log(value), rate / value, *(entry / value**2 for entry in variances))

    def predict(
        self, seconds: FloatArray | float, process_noise: FloatArray | float
    ) -> "KalmanState":
        """Kalman predict step. `process_noise` is the std of the rate's change over one second."""
        added_variance = process_noise**2 * seconds
        covariance = self.covariance + self.rate_variance * seconds
        return KalmanState(
            self.value + self.rate * seconds,
            self.rate,
            self.variance
            + (self.covariance + covariance) * seconds
            + added_variance * seconds**2 / 3,
            covariance + added_variance * seconds / 2,
            self.rate_variance + added_variance,
        )

    def update(self, measurement: FloatArray, std: FloatArray) -> "KalmanState":
        """Kalman update step, for a `measurement` of the value with standard deviation `std`."""
        innovation_variance = self.variance + std**2
        gain, rate_gain = self.variance / innovation_variance, self.covariance / innovation_variance
        innovation = measurement - self.value
        return KalmanState(
            self.value + gain * innovation,
            self.rate + rate_gain * innovation,
            self.variance * (1 - gain),
            self.covariance * (1 - gain),
            self.rate_variance - rate_gain * self.covariance,
        )
