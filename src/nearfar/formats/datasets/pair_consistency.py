"""Detecting and dropping contradictory pair annotations within one image."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nearfar.core.annotations import TRUE_SAME_DEPTH, Annotations
from nearfar.core.boxes import FloatArray
from nearfar.core.relations import Relation

Pair = tuple[int, int, int]
"""The subject's index, the object's index, and their `Relation`."""

_PHRASES = {Relation.in_front_of: "is in front of", Relation.behind: "is behind"}
_MAX_CONTRADICTIONS = 10
# A same-depth annotation is accepted up to this ratio of the two labelled depths.
_MAX_SAME_DEPTH_RATIO = 1.5

logger = logging.getLogger("nearfar")


def add_consistent_pairs(
    sample: Annotations, pairs: Sequence[Pair], ids: Sequence[str], location: str
) -> Annotations:
    """Return `sample` with `pairs` added. Contradictory pairs are logged and dropped."""
    existing = [] if sample.pairs is None else sample.pairs.tolist()
    canonical = {(a, b, r) if a < b else (b, a, -r) for a, b, r in [*existing, *pairs]}
    kept = np.array(sorted(canonical), dtype=np.int64).reshape(-1, 3)

    def drop_pairs(rows: NDArray[np.intp], reason: str) -> NDArray[np.int64]:
        names = [f"{label} {name}" for label, name in zip(sample.scene.labels, ids, strict=True)]
        description = "; ".join(
            f"{names[a]} {_PHRASES.get(relation, 'is level with')} {names[b]}"
            for a, b, relation in kept[rows[:_MAX_CONTRADICTIONS]].tolist()
        )
        # `repr` escapes control characters.
        logger.warning(repr(f"warning: {location}: dropped, since {reason}: {description}")[1:-1])
        return np.delete(kept, rows, axis=0)

    depths = np.zeros(len(ids)) if sample.scene.depth_m is None else sample.scene.depth_m
    depths = np.where(depths > 0, depths, np.nan)
    if len(conflicts := _find_depth_conflicts(kept, depths)):
        kept = drop_pairs(conflicts, "they contradict the labelled depths")
    others = "each other" if np.isnan(depths).all() else "each other or the labelled depths"
    for _ in range(_MAX_CONTRADICTIONS):
        if not len(cycle := _find_contradiction(kept, depths)):
            break
        kept = drop_pairs(cycle, f"they contradict {others}")
    else:
        if len(_find_contradiction(kept, depths)):
            kept = drop_pairs(np.arange(len(kept)), "too many of the image's pairs contradict")
    return replace(sample, pairs=kept)


def _find_depth_conflicts(pairs: NDArray[np.int64], depths: FloatArray) -> NDArray[np.intp]:
    (first, second), relation = depths[pairs[:, :2].T], pairs[:, 2]
    near, far = np.minimum(first, second), np.maximum(first, second)
    is_apart = (far - near > TRUE_SAME_DEPTH.value) & (far > _MAX_SAME_DEPTH_RATIO * near)
    return np.flatnonzero(np.where(relation == 0, is_apart, (first - second) * relation < 0))


def _find_contradiction(pairs: NDArray[np.int64], depths: FloatArray) -> NDArray[np.intp]:
    """Return the rows of a set of pairs that no depths can satisfy; empty if there is none.

    In units of the tolerance, each pair is a difference constraint: over 1 apart, or within 1.
    Objects whose `depths` are not NaN keep their order. The system is feasible unless its
    constraint graph has a negative cycle, which Bellman-Ford finds.
    """
    count = len(depths)
    _, inverse, repeats = np.unique(pairs[:, :2] @ [count, 1], False, True, True)
    if (is_duplicate := repeats[inverse] > 1).any():
        return np.flatnonzero(inverse == inverse[is_duplicate.argmax()])

    first, second, relation = pairs.T
    forward, backward = np.flatnonzero(relation >= 0), np.flatnonzero(relation <= 0)
    rows = np.concatenate([forward, backward])
    order = depths.argsort()
    is_increasing = np.diff(depths[order]) > 0
    sources = np.concatenate([first[forward], second[backward], order[1:][is_increasing]])
    targets = np.concatenate([second[forward], first[backward], order[:-1][is_increasing]])
    # The extra 1 makes the inequality strict, and is too small to add up to a tolerance.
    weights = np.where(relation[rows] == 0, count, -count - 1)
    weights = np.pad(weights, (0, is_increasing.sum()))
    distances, parent_edges = np.zeros(count, dtype=np.int64), np.zeros(count, dtype=np.intp)
    relaxed = rows[:0]
    for _ in range(count + 1):
        proposed, previous = distances[sources] + weights, distances.copy()
        np.minimum.at(distances, targets, proposed)
        relaxed = np.flatnonzero((proposed == distances[targets]) & (proposed < previous[targets]))
        if not len(relaxed):
            return relaxed
        parent_edges[targets[relaxed]] = relaxed

    path = {}
    node = int(targets[relaxed[0]])
    while node not in path:
        path[node] = parent_edges[node]
        node = int(sources[parent_edges[node]])
    cycle = np.array(list(path.values())[list(path).index(node) :])
    return np.sort(rows[cycle[cycle < len(rows)]])
