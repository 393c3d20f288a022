"""Launchers for the token shift ops of `mixers/rwkv/shift.py`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenmixers.ops.gpu.neighbours import create_neighbour_table
from tokenmixers.ops.gpu.partial_sums import launch_and_sum
from tokenmixers.ops.gpu.tiles import SAMPLE_REDUCTION, TileConfig, Tiling, get_product_dtype
from tokenmixers.ops.rwkv_elementwise.gpu import shift_kernels as kernels
from tokenmixers.ops.rwkv_elementwise.gpu.low_rank import prepare_product

LERP_FORWARD = TileConfig(columns=128)
LERP_BACKWARD = TileConfig(elements=512, max_tiles=16)
DDLERP_FORWARD = TileConfig(elements=2048, max_tiles=8, stages=2, min_rows=16)
DDLERP_BACKWARD = TileConfig(max_tiles=16, stages=2, min_rows=16)
_WINDOW_SIZE = 3


class _Shift(NamedTuple):
    """The tokens and where their neighbours are; see `shift_kernels`."""

    x: Tensor
    boundary: Tensor | None
    table: Tensor | None

    @classmethod
    def create(
        cls, x: Tensor, last: Tensor | None, mask: Tensor | None, seq_idx: Tensor | None,
        causal: bool, grid: Any, num_prefix: int,
    ) -> "tuple[_Shift, int]":  # fmt: skip
        """The shift for an op's leading arguments, and its number of channel groups."""
        if causal:
            needs_table = mask is not None or seq_idx is not None
            table = create_neighbour_table(x, mask, seq_idx, None, 0, _WINDOW_SIZE) if needs_table else None
            return cls(x, last, table), 1
        shift = cls(x, None, create_neighbour_table(x, mask, seq_idx, grid, num_prefix, _WINDOW_SIZE))
        groups = _count_groups(causal, grid)
        return shift._replace(boundary=shift.reduce_tokens(groups, (x,))) if num_prefix else shift, groups

    def reduce_tokens(
        self, groups: int, inputs: tuple[Tensor, ...], mu: Any = None, d_neighbour: Tensor | None = None
    ) -> Tensor:
        batch, length, width = self.x.shape
        result = self.x.new_empty(batch, 1, width, dtype=torch.float32)
        tiling = Tiling(self.x, SAMPLE_REDUCTION, groups, tokens_per_program=length)
        tiling.launch(kernels.boundary_kernel, result, self.table, inputs, mu, d_neighbour)
        return result

    def create_outputs(self, count: int) -> tuple[Tensor, ...]:
        dtype = get_product_dtype(self.x)
        return tuple(torch.empty_like(self.x, dtype=dtype) for _ in range(count))

    def lerp(self, groups: int, mu: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        outputs = self.create_outputs(len(mu))
        Tiling(self.x, LERP_FORWARD, groups).launch(kernels.lerp_forward_kernel, *self, mu, outputs, self.x.shape[1])
        return outputs

    def backpropagate_lerp(
        self,
        groups: int,
        mu: tuple[Tensor, ...],
        d_outputs: tuple[Tensor, ...],
        d_current: Tensor | None = None,
        d_neighbour: Tensor | None = None,
    ) -> tuple[list[Tensor | None], list[Tensor]]:
        """The gradients of the op's seven leading arguments, and those of `mu`."""
        d_boundary = None if self.boundary is None else self.reduce_tokens(groups, d_outputs, mu, d_neighbour)
        dx, (d_last, d_mean) = torch.empty_like(self.x), (d_boundary, None) if groups == 1 else (None, d_boundary)
        arguments = (*self, mu, d_outputs, d_current, d_neighbour, d_mean, dx, self.x.shape[1])
        d_mu = launch_and_sum(Tiling(self.x, LERP_BACKWARD, groups), kernels.lerp_backward_kernel, mu, *arguments)
        return [dx, d_last, *[None] * 5], d_mu


def _count_groups(causal: bool, grid: Any) -> int:
    return 1 if causal else 2 if grid is None else 2 * len(grid)


class TokenLerp:
    @staticmethod
    def forward(*arguments: Any, save: bool) -> Any:
        shift, groups = _Shift.create(*arguments[:7])
        return shift.lerp(groups, arguments[7:]), shift[1:]

    @staticmethod
    def backward(*arguments: Any, saved: Sequence[Any], d_outputs: Sequence[Tensor]) -> list[Tensor | None]:
        shift, groups = _Shift(arguments[0], *saved), _count_groups(*arguments[4:6])
        gradients, d_mu = shift.backpropagate_lerp(groups, arguments[7:], tuple(d_outputs))
        return [*gradients, *d_mu]


def _prepare_products(hidden: Tensor, w2: Tensor, tiling: Tiling) -> tuple[Tensor, Tensor, int]:
    return prepare_product(hidden.view(len(hidden), *w2.shape[:2]).transpose(0, 1), w2, tiling)


class DataDependentLerp:
    @staticmethod
    def forward(*arguments: Any, save: bool) -> Any:
        (shift, groups), (mu_x, w1, w2), biases = _Shift.create(*arguments[:7]), arguments[7:10], arguments[10:]
        x_x = shift.lerp(groups, (mu_x,))[0].flatten(0, 1)
        hidden = (x_x @ w1.to(x_x.dtype)).tanh_()
        tiling, outputs = Tiling(shift.x, DDLERP_FORWARD, groups), shift.create_outputs(len(biases))
        *product, rank = _prepare_products(hidden, w2, tiling)
        tiling.launch(kernels.ddlerp_forward_kernel, *shift, *product, biases, outputs, shift.x.shape[1], RANK=rank)
        return outputs, (*shift[1:], x_x, hidden)

    @staticmethod
    def backward(*arguments: Any, saved: Sequence[Any], d_outputs: Sequence[Tensor]) -> list[Tensor | None]:
        shift, groups = _Shift(arguments[0], *saved[:2]), _count_groups(*arguments[4:6])
        (mu_x, w1, w2), biases, (x_x, hidden) = arguments[7:10], arguments[10:], saved[2:]
        tiling = Tiling(shift.x, DDLERP_BACKWARD, groups)
        *product, rank = _prepare_products(hidden, w2, tiling)
        d_mu, d_current, d_neighbour = x_x.new_empty(len(w2), *x_x.shape), torch.empty_like(x_x), torch.empty_like(x_x)
        buffers = (tuple(d_outputs), d_mu, d_current, d_neighbour, shift.x.shape[1])
        kernel = kernels.ddlerp_backward_kernel
        d_biases = launch_and_sum(tiling, kernel, biases, *shift, *product, biases, *buffers, RANK=rank)

        d_hidden = hidden.new_empty(len(hidden), *w2.shape[:2])
        torch.bmm(d_mu, w2.to(hidden.dtype).mT, out=d_hidden.transpose(0, 1))
        d_w2 = hidden.view_as(d_hidden).permute(1, 2, 0) @ d_mu
        del d_mu, buffers  # Five times the size of x.
        d_logits = torch.ops.aten.tanh_backward(d_hidden.view_as(hidden), hidden)
        d_x_x = d_logits @ w1.to(hidden.dtype).T
        gradients, d_mu_x = shift.backpropagate_lerp(groups, (mu_x,), (d_x_x,), d_current, d_neighbour)
        return [*gradients, *d_mu_x, x_x.T @ d_logits, d_w2, *d_biases]
