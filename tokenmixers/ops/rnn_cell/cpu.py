"""The Numba kernels of the RNN and GRU scans. A task is four samples, which share each pass over the weights."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.ops.cpu import simd
from tokenmixers.ops.cpu.launch import Array, Pointer, Vector, choose_thread_count, inlined, kernel, run_tasks
from tokenmixers.ops.cpu.memory import allocate_output
from tokenmixers.ops.cpu.scan_helpers import PREFETCH_DISTANCE, load_slot, sigmoid, store_or_add, store_slot
from tokenmixers.ops.cpu.simd import count_lanes, get_row, load, prefetch, store, where_greater, zeros
from tokenmixers.ops.linear import linear
from tokenmixers.ops.scan_order.boundaries import find_resets
from tokenmixers.ops.tensors import Gradients, get_compute_dtype

_RELU, _TANH, _GRU = range(3)
_GROUP_SIZE = 4
_MAX_WIDTH = simd.get_vector_width(1 << 10, 4)


@inlined
def _multiply_panels(zero: Vector, vectors: Array, panels: Array, products: Array, thread: int) -> None:
    """products[thread] = vectors[thread] (4, K) times the matrix in `panels`, (column blocks, K, lanes)."""
    a, b = get_row(vectors, thread, 0), get_row(vectors, thread, 1)
    c, d = get_row(vectors, thread, 2), get_row(vectors, thread, 3)
    for block in range(panels.shape[0]):
        panel, sums = get_row(panels, block), (zero, zero, zero, zero)
        for k in range(panels.shape[1]):
            w = load_slot(zero, panel, k)
            sums = sums[0] + w * a[k], sums[1] + w * b[k], sums[2] + w * c[k], sums[3] + w * d[k]
        for j in range(_GROUP_SIZE):
            store_slot(sums[j], get_row(products, thread, j), block)


@inlined
def _clear_at_reset(zero: Vector, vector: Pointer, size: int, resets: Array, n: int, t: int) -> None:
    if resets.shape[0] and resets[n, t]:
        for i in range(0, size, count_lanes(zero)):
            store(zero, vector, i, size)


@inlined
def _tanh(zero: Vector, x: Vector) -> Vector:
    return 2 * sigmoid(zero, x + x) - 1


@inlined
def _compute_gates(zero: Vector, x: Pointer, hidden: Pointer, bias: Pointer, i: int, size: int) -> tuple[Vector, ...]:
    """A GRU's reset gate, update gate and candidate, and the hidden part of the candidate."""
    r, z, n = (i, size), (size + i, 2 * size), (2 * size + i, 3 * size)
    reset = sigmoid(zero, load(zero, x, *r) + load(zero, hidden, *r) + load(zero, bias, *r))
    update = sigmoid(zero, load(zero, x, *z) + load(zero, hidden, *z) + load(zero, bias, *z))
    hidden_term = load(zero, hidden, *n) + load(zero, bias, *n)
    return reset, update, _tanh(zero, load(zero, x, *n) + reset * hidden_term), hidden_term


@kernel
def _run_forward(
    thread: int, first: int, stop: int, width: Array, cell: int,
    x: Array, panels: Array, bias: Array, start: Array, resets: Array, y: Array, vectors: Array, products: Array,
) -> None:  # fmt: skip
    """If `panels` is empty, T is 1, and `products` (task_count, 4, G C) is precomputed."""
    zero, (batch, length, size) = zeros(x, width), y.shape
    for task in range(first, stop):
        base, products_index = task * _GROUP_SIZE, thread if panels.shape[0] else task
        count = min(_GROUP_SIZE, batch - base)
        for j in range(count):
            for i in range(0, size, count_lanes(zero)):
                store(load(zero, get_row(start, base + j), i, size), get_row(vectors, thread, j), i)
        for t in range(length):
            for j in range(count):
                _clear_at_reset(zero, get_row(vectors, thread, j), size, resets, base + j, t)
            _multiply_panels(zero, vectors, panels, products, thread)
            for j in range(count):
                x_t, previous = get_row(x, base + j, t), get_row(vectors, thread, j)
                hidden = get_row(products, products_index, j)
                for i in range(0, size, count_lanes(zero)):
                    if cell == _GRU:
                        _, update, candidate, _ = _compute_gates(zero, x_t, hidden, get_row(bias), i, size)
                        h = candidate + update * (load(zero, previous, i) - candidate)
                    else:
                        h = load(zero, x_t, i, size) + load(zero, hidden, i, size) + load(zero, get_row(bias), i, size)
                        h = where_greater(zero, h, zero, h) if cell == _RELU else _tanh(zero, h)
                    store(h, previous, i)
                    store(h, get_row(y, base + j, t), i, size)


@kernel
def _run_backward(
    thread: int, first: int, stop: int, width: Array, cell: int,
    x: Array, panels: Array, bias: Array, previous: Array, resets: Array, y: Array, dy: Array,
    dx: Array, hidden: Array, d_start: Array, vectors: Array, products: Array,
) -> None:  # fmt: skip
    """d_start (B, C) must be zeros, and accumulates the gradient of the hidden vector.

    For a GRU, `hidden` (B, T, 3 C) holds `previous` times the weight, and is overwritten with its gradient.
    """
    zero, (batch, length, size) = zeros(x, width), y.shape
    for task in range(first, stop):
        base = task * _GROUP_SIZE
        count = min(_GROUP_SIZE, batch - base)
        for t in range(length - 1, -1, -1):
            for j in range(count):
                n, d_hidden = base + j, get_row(vectors, thread, j)
                for i in range(0, size, count_lanes(zero)):
                    prefetch(zero, get_row(dy, n, max(t - PREFETCH_DISTANCE, 0)), i)
                    dh = load(zero, get_row(d_start, n), i, size) + load(zero, get_row(dy, n, t), i, size)
                    d_previous = zero
                    if cell == _GRU:
                        gates = _compute_gates(zero, get_row(x, n, t), get_row(hidden, n, t), get_row(bias), i, size)
                        reset, update, candidate, hidden_term = gates
                        d_candidate, d_previous = dh * (1 - update) * (1 - candidate * candidate), dh * update
                        d_update = (
                            d_previous * (1 - update) * (load(zero, get_row(previous, n, t), i, size) - candidate)
                        )
                        gradients = d_candidate * hidden_term * reset * (1 - reset), d_update, d_candidate * reset
                        for gate in range(3):
                            bounds = gate * size + i, (gate + 1) * size
                            store(d_candidate if gate == 2 else gradients[gate], get_row(dx, n, t), *bounds)
                            store(gradients[gate], get_row(hidden, n, t), *bounds)
                            store(gradients[gate], d_hidden, *bounds)
                    else:
                        h = load(zero, get_row(y, n, t), i, size)
                        dh = where_greater(h, zero, dh, zero) if cell == _RELU else dh * (1 - h * h)
                        store(dh, get_row(dx, n, t), i, size)
                        store(dh, d_hidden, i)
                    store(d_previous, get_row(d_start, n), i, size)
            _multiply_panels(zero, vectors, panels, products, thread)
            for j in range(count):
                for i in range(0, size, count_lanes(zero)):
                    store_or_add(load(zero, get_row(products, thread, j), i), get_row(d_start, base + j), i, size, True)
                _clear_at_reset(zero, get_row(d_start, base + j), size, resets, base + j, t)


def _pack_panels(matrix: Tensor) -> Tensor:
    """(K, columns) -> (column blocks, K, lanes)."""
    lane_count = simd.get_lane_count(_MAX_WIDTH, matrix.itemsize)
    blocks = F.pad(matrix, (0, -matrix.shape[1] % lane_count)).unflatten(1, (-1, lane_count))
    return blocks.transpose(0, 1).contiguous()


def _find_optional_resets(seq_idx: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0, 0, dtype=torch.bool) if seq_idx is None else find_resets(seq_idx)


def _plan_launch(x: Tensor, weight: Tensor) -> tuple[int, int, Tensor]:
    """(thread_count, task_count, scratch memory for `vectors` and `products`, with a gap between the threads)."""
    task_count, lane_count = -(-len(x) // _GROUP_SIZE), simd.get_lane_count(_MAX_WIDTH, x.itemsize)
    thread_count = choose_thread_count(task_count, x.numel() * weight.shape[1])
    padded_size = (len(weight) // lane_count + 1) * lane_count
    return thread_count, task_count, x.new_zeros(2, thread_count, 2 * _GROUP_SIZE, padded_size)


@dataclass(frozen=True)
class CellKernel:
    """The kernel interface for one type of cell. Autocast is disabled, since all tensors must have one dtype."""

    cell: int

    def allocate_saved(self, x: Tensor, weight: Tensor, *_: Tensor) -> Tensor:
        """The saved tensor is y."""
        return x.new_empty(*x.shape[:2], weight.shape[1], dtype=get_compute_dtype(x.dtype))

    @torch.autocast("cpu", enabled=False)
    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor, start: Tensor, seq_idx: Tensor | None, *, save: bool
    ) -> tuple[list[Tensor], Tensor | None]:
        y = allocate_output(x, (*x.shape[:2], weight.shape[1]))
        thread_count, task_count, (vectors, products) = _plan_launch(x, weight)
        if x.shape[1] == 1:  # For one token, packing the weight would take longer than the product.
            panels = x.new_empty(0, 0, 0)
            products = F.pad(start @ weight.T, (0, 0, 0, -len(x) % _GROUP_SIZE)).view(task_count, _GROUP_SIZE, -1)
        else:
            panels = _pack_panels(weight.T)
        buffers = (x, panels, bias, start, _find_optional_resets(seq_idx, x), y, vectors, products)
        run_tasks(_run_forward, thread_count, task_count, _MAX_WIDTH, self.cell, *buffers)
        return [y], y if save else None

    @torch.autocast("cpu", enabled=False)
    def backward(self, *inputs: Any, saved: Tensor, d_outputs: Gradients) -> Gradients:
        (x, weight, bias, start, seq_idx), y = inputs, saved
        previous = torch.cat([start[:, None], y[:, :-1]], dim=1, out=allocate_output(y, y.shape))
        resets = _find_optional_resets(seq_idx, x)
        if seq_idx is not None:
            previous[resets.nonzero(as_tuple=True)] = 0
        dx, d_start = allocate_output(x, x.shape), torch.zeros_like(start)
        thread_count, task_count, scratch = _plan_launch(x, weight)
        hidden = linear(previous, weight) if self.cell == _GRU else dx
        run_tasks(
            _run_backward, thread_count, task_count, _MAX_WIDTH, self.cell, x, _pack_panels(weight), bias,
            previous, resets, y, *d_outputs, dx, hidden, d_start, *scratch,
        )  # fmt: skip
        d_weight = linear(previous.flatten(0, 1).T, hidden.flatten(0, 1).T).T.contiguous()
        return [dx, d_weight, hidden.sum((0, 1)), d_start]


RELU, TANH, GRU = CellKernel(_RELU), CellKernel(_TANH), CellKernel(_GRU)
