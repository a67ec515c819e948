"""`nearfar.Tracker` and `nearfar.track`: track ids and temporal smoothing of ordered scenes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from nearfar.core.errors import InputError, UsageError
from nearfar.core.scene import Scene, to_object_array
from nearfar.tracking.association import MAX_OBJECTS, BoxTracker, TimeStep
from nearfar.tracking.frame_files import FrameFile, parse_frame_file
from nearfar.tracking.track_state import TrackState, TrackUpdate

MAX_VIDEOS = 1024
# For frames without times. A rate that is too low only smooths less; a higher one would lag.
_DEFAULT_FPS = 10
# Keeps the filters' variances finite.
_MAX_TIME_STEP_S = 1e9


class Tracker:
    """Tracks the objects of videos, and smooths their depths, ranks and relations.

    Each `source` is a video with its own track ids, and their frames may be interleaved. Image
    files whose names differ only by a frame number are one video.

    Example:
        >>> from nearfar import order
        >>> tracker = Tracker()
        >>> for left in (600, 602):
        ...     scene = order([[left, 180, left + 60, 225]], ["car"], image_size=(1242, 375))
        ...     tracker.update(scene).tracks
        [1]
        [1]
    """

    latest: Scene | None
    """The last input of `update`."""

    def __init__(self) -> None:
        # By latest source, and least recently updated first.
        self._videos: dict[str | None, _VideoTracker] = {}
        self.latest = None

    def update(self, scene: Scene, time_s: float | None = None) -> Scene:
        """Process the next frame.

        Args:
            scene: An ordered scene. If the scenes have their own `track` ids, those are kept.
            time_s: The frame's timestamp. By default, `scene.time_s`.

        Returns:
            The same objects, ordered by their smoothed depths, with `track` and
            `closing_speed_mps`. The speed needs `depth_m` and a timestamp.

        Raises:
            InputError: If the scene has too many objects, or an invalid timestamp or distance.
            UsageError: If the scene is not ordered.

        Example:
            >>> from nearfar import order
            >>> scene = order([[600, 180, 660, 225]], ["car"], image_size=(1242, 375))
            >>> scene = Tracker().update(scene, time_s=0.5)
            >>> scene.time_s, scene.tracks, scene.closing_speeds_mps
            (0.5, [1], [None])
        """
        if not isinstance(scene, Scene) or scene.order is None:
            raise UsageError("a tracker takes ordered scenes, such as `nearfar.order` returns")
        if time_s is not None:
            scene = replace(scene, time_s=float(time_s))
        _validate_scene(scene)
        file = parse_frame_file(scene.source)
        video = self._pop_video(scene, file) or _VideoTracker()
        video.latest_file = file
        self._videos[scene.source], self.latest = video, scene
        if len(self._videos) > MAX_VIDEOS:
            del self._videos[next(iter(self._videos))]
        return video.update(scene)

    def _pop_video(self, scene: Scene, file: FrameFile | None) -> "_VideoTracker | None":
        """Remove and return the video that `scene` continues, if there is one."""
        videos = self._videos
        if scene.frame is None and videos and (file or scene.source is None):
            return videos.popitem()[1]
        if video := videos.pop(scene.source, None):
            return video if video.precedes_frame(scene.frame) else None
        distances = {
            source: distance
            for source, video in reversed(videos.items())
            if file and (distance := file.count_changed_numbers(video.latest_file))
            if video.precedes_frame(scene.frame)
        }
        return videos.pop(min(distances, key=distances.__getitem__)) if distances else None


class SingleVideoTracker(Tracker):
    """Takes every scene as the next frame of one video, whatever its `source`."""

    def _pop_video(self, scene: Scene, file: FrameFile | None) -> "_VideoTracker | None":
        if not self._videos:
            return None
        video = self._videos.popitem()[1]
        return video if video.precedes_frame(scene.frame) else None


class _VideoTracker:
    """The state of one video."""

    def __init__(self) -> None:
        self.latest_file: FrameFile | None = None
        self._box_tracker, self._state = BoxTracker(count(1)), TrackState()
        self._has_external_ids = False
        self._previous: Scene | None = None
        self._frame_stride = math.inf

    def precedes_frame(self, frame: int | None) -> bool:
        previous_frame = self._previous.frame if self._previous is not None else None
        return previous_frame is None or frame is None or previous_frame < frame

    def update(self, scene: Scene) -> Scene:
        step, tracks = self._compute_time_step(scene), scene.tracks
        self._previous = scene
        external_ids = to_object_array(value if _is_confirmed(value) else None for value in tracks)
        self._has_external_ids |= any(value is not None for value in tracks)
        association = self._box_tracker.update(scene, external_ids, step)
        if association.is_cut:
            self._state = TrackState()
        update = self._state.update(scene, association, step.elapsed_s if step else 0)
        return _apply_update(scene, update, tracks if self._has_external_ids else association.ids)

    def _compute_time_step(self, scene: Scene) -> TimeStep | None:
        """Return the time since the previous frame, or None if `scene` starts a new shot."""
        previous = self._previous
        if previous is None or scene.cut or _get_camera(previous) != _get_camera(scene):
            return None
        stride = 1
        if previous.frame is not None and scene.frame is not None:
            stride = scene.frame - previous.frame
        elapsed_s = stride / _DEFAULT_FPS
        if previous.time_s is not None and scene.time_s is not None:
            elapsed_s = scene.time_s - previous.time_s
        interval_count, self._frame_stride = max(stride / self._frame_stride, 1), stride
        return TimeStep(elapsed_s, interval_count) if 0 <= elapsed_s <= _MAX_TIME_STEP_S else None


def track(scenes: Iterable[Scene]) -> Iterator[Scene]:
    """Apply a new `Tracker` lazily to the frames of one or more videos.

    Args:
        scenes: Ordered scenes, with each video's in frame order.

    Returns:
        An iterator over the results of `Tracker.update`.

    Raises:
        InputError: During iteration, as in `Tracker.update`.
        UsageError: During iteration, if a scene is not ordered.

    Example:
        >>> from nearfar import order
        >>> scene = order([[600, 180, 660, 225]], ["car"], image_size=(1242, 375))
        >>> [tracked.tracks for tracked in track([scene, scene])]
        [[1], [1]]
    """
    return map(Tracker().update, scenes)


def _validate_scene(scene: Scene) -> None:
    assert scene.order is not None and scene.same_depth is not None
    location = scene.source or "the scene"
    if scene.frame is not None:
        location += f", frame {scene.frame}"
    if len(scene) > MAX_OBJECTS:
        raise InputError(
            f"{location} has {len(scene):,} objects, and up to {MAX_OBJECTS:,} are tracked: "
            "raise `threshold` or pass `track=False`"
        )
    # A reader leaves a `time_s` that is not a number in the extras.
    is_unparsed = scene.time_s is None and scene.extras.get("time_s") is not None
    if is_unparsed or not math.isfinite(scene.time_s or 0):
        raise InputError(f"{location}: time_s must be a number of seconds")
    if scene.same_depth.unit and (scene.order <= 0).any():
        raise InputError(f"{location}: to be tracked, each distance must be positive")


def _is_confirmed(track: Any) -> bool:
    """Trackers assign -1 to an object that they have not confirmed."""
    return isinstance(track, str) or (isinstance(track, int | float) and track >= 0)


def _get_camera(scene: Scene) -> tuple[Any, ...]:
    return scene.width, scene.height, scene.same_depth, scene.focal_px is None


def _apply_update(scene: Scene, update: TrackUpdate, track_ids: list[Any]) -> Scene:
    assert scene.order is not None and scene.same_depth is not None
    depth_m, speeds = scene.depth_m, np.full(len(scene), np.nan)
    if depth_m is not None and scene.same_depth.unit:
        meters_per_unit = depth_m / scene.order
        depth_m = (update.order * meters_per_unit).round(6)
        if scene.time_s is not None:
            speeds = 0 - (update.rates * meters_per_unit).round(2)
    order_std = None if scene.order_std is None else update.order_std.round(4)
    tracked = replace(scene, track=to_object_array(track_ids), closing_speed_mps=speeds)
    return tracked.ordered(update.order, scene.same_depth, order_std=order_std, depth_m=depth_m)
