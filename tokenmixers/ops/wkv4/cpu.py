"""Allocates the outputs and scratch memory of wkv4's Numba kernels, and launches them."""

import numpy as np
import torch
from torch import Tensor

from tokenmixers.ops.cpu.launch import choose_thread_count, run_tasks
from tokenmixers.ops.cpu.memory import allocate_output, replace_none
from tokenmixers.ops.cpu.scan_helpers import NO_SEQ_IDX
from tokenmixers.ops.cpu.simd import get_lane_count, get_vector_width
from tokenmixers.ops.tensors import Gradients
from tokenmixers.ops.wkv4 import cpu_kernels

_WORK_PER_VALUE = 64  # The time for one value, in multiply-adds. Most of it is spent in exp.
_NO_MASK = np.empty((0, 0), dtype=np.bool_)


def _plan_launch(k: Tensor) -> tuple[int, int, np.ndarray, int]:
    """(thread_count, task_count, vector width, lane_count)."""
    width = get_vector_width(k.shape[2], k.itemsize)
    lane_count = get_lane_count(width, k.itemsize)
    task_count = k.shape[0] * -(-k.shape[2] // lane_count)
    return choose_thread_count(task_count, k.numel() * _WORK_PER_VALUE), task_count, width, lane_count


def forward(
    k: Tensor, v: Tensor, log_w: Tensor, u: Tensor, state: Tensor | None, mask: Tensor | None,
    bidirectional: bool, return_state: bool, seq_idx: Tensor | None, *, save: bool,
) -> tuple[list[Tensor], None]:  # fmt: skip
    batch, length, channels = k.shape
    y = allocate_output(k, k.shape)
    final_state = k.new_empty(batch, 3, channels) if return_state else None
    thread_count, task_count, width, lane_count = _plan_launch(k)
    run_tasks(
        cpu_kernels.forward, thread_count, task_count, width, 1 + bidirectional,
        k, v, log_w, u, replace_none(state, k), _NO_MASK if mask is None else mask,
        NO_SEQ_IDX if seq_idx is None else seq_idx,
        y, replace_none(final_state, k), k.new_empty(thread_count, length * bidirectional, 3, lane_count),
    )  # fmt: skip
    return [y] if final_state is None else [y, final_state], None


def backward(
    k: Tensor, v: Tensor, log_w: Tensor, u: Tensor, state: Tensor | None, mask: Tensor | None,
    bidirectional: bool, return_state: bool, seq_idx: Tensor | None, *, saved: None, d_outputs: Gradients,
) -> Gradients:  # fmt: skip
    batch, length, channels = k.shape
    state, d_final_state = replace_none(state, k), replace_none(d_outputs[1] if return_state else None, k)
    shapes = (k.shape, k.shape, (batch, channels), (batch, channels))
    gradients = [*(allocate_output(k, shape) for shape in shapes), torch.empty_like(state)]
    thread_count, task_count, width, lane_count = _plan_launch(k)
    run_tasks(
        cpu_kernels.backward, thread_count, task_count, width, 1 + bidirectional,
        k, v, log_w, u, state, _NO_MASK if mask is None else mask,
        NO_SEQ_IDX if seq_idx is None else seq_idx, d_outputs[0], d_final_state,
        *gradients, allocate_output(k, (thread_count, 1 + bidirectional, length, 3, lane_count)),
    )  # fmt: skip
    return gradients
