"""Antialiased shapes and text. Pillow's shapes are aliased, so these are supersampled."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nearfar.core.boxes import FloatArray
from nearfar.display.style import Color

DARK: Color = (17, 20, 28)
WHITE: Color = (255, 255, 255)
# Pillow's default font covers little beyond ASCII. These ship with Linux, macOS and Windows.
_UNICODE_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")
_MAX_MASK_PIXELS = 600_000


def draw_polylines(
    canvas: Image.Image,
    lines: Sequence[FloatArray],
    color: Color,
    width: float,
    outline_width: float,
) -> None:
    """Draw (N, 2) polylines with a dark outline."""
    points, margin = np.vstack(lines), width + outline_width + 2
    corner = np.floor(points.min(axis=0) - margin).astype(int)
    columns, rows = np.ceil(points.max(axis=0) + margin).astype(int) - corner
    scale = int(np.clip(math.sqrt(_MAX_MASK_PIXELS / (columns * rows)), 2 if width < 4 else 1, 4))
    for fill, thickness, opacity in ((DARK, width + 2 * outline_width, 130), (color, width, 255)):
        mask = Image.new("L", (columns * scale, rows * scale))
        draw = ImageDraw.Draw(mask)
        for line in lines:
            path = ((line - corner) * scale).ravel().tolist()
            # Round joints are slow, and a line of many points is a curve without corners.
            draw.line(path, opacity, round(thickness * scale), "curve" if len(line) < 4 else None)
        canvas.paste(fill, tuple(corner.tolist()), mask.reduce(scale))


@lru_cache(maxsize=128)
def render_keypoint(color: Color, diameter: int) -> Image.Image:
    """Return the RGBA marker of a bottom keypoint."""
    side = diameter * 4
    image = Image.new("RGBA", (side, side))
    draw = ImageDraw.Draw(image)
    for fraction, fill in ((1, (*DARK, 170)), (0.82, WHITE), (0.58, color)):
        draw.circle((side / 2 - 0.5, side / 2 - 0.5), side / 2 * fraction, fill)
    return image.reduce(4)


class LabelBox(NamedTuple):
    """A rounded label of dark text on `color`, with an inverted badge at one end."""

    text: str
    color: Color
    font_size: int
    badge: str = ""
    badge_last: bool = False

    @property
    def size(self) -> tuple[int, int]:
        masks = [_render_text(part, self.font_size) for part in (self.badge, self.text) if part]
        return sum(mask.width for mask in masks), masks[0].height

    def draw_at(self, canvas: Image.Image, left: int, top: int) -> None:
        width, height = self.size
        canvas.paste(self.color, (left, top), _render_rounded_mask(width, height))
        text_left = left
        if self.badge:
            badge_mask, inset = _render_text(self.badge, self.font_size), max(height // 14, 1)
            if self.badge_last:
                left += width - badge_mask.width
            else:
                text_left += badge_mask.width
            if self.text:
                background = _render_rounded_mask(badge_mask.width - 2 * inset, height - 2 * inset)
                canvas.paste(DARK, (left + inset, top + inset), background)
            canvas.paste(self.color if self.text else DARK, (left, top), badge_mask)
        if self.text:
            canvas.paste(DARK, (text_left, top), _render_text(self.text, self.font_size))


@lru_cache(maxsize=256)
def _render_text(text: str, size: int) -> Image.Image:
    """Return a mask of padded text. Cached, because video frames repeat their labels."""
    font, height = _load_font(size, is_ascii=text.isascii()), round(size * 1.4)
    if text.isascii():
        text = text.replace(" ", "  ")  # The spaces of Pillow's font are very narrow.
    mask = Image.new("L", (max(round(font.getlength(text) + size * 0.7), height), height))
    baseline = (mask.width / 2, round(size * 1.05))
    # The thin stroke imitates a medium weight, which Pillow's font lacks.
    ImageDraw.Draw(mask).text(baseline, text, 255, font, "ms", stroke_width=size / 70)
    return mask


@lru_cache(maxsize=256)
def _render_rounded_mask(width: int, height: int) -> Image.Image:
    scale = 4 if height < 40 else 2
    mask = Image.new("L", (width * scale, height * scale))
    bounds = (0, 0, mask.width - 1, mask.height - 1)
    ImageDraw.Draw(mask).rounded_rectangle(bounds, mask.height // 4, 255)
    return mask.reduce(scale)


@lru_cache(maxsize=16)
def _load_font(size: int, *, is_ascii: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in () if is_ascii else _UNICODE_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
