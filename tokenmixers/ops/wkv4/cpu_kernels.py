"""The Numba kernels of wkv4. A task is one vector's width of channels of one sample."""

from tokenmixers.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel
from tokenmixers.ops.cpu.scan_helpers import (
    PREFETCH_DISTANCE,
    get_token_index,
    is_sequence_start,
    load_slot,
    locate_task,
    store_or_add,
    store_slot,
)
from tokenmixers.ops.cpu.simd import count_lanes, exp, get_row, load, prefetch, store, where_greater, zeros
from tokenmixers.ops.wkv4.reference import EMPTY_EXPONENT

Average = tuple[Vector, Vector, Vector]
"""(numerator, denominator, p), with both sums scaled by exp(-p)."""


@inlined
def _compute_scales(old_p: Vector, log_w: Vector, new_p: Vector) -> tuple[Vector, Vector, Vector]:
    """The factors of two averages in exp(log_w) old + new, and the exponent of that sum."""
    p = where_greater(old_p + log_w, new_p, old_p + log_w, new_p)
    return exp(old_p - p + log_w), exp(new_p - p), p


@inlined
def _merge_averages(old: Average, log_w: Vector, new: Average) -> Average:
    old_scale, new_scale, p = _compute_scales(old[2], log_w, new[2])
    return old_scale * old[0] + new_scale * new[0], old_scale * old[1] + new_scale * new[1], p


@inlined
def _read_state(zero: Vector, state: Array, n: int, start: int, default_p: float) -> Average:
    if not state.shape[0]:
        return zero, zero, zero + default_p
    stop = state.shape[2]
    return (
        load(zero, get_row(state, n, 0), start, stop),
        load(zero, get_row(state, n, 1), start, stop),
        load(zero, get_row(state, n, 2), start, stop),
    )


@inlined
def _write_state(average: Average, state: Array, n: int, start: int) -> None:
    if state.shape[0]:
        for i in range(3):
            store(average[i], get_row(state, n, i), start, state.shape[2])


@inlined
def _load_average(zero: Vector, pointer: Pointer) -> Average:
    return load_slot(zero, pointer, 0), load_slot(zero, pointer, 1), load_slot(zero, pointer, 2)


@inlined
def _load_token(zero: Vector, k: Array, v: Array, n: int, t: int, prefetch_index: int, start: int) -> Average:
    """Token t as an average with weight exp(k_t)."""
    prefetch(zero, get_row(k, n, prefetch_index), start)
    prefetch(zero, get_row(v, n, prefetch_index), start)
    return load(zero, get_row(v, n, t), start, k.shape[2]), zero + 1, load(zero, get_row(k, n, t), start, k.shape[2])


@inlined
def _is_valid(mask: Array, n: int, t: int) -> bool:
    return mask.shape[0] == 0 or mask[n, t]


@inlined
def _record_averages(
    zero: Vector, past: Average, k: Array, v: Array, log_w: Vector, mask: Array, seq_idx: Array,
    n: int, start: int, reverse: int, history: Pointer,
) -> Average:  # fmt: skip
    """Write the average that precedes each token to `history` (T, 3, lanes), and return the final average."""
    length = k.shape[1]
    for step in range(length):
        t = get_token_index(step, length, reverse)
        if is_sequence_start(seq_idx, n, step, reverse):
            past = zero, zero, zero + EMPTY_EXPONENT
        for i in range(3):
            store_slot(past[i], history, 3 * t + i)
        if _is_valid(mask, n, t):
            prefetch_index = get_token_index(step + PREFETCH_DISTANCE, length, reverse)
            past = _merge_averages(past, log_w, _load_token(zero, k, v, n, t, prefetch_index, start))
    return past


@kernel
def forward(
    thread: int, first: int, stop: int, width: Array, direction_count: int,
    k: Array, v: Array, log_w: Array, u: Array, state: Array, mask: Array, seq_idx: Array,
    y: Array, final_state: Array, history: Array,
) -> None:  # fmt: skip
    """Shapes are those of `wkv4`; an omitted state, mask or seq_idx is empty. Scratch: history (T, 3, lanes)."""
    zero = zeros(v, width)
    _, length, channels = k.shape
    for task in range(first, stop):
        n, start = locate_task(task, channels, count_lanes(zero))
        decay, bonus = load(zero, get_row(log_w), start, channels), load(zero, get_row(u), start, channels)
        past = _read_state(zero, state, n, start, EMPTY_EXPONENT)
        if direction_count == 2:
            _record_averages(zero, past, k, v, decay, mask, seq_idx, n, start, 1, get_row(history, thread))
        for t in range(length):
            prefetch_index = min(t + PREFETCH_DISTANCE, length - 1)
            token = _load_token(zero, k, v, n, t, prefetch_index, start)
            prefetch(zero, get_row(y, n, prefetch_index), start)
            if is_sequence_start(seq_idx, n, t, 0):
                past = zero, zero, zero + EMPTY_EXPONENT
            output = _merge_averages(past, zero, (token[0], token[1], token[2] + bonus))
            if direction_count == 2:
                output = _merge_averages(_load_average(zero, get_row(history, thread, t)), zero, output)
            store(output[0] / output[1], get_row(y, n, t), start, channels)
            if _is_valid(mask, n, t):
                past = _merge_averages(past, decay, token)
        _write_state(past, final_state, n, start)


@kernel
def backward(
    thread: int, first: int, stop: int, width: Array, direction_count: int,
    k: Array, v: Array, log_w: Array, u: Array, state: Array, mask: Array, seq_idx: Array,
    dy: Array, d_final_state: Array,
    dk: Array, dv: Array, dlog_w: Array, du: Array, d_state: Array, history: Array,
) -> None:  # fmt: skip
    """dlog_w and du are (B, C). Scratch: history (directions, T, 3, lanes)."""
    zero = zeros(v, width)
    _, length, channels = k.shape
    for task in range(first, stop):
        n, start = locate_task(task, channels, count_lanes(zero))
        decay, bonus = load(zero, get_row(log_w), start, channels), load(zero, get_row(u), start, channels)
        initial = final = _read_state(zero, state, n, start, EMPTY_EXPONENT)
        for reverse in range(direction_count):
            averages = get_row(history, thread, reverse)
            final = _record_averages(zero, initial, k, v, decay, mask, seq_idx, n, start, reverse, averages)
        d_decay, d_bonus = zero, zero
        for reverse in range(direction_count):
            d_num, d_den, d_p = _read_state(zero, d_final_state, n, start, 0.0)
            # Exponents cancel everywhere but in the final state. Its gradient flows to the key that set it.
            d_p -= d_num * final[0] + d_den * final[1]
            for step in range(length - 1, -1, -1):
                t = get_token_index(step, length, reverse)
                prefetch_index = get_token_index(step - PREFETCH_DISTANCE, length, reverse)
                v_t, one, k_t = _load_token(zero, k, v, n, t, prefetch_index, start)
                prefetch(zero, get_row(dy, n, prefetch_index), start)
                prefetch(zero, get_row(dk, n, prefetch_index), start)
                prefetch(zero, get_row(dv, n, prefetch_index), start)
                dk_t, dv_t = zero, zero
                if _is_valid(mask, n, t):
                    past = _load_average(zero, get_row(history, thread, reverse, t))
                    old_scale, new_scale, _ = _compute_scales(past[2], decay, k_t)
                    d_old_p = where_greater(past[2] + decay, k_t, d_p, zero)
                    dk_t, dv_t = new_scale * (d_num * v_t + d_den) + (d_p - d_old_p), new_scale * d_num
                    d_num, d_den, d_p = old_scale * d_num, old_scale * d_den, d_old_p
                    d_decay += d_num * past[0] + d_den * past[1] + d_p

                    output = _merge_averages(past, zero, (v_t, one, k_t + bonus))
                    if direction_count == 2:
                        opposite = _load_average(zero, get_row(history, thread, 1 - reverse, t))
                        output = _merge_averages(opposite, zero, output)
                    y_t = output[0] / output[1]
                    d_output = load(zero, get_row(dy, n, t), start, channels) / output[1]
                    d_past = exp(past[2] - output[2]) * d_output
                    d_num, d_den = d_num + d_past, d_den - d_past * y_t
                    if not reverse:
                        d_current = exp(k_t + bonus - output[2]) * d_output
                        d_bonus += d_current * (v_t - y_t)
                        dk_t, dv_t = dk_t + d_current * (v_t - y_t), dv_t + d_current
                if is_sequence_start(seq_idx, n, step, reverse):
                    d_num, d_den, d_p = zero, zero, zero
                store_or_add(dk_t, get_row(dk, n, t), start, channels, reverse == 1)
                store_or_add(dv_t, get_row(dv, n, t), start, channels, reverse == 1)
            _write_state((d_num, d_den, d_p + d_num * initial[0] + d_den * initial[1]), d_state, n, start)
        store(d_decay, get_row(dlog_w, n), start, channels)
        store(d_bonus, get_row(du, n), start, channels)
