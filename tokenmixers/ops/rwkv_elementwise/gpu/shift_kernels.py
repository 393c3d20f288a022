"""Kernels for the token shift: x + (neighbour - x) mu.

The number of channel groups selects the neighbour: with one group it is the previous token; with two, the previous
and the next; with four, the left, right, upper and lower one; with six, also those of the previous and next frame.
`table` is a neighbour table, or None for one causal sequence without padding. `boundary` (B, C) is the neighbour of a
causal sequence's first token, or of prefix tokens in a bidirectional layer, where it is the mean of the other tokens.
None is zero.
"""

import triton
import triton.language as tl

from tokenmixers.ops.gpu.neighbours import ABSENT, PREFIX, load_neighbours
from tokenmixers.ops.gpu.tiles import (
    add_to_sums,
    compute_offsets,
    create_sums,
    create_zero_column,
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


@triton.jit
def _find_sources(
    table: tl.tensor | None, token: tl.tensor, stop: tl.int32, length: tl.int32, group: tl.int32,
    TILE: tl.constexpr, INVERSE: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Each token's neighbour for the channels of `group`. With INVERSE, the token whose neighbour it is."""
    if table is None:
        has_source = (token < stop) & ((token + 1 if INVERSE else token) % length != 0)
        source = tl.where(has_source, token + 1 if INVERSE else token - 1, ABSENT)
    else:
        WINDOW: tl.constexpr = 3 ** ((TILE.groups + 1) // 2)
        axis_stride = tl.where(group < 2, 1, tl.where(group < 4, 3, 9))
        direction = WINDOW // 2 + (group % 2 * 2 - 1) * axis_stride
        source = load_neighbours(table, token, stop, WINDOW - 1 - direction if INVERSE else direction, WINDOW)
    return source


@triton.jit
def _is_boundary_used(source: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return source == (ABSENT if TILE.groups == 1 else PREFIX)


@triton.jit
def _is_averaged(table: tl.tensor, token: tl.tensor, stop: tl.int32, TILE: tl.constexpr) -> tl.tensor:
    """Whether a token counts towards the prefix tokens' mean: whether it is the centre of its own window."""
    WINDOW: tl.constexpr = 3 ** ((TILE.groups + 1) // 2)
    return load_neighbours(table, token, stop, WINDOW // 2, WINDOW) >= 0


@triton.jit
def _load_difference(
    x: tl.tensor, boundary: tl.tensor | None, table: tl.tensor | None, token: tl.tensor, stop: tl.int32,
    length: tl.int32, TILE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Tiles of x and of neighbour - x."""
    _, group, channel, has_channel = locate_program(TILE)
    source, in_bounds = _find_sources(table, token, stop, length, group, TILE), (token < stop) & has_channel
    current = load_tile(x + compute_offsets(token, channel, TILE), in_bounds)
    neighbour = load_tile(x + compute_offsets(source, channel, TILE), (source >= 0) & has_channel)
    if boundary is not None:
        boundary_offset = compute_offsets(token // length, channel, TILE)
        neighbour += load_tile(boundary + boundary_offset, _is_boundary_used(source, TILE) & in_bounds)
    return current, neighbour - current


@triton.jit
def _load_neighbour_gradient(
    d_outputs: tl.tuple, mu: tl.tuple, d_neighbour: tl.tensor | None, offset: tl.tensor, in_bounds: tl.tensor
) -> tl.tensor:
    """The gradient of the neighbours of the tokens at `offset`."""
    total = 0.0 if d_neighbour is None else load_tile(d_neighbour + offset, in_bounds)
    for n in tl.static_range(len(d_outputs)):
        total += load_tile(d_outputs[n] + offset, in_bounds) * mu[n]
    return total


@tile_kernel
def boundary_kernel(
    result: tl.tensor, table: tl.tensor | None, inputs: tl.tuple, coefficients: tl.tuple | None,
    d_neighbour: tl.tensor | None, token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A reduction over the tokens of one sample, into `result` (B, C).

    Without `coefficients`, it is the prefix tokens' mean of `inputs[0]`. With them, `inputs` are output gradients, and
    it is the gradient of `boundary`, divided by the number of averaged tokens if `boundary` is a mean.
    """
    sample, group, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(sample, token_count, tokens_per_program)
    total, count = create_zero_tile(TILE), create_zero_column(TILE)
    for first in range(start, stop, TILE.rows):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        if TILE.groups > 1:
            is_averaged = _is_averaged(table, token, stop, TILE)
            count += is_averaged.to(tl.float32)
        if coefficients is None:
            total += load_tile(inputs[0] + offset, is_averaged & has_channel)
        else:
            source = _find_sources(table, token, stop, tokens_per_program, group, TILE)
            mu, takes_boundary = load_tiles(coefficients, channel, has_channel), _is_boundary_used(source, TILE)
            total += _load_neighbour_gradient(inputs, mu, d_neighbour, offset, takes_boundary & in_bounds)
    mean = tl.sum(total, 0, keep_dims=True) / tl.maximum(tl.sum(count), 1.0)
    store_tile(result + compute_offsets(sample, channel, TILE), mean, has_channel)


@tile_kernel
def lerp_forward_kernel(
    x: tl.tensor, boundary: tl.tensor | None, table: tl.tensor | None, coefficients: tl.tuple, outputs: tl.tuple,
    length: tl.int32, token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token_block, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    mu = load_tiles(coefficients, channel, has_channel)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        current, difference = _load_difference(x, boundary, table, token, stop, length, TILE)
        for n in tl.static_range(len(outputs)):
            store_tile(outputs[n] + offset, current + difference * mu[n], in_bounds)


@tile_kernel
def lerp_backward_kernel(
    partial_sums: tl.tensor, x: tl.tensor, boundary: tl.tensor | None, table: tl.tensor | None,
    coefficients: tl.tuple, d_outputs: tl.tuple, d_current: tl.tensor | None, d_neighbour: tl.tensor | None,
    d_mean: tl.tensor | None, dx: tl.tensor,
    length: tl.int32, token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """`d_current` and `d_neighbour` are gradients of x and of the neighbour from `ddlerp_backward_kernel`."""
    token_block, group, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    mu = load_tiles(coefficients, channel, has_channel)
    sums = create_sums(len(coefficients), TILE)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        _current, difference = _load_difference(x, boundary, table, token, stop, length, TILE)
        target = _find_sources(table, token, stop, length, group, TILE, INVERSE=True)
        target_offset, has_target = compute_offsets(target, channel, TILE), (target >= 0) & has_channel
        total = _load_neighbour_gradient(d_outputs, mu, d_neighbour, target_offset, has_target)
        d_mu = ()  # type: tl.tuple
        for n in tl.static_range(len(coefficients)):
            d_output = load_tile(d_outputs[n] + offset, in_bounds)
            total += d_output - d_output * mu[n]
            d_mu += (d_output * difference,)
        if d_current is not None:
            total += load_tile(d_current + offset, in_bounds)
        if d_mean is not None:
            mean_offset = compute_offsets(token // length, channel, TILE)
            total += load_tile(d_mean + mean_offset, _is_averaged(table, token, stop, TILE) & has_channel)
        store_tile(dx + offset, total, in_bounds)
        sums = add_to_sums(sums, d_mu)
    store_partial_sums(partial_sums, sums, TILE)


@triton.jit
def _load_weights(
    hidden: tl.tensor, weights: tl.tensor, COUNT: tl.constexpr, RANK: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    _, _group, channel, has_channel = locate_program(TILE)
    blocks = ()  # type: tl.tuple
    for n in tl.static_range(COUNT):
        blocks += (load_weight(hidden, weights + n * RANK * TILE.width, channel, has_channel, RANK, TILE),)
    return blocks


@triton.jit
def _select_hidden(
    hidden: tl.tensor, index: tl.constexpr, token_count: tl.int32, RANK: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """`hidden` is (B T, COUNT, RANK), or with RANK == 0 the products (COUNT, B T, C)."""
    return hidden + (index * RANK if RANK > 0 else token_count.to(tl.int64) * (index * TILE.width))


@tile_kernel
def ddlerp_forward_kernel(
    x: tl.tensor, boundary: tl.tensor | None, table: tl.tensor | None, hidden: tl.tensor, weights: tl.tensor,
    biases: tl.tuple, outputs: tl.tuple, length: tl.int32, token_count: tl.int32, tokens_per_program: tl.int32,
    TILE: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Output n has the coefficient `biases[n] + hidden[n] @ weights[n]`."""
    COUNT: tl.constexpr = len(biases)
    token_block, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    bias, blocks = load_tiles(biases, channel, has_channel), _load_weights(hidden, weights, COUNT, RANK, TILE)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        current, difference = _load_difference(x, boundary, table, token, stop, length, TILE)
        for n in tl.static_range(COUNT):
            hidden_n = _select_hidden(hidden, n, token_count, RANK, TILE)
            mu = bias[n] + compute_product(hidden_n, blocks[n], token, stop, channel, has_channel, RANK, TILE, COUNT)
            store_tile(outputs[n] + offset, current + difference * mu, in_bounds)


@tile_kernel
def ddlerp_backward_kernel(
    partial_sums: tl.tensor, x: tl.tensor, boundary: tl.tensor | None, table: tl.tensor | None,
    hidden: tl.tensor, weights: tl.tensor, biases: tl.tuple, d_outputs: tl.tuple,
    d_coefficients: tl.tensor, d_current: tl.tensor, d_neighbour: tl.tensor,
    length: tl.int32, token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `d_coefficients` (COUNT, B T, C), and the gradients of x and of the neighbour separately."""
    COUNT: tl.constexpr = len(biases)
    token_block, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    bias, blocks = load_tiles(biases, channel, has_channel), _load_weights(hidden, weights, COUNT, RANK, TILE)
    sums = create_sums(COUNT, TILE)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        _current, difference = _load_difference(x, boundary, table, token, stop, length, TILE)
        d_output = load_tiles(d_outputs, offset, in_bounds)
        total, weighted_total = tl.zeros_like(difference), tl.zeros_like(difference)
        d_mu = ()  # type: tl.tuple
        for n in tl.static_range(COUNT):
            hidden_n = _select_hidden(hidden, n, token_count, RANK, TILE)
            mu = bias[n] + compute_product(hidden_n, blocks[n], token, stop, channel, has_channel, RANK, TILE, COUNT)
            total += d_output[n]
            weighted_total += d_output[n] * mu
            d_mu += (d_output[n] * difference,)
        for n in tl.static_range(COUNT):
            store_tile(_select_hidden(d_coefficients, n, token_count, 0, TILE) + offset, d_mu[n], in_bounds)
        store_tile(d_current + offset, total - weighted_total, in_bounds)
        store_tile(d_neighbour + offset, weighted_total, in_bounds)
        sums = add_to_sums(sums, d_mu)
    store_partial_sums(partial_sums, sums, TILE)
