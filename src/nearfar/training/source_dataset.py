"""One dataset as a source of training crops. It supervises only the classes that it labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, field_validator

from nearfar.core import boxes as geometry
from nearfar.core.annotations import ANY_CLASS, TRUE_SAME_DEPTH, Annotations, Dataset
from nearfar.core.boxes import FloatArray
from nearfar.core.config import Settings
from nearfar.core.errors import InputError, UsageError
from nearfar.core.relations import Tolerance
from nearfar.formats.file_discovery import read_annotated_frame
from nearfar.formats.media.images import Frame
from nearfar.training.image_cache import ImageCache
from nearfar.training.progress import log_message
from nearfar.training.sample_targets import SampleTargets

# The expected relative error of a depth from a class's typical size, and from an initial model.
_SIZE_PRIOR_UNCERTAINTY, _PSEUDO_LABEL_UNCERTAINTY = 0.15, 0.05
# Classes rarer than this fraction of the most frequent one get no further sampling weight.
_MIN_CLASS_FREQUENCY = 0.02
_EMPTY_IMAGE_WEIGHT = 0.5
_MAX_CHECKED_IMAGES = 500
_MAX_UNREADABLE_FRACTION = 0.01
# Crops are scaled up too, so an image is decoded at this multiple of the model's pixel count.
_DECODED_AREA_RATIO = 2

PseudoLabeler = Callable[[Annotations], FloatArray]
"""Returns a model's estimate of depth / focal length for each labelled object, or NaN."""


class SourceConfig(Settings):
    share: NonNegativeFloat = 1.0
    """The dataset's sampling weight among the sources."""
    scale: tuple[PositiveFloat, PositiveFloat] = (0.6, 1.5)
    """The range of scale factors, where 1 is the size at which the model predicts."""
    balanced: bool = True
    """Whether images with many or rare objects are sampled more often."""
    absent: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    """Classes that the dataset does not label, but that are absent from an image unless it has
    one of the listed labels. Any other class that it lacks is never treated as background."""
    same_depth: str = str(TRUE_SAME_DEPTH)
    """The tolerance by which the dataset's depths give pairs."""
    rename: dict[str, str] = {}  # noqa: RUF012
    """From a label of the dataset to the class that it is trained as."""
    holdout: float | None = Field(None, ge=0, lt=0.5)
    """Overrides the recipe's `holdout`."""
    paste: NonNegativeInt = 0
    """The maximum number of other images whose objects are pasted into an image, by depth."""

    @field_validator("same_depth")
    @classmethod
    def _validate_tolerance(cls, value: str) -> str:
        return str(TRUE_SAME_DEPTH.resolve_override(value))


class TargetBuilder:
    """Converts the annotations of a dataset that labels `labeled_classes` to training targets."""

    def __init__(
        self,
        labeled_classes: Sequence[str],
        config: SourceConfig,
        classes: Sequence[str],
        typical_size_m: Mapping[str, tuple[float, float]],
        estimate_depths: PseudoLabeler | None = None,
    ):
        self.classes, self._config = classes, config
        self._typical_size_m, self._estimate_depths = typical_size_m, estimate_depths
        self._class_ids = {name: index for index, name in enumerate(classes)}
        self._is_unlabeled = np.array([name not in labeled_classes for name in classes])
        self._tolerance = Tolerance.parse(config.same_depth)

    def build_targets(self, annotations: Annotations) -> SampleTargets:
        scene, ignored = annotations.scene, annotations.ignored
        labels = scene.labels.tolist()
        is_unknown = self._is_unlabeled.copy()
        for name, indicators in self._config.absent.items():
            if name in self._class_ids and set(labels).isdisjoint(indicators):
                is_unknown[self._class_ids[name]] = False
        region_boxes = [[0, 0, scene.width, scene.height]] if is_unknown.any() else []
        region_classes = [is_unknown.tolist()] if region_boxes else []
        if ignored is not None:
            region_boxes += ignored.boxes.tolist()
            region_classes += [
                [label in (name, ANY_CLASS) for name in self.classes] for label in ignored.labels
            ]
        class_ids = np.array([self._class_ids.get(label, -1) for label in labels], dtype=np.int64)
        return SampleTargets(
            scene.boxes,
            class_ids,
            *self._compute_log_depths(annotations),
            annotations.get_true_pairs(self._tolerance),
            geometry.as_boxes(region_boxes),
            np.array(region_classes, dtype=bool).reshape(-1, len(self.classes)),
        ).select_objects(class_ids >= 0)

    def _compute_log_depths(self, annotations: Annotations) -> tuple[FloatArray, FloatArray]:
        """Return log(depth / focal length) and its uncertainty, from the best available source."""
        scene = annotations.scene
        depths = np.full(len(scene), np.nan)
        uncertainty = np.full(len(scene), _SIZE_PRIOR_UNCERTAINTY)
        if self._typical_size_m and len(scene):
            sizes_m = [self._typical_size_m.get(label, (np.nan, np.nan)) for label in scene.labels]
            # A truncated or occluded object looks too small, and so too far: take the nearer.
            depths = (np.array(sizes_m) / np.maximum(geometry.box_sizes(scene.boxes), 1)).min(1)
        is_measured = np.zeros(len(scene), dtype=bool)
        if scene.depth_m is not None and scene.focal_px:
            is_measured = scene.depth_m > 0
            depths[is_measured] = scene.depth_m[is_measured] / scene.focal_px
            uncertainty[is_measured] = 0
        if self._estimate_depths and not is_measured.all():
            estimates = self._estimate_depths(annotations)
            is_estimated = np.isfinite(estimates) & ~is_measured
            depths[is_estimated] = estimates[is_estimated]
            uncertainty[is_estimated] = _PSEUDO_LABEL_UNCERTAINTY
        return np.log(depths), uncertainty


class SourceDataset:
    """A dataset's training images and targets. Pixels stream from disk through a bounded cache."""

    def __init__(self, dataset: Dataset, builder: TargetBuilder, pixels: int, cache_bytes: int):
        self.images, self.pixels = dataset.images, pixels
        self.cache = ImageCache(self.images, _DECODED_AREA_RATIO * pixels, cache_bytes)
        self._unreadable: set[str] = set()
        self._check_images()
        self.targets = [builder.build_targets(annotations) for annotations in self.images]
        class_ids = np.concatenate([targets.classes for targets in self.targets])
        if not len(class_ids):
            raise UsageError(
                f"{dataset.path} labels none of the classes {', '.join(builder.classes)}"
            )
        counts = np.bincount(class_ids)
        self.class_weights = np.sqrt(
            counts.max() / np.maximum(counts, _MIN_CLASS_FREQUENCY * counts.max())
        )
        object_counts = [len(targets.classes) for targets in self.targets]
        image_indices = np.arange(len(self.images)).repeat(object_counts)
        totals = np.bincount(image_indices, self.class_weights[class_ids], len(self.images))
        self._cumulative_weights = (np.sqrt(totals) + _EMPTY_IMAGE_WEIGHT).cumsum()

    def sample_image(
        self, config: SourceConfig, random: Generator
    ) -> tuple[NDArray[np.uint8], SampleTargets, tuple[int, int]]:
        """Return a readable image, its targets, and the size that their coordinates refer to."""
        while True:
            if config.balanced:
                index = sample_weighted(self._cumulative_weights, random)
            else:
                index = int(random.integers(len(self.images)))
            scene = self.images[index].scene
            try:
                rgb = self.cache.read_image(index)
            except InputError as error:
                _skip_unreadable(error, self._unreadable, len(self.images))
            else:
                return rgb, self.targets[index], (scene.width, scene.height)

    def _check_images(self) -> None:
        """Decode a sample, so that a systematic error stops the run before training starts."""
        indices = range(0, len(self.images), len(self.images) // _MAX_CHECKED_IMAGES + 1)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda index: self.cache.read_image(index).shape, indices))


def read_sample_frames(
    dataset: Dataset, max_count: int, pixels: int | None
) -> Iterator[tuple[Annotations, Frame]]:
    """Decode up to `max_count` evenly spaced images, and skip the unreadable ones."""
    unreadable: set[str] = set()
    for annotations in dataset.images[:: len(dataset.images) // max_count + 1]:
        try:
            yield annotations, read_annotated_frame(annotations, pixels=pixels)
        except InputError as error:
            _skip_unreadable(error, unreadable, len(dataset.images))


def _skip_unreadable(error: InputError, messages: set[str], image_count: int) -> None:
    """Log `error` once. Raise it if many images fail, as when a disk is unmounted."""
    if str(error) not in messages:
        messages.add(str(error))
        log_message(f"skipping {error}")
    if len(messages) == image_count or len(messages) > 1 + _MAX_UNREADABLE_FRACTION * image_count:
        raise error


def sample_weighted(cumulative_weights: FloatArray, random: Generator) -> int:
    """Return a random index. `Generator.choice` would validate the weights on every call."""
    return int(cumulative_weights.searchsorted(random.random() * cumulative_weights[-1], "right"))
