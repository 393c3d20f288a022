"""Mamba. With causal=False each direction has its own convolution and scan, as in Vision Mamba (arXiv 2401.09417)."""

import math

import torch
from torch import Tensor, nn

from tokenmixers.errors import require_int
from tokenmixers.mixers.base import Capabilities, Context, Mixer, State
from tokenmixers.mixers.layers import DirectionalScans, Scan, ShortConvolution
from tokenmixers.mixers.layers.scans import init_step_bias
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.ops.fan_out import replicate_input
from tokenmixers.ops.linear import Linear
from tokenmixers.ops.selective_scan import selective_scan
from tokenmixers.ops.tensors import get_compute_dtype
from tokenmixers.utils.modules import fill_parameter


class SelectiveSSM(Scan):
    """The convolution and the gated scan of `Mamba`, in one direction. A_log is (N, channels)."""

    is_finite_on_padding = True

    def __init__(self, channels: int, state_size: int, conv_size: int, dt_rank: int) -> None:
        super().__init__()
        self.conv = ShortConvolution(channels, conv_size, bias=True)
        self.x_proj = Linear(channels, dt_rank + 2 * state_size, bias=False)
        self.dt_proj = Linear(dt_rank, channels)
        self.dt_proj.set_initializer("bias", init_step_bias)
        self.A_log, self.D = nn.Parameter(torch.empty(state_size, channels)), nn.Parameter(torch.empty(channels))
        self.split_sizes = (dt_rank, state_size, state_size)
        self.state_shapes = {"conv": self.conv.history_shape, "ssm": (state_size, channels)}
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_parameter(self.A_log, torch.arange(1.0, len(self.A_log) + 1).log()[:, None])
        nn.init.ones_(self.D)

    def forward(
        self, x: Tensor, z: Tensor, mask: Tensor | None, state: State, seq_idx: Tensor | None = None
    ) -> tuple[Tensor, State]:
        x, history = self.conv(x, mask, state["conv"], seq_idx)
        dt, B, C = self.x_proj(x).split_with_sizes(self.split_sizes, dim=2)
        A = -self.A_log.to(get_compute_dtype(x.dtype)).exp()
        y, *h = selective_scan(x, self.dt_proj(dt), A, B, C, self.D, z, state["ssm"], mask, seq_idx)
        return y, dict(zip(("conv", "ssm"), (history, *h), strict=False))


@register_mixer("mamba")
class Mamba(Mixer):
    """A selective state-space model (Gu and Dao 2023, arXiv 2312.00752). For each channel, with A = -exp(A_log):

        u = SiLU(conv(input(x)))
        d_t, B_t, C_t = x_proj(u_t),  dt_t = softplus(dt_proj(d_t))
        h_t = exp(dt_t A) h_{t-1} + dt_t B_t u_t
        y_t = output((C_t . h_t + D u_t) * SiLU(gate(x_t)))

    Args:
        state_size: N, the size of each channel's state h.
        expansion: The ratio of the scan's channels to `dim`.
        conv_size: The kernel size of the convolution.
        dt_rank: The size of d_t, by default `dim` / 16 rounded up.
    """

    capabilities = Capabilities(streams=True, packs=True, exports_onnx=True)

    def __init__(
        self,
        dim: int = 512,
        causal: bool = True,
        state_size: int = 16,
        expansion: int = 2,
        conv_size: int = 4,
        dt_rank: int | None = None,
    ) -> None:
        super().__init__(dim, causal)
        rank = math.ceil(dim / 16) if dt_rank is None else dt_rank
        require_int(1, state_size=state_size, expansion=expansion, dt_rank=rank)
        self.input, self.gate = (Linear(dim, expansion * dim, bias=False) for _ in range(2))
        self.scans = DirectionalScans(lambda: SelectiveSSM(expansion * dim, state_size, conv_size, rank), causal)
        self.output = Linear(expansion * dim, dim, bias=False)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        x, x_gate = replicate_input(x, 2)
        y, state = self.scans(self.input(x), self.gate(x_gate), context=context, state=state)
        return self.output(y), state

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if name.endswith(("A_log", ".D", "dt_proj.bias"))}
