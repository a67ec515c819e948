"""Maps a batch of mosaics to the keypoint network's weighted losses."""

import torch
from torch import Tensor, nn

from nearfar.backends.networks.keypoint.heads import VoteHead
from nearfar.backends.networks.keypoint.losses import compute_heatmap_losses, compute_vote_losses
from nearfar.backends.networks.keypoint.network import KeypointNetwork
from nearfar.backends.networks.targets import Targets
from nearfar.training.batches import MosaicBatch, augment_batch


class KeypointObjective(nn.Module):
    def __init__(self, network: KeypointNetwork, weights: dict[str, float]):
        super().__init__()
        self.network, self._weights = network, weights
        has_votes = isinstance(network.head, VoteHead)
        self._compute_losses = compute_vote_losses if has_votes else compute_heatmap_losses

    def forward(self, batch: MosaicBatch) -> dict[str, Tensor]:
        output, targets = self.network(augment_batch(batch)), batch.targets
        with torch.autocast(batch.rgb.device.type, enabled=False):
            if enlargement := self.network.enlargement:
                targets = targets._replace(
                    boxes=enlargement.enlarge_boxes(targets.boxes, targets.classes)
                )
            if self._weights["depth"] and self._weights["pairs"]:
                targets = targets._replace(pairs=_drop_measured_same_depth_pairs(targets))
            losses = self._compute_losses(output, targets)
        return {
            name: loss * weight for name, loss in losses.items() if (weight := self._weights[name])
        }


def _drop_measured_same_depth_pairs(targets: Targets) -> Tensor:
    """Such pairs would pull objects off their measured depths. In a room, nearly all are such."""
    is_measured = (targets.order_uncertainty == 0)[targets.pairs[:, :2]].all(1)
    return targets.pairs[~is_measured | (targets.pairs[:, 2] != 0)]
