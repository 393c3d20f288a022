"""The Numba kernels of `ssd_scan`: matrix products on chunks of L tokens, where L is the width of a vector.

For a chunk whose initial state is S, let decays[t, s] = dt_s w_{s+1} ... w_t for s <= t and 0 otherwise, let
from_start[t] = w_0 ... w_t, and let to_end be the last row of `decays`. Then:

    y = weights x + diag(from_start) C S,  where weights = scores * decays + D I, and scores = C B^T
    next S = from_start[-1] S + B^T diag(to_end) x

No chunk spans two sequences. A task is a block of heads in one group of one sample, which share the scores. A row of
`blocks` is (group, first head, stop head). dt, w and their gradients are (batch, H, T).
"""

from tokenmixers.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel
from tokenmixers.ops.cpu.simd import (
    count_lanes,
    flush_denormals,
    get_row,
    load,
    restore_denormals,
    store,
    sum_lanes,
    zeros,
)
from tokenmixers.ops.ssd.matrices import (
    Matrix,
    copy_transposed,
    load_row,
    multiply_matrices,
    scale_rows,
    transpose_view,
)

# `scratch` is (threads, SLOT_COUNT, rows, L). A slot holds one matrix with L columns or L rows. _T means transposed.
SLOT_COUNT = 14
(
    _DECAYS, _FROM_START, _SCORES, _WEIGHTS, _SCALED_ROWS, _B_T,
    _C_T, _X_T, _DY_T, _PRODUCT, _DB_T, _DC_T, _D_SCORES, _D_WEIGHTS,
) = range(SLOT_COUNT)  # fmt: skip


@inlined
def _get_tokens(array: Array, n: int, t: int, head: int) -> Matrix:
    """The tokens from t on of one head or group of an array (batch, T, heads, size)."""
    return get_row(array, n, t, head), array.shape[2] * array.shape[3], 1


@inlined
def _get_matrix(array: Array, thread: int, index: int) -> Matrix:
    """One matrix of an array (threads, count, rows, columns)."""
    return get_row(array, thread, index), array.shape[3], 1


@inlined
def _find_sequence_stop(seq_idx: Array, n: int, start: int) -> int:
    stop = start + 1
    while stop < seq_idx.shape[1] and seq_idx[n, stop] == seq_idx[n, start]:
        stop += 1
    return stop


@kernel
def _compute_decays(
    zero: Vector, dt: Array, w: Array, n: int, h: int, start: int, count: int, scratch: Array, thread: int
) -> float:
    """Fill `decays` and `from_start`, and return from_start[-1]. Unlike differences of logs, products do not cancel."""
    row, product, steps = zero, 1.0, get_row(dt, n, h, start)
    for t in range(count):
        # The difference of the two loads is dt_t in lane t, and 0 in the other lanes.
        row = w[n, h, start + t] * row + (load(zero, steps, 0, t + 1) - load(zero, steps, 0, t))
        store(row, get_row(scratch, thread, _DECAYS, t), 0)
        product *= w[n, h, start + t]
        scratch[thread, _FROM_START, 0, t] = product
    return product


@kernel
def _compute_scores(zero: Vector, B: Matrix, C: Matrix, count: int, size: int, scratch: Array, thread: int) -> None:
    B_T, scores = _get_matrix(scratch, thread, _B_T), _get_matrix(scratch, thread, _SCORES)
    copy_transposed(B, count, size, B_T)
    multiply_matrices(zero, C, B_T, (count, size, count), 0.0, scores, scores)


@kernel
def _compute_weights(zero: Vector, D: float, count: int, scratch: Array, thread: int) -> Matrix:
    for t in range(count):
        scores = load(zero, get_row(scratch, thread, _SCORES, t), 0, t + 1)
        store(scores * load(zero, get_row(scratch, thread, _DECAYS, t), 0), get_row(scratch, thread, _WEIGHTS, t), 0)
        scratch[thread, _WEIGHTS, t, t] += D
    return _get_matrix(scratch, thread, _WEIGHTS)


@kernel
def _update_state(
    zero: Vector, keys: Matrix, scales: Pointer, values: Matrix, shape: tuple[int, int, int],
    decay: float, before: Matrix, after: Matrix, scratch: Array, thread: int,
) -> None:  # fmt: skip
    """after = decay before + keys^T diag(scales) values, for shape (N, token count, P)."""
    scaled = get_row(scratch, thread, _SCALED_ROWS), shape[2], 1
    scale_rows(zero, values, scales, shape[1], shape[2], scaled)
    multiply_matrices(zero, transpose_view(keys), scaled, shape, decay, before, after)


@kernel
def run_forward(
    thread: int, first: int, stop: int, width: Array, blocks: Array, seq_idx: Array,
    x: Array, B: Array, C: Array, dt: Array, w: Array, D: Array, y: Array, states: Array, scratch: Array,
) -> None:  # fmt: skip
    """`states` is (threads, heads in a block, N, P)."""
    zero, previous_mode, N, P = zeros(x, width), flush_denormals(), B.shape[3], x.shape[3]
    for task in range(first, stop):
        n, block = divmod(task, len(blocks))
        group, first_head, stop_head = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        start = sequence_stop = 0
        while start < x.shape[1]:
            has_past = start < sequence_stop
            if not has_past:
                sequence_stop = _find_sequence_stop(seq_idx, n, start)
            count = min(count_lanes(zero), sequence_stop - start)
            B_rows, C_rows = _get_tokens(B, n, start, group), _get_tokens(C, n, start, group)
            _compute_scores(zero, B_rows, C_rows, count, N, scratch, thread)
            for h in range(first_head, stop_head):
                x_rows, y_rows = _get_tokens(x, n, start, h), _get_tokens(y, n, start, h)
                S = _get_matrix(states, thread, h - first_head)
                total = _compute_decays(zero, dt, w, n, h, start, count, scratch, thread)
                read = get_row(scratch, thread, _SCALED_ROWS), P, 1
                if has_past:
                    multiply_matrices(zero, C_rows, S, (count, N, P), 0.0, read, read)
                    scale_rows(zero, read, get_row(scratch, thread, _FROM_START), count, P, read)
                weights = _compute_weights(zero, D[h], count, scratch, thread)
                multiply_matrices(zero, weights, x_rows, (count, count, P), 1.0 if has_past else 0.0, read, y_rows)
                if start + count < sequence_stop:
                    to_end, decay = get_row(scratch, thread, _DECAYS, count - 1), total if has_past else 0.0
                    _update_state(zero, B_rows, to_end, x_rows, (N, count, P), decay, S, S, scratch, thread)
            start += count
    restore_denormals(previous_mode)


@kernel
def _differentiate_weights(
    zero: Vector, count: int, d_log_dt: Pointer, d_log_w: Pointer, scratch: Array, thread: int
) -> float:
    """From the gradient of `weights`, add to that of `scores`, write those of log dt and log w, and return D's."""
    column_sums, dD = zero, 0.0
    for t in range(count - 1, -1, -1):
        d_weights = load(zero, get_row(scratch, thread, _D_WEIGHTS, t), 0, t + 1)
        d_scores = d_weights * load(zero, get_row(scratch, thread, _DECAYS, t), 0)
        d_scores_row = get_row(scratch, thread, _D_SCORES, t)
        store(d_scores + load(zero, d_scores_row, 0), d_scores_row, 0)
        column_sums += d_scores * load(zero, get_row(scratch, thread, _SCORES, t), 0, t + 1)
        store(column_sums, d_log_dt, 0, count)
        d_log_w[t] = sum_lanes(load(zero, d_log_dt, 0, t))  # w_t is in the rows from t on, and the columns before t.
        dD += scratch[thread, _D_WEIGHTS, t, t]
    return dD


@kernel
def _differentiate_keys(
    zero: Vector, state: Matrix, values_T: Matrix, scales: Pointer, keys_T: Matrix, shape: tuple[int, int, int],
    d_keys_T: Matrix, scratch: Array, thread: int,
) -> Pointer:  # fmt: skip
    """For the sum of scales_t keys_t state values_t^T, add to the keys' gradient, and return that of log scales."""
    (size, _, count), product = shape, _get_matrix(scratch, thread, _PRODUCT)
    multiply_matrices(zero, state, values_T, shape, 0.0, product, product)
    factors, d_log_scales = load(zero, scales, 0, count), zero
    for i in range(size):
        gradient = factors * load_row(zero, product, i, 0, count)
        store(gradient + load_row(zero, d_keys_T, i, 0, count), d_keys_T[0], i * d_keys_T[1])
        d_log_scales += gradient * load_row(zero, keys_T, i, 0, count)
    store(d_log_scales, product[0], 0)
    return product[0]


@inlined
def _sum_products(zero: Vector, left: Pointer, right: Pointer, size: int) -> float:
    products = zero
    for i in range(0, size, count_lanes(zero)):
        products += load(zero, left, i, size) * load(zero, right, i, size)
    return sum_lanes(products)


@kernel
def run_backward(
    thread: int, first: int, stop: int, width: Array, blocks: Array, seq_idx: Array,
    x: Array, B: Array, C: Array, dt: Array, w: Array, D: Array, dy: Array,
    dx: Array, dB: Array, dC: Array, d_log_dt: Array, d_log_w: Array, dD: Array, states: Array, scratch: Array,
) -> None:  # fmt: skip
    """dB and dC are (batch, T, blocks, N), and dD is (batch, H).

    `states` is (threads, chunks x heads in a block, N, P). It holds the state before each chunk of one sequence, except
    that the first chunk, which has no state, holds the state's gradient.
    """
    zero, previous_mode, N, P = zeros(x, width), flush_denormals(), B.shape[3], x.shape[3]
    L, from_start = count_lanes(zero), get_row(scratch, thread, _FROM_START)
    B_T, C_T = _get_matrix(scratch, thread, _B_T), _get_matrix(scratch, thread, _C_T)
    x_T, dy_T = _get_matrix(scratch, thread, _X_T), _get_matrix(scratch, thread, _DY_T)
    dB_T, dC_T = _get_matrix(scratch, thread, _DB_T), _get_matrix(scratch, thread, _DC_T)
    d_scores, d_weights = _get_matrix(scratch, thread, _D_SCORES), _get_matrix(scratch, thread, _D_WEIGHTS)
    for task in range(first, stop):
        n, block = divmod(task, len(blocks))
        group, first_head, head_count = blocks[block, 0], blocks[block, 1], blocks[block, 2] - blocks[block, 1]
        sequence_stop = 0
        while sequence_stop < x.shape[1]:
            sequence_start, sequence_stop = sequence_stop, _find_sequence_stop(seq_idx, n, sequence_stop)
            last_chunk = (sequence_stop - sequence_start - 1) // L
            for chunk in range(last_chunk):
                start, to_end = sequence_start + chunk * L, get_row(scratch, thread, _DECAYS, L - 1)
                for i in range(head_count):
                    total = _compute_decays(zero, dt, w, n, first_head + i, start, L, scratch, thread)
                    S = _get_matrix(states, thread, chunk * head_count + i)
                    next_S = _get_matrix(states, thread, (chunk + 1) * head_count + i)
                    B_rows, x_rows = _get_tokens(B, n, start, group), _get_tokens(x, n, start, first_head + i)
                    decay = total if chunk else 0.0
                    _update_state(zero, B_rows, to_end, x_rows, (N, L, P), decay, S, next_S, scratch, thread)

            for chunk in range(last_chunk, -1, -1):
                start, has_past, has_future = sequence_start + chunk * L, chunk > 0, chunk < last_chunk
                count = min(L, sequence_stop - start)
                B_rows, C_rows = _get_tokens(B, n, start, group), _get_tokens(C, n, start, group)
                to_end = get_row(scratch, thread, _DECAYS, count - 1)
                _compute_scores(zero, B_rows, C_rows, count, N, scratch, thread)
                copy_transposed(C_rows, count, N, C_T)
                for j in range(max(N, L)):
                    for slot in (_DB_T, _DC_T, _D_SCORES):
                        store(zero, get_row(scratch, thread, slot, j), 0)
                for i in range(head_count):
                    h = first_head + i
                    dy_rows, dx_rows = _get_tokens(dy, n, start, h), _get_tokens(dx, n, start, h)
                    d_steps, d_decays = get_row(d_log_dt, n, h, start), get_row(d_log_w, n, h, start)
                    S, dS = _get_matrix(states, thread, chunk * head_count + i), _get_matrix(states, thread, i)
                    total = _compute_decays(zero, dt, w, n, h, start, count, scratch, thread)
                    copy_transposed(_get_tokens(x, n, start, h), count, P, x_T)
                    multiply_matrices(zero, dy_rows, x_T, (count, P, count), 0.0, d_weights, d_weights)
                    dD[n, h] += _differentiate_weights(zero, count, d_steps, d_decays, scratch, thread)
                    read = get_row(scratch, thread, _SCALED_ROWS), P, 1
                    if has_future:
                        multiply_matrices(zero, B_rows, dS, (count, N, P), 0.0, read, read)
                        scale_rows(zero, read, to_end, count, P, read)
                        terms = _differentiate_keys(zero, dS, x_T, to_end, B_T, (N, P, count), dB_T, scratch, thread)
                        running_sum = total * _sum_products(zero, S[0], dS[0], N * P) if has_past else 0.0
                        for t in range(count):
                            d_steps[t] += terms[t]
                            d_decays[t] += running_sum
                            running_sum += terms[t]
                    weights_T = transpose_view(_compute_weights(zero, D[h], count, scratch, thread))
                    scale = 1.0 if has_future else 0.0
                    multiply_matrices(zero, weights_T, dy_rows, (count, count, P), scale, read, dx_rows)
                    if has_past:
                        copy_transposed(dy_rows, count, P, dy_T)
                        shape, running_sum = (N, P, count), 0.0
                        terms = _differentiate_keys(zero, S, dy_T, from_start, C_T, shape, dC_T, scratch, thread)
                        for t in range(count - 1, -1, -1):
                            running_sum += terms[t]
                            d_decays[t] += running_sum
                        shape, decay = (N, count, P), total if has_future else 0.0
                        _update_state(zero, C_rows, from_start, dy_rows, shape, decay, dS, dS, scratch, thread)
                dB_rows, dC_rows = _get_tokens(dB, n, start, block), _get_tokens(dC, n, start, block)
                copy_transposed(dB_T, N, count, dB_rows)
                copy_transposed(dC_T, N, count, dC_rows)
                multiply_matrices(zero, transpose_view(d_scores), C_rows, (count, count, N), 1.0, dB_rows, dB_rows)
                multiply_matrices(zero, d_scores, B_rows, (count, count, N), 1.0, dC_rows, dC_rows)
    restore_denormals(previous_mode)
