"""Complex arithmetic for Triton kernels. A complex tile is a (real, imaginary) tuple.

A `layout` locates a tile in a (2, N, C) array: the offsets of its real part, their bounds mask, and N C.
"""

import triton
import triton.language as tl

from tokenmixers.ops.gpu.tiles import load_tile, store_tile


@triton.jit
def multiply_add(a: tl.tuple, b: tl.tuple, c: tl.tuple) -> tl.tuple:
    return a[0] * b[0] + (c[0] - a[1] * b[1]), a[0] * b[1] + (c[1] + a[1] * b[0])


@triton.jit
def multiply(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@triton.jit
def conjugate(a: tl.tuple) -> tl.tuple:
    return a[0], -a[1]


@triton.jit
def select(condition: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return tl.where(condition, a[0], b[0]), tl.where(condition, a[1], b[1])


@triton.jit
def raise_to_power(base: tl.tuple, exponent: tl.int32) -> tl.tuple:
    result = (tl.full(base[0].shape, 1.0, tl.float32), tl.zeros_like(base[0]))
    while exponent > 0:
        result = select(exponent % 2 == 1, multiply(result, base), result)
        base, exponent = multiply(base, base), exponent // 2
    return result


@triton.jit
def load_complex(pointer: tl.tensor, index: tl.int64, layout: tl.tuple, is_present: tl.tensor = True) -> tl.tuple:
    """Entry `index` of an array (..., 2, N, C), or 0 unless `is_present`."""
    offset, in_bounds, size = layout
    pointer += tl.cast(index, tl.int64) * 2 * size + offset
    return load_tile(pointer, in_bounds & is_present), load_tile(pointer + size, in_bounds & is_present)


@triton.jit
def store_complex(pointer: tl.tensor, index: tl.int64, layout: tl.tuple, value: tl.tuple) -> None:
    offset, in_bounds, size = layout
    pointer += tl.cast(index, tl.int64) * 2 * size + offset
    store_tile(pointer, value[0], in_bounds)
    store_tile(pointer + size, value[1], in_bounds)
