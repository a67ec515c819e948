"""Parsing the JSON keys that only some scenes have into the typed fields of `Scene`.

Another tool may use the same key for a value of another type. That key stays in the extras, and is
written back unchanged.
"""

import math
from collections.abc import Callable
from typing import Any, get_args

import numpy as np

from nearfar.core.camera import FocalSource
from nearfar.core.context_results import DroppedObject, Link
from nearfar.core.scene import to_object_array


def _is_number(value: Any) -> bool:
    is_numeric = isinstance(value, int | float | np.integer | np.floating)
    return is_numeric and not isinstance(value, bool) and math.isfinite(value)


def _is_list_of(value: Any, *types: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, types) for item in value)


_NUMERIC_KEYS = ("detector_score", "closing_speed_mps")
_VALIDATORS: dict[str, Callable[[Any], bool]] = {
    "parts": lambda value: _is_list_of(value, int, str),
    "reasons": lambda value: _is_list_of(value, str),
    "track": lambda value: isinstance(value, str) or _is_number(value),
    **dict.fromkeys(_NUMERIC_KEYS, _is_number),
}


def parse_scene_fields(data: dict[str, Any]) -> dict[str, Any]:
    """Return the `Scene` fields for a scene's optional keys, with the rest as `extras`."""
    extras, fields = dict(data), {}
    if _is_number(extras.get("time_s")):
        fields["time_s"] = extras.pop("time_s")
    if "focal_source" not in extras:
        fields["omits_focal_source"] = True
    elif extras["focal_source"] in (None, *get_args(FocalSource)):
        fields["focal_source"] = extras.pop("focal_source")
    if extras.get("cut") is True:
        fields["cut"] = extras.pop("cut")
    if isinstance(entries := extras.get("links"), list):
        fields["links"] = tuple(filter(None, map(Link.from_dict, entries)))
    if isinstance(entries := extras.get("dropped"), list):
        dropped = tuple(map(DroppedObject.from_dict, entries))
        if all(dropped):
            fields["dropped"] = dropped
            del extras["dropped"]
    return fields | {"extras": extras}


def parse_object_fields(objects: list[dict[str, Any]], parsed: frozenset[str]) -> dict[str, Any]:
    """Return the `Scene` columns for the keys not in `parsed`, with the rest as `object_extras`."""
    keys, fields = set().union(*objects) - parsed, {}
    for key in keys & _VALIDATORS.keys():
        values = [obj.get(key) for obj in objects]
        if all(value is None or _VALIDATORS[key](value) for value in values):
            if key == "track":
                values = [obj.get(key, math.nan) for obj in objects]
            is_numeric = key in _NUMERIC_KEYS
            fields[key] = np.array(values, dtype=float) if is_numeric else to_object_array(values)
    if unknown := keys - fields.keys():
        extras = ({key: obj[key] for key in obj if key in unknown} for obj in objects)
        fields["object_extras"] = to_object_array(extras)
    return fields
