"""What a context added to a scene, as lines for a terminal."""

from collections.abc import Iterable

from nearfar.core.context_results import DroppedObject, Link
from nearfar.core.scene import Scene, SceneObject
from nearfar.core.text import to_printable

_MAX_LINES = 12
_MIN_SCORE_CHANGE = 0.01


def format_context_lines(scene: Scene) -> list[str]:
    """Describe the largest score changes, the dropped objects and the links."""
    if scene.links is None:
        return []
    objects = [obj._replace(label=f"{obj.label} {obj.id}") for obj in scene.objects]
    names = {obj.id: obj.label for obj in objects}
    sections = {
        "changed scores": _format_changes(objects),
        "dropped": [f"dropped {line}" for line in _format_changes(scene.dropped or ())],
        "links": [_format_link(link, names) for link in scene.links],
    }
    lines = []
    for title, section in sections.items():
        footer = [f"{_MAX_LINES} of {len(section):,} {title}; the JSON has them all"]
        shown = section[:_MAX_LINES] + footer * (len(section) > _MAX_LINES)
        lines += [""] * bool(shown) + [f"  {to_printable(line)}" for line in shown]
    return lines


def _format_changes(objects: Iterable[SceneObject | DroppedObject]) -> list[str]:
    changes = [
        (change, f"{obj.label}: {before:.2f} to {obj.score:.2f}, {'; '.join(obj.reasons)}")
        for obj in objects
        if obj.reasons is not None
        and obj.score is not None
        and (before := obj.detector_score) is not None
        and (change := abs(obj.score - before)) >= _MIN_SCORE_CHANGE
    ]
    return [line for _, line in sorted(changes, key=lambda pair: -pair[0])]


def _format_link(link: Link, names: dict[int | str, str]) -> str:
    ends = (names.get(end, str(end)) for end in (link.target, link.anchor) if end is not None)
    return f"{link.rule}: {', '.join(ends)}"
