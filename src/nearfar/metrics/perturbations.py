"""The image perturbations of SFBR-PSortNet's section 4.5, and their effect on annotations."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nearfar.backends.letterbox import PAD_VALUE
from nearfar.core.annotations import Annotations
from nearfar.core.boxes import FloatArray, box_centers, box_sizes, warp_boxes
from nearfar.core.camera import estimate_focal
from nearfar.core.scene import Scene
from nearfar.formats.media.images import Frame

_NOISE_POOL_SIZE = 1 << 22
# Relative to the longer side: a 110° field of view. A wider one would stretch without bound.
_MIN_FOCAL_RATIO = 0.35


class _Photometric:
    def transform_annotations(self, annotations: Annotations, seed: int) -> Annotations:
        """Return `annotations` unchanged, since no pixel moves."""
        return annotations


@dataclass(frozen=True)
class Noise(_Photometric):
    """Additive white Gaussian noise (equation 18), for the `robustness` of `evaluate`.

    Args:
        sigma: The standard deviation, in 8-bit intensity levels.

    Example:
        >>> frame = Frame(rgb=np.full((90, 90, 3), 128, np.uint8), width=90, height=90)
        >>> round(Noise(10).transform_frame(frame, seed=0).rgb.std())
        10
    """

    sigma: float

    def transform_frame(self, frame: Frame, seed: int) -> Frame:
        """Return `frame` with noise added. The same `seed` gives the same noise."""
        # Sampling per image would take longer than inference, so `seed` offsets a fixed pool.
        start = np.random.default_rng(seed).integers(_NOISE_POOL_SIZE)
        noise = np.resize(np.roll(_get_noise_pool(self.sigma), start), frame.rgb.shape)
        return replace(frame, rgb=(frame.rgb + noise).clip(0, 255).astype(np.uint8))


@dataclass(frozen=True)
class Brightness(_Photometric):
    gain: float

    def transform_frame(self, frame: Frame, seed: int) -> Frame:
        lookup_table = (np.arange(256) * self.gain).round().clip(0, 255).astype(np.uint8)
        return replace(frame, rgb=lookup_table.take(frame.rgb))


@dataclass(frozen=True)
class Warp:
    """A camera rotation with shear and scaling, for the `robustness` of `evaluate`.

    The output is a gray canvas that holds the whole warped image. An odd `seed` negates the
    angles, so that a dataset is rotated in both directions.

    Args:
        roll: The rotation about the optical axis, in degrees.
        pitch: The rotation about the horizontal axis, in degrees.
        yaw: The rotation about the vertical axis, in degrees.
        shear: The horizontal shear, in degrees.
        zoom: The scale factor of the image and of the focal length.

    Example:
        >>> frame = Frame(rgb=np.zeros((40, 60, 3), np.uint8), width=60, height=40)
        >>> Warp(roll=90, zoom=2).transform_frame(frame, seed=0).rgb.shape
        (120, 80, 3)
    """

    roll: float = 0
    pitch: float = 0
    yaw: float = 0
    shear: float = 0
    zoom: float = 1

    def transform_annotations(self, annotations: Annotations, seed: int) -> Annotations:
        """Return the boxes that enclose the warped ones, and depths along the rotated axis."""
        scene = annotations.scene
        matrix, (width, height) = self._compute_homography(scene, seed)

        def warp_scene(scene: Scene) -> Scene:
            return replace(scene, boxes=warp_boxes(scene.boxes, matrix), width=width, height=height)

        depth_scale = box_centers(scene.boxes) @ matrix[2, :2] + matrix[2, 2]
        return replace(
            annotations,
            scene=replace(
                warp_scene(scene),
                focal_px=scene.focal_px and scene.focal_px * self.zoom,
                depth_m=None if scene.depth_m is None else scene.depth_m * depth_scale,
            ),
            ignored=None if annotations.ignored is None else warp_scene(annotations.ignored),
            areas=None,
            min_height_px=annotations.min_height_px * self.zoom,
        )

    def transform_frame(self, frame: Frame, seed: int) -> Frame:
        """Return the warped `frame`, with its new size and focal length."""
        matrix, (width, height) = self._compute_homography(frame, seed)
        image = Image.fromarray(frame.rgb)
        scale = np.divide(image.size, (frame.width, frame.height))
        columns, rows = np.ceil(scale * (width, height)).astype(int).tolist()
        if self == Warp(zoom=self.zoom):
            image = image.resize((columns, rows), Image.Resampling.BICUBIC)
        else:
            to_canvas = np.diag([width / columns, height / rows, 1])
            inverse = np.diag([*scale, 1]) @ np.linalg.inv(matrix) @ to_canvas
            image = image.transform(
                (columns, rows),
                Image.Transform.PERSPECTIVE,
                (inverse / inverse[2, 2]).ravel()[:8].tolist(),
                Image.Resampling.BILINEAR,
                fillcolor=(PAD_VALUE,) * 3,
            )
        focal_px = frame.focal_px and frame.focal_px * self.zoom
        return replace(frame, rgb=np.asarray(image), width=width, height=height, focal_px=focal_px)

    def _compute_homography(
        self, image: Frame | Scene, seed: int
    ) -> tuple[FloatArray, tuple[int, int]]:
        """Return the homography onto the canvas, and the canvas size.

        The matrix's last row gives the ratio of a pixel's new depth to its old depth.
        """
        width, height = image.width, image.height
        focal_px = image.focal_px or estimate_focal(width, height)
        focal_px = max(focal_px, _MIN_FOCAL_RATIO * max(width, height))
        angles = np.radians([self.roll, self.pitch, self.yaw, self.shear]) * (-1) ** seed
        roll, pitch, yaw, shear = angles
        intrinsics = np.array([[focal_px, 0, width / 2], [0, focal_px, height / 2], [0, 0, 1]])
        skew = np.diag([self.zoom, self.zoom, 1.0])
        skew[0, 1] = -self.zoom * math.tan(shear)
        rotation = (
            _build_rotation(roll, 0, 1) @ _build_rotation(pitch, 1, 2) @ _build_rotation(yaw, 2, 0)
        )
        matrix = intrinsics @ skew @ rotation @ np.linalg.inv(intrinsics)
        bounds = warp_boxes(np.array([[0.0, 0, width, height]]), matrix)
        matrix[:2] -= np.outer(bounds[0, :2], matrix[2])
        canvas_width, canvas_height = np.ceil(box_sizes(bounds)[0].round(6)).astype(int).tolist()
        return matrix, (canvas_width, canvas_height)


Perturbation = Noise | Brightness | Warp

STUDY: dict[str, Perturbation] = {
    **{f"noise_{sigma}": Noise(sigma) for sigma in (5, 10, 15)},
    **{f"brightness_{percent:+}": Brightness(1 + percent / 100) for percent in (-20, 20, 40)},
    "roll_15": Warp(roll=15),
    "roll_30": Warp(roll=30),
    "pitch_15": Warp(pitch=15),
    "yaw_15": Warp(yaw=15),
    # The paper names the three parts of this one, but not their amounts.
    "combined": Warp(roll=10, shear=5, zoom=0.9),
    "doubled": Warp(zoom=2),
}
"""The paper's 12 conditions by name, for the `robustness` of `evaluate`.

Example:
    >>> STUDY["noise_10"]
    Noise(sigma=10)
"""


@cache
def _get_noise_pool(sigma: float) -> NDArray[np.int16]:
    return np.random.default_rng(0).normal(0, sigma, _NOISE_POOL_SIZE).round().astype(np.int16)


def _build_rotation(angle: float, first: int, second: int) -> FloatArray:
    """Return the rotation matrix that moves axis `first` toward axis `second`."""
    matrix, cos, sin = np.eye(3), math.cos(angle), math.sin(angle)
    matrix[np.ix_([first, second], [first, second])] = [[cos, -sin], [sin, cos]]
    return matrix
