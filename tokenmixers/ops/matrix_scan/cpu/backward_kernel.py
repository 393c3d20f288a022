"""The backward kernel of wkv6 and wkv7, in the notation of `tiles.py`."""

from tokenmixers.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel
from tokenmixers.ops.cpu.scan_helpers import (
    PREFETCH_DISTANCE,
    get_token_index,
    is_sequence_start,
    load_slot,
    read_state,
    store_or_add,
    store_slot,
    write_state,
)
from tokenmixers.ops.cpu.simd import (
    count_lanes,
    exp,
    get_row,
    load,
    load_dots,
    prefetch,
    store,
    store_dot,
    sum_lanes,
    zeros,
)
from tokenmixers.ops.matrix_scan.cpu.tiles import (
    clear_tile,
    multiply_tile,
    prefetch_keys,
    update_tile,
)

CHUNK_LENGTH = 16
"""The backward pass recomputes this many states at a time, which then stay in the L2 cache."""


@inlined
def _compute_decay(zero: Vector, log_w: Pointer, w: Pointer, size: int) -> None:
    for i in range(0, size, count_lanes(zero)):
        store(exp(load(zero, log_w, i, size)), w, i)


@inlined
def _compute_query(
    zero: Vector, r: Pointer, k: Pointer, w: Pointer, u: Pointer, b: Pointer, query: Pointer, size: int
) -> tuple[float, float]:
    """Fill `query`, and return r . u k and r . b."""
    self_score, overlap = zero, zero
    for i in range(0, size, count_lanes(zero)):
        r_i = load(zero, r, i, size)
        if b is None:
            store(r_i, query, i)
            self_score += r_i * load(zero, u, i, size) * load(zero, k, i, size)
        else:
            store(r_i * load(zero, w, i), query, i)
            self_score += r_i * load(zero, k, i, size)
            overlap += r_i * load(zero, b, i, size)
    return sum_lanes(self_score), sum_lanes(overlap)


@inlined
def _update_gradient(
    zero: Vector, before: Pointer, gradient: Pointer, size: int, dots: Array, thread: int, query: Pointer, w: Pointer,
    k: Pointer, v: Vector, a: Pointer, dy: Vector, removed: Vector, d_removed: Vector, previous_b: Pointer,
) -> tuple[Vector, Vector]:  # fmt: skip
    """Backpropagate G, the gradient of a tile of S, through one token.

    Returns k G, and the previous token's b G.
    Stores in `dots`, row by row: G . v, G . S, S . dy, G . removed and S . d_removed.
    """
    dv, previous_d_removed = zero, zero
    for i in range(size):
        s, g = load_slot(zero, before, i), load_slot(zero, gradient, i)
        dv += k[i] * g
        store_dot(g, v, get_row(dots, thread, 0), i)
        store_dot(g, s, get_row(dots, thread, 1), i)
        store_dot(s, dy, get_row(dots, thread, 2), i)
        updated = w[i] * g + query[i] * dy
        if a is not None:
            store_dot(g, removed, get_row(dots, thread, 3), i)
            store_dot(s, d_removed, get_row(dots, thread, 4), i)
            updated += a[i] * d_removed
            previous_d_removed += previous_b[i] * updated
        store_slot(updated, gradient, i)
    return dv, previous_d_removed


@inlined
def _store_key_gradients(
    zero: Vector, size: int, dots: Array, thread: int, v_dy: float, removed_dy: float, add: bool, add_decay: bool,
    r: Pointer, k: Pointer, w: Pointer, u: Pointer, b: Pointer,
    dr: Pointer, dk: Pointer, dlog_w: Pointer, du: Pointer, da: Pointer, db: Pointer,
) -> None:  # fmt: skip
    """Reduce one token's gradients along K from `dots`."""
    for i in range(0, size, count_lanes(zero)):
        r_i, k_i, w_i = load(zero, r, i, size), load(zero, k, i, size), load(zero, w, i)
        dk_i, dw_i = load_dots(zero, get_row(dots, thread, 0), i), load_dots(zero, get_row(dots, thread, 1), i)
        dr_i = load_dots(zero, get_row(dots, thread, 2), i)
        self_score = zero + v_dy
        if b is None:
            store_or_add(self_score * r_i * k_i, du, i, size, True)
            self_score *= load(zero, u, i, size)
        else:
            dw_i += r_i * dr_i
            dr_i = w_i * dr_i + load(zero, b, i, size) * removed_dy
            store_or_add(load_dots(zero, get_row(dots, thread, 3), i) + r_i * removed_dy, db, i, size, add)
            store_or_add(load_dots(zero, get_row(dots, thread, 4), i), da, i, size, add)
        store_or_add(dr_i + self_score * k_i, dr, i, size, add)
        store_or_add(dk_i + self_score * r_i, dk, i, size, add)
        store_or_add(dw_i * w_i, dlog_w, i, size, add_decay)


@kernel
def backward(
    thread: int, first: int, stop: int, width: Array, direction_count: int,
    r: Array, k: Array, v: Array, log_w: Array, u: Array, a: Array, b: Array, seq_idx: Array, state: Array,
    dy: Array, d_final_state: Array,
    dr: Array, dk: Array, dv: Array, dlog_w: Array, du: Array, da: Array, db: Array, d_state: Array,
    starts: Array, tiles: Array, vectors: Array, removals: Array, dots: Array,
) -> None:  # fmt: skip
    """Compute the state at the start of each chunk, and then recompute and differentiate the chunks in reverse.

    That costs less than the page faults of states saved by the forward pass. du is (B, H, K) and Eagle's dlog_w
    is (B, 1, H, K); both start at zero. Scratch, per thread and with K padded: starts (chunks, K, lanes);
    tiles (CHUNK_LENGTH + 2, K, lanes); vectors (CHUNK_LENGTH + 1, K); removals (CHUNK_LENGTH, lanes);
    dots (5, K, one register).
    """
    zero = zeros(v, width)
    _, length, heads, size = r.shape
    value_size, chunk_count = v.shape[3], (length + CHUNK_LENGTH - 1) // CHUNK_LENGTH
    gradient, query = get_row(tiles, thread, CHUNK_LENGTH + 1), get_row(vectors, thread, CHUNK_LENGTH)
    for task in range(first, stop):
        n, h = divmod(task, heads)
        for column in range(0, value_size, count_lanes(zero)):
            for reverse in range(direction_count):
                add = reverse == 1 or column > 0
                add_decay = add or dlog_w.shape[1] < length
                read_state(zero, state, task, column, size, get_row(starts, thread, 0))
                read_state(zero, d_final_state, task, column, size, gradient)
                last_b = get_row(b, n, get_token_index(length, length, reverse), h)
                d_removed = multiply_tile(zero, last_b, gradient, size)
                for iteration in range(2 * chunk_count - 1):
                    is_first_pass = iteration < chunk_count - 1
                    chunk = iteration if is_first_pass else 2 * chunk_count - 2 - iteration
                    start, count = chunk * CHUNK_LENGTH, min(CHUNK_LENGTH, length - chunk * CHUNK_LENGTH)
                    before = get_row(starts, thread, chunk)
                    first_a = get_row(a, n, get_token_index(start, length, reverse), h)
                    removed = multiply_tile(zero, first_a, before, size)
                    for j in range(count):
                        t = get_token_index(start + j, length, reverse)
                        prefetch_index = get_token_index(
                            start + j + (PREFETCH_DISTANCE if is_first_pass else -CHUNK_LENGTH), length, reverse
                        )
                        prefetch_keys(zero, n, prefetch_index, h, size, k, a, b)
                        prefetch_keys(zero, n, prefetch_index, h, size, log_w, None, None)
                        prefetch(zero, get_row(v, n, prefetch_index, h), column)
                        after = get_row(starts, thread, chunk + 1) if is_first_pass else get_row(tiles, thread, j + 1)
                        w, v_t = get_row(vectors, thread, j), load(zero, get_row(v, n, t, h), column, value_size)
                        _compute_decay(zero, get_row(log_w, n, t, h), w, size)
                        if is_sequence_start(seq_idx, n, start + j, reverse):
                            clear_tile(zero, before, size)
                            removed = zero
                        store(removed, get_row(removals, thread, j), 0)
                        k_t, b_t = get_row(k, n, t, h), get_row(b, n, t, h)
                        next_a = get_row(a, n, get_token_index(start + j + 1, length, reverse), h)
                        _, removed = update_tile(zero, before, after, size, None, w, k_t, v_t, b_t, removed, next_a)
                        before = after
                    for j in range(-1 if is_first_pass else count - 1, -1, -1):
                        t = get_token_index(start + j, length, reverse)
                        prefetch_index = get_token_index(start + j - PREFETCH_DISTANCE, length, reverse)
                        prefetch_keys(zero, n, prefetch_index, h, size, dk, da, db)
                        prefetch_keys(zero, n, prefetch_index, h, size, r, dr, None)
                        prefetch_keys(zero, n, prefetch_index, h, size, dlog_w, None, None)
                        prefetch(zero, get_row(dy, n, prefetch_index, h), column)
                        prefetch(zero, get_row(dv, n, prefetch_index, h), column)
                        r_t, k_t, w = get_row(r, n, t, h), get_row(k, n, t, h), get_row(vectors, thread, j)
                        a_t, b_t = get_row(a, n, t, h), get_row(b, n, t, h)
                        v_t = load(zero, get_row(v, n, t, h), column, value_size)
                        dy_t = load(zero, get_row(dy, n, t, h), column, value_size)
                        removed = load(zero, get_row(removals, thread, j), 0)
                        self_score, overlap = _compute_query(zero, r_t, k_t, w, get_row(u, h), b_t, query, size)
                        self_dy = zero if reverse else dy_t
                        before = get_row(tiles, thread, j) if j else get_row(starts, thread, chunk)
                        dv_t, d_removed = _update_gradient(
                            zero, before, gradient, size, dots, thread, query, w, k_t, v_t, a_t, dy_t,
                            removed, d_removed + overlap * dy_t,
                            get_row(b, n, get_token_index(start + j - 1, length, reverse), h),
                        )  # fmt: skip
                        if is_sequence_start(seq_idx, n, start + j, reverse):
                            clear_tile(zero, gradient, size)
                            d_removed = zero
                        dv_t += self_score * self_dy
                        store_or_add(dv_t, get_row(dv, n, t, h), column, value_size, reverse == 1)
                        _store_key_gradients(
                            zero, size, dots, thread, sum_lanes(v_t * self_dy), sum_lanes(removed * dy_t),
                            add, add_decay, r_t, k_t, w, get_row(u, h), b_t,
                            get_row(dr, n, t, h), get_row(dk, n, t, h), get_row(dlog_w, n, t, h),
                            get_row(du, n, h), get_row(da, n, t, h), get_row(db, n, t, h),
                        )  # fmt: skip
                write_state(zero, d_state, task, column, size, gradient)
