"""The charts of an evaluation, as SVG that inherits the page's text color."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from io import StringIO
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nearfar.display.report.curves import KeypointFit

Rows = Mapping[Any, Mapping[str, Any]]

_TEXT_COLOR = "#010203"  # A placeholder for CSS's currentColor.
_BLUE, _ORANGE, _GREEN = "#3b82e0", "#e8742c", "#1fa077"
_MAX_POINTS = 1500
_STYLE: dict[str, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _TEXT_COLOR),
    **{f"axes.spines.{side}": False for side in ("top", "right", "left", "bottom")},
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 0),
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={[_BLUE, _ORANGE, _GREEN]})",
    "figure.constrained_layout.use": True,
    "figure.figsize": (3.7, 2.9),
    "font.size": 9.5,
    "grid.alpha": 0.14,
    "grid.color": _TEXT_COLOR,
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
    "legend.handlelength": 1.2,
    "lines.markersize": 3.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "nearfar",
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def _render_as_svg(plot: Callable[..., None]) -> Callable[..., Markup]:
    """Pass `plot` new axes, and return SVG. It is not escaped: never plot a user's text."""

    @wraps(plot)
    def render_svg(*arguments: Any) -> Markup:
        with style.context(["default", _STYLE]):
            figure = Figure()
            plot(figure.add_subplot(), *arguments)
            if figure.axes[0].get_legend_handles_labels()[0]:
                figure.legend(loc="outside upper center", ncols=3)
            figure.savefig(
                text := StringIO(), format="svg", transparent=True, metadata=_NO_METADATA
            )
        content = text.getvalue().replace(_TEXT_COLOR, "currentColor")
        return Markup(content[content.index("<svg") :])

    return render_svg


@_render_as_svg
def plot_sweep(axes: Axes, by_factor: Rows) -> None:
    _plot_lines(axes, by_factor, ("accuracy", "macro_f1", "same_f1"))
    axes.axvline(1, color=_TEXT_COLOR, linewidth=0.8, linestyle=(0, (1, 4)))
    axes.set(xlabel="tolerance, as a multiple of the one in use", ylim=(0, 1.03))


@_render_as_svg
def plot_calibration(axes: Axes, bins: Sequence[Mapping[str, Any]]) -> None:
    confidence, accuracy, pairs = np.array(
        [[*map(row.get, ("confidence", "accuracy", "pairs"))] for row in bins]
    ).T
    axes.plot([0, 1], [0, 1], color=_TEXT_COLOR, linewidth=0.8, linestyle=(0, (1, 4)))
    axes.plot(confidence, accuracy)
    axes.scatter(confidence, accuracy, 8 + 200 * pairs / pairs.sum(), clip_on=False)
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1.03), ylim=(0, 1.03))


@_render_as_svg
def plot_keypoints(axes: Axes, fit: KeypointFit) -> None:
    rows = np.random.default_rng(0).permutation(len(fit.heights))[:_MAX_POINTS]
    axes.plot(
        fit.heights[rows], fit.depths_m[rows], ".", alpha=0.3, markeredgewidth=0, markersize=5
    )
    axes.plot(*fit.curve.linspace(), label=f"quartic, R² {fit.r_squared:.3f}")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel="keypoint height in the image", ylabel="labelled depth, m")
    axes.set_ylim(0, 1.05 * fit.depths_m.max())


def plot_robustness(study: Rows) -> dict[str, Markup]:
    """Return a chart for each perturbation that was applied at several strengths."""
    units = {"noise": "σ, in gray levels", "brightness": "change, %", "roll": "degrees"}
    curves = {}
    for perturbation, unit in units.items():
        rows = {
            int(name.split("_")[1]): study[name] for name in study if name.startswith(perturbation)
        }
        if rows:
            curves[perturbation] = _plot_condition(
                dict(sorted((rows | {0: study["clean"]}).items())), unit
            )
    return curves


@_render_as_svg
def _plot_condition(axes: Axes, by_amount: Rows, unit: str) -> None:
    _plot_lines(axes, by_amount, ("end_to_end_f1", "macro_f1", "found"))
    axes.set(xlabel=unit, xticks=list(by_amount), ylim=(0, 1.03))


def _plot_lines(axes: Axes, rows: Rows, keys: Sequence[str]) -> None:
    for key, marker in zip(keys, "os^", strict=True):
        values = np.array([row[key] for row in rows.values()], dtype=float)
        axes.plot(list(rows), values, marker=marker, label=key)
