"""The report of an evaluation."""

from collections.abc import Iterable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from nearfar.core.matching import UNMATCHED
from nearfar.core.pair_matching import CAUSES, MatchResult
from nearfar.display.report import charts
from nearfar.display.report.curves import KeypointCurve, ToleranceSweep
from nearfar.display.report.document import Page
from nearfar.display.report.scene_data import build_match_data
from nearfar.display.scores import (
    GROUP_COLUMNS,
    ORDER_DESCRIPTIONS,
    round_pair_counts,
    select_present_classes,
)


class ScoreReport(Page):
    """A self-contained HTML page of an evaluation's metrics, charts and worst scenes.

    Pass `add` to `evaluate` as `watch`, then call `write`.

    Args:
        path: The HTML file to write.
        inputs: Files that `path` must not overwrite.
        overwrite: Whether to replace a file that nearfar did not write, or that was edited.

    Raises:
        UsageError: `path` is not an .html file, lies under a file, or must not be replaced.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> from nearfar import Scene
        >>> from nearfar.core.annotations import Dataset, Annotations
        >>> from nearfar.metrics.evaluation import evaluate
        >>> scene = Scene.of([[0, 0, 40, 40]], ["car"], source="a.jpg", width=100, height=50)
        >>> images = [Annotations(scene=scene)]
        >>> dataset = Dataset(path=Path("cars"), format="coco", images=images, classes=("car",))
        >>> with TemporaryDirectory() as directory:
        ...     report = ScoreReport(f"{directory}/scores.html")
        ...     report.write(evaluate(dataset, [scene], watch=report.add).figures, "My cars")
        ...     "<h1>My cars</h1>" in report.path.read_text("utf-8")
        True
    """

    def __init__(
        self, path: str | PathLike[str], inputs: Iterable[Path] = (), *, overwrite: bool = False
    ) -> None:
        super().__init__(path, inputs, overwrite=overwrite)
        self._sweep, self._curve = ToleranceSweep(), KeypointCurve()

    def add(self, matches: MatchResult) -> None:
        """Add one image's results.

        Args:
            matches: The value that `evaluate` passes to `watch`.

        Example:
            >>> result = evaluate(dataset, predictor, watch=report.add)  # doctest: +SKIP
        """
        self._sweep.add_matches(matches)
        self._curve.add_matches(matches)
        reported = len(matches.true_relations) + len(matches.false_positive_pairs)
        lost_pairs = len(matches.pairs) + reported - 2 * matches.is_correct.sum()
        lost_objects = (
            matches.detection_indices == UNMATCHED
        ).sum() + matches.is_false_positive.sum()
        annotations = matches.annotations
        # Without labelled pairs, a pair with a false positive is not an additional error.
        priority = (lost_pairs * bool(len(matches.pairs)), lost_objects, -self._gallery.scene_count)
        self._gallery.add_scene(
            priority, annotations.scene, annotations.image, partial(build_match_data, matches)
        )

    def write(self, figures: Mapping[str, Any], title: str) -> None:
        """Write the page to `path` atomically.

        Args:
            figures: `Evaluation.figures`.
            title: The page's heading.

        Example:
            >>> report.write(result.figures, "My model")  # doctest: +SKIP
        """
        groups = dict(figures.get("breakdown", {}))
        causes = {CAUSES[key]: round(pairs) for key, pairs in groups.pop("causes", {}).items()}
        sweep, fit = self._sweep.compute_metrics(), self._curve.compute_metrics()
        calibration, study = figures.get("calibration"), figures.get("robustness")
        self._write_page(
            "scores.html",
            by_priority=True,
            title=title,
            metrics=figures,
            descriptions=ORDER_DESCRIPTIONS,
            classes=select_present_classes(figures),
            causes={cause: pairs for cause, pairs in causes.items() if pairs},
            groups={grouping: round_pair_counts(rows) for grouping, rows in groups.items()},
            group_columns=GROUP_COLUMNS,
            sweep=sweep and charts.plot_sweep(sweep),
            calibration=calibration and charts.plot_calibration(calibration),
            keypoints=fit and charts.plot_keypoints(fit),
            robustness=study and charts.plot_robustness(study),
        )
