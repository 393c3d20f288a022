"""The Numba kernels of `selective_scan`. A task is `_TASK_CHANNELS` channels of one sample.

A kernel copies a chunk of tokens, one vector wide, to scratch memory, and scans it one mode at a time, with that mode's
state in registers. The backward pass first recomputes the state at the start of each chunk.
Each packed sequence is divided into chunks of its own, so the inner loops never meet a boundary.
"""

import numpy as np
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
    sigmoid,
    store_or_add,
    store_slot,
    write_state,
)
from tokenmixers.ops.cpu.simd import count_lanes, exp, get_row, load, prefetch, store, zeros
from tokenmixers.ops.scan_order.boundaries import find_optional_bounds
from tokenmixers.ops.selective_scan import mask_step_logits
from tokenmixers.ops.tensors import Gradients

_CHUNK_LENGTH = 32
_TASK_CHANNELS = 128
_WORK_PER_STATE = 16
_ONE_REGISTER = np.empty(0)
# The planes of the scratch memory. Each holds one vector for each token of a chunk.
_STEP, _INPUT, _Y, _D_STEP, _D_INPUT, _DY, _DECAY, _OLD_STATE, _DOTS = range(9)
Planes = tuple[Pointer, Pointer, Pointer]


@inlined
def _get_planes(scratch: Array, thread: int, first: int) -> Planes:
    return get_row(scratch, thread, first), get_row(scratch, thread, first + 1), get_row(scratch, thread, first + 2)


@inlined
def _softplus(zero: Vector, x: Vector) -> Vector:
    """max(x, 0) + log(1 + e) with e = exp(-|x|). The logarithm is the series of 2 atanh(e / (2 + e))."""
    e = exp(simd.where_greater(x, zero, zero - x, x))
    ratio, series = e / (2 + e), zero
    for power in range(33, 0, -2):
        series = series * (ratio * ratio) + 2 / power
    return simd.where_greater(x, zero, x, zero) + ratio * series


@inlined
def _load_chunk(
    zero: Vector, x: Array, dt: Array, skip: Vector, n: int, begin: int, count: int, start: int, planes: Planes
) -> None:
    steps, inputs, ys = planes
    for i in range(count):
        x_t = load(zero, get_row(x, n, begin + i), start, x.shape[2])
        step = _softplus(zero, load(zero, get_row(dt, n, begin + i), start, x.shape[2]))
        store_slot(step, steps, i)
        store_slot(step * x_t, inputs, i)
        store_slot(skip * x_t, ys, i)


@inlined
def _scan_chunk(
    zero: Vector, A: Array, B: Array, C: Array, n: int, begin: int, count: int, start: int,
    planes: Planes, old: Pointer, new: Pointer,
) -> None:  # fmt: skip
    """Advance the states from `old` to `new` over a loaded chunk, and accumulate the chunk's outputs."""
    (steps, inputs, ys), modes, writes, reads = planes, A.shape[0], get_row(B, n, begin), get_row(C, n, begin)
    for mode in range(modes):
        rate, h = load(zero, get_row(A, mode), start, A.shape[1]), load_slot(zero, old, mode)
        for i in range(count):
            h = exp(load_slot(zero, steps, i) * rate) * h + load_slot(zero, inputs, i) * writes[i * modes + mode]
            store_slot(load_slot(zero, ys, i) + h * reads[i * modes + mode], ys, i)
        store_slot(h, new, mode)


@kernel
def _run_forward(
    thread: int, first: int, stop: int, width: Array,
    x: Array, dt: Array, A: Array, B: Array, C: Array, D: Array, z: Array, state: Array, stops: Array,
    y: Array, final_state: Array, scratch: Array,
) -> None:  # fmt: skip
    zero, (_, length, channels) = zeros(x, width), x.shape
    planes, h = _get_planes(scratch, thread, _STEP), get_row(scratch, thread, _Y + 1)
    for task in range(first, stop):
        n, task_start = locate_task(task, channels, _TASK_CHANNELS)
        for start in range(task_start, min(channels, task_start + _TASK_CHANNELS), count_lanes(zero)):
            begin = sequence_stop = 0
            while begin < length:
                if begin == sequence_stop:
                    sequence_stop = stops[n, begin] if stops.shape[0] else length
                    read_state(zero, state, n, start, A.shape[0], h)
                count = min(_CHUNK_LENGTH, sequence_stop - begin)
                for t in range(begin, begin + count):
                    prefetch(zero, get_row(z, n, t), start)
                    prefetch(zero, get_row(y, n, t), start)
                _load_chunk(zero, x, dt, load(zero, get_row(D), start, channels), n, begin, count, start, planes)
                _scan_chunk(zero, A, B, C, n, begin, count, start, planes, h, h)
                for i in range(count):
                    z_t = load(zero, get_row(z, n, begin + i), start, channels)
                    y_t = load_slot(zero, planes[2], i) * z_t * sigmoid(zero, z_t)
                    store(y_t, get_row(y, n, begin + i), start, channels)
                begin += count
            write_state(zero, final_state, n, start, A.shape[0], h)


@kernel
def _run_backward(
    thread: int, first: int, stop: int, width: Array, narrow_width: Array,
    x: Array, dt: Array, A: Array, B: Array, C: Array, D: Array, z: Array, state: Array, starts: Array,
    dy: Array, d_final_state: Array,
    dx: Array, d_dt: Array, dA: Array, dBC: Array, dD: Array, dz: Array, d_state: Array, scratch: Array, states: Array,
) -> None:  # fmt: skip
    """dBC is (tasks, 2, N, T). `states` is (threads, chunks + 1, N, lanes), with the state's gradient last."""
    zero, narrow, (_, length, channels), modes = zeros(x, width), zeros(x, narrow_width), x.shape, A.shape[0]
    steps, inputs, ys = planes = _get_planes(scratch, thread, _STEP)
    d_steps, d_inputs, dys = _get_planes(scratch, thread, _D_STEP)
    decays, old_states, dots = _get_planes(scratch, thread, _DECAY)
    d_states = get_row(states, thread, (length + _CHUNK_LENGTH - 1) // _CHUNK_LENGTH)
    for task in range(first, stop):
        n, task_start = locate_task(task, channels, _TASK_CHANNELS)
        for start in range(task_start, min(channels, task_start + _TASK_CHANNELS), count_lanes(zero)):
            skip, d_skip = load(zero, get_row(D), start, channels), zero
            end = sequence_start = length
            while end > 0:
                if end == sequence_start:
                    sequence_start = starts[n, end - 1] if starts.shape[0] else 0
                    read_state(zero, state, n, start, modes, get_row(states, thread, 0))
                    read_state(zero, d_final_state, n, start, modes, d_states)
                    for chunk in range((end - 1 - sequence_start) // _CHUNK_LENGTH):
                        begin = sequence_start + chunk * _CHUNK_LENGTH
                        _load_chunk(zero, x, dt, skip, n, begin, _CHUNK_LENGTH, start, planes)
                        old, new = get_row(states, thread, chunk), get_row(states, thread, chunk + 1)
                        _scan_chunk(zero, A, B, C, n, begin, _CHUNK_LENGTH, start, planes, old, new)

                chunk = (end - 1 - sequence_start) // _CHUNK_LENGTH
                begin = sequence_start + chunk * _CHUNK_LENGTH
                count, writes, reads = end - begin, get_row(B, n, begin), get_row(C, n, begin)
                _load_chunk(zero, x, dt, skip, n, begin, count, start, planes)
                for i in range(count):
                    z_t = load(zero, get_row(z, n, begin + i), start, channels)
                    dy_t = load(zero, get_row(dy, n, begin + i), start, channels)
                    store_slot(dy_t * z_t * sigmoid(zero, z_t), dys, i)
                    store_slot(zero, d_steps, i)
                    store_slot(zero, d_inputs, i)

                for mode in range(modes):
                    rate, d_rate = load(zero, get_row(A, mode), start, channels), zero
                    h, dh = load_slot(zero, get_row(states, thread, chunk), mode), load_slot(zero, d_states, mode)
                    for i in range(count):
                        decay = exp(load_slot(zero, steps, i) * rate)
                        store_slot(decay, decays, i)
                        store_slot(h, old_states, i)
                        h = decay * h + load_slot(zero, inputs, i) * writes[i * modes + mode]
                        store_slot(load_slot(zero, ys, i) + h * reads[i * modes + mode], ys, i)
                        simd.store_dot(h, load_slot(zero, dys, i), dots, _CHUNK_LENGTH + i)
                    for i in range(count - 1, -1, -1):
                        dh += load_slot(zero, dys, i) * reads[i * modes + mode]
                        simd.store_dot(dh, load_slot(zero, inputs, i), dots, i)
                        store_slot(load_slot(zero, d_inputs, i) + dh * writes[i * modes + mode], d_inputs, i)
                        dh *= load_slot(zero, decays, i)
                        d_exponent = dh * load_slot(zero, old_states, i)
                        store_slot(load_slot(zero, d_steps, i) + d_exponent * rate, d_steps, i)
                        d_rate += d_exponent * load_slot(zero, steps, i)
                    store_slot(dh, d_states, mode)
                    store_or_add(d_rate, get_row(dA, thread, mode), start, channels, True)
                    for part in range(2):  # dB, then dC.
                        for i in range(0, count, count_lanes(narrow)):
                            summed, target = (
                                simd.load_dots(narrow, dots, part * _CHUNK_LENGTH + i),
                                get_row(dBC, task, part, mode),
                            )
                            store_or_add(summed, target, begin + i, begin + count, start > task_start)

                for i in range(count):
                    t, d_input, d_y = begin + i, load_slot(zero, d_inputs, i), load_slot(zero, dys, i)
                    x_t = load(zero, get_row(x, n, t), start, channels)
                    z_t = load(zero, get_row(z, n, t), start, channels)
                    gate, slope = sigmoid(zero, z_t), sigmoid(zero, load(zero, get_row(dt, n, t), start, channels))
                    d_gate = load(zero, get_row(dy, n, t), start, channels) * load_slot(zero, ys, i)
                    store(d_gate * gate * (1 + z_t * (1 - gate)), get_row(dz, n, t), start, channels)
                    store(d_input * load_slot(zero, steps, i) + d_y * skip, get_row(dx, n, t), start, channels)
                    store((load_slot(zero, d_steps, i) + d_input * x_t) * slope, get_row(d_dt, n, t), start, channels)
                    d_skip += d_y * x_t
                end = begin
            store_or_add(d_skip, get_row(dD, thread), start, channels, True)
            write_state(zero, d_state, n, start, modes, d_states)


def _plan_launch(x: Tensor, A: Tensor) -> tuple[int, int, int]:
    """(thread_count, task_count, lane_count)."""
    task_count = len(x) * -(-x.shape[2] // _TASK_CHANNELS)
    thread_count = choose_thread_count(task_count, x.numel() * len(A) * _WORK_PER_STATE)
    return thread_count, task_count, simd.get_lane_count(TWO_REGISTERS, x.itemsize)


def forward(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, state: Tensor | None,
    mask: Tensor | None, seq_idx: Tensor | None, *, save: bool,
) -> tuple[list[Tensor], None]:  # fmt: skip
    inputs = (x, mask_step_logits(dt, mask), A, B, C, D, z, replace_none(state, x))
    thread_count, task_count, lane_count = _plan_launch(x, A)
    y, final_state = allocate_output(x, x.shape), allocate_output(x, inputs[-1].shape)
    scratch = allocate_scratch(x, thread_count, _Y + 1 + -(-len(A) // _CHUNK_LENGTH), _CHUNK_LENGTH, lane_count)
    _, stops = find_optional_bounds(seq_idx, x)
    run_tasks(_run_forward, thread_count, task_count, TWO_REGISTERS, *inputs, stops, y, final_state, scratch)
    return [y] if state is None else [y, final_state], None


def backward(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, state: Tensor | None,
    mask: Tensor | None, seq_idx: Tensor | None, *, saved: None, d_outputs: Gradients,
) -> Gradients:  # fmt: skip
    batch, length, channels = x.shape
    d_final_state, state = replace_none(None if state is None else d_outputs[1], x), replace_none(state, x)
    thread_count, task_count, lane_count = _plan_launch(x, A)
    dx, d_dt, dz = (allocate_output(x, x.shape) for _ in range(3))
    dA, dD = x.new_zeros(thread_count, *A.shape), x.new_zeros(thread_count, channels)
    dBC, d_state = allocate_output(x, (task_count, 2, len(A), length)), torch.empty_like(state)
    starts, _ = find_optional_bounds(seq_idx, x)
    run_tasks(
        _run_backward, thread_count, task_count, TWO_REGISTERS, _ONE_REGISTER,
        x, mask_step_logits(dt, mask), A, B, C, D, z, state, starts, d_outputs[0], d_final_state,
        dx, d_dt, dA, dBC, dD, dz, d_state,
        allocate_scratch(x, thread_count, _DOTS + 1, _CHUNK_LENGTH, lane_count),
        allocate_scratch(x, thread_count, -(-length // _CHUNK_LENGTH) + 1, len(A), lane_count),
    )  # fmt: skip
    dB, dC = (part.sum(1).mT.contiguous() for part in dBC.unflatten(0, (batch, -1)).unbind(2))
    return [dx, d_dt, dA.sum(0), dB, dC, dD.sum(0), dz, d_state]
