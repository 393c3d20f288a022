"""Expands rows of a lower-triangular weight that is stored in packed row-major order, without its zeros."""

from typing import TypeVar

import torch
from torch import Tensor

from tokenmixers.ops.define import define_op

Row = TypeVar("Row", int, Tensor)


def compute_row_offset(row: Row) -> Row:
    """The index of the first stored value of `row`."""
    return row * (row + 1) // 2


def _find_unsupported(backend: str, triangle: Tensor, first: int, stop: int, offset: int) -> str | None:
    fits = offset <= compute_row_offset(first) and compute_row_offset(stop) <= offset + triangle.shape[1]
    return None if fits else f"needs rows {first} to {stop} to be within the weight"


@define_op(elementwise=True, kernels={"triton": ".gpu"}, find_unsupported=_find_unsupported)
def expand_rows(triangle: Tensor, first: int, stop: int, offset: int) -> Tensor:
    """Rows `first` to `stop` as (groups, stop - first, stop). `triangle` omits its first `offset` columns."""
    columns = torch.arange(stop, device=triangle.device)
    index = (compute_row_offset(columns[first:, None]) - offset) + columns
    return triangle.index_select(1, index.flatten()).view(triangle.shape[0], stop - first, stop).tril(first)
