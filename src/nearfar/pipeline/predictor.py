"""`Predictor`: the one pipeline behind predict, order, refine, eval, video and Ray.

    read -> detect -> rescore -> threshold -> order -> track -> link -> select classes

The predictor calls each stage in turn. No stage calls another, or calls back.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from nearfar.core.camera import Intrinsics, resolve_focal
from nearfar.core.errors import InputError, UsageError, capture_input_error
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene, replace_fields
from nearfar.detectors.base import AnyFrame, Detector
from nearfar.detectors.tiling import TiledDetector
from nearfar.formats.kitti_calibration import read_image_focal_length
from nearfar.formats.media.images import Frame, ImageLike, copy_image, is_encoded, read_frame
from nearfar.formats.media.sources import is_file, is_video, prefetch_map
from nearfar.formats.media.stream_urls import parse_stream_url
from nearfar.formats.media.video import TIMEOUT_S, Video, VideoFrame, read_video
from nearfar.ordering import depth_maps
from nearfar.ordering.depth_sources import DepthSource
from nearfar.ordering.orderer import Orderer, load_orderer
from nearfar.ordering.stages import BoxOrder, DepthMapOrder, DetectorOrder, OrderStage, StoredOrder
from nearfar.pipeline.class_filter import reject_unknown_classes
from nearfar.pipeline.options import PredictOptions
from nearfar.tracking.tracker import Tracker

# The context package is slow to import, and a plain prediction does not need it.
if TYPE_CHECKING:
    from nearfar.context.mask_relations import Masks
    from nearfar.context.rule_matcher import Matches
    from nearfar.context.stages import ContextStages

ContextLike: TypeAlias = "ContextStages | str | PathLike[str]"


class _State(NamedTuple):
    """One image between the threshold and the order stage."""

    candidates: Scene
    scene: Scene
    """The candidates that passed the threshold."""
    frame: Frame | None
    masks: Masks
    matches: Matches | None
    """The context's rule matches among `candidates`."""


class Predictor:
    """Detects the objects in images and orders them by depth. `nearfar.load` returns one.

    Args:
        detector: None for a predictor that only processes stored detections.
        orderer: Orders the boxes, in place of the detector's or the scene's own order.
        depth_source: Orders the boxes by a depth map instead.
        context: Rescores and links the objects.
        options: The other options of `predict`.

    Raises:
        UsageError: If the options conflict, or the context does not fit the detector's classes.

    Example:
        >>> import nearfar
        >>> isinstance(nearfar.load("street"), Predictor)
        True
    """

    threshold: float | None
    """The minimum score of a reported object. None keeps every stored detection."""
    same_depth: Tolerance | None
    """The tolerance of the order stage, given a focal length. None where a stored order is kept."""

    def __init__(
        self,
        detector: Detector | None = None,
        *,
        orderer: Orderer | None = None,
        depth_source: DepthSource | None = None,
        context: ContextStages | None = None,
        options: PredictOptions | None = None,
    ):
        self._base_detector, self.orderer, self._depth_source = detector, orderer, depth_source
        self.context, self.options = context, options or PredictOptions()
        if detector and self.options.tile_size:
            detector = TiledDetector(detector, self.options.tile_size)
        self._detector, self.threshold = detector, self.options.threshold
        if detector:
            if self.threshold is None:
                self.threshold = detector.threshold
            if context:
                context.validate_classes(detector.classes)
            reject_unknown_classes(self.options.classes or (), self.output_classes)
        self.order_stage, self.same_depth = self._build_order_stage()

    @property
    def detector(self) -> Detector:
        """The detect stage. Raises `UsageError` if the predictor has none."""
        if self._detector is None:
            raise UsageError("this predictor has no detector: create one with `nearfar.load`")
        return self._detector

    @property
    def classes(self) -> tuple[str, ...]:
        """The detector's classes."""
        return self.detector.classes

    @property
    def output_classes(self) -> tuple[str, ...]:
        """The detector's classes, and those that the context derives."""
        derived = self.context.derived_classes if self.context else ()
        return tuple(dict.fromkeys(self.classes + derived))

    def configure(self, *, context: ContextLike | None = None, **options: Any) -> Predictor:
        """Bind options for later calls.

        Args:
            context: As in `predict`.
            **options: The other options of `predict`. None leaves an option unchanged.

        Returns:
            A predictor with these options, which shares this one's models.

        Raises:
            UsageError: If an option is invalid.

        Example:
            >>> import nearfar
            >>> nearfar.load("street").configure(threshold=0.6).threshold
            0.6
        """
        changes = {name: value for name, value in options.items() if value is not None}
        if context is None and not changes:
            return self
        if changes.keys() & {"focal_px", "fov_deg"}:
            changes = {"focal_px": None, "fov_deg": None} | changes
        if isinstance(context, str | PathLike):
            from nearfar.context.stages import ContextStages

            context = ContextStages.load(context)
        return Predictor(
            self._base_detector,
            orderer=self.orderer,
            depth_source=self._depth_source,
            context=context or self.context,
            options=replace(self.options, **changes),
        )

    def predict(
        self,
        picture: ImageLike,
        *,
        focal_px: float | None = None,
        fov_deg: float | None = None,
        exif_resized: bool | None = None,
        camera_height_m: float | None = None,
        threshold: float | None = None,
        same_depth: str | Tolerance | None = None,
        classes: str | Iterable[str] | None = None,
        tile_size: int | None = None,
        context: ContextLike | None = None,
        tracker: Tracker | None = None,
    ) -> Scene:
        """Detect the objects in one image, and return them nearest first.

        Args:
            picture: A path, a file's bytes, a binary file object, a PIL image or an RGB array.
            focal_px: The focal length, which `depth_m` needs. By default it is read from EXIF or
                from KITTI's `calib` directory.
            fov_deg: The horizontal field of view, in place of `focal_px`.
            exif_resized: Use the EXIF of a resized copy too. The image must not be cropped.
            camera_height_m: The camera's height above the ground. Only an orderer can use it, so
                it replaces the detector's own order, and keeps the detector's default tolerance.
            threshold: The minimum score. By default, the model's.
            same_depth: The largest gap that counts as the same depth, such as "2.5m" or "10%".
                Meters need a focal length; without one, the default is a percentage.
            classes: The classes to report. The others still inform the order.
            tile_size: Also detect in overlapping tiles of this many image pixels, and merge.
            context: Rescores and links the objects. For many images, call `load_context` once.
            tracker: Takes the image as the next frame of its video.

        Returns:
            The ordered scene.

        Raises:
            InputError: If the image cannot be read.
            UsageError: If an option is invalid.

        Example:
            >>> import nearfar
            >>> scene = nearfar.load("street").predict("examples/street.jpg", threshold=0.5)
            >>> all(obj.score >= 0.5 for obj in scene.objects)
            True
        """
        predictor = self.configure(
            focal_px=focal_px,
            fov_deg=fov_deg,
            exif_resized=exif_resized,
            camera_height_m=camera_height_m,
            threshold=threshold,
            same_depth=same_depth,
            classes=classes,
            tile_size=tile_size,
            context=context,
        )
        return predictor.run_stages(predictor.read_image(picture), tracker)

    def predict_many(
        self, pictures: Iterable[ImageLike], *, tracker: Tracker | None = None, **options: Any
    ) -> Iterator[Scene | InputError]:
        """Process many images, faster than `predict` on each.

        Args:
            pictures: Images, each as in `predict`.
            tracker: Takes the images as consecutive frames of its video.
            **options: As in `predict`.

        Yields:
            A scene per image, in input order, or the `InputError` of an unreadable image.

        Raises:
            UsageError: If `pictures` is a single image, or an option is invalid.

        Example:
            >>> import nearfar
            >>> predictor = nearfar.load("street")
            >>> results = predictor.predict_many(["examples/street.jpg", "missing.jpg"])
            >>> [type(result).__name__ for result in results]
            ['Scene', 'InputError']
        """
        if is_encoded(pictures):
            raise UsageError("`predict_many` takes a list of images, not a single one")
        predictor = self.configure(**options)
        detector = predictor.detector

        def prepare_frame(image: ImageLike | InputError) -> Frame:
            if isinstance(image, InputError):
                raise image
            return detector.precompute_outputs(predictor.read_image(image))

        copy = partial(copy_image, exif_resized=bool(predictor.options.exif_resized))
        images = (capture_input_error(copy, image) for image in pictures)
        for frame in prefetch_map(prepare_frame, images, threads=detector.stream_count):
            yield capture_input_error(predictor.run_stages, frame, tracker)

    def predict_video(
        self,
        video: Video,
        *,
        track: bool = True,
        timeout_s: float = TIMEOUT_S,
        reconnect: bool | None = None,
        fps: float | None = None,
        frame_stride: int = 1,
        **options: Any,
    ) -> Iterator[Scene]:
        """Process the frames of a video as they are read.

        Args:
            video: A path, a stream URL, or a camera such as `camera:0`.
            track: Whether to track objects. Otherwise each frame is ordered independently.
            timeout_s: The maximum time to wait for a stream's data.
            reconnect: Whether to reopen a stream that fails or ends, as in `read_video`.
            fps: The frame rate of a video that stores no times.
            frame_stride: Process every N-th frame.
            **options: As in `predict`.

        Yields:
            A scene per frame, with `frame` and `time_s`.

        Raises:
            InputError: As in `read_video`, after the frames that can be decoded.
            UsageError: If an option is invalid.

        Example:
            >>> import nearfar
            >>> next(nearfar.load("street").predict_video("examples/street.mp4")).frame
            0
        """
        predictor, tracker = self.configure(**options), Tracker() if track else None
        decoded = read_video(
            video,
            pixels=predictor.detector.pixels,
            timeout_s=timeout_s,
            reconnect=reconnect,
            fps=fps,
            frame_stride=frame_stride,
        )
        with closing(decoded):
            frames = map(predictor.resolve_focal_length, decoded)
            for frame in predictor.prefetch_frames(frames) if is_file(video) else frames:
                yield predictor.run_stages(frame, tracker)

    def read_image(self, image: ImageLike) -> Frame:
        """Run the read stage.

        Args:
            image: As in `predict`.

        Returns:
            A frame for `run_stages`, decoded at the size that the detector needs.

        Raises:
            InputError: If the image cannot be read.
            UsageError: If `image` names a video or a stream.

        Example:
            >>> import nearfar
            >>> nearfar.load("street").read_image(np.zeros((48, 64, 3), np.uint8)).width
            64
        """
        if isinstance(image, str | PathLike) and is_video(parse_stream_url(image) or Path(image)):
            raise UsageError("`predict` takes an image: use `predict_video` for a video or stream")
        exif_resized = bool(self.options.exif_resized)
        frame = read_frame(image, pixels=self.detector.pixels, exif_resized=exif_resized)
        return self.resolve_focal_length(frame)

    def resolve_focal_length(self, frame: AnyFrame) -> AnyFrame:
        """Set a frame's focal length.

        Args:
            frame: An image or a video frame.

        Returns:
            `frame` with the focal length of the options, its own, or that of KITTI's calibration.

        Example:
            >>> frame = read_frame(np.zeros((48, 64, 3), np.uint8))
            >>> Predictor().configure(focal_px=700.0).resolve_focal_length(frame).focal_px
            700.0
        """
        size = frame.width, frame.height
        width, height = frame.first_size if isinstance(frame, VideoFrame) else size
        if focal_px := resolve_focal(self.options.focal_px, self.options.fov_deg, width):
            camera = Intrinsics(width=width, height=height, focal_px=focal_px, source="option")
            if scaled := camera.scale_to(*size):
                return replace(frame, focal_px=scaled.focal_px, focal_source=scaled.source)
            return frame
        if frame.focal_px or not frame.source:
            return frame
        focal_px = read_image_focal_length(Path(frame.source), size)
        return replace(frame, focal_px=focal_px, focal_source="calibration") if focal_px else frame

    def prefetch_frames(self, frames: Iterable[AnyFrame]) -> Iterator[AnyFrame]:
        """Run the network on several frames in parallel.

        Args:
            frames: Up to `2 * stream_count` are buffered, which would add latency to a live stream.

        Yields:
            `frames` in order, with their network outputs cached.

        Raises:
            InputError: If a frame cannot be read.

        Example:
            >>> import nearfar
            >>> predictor = nearfar.load("street")
            >>> len(list(predictor.prefetch_frames([predictor.read_image("examples/street.jpg")])))
            1
        """
        detector = self.detector
        threads = detector.stream_count
        for frame in prefetch_map(detector.precompute_outputs, frames, threads=threads):
            if isinstance(frame, InputError):
                raise frame
            yield frame

    def run_stages(
        self, item: Frame | Scene, tracker: Tracker | None = None, masks: Masks | None = None
    ) -> Scene:
        """Run every stage after the read stage.

        Args:
            item: A frame from `read_image`, or stored detections, which skip the detect stage.
            tracker: Takes `item` as the next frame of its video.
            masks: Stuff masks, in place of those of the context's own source.

        Returns:
            The final scene.

        Raises:
            InputError: If a stage rejects `item`.

        Example:
            >>> scene = Scene.of([[0, 0, 9, 9]] * 2, ["car"] * 2, [0.2, 0.9], width=64, height=48)
            >>> Predictor().configure(threshold=0.5).run_stages(scene).scores.tolist()
            [0.9]
        """
        state = self._run_until_order(item, masks)
        ordered = self.order_stage.order_scene(state.scene, state.frame)
        return self._run_after_order(ordered, state, tracker)

    def run_with_candidates(self, item: Frame | Scene) -> tuple[Scene, Scene]:
        """Run the stages, and also keep the candidates below the threshold, which AP needs.

        Args:
            item: As in `run_stages`.

        Returns:
            The rescored candidates, with the objects that the context derives from them at any
            score, and the scene of `run_stages`.

        Raises:
            InputError: If a stage rejects `item`.

        Example:
            >>> scene = Scene.of([[0, 0, 9, 9]] * 2, ["car"] * 2, [0.2, 0.9], width=64, height=48)
            >>> list(map(len, Predictor().configure(threshold=0.5).run_with_candidates(scene)))
            [2, 1]
        """
        state = self._run_until_order(item, None)

        def run_from_order(scene: Scene) -> Scene:
            return self._run_after_order(self.order_stage.order_scene(scene, state.frame), state)

        derives_objects = self.context and self.context.derived_classes
        candidates = run_from_order(state.candidates) if derives_objects else state.candidates
        return candidates, run_from_order(state.scene)

    def run_on_scenes(
        self, scenes: Iterable[Scene | InputError], *, track: bool = False, batch_size: int = 1
    ) -> Iterator[Scene | InputError]:
        """Apply `run_stages` to a stream of stored detections.

        Args:
            scenes: An `InputError` among them is passed through.
            track: Whether to track the scenes that are video frames.
            batch_size: The number of scenes that the order stage takes at a time.

        Yields:
            Each final scene in input order, or its `InputError`.

        Example:
            >>> scene = Scene.of([[0, 0, 9, 9]] * 2, ["car"] * 2, [0.2, 0.9], width=64, height=48)
            >>> list(Predictor().configure(threshold=0.5).run_on_scenes([scene]))
            [<Scene None, 64×48: ['car']>]
        """
        stream, tracker = iter(scenes), Tracker() if track else None
        while batch := list(islice(stream, batch_size)):
            states = [capture_input_error(self._run_until_order, item, None) for item in batch]
            valid = [state.scene for state in states if isinstance(state, _State)]
            ordered: Iterator[Scene | InputError]
            try:
                ordered = iter(list(self.order_stage.order_scenes(valid)))
            except MemoryError:  # Ordered separately, only the oversized scene fails.
                order_scene = self.order_stage.order_scene
                ordered = (capture_input_error(order_scene, scene, None) for scene in valid)
            for state in states:
                if isinstance(state, InputError):
                    yield state
                    continue
                default_tracker = None if state.scene.frame is None else tracker
                yield capture_input_error(
                    self._run_after_order, next(ordered), state, default_tracker
                )

    def _run_until_order(self, item: Frame | Scene, masks: Masks | None) -> _State:
        """The detect, rescore and threshold stages."""
        if isinstance(item, Scene):
            frame, candidates = None, self._resolve_stored_focal_length(item)
        else:
            frame, candidates = item, self.detector.detect(item)
            candidates = replace_fields(
                candidates,
                class_names=tuple(self.detector.classes),
                focal_px=item.focal_px,
                focal_source=item.focal_source,
            )
        if isinstance(frame, VideoFrame):
            candidates = replace_fields(
                candidates, frame=frame.index, time_s=frame.time_s, cut=frame.cut
            )
        matches = None
        if self.context:
            masks = self.context.get_masks(candidates, frame) if masks is None else masks
            candidates, matches = self.context.rescore_scene(candidates, masks)
        scene = candidates if self.threshold is None else candidates.above(self.threshold)
        if self.context and self.threshold is not None:
            dropped = self.context.find_dropped_objects(candidates, self.threshold)
            scene = replace_fields(scene, dropped=dropped)
        return _State(candidates, scene, frame, masks or {}, matches)

    def _run_after_order(
        self, scene: Scene, state: _State, tracker: Tracker | None = None
    ) -> Scene:
        """The track, link and class selection stages."""
        if tracker:
            scene = tracker.update(scene)
        if state.frame:
            # Assigned after tracking and before linking, so that ids follow the smoothed order.
            scene = replace_fields(scene, ids=np.arange(len(scene)).astype(object))
        if self.context:
            matches = state.matches if scene is state.candidates else None
            scene = self.context.linker.link_objects(scene, state.masks, matches)
        return scene.select_classes(self.options.classes) if self.options.classes else scene

    def _resolve_stored_focal_length(self, scene: Scene) -> Scene:
        if focal_px := resolve_focal(self.options.focal_px, self.options.fov_deg, scene.width):
            return replace_fields(
                scene, focal_px=focal_px, focal_source="option", omits_focal_source=False
            )
        source = (scene.focal_source or "scene") if scene.focal_px else None
        if source == scene.focal_source and not scene.omits_focal_source:
            return scene
        return replace_fields(scene, focal_source=source, omits_focal_source=False)

    def _build_order_stage(self) -> tuple[OrderStage, Tolerance | None]:
        options = self.options
        native = self._detector.same_depth if self._detector else None
        uses_orderer = self.orderer or options.camera_height_m is not None or options.sizes
        if not (uses_orderer or self._depth_source):
            if native:
                tolerance = native.resolve_override(options.same_depth)
                return DetectorOrder(native, options.same_depth), tolerance
            if not self._detector:
                return StoredOrder(bool(self.context and self.context.linker.needs_order)), None
        orderer = self.orderer or load_orderer()
        by_boxes = BoxOrder(orderer, None, options.camera_height_m, options.sizes)
        if self._depth_source:
            tolerance = depth_maps.SAME_DEPTH.resolve_override(options.same_depth)
            return DepthMapOrder(self._depth_source, by_boxes, tolerance), tolerance
        # Passing `camera_height_m` to a model with its own order must not change its tolerance.
        default = native if native and native.unit and orderer.is_metric else None
        tolerance = (default or orderer.same_depth).resolve_override(options.same_depth)
        return replace(by_boxes, same_depth=options.same_depth, default=default), tolerance
