"""The `model.json` schemas of the detectors that `nearfar train` writes."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from nearfar.backends.model_directory import Manifest
from nearfar.core.local_context import LocalContext

# Trained on depth, the keypoint network's ordering value is this factor times
# log(depth / focal length). That makes the paper's T = 1.5 a gap of about 16%.
ORDER_PER_LOG_DEPTH = 10.0


class KeypointManifest(Manifest):
    kind: Literal["keypoint"] = "keypoint"
    classes: tuple[str, ...] = Field(min_length=1)
    architecture: dict[str, Any]
    decoding: dict[str, Any] = {}  # noqa: RUF012
    """As in a recipe's `finish`."""
    pixels: PositiveInt
    """The network's input area."""
    has_order: bool = True
    """If false, the network outputs only `boxes`, `scores` and `classes`, and the bundled orderer
    orders them. `metric`, `same_depth`, `std_per_spread` and `ground` are then unused."""
    metric: bool
    """Whether it was trained on depth, and not only on pairs."""
    same_depth: str
    threshold: float = Field(ge=0, le=1)
    std_per_spread: PositiveFloat | None
    """The factor from the `spread` output to a calibrated `order_std`. None: equation 13."""
    ground: dict[str, float] = {}  # noqa: RUF012
    """As in a recipe's `finish`."""
    local: LocalContext | None = None
    """If set, the weights predict small boxes enlarged, and decoding inverts that."""


class DetectorManifest(Manifest):
    kind: Literal["faster_rcnn", "detr"]
    classes: tuple[str, ...] = Field(min_length=1)
    architecture: dict[str, Any] = {}  # noqa: RUF012
    pixels: PositiveInt
    """The network's input area."""
    threshold: float = Field(ge=0, le=1)
    local: LocalContext | None = None
    """If set, each class has an enlarged-box class, and decoding merges the two."""
