"""Launchers for the Numba kernels of the ops in `__init__.py`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tokenmixers.ops.cpu.launch import choose_thread_count, run_tasks
from tokenmixers.ops.cpu.memory import allocate_output
from tokenmixers.ops.cpu.simd import get_vector_width
from tokenmixers.ops.rwkv_elementwise import cpu_kernels
from tokenmixers.ops.tensors import reduce_gradients

_WORK_PER_ELEMENT = 16
_NO_BONUS = (None, None)


def _count_threads(x: Tensor) -> int:
    return choose_thread_count(x.shape[0] * x.shape[1], x.numel() * _WORK_PER_ELEMENT)


def _run_over_tokens(body: Callable[..., None], x: Tensor, *args: Any) -> None:
    """Run a kernel over the tokens of x, which is (B, T, C) or (B, T, H, N).

    In `args`, tokens (B, T, ...) become rows. With heads, the channels of every tensor are split into H heads.
    """
    head_axes = x.shape[2:-1]

    def view_as_rows(tensor: Tensor) -> Tensor:
        if tensor.dim() < 3:
            return tensor.view(*tensor.shape[:-1], *head_axes, -1)
        return tensor.view(tensor.shape[0] * tensor.shape[1], *head_axes, -1)

    arrays = (view_as_rows(argument) if isinstance(argument, Tensor) else argument for argument in args)
    run_tasks(body, _count_threads(x), x.shape[0] * x.shape[1], get_vector_width(x.shape[-1], x.itemsize), *arrays)


def _create_gradients(inputs: Sequence[Tensor]) -> list[Tensor]:
    """A buffer for each input's gradient. A parameter's has one row of partial sums for each thread."""
    threads = _count_threads(inputs[0])
    return [x.new_zeros(threads, len(x)) if x.dim() == 1 else allocate_output(x, x.shape) for x in inputs]


def _create_address_table(*columns: Sequence[Tensor]) -> np.ndarray:
    """Numba's parallel loops take no tuples of arrays, so a variable number of tensors is passed by address."""
    return np.array([[x.data_ptr() for x in tensors] for tensors in zip(*columns, strict=True)], dtype=np.intp)


def _get_token_stride(coefficients: Sequence[Tensor]) -> int:
    return coefficients[0].shape[2] if coefficients[0].dim() == 3 else 0


class NumbaLerpNeighbors:
    @staticmethod
    def forward(x: Tensor, neighbors: Tensor, *coefficients: Tensor, save: bool) -> Any:
        outputs = tuple(allocate_output(x, x.shape) for _ in coefficients)
        stride, addresses = _get_token_stride(coefficients), _create_address_table(coefficients, outputs)
        _run_over_tokens(cpu_kernels.compute_lerp_forward, x, x.shape[1], stride, x, neighbors, addresses)
        return outputs, None

    @staticmethod
    def backward(*inputs: Tensor, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        (x, neighbors, *coefficients), gradients = inputs, _create_gradients(inputs)
        stride = _get_token_stride(coefficients)
        addresses = _create_address_table(coefficients, d_outputs, gradients[2:])
        _run_over_tokens(
            cpu_kernels.compute_lerp_backward, x, x.shape[1], stride, x, neighbors, addresses, *gradients[:2]
        )
        return reduce_gradients(gradients, inputs)


class NumbaNormalizeAndGate:
    """With two more inputs, the bonus and v, it is Goose's form."""

    @staticmethod
    def forward(y: Tensor, gate: Tensor, weight: Tensor, bias: Tensor, *bonus_and_v: Tensor, save: bool) -> Any:
        output = allocate_output(y, gate.shape)
        _run_over_tokens(
            cpu_kernels.compute_norm_forward, y, y, gate, weight, bias, *(bonus_and_v or _NO_BONUS), output
        )
        return output, None

    @staticmethod
    def backward(*inputs: Tensor, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        gradients, padding = _create_gradients(inputs), _NO_BONUS if len(inputs) == 4 else ()
        _run_over_tokens(
            cpu_kernels.compute_norm_backward, inputs[0], *inputs, *padding, *d_outputs, *gradients, *padding
        )
        return reduce_gradients(gradients, inputs)


class NumbaGooseUpdate:
    @staticmethod
    def forward(r: Tensor, *others: Tensor, save: bool) -> Any:
        outputs = (*(allocate_output(r, r.shape) for _ in range(4)), r.new_empty(*r.shape[:3], 1))
        _run_over_tokens(cpu_kernels.compute_goose_forward, r, r, *others, *outputs)
        return outputs, None

    @staticmethod
    def backward(*inputs: Tensor, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        gradients = _create_gradients(inputs)
        _run_over_tokens(cpu_kernels.compute_goose_backward, inputs[0], *inputs, *d_outputs, *gradients)
        return reduce_gradients(gradients, inputs)
