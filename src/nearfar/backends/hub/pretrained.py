"""A transformers vision model with its image processor, in PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors import SafetensorError

from nearfar.backends.hub.download import summarize_error
from nearfar.backends.networks.devices import find_device
from nearfar.core.errors import UsageError
from nearfar.formats.media.images import Frame

# COCO numbers 91 classes and annotates 80. Models that keep its ids never learned these.
_COCO_ID_COUNT = 91
_COCO_UNANNOTATED = {
    **{12: "street sign", 26: "hat", 29: "shoe", 30: "eye glasses", 45: "plate"},
    **{66: "mirror", 68: "window", 69: "desk", 71: "door", 83: "blender"},
}


class PretrainedModel:
    """`task` is the suffix of a transformers auto class, such as "ObjectDetection"."""

    def __init__(self, name: str, directory: Path, task: str, *, device: str, threads: int | None):
        self.device = find_device(device)
        if threads:
            torch.set_num_threads(threads)
        safe_options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        try:
            with suppress_logs():
                network, loading_info = getattr(
                    transformers, f"AutoModelFor{task}"
                ).from_pretrained(
                    directory,
                    use_safetensors=True,
                    dtype=torch.float32,
                    output_loading_info=True,
                    **safe_options,
                )
                self.processor = transformers.AutoImageProcessor.from_pretrained(
                    directory, **safe_options
                )
        except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
            cause = summarize_error(error)
            raise UsageError(f"{name} cannot be loaded for {task}: {cause}") from None
        # transformers initializes missing weights randomly, which would give random results.
        if missing := sorted(loading_info["missing_keys"]):
            raise UsageError(f"{name} is not trained for {task}: its weights lack {missing[0]}")
        self.network = network.to(self.device).eval()

    def get_label_names(self) -> tuple[str, ...]:
        """Return the label of each class id, or "" for an unused id."""
        id2label = self.network.config.id2label
        names = [id2label.get(class_id, "N/A") for class_id in range(max(id2label) + 1)]
        unused = _COCO_UNANNOTATED if len(names) == _COCO_ID_COUNT else {}
        return tuple(
            "" if name in ("N/A", unused.get(class_id)) else name
            for class_id, name in enumerate(names)
        )

    def preprocess_frame(self, frame: Frame) -> Any:
        return self.processor(images=Image.fromarray(frame.rgb), return_tensors="pt")

    @torch.inference_mode()
    def __call__(self, frame: Frame) -> Any:
        return self.network(**self.preprocess_frame(frame).to(self.device))


@contextmanager
def suppress_logs() -> Iterator[None]:
    """Suppress the warnings and progress bars of transformers."""
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
