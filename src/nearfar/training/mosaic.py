"""Mosaic augmentation: fixed-size training samples, tiled from scaled crops of the sources."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from nearfar.backends.letterbox import PAD_VALUE
from nearfar.core.boxes import FloatArray
from nearfar.core.config import Settings
from nearfar.training.augment import ColorJitterConfig
from nearfar.training.copy_paste import paste_objects
from nearfar.training.sample_targets import SampleTargets, Window, concatenate_targets
from nearfar.training.schedule import Schedule
from nearfar.training.source_dataset import SourceConfig, SourceDataset, sample_weighted

Pixels = NDArray[np.uint8]
Probability = Annotated[float, Field(ge=0, le=1)]
CanvasSide = Annotated[int, Field(ge=64, multiple_of=32)]
# Mixup images are unlike real ones, so it stops at this fraction of the steps.
_MIXUP_END_FRACTION = 0.85
_SPLIT_RANGE = (0.35, 0.65)
# The minimum distance from a crop's focus point to its edges, as fractions of width and height.
_FOCUS_MARGINS = (0.1, 0.3)
_BACKGROUND_CROP_PROBABILITY = 0.1


class MosaicConfig(Settings):
    """A recipe's `layout`."""

    width: CanvasSide = 512
    height: CanvasSide = 384
    split_rows: Probability = 0.7
    """The probability of two rows of crops instead of one."""
    split_columns: Probability = 0.4
    """The probability that a row holds two crops."""
    blend: Probability = 0.0
    """The probability of mixup: the average of two mosaics."""
    whole_pair: Probability = 0.0
    """The probability that a crop is positioned, and widened, to contain a labelled pair."""
    flip: Probability = 0.5
    stretch: NonNegativeFloat = 0.1
    roll: Probability = 0.2
    roll_deg: NonNegativeFloat = 20


class MosaicStage(NamedTuple):
    """The augmentation that applies from `start_fraction` of the steps."""

    start_fraction: float
    layout: MosaicConfig
    color_jitter: ColorJitterConfig
    sources: Sequence[SourceConfig]


class MosaicSample(NamedTuple):
    rgb: Tensor
    """(height, width, 3) bytes. The flip and the rotation are faster on a batch, and come later."""
    flipped: bool
    angle: float
    """Radians, clockwise."""
    color_jitter: ColorJitterConfig
    targets: SampleTargets
    """Already flipped and rotated."""


class MosaicDataset(Dataset[MosaicSample]):
    """An unbounded sequence of samples, each determined by the seed and its index."""

    def __init__(
        self, sources: Sequence[SourceDataset], stages: Sequence[MosaicStage], schedule: Schedule
    ):
        self._sources, self._stages, self._seed = sources, stages, schedule.seed
        schedule = schedule.resolve_epochs(len(self))
        # A stage starts on a step boundary, since the canvases of a batch must have one size.
        self._stage_starts = [
            schedule.count_samples_before(round(stage.start_fraction * schedule.total_steps))
            for stage in stages
        ]
        self._mixup_end = _MIXUP_END_FRACTION * schedule.count_samples_before(schedule.total_steps)

    def __len__(self) -> int:
        """One epoch: as many samples as there are images."""
        return sum(len(source.images) for source in self._sources)

    def __getitem__(self, index: int) -> MosaicSample:
        stage = self._stages[bisect_right(self._stage_starts, index) - 1]
        layout, random = stage.layout, np.random.default_rng([self._seed, index])
        rgb, targets = self._build_mosaic(stage, random)
        if random.random() < layout.blend and index < self._mixup_end:
            other_rgb, other_targets = self._build_mosaic(stage, random)
            rgb = (rgb >> 1) + (other_rgb >> 1)
            targets = concatenate_targets([targets, other_targets])
        flipped, angle = random.random() < layout.flip, 0.0
        if random.random() < layout.roll:
            angle = math.radians(random.uniform(-layout.roll_deg, layout.roll_deg))
        if flipped or angle:
            matrix = _build_matrix(np.array([layout.width, layout.height]) / 2, flipped, angle)
            targets = targets.apply_affine(matrix, (0, 0, layout.width, layout.height))
        return MosaicSample(torch.from_numpy(rgb), flipped, angle, stage.color_jitter, targets)

    def _build_mosaic(self, stage: MosaicStage, random: Generator) -> tuple[Pixels, SampleTargets]:
        layout = stage.layout
        canvas = np.full((layout.height, layout.width, 3), PAD_VALUE, dtype=np.uint8)
        cumulative_weights = np.cumsum([config.share for config in stage.sources])
        tiles = []
        for top, bottom in _split_span(layout.height, layout.split_rows, random):
            for left, right in _split_span(layout.width, layout.split_columns, random):
                index = sample_weighted(cumulative_weights, random)
                source, config = self._sources[index], stage.sources[index]
                tile = (left, top, right, bottom)
                tiles.append(self._fill_tile(canvas, tile, source, config, layout, random))
        return canvas, concatenate_targets(tiles)

    def _fill_tile(
        self,
        canvas: Pixels,
        tile: Window,
        source: SourceDataset,
        config: SourceConfig,
        layout: MosaicConfig,
        random: Generator,
    ) -> SampleTargets:
        """Draw a crop about one of a random image's objects into `tile`, and return its targets."""
        rgb, targets, size = source.sample_image(config, random)
        if config.paste and size == rgb.shape[1::-1]:
            rgb = rgb.copy()
            for _ in range(random.integers(config.paste + 1)):
                donor_rgb, donor_targets, donor_size = source.sample_image(config, random)
                if donor_size == donor_rgb.shape[1::-1]:
                    targets = paste_objects(rgb, targets, donor_rgb, donor_targets)

        low, high = config.scale
        scale_y = low * (high / low) ** random.random() * math.sqrt(source.pixels / math.prod(size))
        scales: Any = (scale_y * math.exp(random.uniform(-1, 1) * layout.stretch), scale_y)
        spans = (tile[2] - tile[0], tile[3] - tile[1])
        if layout.whole_pair and len(targets.pairs) and random.random() < layout.whole_pair:
            pair = targets.boxes[random.choice(targets.pairs)[:2]].reshape(4, 2).clip(0, size)
            starts, extents = pair.min(0), np.ptp(pair, axis=0)
            scales = np.divide(scales, max(1, *(extents * scales / spans)))
            offsets = random.random(2).tolist()
        else:
            starts, extents = _sample_focus(targets, source, config, size, random), (0, 0)
            offsets = [random.uniform(margin, 1 - margin) for margin in _FOCUS_MARGINS]

        # Python floats for each axis are several times faster than arrays of two elements.
        source_slices, canvas_slices, matrix = [], [], np.eye(3)
        for axis in (0, 1):
            decoded_length = rgb.shape[1 - axis]
            reduction = decoded_length / size[axis]
            scale = scales[axis] / reduction
            crop_length = min(max(round(spans[axis] / scale), 1), decoded_length)
            length = min(max(round(crop_length * scale), 1), spans[axis])
            slack = crop_length - extents[axis] * reduction
            origin = starts[axis] * reduction - slack * offsets[axis]
            origin = int(min(max(origin, 0), decoded_length - crop_length))
            corner = tile[axis] + int((spans[axis] - length + 1) * random.random())
            source_slices.append(slice(origin, origin + crop_length))
            canvas_slices.append(slice(corner, corner + length))
            matrix[axis, axis] = length / crop_length * reduction
            matrix[axis, 2] = corner - origin * length / crop_length
        columns, rows = canvas_slices
        region = canvas[rows, columns]
        region[:] = _resize_image(rgb[source_slices[1], source_slices[0]], *region.shape[:2])
        return targets.apply_affine(matrix, (columns.start, rows.start, columns.stop, rows.stop))


def _resize_image(rgb: Pixels, height: int, width: int) -> Pixels:
    """Pillow's bilinear filter, in PyTorch's implementation, which is several times faster."""
    batch = torch.from_numpy(rgb.copy())[None].permute(0, 3, 1, 2)
    batch = F.interpolate(batch, (height, width), mode="bilinear", antialias=True)
    return batch.numpy()[0].transpose(1, 2, 0)


def _split_span(length: int, probability: float, random: Generator) -> list[tuple[int, int]]:
    cuts = [int(length * random.uniform(*_SPLIT_RANGE))] if random.random() < probability else []
    return list(pairwise([0, *cuts, length]))


def _sample_focus(
    targets: SampleTargets,
    source: SourceDataset,
    config: SourceConfig,
    size: tuple[int, int],
    random: Generator,
) -> FloatArray:
    """Return an object's center, or sometimes any point, so that sky and road are sampled too."""
    if not len(targets.boxes) or random.random() < _BACKGROUND_CROP_PROBABILITY:
        return random.random(2) * size
    weights = source.class_weights[targets.classes] ** config.balanced
    box = targets.boxes[sample_weighted(weights.cumsum(), random)]
    return (box[:2] + box[2:]) / 2


def _build_matrix(center: FloatArray, flipped: bool, angle: float) -> FloatArray:
    """A horizontal flip, then a clockwise rotation, both about `center`."""
    cos, sin, sign = math.cos(angle), math.sin(angle), -1 if flipped else 1
    matrix = np.array([[sign * cos, -sin, 0], [sign * sin, cos, 0], [0, 0, 1]])
    matrix[:2, 2] = center - matrix[:2, :2] @ center
    return matrix
