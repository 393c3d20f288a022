"""Kernels that treat every element independently: Finch's decay, Goose's value residual, activations and casts."""

import triton
import triton.language as tl

from tokenmixers.ops.gpu.activations import sigmoid
from tokenmixers.ops.gpu.precision import exp
from tokenmixers.ops.gpu.tiles import (
    create_zero_tile,
    get_token_range,
    load_tile,
    load_tiles,
    locate_program,
    locate_tile,
    store_partial_sums,
    store_tile,
    tile_kernel,
)
from tokenmixers.ops.rwkv_elementwise.gpu.low_rank import compute_product, load_weight


@tile_kernel
def finch_decay_forward_kernel(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, log_w: tl.tensor,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    token_block, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    base = load_tile(bias + channel, has_channel)
    blocks = load_weight(hidden, weight, channel, has_channel, RANK, TILE)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        decay = base + compute_product(hidden, blocks, token, stop, channel, has_channel, RANK, TILE)
        store_tile(log_w + offset, -exp(decay), in_bounds)


@tile_kernel
def finch_decay_backward_kernel(
    partial_sums: tl.tensor, log_w: tl.tensor, d_log_w: tl.tensor, d_decay: tl.tensor,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token_block, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    d_bias = create_zero_tile(TILE)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        _token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        gradient = load_tile(log_w + offset, in_bounds) * load_tile(d_log_w + offset, in_bounds)
        store_tile(d_decay + offset, gradient, in_bounds)
        d_bias += gradient
    store_partial_sums(partial_sums, (d_bias,), TILE)


@tile_kernel
def value_residual_forward_kernel(
    v: tl.tensor, v_first: tl.tensor, hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, output: tl.tensor,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    token_block, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    v0 = load_tile(bias + channel, has_channel)
    blocks = load_weight(hidden, weight, channel, has_channel, RANK, TILE)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        value, first_value = load_tiles((v, v_first), offset, in_bounds)
        gate = sigmoid(v0 + compute_product(hidden, blocks, token, stop, channel, has_channel, RANK, TILE))
        store_tile(output + offset, value + (first_value - value) * gate, in_bounds)


@tile_kernel
def value_residual_backward_kernel(
    partial_sums: tl.tensor, v: tl.tensor, v_first: tl.tensor, hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    d_output: tl.tensor, dv: tl.tensor, dv_first: tl.tensor, d_logit: tl.tensor,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    token_block, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    v0 = load_tile(bias + channel, has_channel)
    blocks = load_weight(hidden, weight, channel, has_channel, RANK, TILE)
    d_bias = create_zero_tile(TILE)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        value, first_value, gradient = load_tiles((v, v_first, d_output), offset, in_bounds)
        gate = sigmoid(v0 + compute_product(hidden, blocks, token, stop, channel, has_channel, RANK, TILE))
        d_gate_logit = gradient * (first_value - value) * gate * (1 - gate)
        store_tile(dv + offset, gradient * (1 - gate), in_bounds)
        store_tile(dv_first + offset, gradient * gate, in_bounds)
        store_tile(d_logit + offset, d_gate_logit, in_bounds)
        d_bias += d_gate_logit
    store_partial_sums(partial_sums, (d_bias,), TILE)


@triton.jit
def _locate_elements(element_count: tl.int64, BLOCK: tl.constexpr) -> tl.tuple:
    offset = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return offset, offset < element_count


@triton.jit
def cast_kernel(
    _device_tensor: tl.tensor, inputs: tl.tuple, outputs: tl.tuple, sizes: tl.tuple, BLOCK: tl.constexpr
) -> None:
    for n in tl.static_range(len(inputs)):
        offset, in_bounds = _locate_elements(sizes[n], BLOCK)
        store_tile(outputs[n] + offset, load_tile(inputs[n] + offset, in_bounds), in_bounds)


@triton.jit
def squared_relu_kernel(
    x: tl.tensor, d_output: tl.tensor | None, result: tl.tensor, element_count: tl.int64, BLOCK: tl.constexpr
) -> None:
    """Writes relu(x)^2, or given `d_output` the gradient of x."""
    offset, in_bounds = _locate_elements(element_count, BLOCK)
    value = load_tile(x + offset, in_bounds)
    factor = value if d_output is None else 2 * load_tile(d_output + offset, in_bounds)
    store_tile(result + offset, tl.where(value <= 0, 0.0, value * factor), in_bounds)


@triton.jit
def sigmoid_gate_forward_kernel(
    r: tl.tensor, y: tl.tensor, output: tl.tensor, element_count: tl.int64, BLOCK: tl.constexpr
) -> None:
    offset, in_bounds = _locate_elements(element_count, BLOCK)
    logit, value = load_tiles((r, y), offset, in_bounds)
    store_tile(output + offset, sigmoid(logit) * value, in_bounds)


@triton.jit
def sigmoid_gate_backward_kernel(
    r: tl.tensor, y: tl.tensor, d_output: tl.tensor, dr: tl.tensor, dy: tl.tensor,
    element_count: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offset, in_bounds = _locate_elements(element_count, BLOCK)
    logit, value, gradient = load_tiles((r, y, d_output), offset, in_bounds)
    gate = sigmoid(logit)
    store_tile(dr + offset, gradient * value * gate * (1 - gate), in_bounds)
    store_tile(dy + offset, gradient * gate, in_bounds)
