"""The mixer under test, its inputs, and the assertions that the contract's rules use."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tokenmixers.mixers import Mixer, Site

# Relative to the largest value. That of float32 allows for the TF32 convolutions that a GPU uses by default.
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 2e-3, torch.bfloat16: 0.1}
SHORT_MAX_LEN = 96
"""The `max_len` of mixers for the short layouts, since the parameter count may grow with its square."""
DEFAULT_LENGTH = 2 + 33 * 33
"""The length of the long layouts: over 1,024, and a prime, so that every chunk size leaves a partial chunk."""


class RuleViolation(Exception):
    """The mixer under test violates a rule."""


def assert_true(condition: Tensor | bool, message: str) -> None:
    if not condition:
        raise RuleViolation(message)


def assert_close(
    actual: Tensor | list[Tensor], expected: Tensor | list[Tensor], message: str, dtype: torch.dtype | None = None
) -> None:
    """Compare two tensors, or two lists of them, with the tolerance of `dtype`, by default that of `actual`."""
    pairs: list[Any] = [(actual, expected)] if isinstance(actual, Tensor) else list(zip(actual, expected, strict=True))
    scale = max(float(right.detach().abs().max()) for _, right in pairs)
    for left, right in pairs:
        assert_true(left.shape == right.shape, f"{message} (shape {tuple(left.shape)}, expected {tuple(right.shape)})")
        error = float((left.detach().to(right.dtype) - right.detach()).abs().max())
        tolerance = _TOLERANCE[dtype or left.dtype] * scale
        assert_true(error <= tolerance, f"{message} (maximum error {error:.2g}, maximum value {scale:.2g})")


def compute_gradients(y: Tensor, x: Tensor, mixer: Mixer) -> list[Tensor]:
    """The gradients of a fixed function of y, for x and then for each parameter."""
    inputs = [x, *(p for p in mixer.parameters() if p.requires_grad)]
    return list(torch.autograd.grad(y.sin().sum(), inputs, materialize_grads=True))


@dataclass(frozen=True)
class TokenLayout:
    """A sequence length, and the keyword arguments of `Mixer.forward` that describe those tokens."""

    length: int
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return ", ".join([f"T={self.length}", *(f"{name}={value}" for name, value in self.kwargs.items())])


SEQUENCE = TokenLayout(71)  # Longer than the chunk size of most kernels, 64.
PREFIXED_SEQUENCE = TokenLayout(12, {"num_prefix": 1})
PREFIXED_GRID = TokenLayout(37, {"grid": (5, 7), "num_prefix": 2})
PREFIXED_VIDEO = TokenLayout(25, {"grid": (4, 2, 3), "num_prefix": 1})
LAYOUTS = (SEQUENCE, PREFIXED_SEQUENCE, TokenLayout(12, {"grid": (4, 3)}), PREFIXED_GRID)


@dataclass(frozen=True)
class MixerUnderTest:
    """A mixer class with its options, in one direction, on one device. `length` is that of the long layouts."""

    cls: type[Mixer]
    options: dict[str, Any]
    dim: int
    causal: bool
    device: torch.device
    dtype: torch.dtype
    compile_backend: str
    length: int

    @property
    def can_stream(self) -> bool:
        return self.causal and self.cls.capabilities.streams

    @property
    def accepts_video(self) -> bool:
        return self.cls.capabilities.video_grids or not self.cls.capabilities.uses_grid

    def create_video_mixer(self) -> Mixer:
        """A perturbed mixer for grids of (frames, height, width)."""
        return replace(self, options=self.options | self.cls.get_grid_options(3)).create_perturbed_mixer()

    def create_mixer(self, max_len: int = SHORT_MAX_LEN) -> Mixer:
        """The mixer with its initial weights, in training mode."""
        return self.cls.from_site(Site(self.dim, self.causal, max_len=max_len), **self.options)

    def create_perturbed_mixer(self, max_len: int = SHORT_MAX_LEN) -> Mixer:
        """The mixer with noise added to every weight, since a weight of zero hides the bugs before it."""
        mixer = self.create_mixer(max_len)
        for parameter in mixer.parameters():
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
        return mixer.to(self.device, self.dtype)

    def create_long_case(self) -> tuple[Mixer, TokenLayout, TokenLayout]:
        """A perturbed mixer, with a sequence and a prefixed grid of up to `length` tokens that it accepts."""
        mixer = self.create_perturbed_mixer(self.length)
        length = min(self.length, mixer.max_len or self.length)
        height = math.isqrt(length - 2)
        width = (length - 2) // height
        return mixer, TokenLayout(length), TokenLayout(2 + height * width, {"grid": (height, width), "num_prefix": 2})

    def iterate_cases(self, layouts: Sequence[TokenLayout] = LAYOUTS) -> Iterator[tuple[Mixer, TokenLayout]]:
        """A perturbed mixer with each of the short `layouts`, then with a video, and then with the long layouts."""
        mixer = self.create_perturbed_mixer()
        yield from ((mixer, layout) for layout in layouts)
        if self.accepts_video and self.cls.capabilities.uses_grid:
            yield self.create_video_mixer(), PREFIXED_VIDEO
        mixer, *long_layouts = self.create_long_case()
        yield from ((mixer, layout) for layout in long_layouts)

    def sample_tokens(self, length: int, batch_size: int = 3) -> Tensor:
        return torch.randn(batch_size, length, self.dim).to(self.device, self.dtype).requires_grad_()

    def sample_padded_tokens(self, length: int) -> tuple[Tensor, Tensor]:
        """Tokens and their mask, with NaN as padding: on the left, on the right, on both sides, nowhere, everywhere."""
        spans = [(7, length), (0, length - 9), (3, 4), (0, length), (0, 0)]
        position = torch.arange(length, device=self.device)
        mask = torch.stack([(position >= start) & (position < stop) for start, stop in spans])
        x = self.sample_tokens(length, len(spans)).detach().masked_fill(~mask[..., None], torch.nan)
        return x.requires_grad_(), mask


def create_seq_idx(lengths_by_row: list[list[int]], device: torch.device) -> Tensor:
    """The values recur and decrease, since only a change of value marks a boundary."""
    rows = [(-torch.arange(len(lengths)) % 3).repeat_interleave(torch.tensor(lengths)) for lengths in lengths_by_row]
    return torch.stack(rows).to(device)
