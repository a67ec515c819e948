"""A second pass of a detector on crops of an image, merged with its pass on the full image.

    crops = [detect_crop(detector, frame, region) for region in regions]
    scene = merge_crops(detector, detector.detect(frame), crops)

The regions are arbitrary: `tiling.py` uses a grid.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfar.core import boxes as geometry
from nearfar.core.boxes import FloatArray
from nearfar.core.camera import estimate_focal
from nearfar.core.scene import Scene
from nearfar.detectors.base import Detector
from nearfar.formats.media.images import Frame

Region = tuple[int, int, int, int]
"""x1, y1, x2, y2 in pixels of the full image."""

# A box within this fraction of a crop's size from its border may continue outside the crop.
_BORDER_MARGIN = 0.01
# A crop that contains less than this fraction of an object sees only a fragment of it.
_MIN_VISIBLE_FRACTION = 0.9
_SAME_CLASS_IOU, _OTHER_CLASS_IOU, _CERTAIN_DUPLICATE_IOU = 0.4, 0.75, 0.55
_MAX_LOW_SCORE_CANDIDATES = 1000
# Box sizes in pixels of the full-image pass's input. From the first height, that pass measures
# depth reliably. From the second size (the square root of the area) it also detects reliably, and a
# crop, which lacks the object's surroundings, would only add parts and false positives.
_MIN_DEPTH_HEIGHT_PX, _MAX_CROP_BOX_SIZE_PX = 25, 64
_DEFAULT_INPUT_PIXELS = 640 * 640
# Standard deviations of log depth: between two passes on one object, and of a crop's scale error.
_OBJECT_LOG_STD, _CROP_LOG_STD = 0.08, 0.08


class CropDetections(NamedTuple):
    region: Region
    scene: Scene
    """The crop's candidates, in the coordinates of the full image."""
    is_truncated: NDArray[np.bool_]
    """Whether each box touches a border of the crop that is not a border of the image."""


def crop_frame(frame: Frame, region: Region) -> Frame:
    """Return a view of `region`. Cropping keeps the image's focal length, known or assumed."""
    scale = np.divide(frame.rgb.shape[1::-1], (frame.width, frame.height))
    left, top = np.floor(region[:2] * scale).astype(int)
    right, bottom = np.ceil(region[2:] * scale).astype(int)
    return Frame(
        rgb=frame.rgb[top:bottom, left:right],
        width=region[2] - region[0],
        height=region[3] - region[1],
        source=frame.source,
        focal_px=frame.focal_px or estimate_focal(frame.width, frame.height),
    )


def detect_crop(
    detector: Detector, frame: Frame, region: Region, crop: Frame | None = None
) -> CropDetections:
    """Run `detector` on `region`. `crop` is its `crop_frame`, if its outputs were precomputed."""
    scene = detector.detect(crop or crop_frame(frame, region))
    boxes = (scene.boxes + np.tile(region[:2], 2)).round(2)
    margin = _BORDER_MARGIN * np.tile(np.subtract(region[2:], region[:2]), 2)
    is_interior = np.not_equal(region, (0, 0, frame.width, frame.height))
    is_truncated = ((np.abs(boxes - region) <= margin) & is_interior).any(axis=1)
    scene = replace(scene, boxes=boxes, width=frame.width, height=frame.height)
    return CropDetections(region, scene, is_truncated)


def merge_crops(detector: Detector, full: Scene, crops: Sequence[CropDetections]) -> Scene:
    """Merge the candidates of the full image and of its crops, with each object once.

    The crops contribute only small objects that their borders do not cut. Of an object's
    detections, the one with the highest score is kept. The result is ordered if the detector
    predicts distances: the crops' are then brought to the scale of the full image's.
    """
    scenes = [full, *(crop.scene.select(~crop.is_truncated) for crop in crops)]
    pass_ids = np.repeat(np.arange(len(scenes)), list(map(len, scenes)))
    boxes, labels, scores = (_concatenate(scenes, name) for name in ("boxes", "labels", "scores"))
    input_scale = math.sqrt((detector.pixels or _DEFAULT_INPUT_PIXELS) / (full.width * full.height))
    is_small = np.sqrt(geometry.box_areas(boxes)) * input_scale < _MAX_CROP_BOX_SIZE_PX
    is_valid = is_small | (pass_ids == 0)
    is_confident = is_valid & (scores >= detector.threshold)
    for pass_id, crop in enumerate(crops, 1):
        rows = pass_ids == pass_id
        is_valid[rows] &= ~_find_fragments(
            crop.region, boxes[rows], labels[rows], boxes[is_confident], labels[is_confident]
        )
    ranking = np.flatnonzero(is_valid)[np.argsort(-scores[is_valid], kind="stable")]
    ranking = ranking[: is_confident[ranking].sum() + _MAX_LOW_SCORE_CANDIDATES]
    groups = _group_duplicates(ranking, boxes, labels, pass_ids)
    keep = np.array([group[0] for group in groups], dtype=np.intp)
    size: dict[str, Any] = {"width": full.width, "height": full.height, "focal_px": full.focal_px}
    merged = Scene.of(boxes[keep], labels[keep], scores[keep], source=full.source, **size)
    if full.same_depth is None or not full.same_depth.unit:
        return merged

    is_reference = is_confident & (pass_ids == 0)
    is_reference &= geometry.box_sizes(boxes)[:, 1] * input_scale >= _MIN_DEPTH_HEIGHT_PX
    order = _concatenate(scenes, "order")
    rows, factors = _align_depths(groups, order, pass_ids, is_reference, is_confident)
    order, std = (order[rows] * factors).round(3), None
    if full.order_std is not None:
        std = (_concatenate(scenes, "order_std")[rows] * factors).round(3)
    depth_m = None if full.depth_m is None else order
    return merged.ordered(order, full.same_depth, order_std=std, depth_m=depth_m)


def _concatenate(scenes: Sequence[Scene], column: str) -> NDArray[Any]:
    return np.concatenate([getattr(scene, column) for scene in scenes])


def _find_fragments(
    region: Region,
    boxes: FloatArray,
    labels: NDArray[Any],
    others: FloatArray,
    other_labels: NDArray[Any],
) -> NDArray[np.bool_]:
    """Return which of a crop's `boxes` match the visible part of one of `others` that it cuts.

    A detector's box for a cut object often ends short of the border, so is not `is_truncated`.
    """
    visible = others.clip(np.tile(region[:2], 2), np.tile(region[2:], 2))
    is_cut = geometry.box_areas(visible) < _MIN_VISIBLE_FRACTION * geometry.box_areas(others)
    is_match = geometry.compute_iou(boxes, visible[is_cut]) > _SAME_CLASS_IOU
    return (is_match & (labels[:, None] == other_labels[is_cut])).any(axis=1)


def _group_duplicates(
    ranking: NDArray[np.intp], boxes: FloatArray, labels: NDArray[Any], pass_ids: NDArray[Any]
) -> list[NDArray[np.intp]]:
    """Non-maximum suppression across passes. Return each object's rows, highest score first.

    An object takes at most one detection from each other pass, preferring its own class. So
    overlapping objects that one pass tells apart stay apart, whatever their classes.
    """
    groups = []
    while len(ranking):
        best, overlaps = ranking[0], geometry.compute_iou(boxes[ranking[:1]], boxes[ranking])[0]
        is_same_class = labels[ranking] == labels[best]
        is_match = overlaps > np.where(is_same_class, _SAME_CLASS_IOU, _OTHER_CLASS_IOU)
        is_match[0] = True
        matches = np.flatnonzero(is_match)
        matches = matches[np.argsort(~is_same_class[matches], kind="stable")]
        chosen = np.sort(matches[np.unique(pass_ids[ranking[matches]], return_index=True)[1]])
        groups.append(ranking[chosen])
        is_removed = is_same_class & (overlaps > _CERTAIN_DUPLICATE_IOU)
        is_removed &= pass_ids[ranking] != pass_ids[best]
        is_removed[chosen] = True
        ranking = ranking[~is_removed]
    return groups


def _align_depths(
    groups: list[NDArray[np.intp]],
    order: FloatArray,
    pass_ids: NDArray[Any],
    is_reference: NDArray[np.bool_],
    is_confident: NDArray[np.bool_],
) -> tuple[NDArray[np.intp], FloatArray]:
    """Return the row whose distance each group takes, and the factor to apply to it.

    An object keeps its distance from the full image if that `is_reference`. Any other gets the
    scale factor between its crop and the references in it, which shrinks toward 1 if they are few.
    """
    rows = np.array([group[is_reference[group].argmax()] for group in groups], dtype=np.intp)
    log_ratios: dict[int, list[float]] = {}
    for group, reference in zip(groups, rows.tolist(), strict=True):
        for row in group[is_confident[group]] if is_reference[reference] else ():
            log_ratios.setdefault(pass_ids[row], []).append(math.log(order[reference] / order[row]))
    factors = np.ones(pass_ids.max(initial=0) + 1)
    prior_count = (_OBJECT_LOG_STD / _CROP_LOG_STD) ** 2
    for pass_id, values in log_ratios.items():
        factors[pass_id] = math.exp(np.median(values) * len(values) / (len(values) + prior_count))
    return rows, factors[pass_ids[rows]]
