"""Hysteresis: a pair keeps its relation and rank order until its gap clearly crosses a boundary.

Relations are derived from ordering values, so the values are adjusted, by as little as possible.
"""

import numpy as np
from numpy.typing import NDArray

from nearfar.core.boxes import FloatArray
from nearfar.tracking.kalman import KalmanState

# Standard deviations by which a gap must pass a boundary. The margin for ranks is larger, since
# ranks matter little between objects at the same depth.
_RELATION_MARGIN, _RANK_MARGIN = 1.0, 3.0
# Hysteresis is skipped for a gap whose rate exceeds this many standard deviations.
_OVERTAKE_STDS = 3.0
# A constrained gap stays this fraction of the tolerance inside its boundary, against rounding.
_CLEARANCE = 0.02
_MAX_ITERATIONS = 12

RelationStates = NDArray[np.int8]


def compute_states(values: FloatArray, limit: float) -> RelationStates:
    """Return the (N, N) relation state of each pair.

    2: the row's object is behind the column's. 1: it is at the same depth but ranked after it.
    Negative values are the reverse, and 0 means no state.
    """
    gaps = values[:, None] - values
    return (np.sign(gaps) * (1 + (np.abs(gaps) > limit))).astype(np.int8)


def apply_hysteresis(estimate: KalmanState, previous: RelationStates, limit: float) -> FloatArray:
    """Adjust `estimate.value` minimally so that each pair keeps its state in `previous`.

    A pair is released once its gap passes the boundary by 1 standard deviation (3 for ranks).

    >>> previous = compute_states(np.array([10.0, 12.0]), 2.5)
    >>> estimate = KalmanState.from_measurement(np.array([10.0, 12.6]), std=0.5, rate=0, rate_std=1)
    >>> apply_hysteresis(estimate, previous, 2.5).round(3).tolist()
    [10.075, 12.525]
    """
    values, rates, variances, _, rate_variances = estimate
    gaps, gap_std = values[:, None] - values, np.sqrt(variances[:, None] + variances)
    rate_std = np.sqrt(rate_variances[:, None] + rate_variances)
    gap_std[rates[:, None] - rates > _OVERTAKE_STDS * rate_std] = 0
    max_gaps = np.full(gaps.shape, np.inf)
    # A pair that has crossed one boundary may still be constrained at the next.
    for boundary, margin, was_below in (
        (limit, _RELATION_MARGIN, (previous <= 1) & (previous != 0)),
        (0, _RANK_MARGIN, (previous < 0) & (gaps <= limit + _RELATION_MARGIN * gap_std)),
        (-limit, _RELATION_MARGIN, previous == -2),
    ):
        max_gaps[was_below & (gaps <= boundary + margin * gap_std)] = boundary
    max_gaps -= _CLEARANCE * limit
    # Solve the difference constraints. The mean of the greatest solution below the values and the
    # least solution above them minimizes the largest adjustment.
    below = above = values
    for _ in range(_MAX_ITERATIONS):
        lower = np.minimum(below, (below + max_gaps).min(axis=1))
        higher = np.maximum(above, (above[:, None] - max_gaps).max(axis=0))
        if (lower == below).all() and (higher == above).all():
            break
        below, above = lower, higher
    return (below + above) / 2
