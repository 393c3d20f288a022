"""Numba kernels: the product of a few rows with a weight, and the interpreter of a `Program`.

Both take tensors by address, and `like` is always `VECTOR_TYPE`.
"""

import math

import numpy as np

from tokenmixers.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel
from tokenmixers.ops.cpu.parallel import run_in_parallel
from tokenmixers.ops.cpu.scan_helpers import sigmoid
from tokenmixers.ops.cpu.simd import (
    count_lanes,
    exp,
    get_pointer,
    load,
    prefetch,
    store,
    sum_lanes,
    where_greater,
    zeros,
)

VECTOR_TYPE = np.empty((0, 0), np.float32)
"""Gives the kernels their dtype, and a vector width of two registers."""
STREAM_COUNT = 4
MAX_OPERANDS = 9
# The opcodes. Those before SUM are elementwise.
COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, EXP, SIGMOID, SUM, SQRT, LINEAR, VECTOR_MATRIX, WKV6, WKV7 = range(14)


@kernel
def multiply_rows(
    thread: int, first: int, stop: int, like: Array, rows: int,
    x: int, x_stride: int, weight: int, inputs: int, outputs: int, y: int, y_stride: int,
) -> None:  # fmt: skip
    """A task is one row from each quarter of the weight, since four sequential reads have more bandwidth than one."""
    zero, last, quarter = zeros(like, like), outputs - 1, -(-outputs // STREAM_COUNT)
    vector_stop = inputs - inputs % count_lanes(zero)
    for o0 in range(first, stop):
        o1, o2, o3 = min(o0 + quarter, last), min(o0 + 2 * quarter, last), min(o0 + 3 * quarter, last)
        w0, w1 = get_pointer(like, weight, o0 * inputs), get_pointer(like, weight, o1 * inputs)
        w2, w3 = get_pointer(like, weight, o2 * inputs), get_pointer(like, weight, o3 * inputs)
        for m in range(rows):
            token, out = get_pointer(like, x, m * x_stride), get_pointer(like, y, m * y_stride)
            next_row = get_pointer(like, weight, (o0 + m % STREAM_COUNT * quarter + 1) * inputs)
            s0, s1, s2, s3 = zero, zero, zero, zero
            for i in range(0, vector_stop, count_lanes(zero)):
                prefetch(zero, next_row, i)
                x_i = load(zero, token, i)
                s0, s1 = s0 + x_i * load(zero, w0, i), s1 + x_i * load(zero, w1, i)
                s2, s3 = s2 + x_i * load(zero, w2, i), s3 + x_i * load(zero, w3, i)
            if vector_stop < inputs:
                x_i = load(zero, token, vector_stop, inputs)
                s0, s1 = s0 + x_i * load(zero, w0, vector_stop, inputs), s1 + x_i * load(zero, w1, vector_stop, inputs)
                s2, s3 = s2 + x_i * load(zero, w2, vector_stop, inputs), s3 + x_i * load(zero, w3, vector_stop, inputs)
            # Rows past the end repeat the last one, so two threads may both write its result.
            out[o0], out[o1], out[o2], out[o3] = sum_lanes(s0), sum_lanes(s1), sum_lanes(s2), sum_lanes(s3)


@inlined
def _get_address(operands: Array, regions: Array, index: int, sample: int, row: int) -> int:
    region, offset, row_stride = operands[index, 0], operands[index, 1], operands[index, 2]
    return regions[region, 0] + 4 * (offset + sample * regions[region, 1] + row * row_stride)


@inlined
def _store_vector(x: Vector, pointer: Pointer, start: int, stop: int) -> None:
    """`store`, with a mask only where one is needed: masked stores are slow on AMD's processors."""
    if start + count_lanes(x) <= stop:
        store(x, pointer, start)
    else:
        store(x, pointer, start, stop)


@inlined
def _apply_elementwise(zero: Vector, opcode: int, x: Vector, y: Vector) -> Vector:
    if opcode == ADD:
        x = x + y
    elif opcode == SUBTRACT:
        x = x - y
    elif opcode == MULTIPLY:
        x = x * y
    elif opcode == DIVIDE:
        x = x / y
    elif opcode == MAXIMUM:
        x = where_greater(y, x, y, x)
    elif opcode == EXP:
        x = exp(x)
    elif opcode == SIGMOID:
        x = sigmoid(zero, x)
    return x


@inlined
def _multiply_vector_matrix(zero: Vector, x: Pointer, matrix: Pointer, height: int, width: int, column: int) -> Vector:
    """The columns of x (height,) @ matrix (height, width) from `column` on."""
    sums = zero
    for n in range(height):
        sums += x[n] * load(zero, matrix, n * width + column, (n + 1) * width)
    return sums


@kernel
def _run_rows(
    like: Array, opcode: int, rows: int, height: int, width: int, operands: Array, regions: Array, sample: int
) -> None:
    """An instruction whose operands are (out, x, y), on each of its rows. Unary ops ignore y."""
    zero, is_x_scalar, is_y_scalar = zeros(like, like), operands[1, 3] == 0, operands[2, 3] == 0
    for row in range(rows):
        out = get_pointer(like, _get_address(operands, regions, 0, sample, row), 0)
        x = get_pointer(like, _get_address(operands, regions, 1, sample, row), 0)
        y = get_pointer(like, _get_address(operands, regions, 2, sample, row), 0)
        if opcode < SUM:
            for i in range(0, width, count_lanes(zero)):
                x_i = zero + x[0] if is_x_scalar else load(zero, x, i, width)
                y_i = zero + y[0] if is_y_scalar else load(zero, y, i, width)
                _store_vector(_apply_elementwise(zero, opcode, x_i, y_i), out, i, width)
        elif opcode == SUM:
            sums = zero
            for i in range(0, width, count_lanes(zero)):
                sums += load(zero, x, i, width)
            out[0] = sum_lanes(sums)
        elif opcode == SQRT:
            for i in range(width):
                out[i] = math.sqrt(x[0 if is_x_scalar else i])
        else:
            for i in range(0, width, count_lanes(zero)):
                _store_vector(_multiply_vector_matrix(zero, x, y, height, width, i), out, i, width)


@kernel
def _run_scan(
    like: Array, opcode: int, heads: int, height: int, width: int, operands: Array, regions: Array, sample: int
) -> None:
    """One token of wkv6 or wkv7. A row of each operand is one head, and the state's is (height, width)."""
    zero = zeros(like, like)
    for head in range(heads):
        y = get_pointer(like, _get_address(operands, regions, 0, sample, head), 0)
        next_state = get_pointer(like, _get_address(operands, regions, 1, sample, head), 0)
        state = get_pointer(like, _get_address(operands, regions, 2, sample, head), 0)
        r = get_pointer(like, _get_address(operands, regions, 3, sample, head), 0)
        k = get_pointer(like, _get_address(operands, regions, 4, sample, head), 0)
        v = get_pointer(like, _get_address(operands, regions, 5, sample, head), 0)
        w = get_pointer(like, _get_address(operands, regions, 6, sample, head), 0)
        u_or_a = get_pointer(like, _get_address(operands, regions, 7, sample, head), 0)
        b = get_pointer(like, _get_address(operands, regions, 8, sample, head), 0)
        for i in range(0, width, count_lanes(zero)):
            a_state = _multiply_vector_matrix(zero, u_or_a, state, height, width, i) if opcode == WKV7 else zero
            y_i, v_i = zero, load(zero, v, i, width)
            for n in range(height):
                old, kv = load(zero, state, n * width + i, (n + 1) * width), k[n] * v_i
                new = w[n] * old + b[n] * a_state + kv
                y_i += r[n] * (new if opcode == WKV7 else old + u_or_a[n] * kv)
                _store_vector(new, next_state, n * width + i, (n + 1) * width)
            _store_vector(y_i, y, i, width)


@kernel
def _run_instruction(
    thread: int, first: int, stop: int, like: Array,
    instruction: Array, operands: Array, regions: Array, batch_size: int,
) -> None:  # fmt: skip
    """The tasks of LINEAR are those of `multiply_rows`. Those of every other opcode are the samples."""
    opcode, rows, height, width = instruction[0], instruction[1], instruction[2], instruction[3]
    if opcode == LINEAR:
        multiply_rows(
            thread, first, stop, like, batch_size,
            _get_address(operands, regions, 1, 0, 0), regions[operands[1, 0], 1],
            _get_address(operands, regions, 2, 0, 0), width, height,
            _get_address(operands, regions, 0, 0, 0), regions[operands[0, 0], 1],
        )  # fmt: skip
        return
    for sample in range(first, stop):
        if opcode < WKV6:
            _run_rows(like, opcode, rows, height, width, operands, regions, sample)
        else:
            _run_scan(like, opcode, rows, height, width, operands, regions, sample)


@kernel
def run_instructions(
    thread: int, first: int, stop: int, like: Array, parallel_for_address: int,
    instructions: Array, operands: Array, regions: Array, schedule: Array, batch_size: int,
) -> None:  # fmt: skip
    """Launched on one thread, it runs each instruction as a parallel loop. `Program` describes the tables."""
    for n in range(instructions.shape[0]):
        arguments = (like, instructions[n], operands[n], regions, batch_size)
        payload = (schedule[n, 0], schedule[n, 1], arguments)
        run_in_parallel(parallel_for_address, _run_instruction, payload)  # type: ignore[call-arg]
