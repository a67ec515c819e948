"""The orderer's losses: negative log-likelihoods under its predicted standard deviations.

Errors are modeled as logistic, as in the confidence of a relation, so that it is calibrated.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, softplus

from nearfar.core.relations import Tolerance
from nearfar.ordering.network import DepthEstimate
from nearfar.training.orderer.augment import UNANNOTATED
from nearfar.training.orderer.samples import OrdererBatch
from nearfar.training.orderer.set_network import SetModule

_SCALE_PER_STD = math.sqrt(3) / math.pi
_ERROR_WEIGHT, _METRIC_WEIGHT, _AUXILIARY_WEIGHT, _ROLL_WEIGHT = 1.5, 0.3, 0.15, 2


class OrdererObjective(nn.Module):
    def __init__(self, network: SetModule, same_depth: Tolerance, pair_weight: float):
        super().__init__()
        self.network = network
        self._same_depth, self._pair_weight = same_depth, pair_weight

    def forward(self, batch: OrdererBatch) -> dict[str, Tensor]:
        estimate = self.network(batch.inputs)
        object_count = batch.inputs.present.sum()
        has_depth = batch.log_depth.isfinite().float()
        target, is_metric = batch.log_depth.nan_to_num(), batch.is_metric[:, None]
        error = estimate.log_depth - target

        # Each object has the same total weight, whatever its number of pairs.
        count = has_depth.sum(1, keepdim=True)
        pairs = (has_depth / (count - 1).clamp(min=1))[..., None] * has_depth[:, None]
        pairs = pairs * (1 - torch.eye(pairs.shape[1], device=pairs.device))
        variance = (estimate.relative_std * _SCALE_PER_STD) ** 2
        gap_scale = (variance[..., None] + variance[:, None]).sqrt()
        gap_nll = _compute_logistic_nll(error[..., None] - error[:, None], gap_scale)
        metric_nll = _compute_logistic_nll(error, estimate.absolute_std * _SCALE_PER_STD)

        auxiliary = roll = error.new_zeros(())
        for log_depth, predicted_roll in estimate.auxiliary:
            residual = (log_depth - target) * has_depth
            bias = (1 - 0.2 * is_metric) * residual.sum(1, keepdim=True) / count.clamp(min=1)
            auxiliary = auxiliary + (torch.log1p((residual - bias).abs() * 10) * has_depth).sum()
            roll_error = (predicted_roll - batch.roll.nan_to_num()).abs() * batch.roll.isfinite()
            roll = roll + (roll_error * count[:, 0]).sum()
        losses = {  # The keys are stored in log.jsonl.
            "gaps": (gap_nll * pairs).sum(),
            "metres": (metric_nll * has_depth * is_metric).sum() * _METRIC_WEIGHT,
            "stated": self._compute_pair_loss(estimate, batch.relations),
            "drafts": auxiliary * _AUXILIARY_WEIGHT,
            "roll": roll * _ROLL_WEIGHT,
        }
        return {name: loss / object_count for name, loss in losses.items()}

    def _compute_pair_loss(self, estimate: DepthEstimate, relations: Tensor) -> Tensor:
        """Return the negative log-likelihood of the annotated relations."""
        scenes, subjects, others = (relations != UNANNOTATED).nonzero(as_tuple=True)
        relation = relations[scenes, subjects, others]
        axis, std = estimate.log_depth, estimate.relative_std
        if self._same_depth.unit == "m":
            axis = axis.exp()
            std = std * axis
        gap = axis[scenes, subjects] - axis[scenes, others]
        scale = torch.hypot(std[scenes, subjects], std[scenes, others]) * _SCALE_PER_STD
        limit = self._same_depth.limit
        apart = logsigmoid((relation * gap - limit) / scale)
        # The difference of two sigmoids, written as a product to avoid cancellation.
        same = logsigmoid((limit - gap) / scale) + logsigmoid((limit + gap) / scale)
        same = same + torch.log(-torch.expm1(-2 * limit / scale))
        nll = -torch.where(relation == 0, same, apart)
        # An uncertain pair is most likely at a gap of zero, which would be predicted as same depth.
        # A smooth misclassification penalty counters that.
        margin = torch.where(relation == 0, limit - gap.abs(), relation * gap - limit) / limit
        soft_error = (1 - margin / (1 + margin.abs())) / 2
        return (nll + _ERROR_WEIGHT * soft_error).sum() / 2 * self._pair_weight


def _compute_logistic_nll(error: Tensor, scale: Tensor) -> Tensor:
    """Return the negative log of the logistic density."""
    z = (error / scale).abs()
    return z + 2 * softplus(-z.clamp(max=15)) + scale.log()
