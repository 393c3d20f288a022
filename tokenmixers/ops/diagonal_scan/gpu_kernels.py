"""Triton kernels of the diagonal scan.

A program holds the state of a few channels in registers, as a (MODES, BLOCK) tile, and scans one segment of one
sample. Tokens are loaded one group ahead of the arithmetic.

The backward pass needs no saved states. With G_t, the gradient of h_t, and Q_t = G_{t+1} + conj(w) Q_{t+1}, a segment
that starts from h_{-1} has dc = sum_t u_t G_t and dw = conj(c) sum_t u_t Q_t + conj(h_{-1}) Q_{-1}.

For packed sequences, `starts` and `stops` (B, T) give the bounds of each token's sequence. A program scans each
sequence's part of its segment separately, so the inner loops never meet a boundary. Otherwise both are None.
"""

# Triton builds tuples by concatenation only, which changes their types.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tokenmixers.ops.diagonal_scan.gpu_complex import (
    conjugate,
    load_complex,
    multiply,
    multiply_add,
    raise_to_power,
    select,
    store_complex,
)
from tokenmixers.ops.gpu.tiles import load_tile, store_tile

_kernel = triton.jit(
    do_not_specialize=[
        *("length", "channels", "modes", "segment_count", "segment_length"),
        *("has_lengths", "has_state", "has_d_state"),
    ]
)


@triton.jit
def _locate_program(
    lengths: tl.tensor, has_lengths: tl.int32, length: tl.int32, channels: tl.int32, modes: tl.int32,
    segment_count: tl.int32, MODES: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sample, its number of valid tokens, the segment, the channels, and the layout of a (2, N, C) array."""
    block_count = tl.cdiv(channels, BLOCK)
    row, channel = (
        tl.program_id(0) // block_count,
        tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)[None, :],
    )
    sample, mode = (row // segment_count).to(tl.int64), tl.arange(0, MODES)[:, None]
    valid_length = tl.minimum(tl.maximum(tl.load(lengths + sample, has_lengths != 0, length), 0), length).to(tl.int32)
    layout = (mode * channels + channel, (mode < modes) & (channel < channels), modes * channels)
    return sample, valid_length, row % segment_count, channel, layout


@triton.jit
def _load_bound(
    bounds: tl.tensor | None, sample: tl.int64, length: tl.int32, token: tl.int32, default: tl.int32
) -> tl.int32:
    """A token's entry in `starts` or `stops`, or `default` if the row is one sequence."""
    if bounds is not None:
        default = tl.load(bounds + sample * length + tl.maximum(token, 0))
    return default


@triton.jit
def _load_group(
    pointer: tl.tensor, first: tl.int32, count: tl.int32, stride: tl.int32, has_channel: tl.tensor, GROUP: tl.constexpr
) -> tl.tuple:
    """GROUP tokens from `first`, in their own dtype. Those before 0 or from `count` on are 0."""
    tokens, pointer = (), pointer + tl.cast(first, tl.int64) * stride
    for i in tl.static_range(GROUP):
        tokens += (tl.load(pointer + i * stride, has_channel & (first + i >= 0) & (first + i < count), 0.0),)
    return tokens


@triton.jit
def _combine_summaries(
    state: tl.tuple, w: tl.tuple, scale: tl.tuple, summaries: tl.tensor, first_row: tl.int64, first: tl.int32,
    stop: tl.int32, layout: tl.tuple, valid_length: tl.int32, segment_count: tl.int32, segment_length: tl.int32,
    REVERSE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Apply state = w^(the segment's valid tokens) state + scale summary for the summaries from `first` to `stop`."""
    if stop > first:
        full, partial = raise_to_power(w, segment_length), raise_to_power(w, valid_length % segment_length)
        for index in range(first, stop):
            remaining = valid_length - (segment_count - 1 - index if REVERSE else index) * segment_length
            added = multiply(scale, load_complex(summaries, first_row + index, layout))
            updated = multiply_add(select(remaining >= segment_length, full, partial), state, added)
            state = select(remaining > 0, updated, state)
    return state


@_kernel
def summarize_kernel(
    u: tl.tensor, w: tl.tensor, summaries: tl.tensor, starts: tl.tensor | None, stops: tl.tensor | None,
    lengths: tl.tensor, has_lengths: tl.int32, length: tl.int32,
    channels: tl.int32, modes: tl.int32, segment_count: tl.int32, segment_length: tl.int32,
    REVERSE: tl.constexpr, MODES: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Write (B, segments - 1, 2, N, C): the result of h = w h + u over each segment's last sequence, from 0.

    With REVERSE, u is dy, w is conjugated, and both the segments and their tokens are taken from the end.
    """
    sample, valid_length, index, channel, layout = _locate_program(
        lengths, has_lengths, length, channels, modes, segment_count - 1, MODES, BLOCK
    )
    start = (segment_count - 1 - index if REVERSE else index) * segment_length
    count = tl.maximum(tl.minimum(segment_length, valid_length - start), 0)
    if starts is not None:
        if REVERSE:
            count = tl.minimum(count, tl.load(stops + sample * length + start) - start)
        else:
            skipped = tl.maximum(tl.load(starts + sample * length + start + segment_length - 1) - start, 0)
            start, count = start + skipped, tl.maximum(count - skipped, 0)
    decay = conjugate(load_complex(w, 0, layout)) if REVERSE else load_complex(w, 0, layout)
    u += (sample * length + (start + count - 1 if REVERSE else start)) * channels + channel
    stride, h = -channels if REVERSE else channels, (tl.zeros_like(decay[0]), tl.zeros_like(decay[0]))
    padding = tl.cdiv(count, GROUP) * GROUP - count  # Leading zeros leave the zero state unchanged.
    next_us = _load_group(u, -padding, count, stride, channel < channels, GROUP)
    for first in range(-padding, count, GROUP):
        us, next_us = next_us, _load_group(u, first + GROUP, count, stride, channel < channels, GROUP)
        for i in tl.static_range(GROUP):
            h = multiply_add(decay, h, (us[i].to(tl.float32), 0.0))
    store_complex(summaries, sample * (segment_count - 1) + index, layout, h)


@triton.jit
def _scan_forward(
    h: tl.tuple, w: tl.tuple, c: tl.tuple, D: tl.tensor, u: tl.tensor, y: tl.tensor, start: tl.int32, stop: tl.int32,
    stride: tl.int32, has_channel: tl.tensor, GROUP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Scan the tokens from `start` to `stop`, a whole number of groups."""
    next_us = _load_group(u, start, stop, stride, has_channel, GROUP)
    for first in range(start, stop, GROUP):
        us, next_us = next_us, _load_group(u, first + GROUP, stop, stride, has_channel, GROUP)
        for i in tl.static_range(GROUP):
            u_t = us[i].to(tl.float32)
            h = multiply_add(w, h, (c[0] * u_t, c[1] * u_t))
            y_t = tl.sum(h[0], 0, keep_dims=True) + D * u_t
            store_tile(y + tl.cast(first, tl.int64) * stride + i * stride, y_t, has_channel)
    return h


@triton.jit
def _scan_range(
    h: tl.tuple, w: tl.tuple, c: tl.tuple, D: tl.tensor, u: tl.tensor, y: tl.tensor, start: tl.int32, stop: tl.int32,
    channels: tl.int32, has_channel: tl.tensor, GROUP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`_scan_forward` for any number of tokens."""
    grouped = start + tl.maximum(stop - start, 0) // GROUP * GROUP
    h = _scan_forward(h, w, c, D, u, y, start, grouped, channels, has_channel, GROUP)
    return _scan_forward(h, w, c, D, u, y, grouped, stop, channels, has_channel, 1)


@_kernel
def forward_kernel(
    u: tl.tensor, w: tl.tensor, c: tl.tensor, D: tl.tensor, initial_state: tl.tensor, summaries: tl.tensor,
    y: tl.tensor, final_state: tl.tensor, has_state: tl.int32,
    starts: tl.tensor | None, stops: tl.tensor | None, lengths: tl.tensor, has_lengths: tl.int32,
    length: tl.int32, channels: tl.int32, modes: tl.int32, segment_count: tl.int32, segment_length: tl.int32,
    MODES: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    sample, valid_length, segment, channel, layout = _locate_program(
        lengths, has_lengths, length, channels, modes, segment_count, MODES, BLOCK
    )
    has_channel, start = channel < channels, segment * segment_length
    decay, gain, skip = load_complex(w, 0, layout), load_complex(c, 0, layout), load_tile(D + channel, has_channel)
    h = _combine_summaries(
        load_complex(initial_state, sample, layout, has_state != 0), decay, gain, summaries,
        sample * (segment_count - 1), _load_bound(starts, sample, length, start, 0) // segment_length, segment,
        layout, valid_length, segment_count, segment_length, False,
    )  # fmt: skip
    stop, offset = tl.minimum(start + segment_length, valid_length), sample * length * channels + channel
    u, y = u + offset, y + offset
    if starts is None:
        h = _scan_range(h, decay, gain, skip, u, y, start, stop, channels, has_channel, GROUP)
    else:
        while start < stop:
            end = tl.minimum(tl.load(stops + sample * length + start), stop)
            _scan_range(h, decay, gain, skip, u, y, start, end, channels, has_channel, GROUP)
            h, start = (tl.zeros_like(h[0]), tl.zeros_like(h[0])), end
    if (has_state != 0) & (segment == segment_count - 1):
        store_complex(final_state, sample, layout, h)


@triton.jit
def _scan_backward(
    carried: tl.tuple, w: tl.tuple, c: tl.tuple, D: tl.tensor, u: tl.tensor, dy: tl.tensor, du: tl.tensor,
    start: tl.int32, stop: tl.int32, stride: tl.int32, has_channel: tl.tensor, GROUP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`_scan_forward` for the gradients. `w` is conjugated, and dh is the gradient that later tokens give h."""
    dh, Q, uG_sum, uQ_sum, dD = carried
    next_us = _load_group(u, start, stop, stride, has_channel, GROUP)
    next_dys = _load_group(dy, start, stop, stride, has_channel, GROUP)
    for first in range(start, stop, GROUP):
        us, next_us = next_us, _load_group(u, first + GROUP, stop, stride, has_channel, GROUP)
        dys, next_dys = next_dys, _load_group(dy, first + GROUP, stop, stride, has_channel, GROUP)
        for i in tl.static_range(GROUP):
            u_t, dy_t = us[i].to(tl.float32), dys[i].to(tl.float32)
            G = (dh[0] + dy_t, dh[1])
            uG_sum = (uG_sum[0] + u_t * G[0], uG_sum[1] + u_t * G[1])
            uQ_sum = (uQ_sum[0] + u_t * Q[0], uQ_sum[1] + u_t * Q[1])
            dh, Q, dD = multiply(w, G), multiply_add(w, Q, G), dD + u_t * dy_t
            du_t = tl.sum(c[0] * G[0] + c[1] * G[1], 0, keep_dims=True) + D * dy_t
            store_tile(du + tl.cast(first, tl.int64) * stride + i * stride, du_t, has_channel)
    return dh, Q, uG_sum, uQ_sum, dD


@triton.jit
def _scan_range_backward(
    carried: tl.tuple, w: tl.tuple, c: tl.tuple, D: tl.tensor, u: tl.tensor, dy: tl.tensor, du: tl.tensor,
    start: tl.int32, stop: tl.int32, channels: tl.int32, has_channel: tl.tensor, GROUP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`_scan_backward` over the tokens from `stop` - 1 down to `start`."""
    count, last = tl.maximum(stop - start, 0), tl.cast(stop - 1, tl.int64) * channels
    u, dy, du, grouped = u + last, dy + last, du + last, count // GROUP * GROUP
    carried = _scan_backward(carried, w, c, D, u, dy, du, 0, grouped, -channels, has_channel, GROUP)
    return _scan_backward(carried, w, c, D, u, dy, du, grouped, count, -channels, has_channel, 1)


@_kernel
def backward_kernel(
    u: tl.tensor, w: tl.tensor, c: tl.tensor, D: tl.tensor, initial_state: tl.tensor, summaries: tl.tensor,
    dy: tl.tensor, d_final_state: tl.tensor, d_summaries: tl.tensor,
    du: tl.tensor, d_initial_state: tl.tensor, partial_sums: tl.tensor,
    has_state: tl.int32, has_d_state: tl.int32,
    starts: tl.tensor | None, stops: tl.tensor | None, lengths: tl.tensor, has_lengths: tl.int32,
    length: tl.int32, channels: tl.int32, modes: tl.int32, segment_count: tl.int32, segment_length: tl.int32,
    MODES: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """`partial_sums` has a row of dw, dc and dD for each segment of each sample."""
    sample, valid_length, segment, channel, layout = _locate_program(
        lengths, has_lengths, length, channels, modes, segment_count, MODES, BLOCK
    )
    has_channel, start, first_row = channel < channels, segment * segment_length, sample * (segment_count - 1)
    decay, gain = conjugate(load_complex(w, 0, layout)), load_complex(c, 0, layout)
    stop, offset = tl.minimum(start + segment_length, valid_length), sample * length * channels + channel
    last_segment = (_load_bound(stops, sample, length, stop - 1, length) - 1) // segment_length
    dh = _combine_summaries(
        load_complex(d_final_state, sample, layout, has_d_state != 0), decay, decay, d_summaries,
        first_row, segment_count - 1 - last_segment, segment_count - 1 - segment,
        layout, valid_length, segment_count, segment_length, True,
    )  # fmt: skip
    skip, zero = load_tile(D + channel, has_channel), (tl.zeros_like(dh[0]), tl.zeros_like(dh[0]))
    carried, u, dy, du = (dh, zero, zero, zero, tl.zeros_like(skip)), u + offset, dy + offset, du + offset
    if starts is None:
        carried = _scan_range_backward(carried, decay, gain, skip, u, dy, du, start, stop, channels, has_channel, GROUP)
    else:
        while start < stop:
            begin = tl.maximum(tl.load(starts + sample * length + stop - 1), start)
            dh, Q, dc, uQ_sum, dD = _scan_range_backward(
                carried, decay, gain, skip, u, dy, du, begin, stop, channels, has_channel, GROUP
            )
            carried, stop = (zero, select(begin == start, Q, zero), dc, uQ_sum, dD), begin
    dh, Q, dc, uQ_sum, dD = carried
    if (has_state != 0) & (segment == 0):
        store_complex(d_initial_state, sample, layout, dh)
    h = _combine_summaries(
        load_complex(initial_state, sample, layout, has_state != 0), conjugate(decay), gain, summaries,
        first_row, _load_bound(starts, sample, length, start, 0) // segment_length, segment,
        layout, valid_length, segment_count, segment_length, False,
    )  # fmt: skip
    partial_sums += (sample * segment_count + segment) * (4 * modes + 1) * channels
    store_complex(partial_sums, 0, layout, multiply_add(conjugate(gain), uQ_sum, multiply(conjugate(h), Q)))
    store_complex(partial_sums, 1, layout, dc)
    tl.store(partial_sums + 4 * modes * channels + channel, dD, has_channel)
