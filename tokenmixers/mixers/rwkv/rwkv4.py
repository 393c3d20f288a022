"""RWKV-4's time mix."""

import math

from torch import Tensor

from tokenmixers.mixers.base import Context
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.mixers.rwkv.layer import (
    LayerOutput,
    RWKVLayer,
    create_parameter,
    create_projection,
    promote_to_float32,
)
from tokenmixers.mixers.rwkv.shift import Shift, lerp_tokens
from tokenmixers.ops import wkv4
from tokenmixers.ops.linear import Linear
from tokenmixers.ops.rwkv_elementwise import apply_sigmoid_gate
from tokenmixers.utils.modules import fill_parameter


@register_mixer("rwkv4")
class RWKV4(RWKVLayer):
    """RWKV-4 time mix: a gated, exponentially weighted average in each channel.

    Peng et al., "RWKV: Reinventing RNNs for the Transformer Era" (arXiv 2305.13048). `*` is elementwise, and c is each
    of r, k and v:

        (1)  x_c   = mu_c * x_t + (1 - mu_c) * x_{t-1}
        (2)  c_t   = x_c W_c
        (3)  log_w = -exp(time_decay),  u = time_first
        (4)  wkv_t = (sum_{i<t} exp((t-1-i) log_w + k_i) * v_i + exp(u + k_t) * v_t)
                   / (sum_{i<t} exp((t-1-i) log_w + k_i)       + exp(u + k_t))
        (5)  o_t   = (sigmoid(r_t) * wkv_t) W_o

    Args:
        layer_index: the layer's index in its stack, on which the initialisation depends.
        num_layers: the depth of that stack.
    """

    def __init__(self, dim: int = 512, causal: bool = True, layer_index: int = 0, num_layers: int = 1) -> None:
        super().__init__(dim, causal, layer_index, num_layers)
        self.time_mix_r, self.time_mix_k, self.time_mix_v = (create_parameter(dim) for _ in range(3))
        self.time_decay, self.time_first = create_parameter(dim), create_parameter(dim)
        self.receptance, self.key, self.value, self.output = (create_projection(dim, dim) for _ in range(4))
        self.initialize_weights(orthogonal_gains={self.value: 1.0})

    def compute_output(self, x: Tensor, shift: Shift, context: Context, state: Tensor | None) -> LayerOutput:
        x_r, x_k, x_v = lerp_tokens(x, *shift, 1 - self.time_mix_r, 1 - self.time_mix_k, 1 - self.time_mix_v)  # (1)
        r, k, v = self.receptance(x_r), self.key(x_k), self.value(x_v)  # (2)
        log_w, u = -promote_to_float32(self.time_decay).exp(), self.time_first  # (3)
        mask, seq_idx = context.mask, context.seq_idx
        wkv, state = wkv4(k, v, log_w, u, state, mask=mask, seq_idx=seq_idx, bidirectional=not self.causal)  # (4)
        return self.output(apply_sigmoid_gate(r, wkv)), state  # (5)

    def reset_parameters(self) -> None:
        terms = self.compute_init_terms()
        fill_parameter(self.time_mix_r, terms.channel_ratio ** (terms.remaining_ratio / 2))
        fill_parameter(self.time_mix_k, terms.channel_ratio**terms.remaining_ratio)
        fill_parameter(self.time_mix_v, terms.channel_ratio**terms.remaining_ratio + 0.3 * terms.depth_ratio)
        fill_parameter(self.time_decay, -5 + 8 * terms.channel_ramp ** (0.7 + 1.3 * terms.depth_ratio))
        fill_parameter(self.time_first, math.log(0.3) + 0.5 * terms.zigzag)

    def get_zero_projections(self) -> list[Linear]:
        return [self.receptance, self.key, self.output]
