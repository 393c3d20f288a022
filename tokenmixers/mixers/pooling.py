"""Average pooling over neighbouring tokens."""

from torch import Tensor

from tokenmixers.mixers.base import Capabilities, Context, Grid, Mixer, State
from tokenmixers.mixers.layers.window import count_taps, define_window_op, sum_windows
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.ops.linear import Linear


def _average_chunk(x: Tensor, size: int, causal: bool, context: Context, state: State | None) -> tuple[Tensor, State]:
    next_state, tap_count = {}, count_taps(size, causal, 2 if context.grid is None else len(context.grid))

    def sum_unweighted(key: str, values: Tensor) -> Tensor:
        taps = values.new_ones(values.shape[2], tap_count)
        total, next_state[key] = sum_windows(values, taps, size, causal, context, None if state is None else state[key])
        return total

    count = sum_unweighted("count", x.new_ones(*x.shape[:2], 1))
    return sum_unweighted("sum", x) / count.clamp(min=1), next_state


@define_window_op("WindowAverage", lambda x, *_: [x.shape, x.shape[:2], x.shape[:2]])
def average_windows(
    x: Tensor, mask: Tensor | None, seq_idx: Tensor | None, grid: Grid | None, num_prefix: int, size: int, causal: bool
) -> Tensor:
    """The mean of the valid tokens in each window of x (B, T, C). The result is arbitrary on padding."""
    return _average_chunk(x, size, causal, Context(mask, grid, num_prefix, seq_idx=seq_idx), None)[0]


@register_mixer("pooling")
class Pooling(Mixer):
    """The average pool of PoolFormer (Yu et al. 2021, arXiv 2111.11418), between two projections.

        y_t = output(mean of input(x_s) over the valid tokens s in the window of t)

    Args:
        kernel_size: The odd size k of the window, which is k x k on an image, k x k x k on a video, and k tokens
            without a grid.
    """

    capabilities = Capabilities(streams=True, uses_grid=True, video_grids=True, packs=True, exports_onnx=True)

    def __init__(self, dim: int = 512, causal: bool = True, kernel_size: int = 3) -> None:
        super().__init__(dim, causal)
        self.kernel_size, self.tap_count = kernel_size, count_taps(kernel_size, causal)
        self.input = Linear(dim, dim)
        self.output = Linear(dim, dim)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        x, window = self.input(x), (self.kernel_size, self.causal)
        if context.streaming:
            y, state = _average_chunk(x, *window, context, state)
        else:
            y, state = average_windows(x, context.mask, context.seq_idx, context.grid, context.num_prefix, *window), {}
        return self.output(y), state
