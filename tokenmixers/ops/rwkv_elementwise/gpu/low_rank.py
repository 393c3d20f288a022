"""The second product of a low-rank pair, computed inside the kernel that consumes it.

The (B, T, C) result of `hidden @ weight` then never reaches memory, and a backward kernel recomputes it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmixers.ops.gpu.precision import IS_INTERPRETED, cast_for_store
from tokenmixers.ops.gpu.tiles import Tiling, compute_offsets, create_zero_tile, load_tile

MAX_FUSED_ELEMENTS = 192 * 64
"""The largest block of `weight` (rank x tile columns) that a program keeps on chip."""


class LowRankProduct(NamedTuple):
    """Kernel arguments for `hidden @ weight`. With `rank == 0`, `hidden` is the product itself."""

    hidden: Tensor
    weight: Tensor
    rank: int


def prepare_product(hidden: Tensor, weight: Tensor, tiling: Tiling) -> LowRankProduct:
    """For hidden (..., R) and weight (..., R, C). PyTorch takes large ranks, and float32 with its TF32 setting."""
    rank = weight.shape[-2]
    if hidden.dtype != torch.float32 and rank * tiling.shape.columns <= MAX_FUSED_ELEMENTS:
        return LowRankProduct(hidden, weight, rank)
    return LowRankProduct(hidden @ weight.to(hidden.dtype), weight, 0)


def backpropagate_product(d_product: Tensor, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of hidden (B, T, R) and weight (R, C), from d_product with B T C elements."""
    d_product = d_product.view(-1, weight.shape[1])
    return (d_product @ weight.to(hidden.dtype).T).view(hidden.shape), hidden.flatten(0, 1).T @ d_product


@triton.jit
def _to_operand(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) if IS_INTERPRETED else x  # The interpreter cannot multiply bfloat16.


@triton.jit
def load_weight(
    hidden: tl.tensor, weight: tl.tensor, channel: tl.tensor, has_channel: tl.tensor,
    RANK: tl.constexpr, TILE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's columns of `weight`, in the dtype of `hidden`, as blocks of rows."""
    BLOCK: tl.constexpr = 64 if RANK % 64 == 0 else 32
    blocks = ()  # type: tl.tuple
    for first in tl.static_range(0, RANK, BLOCK):
        row = first + tl.arange(0, BLOCK)[:, None]
        block = load_tile(weight + row * TILE.width + channel, (row < RANK) & has_channel)
        blocks += (_to_operand(cast_for_store(block, hidden)),)
    return blocks


@triton.jit
def compute_product(
    hidden: tl.tensor, blocks: tl.tuple, token: tl.tensor, stop: tl.int32, channel: tl.tensor, has_channel: tl.tensor,
    RANK: tl.constexpr, TILE: tl.constexpr, COUNT: tl.constexpr = 1,
) -> tl.tensor:  # fmt: skip
    """A float32 tile of `hidden @ weight`, given `load_weight`'s blocks. A row of `hidden` has COUNT RANK elements."""
    if RANK == 0:
        product = load_tile(hidden + compute_offsets(token, channel, TILE), (token < stop) & has_channel)
    else:
        BLOCK: tl.constexpr = blocks[0].shape[0]
        product = create_zero_tile(TILE)
        for n in tl.static_range(len(blocks)):
            column = n * BLOCK + tl.arange(0, BLOCK)[None, :]
            rows = tl.load(hidden + token.to(tl.int64) * (COUNT * RANK) + column, (token < stop) & (column < RANK), 0.0)
            product = tl.dot(_to_operand(rows), blocks[n], product)
    return product
