"""The Triton kernel of wkv4: allocates outputs, splits long sequences into segments, and launches.

k, v (B, T, C); log_w, u (C,); states (B, 3, C); mask, seq_idx (B, T).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.gpu import launch as launcher
from tokenmixers.ops.gpu.partial_sums import allocate_partial_sums, sum_partial_sums
from tokenmixers.ops.gpu.segments import plan_segments
from tokenmixers.ops.wkv4.gpu_kernels import wkv4_backward_kernel, wkv4_forward_kernel
from tokenmixers.ops.wkv4.gpu_scan import CHANNEL_BLOCK, SUMMARY_FIELDS, WKV4Config

CHUNK_LENGTH = 8
WARPS_PER_MULTIPROCESSOR = 12
"""As many as the backward kernel's registers allow."""
MIN_SEGMENT_COUNT = 3
"""A split costs a second pass over the inputs, which fewer segments do not repay."""


def _get_warp_count(directions: int) -> int:
    """Two channels for each thread halve the address arithmetic, but two directions leave no registers for that."""
    return 1 if launcher.is_amd() else directions


def _count_channel_blocks(k: Tensor) -> int:
    return k.shape[0] * -(-k.shape[2] // CHANNEL_BLOCK.value)


def _plan_segments(k: Tensor, directions: int) -> tuple[int, int]:
    warp_count = _count_channel_blocks(k) * _get_warp_count(directions)
    return plan_segments(k.shape[1], CHUNK_LENGTH, warp_count, WARPS_PER_MULTIPROCESSOR, k.device)


def get_config(
    k: Tensor, v: Tensor, log_w: Tensor, u: Tensor, state: Tensor | None, mask: Tensor | None,
    bidirectional: bool, return_state: bool, seq_idx: Tensor | None,
) -> WKV4Config:  # fmt: skip
    # A chunk is unrolled, so one token would otherwise cost as much as a whole chunk.
    chunk_length = 1 if k.shape[1] == 1 else CHUNK_LENGTH
    is_split = chunk_length > 1 and _plan_segments(k, 1 + bidirectional)[0] >= MIN_SEGMENT_COUNT
    is_aligned = k.shape[2] % 16 == 0
    return WKV4Config(chunk_length, 1 + bidirectional, mask is not None, seq_idx is not None, is_split, is_aligned)


def _allocate_boundaries(k: Tensor, bidirectional: bool) -> Tensor:
    """For the state at each boundary of a chunk, in each direction."""
    batch, length, channels = k.shape
    boundary_count = (length - 1) // CHUNK_LENGTH + 2
    return k.new_empty(batch * (1 + bidirectional) * boundary_count * 3 * channels, dtype=torch.float32)


def allocate_saved(k: Tensor, *arguments: Any) -> Tensor:
    return _allocate_boundaries(k, bidirectional=arguments[-3])


def _get_segments(k: Tensor, config: WKV4Config) -> tuple[int, int]:
    """The number of segments, and of chunks in each."""
    segment_count, segment_length = _plan_segments(k, config.directions) if config.is_split else (1, k.shape[1])
    return segment_count, -(-segment_length // config.chunk_length)


def _launch_scan(
    kernel: Any, config: WKV4Config, segments: tuple[int, int], arguments: Sequence[Any], boundaries: Tensor | None,
    *others: Tensor | int | None, **constants: bool,
) -> None:  # fmt: skip
    """An absent tensor is passed as `u`, and not read, so that one binary serves both cases."""
    k, v, log_w, u, _, mask, _, _, seq_idx = arguments
    (batch, length, channels), segment_count = k.shape, segments[0]
    summaries = u.new_empty(batch, segment_count, 2, SUMMARY_FIELDS.value, channels) if config.is_split else None
    inputs = [u if x is None else x for x in (k, v, log_w, u, mask, seq_idx, boundaries, summaries, *others)]
    for summarize in (True, False) if config.is_split else (False,):
        launcher.launch(
            kernel, _count_channel_blocks(k) * segment_count, *inputs, length, channels, *segments,
            CONFIG=config, SUMMARIZE=summarize, num_warps=_get_warp_count(config.directions), **constants,
        )  # fmt: skip


def forward(*arguments: Any, save: bool, config: WKV4Config) -> tuple[list[Tensor], Tensor | None]:
    k, _, _, u, state, _, bidirectional, return_state, _ = arguments
    y = torch.empty_like(k)
    final_state = None if bidirectional else u.new_empty(k.shape[0], 3, k.shape[2])
    # The two directions exchange their states through memory, even if there will be no backward pass.
    boundaries = _allocate_boundaries(k, bidirectional) if save or bidirectional else None
    others = (state, y, final_state, int(state is not None), int(save))
    _launch_scan(wkv4_forward_kernel, config, _get_segments(k, config), arguments, boundaries, *others)
    return [y] if final_state is None or not return_state else [y, final_state], boundaries if save else None


def backward(*arguments: Any, saved: Tensor, d_outputs: Sequence[Any], config: WKV4Config) -> tuple[Tensor | None, ...]:
    k, v, log_w, u, state, _, _, return_state, _ = arguments
    dy, d_final_state = d_outputs[0], d_outputs[1] if return_state else None
    dk, dv, d_state = torch.empty_like(k), torch.empty_like(v), None if state is None else torch.empty_like(state)
    segments = _get_segments(k, config)
    partial_sums = allocate_partial_sums(k.shape[0] * segments[0], u, log_w)
    others = (dy, d_final_state, dk, dv, d_state, partial_sums, int(state is not None))
    _launch_scan(
        wkv4_backward_kernel, config, segments, arguments, saved, *others, HAS_D_FINAL_STATE=d_final_state is not None
    )
    du, dlog_w = sum_partial_sums(partial_sums, u, log_w)
    return dk, dv, dlog_w, du, d_state
