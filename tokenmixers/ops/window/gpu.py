"""Launchers for the window kernels. Both ops end with mask, seq_idx, grid, num_prefix, size and causal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.ops.gpu.neighbours import create_neighbour_table
from tokenmixers.ops.gpu.tiles import SAMPLE_REDUCTION, TileConfig, Tiling
from tokenmixers.ops.window import gpu_kernels as kernels

FORWARD = TileConfig(columns=128, max_tiles=8)
BACKWARD = TileConfig(columns=128, max_tiles=32)
_MAX_TAP_ELEMENTS = 5120
"""The most taps times tile elements for which a program's taps and their gradients fit in registers."""


@dataclass(frozen=True)
class WindowShape:
    """The compile-time constants of a window; `mixers/layers/window.py` describes the layout of the taps."""

    entries: int
    """In a row of the neighbour table."""
    tap_count: int
    first_tap: int
    tap_stride: int


class _WindowLauncher:
    def __init__(
        self, taps: Tensor | None, mask: Tensor | None, seq_idx: Tensor | None,
        grid: Any, num_prefix: int, size: int, causal: bool,
    ) -> None:  # fmt: skip
        entries = size ** len(grid) if grid is not None else 2 * size - 1 if causal else size
        tap_count = entries // 2 + 1 if causal else entries
        stride = tap_count if taps is None else taps.shape[1]
        self.shape = WindowShape(entries, tap_count, (stride - tap_count) // (1 if causal else 2), stride)
        is_causal_sequence = causal and grid is None  # Its prefix tokens are ordinary tokens.
        layout = (None, 0, entries) if is_causal_sequence else (grid, num_prefix, size)
        self.table_arguments: tuple[Any, ...] = (mask, seq_idx, *layout)
        self.has_mean = num_prefix > 0 and not causal

    def create_tiling(self, x: Tensor, config: TileConfig) -> Tiling:
        elements = config.elements
        while elements * self.shape.tap_count > _MAX_TAP_ELEMENTS and elements > 2 * config.columns:
            elements //= 2
        return Tiling(x, config._replace(elements=elements))

    def reduce_samples(self, kernel: Any, x: Tensor, *args: Any, rows: int) -> Tensor | None:
        """The result (B, rows, C) of one of the prefix kernels, or None if no token takes a mean."""
        if not self.has_mean:
            return None
        result = x.new_empty(x.shape[0], rows, x.shape[2], dtype=torch.float32)
        Tiling(x, SAMPLE_REDUCTION, tokens_per_program=x.shape[1]).launch(kernel, x, *args, result, WINDOW=self.shape)
        return result

    def forward(self, x: Tensor, taps: Tensor | None, bias: Tensor | None, saved: Tensor | None) -> Any:
        table, output = create_neighbour_table(x, *self.table_arguments), torch.empty_like(x)
        prefix_terms = self.reduce_samples(kernels.prefix_forward_kernel, x, table, taps, rows=2)
        arguments = (x, table, taps, bias, prefix_terms, output, saved, x.shape[1])
        self.create_tiling(x, FORWARD).launch(kernels.window_forward_kernel, *arguments, WINDOW=self.shape)
        return output, (table, saved)

    def backward(self, tiling: Tiling, d_sums: Tensor, scales: Tensor | None, table: Tensor, *args: Any) -> Tensor:
        d_mean = self.reduce_samples(kernels.prefix_backward_kernel, d_sums, scales, table, rows=1)
        dx, kernel = torch.empty_like(d_sums), kernels.window_backward_kernel
        tiling.launch(kernel, d_sums, scales, table, d_mean, dx, *args, dx.shape[1], WINDOW=self.shape)
        return dx


class ActivatedConvolution:
    @staticmethod
    def forward(x: Tensor, taps: Tensor, bias: Tensor, *layout: Any, save: bool) -> Any:
        # Inside the kernel, the first GELU would be evaluated once for each tap, which costs more than this pass.
        return _WindowLauncher(taps, *layout).forward(F.gelu(x), taps, bias, torch.empty_like(x) if save else None)

    @staticmethod
    def backward(x: Tensor, taps: Tensor, bias: Tensor, *layout: Any, saved: Any, d_outputs: Sequence[Tensor]) -> Any:
        window, (table, logits) = _WindowLauncher(taps, *layout), saved
        tiling, count, first = window.create_tiling(x, BACKWARD), window.shape.tap_count, window.shape.first_tap
        partial_sums, d_sums = (
            x.new_empty(tiling.token_blocks, count + 1, len(bias), dtype=torch.float32),
            torch.ops.aten.gelu_backward(*d_outputs, logits),
        )
        dx = window.backward(tiling, d_sums, None, table, x, taps, partial_sums)
        d_taps, d_bias = partial_sums.sum(0).split(count)
        return [dx, F.pad(d_taps.T, (first, taps.shape[1] - first - count)).contiguous(), d_bias[0]]


class WindowAverage:
    @staticmethod
    def forward(x: Tensor, *layout: Any, save: bool) -> Any:
        return _WindowLauncher(None, *layout).forward(x, None, None, x.new_empty(x.shape[:2], dtype=torch.float32))

    @staticmethod
    def backward(x: Tensor, *layout: Any, saved: Any, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        window, (table, scales) = _WindowLauncher(None, *layout), saved
        return [window.backward(window.create_tiling(x, FORWARD), d_outputs[0], scales, table, None, None, None)]
