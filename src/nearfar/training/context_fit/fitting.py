"""Fits a context: rules from annotations, and a rescorer from a detector's output on them."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nearfar.context.config import CONFIG, MAX_RULES, ContextConfig
from nearfar.context.features import Evidence
from nearfar.context.masks import MaskSource
from nearfar.context.priors import LabelStatistics
from nearfar.context.rescorer import RESCORER, Rescorer
from nearfar.context.rule_matcher import IndexArray, RuleMatcher
from nearfar.context.rules import Rule
from nearfar.core.annotations import Dataset
from nearfar.core.class_names import normalize_label
from nearfar.core.errors import InputError, UsageError
from nearfar.core.files import write_atomic
from nearfar.core.outputs import check_outputs
from nearfar.core.scene import Scene
from nearfar.metrics.predictions import match_image_size
from nearfar.pipeline.api import Context
from nearfar.training.context_fit.cross_validation import FOLD_COUNT, FoldAps, Gain
from nearfar.training.context_fit.dataset_alignment import AlignedDetections, align_detections
from nearfar.training.context_fit.rescorer_training import RescorerExample, train_rescorers
from nearfar.training.context_fit.rule_fitting import fit_rules
from nearfar.training.context_fit.rule_mining import RuleMiner

STEPS = 2 * FOLD_COUNT
"""The number of progress callbacks in a fit with detections."""
MIN_IMAGES = 20
MAX_CLASSES = 5000
"""The limit for a rescorer, which stores a (classes, classes) matrix."""
MAX_DETECTIONS = 500_000
"""Above this number of detections, a random sample of the images is used."""
# Stored in context.yaml: changing it would make every earlier fit look edited.
_CHECKSUM_PREFIX = b"# A new fit replaces this file only while it is unchanged: "
_HEADER = """\
# A context fitted on {image_count:,} labelled images. Edit, remove or add rules as you like.
# Support is how many labelled targets met a rule, and what fraction of all targets and anchors did.
"""


@dataclass(frozen=True)
class FitResult:
    config: ContextConfig
    image_count: int
    classes: Sequence[str]
    rescorer: Rescorer | None = None
    baseline_rescorer: Rescorer | None = None
    """A baseline that uses only a box's own score and size, to isolate the gain from context."""
    gains: dict[str, Gain] = field(default_factory=dict)
    """The held-out gains of the `rules` alone, the `own` baseline, and the `rescorer`."""
    notes: list[str] = field(default_factory=list)

    @property
    def context(self) -> Context:
        return Context(self.config, self.rescorer)

    def save(self, directory: Path) -> None:
        if self.rescorer:
            write_atomic(directory / RESCORER, self.rescorer.to_bytes())
        text = (_HEADER.format(image_count=self.image_count) + self.config.to_yaml()).encode()
        write_atomic(directory / CONFIG, text + _format_checksum(text))
        if not self.rescorer:
            (directory / RESCORER).unlink(missing_ok=True)


def reject_edited_config(directory: Path) -> None:
    """Raise if `directory` has a config that no fit wrote, or that was edited since."""
    if (path := directory / CONFIG).is_file():
        content = path.read_bytes().replace(b"\r\n", b"\n")
        text, prefix, checksum = content.rpartition(_CHECKSUM_PREFIX)
        if prefix + checksum != _format_checksum(text):
            raise UsageError(
                f"{path} was written or edited by hand, and would be overwritten: choose another "
                "output directory, and pass this file as `config` to keep its rules. "
                "`overwrite=True` replaces it"
            )
    else:
        check_outputs([directory / RESCORER])


def _format_checksum(text: bytes) -> bytes:
    return _CHECKSUM_PREFIX + b"%08x\n" % zlib.crc32(text)


def fit_context(
    dataset: Dataset,
    detections: Iterable[Scene | InputError] | None = None,
    config: ContextConfig | None = None,
    *,
    masks: MaskSource | None = None,
    on_progress: Callable[[], object] = lambda: None,
) -> FitResult:
    """Fit a context to `dataset`. `detections` may cover only some of its images."""
    config = config or ContextConfig()
    if not any(len(annotations.scene) for annotations in dataset.images):
        raise InputError(f"{dataset.path} has no labelled object")
    if detections is not None and len(dataset.classes) > MAX_CLASSES:
        raise InputError(
            f"{dataset.path} has {len(dataset.classes):,} classes, and a rescorer takes up to "
            f"{MAX_CLASSES:,}: omit the detections to fit rules alone"
        )
    aligned = AlignedDetections({}, {})
    if detections is not None:
        aligned = align_detections(dataset, detections, config)
    config, unusable = config.for_classes([*dataset.classes, *aligned.names])
    notes = [f"Skipped, as its classes are absent: {title}." for title in _get_titles(unusable)]
    images = list(dataset.images)
    for index, scene in aligned.scenes.items():
        images[index] = match_image_size(scene, images[index], dataset)
    fitter = _Fitter(replace(dataset, images=images), _add_aliases(config, aligned), masks)
    scores = "keep" if config.scores == "keep" else "rules"
    fitted = fitter.build_config(None, scores=scores)
    result = FitResult(fitted, len(images), dataset.classes, notes=notes)
    unsupported = [rule for rule in fitter.user_rules if rule.support and not rule.support.pairs]
    notes += [f"No labelled pair meets the rule {title}." for title in _get_titles(unsupported)]
    if detections is None or scores == "keep":
        return result
    if len(aligned.scenes) < MIN_IMAGES:
        notes.append(f"A gain cannot be cross-validated on fewer than {MIN_IMAGES} images.")
        return replace(result, config=result.config.model_copy(update={"scores": "keep"}))
    return _select_method(result, *fitter.cross_validate(aligned.scenes, on_progress))


class _Fitter:
    def __init__(self, dataset: Dataset, config: ContextConfig, masks: MaskSource | None):
        self._dataset, self._config = dataset, config
        self._masks: MaskSource = masks or (lambda scene, frame: {})
        scenes = [annotations.scene for annotations in dataset.images]
        self._stats = LabelStatistics.from_scenes(scenes, dataset.classes)
        self._miner = config.mine and RuleMiner.from_scenes(scenes, dataset.classes, self._stats)
        self.user_rules = fit_rules(config, dataset.images, masks)

    def build_config(self, image_mask: np.ndarray | None, **settings: Any) -> ContextConfig:
        """Add the rules mined from `image_mask`, except for class pairs that user rules cover."""
        matcher = RuleMatcher([], self._config.classes)
        covered = {
            frozenset((target, anchor))
            for rule in self.user_rules
            if rule.is_spatial
            for target in matcher.get_labels(rule.sentence.target)
            for anchor in matcher.get_labels(rule.sentence.anchor)
        }
        mined = self._miner.mine_rules(image_mask) if self._miner else []
        pairs = (frozenset(map(normalize_label, rule.sentence[0:3:2])) for rule in mined)
        new = [rule for rule, pair in zip(mined, pairs, strict=True) if pair not in covered]
        rules = (*self.user_rules, *new)[:MAX_RULES]
        return self._config.model_copy(update={"rules": rules, **settings})

    def cross_validate(
        self, detections: dict[int, Scene], on_progress: Callable[[], object]
    ) -> tuple[dict[str, Gain], dict[str, Rescorer]]:
        classes, detections = list(self._dataset.classes), _subsample_images(detections)
        folds = _assign_folds(self._dataset, list(detections))
        examples, promoted = [], []
        for fold in range(FOLD_COUNT):
            config = self.build_config(folds != fold, scores="rules")
            context, priors = Context(config), self._stats.compute_priors(folds != fold)
            rules = Evidence(context.matcher, classes)
            for index in np.flatnonzero(folds == fold).tolist():
                annotations, scene = self._dataset.images[index], detections[index]
                matches = context.matcher.find_matches(scene, self._masks(annotations.scene, None))
                examples.append(RescorerExample(annotations, scene, fold, matches, rules, priors))
                promoted.append(context.compute_scores(scene, matches)[0])

        def evaluate(scores: Sequence[np.ndarray]) -> FoldAps:
            pairs = zip(examples, scores, strict=True)
            images = [(e.annotations, replace(e.detections, scores=new)) for e, new in pairs]
            return FoldAps.evaluate(images, np.array([e.fold for e in examples]), classes)

        before = evaluate([example.detections.scores for example in examples])
        gains = {"rules": Gain(before, evaluate(promoted))}
        priors = self._stats.compute_priors(folds < FOLD_COUNT)
        trained = train_rescorers(examples, classes, priors, on_progress)
        gains |= {name: Gain(before, evaluate(model.held_out)) for name, model in trained.items()}
        return gains, {name: model.rescorer for name, model in trained.items()}


def _select_method(
    result: FitResult, gains: dict[str, Gain], rescorers: dict[str, Rescorer]
) -> FitResult:
    """Select the method with the largest significant gain, and exclude the classes it harms."""
    methods = [name for name in ("rescorer", "rules") if name in gains]
    significant = [name for name in methods if gains[name].is_significant]
    best = max(significant, key=lambda name: gains[name].ap, default="keep")
    settings: dict[str, Any] = {"scores": best}
    if best != "keep":
        harmed = [result.classes[index] for index in gains[best].harmed_classes]
        harmed = [member for name in harmed for member in result.config.get_members(name)]
        settings["leave_alone"] = tuple(dict.fromkeys([*result.config.leave_alone, *harmed]))
    if best == "rescorer":
        # Rules with support are now rescorer features. The others were not validated: no boost.
        settings["rules"] = tuple(
            rule.model_copy(update={"boost": None if rule.support or not rule.is_spatial else 1.0})
            for rule in result.config.rules
        )
    config = result.config.model_copy(update=settings)
    chosen, baseline = rescorers.get(best), rescorers.get("own")
    return replace(result, config=config, gains=gains, rescorer=chosen, baseline_rescorer=baseline)


def _add_aliases(config: ContextConfig, aligned: AlignedDetections) -> ContextConfig:
    """Add the detector's labels to `config.classes`, so that rules match them too."""
    classes = dict(config.classes)
    for label, name in aligned.names.items():
        if normalize_label(label) != normalize_label(name):
            classes.setdefault(name, (name,))
            if any(label in rule.sentence[0:3:2] for rule in config.rules):
                classes.setdefault(label, (label,))
            for key, members in classes.items():
                if name in members or label in members:
                    classes[key] = tuple(dict.fromkeys([*members, name, label]))
    return config.model_copy(update={"classes": classes})


def _subsample_images(detections: dict[int, Scene]) -> dict[int, Scene]:
    indices = np.random.default_rng(0).permutation(list(detections))
    kept = indices[np.cumsum([len(detections[index]) for index in indices]) <= MAX_DETECTIONS]
    return {index: detections[index] for index in sorted(kept.tolist())}


def _assign_folds(dataset: Dataset, indices: list[int]) -> IndexArray:
    """Return each image's fold, or -1 without detections. A group (drive) stays in one fold."""
    groups = [dataset.images[index].group or f"/{index}" for index in indices]
    keys = groups if len(set(groups)) >= 2 * FOLD_COUNT else indices
    _, group = np.unique(keys, return_inverse=True)
    folds = np.full(len(dataset.images), -1)
    folds[indices] = np.random.default_rng(0).permutation(group.max() + 1)[group] % FOLD_COUNT
    return folds


def _get_titles(rules: Iterable[Rule]) -> list[str]:
    return list(dict.fromkeys(rule.title for rule in rules))
