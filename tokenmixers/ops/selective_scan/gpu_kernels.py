"""Triton kernels of the selective scan.

A thread owns one channel of one segment of one sample. It keeps a chunk of tokens in registers, as tuples of
one-dimensional tensors, and scans the chunk once for each mode. So the scan needs no communication between threads,
and the number of modes is a run-time value. Between chunks the state is in a buffer that only its thread accesses.

The forward pass saves the state before each chunk, from which the backward pass recomputes that chunk.

Each chunk has an int32 of flags. Bit i says that its token i is valid, and bit CHUNK_SIZE + i that the token starts a
packed sequence. Only the binaries compiled with PACKED read the latter.
"""

# Triton builds tuples by concatenation only, which changes their types.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from tokenmixers.ops.gpu.activations import sigmoid, silu, silu_derivative, softplus
from tokenmixers.ops.gpu.precision import LOG2_E
from tokenmixers.ops.gpu.tiles import load_tile, store_tile

CHUNK_SIZE = tl.constexpr(16)
LANE_COUNT = tl.constexpr(32)
"""2 * CHUNK_SIZE: a chunk's gradients of B and C for one mode are reduced into one value for each lane of a warp."""
_MODE_TILE = tl.constexpr(16)

_kernel = triton.jit(
    do_not_specialize=[
        *("length", "channels", "modes", "segment_count", "segment_length", "block_count"),
        *("has_mask", "has_state", "saves_checkpoints", "B_strides", "C_strides"),
    ]
)


@triton.jit
def _locate_program(channels: tl.int32, segment_count: tl.int32, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's sample, segment, block of channels and channels."""
    block_count = tl.cdiv(channels, BLOCK)
    row, block = tl.program_id(0) // block_count, tl.program_id(0) % block_count
    return (row // segment_count).to(tl.int64), row % segment_count, block, block * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _locate_chunk(
    sample: tl.int64, first: tl.int32, length: tl.int32, channel: tl.tensor, channels: tl.int32, CHUNK: tl.constexpr
) -> tl.tuple:
    """For the chunk from token `first`: its index over all samples, and its (BLOCK, CHUNK) offsets and bounds mask."""
    index = tl.arange(0, CHUNK)[None, :]
    offset = (sample * length + first + index) * channels + channel[:, None]
    in_bounds = (channel[:, None] < channels) & (index < length - first)
    return sample * tl.cdiv(length, CHUNK) + first // CHUNK, offset, in_bounds


@triton.jit
def _load_step_logits(dt: tl.tensor, in_bounds: tl.tensor, chunk_flags: tl.int32) -> tl.tensor:
    """A tile of dt, with -inf, which is a step of 0, at masked tokens and beyond the sequence."""
    is_valid = (chunk_flags & (1 << tl.arange(0, dt.shape[1])[None, :])) != 0
    return tl.where(is_valid, load_tile(dt, in_bounds), -float("inf"))


@triton.jit
def _clear_at_reset(x: tl.tensor, chunk_flags: tl.int32, index: tl.constexpr, PACKED: tl.constexpr) -> tl.tensor:
    """x, or zeros if the chunk's token `index` starts a sequence."""
    if PACKED:
        x = tl.where(((chunk_flags >> (CHUNK_SIZE + index)) & 1) != 0, 0.0, x)
    return x


@triton.jit
def _unbind_columns(tile: tl.tensor) -> tl.tuple:
    """The columns of a tile. They are in different registers of the same threads, so this moves no data."""
    if tile.shape[1] == 1:
        columns = (tl.reshape(tile, (tile.shape[0],)),)
    else:
        left, right = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
        columns = _unbind_columns(left) + _unbind_columns(right)
    return columns


@triton.jit
def _stack_columns(columns: tl.tuple) -> tl.tensor:
    """The inverse of `_unbind_columns`."""
    if len(columns) == 1:
        tile = columns[0][:, None]
    else:
        halves = tl.join(_stack_columns(columns[: len(columns) // 2]), _stack_columns(columns[len(columns) // 2 :]))
        tile = tl.reshape(tl.permute(halves, (0, 2, 1)), (halves.shape[0], len(columns)))
    return tile


@triton.jit
def _load_coefficients(pointer: tl.tensor, BLOCK: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """One mode's B or C for each token of a chunk. Every thread loads all of them, four with each instruction."""
    WIDTH: tl.constexpr = min(CHUNK, 4)
    values = ()
    for i in tl.static_range(0, CHUNK, WIDTH):
        values += _unbind_columns(tl.load(pointer + i + tl.broadcast_to(tl.arange(0, WIDTH)[None, :], (BLOCK, WIDTH))))
    return values


@triton.jit
def _initialize_state(
    state: tl.tensor, initial_state: tl.tensor, has_state: tl.int32, A: tl.tensor, summaries: tl.tensor,
    summary_count: tl.int32, channel: tl.tensor, channels: tl.int32, modes: tl.int32, PACKED: tl.constexpr,
) -> None:  # fmt: skip
    """Write to `state` what `initial_state` becomes over the first `summary_count` of one sample's summaries."""
    for first_mode in range(0, modes, _MODE_TILE):
        mode = first_mode + tl.arange(0, _MODE_TILE)[:, None]
        offset, in_bounds = mode * channels + channel, (mode < modes) & (channel < channels)
        h = load_tile(initial_state + offset, in_bounds & (has_state != 0))
        rate, summary = load_tile(A + offset, in_bounds) * LOG2_E, summaries
        for _ in range(summary_count):
            step_sum = load_tile(summary + modes * channels + channel[None, :], channel < channels)
            if PACKED:
                h, step_sum = tl.where(step_sum < 0, 0.0, h), tl.where(step_sum < 0, 0.0, step_sum)
            h = tl.exp2(rate * step_sum) * h + load_tile(summary + offset, in_bounds)
            summary += (modes + 1) * channels
        tl.store(state + offset, h, in_bounds)
    tl.debug_barrier()  # The tile may assign a channel to another thread than the one that scans it.


@triton.jit
def _sum_over_channels(values: tl.tuple, BLOCK: tl.constexpr) -> tl.tensor:
    """The sums of LANE_COUNT tensors over their channels, as one tensor of shape (LANE_COUNT,).

    In each round a lane keeps half of its values and sends the other half to a partner. That takes 31 shuffles in
    all, where a `tl.sum` of each tensor takes 160.
    """
    SHAPE: tl.constexpr = (BLOCK // LANE_COUNT, LANE_COUNT)
    lane = tl.broadcast_to(tl.arange(0, LANE_COUNT)[None, :], SHAPE)
    for bit in tl.static_range(5):
        keeps_odd, halved = (lane & (1 << bit)) != 0, ()
        for i in tl.static_range(0, LANE_COUNT >> bit, 2):
            even, odd = tl.reshape(values[i], SHAPE), tl.reshape(values[i + 1], SHAPE)
            received = tl.gather(tl.where(keeps_odd, even, odd), lane ^ (1 << bit), 1)
            halved += (tl.where(keeps_odd, odd, even) + received,)
        values = halved
    return tl.sum(values[0], 0)


@_kernel
def transpose_kernel(
    B: tl.tensor, C: tl.tensor, mask: tl.tensor, seq_idx: tl.tensor | None, B_chunks: tl.tensor, C_chunks: tl.tensor,
    flags: tl.tensor, B_strides: tl.tuple, C_strides: tl.tuple, has_mask: tl.int32, length: tl.int32, modes: tl.int32,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Convert B and C to float32 (batch, chunks, N, CHUNK), and `mask` and `seq_idx` to each chunk's flags."""
    chunk, chunk_count = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    sample, index = chunk // chunk_count, tl.arange(0, CHUNK)
    token = chunk % chunk_count * CHUNK + index
    is_valid = tl.load(mask + sample * length + token, (token < length) & (has_mask != 0), token < length)
    bits = is_valid.to(tl.int32)
    if seq_idx is not None:
        ids, has_previous = seq_idx + sample * length + token, (token > 0) & (token < length)
        bits += (tl.load(ids, has_previous, 0) != tl.load(ids - 1, has_previous, 0)).to(tl.int32) << CHUNK_SIZE
    tl.store(flags + chunk, tl.sum(bits << index))
    for first_mode in range(0, modes, _MODE_TILE):
        mode = first_mode + tl.arange(0, _MODE_TILE)[:, None].to(tl.int64)
        for i in tl.static_range(2):
            strides = (B_strides, C_strides)[i]
            source = (B, C)[i] + sample * strides[0] + token * strides[1] + mode * strides[2]
            values = load_tile(source, (token < length) & (mode < modes))
            tl.store((B_chunks, C_chunks)[i] + (chunk * modes + mode) * CHUNK + index, values, mode < modes)


@_kernel
def summarize_kernel(
    x: tl.tensor, z: tl.tensor, dt: tl.tensor, flags: tl.tensor, A: tl.tensor, B: tl.tensor, summaries: tl.tensor,
    length: tl.int32, channels: tl.int32, modes: tl.int32,
    segment_count: tl.int32, segment_length: tl.int32, BACKWARD: tl.constexpr, BLOCK: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:  # fmt: skip
    """Write (batch, segments - 1, N + 1, channels): each segment's final state from zero, then the sum of its steps.

    That sum is -1 if a sequence starts in the segment, since no state then passes through it.
    With BACKWARD, x is dy, B is C, the state is the gradient of h, and the summaries start from the last segment.
    """
    sample, index, _, channel = _locate_program(channels, segment_count - 1, BLOCK)
    start = (segment_count - 1 - index if BACKWARD else index) * segment_length
    chunk_count = tl.cdiv(tl.minimum(segment_length, length - start), CHUNK_SIZE)
    summaries += (sample * (segment_count - 1) + index) * (modes + 1) * channels
    has_channel, step_sum, segment_flags = channel < channels, tl.zeros((BLOCK,), tl.float32), 0
    for iteration in range(chunk_count):
        first = start + (chunk_count - 1 - iteration if BACKWARD else iteration) * CHUNK_SIZE
        chunk, position, in_bounds = _locate_chunk(sample, first, length, channel, channels, CHUNK_SIZE)
        chunk_flags = tl.load(flags + chunk)
        step = softplus(_load_step_logits(dt + position, in_bounds, chunk_flags))
        scale = silu(load_tile(z + position, in_bounds)) if BACKWARD else step
        steps, inputs = _unbind_columns(step), _unbind_columns(scale * load_tile(x + position, in_bounds))
        step_sum += tl.sum(step, 1)
        segment_flags |= chunk_flags
        next_A = load_tile(A + channel, has_channel)
        for mode in range(modes):
            offset, rate = mode * channels + channel, next_A * LOG2_E
            next_A = load_tile(A + (offset + channels), has_channel & (mode + 1 < modes))
            h = load_tile(summaries + offset, has_channel & (iteration > 0))
            Bs = _load_coefficients(B + (chunk * modes + mode) * CHUNK_SIZE, BLOCK, CHUNK_SIZE)
            if BACKWARD:
                for i in tl.static_range(CHUNK_SIZE - 1, -1, -1):
                    h = _clear_at_reset(tl.exp2(steps[i] * rate) * (h + Bs[i] * inputs[i]), chunk_flags, i, PACKED)
            else:
                for i in tl.static_range(CHUNK_SIZE):
                    h = tl.fma(tl.exp2(steps[i] * rate), _clear_at_reset(h, chunk_flags, i, PACKED), Bs[i] * inputs[i])
            tl.store(summaries + offset, h, has_channel)
    if PACKED:
        step_sum = tl.where((segment_flags >> CHUNK_SIZE) != 0, -1.0, step_sum)
    tl.store(summaries + modes * channels + channel, step_sum, has_channel)


@_kernel
def forward_kernel(
    x: tl.tensor, dt: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, D: tl.tensor, z: tl.tensor,
    initial_state: tl.tensor, flags: tl.tensor, summaries: tl.tensor,
    y: tl.tensor, final_state: tl.tensor, scratch: tl.tensor, checkpoints: tl.tensor,
    has_state: tl.int32, saves_checkpoints: tl.int32, length: tl.int32, channels: tl.int32,
    modes: tl.int32, segment_count: tl.int32, segment_length: tl.int32, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:  # fmt: skip
    """The last segment keeps its state in `final_state`, and the others in `scratch`, shaped like `summaries`."""
    sample, segment, _, channel = _locate_program(channels, segment_count, BLOCK)
    has_channel, state_size, first_row = channel < channels, modes * channels, sample * (segment_count - 1)
    state = final_state + sample * state_size
    if segment < segment_count - 1:
        state = scratch + (first_row + segment) * (state_size + channels)
    summaries += first_row * (state_size + channels)
    initial_state += sample * state_size
    _initialize_state(state, initial_state, has_state, A, summaries, segment, channel, channels, modes, PACKED)
    skip = load_tile(D + channel, has_channel)
    for first in range(segment * segment_length, tl.minimum((segment + 1) * segment_length, length), CHUNK):
        chunk, position, in_bounds = _locate_chunk(sample, first, length, channel, channels, CHUNK)
        chunk_flags = tl.load(flags + chunk)
        step = softplus(_load_step_logits(dt + position, in_bounds, chunk_flags))
        x_tile, gate = load_tile(x + position, in_bounds), silu(load_tile(z + position, in_bounds))
        steps, inputs, ys = (
            _unbind_columns(step),
            _unbind_columns(step * x_tile),
            _unbind_columns(skip[:, None] * x_tile),
        )
        next_A, next_h = load_tile(A + channel, has_channel), load_tile(state + channel, has_channel)
        for mode in range(modes):
            offset, rate, h = mode * channels + channel, next_A * LOG2_E, next_h
            next_A = load_tile(A + (offset + channels), has_channel & (mode + 1 < modes))
            next_h = load_tile(state + (offset + channels), has_channel & (mode + 1 < modes))
            Bs = _load_coefficients(B + (chunk * modes + mode) * CHUNK, BLOCK, CHUNK)
            Cs = _load_coefficients(C + (chunk * modes + mode) * CHUNK, BLOCK, CHUNK)
            tl.store(checkpoints + chunk * state_size + offset, h, has_channel & (saves_checkpoints != 0))
            updated_ys = ()
            for i in tl.static_range(CHUNK):
                h = tl.fma(tl.exp2(steps[i] * rate), _clear_at_reset(h, chunk_flags, i, PACKED), Bs[i] * inputs[i])
                updated_ys += (ys[i] + Cs[i] * h,)
            ys = updated_ys
            tl.store(state + offset, h, has_channel)
        store_tile(y + position, _stack_columns(ys) * gate, in_bounds)


@_kernel
def backward_kernel(
    x: tl.tensor, dt: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, D: tl.tensor, z: tl.tensor,
    flags: tl.tensor, checkpoints: tl.tensor, dy: tl.tensor, d_final_state: tl.tensor, summaries: tl.tensor,
    dx: tl.tensor, d_dt: tl.tensor, dz: tl.tensor, d_initial_state: tl.tensor, scratch: tl.tensor,
    dAD_partial: tl.tensor, dBC_partial: tl.tensor,
    has_state: tl.int32, length: tl.int32, channels: tl.int32, modes: tl.int32,
    segment_count: tl.int32, segment_length: tl.int32, BLOCK: tl.constexpr, PACKED: tl.constexpr,
) -> None:  # fmt: skip
    """dAD_partial is (batch, segments, N + 1, channels), and dBC_partial (batch, chunks, blocks, N, CHUNK_SIZE, 2)."""
    sample, index, block, channel = _locate_program(channels, segment_count, BLOCK)
    has_channel, state_size, first_row = channel < channels, modes * channels, sample * (segment_count - 1)
    d_state = d_initial_state + sample * state_size
    if index < segment_count - 1:
        d_state = scratch + (first_row + index) * (state_size + channels)
    summaries += first_row * (state_size + channels)
    d_final_state += sample * state_size
    _initialize_state(d_state, d_final_state, has_state, A, summaries, index, channel, channels, modes, PACKED)
    dAD_partial += (sample * segment_count + index) * (state_size + channels)
    start = (segment_count - 1 - index) * segment_length
    chunk_count = tl.cdiv(tl.minimum(segment_length, length - start), CHUNK_SIZE)
    skip, d_skip = load_tile(D + channel, has_channel), tl.zeros((BLOCK,), tl.float32)
    for iteration in range(chunk_count):
        first = start + (chunk_count - 1 - iteration) * CHUNK_SIZE
        chunk, position, in_bounds = _locate_chunk(sample, first, length, channel, channels, CHUNK_SIZE)
        checkpoint = checkpoints + chunk * state_size
        next_A, next_h = load_tile(A + channel, has_channel), load_tile(checkpoint + channel, has_channel)
        chunk_flags = tl.load(flags + chunk)
        logit = _load_step_logits(dt + position, in_bounds, chunk_flags)
        x_tile, z_tile = load_tile(x + position, in_bounds), load_tile(z + position, in_bounds)
        dy_tile = load_tile(dy + position, in_bounds)
        step, step_slope = softplus(logit), sigmoid(logit)
        d_read, gate_slope = dy_tile * silu(z_tile), dy_tile * silu_derivative(z_tile)
        d_skip += tl.sum(d_read * x_tile, 1)
        steps, inputs, d_reads = _unbind_columns(step), _unbind_columns(step * x_tile), _unbind_columns(d_read)
        reads, d_inputs = _unbind_columns(skip[:, None] * x_tile), _unbind_columns(tl.zeros_like(step))
        d_steps = d_inputs
        for mode in range(modes):
            offset, A_mode, rate, hs, decays = mode * channels + channel, next_A, next_A * LOG2_E, (next_h,), ()
            next_A = load_tile(A + (offset + channels), has_channel & (mode + 1 < modes))
            next_h = load_tile(checkpoint + (offset + channels), has_channel & (mode + 1 < modes))
            Bs = _load_coefficients(B + (chunk * modes + mode) * CHUNK_SIZE, BLOCK, CHUNK_SIZE)
            Cs = _load_coefficients(C + (chunk * modes + mode) * CHUNK_SIZE, BLOCK, CHUNK_SIZE)
            dh = load_tile(d_state + offset, has_channel)
            dA = load_tile(dAD_partial + offset, has_channel & (iteration > 0))
            for i in tl.static_range(CHUNK_SIZE):
                decays += (tl.exp2(steps[i] * rate),)
                hs += (tl.fma(decays[i], _clear_at_reset(hs[i], chunk_flags, i, PACKED), Bs[i] * inputs[i]),)
            updated_reads, updated_d_inputs, updated_d_steps, dBC = (), (), (), ()
            for i in tl.static_range(CHUNK_SIZE - 1, -1, -1):
                dh += Cs[i] * d_reads[i]
                dBC = (dh * inputs[i], hs[i + 1] * d_reads[i]) + dBC
                updated_reads = (reads[i] + Cs[i] * hs[i + 1],) + updated_reads
                updated_d_inputs = (d_inputs[i] + dh * Bs[i],) + updated_d_inputs
                dh = _clear_at_reset(dh * decays[i], chunk_flags, i, PACKED)
                d_exponent = _clear_at_reset(dh * hs[i], chunk_flags, i, PACKED)
                updated_d_steps = (d_steps[i] + d_exponent * A_mode,) + updated_d_steps
                dA += d_exponent * steps[i]
            reads, d_inputs, d_steps = updated_reads, updated_d_inputs, updated_d_steps
            tl.store(d_state + offset, dh, has_channel)
            tl.store(dAD_partial + offset, dA, has_channel)
            row = (chunk * tl.cdiv(channels, BLOCK) + block) * modes + mode
            tl.store(dBC_partial + row * LANE_COUNT + tl.arange(0, LANE_COUNT), _sum_over_channels(dBC, BLOCK))
        d_input = _stack_columns(d_inputs)
        store_tile(dx + position, d_input * step + d_read * skip[:, None], in_bounds)
        store_tile(d_dt + position, (_stack_columns(d_steps) + d_input * x_tile) * step_slope, in_bounds)
        store_tile(dz + position, _stack_columns(reads) * gate_slope, in_bounds)
    tl.store(dAD_partial + state_size + channel, d_skip, has_channel)


@_kernel
def sum_coefficient_gradients_kernel(
    dBC_partial: tl.tensor, dB: tl.tensor, dC: tl.tensor, length: tl.int32, modes: tl.int32, block_count: tl.int32
) -> None:
    """Sum dBC_partial over the blocks of channels, into (batch, T, N) tensors. A program takes one chunk."""
    chunk, chunk_count = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK_SIZE)
    token = chunk % chunk_count * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)[None, :]
    for first_mode in range(0, modes, _MODE_TILE):
        mode = first_mode + tl.arange(0, _MODE_TILE)[:, None]
        total = tl.zeros((_MODE_TILE, LANE_COUNT), tl.float32)
        for block in tl.range(block_count, loop_unroll_factor=4):
            row = (chunk * block_count + block) * modes + mode
            total += load_tile(dBC_partial + row * LANE_COUNT + tl.arange(0, LANE_COUNT), mode < modes)
        dB_tile, dC_tile = tl.split(tl.reshape(total, (_MODE_TILE, CHUNK_SIZE, 2)))
        offset, in_bounds = (chunk // chunk_count * length + token) * modes + mode, (token < length) & (mode < modes)
        store_tile(dB + offset, dB_tile, in_bounds)
        store_tile(dC + offset, dC_tile, in_bounds)
