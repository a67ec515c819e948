"""The training targets of a batch, which every detection loss takes."""

from typing import NamedTuple

from torch import Tensor


class Targets(NamedTuple):
    """The T objects and R ignore regions of a batch, both sorted by image."""

    image_indices: Tensor
    """(T,) the index in the batch of each object's image."""
    boxes: Tensor
    classes: Tensor
    order: Tensor
    """(T,) the ordering value that follows from depth; NaN where there is none."""
    order_uncertainty: Tensor
    """(T,) the expected error of `order` itself: 0 where it was measured."""
    pairs: Tensor
    """(P, 3) in the layout of `partition_sorting_loss`."""
    ignored_image_indices: Tensor
    ignored_boxes: Tensor
    ignored_classes: Tensor
    """(R, classes) 1 for each class that may be present in the region without a label."""
    max_regions_per_image: int | None = None
    """An upper bound that saves memory. Computing it on a GPU would force a synchronization."""
