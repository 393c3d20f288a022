"""MLPs along the token axis."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_int
from tokenmixers.mixers.base import Capabilities, Context, Mixer, State
from tokenmixers.mixers.layers import append_to_cache, extend_mask
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.ops.backends import is_eager
from tokenmixers.ops.causal_weight import compute_row_offset, expand_rows
from tokenmixers.ops.linear import Linear
from tokenmixers.ops.scan_order import merge_directions, split_directions
from tokenmixers.utils.modules import fill_parameter

ROW_BLOCK_SIZE = 256  # A causal weight is expanded in blocks of rows, which fit a CPU's cache and skip most zeros.
MIN_BMM_ELEMENTS = 1 << 13  # einsum copies the cache. For one token and groups this large, a loop of bmm is faster.


class TokenLinear(nn.Module):
    """A linear layer along the token axis for each group of channels.

    `weight` stores the rows consecutively. Causal rows end at the diagonal, so every parameter is used.
    """

    def __init__(self, groups: int, max_len: int, causal: bool) -> None:
        super().__init__()
        self.max_len, self.causal = max_len, causal
        self.weight = nn.Parameter(torch.empty(groups, compute_row_offset(max_len) if causal else max_len**2))
        self.bias = nn.Parameter(torch.empty(groups * max_len))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        weight = torch.empty(self.weight.shape, dtype=self.weight.dtype, device=self.weight.device).uniform_(-1, 1)
        if self.causal:
            weight *= (torch.tril_indices(self.max_len, self.max_len, device=weight.device)[0] + 1).rsqrt()
        else:
            weight *= self.max_len**-0.5
        fill_parameter(self.weight, weight)
        nn.init.zeros_(self.bias)

    def unpack_matrices(self, tensor: Tensor) -> Tensor:
        """A tensor with the shape of `weight` -> (groups, max_len, max_len), for `Muon`."""
        return expand_rows(tensor, 0, self.max_len, 0) if self.causal else tensor.unflatten(1, (self.max_len, -1))

    def pack_matrices(self, matrices: Tensor) -> Tensor:
        """The inverse of `unpack_matrices`. If `causal`, entries above the diagonal are dropped."""
        if not self.causal:
            return matrices.flatten(1)
        rows, columns = torch.tril_indices(self.max_len, self.max_len, device=matrices.device)
        return matrices[:, rows, columns]

    def forward(self, x: Tensor, start: int, mask: Tensor | None) -> Tensor:
        """x (B, S, C) -> the outputs from position `start` on. Under mask (B, S), only valid tokens have positions."""
        if mask is None:
            return self._apply_rows(x, start)
        if start and x.shape[0] * (x.shape[1] - start) < x.shape[1]:
            return self._apply_rows_by_sample(x, start, mask)
        ranks = mask.cumsum(1)
        (packed,) = split_directions(x, mask, ranks, False)
        return merge_directions(self._apply_rows(packed, 0), None, mask, ranks)[:, start:]

    def _apply_rows(self, x: Tensor, start: int) -> Tensor:
        groups, length = self.weight.shape[0], x.shape[1]
        x = x.unflatten(2, (groups, -1))
        if not self.causal:
            y = _multiply_groups(self.weight.view(groups, self.max_len, self.max_len)[:, :length, :length], x)
        elif x.is_cpu and is_eager(x) and length - start > ROW_BLOCK_SIZE:
            edges = [*range(start, length, ROW_BLOCK_SIZE), length]
            offsets = [0, *map(compute_row_offset, edges), self.weight.shape[1]]
            # `split` allocates one gradient. Slices would allocate one each, as large as the whole weight.
            parts = self.weight.split([b - a for a, b in pairwise(offsets)], dim=1)[1:-1]
            spans = zip(parts, pairwise(edges), strict=True)
            y = torch.cat(
                [_multiply_groups(expand_rows(part, a, b, compute_row_offset(a)), x[:, :b]) for part, (a, b) in spans],
                dim=1,
            )
        else:
            y = _multiply_groups(expand_rows(self.weight, start, length, 0), x)
        return (y + self.bias.view(self.max_len, groups, 1)[start:length].to(y.dtype)).flatten(2)

    def _apply_rows_by_sample(self, x: Tensor, start: int, mask: Tensor) -> Tensor:
        """For a short chunk after padding, where the row index differs between samples."""
        groups, positions = self.weight.shape[0], (mask.cumsum(1) - 1).clamp(min=0)
        index = compute_row_offset(positions[:, start:, None]) + positions[:, None]
        weight = self.weight.index_select(1, index.flatten()).view(groups, *index.shape).tril(start) * mask[:, None]
        y = torch.einsum("gbts,bsgc->btgc", weight, x.unflatten(2, (groups, -1)))
        return (y + self.bias.view(self.max_len, groups, 1)[positions[:, start:]].to(y.dtype)).flatten(2)


def _multiply_groups(weight: Tensor, x: Tensor) -> Tensor:
    """weight (groups, T, S) and x (B, S, groups, C) -> (B, T, groups, C)."""
    if weight.shape[1] == 1 and is_eager(x) and x.shape[1] * x.shape[3] >= MIN_BMM_ELEMENTS:
        rows = weight[:, None].expand(-1, len(x), -1, -1)
        return torch.stack([row.bmm(group) for row, group in zip(rows, x.unbind(2), strict=True)], dim=2)
    return torch.einsum("gts,bsgc->btgc", weight, x)


@register_mixer("mlp")
class TokenMLP(Mixer):
    """A two-layer MLP along the token axis, after MLP-Mixer (arXiv 2105.01601) and ResMLP (arXiv 2105.03404).

    Each group of channels has its own (T, T) matrices W_1 and W_2, which are lower triangular if `causal`:

        y = output(W_2 GELU(W_1 input(x) + b_1) + b_2)

    Args:
        max_len: The maximum sequence length, padding included. The parameter count grows with its square.
        groups: The number of channel groups. The default is 4, or 2 or 1 where 4 does not divide `dim`.
    """

    capabilities = Capabilities(streams=True, has_max_len=True, exports_onnx=True)

    def __init__(self, dim: int = 512, causal: bool = True, max_len: int = 512, groups: int | None = None) -> None:
        super().__init__(dim, causal)
        groups = math.gcd(dim, 4) if groups is None else groups
        require_int(1, max_len=max_len, groups=groups)
        if dim % groups:
            raise UsageError(f"groups={groups} does not divide dim={dim}.")
        self.max_len = max_len
        self.input = Linear(dim, dim)
        self.first = TokenLinear(groups, max_len, causal)
        self.second = TokenLinear(groups, max_len, causal)
        self.output = Linear(dim, dim)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        past_length = 0 if state is None else state["inputs"].shape[1]
        self.check_length(past_length + x.shape[1])
        mask = extend_mask(state, context.mask, past_length, x)
        next_state = {} if mask is None else {"mask": mask}

        def extend_cache(key: str, chunk: Tensor) -> Tensor:
            tokens, next_state[key] = (chunk, chunk) if state is None else append_to_cache(state[key], chunk)
            return tokens

        hidden = F.gelu(self.first(extend_cache("inputs", self.input(x)), past_length, mask))
        return self.output(self.second(extend_cache("hidden", hidden), past_length, mask)), next_state
