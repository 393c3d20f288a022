"""The scan that both wkv4 kernels use. A thread processes its own channels, and a chunk stays in its registers.

Tuples hold one entry for each token of a chunk, left to right. Direction 0 scans to the right, and 1 to the left.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tokenmixers.ops.gpu.precision import exp
from tokenmixers.ops.gpu.tiles import load_tile
from tokenmixers.ops.wkv4.reference import EMPTY_EXPONENT

CHANNEL_BLOCK = tl.constexpr(64)
SUMMARY_FIELDS = tl.constexpr(5)
"""An `Average`, the segment's total log decay, and the derivative of its last exponent by its first."""
_EMPTY_EXPONENT = tl.constexpr(EMPTY_EXPONENT)
_MAX_LOG_WEIGHT = tl.constexpr(40.0)
"""With this log weight relative to the state, the current token already determines the output in float32."""


@dataclass(frozen=True)
class WKV4Config:
    """What the kernels are compiled for."""

    chunk_length: int
    directions: int
    has_mask: bool
    has_sequence_ids: bool
    is_split: bool
    """Whether a sequence is split into segments, which a first launch summarizes."""
    is_aligned: bool
    """Whether C is a multiple of 16. Triton specialises on that by itself."""


class Average(NamedTuple):
    """Two sums, both scaled by exp(-exponent)."""

    numerator: tl.tensor
    denominator: tl.tensor
    exponent: tl.tensor


class Segment(NamedTuple):
    """One program's work: a block of channels, over one segment of one sample."""

    k: tl.tensor
    v: tl.tensor
    mask: tl.tensor
    seq_idx: tl.tensor
    boundaries: tl.tensor  # (B, directions, chunks + 1, 3, C): the state before each chunk, then the final state
    summaries: tl.tensor  # (B, segments, 2, SUMMARY_FIELDS, C)
    log_w: tl.tensor  # (CHANNEL_BLOCK,), as are u, channel and in_bounds
    u: tl.tensor
    channel: tl.tensor
    in_bounds: tl.tensor
    channels: tl.tensor
    sample: tl.tensor  # in 64 bits
    length: tl.tensor
    segment_index: tl.tensor
    segment_count: tl.tensor
    first_chunk: tl.tensor
    chunk_count: tl.tensor


@triton.jit
def locate_segment(pointers: tl.tuple, sizes: tl.tuple, CONFIG: tl.constexpr) -> Segment:
    k, v, log_w, u, mask, seq_idx, boundaries, summaries = pointers
    length, channels, segment_count, segment_chunks = sizes
    block_count = tl.cdiv(channels, CHANNEL_BLOCK)
    row = tl.program_id(0) // block_count
    channel = tl.program_id(0) % block_count * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    in_bounds = channel < channels
    decay = load_tile(log_w + channel, in_bounds)
    decay = tl.where(decay < _EMPTY_EXPONENT, _EMPTY_EXPONENT, decay)  # As -inf, but 0 tokens of it are not NaN.
    sample, index = (row // segment_count).to(tl.int64), row % segment_count
    first_chunk = index * segment_chunks
    chunk_count = tl.minimum(segment_chunks, tl.cdiv(length, CONFIG.chunk_length) - first_chunk)
    return Segment(
        k, v, mask, seq_idx, boundaries, summaries, decay, load_tile(u + channel, in_bounds), channel, in_bounds,
        channels, sample, length, index, segment_count, first_chunk, chunk_count,
    )  # fmt: skip


@triton.jit
def create_empty_average() -> Average:
    zeros = tl.zeros((CHANNEL_BLOCK,), tl.float32)
    return Average(zeros, zeros, zeros + _EMPTY_EXPONENT)


@triton.jit
def reset_average(average: Average, is_reset: tl.tensor) -> Average:
    """An empty average where `is_reset`. It selects, so that a NaN does not reach the next sequence."""
    return Average(
        tl.where(is_reset, 0.0, average.numerator),
        tl.where(is_reset, 0.0, average.denominator),
        tl.where(is_reset, _EMPTY_EXPONENT, average.exponent),
    )


@triton.jit
def _merge_averages(old: Average, log_decay: tl.tensor, new: Average) -> tuple[Average, tl.tensor, tl.tensor]:
    """exp(log_decay) old + new, and the factors of their sums."""
    exponent = tl.maximum(old.exponent + log_decay, new.exponent)
    # Subtracting first cancels the rounding of the exponent, which would accumulate over a long sequence.
    old_scale, new_scale = exp(old.exponent - exponent + log_decay), exp(new.exponent - exponent)
    numerator = old_scale * old.numerator + new_scale * new.numerator
    return Average(numerator, old_scale * old.denominator + new_scale * new.denominator, exponent), old_scale, new_scale


@triton.jit
def load_average(pointer: tl.tensor, row: tl.tensor, segment: Segment) -> Average:
    """Three rows of a (rows, C) tensor."""
    first = pointer + row * segment.channels + segment.channel
    return Average(
        load_tile(first, segment.in_bounds),
        load_tile(first + segment.channels, segment.in_bounds),
        load_tile(first + 2 * segment.channels, segment.in_bounds),
    )


@triton.jit
def store_average(pointer: tl.tensor, row: tl.tensor, segment: Segment, average: Average) -> None:
    first = pointer + row * segment.channels + segment.channel
    for field in tl.static_range(3):
        tl.store(first + field * segment.channels, average[field], segment.in_bounds)


@triton.jit
def get_boundary_row(segment: Segment, chunk: tl.tensor, DIRECTION: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    slot_count = tl.cdiv(segment.length, CONFIG.chunk_length) + 1
    return ((segment.sample * CONFIG.directions + DIRECTION) * slot_count + chunk) * 3


@triton.jit
def get_chunk(segment: Segment, step: tl.tensor, DIRECTION: tl.constexpr) -> tl.tensor:
    """The index of the chunk that a scan over the segment visits at `step`."""
    return segment.first_chunk + (segment.chunk_count - 1 - step if DIRECTION == 1 else step)


@triton.jit
def get_token_pointer(
    pointer: tl.tensor, segment: Segment, chunk: tl.tensor, i: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """To the block's channels of token `i` of `chunk`, in a (B, T, C) tensor."""
    first_token = segment.sample * segment.length + chunk * CONFIG.chunk_length
    return pointer + (first_token * segment.channels + segment.channel) + i * segment.channels


@triton.jit
def _load_sequence_id(segment: Segment, token: tl.tensor) -> tl.tensor:
    """The id of the token with index `token`, which is clamped to the row."""
    return tl.load(
        segment.seq_idx + segment.sample * segment.length + tl.minimum(tl.maximum(token, 0), segment.length - 1)
    )


@triton.jit
def load_resets(segment: Segment, chunk: tl.tensor, DIRECTION: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Bit i is set if the scan in DIRECTION resets its state before token i of `chunk`."""
    offsets = tl.arange(0, CONFIG.chunk_length)
    tokens = chunk * CONFIG.chunk_length + offsets
    is_reset = _load_sequence_id(segment, tokens) != _load_sequence_id(segment, tokens + 2 * DIRECTION - 1)
    return tl.sum(tl.where(is_reset, 1, 0) << offsets, 0)


@triton.jit
def load_chunk(segment: Segment, chunk: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """(k, v, is_valid) for each token. A token that is masked or past the end has k = -inf and v = 0."""
    token_count = segment.length - chunk * CONFIG.chunk_length
    if CONFIG.has_mask:
        offsets = tl.arange(0, CONFIG.chunk_length)
        first_token = segment.sample * segment.length + chunk * CONFIG.chunk_length
        mask = tl.load(segment.mask + first_token + offsets, offsets < token_count, 0)
        valid_bits = tl.sum(tl.where(mask != 0, 1, 0) << offsets, 0)
    tokens: tl.tuple = ()
    for i in tl.static_range(tl.constexpr(CONFIG.chunk_length)):
        is_valid = valid_bits & (1 << i) != 0 if CONFIG.has_mask else i < token_count
        is_loaded = segment.in_bounds & is_valid
        k = tl.load(get_token_pointer(segment.k, segment, chunk, i, CONFIG), is_loaded, -float("inf"))
        v = load_tile(get_token_pointer(segment.v, segment, chunk, i, CONFIG), is_loaded)
        tokens += ((k.to(tl.float32), v, is_valid),)
    return tokens


@triton.jit
def scan_chunk(
    state: Average, segment: Segment, chunk: tl.tensor, tokens: tl.tuple, DIRECTION: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[tuple, Average]:
    """Each token's update as (numerator, denominator, exponent, old_scale, new_scale), and the state after the chunk.

    The first three are the state before the token, and the last two the factors of that state and of the token.
    """
    if CONFIG.has_sequence_ids:
        reset_bits = load_resets(segment, chunk, DIRECTION, CONFIG)
    log_w = segment.log_w
    updates: tl.tuple = ()
    for step in tl.static_range(len(tokens)):
        k, v, is_valid = tokens[len(tokens) - 1 - step if DIRECTION == 1 else step]
        if CONFIG.has_sequence_ids:
            state = reset_average(state, reset_bits & (1 << (len(tokens) - 1 - step if DIRECTION == 1 else step)) != 0)
        merged, old_scale, new_scale = _merge_averages(state, tl.where(is_valid, log_w, 0.0), Average(v, 1.0, k))
        update = ((state.numerator, state.denominator, state.exponent, old_scale, new_scale),)
        updates = update + updates if DIRECTION == 1 else updates + update
        state = merged
    return updates, state


@triton.jit
def rescan_chunk(
    segment: Segment, chunk: tl.tensor, tokens: tl.tuple, DIRECTION: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[tuple, Average]:
    """`scan_chunk` from the stored state before `chunk`."""
    state = load_average(segment.boundaries, get_boundary_row(segment, chunk, DIRECTION, CONFIG), segment)
    return scan_chunk(state, segment, chunk, tokens, DIRECTION, CONFIG)


@triton.jit
def compute_output(
    token: tl.tuple, segment: Segment, update: tl.tuple, opposite: tl.tuple, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A token's y, and the weights in it of the state of `update` and of the token. All are 0 for a masked token.

    `opposite` is the token's update in the other direction, if there is one.
    """
    k, v, is_valid = token
    u = segment.u
    if CONFIG.directions == 2:
        exponent = tl.maximum(tl.maximum(update[2], opposite[2]), k + u)
        state_weight, token_weight = exp(update[2] - exponent), exp(k - exponent + u)
        opposite_weight = exp(opposite[2] - exponent)
        numerator = state_weight * update[0] + opposite_weight * opposite[0]
        denominator = state_weight * update[1] + opposite_weight * opposite[1]
    else:  # Keeping the state's scale saves an exponential.
        state_weight = 1.0
        token_weight = exp(tl.minimum(k - update[2] + u, _MAX_LOG_WEIGHT, propagate_nan=tl.PropagateNan.ALL))
        numerator, denominator = update[0], update[1]
    root = tl.rsqrt(tl.where(segment.in_bounds & is_valid, denominator + token_weight, float("inf")))
    reciprocal = root * root  # Two instructions, where a division takes six.
    return (numerator + token_weight * v) * reciprocal, state_weight * reciprocal, token_weight * reciprocal


@triton.jit
def count_valid_tokens(tokens: tl.tuple) -> tl.tensor:
    count = 0
    for i in tl.static_range(len(tokens)):
        count += tl.where(tokens[i][2], 1, 0)
    return count


@triton.jit
def compute_segment_decay(
    segment: Segment, token_count: tl.tensor, DIRECTION: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """The log decay over the segment's `token_count` tokens, which is -inf only if the scan in DIRECTION resets."""
    log_decay = token_count * segment.log_w
    if CONFIG.has_sequence_ids:
        first = segment.first_chunk * CONFIG.chunk_length + DIRECTION - 1
        last = first + segment.chunk_count * CONFIG.chunk_length
        has_reset = _load_sequence_id(segment, first) != _load_sequence_id(segment, last)
        log_decay = tl.where(has_reset, -float("inf"), log_decay)
    return log_decay


@triton.jit
def _get_summary_row(segment: Segment, index: tl.tensor, DIRECTION: tl.constexpr) -> tl.tensor:
    return ((segment.sample * segment.segment_count + index) * 2 + DIRECTION) * SUMMARY_FIELDS


@triton.jit
def store_summary(
    segment: Segment, total: Average, log_decay: tl.tensor, exponent_derivative: tl.tensor, DIRECTION: tl.constexpr
) -> None:
    row = _get_summary_row(segment, segment.segment_index, DIRECTION)
    store_average(segment.summaries, row, segment, total)
    others = segment.summaries + (row + 3) * segment.channels + segment.channel
    tl.store(others, log_decay, segment.in_bounds)
    tl.store(others + segment.channels, exponent_derivative, segment.in_bounds)


@triton.jit
def combine_summaries(
    total: Average, segment: Segment, DIRECTION: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[Average, tl.tensor]:
    """`total` advanced from one end of the sequence to this segment, and the product of the exponent derivatives."""
    exponent_derivative = tl.full((CHANNEL_BLOCK,), 1.0, tl.float32)
    if CONFIG.is_split:
        last = segment.segment_count - 1
        for step in range(last - segment.segment_index if DIRECTION == 1 else segment.segment_index):
            row = _get_summary_row(segment, last - step if DIRECTION == 1 else step, DIRECTION)
            others = segment.summaries + (row + 3) * segment.channels + segment.channel
            summary, log_decay = load_average(segment.summaries, row, segment), load_tile(others, segment.in_bounds)
            if CONFIG.has_sequence_ids:
                total = reset_average(total, log_decay == -float("inf"))
            total = _merge_averages(total, log_decay, summary)[0]
            exponent_derivative *= load_tile(others + segment.channels, segment.in_bounds)
    return total, exponent_derivative
