"""Deterministic sums across programs: each program writes one row of partial sums, and one launch adds the rows."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmixers.ops.gpu import launch as launcher
from tokenmixers.ops.gpu.tiles import Tiling, load_tile, store_tile

_ROWS, _COLUMNS = tl.constexpr(256), tl.constexpr(16)


@triton.jit(do_not_specialize=["row_count"])
def sum_rows_kernel(
    partial_sums: tl.tensor, outputs: tl.tuple, bounds: tl.tuple, row_count: tl.int32, width: tl.int32
) -> None:
    """Output i receives the columns from bounds[i] to bounds[i + 1]."""
    column = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
    totals = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for first_row in range(0, row_count, _ROWS):
        row = first_row + tl.arange(0, _ROWS)[:, None].to(tl.int64)
        totals += load_tile(partial_sums + row * width + column, (row < row_count) & (column < width))
    total = tl.sum(totals, 0)
    for i in tl.static_range(len(outputs)):
        store_tile(outputs[i] + (column - bounds[i]), total, (column >= bounds[i]) & (column < bounds[i + 1]))


def allocate_partial_sums(row_count: int, *parameters: Tensor) -> Tensor:
    """A float32 buffer whose rows each hold the flattened gradients of `parameters`, one after another."""
    return parameters[0].new_empty(row_count, sum(x.numel() for x in parameters), dtype=torch.float32)


def sum_partial_sums(partial_sums: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    """The gradient of each parameter, with its shape and dtype, from a buffer of `allocate_partial_sums`."""
    gradients = tuple(x.new_empty(x.shape) for x in parameters)
    bounds = (0, *itertools.accumulate(x.numel() for x in parameters))
    programs = triton.cdiv(partial_sums.shape[1], _COLUMNS.value)
    launcher.launch(sum_rows_kernel, programs, partial_sums, gradients, bounds, *partial_sums.shape)
    return gradients


def launch_and_sum(
    tiling: Tiling, kernel: Any, parameters: Sequence[Tensor], *args: Any, **constants: Any
) -> list[Tensor]:
    """`tiling.launch` with a buffer of partial sums before `args`. Returns the gradients of `parameters`."""
    partial_sums = allocate_partial_sums(tiling.token_blocks, *parameters)
    tiling.launch(kernel, partial_sums, *args, **constants)
    return list(sum_partial_sums(partial_sums, *parameters))
