"""Evaluation metrics as terminal tables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from nearfar.core.pair_matching import CAUSES
from nearfar.core.text import to_printable
from nearfar.display.style import format_metric

ORDER_DESCRIPTIONS = {
    "end_to_end_f1": "pair F1, counting misses and false positives",
    "coverage": "labelled pairs with both objects detected",
    "accuracy": "correct among those pairs",
    "macro_f1": "mean F1 of the three relations",
    "same_f1": "F1 of same depth",
    "ece": "calibration error; lower is better",
    "abs_rel": "relative error of depth; lower is better",
}
_DETECTION_COLUMNS = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")
GROUP_COLUMNS = ("objects", "found", "missed", "misordered", "accuracy", "abs_rel")
_ROBUSTNESS_COLUMNS = ("end_to_end_f1", "kept", "found", "accuracy", "macro_f1", "abs_rel")


def build_score_tables(metrics: Mapping[str, Any]) -> Iterator[Table]:
    """Yield a table for each group of `metrics`."""
    if "relations" in metrics:
        rows = ([key, metrics[key], description] for key, description in ORDER_DESCRIPTIONS.items())
        yield _build_described_table(["order", ""], rows)
        yield _build_keyed_table(
            "relation", metrics["relations"], ("pairs", "precision", "recall", "f1")
        )
    title = f"{metrics['pictures']:,} image{'' if metrics['pictures'] == 1 else 's'}"
    yield _build_keyed_table("detection", {title: metrics}, _DETECTION_COLUMNS)
    classes = select_present_classes(metrics)
    yield _build_keyed_table("class", classes, ("objects", "precision", "recall", "ap50", "ap"))
    if lenient := metrics.get("lenient"):
        class_rows = (
            [name, row["ap50"]] for name, row in lenient["classes"].items() if name in classes
        )
        yield _build_table(["lenient", "ap50"], [["all classes", lenient["ap50"]], *class_rows])
    if rates := metrics.get("miss_rate"):
        yield _build_table(["subset", "miss_rate"], rates.items())
    if breakdown := metrics.get("breakdown"):
        lost = {cause: round(pairs) for cause, pairs in breakdown["causes"].items() if pairs}
        yield _build_described_table(
            ["cause", "pairs"], ([*row, CAUSES[row[0]]] for row in lost.items())
        )
        for grouping, groups in breakdown.items():
            if grouping != "causes" and groups:
                yield _build_keyed_table(grouping, round_pair_counts(groups), GROUP_COLUMNS)
    if study := metrics.get("robustness"):
        yield _build_keyed_table("condition", study, _ROBUSTNESS_COLUMNS)


def select_present_classes(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rows of the classes that have an annotation or a detection."""
    return {
        name: row
        for name, row in metrics["classes"].items()
        if row["objects"] or row["precision"] is not None
    }


def round_pair_counts(groups: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    return {
        name: {**row, "missed": round(row["missed"]), "misordered": round(row["misordered"])}
        for name, row in groups.items()
    }


def _build_described_table(headings: Sequence[str], rows: Iterable[Iterable[Any]]) -> Table:
    """Build a table whose last column holds descriptions."""
    table = _build_table([*headings, ""], rows)
    table.columns[-1].justify, table.columns[-1].style = "left", "dim"
    return table


def _build_keyed_table(
    title: str, rows: Mapping[str, Mapping[str, Any]], keys: Sequence[str]
) -> Table:
    return _build_table([title, *keys], ([name, *map(row.get, keys)] for name, row in rows.items()))


def _build_table(headings: Sequence[str], rows: Iterable[Iterable[Any]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_format_cell, row))
    return table


def _format_cell(value: Any) -> Text:
    return Text(to_printable(value) if isinstance(value, str) else format_metric(value, "-"))
