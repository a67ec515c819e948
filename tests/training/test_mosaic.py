"""Targets must follow the pixels through every augmentation."""

import math
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.synthetic_scenes import COLORS, HEIGHT, SIZES_M, WIDTH, draw_streets

from nearfar import InputError, Scene, UsageError
from nearfar.core.annotations import ANY_CLASS, Annotations, Dataset
from nearfar.formats.datasets import read_dataset
from nearfar.formats.media.images import read_frame
from nearfar.training.augment import ColorJitterConfig, jitter_colors
from nearfar.training.batches import augment_batch, collate_mosaics
from nearfar.training.copy_paste import paste_objects
from nearfar.training.data import load_training_data, parse_data_path
from nearfar.training.detection_recipe import DetectionRecipe
from nearfar.training.holdout import split_holdout
from nearfar.training.image_cache import ImageCache
from nearfar.training.source_dataset import SourceConfig, SourceDataset, TargetBuilder

CLASSES = list(COLORS)
NO_JITTER = dict.fromkeys(ColorJitterConfig.model_fields, 0)


@pytest.fixture(scope="module")
def labels_path(tmp_path_factory):
    return draw_streets(tmp_path_factory.mktemp("streets"), 8)


def build_mosaics(*data, layout=(), **keys):
    recipe = DetectionRecipe(
        pixels=WIDTH * HEIGHT,
        holdout=0,
        layout={"width": 320, "height": 256, **dict(layout)},
        appearance=NO_JITTER,
        schedule={"steps": 10, "batch": 4},
        **keys,
    )
    return load_training_data(recipe, [parse_data_path(path) for path in data]).build_mosaics({})


def render_sample(sample):
    return augment_batch(collate_mosaics([sample]))[0].permute(1, 2, 0).numpy()


def mask_class(rgb, name):
    return np.abs(np.asarray(rgb, dtype=float) - COLORS[name]).max(-1) < 58


def test_boxes_cover_their_objects_and_depth_follows_the_scale(labels_path):
    mosaics, untruncated_count = build_mosaics(labels_path, layout={"roll": 0}), 0
    for index in range(40):
        rgb, targets = render_sample(mosaics[index]), mosaics[index].targets
        for box, class_id, log_depth in zip(*targets[:3], strict=True):
            left, top, right, bottom = box.round().astype(int)
            name = CLASSES[class_id]
            assert mask_class(rgb[top + 1 : bottom - 1, left + 1 : right - 1], name).all()
            height_fraction = math.exp(log_depth) * (box[3] - box[1]) / SIZES_M[name][1]
            assert height_fraction < 1.03
            untruncated_count += height_fraction > 0.97
    assert untruncated_count > 60


def test_targets_flip_and_rotate_with_the_pixels(labels_path):
    mosaics = build_mosaics(labels_path, layout={"roll": 1, "roll_deg": 30})
    samples = [mosaics[index] for index in range(10)]
    assert {sample.flipped for sample in samples} == {False, True}
    for sample in samples:
        rgb, targets = render_sample(sample), sample.targets
        unlabeled = mask_class(rgb, "post") | mask_class(rgb, "crate")
        regions = np.vstack([targets.boxes, targets.ignored_boxes]).astype(int)
        for left, top, right, bottom in regions:
            unlabeled[top : bottom + 2, left : right + 2] = False
        assert not unlabeled.any()


def test_pairs_stay_within_a_crop_and_keep_their_relation(labels_path):
    mosaics = build_mosaics(labels_path, layout={"blend": 0.5})
    targets = collate_mosaics([mosaics[index] for index in range(30)]).targets
    subjects, others, relation = targets.pairs[targets.pairs[:, 2] != 0].T
    assert len(relation) > 10
    assert (targets.image_indices[subjects] == targets.image_indices[others]).all()
    assert ((targets.order[subjects] - targets.order[others]).sign() == relation).all()


def test_whole_pair_widens_a_crop_to_contain_a_pair(labels_path):
    def count_pairs(probability):
        layout = {"width": 64, "height": 64, "split_rows": 0, "split_columns": 0, "roll": 0}
        mosaics = build_mosaics(
            labels_path,
            layout=layout | {"whole_pair": probability},
            sources={"coco": {"scale": (1, 1)}},
        )
        return sum(len(mosaics[index].targets.pairs) for index in range(20))

    assert (count_pairs(0), count_pairs(1)) == (0, 20)


def test_color_jitter_at_zero_is_the_identity(labels_path):
    mosaics = build_mosaics(labels_path)
    images = collate_mosaics([mosaics[n] for n in range(3)]).rgb.permute(0, 3, 1, 2).float()
    assert (jitter_colors(images, ColorJitterConfig(**NO_JITTER)) - images).abs().max() < 1e-3
    assert (jitter_colors(images, ColorJitterConfig()) - images).abs().mean() > 1


def test_stages_change_canvas_jitter_and_sources_on_a_step_boundary(labels_path, tmp_path):
    other = draw_streets(tmp_path, 4)
    other.write_text(other.read_text().replace('"post"', '"pole"').replace('"crate"', '"box"'))
    mosaics = build_mosaics(
        f"first={labels_path}",
        f"second={other}",
        sources={"second": {"share": 0}},
        stages=[
            {"start_fraction": 0.52, "layout": {"width": 160}, "appearance": {"noise": 3}},
            {"start_fraction": 0.8, "sources": {"first": {"share": 0}, "second": {"share": 1}}},
        ],
    )
    samples = [mosaics[index] for index in range(40)]
    assert [sample.rgb.shape[:2] for sample in samples] == [(256, 320)] * 20 + [(256, 160)] * 20
    assert [sample.color_jitter.noise for sample in samples] == [0] * 20 + [3] * 20
    assert samples[-1].color_jitter.brightness == 0
    early, late = (collate_mosaics(part).targets.classes for part in (samples[20:32], samples[32:]))
    assert (set(early.tolist()), set(late.tolist())) == ({0, 1}, {2, 3})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sources": {"frist": {}}}, "give `data=frist=PATH`; did you mean 'first'"),
        ({"sources": {"first": {"share": 0}}}, "every share is 0"),
        ({"sources": {"first": {"rename": {"pots": "crate"}}}}, "no dataset labels 'pots'"),
    ],
)
def test_training_data_rejects_invalid_sources(labels_path, keys, message):
    with pytest.raises(UsageError, match=message):
        build_mosaics(f"first={labels_path}", **keys)


def test_rename_merges_two_labels_into_one_class(labels_path):
    mosaics = build_mosaics(labels_path, sources={"coco": {"rename": {"post": "crate"}}})
    targets = collate_mosaics([mosaics[index] for index in range(8)]).targets
    assert targets.ignored_classes.shape[1] == 1 and len(targets.classes) > 8
    recipe = DetectionRecipe(schedule={"steps": 1}, sources={"coco": {"rename": {"post": "crate"}}})
    (split,) = load_training_data(recipe, [parse_data_path(labels_path)]).splits
    assert [image.scene.labels.tolist() for image in split.training.images] == [["crate"] * 2] * 8


@pytest.mark.parametrize(
    ("argument", "name"),
    [("a=b/data.yaml", "a"), ("a-b=c", "a-b"), ("doors/data.yaml", "doors"), ("x/kitti", "")],
)
def test_parse_data_path_names_a_dataset(argument, name):
    assert parse_data_path(argument) == (name, Path(argument.rpartition("=")[2]))


def build_targets(boxes, depths_m):
    scene = Scene.of(boxes, ["post"] * len(boxes), width=100, height=50, focal_px=100)
    annotations = Annotations(scene=replace(scene, depth_m=np.array(depths_m, dtype=float)))
    return TargetBuilder(CLASSES, SourceConfig(), CLASSES, {}).build_targets(annotations)


def test_paste_objects_draws_by_depth_and_rejects_collisions():
    rgb, donor_rgb = np.zeros((50, 100, 3), np.uint8), np.ones((50, 100, 3), np.uint8)
    targets = build_targets([[10, 10, 30, 30], [60, 10, 80, 30]], [10, 10])
    behind, in_front, same_depth = [20, 10, 40, 30], [50, 10, 65, 30], [75, 10, 95, 30]
    hidden = [11, 11, 19, 19]
    donor = build_targets([behind, in_front, same_depth, hidden], [20, 5, 10.1, 30])
    joint = paste_objects(rgb, targets, donor_rgb, donor)
    assert joint.boxes[2:].tolist() == [behind, in_front]
    assert np.exp(joint.log_depth) * 100 == pytest.approx([10, 10, 20, 5])
    expected = np.zeros_like(rgb)
    expected[10:30, 30:40] = expected[10:30, 50:65] = 1
    np.testing.assert_array_equal(rgb, expected)


def get_unknown_classes(labels, ignored_label=None, **config):
    size = {"width": 100, "height": 50}
    annotations = Annotations(
        scene=Scene.of([[0, 0, 9, 9]] * len(labels), labels, **size),
        ignored=None
        if ignored_label is None
        else Scene.of([[5, 5, 20, 20]], [ignored_label], **size),
    )
    classes = np.array(["car", "bicycle", "cyclist"])
    builder = TargetBuilder(["car", "bicycle"], SourceConfig(**config), classes.tolist(), {})
    return [classes[row].tolist() for row in builder.build_targets(annotations).ignored_classes]


def test_source_supervises_only_its_labeled_classes():
    assert get_unknown_classes(["car"]) == [["cyclist"]]
    assert get_unknown_classes(["car"], absent={"cyclist": ["bicycle"]}) == []
    assert get_unknown_classes(["bicycle"], absent={"cyclist": ["bicycle"]}) == [["cyclist"]]
    assert get_unknown_classes([], ANY_CLASS)[1] == ["car", "bicycle", "cyclist"]
    assert get_unknown_classes([], "car")[1] == ["car"]


def test_source_dataset_rejects_image_size_mismatch(labels_path):
    dataset = read_dataset(labels_path)
    wrong = replace(dataset.images[0], scene=replace(dataset.images[0].scene, width=100))
    builder = TargetBuilder(CLASSES, SourceConfig(), CLASSES, {})
    with pytest.raises(InputError, match=r"0\.png is 100×160, but upright it is 192×160"):
        SourceDataset(replace(dataset, images=[wrong]), builder, WIDTH * HEIGHT, 0)


def test_mosaic_skips_unreadable_images_up_to_a_limit(tmp_path, capsys):
    mosaics = build_mosaics(draw_streets(tmp_path, 100), cache_gb=0)
    (tmp_path / "images" / "7.png").write_text("corrupt")
    assert all(mosaics[index].rgb.shape == (256, 320, 3) for index in range(200))
    assert capsys.readouterr().err.count("7.png") == 1
    for path in (tmp_path / "images").iterdir():
        path.unlink()
    with pytest.raises(InputError, match=r"\.png"):
        mosaics[0]


def test_mosaic_raises_if_a_small_source_among_large_ones_is_gone(tmp_path):
    large, small = draw_streets(tmp_path / "large", 200), draw_streets(tmp_path / "small", 2)
    mosaics = build_mosaics(f"large={large}", small, cache_gb=0, sources={"large": {"share": 0}})
    for path in (tmp_path / "small" / "images").iterdir():
        path.unlink()
    with pytest.raises(InputError, match=r"\.png"):
        mosaics[0]


def test_format_entry_of_sources_ignores_the_file_name(tmp_path):
    path = draw_streets(tmp_path, 2).rename(tmp_path / "voc.json")
    sources = {"voc": {"share": 2}, "coco": {"share": 3}, "cvat": {"share": 4}}
    recipe = DetectionRecipe(schedule={"steps": 1}, sources=sources)
    data = load_training_data(recipe, [parse_data_path(path), parse_data_path(f"voc={path}")])
    assert [config.share for config in data.stages[0].sources] == [3, 2]


def test_image_cache_keeps_only_what_fits_and_is_not_copied_by_pickle(tmp_path):
    images = read_dataset(draw_streets(tmp_path, 3)).images
    cache = ImageCache(images, WIDTH * HEIGHT, int(2.5 * WIDTH * HEIGHT * 3))
    expected = [read_frame(annotations.image).rgb for annotations in images]
    np.testing.assert_array_equal([cache.read_image(index) for index in range(3)], expected)
    assert len(pickle.dumps(cache)) < WIDTH * HEIGHT
    for annotations in images:
        annotations.image.unlink()
    np.testing.assert_array_equal([cache.read_image(index) for index in range(2)], expected[:2])
    with pytest.raises(InputError):
        cache.read_image(2)


def test_split_holdout_leaves_every_class_a_training_object():
    names = ["forklift", *["crate"] * 7]
    images = [
        Annotations(scene=Scene.of([[0, 0, 5, 5]], [name], width=9, height=9)) for name in names
    ]
    dataset = Dataset(path=Path(), format="", images=images, classes=())
    for seed in range(20):
        training, holdout = split_holdout(dataset, 0.4, seed, names)
        assert images[0] in training.images and len(holdout.images) == 3


def test_split_holdout_never_splits_a_drive():
    scene = Scene.of([], [], width=9, height=9)
    drives = [f"drive{size}" for size in range(1, 30) for _ in range(size)]
    images = [Annotations(scene=scene, group=drive) for drive in drives]
    dataset = Dataset(path=Path(), format="", images=images, classes=())
    training, holdout = (part.images for part in split_holdout(dataset, 0.1, 0))
    assert len(training) + len(holdout) == len(images)
    assert 0.09 < len(holdout) / len(images) < 0.14
    assert {image.group for image in training}.isdisjoint(image.group for image in holdout)
