"""Eagle's time mix (RWKV-5.2)."""

import torch.nn.functional as F
from torch import Tensor

from tokenmixers.mixers.base import Context
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.mixers.rwkv.layer import (
    LayerOutput,
    MultiHeadLayer,
    create_parameter,
    create_projection,
    promote_to_float32,
)
from tokenmixers.mixers.rwkv.shift import Shift, lerp_tokens
from tokenmixers.ops import wkv6
from tokenmixers.ops.rwkv_elementwise import normalize_and_gate
from tokenmixers.utils.modules import fill_parameter


@register_mixer("eagle", aliases=["rwkv5"])
class Eagle(MultiHeadLayer):
    """RWKV-5.2 time mix: a matrix state for each head, with a learned, constant decay.

    Peng et al., "Eagle and Finch: RWKV with Matrix-Valued States and Dynamic Recurrence" (arXiv 2404.05892). Vectors
    are rows, `*` is elementwise, c is each of r, k, v and g, and (4) holds for each head:

        (1)  x_c = x_t + (x_{t-1} - x_t) * mu_c               mu_c = 1 - time_mix_c
        (2)  c_t = x_c W_c
        (3)  w   = exp(-exp(omega))                           omega = time_decay
        (4)  y_t = r_t (S_{t-1} + diag(u) k_t^T v_t)          u = time_faaaa
             S_t = diag(w) S_{t-1} + k_t^T v_t
        (5)  o_t = (GroupNorm(y_t) * SiLU(g_t)) W_o           one group for each head

    Args:
        num_heads: the number of heads. Give this or `head_size`.
        head_size: by default the divisor of `dim` nearest to 64.
        layer_index: the layer's index in its stack, on which the initialisation depends.
        num_layers: the depth of that stack.
    """

    def __init__(
        self,
        dim: int = 512,
        causal: bool = True,
        num_heads: int | None = None,
        head_size: int | None = None,
        layer_index: int = 0,
        num_layers: int = 1,
    ) -> None:
        super().__init__(dim, causal, num_heads, head_size, layer_index, num_layers)
        self.gate = create_projection(dim, dim)
        self.time_decay, self.time_faaaa = create_parameter(dim), create_parameter(dim)
        self.time_mix_r, self.time_mix_k, self.time_mix_v, self.time_mix_g = (create_parameter(dim) for _ in range(4))
        self.initialize_weights(orthogonal_gains={self.receptance: 1.0, self.key: 0.1, self.value: 1.0, self.gate: 0.1})

    def compute_output(self, x: Tensor, shift: Shift, context: Context, state: Tensor | None) -> LayerOutput:
        mu = (1 - self.time_mix_r, 1 - self.time_mix_k, 1 - self.time_mix_v, 1 - self.time_mix_g)
        x_r, x_k, x_v, x_g = lerp_tokens(x, *shift, *mu)  # (1)
        r, k, v, g = self.receptance(x_r), self.key(x_k), self.value(x_v), self.gate(x_g)  # (2)
        log_w = -promote_to_float32(self.time_decay).exp()  # (3)
        r, k, v, log_w, u = self.split_heads(r, k, v, log_w, self.time_faaaa)
        y, state = wkv6(r, k, v, log_w, u, state, **self.get_scan_options(context))  # (4)
        norm = self.get_norm_parameters()
        gated = normalize_and_gate(y, g, *norm) if norm else self.apply_norm(y) * F.silu(g)  # (5)
        return self.output(gated), state

    def reset_parameters(self) -> None:
        terms = self.compute_init_terms()
        fill_parameter(self.time_decay, -6 + 5 * terms.channel_ramp ** (0.7 + 1.3 * terms.depth_ratio))
        fill_parameter(self.time_faaaa, terms.depth_ratio * (1 - terms.channel_ramp) + 0.1 * terms.zigzag)
        fill_parameter(self.time_mix_r, terms.channel_ratio ** (terms.remaining_ratio / 2))
        fill_parameter(self.time_mix_k, terms.channel_ratio**terms.remaining_ratio)
        fill_parameter(self.time_mix_v, terms.channel_ratio**terms.remaining_ratio + 0.3 * terms.depth_ratio)
        fill_parameter(self.time_mix_g, terms.channel_ratio ** (terms.remaining_ratio / 2))
