"""Collates mosaic samples into batches, and applies the augmentations that run on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from nearfar.backends.manifests import ORDER_PER_LOG_DEPTH
from nearfar.backends.networks.targets import Targets
from nearfar.training.augment import ColorJitterConfig, jitter_colors, rotate_images
from nearfar.training.mosaic import MosaicSample
from nearfar.training.sample_targets import concatenate_targets


class MosaicBatch(NamedTuple):
    rgb: Tensor
    """(B, H, W, 3) bytes."""
    flipped_indices: Tensor
    rotated_indices: Tensor
    angles: Tensor
    """One for each of `rotated_indices`."""
    color_jitter: ColorJitterConfig
    targets: Targets


def collate_mosaics(samples: list[MosaicSample]) -> MosaicBatch:
    parts = [sample.targets for sample in samples]
    joint, indices = concatenate_targets(parts), np.arange(len(parts))
    region_counts = [len(part.ignored_boxes) for part in parts]
    targets = Targets(
        image_indices=torch.tensor(indices.repeat([len(part.boxes) for part in parts])),
        boxes=torch.tensor(joint.boxes).float(),
        classes=torch.tensor(joint.classes),
        order=torch.tensor(joint.log_depth * ORDER_PER_LOG_DEPTH).float(),
        order_uncertainty=torch.tensor(joint.uncertainty * ORDER_PER_LOG_DEPTH).float(),
        pairs=torch.tensor(joint.pairs),
        ignored_image_indices=torch.tensor(indices.repeat(region_counts)),
        ignored_boxes=torch.tensor(joint.ignored_boxes).float(),
        ignored_classes=torch.tensor(joint.ignored_classes).float(),
        max_regions_per_image=max(region_counts),
    )
    angles = torch.tensor([sample.angle for sample in samples])
    return MosaicBatch(
        rgb=default_collate([sample.rgb for sample in samples]),
        flipped_indices=torch.tensor(np.flatnonzero([sample.flipped for sample in samples])),
        rotated_indices=angles.nonzero()[:, 0],
        angles=angles[angles != 0],
        color_jitter=samples[0].color_jitter,
        targets=targets,
    )


def augment_batch(batch: MosaicBatch) -> Tensor:
    """Return (B, 3, H, W) images from 0 to 255: flipped, rotated and color-jittered."""
    with torch.autocast(batch.rgb.device.type, enabled=False):
        flipped, rotated = batch.flipped_indices, batch.rotated_indices
        rgb = batch.rgb.index_copy(0, flipped, batch.rgb[flipped].flip(2))
        images = rgb.permute(0, 3, 1, 2).float()
        if len(rotated):
            images[rotated] = rotate_images(images[rotated], batch.angles)
        images = jitter_colors(images, batch.color_jitter)
    return images.contiguous(memory_format=torch.channels_last)
