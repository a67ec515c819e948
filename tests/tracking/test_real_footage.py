"""Several cameras, a file per frame, any frame interval, and labels that flip."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from nearfar import Scene, Tolerance, Tracker, track
from nearfar.ordering.orderer import load_orderer
from nearfar.tracking import tracker as tracker_module

CAR_BOX = [600, 340, 700, 420]


def make_scene(frame, boxes=(CAR_BOX,), depths=(20,), label="car", **overrides):
    fields = {"source": "clip.mp4", "frame": frame, "time_s": frame / 10} | overrides
    scene = Scene.of(boxes, [label] * len(boxes), width=1280, height=720, focal_px=1000, **fields)
    depth_m = np.array(depths, dtype=float)
    return scene.ordered(depth_m, Tolerance(2.5, "m"), order_std=0.03 * depth_m, depth_m=depth_m)


def assert_two_cameras_tracked(get_source, first_frames=(0, 0)):
    """Two cameras show the same box, closing at 5 and -2 m/s. Both have a speed from frame 3."""
    scenes = [
        make_scene(first + frame, depths=[20 - speed * frame / 10], source=source)
        for frame in range(14)
        for camera, (speed, first) in enumerate(zip((5, -2), first_frames, strict=True), 1)
        for source in [get_source(camera, first + frame)]
    ]
    tracked = list(track(scenes))
    speeds = [scene.closing_speeds_mps[0] for scene in tracked]
    assert {scene.tracks[0] for scene in tracked} == {1} and None not in speeds[6:]
    assert speeds[-2:] == pytest.approx([5, -2], abs=0.3)


@pytest.mark.parametrize("seed", range(3))
def test_track_gives_interleaved_cameras_their_sequential_results(seed):
    rng = np.random.default_rng(seed)
    videos = [
        [
            make_scene(frame, [CAR_BOX + rng.normal(0, 2, 4)], [rng.normal(20, 1)], source=source)
            for frame in range(8)
        ]
        for source in ("0", "1", "cam2.mp4")
    ]
    cameras = rng.permutation(np.repeat(range(3), 8))
    inputs, expected = [iter(video) for video in videos], [track(video) for video in videos]
    tracked = track(next(inputs[camera]) for camera in cameras)
    for camera, scene in zip(cameras, tracked, strict=True):
        assert scene.to_dict() == next(expected[camera]).to_dict()


@pytest.mark.parametrize(
    "template",
    [
        pytest.param("cam{camera}/img1/{frame:06}.jpg", id="mot"),
        pytest.param("cam{camera}_{frame}.png", id="unpadded"),
        pytest.param("b1c66a42-6f7d68c{camera}-{frame:07}.jpg", id="bdd"),
        pytest.param("b1c9c847-3bda465{camera}-{frame:07}.jpg", id="bdd_long_number"),
        pytest.param("aachen_00000{camera}_{frame:06}_leftImg8bit.png", id="cityscapes"),
        pytest.param(
            "n008-2018-08-01-0400__CAM_{camera}__15331516{frame:02}404.jpg", id="nuscenes"
        ),
        pytest.param("clip{camera}_mp4-{frame}_jpg.rf.{digest:032x}.jpg", id="roboflow"),
        pytest.param("cam{camera}/2024-01-31T12-{minute:02}-{second:02}.jpg", id="strftime"),
        pytest.param("C:\\run2024\\{frame:03}_cam{camera}.JPG", id="windows_frame_first"),
        pytest.param("live/cam{camera}.jpg", id="overwritten_snapshot"),
    ],
)
def test_track_joins_frame_files_by_camera(template):
    def get_source(camera, frame):
        minute, second = divmod(55 + frame, 60)
        digest = pow(7, 99 + 2 * frame + camera, 16**32)
        return template.format(
            camera=camera, frame=frame, minute=minute, second=second, digest=digest
        )

    assert_two_cameras_tracked(get_source)


@pytest.mark.parametrize("template", ["cam{}.mp4", "cam{}_{:04}.jpg", "cam{}/{}.jpg"])
def test_track_separates_cameras_with_different_frame_counters(template):
    assert_two_cameras_tracked(template.format, first_frames=(0, 500))


def test_track_separates_sources_without_frame_indices():
    scenes = [
        replace(make_scene(frame, depths=[depth], source=source), frame=None)
        for frame in range(5)
        for source, depth in (("left.mp4", 20), ("right.mp4", 21))
    ]
    assert [scene.depth_m[0] for scene in track(scenes)] == [20, 21] * 5


def test_track_joins_any_images_without_frame_indices():
    sources = ("dawn.jpg", "other/noon.png", None, "dusk.jpg")
    scenes = [replace(make_scene(i, source=name), frame=None) for i, name in enumerate(sources)]
    assert list(track(scenes))[-1].closing_speeds_mps == [0]


def test_single_video_tracker_ignores_file_names():
    tracker = tracker_module.SingleVideoTracker()
    scenes = [tracker.update(make_scene(i, source=f"{name}.jpg")) for i, name in enumerate("abcd")]
    assert scenes[-1].closing_speeds_mps == [0]


def test_tracker_size_is_bounded_and_active_camera_is_kept(monkeypatch):
    monkeypatch.setattr(tracker_module, "MAX_VIDEOS", 4)
    tracker, sizes = Tracker(), []
    for frame in range(80):
        tracker.update(make_scene(0, source=f"clip{frame}.mp4"))
        live = tracker.update(make_scene(frame, source=f"live/{frame:06}.jpg"))
        sizes.append(len(pickle.dumps(tracker)))
    assert sizes[-1] < 1.02 * sizes[10] and live.closing_speeds_mps == [0]


@pytest.mark.parametrize("stride", [1, 300])
@pytest.mark.parametrize("interval_s", [None, 0, 0.001, 2, 60, 86400])
def test_track_keeps_still_box_at_any_interval(interval_s, stride):
    scenes = [
        make_scene(index * stride, time_s=interval_s and index * interval_s) for index in range(6)
    ]
    scenes[3] = scenes[3].select(slice(0))
    assert [scene.tracks for scene in track(scenes)] == [[1], [1], [1], [], [1], [1]]


def test_track_keeps_still_box_between_motion_triggered_bursts():
    times = [0, 0.1, 0.2, 600, 600.1, 9000]
    tracked = list(track(make_scene(frame, time_s=time) for frame, time in enumerate(times)))
    assert [scene.tracks for scene in tracked] == [[1]] * 6
    assert tracked[-1].closing_speeds_mps == [0]


def test_track_keeps_parked_car_while_others_change_in_time_lapse():
    def make_boxes(frame):
        side = 200 if frame % 2 else 10
        return [CAR_BOX, *([x, 0, x + side, side] for x in (0, 300, 1000))]

    scenes = [make_scene(i, make_boxes(i), [5, 30, 31, 32], time_s=60 * i) for i in range(4)]
    assert [scene.tracks[0] for scene in track(scenes)] == [1] * 4


def test_track_measures_speed_of_strided_frames():
    scenes = [
        make_scene(frame, [np.add(CAR_BOX, [3 * frame, 0] * 2)], [40 - frame / 5])
        for frame in range(0, 120, 20)
    ]
    *_, last = track(scenes)
    assert last.tracks == [1] and last.closing_speeds_mps == pytest.approx([2], abs=0.1)


@pytest.mark.parametrize("is_omitted", [True, False])
@pytest.mark.parametrize(
    ("step_px", "gap_frames", "expected_track"), [(8, 8, 1), (8, 30, 2), (0, 80, 1), (0, 120, 2)]
)
def test_track_timeout_is_longer_for_stationary_box(
    step_px, gap_frames, expected_track, is_omitted
):
    scenes = [
        make_scene(frame, [np.add(CAR_BOX, [step_px * frame, 0] * 2)])
        for frame in range(11 + gap_frames)
    ]
    scenes[10:-1] = [] if is_omitted else [scene.select(slice(0)) for scene in scenes[10:-1]]
    assert list(track(scenes))[-1].tracks == [expected_track]


def test_track_ends_when_object_leaves_image():
    """One car exits on the right at 600 px/s. The next box appears there 0.4 s later."""
    scenes = [make_scene(i, [np.add(CAR_BOX, [60 * i, 0] * 2)]) for i in range(11)]
    scenes += [make_scene(frame).select(slice(0)) for frame in (11, 12, 13)]
    *_, last = track([*scenes, replace(scenes[10], frame=14, time_s=1.4)])
    assert last.tracks == [2]


def test_track_keeps_depth_of_still_box_while_label_flips():
    labels = ["car"] * 10 + ["truck"] * 3 + ["car"] * 7 + ["bus"] + ["truck"] * 5
    scenes = load_orderer().order_all(
        [make_scene(frame, label=label) for frame, label in enumerate(labels)]
    )
    assert scenes[-1].depth_m > 1.3 * scenes[0].depth_m
    for label, scene in list(zip(labels, track(scenes), strict=True))[3:]:
        assert scene.depth_m == pytest.approx(scenes[0].depth_m, abs=0.01)
        assert (scene.labels[0], scene.tracks, scene.closing_speeds_mps) == (label, [1], [0])


@pytest.mark.parametrize("interval_s", [0.1, 5])
@pytest.mark.parametrize("flipped_frames", [range(12, 20), range(1, 20, 2), [0]])
def test_track_measures_speed_while_label_flips(flipped_frames, interval_s):
    """The car closes by 0.5 m per frame. As a truck, its box gives 1.6 times the depth."""
    scenes = (
        make_scene(
            frame,
            depths=[(30 - frame / 2) * (1.6 if frame in flipped_frames else 1)],
            label="truck" if frame in flipped_frames else "car",
            time_s=frame * interval_s,
        )
        for frame in range(20)
    )
    tracked = list(track(scenes))
    speeds = [scene.closing_speeds_mps[0] or 0 for scene in tracked]
    assert {scene.tracks[0] for scene in tracked} == {1} and max(map(abs, speeds)) < 1 / interval_s
    assert speeds[-1] == pytest.approx(0.5 / interval_s, rel=0.15)
    assert tracked[-1].depth_m == pytest.approx([20.5], abs=0.5)


def test_track_ids_do_not_depend_on_score_scale():
    rng = np.random.default_rng(0)
    scenes = [
        make_scene(frame, CAR_BOX + rng.normal(0, 8, (3, 4)), [20, 21, 22], scores=rng.random(3))
        for frame in range(20)
    ]
    rescaled = (replace(scene, scores=100 * scene.scores - 7) for scene in scenes)
    assert [scene.tracks for scene in track(scenes)] == [scene.tracks for scene in track(rescaled)]


def test_tracker_separates_cameras_named_after_the_frame_number():
    first = make_scene(1, source="0001_cam1.jpg")
    second = make_scene(2, boxes=[[100, 340, 200, 420]], source="0002_cam2.jpg")
    assert [scene.tracks for scene in track([first, second])] == [[1], [1]]
