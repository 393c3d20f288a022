"""Streams one token on a CPU by replaying a trace of the stack's own `stream`, where that gives the same result.

The ordinary path spends as long in Python as in arithmetic on one token. `ops/decode` has the tracer and its kernel.
"""

from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

from tokenmixers.integrations.rwkv.config import LAYER_SETTINGS, TIME_MIXES
from tokenmixers.mixers.base import State
from tokenmixers.mixers.rwkv.channel_mix import ChannelMix
from tokenmixers.mixers.stack import MixerBlock, MixerStack
from tokenmixers.ops.backends import is_eager
from tokenmixers.ops.decode.program import Program, is_contiguous_cpu_float32
from tokenmixers.ops.decode.tracing import UnsupportedOpError, trace_program
from tokenmixers.ops.linear import Linear
from tokenmixers.utils.modules import GroupNorm

MAX_BATCH_SIZE = 16
"""Above this, the libraries' matrix products save more time than the Python around them costs."""
# These have no side effects, which a replay would skip, and they treat each sample independently.
_TRACEABLE_TYPES = {
    MixerStack,
    MixerBlock,
    ChannelMix,
    *TIME_MIXES.values(),
    Linear,
    GroupNorm,
    nn.ModuleList,
    nn.LayerNorm,
    nn.Dropout,
}
_METHOD_NAMES = frozenset({"forward", "stream", "mix", "compute_output"})
_programs: WeakKeyDictionary[MixerStack, tuple[list[Any], Program | None]] = WeakKeyDictionary()


def stream_stack(stack: MixerStack, x: Tensor, state: State | None, mask: Tensor | None) -> tuple[Tensor, State]:
    """`stack.stream(x, state, mask)`."""
    if mask is None and _is_cpu_decode_step(x) and (state_tensors := _flatten_state(state)):
        inputs = [x, *state_tensors]
        program = _get_program(stack, inputs)
        if program is not None and program.accepts_inputs(inputs, len(x)):
            y, *state_tensors = program.run(inputs)
            return y, _unflatten_state(state_tensors)
    return stack.stream(x, state, mask)


def _is_cpu_decode_step(x: Tensor) -> bool:
    return (
        is_eager(x)
        and x.shape[1] == 1
        and x.shape[0] <= MAX_BATCH_SIZE
        and is_contiguous_cpu_float32(x)
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and not (global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks)
    )


def _flatten_state(state: State) -> list[Tensor]:
    """Three tensors for each block, or none if `state` is not that of RWKV blocks. It is faster than a pytree's."""
    try:
        return [x for time, channel in state for x in (time["last"], time["wkv"], channel["last"])]
    except (TypeError, ValueError, KeyError, IndexError):
        return []


def _unflatten_state(tensors: list[Tensor]) -> State:
    blocks = zip(tensors[::3], tensors[1::3], tensors[2::3], strict=True)
    return [({"last": time_last, "wkv": wkv}, {"last": channel_last}) for time_last, wkv, channel_last in blocks]


def _stream_flat_state(stack: MixerStack, x: Tensor, *state_tensors: Tensor) -> list[Tensor]:
    y, state = stack.stream(x, _unflatten_state(list(state_tensors)))
    return [y, *_flatten_state(state)]


def _get_program(stack: MixerStack, inputs: list[Tensor]) -> Program | None:
    """The cached trace of `stack`, which is made again after any change to the stack other than of weights' values."""
    cache_key = _compute_cache_key(stack)
    if cache_key is None:
        return None
    traced_key, program = _programs.get(stack, (None, None))
    if cache_key != traced_key:
        if not all(is_contiguous_cpu_float32(x) and x.shape[:1] == inputs[0].shape[:1] for x in inputs):
            return None  # A later call may have a regular state.
        program = None
        with suppress(UnsupportedOpError):
            program = trace_program(partial(_stream_flat_state, stack), inputs, list(stack.parameters()))
        _programs[stack] = cache_key, program
    return program


def _compute_cache_key(stack: MixerStack) -> list[Any] | None:
    """All that a trace assumes, or None if the stack has a hook, dropout, or an unsupported module or weight.

    This runs for every token, so it reads each module's attribute dict, which is faster than `nn.Module`'s accessors.
    """
    modules: list[Any] = [stack]
    cache_key: list[Any] = []
    for module in modules:
        if type(module) not in _TRACEABLE_TYPES:
            return None
        attributes = vars(module)
        has_hook = attributes["_forward_hooks"] or attributes["_forward_pre_hooks"]
        has_dropout = attributes.get("p") and attributes["training"]
        if has_hook or has_dropout or not _METHOD_NAMES.isdisjoint(attributes):
            return None
        children, parameters = attributes["_modules"], attributes["_parameters"]
        modules += children.values()
        cache_key += (type(module), *children, *parameters, *map(attributes.get, LAYER_SETTINGS))
        for x in parameters.values():
            if x is not None and not (type(x) is nn.Parameter and is_contiguous_cpu_float32(x)):
                return None
            cache_key.append(None if x is None else (x.data_ptr(), x.shape))
    return cache_key
