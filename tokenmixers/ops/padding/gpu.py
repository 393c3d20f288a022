"""The Triton kernels of `zero_padding` and `add_mean_to_prefix`. Each also computes its own gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmixers.ops.gpu.tiles import (
    SAMPLE_REDUCTION,
    SINGLE_WIDE_TILE,
    Tiling,
    create_zero_column,
    create_zero_tile,
    get_token_range,
    load_tile,
    locate_program,
    locate_tile,
    store_tile,
    tile_kernel,
)

_MASK_BLOCK = tl.constexpr(1024)


@tile_kernel
def zero_padding_kernel(
    x: tl.tensor, mask: tl.tensor, output: tl.tensor,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token_block, _, channel, has_channel = locate_program(TILE)
    token, offset, in_bounds = locate_tile(token_block * TILE.rows, token_count, channel, has_channel, TILE)
    is_valid = tl.load(mask + token, token < token_count, False)
    tl.store(output + offset, tl.load(x + offset, is_valid & has_channel, 0.0), in_bounds)


@triton.jit
def _find_prefix_stop(mask: tl.tensor, start: tl.int32, stop: tl.int32, num_prefix: tl.int32) -> tl.tensor:
    """The index of the first valid token from `start` on that follows `num_prefix` valid ones, or else `stop`."""
    prefix_stop, valid_count = start, tl.zeros_like(start)
    for first in range(start, stop, _MASK_BLOCK):
        token = first + tl.arange(0, _MASK_BLOCK)
        is_valid = tl.load(mask + token, token < stop, False).to(tl.int32)
        prefix_stop += tl.sum(((valid_count + tl.cumsum(is_valid, 0) <= num_prefix) & (token < stop)).to(tl.int32))
        valid_count += tl.sum(is_valid)
    return prefix_stop


@triton.jit
def _classify_tokens(mask: tl.tensor | None, token: tl.tensor, prefix_stop: tl.int32, stop: tl.int32) -> tl.tuple:
    """Which of `token` are valid prefix tokens, and which are valid tokens after the prefix."""
    is_valid = token < stop if mask is None else tl.load(mask + token, token < stop, False)
    return is_valid & (token < prefix_stop), is_valid & (token >= prefix_stop)


@triton.jit(do_not_specialize=["num_prefix", "token_count", "tokens_per_program"])
def prefix_mean_kernel(
    x: tl.tensor, mask: tl.tensor | None, output: tl.tensor, num_prefix: tl.int32,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr,
    SKIP_PADDING: tl.constexpr, TRANSPOSE: tl.constexpr,
) -> None:  # fmt: skip
    """For one sample, x with the mean of the other tokens added to the prefix, or with TRANSPOSE that map's transpose.

    With SKIP_PADDING the prefix is the first `num_prefix` valid tokens, and otherwise the first `num_prefix` positions.
    """
    sample, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(sample, token_count, tokens_per_program)
    prefix_stop = _find_prefix_stop(mask, start, stop, num_prefix) if SKIP_PADDING else start + num_prefix
    total, count = create_zero_tile(TILE), create_zero_column(TILE)
    for first in range(start, stop, TILE.rows):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        is_prefix, is_averaged = _classify_tokens(mask, token, prefix_stop, stop)
        total += load_tile(x + offset, (is_prefix if TRANSPOSE else is_averaged) & has_channel)
        count += is_averaged.to(tl.float32)
    mean = tl.sum(total, 0, keep_dims=True) / tl.maximum(tl.sum(count), 1.0)
    for first in range(start, stop, TILE.rows):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        is_prefix, is_averaged = _classify_tokens(mask, token, prefix_stop, stop)
        addend = tl.where(is_averaged if TRANSPOSE else is_prefix, mean, 0.0)
        store_tile(output + offset, load_tile(x + offset, in_bounds) + addend, in_bounds)


class ZeroPadding:
    @staticmethod
    def forward(x: Tensor, mask: Tensor, *, save: bool) -> tuple[Tensor, None]:
        output = torch.empty_like(x)
        Tiling(x, SINGLE_WIDE_TILE).launch(zero_padding_kernel, x, mask, output)
        return output, None

    @staticmethod
    def backward(_: Tensor, mask: Tensor, *, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        return [ZeroPadding.forward(d_outputs[0], mask, save=False)[0]]


def _launch_prefix_mean(x: Tensor, mask: Tensor | None, grid: Any, num_prefix: int, transpose: bool) -> Tensor:
    output, tiling = torch.empty_like(x), Tiling(x, SAMPLE_REDUCTION, tokens_per_program=x.shape[1])
    skip_padding = mask is not None and grid is None
    tiling.launch(prefix_mean_kernel, x, mask, output, num_prefix, SKIP_PADDING=skip_padding, TRANSPOSE=transpose)
    return output


class PrefixMean:
    @staticmethod
    def forward(x: Tensor, mask: Tensor | None, grid: Any, num_prefix: int, *, save: bool) -> tuple[Tensor, None]:
        return _launch_prefix_mean(x, mask, grid, num_prefix, transpose=False), None

    @staticmethod
    def backward(
        _: Tensor, mask: Tensor | None, grid: Any, num_prefix: int, *, saved: None, d_outputs: Sequence[Tensor]
    ) -> list[Tensor]:
        return [_launch_prefix_mean(d_outputs[0], mask, grid, num_prefix, transpose=True)]
