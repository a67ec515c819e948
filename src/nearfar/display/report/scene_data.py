"""A scene as JSON data for the page's script. Objects refer to each other by index."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfar.core.boxes import box_centers, clip_boxes
from nearfar.core.context_results import DroppedObject
from nearfar.core.matching import UNMATCHED, get_scores
from nearfar.core.pair_matching import MatchResult, PairMatcher, PairPredictions
from nearfar.core.scene import Scene, SceneObject
from nearfar.core.text import to_printable
from nearfar.display.style import assign_colors, floor_percents, format_meters

_MAX_OBJECTS = 100
_MAX_LINES = 200

SceneData = dict[str, Any]


def build_scene_data(scene: Scene) -> SceneData:
    shown = scene.select(_select_top_scores(scene))
    data = _build_data(shown, PairMatcher().predict_pairs(shown), len(scene))
    if scene.same_depth:
        data["summary"].append(f"same depth within {scene.same_depth}")
    return data


def build_match_data(matches: MatchResult) -> SceneData:
    """Add the outcome of each detection and pair, and append the missed objects."""
    detections, ground_truth = matches.detections, matches.annotations.scene
    rows = _select_top_scores(detections)
    predictions = PairPredictions._make(table[np.ix_(rows, rows)] for table in matches.predictions)
    data = _build_data(detections.select(rows), predictions, len(detections))
    data["name"] = ground_truth.source or ""
    data["summary"][0] += " reported"
    true_objects = _build_objects(ground_truth, reference=detections)
    matched = dict(zip(matches.detection_indices.tolist(), true_objects, strict=True))
    for row, entry in zip(rows.tolist(), data["objects"], strict=True):
        if actual := matched.get(row):
            entry["truth"] = {key: value for key, value in actual.items() if key != "box"}
        else:
            entry["outcome"] = "false positive" if matches.is_false_positive[row] else "ignored"
    missed = np.flatnonzero(matches.detection_indices == UNMATCHED)
    if ground_truth.depth_m is not None:
        missed = missed[ground_truth.depth_m[missed].argsort()]
    data["objects"] += [true_objects[row] | {"outcome": "missed"} for row in missed[:_MAX_OBJECTS]]

    shown = {row: index for index, row in enumerate(rows.tolist())}
    evaluated = np.column_stack([*matches.pair_indices, matches.true_relations])
    misordered = evaluated[~matches.is_correct].tolist()
    data["misordered"] = [
        [shown[a], shown[b], actual] for a, b, actual in misordered if {a, b} <= shown.keys()
    ]
    counts = {
        "missed": len(missed),
        "false": int(matches.is_false_positive.sum()),
        "misordered": len(misordered),
    }
    data["errors"] = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
    if pairs := len(matches.pairs):
        data["summary"].insert(0, f"{matches.is_correct.sum()} of {pairs} pairs correct")
    return data


def truncate_text(text: object, max_length: int = 200) -> str:
    escaped = to_printable(text)
    return escaped if len(escaped) <= max_length else escaped[: max_length - 1] + "…"


def _build_data(scene: Scene, predictions: PairPredictions, count: int) -> SceneData:
    objects = _build_objects(scene, reference=scene)
    for entry, obj, color in zip(objects, scene.objects, assign_colors(scene), strict=True):
        entry |= {"color": f"#{bytes(color).hex()}", "rank": obj.rank}
        entry |= _drop_empty(
            score=obj.score and f"{obj.score:.2f}",
            notes=_describe_rescoring(obj) + _describe_track(obj),
        )

    summary = [f"{count or 'no'} object{'s' * (count != 1)}", f"{scene.width}×{scene.height}"]
    if count > len(scene):
        summary[0] = f"the {len(scene)} highest-scoring of {count:,} objects"
    if scene.time_s is not None:
        summary.append(f"at {scene.time_s:.2f} s")
    focal_px = None if scene.lateral_m is None else scene.focal_px
    upper = np.triu_indices(len(scene), 1)
    dropped = [
        f"{truncate_text(obj.label)}: {' '.join(notes)}"
        for obj in (scene.dropped or ())[:_MAX_LINES]
        if (notes := _describe_rescoring(obj))
    ]
    return {
        "name": scene.source or "",
        "frame": scene.frame,
        "aspect_ratio": scene.width / scene.height,
        "summary": summary,
        "tan_half_fov": scene.width / 2 / focal_px if focal_px else None,
        "objects": objects,
        "relations": "".join(map(str, predictions.relations[upper] + 1)),
        "percents": floor_percents(predictions.confidence[upper]).tolist(),
        **_drop_empty(links=_build_links(scene), dropped=dropped),
    }


def _select_top_scores(scene: Scene) -> NDArray[np.intp]:
    return np.sort(np.argsort(-get_scores(scene), kind="stable")[:_MAX_OBJECTS])


def _build_objects(scene: Scene, reference: Scene) -> list[SceneData]:
    """Boxes are in percent. The plan `position` is in meters, or else x in [-1, 1] and order."""
    size = (scene.width, scene.height)
    boxes = 100 * clip_boxes(np.nan_to_num(scene.boxes), *size) / np.tile(size, 2)
    positions = np.full((len(scene), 2), np.nan)
    order = scene.depth_m if scene.order is None else scene.order
    if scene.lateral_m is not None and reference.lateral_m is not None:
        positions = np.array([scene.lateral_m, scene.depth_m]).T
    elif scene is reference and order is not None:
        positions = np.column_stack([box_centers(boxes)[:, 0] / 50 - 1, order])
    return [
        {"label": truncate_text(obj.label), "box": box}
        | _drop_empty(
            depth=obj.depth_m and format_meters(obj.depth_m),
            position=np.isfinite(position).all() and position,
        )
        for obj, box, position in zip(
            scene.objects, boxes.round(2).tolist(), positions.round(2).tolist(), strict=True
        )
    ]


def _describe_rescoring(obj: SceneObject | DroppedObject) -> list[str]:
    if obj.detector_score is None or obj.score is None or not obj.reasons:
        return []
    reasons = "; ".join(map(truncate_text, obj.reasons[:3]))
    return [f"Score {obj.detector_score:.2f} before context and {obj.score:.2f} after, {reasons}."]


def _describe_track(obj: SceneObject) -> list[str]:
    notes = [] if obj.track is None else [f"Track {truncate_text(obj.track)}."]
    if (speed := obj.closing_speed_mps) is not None:
        notes.append(f"{'Closing' if speed > 0 else 'Moving away'} at {abs(speed):.1f} m/s.")
    return notes


def _build_links(scene: Scene) -> list[tuple[str, int, int | None]]:
    """Return (rule, target index, anchor index). A negated rule has no anchor."""
    rows = {object_id: row for row, object_id in enumerate(scene.ids)}
    return [
        (truncate_text(link.rule), rows[link.target], rows.get(link.anchor))
        for link in (scene.links or ())[:_MAX_LINES]
        if link.target in rows
    ]


def _drop_empty(**fields: Any) -> SceneData:
    return {key: value for key, value in fields.items() if value}
