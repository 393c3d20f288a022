"""A depth-wise weighted sum over each token's neighbours, which `pooling` and `cnn` share.

The weights, or taps, are those of a k x k window, or of a k x k x k window for video, in raster order. A causal window
ends at its centre. Without a grid the window is k tokens long: the last k taps if causal, else the middle row.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.errors import UsageError, require_int
from tokenmixers.mixers.context import Context, Grid, State
from tokenmixers.mixers.layers.padding import Packing, compute_masked_mean, split_prefix, zero_masked
from tokenmixers.ops.backends import is_dynamic_in_onnx
from tokenmixers.ops.define import Op, define_op
from tokenmixers.ops.tensors import get_compute_dtype
from tokenmixers.ops.window import MAX_TAP_COUNT


def count_taps(kernel_size: int, causal: bool, grid_rank: int = 2) -> int:
    """Return the number of weights in one channel's window, on a grid with `grid_rank` axes."""
    require_int(3, kernel_size=kernel_size)
    if kernel_size % 2 == 0:
        raise UsageError(f"kernel_size must be odd, got {kernel_size}.")
    require_int(2, grid_rank=grid_rank)
    if grid_rank > 3:
        raise UsageError(f"grid_rank must be 2 for images or 3 for video, got {grid_rank}.")
    return kernel_size**grid_rank // 2 + 1 if causal else kernel_size**grid_rank


def _find_size_error(backend: str, *arguments: Any) -> str | None:
    grid, _, size, causal = arguments[-4:]
    count = size if grid is None else count_taps(size, causal, len(grid))
    return None if count <= MAX_TAP_COUNT else f"takes windows of up to {MAX_TAP_COUNT} tokens, not {count}"


def define_window_op(kernel_name: str, input_shapes: Callable[..., list[Any]]) -> Callable[..., Op]:
    """A decorator for an op whose arguments end with mask, seq_idx, grid, num_prefix, size and causal."""
    kernels = {"triton": f"tokenmixers.ops.window.gpu:{kernel_name}"}
    return define_op(elementwise=True, input_shapes=input_shapes, kernels=kernels, find_unsupported=_find_size_error)


def sum_windows(
    x: Tensor, taps: Tensor, size: int, causal: bool, context: Context, state: State | None
) -> tuple[Tensor, State]:
    """Convolve x (B, T, C) with taps (C, `count_taps(size, causal, grid_rank)`). Return y (B, T, C) and the next state.

    Prefix tokens have no neighbours. Each gets its own centre tap and, unless causal, the mean of the other outputs.
    No window crosses a boundary of `context.seq_idx`.
    """
    grid, center, radius = context.grid, taps.shape[1] // 2, size // 2
    if state is not None and ("position" in state) != (grid is not None):
        raise UsageError("Pass grid= with every chunk of a stream, or with none.")
    if grid is None:
        taps = taps[:, -size:] if causal else taps[:, center - radius : center + radius + 1]
    elif taps.shape[1] != (expected := count_taps(size, causal, len(grid))):
        raise UsageError(f"grid={grid} needs {expected} taps for each channel, got {taps.shape[1]}.")
    if context.seq_idx is not None:
        return sum_packed_windows(x, taps.T, context.mask, context.seq_idx, size - 1 if causal else radius), {}
    x = zero_masked(x, context.mask)
    if causal and grid is None:
        return _sum_causal_sequence(x, taps, context.mask, state)
    if causal and grid is not None:
        return _sum_causal_grid(x, taps, size, grid, context.num_prefix, state)

    prefix, body, mask, packing = split_prefix(x, context)
    if grid is not None:
        y = _convolve_depthwise(body.unflatten(1, grid), taps.unflatten(1, [size] * len(grid)), [radius] * len(grid))
    else:
        y = _convolve_depthwise(body[:, None], taps[:, None], (0, radius)) if body.shape[1] else body
    if context.num_prefix:
        y = torch.cat([(prefix * taps[:, taps.shape[1] // 2]).to(y.dtype) + compute_masked_mean(y, mask), y], dim=1)
    return packing.unpack(y), {}


@define_op(
    elementwise=True,
    input_shapes=lambda x, taps, *_: [x.shape, (taps.shape[0], x.shape[2]), x.shape[:2], x.shape[:2]],
    kernels={"numba": "tokenmixers.ops.window.cpu"},
)
def sum_packed_windows(x: Tensor, taps: Tensor, mask: Tensor | None, seq_idx: Tensor, center: int) -> Tensor:
    """y_t = sum_i taps[i] x_{t + i - center} within the sequence of t, for x (B, T, C) and taps (K, C).

    Padding adds no distance, and its outputs are 0. `seq_idx` is in the form of `Context.seq_idx`.
    """
    packing, length, padding = Packing(mask), x.shape[1], (center, taps.shape[0] - 1 - center)
    ids = seq_idx if mask is None else seq_idx.gather(1, packing.sources)
    padded, padded_ids, y = F.pad(packing.pack(x), (0, 0, *padding)), F.pad(ids, padding), x.new_zeros(())
    for i, tap in enumerate(taps.to(get_compute_dtype(x.dtype)).unbind()):
        y = torch.addcmul(y, zero_masked(padded[:, i : i + length], padded_ids[:, i : i + length] == ids), tap)
    return zero_masked(packing.unpack(y.to(x.dtype)), mask)


def _convolve_depthwise(image: Tensor, kernel: Tensor, padding: Sequence[int]) -> Tensor:
    """image (B, *grid, C) and kernel (C, *window), both with 2 or 3 such axes -> tokens (B, T, C)."""
    if image.dtype != torch.float64:
        convolve = F.conv2d if len(padding) == 2 else F.conv3d
        y = convolve(image.movedim(image.dim() - 1, 1), kernel[:, None], padding=padding, groups=image.shape[-1])
        return y.movedim(1, y.dim() - 1).flatten(1, -2)
    # In float64, which the codecs use, a convolution is slow because it processes one channel at a time.
    image = F.pad(image, [0, 0, *(count for count in reversed(padding) for _ in range(2))])
    y, kernel = image.new_zeros(()), kernel.movedim(0, -1).contiguous()
    sizes = [size - span + 1 for size, span in zip(image.shape[1:-1], kernel.shape[:-1], strict=True)]
    for tap in itertools.product(*map(range, kernel.shape[:-1])):
        shifted = image[:, *(slice(start, start + size) for start, size in zip(tap, sizes, strict=True))]
        y = torch.addcmul(y, shifted, kernel[tap])
    return y.flatten(1, -2)


def _sum_causal_sequence(x: Tensor, taps: Tensor, mask: Tensor | None, state: State | None) -> tuple[Tensor, State]:
    history = x.new_zeros(x.shape[0], taps.shape[1] - 1, x.shape[2]) if state is None else state["history"]
    packing = Packing(mask)
    joined, history = packing.prepend_history(history, x)
    return packing.unpack(_convolve_depthwise(joined[:, None], taps[:, None], (0, 0))), {"history": history}


def _sum_causal_grid(
    x: Tensor, taps: Tensor, size: int, grid: Grid, num_prefix: int, state: State | None
) -> tuple[Tensor, State]:
    """A slice is an image's row or a video's frame. The history is the window's earlier slices and the current one."""
    (batch, length, channels), slice_length, radius = x.shape, math.prod(grid[1:]), size // 2
    history = x.new_zeros(batch, radius * slice_length, channels) if state is None else state["history"]
    # The position is the shape of an empty tensor, so that reading it needs no device synchronisation.
    past_length = 0 if state is None else state["position"].shape[1]
    if is_dynamic_in_onnx(past_length) or (state is not None and is_dynamic_in_onnx(length)):
        raise UsageError(f"A stream on grid={grid} cannot be exported with a dynamic position. Export it as one call.")
    if state is not None and state["position"].shape[2:-1] != (*grid, num_prefix):
        raise UsageError("grid and num_prefix must be the same for every chunk of a stream.")
    if past_length + length > num_prefix + grid[0] * slice_length:
        raise UsageError(f"The stream has {past_length + length} tokens, which is past the end of grid={grid}.")

    prefix = min(length, max(num_prefix - past_length, 0))
    joined = torch.cat([history, x[:, prefix:]], dim=1)
    outputs = [x[:, :prefix] * taps[:, -1]] if prefix else []
    if prefix < length:
        slices = F.pad(joined, (0, 0, 0, -joined.shape[1] % slice_length)).unflatten(1, (-1, *grid[1:]))
        start, count = history.shape[1] % slice_length, length - prefix
        if slices.shape[1] == radius + 1:
            slices, start = _crop_around_chunk(slices, start, count, radius)
        inner_rank = len(grid) - 1
        kernel = F.pad(taps, (0, size**inner_rank // 2)).unflatten(1, (radius + 1, *[size] * inner_rank))
        outputs.append(_convolve_depthwise(slices, kernel, (0, *[radius] * inner_rank))[:, start : start + count])
    dropped_slices = joined.shape[1] // slice_length - radius
    position = x.new_empty(batch, past_length + length, *grid, num_prefix, 0)
    y = torch.cat(outputs, dim=1) if prefix else outputs[0]
    return y, {"history": joined[:, dropped_slices * slice_length :].clone(), "position": position}


def _crop_around_chunk(slices: Tensor, start: int, count: int, radius: int) -> tuple[Tensor, int]:
    """Crop slices (B, N, ..., C) to the windows of `count` tokens from `start` on in one slice, and update `start`."""
    cropped_start = 0
    for axis in range(2, slices.dim() - 1):
        stride = math.prod(slices.shape[axis + 1 : -1])
        first, last, start = start // stride, (start + count - 1) // stride, start % stride
        lower, upper = max(first - radius, 0), min(last + radius + 1, slices.shape[axis])
        slices = slices.narrow(axis, lower, upper - lower)
        cropped_start = cropped_start * (upper - lower) + first - lower
        if first != last:  # The chunk wraps around the later axes, so they stay whole.
            return slices, cropped_start * stride + start
    return slices, cropped_start
