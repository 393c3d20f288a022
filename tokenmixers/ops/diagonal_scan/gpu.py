"""Launches the diagonal scan's Triton kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from tokenmixers.ops.diagonal_scan import gpu_kernels as kernels
from tokenmixers.ops.gpu import launch as launcher
from tokenmixers.ops.gpu.partial_sums import allocate_partial_sums, sum_partial_sums
from tokenmixers.ops.gpu.segments import plan_segments
from tokenmixers.ops.scan_order.boundaries import find_sequence_bounds

STATES_PER_WARP = 256
TOKENS_PER_GROUP = 8
WARPS_PER_MULTIPROCESSOR = 8


class _DiagonalScanPlan:
    """How a scan of u (B, T, C) is divided among programs, and the arguments that all its kernels take."""

    def __init__(self, u: Tensor, w: Tensor, lengths: Tensor | None, seq_idx: Tensor | None, tile_modes: int) -> None:
        (self.batch, length, channels), modes = u.shape, w.shape[1]
        block, warps = max(1, STATES_PER_WARP // tile_modes), min(8, triton.cdiv(tile_modes, STATES_PER_WARP))
        self.programs_per_segment = self.batch * triton.cdiv(channels, block)
        self.segment_count, segment_length = plan_segments(
            length, TOKENS_PER_GROUP, self.programs_per_segment * warps, WARPS_PER_MULTIPROCESSOR, u.device
        )
        self.lengths = (launcher.get_pointer(lengths, u, torch.int64), int(lengths is not None))
        self.bounds = (None, None) if seq_idx is None else find_sequence_bounds(seq_idx)
        self.sizes = (length, channels, modes, self.segment_count, segment_length)
        self.tile: dict[str, Any] = {"num_warps": warps, "MODES": tile_modes, "BLOCK": block, "GROUP": TOKENS_PER_GROUP}

    def launch(self, kernel: Any, segment_count: int, *args: Any, **constants: Any) -> None:
        programs = self.programs_per_segment * segment_count
        launcher.launch(kernel, programs, *args, *self.bounds, *self.lengths, *self.sizes, **self.tile, **constants)

    def summarize_segments(self, u: Tensor, w: Tensor, reverse: bool) -> Tensor:
        summaries = u.new_empty(self.batch, self.segment_count - 1, *w.shape, dtype=torch.float32)
        if self.segment_count > 1:
            self.launch(kernels.summarize_kernel, self.segment_count - 1, u, w, summaries, REVERSE=reverse)
        return summaries


def _allocate_tokens(u: Tensor, lengths: Tensor | None) -> Tensor:
    """The kernels write only the tokens within `lengths`."""
    return torch.empty_like(u) if lengths is None else torch.zeros_like(u)


def get_config(u: Tensor, w: Tensor, *_: Any) -> int:
    """The number of modes in a tile."""
    return max(8, triton.next_power_of_2(w.shape[1]))


def forward(
    u: Tensor, w: Tensor, c: Tensor, D: Tensor, lengths: Tensor | None, state: Tensor | None, seq_idx: Tensor | None,
    *, save: bool, config: int,
) -> tuple[list[Tensor], None]:  # fmt: skip
    plan, y, initial_state = (
        _DiagonalScanPlan(u, w, lengths, seq_idx, config),
        _allocate_tokens(u, lengths),
        launcher.get_pointer(state, u),
    )
    final_state, summaries = (
        torch.empty_like(initial_state, dtype=torch.float32),
        plan.summarize_segments(u, w, reverse=False),
    )
    arguments = (u, w, c, D, initial_state, summaries, y, final_state, int(state is not None))
    plan.launch(kernels.forward_kernel, plan.segment_count, *arguments)
    return [y] if state is None else [y, final_state], None


def backward(
    u: Tensor, w: Tensor, c: Tensor, D: Tensor, lengths: Tensor | None, state: Tensor | None, seq_idx: Tensor | None,
    *, saved: None, d_outputs: Sequence[Any], config: int,
) -> list[Tensor | None]:  # fmt: skip
    plan, du, initial_state = (
        _DiagonalScanPlan(u, w, lengths, seq_idx, config),
        _allocate_tokens(u, lengths),
        launcher.get_pointer(state, u),
    )
    dy, d_final_state = d_outputs[0], None if state is None else d_outputs[1]
    d_state = torch.empty_like(initial_state, dtype=torch.float32)
    partial_sums = allocate_partial_sums(plan.batch * plan.segment_count, w, c, D)
    plan.launch(
        kernels.backward_kernel, plan.segment_count, u, w, c, D,
        initial_state, plan.summarize_segments(u, w, reverse=False),
        dy, launcher.get_pointer(d_final_state, u), plan.summarize_segments(dy, w, reverse=True),
        du, d_state, partial_sums, int(state is not None), int(d_final_state is not None),
    )  # fmt: skip
    return [du, *sum_partial_sums(partial_sums, w, c, D), None, None if state is None else d_state]
