"""The result of fitting a context, as JSON data and as terminal text."""

from pathlib import Path
from typing import Any

import numpy as np

from nearfar.core.text import to_printable
from nearfar.display.table import align_rows
from nearfar.training.context_fit.fitting import FitResult

_MAX_LISTED_RULES = 12
_MAX_LISTED_CLASSES = 5
_METHOD_NAMES = {"rules": "rules alone", "own": "own score and size alone", "rescorer": "rescorer"}
_CONCLUSIONS = {
    "rescorer": "The rescorer sets the scores.",
    "rules": "The rules promote candidates.",
    "keep": "Scores are unchanged, and the rules only link.",
}


def summarize_fit(fit: FitResult) -> dict[str, Any]:
    """Return the JSON summary. APs are fractions, measured on held-out images."""
    metrics: dict[str, Any] = {
        "pictures": fit.image_count,
        "rules": len(fit.config.rules),
        "scores": fit.config.scores,
        "leave_alone": list(fit.config.leave_alone),
        "held_out": {},
    }
    for name, gain in fit.gains.items():
        by_class = zip(
            fit.classes, (gain.after.class_aps - gain.before.class_aps).tolist(), strict=True
        )
        metrics["held_out"]["detector"] = {"ap": gain.before.ap, "ap50": gain.before.ap50}
        metrics["held_out"][name] = {
            "ap": gain.after.ap,
            "ap50": gain.after.ap50,
            "gain": gain.ap,
            "standard_error": gain.error,
            "gain_by_class": {label: value for label, value in by_class if not np.isnan(value)},
        }
    return metrics


def format_fit(fit: FitResult, out: Path) -> str:
    rules, metrics = fit.config.rules, summarize_fit(fit)["held_out"]
    rule_count = f"{len(rules) or 'no'} rule{'' if len(rules) == 1 else 's'}"
    image_count = f"{fit.image_count:,} image{'' if fit.image_count == 1 else 's'}"
    lines = [f"{to_printable(out)}  {rule_count} from {image_count}"]
    if rules:
        rows = [["rule", "pairs", "of targets", "of anchors"]]
        for rule in rules[:_MAX_LISTED_RULES]:
            cells = [""] * 3
            if support := rule.support:
                cells = [f"{support.pairs:,}", f"{support.targets:.0%}", f"{support.anchors:.0%}"]
            rows.append([to_printable(rule.title), *cells])
        lines += _format_table(rows)
    if len(rules) > _MAX_LISTED_RULES:
        lines.append(f"  and {len(rules) - _MAX_LISTED_RULES:,} more in its context.yaml")
    if metrics:
        rows = [["on held-out images", "AP", "AP50", "AP gain"]]
        for name, row in metrics.items():
            cells = [f"{100 * row['ap']:.2f}", f"{100 * row['ap50']:.2f}", ""]
            if "gain" in row:
                cells[-1] = f"{100 * row['gain']:+.2f} ± {100 * row['standard_error']:.2f}"
            rows.append([_METHOD_NAMES.get(name, name), *cells])
        lines += _format_table(rows)
    conclusion = _CONCLUSIONS[fit.config.scores]
    if metrics and fit.config.scores == "keep":
        conclusion = f"No gain is significant. {conclusion}"
    elif not metrics and not rules:
        conclusion = "No rule has enough support: write your own in its context.yaml."
    lines += ["", conclusion]
    if gains := metrics.get(fit.config.scores, {}).get("gain_by_class"):
        best = sorted(gains, key=lambda label: -gains[label])[:_MAX_LISTED_CLASSES]
        entries = (f"{to_printable(label)} {100 * gains[label]:+.1f}" for label in best)
        lines.append(f"Largest gains: {', '.join(entries)}")
    if fit.config.leave_alone:
        lines.append(f"Unchanged classes: {to_printable(', '.join(fit.config.leave_alone))}")
    return "\n".join(lines) + "\n"


def _format_table(rows: list[list[str]]) -> list[str]:
    return ["", *(f"  {line}" for line in align_rows(rows, "<>>>"))]
