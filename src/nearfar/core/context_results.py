"""What a context adds to a scene besides its objects: links and dropped objects."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self


class Link(NamedTuple):
    """One match of a context rule, by object id.

    >>> Link("knob within door", target=1, anchor=0).to_dict()
    {'rule': 'knob within door', 'target': 1, 'anchor': 0}
    """

    rule: str
    """The rule's name, or else its sentence."""
    target: int | str | None
    """The target's id. None if the target is stuff."""
    anchor: int | str | None
    """The anchor's id. None if the anchor is stuff, or if the rule is a negation."""
    stuff: str | None = None
    """The stuff class, if the target or the anchor is stuff."""
    extras: Mapping[str, Any] = {}
    """Unknown keys of the link's JSON."""

    @classmethod
    def from_dict(cls, data: Any) -> Self | None:
        """Parse a link's JSON. Return None if `data` has another structure."""
        match data:
            case {
                "rule": str(rule),
                "target": int() | str() | None as target,
                "anchor": int() | str() | None as anchor,
            }:
                extras = {key: data[key] for key in data if key not in ("rule", "target", "anchor")}
                stuff = extras.pop("stuff") if isinstance(extras.get("stuff"), str) else None
                return cls(rule, target, anchor, stuff, extras)
        return None

    def to_dict(self) -> dict[str, Any]:
        data = {"rule": self.rule, "target": self.target, "anchor": self.anchor}
        return {**data, **({"stuff": self.stuff} if self.stuff else {}), **self.extras}


class DroppedObject(NamedTuple):
    """An object that passed the threshold before rescoring, and not after it."""

    label: str
    """The class name."""
    score: float
    """The score after rescoring."""
    box: list[float]
    """x1, y1, x2, y2 in pixels."""
    detector_score: float
    """The score before rescoring."""
    reasons: list[str]
    """Why the context lowered the score."""
    extras: Mapping[str, Any] = {}
    """The object's other JSON keys."""

    @classmethod
    def from_dict(cls, data: Any) -> Self | None:
        """Parse a dropped object's JSON. Return None if `data` has another structure."""
        match data:
            case {
                "label": str(label),
                "score": float(score) | int(score),
                "box": list(box),
                "detector_score": float(detector_score) | int(detector_score),
                "reasons": list(reasons),
            } if all(isinstance(reason, str) for reason in reasons):
                extras = {key: data[key] for key in data if key not in cls._fields[:-1]}
                return cls(label, score, box, detector_score, reasons, extras)
        return None

    def to_dict(self) -> dict[str, Any]:
        data = self._asdict()
        extras = data.pop("extras")
        return data | extras
