"""Activation functions in NumPy, for code that runs without PyTorch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    """Return the logistic function of `logits`, in their dtype. The tanh form cannot overflow.

    >>> sigmoid(np.array([-1e9, 0.0, np.log(3)])).round(2).tolist()
    [0.0, 0.5, 0.75]
    """
    return 0.5 + 0.5 * np.tanh(logits / 2)
