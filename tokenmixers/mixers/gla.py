"""Gated linear attention. With causal=False each direction has its own forget gate."""

from torch import Tensor, nn

from tokenmixers.errors import require_int
from tokenmixers.mixers.base import Capabilities, Context, Mixer, State
from tokenmixers.mixers.layers import DirectionalScans, GatedNorm, Scan, count_heads
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.ops import wkv6
from tokenmixers.ops.fan_out import replicate_input
from tokenmixers.ops.head_elementwise import add_current_value, prepare_gated_attention
from tokenmixers.ops.linear import Linear


class GatedScan(Scan):
    """The forget gate and the recurrence of `GLA`, in one direction."""

    accepts_any_mask = True

    def __init__(self, dim: int, num_heads: int, key_size: int, decay_rank: int) -> None:
        super().__init__()
        self.decay = nn.Sequential(Linear(dim, decay_rank, bias=False), Linear(decay_rank, num_heads * key_size))
        self.num_heads, self.state_shapes = num_heads, {"wkv": (num_heads, key_size, dim // num_heads)}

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
        q, k, v, decay = (tensor.unflatten(2, (self.num_heads, -1)) for tensor in (q, k, v, self.decay(x)))
        r, log_w, diagonal_score = prepare_gated_attention(q, k, decay)
        zero_bonus, S = log_w.new_zeros(q.shape[2:]), state["wkv"]
        o, S = wkv6(r, k, v, log_w, zero_bonus, S, mask=mask, seq_idx=seq_idx, return_state=S is not None)
        return add_current_value(o, diagonal_score, v).flatten(2), {"wkv": S}


@register_mixer("gla")
class GLA(Mixer):
    """Gated linear attention (Yang et al. 2023, arXiv 2312.06635). For each head, with keys of size K:

        alpha_t = sigmoid(decay(x_t))^(1/16)
        S_t = diag(alpha_t) S_{t-1} + k_t^T v_t
        y_t = output(RMSNorm(q_t S_t / sqrt(K)) * SiLU(gate(x_t)))

    Args:
        num_heads: The number of heads. Pass either this or `head_size`.
        head_size: The size of the values, by default the divisor of `dim` nearest to 64. K is half of it, rounded up.
        decay_rank: The rank of the projection `decay`.
    """

    capabilities = Capabilities(streams=True, packs=True, exports_onnx=True)

    def __init__(
        self,
        dim: int = 512,
        causal: bool = True,
        num_heads: int | None = None,
        head_size: int | None = None,
        decay_rank: int = 16,
    ) -> None:
        super().__init__(dim, causal)
        require_int(1, decay_rank=decay_rank)
        self.num_heads = count_heads(dim, num_heads, head_size)
        self.key_size = (dim // self.num_heads + 1) // 2
        self.query, self.key = (Linear(dim, self.num_heads * self.key_size, bias=False) for _ in range(2))
        self.value, self.gate = (Linear(dim, dim, bias=False) for _ in range(2))
        self.scans = DirectionalScans(lambda: GatedScan(dim, self.num_heads, self.key_size, decay_rank), causal)
        self.norm = GatedNorm(dim // self.num_heads)
        self.output = Linear(dim, dim, bias=False)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        x, x_q, x_k, x_v, x_gate = replicate_input(x, 5)
        o, state = self.scans(x, self.query(x_q), self.key(x_k), self.value(x_v), context=context, state=state)
        return self.output(self.norm(o, self.gate(x_gate))), state
