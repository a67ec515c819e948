"""Online estimation of the ground plane under a fixed camera.

One frame cannot distinguish a tall person from a near one. On a plane, however, inverse depth is
linear in the bottom keypoint's position, so many objects over many frames determine the plane.
"""

import numpy as np

from nearfar.core import boxes
from nearfar.core.boxes import FloatArray

_MEMORY_S = 120.0
_MIN_TRACKS = 4
# The std of a keypoint's offset from the plane, as a fraction of the box height.
_KEYPOINT_STD = 0.04
# Degrees of freedom of the Student's t weights: a person on a balcony is an outlier.
_T_DOF = 4
_MIN_RELATIVE_STD = 0.005


class GroundEstimator:
    """The ground plane for one label: the offset from keypoint to center depends on the class.

    Its weight falls with its fit residual, so a moving camera needs no separate setting.
    """

    def __init__(self) -> None:
        self._moments = np.zeros((4, 4))
        self._count = self._clock_s = 0.0
        self._track_count = 0

    def correct_depths(
        self,
        detections: FloatArray,
        distance: FloatArray,
        std: FloatArray,
        clock_s: float,
        new_tracks: int,
    ) -> FloatArray:
        """Add untruncated boxes to the fit, and return their distances shrunk toward the plane."""
        log_std = (std / distance).clip(_MIN_RELATIVE_STD)
        # For a point on the plane, rows[:, :3] @ plane == rows[:, 3].
        keypoints = boxes.bottom_keypoints(detections)
        rows = np.column_stack([keypoints * distance[:, None], distance, np.ones(len(distance))])
        decay, self._clock_s = np.exp((self._clock_s - clock_s) / _MEMORY_S), clock_s
        self._moments = moments = self._moments * decay + (rows.T / log_std**2) @ rows
        self._count = self._count * decay + len(detections)
        self._track_count += new_tracks
        if self._track_count < _MIN_TRACKS:
            return distance

        plane = np.linalg.lstsq(moments[:3, :3], moments[:3, 3])[0]
        residual = (moments[3, 3] - plane @ moments[:3, 3]) / self._count
        log_ratio = np.log((rows[:, :3] @ plane).clip(0.1))
        terrain_std = _KEYPOINT_STD * boxes.box_sizes(detections)[:, 1] * plane[1] * distance
        variance = log_std**2 * max(residual, 1) + terrain_std**2
        weight = 1 / (1 + log_ratio**2 / (_T_DOF * variance))
        return distance * np.exp(-log_ratio * weight * log_std**2 / variance)
