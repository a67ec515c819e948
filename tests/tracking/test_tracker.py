from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from nearfar import InputError, Scene, Tolerance, Tracker, UsageError, order, track
from nearfar.formats.detections.scenes import scene_from_dict

FOCAL_PX = 1000.0


def make_frame(
    frame_index,
    depths,
    lateral_m=None,
    *,
    noise=0.0,
    rng=None,
    tolerance="10%",
    fps=30,
    **overrides,
):
    """Return people with noisy depths, for a camera 1.5 m high. Ids are the ground truth."""
    true_depth = np.array(depths, dtype=float)
    center_x = 640 + FOCAL_PX * np.array(lateral_m or [-2, 2, 0, 4][: len(true_depth)]) / true_depth
    pixels_per_meter = FOCAL_PX / true_depth
    boxes = np.column_stack(
        [
            center_x - 0.3 * pixels_per_meter,
            360 - 0.2 * pixels_per_meter,
            center_x + 0.3 * pixels_per_meter,
            360 + 1.5 * pixels_per_meter,
        ]
    )
    measured = true_depth * (1 + (rng.normal(0, noise, len(true_depth)) if noise else 0))
    fields = {"source": "clip", "frame": frame_index, "time_s": frame_index / fps} | overrides
    scene = Scene.of(
        boxes, ["person"] * len(true_depth), width=1280, height=720, focal_px=FOCAL_PX, **fields
    )
    std = measured * max(noise, 0.02)
    return scene.ordered(measured, Tolerance.parse(tolerance), order_std=std, depth_m=measured)


def find_rank_flips(scenes):
    """Return the indices of the frames in which the nearest object changes."""
    return [
        current.frame for previous, current in pairwise(scenes) if previous.ids[0] != current.ids[0]
    ]


def sort_by_id(scene, values):
    return [value for _, value in sorted(zip(scene.ids, values, strict=True))]


@pytest.mark.parametrize("tolerance", ["2.5m", "3%"])
def test_track_suppresses_rank_flips_at_similar_depths(tolerance):
    counts = []
    for seed in range(20):
        options = {"noise": 0.02, "rng": np.random.default_rng(seed), "tolerance": tolerance}
        scenes = [make_frame(frame_index, [10, 10.1], **options) for frame_index in range(30)]
        counts.append((len(find_rank_flips(scenes)), len(find_rank_flips(track(scenes)))))
    untracked, tracked = np.array(counts).T
    assert untracked.min() > 5 and tracked.max() <= 1


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fps", [10, 30])
def test_track_flips_ranks_once_soon_after_overtake(fps, seed):
    """After 2 s at rest, one person passes the other at 2 m/s. Their depths are equal at 2.5 s."""
    options = {"noise": 0.02, "rng": np.random.default_rng(seed), "fps": fps}
    scenes = (
        make_frame(frame_index, [10, 11 - 2 * max(frame_index / fps - 2, 0)], **options)
        for frame_index in range(4 * fps)
    )
    (flipped,) = find_rank_flips(track(scenes))
    assert 2.4 <= flipped / fps <= 2.9


def test_track_keeps_relation_at_tolerance_and_round_trips_json():
    options = {"noise": 0.03, "rng": np.random.default_rng(0), "tolerance": "2.5m"}
    scenes = [make_frame(frame_index, [10, 12.5, 15], **options) for frame_index in range(90)]

    def count_relation_changes(sequence):
        relations = [
            (scene.relation(0, 1).relation, scene.relation(1, 2).relation) for scene in sequence
        ]
        return sum(previous != current for previous, current in pairwise(relations))

    tracked = list(track(scenes))
    assert count_relation_changes(scenes) > 40 and count_relation_changes(tracked) <= 8
    for scene in tracked:
        assert scene_from_dict(scene.to_dict()).to_dict() == scene.to_dict()
        assert (scene.depth_m == scene.order).all()


def test_track_is_causal():
    options = {"noise": 0.03, "rng": np.random.default_rng(0)}
    scenes = [make_frame(frame_index, [10, 11], **options) for frame_index in range(8)]
    full, prefix = (
        [scene.to_dict() for scene in track(sequence)] for sequence in (scenes, scenes[:4])
    )
    assert full[:4] == prefix and (full[0]["objects"][0]["order"] == scenes[0].order[0].round(3))


def test_closing_speed_uses_timestamps_and_needs_depth_m():
    times = np.cumsum(np.random.default_rng(0).choice([0.03, 0.1, 0.3], 20))
    scenes = [
        make_frame(frame_index, [30 - 5 * time, 8 + time], time_s=time)
        for frame_index, time in enumerate(times.tolist())
    ]
    first, *_, last = track(scenes)
    assert first.closing_speeds_mps == [None, None]
    assert sort_by_id(last, last.closing_speeds_mps) == pytest.approx([5, -1], abs=0.2)
    for missing in ({"time_s": None}, {"depth_m": None}):
        *_, last = track(replace(scene, **missing) for scene in scenes)
        assert last.closing_speeds_mps == [None, None] and last.tracks == [1, 2]


def test_track_ids_persist_through_crossing_and_short_gap():
    scenes = [
        make_frame(frame_index, [10, 11], [-2 + frame_index / 15, 2 - frame_index / 15])
        for frame_index in range(60)
    ]
    scenes[26:34] = [scene.select(scene.ids == 0) for scene in scenes[26:34]]
    scenes[40] = scenes[40].select(slice(0))
    pairs = {pair for scene in track(scenes) for pair in zip(scene.ids, scene.tracks, strict=True)}
    assert pairs == {(0, 1), (1, 2)}


def test_tracker_assigns_no_id_to_unconfirmed_objects():
    sv = pytest.importorskip("supervision")
    tracker, boxes = Tracker(), np.array([[100, 300, 160, 470], [900, 300, 930, 400]])
    for ids in ([-1, -1], [2, 1]):
        detections = sv.Detections(
            boxes, data={"class_name": ["person"] * 2}, tracker_id=np.array(ids)
        )
        assert tracker.update(order(detections, image_size=(1280, 720))).tracks == ids


def test_track_prefers_external_ids_to_box_matching():
    ids, extras = np.array(["a", 7, -1], dtype=object), np.array([{"hat": 1}, {}, {}])
    scenes = (
        make_frame(
            frame_index,
            [10 - frame_index / 30, 10.5 + frame_index / 30, 20],
            [2, -2, 0] if frame_index % 2 else [-2, 2, 0],
            track=ids,
            object_extras=extras,
        )
        for frame_index in range(30)
    )
    *_, last = track(scenes)
    assert last.tracks == ["a", 7, -1] and last.object_extras[0]["hat"] == 1
    assert last.closing_speeds_mps == pytest.approx([1, -1, 0], abs=0.2)


@pytest.mark.parametrize(
    "change",
    [{"time_s": 0.4, "cut": True}, {"source": "other"}, {"frame": 0}, {"width": 1400}],
)
def test_tracker_resets_on_cut_or_new_video(change):
    tracker = Tracker()
    for frame_index in range(10):
        tracker.update(make_frame(frame_index, [10, 11]))
    after = tracker.update(replace(make_frame(10, [10.5, 10.4]), **change))
    assert after.order.tolist() == [10.4, 10.5] and after.closing_speeds_mps == [None, None]
    assert after.tracks == ([1, 2] if {"source", "frame"} & {*change} else [3, 4])


def test_track_detects_cut_from_boxes():
    first_shot, second_shot = ([10, 11, 12], [-4, -3, -2]), ([20, 24, 30], [4, 8, 12])
    scenes = [
        make_frame(frame_index, *(second_shot if frame_index == 5 else first_shot))
        for frame_index in range(7)
    ]
    assert [scene.tracks for scene in track(scenes)][4:] == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]


def test_track_resets_filter_on_depth_jump():
    ids = {"track": np.array([1], dtype=object)}
    *_, last = track(
        make_frame(frame_index, [10 if frame_index < 20 else 30], **ids)
        for frame_index in range(21)
    )
    assert last.depth_m.tolist() == [30]


def test_ground_plane_corrects_height_bias_for_fixed_camera():
    """Depth from an assumed height has a constant bias per person; the box bottom has none."""
    rng, tracker, errors = np.random.default_rng(0), Tracker(), []
    for visit in range(30):
        height_m, lateral_m = rng.normal(1.7, 0.1, 2), rng.uniform(1, 4, 2) * [-1, 1]
        depth = rng.uniform(9, 25, 2)
        for step in range(4):
            x, bottom, height_px = (
                640 + FOCAL_PX * lateral_m / depth,
                100 + FOCAL_PX * 5 / depth,
                FOCAL_PX * height_m / depth,
            )
            boxes = np.column_stack(
                [x - height_px / 5, bottom - height_px, x + height_px / 5, bottom]
            )
            ids = np.array([2 * visit, 2 * visit + 1], dtype=object)
            scene = Scene.of(boxes, ["person"] * 2, width=1280, height=720, track=ids)
            measured = depth * 1.7 / height_m
            scene = scene.ordered(measured, Tolerance(10, "%"), order_std=0.06 * measured)
            tracked = tracker.update(scene, time_s=visit + step / 4)
        errors.append(
            np.abs(np.array([measured, sort_by_id(tracked, tracked.order)]) / depth - 1).mean(1)
        )
    raw_error, corrected_error = np.mean(errors[10:], axis=0)
    assert corrected_error < 0.6 * raw_error


def test_track_smooths_unitless_order_without_std():
    rng = np.random.default_rng(0)
    scenes = [
        make_frame(frame_index, [10, 10]).ordered(rng.normal([-3, -2.9], 0.2), Tolerance(1.5, ""))
        for frame_index in range(30)
    ]
    tracked = list(track(scenes))
    assert len(find_rank_flips(scenes)) > 5 and len(find_rank_flips(tracked)) <= 1
    assert tracked[-1].order == pytest.approx([-3, -3], abs=0.3) and tracked[-1].order_std is None


def test_tracker_rejects_invalid_scenes():
    crowd = Scene.of([[0, 0, 9, 9]] * 1001, ["bee"] * 1001, width=64, height=64)
    with pytest.raises(UsageError, match="ordered scenes"):
        Tracker().update(crowd)
    with pytest.raises(InputError, match="1,001 objects"):
        Tracker().update(crowd.ordered(np.ones(1001), Tolerance(1, "m")))
    with pytest.raises(InputError, match="clip, frame 0: time_s must be a number"):
        Tracker().update(make_frame(0, [10], time_s=None, extras={"time_s": "00:01"}))
