"""Finch's time mix (RWKV-6)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.errors import require_int
from tokenmixers.mixers.base import Context
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.mixers.rwkv.layer import LayerOutput, MultiHeadLayer, create_parameter, create_projection
from tokenmixers.mixers.rwkv.shift import Shift, ddlerp_tokens
from tokenmixers.ops import wkv6
from tokenmixers.ops.linear import linear
from tokenmixers.ops.rwkv_elementwise import cast_factors, compute_finch_decay, normalize_and_gate
from tokenmixers.utils.modules import fill_parameter


@register_mixer("finch", aliases=["rwkv6"])
class Finch(MultiHeadLayer):
    """RWKV-6 time mix: Eagle with a token shift and a decay that depend on the data.

    Peng et al., "Eagle and Finch: RWKV with Matrix-Valued States and Dynamic Recurrence" (arXiv 2404.05892). Vectors
    are rows, `*` is elementwise, c is each of w, k, v, r and g, and (4) holds for each head:

        (1)  lora_c(x)      = lambda_c + tanh(x A_c) B_c
             ddlerp_c(a, b) = a + (b - a) * lora_c(a + (b - a) * mu_x)
             x_c            = ddlerp_c(x_t, x_{t-1})
        (2)  r_t, k_t, v_t, g_t = x_r W_r, x_k W_k, x_v W_v, x_g W_g
        (3)  w_t = exp(-exp(lambda_d + tanh(x_w A_d) B_d))
        (4)  y_t = r_t (S_{t-1} + diag(u) k_t^T v_t)
             S_t = diag(w_t) S_{t-1} + k_t^T v_t
        (5)  o_t = (GroupNorm(y_t) * SiLU(g_t)) W_o, with one group for each head

    Unrolled, (4) is y_t = r_t (diag(u) k_t^T v_t + sum_{i<t} diag(w_{i+1} * ... * w_{t-1}) k_i^T v_i).

    Args:
        num_heads: the number of heads. Give this or `head_size`.
        head_size: by default the divisor of `dim` nearest to 64.
        mix_rank: the rank of each A_c and B_c.
        decay_rank: the rank of A_d and B_d.
        layer_index: the layer's index in its stack, on which the initialisation depends.
        num_layers: the depth of that stack.
    """

    def __init__(
        self,
        dim: int = 512,
        causal: bool = True,
        num_heads: int | None = None,
        head_size: int | None = None,
        mix_rank: int = 32,
        decay_rank: int = 64,
        layer_index: int = 0,
        num_layers: int = 1,
    ) -> None:
        super().__init__(dim, causal, num_heads, head_size, layer_index, num_layers)
        require_int(1, mix_rank=mix_rank, decay_rank=decay_rank)
        self.gate = create_projection(dim, dim)
        self.time_decay, self.time_faaaa = create_parameter(dim), create_parameter(dim)
        self.time_maa_x, self.time_maa_w, self.time_maa_k = (create_parameter(dim) for _ in range(3))
        self.time_maa_v, self.time_maa_r, self.time_maa_g = (create_parameter(dim) for _ in range(3))
        self.time_maa_w1, self.time_maa_w2 = create_parameter(dim, 5 * mix_rank), create_parameter(5, mix_rank, dim)
        self.time_decay_w1, self.time_decay_w2 = create_parameter(dim, decay_rank), create_parameter(decay_rank, dim)
        self.initialize_weights(orthogonal_gains={self.receptance: 1.0, self.key: 0.1, self.value: 1.0, self.gate: 0.1})

    def compute_output(self, x: Tensor, shift: Shift, context: Context, state: Tensor | None) -> LayerOutput:
        # The paper's names for the parameters. a_c and b_c hold the five A_c and the five B_c.
        mu_x, lambda_d = self.time_maa_x, self.time_decay
        lambda_c = (self.time_maa_w, self.time_maa_k, self.time_maa_v, self.time_maa_r, self.time_maa_g)
        a_c, b_c, a_d, b_d = cast_factors(self.time_maa_w1, self.time_maa_w2, self.time_decay_w1, self.time_decay_w2)

        x_w, x_k, x_v, x_r, x_g = ddlerp_tokens(x, *shift, mu_x, a_c, b_c, *lambda_c)  # (1)
        r, k, v, g = self.receptance(x_r), self.key(x_k), self.value(x_v), self.gate(x_g)  # (2)
        log_w = compute_finch_decay(torch.tanh(linear(x_w, a_d.T)), b_d, lambda_d)  # (3)
        r, k, v, log_w, u = self.split_heads(r, k, v, log_w, self.time_faaaa)
        y, state = wkv6(r, k, v, log_w, u, state, **self.get_scan_options(context))  # (4)
        norm = self.get_norm_parameters()
        gated = normalize_and_gate(y, g, *norm) if norm else self.apply_norm(y) * F.silu(g)  # (5)
        return self.output(gated), state

    def reset_parameters(self) -> None:
        terms = self.compute_init_terms()
        fill_parameter(self.time_decay, -6 + 5 * terms.channel_ramp ** (0.7 + 1.3 * terms.depth_ratio))
        fill_parameter(self.time_faaaa, terms.depth_ratio * (1 - terms.channel_ramp) + 0.1 * terms.zigzag)
        for mu in (self.time_maa_x, self.time_maa_w, self.time_maa_k):
            fill_parameter(mu, 1 - terms.channel_ratio**terms.remaining_ratio)
        fill_parameter(self.time_maa_v, 1 - (terms.channel_ratio**terms.remaining_ratio + 0.3 * terms.depth_ratio))
        for mu in (self.time_maa_r, self.time_maa_g):
            fill_parameter(mu, 1 - terms.channel_ratio ** (terms.remaining_ratio / 2))
        for first, second in ((self.time_maa_w1, self.time_maa_w2), (self.time_decay_w1, self.time_decay_w2)):
            self.init_first_factor(first)
            nn.init.uniform_(second, -0.01, 0.01)

    def get_first_factors(self) -> list[Tensor]:
        return [self.time_maa_w1, self.time_decay_w1]
