"""Conversions between RGB and "yuv420" frames by fixed BT.709 rules, which ignore a source's color tags."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.utils.video import ColorTags, from_levels, get_bit_depth, split_planes

# The tags of the frames that `convert_rgb_to_yuv420` returns.
CONVERTED_TAGS = ColorTags(matrix=1, sample_range=1, chroma_location=2)
_RED, _GREEN, _BLUE = 0.2126, 0.7152, 0.0722  # the luma weights of BT.709
# RGB in [0, 1] -> Y in [0, 1], and U and V in [-0.5, 0.5].
_RGB_TO_YUV = torch.tensor(
    [[_RED, _GREEN, _BLUE], [-_RED, -_GREEN, 1 - _BLUE], [1 - _RED, -_GREEN, -_BLUE]], dtype=torch.float64
) / torch.tensor([[1], [2 - 2 * _BLUE], [2 - 2 * _RED]], dtype=torch.float64)
# With 14 fractional bits, float32 sums of 8-bit samples are exact, so every CPU gives the same frames.
_RGB_TO_LIMITED_YUV = ((_RGB_TO_YUV * torch.tensor([[219], [224], [224]]) * (2**14 / 255)).round() / 2**14).float()
_LIMITED_OFFSETS = torch.tensor([16.0, 128.0, 128.0])
_CHROMA_INTERPOLATION = {"compressai": ("bicubic", False), "dcvc": ("bilinear", True)}  # mode and align_corners


def convert_rgb_to_yuv420(frames: Tensor) -> Tensor:
    """uint8 RGB (..., H, W, 3) -> 8-bit "yuv420": BT.709 in limited range, with the mean of each 2x2 chroma group."""
    weights, offsets = _RGB_TO_LIMITED_YUV.to(frames.device), _LIMITED_OFFSETS.to(frames.device)
    planes = torch.addmm(offsets[:, None], weights, frames.float().reshape(-1, 3).T)
    return from_levels(planes.view(3, *frames.shape[:-1]).movedim(0, -1), "yuv420", 8)


def convert_yuv420_to_rgb(frames: Tensor, convention: Literal["compressai", "dcvc"], bit_depth: int = 8) -> Tensor:
    """Convert "yuv420" frames (N, H, W, 3) as the test scripts of CompressAI or DCVC do.

    Both read the samples as full-range BT.709, and they differ in how they interpolate chroma.

    Returns:
        float32 RGB planes (N, 3, H, W), rounded to integers of `bit_depth` bits.
    """
    source_peak, peak = 2 ** get_bit_depth(frames) - 1, 2**bit_depth - 1
    y, u, v = split_planes(frames)
    mode, align_corners = _CHROMA_INTERPOLATION[convention]
    chroma = torch.stack([u, v], 1) - source_peak / 2
    chroma = F.interpolate(chroma, scale_factor=2, mode=mode, align_corners=align_corners)
    u, v = chroma[..., : y.shape[1], : y.shape[2]].unbind(1)
    rgb = y[:, None].float().repeat(1, 3, 1, 1)
    red, green, blue = rgb.unbind(1)
    red.add_(v, alpha=2 - 2 * _RED)
    blue.add_(u, alpha=2 - 2 * _BLUE)
    green.sub_(red, alpha=_RED).sub_(blue, alpha=_BLUE).div_(_GREEN)
    return rgb.mul_(peak / source_peak).clamp_(0, peak).round_()
