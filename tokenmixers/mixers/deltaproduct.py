"""DeltaProduct. With causal=False each direction has its own convolutions, A_log and dt_bias."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.errors import require_bool, require_int
from tokenmixers.mixers.base import Capabilities, Context, Mixer, State
from tokenmixers.mixers.layers import DirectionalScans, GatedNorm, Scan, count_heads
from tokenmixers.mixers.layers.delta_rule import QKVConvolutions, init_forget_gate
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.ops import wkv7
from tokenmixers.ops.fan_out import replicate_input
from tokenmixers.ops.head_elementwise import prepare_delta_rule
from tokenmixers.ops.linear import Linear


class HouseholderProduct(Scan):
    """The convolutions and the recurrence of `DeltaProduct`, in one direction. A token is `steps` steps of `wkv7`."""

    is_finite_on_padding = True

    def __init__(
        self, dim: int, num_heads: int, steps: int, max_rate: float, forget_gate: bool, conv_size: int | None
    ) -> None:
        super().__init__()
        self.num_heads, self.steps, self.max_rate, head_size = num_heads, steps, max_rate, dim // num_heads
        self.convs = None if conv_size is None else QKVConvolutions(dim, steps * dim, conv_size)
        self.state_shapes = {"wkv": (num_heads, head_size, head_size)}
        if self.convs is not None:
            self.state_shapes |= self.convs.state_shapes
        self.forget_gate = forget_gate
        if forget_gate:
            self.A_log, self.dt_bias = nn.Parameter(torch.empty(num_heads)), nn.Parameter(torch.empty(num_heads))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.forget_gate:
            init_forget_gate(self.A_log, self.dt_bias)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor,
        mask: Tensor | None, state: State, seq_idx: Tensor | None = None,
    ) -> tuple[Tensor, State]:  # fmt: skip
        S, state, heads, steps = state["wkv"], dict(state), self.num_heads, self.steps
        if self.convs:
            q, k, v, state = self.convs(q, k, v, mask, state, seq_idx)
        else:
            q, k, v = F.silu(q), F.silu(k), F.silu(v)
        parameters = [self.A_log, self.dt_bias] if self.forget_gate else [rate.new_zeros(heads)] * 2
        q = q.unflatten(2, (heads, -1)).repeat_interleave(steps, 1)
        k, v = (tensor.unflatten(2, (steps, heads, -1)).flatten(1, 2) for tensor in (k, v))
        decay, rate = (tensor.unflatten(2, (steps, heads)).flatten(1, 2) for tensor in (decay, rate))
        mask, seq_idx = (None if tensor is None else tensor.repeat_interleave(steps, 1) for tensor in (mask, seq_idx))
        r, k, log_w, a, b = prepare_delta_rule(q, k, decay, rate, *parameters, self.max_rate)
        o, state["wkv"] = wkv7(r, k, v, log_w, a, b, S, mask=mask, seq_idx=seq_idx, return_state=S is not None)
        return o[:, steps - 1 :: steps].flatten(2), state


@register_mixer("deltaproduct")
class DeltaProduct(Mixer):
    """Several steps of the delta rule for each token (Siems et al. 2025, arXiv 2502.10297). For each head of size N:

        q, k, v = SiLU(conv(query(x))), SiLU(conv(key(x))), SiLU(conv(value(x))), with q and k L2-normalised
        alpha_t = exp(-exp(A_log) softplus(decay(x_t) + dt_bias)),  beta_t = 2 sigmoid(rate(x_t))
        S <- alpha_t S
        S <- (I - beta_tj k_tj^T k_tj) S + beta_tj k_tj^T v_tj,  for j = 1, ..., num_householder
        y_t = output(RMSNorm(q_t S / sqrt(N)) * SiLU(gate(x_t)))

    Args:
        num_heads: The number of heads. Pass either this or `head_size`.
        head_size: By default, the divisor of `dim` nearest to 64.
        num_householder: The number of steps for each token. Each has its own key, value and rate beta.
        negative_eigenvalues: If True, beta is up to 2, so that a step can be a reflection. If False, it is up to 1.
        forget_gate: If False, alpha is 1.
        conv_size: The kernel size of the convolutions. None removes them, and keeps the SiLU.
    """

    capabilities = Capabilities(streams=True, packs=True, exports_onnx=True)

    def __init__(
        self,
        dim: int = 512,
        causal: bool = True,
        num_heads: int | None = None,
        head_size: int | None = None,
        num_householder: int = 2,
        negative_eigenvalues: bool = True,
        forget_gate: bool = True,
        conv_size: int | None = 4,
    ) -> None:
        super().__init__(dim, causal)
        require_int(1, num_householder=num_householder)
        require_bool(negative_eigenvalues=negative_eigenvalues, forget_gate=forget_gate)
        self.num_heads = count_heads(dim, num_heads, head_size)
        self.query, self.gate, self.output = (Linear(dim, dim, bias=False) for _ in range(3))
        self.key, self.value = (Linear(dim, num_householder * dim, bias=False) for _ in range(2))
        self.rate = Linear(dim, num_householder * self.num_heads, bias=False)
        self.decay = Linear(dim, self.num_heads, bias=False) if forget_gate else None
        options = (num_householder, 2.0 if negative_eigenvalues else 1.0, forget_gate, conv_size)
        self.scans = DirectionalScans(lambda: HouseholderProduct(dim, self.num_heads, *options), causal)
        self.norm = GatedNorm(dim // self.num_heads)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        x_q, x_k, x_v, x_rate, x_gate, *x_decay = replicate_input(x, 5 if self.decay is None else 6)
        rate = self.rate(x_rate)
        # A logit of -inf is no decay. With a forget gate, only a token's first step decays the state.
        if self.decay is None:
            decay = torch.full_like(rate, -torch.inf)
        else:
            decay = F.pad(self.decay(*x_decay), (0, rate.shape[2] - self.num_heads), value=-torch.inf)
        inputs = (self.query(x_q), self.key(x_k), self.value(x_v), decay, rate)
        o, state = self.scans(*inputs, context=context, state=state)
        return self.output(self.norm(o, self.gate(x_gate))), state
