import json

import numpy as np
import pytest
from helpers.context_scenes import build_scene
from PIL import Image

from nearfar import InputError, UsageError
from nearfar.context.masks import load_masks

STUFF = {"road": (7,)}
SCENE = build_scene(source="images/bonn_000000_000019_leftImg8bit.png", width=64, height=48)
ROAD = np.zeros((48, 64), dtype=bool)
ROAD[24:, :32] = True


def test_label_images_match_cityscapes_names_and_are_validated(tmp_path):
    (tmp_path / "bonn").mkdir()
    image = Image.fromarray(np.where(ROAD, 7, 8).astype(np.uint8))
    image.save(tmp_path / "bonn" / "bonn_000000_000019_gtFine_labelIds.png")
    image.convert("RGB").save(tmp_path / "color.png")
    image.resize((48, 64)).save(tmp_path / "rotated.png")
    masks = load_masks(tmp_path, STUFF)
    np.testing.assert_array_equal(masks(SCENE, None)["road"], ROAD)
    errors = {"color": "color channels", "rotated": "does not fit", "other": "no label image"}
    for name, message in errors.items():
        with pytest.raises(InputError, match=message):
            masks(build_scene(source=f"{name}.jpg"), None)


@pytest.mark.parametrize("encoding", ["polygon", "rle", "compressed_rle"])
def test_coco_masks_decode_each_encoding(tmp_path, encoding):
    from pycocotools import mask

    compressed = mask.encode(np.asfortranarray(ROAD.astype(np.uint8)))
    segmentation = {
        "polygon": [[0, 24, 32, 24, 32, 48, 0, 48]],
        "rle": {"size": [48, 64], "counts": [24, 24] * 32 + [48 * 32]},
        "compressed_rle": compressed | {"counts": compressed["counts"].decode()},
    }[encoding]
    content = {
        "images": [{"id": 1, "file_name": SCENE.source, "width": 64, "height": 48}],
        "categories": [{"id": 149, "name": "road"}],
        "annotations": [{"image_id": 1, "category_id": 149, "segmentation": segmentation}],
    }
    (tmp_path / "stuff.json").write_text(json.dumps(content))
    masks = load_masks(tmp_path / "stuff.json", STUFF)
    np.testing.assert_array_equal(masks(SCENE, None)["road"], ROAD)
    with pytest.raises(UsageError, match="did you mean 'road'"):
        load_masks(tmp_path / "stuff.json", {"raod": ()})
