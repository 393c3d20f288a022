"""The forward kernel of wkv6 and wkv7, in the notation of `tiles.py`.

Decaying S would be a third of wkv6's arithmetic, so it is deferred. A tile holds S with each row divided by that
row's deferred decay, and a token's vectors are scaled to match. When a deferred factor would exceed
_MAX_DEFERRED_FACTOR, the token rescales the tile instead. So strong decay loses no accuracy, and no token affects
the rounding of an earlier one.
"""

from tokenmixers.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel
from tokenmixers.ops.cpu.scan_helpers import (
    get_token_index,
    is_sequence_start,
    load_slot,
    read_state,
    store_or_add,
    store_slot,
)
from tokenmixers.ops.cpu.simd import count_lanes, exp, get_row, load, prefetch, store, sum_lanes, zeros
from tokenmixers.ops.matrix_scan.cpu.tiles import (
    clear_tile,
    multiply_tile,
    prefetch_keys,
    update_tile,
)

BLOCK_LENGTH = 16
"""Tokens are prepared this many at a time, while the next block is prefetched."""
HEAD_GROUP_SIZE = 8
"""This many heads are interleaved block by block, as they share pages of memory."""
TERMS = _QUERY, _KEY, _DECAY, _A, _B = range(5)
SCALARS = _SELF_SCORE, _OVERLAP, _RESCALES, _RESETS = range(4)
_MAX_DEFERRED_FACTOR = 2.0**32


@inlined
def _reset_deferred_decay(zero: Vector, deferred_decay: Pointer, size: int) -> None:
    for i in range(0, size, count_lanes(zero)):
        store(zero + 1, deferred_decay, i)


@inlined
def _prepare_token(
    zero: Vector, size: int, r: Pointer, k: Pointer, log_w: Pointer, u: Pointer, a: Pointer, b: Pointer,
    deferred_decay: Pointer, terms: Array, scalars: Array, thread: int, j: int,
) -> None:  # fmt: skip
    """Fill row j of `terms` and `scalars` for one token, and add its decay to `deferred_decay`."""
    self_score, overlap, magnitudes = zero, zero, zero
    for i in range(0, size, count_lanes(zero)):
        r_i, k_i, before = load(zero, r, i, size), load(zero, k, i, size), load(zero, deferred_decay, i)
        after = before * exp(load(zero, log_w, i, size))
        reciprocal = 1 / after
        magnitudes += after + reciprocal
        store(after, deferred_decay, i)
        store(k_i * reciprocal, get_row(terms, thread, j, _KEY), i)
        if b is None:
            store(r_i * before, get_row(terms, thread, j, _QUERY), i)
            self_score += r_i * load(zero, u, i, size) * k_i
        else:
            b_i = load(zero, b, i, size)
            store(r_i * after, get_row(terms, thread, j, _QUERY), i)
            store(load(zero, a, i, size) * before, get_row(terms, thread, j, _A), i)
            store(b_i * reciprocal, get_row(terms, thread, j, _B), i)
            self_score += r_i * k_i
            overlap += r_i * b_i
    rescales = not sum_lanes(magnitudes) < _MAX_DEFERRED_FACTOR
    scalars[thread, j, _SELF_SCORE] = sum_lanes(self_score)
    scalars[thread, j, _OVERLAP] = sum_lanes(overlap)
    scalars[thread, j, _RESCALES] = rescales
    for i in range(0, size if rescales else 0, count_lanes(zero)):
        store(load(zero, deferred_decay, i), get_row(terms, thread, j, _DECAY), i)
        store(zero + 1, deferred_decay, i)
        store(load(zero, k, i, size), get_row(terms, thread, j, _KEY), i)
        if b is not None:
            store(load(zero, b, i, size), get_row(terms, thread, j, _B), i)


@inlined
def _get_removal_term(b: Array, terms: Array, thread: int, j: int, term: int) -> Pointer:
    if b is not None:
        return get_row(terms, thread, j, term)
    return None


@inlined
def _update_two_tokens(
    zero: Vector, tile: Pointer, size: int, terms: Array, thread: int, j: int, v: Vector, next_v: Vector
) -> tuple[Vector, Vector]:
    """Two tokens of wkv6 that do not rescale, in one pass. Separate passes would stall on their stores."""
    query, k = get_row(terms, thread, j, _QUERY), get_row(terms, thread, j, _KEY)
    next_query, next_k = get_row(terms, thread, j + 1, _QUERY), get_row(terms, thread, j + 1, _KEY)
    read, next_read = zero, zero
    for i in range(size):
        s = load_slot(zero, tile, i)
        read += query[i] * s
        s += k[i] * v
        next_read += next_query[i] * s
        store_slot(s + next_k[i] * next_v, tile, i)
    return read, next_read


@inlined
def _advance_tile(
    zero: Vector, tile: Pointer, size: int, b: Array, terms: Array, scalars: Array, values: Array,
    thread: int, j: int, count: int, removed: Vector,
) -> tuple[int, Vector, Vector, Vector]:  # fmt: skip
    """Process one or two tokens from j. Returns their count, each one's product with S, and the next `removed`."""
    v, next_index = load_slot(zero, get_row(values, thread), j), min(j + 1, count - 1)
    query, k, w = get_row(terms, thread, j, _QUERY), get_row(terms, thread, j, _KEY), get_row(terms, thread, j, _DECAY)
    b_j, next_a = _get_removal_term(b, terms, thread, j, _B), _get_removal_term(b, terms, thread, next_index, _A)
    if scalars[thread, j, _RESETS]:
        clear_tile(zero, tile, size)
        removed = zero
    if scalars[thread, j, _RESCALES]:
        read, next_removed = update_tile(zero, tile, tile, size, query, w, k, v, b_j, removed, next_a)
    elif b is None and next_index > j and not (scalars[thread, j + 1, _RESCALES] or scalars[thread, j + 1, _RESETS]):
        next_v = load_slot(zero, get_row(values, thread), next_index)
        read, next_read = _update_two_tokens(zero, tile, size, terms, thread, j, v, next_v)
        return 2, read, next_read, zero
    else:
        read, next_removed = update_tile(zero, tile, tile, size, query, None, k, v, b_j, removed, next_a)
    return 1, read + scalars[thread, j, _OVERLAP] * removed, zero, next_removed


@kernel
def forward(
    thread: int, first: int, stop: int, width: Array, direction_count: int,
    r: Array, k: Array, v: Array, log_w: Array, u: Array, a: Array, b: Array, seq_idx: Array, state: Array,
    y: Array, final_state: Array, tiles: Array, deferred_decays: Array, terms: Array, scalars: Array, values: Array,
) -> None:  # fmt: skip
    """Shapes are as in the public functions, but Eagle's log_w is (1, 1, H, K). An omitted state or seq_idx is empty.

    Scratch, per thread and with K padded to whole vectors: tiles (HEAD_GROUP_SIZE, K, lanes); deferred_decays
    (HEAD_GROUP_SIZE, K); terms (BLOCK_LENGTH, TERMS, K); scalars (BLOCK_LENGTH, SCALARS); values (BLOCK_LENGTH, lanes).
    """
    zero = zeros(v, width)
    _, length, heads, size = r.shape
    value_size, group = v.shape[3], HEAD_GROUP_SIZE if length > BLOCK_LENGTH else 1
    for group_start in range(first, stop, group):
        group_stop = min(group_start + group, stop)
        for column in range(0, value_size, count_lanes(zero)):
            for reverse in range(direction_count):
                for start in range(0, length, BLOCK_LENGTH):
                    count, is_last = min(BLOCK_LENGTH, length - start), start + BLOCK_LENGTH >= length
                    for task in range(group_start, group_stop):
                        n, h = divmod(task, heads)
                        tile = get_row(tiles, thread, task - group_start)
                        deferred_decay = get_row(deferred_decays, thread, task - group_start)
                        if start == 0:
                            read_state(zero, state, task, column, size, tile)
                        for j in range(count):
                            t = get_token_index(start + j, length, reverse)
                            scalars[thread, j, _RESETS] = is_start = is_sequence_start(seq_idx, n, start + j, reverse)
                            if is_start or start + j == 0:
                                _reset_deferred_decay(zero, deferred_decay, size)
                            _prepare_token(
                                zero, size, get_row(r, n, t, h), get_row(k, n, t, h), get_row(log_w, n, t, h),
                                get_row(u, h), get_row(a, n, t, h), get_row(b, n, t, h),
                                deferred_decay, terms, scalars, thread, j,
                            )  # fmt: skip
                            store_slot(load(zero, get_row(v, n, t, h), column, value_size), get_row(values, thread), j)

                        next_task, next_start = task + 1, start
                        if next_task == group_stop:
                            next_task, next_start = (
                                (min(task + 1, stop - 1), 0) if is_last else (group_start, start + BLOCK_LENGTH)
                            )
                        next_n, next_h = divmod(next_task, heads)
                        removed = multiply_tile(zero, _get_removal_term(b, terms, thread, 0, _A), tile, size)
                        processed_count, read, next_read = 0, zero, zero
                        for j in range(count):
                            t = get_token_index(start + j, length, reverse)
                            prefetch_index = get_token_index(next_start + j, length, reverse)
                            prefetch_keys(zero, next_n, prefetch_index, next_h, size, k, a, b)
                            prefetch_keys(zero, next_n, prefetch_index, next_h, size, r, log_w, None)
                            prefetch(zero, get_row(v, next_n, prefetch_index, next_h), column)
                            prefetch(zero, get_row(y, next_n, prefetch_index, next_h), column)
                            if j < processed_count:
                                read = next_read
                            else:
                                token_count, read, next_read, removed = _advance_tile(
                                    zero, tile, size, b, terms, scalars, values, thread, j, count, removed
                                )
                                processed_count = j + token_count
                            if not reverse:
                                read += scalars[thread, j, _SELF_SCORE] * load_slot(zero, get_row(values, thread), j)
                            store_or_add(read, get_row(y, n, t, h), column, value_size, reverse == 1)

                        for i in range(size if is_last and final_state.shape[0] else 0):
                            s = deferred_decay[i] * load_slot(zero, tile, i)
                            store(s, get_row(final_state, n, h, i), column, value_size)
