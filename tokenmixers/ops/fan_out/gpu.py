"""The Triton kernel of `replicate_input`."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from tokenmixers.ops.gpu.tiles import (
    SINGLE_WIDE_TILE,
    Tiling,
    get_product_dtype,
    load_tile,
    locate_program,
    locate_tile,
    store_tile,
    tile_kernel,
)


@tile_kernel
def sum_gradients_kernel(
    dx: tl.tensor, gradients: tl.tuple, token_count: tl.int32, tokens_per_program: tl.int32, TILE: tl.constexpr
) -> None:
    token_block, _, channel, has_channel = locate_program(TILE)
    _, offset, in_bounds = locate_tile(token_block * TILE.rows, token_count, channel, has_channel, TILE)
    total = load_tile(gradients[0] + offset, in_bounds)
    for i in tl.static_range(1, len(gradients)):
        total += load_tile(gradients[i] + offset, in_bounds)
    store_tile(dx + offset, total, in_bounds)


def forward(x: Tensor, count: int, *, save: bool) -> tuple[tuple[Tensor, ...], None]:
    x = x.to(get_product_dtype(x))
    return tuple(x.detach() for _ in range(count)), None


def backward(x: Tensor, count: int, *, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
    dx = d_outputs[0].new_empty(x.shape, dtype=x.dtype)
    Tiling(dx, SINGLE_WIDE_TILE).launch(sum_gradients_kernel, dx, tuple(d_outputs))
    return [dx]
