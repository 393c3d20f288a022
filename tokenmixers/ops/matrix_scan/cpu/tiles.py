"""Helpers for the Numba kernels of wkv6 and wkv7. A task is one head of one sample.

Both ops are cases of one recurrence, whose output reads S before the update. With removed_t = a_t S:

    y_t = query_t S + (r_t . u k_t) v_t + (r_t . b_t) removed_t
    S <- diag(w_t) S + k_t^T v_t + b_t^T removed_t

wkv6 has query = r and no a or b; wkv7 has query = r w and u = 1. Columns of S do not interact, so a scan processes one
tile at a time: one vector's width of columns. The tile stays in the L1 cache, and its sums stay in registers.
"""

from tokenmixers.ops.cpu.launch import Array, Pointer, Vector, inlined
from tokenmixers.ops.cpu.scan_helpers import load_slot, store_slot
from tokenmixers.ops.cpu.simd import count_lanes, get_row, prefetch


@inlined
def clear_tile(zero: Vector, tile: Pointer, size: int) -> None:
    for i in range(size):
        store_slot(zero, tile, i)


@inlined
def multiply_tile(zero: Vector, x: Pointer, tile: Pointer, size: int) -> Vector:
    product = zero
    if x is not None:
        for i in range(size):
            product += x[i] * load_slot(zero, tile, i)
    return product


@inlined
def update_tile(
    zero: Vector, before: Pointer, after: Pointer, size: int,
    query: Pointer, w: Pointer, k: Pointer, v: Vector, b: Pointer, removed: Vector, next_a: Pointer,
) -> tuple[Vector, Vector]:  # fmt: skip
    """Update a tile of S for one token. Returns query S from before the update, and the next token's `removed`."""
    read, next_removed = zero, zero
    for i in range(size):
        s = load_slot(zero, before, i)
        if query is not None:
            read += query[i] * s
        if w is not None:
            s *= w[i]
        s += k[i] * v
        if b is not None:
            s += b[i] * removed
            next_removed += next_a[i] * s
        store_slot(s, after, i)
    return read, next_removed


@inlined
def prefetch_keys(zero: Vector, n: int, t: int, h: int, size: int, first: Array, second: Array, third: Array) -> None:
    for i in range(0, size, count_lanes(zero)):
        prefetch(zero, get_row(first, n, t, h), i)
        prefetch(zero, get_row(second, n, t, h), i)
        prefetch(zero, get_row(third, n, t, h), i)
