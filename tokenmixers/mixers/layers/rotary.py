"""The positions and angles of rotary position embeddings (arXiv 2104.09864)."""

import math

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.mixers.context import Context
from tokenmixers.ops.tensors import get_compute_dtype

SEQUENCE_BASE, GRID_BASE = 10_000.0, 100.0


def compute_positions(x: Tensor, past_length: int, mask: Tensor | None, context: Context) -> Tensor:
    """The position (B or 1, T) of each token of x (B, T, ...), for a mask of shape (B, past_length + T).

    On a grid it is the token's index. Otherwise it is the number of earlier valid tokens of the same sequence.
    """
    if mask is None or context.grid is not None:
        positions = torch.arange(past_length, past_length + x.shape[1], device=x.device)[None]
    else:
        positions = mask.long().cumsum(1)[:, past_length:] - 1
    if context.seq_idx is None:
        return positions
    ids = context.seq_idx.long()
    lengths = torch.zeros_like(ids).scatter_add(1, ids, torch.ones_like(ids) if mask is None else mask.long())
    return positions - (lengths.cumsum(1) - lengths).gather(1, ids)


def compute_angles(q: Tensor, positions: Tensor, context: Context, base: float | None, is_unbounded: bool) -> Tensor:
    """The angle (B or 1, T, pairs) of each pair of channels of q (B, T, H, N). The axes of a grid share the pairs.

    If `is_unbounded`, whole turns are removed in float64. In float32, position 1e6 would be off by up to 0.03 radians.
    """
    axes = [positions]
    if context.grid is not None:
        axes = [(positions - context.num_prefix).clamp(min=0)]
        for size in context.grid[:0:-1]:
            axes = [axes[0] // size, axes[0] % size, *axes[1:]]
    pair_count, dtype = q.shape[3] // (2 * len(axes)), get_compute_dtype(q.dtype)
    if pair_count == 0:
        raise UsageError(
            f"rotary=True with grid={context.grid} needs a head size of at least {2 * len(axes)}, got {q.shape[3]}."
        )
    base = base or (SEQUENCE_BASE if context.grid is None else GRID_BASE)
    product_dtype = torch.float64 if is_unbounded and not q.is_mps else dtype
    frequencies = base ** -(torch.arange(pair_count, device=q.device, dtype=product_dtype) / pair_count)
    angles = torch.cat([axis[..., None] * frequencies for axis in axes], dim=-1)
    return (angles - (angles / math.tau).floor() * math.tau).to(dtype) if is_unbounded else angles
