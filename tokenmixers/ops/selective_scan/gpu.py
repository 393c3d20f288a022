"""Launches the selective scan's Triton kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from tokenmixers.ops.gpu import launch as launcher
from tokenmixers.ops.gpu.partial_sums import allocate_partial_sums, sum_partial_sums
from tokenmixers.ops.gpu.segments import plan_segments
from tokenmixers.ops.selective_scan import gpu_kernels as kernels
from tokenmixers.ops.tensors import make_contiguous

ACCEPTS_STRIDES = True  # B and C are slices of one projection, and are transposed anyway.
CHUNK_SIZE = kernels.CHUNK_SIZE.value
CHANNELS_PER_PROGRAM = 128
FORWARD_WARPS_PER_MULTIPROCESSOR = 12
BACKWARD_WARPS_PER_MULTIPROCESSOR = 8


class _SelectiveScanPlan:
    """How a scan of x (batch, T, channels) is divided among programs, and the arguments that all its kernels take."""

    def __init__(self, x: Tensor, A: Tensor, is_packed: bool, warps_per_multiprocessor: int) -> None:
        self.batch, length, channels = x.shape
        self.block_count = triton.cdiv(channels, CHANNELS_PER_PROGRAM)
        # Exactly one thread for each channel: two threads would race on its state.
        self.warps = CHANNELS_PER_PROGRAM // (64 if launcher.is_amd() else 32)
        self.segment_count, segment_length = plan_segments(
            length, CHUNK_SIZE, self.batch * self.block_count * self.warps, warps_per_multiprocessor, x.device
        )
        self.sizes = (length, channels, len(A), self.segment_count, segment_length)
        self.constants: dict[str, Any] = {"num_warps": self.warps, "BLOCK": CHANNELS_PER_PROGRAM, "PACKED": is_packed}

    def launch(self, kernel: Any, segment_count: int, *args: Any, **constants: Any) -> None:
        programs = self.batch * segment_count * self.block_count
        launcher.launch(kernel, programs, *args, *self.sizes, **self.constants, **constants)

    def summarize_segments(
        self, x: Tensor, z: Tensor, dt: Tensor, flags: Tensor, A: Tensor, B: Tensor, backward: bool
    ) -> Tensor:
        count = self.segment_count - 1
        summaries = x.new_empty(self.batch, count, len(A) + 1, x.shape[2], dtype=torch.float32)
        if count:
            self.launch(kernels.summarize_kernel, count, x, z, dt, flags, A, B, summaries, BACKWARD=backward)
        return summaries


def _transpose_chunks(
    B: Tensor, C: Tensor, mask: Tensor | None, seq_idx: Tensor | None, chunk_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    batch, length, modes = B.shape
    flags = B.new_empty(batch, triton.cdiv(length, chunk_size), dtype=torch.int32)
    B_chunks, C_chunks = (B.new_empty(*flags.shape, modes, chunk_size, dtype=torch.float32) for _ in range(2))
    launcher.launch(
        kernels.transpose_kernel, flags.numel(), B, C, launcher.get_pointer(mask, B, torch.bool), seq_idx,
        B_chunks, C_chunks, flags, B.stride(), C.stride(), int(mask is not None), length, modes, CHUNK=chunk_size,
    )  # fmt: skip
    return B_chunks, C_chunks, flags


def allocate_saved(x: Tensor, dt: Tensor, A: Tensor, *_: Any) -> Tensor:
    """The state before each chunk: (batch, chunks, N, channels)."""
    return x.new_empty(x.shape[0], (x.shape[1] + CHUNK_SIZE - 1) // CHUNK_SIZE, *A.shape, dtype=torch.float32)


def forward(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, state: Tensor | None,
    mask: Tensor | None, seq_idx: Tensor | None, *, save: bool,
) -> tuple[list[Tensor], Tensor | None]:  # fmt: skip
    x, dt, A, D, z, state, mask, seq_idx = make_contiguous((x, dt, A, D, z, state, mask, seq_idx))
    plan = _SelectiveScanPlan(x, A, seq_idx is not None, FORWARD_WARPS_PER_MULTIPROCESSOR)
    chunk_size = 1 if x.shape[1] == 1 else CHUNK_SIZE
    B_chunks, C_chunks, flags = _transpose_chunks(B, C, mask, seq_idx, chunk_size)
    summaries = plan.summarize_segments(x, z, dt, flags, A, B_chunks, backward=False)
    y, final_state = x.new_empty(x.shape), summaries.new_empty(plan.batch, *A.shape)
    checkpoints = allocate_saved(x, dt, A) if save else None
    plan.launch(
        kernels.forward_kernel, plan.segment_count, x, dt, A, B_chunks, C_chunks, D, z, launcher.get_pointer(state, x),
        flags, summaries, y, final_state, torch.empty_like(summaries), launcher.get_pointer(checkpoints, x),
        int(state is not None), int(save), CHUNK=chunk_size,
    )  # fmt: skip
    return [y] if state is None else [y, final_state], checkpoints


def backward(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, state: Tensor | None,
    mask: Tensor | None, seq_idx: Tensor | None, *, saved: Tensor, d_outputs: Sequence[Any],
) -> list[Tensor | None]:  # fmt: skip
    x, dt, A, D, z, mask, seq_idx = make_contiguous((x, dt, A, D, z, mask, seq_idx))
    plan = _SelectiveScanPlan(x, A, seq_idx is not None, BACKWARD_WARPS_PER_MULTIPROCESSOR)
    dy, d_final_state = d_outputs[0], None if state is None else d_outputs[1]
    B_chunks, C_chunks, flags = _transpose_chunks(B, C, mask, seq_idx, CHUNK_SIZE)
    summaries = plan.summarize_segments(dy, z, dt, flags, A, C_chunks, backward=True)
    dx, d_dt, dz, dB, dC = (tensor.new_empty(tensor.shape) for tensor in (x, dt, z, B, C))
    d_state = saved.new_empty(plan.batch, *A.shape)
    dAD_partial = allocate_partial_sums(plan.batch * plan.segment_count, A, D)
    dBC_partial = saved.new_empty(*flags.shape, plan.block_count, len(A), CHUNK_SIZE, 2)
    plan.launch(
        kernels.backward_kernel, plan.segment_count, x, dt, A, B_chunks, C_chunks, D, z, flags, saved,
        dy, launcher.get_pointer(d_final_state, x), summaries, dx, d_dt, dz, d_state, torch.empty_like(summaries),
        dAD_partial, dBC_partial, int(d_final_state is not None),
    )  # fmt: skip
    sizes = (x.shape[1], len(A), plan.block_count)
    launcher.launch(kernels.sum_coefficient_gradients_kernel, flags.numel(), dBC_partial, dB, dC, *sizes)
    dA, dD = sum_partial_sums(dAD_partial, A, D)
    return [dx, d_dt, dA, dB, dC, dD, dz, None if state is None else d_state, None]
