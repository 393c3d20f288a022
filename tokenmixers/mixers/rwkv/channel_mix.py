"""RWKV's channel mix: a squared-ReLU MLP on shifted tokens."""

from torch import Tensor

from tokenmixers.mixers.base import Context
from tokenmixers.mixers.rwkv.layer import LayerOutput, RWKVLayer, create_parameter, create_projection
from tokenmixers.mixers.rwkv.shift import Shift, lerp_tokens
from tokenmixers.ops.backends import is_eager
from tokenmixers.ops.linear import Linear
from tokenmixers.ops.rwkv_elementwise import apply_sigmoid_gate, squared_relu
from tokenmixers.utils.modules import fill_parameter, is_intercepted

# Checkpoints name the mix coefficients by version.
_COEFFICIENT_NAMES = {
    4: ("time_mix_k", "time_mix_r"),
    5: ("time_mix_k", "time_mix_r"),
    6: ("time_maa_k", "time_maa_r"),
    7: ("x_k",),
}


class ChannelMix(RWKVLayer):
    """The channel mix of RWKV-4 to 7, as in the papers that `RWKV4`, `Finch` and `Goose` cite.

    `*` is elementwise, and c is each of k and r:

        (1)  x_c = x_t + (x_{t-1} - x_t) * mu_c       versions 4 and 5 store 1 - mu_c
        (2)  v_t = relu(x_k W_k)^2 W_v
        (3)  o_t = sigmoid(x_r W_r) * v_t             in version 7, o_t = v_t

    Args:
        version: 4, 5, 6 or 7.
        hidden: the width of x_k W_k. By default it is 4 `dim` in versions 4 and 7, and otherwise 3.5 `dim` rounded down
            to a multiple of 32.
        layer_index: the layer's index in its stack, on which the initialisation depends.
        num_layers: the depth of that stack.
    """

    def __init__(
        self,
        dim: int = 512,
        causal: bool = True,
        version: int = 6,
        hidden: int | None = None,
        layer_index: int = 0,
        num_layers: int = 1,
    ) -> None:
        super().__init__(dim, causal, layer_index, num_layers)
        self.version = version
        hidden = hidden or (4 * dim if version in (4, 7) else max(32, int(3.5 * dim) // 32 * 32))
        for name in _COEFFICIENT_NAMES[version]:
            self.register_parameter(name, create_parameter(dim))
        self.key, self.value = create_projection(dim, hidden), create_projection(hidden, dim)
        self.receptance = None if version == 7 else create_projection(dim, dim)
        self.initialize_weights(orthogonal_gains={self.key: 1.0})

    def get_coefficients(self) -> list[Tensor]:
        return [getattr(self, name) for name in _COEFFICIENT_NAMES[self.version]]

    def compute_output(self, x: Tensor, shift: Shift, context: Context, state: Tensor | None) -> LayerOutput:
        mu = [stored if self.version >= 6 else 1 - stored for stored in self.get_coefficients()]
        x_k, *x_r = lerp_tokens(x, *shift, *mu)  # (1)
        k = self.key(x_k)
        v = self.value(k.relu_().square_() if self._can_overwrite_keys(k) else squared_relu(k))  # (2)
        return v if self.receptance is None else apply_sigmoid_gate(self.receptance(*x_r), v), None  # (3)

    def _can_overwrite_keys(self, k: Tensor) -> bool:
        """Whether k is on a CPU, where allocating tensors this wide is slow, and no graph, hook or adapter holds it."""
        is_inference = k.is_cpu and is_eager(k) and not k.requires_grad
        return is_inference and type(self.key) is Linear and not is_intercepted(self.key)

    def reset_parameters(self) -> None:
        terms = self.compute_init_terms()
        exponent = terms.remaining_ratio ** {4: 1, 5: 1, 6: 3, 7: 4}[self.version]
        current_token_weight = terms.channel_ratio**exponent
        for stored in self.get_coefficients():
            fill_parameter(stored, 1 - current_token_weight if self.version >= 6 else current_token_weight)

    def get_zero_projections(self) -> list[Linear]:
        return [self.value] if self.receptance is None else [self.value, self.receptance]
