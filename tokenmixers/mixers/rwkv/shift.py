"""The token shift: each token is interpolated with a neighbor, channel by channel.

The definitions here gather the neighbors with PyTorch. The Triton kernels read them in place.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.mixers.base import Context, Grid
from tokenmixers.mixers.layers.padding import Packing, compute_masked_mean, split_prefix
from tokenmixers.mixers.layers.window import sum_packed_windows
from tokenmixers.ops.define import define_op
from tokenmixers.ops.linear import linear
from tokenmixers.ops.rwkv_elementwise import lerp_neighbors

_KERNELS = "tokenmixers.ops.rwkv_elementwise.gpu.shift"


class Shift(NamedTuple):
    """The values that determine each token's neighbor. The ops take these fields as their arguments after x."""

    last: Tensor | None
    """The token (B, 1, C) that precedes x in a causal layer. None is zero."""
    mask: Tensor | None
    seq_idx: Tensor | None
    causal: bool
    grid: Grid | None
    num_prefix: int

    def gather_neighbors(self, x: Tensor) -> Tensor:
        """The `neighbors` argument of `lerp_neighbors`."""
        if self.seq_idx is not None:
            return sum_packed_windows(x, _create_shift_taps(x, self.causal), self.mask, self.seq_idx, 1)
        if not self.causal:
            return gather_surrounding_tokens(x, Context(self.mask, self.grid, self.num_prefix))
        last = x.new_zeros(x.shape[0], 1, x.shape[2]) if self.last is None else self.last
        if self.mask is None:
            return last
        packing = Packing(self.mask)
        return packing.unpack(torch.cat([last, packing.pack(x)], dim=1)[:, :-1])

    def select_last_token(self, x: Tensor) -> Tensor:
        """The next chunk's `last`: each sample's last valid token, or this chunk's `last` if it has none."""
        if self.mask is None:
            return x[:, -1:].clone()  # A view would keep all of x alive.
        end = (self.mask * torch.arange(1, x.shape[1] + 1, device=x.device)).amax(1)[:, None, None]
        token = x.gather(1, (end - 1).clamp(min=0).expand(-1, 1, x.shape[2]))
        return torch.where(end > 0, token, 0.0 if self.last is None else self.last)


def gather_surrounding_tokens(x: Tensor, context: Context) -> Tensor:
    """Each token's channels taken from its neighbors, (B, T, C).

    Each axis, from the last to the first, supplies two equal groups of channels: one from the previous token along it,
    and one from the next. So a sequence has halves, an image has quarters from the left, right, upper and lower
    neighbor (Vision-RWKV, arXiv 2403.02308), and a video has sixths, the last two from the previous and next frame.
    A prefix token has no neighbor and takes the mean of the other tokens, so that a class token receives information
    that has decayed in the scan.
    """
    prefix, body, mask, packing = split_prefix(x, context)
    image = body if context.grid is None else body.unflatten(1, context.grid)
    rank, groups = image.dim() - 2, []
    for index, group in enumerate(F.pad(image, (0, 0, *(1, 1) * rank)).tensor_split(2 * rank, dim=-1)):
        window = [slice(1, -1)] * rank
        window[rank - 1 - index // 2] = slice(2, None) if index % 2 else slice(None, -2)
        groups.append(group[:, *window])
    shifted = torch.cat(groups, dim=-1).flatten(1, rank)
    if context.num_prefix:
        shifted = torch.cat([compute_masked_mean(body, mask).expand_as(prefix), shifted], dim=1)
    return packing.unpack(shifted)


def _create_shift_taps(x: Tensor, causal: bool) -> Tensor:
    """A sequence's shift as the weights (K, C) of the previous token, the current one and, unless causal, the next."""
    taps = x.new_zeros(2 if causal else 3, x.shape[2])
    previous_count = x.shape[2] if causal else (x.shape[2] + 1) // 2
    taps[0, :previous_count].fill_(1)
    taps[-1, previous_count:].fill_(1)
    return taps


def _get_shift_shapes(x: Tensor) -> list[Any]:
    return [x.shape, (x.shape[0], 1, x.shape[2]), x.shape[:2], x.shape[:2], None, None, None]


def _get_lerp_shapes(x: Tensor, *arguments: Any) -> list[Any]:
    return _get_shift_shapes(x) + [x.shape[2:]] * len(arguments[6:])


def _get_ddlerp_shapes(x: Tensor, *arguments: Any) -> list[Any]:
    width, count, rank = x.shape[2], len(arguments[9:]), arguments[8].shape[1]
    return [*_get_shift_shapes(x), (width,), (width, count * rank), (count, rank, width), *[(width,)] * count]


@define_op(elementwise=True, input_shapes=_get_lerp_shapes, kernels={"triton": f"{_KERNELS}:TokenLerp"})
def lerp_tokens(
    x: Tensor, last: Tensor | None, mask: Tensor | None, seq_idx: Tensor | None,
    causal: bool, grid: Grid | None, num_prefix: int, *mu: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    """x + (neighbor - x) mu for each mu (C,). x is (B, T, C) and zero on padding, where the results are arbitrary."""
    return lerp_neighbors(x, Shift(last, mask, seq_idx, causal, grid, num_prefix).gather_neighbors(x), *mu)


@define_op(elementwise=True, input_shapes=_get_ddlerp_shapes, kernels={"triton": f"{_KERNELS}:DataDependentLerp"})
def ddlerp_tokens(
    x: Tensor, last: Tensor | None, mask: Tensor | None, seq_idx: Tensor | None,
    causal: bool, grid: Grid | None, num_prefix: int, mu_x: Tensor, a: Tensor, b: Tensor, *lambdas: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Finch's data-dependent lerp: `lerp_tokens` with the coefficients lambda_c + tanh(lerp(mu_x) A_c) B_c.

    Each of the N outputs has its own lambda_c (C,), A_c and B_c. `a` is (C, N R), and `b` is (N, R, C).
    """
    neighbors = Shift(last, mask, seq_idx, causal, grid, num_prefix).gather_neighbors(x)
    (x_x,) = lerp_neighbors(x, neighbors, mu_x)
    hidden = torch.tanh(linear(x_x, a.T)).flatten(0, 1).chunk(len(lambdas), dim=-1)
    loras = zip(hidden, b.unbind(), lambdas, strict=True)
    coefficients = (linear(hidden_c, b_c.T, lambda_c).view(x.shape) for hidden_c, b_c, lambda_c in loras)
    return lerp_neighbors(x, neighbors, *coefficients)
