"""Kimi Delta Attention. With causal=False each direction has its own convolutions, A_log and dt_bias."""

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


def _create_low_rank(dim: int, rank: int) -> nn.Sequential:
    return nn.Sequential(Linear(dim, rank, bias=False), Linear(rank, dim, bias=False))


class ChannelGatedDeltaRule(Scan):
    """The convolutions and the recurrence of `KDA`, in one direction."""

    is_finite_on_padding = True

    def __init__(self, dim: int, num_heads: int, conv_size: int) -> None:
        super().__init__()
        self.num_heads, head_size = num_heads, dim // num_heads
        self.convs = QKVConvolutions(dim, dim, conv_size)
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(num_heads)), nn.Parameter(torch.empty(dim))
        self.state_shapes = self.convs.state_shapes | {"wkv": (num_heads, head_size, head_size)}
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_forget_gate(self.A_log, self.dt_bias)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor,
        mask: Tensor | None, state: State, seq_idx: Tensor | None = None,
    ) -> tuple[Tensor, State]:  # fmt: skip
        S = state["wkv"]
        q, k, v, state = self.convs(q, k, v, mask, state, seq_idx)
        channels = (q, k, v, decay, self.dt_bias)
        q, k, v, decay, dt_bias = (tensor.unflatten(-1, (self.num_heads, -1)) for tensor in channels)
        r, k, log_w, a, b = prepare_delta_rule(q, k, decay, rate, self.A_log, dt_bias)
        o, state["wkv"] = wkv7(r, k, v, log_w, a, b, S, mask=mask, seq_idx=seq_idx, return_state=S is not None)
        return o.flatten(2), state


@register_mixer("kda")
class KDA(Mixer):
    """Kimi Delta Attention: the delta rule with a forget gate for each channel (Kimi Team 2025, arXiv 2510.26692).

    For each head of size N, where the projections `decay` and `gate` have rank N:

        q, k, v = SiLU(conv(query(x))), SiLU(conv(key(x))), SiLU(conv(value(x))), with q and k L2-normalised
        alpha_t = exp(-exp(A_log) softplus(decay(x_t) + dt_bias)),  beta_t = sigmoid(rate(x_t))
        S_t = (I - beta_t k_t^T k_t) diag(alpha_t) S_{t-1} + beta_t k_t^T v_t
        y_t = output(RMSNorm(q_t S_t / sqrt(N)) * sigmoid(gate(x_t)))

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
        self.query, self.key, self.value, self.output = (Linear(dim, dim, bias=False) for _ in range(4))
        self.decay, self.gate = (_create_low_rank(dim, dim // self.num_heads) for _ in range(2))
        self.rate = Linear(dim, self.num_heads, bias=False)
        self.scans = DirectionalScans(lambda: ChannelGatedDeltaRule(dim, self.num_heads, conv_size), causal)
        self.norm = GatedNorm(dim // self.num_heads, activation="sigmoid")

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        x_q, x_k, x_v, x_decay, x_rate, x_gate = replicate_input(x, 6)
        inputs = (self.query(x_q), self.key(x_k), self.value(x_v), self.decay(x_decay), self.rate(x_rate))
        o, state = self.scans(*inputs, context=context, state=state)
        return self.output(self.norm(o, self.gate(x_gate))), state
