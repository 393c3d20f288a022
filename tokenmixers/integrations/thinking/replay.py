"""Streaming by recomputation, for mixers without a streaming state. The state is the whole input so far."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenmixers.mixers import MixerStack
from tokenmixers.mixers.base import State
from tokenmixers.mixers.layers.padding import Packing, extend_mask


def can_stream(stack: MixerStack) -> bool:
    blocks: Any = stack.blocks
    return all(block.mixer.capabilities.streams for block in blocks)


def replay(
    run: Callable[[Tensor, Tensor | None], Tensor], x: Tensor, state: State | None = None, mask: Tensor | None = None
) -> tuple[Tensor, State]:
    """As `MixerStack.stream`, for any causal `run(x, mask)` from (B, T, C) to (B, T, D)."""
    past_length = 0 if state is None else state["inputs"].shape[1]
    mask = extend_mask(state, mask, past_length, x)
    inputs = x.clone() if state is None else torch.cat([state["inputs"], x], dim=1)
    packing = Packing(mask)  # Padded calls leave interior padding, which a mixer need not support.
    y = packing.unpack(run(packing.pack(inputs), packing.packed_mask))
    return y[:, past_length:], {"inputs": inputs} | ({} if mask is None else {"mask": mask})
