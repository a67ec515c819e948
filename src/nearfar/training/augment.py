"""Augmentations of a whole batch of images, on the training device."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from nearfar.backends.letterbox import PAD_VALUE
from nearfar.core.config import Settings


class ColorJitterConfig(Settings):
    """A recipe's `appearance`: the maximum change of each type; 0 disables it."""

    brightness: NonNegativeFloat = 0.45
    contrast: NonNegativeFloat = 0.35
    saturation: NonNegativeFloat = 0.7
    tint: NonNegativeFloat = 0.08
    gamma: NonNegativeFloat = 0.35
    blur: NonNegativeFloat = 1.0
    """Interpolation toward a 3×3 mean, or extrapolation away from it, which sharpens."""
    noise: NonNegativeFloat = 20
    """The standard deviation, in gray levels."""


def rotate_images(images: Tensor, angles: Tensor) -> Tensor:
    """Rotate (B, 3, H, W) images clockwise about their centers by (B,) radians, on gray."""
    height, width = images.shape[2:]
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    inverse = torch.stack([cos, sin * height / width, zero, -sin * width / height, cos, zero], 1)
    grid = F.affine_grid(inverse.view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images - PAD_VALUE, grid, align_corners=False) + PAD_VALUE


def jitter_colors(images: Tensor, limits: ColorJitterConfig) -> Tensor:
    """Apply random photometric distortions to (B, 3, H, W) images with values from 0 to 255."""
    batch_size, device = len(images), images.device

    def sample_uniform(limit: float, channels: int = 1) -> Tensor:
        return (2 * torch.rand(batch_size, channels, 1, 1, device=device) - 1) * limit

    # Saturation, contrast, brightness and tint are linear, so one matrix product applies all four.
    color_matrix = torch.eye(3, device=device).lerp(
        torch.full((3, 3), 1 / 3, device=device), sample_uniform(limits.saturation)[:, 0]
    )
    contrast_loss = sample_uniform(limits.contrast)[:, 0]
    log_gain = sample_uniform(limits.brightness) + sample_uniform(limits.tint, 3)
    gain = log_gain.exp().view(batch_size, 1, 3)
    pixels = images.permute(0, 2, 3, 1)
    mixed = torch.baddbmm(
        PAD_VALUE * contrast_loss * gain,
        pixels.flatten(1, 2),
        color_matrix * (1 - contrast_loss) * gain,
    )
    images = mixed.view(pixels.shape).permute(0, 3, 1, 2).clamp_(0, 255)

    # Gamma, blur and noise are slow on a CPU, so each is applied to a random third of the batch.
    gamma, blur, noise = (slice(start, None, 3) for start in torch.randperm(3).tolist())
    images[gamma] = 255 * (images[gamma] / 255) ** sample_uniform(limits.gamma)[gamma].exp()
    smoothed = F.avg_pool2d(images[blur], 3, 1, 1, count_include_pad=False)
    images[blur] = images[blur].lerp(smoothed, sample_uniform(limits.blur)[blur])
    images[noise] += torch.randn_like(images[0]) * sample_uniform(limits.noise)[noise]
    return images.clamp_(0, 255)
