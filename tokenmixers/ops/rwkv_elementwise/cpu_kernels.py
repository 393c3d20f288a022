"""Numba kernels for the ops in `__init__.py`. A task is one token.

Tokens are (B T, H, N), or (B T, C) in the lerp. Each thread accumulates a parameter's gradient in a separate row.
"""

import math

from tokenmixers.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel
from tokenmixers.ops.cpu.scan_helpers import sigmoid, store_or_add
from tokenmixers.ops.cpu.simd import count_lanes, get_pointer, get_row, load, store, sum_lanes, zeros
from tokenmixers.ops.rwkv_elementwise import MIN_GOOSE_LOG_DECAY, MIN_KEY_NORM, NORM_EPSILON


@inlined
def _get_neighbor(x: Array, neighbors: Array, token: int, length: int) -> Pointer:
    if neighbors.shape[0] == x.shape[0]:
        return get_row(neighbors, token)
    return get_row(x, token - 1) if token % length else get_row(neighbors, token // length)


@kernel
def compute_lerp_forward(
    thread: int, first: int, stop: int, width: Array, length: int, stride: int,
    x: Array, neighbors: Array, addresses: Array,
) -> None:  # fmt: skip
    """A row of `addresses` locates a coefficient and its output. `stride` is C for per-token coefficients, or 0."""
    zero, size = zeros(x, width), x.shape[1]
    for token in range(first, stop):
        current, neighbor = get_row(x, token), _get_neighbor(x, neighbors, token, length)
        for n in range(addresses.shape[0]):
            mu, y = get_pointer(x, addresses[n, 0], token * stride), get_pointer(x, addresses[n, 1], token * size)
            for i in range(0, size, count_lanes(zero)):
                x_i = load(zero, current, i, size)
                store(x_i + (load(zero, neighbor, i, size) - x_i) * load(zero, mu, i, size), y, i, size)


@kernel
def compute_lerp_backward(
    thread: int, first: int, stop: int, width: Array, length: int, stride: int,
    x: Array, neighbors: Array, addresses: Array, dx: Array, d_neighbors: Array,
) -> None:  # fmt: skip
    """A row of `addresses` locates a coefficient, its output's gradient and its own gradient."""
    zero, size = zeros(x, width), x.shape[1]
    is_causal = neighbors.shape[0] != x.shape[0]
    for token in range(first, stop):
        current, neighbor = get_row(x, token), _get_neighbor(x, neighbors, token, length)
        is_next_neighbor = is_causal and (token + 1) % length != 0
        for i in range(0, size, count_lanes(zero)):
            difference = load(zero, neighbor, i, size) - load(zero, current, i, size)
            dx_i, d_neighbor = zero, zero
            for n in range(addresses.shape[0]):
                mu, dy = get_pointer(x, addresses[n, 0], token * stride), get_pointer(x, addresses[n, 1], token * size)
                d_mu = get_pointer(x, addresses[n, 2], (token if stride else thread) * size)
                dy_i = load(zero, dy, i, size)
                store_or_add(dy_i * difference, d_mu, i, size, stride == 0)
                dx_i += dy_i
                d_neighbor += dy_i * load(zero, mu, i, size)
                if is_next_neighbor:
                    dx_i += load(zero, dy, size + i, 2 * size) * load(zero, mu, stride + i, stride + size)
            store(dx_i - d_neighbor, get_row(dx, token), i, size)
            if not is_causal or token % length == 0:
                store(d_neighbor, get_row(d_neighbors, token // length if is_causal else token), i, size)


@inlined
def _compute_moments(zero: Vector, y: Pointer, size: int) -> tuple[Vector, Vector]:
    """A head's mean, and the inverse of its standard deviation, in every lane."""
    sums, squares = zero, zero
    for i in range(0, size, count_lanes(zero)):
        sums += load(zero, y, i, size)
    mean = zero + sum_lanes(sums) / size
    for i in range(0, size, count_lanes(zero)):
        centered = load(mean, y, i, size) - mean
        squares += centered * centered
    return mean, zero + 1 / math.sqrt(sum_lanes(squares) / size + NORM_EPSILON)


@kernel
def compute_norm_forward(
    thread: int, first: int, stop: int, width: Array,
    y: Array, gate: Array, weight: Array, bias: Array, bonus: Array, v: Array, output: Array,
) -> None:  # fmt: skip
    zero, size = zeros(y, width), y.shape[2]
    for t in range(first, stop):
        for h in range(y.shape[1]):
            mean, scale = _compute_moments(zero, get_row(y, t, h), size)
            for i in range(0, size, count_lanes(zero)):
                normed = (load(zero, get_row(y, t, h), i, size) - mean) * scale
                g = load(zero, get_row(gate, t, h), i, size)
                z = normed * load(zero, get_row(weight, h), i, size) + load(zero, get_row(bias, h), i, size)
                if bonus is None:
                    g *= sigmoid(zero, g)
                else:
                    z += bonus[t, h, 0] * load(zero, get_row(v, t, h), i, size)
                store(z * g, get_row(output, t, h), i, size)


@kernel
def compute_norm_backward(
    thread: int, first: int, stop: int, width: Array,
    y: Array, gate: Array, weight: Array, bias: Array, bonus: Array, v: Array, d_output: Array,
    dy: Array, d_gate: Array, d_weight: Array, d_bias: Array, d_bonus: Array, dv: Array,
) -> None:  # fmt: skip
    zero, size = zeros(y, width), y.shape[2]
    for t in range(first, stop):
        for h in range(y.shape[1]):
            mean, scale = _compute_moments(zero, get_row(y, t, h), size)
            d_sum, d_projection, d_bonus_lanes = zero, zero, zero
            for i in range(0, size, count_lanes(zero)):
                normed = (load(zero, get_row(y, t, h), i, size) - mean) * scale
                g = load(zero, get_row(gate, t, h), i, size)
                weight_i = load(zero, get_row(weight, h), i, size)
                d_output_i = load(zero, get_row(d_output, t, h), i, size)
                z = normed * weight_i + load(zero, get_row(bias, h), i, size)
                if bonus is None:
                    s = sigmoid(zero, g)
                    dz, dg = d_output_i * g * s, d_output_i * z * s * (1 + g * (1 - s))
                else:
                    v_i = load(zero, get_row(v, t, h), i, size)
                    dz, dg = d_output_i * g, d_output_i * (z + bonus[t, h, 0] * v_i)
                    d_bonus_lanes += dz * v_i
                    store(dz * bonus[t, h, 0], get_row(dv, t, h), i, size)
                store(dg, get_row(d_gate, t, h), i, size)
                store_or_add(dz * normed, get_row(d_weight, thread, h), i, size, True)
                store_or_add(dz, get_row(d_bias, thread, h), i, size, True)
                store(dz * weight_i, get_row(dy, t, h), i, size)
                d_sum += dz * weight_i
                d_projection += dz * weight_i * normed
            d_mean, d_variance = sum_lanes(d_sum) / size, sum_lanes(d_projection) / size
            if bonus is not None:
                d_bonus[t, h, 0] = sum_lanes(d_bonus_lanes)
            for i in range(0, size, count_lanes(zero)):
                normed = (load(zero, get_row(y, t, h), i, size) - mean) * scale
                store(
                    (load(zero, get_row(dy, t, h), i, size) - d_mean - normed * d_variance) * scale,
                    get_row(dy, t, h),
                    i,
                    size,
                )


@inlined
def _compute_key_norm(zero: Vector, k: Pointer, k_k: Pointer, size: int) -> float:
    squares = zero
    for i in range(0, size, count_lanes(zero)):
        scaled = load(zero, k, i, size) * load(zero, k_k, i, size)
        squares += scaled * scaled
    return math.sqrt(sum_lanes(squares))


@inlined
def _compute_bonus(zero: Vector, r: Pointer, k: Pointer, r_k: Pointer, size: int) -> float:
    products = zero
    for i in range(0, size, count_lanes(zero)):
        products += load(zero, r, i, size) * load(zero, k, i, size) * load(zero, r_k, i, size)
    return sum_lanes(products)


@kernel
def compute_goose_forward(
    thread: int, first: int, stop: int, width: Array,
    r: Array, k: Array, decay: Array, rate: Array, w0: Array, k_k: Array, k_a: Array, r_k: Array,
    new_k: Array, log_w: Array, a: Array, b: Array, bonus: Array,
) -> None:  # fmt: skip
    zero, size = zeros(k, width), k.shape[2]
    for t in range(first, stop):
        for h in range(k.shape[1]):
            scale = 1 / max(_compute_key_norm(zero, get_row(k, t, h), get_row(k_k, h), size), MIN_KEY_NORM)
            for i in range(0, size, count_lanes(zero)):
                k_i = load(zero, get_row(k, t, h), i, size)
                rate_i = sigmoid(zero, load(zero, get_row(rate, t, h), i, size))
                removal_key = k_i * load(zero, get_row(k_k, h), i, size) * scale
                decay_i = sigmoid(zero, load(zero, get_row(w0, h), i, size) + load(zero, get_row(decay, t, h), i, size))
                store(k_i * (1 + (rate_i - 1) * load(zero, get_row(k_a, h), i, size)), get_row(new_k, t, h), i, size)
                store(MIN_GOOSE_LOG_DECAY * decay_i, get_row(log_w, t, h), i, size)
                store(zero - removal_key, get_row(a, t, h), i, size)
                store(removal_key * rate_i, get_row(b, t, h), i, size)
            bonus[t, h, 0] = _compute_bonus(zero, get_row(r, t, h), get_row(new_k, t, h), get_row(r_k, h), size)


@kernel
def compute_goose_backward(
    thread: int, first: int, stop: int, width: Array,
    r: Array, k: Array, decay: Array, rate: Array, w0: Array, k_k: Array, k_a: Array, r_k: Array,
    d_new_k: Array, dlog_w: Array, da: Array, db: Array, d_bonus: Array,
    dr: Array, dk: Array, d_decay: Array, d_rate: Array, d_w0: Array, d_k_k: Array, d_k_a: Array, d_r_k: Array,
) -> None:  # fmt: skip
    zero, size = zeros(k, width), k.shape[2]
    for t in range(first, stop):
        for h in range(k.shape[1]):
            norm = _compute_key_norm(zero, get_row(k, t, h), get_row(k_k, h), size)
            scale, d_projection = 1 / max(norm, MIN_KEY_NORM), zero
            for i in range(0, size, count_lanes(zero)):
                rate_i = sigmoid(zero, load(zero, get_row(rate, t, h), i, size))
                store(rate_i, get_row(d_rate, t, h), i, size)  # Scratch space until the second loop.
                d_removal = load(zero, get_row(db, t, h), i, size) * rate_i - load(zero, get_row(da, t, h), i, size)
                d_projection += d_removal * load(zero, get_row(k, t, h), i, size) * load(zero, get_row(k_k, h), i, size)
            d_norm = sum_lanes(d_projection) * scale if norm >= MIN_KEY_NORM else 0.0
            for i in range(0, size, count_lanes(zero)):
                k_i, rate_i = load(zero, get_row(k, t, h), i, size), load(zero, get_row(d_rate, t, h), i, size)
                k_k_i, k_a_i = load(zero, get_row(k_k, h), i, size), load(zero, get_row(k_a, h), i, size)
                r_i, r_k_i = load(zero, get_row(r, t, h), i, size), load(zero, get_row(r_k, h), i, size)
                key_factor, removal_key = 1 + (rate_i - 1) * k_a_i, k_i * k_k_i * scale
                d_weighted_r, db_i = d_bonus[t, h, 0] * k_i * key_factor, load(zero, get_row(db, t, h), i, size)
                store(d_weighted_r * r_k_i, get_row(dr, t, h), i, size)
                store_or_add(d_weighted_r * r_i, get_row(d_r_k, thread, h), i, size, True)
                d_new = load(zero, get_row(d_new_k, t, h), i, size) + d_bonus[t, h, 0] * r_i * r_k_i
                d_scaled = (db_i * rate_i - load(zero, get_row(da, t, h), i, size) - removal_key * d_norm) * scale
                store(d_scaled * k_k_i + d_new * key_factor, get_row(dk, t, h), i, size)
                store(
                    (db_i * removal_key + d_new * k_i * k_a_i) * rate_i * (1 - rate_i), get_row(d_rate, t, h), i, size
                )
                store_or_add(d_scaled * k_i, get_row(d_k_k, thread, h), i, size, True)
                store_or_add(d_new * k_i * (rate_i - 1), get_row(d_k_a, thread, h), i, size, True)
                s = sigmoid(zero, load(zero, get_row(w0, h), i, size) + load(zero, get_row(decay, t, h), i, size))
                d_logit = MIN_GOOSE_LOG_DECAY * s * (1 - s) * load(zero, get_row(dlog_w, t, h), i, size)
                store(d_logit, get_row(d_decay, t, h), i, size)
                store_or_add(d_logit, get_row(d_w0, thread, h), i, size, True)
