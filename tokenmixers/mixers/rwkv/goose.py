"""Goose's time mix (RWKV-7)."""

from typing import Any

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_bool, require_int
from tokenmixers.mixers.base import Carry, Context, Site
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.mixers.rwkv.layer import LayerOutput, MultiHeadLayer, create_parameter, init_orthogonal
from tokenmixers.mixers.rwkv.shift import Shift, lerp_tokens
from tokenmixers.ops import wkv7
from tokenmixers.ops.backends import is_in_backward_pass
from tokenmixers.ops.linear import linear
from tokenmixers.ops.rwkv_elementwise import (
    add_value_residual,
    cast_factors,
    compute_goose_output,
    compute_goose_update,
)
from tokenmixers.utils.modules import fill_parameter


@register_mixer("goose", aliases=["rwkv7"])
class Goose(MultiHeadLayer):
    """RWKV-7 time mix: a matrix state for each head, updated by a generalised delta rule.

    Peng et al., "RWKV-7 'Goose' with Expressive Dynamic State Evolution" (arXiv 2503.14456). Vectors are rows, `*` is
    elementwise, and c is each of r, w, k, v, a and g. (5), (7) and (8) hold for each head. S is (K, V), which is the
    transpose of the paper's state.

        (1)  x_c     = x_t + (x_{t-1} - x_t) * mu_c
        (2)  r_t, k_t, v_t = x_r W_r, x_k W_k, x_v W_v
        (3)  v_t     = lerp(v_t, v_first, sigmoid(v0 + x_v V1 V2))           in every layer but the first
        (4)  w_t     = exp(-exp(-0.5) sigmoid(w0 + tanh(x_w W1) W2))         the decay
             a_t     = sigmoid(a0 + x_a A1 A2)                               the in-context learning rate
        (5)  kappa_t = normalize(k_t * k_k)                                  the removal key
             k~_t    = k_t * lerp(1, a_t, k_a)                               the replacement key
             bonus_t = sum(r_t * k~_t * r_k)
        (6)  g_t     = sigmoid(x_g G1) G2
        (7)  S_t     = (diag(w_t) - (a_t * kappa_t)^T kappa_t) S_{t-1} + k~_t^T v_t
             y_t     = r_t S_t
        (8)  o_t     = ((GroupNorm(y_t) + bonus_t v_t) * g_t) W_o

    Args:
        num_heads: the number of heads. Give this or `head_size`.
        head_size: by default the divisor of `dim` nearest to 64.
        value_residual: apply (3) with the first Goose layer's values, `carry["v_first"]`. A stack sets this for every
            Goose layer after its first.
        decay_rank: the rank of W1 and W2. Each rank defaults to the official one for `dim`.
        rate_rank: the rank of A1 and A2.
        value_rank: the rank of V1 and V2.
        gate_rank: the rank of G1 and G2.
        layer_index: the layer's index in its stack, on which the initialisation depends.
        num_layers: the depth of that stack.
        double_removal: double the removal term in (7), as the paper's proofs do. The transition can then be an exact
            reflection, and the state can grow without bound. Released models do not use it.
    """

    carries = frozenset({"v_first"})

    def __init__(
        self,
        dim: int = 512,
        causal: bool = True,
        num_heads: int | None = None,
        head_size: int | None = None,
        value_residual: bool = False,
        decay_rank: int | None = None,
        rate_rank: int | None = None,
        value_rank: int | None = None,
        gate_rank: int | None = None,
        layer_index: int = 0,
        num_layers: int = 1,
        double_removal: bool = False,
    ) -> None:
        super().__init__(dim, causal, num_heads, head_size, layer_index, num_layers)
        require_bool(value_residual=value_residual, double_removal=double_removal)
        self.value_residual, self.double_removal = value_residual, double_removal
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (create_parameter(dim) for _ in range(6))
        self.w0, self.a0, self.k_k, self.k_a, self.r_k = (create_parameter(dim) for _ in range(5))
        self.w1, self.w2 = _create_factors(dim, "decay_rank", decay_rank, 2.5)
        self.a1, self.a2 = _create_factors(dim, "rate_rank", rate_rank, 2.5)
        self.g1, self.g2 = _create_factors(dim, "gate_rank", gate_rank, 5.0)
        value_factors = _create_factors(dim, "value_rank", value_rank, 1.7)
        if value_residual:
            self.v0, (self.v1, self.v2) = create_parameter(dim), value_factors
        self.initialize_weights(orthogonal_gains={self.receptance: 1.0, self.key: 0.1, self.value: 1.0})

    @classmethod
    def get_site_options(cls, site: Site) -> dict[str, Any]:
        return super().get_site_options(site) | {"value_residual": "v_first" in site.carried}

    def compute_output(self, x: Tensor, shift: Shift, context: Context, state: Tensor | None) -> LayerOutput:
        mu = (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        w1, w2, a1, a2, g1, g2, *value_factors = cast_factors(*self._get_low_rank_factors())

        x_r, x_w, x_k, x_v, x_a, x_g = lerp_tokens(x, *shift, *mu)  # (1)
        r, k, v = self.receptance(x_r), self.key(x_k), self.value(x_v)  # (2)
        if self.value_residual:
            v1, v2 = value_factors
            v = add_value_residual(v, _load_first_value(context.carry), linear(x_v, v1.T), v2, self.v0)  # (3)
        else:
            _store_first_value(context.carry, v)
        r, k, v = self.split_heads(r, k, v)

        # The first halves of (4) and (6). The fused ops below multiply each by its second factor.
        decay_hidden = torch.tanh(linear(x_w, w1.T))
        rate_hidden = linear(x_a, a1.T)
        gate_hidden = torch.sigmoid(linear(x_g, g1.T))

        r, k, log_w, minus_kappa, rate_kappa, bonus = compute_goose_update(  # (4) and (5)
            r, k, decay_hidden, w2, rate_hidden, a2, self.w0, self.a0, self.k_k, self.k_a, self.r_k
        )
        if self.double_removal:
            rate_kappa = 2 * rate_kappa
        y, state = wkv7(r, k, v, log_w, minus_kappa, rate_kappa, state, **self.get_scan_options(context))  # (7)
        if norm := self.get_norm_parameters():  # (8)
            gated = compute_goose_output(y, bonus, v, gate_hidden, g2, *norm)
        else:
            gated = ((self.apply_norm(y) + (bonus * v).flatten(2)) * linear(gate_hidden, g2.T)).to(v.dtype)
        return self.output(gated), state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.layer_index == 0 and not self.value_residual:  # Some checkpoints hold these, unused, in layer 0.
            for name in ("v0", "v1", "v2"):
                state_dict.pop(prefix + name, None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _get_low_rank_factors(self) -> list[Tensor]:
        """The first and the second factor of each low-rank pair, alternating."""
        factors = [self.w1, self.w2, self.a1, self.a2, self.g1, self.g2]
        return [*factors, self.v1, self.v2] if self.value_residual else factors

    def reset_parameters(self) -> None:
        terms = self.compute_init_terms()
        exponents = {self.x_r: 0.2, self.x_w: 0.9, self.x_k: 0.7, self.x_v: 0.7, self.x_a: 0.9, self.x_g: 0.2}
        for mu, exponent in exponents.items():
            fill_parameter(mu, 1 - terms.channel_ratio ** (exponent * terms.remaining_ratio))
        head_position = torch.linspace(-1, 1, self.dim // self.num_heads, device="cpu").repeat(self.num_heads)
        zigzag, centered = head_position * head_position.abs(), terms.channel_ramp - 0.5
        fill_parameter(self.w0, -5.5 + 6 * terms.channel_ramp ** (1 + terms.depth_ratio**0.3) + 2.5 * zigzag)
        fill_parameter(self.a0, -0.19 + 0.3 * zigzag + 0.4 * centered)
        fill_parameter(self.k_k, 0.71 - 0.1 * centered)
        nn.init.constant_(self.k_a, 1.02)
        nn.init.constant_(self.r_k, -0.04)
        if self.value_residual:
            fill_parameter(self.v0, 0.73 - 0.4 * centered)
        factors = self._get_low_rank_factors()
        for first, second in zip(factors[::2], factors[1::2], strict=True):
            self.init_first_factor(first)
            init_orthogonal(second, 0.1)

    def init_from_attention(self, x: Tensor) -> None:
        """Start as an ungated, decaying average of recent values, which is close to local attention."""
        for mu in (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g):
            nn.init.constant_(mu, 0.2)
        for parameter, value in ((self.a0, 0), (self.k_a, 1), (self.r_k, 0), (self.ln_x.weight, 1)):
            nn.init.constant_(parameter, value)
        fill_parameter(self.w0, torch.linspace(-4, 2, self.dim // self.num_heads).repeat(self.num_heads))
        self.g2.add_(2 / len(self.g2))  # The gate is 1, since sigmoid(x G1) is 0.5.

        # A softmax ignores the mean of q k, but here it weights every value. So r and k get one positive mean.
        x = x.flatten(0, 1)
        mean, moments = x.mean(0), x.T @ x / len(x)
        moments.diagonal().add_(1e-3 * moments.diagonal().mean())
        constant = torch.linalg.solve(moments, mean)  # x @ constant is close to 1 for every token.
        constant /= constant @ mean
        for projection in (self.receptance, self.key):
            weight = projection.weight.addr_(projection.weight @ mean, constant, alpha=-1)
            weight.add_(constant, alpha=0.5 * projection(x).std().item())
            weight.mul_(0.3 / projection(x).square().mean().sqrt())
        value_scale = self.value(x).std()  # The norm in (8) removes it.
        self.value.weight.div_(value_scale)
        self.output.weight.mul_(0.2 * value_scale)

    def get_first_factors(self) -> list[Tensor]:
        return self._get_low_rank_factors()[::2]


def _store_first_value(carry: Carry | None, v: Tensor) -> None:
    if carry is not None:
        carry["v_first"] = v
        if not torch.is_grad_enabled():
            carry["v_first_has_no_graph"] = v


def _load_first_value(carry: Carry | None) -> Tensor:
    if carry is None or "v_first" not in carry:
        raise UsageError("value_residual=True needs carry=, a dict in which an earlier Goose layer has stored v_first.")
    if "v_first_has_no_graph" in carry and torch.is_grad_enabled() and is_in_backward_pass():
        raise UsageError(
            "Reentrant checkpointing would drop the gradient of Goose's value residual. Use use_reentrant=False."
        )
    return carry["v_first"]


def _create_factors(dim: int, option: str, rank: int | None, scale: float) -> tuple[Tensor, Tensor]:
    """A low-rank pair. The default rank is scale * sqrt(dim), rounded to a positive multiple of 32."""
    rank = max(32, round(scale * dim**0.5 / 32) * 32) if rank is None else rank
    require_int(1, **{option: rank})
    return create_parameter(dim, rank), create_parameter(rank, dim)
