"""A transformers depth model as a source of depth maps."""

from pathlib import Path

import numpy as np

from nearfar.backends.hub.download import resolve_directory
from nearfar.core.errors import UsageError
from nearfar.formats.media.depth import DepthMap, DepthReader
from nearfar.formats.media.images import Frame

_METRIC_TYPES = ("depth_pro", "glpn", "zoedepth")
# Relative models output 0 for the farthest points, whereas a sensor's 0 is a hole.
_MIN_INVERSE_DEPTH_FRACTION = 1e-3


class DepthModel:
    """`kind` is "metres" or "inverse". It is required if the config does not specify it."""

    def __init__(
        self,
        name: str | Path,
        kind: str | None = None,
        *,
        device: str = "cpu",
        threads: int | None = None,
    ):
        directory = resolve_directory(name)
        from nearfar.backends.hub.pretrained import PretrainedModel

        self._model = PretrainedModel(
            str(name), directory, "DepthEstimation", device=device, threads=threads
        )
        config = self._model.network.config
        estimation_type = getattr(config, "depth_estimation_type", None)
        model_kind = {"metric": "metres", "relative": "inverse"}.get(estimation_type or "")
        model_kind = "metres" if config.model_type in _METRIC_TYPES else model_kind
        if not (kind or model_kind):
            raise UsageError(
                f"{name} does not say what it predicts: pass `depth_kind` as metres or inverse, "
                "according to its model card. MiDaS and DPT-Large predict inverse depth"
            )
        self._reader = DepthReader(kind or model_kind)

    def __call__(self, frame: Frame) -> DepthMap:
        size = [(frame.height, frame.width)]
        outputs = self._model(frame)
        # ZoeDepth pads according to its input size, which may be that of a downscaled copy.
        is_zoedepth = self._model.network.config.model_type == "zoedepth"
        options = {"source_sizes": [frame.rgb.shape[:2]]} if is_zoedepth else {}
        results = self._model.processor.post_process_depth_estimation(
            outputs, target_sizes=size, **options
        )
        values = results[0]["predicted_depth"].float().cpu().numpy().reshape(size[0])
        if self._reader.kind == "inverse":
            values = np.maximum(values, _MIN_INVERSE_DEPTH_FRACTION * values.max())
        return self._reader.read_map(values)
