"""Evaluating a model, or stored detections, on a dataset."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import comb
from typing import Any

from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.class_names import ClassMapper
from nearfar.core.errors import InputError, UsageError, capture_input_error
from nearfar.core.local_context import LocalContext
from nearfar.core.pair_matching import MatchResult, PairMatcher
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.formats.file_discovery import NotInDataset, read_annotated_frame
from nearfar.formats.media.images import Frame
from nearfar.formats.media.sources import prefetch_map
from nearfar.metrics.breakdown import BreakdownEvaluator
from nearfar.metrics.detection import DetectionEvaluator
from nearfar.metrics.evaluator import Evaluator, Sample
from nearfar.metrics.lenient import LenientEvaluator
from nearfar.metrics.miss_rate import MissRateEvaluator, is_pedestrian
from nearfar.metrics.order import OrderEvaluator
from nearfar.metrics.perturbations import Perturbation
from nearfar.metrics.predictions import Prediction, from_scenes, match_image_size
from nearfar.metrics.robustness import RobustnessEvaluator
from nearfar.pipeline.predictor import ContextLike, Predictor

_MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Example:
        >>> Evaluation(figures={"ap": 0.5}, notes=[], errors=[]).figures["ap"]
        0.5
    """

    figures: dict[str, Any]
    """The metrics, with the keys of the JSON output of `nearfar eval`."""
    notes: list[str]
    """Caveats for interpreting the metrics."""
    errors: list[InputError]
    """Inputs that could not be used. Their images count as having no detections."""


def evaluate(
    dataset: Dataset,
    predictor: Predictor | Iterable[Scene | InputError],
    *,
    threshold: float | None = None,
    same_depth: str | Tolerance | None = None,
    context: "ContextLike | None" = None,
    tile_size: int | None = None,
    miss_rate: bool = False,
    lenient: LocalContext | None = None,
    breakdown: bool = False,
    robustness: Mapping[str, Perturbation] | None = None,
    watch: Callable[[MatchResult], object] | None = None,
    on_progress: Callable[[], object] = lambda: None,
) -> Evaluation:
    """Compute the detection and depth order metrics of a model, or of stored scenes.

    Args:
        dataset: The ground truth, from `read_dataset`.
        predictor: A model, or scenes such as `read_detections` yields with `scoring=True`.
        threshold: The minimum score of a reported object. Defaults to the model's; of stored
            scenes, every object is reported.
        same_depth: The same-depth tolerance of both the ground truth and the predictions.
        context: A context to apply, as `predict` and `refine` do.
        tile_size: Also detect in tiles of this many pixels. Requires a model.
        miss_rate: Add CityPersons' log-average miss rate.
        lenient: Add GMC's count-once AP50, for boxes enlarged by these settings.
        breakdown: Add the order errors by cause and by object group.
        robustness: Perturbations by name, such as `perturbations.STUDY`. Requires a model.
        watch: Called with each image's `MatchResult`; for example `ScoreReport.add`.
        on_progress: Called after each prediction, to show progress.

    Returns:
        The metrics, with caveats and the inputs that failed.

    Raises:
        UsageError: An option, or the model's classes, do not fit `dataset` or `predictor`.
        InputError: No prediction matches an image, or a class, of `dataset`.

    Example:
        >>> from pathlib import Path
        >>> boxes, size = [[0, 0, 40, 40], [50, 0, 90, 40]], {"width": 100, "height": 50}
        >>> scene = Scene.of(boxes, ["car", "car"], source="a.jpg", **size)
        >>> scene = scene.ordered([10, 20], Tolerance(2.5, "m"), depth_m=[10, 20])
        >>> images = [Annotations(scene=scene)]
        >>> dataset = Dataset(path=Path("cars"), format="coco", images=images, classes=("car",))
        >>> result = evaluate(dataset, [scene])
        >>> result.figures["end_to_end_f1"], result.figures["ap"], result.errors
        (1.0, 1.0, [])
    """
    if miss_rate and not any(map(is_pedestrian, dataset.classes)):
        raise UsageError(f"`miss_rate` needs a pedestrian class, and {dataset.path} has none")
    if (breakdown or robustness) and not has_order(dataset):
        option = "`robustness`" if robustness else "`breakdown`"
        raise UsageError(f"{option} evaluates order, and {dataset.path} has no depths or pairs")
    order = OrderEvaluator()
    order_evaluators: list[Evaluator] = [order, BreakdownEvaluator()] if breakdown else [order]
    loader = _SampleLoader(dataset, PairMatcher(same_depth, dataset.is_ignored_class))
    if isinstance(predictor, Predictor):
        predictor = predictor.configure(
            threshold=threshold, same_depth=same_depth, context=context, tile_size=tile_size
        )
        predictions = loader.predict_images(predictor)
        if robustness:
            order_evaluators.append(RobustnessEvaluator(robustness, predictor, loader.names, order))
    elif tile_size is not None:
        raise UsageError("`tile_size` needs a model: stored predictions have no pixels")
    elif robustness:
        raise UsageError("`robustness` runs a model on perturbed images: pass `model`")
    else:
        stages = Predictor().configure(threshold=threshold, context=context)
        predictions = loader.process_scenes(predictor, stages)
    evaluators: list[Evaluator] = [DetectionEvaluator(loader.classes)]
    if miss_rate:
        evaluators.append(MissRateEvaluator())
    if lenient:
        evaluators.append(LenientEvaluator(loader.classes, lenient))

    for sample in loader.iter_samples(predictions, on_progress):
        for evaluator in order_evaluators + evaluators:
            evaluator.add_sample(sample)
        if watch:
            watch(sample.matches)
    loader.check_coverage(is_stored=not isinstance(predictor, Predictor))

    notes = loader.notes
    if not loader.is_unordered:
        evaluators = order_evaluators + evaluators
    elif order.compute_metrics():
        notes.append("The predictions have no order, depth or relations: see `nearfar order`.")
    metrics: dict[str, Any] = {"pictures": len(dataset.images)}
    for evaluator in evaluators:
        metrics |= evaluator.compute_metrics()
    if "pairs" in metrics and metrics["pairs"]["labelled"] < _count_possible_pairs(dataset) / 2:
        notes.append(
            "Most pairs are not labelled, so false positives weigh heavily in end_to_end_f1: "
            "compare it only on this dataset, and see accuracy and coverage."
        )
    if dataset.is_normalized and not all(annotations.has_size for annotations in dataset.images):
        metrics |= dict.fromkeys(("ap_small", "ap_medium", "ap_large"))
        notes.append("Images of the dataset are missing, so the sizes of objects are unknown.")
    return Evaluation(metrics | {"notes": notes}, notes, loader.errors)


def has_order(dataset: Dataset) -> bool:
    return any(len(annotations.get_true_pairs()) for annotations in dataset.images)


def _count_possible_pairs(dataset: Dataset) -> int:
    """Count all pairs, labelled or not, in the images that have pair annotations."""
    return sum(comb(len(image.scene), 2) for image in dataset.images if image.pairs is not None)


class _SampleLoader:
    """Pairs each annotated image with its prediction, and records what does not correspond."""

    def __init__(self, dataset: Dataset, matcher: PairMatcher) -> None:
        self._dataset, self._matcher = dataset, matcher
        self._missing = set(range(len(dataset.images)))
        self._unmatched: list[InputError] = []
        self._label_counts = Counter[str]()
        self._has_order = False
        self.names, self.classes = ClassMapper(dataset.classes), list(dataset.classes)
        self.notes: list[str] = []
        self.errors: list[InputError] = []

    @property
    def is_unordered(self) -> bool:
        """Whether there were detections, but no scene had an order, a depth or a relation."""
        return bool(self._label_counts) and not self._has_order

    def predict_images(self, predictor: Predictor) -> Iterator[Prediction | InputError]:
        """Return lazy predictions, and restrict `classes` to those that `predictor` outputs."""
        dataset, detector = self._dataset, predictor.detector
        if not any(annotations.image for annotations in dataset.images):
            raise UsageError(
                f"no image of {dataset.path} was found: pass their directory as `images`"
            )
        known = {self.names[label] for label in predictor.output_classes}
        self.classes = [name for name in dataset.classes if name in known]
        if not self.classes:
            raise UsageError(self._format_mismatch("the model's", predictor.classes))
        if unknown := [name for name in dataset.classes if name not in known]:
            self.notes.append(
                f"The model knows {len(self.classes)} of the dataset's {len(dataset.classes)} "
                f"classes, and AP is over those: it excludes {_format_names(unknown)}."
            )

        def prepare_frame(annotations: Annotations) -> Frame:
            frame = read_annotated_frame(annotations, pixels=detector.pixels)
            return detector.precompute_outputs(predictor.resolve_focal_length(frame))

        def predict_frame(frame: Frame, image_index: int) -> Prediction:
            return Prediction(image_index, *predictor.run_with_candidates(frame), frame)

        frames = prefetch_map(prepare_frame, dataset.images, threads=detector.stream_count)
        return (capture_input_error(predict_frame, frame, i) for i, frame in enumerate(frames))

    def process_scenes(
        self, scenes: Iterable[Scene | InputError], predictor: Predictor
    ) -> Iterator[Prediction | InputError]:
        def run_stages(stored: Prediction) -> Prediction:
            return Prediction(stored.image_index, *predictor.run_with_candidates(stored.candidates))

        for stored in from_scenes(self._dataset, scenes):
            yield capture_input_error(run_stages, stored)

    def iter_samples(
        self, predictions: Iterable[Prediction | InputError], on_progress: Callable[[], object]
    ) -> Iterator[Sample]:
        """Yield the predicted images, then the others as empty scenes, so that they are misses."""
        for item in predictions:
            if isinstance(item, InputError):
                (self._unmatched if isinstance(item, NotInDataset) else self.errors).append(item)
            else:
                self._missing.remove(item.image_index)
                yield self._build_sample(*item)
            on_progress()
        for index in sorted(self._missing):
            empty = self._dataset.images[index].scene.select(slice(0))
            yield self._build_sample(index, empty, empty, None)

    def check_coverage(self, *, is_stored: bool) -> None:
        """Note unmatched images and classes. Raise `InputError` if nothing matched."""
        dataset, unmatched, notes = self._dataset, self._unmatched, self.notes
        if len(self._missing) == len(dataset.images):
            cause = next(iter(self.errors + unmatched), "there are none")
            raise InputError(f"no prediction could be scored against {dataset.path}: {cause}")
        labels = [label for label, _ in self._label_counts.most_common()]
        if is_stored and (unknown := [label for label in labels if label not in dataset.classes]):
            if unknown == labels:
                raise InputError(self._format_mismatch("the predictions'", unknown))
            notes.append(f"The dataset does not label {_format_names(unknown)}: AP ignores them.")
        if unmatched and self._missing:
            message = f"{len(unmatched):,} images with predictions are not in the dataset"
            self.errors.append(InputError(f"{message}, the first being {unmatched[0]}"))
        elif unmatched:
            notes.append(f"Predictions for {len(unmatched):,} other images were ignored.")
        if self._missing:
            notes.append(
                f"{len(self._missing):,} of {len(dataset.images):,} images have no prediction, "
                "and their objects count as missed."
            )

    def _build_sample(
        self, index: int, candidates: Scene, reported: Scene, frame: Frame | None
    ) -> Sample:
        annotations = match_image_size(candidates, self._dataset.images[index], self._dataset)
        if frame and frame.focal_px != annotations.scene.focal_px:
            scene = replace(annotations.scene, focal_px=frame.focal_px)
            annotations = replace(annotations, scene=scene)
        candidates, reported = self.names.map_names(candidates), self.names.map_names(reported)
        self._label_counts.update(candidates.labels)
        has_values = reported.order is not None or reported.depth_m is not None
        self._has_order |= bool(len(candidates) and (has_values or reported.stored_relations))
        return Sample(annotations, candidates, reported, self._matcher, frame, index)

    def _format_mismatch(self, owner: str, labels: Sequence[str]) -> str:
        return (
            f"none of {owner} classes ({_format_names(labels)}) is among those of "
            f"{self._dataset.path} ({_format_names(self._dataset.classes)})"
        )


def _format_names(names: Sequence[str]) -> str:
    omitted = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted} more" if omitted > 0 else "")
