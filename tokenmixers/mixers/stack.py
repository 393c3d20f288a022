"""Residual blocks and stacks around any mixer."""

import itertools
from collections import UserDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from tokenmixers.errors import UsageError, create_unknown_name_error, require_int
from tokenmixers.mixers.base import Capabilities, Mixer, MixerFactory, Site
from tokenmixers.mixers.context import Carry, Context, Grid, State, StreamCall, check_tokens
from tokenmixers.mixers.layers import zero_masked
from tokenmixers.mixers.layers.norms import RMSNorm
from tokenmixers.mixers.rwkv.channel_mix import ChannelMix
from tokenmixers.ops.linear import Linear
from tokenmixers.utils.modules import record_leaf_call

RWKV_VERSIONS = {"rwkv4": 4, "rwkv5": 5, "eagle": 5, "rwkv6": 6, "finch": 6, "rwkv7": 7, "goose": 7}


class ChannelMLP(Mixer):
    """fc2(GELU(fc1(x))). It has the interface of a mixer, because RWKV's channel mix needs that interface."""

    capabilities = Capabilities(streams=True, mixes_tokens=False)

    def __init__(self, dim: int, causal: bool, hidden_dim: int | None) -> None:
        super().__init__(dim, causal)
        self.fc1 = Linear(dim, hidden_dim or 4 * dim)
        self.fc2 = Linear(hidden_dim or 4 * dim, dim)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        return self.fc2(F.gelu(self.fc1(x))), {}


class ChannelSwiGLU(Mixer):
    """fc2(SiLU(gate(x)) * fc1(x)) (arXiv 2002.05202). By default it has as many weights as `ChannelMLP`."""

    capabilities = Capabilities(streams=True, mixes_tokens=False)

    def __init__(self, dim: int, causal: bool, hidden_dim: int | None) -> None:
        super().__init__(dim, causal)
        hidden_dim = hidden_dim or round(8 * dim / 3)
        self.gate, self.fc1, self.fc2 = Linear(dim, hidden_dim), Linear(dim, hidden_dim), Linear(hidden_dim, dim)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        return self.fc2(F.silu(self.gate(x)) * self.fc1(x)), {}


CHANNEL_MLPS = {"mlp": ChannelMLP, "swiglu": ChannelSwiGLU}
NORMS: dict[str, Callable[[int], nn.Module]] = {"layer": nn.LayerNorm, "rms": RMSNorm}


class MixerBlock(nn.Module):
    """A pre-norm residual block, which is called and streamed like a mixer.

        h = x + dropout(mixer(norm1(x)))
        y = h + dropout(channel_mix(norm2(h)))

    Args:
        mixer: Any mixer. The block takes `dim` and `causal` from it.
        channel_mix: "mlp", "swiglu", or the name of an RWKV version for its official channel mix. With None or
            "none", y = h, and the attributes `norm2` and `channel_mix` are None.
        mlp_ratio: The ratio of the channel mix's hidden width to `dim`. By default 4, 8/3 or RWKV's own.
        layer_index: The block's index among `num_layers` blocks, for the initialisation of an RWKV channel mix.
        norm: "layer" for LayerNorm with eps=1e-5, or "rms" for RMSNorm with eps=1e-6.
    """

    def __init__(
        self,
        mixer: Mixer,
        channel_mix: str | None = "mlp",
        mlp_ratio: float | None = None,
        dropout: float = 0.0,
        layer_index: int = 0,
        num_layers: int = 1,
        norm: str = "layer",
    ) -> None:
        super().__init__()
        if not isinstance(mixer, Mixer):
            raise UsageError(f"MixerBlock takes a mixer, such as create_mixer('finch'); got {mixer!r}.")
        channel_mix = "none" if channel_mix is None else channel_mix
        if channel_mix not in (choices := [*CHANNEL_MLPS, *RWKV_VERSIONS, "none"]):
            raise create_unknown_name_error("channel_mix", channel_mix, choices)
        if norm not in list(NORMS):
            raise create_unknown_name_error("norm", norm, NORMS)
        if mlp_ratio is not None and not mlp_ratio > 0:
            raise UsageError(f"mlp_ratio must be positive, got {mlp_ratio!r}.")
        dim, hidden_dim = mixer.dim, None if mlp_ratio is None else max(1, round(mlp_ratio * mixer.dim))
        self.norm1, self.mixer = NORMS[norm](dim), mixer
        self.norm2: Any = None if channel_mix == "none" else NORMS[norm](dim)
        self.channel_mix: Mixer | None
        if channel_mix in CHANNEL_MLPS:
            self.channel_mix = CHANNEL_MLPS[channel_mix](dim, mixer.causal, hidden_dim)
        elif channel_mix in RWKV_VERSIONS:
            version = RWKV_VERSIONS[channel_mix]
            self.channel_mix = ChannelMix(dim, mixer.causal, version, hidden_dim, layer_index, num_layers)
        else:
            self.channel_mix = None
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        grid: Grid | None = None,
        num_prefix: int = 0,
        carry: Carry | None = None,
        seq_idx: Tensor | None = None,
        stream_call: StreamCall | None = None,
    ) -> Tensor:
        if isinstance(x, Proxy):
            return record_leaf_call(self, x, mask, grid, num_prefix, carry, seq_idx)
        check_tokens(x, self.mixer.dim, mask)
        x = zero_masked(x, mask)  # A NaN in the padding would reach the norms' gradients.
        layout: dict[str, Any] = {"mask": mask, "grid": grid, "num_prefix": num_prefix}
        if seq_idx is not None:  # A plugin's own `forward` need not have this parameter.
            layout["seq_idx"] = seq_idx
        if stream_call is None:
            return self.mix_channels(self.mix_tokens(x, carry, **layout), **layout)
        mixer_state, channel_state = stream_call.state or (None, None)
        y, mixer_state = self.mixer.stream(self.norm1(x), mixer_state, **layout, **self._get_carry_kwargs(carry))
        x = x + self.dropout(y)
        if self.channel_mix is None:
            stream_call.next_state = (mixer_state, {})
            return x
        y, channel_state = self.channel_mix.stream(self.norm2(x), channel_state, **layout)
        stream_call.next_state = (mixer_state, channel_state)
        return x + self.dropout(y)

    def mix_tokens(self, x: Tensor, carry: Carry | None = None, **layout: Any) -> Tensor:
        """Apply the first residual branch only."""
        return x + self.dropout(self.mixer(self.norm1(x), **layout, **self._get_carry_kwargs(carry)))

    def mix_channels(self, x: Tensor, **layout: Any) -> Tensor:
        """Apply the second residual branch only. With "mlp" or "swiglu" it processes each token independently."""
        return x if self.channel_mix is None else x + self.dropout(self.channel_mix(self.norm2(x), **layout))

    def stream(self, x: Tensor, state: State | None = None, *args: Any, **kwargs: Any) -> tuple[Tensor, State]:
        """Process the next chunk, as `Mixer.stream` does."""
        return StreamCall(state).run(self, x, *args, **kwargs)

    def _get_carry_kwargs(self, carry: Carry | None) -> dict[str, Any]:
        return {"carry": carry} if carry or self.mixer.carries else {}


class MixerStack(nn.Module):
    """A sequence of `MixerBlock`s with no final norm, which is called and streamed like a mixer.

    Args:
        mixers: A function from a `Site` to a mixer, such as `mixer_factory("finch")`, or a list of them.
            `create_stack` takes names instead.
        depth: The number of blocks, by default the length of the list. A shorter list repeats.
        max_len: The maximum sequence length, for mixers that need one.
        **block_options: `channel_mix`, `mlp_ratio`, `dropout` and `norm`, as in `MixerBlock`.
    """

    def __init__(
        self,
        mixers: MixerFactory | Sequence[MixerFactory],
        dim: int = 512,
        depth: int | None = None,
        causal: bool = True,
        max_len: int | None = None,
        **block_options: Any,
    ) -> None:
        super().__init__()
        factories: list[Any] = list(mixers) if isinstance(mixers, list | tuple) else [mixers]
        if not factories or any(not callable(item) or isinstance(item, nn.Module | type) for item in factories):
            raise UsageError(
                "MixerStack takes functions from a Site to a mixer, such as mixer_factory('finch'); "
                f"got {mixers!r}. create_stack takes names."
            )
        depth = len(factories) if depth is None else depth
        require_int(1, depth=depth)
        if depth % len(factories):
            raise UsageError(f"depth={depth} is not a multiple of the {len(factories)} mixers in the list.")
        self.dim, self.causal, self.blocks = dim, causal, nn.ModuleList()
        site = Site(dim, causal, num_layers=depth, max_len=max_len)
        for index, factory in zip(range(depth), itertools.cycle(factories)):
            block = MixerBlock(factory(site), layer_index=index, num_layers=depth, **block_options)
            block.mixer.init_in_residual()
            if block.channel_mix is not None:
                block.channel_mix.init_in_residual()
            self.blocks.append(block)
            site = replace(site, layer_index=index + 1, carried=site.carried | block.mixer.carries)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        grid: Grid | None = None,
        num_prefix: int = 0,
        seq_idx: Tensor | None = None,
        stream_call: StreamCall | None = None,
        map_hidden: Callable[[int, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Apply the blocks in order. `Mixer.forward` describes the arguments.

        `map_hidden(block_count, x)` replaces the activations after `block_count` blocks, from 0 to the depth.
        It is internal: a model that adds layers between the blocks still calls the stack, so that its hooks run.
        """
        if isinstance(x, Proxy):
            return record_leaf_call(self, x, mask, grid, num_prefix, seq_idx)
        states = None if stream_call is None else stream_call.state
        carry: Carry = UserDict()  # FSDP would give each block a copy of a dict.
        arguments, next_states = (mask, grid, num_prefix, carry, seq_idx), []
        x = x if map_hidden is None else map_hidden(0, x)
        block: Any
        for index, block in enumerate(self.blocks):
            if stream_call is None:
                x = block(x, *arguments)
            else:
                x, state = block.stream(x, None if states is None else states[index], *arguments)
                next_states.append(state)
            x = x if map_hidden is None else map_hidden(index + 1, x)
        if stream_call is not None:
            stream_call.next_state = next_states
        return x

    def stream(self, x: Tensor, state: State | None = None, *args: Any, **kwargs: Any) -> tuple[Tensor, State]:
        """Process the next chunk, as `Mixer.stream` does. The state is a list with one entry for each block."""
        if state is not None and len(state) != len(self.blocks):
            raise UsageError(f"state has {len(state)} entries, but the stack has {len(self.blocks)} blocks.")
        return StreamCall(state).run(self, x, *args, **kwargs)
