"""The Python entry points for another detector's output: `order` and `Context.refine`."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from nearfar.context.mask_relations import Masks
from nearfar.context.stages import ContextStages
from nearfar.core.errors import UsageError
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.formats.detections.instance_masks import extract_masks
from nearfar.formats.detections.interop import ClassNames, to_scene
from nearfar.formats.media.depth import DepthReader
from nearfar.ordering.depth_sources import DepthSource
from nearfar.ordering.orderer import Orderer, load_orderer
from nearfar.pipeline.class_filter import reject_misspelled_classes, reject_unknown_classes
from nearfar.pipeline.options import PredictOptions
from nearfar.pipeline.predictor import Predictor


def order(
    detections: Any,
    labels: Any = None,
    *,
    scores: ArrayLike | None = None,
    class_names: ClassNames | None = None,
    image_size: tuple[int, int] | None = None,
    focal_px: float | None = None,
    fov_deg: float | None = None,
    camera_height_m: float | None = None,
    sizes: Mapping[str, float] | None = None,
    same_depth: str | Tolerance | None = None,
    classes: str | Iterable[str] | None = None,
    orderer: str | Path | Orderer | None = None,
    depth_map: ArrayLike | str | PathLike[str] | None = None,
    depth_kind: str | None = None,
    depth_scale: float | None = None,
    depth_method: str | None = None,
) -> Scene:
    """Order one image's detections by depth.

    Args:
        detections: A `Scene` or its dict, supervision's `Detections`, an Ultralytics result, the
            output of torchvision or transformers, or rows of x1, y1, x2, y2.
        labels: The class of each row.
        scores: The score of each row.
        class_names: The name of each class id, as a list or a dict.
        image_size: (width, height), if `detections` does not include it.
        focal_px: The focal length, which `depth_m` needs.
        fov_deg: The horizontal field of view, in place of `focal_px`.
        camera_height_m: The camera's height above the ground, which makes `depth_m` more accurate.
        sizes: Real heights in meters by label, which do the same.
        same_depth: The largest gap that counts as the same depth, such as "2.5m" or "10%".
            Meters need a focal length or a metric `depth_map`.
        classes: The classes to report. The others still inform the order.
        orderer: A trained orderer, in place of the bundled one.
        depth_map: An array or a path. It is used instead of perspective, under each object's
            mask if `detections` has masks.
        depth_kind: Whether `depth_map` holds "metres" or "inverse" depth.
        depth_scale: The stored value of one meter.
        depth_method: How a box is measured in the map: "robust" or "central-mean".

    Returns:
        The objects, nearest first. Unless the detections have ids, an id is an index into them.

    Raises:
        InputError: If the detections or the depth map are invalid.
        UsageError: If an option is invalid.

    Example:
        >>> boxes = [[600, 180, 660, 225], [200, 170, 420, 320]]
        >>> order(boxes, ["car", "car"], image_size=(1242, 375)).relation(1, 0).relation
        'in_front_of'
    """
    scene = to_scene(
        detections, labels, scores=scores, class_names=class_names, image_size=image_size
    )
    depth_source = None
    if depth_map is not None:
        values = DepthReader(depth_kind, depth_scale).read_map(depth_map)
        masks = extract_masks(detections, scene)
        depth_source = DepthSource(lambda scene, frame: values, depth_method, masks)
    elif depth_kind or depth_scale or depth_method:
        raise UsageError("`depth_kind`, `depth_scale` and `depth_method` need a `depth_map`")
    options = PredictOptions(
        focal_px=focal_px,
        fov_deg=fov_deg,
        camera_height_m=camera_height_m,
        sizes=sizes,
        same_depth=same_depth,
        classes=classes,
    )
    _validate_classes(options, scene, class_names)
    if not isinstance(orderer, Orderer):
        orderer = load_orderer(orderer or "orderer")
    return Predictor(orderer=orderer, depth_source=depth_source, options=options).run_stages(scene)


class Context(ContextStages):
    """Rescores and links the objects of any detector. It is thread-safe.

    Example:
        >>> isinstance(load_context("storefront"), Context)
        True
    """

    def refine(
        self,
        scene: Any,
        *,
        threshold: float | None = None,
        classes: str | Iterable[str] | None = None,
        stuff: Masks | None = None,
        image_size: tuple[int, int] | None = None,
        class_names: ClassNames | None = None,
    ) -> Scene:
        """Rescore and link one image's detections.

        Args:
            scene: Any detections that `nearfar.order` takes. Include low-confidence candidates.
            threshold: The minimum score after rescoring. By default every object is kept.
            classes: The classes to report. The others still inform the scores and the links.
            stuff: A boolean mask for each stuff class, at any resolution.
            image_size: As in `nearfar.order`.
            class_names: As in `nearfar.order`.

        Returns:
            The scene with new scores, `detector_score`, `reasons` and `links`.

        Raises:
            InputError: If the detections are invalid, or too many.
            UsageError: If an option is invalid.

        Example:
            >>> boxes = [[100, 50, 200, 300], [180, 170, 190, 185]]
            >>> scene = Scene.of(boxes, ["door", "knob"], [1.0, 0.2], width=640, height=480)
            >>> scene = load_context("storefront").refine(scene)
            >>> scene.scores.tolist(), scene.links[0][:3]
            ([1.0, 0.5], ('knob within door', 1, 0))
        """
        options = PredictOptions(threshold=threshold, classes=classes)
        if not isinstance(scene, Scene) or image_size is not None or class_names is not None:
            scene = to_scene(scene, image_size=image_size, class_names=class_names)
        _validate_classes(options, scene, class_names, self.derived_classes)
        return Predictor(context=self, options=options).run_stages(scene, masks=stuff)


def load_context(
    name: str | PathLike[str] | Mapping[str, Any] | Context,
    *,
    stuff: str | Path | None = None,
    images: Path | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Context:
    """Load a context, for `Context.refine` and for the `context` option of `predict`.

    Args:
        name: A directory that `nearfar context fit` wrote, a YAML config, a preset, or a dict
            with the keys of a config.
        stuff: The source of masks: a directory of label images, a COCO file, or the hub id of a
            segmentation model.
        images: The directory in which a segmentation model finds the images of stored scenes.
        device: Where a segmentation model runs.
        threads: Its number of CPU threads.

    Returns:
        The context.

    Raises:
        UsageError: If the context cannot be found, or is invalid.

    Example:
        >>> len(load_context("storefront").config.rules) > 0
        True
    """
    if isinstance(name, Context):
        return name
    return Context.load(name, stuff=stuff, images=images, device=device, threads=threads)


def _validate_classes(
    options: PredictOptions,
    scene: Scene,
    class_names: ClassNames | None,
    derived: Iterable[str] = (),
) -> None:
    if not options.classes:
        return
    labels = {*scene.labels, *derived}
    if class_names is None:
        reject_misspelled_classes(options.classes, labels)
    else:
        names = class_names.values() if isinstance(class_names, Mapping) else class_names
        reject_unknown_classes(options.classes, labels.union(map(str, names)))
