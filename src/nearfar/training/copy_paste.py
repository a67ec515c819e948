"""Depth-consistent copy-paste augmentation, which adds occlusion to a fixed camera's images."""

import numpy as np
from numpy.typing import NDArray

from nearfar.core import boxes as geometry
from nearfar.training.sample_targets import SampleTargets, concatenate_targets

# A rectangle that is more occluded would bring along an unlabelled part of its occluder.
_MAX_DONOR_OCCLUSION = 0.1
_MAX_OCCLUSION = 0.8
# Overlapping boxes that are closer in log depth would intersect in 3D.
_MIN_LOG_DEPTH_GAP = 0.08


def paste_objects(
    rgb: NDArray[np.uint8],
    targets: SampleTargets,
    donor_rgb: NDArray[np.uint8],
    donor: SampleTargets,
) -> SampleTargets:
    """Copy the donor's unoccluded objects into `rgb`, in place, and return the joint targets.

    An object keeps its pixel position, so its size, ground contact and depth still agree. It
    is drawn over farther objects and under nearer ones. Both images must be at full size, and
    only objects with a measured depth are pasted.
    """
    height, width = np.minimum(rgb.shape[:2], donor_rgb.shape[:2])
    is_eligible = (donor.uncertainty == 0) & (donor.boxes[:, 2:] <= (width, height)).all(1)
    is_eligible &= _compute_occlusion(donor) <= _MAX_DONOR_OCCLUSION
    donor = donor.drop_ignore_regions()
    for index in np.flatnonzero(is_eligible):
        pasted = donor.select_objects(np.arange(len(donor.boxes)) == index)
        overlaps = geometry.intersect_boxes(pasted.boxes, targets.boxes)[0] > 0
        gaps = pasted.log_depth[0] - targets.log_depth
        if not (np.abs(gaps[overlaps]) >= _MIN_LOG_DEPTH_GAP).all():
            continue
        joint = concatenate_targets([targets, pasted])
        if (_compute_occlusion(joint)[np.append(overlaps, True)] > _MAX_OCCLUSION).any():
            continue
        left, top, right, bottom = pasted.boxes[0].clip(0).round().astype(int)
        patch = donor_rgb[top:bottom, left:right].copy()
        region = rgb[top:bottom, left:right]
        for box in targets.boxes[overlaps & (gaps > 0)]:
            x1, y1, x2, y2 = (box - (left, top, left, top)).clip(0).round().astype(int)
            patch[y1:y2, x1:x2] = region[y1:y2, x1:x2]
        region[:] = patch
        targets = joint
    return targets


def _compute_occlusion(targets: SampleTargets) -> NDArray[np.float64]:
    """An upper bound on the fraction of each box that nearer boxes cover."""
    is_nearer = targets.log_depth < targets.log_depth[:, None]
    return (geometry.compute_ioa(targets.boxes, targets.boxes) * is_nearer).sum(1)
