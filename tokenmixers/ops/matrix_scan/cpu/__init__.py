"""Allocates the outputs and scratch memory of the Numba kernels of wkv6 and wkv7, and launches them."""

import functools
import threading

import numpy as np
import torch
from torch import Tensor

from tokenmixers.ops.cpu.launch import choose_thread_count, run_tasks
from tokenmixers.ops.cpu.memory import allocate_output, allocate_scratch, replace_none
from tokenmixers.ops.cpu.scan_helpers import NO_SEQ_IDX
from tokenmixers.ops.cpu.simd import get_lane_count, get_vector_width
from tokenmixers.ops.matrix_scan.cpu import backward_kernel, forward_kernel
from tokenmixers.ops.tensors import Gradients


def _plan_launch(r: Tensor, v: Tensor) -> tuple[int, int, np.ndarray, int, int]:
    """(thread_count, task_count, vector width, lane_count, K padded to whole vectors)."""
    task_count, width = r.shape[0] * r.shape[2], get_vector_width(v.shape[3], v.itemsize)
    thread_count = choose_thread_count(task_count, 3 * r.numel() * v.shape[3])
    lane_count = get_lane_count(width, v.itemsize)
    return thread_count, task_count, width, lane_count, -(-r.shape[3] // lane_count) * lane_count


def _add_token_axes(log_w: Tensor) -> Tensor:
    return log_w if log_w.dim() == 4 else log_w[None, None]


@functools.lru_cache(maxsize=16)
def _get_forward_scratch(
    thread_id: int, dtype: torch.dtype, thread_count: int, padded_key_size: int, lane_count: int
) -> list[np.ndarray]:
    """Cached for each calling thread, since allocating it takes longer than processing one token."""
    like = torch.empty(0, dtype=dtype, device="cpu")
    group, block = forward_kernel.HEAD_GROUP_SIZE, forward_kernel.BLOCK_LENGTH
    shapes = [
        (group, padded_key_size, lane_count),
        (group, padded_key_size),
        (block, len(forward_kernel.TERMS), padded_key_size),
        (block, len(forward_kernel.SCALARS)),
        (block, lane_count),
    ]
    return [allocate_scratch(like, thread_count, *shape).numpy() for shape in shapes]


def forward(
    r: Tensor, k: Tensor, v: Tensor, log_w: Tensor, u: Tensor | None, a: Tensor | None, b: Tensor | None,
    state: Tensor | None, mask: Tensor | None, bidirectional: bool, return_state: bool, seq_idx: Tensor | None,
    *, save: bool,
) -> tuple[list[Tensor], None]:  # fmt: skip
    assert mask is None, "run_matrix_op applies the mask for this back end"
    inputs = (r, k, v, _add_token_axes(log_w), u, a, b, NO_SEQ_IDX if seq_idx is None else seq_idx)
    y = allocate_output(r, v.shape)
    final_state = allocate_output(y, (r.shape[0], *r.shape[2:], v.shape[3])) if return_state else None
    thread_count, task_count, width, lane_count, padded_key_size = _plan_launch(r, v)
    run_tasks(
        forward_kernel.forward, thread_count, task_count, width, 1 + bidirectional,
        *inputs, replace_none(state, y), y, replace_none(final_state, y),
        *_get_forward_scratch(threading.get_ident(), y.dtype, thread_count, padded_key_size, lane_count),
    )  # fmt: skip
    return [y] if final_state is None else [y, final_state], None


def backward(
    r: Tensor, k: Tensor, v: Tensor, log_w: Tensor, u: Tensor | None, a: Tensor | None, b: Tensor | None,
    state: Tensor | None, mask: None, bidirectional: bool, return_state: bool, seq_idx: Tensor | None,
    *, saved: None, d_outputs: Gradients,
) -> Gradients:  # fmt: skip
    dy, d_final_state = d_outputs[0], d_outputs[1] if return_state else None
    batch, length, heads, size = r.shape
    inputs = (r, k, v, _add_token_axes(log_w), u, a, b, NO_SEQ_IDX if seq_idx is None else seq_idx)
    dv = allocate_output(r, v.shape)
    dr, dk, da, db = (None if x is None else allocate_output(dv, x.shape) for x in (r, k, a, b))
    dlog_w = allocate_output(dv, r.shape) if log_w.dim() == 4 else dv.new_zeros(batch, 1, heads, size)
    du = None if u is None else dv.new_zeros(batch, heads, size)
    state = replace_none(state, dv)
    gradients = (dr, dk, dv, dlog_w, du, da, db, torch.empty_like(state))
    thread_count, task_count, width, lane_count, padded_key_size = _plan_launch(r, v)
    scratch_shapes = (
        (-(-length // backward_kernel.CHUNK_LENGTH), size, lane_count),
        (backward_kernel.CHUNK_LENGTH + 2, size, lane_count),
        (backward_kernel.CHUNK_LENGTH + 1, padded_key_size),
        (backward_kernel.CHUNK_LENGTH, lane_count),
    )
    run_tasks(
        backward_kernel.backward, thread_count, task_count, width, 1 + bidirectional,
        *inputs, state, dy, replace_none(d_final_state, dv), *gradients,
        *(allocate_scratch(dv, thread_count, *shape) for shape in scratch_shapes),
        allocate_scratch(dv, thread_count, 5, padded_key_size, lane_count // width.ndim).zero_(),
    )  # fmt: skip
    return gradients
