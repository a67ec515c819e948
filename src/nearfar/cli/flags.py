"""Rewrites the Python parameters that a library message names as the command's flags."""

import re

_SAME_NAME = """
    category_ids dataset_format format
    breakdown miss_rate robustness
    camera_height_m classes config context data dataset depth_kind depth_maps depth_method
    depth_model depth_scale detections device focal_px fov_deg image_size images model orderer out
    ray report same_depth split stuff threads threshold tile_size timeout_s
    fps frame_stride
"""
FLAGS = {name: "--" + name.replace("_", "-") for name in _SAME_NAME.split()} | {
    "exif_resized=True": "--exif-resized",
    "overwrite=True": "--overwrite",
    "reconnect=True": "--reconnect",
    "relations=False": "--no-relations",
    "sizes": "--size",
    "track=False": "--no-track",
}
"""From a parameter, or a parameter with one value, to its flag."""
_PARAMETER = re.compile(r"`((\w+)(?:=('?)([^`]*)\3)?)`")


def convert_parameters_to_flags(message: str) -> str:
    """Rewrite each parameter in backticks, as `core/errors.py` describes them.

    >>> convert_parameters_to_flags("`same_depth='x'` needs `focal_px`, or `track=False`")
    '--same-depth x needs --focal-px, or --no-track'
    """

    def format_flag(match: re.Match[str]) -> str:
        text, name, _, value = match.groups()
        if name not in FLAGS:
            return FLAGS.get(text, match[0])
        return f"{FLAGS[name]} {value}" if value else FLAGS[name]

    return _PARAMETER.sub(format_flag, message)
