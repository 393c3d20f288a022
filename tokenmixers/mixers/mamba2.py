"""Mamba-2. With causal=False each direction has its own convolutions, A_log, dt_bias and D."""

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_int
from tokenmixers.mixers.base import Capabilities, Context, Mixer, State
from tokenmixers.mixers.layers import DirectionalScans, Scan, ShortConvolution, count_heads
from tokenmixers.mixers.layers.scans import init_step_bias
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.ops.fan_out import replicate_input
from tokenmixers.ops.head_elementwise import normalize_after_gate
from tokenmixers.ops.linear import Linear
from tokenmixers.ops.ssd import ssd_scan
from tokenmixers.utils.modules import fill_parameter


class ScalarDecaySSM(Scan):
    """The convolutions and the recurrence of `Mamba2`, in one direction."""

    is_finite_on_padding = True

    def __init__(self, num_heads: int, head_size: int, num_groups: int, state_size: int, conv_size: int) -> None:
        super().__init__()
        widths = {"u": num_heads * head_size, "B": num_groups * state_size, "C": num_groups * state_size}
        self.convs = nn.ModuleDict(
            {name: ShortConvolution(width, conv_size, bias=True) for name, width in widths.items()}
        )
        self.A_log, self.dt_bias, self.D = (nn.Parameter(torch.empty(num_heads)) for _ in range(3))
        self.num_heads, self.num_groups = num_heads, num_groups
        self.state_shapes = {name: (conv_size - 1, width) for name, width in widths.items()}
        self.state_shapes["ssm"] = (num_heads, state_size, head_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_parameter(self.A_log, torch.empty(self.num_heads).uniform_(1, 16).log())
        init_step_bias(self.dt_bias)
        nn.init.ones_(self.D)

    def forward(
        self, u: Tensor, B: Tensor, C: Tensor, step: Tensor,
        mask: Tensor | None, state: State, seq_idx: Tensor | None = None,
    ) -> tuple[Tensor, State]:  # fmt: skip
        S, state = state["ssm"], dict(state)
        u, state["u"] = self.convs["u"](u, mask, state["u"], seq_idx)
        B, state["B"] = self.convs["B"](B, mask, state["B"], seq_idx)
        C, state["C"] = self.convs["C"](C, mask, state["C"], seq_idx)
        u, (B, C) = u.unflatten(2, (self.num_heads, -1)), (part.unflatten(2, (self.num_groups, -1)) for part in (B, C))
        mask = None if S is None else mask  # The padding follows the valid tokens, so it affects only the final state.
        y, *final_state = ssd_scan(u, B, C, step, self.A_log, self.dt_bias, self.D, seq_idx, S, mask)
        state["ssm"] = final_state[0] if final_state else None
        return y.flatten(2), state


@register_mixer("mamba2")
class Mamba2(Mixer):
    """A state-space model with one decay for each head (Dao and Gu 2024, arXiv 2405.21060). For each head:

        u, B, C = SiLU(conv(input(x))), SiLU(conv(B_proj(x))), SiLU(conv(C_proj(x)))
        dt_t = softplus(dt_proj(x_t) + dt_bias),  A = -exp(A_log)
        S_t = exp(dt_t A) S_{t-1} + dt_t B_t^T u_t
        y_t = output(RMSNorm((C_t S_t + D u_t) * SiLU(gate(x_t))))

    Args:
        num_heads: The number of heads, which divide the `expansion * dim` channels of u. Pass this or `head_size`.
        head_size: By default, the divisor of `expansion * dim` nearest to 64.
        state_size: The size of B and C.
        expansion: The ratio of the channels of u to `dim`.
        num_groups: The heads of one group share B and C, and are normalised together.
        conv_size: The kernel size of the convolutions.
    """

    capabilities = Capabilities(streams=True, packs=True, exports_onnx=True)

    def __init__(
        self,
        dim: int = 512,
        causal: bool = True,
        num_heads: int | None = None,
        head_size: int | None = None,
        state_size: int = 128,
        expansion: int = 2,
        num_groups: int = 1,
        conv_size: int = 4,
    ) -> None:
        super().__init__(dim, causal)
        require_int(1, state_size=state_size, expansion=expansion, num_groups=num_groups)
        width = expansion * dim
        self.num_heads, self.num_groups = count_heads(width, num_heads, head_size, "expansion * dim"), num_groups
        if self.num_heads % num_groups:
            raise UsageError(f"num_groups={num_groups} does not divide num_heads={self.num_heads}.")
        self.input, self.gate = (Linear(dim, width, bias=False) for _ in range(2))
        self.B_proj, self.C_proj = (Linear(dim, num_groups * state_size, bias=False) for _ in range(2))
        self.dt_proj = Linear(dim, self.num_heads, bias=False)
        sizes = (self.num_heads, width // self.num_heads, num_groups, state_size, conv_size)
        self.scans = DirectionalScans(lambda: ScalarDecaySSM(*sizes), causal)
        self.norm_weight = nn.Parameter(torch.ones(width))
        self.output = Linear(width, dim, bias=False)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.norm_weight)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        x_u, x_B, x_C, x_dt, x_gate = replicate_input(x, 5)
        inputs = (self.input(x_u), self.B_proj(x_B), self.C_proj(x_C), self.dt_proj(x_dt))
        y, state = self.scans(*inputs, context=context, state=state)
        y, gate = (tensor.unflatten(2, (self.num_groups, -1)) for tensor in (y, self.gate(x_gate)))
        return self.output(normalize_after_gate(y, gate, self.norm_weight).flatten(2)), state
