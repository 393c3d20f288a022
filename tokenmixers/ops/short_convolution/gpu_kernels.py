"""Triton kernels of the short convolution and of its history.

A program takes a block of channels over a range of one sample's tokens. It loads each token once, and keeps the last
SIZE in registers as a tuple. Tokens are loaded GROUP at a time, so that several loads are in flight.
"""

# Triton builds tuples by concatenation only, which changes their types.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from tokenmixers.ops.gpu.activations import silu, silu_derivative
from tokenmixers.ops.gpu.tiles import load_tile, store_tile

_kernel = triton.jit(do_not_specialize=["length", "tokens_per_program", "has_bias", "has_history", "history_length"])


@triton.jit
def _locate_program(
    length: tl.int32, tokens_per_program: tl.int32, channels: tl.int32, BLOCK: tl.constexpr
) -> tl.tuple:
    """This program's row of partial sums, sample, first token, end token and channels."""
    block_count, range_count = tl.cdiv(channels, BLOCK), tl.cdiv(length, tokens_per_program)
    row, channel = tl.program_id(0) // block_count, tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)
    start = row % range_count * tokens_per_program
    stop = tl.minimum(start + tokens_per_program, length)
    return row.to(tl.int64), (row // range_count).to(tl.int64), start, stop, channel


@triton.jit
def _load_rows(
    pointer: tl.tensor, first: tl.int32, stop: tl.int32, channel: tl.tensor, channels: tl.int32, COUNT: tl.constexpr
) -> tl.tuple:
    """COUNT rows of a matrix from row `first`. Those before 0 or from `stop` on are 0."""
    rows = ()
    for i in tl.static_range(COUNT):
        in_bounds = (channel < channels) & (first + i >= 0) & (first + i < stop)
        rows += (load_tile(pointer + tl.cast(first + i, tl.int64) * channels + channel, in_bounds),)
    return rows


@triton.jit
def _load_window(
    x: tl.tensor, history: tl.tensor, has_history: tl.int32, start: tl.int32, channel: tl.tensor, channels: tl.int32,
    SIZE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The SIZE tokens before `start`. The first is beyond the convolution's reach."""
    tokens = _load_rows(x, start - SIZE, start, channel, channels, SIZE)
    earlier, window = _load_rows(history, start - 1, (SIZE - 1) * has_history, channel, channels, SIZE), ()
    for k in tl.static_range(SIZE):
        window += (tokens[k] + earlier[k],)
    return window


@triton.jit
def _load_ids(
    seq_idx: tl.tensor | None, sample: tl.int64, first: tl.int32, length: tl.int32, COUNT: tl.constexpr
) -> tl.tuple:
    """COUNT values of `seq_idx` from token `first`, clamped to the row, or an empty tuple if it is None."""
    ids = ()
    if seq_idx is not None:
        for i in tl.static_range(COUNT):
            ids += (tl.load(seq_idx + sample * length + tl.minimum(tl.maximum(first + i, 0), length - 1)),)
    return ids


@triton.jit
def _select_sequence(
    rows: tl.tuple, ids: tl.tuple, first: tl.constexpr, step: tl.constexpr, own: tl.constexpr
) -> tl.tuple:
    """`rows`, with zeros for each row k whose ids[first + step k] differs from ids[own]."""
    selected = ()
    for k in tl.static_range(len(rows)):
        if len(ids) > 0:
            selected += (tl.where(ids[first + step * k] == ids[own], rows[k], 0.0),)
        else:
            selected += (rows[k],)
    return selected


@triton.jit
def _convolve_window(total: tl.tensor, taps: tl.tuple, window: tl.tuple) -> tl.tensor:
    for k in tl.static_range(len(taps)):
        total += taps[k] * window[k]
    return total


@_kernel
def forward_kernel(
    x: tl.tensor, taps: tl.tensor, bias: tl.tensor, history: tl.tensor, seq_idx: tl.tensor | None, y: tl.tensor,
    has_bias: tl.int32, has_history: tl.int32, length: tl.int32, tokens_per_program: tl.int32, channels: tl.int32,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    _, sample, start, stop, channel = _locate_program(length, tokens_per_program, channels, BLOCK)
    x, y = x + sample * length * channels, y + sample * length * channels
    history += sample * (SIZE - 1) * channels
    weights = _load_rows(taps, 0, SIZE, channel, channels, SIZE)
    offset = load_tile(bias + channel, (channel < channels) & (has_bias != 0))
    window = _load_window(x, history, has_history, start, channel, channels, SIZE)
    for first in range(start, stop, GROUP):
        tokens = _load_rows(x, first, stop, channel, channels, GROUP)
        ids = _load_ids(seq_idx, sample, first - (SIZE - 1), length, GROUP + SIZE - 1)
        for i in tl.static_range(GROUP):
            window = window[1:] + (tokens[i],)
            inputs = _select_sequence(window, ids, i, 1, i + SIZE - 1)
            pointer = y + tl.cast(first + i, tl.int64) * channels + channel
            store_tile(
                pointer, silu(_convolve_window(offset, weights, inputs)), (channel < channels) & (first + i < stop)
            )


@_kernel
def backward_kernel(
    x: tl.tensor, taps: tl.tensor, bias: tl.tensor, history: tl.tensor, seq_idx: tl.tensor | None, dy: tl.tensor,
    dx: tl.tensor, d_history: tl.tensor, partial_sums: tl.tensor, partial_width: tl.int32,
    has_bias: tl.int32, has_history: tl.int32, length: tl.int32, tokens_per_program: tl.int32, channels: tl.int32,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """dx lags dy by SIZE - 1 tokens, so a program reads that many tokens beyond its range."""
    row, sample, start, stop, channel = _locate_program(length, tokens_per_program, channels, BLOCK)
    x, dy, dx = x + sample * length * channels, dy + sample * length * channels, dx + sample * length * channels
    history, d_history = history + sample * (SIZE - 1) * channels, d_history + sample * (SIZE - 1) * channels
    has_channel, read_stop = channel < channels, tl.minimum(stop + SIZE - 1, length)
    weights = _load_rows(taps, 0, SIZE, channel, channels, SIZE)
    offset = load_tile(bias + channel, has_channel & (has_bias != 0))
    window = _load_window(x, history, has_history, start, channel, channels, SIZE)
    zero, d_sums = tl.zeros((BLOCK,), tl.float32), ()
    for _ in tl.static_range(SIZE):
        d_sums += (zero,)
    d_weights, d_offset = d_sums, zero
    for first in range(start, stop + SIZE - 1, GROUP):
        tokens = _load_rows(x, first, read_stop, channel, channels, GROUP)
        gradients = _load_rows(dy, first, read_stop, channel, channels, GROUP)
        ids = _load_ids(seq_idx, sample, first - (SIZE - 1), length, GROUP + SIZE - 1)
        for i in tl.static_range(GROUP):
            window = window[1:] + (tokens[i],)
            inputs = _select_sequence(window, ids, i, 1, i + SIZE - 1)
            d_sums = (gradients[i] * silu_derivative(_convolve_window(offset, weights, inputs)),) + d_sums[: SIZE - 1]
            d_sum, updated = tl.where(first + i < stop, d_sums[0], 0.0), ()
            for k in tl.static_range(SIZE):
                updated += (d_weights[k] + d_sum * inputs[k],)
            d_weights, d_offset = updated, d_offset + d_sum
            token = tl.cast(first + i - (SIZE - 1), tl.int64)
            d_token = _convolve_window(zero, weights, _select_sequence(d_sums, ids, i + SIZE - 1, -1, i))
            store_tile(dx + token * channels + channel, d_token, has_channel & (token >= start) & (token < stop))
            is_history = has_channel & (token < 0) & (start == 0) & (has_history != 0)
            store_tile(d_history + (token + SIZE - 1) * channels + channel, d_token, is_history)
    partial_sums += row * partial_width + channel
    for k in tl.static_range(SIZE):
        tl.store(partial_sums + k * channels, d_weights[k], has_channel)
    tl.store(partial_sums + SIZE * channels, d_offset, has_channel & (has_bias != 0))


@_kernel
def history_kernel(
    history: tl.tensor, x: tl.tensor, lengths: tl.tensor | None, next_history: tl.tensor,
    history_length: tl.int32, length: tl.int32, channels: tl.int32, BACKWARD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Copy one row of `next_history` from its source in `history` or `x`. With BACKWARD, copy it to its source."""
    _, sample, index, _, channel = _locate_program(history_length, 1, channels, BLOCK)
    position = index + (length if lengths is None else tl.minimum(tl.maximum(tl.load(lengths + sample), 0), length))
    history += (sample * history_length + position) * channels + channel
    x += (sample * length + position - history_length) * channels + channel
    next_history += (sample * history_length + index) * channels + channel
    in_history = (channel < channels) & (position < history_length)
    in_x = (channel < channels) & (position >= history_length)
    if BACKWARD:
        gradient = load_tile(next_history, channel < channels)
        store_tile(history, gradient, in_history)
        store_tile(x, gradient, in_x)
    else:
        store_tile(next_history, load_tile(history, in_history) + load_tile(x, in_x), channel < channels)
