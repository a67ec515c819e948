"""A scene as text for a terminal.

Rich measures and colors the cells, but its `Table` would truncate them to the terminal's width.
"""

from collections.abc import Callable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.style import Style

from nearfar.core.scene import Scene
from nearfar.core.text import to_printable
from nearfar.display.context_summary import format_context_lines
from nearfar.display.style import assign_colors, format_meters, select_pairs

# Heading, `SceneObject` field, formatter and alignment.
_COLUMNS: list[tuple[str, str, Callable[[Any], str], str]] = [
    ("rank", "rank", str, ">"),
    ("object", "label", to_printable, "<"),
    ("id", "id", to_printable, ">"),
    ("track", "track", to_printable, ">"),
    ("score", "score", "{:.2f}".format, ">"),
    ("layer", "layer", str, ">"),
    ("order", "order", "{:.2f}".format, ">"),
    ("depth", "depth_m", format_meters, ">"),
    ("lateral", "lateral_m", format_meters, ">"),
    ("closing", "closing_speed_mps", "{:.1f} m/s".format, ">"),
    ("box", "box", lambda box: " ".join(f"{round(edge):4d}" for edge in box), ">"),
]


def format_scene(
    scene: Scene, *, relations: bool = True, palette: ColorSystem | None = None
) -> str:
    """Format a title, a row per object, and the triplets. Empty columns are omitted."""

    def apply_style(string: str, style: str) -> str:
        return Style.parse(style).render(string, color_system=palette) if palette else string

    objects = [obj._asdict() for obj in scene.objects]
    lines = [
        f"{apply_style(_format_title(scene), 'bold')}  {apply_style(_format_summary(scene), 'dim')}"
    ]
    if not objects:
        return "\n".join(lines + format_context_lines(scene)) + "\n"

    known = {field for _, field, _, _ in _COLUMNS if any(obj[field] is not None for obj in objects)}
    if "depth_m" in known:
        known.discard("order")
    columns = [column for column in _COLUMNS if column[1] in known]
    rows = [[heading for heading, *_ in columns]] + [
        [
            "" if (value := obj[name]) is None else formatter(value)
            for _, name, formatter, _ in columns
        ]
        for obj in objects
    ]
    heading, *body = align_rows(rows, [alignment for *_, alignment in columns])
    swatches = [
        apply_style("■", f"rgb{color}".replace(" ", "")) if palette else " "
        for color in assign_colors(scene)
    ]
    lines += [f"  {apply_style(heading, 'dim')}", *map("{} {}".format, swatches, body)]

    if relations and (pairs := select_pairs(scene, max_objects_for_all=5)):
        names = [f"#{obj['rank']} {to_printable(obj['label'])}" for obj in objects]
        rows = [
            [names[subject], relation, names[other], confidence]
            for subject, other, relation, confidence in pairs
        ]
        lines += ["", *(f"  {line}" for line in align_rows(rows, "<<<>"))]
        if len(pairs) < (total := len(scene) * (len(scene) - 1) // 2):
            note = f"{len(pairs)} of {total:,} pairs, adjacent in rank; the JSON has them all"
            lines.append(f"  {apply_style(note, 'dim')}")
    return "\n".join(lines + format_context_lines(scene)) + "\n"


def _format_title(scene: Scene) -> str:
    frame = "" if scene.frame is None else f", frame {scene.frame}"
    time = "" if scene.time_s is None else f", {scene.time_s:.2f} s"
    return to_printable(scene.source or "scene") + frame + time


def _format_summary(scene: Scene) -> str:
    count = f"{len(scene) or 'no'} object{'' if len(scene) == 1 else 's'}"
    focal_length = f", focal length {scene.focal_px:.0f} px" if scene.focal_px else ""
    return f"{scene.width}×{scene.height}{focal_length}, {count}"


def align_rows(rows: list[list[str]], alignments: Sequence[str]) -> list[str]:
    """Pad the cells to their column widths; a CJK character is two terminal cells wide."""
    columns = []
    for cells, alignment in zip(zip(*rows, strict=True), alignments, strict=True):
        widths = [cell_len(cell) for cell in cells]
        max_width = max(widths)
        padded = zip(cells, (" " * (max_width - width) for width in widths), strict=True)
        columns.append(
            [cell + padding if alignment == "<" else padding + cell for cell, padding in padded]
        )
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
