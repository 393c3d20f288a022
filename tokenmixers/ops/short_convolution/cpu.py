"""The Numba kernels of `short_convolution`."""

from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.cpu.launch import Array, Pointer, Vector, choose_thread_count, inlined, kernel, run_tasks
from tokenmixers.ops.cpu.memory import allocate_output, replace_none
from tokenmixers.ops.cpu.scan_helpers import TWO_REGISTERS, sigmoid, store_or_add
from tokenmixers.ops.cpu.simd import count_lanes, get_row, load, store, zeros
from tokenmixers.ops.tensors import Gradients

_WORK_PER_VALUE = 24


@inlined
def _get_token_row(x: Array, history: Array, n: int, t: int) -> Pointer:
    return get_row(x, n, t) if t >= 0 else get_row(history, n, history.shape[1] + t)


@inlined
def _count_lags(taps: Array, history: Array, seq_idx: Array, n: int, t: int) -> int:
    """The number of tokens that token t reads, including itself."""
    count = min(taps.shape[0], t + 1 + history.shape[1])
    while seq_idx.shape[0] and seq_idx[n, t + 1 - count] != seq_idx[n, t]:
        count -= 1
    return count


@inlined
def _convolve_token(
    zero: Vector, x: Array, taps: Array, bias: Array, history: Array, n: int, t: int, lag_count: int, start: int
) -> Vector:
    size, channels = taps.shape
    y = load(zero, get_row(bias), start, channels) if bias.shape[0] else zero
    for lag in range(lag_count):
        tap = load(zero, get_row(taps, size - 1 - lag), start, channels)
        y += tap * load(zero, _get_token_row(x, history, n, t - lag), start, channels)
    return y


@kernel
def _run_forward(
    thread: int, first: int, stop: int, width: Array, x: Array, taps: Array, bias: Array, history: Array,
    seq_idx: Array, y: Array,
) -> None:  # fmt: skip
    """A task is one token."""
    zero, (_, length, channels) = zeros(x, width), x.shape
    for task in range(first, stop):
        n, t = divmod(task, length)
        lag_count = _count_lags(taps, history, seq_idx, n, t)
        for start in range(0, channels, count_lanes(zero)):
            summed = _convolve_token(zero, x, taps, bias, history, n, t, lag_count, start)
            store(summed * sigmoid(zero, summed), get_row(y, n, t), start, channels)


@kernel
def _run_backward(
    thread: int, first: int, stop: int, width: Array, x: Array, taps: Array, bias: Array, history: Array,
    seq_idx: Array, dy: Array, dx: Array, d_weights: Array, d_history: Array,
) -> None:  # fmt: skip
    """A task is one sample. d_weights is (threads, K + 1, C), with the bias last."""
    zero, (size, channels) = zeros(x, width), taps.shape
    for n in range(first, stop):
        for t in range(x.shape[1]):
            lag_count = _count_lags(taps, history, seq_idx, n, t)
            for start in range(0, channels, count_lanes(zero)):
                summed = _convolve_token(zero, x, taps, bias, history, n, t, lag_count, start)
                gate = sigmoid(zero, summed)
                d_sum = load(zero, get_row(dy, n, t), start, channels) * gate * (1 + summed * (1 - gate))
                store_or_add(d_sum, get_row(d_weights, thread, size), start, channels, True)
                for lag in range(lag_count):
                    tap = load(zero, get_row(taps, size - 1 - lag), start, channels)
                    value = load(zero, _get_token_row(x, history, n, t - lag), start, channels)
                    store_or_add(d_sum * value, get_row(d_weights, thread, size - 1 - lag), start, channels, True)
                    store_or_add(d_sum * tap, _get_token_row(dx, d_history, n, t - lag), start, channels, lag > 0)


def _prepare_inputs(
    x: Tensor, taps: Tensor, bias: Tensor | None, history: Tensor | None, seq_idx: Tensor | None
) -> tuple[Tensor, ...]:
    seq_idx = x.new_empty(0, 0, dtype=torch.int32) if seq_idx is None else seq_idx
    return x, taps, x.new_empty(0) if bias is None else bias, replace_none(history, x), seq_idx


def forward(x: Tensor, *arguments: Any, save: bool) -> tuple[list[Tensor], None]:
    y, task_count = allocate_output(x, x.shape), x.shape[0] * x.shape[1]
    thread_count = choose_thread_count(task_count, x.numel() * _WORK_PER_VALUE)
    run_tasks(_run_forward, thread_count, task_count, TWO_REGISTERS, *_prepare_inputs(x, *arguments), y)
    return [y], None


def backward(*arguments: Any, saved: None, d_outputs: Gradients) -> Gradients:
    x, taps, _, history, _ = inputs = _prepare_inputs(*arguments)
    thread_count = choose_thread_count(len(x), x.numel() * _WORK_PER_VALUE)
    dx, d_history = allocate_output(x, x.shape), torch.zeros_like(history)
    d_weights = x.new_zeros(thread_count, len(taps) + 1, x.shape[2])
    run_tasks(_run_backward, thread_count, len(x), TWO_REGISTERS, *inputs, *d_outputs, dx, d_weights, d_history)
    return [dx, d_weights[:, :-1].sum(0), d_weights[:, -1].sum(0), d_history]
