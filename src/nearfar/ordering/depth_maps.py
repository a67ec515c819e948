"""Depth ordering from a depth map: one distance per box, from the object's own pixels."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfar.core import boxes
from nearfar.core.boxes import FloatArray
from nearfar.core.camera import is_resized_copy
from nearfar.core.errors import InputError, UsageError, suggest_name
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.formats.media.depth import DepthMap

SAME_DEPTH = Tolerance(10, "%")

_SAMPLES_PER_SIDE = 48
_BAND_MARGIN = 0.15
"""The width of the band around a box, as a fraction of the box's size."""
_SURFACE_GAP = 0.04
"""Distances whose logarithms differ by at most this belong to the same surface."""
_BAND_WEIGHT = 4.0
_OVERLAP_WEIGHT = 0.3
_OCCLUDER_WEIGHT = 0.03
"""Weights of a pixel inside another box. A box with a lower bottom edge is probably an occluder."""
_CENTRAL_FRACTION = 0.5
_MIN_STD = 0.02
_UNMEASURED_STD = 0.25
_MAX_HOLE_FRACTION = 0.75
_ASPECT_TOLERANCE = 0.015
"""Depth networks round each side of the image to a multiple of their patch size."""

DepthEstimator = Callable[[DepthMap, FloatArray, FloatArray], tuple[float, float]]
"""Maps (depth map, box, overlapping boxes) to the box's distance and its relative std."""


def order_by_map(
    scene: Scene,
    depth: DepthMap,
    *,
    fallback_order: Callable[[Scene], Scene],
    method: str = "robust",
    same_depth: str | Tolerance | None = None,
    masks: Mapping[Any, NDArray[Any]] | None = None,
) -> Scene:
    """Order `scene` by `depth`. `fallback_order` estimates objects with no valid pixel.

    The robust method measures an object under its mask, if `masks` has one for its id. The map
    and the masks cover the full image, at any resolution.
    """
    estimator, tolerance = find_method(method), _get_tolerance(depth.inverse, same_depth)
    height, width = depth.values.shape
    if not is_resized_copy((width, height), (scene.width, scene.height), _ASPECT_TOLERANCE):
        raise InputError(
            f"the image is {scene.width}×{scene.height}, but its depth map is {width}×{height}, "
            "which has another aspect ratio"
        )
    map_boxes = scene.boxes * np.tile([width / scene.width, height / scene.height], 2)

    def measure_object(object_id: Any, box: FloatArray) -> tuple[float, float]:
        mask = masks.get(object_id) if masks and method == "robust" else None
        measured = None if mask is None else _estimate_mask_median(depth, box, mask)
        return measured or estimator(depth, box, _select_overlapping(box, map_boxes))

    measured = list(map(measure_object, scene.ids, map_boxes))
    distance, relative_std = np.array(measured).reshape(-1, 2).T
    if not depth.inverse:
        distance = np.maximum(distance.round(3), 0.001)
    order, holes = distance, np.isnan(distance)
    if holes.any():
        if holes.all() and np.isnan(depth.get_distances(slice(None), slice(None))).all():
            raise InputError("the depth map has only holes (no positive, finite value)")
        fallback = _compute_order_values(fallback_order, scene)
        to_map_units = 1 if holes.all() else np.median((distance / fallback)[~holes])
        order = np.where(holes, fallback * to_map_units, distance)
    std = order * np.where(holes, _UNMEASURED_STD, np.hypot(relative_std, _MIN_STD))
    depth_m = None if depth.inverse else distance
    return scene.ordered(order, tolerance, order_std=std, depth_m=depth_m)


def _get_tolerance(inverse: bool, same_depth: str | Tolerance | None) -> Tolerance:
    tolerance = SAME_DEPTH.resolve_override(same_depth)
    if inverse and tolerance.unit == "m":
        raise UsageError(
            f"`same_depth={tolerance}` needs meters, but inverse depth has none: use a percentage"
        )
    return tolerance


def find_method(name: str) -> DepthEstimator:
    methods = {"robust": _estimate_surface_median, "central-mean": _estimate_central_mean}
    if name not in methods:
        raise UsageError(f"unknown depth method {name!r}{suggest_name(name, methods)}")
    return methods[name]


def _estimate_surface_median(
    depth: DepthMap, box: FloatArray, others: FloatArray
) -> tuple[float, float]:
    """Return the weighted median distance of the surface that ends at the box's edges.

    Occluders and background both continue beyond the box. A pixel is therefore down-weighted when
    its distance also occurs in a band around the box, or when it lies inside another box.
    """
    distances, xs, ys = _sample_grid(depth, _enlarge_box(box, _BAND_MARGIN))
    valid, within = ~np.isnan(distances), _mask_boxes(xs, ys, box[None])
    if not (inside := valid & within).any():
        return math.nan, math.nan
    order = np.argsort(distances[inside])
    log_depths, band = np.log(distances[inside][order]), np.log(np.sort(distances[valid & ~within]))
    inside_count, band_count = _count_near(log_depths, log_depths), _count_near(band, log_depths)
    weights = (inside_count / (inside_count + _BAND_WEIGHT * band_count)) ** 2
    is_lower = others[:, 3] >= box[3]
    for selected, weight in ((is_lower, _OCCLUDER_WEIGHT), (~is_lower, _OVERLAP_WEIGHT)):
        weights[_mask_boxes(xs, ys, others[selected])[inside][order]] *= weight
    cdf = weights.cumsum() / weights.sum()
    low, median, high = log_depths[np.searchsorted(cdf, [0.25, 0.5, 0.75])]
    return math.exp(median), float(high - low) / 2


def _estimate_mask_median(
    depth: DepthMap, box: FloatArray, mask: NDArray[Any]
) -> tuple[float, float] | None:
    """Return the median distance under `mask`, or None if the mask has no pixel in `box`."""
    rows, columns = _make_slice(box[1], box[3]), _make_slice(box[0], box[2])
    nearest_indices = (
        ((np.arange(size)[crop] + 0.5) * mask_size / size).astype(int)
        for crop, size, mask_size in zip(
            (rows, columns), depth.values.shape, mask.shape, strict=True
        )
    )
    distances = depth.get_distances(rows, columns)[mask[np.ix_(*nearest_indices)]]
    if not distances.size:
        return None
    if np.isnan(distances).all():
        return math.nan, math.nan
    low, median, high = np.nanquantile(distances, [0.25, 0.5, 0.75], method="nearest")
    return float(median), math.log(high / low) / 2


def _estimate_central_mean(depth: DepthMap, box: FloatArray, _: FloatArray) -> tuple[float, float]:
    """Return SFBR-PSortNet's baseline. The paper omits the region's size: we use half each side."""
    left, top, right, bottom = _enlarge_box(box, (_CENTRAL_FRACTION - 1) / 2)
    distances = depth.get_distances(_make_slice(top, bottom), _make_slice(left, right))
    distances = distances[~np.isnan(distances)].astype(float)
    if not distances.size:
        return math.nan, math.nan
    return distances.mean(), np.log(distances).std()


def _sample_grid(
    depth: DepthMap, box: FloatArray
) -> tuple[NDArray[np.float32], NDArray[np.int_], NDArray[np.int_]]:
    """Return a grid of distances in `box` with its x and y. A sparse map is sampled in full."""
    left, top, right, bottom = box
    for max_samples in (_SAMPLES_PER_SIDE, None):
        rows, columns = _make_slice(top, bottom, max_samples), _make_slice(left, right, max_samples)
        distances = depth.get_distances(rows, columns)
        if np.isnan(distances).sum() <= _MAX_HOLE_FRACTION * distances.size:
            break
    height, width = depth.values.shape
    return distances, np.arange(*columns.indices(width)), np.arange(*rows.indices(height))


def _make_slice(start: float, end: float, max_samples: int | None = None) -> slice:
    first, stop = max(math.floor(start), 0), max(math.ceil(end), 0)
    return slice(first, stop, max(math.ceil((stop - first) / max_samples), 1) if max_samples else 1)


def _mask_boxes(
    xs: NDArray[np.int_], ys: NDArray[np.int_], regions: FloatArray
) -> NDArray[np.bool_]:
    """Return a (rows, columns) mask of the grid points that lie in any of `regions`."""
    in_x = (xs + 1 > regions[:, :1]) & (xs < regions[:, 2:3])
    in_y = (ys + 1 > regions[:, 1:2]) & (ys < regions[:, 3:])
    return in_y.T.astype(np.float32) @ in_x.astype(np.float32) > 0


def _count_near(ordered: NDArray[np.float32], values: NDArray[np.float32]) -> NDArray[np.intp]:
    return ordered.searchsorted(values + _SURFACE_GAP) - ordered.searchsorted(values - _SURFACE_GAP)


def _select_overlapping(box: FloatArray, others: FloatArray) -> FloatArray:
    return others[(boxes.intersect_boxes(box[None], others)[0] > 0) & (others != box).any(axis=1)]


def _enlarge_box(box: FloatArray, fraction: float) -> FloatArray:
    margin = (box[2:] - box[:2]) * fraction
    return box + np.concatenate([-margin, margin])


def _compute_order_values(order: Callable[[Scene], Scene], scene: Scene) -> FloatArray:
    """Return the ordering values that `order` assigns, in the object order of `scene`."""
    ordered = order(replace(scene, ids=np.arange(len(scene)).astype(object)))
    assert ordered.order is not None
    return ordered.order[np.argsort(ordered.ids.astype(int))]
