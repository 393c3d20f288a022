"""Parses the arguments of `generate`, and reads its prompts into a state."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tokenmixers.errors import UsageError
from tokenmixers.integrations.rwkv.inputs import is_integer_tensor, validate_id_range
from tokenmixers.mixers.base import State
from tokenmixers.ops.validation import check_mask, describe_value
from tokenmixers.utils.devices import copy_to_device

Prompts = Tensor | Sequence[Tensor | Sequence[int]]
PROMPT_CHUNK_LENGTH = 1024
"""Prompts are read this many positions at a time, so that memory use does not grow with their length."""


def parse_token_ids(values: object, name: str, vocab_size: int) -> list[int]:
    if isinstance(values, str) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1:
        raise UsageError(f"{name} must be a sequence of token ids, got {describe_value(values)}.")
    ids = values.tolist() if isinstance(values, Tensor) else list(values)
    for value in ids:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise UsageError(f"{name} must hold integer token ids, got {value!r}.")
    if ids:
        validate_id_range(min(ids), max(ids), vocab_size, f"{name}: token id")
    return list(map(int, ids))


def parse_prompts(prompts: Prompts, mask: Tensor | None, vocab_size: int) -> list[list[int]]:
    if isinstance(prompts, Tensor):
        if not is_integer_tensor(prompts) or prompts.dim() != 2:
            raise UsageError(f"prompts must be an integer tensor of shape (B, T), got {describe_value(prompts)}.")
        check_mask(mask, prompts)
        if mask is not None:
            prompts = [row[is_valid] for row, is_valid in zip(prompts.long().cpu(), mask.cpu(), strict=True)]
    elif mask is not None:
        raise UsageError("mask must be None unless prompts is a tensor. Prompts in a list need no padding.")
    elif isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        raise UsageError(f"prompts must be a batch of token ids, such as [[1, 2, 3]]; got {describe_value(prompts)}.")
    rows = [parse_token_ids(row, f"prompts[{index}]", vocab_size) for index, row in enumerate(prompts)]
    if not rows:
        raise UsageError("prompts must hold at least one prompt.")
    return rows


def parse_generators(generator: object, count: int) -> list[torch.Generator | None]:
    if generator is None or isinstance(generator, torch.Generator):
        return [generator] * count
    if not isinstance(generator, Sequence) or [isinstance(x, torch.Generator) for x in generator] != [True] * count:
        raise UsageError(f"generator must be a torch.Generator, or a list of {count}, one for each prompt.")
    return list(generator)


def read_prompts(read: Callable[..., State], rows: list[list[int]], state: State | None, device: torch.device) -> State:
    """The state after `rows`, from the model's `read`."""
    for index, row in enumerate(rows):
        if not row and (state is None or not state["hidden"][index].any()):
            raise UsageError(f"prompts[{index}] is empty, so it needs a state that has read at least one token.")
    tokens = pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True, padding_value=-1)
    for start in range(0, tokens.shape[1], PROMPT_CHUNK_LENGTH):
        chunk = tokens[:, start : start + PROMPT_CHUNK_LENGTH]
        mask = None if chunk.min() >= 0 else copy_to_device(chunk >= 0, device)
        state = read(copy_to_device(chunk, device), state, mask)
    return state
