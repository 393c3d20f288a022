"""Launches the Triton kernels of `short_convolution` and `update_history`."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from tokenmixers.ops.gpu import launch as launcher
from tokenmixers.ops.gpu.partial_sums import allocate_partial_sums, sum_partial_sums
from tokenmixers.ops.short_convolution import gpu_kernels as kernels

CHANNELS_PER_PROGRAM = 128  # Four for each thread of one warp.
FORWARD_TOKENS, FORWARD_GROUP = 32, 8
BACKWARD_TOKENS, BACKWARD_GROUP = 61, 4  # With the 3 tokens beyond its range, a program of size 4 reads whole groups.


def _launch_convolution(
    kernel: Any, token_count: int, group: int, x: Tensor, taps: Tensor, bias: Tensor | None, history: Tensor | None,
    seq_idx: Tensor | None, *args: Any,
) -> None:  # fmt: skip
    batch, length, channels = x.shape
    launcher.launch(
        kernel, batch * triton.cdiv(length, token_count) * triton.cdiv(channels, CHANNELS_PER_PROGRAM),
        x, taps, launcher.get_pointer(bias, x, taps.dtype), launcher.get_pointer(history, x), seq_idx, *args,
        int(bias is not None), int(history is not None), length, token_count, channels,
        num_warps=1, SIZE=len(taps), BLOCK=CHANNELS_PER_PROGRAM, GROUP=group,
    )  # fmt: skip


def get_config(x: Tensor, taps: Tensor, *_: Any) -> int:
    """The number of taps, which the kernels unroll."""
    return len(taps)


def forward(
    x: Tensor, taps: Tensor, bias: Tensor | None, history: Tensor | None, seq_idx: Tensor | None, *,
    save: bool, config: int,
) -> tuple[list[Tensor], None]:  # fmt: skip
    y = torch.empty_like(x)
    _launch_convolution(kernels.forward_kernel, FORWARD_TOKENS, FORWARD_GROUP, x, taps, bias, history, seq_idx, y)
    return [y], None


def backward(
    x: Tensor, taps: Tensor, bias: Tensor | None, history: Tensor | None, seq_idx: Tensor | None, *,
    saved: None, d_outputs: Sequence[Tensor], config: int,
) -> list[Tensor | None]:  # fmt: skip
    dx, d_history = torch.empty_like(x), None if history is None else torch.empty_like(history)
    parameters = [taps] if bias is None else [taps, bias]
    partial_sums = allocate_partial_sums(len(x) * triton.cdiv(x.shape[1], BACKWARD_TOKENS), *parameters)
    _launch_convolution(
        kernels.backward_kernel, BACKWARD_TOKENS, BACKWARD_GROUP, x, taps, bias, history, seq_idx, d_outputs[0],
        dx, launcher.get_pointer(d_history, x), partial_sums, partial_sums.shape[1],
    )  # fmt: skip
    d_taps, d_bias = (*sum_partial_sums(partial_sums, *parameters), None)[:2]
    return [dx, d_taps, d_bias, d_history]


def _copy_history(history: Tensor, x: Tensor, lengths: Tensor | None, next_history: Tensor, backward: bool) -> None:
    batch, history_length, channels = history.shape
    launcher.launch(
        kernels.history_kernel, batch * history_length * triton.cdiv(channels, CHANNELS_PER_PROGRAM),
        history, x, lengths, next_history, history_length, x.shape[1], channels,
        num_warps=1, BACKWARD=backward, BLOCK=CHANNELS_PER_PROGRAM,
    )  # fmt: skip


class UpdateHistory:
    @staticmethod
    def forward(history: Tensor, x: Tensor, lengths: Tensor | None, *, save: bool) -> tuple[Tensor, None]:
        next_history = torch.empty_like(history, dtype=torch.promote_types(history.dtype, x.dtype))
        _copy_history(history, x, lengths, next_history, backward=False)
        return next_history, None

    @staticmethod
    def backward(
        history: Tensor, x: Tensor, lengths: Tensor | None, *, saved: None, d_outputs: Sequence[Tensor]
    ) -> list[Tensor | None]:
        d_history, dx = torch.zeros_like(history), torch.zeros_like(x)
        _copy_history(d_history, dx, lengths, d_outputs[0], backward=True)
        return [d_history, dx, None]
