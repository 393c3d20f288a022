"""Gated DeltaNet. With causal=False each direction has its own convolutions, decay and rate."""

import torch
from torch import Tensor, nn

from tokenmixers.mixers.base import Capabilities, Context, Mixer, State
from tokenmixers.mixers.layers import DirectionalScans, GatedNorm, Scan, count_heads
from tokenmixers.mixers.layers.delta_rule import QKVConvolutions, init_forget_gate
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.ops import wkv7
from tokenmixers.ops.fan_out import replicate_input
from tokenmixers.ops.head_elementwise import prepare_delta_rule
from tokenmixers.ops.linear import Linear


class GatedDeltaRule(Scan):
    """The convolutions and the recurrence of `GatedDeltaNet`, in one direction."""

    is_finite_on_padding = True

    def __init__(self, dim: int, num_heads: int, conv_size: int) -> None:
        super().__init__()
        self.convs = QKVConvolutions(dim, dim, conv_size)
        self.decay, self.rate = Linear(dim, num_heads, bias=False), Linear(dim, num_heads, bias=False)
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(num_heads)), nn.Parameter(torch.empty(num_heads))
        self.num_heads, head_size = num_heads, dim // num_heads
        self.state_shapes = self.convs.state_shapes | {"wkv": (num_heads, head_size, head_size)}
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_forget_gate(self.A_log, self.dt_bias)

    def forward(
        self,
        x: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        state: State,
        seq_idx: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        S = state["wkv"]
        q, k, v, state = self.convs(q, k, v, mask, state, seq_idx)
        q, k, v = (tensor.unflatten(2, (self.num_heads, -1)) for tensor in (q, k, v))
        r, k, log_w, a, b = prepare_delta_rule(q, k, self.decay(x), self.rate(x), self.A_log, self.dt_bias)
        o, state["wkv"] = wkv7(r, k, v, log_w, a, b, S, mask=mask, seq_idx=seq_idx, return_state=S is not None)
        return o.flatten(2), state


@register_mixer("gated_deltanet")
class GatedDeltaNet(Mixer):
    """The delta rule with a forget gate (Yang et al. 2024, arXiv 2412.06464). For each head of size N:

        q, k, v = SiLU(conv(query(x))), SiLU(conv(key(x))), SiLU(conv(value(x))), with q and k L2-normalised
        alpha_t = exp(-exp(A_log) softplus(decay(x_t) + dt_bias)),  beta_t = sigmoid(rate(x_t))
        S_t = alpha_t (I - beta_t k_t^T k_t) S_{t-1} + beta_t k_t^T v_t
        y_t = output(RMSNorm(q_t S_t / sqrt(N)) * SiLU(gate(x_t)))

    Args:
        num_heads: The number of heads. Pass either this or `head_size`.
        head_size: By default, the divisor of `dim` nearest to 64.
        conv_size: The kernel size of the convolutions.
    """

    capabilities = Capabilities(streams=True, packs=True, exports_onnx=True)

    def __init__(
        self,
        dim: int = 512,
        causal: bool = True,
        num_heads: int | None = None,
        head_size: int | None = None,
        conv_size: int = 4,
    ) -> None:
        super().__init__(dim, causal)
        self.num_heads = count_heads(dim, num_heads, head_size)
        self.query, self.key, self.value, self.gate, self.output = (Linear(dim, dim, bias=False) for _ in range(5))
        self.scans = DirectionalScans(lambda: GatedDeltaRule(dim, self.num_heads, conv_size), causal)
        self.norm = GatedNorm(dim // self.num_heads)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        x, x_q, x_k, x_v, x_gate = replicate_input(x, 5)
        o, state = self.scans(x, self.query(x_q), self.key(x_k), self.value(x_v), context=context, state=state)
        return self.output(self.norm(o, self.gate(x_gate))), state
