"""Helpers that the Numba kernels of the scans share.

A kernel copies one vector's width of a state, or of a chunk of tokens, to scratch memory, where each vector occupies
one slot. An optional state that is None arrives as an empty array, from `memory.replace_none`.
"""

import numpy as np

from tokenmixers.ops.cpu.launch import Array, Pointer, Vector, inlined
from tokenmixers.ops.cpu.simd import count_lanes, exp, get_row, load, store

PREFETCH_DISTANCE = 4
"""How many tokens ahead to prefetch. A task's rows are too far apart for the hardware prefetcher."""
NO_SEQ_IDX = np.empty((0, 0), dtype=np.int32)
"""Passed in place of a `seq_idx` of None, so that one compilation serves both cases."""
TWO_REGISTERS = np.empty((0, 0))
"""A fixed vector width. Two registers hide the latency of a recurrence step, and one width compiles only once."""


@inlined
def get_token_index(step: int, length: int, reverse: int) -> int:
    """The index of the token that a scan visits at `step`, clamped to the sequence."""
    step = max(0, min(step, length - 1))
    return length - 1 - step if reverse else step


@inlined
def is_sequence_start(seq_idx: Array, n: int, step: int, reverse: int) -> bool:
    """Whether a scan of sample n resets its state before `step`. `seq_idx` is (B, T), or empty without packing."""
    length = seq_idx.shape[1]
    if length == 0:
        return False
    return seq_idx[n, get_token_index(step, length, reverse)] != seq_idx[n, get_token_index(step - 1, length, reverse)]


@inlined
def locate_task(task: int, channels: int, block_size: int) -> tuple[int, int]:
    """The sample and the first channel of a task that covers `block_size` channels of one sample."""
    n, block = divmod(task, (channels + block_size - 1) // block_size)
    return n, block * block_size


@inlined
def store_or_add(x: Vector, pointer: Pointer, start: int, stop: int, add: bool) -> None:
    """Store a vector, or add it to the stored values."""
    store(x + load(x, pointer, start, stop) if add else x, pointer, start, stop)


@inlined
def sigmoid(zero: Vector, x: Vector) -> Vector:
    return 1 / (1 + exp(zero - x))


@inlined
def load_slot(zero: Vector, scratch: Pointer, slot: int) -> Vector:
    return load(zero, scratch, slot * count_lanes(zero))


@inlined
def store_slot(x: Vector, scratch: Pointer, slot: int) -> None:
    store(x, scratch, slot * count_lanes(x))


@inlined
def read_state(zero: Vector, state: Array, index: int, start: int, row_count: int, scratch: Pointer) -> None:
    """Copy the columns from `start` of matrix `index` of a contiguous state, or zeros if it is empty, to `scratch`."""
    width = state.shape[-1]
    for i in range(row_count):
        offset = (index * row_count + i) * width
        store_slot(load(zero, get_row(state), offset + start, offset + width) if width else zero, scratch, i)


@inlined
def write_state(zero: Vector, state: Array, index: int, start: int, row_count: int, scratch: Pointer) -> None:
    """The inverse of `read_state`. It does nothing if the state is empty."""
    width = state.shape[-1]
    for i in range(row_count if width else 0):
        offset = (index * row_count + i) * width
        store(load_slot(zero, scratch, i), get_row(state), offset + start, offset + width)
