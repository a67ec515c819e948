"""SFBR-PSortNet's partition sorting loss (equation 11)."""

import torch
from torch import Tensor
from torch.nn import functional as F


def partition_sorting_loss(order: Tensor, pairs: Tensor) -> Tensor:
    """Compute equation 11: the logistic loss of ordered pairs, the squared gap of same-depth ones.

    Args:
        order: (T,) predicted ordering values.
        pairs: (P, 3) the subject's index, the object's index, and their `Relation`.

    Returns:
        The mean over pairs, or 0 without pairs.
    """
    subjects, objects, relation = pairs.unbind(1)
    gap = order[subjects] - order[objects]
    losses = torch.where(relation == 0, gap.square(), F.softplus(-relation * gap))
    return losses.sum() / max(len(pairs), 1)
