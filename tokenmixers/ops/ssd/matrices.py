"""Numba functions on small float32 matrices. A `Matrix` is (pointer, row stride, column stride).

Rows are read as vectors, so the column stride must be 1, except in the left factor of `multiply_matrices`.
"""

from typing import TypeAlias

from tokenmixers.ops.cpu.launch import Pointer, Vector, inlined, kernel
from tokenmixers.ops.cpu.simd import count_lanes, load, store

Matrix: TypeAlias = tuple[Pointer, int, int]


@inlined
def transpose_view(matrix: Matrix) -> Matrix:
    return matrix[0], matrix[2], matrix[1]


@inlined
def load_row(zero: Vector, matrix: Matrix, row: int, start: int, stop: int) -> Vector:
    """The columns from `start` on, with 0 from column `stop` on."""
    if start + count_lanes(zero) <= stop:
        return load(zero, matrix[0], row * matrix[1] + start)
    return load(zero, matrix[0], row * matrix[1] + start, row * matrix[1] + stop)


@inlined
def store_row(x: Vector, matrix: Matrix, row: int, start: int, stop: int) -> None:
    if start + count_lanes(x) <= stop:  # With AVX2 on an AMD processor, a masked store is many times slower.
        store(x, matrix[0], row * matrix[1] + start)
    else:
        store(x, matrix[0], row * matrix[1] + start, row * matrix[1] + stop)


@kernel
def multiply_matrices(
    zero: Vector, left: Matrix, right: Matrix, shape: tuple[int, int, int], scale: float, addend: Matrix, output: Matrix
) -> None:
    """output = left @ right + scale addend, for shape (rows, inner size, columns). A scale of 0 ignores addend."""
    (row_count, inner_size, column_count), (values, row_stride, inner_stride) = shape, left
    for start in range(0, column_count, count_lanes(zero)):
        for i0 in range(0, row_count, 4):
            # An incomplete block repeats the last row, and stores the same result several times.
            i1, i2, i3 = min(i0 + 1, row_count - 1), min(i0 + 2, row_count - 1), min(i0 + 3, row_count - 1)
            sum0, sum1, sum2, sum3 = zero, zero, zero, zero
            if scale != 0:
                sum0 = scale * load_row(zero, addend, i0, start, column_count)
                sum1 = scale * load_row(zero, addend, i1, start, column_count)
                sum2 = scale * load_row(zero, addend, i2, start, column_count)
                sum3 = scale * load_row(zero, addend, i3, start, column_count)
            for j in range(inner_size):
                row = load_row(zero, right, j, start, column_count)
                sum0 += values[i0 * row_stride + j * inner_stride] * row
                sum1 += values[i1 * row_stride + j * inner_stride] * row
                sum2 += values[i2 * row_stride + j * inner_stride] * row
                sum3 += values[i3 * row_stride + j * inner_stride] * row
            store_row(sum0, output, i0, start, column_count)
            store_row(sum1, output, i1, start, column_count)
            store_row(sum2, output, i2, start, column_count)
            store_row(sum3, output, i3, start, column_count)


@kernel
def scale_rows(
    zero: Vector, source: Matrix, scales: Pointer, row_count: int, column_count: int, output: Matrix
) -> None:
    for i in range(row_count):
        for start in range(0, column_count, count_lanes(zero)):
            store_row(scales[i] * load_row(zero, source, i, start, column_count), output, i, start, column_count)


@kernel
def copy_transposed(source: Matrix, row_count: int, column_count: int, output: Matrix) -> None:
    """output = source^T, for a source of the given size."""
    for i in range(row_count):
        for j in range(column_count):
            output[0][j * output[1] + i] = source[0][i * source[1] + j]
