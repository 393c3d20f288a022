"""Layers for recurrent mixers: causal scans in one or both directions, and a short convolution."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_int
from tokenmixers.mixers.context import Context, State
from tokenmixers.mixers.layers.padding import add_mean_to_prefix
from tokenmixers.ops.scan_order import merge_directions, order_seq_idx, split_directions
from tokenmixers.ops.short_convolution import short_convolution, update_history
from tokenmixers.ops.tensors import get_compute_dtype
from tokenmixers.utils.modules import fill_parameter


class Scan(nn.Module):
    """One direction of a recurrence: `forward(*inputs, mask, state)` returns y (B, T, C) and the next state.

    Each input is (B, T, any width). The mask is None, or has each sample's valid tokens first. The state is a dict with
    the keys of `state_shapes`. Its values are None if the scan starts from zero and its final state is not needed.

    For a mixer that declares `packs`, `forward` must also take `seq_idx=None`. It is passed only for packed sequences,
    as int32 (B, T) in the order of the scan, and never decreases along a row. The scan restarts from a zero state
    wherever it changes.
    """

    state_shapes: dict[str, tuple[int, ...]]
    """The shape of each tensor of the state, without the batch axis."""
    accepts_any_mask = False
    """True if padding may be anywhere in the mask, which saves moving it to the end."""
    is_finite_on_padding = False
    """True if trailing zeros give finite outputs with no mask, which is then needed only for the final state."""


class DirectionalScans(nn.Module):
    """A left-to-right `Scan` and, unless causal, a right-to-left one with separate weights. Their outputs are added.

    It moves padding to the end, reorders `seq_idx` with the tokens, and creates and validates the state. With both
    directions, a prefix token also gets the mean of the outputs after the prefix, so that it receives information that
    has decayed in the scans.
    """

    def __init__(self, create_scan: Callable[[], Scan], causal: bool) -> None:
        super().__init__()
        self.rightward, self.leftward = create_scan(), None if causal else create_scan()

    def forward(self, x: Tensor, *others: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        state, mask, input_count = self._get_initial_state(x, context, state), context.mask, 1 + len(others)
        # On a CPU every scan gets compacted and masked inputs, since stored bitstreams depend on the rounding.
        order_mask = None if self.rightward.accepts_any_mask and not x.is_cpu else mask
        ranks = None if order_mask is None else order_mask.cumsum(1)

        def create_keywords(reverse: bool) -> dict[str, Tensor]:
            seq_idx = context.seq_idx
            return {} if seq_idx is None else {"seq_idx": order_seq_idx(seq_idx, order_mask, ranks, reverse)}

        if self.leftward is None and order_mask is None:
            return self.rightward(x, *others, mask, state, **create_keywords(reverse=False))
        inputs = split_directions(x, order_mask, ranks, self.leftward is not None, *others)
        if ranks is not None:
            needs_mask = context.streaming or x.is_cpu or not self.rightward.is_finite_on_padding
            mask = torch.arange(x.shape[1], device=x.device) < ranks[:, -1:] if needs_mask else None
        y, next_state = self.rightward(*inputs[:input_count], mask, state, **create_keywords(reverse=False))
        if self.leftward is None:
            return merge_directions(y, None, order_mask, ranks), next_state
        reversed_mask = mask.flip(1) if mask is not None and ranks is None else mask
        reversed_y, _ = self.leftward(*inputs[input_count:], reversed_mask, state, **create_keywords(reverse=True))
        y = merge_directions(y, reversed_y, order_mask, ranks)
        if context.num_prefix:
            y = add_mean_to_prefix(y, context.mask, context.grid, context.num_prefix)
        return y, {}

    def _get_initial_state(self, x: Tensor, context: Context, state: State | None) -> State:
        shapes = self.rightward.state_shapes
        if not context.streaming:
            return dict.fromkeys(shapes)
        if state is None:
            return {
                key: x.new_zeros(x.shape[0], *shape, dtype=get_compute_dtype(x.dtype)) for key, shape in shapes.items()
            }
        is_flat = isinstance(state, dict) and all(isinstance(part, Tensor) for part in state.values())
        if not is_flat or {key: part.shape[1:] for key, part in state.items()} != shapes:
            raise UsageError(f"state is from a mixer of another class or size: expected {shapes} for each sample.")
        return state


def compute_next_history(history: Tensor | None, x: Tensor, mask: Tensor | None) -> Tensor | None:
    """The last N valid tokens of history (B, N, C) followed by x (B, T, C), or None if no history is kept."""
    return None if history is None else update_history(history, x, None if mask is None else mask.sum(1))


class ShortConvolution(nn.Module):
    """A causal depth-wise convolution and SiLU, initialised as `nn.Conv1d` is. `taps` is (size, channels)."""

    def __init__(self, channels: int, size: int, bias: bool) -> None:
        super().__init__()
        require_int(2, conv_size=size)
        self.taps = nn.Parameter(torch.empty(size, channels))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.history_shape = (size - 1, channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = len(self.taps) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self, x: Tensor, mask: Tensor | None, history: Tensor | None, seq_idx: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Convolve x (B, T, C), and return y and the next history. `mask` and `seq_idx` are those of a `Scan`."""
        return short_convolution(x, self.taps, self.bias, history, seq_idx)[0], compute_next_history(history, x, mask)


def sample_step_sizes(count: int) -> Tensor:
    """Return `count` step sizes dt, log-uniform from 0.001 to 0.1."""
    return 10 ** torch.empty(count).uniform_(-3, -1)


def init_step_bias(bias: Tensor) -> None:
    """Fill bias (C,) so that its softplus has the distribution of `sample_step_sizes`."""
    fill_parameter(bias, sample_step_sizes(len(bias)).expm1().log())
