"""The sequential kernels: the scan over the chunks' affine maps, and the update for a single token."""

import triton
import triton.language as tl

from tokenmixers.ops.gpu.precision import cast_for_store, exp
from tokenmixers.ops.matrix_scan.gpu.memory import (
    get_header,
    load_matrix,
    load_tokens,
    locate_chunk,
    locate_d_state,
    store_matrix,
    store_tokens,
)
from tokenmixers.ops.matrix_scan.gpu.operands import dot, to_operand


@triton.jit
def _locate_state(sequence: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr, CONFIG: tl.constexpr) -> tuple:
    """The offsets (K, BLOCK) of value channels from `start` in a (B, H, K, V) tensor, and which are in bounds."""
    keys, values = tl.arange(0, CONFIG.padded_key_size)[:, None], start + tl.arange(0, BLOCK)[None, :]
    offsets = sequence.to(tl.int64) * CONFIG.key_size * CONFIG.value_size + (keys * CONFIG.value_size + values)
    return offsets, (keys < CONFIG.key_size) & (values < CONFIG.value_size)


@triton.jit
def _apply_transition(
    record: tl.tensor, operand: tl.tensor, state: tl.tensor, TRANSPOSED: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """state + transition operand."""
    C: tl.constexpr = CONFIG.chunk_size
    K: tl.constexpr = CONFIG.padded_key_size
    pointer = record + CONFIG.record.transition
    if CONFIG.has_dense_transition:
        transition = load_matrix(pointer, K, K, K, CONFIG)
        state = dot(tl.trans(transition) if TRANSPOSED else transition, operand, state, CONFIG)
    else:
        right = load_matrix(pointer + (C * K if TRANSPOSED else 0), C, K, K, CONFIG)
        removed = to_operand(dot(right, operand, None, CONFIG), CONFIG)
        left = load_matrix(pointer + (0 if TRANSPOSED else C * K), C, K, K, CONFIG)
        state = dot(tl.trans(left), removed, state, CONFIG)
    return state


@triton.jit(do_not_specialize=["mask", "has_initial", "has_final", "length", "head_count", "is_reversed"])
def scan_kernel(
    values: tl.tensor, outputs: tl.tensor, initial: tl.tensor, final: tl.tensor, mask: tl.tensor,
    records: tl.tensor, record_size: tl.int32, d_states: tl.tensor,
    has_initial: tl.int32, has_final: tl.int32, length: tl.int32, head_count: tl.int32, is_reversed: tl.int32,
    BLOCK: tl.constexpr, STAGES: tl.constexpr, BACKWARD: tl.constexpr, SAVE: tl.constexpr, HAS_MASK: tl.constexpr,
    ACCUMULATE: tl.constexpr, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK value channels of one head. With SAVE it stores the state that each chunk reads.

    The BACKWARD scan applies the transposed maps in the opposite order: `values` is dy, `outputs` is dv, `initial`
    is the gradient of the final state and `final` that of the initial state.
    """
    C: tl.constexpr = CONFIG.chunk_size
    K: tl.constexpr = CONFIG.padded_key_size
    READS: tl.constexpr = CONFIG.writes_state if BACKWARD else CONFIG.reads_state
    WRITES: tl.constexpr = CONFIG.reads_state if BACKWARD else CONFIG.writes_state
    BLOCK_COUNT: tl.constexpr = CONFIG.padded_value_size // BLOCK
    sequence, start = tl.program_id(0) // BLOCK_COUNT, tl.program_id(0) % BLOCK_COUNT * BLOCK
    sample, head, chunk_count = sequence // head_count, sequence % head_count, tl.cdiv(length, C)
    state_offsets, in_bounds = _locate_state(sequence, start, BLOCK, CONFIG)
    state = tl.zeros((K, BLOCK), tl.float32)
    if READS:
        state = tl.load(initial + state_offsets, in_bounds & (has_initial != 0), 0.0)

    for step in tl.range(chunk_count if READS and WRITES else 1, num_stages=STAGES):
        index = chunk_count - 1 - step if BACKWARD else step
        chunk = locate_chunk(sample, head, index, length, head_count, is_reversed, mask, HAS_MASK, CONFIG)
        record = records + chunk.record_index * record_size
        decays = get_header(record, CONFIG) + tl.arange(0, K)
        before, after = tl.load(decays)[:, None], tl.load(decays + K)[:, None]
        x = to_operand(load_tokens(values, chunk, start, CONFIG.value_size, BLOCK), CONFIG)
        if BACKWARD:
            state *= after
        operand = to_operand(state, CONFIG)
        if WRITES:
            keys = load_matrix(record + (CONFIG.record.queries if BACKWARD else CONFIG.record.keys), C, K, K, CONFIG)
            state = dot(tl.trans(keys), x, state * before if READS else None, CONFIG)
            if READS and CONFIG.has_removal:
                state = _apply_transition(record, operand, state, BACKWARD, CONFIG)
        scores = load_matrix(record + CONFIG.record.scores, C, C, C, CONFIG)
        y = dot(tl.trans(scores) if BACKWARD else scores, x, None, CONFIG)
        if READS:
            queries = load_matrix(record + (CONFIG.record.keys if BACKWARD else CONFIG.record.queries), C, K, K, CONFIG)
            y = dot(queries, operand, y, CONFIG)
            if SAVE:
                saved = locate_d_state(d_states, chunk, CONFIG) if BACKWARD else record + CONFIG.record.state
                store_matrix(saved + start, operand, CONFIG.padded_value_size)
        store_tokens(outputs, y, chunk, start, length - index * C, CONFIG.value_size, ACCUMULATE)
        if not BACKWARD:
            state *= after

    if WRITES and has_final != 0:
        tl.store(final + state_offsets, state, in_bounds)


@triton.jit(do_not_specialize=["mask", "has_mask", "has_initial", "has_final", "head_count"])
def single_token_kernel(
    r: tl.tensor, k: tl.tensor, log_w: tl.tensor, a: tl.tensor, b: tl.tensor, u: tl.tensor, mask: tl.tensor,
    v: tl.tensor, y: tl.tensor, initial: tl.tensor, final: tl.tensor,
    has_mask: tl.int32, has_initial: tl.int32, has_final: tl.int32, head_count: tl.int32,
    BLOCK: tl.constexpr, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """The recurrence itself for T = 1, in float32. One program takes BLOCK value channels of one head."""
    BLOCK_COUNT: tl.constexpr = CONFIG.padded_value_size // BLOCK
    sequence, start = tl.program_id(0) // BLOCK_COUNT, tl.program_id(0) % BLOCK_COUNT * BLOCK
    state_offsets, in_bounds = _locate_state(sequence, start, BLOCK, CONFIG)
    state = tl.load(initial + state_offsets, in_bounds & (has_initial != 0), 0.0)
    is_valid = tl.load(mask + sequence // head_count, has_mask != 0, 1) != 0

    keys, values = tl.arange(0, CONFIG.padded_key_size)[:, None], start + tl.arange(0, BLOCK)[None, :]
    key_offsets = sequence.to(tl.int64) * CONFIG.key_size + keys
    value_offsets = sequence.to(tl.int64) * CONFIG.value_size + values
    parameter_offsets = sequence % head_count * CONFIG.key_size + keys
    has_key, has_value = is_valid & (keys < CONFIG.key_size), values < CONFIG.value_size
    decay = exp(tl.load(log_w + (parameter_offsets if CONFIG.has_constant_decay else key_offsets), has_key, 0.0))
    v_row = tl.load(v + value_offsets, is_valid & has_value, 0.0).to(tl.float32)
    kv = tl.load(k + key_offsets, has_key, 0.0).to(tl.float32) * v_row
    updated = decay * state + kv
    if CONFIG.has_removal:
        removed = tl.sum(tl.load(a + key_offsets, has_key, 0.0) * state, 0, keep_dims=True)
        updated += tl.load(b + key_offsets, has_key, 0.0) * removed
        read = updated
    else:
        read = state + tl.load(u + parameter_offsets, has_key, 0.0) * kv
    output = tl.sum(tl.load(r + key_offsets, has_key, 0.0) * read, 0, keep_dims=True)
    tl.store(y + value_offsets, cast_for_store(output, y), has_value)
    tl.store(final + state_offsets, updated, in_bounds & (has_final != 0))
