"""Ground-plane refinement of the objects' depths.

Alone, a tall person looks near and a short one far. But across a plane, at any pitch and roll,
the row of a bottom keypoint is linear in its column and in inverse depth:

    row = horizon + tilt × column + camera height × focal length / depth

So the plane is fitted to all the objects, and each depth then moves toward it in proportion to its
uncertainty. This is the paper's equation 3, fitted to each image.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from nearfar.backends.letterbox import STRIDE
from nearfar.backends.manifests import ORDER_PER_LOG_DEPTH

# Priors, as mean and standard deviation. They are wide, and matter only where objects are few.
_CAMERA_HEIGHT_M, _CAMERA_HEIGHT_STD_M, _TILT_STD = 1.7, 2.0, 0.08
# A keypoint is off the plane by a fraction of its object's height, and by a pixel.
_ROW_STD_FRACTION, _ROW_STD_PX = 0.03, 1.0
_STD_PER_EXPECTED_ERROR = 1.4
# Student's degrees of freedom: a person on a balcony neither bends the plane nor follows it.
_STUDENT_DOF = 6
_IRLS_ITERATIONS = 2
_FULL_WEIGHT_SCORE = 0.6
# The focal length is no input. It enters only a small correction, so a typical one suffices.
_TYPICAL_FOCAL_PX = 850


class GroundPlane(nn.Module):
    """`center_offset_m` names the classes that stand on the ground, each with the meters from its
    nearest foot or wheel to its center."""

    center_offset_m: Tensor
    is_grounded: Tensor

    def __init__(self, classes: Sequence[str], center_offset_m: Mapping[str, float]):
        super().__init__()
        offsets = torch.tensor([float(center_offset_m.get(name, 0)) for name in classes])
        self.register_buffer("center_offset_m", offsets, persistent=False)
        is_grounded = torch.tensor([float(name in center_offset_m) for name in classes])
        self.register_buffer("is_grounded", is_grounded, persistent=False)

    def forward(
        self,
        boxes: Tensor,
        scores: Tensor,
        classes: Tensor,
        order: Tensor,
        expected_error: Tensor,
        canvas_height: int,
    ) -> Tensor:
        """The corrected ordering values of one image's N objects."""
        left, top, right, row = boxes.unbind(1)
        column = (left + right) / 2
        inverse_depth = torch.exp(-order / ORDER_PER_LOG_DEPTH)
        contact_ratio = 1 / (
            1 - self.center_offset_m[classes] * inverse_depth / _TYPICAL_FOCAL_PX
        ).clamp(min=0.5)
        inverse_depth, std = (
            inverse_depth * contact_ratio,
            expected_error * (_STD_PER_EXPECTED_ERROR / ORDER_PER_LOG_DEPTH),
        )
        row_variance = (_ROW_STD_FRACTION * (row - top)).square() + _ROW_STD_PX**2
        # The image may end anywhere in the canvas's last rows, and truncate a box there.
        on_ground = self.is_grounded[classes] * (row < canvas_height - STRIDE)
        weights = on_ground * (scores / _FULL_WEIGHT_SCORE).clamp(max=1).square()

        points, slope = torch.stack([column, inverse_depth, row]), inverse_depth * contact_ratio
        inlier_weight, height = on_ground, torch.full_like(order[0], _CAMERA_HEIGHT_M)
        for _ in range(_IRLS_ITERATIONS):
            height, residual = _fit_plane(
                points, inlier_weight * weights / (row_variance + (height * slope * std).square())
            )
            variance = row_variance + (height * slope * std).square()
            inlier_weight = on_ground / (1 + residual.square() / (_STUDENT_DOF * variance))
        return (
            order
            - ORDER_PER_LOG_DEPTH
            * inlier_weight
            * height
            * slope
            * std.square()
            * residual
            / variance
        )


def _fit_plane(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Least squares on (3, N) columns, inverse depths and rows, under the priors.

    Returns the camera's height, and each keypoint's residual in rows below the plane.
    """
    # Clamped, since the ONNX optimizer removes the addition of so small a constant.
    centered = points - (points * weights).sum(1, keepdim=True) / weights.sum().clamp(min=1e-12)
    xx, xu, xy, _, uu, uy = ((centered[:2] * weights) @ centered.T).flatten().unbind()
    xx = xx + _TILT_STD**-2
    uu, uy = uu + _CAMERA_HEIGHT_STD_M**-2, uy + _CAMERA_HEIGHT_M * _CAMERA_HEIGHT_STD_M**-2
    height = ((xx * uy - xu * xy) / (xx * uu - xu * xu)).clamp(min=0)
    tilt = (xy - xu * height) / xx
    column, inverse_depth, row = centered.unbind()
    return height, row - tilt * column - height * inverse_depth
