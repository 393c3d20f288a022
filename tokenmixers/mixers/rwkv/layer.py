"""The base classes of the RWKV layers: the streaming state, initialisation, and the norm over heads."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_int
from tokenmixers.mixers.base import Capabilities, Context, Mixer, State
from tokenmixers.mixers.layers.heads import count_heads
from tokenmixers.mixers.rwkv.shift import Shift
from tokenmixers.ops.linear import Linear
from tokenmixers.ops.rwkv_elementwise import NORM_EPSILON
from tokenmixers.ops.tensors import get_compute_dtype
from tokenmixers.utils.modules import GroupNorm, fill_parameter, get_fusable_parameters

LayerOutput = tuple[Tensor, Tensor | None]
"""y (B, T, C), and the scan's next state, or None."""


def create_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def create_projection(in_features: int, out_features: int) -> Linear:
    return Linear(in_features, out_features, bias=False)


def promote_to_float32(x: Tensor) -> Tensor:
    """x in at least float32, which decays need."""
    return x.to(get_compute_dtype(x.dtype))


def init_orthogonal(weight: Tensor, gain: float) -> None:
    """nn.init.orthogonal_, for half precision and sharded weights too."""
    values = torch.empty(weight.shape, dtype=get_compute_dtype(weight.dtype), device=weight.device)
    fill_parameter(weight, nn.init.orthogonal_(values, gain))


class InitTerms(NamedTuple):
    """The terms of the official initialisation, for layer l of L and channel i of C."""

    depth_ratio: float
    """l / (L - 1)."""
    remaining_ratio: float
    """1 - l / L."""
    channel_ratio: Tensor
    """i / C."""
    channel_ramp: Tensor
    """i / (C - 1)."""
    zigzag: Tensor
    """0, 1, -1, 0, ..."""


class RWKVLayer(Mixer):
    """A layer that interpolates each token with its neighbor, and is initialised by its depth.

    Per-channel parameters are 1-D, so that the usual rule for weight decay excludes them.
    `load_state_dict` also accepts them in the shapes of official checkpoints.
    """

    capabilities = Capabilities(streams=True, uses_grid=True, video_grids=True, packs=True, exports_onnx=True)
    keeps_fast_linear = True
    is_in_residual = False

    def __init__(self, dim: int, causal: bool, layer_index: int, num_layers: int) -> None:
        super().__init__(dim, causal)
        require_int(0, layer_index=layer_index)
        require_int(1, num_layers=num_layers)
        if layer_index >= num_layers:
            raise UsageError(f"layer_index={layer_index} must be less than num_layers={num_layers}.")
        self.layer_index, self.num_layers = layer_index, num_layers

    def compute_output(self, x: Tensor, shift: Shift, context: Context, state: Tensor | None) -> LayerOutput:
        """The layer's equations on x (B, T, C). `shift` locates x_{t-1}, and `state` is the scan's initial state."""
        raise NotImplementedError

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        if state is not None and state["last"].shape[1:] != (1, self.dim):
            raise UsageError(f"The state is from a mixer of width {state['last'].shape[-1]}, not {self.dim}.")
        last, wkv = (None, None) if state is None else (state["last"].to(x.dtype), state.get("wkv"))
        shift = Shift(last, context.mask, context.seq_idx, self.causal, context.grid, context.num_prefix)
        y, wkv = self.compute_output(x, shift, context, wkv)
        if not context.streaming:
            return y, {}
        return y, {"last": shift.select_last_token(x)} | ({} if wkv is None else {"wkv": wkv})

    def get_scan_options(self, context: Context) -> dict[str, Any]:
        """Keywords for wkv6 and wkv7."""
        layout = {"mask": context.mask, "seq_idx": context.seq_idx, "bidirectional": not self.causal}
        return layout | {"return_state": context.streaming}

    def compute_init_terms(self) -> InitTerms:
        i = torch.arange(self.dim, dtype=torch.float64, device="cpu")
        depth, remaining = self.layer_index / max(self.num_layers - 1, 1), 1 - self.layer_index / self.num_layers
        return InitTerms(depth, remaining, i / self.dim, i / max(self.dim - 1, 1), (i + 1) % 3 - 1)

    def reset_parameters(self) -> None:
        """Initialise the layer's own parameters. Each child module has its own initialiser."""
        raise NotImplementedError

    def initialize_weights(self, orthogonal_gains: Mapping[Linear, float]) -> None:
        """The last step of each constructor. The projections in `orthogonal_gains` start as orthogonal matrices."""
        for projection, gain in orthogonal_gains.items():
            projection.set_initializer("weight", partial(init_orthogonal, gain=gain))
        self.reset_parameters()

    def get_zero_projections(self) -> list[Linear]:
        """The projections that start at 0 in a residual stack."""
        raise NotImplementedError

    def get_first_factors(self) -> list[Tensor]:
        """The first factor of each low-rank pair."""
        return []

    def init_first_factor(self, factor: Tensor) -> None:
        """0 in a stack, as in the official code. Otherwise near 0, so that the second factor has a gradient."""
        if self.is_in_residual:
            nn.init.zeros_(factor)
        else:
            nn.init.uniform_(factor, -1e-4, 1e-4)

    def init_in_residual(self) -> None:
        self.is_in_residual = True
        for projection in self.get_zero_projections():
            projection.set_initializer("weight", nn.init.zeros_)
        for factor in self.get_first_factors():
            self.init_first_factor(factor)

    def no_weight_decay(self) -> set[str]:
        """The decays, mixes and low-rank factors. Projections are child modules."""
        return {name for name, _ in self.named_parameters(recurse=False)}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            loaded = state_dict.get(prefix + name)
            if loaded is not None and parameter.dim() == 1 and loaded.numel() == parameter.numel():
                heads = getattr(self, "num_heads", 1)
                if loaded.dim() != 2 or loaded.shape[0] == heads:  # A different head count must fail to load.
                    state_dict[prefix + name] = loaded.flatten()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class MultiHeadLayer(RWKVLayer):
    """The projections, heads and norm of versions 5 to 7."""

    def __init__(
        self,
        dim: int,
        causal: bool,
        num_heads: int | None,
        head_size: int | None,
        layer_index: int,
        num_layers: int,
    ) -> None:
        super().__init__(dim, causal, layer_index, num_layers)
        self.num_heads = count_heads(dim, num_heads, head_size)
        self.receptance, self.key, self.value, self.output = (create_projection(dim, dim) for _ in range(4))
        self.ln_x = GroupNorm(self.num_heads, dim, eps=NORM_EPSILON)
        self.ln_x.set_initializer("weight", partial(nn.init.constant_, val=((layer_index + 1) / num_layers) ** 0.7))

    def get_zero_projections(self) -> list[Linear]:
        return [self.output]

    def split_heads(self, *tensors: Tensor) -> list[Tensor]:
        """(..., C) -> (..., H, N), for each tensor."""
        return [x.view(*x.shape[:-1], self.num_heads, self.dim // self.num_heads) for x in tensors]

    def get_norm_parameters(self) -> tuple[Tensor, Tensor] | None:
        """The weight and bias of `ln_x` for a fused op, or None if it has a hook or was replaced."""
        norm = self.ln_x
        is_official = getattr(norm, "eps", None) == NORM_EPSILON and getattr(norm, "num_groups", 0) == self.num_heads
        return get_fusable_parameters(norm, (nn.GroupNorm.forward,)) if is_official else None

    def apply_norm(self, y: Tensor) -> Tensor:
        """(B, T, H, N) -> (B, T, C). `ln_x` gets (B T, C), as in the official code."""
        return self.ln_x(y.reshape(-1, self.dim)).view(*y.shape[:2], self.dim)
