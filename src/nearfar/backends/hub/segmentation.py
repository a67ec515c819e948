"""A transformers model for semantic segmentation, such as SegFormer, as a source of stuff."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nearfar.backends.hub.download import resolve_directory
from nearfar.core.class_names import normalize_label
from nearfar.core.errors import UsageError, suggest_name
from nearfar.formats.media.images import Frame

# The logits of every class are upsampled to the mask's size: gigabytes at full resolution.
_MAX_MASK_SIDE = 512


class Segmenter:
    """Predicts a mask for each of `names`, which must be among the model's classes."""

    def __init__(
        self,
        name: str | Path,
        names: Sequence[str],
        *,
        device: str = "cpu",
        threads: int | None = None,
    ):
        directory = resolve_directory(name)
        from nearfar.backends.hub.pretrained import PretrainedModel

        self._model = PretrainedModel(
            str(name), directory, "SemanticSegmentation", device=device, threads=threads
        )
        # ADE20K lists synonyms: "road, route".
        class_ids = {
            normalize_label(word): class_id
            for class_id, label in reversed(self._model.network.config.id2label.items())
            for word in label.replace(";", ",").split(",")
        }
        for class_name in names:
            if normalize_label(class_name) not in class_ids:
                raise UsageError(
                    f"{name} has no class {class_name!r}{suggest_name(class_name, class_ids)}"
                )
        self._class_ids = {
            class_name: class_ids[normalize_label(class_name)] for class_name in names
        }

    def __call__(self, frame: Frame) -> dict[str, NDArray[np.bool_]]:
        scale = min(1, _MAX_MASK_SIDE / max(frame.width, frame.height))
        size = (max(1, round(frame.height * scale)), max(1, round(frame.width * scale)))
        [classes] = self._model.processor.post_process_semantic_segmentation(
            self._model(frame), target_sizes=[size]
        )
        return {
            name: classes.cpu().numpy() == class_id for name, class_id in self._class_ids.items()
        }
