"""Triton kernels of the steps in `head_elementwise`. A tile is several tokens of one head."""

import triton
import triton.language as tl

from tokenmixers.ops.gpu.activations import sigmoid, silu, silu_derivative, softplus
from tokenmixers.ops.gpu.precision import exp
from tokenmixers.ops.gpu.tiles import (
    compute_head_offsets,
    create_zero_tile,
    get_token_range,
    load_tile,
    load_tiles,
    locate_program,
    locate_tile,
    store_partial_sums,
    store_tile,
    sum_over_head,
    tile_kernel,
)
from tokenmixers.ops.head_elementwise import GATE_TEMPERATURE, L2_NORM_EPSILON, RMS_NORM_EPSILON

_RMS_EPSILON, _L2_EPSILON = tl.constexpr(RMS_NORM_EPSILON), tl.constexpr(L2_NORM_EPSILON)
_TEMPERATURE = tl.constexpr(GATE_TEMPERATURE)


@triton.jit
def _normalize_head(x: tl.tensor, SCALE: tl.constexpr, EPSILON: tl.constexpr) -> tl.tuple:
    """x / sqrt(SCALE |x|^2 + EPSILON), and that factor."""
    factor = tl.rsqrt(SCALE * sum_over_head(x * x) + EPSILON)
    return x * factor, factor


@triton.jit
def _differentiate_norm(
    normalized: tl.tensor, factor: tl.tensor, gradient: tl.tensor, SCALE: tl.constexpr
) -> tl.tensor:
    """The gradient of x, from the results of `_normalize` and the gradient of the first."""
    return factor * (gradient - normalized * (SCALE * sum_over_head(normalized * gradient)))


@triton.jit
def _locate_single_tile(token_count: tl.int32, TILE: tl.constexpr) -> tl.tuple:
    """For programs of one tile: its offsets and bounds mask in a (B, T, H, N) tensor, then in a (B, T, H) tensor."""
    token_block, head, channel, has_channel = locate_program(TILE)
    token, offset, in_bounds = locate_tile(token_block * TILE.rows, token_count, channel, has_channel, TILE)
    return offset, in_bounds, compute_head_offsets(token, head, TILE), token < token_count


@triton.jit
def _activate_gate(gate: tl.tensor, USES_SIGMOID: tl.constexpr) -> tl.tuple:
    """The activation and its derivative."""
    if USES_SIGMOID:
        value = sigmoid(gate)
        derivative = value * (1 - value)
    else:
        value, derivative = silu(gate), silu_derivative(gate)
    return value, derivative


@triton.jit
def _sum_tile(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 1), 0)


@tile_kernel
def norm_forward_kernel(
    y: tl.tensor, x: tl.tensor, gate: tl.tensor, weight: tl.tensor,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, USES_SIGMOID: tl.constexpr,
) -> None:  # fmt: skip
    SIZE: tl.constexpr = TILE.width // TILE.groups
    offset, in_bounds, _, _ = _locate_single_tile(token_count, TILE)
    index = tl.arange(0, TILE.columns)[None, :]
    x_tile, gate_tile = load_tiles((x, gate), offset, in_bounds)
    normalized, _ = _normalize_head(x_tile, 1 / SIZE, _RMS_EPSILON)
    activation, _derivative = _activate_gate(gate_tile, USES_SIGMOID)
    store_tile(y + offset, normalized * load_tile(weight + index, index < SIZE) * activation, in_bounds)


@tile_kernel
def norm_backward_kernel(
    partial_sums: tl.tensor, x: tl.tensor, gate: tl.tensor, weight: tl.tensor, dy: tl.tensor,
    dx: tl.tensor, d_gate: tl.tensor,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, USES_SIGMOID: tl.constexpr,
) -> None:  # fmt: skip
    SIZE: tl.constexpr = TILE.width // TILE.groups
    token_block, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    scale = load_tile(weight + tl.arange(0, TILE.columns)[None, :], has_channel)
    d_scale = create_zero_tile(TILE)
    for first in range(start, stop, TILE.rows):
        _token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        x_tile, gate_tile, dy_tile = load_tiles((x, gate, dy), offset, in_bounds)
        normalized, factor = _normalize_head(x_tile, 1 / SIZE, _RMS_EPSILON)
        activation, derivative = _activate_gate(gate_tile, USES_SIGMOID)
        d_scaled = dy_tile * activation
        d_scale += d_scaled * normalized
        store_tile(dx + offset, _differentiate_norm(normalized, factor, d_scaled * scale, 1 / SIZE), in_bounds)
        store_tile(d_gate + offset, dy_tile * normalized * scale * derivative, in_bounds)
    store_partial_sums(partial_sums, (d_scale,), TILE)


@tile_kernel
def norm_after_gate_kernel(
    partial_sums: tl.tensor, inputs: tl.tuple, y: tl.tensor, gradients: tl.tuple,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Write y. If `gradients` is not empty, read its gradient instead, and write those of the inputs."""
    SIZE: tl.constexpr = TILE.width // TILE.groups
    x, gate, weight = inputs
    token_block, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    scale, d_scale = load_tile(weight + channel, has_channel), create_zero_tile(TILE)
    for first in range(start, stop, TILE.rows):
        _token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        x_tile, gate_tile = load_tiles((x, gate), offset, in_bounds)
        normalized, factor = _normalize_head(x_tile * silu(gate_tile), 1 / SIZE, _RMS_EPSILON)
        if len(gradients) == 0:
            store_tile(y + offset, normalized * scale, in_bounds)
        else:
            dy = load_tile(y + offset, in_bounds)
            d_scale += dy * normalized
            d_gated = _differentiate_norm(normalized, factor, dy * scale, 1 / SIZE)
            store_tile(gradients[0] + offset, d_gated * silu(gate_tile), in_bounds)
            store_tile(gradients[1] + offset, d_gated * x_tile * silu_derivative(gate_tile), in_bounds)
    if len(gradients) > 0:
        store_partial_sums(partial_sums, (d_scale,), TILE)


@tile_kernel
def delta_rule_kernel(
    partial_sums: tl.tensor, inputs: tl.tuple, outputs: tl.tuple, gradients: tl.tuple,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr,
    PER_CHANNEL: tl.constexpr, MAX_RATE: tl.constexpr,
) -> None:  # fmt: skip
    """Write `outputs`. If `gradients` is not empty, read their gradients instead, and write those of the inputs."""
    QUERY_SCALE: tl.constexpr = (TILE.width // TILE.groups) ** -0.5
    q, k, decay, rate, A_log, dt_bias = inputs
    r, _key, log_w, a, b = outputs
    token_block, head, channel, has_channel = locate_program(TILE)
    offset, in_bounds, head_offset, has_token = _locate_single_tile(token_count, TILE)
    unit_q, q_factor = _normalize_head(load_tile(q + offset, in_bounds), 1.0, _L2_EPSILON)
    unit_k, k_factor = _normalize_head(load_tile(k + offset, in_bounds), 1.0, _L2_EPSILON)
    A = -exp(tl.load(A_log + head).to(tl.float32))
    if PER_CHANNEL:
        logit = load_tile(decay + offset, in_bounds) + load_tile(dt_bias + channel, has_channel)
    else:
        logit = load_tile(decay + head_offset, has_token) + tl.load(dt_bias + head).to(tl.float32)
    log_alpha, unit_rate = A * softplus(logit), sigmoid(load_tile(rate + head_offset, has_token))
    alpha, beta = exp(log_alpha), MAX_RATE * unit_rate
    if len(gradients) == 0:
        store_tile(r + offset, unit_q * QUERY_SCALE, in_bounds)
        store_tile(log_w + offset, tl.broadcast_to(log_alpha, unit_k.shape), in_bounds)
        store_tile(a + offset, -alpha * unit_k, in_bounds)
        store_tile(b + offset, beta * unit_k, in_bounds)
    else:
        dr, d_key, d_log_w, da, db = load_tiles(outputs, offset, in_bounds)
        db += d_key
        d_log_alpha = d_log_w - alpha * da * unit_k
        if not PER_CHANNEL:
            d_log_alpha = sum_over_head(d_log_alpha)
        d_logit = d_log_alpha * A * sigmoid(logit)
        store_tile(gradients[0] + offset, _differentiate_norm(unit_q, q_factor, dr * QUERY_SCALE, 1.0), in_bounds)
        store_tile(gradients[1] + offset, _differentiate_norm(unit_k, k_factor, beta * db - alpha * da, 1.0), in_bounds)
        store_tile(gradients[3] + head_offset, sum_over_head(db * unit_k) * beta * (1 - unit_rate), has_token)
        if PER_CHANNEL:
            store_tile(gradients[2] + offset, d_logit, in_bounds)
            partial_sums += token_block.to(tl.int64) * (TILE.groups + TILE.width)
            tl.store(partial_sums + TILE.groups + channel, tl.sum(d_logit, 0, keep_dims=True), has_channel)
        else:
            store_tile(gradients[2] + head_offset, d_logit, has_token)
            partial_sums += token_block.to(tl.int64) * 2 * TILE.groups
            tl.store(partial_sums + TILE.groups + head, _sum_tile(d_logit))
        tl.store(partial_sums + head, _sum_tile(d_log_alpha * log_alpha))


@tile_kernel
def state_space_kernel(
    partial_sums: tl.tensor, inputs: tl.tuple, outputs: tl.tuple, gradients: tl.tuple,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, GROUP_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """As `delta_rule_kernel`. The gradients of B and C are written for each head, and not summed over a group."""
    SIZE: tl.constexpr = TILE.width // TILE.groups
    B, C, step, A_log, dt_bias, D = inputs
    r, k, log_w, score = outputs
    token_block, head, _, _ = locate_program(TILE)
    offset, in_bounds, head_offset, has_token = _locate_single_tile(token_count, TILE)
    group_offset = head_offset // (TILE.groups // GROUP_COUNT) * SIZE + tl.arange(0, TILE.columns)[None, :]
    B_tile, C_tile = load_tiles((B, C), group_offset, in_bounds)
    A = -exp(tl.load(A_log + head).to(tl.float32))
    logit = load_tile(step + head_offset, has_token) + tl.load(dt_bias + head).to(tl.float32)
    dt, overlap = softplus(logit), sum_over_head(B_tile * C_tile)
    w = exp(A * dt)
    if len(gradients) == 0:
        store_tile(r + offset, C_tile * w, in_bounds)
        store_tile(k + offset, B_tile * dt, in_bounds)
        store_tile(log_w + offset, tl.broadcast_to(A * dt, B_tile.shape), in_bounds)
        store_tile(score + head_offset, overlap * dt + tl.load(D + head).to(tl.float32), has_token)
    else:
        dr, dk, d_log_w = load_tiles((r, k, log_w), offset, in_bounds)
        d_score = load_tile(score + head_offset, has_token)
        d_log_decay = sum_over_head(d_log_w + dr * C_tile * w)
        d_logit = (d_log_decay * A + sum_over_head(dk * B_tile) + d_score * overlap) * sigmoid(logit)
        store_tile(gradients[0] + offset, (dk + d_score * C_tile) * dt, in_bounds)
        store_tile(gradients[1] + offset, dr * w + d_score * dt * B_tile, in_bounds)
        store_tile(gradients[2] + head_offset, d_logit, has_token)
        partial_sums += token_block.to(tl.int64) * 3 * TILE.groups + head
        tl.store(partial_sums, _sum_tile(d_log_decay * A * dt))
        tl.store(partial_sums + TILE.groups, _sum_tile(d_logit))
        tl.store(partial_sums + 2 * TILE.groups, _sum_tile(d_score))


@tile_kernel
def gated_attention_kernel(
    r: tl.tensor, log_w: tl.tensor, score: tl.tensor, inputs: tl.tuple, gradients: tl.tuple,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Write r, log_w and score. If `gradients` is not empty, read their gradients instead, and write the inputs'."""
    QUERY_SCALE: tl.constexpr = (TILE.width // TILE.groups) ** -0.5
    offset, in_bounds, head_offset, has_token = _locate_single_tile(token_count, TILE)
    q, k, decay = load_tiles(inputs, offset, in_bounds)
    q, log_decay = q * QUERY_SCALE, softplus(-decay) * (-1 / _TEMPERATURE)
    if len(gradients) == 0:
        store_tile(r + offset, q * exp(log_decay), in_bounds)
        store_tile(log_w + offset, log_decay, in_bounds)
        store_tile(score + head_offset, sum_over_head(q * k), has_token)
    else:
        dq, d_score = load_tile(r + offset, in_bounds) * exp(log_decay), load_tile(score + head_offset, has_token)
        d_log_decay = load_tile(log_w + offset, in_bounds) + dq * q
        store_tile(gradients[0] + offset, (dq + d_score * k) * QUERY_SCALE, in_bounds)
        store_tile(gradients[1] + offset, d_score * q, in_bounds)
        store_tile(gradients[2] + offset, d_log_decay * sigmoid(-decay) * (1 / _TEMPERATURE), in_bounds)


@tile_kernel
def own_value_kernel(
    y: tl.tensor, score: tl.tensor, v: tl.tensor, results: tl.tuple,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """`results` is the sum alone. Or y is the gradient of the sum, and `results` are those of score and v."""
    offset, in_bounds, head_offset, has_token = _locate_single_tile(token_count, TILE)
    y_tile, v_tile = load_tiles((y, v), offset, in_bounds)
    score_tile = load_tile(score + head_offset, has_token)
    if len(results) == 1:
        store_tile(results[0] + offset, y_tile + score_tile * v_tile, in_bounds)
    else:
        store_tile(results[0] + head_offset, sum_over_head(y_tile * v_tile), has_token)
        store_tile(results[1] + offset, score_tile * y_tile, in_bounds)
