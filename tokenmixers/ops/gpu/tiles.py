"""Tiling for kernels that process each token of a contiguous (B, T, C) tensor independently.

A program owns a block of channels and iterates over a range of tokens, one tile at a time, in float32. In a backward
pass it writes one row of partial sums for the per-channel parameters; see `partial_sums.py`.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.ops.gpu import launch as launcher
from tokenmixers.ops.gpu.precision import cast_for_store

MAX_TOKEN_COUNT = 2**31 - 2**16
"""Token indices are 32-bit, with room for the last tile. Element offsets are 64-bit."""
_MIN_PROGRAM_COUNT = 2048
"""Programs process fewer tiles than `TileConfig.max_tiles` if that is needed to launch this many."""

tile_kernel = triton.jit(do_not_specialize=["token_count", "tokens_per_program", "length"])


class TileConfig(NamedTuple):
    """A kernel's tuning parameters."""

    elements: int = 1024
    columns: int = 64
    """Ignored by kernels that reduce over a head, whose tiles span the head."""
    max_tiles: int = 1
    warps: int = 4
    stages: int = 1
    min_rows: int = 1


SINGLE_WIDE_TILE = TileConfig(columns=256)
"""For a kernel with no loop over tiles and no reduction."""
SAMPLE_REDUCTION = TileConfig(elements=8192, warps=8)
"""For a kernel in which one program reduces over all tokens of a sample."""


@dataclass(frozen=True)
class TileShape:
    """The compile-time constants of a tiling. Channels are split into groups as by `tensor_split`."""

    width: int
    groups: int
    blocks_per_group: int
    rows: int
    columns: int
    stages: int


def get_product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product reads x. A kernel that writes this dtype saves autocast a pass."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up_to_tile(size: int) -> int:
    """The smallest power of 2 that is at least `size` and at least 16, the minimum for `tl.dot`."""
    return max(16, 1 << (size - 1).bit_length())


@functools.cache
def _create_shape(width: int, groups: int, spans_group: bool, config: TileConfig) -> TileShape:
    group_size = _ceil_div(width, groups)
    columns = round_up_to_tile(group_size if spans_group else min(group_size, config.columns))
    rows = max(config.elements // columns, config.min_rows)
    return TileShape(width, groups, _ceil_div(group_size, columns), rows, columns, config.stages)


class Tiling:
    """Assigns the elements of x to programs. For x (B, T, H, N) a tile spans one head.

    For x (B, T, C) no tile crosses a boundary between the `groups` groups of channels.
    """

    def __init__(self, x: Tensor, config: TileConfig, groups: int = 1, tokens_per_program: int | None = None) -> None:
        has_heads, self.warps = x.dim() == 4, config.warps
        self.shape = shape = _create_shape(x.shape[2:].numel(), x.shape[2] if has_heads else groups, has_heads, config)
        self.token_count, self.channel_blocks = x.shape[0] * x.shape[1], shape.groups * shape.blocks_per_group
        if self.token_count > MAX_TOKEN_COUNT:
            raise UsageError(f"B x T must be at most {MAX_TOKEN_COUNT} on a GPU, got {self.token_count}.")
        tile_count = _ceil_div(self.token_count, shape.rows) * self.channel_blocks
        tiles_per_program = max(1, min(config.max_tiles, tile_count // _MIN_PROGRAM_COUNT))
        self.tokens_per_program = tokens_per_program or shape.rows * tiles_per_program
        self.token_blocks = _ceil_div(self.token_count, self.tokens_per_program)

    def launch(self, kernel: Any, *args: Any, **constants: Any) -> None:
        """Run `kernel(*args, token_count, tokens_per_program, TILE, **constants)`."""
        programs, sizes = self.token_blocks * self.channel_blocks, (self.token_count, self.tokens_per_program)
        launcher.launch(kernel, programs, *args, *sizes, num_warps=self.warps, TILE=self.shape, **constants)


@triton.jit
def locate_program(TILE: tl.constexpr) -> tl.tuple:
    """This program's token block, channel group, channel indices (1, columns) and their bounds mask."""
    CHANNEL_BLOCKS: tl.constexpr = TILE.groups * TILE.blocks_per_group
    SIZE: tl.constexpr = TILE.width // TILE.groups
    REMAINDER: tl.constexpr = TILE.width % TILE.groups
    token_block, channel_block = tl.program_id(0) // CHANNEL_BLOCKS, tl.program_id(0) % CHANNEL_BLOCKS
    group = channel_block // TILE.blocks_per_group
    lane = channel_block % TILE.blocks_per_group * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    if REMAINDER == 0:  # A separate case, so that the compiler can prove alignment and vectorize.
        channel, has_channel = group * SIZE + lane, lane < SIZE
    else:
        channel = group * SIZE + tl.minimum(group, REMAINDER) + lane
        has_channel = lane < SIZE + tl.where(group < REMAINDER, 1, 0)
    return token_block, group, channel, has_channel


@triton.jit
def get_token_range(token_block: tl.int32, token_count: tl.int32, tokens_per_program: tl.int32) -> tl.tuple:
    start = token_block * tokens_per_program
    return start, tl.minimum(start + tokens_per_program, token_count)


@triton.jit
def compute_offsets(token: tl.tensor, channel: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return token.to(tl.int64) * TILE.width + channel


@triton.jit
def compute_head_offsets(token: tl.tensor, head: tl.int32, TILE: tl.constexpr) -> tl.tensor:
    """Offsets in a (B, T, H, 1) tensor."""
    return token.to(tl.int64) * TILE.groups + head


@triton.jit
def locate_tile(
    first: tl.int32, stop: tl.int32, channel: tl.tensor, has_channel: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The token indices (rows, 1) of the tile that starts at token `first`, its element offsets and bounds mask."""
    token = first + tl.arange(0, TILE.rows)[:, None]
    return token, compute_offsets(token, channel, TILE), (token < stop) & has_channel


@triton.jit
def load_tile(pointer: tl.tensor, in_bounds: tl.tensor) -> tl.tensor:
    """The values at `pointer` in float32, and 0 where `in_bounds` is false."""
    return tl.load(pointer, in_bounds, 0.0).to(tl.float32)


@triton.jit
def store_tile(pointer: tl.tensor, x: tl.tensor, in_bounds: tl.tensor) -> None:
    tl.store(pointer, cast_for_store(x, pointer), in_bounds)


@triton.jit
def load_tiles(pointers: tl.tuple, offset: tl.tensor, in_bounds: tl.tensor) -> tl.tuple:
    tiles = ()  # type: tl.tuple
    for n in tl.static_range(len(pointers)):
        tiles += (load_tile(pointers[n] + offset, in_bounds),)
    return tiles


@triton.jit
def sum_over_head(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def create_zero_tile(TILE: tl.constexpr) -> tl.tensor:
    return tl.zeros((tl.constexpr(TILE.rows), tl.constexpr(TILE.columns)), tl.float32)


@triton.jit
def create_zero_column(TILE: tl.constexpr) -> tl.tensor:
    return tl.zeros((tl.constexpr(TILE.rows), 1), tl.float32)


@triton.jit
def create_sums(COUNT: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    sums = ()  # type: tl.tuple
    for _ in tl.static_range(COUNT):
        sums += (create_zero_tile(TILE),)
    return sums


@triton.jit
def add_to_sums(sums: tl.tuple, terms: tl.tuple) -> tl.tuple:
    totals = ()  # type: tl.tuple
    for n in tl.static_range(len(sums)):
        totals += (sums[n] + terms[n],)
    return totals


@triton.jit
def store_partial_sums(partial_sums: tl.tensor, sums: tl.tuple, TILE: tl.constexpr) -> None:
    """Reduce each tile of `sums` over its rows, into this program's row of `partial_sums` (blocks, len(sums), C)."""
    token_block, _, channel, has_channel = locate_program(TILE)
    for n in tl.static_range(len(sums)):
        offset = (token_block.to(tl.int64) * len(sums) + n) * TILE.width + channel
        tl.store(partial_sums + offset, tl.sum(sums[n], 0, keep_dims=True), has_channel)
