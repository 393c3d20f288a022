"""The first kernel: it reduces each chunk, in parallel, to an affine map of the state S and the values V.

With R, A, K and B the inputs scaled by their decay (`decay.py`), and rk, rb, ak and ab their causal scores,
the rows a_t S_{t-1} of a chunk are U = inverse (A S + ak V), where inverse = (I - ab)^-1. Substituting U gives

    Y  = queries S + scores V                              queries = R + rb inverse A    scores = rk + rb inverse ak
    S' = after (before S + transition S + keys^T V)        transition = B^T inverse A    keys = K + (inverse ak)^T B

`before` and `after` are diagonal: one is the decay of the whole chunk and the other is 1. If a packed sequence
starts in the chunk, `before` is 0. wkv6 has no A and B, and has its bonus on the diagonal of `scores`.
"""

import triton
import triton.language as tl

from tokenmixers.ops.gpu.precision import exp
from tokenmixers.ops.matrix_scan.gpu.decay import (
    KeyTiles,
    Scores,
    compute_level,
    compute_remainders,
    compute_state_factors,
    mask_causal,
    mask_state_terms,
    scale_inputs,
    select_earlier,
)
from tokenmixers.ops.matrix_scan.gpu.memory import (
    Boundaries,
    ChunkIndex,
    KeyInputs,
    get_header,
    load_boundaries,
    load_key_inputs,
    load_parameter,
    locate_chunk,
    locate_inverse,
    split_program_id,
    store_matrix,
)
from tokenmixers.ops.matrix_scan.gpu.operands import (
    compute_remainder,
    dot,
    get_pair_indices,
    keep_columns,
    to_inverse_operand,
    to_operand,
)


@triton.jit
def _invert_triangular(ab: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """(I - ab)^-1 for strictly lower triangular ab, by merging diagonal blocks of 2, 4, ... tokens.

    Unlike a power series, this is stable when keys repeat.
    """
    row, column = get_pair_indices(CONFIG)
    inverse = tl.where(row == column, 1.0, tl.where(row ^ 1 == column, ab.to(tl.float32), 0.0))
    for level in tl.static_range(1, tl.constexpr(CONFIG.chunk_levels)):
        blocks = to_inverse_operand(inverse, CONFIG)
        row_block, column_block = get_pair_indices(CONFIG, level)
        coupling = tl.where(row_block ^ 1 == column_block, dot(blocks, ab, None, CONFIG), 0.0)
        inverse = dot(to_inverse_operand(coupling, CONFIG), blocks, inverse, CONFIG)
    return inverse


@triton.jit
def _apply_inverse(inverse: tl.tensor, x: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """inverse x, as an operand. When tokens repeat, an error in the inverse grows with the square of the chunk size."""
    product = dot(to_operand(inverse, CONFIG), x, None, CONFIG)
    if CONFIG.operands == "bfloat16":
        product = dot(compute_remainder(inverse, CONFIG), x, product, CONFIG)
    return to_operand(product, CONFIG)


@triton.jit
def _multiply_pairs(reads: KeyTiles, writes: KeyTiles, scores: Scores, CONFIG: tl.constexpr) -> Scores:
    """`scores` plus the products of all pairs of tokens, with r and a from `reads`, and k and b from `writes`."""
    return Scores(
        dot(reads.r, tl.trans(writes.k), scores.rk, CONFIG),
        dot(reads.r, tl.trans(writes.b), scores.rb, CONFIG) if CONFIG.has_removal else scores.rb,
        dot(reads.a, tl.trans(writes.k), scores.ak, CONFIG) if CONFIG.has_removal else scores.ak,
        dot(reads.a, tl.trans(writes.b), scores.ab, CONFIG) if CONFIG.has_removal else scores.ab,
    )


@triton.jit
def _round_scores(scores: Scores, CONFIG: tl.constexpr) -> Scores:
    rk, rb, ak = [to_operand(score, CONFIG) for score in scores[:3]]
    return Scores(rk, rb, ak, to_inverse_operand(scores.ab, CONFIG))


@triton.jit
def _get_key_block(
    loaded: KeyInputs | None, pointers: KeyInputs, chunk: ChunkIndex, start: tl.tensor, CONFIG: tl.constexpr
) -> KeyInputs:
    return load_key_inputs(pointers, chunk, start, CONFIG.key_block, CONFIG) if loaded is None else loaded


@triton.jit
def _create_zero_scores(C: tl.constexpr) -> Scores:
    zeros = tl.zeros((C, C), tl.float32)
    return Scores(zeros, zeros, zeros, zeros)


@triton.jit
def _compute_mild_scores(
    loaded: KeyInputs | None, pointers: KeyInputs, earlier: tl.tensor, chunk: ChunkIndex, boundaries: Boundaries,
    is_reversed: tl.tensor, CONFIG: tl.constexpr,
) -> Scores:  # fmt: skip
    """The causal scores, as operands."""
    scores = _create_zero_scores(CONFIG.chunk_size)
    for start in tl.range(0, CONFIG.key_size, CONFIG.key_block, num_stages=1):
        inputs = _get_key_block(loaded, pointers, chunk, start, CONFIG)
        factors = compute_state_factors(inputs.log_w, earlier, True, CONFIG)
        scaled = scale_inputs(inputs, factors, CONFIG)
        if CONFIG.operands == "bfloat16":
            remainders = compute_remainders(inputs, factors, CONFIG)
            scores = _multiply_pairs(remainders, scaled, scores, CONFIG)
            scores = _multiply_pairs(scaled, remainders, scores, CONFIG)
        scores = _multiply_pairs(scaled, scaled, scores, CONFIG)
    rounded = _round_scores(scores, CONFIG)
    if CONFIG.has_removal:  # wkv7 adds to rk before it is multiplied.
        rounded = Scores(scores.rk, rounded.rb, rounded.ak, rounded.ab)
    return mask_causal(rounded, boundaries.sequence_start if CONFIG.has_sequence_ids else None, is_reversed, CONFIG)


@triton.jit
def _compute_scores_by_levels(
    pointers: KeyInputs, record: tl.tensor, chunk: ChunkIndex, boundaries: Boundaries, is_reversed: tl.tensor,
    CONFIG: tl.constexpr,
) -> Scores:  # fmt: skip
    """`_compute_mild_scores` under any decay. One loop covers the levels of every block of key channels."""
    C: tl.constexpr = CONFIG.chunk_size
    scores = _round_scores(_create_zero_scores(C), CONFIG)
    start, half = tl.full((), 0, tl.int32), tl.full((), C // 2, tl.int32)
    while start < CONFIG.key_size:
        inputs = load_key_inputs(pointers, chunk, start, CONFIG.key_block, CONFIG)
        level = compute_level(inputs.log_w, half, record, boundaries, CONFIG)
        scaled = scale_inputs(inputs, level.factors, CONFIG)
        pairs = _multiply_pairs(scaled, scaled, _create_zero_scores(C), CONFIG)
        pairs = mask_causal(_round_scores(pairs, CONFIG), level.start, is_reversed, CONFIG)
        scores = Scores(scores.rk + pairs.rk, scores.rb + pairs.rb, scores.ak + pairs.ak, scores.ab + pairs.ab)
        start += tl.where(level.is_last, CONFIG.key_block, 0)
        half = tl.where(level.is_last, C // 2, half // 2)
    return _round_scores(scores, CONFIG)


@triton.jit
def _prepare_chunk(
    loaded: KeyInputs | None, pointers: KeyInputs, u: tl.tensor, record: tl.tensor, chunk: ChunkIndex,
    boundaries: Boundaries, is_reversed: tl.tensor, save: tl.tensor, MILD: tl.constexpr, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """`loaded` is the inputs, if they are one block of `key_block` channels and are in registers already."""
    C: tl.constexpr = CONFIG.chunk_size
    K: tl.constexpr = CONFIG.padded_key_size
    if MILD:
        earlier = select_earlier(record, CONFIG)
        scores = _compute_mild_scores(loaded, pointers, earlier, chunk, boundaries, is_reversed, CONFIG)
    else:
        scores = _compute_scores_by_levels(pointers, record, chunk, boundaries, is_reversed, CONFIG)
        earlier = select_earlier(record, CONFIG)
    if CONFIG.has_removal:
        store_matrix(record + CONFIG.record.ak, scores.ak, C, save)
        store_matrix(record + CONFIG.record.rb, scores.rb, C, save)
        inverse = _invert_triangular(scores.ab, CONFIG)
        store_matrix(locate_inverse(record, CONFIG), to_inverse_operand(inverse, CONFIG), C, save)
        solved_ak = _apply_inverse(inverse, scores.ak, CONFIG)
        value_scores = to_operand(dot(scores.rb, solved_ak, scores.rk.to(tl.float32), CONFIG), CONFIG)
        store_matrix(record + CONFIG.record.scores, value_scores, C)

    bonus = tl.zeros((C, 1), tl.float32)
    for start in tl.range(0, K, CONFIG.key_block, num_stages=1):
        inputs = _get_key_block(loaded, pointers, chunk, start, CONFIG)
        factors = compute_state_factors(inputs.log_w, earlier, MILD, CONFIG)
        scaled = mask_state_terms(scale_inputs(inputs, factors, CONFIG), boundaries, CONFIG)
        queries, keys = scaled.r, scaled.k
        if CONFIG.has_removal:
            solved_a = _apply_inverse(inverse, scaled.a, CONFIG)
            queries = to_operand(dot(scores.rb, solved_a, queries.to(tl.float32), CONFIG), CONFIG)
            keys = to_operand(dot(tl.trans(solved_ak), scaled.b, keys.to(tl.float32), CONFIG), CONFIG)
            if CONFIG.reads_state and CONFIG.writes_state:
                transition = record + CONFIG.record.transition
                if CONFIG.has_dense_transition:
                    store_matrix(transition, to_operand(dot(tl.trans(scaled.b), solved_a, None, CONFIG), CONFIG), K)
                else:
                    store_matrix(transition + start, solved_a, K)
                    store_matrix(transition + C * K + start, scaled.b, K)
        else:
            u_block = load_parameter(u, chunk.head, start, CONFIG.key_block, CONFIG)
            bonus += tl.sum(inputs.r * u_block * inputs.k, 1, keep_dims=True)
        if CONFIG.reads_state:
            store_matrix(record + CONFIG.record.queries + start, queries, K)
        if CONFIG.writes_state:
            store_matrix(record + CONFIG.record.keys + start, keys, K)
    if not CONFIG.has_removal:
        row = get_pair_indices(CONFIG)[0]
        diagonal = keep_columns(tl.broadcast_to(to_operand(bonus, CONFIG), C, C), row, row + 1 - is_reversed, CONFIG)
        store_matrix(record + CONFIG.record.scores, scores.rk + diagonal, C)


@triton.jit(do_not_specialize=["mask", "has_mask", "length", "head_count", "is_reversed", "save"])
def prepare_kernel(
    r: tl.tensor, k: tl.tensor, log_w: tl.tensor, a: tl.tensor, b: tl.tensor, u: tl.tensor,
    mask: tl.tensor, sequence_ids: tl.tensor, records: tl.tensor, record_size: tl.int32,
    has_mask: tl.int32, length: tl.int32, head_count: tl.int32, is_reversed: tl.int32, save: tl.int32,
    CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = CONFIG.padded_key_size
    sample, head, index = split_program_id(length, head_count, CONFIG)
    chunk = locate_chunk(sample, head, index, length, head_count, is_reversed, mask, has_mask != 0, CONFIG)
    boundaries = load_boundaries(sequence_ids, chunk, index, length, CONFIG)
    pointers, record = KeyInputs(r, k, log_w, a, b), records + chunk.record_index * record_size
    inputs = load_key_inputs(pointers, chunk, 0, K, CONFIG)
    log_decay = tl.sum(inputs.log_w.to(tl.float32), 0)
    is_mild = tl.min(log_decay) >= -CONFIG.max_exponent
    decay, header = exp(log_decay), get_header(record, CONFIG)
    tl.store(header + tl.arange(0, K), tl.where(boundaries.keeps_state, tl.where(is_mild, 1.0, decay), 0.0))
    tl.store(header + K + tl.arange(0, K), tl.where(is_mild, decay, 1.0))
    tl.store(header + 2 * K, is_mild.to(tl.float32))
    if is_mild:
        _prepare_chunk(
            inputs if CONFIG.key_block == K else None, pointers, u, record, chunk, boundaries, is_reversed, save != 0,
            True, CONFIG,
        )  # fmt: skip
    else:
        _prepare_chunk(None, pointers, u, record, chunk, boundaries, is_reversed, save != 0, False, CONFIG)
