"""The layers that Gated DeltaNet, KDA and DeltaProduct share."""

import torch
from torch import Tensor, nn

from tokenmixers.mixers.context import State
from tokenmixers.mixers.layers.scans import ShortConvolution, init_step_bias
from tokenmixers.utils.modules import fill_parameter


class QKVConvolutions(nn.ModuleDict):
    """A `ShortConvolution` each for q (B, T, dim) and for k and v (B, T, kv_dim)."""

    def __init__(self, dim: int, kv_dim: int, size: int) -> None:
        widths = {"q": dim, "k": kv_dim, "v": kv_dim}
        super().__init__({name: ShortConvolution(width, size, bias=False) for name, width in widths.items()})
        self.state_shapes = {name: (size - 1, width) for name, width in widths.items()}

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, state: State, seq_idx: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, State]:
        """Return q, k, v and a copy of `state` with the next histories."""
        state = dict(state)
        q, state["q"] = self["q"](q, mask, state["q"], seq_idx)
        k, state["k"] = self["k"](k, mask, state["k"], seq_idx)
        v, state["v"] = self["v"](v, mask, state["v"], seq_idx)
        return q, k, v, state


def init_forget_gate(A_log: Tensor, dt_bias: Tensor) -> None:
    """Fill A_log (H,) with the logarithm of a uniform sample from 1 to 16, and dt_bias as Mamba does."""
    fill_parameter(A_log, torch.empty(len(A_log)).uniform_(1, 16).log())
    init_step_bias(dt_bias)
