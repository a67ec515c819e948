"""Simulates batches of scenes: cuboids on uneven ground, projected by a pinhole camera.

Axes are those of a level camera: x right, y down, z forward. Arrays are (B, M), for B scenes of M
candidate objects, of which the visible ones are kept.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from nearfar.core.boxes import FloatArray
from nearfar.ordering.classes import ClassTable
from nearfar.ordering.features import SceneBatch
from nearfar.training.orderer.augment import SceneExamples, clip_to_image, normalize_weights
from nearfar.training.orderer.scene_presets import ALIASES, HANGING_M, PARTS, PRESETS

_ASPECTS = (9 / 16, 3 / 4, 1, 4 / 3, 3 / 2, 16 / 9, 2.4, 3.2)
_ASPECT_WEIGHTS = (1, 1, 1, 4, 2, 6, 2, 3)
_MIN_VISIBLE_FRACTION, _MIN_BOX_PX, _MIN_OBJECT_PX = 0.08, 10, 22
_UNCLIPPED_PROBABILITY, _MODAL_PROBABILITY = 0.04, 0.3
_WIDTH_PX = 1280.0
Mask = NDArray[np.bool_]
_CORNERS = np.array([(x, y, z) for x in (-0.5, 0.5) for y in (0, 1) for z in (-0.5, 0.5)], "f4")


class Cameras(NamedTuple):
    """Camera parameters, each of shape (B, 1)."""

    preset: NDArray[np.intp]
    height_m: FloatArray
    pitch: FloatArray
    roll: FloatArray
    focal_px: FloatArray
    height_px: FloatArray


class Cuboids(NamedTuple):
    class_ids: NDArray[np.intp]
    size: FloatArray
    """(B, M, 3) height, length and width."""
    base: FloatArray
    """(B, M, 3) the center of the bottom face."""
    yaw: FloatArray
    parent: NDArray[np.intp]
    """The index of the object that this is a part of, or its own index."""


class Simulator:
    def __init__(self, table: ClassTable):
        self._table = table
        self._presets = {
            field: np.array([getattr(preset, field) for preset in PRESETS])
            for field in PRESETS[0]._fields[:-1]
        }
        self._class_weights = np.zeros((len(PRESETS), len(table.priors)))
        for row, preset in zip(self._class_weights, PRESETS, strict=True):
            for name, weight in preset.class_weights.items():
                row += weight * self._get_distribution(name)
        groups = [prior.group for prior in table.priors]
        self._hanging_m = np.array([HANGING_M.get(group, (0, 0)) for group in groups])
        self._wheeled = np.isin(groups, ("vehicle", "cycle"))
        self._wheeled[table.get_class_id("cyclist")] = True
        self._boxy = np.isin(groups, ("vehicle", "furniture", "table", "fixture", "device"))
        levels = {part: level for parts in PARTS.values() for part, level in parts.items()}
        self._levels = np.array([levels.get(group) or (np.nan, np.nan) for group in groups])
        self._parts = {
            table.group_names.index(parent): normalize_weights(
                np.sum([self._get_distribution(f"any {part}") for part in parts], 0)
            )
            for parent, parts in PARTS.items()
        }

    def _get_distribution(self, name: str) -> FloatArray:
        """Return a distribution over class ids: one class, or uniform over `any GROUP`."""
        selected = np.array([name in (p.name, f"any {p.group}") for p in self._table.priors])
        return selected / selected.sum()

    def __call__(self, scene_count: int, slots: int, rng: Generator) -> SceneExamples:
        """Simulate scenes of up to `slots` objects, with exact boxes and complete ground truth."""
        cameras = self._sample_cameras(scene_count, rng)
        cuboids, free = self._place_objects(cameras, 2 * slots + 2, rng)
        boxes, depth = self._project_cuboids(cuboids, cameras, rng)
        size_px = np.hstack([np.full_like(cameras.height_px, _WIDTH_PX), cameras.height_px])
        clipped, fraction = clip_to_image(boxes, size_px)
        visible = free & (fraction > _MIN_VISIBLE_FRACTION) & (depth > 0)
        visible &= (clipped[..., 2:] - clipped[..., :2]).max(-1) > _MIN_BOX_PX
        # Some detectors let boxes extend beyond the image.
        boxes = np.where(rng.random((scene_count, 1, 1)) < _UNCLIPPED_PROBABILITY, boxes, clipped)

        order = np.argsort(~visible, axis=1, kind="stable")
        kept = np.arange(scene_count)[:, None], order[:, :slots]
        depth, parent = depth[kept], cuboids.parent[kept]
        boxes, present = _apply_occlusion(boxes[kept], depth, parent, visible[kept], rng)
        classes = self._apply_aliases(cuboids.class_ids[kept], rng)
        inputs = SceneBatch(
            boxes=boxes,
            present=present,
            class_ids=classes,
            label_ids=classes,
            heights_m=cuboids.size[kept][..., 0],
            size_px=size_px,
            focal_px=cameras.focal_px[:, 0],
            focal_known=np.ones(scene_count, bool),
            camera_height_m=cameras.height_m[:, 0],
        )
        return SceneExamples.from_depths(inputs, depth, cameras.roll[:, 0])

    def _sample_cameras(self, scene_count: int, rng: Generator) -> Cameras:
        shape = (scene_count, 1)
        preset = rng.choice(len(PRESETS), shape, p=normalize_weights(self._presets["weight"]))
        ranges = {name: values[preset[:, 0]].T[..., None] for name, values in self._presets.items()}
        height_m = np.exp(rng.triangular(*np.log(ranges["camera_height_m"])))
        pitch_deg = rng.triangular(*ranges["pitch_deg"])
        fov_deg = rng.triangular(*ranges["fov_deg"])
        height_px = _WIDTH_PX / rng.choice(_ASPECTS, shape, p=normalize_weights(_ASPECT_WEIGHTS))
        focal_px = np.maximum(_WIDTH_PX, height_px) / 2 / np.tan(np.radians(fov_deg) / 2)
        tilted = rng.random(shape) < np.where(pitch_deg > 8, 0.3, 0.1)
        level_deg = rng.choice([0.7, 2], shape, p=[0.83, 0.17])
        roll_deg = rng.normal(0, np.where(tilted, 10, level_deg))
        angles = np.radians([pitch_deg, roll_deg.clip(-25, 25)])
        return Cameras(preset, height_m, angles[0], angles[1], focal_px, height_px)

    def _place_objects(self, cameras: Cameras, count: int, rng: Generator) -> tuple[Cuboids, Mask]:
        """Place `count` objects per scene. Also return the mask of those without a collision."""
        per_scene, shape = (len(cameras.preset), 1), (len(cameras.preset), count)
        preset = {name: values[cameras.preset] for name, values in self._presets.items()}
        cdf = self._class_weights.cumsum(1) / self._class_weights.sum(1, keepdims=True)
        stacked = (cdf + np.arange(len(cdf))[:, None]).ravel()
        classes = np.searchsorted(stacked, cameras.preset + rng.random(shape)) % cdf.shape[1]
        # Classes co-occur: each object copies the first one's with a per-scene probability.
        classes = np.where(rng.random(shape) < rng.random(per_scene) ** 3, classes[:, :1], classes)
        size = self._sample_sizes(classes, rng)

        half_view = np.arctan(cameras.height_px / 2 / cameras.focal_px)
        steepest, flattest = cameras.pitch + half_view, cameras.pitch - half_view
        nearest = cameras.height_m / np.tan(steepest.clip(0.08, 2.2))
        farthest = rng.uniform(*np.moveaxis(preset["farthest_m"], -1, 0))
        farthest = np.minimum(farthest, 1.1 * cameras.height_m / np.tan(flattest.clip(1e-3)))
        nearest = np.minimum(nearest - 0.65 * abs(nearest), farthest / 2)
        # Small objects are not detected at long range.
        farthest = np.minimum(farthest, nearest + size.max(-1) * cameras.focal_px / _MIN_OBJECT_PX)
        z = nearest + (farthest - nearest) * rng.beta(1.2, 1.8, shape)
        # People walk, and objects are placed, side by side.
        abreast = rng.random(shape) < rng.uniform(-1, 0.8, per_scene)
        abreast &= classes == classes[:, :1]
        abreast &= ~self._wheeled[classes] | (rng.random(per_scene) < 0.15)
        z = np.where(abreast, z[:, :1] + rng.normal(0, 0.3, shape) * size[..., 2], z)
        depth = z * np.cos(cameras.pitch) + cameras.height_m * np.sin(cameras.pitch)
        x = abs(depth) * _WIDTH_PX / 2 / cameras.focal_px * rng.uniform(-1.15, 1.15, shape)

        lanes = (rng.random(per_scene) < preset["lane_probability"]) & self._wheeled[classes]
        lanes &= rng.random(shape) < 0.88
        heading = rng.normal(0, rng.choice([0.02, 0.15, 0.8], per_scene, p=[0.6, 0.25, 0.15]))
        heading = (heading * np.where(cameras.height_m > 3, 4, 1)).clip(-1.2, 1.2)
        lane = np.round(rng.normal(0, rng.uniform(1, 3.5, per_scene), shape))
        lateral = lane * rng.uniform(2.8, 3.8, per_scene) + rng.normal(0, 0.45, shape)
        x = np.where(lanes, lateral / np.cos(heading) + z * np.tan(heading), x)
        crossing = (rng.random(shape) < rng.random(per_scene) ** 3) & (lane != 0)
        yaw = heading + rng.normal(0, 0.05, shape) + crossing * np.pi / 2
        yaw = np.where(lanes, yaw, rng.uniform(0, np.pi, shape))

        # The ground has tilt, curvature and curbs, with a roughness that varies by scene.
        roughness = np.exp(rng.normal(0, 0.6, per_scene))
        tilt, curvature = rng.normal(0, 0.007, (2, *per_scene)), rng.normal(0, 7e-5, per_scene)
        bumps = rng.normal(0, 1, shape) * (0.012 * cameras.height_m.clip(max=2) + 0.004 * abs(x))
        noise = 0.001 * z * rng.normal(0, 1, shape)
        elevation = roughness * (tilt[0] * x + tilt[1] * z + curvature * z * z + bumps + noise)
        elevation += rng.uniform(*np.moveaxis(self._hanging_m[classes], -1, 0))
        raised = rng.random(shape) < preset["raised_probability"]
        elevation += raised * rng.uniform(0, 0.7, shape) * cameras.height_m.clip(max=2)
        base = np.stack([x, cameras.height_m - elevation, z], -1)
        cuboids = Cuboids(classes, size, base, yaw, np.broadcast_to(np.arange(count), shape))
        has_parts = rng.random(per_scene) < preset["parts_probability"]
        return self._add_parts(cuboids, _find_collision_free(cuboids), has_parts, rng)

    def _sample_sizes(self, classes: NDArray[np.intp], rng: Generator) -> FloatArray:
        """Sample sizes, correlated within a class and scene, more so for high-variance classes."""
        std = self._table.log_size_stds[classes][..., None]
        by_class = np.take_along_axis(rng.normal(size=(len(classes), 16)), classes % 16, 1)
        correlation = np.where(std > 0.2, 0.85, 0.25)
        independent = np.sqrt(1 - correlation**2) * rng.normal(size=std.shape)
        overall = correlation * by_class[..., None] + independent
        per_axis = rng.normal(size=(*classes.shape, 3)) * std.clip(max=0.35)
        return self._table.sizes_m[classes] * np.exp(0.85 * std * overall + 0.55 * per_axis)

    def _add_parts(
        self, cuboids: Cuboids, free: Mask, enabled: Mask, rng: Generator
    ) -> tuple[Cuboids, Mask]:
        """In each group of three candidates, randomly turn the last two into parts of the first."""
        classes, size, base, yaw, indices = cuboids
        first = indices[0] // 3 * 3
        selected = enabled & (indices != first) & (rng.random(classes.shape) < 0.6)
        groups = np.where(selected, self._table.groups[classes[:, first]], -1)
        classes = classes.copy()
        for group, distribution in self._parts.items():
            members = groups == group
            classes[members] = rng.choice(len(distribution), members.sum(), p=distribution)
        part = np.isin(groups, list(self._parts))
        part_size, parent_size = self._sample_sizes(classes, rng), size[:, first]
        low, high = np.moveaxis(self._levels[classes], -1, 0)
        level = low + (high - low) * rng.random(classes.shape)
        top = parent_size[..., 0]
        lift = np.where(level > 0, level * top - part_size[..., 0] / 2, top)
        slack = abs(parent_size[..., 1:] - part_size[..., 1:]) / 2
        along, lateral = np.moveaxis(slack * rng.uniform(-1, 1, slack.shape), -1, 0)
        parent_yaw = yaw[:, first]
        sin, cos = np.sin(parent_yaw), np.cos(parent_yaw)
        # A vehicle occludes the wheels on its far side.
        facing = -np.sign(base[:, first, 0] * cos - base[:, first, 2] * sin)
        wheeled = self._wheeled[cuboids.class_ids[:, first]]
        lateral = np.where(wheeled, facing * slack[..., 1], lateral)
        offset = np.stack([along * sin + lateral * cos, -lift, along * cos - lateral * sin], -1)
        size = np.where(part[..., None], part_size, size)
        base = np.where(part[..., None], base[:, first] + offset, base)
        yaw, parents = np.where(part, parent_yaw, yaw), np.where(part, first, indices)
        return Cuboids(classes, size, base, yaw, parents), np.where(part, free[:, first], free)

    def _project_cuboids(
        self, cuboids: Cuboids, cameras: Cameras, rng: Generator
    ) -> tuple[FloatArray, FloatArray]:
        """Return unclipped boxes in pixels, and each center's depth (-1 if too near to project)."""
        # Real objects do not fill their cuboid's corners, though some datasets label them so.
        rounding = rng.uniform(-0.6, 1, (len(cuboids.class_ids), 1)).clip(0)
        rounding = np.where(self._boxy[cuboids.class_ids], rounding, 0.6 + rounding)
        dx, dy, dz = _CORNERS.T[..., None, None]
        height, length, width = np.moveaxis(cuboids.size, -1, 0)
        taper = 1 - rounding * (0.12 + 0.25 * dy)
        dx, dz = dx * width * taper, dz * length * taper
        sin, cos = np.sin(cuboids.yaw), np.cos(cuboids.yaw)
        x, y, z = np.moveaxis(cuboids.base, -1, 0)
        x, y, z = x + dz * sin + dx * cos, y - dy * height, z + dz * cos - dx * sin
        sin, cos = np.sin(cameras.pitch), np.cos(cameras.pitch)
        y, z = y * cos - z * sin, y * sin + z * cos
        sin, cos = np.sin(cameras.roll), np.cos(cameras.roll)
        x, y = x * cos - y * sin, x * sin + y * cos
        scale = cameras.focal_px / z.clip(0.01)
        u, v = x * scale + _WIDTH_PX / 2, y * scale + cameras.height_px / 2
        depth = np.where(z.min(0) > 0.1 * z.mean(0), z.mean(0), -1)
        return np.stack([u.min(0), v.min(0), u.max(0), v.max(0)], -1), depth

    def _apply_aliases(self, classes: NDArray[np.intp], rng: Generator) -> NDArray[np.intp]:
        for name, alias, probability in ALIASES:
            source, target = map(self._table.get_class_id, (name, alias))
            selected = rng.random((len(classes), 1)) < probability
            classes = np.where((classes == source) & selected, target, classes)
        return classes


def _find_collision_free(cuboids: Cuboids) -> Mask:
    sin, cos = abs(np.sin(cuboids.yaw)), abs(np.cos(cuboids.yaw))
    _, length, width = np.moveaxis(cuboids.size, -1, 0)
    collides = np.tri(cuboids.class_ids.shape[1], k=-1, dtype=bool)
    for axis, extent in ((0, length * sin + width * cos), (2, length * cos + width * sin)):
        center, half = cuboids.base[..., axis].astype("f4"), extent.astype("f4") / 2
        gaps = abs(center[..., None] - center[:, None])
        collides = collides & (gaps < half[..., None] + half[:, None])
    return collides.sum(-1) == 0


def _apply_occlusion(
    boxes: FloatArray, depth: FloatArray, parent: NDArray[np.intp], visible: Mask, rng: Generator
) -> tuple[FloatArray, Mask]:
    """Drop occluded objects. In some scenes, also trim boxes to their visible (modal) part."""
    per_scene = (len(boxes), 1)
    box = np.moveaxis(boxes, -1, 0).astype("f4", order="C")[..., None]
    other = box.swapaxes(2, 3)
    nearer = visible[:, None] & (depth[:, None] < depth[..., None])
    nearer &= parent[:, None] != parent[..., None]
    overlap = np.minimum(box[2:], other[2:]) - np.maximum(box[:2], other[:2])
    occluded = overlap.clip(0) / (box[2:] - box[:2]).clip(1e-3) * nearer
    visible = visible & ((occluded[0] * occluded[1]).max(-1) < rng.uniform(0.7, 1.15, per_scene))
    trimmed = boxes.copy()
    for axis in (0, 1):
        spans = (occluded[1 - axis] > 0.9) & (occluded[axis] > 0) & (occluded[axis] < 0.8)
        starts = np.where(spans & (other[axis] < box[axis]), other[axis + 2], box[axis])
        ends = np.where(spans & (other[axis + 2] > box[axis + 2]), other[axis], box[axis + 2])
        trimmed[..., axis], trimmed[..., axis + 2] = starts.max(-1), ends.min(-1)
    modal = rng.random(per_scene) < _MODAL_PROBABILITY
    modal = modal & (trimmed[..., 2:] - trimmed[..., :2] > 4).all(-1)
    return np.where(modal[..., None], trimmed, boxes), visible
