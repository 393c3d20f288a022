"""The Triton kernel of `expand_rows`, which needs no index tensor and no atomics."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmixers.ops.causal_weight import compute_row_offset
from tokenmixers.ops.gpu import launch as launcher
from tokenmixers.ops.gpu.tiles import get_product_dtype, load_tile, store_tile

_COLUMNS = tl.constexpr(1024)


@triton.jit(do_not_specialize=["first", "stop", "offset", "stored_count"])
def copy_rows_kernel(
    triangle: tl.tensor, matrix: tl.tensor, first: tl.int64, stop: tl.int64, offset: tl.int64, stored_count: tl.int64,
    EXPAND: tl.constexpr,
) -> None:  # fmt: skip
    """A program copies one row from `triangle` to `matrix`, or without EXPAND in the other direction."""
    matrix_row = tl.program_id(0).to(tl.int64)
    group, row = matrix_row // (stop - first), first + matrix_row % (stop - first)
    stored, dense = triangle + group * stored_count + row * (row + 1) // 2 - offset, matrix + matrix_row * stop
    for start in range(0, stop if EXPAND else row + 1, _COLUMNS):
        column = start + tl.arange(0, _COLUMNS)
        if EXPAND:
            store_tile(dense + column, load_tile(stored + column, column <= row), column < stop)
        else:
            store_tile(stored + column, load_tile(dense + column, column <= row), column <= row)


def _copy_rows(triangle: Tensor, matrix: Tensor, *rows: int, expand: bool) -> None:
    programs = matrix.shape[0] * matrix.shape[1]
    launcher.launch(copy_rows_kernel, programs, triangle, matrix, *rows, triangle.shape[1], EXPAND=expand)


def forward(triangle: Tensor, first: int, stop: int, offset: int, *, save: bool) -> Any:
    matrix = triangle.new_empty(len(triangle), stop - first, stop, dtype=get_product_dtype(triangle))
    _copy_rows(triangle, matrix, first, stop, offset, expand=True)
    return matrix, None


def backward(triangle: Tensor, first: int, stop: int, offset: int, *, saved: None, d_outputs: Sequence[Tensor]) -> Any:
    uses_all_rows = compute_row_offset(stop) - compute_row_offset(first) == triangle.shape[1]
    d_triangle = torch.empty_like(triangle) if uses_all_rows else torch.zeros_like(triangle)
    _copy_rows(d_triangle, d_outputs[0], first, stop, offset, expand=False)
    return [d_triangle]
