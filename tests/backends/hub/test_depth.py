import numpy as np
import pytest
from helpers.tiny_models import make_blob_image, save_depth_anything, save_yolo

import nearfar
from nearfar import UsageError
from nearfar.backends.hub.depth import DepthModel
from nearfar.formats.media.images import read_frame

IMAGE = make_blob_image(128, 128)
ROWS = [[4, 4, 20, 20, 0.9, 0], [40, 8, 60, 28, 0.9, 0], [20, 40, 40, 60, 0.9, 1]]


@pytest.mark.parametrize("estimates", ["metric", "relative"])
def test_depth_model_order_matches_the_transformers_pipeline(tmp_path, estimates):
    import transformers

    directory = save_depth_anything(tmp_path / "depth", estimates)
    yolo = save_yolo(tmp_path / "best.onnx", ROWS)
    scene = nearfar.load(yolo, depth_model=directory, depth_method="central-mean").predict(IMAGE)

    expected = transformers.pipeline("depth-estimation", str(directory))(IMAGE)["predicted_depth"]
    # Inverse depth of 0 is the sky: far away, and no hole.
    distance = (
        expected if estimates == "metric" else 1 / expected.clip(expected.max() / 1000)
    ).numpy()
    quarters = (scene.boxes[:, 2:] - scene.boxes[:, :2]) / 4
    central_boxes = (scene.boxes + np.hstack([quarters, -quarters])).astype(int)
    expected = [
        distance[top:bottom, left:right].mean() for left, top, right, bottom in central_boxes
    ]
    assert len(set(scene.order)) == 3
    np.testing.assert_allclose(scene.order, expected, rtol=1e-3)
    assert (scene.depth_m is not None) == (estimates == "metric")


def test_depth_model_requires_depth_kind_if_the_config_omits_it(tmp_path):
    import transformers

    config = transformers.DPTConfig(
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=8,
        image_size=32,
        backbone_out_indices=[0, 1],
        reassemble_factors=[2, 1],
        neck_hidden_sizes=[4, 4],
        fusion_hidden_size=8,
    )
    transformers.DPTForDepthEstimation(config).save_pretrained(tmp_path)
    transformers.DPTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="does not say what it predicts"):
        DepthModel(tmp_path)
    depth = DepthModel(tmp_path, "inverse")(read_frame(make_blob_image(70, 50)))
    assert (depth.inverse, depth.values.shape) == (True, (50, 70))
