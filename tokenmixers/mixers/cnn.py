"""A depth-wise convolution between 1x1 convolutions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_int
from tokenmixers.mixers.base import Capabilities, Context, Grid, Mixer, State
from tokenmixers.mixers.layers.window import count_taps, define_window_op, sum_windows
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.ops.linear import Linear


def _convolve_chunk(
    x: Tensor, taps: Tensor, bias: Tensor, size: int, causal: bool, context: Context, state: State | None
) -> tuple[Tensor, State]:
    x, state = sum_windows(F.gelu(x), taps, size, causal, context, state)
    return F.gelu(x + bias.to(x.dtype)), state


def _get_input_shapes(x: Tensor, taps: Tensor, *arguments: Any) -> list[Any]:
    grid, _, size, causal = arguments[-4:]
    tap_count = max(taps.shape[-1], size) if grid is None else count_taps(size, causal, len(grid))
    return [x.shape, (x.shape[2], tap_count), x.shape[2:], x.shape[:2], x.shape[:2]]


@define_window_op("ActivatedConvolution", _get_input_shapes)
def convolve_with_gelu(
    x: Tensor, taps: Tensor, bias: Tensor,
    mask: Tensor | None, seq_idx: Tensor | None, grid: Grid | None, num_prefix: int, size: int, causal: bool,
) -> Tensor:  # fmt: skip
    """GELU(depth-wise convolution of GELU(x) + bias), for x (B, T, C). The result is arbitrary on padding."""
    return _convolve_chunk(x, taps, bias, size, causal, Context(mask, grid, num_prefix, seq_idx=seq_idx), None)[0]


@register_mixer("cnn")
class CNN(Mixer):
    """The inverted bottleneck of MobileNetV2 (Sandler et al. 2018, arXiv 1801.04381), followed by a projection.

        y = output(reduce(GELU(depthwise_conv(GELU(expand(x))) + bias)))

    Args:
        kernel_size: The odd size k of the window, which is k x k on an image, k x k x k on a video, and k tokens
            without a grid.
        expansion: The ratio of the depth-wise convolution's channels to `dim`.
        grid_rank: The number of axes of the grids that the weights fit: 2 for images, or 3 for video.
    """

    capabilities = Capabilities(streams=True, uses_grid=True, video_grids=True, packs=True, exports_onnx=True)
    grid_rank = 2  # For modules that were pickled without this attribute.

    def __init__(
        self, dim: int = 512, causal: bool = True, kernel_size: int = 3, expansion: int = 2, grid_rank: int = 2
    ) -> None:
        super().__init__(dim, causal)
        require_int(1, expansion=expansion)
        self.kernel_size, self.grid_rank, hidden_dim = kernel_size, grid_rank, dim * expansion
        self.expand = Linear(dim, hidden_dim)
        self.taps = nn.Parameter(torch.empty(hidden_dim, count_taps(kernel_size, causal, grid_rank)))
        self.bias = nn.Parameter(torch.empty(hidden_dim))
        self.reduce = Linear(hidden_dim, dim)
        self.output = Linear(dim, dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.taps)
        nn.init.zeros_(self.bias)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        if context.grid is not None and len(context.grid) != self.grid_rank:
            raise UsageError(
                f"grid={context.grid} has {len(context.grid)} axes, but {self.get_label()} has weights for "
                f"grid_rank={self.grid_rank}. Create it with grid_rank={len(context.grid)}."
            )
        inputs, window = (self.expand(x), self.taps, self.bias), (self.kernel_size, self.causal)
        if context.streaming:
            y, state = _convolve_chunk(*inputs, *window, context, state)
        else:
            layout = (context.mask, context.seq_idx, context.grid, context.num_prefix)
            y, state = convolve_with_gelu(*inputs, *layout, *window), {}
        return self.output(self.reduce(y)), state
