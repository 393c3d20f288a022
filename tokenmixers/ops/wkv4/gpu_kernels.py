"""The forward and the backward kernel of wkv4. With SUMMARIZE, each writes only the summaries of its segment.

The gradient of the state's two sums is called the adjoint. It is a decayed sum too, in the opposite direction. Its
exponent is minus the state's, so it decays by the factors of the forward scan and needs no exponentials of its own.
"""

import triton
import triton.language as tl

from tokenmixers.ops.gpu.precision import exp
from tokenmixers.ops.gpu.tiles import load_tile, store_tile
from tokenmixers.ops.wkv4.gpu_scan import (
    CHANNEL_BLOCK,
    Average,
    Segment,
    combine_summaries,
    compute_output,
    compute_segment_decay,
    count_valid_tokens,
    create_empty_average,
    get_boundary_row,
    get_chunk,
    get_token_pointer,
    load_average,
    load_chunk,
    load_resets,
    locate_segment,
    rescan_chunk,
    reset_average,
    scan_chunk,
    store_average,
    store_summary,
)

_RUNTIME_ARGUMENTS = ["mask", "has_state", "length", "segment_count", "segment_chunks"]


@triton.jit
def _store_token(
    pointer: tl.tensor, x: tl.tensor, segment: Segment, chunk: tl.tensor, i: tl.constexpr,
    ACCUMULATE: tl.constexpr, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    pointer = get_token_pointer(pointer, segment, chunk, i, CONFIG)
    in_bounds = segment.in_bounds & (i < segment.length - chunk * CONFIG.chunk_length)
    store_tile(pointer, x + load_tile(pointer, in_bounds) if ACCUMULATE else x, in_bounds)


@triton.jit
def _scan_segment(
    state: Average, segment: Segment, DIRECTION: tl.constexpr, STORE_BOUNDARIES: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[Average, tl.tensor]:
    """The state after the segment, and its number of unmasked tokens."""
    token_count = 0
    for step in range(segment.chunk_count):
        chunk = get_chunk(segment, step, DIRECTION)
        tokens = load_chunk(segment, chunk, CONFIG)
        if STORE_BOUNDARIES:
            store_average(segment.boundaries, get_boundary_row(segment, chunk, DIRECTION, CONFIG), segment, state)
        state = scan_chunk(state, segment, chunk, tokens, DIRECTION, CONFIG)[1]
        token_count += count_valid_tokens(tokens)
    return state, token_count


@triton.jit(do_not_specialize=[*_RUNTIME_ARGUMENTS, "save"])
def wkv4_forward_kernel(
    k: tl.tensor, v: tl.tensor, log_w: tl.tensor, u: tl.tensor, mask: tl.tensor, seq_idx: tl.tensor,
    boundaries: tl.tensor, summaries: tl.tensor, initial_state: tl.tensor, y: tl.tensor, final_state: tl.tensor,
    has_state: tl.int32, save: tl.int32,
    length: tl.int32, channels: tl.int32, segment_count: tl.int32, segment_chunks: tl.int32,
    CONFIG: tl.constexpr, SUMMARIZE: tl.constexpr,
) -> None:  # fmt: skip
    sizes = (length, channels, segment_count, segment_chunks)
    segment = locate_segment((k, v, log_w, u, mask, seq_idx, boundaries, summaries), sizes, CONFIG)
    if SUMMARIZE:
        for direction in tl.static_range(tl.constexpr(CONFIG.directions)):
            total, token_count = _scan_segment(create_empty_average(), segment, direction, False, CONFIG)
            store_summary(
                segment, total, compute_segment_decay(segment, token_count, direction, CONFIG), 1.0, direction
            )
    else:
        if CONFIG.directions == 2:
            _scan_segment(combine_summaries(create_empty_average(), segment, 1, CONFIG)[0], segment, 1, True, CONFIG)
            tl.debug_barrier()  # The scan below loads the boundaries that this one stored.
        state = create_empty_average()
        if has_state != 0:
            state = load_average(initial_state, segment.sample * 3, segment)
        state = combine_summaries(state, segment, 0, CONFIG)[0]
        stop_chunk = segment.first_chunk + segment.chunk_count
        for chunk in range(segment.first_chunk, stop_chunk):
            tokens = load_chunk(segment, chunk, CONFIG)
            if save != 0:
                store_average(boundaries, get_boundary_row(segment, chunk, 0, CONFIG), segment, state)
            updates, state = scan_chunk(state, segment, chunk, tokens, 0, CONFIG)
            opposites = rescan_chunk(segment, chunk, tokens, 1, CONFIG)[0] if CONFIG.directions == 2 else updates
            for i in tl.static_range(len(tokens)):
                output = compute_output(tokens[i], segment, updates[i], opposites[i], CONFIG)[0]
                _store_token(y, output, segment, chunk, i, False, CONFIG)
        if CONFIG.directions == 1 and segment.segment_index == segment_count - 1:
            store_average(final_state, segment.sample * 3, segment, state)
            if save != 0:
                store_average(boundaries, get_boundary_row(segment, stop_chunk, 0, CONFIG), segment, state)


@triton.jit
def _compute_scale_gradient(adjoint: Average, state: Average) -> tl.tensor:
    """The gradient of the logarithm of a factor on both sums of `state`."""
    return adjoint.numerator * state.numerator + adjoint.denominator * state.denominator


@triton.jit
def _compute_exponent_derivative(token: tl.tuple, update: tl.tuple, log_w: tl.tensor) -> tl.tensor:
    """The derivative of the running maximum after a token by that before it. A tie gives 0.5, as in PyTorch."""
    k, decayed = token[0], update[2] + log_w
    return tl.where(decayed > k, 1.0, tl.where(decayed == k, 0.5, 0.0))


@triton.jit
def _backpropagate_segment(
    adjoint: Average, d_exponent: tl.tensor, segment: Segment, pointers: tl.tuple,
    DIRECTION: tl.constexpr, STORE: tl.constexpr, HAS_D_EXPONENT: tl.constexpr, CONFIG: tl.constexpr,
) -> tuple:  # fmt: skip
    """The backward pass of the scan in DIRECTION. Returns (adjoint, d_exponent, du, dlog_w, unmasked token count).

    `d_exponent` is the gradient of the final exponent, which flows to the token that set that maximum. With STORE,
    direction 0 stores dk and dv, including the current token's own term, and direction 1 adds to them.
    """
    dy, dk, dv = pointers
    du, dlog_w, token_count = tl.zeros_like(d_exponent), tl.zeros_like(d_exponent), 0
    for step in range(segment.chunk_count):
        chunk = get_chunk(segment, step, 1 - DIRECTION)
        tokens = load_chunk(segment, chunk, CONFIG)
        d_outputs: tl.tuple = ()
        for i in tl.static_range(len(tokens)):  # All loads precede the stores, which could otherwise alias them.
            is_loaded = segment.in_bounds & tokens[i][2]
            d_outputs += (load_tile(get_token_pointer(dy, segment, chunk, i, CONFIG), is_loaded),)
        updates, state_after = rescan_chunk(segment, chunk, tokens, DIRECTION, CONFIG)
        opposites = updates
        if CONFIG.directions == 2:
            opposites = rescan_chunk(segment, chunk, tokens, 1 - DIRECTION, CONFIG)[0]
        if CONFIG.has_sequence_ids:
            reset_bits = load_resets(segment, chunk, DIRECTION, CONFIG)
        scale = exp(adjoint.exponent + state_after.exponent)  # 1 within a segment.
        d_numerator, d_denominator = scale * adjoint.numerator, scale * adjoint.denominator
        for i in tl.static_range(
            0 if DIRECTION == 1 else len(tokens) - 1, len(tokens) if DIRECTION == 1 else -1, 2 * DIRECTION - 1
        ):
            _k, v, is_valid = tokens[i]
            numerator, denominator, _exponent, old_scale, new_scale = updates[i]
            d_key, d_value = new_scale * (d_numerator * v + d_denominator), new_scale * d_numerator
            d_numerator, d_denominator = old_scale * d_numerator, old_scale * d_denominator
            d_decay = d_numerator * numerator + d_denominator * denominator
            if HAS_D_EXPONENT:
                derivative = _compute_exponent_derivative(tokens[i], updates[i], segment.log_w)
                d_key += d_exponent * (1.0 - derivative)
                d_exponent *= derivative
                d_decay += d_exponent
            dlog_w += tl.where(is_valid, d_decay, 0.0)
            y, state_weight, token_weight = compute_output(tokens[i], segment, updates[i], opposites[i], CONFIG)
            d_state = d_outputs[i] * state_weight
            d_numerator, d_denominator = d_numerator + d_state, d_denominator - d_state * y
            adjoint = Average(d_numerator, d_denominator, -updates[i][2])
            if CONFIG.has_sequence_ids:
                is_reset = reset_bits & (1 << i) != 0
                adjoint, d_exponent = reset_average(adjoint, is_reset), tl.where(is_reset, 0.0, d_exponent)
                d_numerator, d_denominator = adjoint.numerator, adjoint.denominator
            if DIRECTION == 0:
                d_token = d_outputs[i] * token_weight
                d_bonus = d_token * (v - y)
                d_key, d_value, du = d_key + d_bonus, d_value + d_token, du + d_bonus
            if STORE:
                _store_token(dk, d_key, segment, chunk, i, DIRECTION == 1, CONFIG)
                _store_token(dv, d_value, segment, chunk, i, DIRECTION == 1, CONFIG)
        token_count += count_valid_tokens(tokens)
    return adjoint, d_exponent, du, dlog_w, token_count


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def wkv4_backward_kernel(
    k: tl.tensor, v: tl.tensor, log_w: tl.tensor, u: tl.tensor, mask: tl.tensor, seq_idx: tl.tensor,
    boundaries: tl.tensor, summaries: tl.tensor, dy: tl.tensor, d_final_state: tl.tensor,
    dk: tl.tensor, dv: tl.tensor, d_initial_state: tl.tensor, partial_sums: tl.tensor, has_state: tl.int32,
    length: tl.int32, channels: tl.int32, segment_count: tl.int32, segment_chunks: tl.int32,
    CONFIG: tl.constexpr, SUMMARIZE: tl.constexpr, HAS_D_FINAL_STATE: tl.constexpr,
) -> None:  # fmt: skip
    """`partial_sums` is (B, segments, 2, C), for du and dlog_w."""
    sizes, pointers = (length, channels, segment_count, segment_chunks), (dy, dk, dv)
    segment = locate_segment((k, v, log_w, u, mask, seq_idx, boundaries, summaries), sizes, CONFIG)
    zeros = tl.zeros((CHANNEL_BLOCK,), tl.float32)
    if SUMMARIZE:
        for direction in tl.static_range(tl.constexpr(CONFIG.directions)):
            total, derivative, _du, _dlog_w, token_count = _backpropagate_segment(
                create_empty_average(), zeros + 1.0, segment, pointers, direction, False, HAS_D_FINAL_STATE, CONFIG
            )
            log_decay = compute_segment_decay(segment, token_count, direction, CONFIG)
            store_summary(segment, total, log_decay, derivative, 1 - direction)
    else:
        adjoint, d_exponent = create_empty_average(), zeros
        if HAS_D_FINAL_STATE:
            final_row = get_boundary_row(segment, tl.cdiv(length, CONFIG.chunk_length), 0, CONFIG)
            final = load_average(boundaries, final_row, segment)
            d_final = load_average(d_final_state, segment.sample * 3, segment)
            adjoint = Average(d_final.numerator, d_final.denominator, -final.exponent)
            d_exponent = d_final.exponent - _compute_scale_gradient(d_final, final)
        adjoint, derivative = combine_summaries(adjoint, segment, 1, CONFIG)
        d_exponent = tl.where(derivative == 0.0, 0.0, d_exponent * derivative)  # A NaN must not cross a reset.
        adjoint, d_exponent, du, dlog_w, _count = _backpropagate_segment(
            adjoint, d_exponent, segment, pointers, 0, True, HAS_D_FINAL_STATE, CONFIG
        )
        if CONFIG.directions == 2:
            tl.debug_barrier()  # The second direction loads the gradients that the first stored.
            adjoint = combine_summaries(create_empty_average(), segment, 0, CONFIG)[0]
            dlog_w += _backpropagate_segment(adjoint, zeros, segment, pointers, 1, True, False, CONFIG)[3]
        elif (has_state != 0) & (segment.segment_index == 0):
            initial = load_average(boundaries, get_boundary_row(segment, 0, 0, CONFIG), segment)
            d_exponent += _compute_scale_gradient(adjoint, initial)
            d_initial = Average(adjoint.numerator, adjoint.denominator, d_exponent)
            store_average(d_initial_state, segment.sample * 3, segment, d_initial)
        row = partial_sums + (segment.sample * segment_count + segment.segment_index) * 2 * channels + segment.channel
        tl.store(row, du, segment.in_bounds)
        tl.store(row + channels, dlog_w, segment.in_bounds)
