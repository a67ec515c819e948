"""Drawing a scene on its image."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from PIL import Image, ImageDraw

from nearfar.core.boxes import FloatArray, bottom_keypoints, box_sizes, clip_boxes, intersect_boxes
from nearfar.core.errors import InputError
from nearfar.core.scene import Scene, SceneObject
from nearfar.core.text import to_printable
from nearfar.display import primitives
from nearfar.display.label_placement import LabelPlacer, Placement
from nearfar.display.primitives import DARK, WHITE, LabelBox
from nearfar.display.style import (
    IN_FRONT,
    Color,
    assign_colors,
    format_meters,
    sample_colormap,
    select_pairs,
)
from nearfar.formats.media.images import ImageLike, read_image

_MAX_LABELS = 100
_MAX_NAME_LENGTH = 24
# Labels are shortened, farthest first, until they cover at most this fraction of the image.
_MAX_LABEL_AREA_FRACTION = 0.07
# A label whose placement costs more than this is retried in its next shorter variant.
_MAX_PLACEMENT_COST = 6.0
_OCCLUDED_OPACITY, _OUTLINE_OPACITY = 110, 80
_MIN_FONT_SIZE = 10
_FONT_SIZES_PER_IMAGE, _LINE_WIDTHS_PER_FONT_SIZE = 48, 7.5
_ARC_CURVATURE = 0.18
_MAX_VERBOSE_ARROWS = 8


def draw(scene: Scene, picture: ImageLike, arrows: bool = False) -> Image.Image:
    """Draw a scene's boxes, colored near to far, with keypoints, ranks and depths.

    Args:
        scene: The objects to draw.
        picture: The scene's image or a resized copy: a path, a Pillow image or an array.
        arrows: Also draw the relations with their confidence: of every pair of up to four
            objects, and otherwise of pairs adjacent in rank.

    Returns:
        A new RGB image of the size of `picture`.

    Raises:
        InputError: `picture` cannot be read, or its aspect ratio differs from the scene's.

    Example:
        >>> scene = Scene.of([[40, 30, 90, 110]], ["person"], width=160, height=120)
        >>> draw(scene, Image.new("RGB", (160, 120))).size
        (160, 120)
    """
    canvas = read_image(picture)
    boxes = _scale_boxes(canvas, scene)
    side = math.sqrt(canvas.width * canvas.height)
    font_size = max(round(side / _FONT_SIZES_PER_IMAGE), _MIN_FONT_SIZE)
    line_width = max(round(font_size / _LINE_WIDTHS_PER_FONT_SIZE), 1)
    visible = np.flatnonzero((box_sizes(boxes) > 0).all(axis=1))
    keypoints, colors = bottom_keypoints(boxes), assign_colors(scene)

    visible_colors = [colors[row] for row in visible]
    _draw_boxes(canvas, boxes[visible], visible_colors, line_width, scene.order is not None)
    labeled = visible[:_MAX_LABELS]
    keypoint_boxes = np.tile(keypoints[labeled], 2) + 2 * line_width * np.array([-1, -1, 1, 1])
    placer = LabelPlacer(*canvas.size, boxes[labeled], keypoint_boxes, gap=line_width)
    if len(set(colors)) > 1 and canvas.width >= 32 * font_size and canvas.height >= 12 * font_size:
        placer.reserve_area(_draw_legend(canvas, font_size))

    objects, placed = scene.objects, []
    all_variants = [_build_label_variants(objects[row], colors[row], font_size) for row in labeled]
    _shorten_labels(all_variants, _MAX_LABEL_AREA_FRACTION * canvas.width * canvas.height)
    for row, variants in zip(labeled, all_variants, strict=True):
        placed += _place_label(variants, partial(placer.place_near_box, boxes[row]))
    if arrows:
        placed += _draw_arrows(canvas, scene, keypoints, set(visible), placer, font_size)

    for label, placement in placed:
        if placement.leader is not None:
            primitives.draw_polylines(
                canvas, [placement.leader], label.color, line_width * 0.7, line_width * 0.3
            )
    for row in visible[::-1]:
        marker = primitives.render_keypoint(colors[row], round(font_size * 0.8))
        offset = [marker.width / 2, (marker.height + line_width) / 2]
        x, y = (keypoints[row] - offset).round().astype(int)
        canvas.paste(marker, (x, y), marker)
    for label, placement in placed:
        label.draw_at(canvas, *placement.label[:2])
    return canvas


def _reduce_font_size(font_size: int) -> int:
    return max(round(font_size * 0.85), _MIN_FONT_SIZE)


def _scale_boxes(canvas: Image.Image, scene: Scene) -> FloatArray:
    scale_x, scale_y = canvas.width / scene.width, canvas.height / scene.height
    if abs(scale_x - scale_y) > 0.01 * scale_x + 1 / min(scene.width, scene.height):
        raise InputError(
            f"the scene is {scene.width}×{scene.height} and the image is "
            f"{canvas.width}×{canvas.height}: their aspect ratios differ"
        )
    return clip_boxes(
        np.nan_to_num(scene.boxes) * [scale_x, scale_y, scale_x, scale_y], *canvas.size
    )


def _draw_boxes(
    canvas: Image.Image, boxes: FloatArray, colors: list[Color], line_width: int, ordered: bool
) -> None:
    """Draw from far to near. An edge is translucent where a nearer box occludes it."""
    drawer, outline_width = ImageDraw.Draw(canvas, "RGBA"), max(line_width // 3, 1)
    boxes = boxes.round()
    for row in reversed(range(len(boxes))):
        left, top, right, bottom = boxes[row].tolist()
        nearer = boxes[: row if ordered else 0]
        nearer = nearer[intersect_boxes(boxes[row : row + 1], nearer)[0] > 0].tolist()
        edges = [
            (0, [left, top, right, top + line_width]),
            (0, [left, bottom - line_width, right, bottom]),
            (1, [left, top, left + line_width, bottom]),
            (1, [right - line_width, top, right, bottom]),
        ]
        unoccluded = [part for axis, edge in edges for part in _iter_unoccluded(edge, axis, nearer)]
        layers = [
            ([edge for _, edge in edges], 0, (*colors[row], _OCCLUDED_OPACITY)),
            (unoccluded, outline_width, (*DARK, _OUTLINE_OPACITY)),
            (unoccluded, 0, colors[row]),
        ]
        for parts, padding, fill in layers:
            for x1, y1, x2, y2 in parts:
                far_corner = (max(x1, x2 - 1) + padding, max(y1, y2 - 1) + padding)
                drawer.rectangle((x1 - padding, y1 - padding, *far_corner), fill)


def _iter_unoccluded(
    edge: list[float], axis: int, occluders: list[list[float]]
) -> Iterator[list[float]]:
    """Yield the segments of `edge`, a thin rectangle along `axis`, outside all `occluders`."""
    other = 1 - axis
    covering = [
        box for box in occluders if box[other] <= edge[other] and edge[other + 2] <= box[other + 2]
    ]
    start, end = edge[axis], edge[axis + 2]
    for low, high in [*sorted((box[axis], box[axis + 2]) for box in covering), (end, end)]:
        if start < min(low, end):
            part = edge.copy()
            part[axis], part[axis + 2] = start, min(low, end)
            yield part
        start = max(start, high)


def _build_label_variants(obj: SceneObject, color: Color, font_size: int) -> list[LabelBox]:
    """Return an object's label variants, from the full text down to the rank alone."""
    name = to_printable(obj.label)
    name = name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 3] + "..."
    if obj.rank is None:
        return [LabelBox(name or "?", color, font_size)]
    depth = "" if obj.depth_m is None else format_meters(obj.depth_m)
    texts = dict.fromkeys([f"{name} {depth}".strip(), depth, ""])
    return [LabelBox(text, color, font_size, str(obj.rank)) for text in texts]


def _shorten_labels(all_variants: list[list[LabelBox]], max_area: float) -> None:
    """Drop the longest variants, farthest object first, until the labels fit `max_area`."""
    excess = sum(math.prod(variants[0].size) for variants in all_variants) - max_area
    for variants in all_variants[::-1] * 2:
        if excess > 0 and len(variants) > 1:
            excess -= math.prod(variants.pop(0).size) - math.prod(variants[0].size)


def _place_label(
    variants: list[LabelBox], find_placement: Callable[[tuple[int, int], float], Placement | None]
) -> list[tuple[LabelBox, Placement]]:
    """Place the longest variant within the cost limit, or else the shortest at any cost."""
    for label in variants:
        max_cost = math.inf if label is variants[-1] else _MAX_PLACEMENT_COST
        if placement := find_placement(label.size, max_cost):
            return [(label, placement)]
    return []


def _draw_arrows(
    canvas: Image.Image,
    scene: Scene,
    keypoints: FloatArray,
    visible: set[int],
    placer: LabelPlacer,
    font_size: int,
) -> list[tuple[LabelBox, Placement]]:
    """Draw an arc from each subject's keypoint to its object's, and place its label."""
    placed = []
    pairs = select_pairs(scene, max_objects_for_all=4)
    for subject, other, relation, confidence in pairs:
        if not {subject, other} <= visible:
            continue
        arc = _build_arc(keypoints[subject], keypoints[other], font_size, canvas.height)
        is_in_front = relation == IN_FRONT
        if math.dist(arc[0], arc[-1]) > font_size / 2:
            paths = [arc] if is_in_front else [arc, arc[::-1]]
            heads = [_build_arrowhead(path, font_size * 0.65) for path in paths]
            width = font_size / _LINE_WIDTHS_PER_FONT_SIZE
            primitives.draw_polylines(canvas, [arc, *heads], WHITE, width, font_size / 16)
        symbols = [relation] * (len(pairs) <= _MAX_VERBOSE_ARROWS) + ["<" if is_in_front else "="]
        template = LabelBox("", WHITE, _reduce_font_size(font_size), confidence, badge_last=True)
        variants = [template._replace(text=f"{subject + 1} {s} {other + 1}") for s in symbols]
        if min(canvas.size) >= 12 * font_size:
            placed += _place_label(variants, partial(placer.place_on_line, arc))
    return placed


def _build_arc(start: FloatArray, end: FloatArray, font_size: int, height: int) -> FloatArray:
    """Return a quadratic Bézier curve: straight arrows would overlap near the horizon."""
    chord = end - start
    normal = np.array([-chord[1], chord[0]]) * (1 if chord[0] >= 0 else -1)
    control = (start + end) / 2 + normal * _ARC_CURVATURE
    control[1] = min(control[1], height - 1)
    t = np.linspace(0, 1, 25)[:, None]
    # End before the keypoint markers.
    margin = min(font_size * 0.55 / max(math.hypot(*chord), 1), 0.3)
    t = margin + t * (1 - 2 * margin)
    return (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end


def _build_arrowhead(points: FloatArray, length: float) -> FloatArray:
    backward = points[-2] - points[-1]
    backward *= length / math.hypot(*backward)
    side = np.array([-backward[1], backward[0]]) * 0.5
    return points[-1] + np.array([backward + side, [0, 0], backward - side])


def _draw_legend(canvas: Image.Image, font_size: int) -> list[int]:
    """Draw the color bar in the bottom left corner, and return its rectangle."""
    font_size = _reduce_font_size(font_size)
    gradient = sample_colormap(np.linspace(0, 1, 5 * font_size))
    near, far = LabelBox("near", gradient[0], font_size), LabelBox("far", gradient[-1], font_size)
    height = near.size[1]
    left, top = font_size, canvas.height - font_size - height
    # The color bar covers the inner corners of the two labels.
    start, corner = left + near.size[0] - font_size // 3, font_size // 3
    near.draw_at(canvas, left, top)
    far.draw_at(canvas, start + len(gradient) - corner, top)
    strip = Image.fromarray(np.array([gradient], dtype=np.uint8)).resize((len(gradient), height))
    canvas.paste(strip, (start, top))
    return [left, top, start + len(gradient) + far.size[0], top + height]
