"""The Numba kernels of `diagonal_scan`. A task is one vector's width of channels of one sample.

The backward pass needs no forward state. With g_t = dy_t + w g_{t+1} and q_t = g_{t+1} + w q_{t+1}, the derivative
for c is the sum of u_t g_t, and that for w is c (the sum of u_t q_t) + h_0 q_0. Gradients are their conjugates.
The kernels copy a chunk of tokens to scratch memory and scan it one mode at a time, with the state in registers.
Each packed sequence is divided into chunks of its own, so the inner loops never meet a boundary.
In scratch memory, a state has the N real parts first and then the N imaginary parts.
"""

from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.cpu import simd
from tokenmixers.ops.cpu.launch import Array, Pointer, Vector, choose_thread_count, inlined, kernel, run_tasks
from tokenmixers.ops.cpu.memory import allocate_output, allocate_scratch, replace_none
from tokenmixers.ops.cpu.scan_helpers import (
    TWO_REGISTERS,
    load_slot,
    locate_task,
    read_state,
    store_or_add,
    store_slot,
    write_state,
)
from tokenmixers.ops.cpu.simd import count_lanes, get_row, load, prefetch, store, zeros
from tokenmixers.ops.scan_order.boundaries import find_optional_bounds
from tokenmixers.ops.tensors import Gradients

_CHUNK_LENGTH = 32
_WORK_PER_STATE = 8
ComplexVector = tuple[Vector, Vector]


@inlined
def _multiply_add(a: ComplexVector, b: ComplexVector, addend: ComplexVector) -> ComplexVector:
    return a[0] * b[0] + (addend[0] - a[1] * b[1]), a[0] * b[1] + (addend[1] + a[1] * b[0])


@inlined
def _read_mode(zero: Vector, x: Array, n: int, mode: int, start: int) -> ComplexVector:
    return load(zero, get_row(x, n, 0, mode), start, x.shape[3]), load(zero, get_row(x, n, 1, mode), start, x.shape[3])


@inlined
def _load_mode(zero: Vector, scratch: Pointer, mode: int, modes: int) -> ComplexVector:
    return load_slot(zero, scratch, mode), load_slot(zero, scratch, modes + mode)


@inlined
def _store_mode(x: ComplexVector, scratch: Pointer, mode: int, modes: int) -> None:
    store_slot(x[0], scratch, mode)
    store_slot(x[1], scratch, modes + mode)


@inlined
def _add_conjugate(zero: Vector, x: ComplexVector, gradient: Array, thread: int, mode: int, start: int) -> None:
    store_or_add(x[0], get_row(gradient, thread, 0, mode), start, gradient.shape[3], True)
    store_or_add(zero - x[1], get_row(gradient, thread, 1, mode), start, gradient.shape[3], True)


@inlined
def _get_valid_length(lengths: Array, n: int, length: int) -> int:
    return max(0, min(length, lengths[n])) if lengths.shape[0] else length


@kernel
def _run_forward(
    thread: int, first: int, stop: int, width: Array,
    u: Array, w: Array, c: Array, D: Array, lengths: Array, state: Array, stops: Array,
    y: Array, final_state: Array, scratch: Array,
) -> None:  # fmt: skip
    zero, (_, length, channels), modes = zeros(u, width), u.shape, w.shape[2]
    us, ys, hs = (
        get_row(scratch, thread, 0),
        get_row(scratch, thread, _CHUNK_LENGTH),
        get_row(scratch, thread, 2 * _CHUNK_LENGTH),
    )
    for task in range(first, stop):
        n, start = locate_task(task, channels, count_lanes(zero))
        valid_length = _get_valid_length(lengths, n, length)
        begin = sequence_stop = 0
        while begin < length:
            if begin == sequence_stop:
                sequence_stop = stops[n, begin] if stops.shape[0] else length
                read_state(zero, state, n, start, 2 * modes, hs)
            count = min(_CHUNK_LENGTH, sequence_stop - begin)
            for i in range(count):
                u_t = load(zero, get_row(u, n, begin + i), start, channels)
                prefetch(zero, get_row(y, n, begin + i), start)
                store_slot(u_t, us, i)
                store_slot(u_t * load(zero, get_row(D), start, channels), ys, i)
            for mode in range(modes):
                w_m, c_m = _read_mode(zero, w, 0, mode, start), _read_mode(zero, c, 0, mode, start)
                h = _load_mode(zero, hs, mode, modes)
                for i in range(min(count, valid_length - begin)):
                    u_t = load_slot(zero, us, i)
                    h = _multiply_add(w_m, h, (c_m[0] * u_t, c_m[1] * u_t))
                    store_slot(load_slot(zero, ys, i) + h[0], ys, i)
                _store_mode(h, hs, mode, modes)
            for i in range(count):
                store(load_slot(zero, ys, i), get_row(y, n, begin + i), start, channels)
            begin += count
        write_state(zero, final_state, n, start, 2 * modes, hs)


@kernel
def _run_backward(
    thread: int, first: int, stop: int, width: Array,
    u: Array, w: Array, c: Array, D: Array, lengths: Array, state: Array, starts: Array,
    dy: Array, d_final_state: Array, du: Array, dw: Array, dc: Array, dD: Array, d_state: Array, scratch: Array,
) -> None:  # fmt: skip
    """Between tokens, the scratch memory holds w g_{t+1} and q_t."""
    zero, (_, length, channels), modes = zeros(u, width), u.shape, w.shape[2]
    us, dys, dus = (
        get_row(scratch, thread, 0),
        get_row(scratch, thread, _CHUNK_LENGTH),
        get_row(scratch, thread, 2 * _CHUNK_LENGTH),
    )
    gs, qs = get_row(scratch, thread, 3 * _CHUNK_LENGTH), get_row(scratch, thread, 3 * _CHUNK_LENGTH + 2 * modes)
    for task in range(first, stop):
        n, start = locate_task(task, channels, count_lanes(zero))
        valid_length, d_skip = _get_valid_length(lengths, n, length), zero
        end = sequence_start = length
        while end > 0:
            if end == sequence_start:
                sequence_start = starts[n, end - 1] if starts.shape[0] else 0
                read_state(zero, d_final_state, n, start, 2 * modes, gs)
                for mode in range(modes):
                    store_slot(zero - load_slot(zero, gs, modes + mode), gs, modes + mode)
                    _store_mode((zero, zero), qs, mode, modes)
            count = (end - 1 - sequence_start) % _CHUNK_LENGTH + 1
            begin = end - count
            for i in range(count):
                u_t = load(zero, get_row(u, n, begin + i), start, channels)
                dy_t = load(zero, get_row(dy, n, begin + i), start, channels)
                prefetch(zero, get_row(du, n, begin + i), start)
                store_slot(u_t, us, i)
                store_slot(dy_t, dys, i)
                store_slot(dy_t * load(zero, get_row(D), start, channels), dus, i)
                d_skip += dy_t * u_t
            for mode in range(modes):
                w_m, c_m = _read_mode(zero, w, 0, mode, start), _read_mode(zero, c, 0, mode, start)
                g, q = _load_mode(zero, gs, mode, modes), _load_mode(zero, qs, mode, modes)
                ug, uq = (zero, zero), (zero, zero)
                for i in range(min(count, valid_length - begin) - 1, -1, -1):
                    u_t, g = load_slot(zero, us, i), (g[0] + load_slot(zero, dys, i), g[1])
                    store_slot(load_slot(zero, dus, i) + c_m[0] * g[0] - c_m[1] * g[1], dus, i)
                    ug, uq = (ug[0] + u_t * g[0], ug[1] + u_t * g[1]), (uq[0] + u_t * q[0], uq[1] + u_t * q[1])
                    q = _multiply_add(w_m, q, g)
                    g = w_m[0] * g[0] - w_m[1] * g[1], w_m[0] * g[1] + w_m[1] * g[0]
                _store_mode(g, gs, mode, modes)
                _store_mode(q, qs, mode, modes)
                _add_conjugate(zero, ug, dc, thread, mode, start)
                _add_conjugate(zero, _multiply_add(c_m, uq, (zero, zero)), dw, thread, mode, start)
            for i in range(count):
                store(load_slot(zero, dus, i), get_row(du, n, begin + i), start, channels)
            end = begin
        store_or_add(d_skip, get_row(dD, thread), start, channels, True)
        for mode in range(state.shape[2]):
            h, q = _read_mode(zero, state, n, mode, start), _load_mode(zero, qs, mode, modes)
            _add_conjugate(zero, _multiply_add(h, q, (zero, zero)), dw, thread, mode, start)
            store_slot(zero - load_slot(zero, gs, modes + mode), gs, modes + mode)
        write_state(zero, d_state, n, start, 2 * modes, gs)


def _plan_launch(
    u: Tensor, w: Tensor, c: Tensor, D: Tensor, lengths: Tensor | None, state: Tensor | None
) -> tuple[int, int, int, tuple[Tensor, ...]]:
    """(thread_count, task_count, lane_count, the kernels' inputs). Like the state, w and c get a batch axis."""
    lane_count = simd.get_lane_count(TWO_REGISTERS, u.itemsize)
    task_count = len(u) * -(-u.shape[2] // lane_count)
    thread_count = choose_thread_count(task_count, u.numel() * w.shape[1] * _WORK_PER_STATE)
    lengths, w = u.new_empty(0, dtype=torch.int64) if lengths is None else lengths, w[None]
    return thread_count, task_count, lane_count, (u, w, c[None], D, lengths, replace_none(state, w))


def forward(*arguments: Any, save: bool) -> tuple[list[Tensor], None]:
    u, w, *_, state, seq_idx = arguments
    thread_count, task_count, lane_count, inputs = _plan_launch(*arguments[:-1])
    _, stops = find_optional_bounds(seq_idx, u)
    y, final_state = allocate_output(u, u.shape), allocate_output(u, inputs[-1].shape)
    scratch = allocate_scratch(u, thread_count, 2 * _CHUNK_LENGTH + 2 * w.shape[1], lane_count)
    run_tasks(_run_forward, thread_count, task_count, TWO_REGISTERS, *inputs, stops, y, final_state, scratch)
    return [y] if state is None else [y, final_state], None


def backward(*arguments: Any, saved: None, d_outputs: Gradients) -> Gradients:
    u, w, _, D, _, state, seq_idx = arguments
    thread_count, task_count, lane_count, inputs = _plan_launch(*arguments[:-1])
    starts, _ = find_optional_bounds(seq_idx, u)
    du, d_state = allocate_output(u, u.shape), torch.empty_like(inputs[-1])
    partial_sums = [u.new_zeros(thread_count, *parameter.shape) for parameter in (w, w, D)]
    run_tasks(
        _run_backward, thread_count, task_count, TWO_REGISTERS, *inputs, starts,
        d_outputs[0], replace_none(None if state is None else d_outputs[1], d_state), du, *partial_sums, d_state,
        allocate_scratch(u, thread_count, 3 * _CHUNK_LENGTH + 4 * w.shape[1], lane_count),
    )  # fmt: skip
    return [du, *(x.sum(0) for x in partial_sums), None, d_state]
