"""The neighbour table, which lets one kernel serve sequences and grids, with padding and prefix tokens.

The table is int32 (B T, window): for each token, the flat index of the token at each position of a centred window, in
raster order. It is symmetric: if entry d of token s is t, entry `window - 1 - d` of token t is s. A backward pass can
therefore gather where it would otherwise scatter. In a sequence, padding is skipped. On a grid, it is absent.
The tokens of another packed sequence are absent too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmixers.ops.gpu import launch as launcher

ABSENT = tl.constexpr(-1)
"""The entry for a position outside the sequence or grid, and every entry of a padding token."""
PREFIX = tl.constexpr(-2)
"""Every entry of a prefix token, which has no neighbours and is no token's neighbour."""
_TOKENS_PER_PROGRAM = tl.constexpr(128)


def create_neighbour_table(
    x: Tensor, mask: Tensor | None, seq_idx: Tensor | None, grid: tuple[int, ...] | None, num_prefix: int, size: int
) -> Tensor:
    """The table for x (B, T, C) and a window of `size` tokens along each axis of the sequence or grid."""
    length, token_count = x.shape[1], x.shape[0] * x.shape[1]
    window = size if grid is None else size ** len(grid)
    table = torch.empty(token_count, window, dtype=torch.int32, device=x.device)
    counts = mask.cumsum(1, dtype=torch.int32) if mask is not None and grid is None else None
    sizes = (token_count, length, length.bit_length(), num_prefix, *((1, length) if grid is None else grid[-2:]))
    programs = -(-token_count // _TOKENS_PER_PROGRAM.value)
    launcher.launch(neighbour_table_kernel, programs, table, mask, counts, seq_idx, *sizes, SIZE=size, WINDOW=window)
    return table


@triton.jit(do_not_specialize=["token_count", "length", "length_bits", "num_prefix", "grid_height", "grid_width"])
def neighbour_table_kernel(
    table: tl.tensor, mask: tl.tensor | None, counts: tl.tensor | None, seq_idx: tl.tensor | None,
    token_count: tl.int32, length: tl.int32, length_bits: tl.int32, num_prefix: tl.int32,
    grid_height: tl.int32, grid_width: tl.int32, SIZE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """A sequence is one row of one frame. `counts` is its mask's cumulative sum; a token's rank omits padding."""
    ROWS: tl.constexpr = SIZE if WINDOW > SIZE else 1
    entry = tl.program_id(0).to(tl.int64) * (_TOKENS_PER_PROGRAM * WINDOW) + tl.arange(0, _TOKENS_PER_PROGRAM)
    for _ in range(WINDOW):
        token, direction = (entry // WINDOW).to(tl.int32), (entry % WINDOW).to(tl.int32)
        in_bounds, sample_start = token < token_count, token // length * length
        is_valid = in_bounds if mask is None else tl.load(mask + token, in_bounds, False)
        rank = token - sample_start if counts is None else tl.load(counts + token, in_bounds, 0) - 1
        rank_count = length if counts is None else tl.load(counts + sample_start + length - 1, in_bounds, 0)

        frame_step = direction // (ROWS * SIZE) - WINDOW // (ROWS * SIZE) // 2
        row_step, column_step = direction // SIZE % ROWS - ROWS // 2, direction % SIZE - SIZE // 2
        row = (rank - num_prefix) // grid_width % grid_height + row_step
        column = (rank - num_prefix) % grid_width + column_step
        target = rank + (frame_step * grid_height + row_step) * grid_width + column_step
        exists = is_valid & (row >= 0) & (row < grid_height) & (column >= 0) & (column < grid_width)
        exists = exists & (target >= num_prefix) & (target < rank_count)
        if counts is not None:
            target = _find_position(counts + sample_start, target, exists, length, length_bits)
        elif mask is not None:
            exists = tl.load(mask + sample_start + target, exists, False)
        if seq_idx is not None:
            target_sequence = tl.load(seq_idx + sample_start + target, exists, -1)
            exists = exists & (target_sequence == tl.load(seq_idx + token, exists, -1))
        neighbour = tl.where(exists, sample_start + target, ABSENT)
        tl.store(table + entry, tl.where(is_valid & (rank < num_prefix), PREFIX, neighbour), in_bounds)
        entry += _TOKENS_PER_PROGRAM


@triton.jit
def _find_position(
    counts: tl.tensor, rank: tl.tensor, exists: tl.tensor, length: tl.int32, length_bits: tl.int32
) -> tl.tensor:
    """Binary search for the position of the valid token of `rank`: the number of `counts` that are at most `rank`."""
    position = tl.zeros_like(rank)
    for bit in range(length_bits):
        candidate = position + (1 << (length_bits - 1 - bit))
        in_range = exists & (candidate <= length)
        position = tl.where(in_range & (tl.load(counts + candidate - 1, in_range, 0) <= rank), candidate, position)
    return position


@triton.jit
def load_neighbours(
    table: tl.tensor, token: tl.tensor, stop: tl.int32, direction: tl.int32, WINDOW: tl.constexpr
) -> tl.tensor:
    """Entry `direction` of each token, or ABSENT for tokens from `stop` on."""
    return tl.load(table + token.to(tl.int64) * WINDOW + direction, token < stop, ABSENT)
