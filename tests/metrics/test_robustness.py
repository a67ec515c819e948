from dataclasses import replace

import numpy as np
import pytest
from helpers.synthetic_scenes import COLORS, SIZES_M, draw_streets
from PIL import Image

from nearfar import Scene, Tolerance, UsageError
from nearfar.core.annotations import Annotations
from nearfar.detectors.base import Detector
from nearfar.formats import file_discovery
from nearfar.formats.datasets import read_dataset
from nearfar.formats.media.images import Frame
from nearfar.metrics.evaluation import evaluate
from nearfar.metrics.perturbations import STUDY, Warp
from nearfar.pipeline.predictor import Predictor

WARPS = [name for name, perturbation in STUDY.items() if isinstance(perturbation, Warp)]
BOX = [300, 40, 380, 120]


def get_mask_box(mask):
    return list(Image.fromarray(mask).getbbox())


def make_sample(reduction=1):
    image = Image.new("RGB", (400, 160))
    image.paste("red", BOX)
    size = {"width": 400, "height": 160, "focal_px": 300.0}
    annotations = Annotations(scene=Scene.of([BOX], ["car"], depth_m=np.array([10.0]), **size))
    return annotations, Frame(rgb=np.asarray(image.reduce(reduction)), **size)


@pytest.mark.parametrize("name", WARPS)
@pytest.mark.parametrize(("seed", "reduction"), [(0, 1), (1, 1), (0, 2)])
def test_warp_moves_boxes_with_pixels_without_cropping(name, seed, reduction):
    annotations, frame = make_sample(reduction)
    scene, frame = (
        STUDY[name].transform_annotations(annotations, seed).scene,
        STUDY[name].transform_frame(frame, seed),
    )
    assert (scene.width, scene.height, scene.focal_px) == (
        frame.width,
        frame.height,
        frame.focal_px,
    )
    red = np.multiply(get_mask_box(frame.rgb[..., 0] > 127), reduction)
    assert red == pytest.approx(scene.boxes[0], abs=1.5 * reduction)
    assert get_mask_box(frame.rgb[..., 1] < 114) == pytest.approx(
        [0, 0, *frame.rgb.shape[1::-1]], abs=3
    )


def test_roll_matches_pillow_in_both_directions():
    frame = make_sample()[1]
    for seed, angle in enumerate((-15, 15)):
        actual = STUDY["roll_15"].transform_frame(frame, seed).rgb
        expected = np.asarray(Image.fromarray(frame.rgb).rotate(angle, expand=True))
        assert get_mask_box(actual[..., 0] > 127) == pytest.approx(
            get_mask_box(expected[..., 0] > 127), abs=2
        )
        assert actual[0, 0].tolist() == [114] * 3


def test_warp_measures_depth_along_rotated_axis():
    annotations, lateral, angle = make_sample()[0], (340 - 200) / 300 * 10, np.radians(15)
    depths = [
        STUDY["yaw_15"].transform_annotations(annotations, seed).scene.depth_m[0] for seed in (0, 1)
    ]
    assert depths == pytest.approx(
        [10 * np.cos(angle) + s * lateral * np.sin(angle) for s in (-1, 1)]
    )
    assert STUDY["combined"].transform_annotations(annotations, 0).scene.depth_m[
        0
    ] == pytest.approx(10)


def test_zoom_scales_focal_length_and_min_height():
    doubled = STUDY["doubled"].transform_annotations(replace(make_sample()[0], min_height_px=25), 0)
    assert (doubled.scene.width, doubled.scene.focal_px, doubled.min_height_px) == (800, 600, 50)


def test_warp_bounds_canvas_for_wide_field_of_view():
    assert STUDY["yaw_15"].transform_frame(replace(make_sample()[1], focal_px=20.0), 0).width < 800


def test_noise_and_brightness_have_requested_strength():
    gray = Frame(rgb=np.full((200, 200, 3), 100, dtype=np.uint8), width=200, height=200)
    first, again, second = (STUDY["noise_15"].transform_frame(gray, seed).rgb for seed in (0, 0, 1))
    assert (first.mean(), first.std()) == pytest.approx((100, 15), abs=0.2)
    assert (first == again).all()
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02
    assert STUDY["brightness_-20"].transform_frame(gray, 0).rgb.max() == 80
    assert STUDY["brightness_+40"].transform_frame(make_sample()[1], 0).rgb[50, 310].tolist() == [
        255,
        0,
        0,
    ]


class ColorDetector(Detector):
    """Detects the synthetic objects by color, so it fails at low brightness."""

    classes, threshold, same_depth = tuple(COLORS), 0.5, Tolerance(2.5, "m")

    def detect(self, frame):
        boxes, names, depths = [], [], []
        for name, channel in (("post", 0), ("crate", 2)):
            for half in np.array_split(np.arange(frame.width), 2):
                mask = np.zeros(frame.rgb.shape[:2], dtype=bool)
                mask[:, half] = frame.rgb[:, half, channel] > 200
                if mask.any():
                    boxes.append(box := get_mask_box(mask))
                    names.append(name)
                    depths.append(frame.focal_px * SIZES_M[name][1] / (box[3] - box[1]))
        scene = Scene.of(boxes, names, width=frame.width, height=frame.height)
        return scene.ordered(depths, self.same_depth, depth_m=depths)


def test_robustness_detects_weakness_and_reads_each_image_once(tmp_path, monkeypatch):
    dataset, read, reads = read_dataset(draw_streets(tmp_path, 6)), file_discovery.read_frame, []
    monkeypatch.setattr(
        file_discovery, "read_frame", lambda path, **_: reads.append(path) or read(path)
    )
    metrics = evaluate(dataset, Predictor(ColorDetector()), robustness=STUDY).figures
    study = metrics["robustness"]
    assert list(study) == ["clean", *STUDY]
    assert study["clean"]["end_to_end_f1"] == metrics["end_to_end_f1"] == 1
    assert [study[name]["kept"] for name in ("brightness_-20", "noise_5", "doubled")] == [0, 1, 1]
    assert study["roll_15"]["found"] == 1
    assert study["doubled"]["abs_rel"] < 0.03 < study["roll_30"]["abs_rel"]
    assert len(reads) == 6


def test_robustness_counts_unreadable_image_as_missed(tmp_path):
    dataset = read_dataset(draw_streets(tmp_path, 2))
    dataset.images[0].image.write_text("not an image")
    result = evaluate(dataset, Predictor(ColorDetector()), robustness=STUDY)
    assert len(result.errors) == 1
    assert result.figures["robustness"]["doubled"]["coverage"] == 0.5


def test_robustness_rejects_stored_scenes(tmp_path):
    with pytest.raises(UsageError, match="pass `model`"):
        evaluate(read_dataset(draw_streets(tmp_path, 1)), [], robustness=STUDY)
