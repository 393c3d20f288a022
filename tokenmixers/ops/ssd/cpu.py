"""Allocates the outputs and scratch memory of the Numba kernels of `ssd_scan`, and launches them."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.ops.cpu.launch import choose_thread_count, run_tasks
from tokenmixers.ops.cpu.memory import allocate_output, allocate_scratch
from tokenmixers.ops.cpu.scan_helpers import TWO_REGISTERS
from tokenmixers.ops.cpu.simd import get_lane_count
from tokenmixers.ops.ssd import cpu_kernels

_CHUNK_LENGTH = get_lane_count(TWO_REGISTERS, torch.float32.itemsize)
_MAX_BLOCK_SIZE = 4
"""The heads in one task. More heads share more work, but leave fewer tasks for the threads."""


@functools.cache
def _create_head_blocks(head_count: int, group_count: int) -> np.ndarray:
    """A row (group, first head, stop head) for each block. Every group has the same number of blocks."""
    groups = np.arange(head_count).reshape(group_count, -1)
    blocks_per_group = -(-groups.shape[1] // _MAX_BLOCK_SIZE)
    splits = (np.array_split(heads, blocks_per_group) for heads in groups)
    return np.array([(group, block[0], block[-1] + 1) for group, blocks in enumerate(splits) for block in blocks])


def _discretize(step: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The argument of the softplus, dt and log w, each (batch, H, T)."""
    logit = (step + dt_bias).mT.contiguous()
    dt = F.softplus(logit)
    return logit, dt, -A_log.exp()[:, None] * dt


def _launch_kernel(
    body: Callable[..., None], chunk_count: int, seq_idx: Tensor | None, x: Tensor, B: Tensor, *arrays: Tensor
) -> None:
    """`chunk_count` is the number of states that the kernel stores for each head."""
    blocks, state_shape = _create_head_blocks(x.shape[2], B.shape[2]), (B.shape[3], x.shape[3])
    task_count = len(x) * len(blocks)
    thread_count = choose_thread_count(task_count, x.numel() * B.shape[3])
    seq_idx = x.new_zeros(x.shape[:2], dtype=torch.int32) if seq_idx is None else seq_idx.int()
    states = allocate_scratch(x, thread_count, chunk_count * min(x.shape[2], _MAX_BLOCK_SIZE), *state_shape)
    row_count = max(*state_shape, _CHUNK_LENGTH)
    scratch = allocate_scratch(x, thread_count, cpu_kernels.SLOT_COUNT, row_count, _CHUNK_LENGTH)
    run_tasks(body, thread_count, task_count, TWO_REGISTERS, blocks, seq_idx, x, B, *arrays, states, scratch)


def forward(
    x: Tensor, B: Tensor, C: Tensor, step: Tensor, A_log: Tensor, dt_bias: Tensor, D: Tensor,
    seq_idx: Tensor | None, state: None, mask: None, *, save: bool,
) -> tuple[tuple[Tensor], None]:  # fmt: skip
    (_, dt, log_w), y = _discretize(step, A_log, dt_bias), allocate_output(x, x.shape)
    _launch_kernel(cpu_kernels.run_forward, 1, seq_idx, x, B, C, dt, log_w.exp(), D, y)
    return (y,), None


def backward(
    x: Tensor, B: Tensor, C: Tensor, step: Tensor, A_log: Tensor, dt_bias: Tensor, D: Tensor,
    seq_idx: Tensor | None, state: None, mask: None, *, saved: None, d_outputs: Sequence[Tensor],
) -> list[Tensor]:  # fmt: skip
    (batch, length, head_count, _), (group_count, state_size) = x.shape, B.shape[2:]
    (logit, dt, log_w), block_count = (
        _discretize(step, A_log, dt_bias),
        len(_create_head_blocks(head_count, group_count)),
    )
    dx, dD = allocate_output(x, x.shape), x.new_zeros(batch, head_count)
    dB, dC = (allocate_output(x, (batch, length, block_count, state_size)) for _ in range(2))
    d_log_dt, d_log_w = torch.empty_like(dt), torch.empty_like(dt)
    arrays = (x, B, C, dt, log_w.exp(), D, *d_outputs, dx, dB, dC, d_log_dt, d_log_w, dD)
    _launch_kernel(cpu_kernels.run_backward, -(-length // _CHUNK_LENGTH), seq_idx, *arrays)
    d_A_log = d_log_w * log_w
    d_logit = (d_log_dt + d_A_log) * (logit.sigmoid() / dt.clamp(min=torch.finfo(dt.dtype).tiny))
    if block_count > group_count:
        dB, dC = (gradient.unflatten(2, (group_count, -1)).sum(3) for gradient in (dB, dC))
    return [dx, dB, dC, d_logit.mT, d_A_log.sum((0, 2)), d_logit.sum((0, 2)), dD.sum(0)]
