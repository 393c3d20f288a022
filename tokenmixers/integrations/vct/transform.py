"""Frame transforms: the interface and the block DCT. The transforms with weights are in `learned`.

Frames are (N, H, W, 3) in 8-bit levels. Latents are (N, H / patch, W / patch, C), scaled so that dividing by the
quantizer step and rounding gives the symbols.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.integrations.dry_run import create_on_cpu
from tokenmixers.integrations.vct.config import VCTConfig
from tokenmixers.utils.devices import copy_to_device
from tokenmixers.utils.video import Color

MID_GRAY = 128
# An offset below 0.5 widens the dead zone, which saves more bits than it costs in PSNR.
ROUNDING_OFFSET = 0.375
# Exact ties are common in rounding. This offset breaks them identically on every machine.
_TIE_BREAKER = 1e-9


class Transform(nn.Module):
    def analyze_frames(self, frames: Tensor) -> Tensor:
        raise NotImplementedError

    def synthesize_frames(self, latent: Tensor) -> Tensor:
        raise NotImplementedError

    def quantize_latent(self, scaled: Tensor) -> Tensor:
        """Round latent / step to integers, with a straight-through gradient."""
        return scaled.detach().round() + (scaled - scaled.detach())

    def estimate_magnitude(self, step: float) -> Tensor:
        """The typical absolute value of each channel's symbols, (C,)."""
        raise NotImplementedError

    def set_trainable(self, trainable: bool) -> None:
        """Freeze or unfreeze the weights, if there are any."""


def round_to_uint8(frames: Tensor) -> Tensor:
    """Round synthesized frames to uint8."""
    return (frames + (0.5 + _TIE_BREAKER)).clamp(0, 255).to(torch.uint8)


def pad_to_multiple(frames: Tensor, multiple: int) -> Tensor:
    """Repeat the last row and column of (..., H, W, 3) until H and W are multiples of `multiple`."""
    for axis in (-3, -2):
        size = frames.shape[axis]
        if size % multiple:
            index = torch.arange(size + -size % multiple, device=frames.device).clamp(max=size - 1)
            frames = frames.index_select(axis, index)
    return frames


def average_chroma(frames: Tensor) -> Tensor:
    """Replace U and V of frames (N, H, W, 3), with H and W even, by their means over each 2x2 pixels."""
    chroma = F.interpolate(F.avg_pool2d(frames[..., 1:].movedim(-1, 1), 2), scale_factor=2)
    return torch.cat([frames[..., :1], chroma.movedim(1, -1)], dim=-1)


def create_dct_matrix(size: int) -> Tensor:
    """The orthonormal DCT-II, (frequency, position), in float64."""
    index = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi * index[:, None] * (index + 0.5) / size)
    return basis / basis.norm(dim=1, keepdim=True)


class BlockDCT(Transform):
    """An orthonormal DCT of the samples of each patch, in float64. It has no weights.

    In RGB it transforms the colors, rows and columns. In YUV 4:2:0 it transforms each plane at its own resolution.
    Latent channels are ordered by color, then vertical, then horizontal frequency. `sort_channels` instead
    orders them by decreasing typical amplitude.
    """

    def __init__(self, patch: int, color: Color = "rgb", sort_channels: bool = False) -> None:
        super().__init__()
        self.patch, self.color = patch, color
        spectrum = create_on_cpu(self._compute_spectrum)
        order = create_on_cpu(lambda: spectrum.argsort(descending=True, stable=True)) if sort_channels else slice(None)
        self._spectrum = create_on_cpu(lambda: spectrum[order])
        # A plain attribute rather than a buffer, so that neither a dtype cast nor `to_empty` changes it.
        self.basis = create_on_cpu(lambda: self._create_basis()[:, order])
        self._basis_by_device: dict[torch.device, Tensor] = {}

    def get_max_symbol(self, step: float) -> int:
        """No coefficient of an orthonormal transform exceeds the norm of its input."""
        return math.ceil(MID_GRAY * math.sqrt(self.basis.shape[1]) / step)

    def estimate_magnitude(self, step: float) -> Tensor:
        """The amplitude spectrum of natural images decays as 1/f."""
        return (self._spectrum * self.get_max_symbol(step) / 4).clamp(min=1)

    def analyze_frames(self, frames: Tensor) -> Tensor:
        tiles = frames.unflatten(-3, (-1, self.patch)).unflatten(-2, (-1, self.patch))
        patches = torch.einsum("...hywxc->...hwcyx", tiles).flatten(-3)
        return (patches.double() - MID_GRAY) @ self._get_basis(frames.device)[0].T

    def quantize_latent(self, scaled: Tensor) -> Tensor:
        return torch.add(scaled, scaled.sign(), alpha=ROUNDING_OFFSET + _TIE_BREAKER).trunc()

    def synthesize_frames(self, latent: Tensor) -> Tensor:
        patches = latent.double() @ self._get_basis(latent.device)[1] + MID_GRAY
        tiles = patches.unflatten(-1, (3, self.patch, self.patch))
        return torch.einsum("...hwcyx->...hywxc", tiles).flatten(-5, -4).flatten(-3, -2)

    def _create_basis(self) -> Tensor:
        """The analysis and the synthesis basis, (2, C, 3 * patch**2)."""
        matrix = create_dct_matrix(self.patch)
        luma = torch.kron(matrix, matrix)
        if self.color == "rgb":
            return torch.kron(create_dct_matrix(3), luma).expand(2, -1, -1)
        upsampled = create_dct_matrix(self.patch // 2).repeat_interleave(2, dim=1)
        chroma = torch.kron(upsampled, upsampled)
        return torch.stack([torch.block_diag(luma, chroma / 4, chroma / 4), torch.block_diag(luma, chroma, chroma)])

    def _compute_spectrum(self) -> Tensor:
        """The typical amplitude of each channel, (C,), relative to the first."""
        chroma_size = self.patch if self.color == "rgb" else self.patch // 2
        planes = []
        for gain, size in ((1.0, self.patch), (0.3, chroma_size), (0.15, chroma_size)):
            frequency = torch.arange(size)
            planes.append(gain * (1 / (1 + 3 * (frequency[:, None] + frequency))).flatten())
        return torch.cat(planes)

    def _get_basis(self, device: torch.device) -> Tensor:
        """`basis` on `device`. It is copied there once, so that later calls can be captured in a CUDA graph."""
        if device == self.basis.device or torch.compiler.is_compiling():
            return self.basis.to(device)
        if device not in self._basis_by_device:
            with torch.inference_mode(False):  # Autograd cannot save an inference tensor.
                self._basis_by_device[device] = copy_to_device(self.basis, device)
        return self._basis_by_device[device]

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_basis_by_device": {}}


def create_dct(config: VCTConfig) -> BlockDCT:
    return BlockDCT(config.patch, config.color, sort_channels=config.ends == "grouped")
