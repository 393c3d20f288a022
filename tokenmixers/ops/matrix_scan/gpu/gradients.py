"""The last kernel: the gradients of the inputs with K channels, for all chunks in parallel.

The two scans have stored each chunk's state S, and dS, the gradient of the sum that `after` scales (`prepare.py`).
With U as defined there and dZ = inverse^T (rb^T dY + B dS), the gradients of the causal scores and scaled inputs are

    d_rk = dY V^T       dR = dY S^T + d_rk K + d_rb B       dK = V dS^T + d_rk^T R + d_ak^T A
    d_rb = dY U^T       dA = dZ S^T + d_ak K + d_ab B       dB = U dS^T + d_rb^T R + d_ab^T A
    d_ak = dZ V^T       d_ab = dZ U^T

The gradient of an exponent is a scaled input times its gradient. Both are computed from the same rounded operands,
so the contributions of a pair of tokens cancel outside the interval between them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tokenmixers.ops.matrix_scan.gpu.decay import (
    KeyTiles,
    Scores,
    compute_level,
    compute_remainders,
    compute_state_factors,
    mask_causal,
    mask_state_terms,
    multiply_factors,
    scale_inputs,
    select_earlier,
)
from tokenmixers.ops.matrix_scan.gpu.memory import (
    Boundaries,
    ChunkIndex,
    KeyInputs,
    get_header,
    get_matrix_offsets,
    load_boundaries,
    load_key_inputs,
    load_matrix,
    load_parameter,
    load_tokens,
    locate_chunk,
    locate_d_state,
    locate_inverse,
    split_program_id,
    store_tokens,
)
from tokenmixers.ops.matrix_scan.gpu.operands import (
    compute_remainder,
    dot,
    get_pair_indices,
    keep_columns,
    sum_rows,
    to_operand,
)


class GradientPointers(NamedTuple):
    inputs: KeyInputs
    gradients: KeyInputs
    u: tl.tensor
    partial_sums: tl.tensor  # This chunk's terms of du and of Eagle's dlog_w, (1 or 2, H, K).
    record: tl.tensor
    state: tl.tensor  # This launch's value channels of S, and of dS.
    d_state: tl.tensor


class ValueTiles(NamedTuple):
    """(chunk_size, value channels) each. In wkv6, the last two repeat the first two and are unused."""

    v: tl.tensor
    dy: tl.tensor
    removed: tl.tensor  # U
    dz: tl.tensor


@triton.jit
def _load_states(
    pointers: GradientPointers, start: tl.tensor, BLOCK: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """BLOCK rows of S and of dS. One that `CONFIG` excludes is zero."""
    V: tl.constexpr = CONFIG.padded_value_size
    COLUMNS: tl.constexpr = CONFIG.gradient_value_block
    state = to_operand(tl.zeros((BLOCK, COLUMNS), tl.float32), CONFIG)
    d_state = state
    if CONFIG.reads_state:
        state = load_matrix(pointers.state + start * V, BLOCK, COLUMNS, V, CONFIG)
    if CONFIG.writes_state:
        d_state = load_matrix(pointers.d_state + start * V, BLOCK, COLUMNS, V, CONFIG)
    return state, d_state


@triton.jit
def _multiply_inverse(x: tl.tensor, inverse: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """x inverse, as an operand, with the precision of `prepare._solve`."""
    rounded_x, rounded_inverse = to_operand(x, CONFIG), to_operand(inverse.to(tl.float32), CONFIG)
    product = dot(rounded_x, rounded_inverse, None, CONFIG)
    if CONFIG.operands == "bfloat16":
        product = dot(compute_remainder(x, CONFIG), rounded_inverse, product, CONFIG)
        product = dot(rounded_x, compute_remainder(inverse, CONFIG), product, CONFIG)
    return to_operand(product, CONFIG)


@triton.jit
def _solve_removals(
    v: tl.tensor, dy: tl.tensor, earlier: tl.tensor, pointers: GradientPointers, chunk: ChunkIndex,
    boundaries: Boundaries, MILD: tl.constexpr, CONFIG: tl.constexpr,
) -> ValueTiles:  # fmt: skip
    C: tl.constexpr = CONFIG.chunk_size
    ak = load_matrix(pointers.record + CONFIG.record.ak, C, C, C, CONFIG)
    rb = load_matrix(pointers.record + CONFIG.record.rb, C, C, C, CONFIG)
    inverse = tl.load(locate_inverse(pointers.record, CONFIG) + get_matrix_offsets(C, C, C))
    # All of this is transposed, because Triton then keeps the results in shared memory and not in registers.
    z, d_removed = dot(tl.trans(v), tl.trans(ak), None, CONFIG), dot(tl.trans(dy), rb, None, CONFIG)
    for start in tl.range(0, CONFIG.key_size, CONFIG.key_block, num_stages=1):
        inputs = load_key_inputs(pointers.inputs, chunk, start, CONFIG.key_block, CONFIG)
        state, d_state = _load_states(pointers, start, CONFIG.key_block, CONFIG)
        factors = compute_state_factors(inputs.log_w, earlier, MILD, CONFIG)
        scaled = mask_state_terms(scale_inputs(inputs, factors, CONFIG), boundaries, CONFIG)
        if CONFIG.reads_state:
            z = dot(tl.trans(state), tl.trans(scaled.a), z, CONFIG)
        if CONFIG.writes_state:
            d_removed = dot(tl.trans(d_state), tl.trans(scaled.b), d_removed, CONFIG)
    removed, dz = _multiply_inverse(z, tl.trans(inverse), CONFIG), _multiply_inverse(d_removed, inverse, CONFIG)
    return ValueTiles(v, dy, tl.trans(removed), tl.trans(dz))


@triton.jit
def _compute_score_gradients(
    values: ValueTiles, boundaries: Boundaries, is_reversed: tl.tensor, CONFIG: tl.constexpr
) -> Scores:
    d_scores = Scores(
        to_operand(dot(values.dy, tl.trans(values.v), None, CONFIG), CONFIG),
        to_operand(dot(values.dy, tl.trans(values.removed), None, CONFIG), CONFIG),
        to_operand(dot(values.dz, tl.trans(values.v), None, CONFIG), CONFIG),
        to_operand(dot(values.dz, tl.trans(values.removed), None, CONFIG), CONFIG),
    )
    return mask_causal(d_scores, boundaries.sequence_start if CONFIG.has_sequence_ids else None, is_reversed, CONFIG)


@triton.jit
def _backpropagate_pairs(
    d_score: tl.tensor, start: tl.tensor | None, reader: tl.tensor, writer: tl.tensor,
    d_reader: tl.tensor, d_writer: tl.tensor, CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    if start is not None:
        d_score = keep_columns(d_score, start, None, CONFIG)
    return dot(d_score, writer, d_reader, CONFIG), dot(tl.trans(d_score), reader, d_writer, CONFIG)


@triton.jit
def _backpropagate_scores(
    d_scores: Scores, start: tl.tensor | None, scaled: KeyTiles, d_scaled: KeyTiles, CONFIG: tl.constexpr
) -> KeyTiles:
    """`d_scaled` plus the gradients that come through the scores of the writes from token `start` on, or of all."""
    dr, da, dk, db = d_scaled
    dr, dk = _backpropagate_pairs(d_scores.rk, start, scaled.r, scaled.k, dr, dk, CONFIG)
    if CONFIG.has_removal:
        dr, db = _backpropagate_pairs(d_scores.rb, start, scaled.r, scaled.b, dr, db, CONFIG)
        da, dk = _backpropagate_pairs(d_scores.ak, start, scaled.a, scaled.k, da, dk, CONFIG)
        da, db = _backpropagate_pairs(d_scores.ab, start, scaled.a, scaled.b, da, db, CONFIG)
    return KeyTiles(dr, da, dk, db)


@triton.jit
def _compute_exponent_gradients(scaled: KeyTiles, d_scaled: KeyTiles, CONFIG: tl.constexpr) -> tuple:
    """The gradients of the exponents of the inclusive reads, the exclusive reads and the writes."""
    d_read, d_write = scaled.r * d_scaled.r, scaled.k * d_scaled.k
    if CONFIG.has_removal:
        gradients = d_read, scaled.a * d_scaled.a, d_write + scaled.b * d_scaled.b
    else:
        gradients = tl.zeros_like(d_read), d_read, d_write
    return gradients


@triton.jit
def _unscale_gradients(d_scaled: KeyTiles, factors: KeyTiles, d_log_w: tl.tensor) -> KeyInputs:
    return KeyInputs(
        d_scaled.r * factors.r, d_scaled.k * factors.k, d_log_w, d_scaled.a * factors.a, d_scaled.b * factors.b
    )


@triton.jit
def _backpropagate_levels(
    gradients: KeyInputs, inputs: KeyInputs, d_scores: Scores, record: tl.tensor, boundaries: Boundaries,
    CONFIG: tl.constexpr,
) -> KeyInputs:  # fmt: skip
    """`gradients` plus those that come through the scores of a chunk that is not mild."""
    zeros, half = tl.zeros(inputs.r.shape, tl.float32), tl.full((), CONFIG.chunk_size // 2, tl.int32)
    dr, dk, d_log_w, da, db = gradients
    while half >= 0:
        level = compute_level(inputs.log_w, half, record, boundaries, CONFIG)
        scaled = scale_inputs(inputs, level.factors, CONFIG)
        d_scaled = _backpropagate_scores(d_scores, level.start, scaled, KeyTiles(zeros, zeros, zeros, zeros), CONFIG)
        d_inclusive, d_exclusive, d_write = _compute_exponent_gradients(scaled, d_scaled, CONFIG)
        d_inclusive -= d_write
        is_upper, d_span = level.is_upper, d_inclusive + d_exclusive
        d_log_w += tl.where(is_upper, d_inclusive, -d_exclusive)
        d_log_w = sum_rows(tl.trans(level.span), tl.where(is_upper, d_span, -d_span), d_log_w, CONFIG)
        step = _unscale_gradients(d_scaled, level.factors, d_log_w)
        dr, dk, da, db = dr + step.r, dk + step.k, da + step.a, db + step.b
        half = tl.where(level.is_last, -1, half // 2)
    return KeyInputs(dr, dk, d_log_w, da, db)


@triton.jit
def _store_partial_sum(pointer: tl.tensor, x: tl.tensor, start: tl.tensor, CONFIG: tl.constexpr) -> None:
    channels = start + tl.arange(0, x.shape[1])
    tl.store(pointer + channels, tl.sum(x, 0), channels < CONFIG.key_size)


@triton.jit
def _differentiate_chunk(
    v: tl.tensor, dy: tl.tensor, pointers: GradientPointers, chunk: ChunkIndex, boundaries: Boundaries,
    token_count: tl.tensor, head_count: tl.tensor, is_reversed: tl.tensor,
    MILD: tl.constexpr, ACCUMULATE: tl.constexpr, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK: tl.constexpr = CONFIG.gradient_key_block
    # In wkv7 the rounding of U and dZ outweighs that of the scaled inputs.
    IS_CORRECTED: tl.constexpr = MILD and CONFIG.operands == "bfloat16" and not CONFIG.has_removal
    earlier, values = select_earlier(pointers.record, CONFIG), ValueTiles(v, dy, v, dy)
    if CONFIG.has_removal:
        values = _solve_removals(v, dy, earlier, pointers, chunk, boundaries, MILD, CONFIG)
    else:
        row, column = get_pair_indices(CONFIG)
        is_bonus = (row == column) & (is_reversed == 0)
        d_bonus = tl.sum(tl.where(is_bonus, dot(dy, tl.trans(v), None, CONFIG), 0.0), 1, keep_dims=True)
    d_scores = _compute_score_gradients(values, boundaries, is_reversed, CONFIG)

    # A few channels at a time, because the five gradients of a whole head do not fit in registers.
    for start in tl.range(0, CONFIG.key_size, BLOCK, num_stages=1, disable_licm=True):
        inputs = load_key_inputs(pointers.inputs, chunk, start, BLOCK, CONFIG)
        state, d_state = _load_states(pointers, start, BLOCK, CONFIG)
        factors = compute_state_factors(inputs.log_w, earlier, MILD, CONFIG)
        operands = scale_inputs(inputs, factors, CONFIG)
        scaled = multiply_factors(inputs, factors) if IS_CORRECTED else operands
        zeros = tl.zeros(inputs.r.shape, tl.float32)
        dr, da, dk, db, d_log_w = zeros, zeros, zeros, zeros, zeros
        if CONFIG.reads_state:
            dr, da = dot(dy, tl.trans(state), None, CONFIG), dot(values.dz, tl.trans(state), None, CONFIG)
        if CONFIG.writes_state:
            dk, db = dot(v, tl.trans(d_state), None, CONFIG), dot(values.removed, tl.trans(d_state), None, CONFIG)
        if CONFIG.reads_state and CONFIG.writes_state:
            decays = get_header(pointers.record, CONFIG) + start + tl.arange(0, BLOCK)
            before = 1.0 if MILD and not CONFIG.has_sequence_ids else tl.load(decays)
            d_log_w += (before * tl.sum(state.to(tl.float32) * d_state, 1))[None, :]
        d_scaled = mask_state_terms(KeyTiles(dr, da, dk, db), boundaries, CONFIG)
        d_inclusive, d_exclusive, d_state_write = _compute_exponent_gradients(scaled, d_scaled, CONFIG)
        if CONFIG.writes_state:
            d_writes = d_state_write if IS_CORRECTED else to_operand(d_state_write, CONFIG)
            d_log_w = sum_rows(earlier, d_writes, d_log_w, CONFIG)
        if MILD:
            d_scaled = _backpropagate_scores(d_scores, None, operands, d_scaled, CONFIG)
            if IS_CORRECTED:
                remainders = compute_remainders(inputs, factors, CONFIG)
                d_scaled = _backpropagate_scores(d_scores, None, remainders, d_scaled, CONFIG)
            d_inclusive, d_exclusive, d_write = _compute_exponent_gradients(scaled, d_scaled, CONFIG)
            d_inclusive += d_state_write - d_write
        d_log_w = sum_rows(tl.trans(earlier), d_inclusive + d_exclusive, d_log_w + d_inclusive, CONFIG)
        gradients = _unscale_gradients(d_scaled, factors, d_log_w)
        if not MILD:
            gradients = _backpropagate_levels(gradients, inputs, d_scores, pointers.record, boundaries, CONFIG)

        dr, dk, d_log_w = gradients.r, gradients.k, tl.where(chunk.is_valid, gradients.log_w, 0.0)
        outputs = pointers.gradients
        if CONFIG.has_removal:
            store_tokens(outputs.a, gradients.a, chunk, start, token_count, CONFIG.key_size, ACCUMULATE)
            store_tokens(outputs.b, gradients.b, chunk, start, token_count, CONFIG.key_size, ACCUMULATE)
        else:
            d_product = d_bonus * load_parameter(pointers.u, chunk.head, start, BLOCK, CONFIG)
            dr, dk = dr + d_product * inputs.k, dk + d_product * inputs.r
            _store_partial_sum(pointers.partial_sums, d_bonus * inputs.r * inputs.k, start, CONFIG)
        store_tokens(outputs.r, dr, chunk, start, token_count, CONFIG.key_size, ACCUMULATE)
        store_tokens(outputs.k, dk, chunk, start, token_count, CONFIG.key_size, ACCUMULATE)
        if CONFIG.has_constant_decay:
            _store_partial_sum(pointers.partial_sums + head_count * CONFIG.key_size, d_log_w, start, CONFIG)
        else:
            store_tokens(outputs.log_w, d_log_w, chunk, start, token_count, CONFIG.key_size, ACCUMULATE)


@triton.jit(do_not_specialize=["mask", "has_mask", "length", "head_count", "is_reversed", "value_block"])
def gradient_kernel(
    r: tl.tensor, k: tl.tensor, log_w: tl.tensor, a: tl.tensor, b: tl.tensor, u: tl.tensor, mask: tl.tensor,
    v: tl.tensor, dy: tl.tensor, dr: tl.tensor, dk: tl.tensor, d_log_w: tl.tensor, da: tl.tensor, db: tl.tensor,
    partial_sums: tl.tensor, sequence_ids: tl.tensor, records: tl.tensor, d_states: tl.tensor,
    has_mask: tl.int32, length: tl.int32, head_count: tl.int32, is_reversed: tl.int32, value_block: tl.int32,
    ACCUMULATE: tl.constexpr, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients that come through block number `value_block` of the value channels."""
    BLOCK: tl.constexpr = CONFIG.gradient_value_block
    sample, head, index = split_program_id(length, head_count, CONFIG)
    chunk = locate_chunk(sample, head, index, length, head_count, is_reversed, mask, has_mask != 0, CONFIG)
    boundaries = load_boundaries(sequence_ids, chunk, index, length, CONFIG)
    record = records + chunk.record_index * CONFIG.record.size
    start = value_block * BLOCK if CONFIG.value_size > BLOCK else 0
    launch_index = (is_reversed * (CONFIG.padded_value_size // BLOCK) + value_block).to(tl.int64)
    partial_row = launch_index * tl.num_programs(0) + chunk.record_index - head
    partial_row = partial_row * (2 if CONFIG.has_constant_decay else 1) + head
    pointers = GradientPointers(
        KeyInputs(r, k, log_w, a, b),
        KeyInputs(dr, dk, d_log_w, da, db),
        u,
        partial_sums + partial_row * CONFIG.key_size,
        record,
        record + CONFIG.record.state + start,
        locate_d_state(d_states, chunk, CONFIG) + start,
    )
    is_mild = tl.load(get_header(record, CONFIG) + 2 * CONFIG.padded_key_size) != 0
    v_tile = to_operand(load_tokens(v, chunk, start, CONFIG.value_size, BLOCK), CONFIG)
    dy_tile = to_operand(load_tokens(dy, chunk, start, CONFIG.value_size, BLOCK), CONFIG)
    token_count = length - index * CONFIG.chunk_size
    if is_mild:
        _differentiate_chunk(
            v_tile, dy_tile, pointers, chunk, boundaries, token_count, head_count, is_reversed,
            True, ACCUMULATE, CONFIG,
        )  # fmt: skip
    else:
        _differentiate_chunk(
            v_tile, dy_tile, pointers, chunk, boundaries, token_count, head_count, is_reversed,
            False, ACCUMULATE, CONFIG,
        )  # fmt: skip
