"""Kernels that reduce over a head: Goose's state update terms, and the output norm."""

import triton
import triton.language as tl

from tokenmixers.ops.gpu.activations import sigmoid, silu, silu_derivative
from tokenmixers.ops.gpu.tiles import (
    add_to_sums,
    compute_head_offsets,
    create_sums,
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
from tokenmixers.ops.rwkv_elementwise import MIN_GOOSE_LOG_DECAY, MIN_KEY_NORM, NORM_EPSILON
from tokenmixers.ops.rwkv_elementwise.gpu.low_rank import compute_product, load_weight

_EPSILON = tl.constexpr(NORM_EPSILON)
_MIN_KEY_NORM = tl.constexpr(MIN_KEY_NORM)
_MIN_LOG_DECAY = tl.constexpr(MIN_GOOSE_LOG_DECAY)


@triton.jit
def _normalize_key(scaled_key: tl.tensor) -> tl.tuple:
    """The unit vector, the factor that makes it one, and whether the norm was above its lower bound."""
    squared_norm = sum_over_head(scaled_key * scaled_key)
    scale = tl.rsqrt(tl.maximum(squared_norm, _MIN_KEY_NORM * _MIN_KEY_NORM))
    return scaled_key * scale, scale, squared_norm >= _MIN_KEY_NORM * _MIN_KEY_NORM


@tile_kernel
def goose_update_forward_kernel(
    r: tl.tensor, k: tl.tensor, decay_hidden: tl.tensor, w2: tl.tensor, rate_hidden: tl.tensor, a2: tl.tensor,
    parameters: tl.tuple, new_k: tl.tensor, log_w: tl.tensor, a: tl.tensor, b: tl.tensor, bonus: tl.tensor,
    token_count: tl.int32, tokens_per_program: tl.int32,
    TILE: tl.constexpr, DECAY_RANK: tl.constexpr, RATE_RANK: tl.constexpr,
) -> None:  # fmt: skip
    token_block, head, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    w0, a0, k_k, k_a, r_k = load_tiles(parameters, channel, has_channel)
    w2_blocks = load_weight(decay_hidden, w2, channel, has_channel, DECAY_RANK, TILE)
    a2_blocks = load_weight(rate_hidden, a2, channel, has_channel, RATE_RANK, TILE)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        receptance, key = load_tiles((r, k), offset, in_bounds)
        decay = sigmoid(
            w0 + compute_product(decay_hidden, w2_blocks, token, stop, channel, has_channel, DECAY_RANK, TILE)
        )
        rate = sigmoid(a0 + compute_product(rate_hidden, a2_blocks, token, stop, channel, has_channel, RATE_RANK, TILE))
        removal_key, _scale, _is_unit = _normalize_key(key * k_k)
        new_key = key * (1 + (rate - 1) * k_a)
        store_tile(new_k + offset, new_key, in_bounds)
        store_tile(log_w + offset, decay * _MIN_LOG_DECAY, in_bounds)
        store_tile(a + offset, -removal_key, in_bounds)
        store_tile(b + offset, removal_key * rate, in_bounds)
        tl.store(
            bonus + compute_head_offsets(token, head, TILE), sum_over_head(receptance * new_key * r_k), token < stop
        )


@tile_kernel
def goose_update_backward_kernel(
    partial_sums: tl.tensor, r: tl.tensor, k: tl.tensor,
    decay_hidden: tl.tensor, w2: tl.tensor, rate_hidden: tl.tensor, a2: tl.tensor, parameters: tl.tuple,
    d_outputs: tl.tuple, d_bonus: tl.tensor, dr: tl.tensor, dk: tl.tensor, d_decay: tl.tensor, d_rate: tl.tensor,
    token_count: tl.int32, tokens_per_program: tl.int32,
    TILE: tl.constexpr, DECAY_RANK: tl.constexpr, RATE_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """`d_outputs` are the gradients of r, k, log_w, a and b. `d_decay` and `d_rate` are those of the logits."""
    token_block, head, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    w0, a0, k_k, k_a, r_k = load_tiles(parameters, channel, has_channel)
    w2_blocks = load_weight(decay_hidden, w2, channel, has_channel, DECAY_RANK, TILE)
    a2_blocks = load_weight(rate_hidden, a2, channel, has_channel, RATE_RANK, TILE)
    sums = create_sums(len(parameters), TILE)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        receptance, key = load_tiles((r, k), offset, in_bounds)
        d_receptance, d_new_key, d_log_w, da, db = load_tiles(d_outputs, offset, in_bounds)
        d_head_bonus = load_tile(d_bonus + compute_head_offsets(token, head, TILE), token < stop)
        decay = sigmoid(
            w0 + compute_product(decay_hidden, w2_blocks, token, stop, channel, has_channel, DECAY_RANK, TILE)
        )
        rate = sigmoid(a0 + compute_product(rate_hidden, a2_blocks, token, stop, channel, has_channel, RATE_RANK, TILE))
        removal_key, scale, is_unit = _normalize_key(key * k_k)
        key_factor = 1 + (rate - 1) * k_a

        d_new_key += d_head_bonus * receptance * r_k
        d_weighted_r = d_head_bonus * key * key_factor
        d_removal_key = db * rate - da
        d_norm = tl.where(is_unit, sum_over_head(d_removal_key * removal_key), 0.0)
        d_scaled_key = (d_removal_key - removal_key * d_norm) * scale
        d_decay_logit = d_log_w * _MIN_LOG_DECAY * decay * (1 - decay)
        d_rate_logit = (db * removal_key + d_new_key * key * k_a) * rate * (1 - rate)
        store_tile(dr + offset, d_receptance + d_weighted_r * r_k, in_bounds)
        store_tile(dk + offset, d_scaled_key * k_k + d_new_key * key_factor, in_bounds)
        store_tile(d_decay + offset, d_decay_logit, in_bounds)
        store_tile(d_rate + offset, d_rate_logit, in_bounds)
        d_k_k, d_k_a, d_r_k = d_scaled_key * key, d_new_key * key * (rate - 1), d_weighted_r * receptance
        sums = add_to_sums(sums, (d_decay_logit, d_rate_logit, d_k_k, d_k_a, d_r_k))
    store_partial_sums(partial_sums, sums, TILE)


@triton.jit
def _standardize_head(y: tl.tensor, has_channel: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Each head with mean 0 and variance 1, and its inverse standard deviation."""
    INVERSE_SIZE: tl.constexpr = TILE.groups / TILE.width
    centred = tl.where(has_channel, y - sum_over_head(y) * INVERSE_SIZE, 0.0)
    scale = tl.rsqrt(sum_over_head(centred * centred) * INVERSE_SIZE + _EPSILON)
    return centred * scale, scale


@tile_kernel
def norm_forward_kernel(
    y: tl.tensor, gate_hidden: tl.tensor, g2: tl.tensor, parameters: tl.tuple,
    bonus: tl.tensor | None, v: tl.tensor | None, output: tl.tensor,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """With `bonus` and `v` this is Goose's form. Without them the gate passes through SiLU."""
    token_block, head, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    weight, bias = load_tiles(parameters, channel, has_channel)
    g2_blocks = load_weight(gate_hidden, g2, channel, has_channel, RANK, TILE)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        standardized, _scale = _standardize_head(load_tile(y + offset, in_bounds), has_channel, TILE)
        gate = compute_product(gate_hidden, g2_blocks, token, stop, channel, has_channel, RANK, TILE)
        ungated = standardized * weight + bias
        if bonus is None:
            gate = silu(gate)
        else:
            head_bonus = load_tile(bonus + compute_head_offsets(token, head, TILE), token < stop)
            ungated += head_bonus * load_tile(v + offset, in_bounds)
        store_tile(output + offset, ungated * gate, in_bounds)


@tile_kernel
def norm_backward_kernel(
    partial_sums: tl.tensor, y: tl.tensor, gate_hidden: tl.tensor, g2: tl.tensor, parameters: tl.tuple,
    bonus: tl.tensor | None, v: tl.tensor | None, d_output: tl.tensor,
    dy: tl.tensor, d_gate: tl.tensor, d_bonus: tl.tensor | None, dv: tl.tensor | None,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    INVERSE_SIZE: tl.constexpr = TILE.groups / TILE.width
    token_block, head, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    weight, bias = load_tiles(parameters, channel, has_channel)
    g2_blocks = load_weight(gate_hidden, g2, channel, has_channel, RANK, TILE)
    sums = create_sums(len(parameters), TILE)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        scan_output, d_gated = load_tiles((y, d_output), offset, in_bounds)
        if bonus is not None:
            head_offset = compute_head_offsets(token, head, TILE)
            value, head_bonus = load_tile(v + offset, in_bounds), load_tile(bonus + head_offset, token < stop)
        gate = compute_product(gate_hidden, g2_blocks, token, stop, channel, has_channel, RANK, TILE)
        standardized, scale = _standardize_head(scan_output, has_channel, TILE)
        ungated = standardized * weight + bias
        if bonus is None:
            d_ungated = d_gated * silu(gate)
            store_tile(d_gate + offset, d_gated * ungated * silu_derivative(gate), in_bounds)
        else:
            d_ungated = d_gated * gate
            store_tile(d_gate + offset, d_gated * (ungated + head_bonus * value), in_bounds)
            store_tile(dv + offset, d_ungated * head_bonus, in_bounds)
            tl.store(d_bonus + head_offset, sum_over_head(d_ungated * value), token < stop)
        d_standardized = d_ungated * weight
        d_moments = sum_over_head(d_standardized) + standardized * sum_over_head(d_standardized * standardized)
        store_tile(dy + offset, (d_standardized - d_moments * INVERSE_SIZE) * scale, in_bounds)
        sums = add_to_sums(sums, (d_ungated * standardized, d_ungated))
    store_partial_sums(partial_sums, sums, TILE)
