"""`Scene`: the objects of one image, as columns. Every pipeline stage takes and returns one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearfar.core import notebook, relations
from nearfar.core.boxes import FloatArray, as_boxes, box_centers
from nearfar.core.camera import FocalSource
from nearfar.core.context_results import DroppedObject, Link
from nearfar.core.errors import UsageError
from nearfar.core.relations import Relation, Tolerance, Triplet

OPTIONAL_FIELDS = ("parts", "detector_score", "reasons", "track", "closing_speed_mps")
"""Columns that a context or a tracker adds. Each is a JSON key only in a scene that has it."""
_COLUMNS = (
    *("boxes", "labels", "ids", "scores", "order", "order_std", "depth_m", "object_extras"),
    *OPTIONAL_FIELDS,
)
_RELATION_NAMES = np.array([relation.name for relation in Relation], dtype=object)
ObjectArray = NDArray[np.object_]
AnyScene = TypeVar("AnyScene", bound="Scene")


class SceneObject(NamedTuple):
    """One row of a scene, with the names of its JSON keys. An unknown value is None.

    Example:
        >>> obj = Scene.of([[0, 0, 9, 9]], ["car"], width=64, height=48).objects[0]
        >>> obj.label, obj.box, obj.depth_m
        ('car', [0.0, 0.0, 9.0, 9.0], None)
    """

    id: int | str
    """The object's identifier, unique within its scene."""
    label: str
    """The class name."""
    score: float | None
    """The detection score, after any rescoring."""
    box: list[float]
    """x1, y1, x2, y2 in pixels."""
    order: float | None
    """Smaller is nearer. Proportional to distance, unless the scene's `same_depth` has no unit."""
    order_std: float | None
    """The standard deviation of `order`, in its units, relative to the other objects."""
    rank: int | None
    """The position in depth order, from 1 for the nearest object."""
    layer: int | None
    """The depth layer, from 1. Objects in one layer are at the same depth."""
    depth_m: float | None
    """Meters along the optical axis."""
    lateral_m: float | None
    """Meters from the optical axis to the center of the box, positive to the right."""
    parts: list[int | str] | None = None
    """For an object that a context derived, the ids of its parts."""
    detector_score: float | None = None
    """The score before any context changed it."""
    reasons: list[str] | None = None
    """Why a context changed the score; empty if it did not."""
    track: int | str | None = None
    """An id that persists from frame to frame, unlike `id`, and is never reused."""
    closing_speed_mps: float | None = None
    """The rate at which `depth_m` decreases, in meters per second. None without `depth_m` or
    timestamps, and in a track's first 0.25 s."""


REQUIRED_FIELDS = SceneObject._fields[: -len(OPTIONAL_FIELDS)]
"""The JSON keys that every object has."""


def to_object_array(values: Iterable[Any]) -> ObjectArray:
    """Return a one-dimensional column of `values`, even if they are lists of equal length."""
    return np.fromiter(values, dtype=object)


@dataclass(frozen=True, kw_only=True, eq=False)
class Scene:
    """The objects of one image. Columns are read-only arrays with one row per object.

    A scene with `order` is ordered: its rows are sorted nearest first. `ordered` creates one.

    Example:
        >>> scene = Scene.of([[0, 0, 9, 9], [5, 5, 30, 30]], ["car", "person"], width=64, height=48)
        >>> scene = scene.ordered([20.0, 8.0], Tolerance.parse("2.5m"))
        >>> [(obj.rank, obj.label) for obj in scene.objects]
        [(1, 'person'), (2, 'car')]
        >>> scene.relation(0, 1).relation
        'behind'
    """

    width: int
    """The image width in pixels."""
    height: int
    """The image height in pixels."""
    source: str | None = None
    """The path or name of the image or video."""
    frame: int | None = None
    """The frame number: from 0 in a decoded video, and as stored in MOT or YOLO results."""
    time_s: float | None = None
    """Seconds since the video's first frame; null if it stores no times and `fps` is not given."""
    cut: bool = False
    """Whether the frame starts a new shot. JSON has the key only if it does."""
    focal_px: float | None = None
    """The focal length in pixels."""
    focal_source: FocalSource | None = None
    """Where `focal_px` came from: `option`, `camera`, `exif`, `calibration` (KITTI's), or `scene`
    for a stored scene or a dataset that names no source."""
    omits_focal_source: bool = False
    """Whether the scene was read from JSON without `focal_source`, and is written back so."""
    same_depth: Tolerance | None = None
    """The largest gap in `order` that counts as the same depth. None if the scene is unordered."""
    links: tuple[Link, ...] | None = None
    """The matches of a context's rules. None without a context."""
    dropped: tuple[DroppedObject, ...] | None = None
    """The objects that a context moved below the threshold."""
    class_names: tuple[str, ...] = ()
    """The detector's classes, by class id, where they are known. JSON does not have them."""
    stored_relations: tuple[Triplet, ...] = ()
    """The relations that a predictions file lists, which evaluation scores in place of `order`."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Unknown keys of the scene's JSON. `extras["links"]` also holds `links`, as dicts."""

    boxes: FloatArray
    """(N, 4) x1, y1, x2, y2 in pixels."""
    labels: ObjectArray
    """The class names."""
    ids: ObjectArray
    """The object ids: integers or strings, unique within the scene."""
    scores: FloatArray
    """The detection scores; NaN for an object without a score."""
    order: FloatArray | None = None
    """Smaller is nearer. Proportional to distance, unless `same_depth` has no unit."""
    order_std: FloatArray | None = None
    """The standard deviation of `order`, in its units, relative to the other objects."""
    depth_m: FloatArray | None = None
    """Meters along the optical axis; NaN where unknown."""
    parts: ObjectArray | None = None
    """For a derived object, the ids of its parts; otherwise None."""
    detector_score: FloatArray | None = None
    """The score before any context changed it."""
    reasons: ObjectArray | None = None
    """A list of strings per object: why a context changed its score."""
    # NaN omits the tracking keys from the object's JSON, as for a derived object.
    track: ObjectArray | None = None
    """An id that persists across frames; None if the tracker assigned none, NaN if untracked."""
    closing_speed_mps: FloatArray | None = None
    """The rate at which `depth_m` decreases; NaN where unknown."""
    object_extras: ObjectArray | None = None
    """A dict per object: the unknown keys of its JSON."""

    def __post_init__(self) -> None:
        columns = self.get_columns()
        self._validate_lengths(columns)
        for column in columns.values():
            column.flags.writeable = False
        if self.links is not None:
            # Entries that are not links are another tool's, and are kept like any unknown key.
            stored = self.extras.get("links")
            entries = stored if isinstance(stored, list) else []
            entries = [entry for entry in entries if Link.from_dict(entry) is None]
            entries += [link.to_dict() for link in self.links]
            object.__setattr__(self, "extras", {**self.extras, "links": entries})

    @classmethod
    def of(
        cls,
        boxes: ArrayLike,
        labels: ArrayLike,
        scores: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        **fields: Any,
    ) -> Self:
        """Create a scene from copies of lists or arrays.

        Args:
            boxes: (N, 4) x1, y1, x2, y2 in pixels.
            labels: N class names.
            scores: N scores. By default, unknown.
            ids: N unique ids. By default, the row indices.
            **fields: `width`, `height` and any other field of `Scene`.

        Returns:
            The scene, with its rows in the input order.

        Raises:
            UsageError: If the lengths differ, or an id is repeated.

        Example:
            >>> Scene.of([[0, 0, 9, 9]], ["car"], width=64, height=48)
            <Scene None, 64×48: ['car']>
        """
        rows = as_boxes(boxes).copy()
        id_column = np.array(range(len(rows)) if ids is None else ids, dtype=object)
        if ids is not None and len(set(id_column)) < len(id_column):
            raise UsageError("ids must be unique, but two objects have the same id")
        return cls(
            boxes=rows,
            labels=np.array(labels, dtype=object),
            scores=np.full(len(rows), np.nan) if scores is None else np.array(scores, dtype=float),
            ids=id_column,
            **fields,
        )

    def __len__(self) -> int:
        return len(self.boxes)

    def __repr__(self) -> str:
        return f"<Scene {self.source!r}, {self.width}×{self.height}: {self.labels.tolist()}>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return notebook.scene_renderer(self)

    def get_columns(self) -> dict[str, Any]:
        """Return the per-object columns that the scene has.

        Returns:
            The read-only arrays, by field name.

        Example:
            >>> list(Scene.of([], [], width=64, height=48).get_columns())
            ['boxes', 'labels', 'ids', 'scores']
        """
        return {name: column for name in _COLUMNS if (column := getattr(self, name)) is not None}

    def select(self, rows: NDArray[Any] | slice) -> Self:
        """Select objects by row.

        Args:
            rows: Indices, a boolean mask or a slice.

        Returns:
            A scene of those objects, with their ids. An ordered scene stays sorted nearest first.

        Raises:
            IndexError: If an index is out of range, or a mask has the wrong length.

        Example:
            >>> scene = Scene.of([[0, 0, 9, 9]] * 2, ["car", "bus"], width=64, height=48)
            >>> scene.select(scene.labels == "bus").ids.tolist()
            [1]
        """
        if self.order is not None:
            rows = np.sort(np.arange(len(self))[rows])
        return replace_fields(
            self, **{name: column[rows] for name, column in self.get_columns().items()}
        )

    def above(self, threshold: float) -> Self:
        """Filter the objects by score.

        Args:
            threshold: The minimum score. Objects without a score are kept.

        Returns:
            A scene of the remaining objects, and the links among them.

        Example:
            >>> scene = Scene.of([[0, 0, 9, 9]] * 2, ["car"] * 2, [0.2, 0.9], width=64, height=48)
            >>> scene.above(0.5).ids.tolist()
            [1]
        """
        return self._remove_objects(self.scores < threshold)

    def select_classes(self, classes: Iterable[str]) -> Self:
        """Filter the objects by class.

        Args:
            classes: The labels to keep.

        Returns:
            A scene of the remaining objects, and the links among them.

        Example:
            >>> scene = Scene.of([[0, 0, 9, 9]] * 2, ["car", "bus"], width=64, height=48)
            >>> scene.select_classes(["bus"]).ids.tolist()
            [1]
        """
        names = set(classes)
        is_other = np.array([label not in names for label in self.labels], dtype=bool)
        dropped = self.dropped and tuple(obj for obj in self.dropped if obj.label in names)
        return replace(self._remove_objects(is_other), dropped=dropped)

    def ordered(
        self,
        order: ArrayLike,
        same_depth: Tolerance,
        *,
        order_std: ArrayLike | None = None,
        depth_m: ArrayLike | None = None,
    ) -> Self:
        """Order the scene by one value per row.

        Args:
            order: The ordering values; smaller is nearer.
            same_depth: The largest gap in `order` that counts as the same depth.
            order_std: The standard deviations of `order`.
            depth_m: The distances in meters.

        Returns:
            The scene with these columns, sorted nearest first.

        Raises:
            UsageError: If a length differs from the scene's, or `order` has an invalid value.

        Example:
            >>> scene = Scene.of([[0, 0, 9, 9]] * 2, ["car", "bus"], width=64, height=48)
            >>> scene.ordered([20.0, 8.0], Tolerance(2.5, "m")).labels.tolist()
            ['bus', 'car']
        """
        values = np.asarray(order, dtype=float)
        columns = self.get_columns() | {
            "order": values,
            "order_std": None if order_std is None else np.asarray(order_std, dtype=float),
            "depth_m": None if depth_m is None else np.asarray(depth_m, dtype=float),
        }
        self._validate_lengths(columns)
        if not (values > (0 if same_depth.unit == "%" else -np.inf)).all():
            raise UsageError("the values of order must be numbers, and positive for a ratio")
        # Ties go to the lower box, so that the result does not depend on the input order.
        left, top, right, bottom = self.boxes.T
        rows = np.lexsort((self.labels.astype(str), right, top, left, -bottom, values))
        sorted_columns: dict[str, Any] = {
            name: None if column is None else column[rows] for name, column in columns.items()
        }
        return replace_fields(self, same_depth=same_depth, **sorted_columns)

    @property
    def ranks(self) -> NDArray[np.int64] | None:
        """Each object's `rank`, from 1 for the nearest. None if the scene is unordered."""
        return None if self.order is None else np.arange(1, len(self) + 1)

    @property
    def layers(self) -> NDArray[np.int64] | None:
        """Each object's `layer`, from 1, shared by objects at the same depth. None if unordered."""
        return None if self.order is None else relations.assign_layers(*self._require_order())

    @property
    def lateral_m(self) -> FloatArray | None:
        """Meters from the optical axis to the center of each box, positive to the right."""
        if self.depth_m is None or self.focal_px is None:
            return None
        offset_px = box_centers(self.boxes)[:, 0] - self.width / 2
        return (offset_px * self.depth_m / self.focal_px).round(3)

    @property
    def tracks(self) -> list[Any]:
        """Each object's `track`, or None."""
        return self._to_list(self.track)

    @property
    def closing_speeds_mps(self) -> list[float | None]:
        """Each object's `closing_speed_mps`, or None."""
        return self._to_list(self.closing_speed_mps)

    @property
    def objects(self) -> list[SceneObject]:
        """The objects, nearest first if the scene is ordered."""
        return list(map(SceneObject, *self._list_fields(OPTIONAL_FIELDS)))

    @property
    def relations(self) -> list[Triplet]:
        """Each unordered pair once, with the nearer object as the subject."""
        return self._build_triplets(*np.triu_indices(len(self), 1))

    def relation(self, subject: int | str, other: int | str) -> Triplet:
        """Return the depth relation of one object to another.

        Args:
            subject: The id of the subject.
            other: The id of the object.

        Returns:
            The triplet, in the requested direction.

        Raises:
            UsageError: If an id is unknown, or the scene is not ordered.

        Example:
            >>> scene = Scene.of([[0, 0, 9, 9]] * 2, ["car", "bus"], width=64, height=48)
            >>> scene = scene.ordered([20.0, 8.0], Tolerance(2.5, "m"))
            >>> scene.relation(0, 1)
            Triplet(subject=0, object=1, relation='behind', confidence=0.72)
        """
        ids = self.ids.tolist()
        for object_id in (subject, other):
            if object_id not in ids:
                raise UsageError(f"the scene has no object with id {object_id!r}")
        return self._build_triplets(np.array([ids.index(subject)]), np.array([ids.index(other)]))[0]

    def relate_pairs(
        self, subjects: NDArray[np.intp], others: NDArray[np.intp]
    ) -> tuple[NDArray[np.int8], FloatArray]:
        """Compute the depth relations of many pairs.

        Args:
            subjects: (P,) row indices of the subjects.
            others: (P,) row indices of the objects.

        Returns:
            (P,) `Relation` values, and (P,) confidences.

        Raises:
            UsageError: If the scene is not ordered.

        Example:
            >>> scene = Scene.of([[0, 0, 9, 9]] * 2, ["car", "bus"], width=64, height=48)
            >>> scene = scene.ordered([20.0, 8.0], Tolerance(2.5, "m"))
            >>> scene.relate_pairs(np.array([0, 1]), np.array([1, 0]))[0].tolist()
            [-1, 1]
        """
        order, tolerance = self._require_order()
        return (
            relations.compute_relations(order[subjects], order[others], tolerance),
            relations.compute_confidence(order, self.order_std, subjects, others, tolerance),
        )

    def to_dict(self, *, relations: bool = True) -> dict[str, Any]:
        """Convert the scene to JSON-serializable data.

        Args:
            relations: Whether to list every pair. An unordered scene never has `relations`.

        Returns:
            The scene's keys, with one dict per object under `objects`.

        Example:
            >>> scene = Scene.of([[0, 0, 9, 9]], ["car"], width=64, height=48)
            >>> scene.to_dict()["objects"][0]["box"]
            [0.0, 0.0, 9.0, 9.0]
        """
        data: dict[str, Any] = {
            "source": self.source,
            "frame": self.frame,
            "width": self.width,
            "height": self.height,
            "focal_px": self.focal_px,
            **({} if self.omits_focal_source else {"focal_source": self.focal_source}),
            "same_depth": self.same_depth and str(self.same_depth),
        }
        if self.frame is not None:
            data["time_s"] = None
        optional: dict[str, Any] = {} if self.time_s is None else {"time_s": self.time_s}
        if self.cut:
            optional["cut"] = True
        if self.dropped is not None:
            optional |= {
                key: self.extras[key] for key in self.extras if key not in ("links", *optional)
            }
            optional["dropped"] = [obj.to_dict() for obj in self.dropped]
        data |= optional | dict(self.extras) | optional | {"objects": self._build_object_dicts()}
        if relations and self.order is not None:
            data["relations"] = [triplet._asdict() for triplet in self.relations]
        return data

    def _build_object_dicts(self) -> list[dict[str, Any]]:
        optional = [name for name in OPTIONAL_FIELDS if getattr(self, name) is not None]
        keys = (*REQUIRED_FIELDS, *optional)
        rows = zip(*self._list_fields(optional), strict=True)
        objects = list(map(dict, map(zip, repeat(keys), rows)))
        if self.parts is not None:
            for row in np.flatnonzero(~self.parts.astype(bool)):
                del objects[row]["parts"]
        if self.track is not None:
            for row in np.flatnonzero(self.track != self.track):
                del objects[row]["track"]
                if objects[row].get("closing_speed_mps") is None:
                    objects[row].pop("closing_speed_mps", None)
        if self.object_extras is None:
            return objects
        return [obj | extras | obj for obj, extras in zip(objects, self.object_extras, strict=True)]

    def _list_fields(self, optional: Iterable[str]) -> list[list[Any]]:
        """Return the values of `REQUIRED_FIELDS` and then of `optional`, one list per field."""
        columns: list[Any] = [self.ids, self.labels, self.scores, self.boxes, self.order]
        columns += [self.order_std, self.ranks, self.layers, self.depth_m, self.lateral_m]
        return list(map(self._to_list, columns + [getattr(self, name) for name in optional]))

    def _remove_objects(self, is_removed: NDArray[np.bool_]) -> Self:
        scene = self.select(~is_removed)
        if not self.links:
            return scene
        removed_ids = set(self.ids[is_removed].tolist())
        links = (link for link in self.links if removed_ids.isdisjoint((link.target, link.anchor)))
        return replace(scene, links=tuple(links))

    def _build_triplets(
        self, subjects: NDArray[np.intp], others: NDArray[np.intp]
    ) -> list[Triplet]:
        relation, confidence = self.relate_pairs(subjects, others)
        names = _RELATION_NAMES[relation + 1]
        columns = (self.ids[subjects], self.ids[others], names, confidence.round(4))
        return list(map(Triplet, *(column.tolist() for column in columns)))

    def _require_order(self) -> tuple[FloatArray, Tolerance]:
        if self.order is None or self.same_depth is None:
            raise UsageError("the scene has no order yet")
        return self.order, self.same_depth

    def _validate_lengths(self, columns: dict[str, Any]) -> None:
        object_count = len(self.boxes)
        for name, column in columns.items():
            if column is not None and len(column) != object_count:
                raise UsageError(f"{object_count} boxes came with {len(column)} {name}")

    def _to_list(self, column: NDArray[Any] | None) -> list[Any]:
        """Convert a column to Python values, with None for NaN."""
        if column is None:
            return [None] * len(self)
        return [None if value != value else value for value in column.tolist()]


def replace_fields(scene: AnyScene, **changes: Any) -> AnyScene:
    """`dataclasses.replace` for hot paths: it copies the fields without visiting each in Python."""
    copy = object.__new__(type(scene))
    vars(copy).update(vars(scene), **changes)
    copy.__post_init__()
    return copy
