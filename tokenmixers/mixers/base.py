"""The interface that every mixer implements."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar, Self

from torch import Tensor, nn
from torch.fx import Proxy

from tokenmixers.errors import UsageError, require_bool, require_int
from tokenmixers.mixers.context import (
    Carry,
    Context,
    Grid,
    State,
    StreamCall,
    check_stream_state,
    check_tokens,
    validate_layout,
)
from tokenmixers.mixers.layers.padding import zero_masked
from tokenmixers.mixers.unpacking import mix_separately
from tokenmixers.ops.sequence_ids import normalize_seq_idx
from tokenmixers.utils.modules import record_leaf_call


@dataclass(frozen=True)
class Capabilities:
    """What a mixer class supports. Backbones read these fields, and never test a mixer's name.

    Attributes:
        causal: It accepts `causal=True`.
        bidirectional: It accepts `causal=False`.
        streams: `mix` continues from a state.
        uses_grid: The output can depend on `grid`.
        video_grids: `mix` accepts a grid of (frames, height, width). It is only required if `uses_grid` is set.
        packs: `mix` keeps the sequences of `context.seq_idx` apart. Otherwise it is called on batches of single
            sequences, which is also correct, but slower.
        exports_onnx: `torch.onnx.export` gives a graph that onnxruntime runs with the same results.
        has_max_len: The constructor sets `self.max_len`.
        mixes_tokens: An output depends on other tokens than its own.
    """

    causal: bool = True
    bidirectional: bool = True
    streams: bool = False
    uses_grid: bool = False
    has_max_len: bool = False
    mixes_tokens: bool = True
    video_grids: bool = False
    packs: bool = False
    exports_onnx: bool = False


@dataclass(frozen=True)
class Site:
    """A backbone's description of the layer for which it needs a mixer."""

    dim: int
    causal: bool = True
    layer_index: int = 0
    num_layers: int = 1
    max_len: int | None = None
    carried: frozenset[str] = frozenset()
    """The keys that earlier layers write to `carry`."""


class Mixer(nn.Module):
    """A layer that mixes information across tokens: (B, T, C) -> (B, T, C).

    A subclass declares its `capabilities` and implements `mix`. This class validates the arguments, and zeroes the
    padded positions of the input and the output.
    """

    name: ClassVar[str] = ""
    """Set by `register_mixer`."""
    capabilities: ClassVar[Capabilities] = Capabilities()
    carries: ClassVar[frozenset[str]] = frozenset()
    """The keys that this mixer writes to `carry` for later layers."""
    keeps_fast_linear: ClassVar[bool] = False
    """Whether its own `Linear` layers keep using oneDNN under `pin_matrix_products`. Stored bitstreams depend on it."""
    max_len: int | None = None

    def __init__(self, dim: int = 512, causal: bool = True) -> None:
        super().__init__()
        require_int(1, dim=dim)
        require_bool(causal=causal)
        self.require_capability("causal" if causal else "bidirectional")
        self.dim, self.causal = dim, causal

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # torch.compile limits each code object to eight compilations, which comparing a few mixers would exceed.
        # So each subclass gets its own copy of the code of `forward` and `stream`.
        super().__init_subclass__(**kwargs)
        for method in (Mixer.forward, Mixer.stream):
            if inspect.unwrap(getattr(cls, method.__name__)) is method:
                code = method.__code__.replace(co_qualname=f"{cls.__qualname__}.{method.__name__}")
                method_copy = FunctionType(code, method.__globals__, argdefs=method.__defaults__)
                setattr(cls, method.__name__, functools.update_wrapper(method_copy, method))

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        """Mix x (B, T, C), which follows the tokens that `state` summarises. Return y and the next state."""
        raise NotImplementedError(f"{type(self).__name__} must define mix(x, context, state).")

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
        """Mix a whole sequence.

        Args:
            x: The tokens, (B, T, C).
            mask: Bool (B, T), False on padding. Padded tokens affect no other token, and their outputs are 0.
            grid: (height, width) or (frames, height, width), if the tokens after the prefix are an image or a video in
                raster order.
            num_prefix: The number of leading tokens, such as class tokens, that are outside the grid or sequence.
            carry: The tensors that earlier layers of a stack have written in this pass; see `carries`.
            seq_idx: Integers (B, T) for packed sequences: a new value starts a new sequence, which is mixed as if it
                were alone. `grid` and `num_prefix` then describe each sequence. `stream` does not accept it.
            stream_call: Internal; set by `stream`.
        """
        if isinstance(x, Proxy):
            return record_leaf_call(self, x, mask, grid, num_prefix, carry, seq_idx)
        streaming = stream_call is not None
        check_tokens(x, self.dim, mask)
        if seq_idx is not None and streaming:
            raise UsageError("stream does not accept seq_idx. Start each new sequence with state=None.")
        grid, num_prefix = validate_layout(None if seq_idx is not None else x.shape[1], grid, num_prefix, streaming)
        if grid is not None and len(grid) == 3 and self.capabilities.uses_grid:
            self.require_capability("video_grids")
        if seq_idx is not None:
            seq_idx = normalize_seq_idx(seq_idx, mask if grid is None else None, x)
            return self._mix_packed(x, Context(mask, grid, num_prefix, False, carry, seq_idx))
        self.check_length(x.shape[1])
        state = None if stream_call is None else stream_call.state
        if state is not None:
            check_stream_state(state, x)
        y, state = self.mix(zero_masked(x, mask), Context(mask, grid, num_prefix, streaming, carry), state)
        if stream_call is not None:
            stream_call.next_state = state
        return zero_masked(y, mask)

    def _mix_packed(self, x: Tensor, context: Context) -> Tensor:
        def mix_batch(x: Tensor, context: Context) -> Tensor:
            if context.seq_idx is None:
                self.check_length(x.shape[1])
            return zero_masked(self.mix(zero_masked(x, context.mask), context, None)[0], context.mask)

        if not self.capabilities.mixes_tokens:
            return mix_batch(x, Context(context.mask, carry=context.carry))
        if self.capabilities.packs and context.grid is None and context.num_prefix == 0:
            return mix_batch(x, context)
        return mix_separately(mix_batch, x, context)

    def stream(self, x: Tensor, state: State | None = None, *args: Any, **kwargs: Any) -> tuple[Tensor, State]:
        """Mix the next chunk (B, T, C) of a sequence, and return y and a new state. `state=None` starts a sequence.

        The other arguments are those of `forward`. `mask` covers the chunk, and `grid` and `num_prefix` describe the
        whole sequence.
        """
        self.require_capability("streams")
        if not self.causal:
            raise UsageError(f"Only a causal mixer can stream. Create {self.get_label()} with causal=True.")
        return StreamCall(state).run(self, x, *args, **kwargs)

    def check_length(self, length: int) -> None:
        """Raise UsageError if `length` exceeds `max_len`."""
        if self.max_len is not None and length > self.max_len:
            raise UsageError(
                f"{self.get_label()} takes at most {self.max_len} tokens, got {length}. Pass max_len={length}, "
                f"or use a mixer with no length limit: {_format_matching_names('has_max_len', False)}."
            )

    def init_in_residual(self) -> None:
        """Zero the weights that should start at zero in a residual branch. A stack calls this once."""

    def init_from_attention(self, x: Tensor) -> None:
        """Adapt the weights to projections copied from pretrained attention. x (B, T, C) is a sample of its inputs.

        The conversion of a transformers model calls this once, without gradients.
        """

    @classmethod
    def require_capability(cls, capability: str) -> None:
        """Raise UsageError unless the named field of `capabilities` is true."""
        if not getattr(cls.capabilities, capability):
            raise UsageError(
                f"{cls.get_label()} lacks the capability {capability!r}. "
                f"These mixers have it: {_format_matching_names(capability, True)}."
            )

    @classmethod
    def get_label(cls) -> str:
        """Return the registered name, or the class name if this class is not registered."""
        return vars(cls).get("name") or cls.__name__

    @classmethod
    def get_option_names(cls) -> set[str]:
        """Return the constructor's keywords, including those of base classes to which it forwards `**options`."""
        names: set[str] = set()
        for base in cls.__mro__:
            if "__init__" in vars(base):
                parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
                names |= {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
                if all(p.kind != p.VAR_KEYWORD for p in parameters):
                    break
        return names

    @classmethod
    def get_site_options(cls, site: Site) -> dict[str, Any]:
        """Return the fields of `site` that the constructor accepts."""
        names = cls.get_option_names() & {"dim", "causal", "layer_index", "num_layers", "max_len"}
        return {name: getattr(site, name) for name in names if getattr(site, name) is not None}

    @classmethod
    def get_grid_options(cls, grid_rank: int) -> dict[str, Any]:
        """Return the options for grids of `grid_rank` axes, which are empty unless the weights depend on the rank."""
        return {"grid_rank": grid_rank} if "grid_rank" in cls.get_option_names() else {}

    @classmethod
    def from_site(cls, site: Site, **options: Any) -> Self:
        """Create a mixer for `site`. `options` override the site's fields, except for `dim` and `causal`."""
        mixer = cls(**cls.get_site_options(site) | options)
        if (mixer.dim, mixer.causal) != (site.dim, site.causal):
            raise UsageError(
                f"The backbone needs dim={site.dim} and causal={site.causal}, "
                f"but {cls.get_label()} was created with dim={mixer.dim} and causal={mixer.causal}."
            )
        return mixer

    def extra_repr(self) -> str:
        return f"dim={self.dim}, causal={self.causal}"


MixerFactory = Callable[[Site], Mixer]

MIXER_CLASSES: dict[str, type[Mixer]] = {}
"""The registry's table, by name and by alias. It is defined here because the errors of `Mixer` list alternatives."""


def _format_matching_names(capability: str, value: bool) -> str:
    names = {cls.name for cls in MIXER_CLASSES.values() if getattr(cls.capabilities, capability) == value}
    return ", ".join(sorted(names))
