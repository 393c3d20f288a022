"""The arguments of one call of a mixer, and their validation."""

import math
from collections.abc import MutableMapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError
from tokenmixers.ops.validation import check_mask, describe_value
from tokenmixers.utils.torch_private import tree_leaves

Grid = tuple[int, ...]
"""(height, width), or (frames, height, width)."""
Carry = MutableMapping[str, Tensor]
State = Any
"""Tensors with the batch as their first axis, in dicts, lists and tuples."""


@dataclass(frozen=True)
class Context:
    """The validated arguments of one call, as `Mixer.mix` receives them. `Mixer.forward` describes them."""

    mask: Tensor | None = None
    grid: Grid | None = None
    num_prefix: int = 0
    streaming: bool = False
    """False if the state that `mix` returns will be discarded."""
    carry: Carry | None = None
    seq_idx: Tensor | None = None
    """int32 (B, T), which numbers each row's sequences 0, 1, 2, ... Only a mixer that declares `packs` gets it."""


class StreamCall:
    """Passes a state into `forward` and the next one out, so that `stream` calls the module and its hooks run."""

    def __init__(self, state: State | None) -> None:
        self.state = state
        self.next_state: State = None

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, State]:
        # Bypass `module.compile()`: each shape of the state would count towards the recompile limit of `forward`.
        call = module if module._compiled_call_impl is None else module._call_impl
        return call(*args, **kwargs, stream_call=self), self.next_state


def check_tokens(x: Tensor, dim: int, mask: Tensor | None) -> None:
    """Raise UsageError unless x is (B, T, dim) and `mask` is None or bool (B, T)."""
    if not isinstance(x, Tensor) or x.dim() != 3 or not x.is_floating_point() or x.shape[1] == 0:
        raise UsageError(f"x must be a floating-point tensor of shape (B, T, C) with T >= 1, got {describe_value(x)}.")
    if x.shape[2] != dim:
        raise UsageError(f"x has shape {tuple(x.shape)}, but the mixer has dim={dim}. Create it with dim={x.shape[2]}.")
    check_mask(mask, x)


def check_stream_state(state: State, x: Tensor) -> None:
    """Raise UsageError if `state` is a mask, the whole result of `stream`, or has another batch size than x."""
    if isinstance(state, Tensor) and state.dtype == torch.bool:
        raise UsageError("The second argument of stream is the state, got a bool tensor. Pass a mask as mask=.")
    is_pair = isinstance(state, tuple) and [type(part) for part in state] == [Tensor, dict]
    if is_pair and state[0].shape[2:] == x.shape[2:]:
        raise UsageError("stream returns (y, state). Pass only the state to the next call.")
    for leaf in tree_leaves(state):
        if isinstance(leaf, Tensor) and leaf.dim() and leaf.shape[0] != x.shape[0]:
            raise UsageError(f"state has batch size {leaf.shape[0]}, but x has batch size {x.shape[0]}.")


def validate_layout(length: int | None, grid: Grid | None, num_prefix: int, streaming: bool) -> tuple[Grid | None, int]:
    """Return `grid` and `num_prefix` without NumPy integers.

    `length` is that of one chunk if `streaming`, and None for packed sequences, whose lengths are on the device.
    """
    prefix_length = _convert_size(num_prefix, 0)
    if prefix_length is None or (length is not None and prefix_length > length and not streaming):
        raise UsageError(f"num_prefix must be an integer from 0 to the token count, {length}; got {num_prefix!r}.")
    if grid is None:
        return None, prefix_length
    sizes = [_convert_size(size, 1) for size in grid] if isinstance(grid, tuple | list) else []
    if len(sizes) not in (2, 3) or any(size is None for size in sizes):
        raise UsageError(
            f"grid must be (height, width) or (frames, height, width), in positive integers; got {grid!r}."
        )
    grid, expected = tuple(sizes), prefix_length + math.prod(sizes)
    if length is not None and (length > expected or (length < expected and not streaming)):
        raise UsageError(f"grid={grid} with num_prefix={prefix_length} makes {expected} tokens, but x has {length}.")
    return grid, prefix_length


def _convert_size(value: Any, minimum: int) -> Any:
    """`value` as a Python, symbolic or traced integer of at least `minimum`, or else None."""
    if not isinstance(value, int | torch.SymInt) and not (isinstance(value, Tensor) and torch.jit.is_tracing()):
        value = int(value) if isinstance(value, Integral) else minimum - 1
    return value if value >= minimum else None
