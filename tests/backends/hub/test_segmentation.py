import numpy as np
import pytest
from helpers.tiny_models import make_blob_image

from nearfar import Scene, UsageError
from nearfar.context.masks import load_masks
from nearfar.formats.media.images import read_frame


def test_segmenter_masks_match_the_transformers_pipeline(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 8],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 1],
        mlp_ratios=[1, 1],
        decoder_hidden_size=8,
        initializer_range=0.5,
        id2label={0: "road, route", 1: "sky"},
    )
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(tmp_path)
    transformers.SegformerImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    image = make_blob_image(70, 50)
    masks = load_masks(tmp_path, {"road": ()})
    actual = masks(Scene.of([], [], width=70, height=50), read_frame(image))["road"]

    segments = transformers.pipeline("image-segmentation", str(tmp_path))(image)
    [expected] = [item["mask"] for item in segments if item["label"] == "road, route"]
    assert 0 < actual.mean() < 1
    np.testing.assert_array_equal(actual, np.asarray(expected) > 0)
    with pytest.raises(UsageError, match="no class 'skye'; did you mean 'sky'"):
        load_masks(tmp_path, {"skye": ()})
