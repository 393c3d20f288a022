"""Kernels for a weighted sum over each token's window, which is the first entries of its neighbour table row.

With `taps` they compute cnn's convolution, and with None pooling's average. A prefix token takes its own centre tap
and, given `prefix_terms`, the mean of the other tokens' sums. A window's population is its number of valid tokens.
"""

import triton
import triton.language as tl

from tokenmixers.ops.gpu.neighbours import PREFIX, load_neighbours
from tokenmixers.ops.gpu.precision import exp
from tokenmixers.ops.gpu.tiles import (
    add_to_sums,
    compute_offsets,
    create_sums,
    create_zero_column,
    create_zero_tile,
    get_token_range,
    load_tile,
    locate_program,
    locate_tile,
    store_partial_sums,
    store_tile,
    tile_kernel,
)

_INVERSE_SQRT_2 = tl.constexpr(0.7071067811865476)
_INVERSE_SQRT_2_PI = tl.constexpr(0.3989422804014327)


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * _INVERSE_SQRT_2)


@triton.jit
def _load_taps(taps: tl.tensor | None, channel: tl.tensor, has_channel: tl.tensor, WINDOW: tl.constexpr) -> tl.tuple:
    weights = ()  # type: tl.tuple
    for tap in tl.static_range(tl.constexpr(WINDOW.tap_count)):
        if taps is None:
            weights += (tl.full((1, 1), 1.0, tl.float32),)
        else:
            weights += (load_tile(taps + channel * WINDOW.tap_stride + (WINDOW.first_tap + tap), has_channel),)
    return weights


@triton.jit
def _find_sources(
    table: tl.tensor, token: tl.tensor, stop: tl.int32, direction: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tensor:
    """Entry `direction` of each token. A prefix token is the centre of its own window."""
    source = load_neighbours(table, token, stop, direction, WINDOW.entries)
    return tl.where(source == PREFIX, token, source) if direction == WINDOW.entries // 2 else source


@triton.jit
def _load_sum_gradient(
    d_output: tl.tensor, scales: tl.tensor | None, token: tl.tensor, exists: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The gradient of the window sums of `token`. Pooling multiplied them by `scales`."""
    _, _group, channel, has_channel = locate_program(TILE)
    gradient = load_tile(d_output + compute_offsets(token, channel, TILE), exists & has_channel)
    return gradient if scales is None else gradient * load_tile(scales + token, exists)


@tile_kernel
def prefix_forward_kernel(
    x: tl.tensor, table: tl.tensor, taps: tl.tensor | None, prefix_terms: tl.tensor,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """For one sample, the mean window sum and the mean window population, into `prefix_terms` (B, 2, C)."""
    sample, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(sample, token_count, tokens_per_program)
    weights = _load_taps(taps, channel, has_channel, WINDOW)
    total = create_zero_tile(TILE)
    population, count = create_zero_column(TILE), create_zero_column(TILE)
    for first in range(start, stop, TILE.rows):
        token, offset, _in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        is_averaged = load_neighbours(table, token, stop, WINDOW.entries // 2, WINDOW.entries) >= 0
        weight = tl.zeros_like(total)
        for tap in tl.static_range(len(weights)):
            is_source = (load_neighbours(table, token, stop, WINDOW.entries - 1 - tap, WINDOW.entries) >= 0).to(
                tl.float32
            )
            weight += is_source * weights[tap]
            population += is_source
        total += weight * load_tile(x + offset, is_averaged & has_channel)
        count += is_averaged.to(tl.float32)
    scale = 1 / tl.maximum(tl.sum(count), 1.0)
    terms = prefix_terms + compute_offsets(2 * sample, channel, TILE)
    tl.store(terms, tl.sum(total, 0, keep_dims=True) * scale, has_channel)
    tl.store(terms + TILE.width, tl.sum(population) * scale, has_channel)


@tile_kernel
def prefix_backward_kernel(
    d_output: tl.tensor, scales: tl.tensor | None, table: tl.tensor, d_mean: tl.tensor,
    token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """For one sample, the gradient that each averaged token's sum gets from the prefix tokens, into `d_mean` (B, C)."""
    sample, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(sample, token_count, tokens_per_program)
    total, count = create_zero_tile(TILE), create_zero_column(TILE)
    for first in range(start, stop, TILE.rows):
        token = first + tl.arange(0, TILE.rows)[:, None]
        centre = load_neighbours(table, token, stop, WINDOW.entries // 2, WINDOW.entries)
        total += _load_sum_gradient(d_output, scales, token, centre == PREFIX, TILE)
        count += (centre >= 0).to(tl.float32)
    mean = tl.sum(total, 0, keep_dims=True) / tl.maximum(tl.sum(count), 1.0)
    tl.store(d_mean + compute_offsets(sample, channel, TILE), mean, has_channel)


@tile_kernel
def window_forward_kernel(
    x: tl.tensor, table: tl.tensor, taps: tl.tensor | None, bias: tl.tensor | None, prefix_terms: tl.tensor | None,
    output: tl.tensor, saved: tl.tensor | None,
    length: tl.int32, token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """cnn writes GELU(sum + bias) and saves GELU's input. Pooling saves each token's 1 / population."""
    token_block, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    weights = _load_taps(taps, channel, has_channel, WINDOW)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        total, population = create_zero_tile(TILE), create_zero_column(TILE)
        for tap in tl.static_range(len(weights)):
            source = _find_sources(table, token, stop, tap, WINDOW)
            total += weights[tap] * load_tile(x + compute_offsets(source, channel, TILE), (source >= 0) & has_channel)
            population += (source >= 0).to(tl.float32)
        if prefix_terms is not None:
            is_prefix = load_neighbours(table, token, stop, 0, WINDOW.entries) == PREFIX
            terms = prefix_terms + (token // length).to(tl.int64) * (2 * TILE.width)
            total += load_tile(terms + channel, is_prefix & has_channel)
            population += load_tile(terms + TILE.width, is_prefix)
        if taps is None:
            scale = 1 / tl.maximum(population, 1.0)
            store_tile(output + offset, total * scale, in_bounds)
            tl.store(saved + token, scale, (token < stop) & (tl.min(channel) == 0))
        else:
            total += load_tile(bias + channel, has_channel)
            store_tile(output + offset, total * _normal_cdf(total), in_bounds)
            if saved is not None:
                store_tile(saved + offset, total, in_bounds)


@tile_kernel
def window_backward_kernel(
    d_output: tl.tensor, scales: tl.tensor | None, table: tl.tensor, d_mean: tl.tensor | None, dx: tl.tensor,
    x: tl.tensor | None, taps: tl.tensor | None, partial_sums: tl.tensor | None,
    length: tl.int32, token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """For cnn, x is the input of the first GELU, and `partial_sums` gets the gradients of the taps and the bias."""
    token_block, _, channel, has_channel = locate_program(TILE)
    start, stop = get_token_range(token_block, token_count, tokens_per_program)
    weights, sums = _load_taps(taps, channel, has_channel, WINDOW), create_sums(WINDOW.tap_count + 1, TILE)
    for first in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        token, offset, in_bounds = locate_tile(first, stop, channel, has_channel, TILE)
        if d_mean is not None:
            is_averaged = load_neighbours(table, token, stop, WINDOW.entries // 2, WINDOW.entries) >= 0
            shared = load_tile(d_mean + compute_offsets(token // length, channel, TILE), is_averaged & has_channel)
        if taps is not None:
            logit = load_tile(x + offset, in_bounds)
            cdf = _normal_cdf(logit)
        total = create_zero_tile(TILE)
        d_parameters = ()  # type: tl.tuple
        for tap in tl.static_range(len(weights)):
            target = _find_sources(table, token, stop, WINDOW.entries - 1 - tap, WINDOW)
            d_sum = _load_sum_gradient(d_output, scales, target, target >= 0, TILE)
            if d_mean is not None:
                d_sum += tl.where(target >= 0, shared, 0.0)
            total += weights[tap] * d_sum
            if taps is not None:
                d_parameters += (d_sum * (logit * cdf),)
        if taps is not None:
            total *= cdf + logit * exp(-0.5 * logit * logit) * _INVERSE_SQRT_2_PI
            sums = add_to_sums(sums, d_parameters + (load_tile(d_output + offset, in_bounds),))  # noqa: RUF005
        store_tile(dx + offset, total, in_bounds)
    if taps is not None:
        store_partial_sums(partial_sums, sums, TILE)
