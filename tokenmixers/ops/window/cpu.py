"""The Numba kernel of `sum_packed_windows`. A task is one token. LLVM vectorizes the loops over channels."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tokenmixers.ops.cpu.launch import Array, choose_thread_count, inlined, kernel, run_tasks
from tokenmixers.ops.cpu.memory import allocate_output
from tokenmixers.ops.tensors import cast_floating, get_compute_dtype

_WORK_PER_TAP = 4
_SCRATCH_GAP = 512  # A page separates the threads' windows, so that their writes do not contend.
_NO_MASK = np.empty((0, 0), bool)


@inlined
def _find_window(window: Array, center: int, mask: Array, seq_idx: Array, n: int, t: int) -> tuple[int, int]:
    """Write t to window[center], and the valid tokens of its sequence around it. Return the written range."""
    has_mask, start, stop = mask.shape[0] > 0, center, center + 1
    if has_mask and not mask[n, t]:
        return 0, 0
    window[center] = t
    for other in range(t - 1, -1, -1):
        if start == 0 or seq_idx[n, other] != seq_idx[n, t]:
            break
        if not has_mask or mask[n, other]:
            start -= 1
            window[start] = other
    for other in range(t + 1, seq_idx.shape[1]):
        if stop == window.shape[0] or seq_idx[n, other] != seq_idx[n, t]:
            break
        if not has_mask or mask[n, other]:
            window[stop] = other
            stop += 1
    return start, stop


@inlined
def _add_product(total: Array, a: Array, b: Array) -> None:
    for channel in range(total.shape[0]):
        total[channel] += a[channel] * b[channel]


@kernel
def convolve_packed_tokens(
    thread: int, first: int, stop: int, windows: Array, center: int, mask: Array, seq_idx: Array,
    x: Array, taps: Array, y: Array, weights: Array, correlations: Array,
) -> None:  # fmt: skip
    """Writes y. Unless `correlations` (threads, K, C) is empty, also sums each tap's input times `weights` into it."""
    window = windows[thread, : taps.shape[0]]
    for task in range(first, stop):
        n, t = divmod(task, x.shape[1])
        first_tap, stop_tap = _find_window(window, center, mask, seq_idx, n, t)
        output = y[n, t]
        for channel in range(output.shape[0]):
            output[channel] = 0
        for tap in range(first_tap, stop_tap):
            _add_product(output, taps[tap], x[n, window[tap]])
            if correlations.shape[0]:
                _add_product(correlations[thread, tap], weights[n, t], x[n, window[tap]])


def _convolve(
    x: Tensor, taps: Tensor, mask: Tensor | None, seq_idx: Tensor, center: int, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x, taps, weights = cast_floating((x, taps, weights), get_compute_dtype(x.dtype))
    thread_count = choose_thread_count(seq_idx.numel(), x.numel() * taps.shape[0] * _WORK_PER_TAP)
    y, correlations = allocate_output(x, x.shape), x.new_zeros(0 if weights is None else thread_count, *taps.shape)
    windows = np.empty((thread_count, taps.shape[0] + _SCRATCH_GAP), np.intp)
    layout = (windows, center, _NO_MASK if mask is None else mask, seq_idx)
    arrays = (x, taps, y, x if weights is None else weights, correlations)
    run_tasks(convolve_packed_tokens, thread_count, seq_idx.numel(), *layout, *arrays)
    return y, correlations


def forward(
    x: Tensor, taps: Tensor, mask: Tensor | None, seq_idx: Tensor, center: int, *, save: bool
) -> tuple[Tensor, None]:
    return _convolve(x, taps, mask, seq_idx, center)[0].to(x.dtype), None


def backward(
    x: Tensor, taps: Tensor, mask: Tensor | None, seq_idx: Tensor, center: int,
    *, saved: None, d_outputs: Sequence[Tensor],
) -> list[Tensor]:  # fmt: skip
    """Windows are symmetric, so dx is the convolution of dy with the mirrored taps."""
    dx, correlations = _convolve(d_outputs[0], taps.flip(0), mask, seq_idx, taps.shape[0] - 1 - center, x)
    return [dx.to(x.dtype), correlations.sum(0).flip(0).to(taps.dtype)]
