"""Multi-scale structural similarity (Wang, Simoncelli and Bovik 2003), with the conventions of pytorch-msssim."""

import torch
import torch.nn.functional as F
from torch import Tensor

STANDARD_WINDOW = 11
_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
_WINDOW_SIGMA = 1.5
_LUMINANCE_CONSTANT, _CONTRAST_CONSTANT = 0.01**2, 0.03**2  # for samples in [0, 1]
# Strips of rows stay in the CPU's cache, which is several times faster than filtering whole planes.
_CPU_STRIP_ROWS, _GPU_STRIP_ROWS = 32, 512


def select_ms_ssim_window(height: int, width: int) -> int | None:
    """The largest odd window, of 3 to 11, that fits a plane after MS-SSIM's four halvings."""
    return next((window for window in range(STANDARD_WINDOW, 1, -2) if min(height, width) > 16 * (window - 1)), None)


def compute_ms_ssim(original: Tensor, decoded: Tensor, peak: int) -> Tensor:
    """The MS-SSIM (N,) of planes (N, H, W) with samples from 0 to `peak`. It is NaN if no window fits them."""
    window_size = select_ms_ssim_window(*original.shape[1:])
    if window_size is None:
        return torch.full(original.shape[:1], torch.nan, device=original.device)
    # CUDA may filter float32 in TF32, which is too coarse for the variances.
    dtype = torch.float64 if original.is_cuda else torch.float32
    offsets = torch.arange(window_size, dtype=dtype, device=original.device) - window_size // 2
    window = (-offsets.square() / (2 * _WINDOW_SIGMA**2)).softmax(0)
    # SSIM in terms of the sum and the difference of the planes takes four local means instead of five.
    planes = torch.stack([original, original]).to(dtype, memory_format=torch.contiguous_format)
    planes[0] += decoded
    planes[1] -= decoded
    planes /= peak
    *finer_weights, coarsest_weight = _SCALE_WEIGHTS
    factors = []
    for weight in finer_weights:
        factors.append(_compute_mean_similarity(planes, window, includes_luminance=False).relu() ** weight)
        planes = F.avg_pool2d(planes, 2, padding=(planes.shape[2] % 2, planes.shape[3] % 2))
    factors.append(_compute_mean_similarity(planes, window, includes_luminance=True).relu() ** coarsest_weight)
    return torch.stack(factors).prod(0)


def _compute_mean_similarity(planes: Tensor, window: Tensor, includes_luminance: bool) -> Tensor:
    """float64 (N,): the mean over all window positions, from the sum and the difference (2, N, H, W)."""
    margin, strip_rows = len(window) - 1, _GPU_STRIP_ROWS if planes.is_cuda else _CPU_STRIP_ROWS
    _, plane_count, height, width = planes.shape
    strip_rows = min(strip_rows, height - margin)
    # Column j of this banded matrix holds the window in rows j to j + margin.
    row_filter = F.pad(window, (strip_rows - 1, strip_rows - 1)).unfold(0, strip_rows, 1).flip(1)
    total = planes.new_zeros(plane_count, dtype=torch.float64)
    for top in range(0, height - margin, strip_rows):
        strip = planes[:, :, top : top + strip_rows + margin]
        row_count = strip.shape[2] - margin
        moments = torch.cat([strip, strip.square()]).flatten(0, 1).mT @ row_filter[: strip.shape[2], :row_count]
        # (4 N, W, rows) is the channels-last layout of a depthwise convolution with the rows as channels.
        kernel = window.expand(row_count, 1, 1, -1)
        moments = F.conv2d(moments[:, None].permute(0, 3, 1, 2), kernel, groups=row_count)
        means, mean_squares = moments.unflatten(0, (2, 2, plane_count))
        squared_means = means.square()
        similarity = _compare_moments(mean_squares - squared_means, _CONTRAST_CONSTANT)
        if includes_luminance:
            similarity *= _compare_moments(squared_means, _LUMINANCE_CONSTANT)
        total += similarity.sum((1, 2, 3))
    return total / ((height - margin) * (width - margin))


def _compare_moments(moments: Tensor, constant: float) -> Tensor:
    """SSIM's (2 xy + c) / (xx + yy + c), from the second moments (2, ...) of x + y and of x - y."""
    of_sum, of_difference = moments
    shifted = of_sum + 2 * constant
    return (shifted - of_difference).div_(shifted.add_(of_difference))
