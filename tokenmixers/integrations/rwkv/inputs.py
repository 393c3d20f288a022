"""Validates the tokens and states that a language model is called with."""

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.integrations.value_checks import assert_on_device, can_read_values
from tokenmixers.mixers.base import State
from tokenmixers.ops.backends import is_eager
from tokenmixers.ops.validation import check_mask, describe_value
from tokenmixers.utils.torch_private import KeyPath, MappingKey, tree_map_with_path


def is_integer_tensor(x: object) -> bool:
    return isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def validate_id_range(min_id: int, max_id: int, vocab_size: int, label: str = "Token id") -> None:
    if min_id < 0 or max_id >= vocab_size:
        raise UsageError(
            f"{label} {min_id if min_id < 0 else max_id} is out of range: "
            f"the model's vocabulary runs from 0 to {vocab_size - 1}."
        )


def prepare_tokens(tokens: Tensor, mask: Tensor | None, embedding: Tensor) -> Tensor:
    """Validated token ids (B, T) as int64, with 0 wherever the mask is False."""
    if not is_integer_tensor(tokens) or tokens.dim() != 2 or tokens.shape[1] == 0:
        raise UsageError(f"tokens must be an integer tensor of shape (B, T) with T >= 1, got {describe_value(tokens)}.")
    if tokens.device != embedding.device:
        raise UsageError(f"The tokens are on {tokens.device}, but the model is on {embedding.device}.")
    check_mask(mask, tokens)
    tokens = tokens.long() if mask is None else torch.where(mask, tokens.long(), 0)
    vocab_size = embedding.shape[0]
    if can_read_values(tokens) and tokens.numel():
        min_id, max_id = tokens.aminmax()
        validate_id_range(int(min_id), int(max_id), vocab_size)
    elif is_eager(tokens) or torch.compiler.is_compiling():
        # In other cases, such as vmap, which does not support the assertion, the embedding checks its own indices.
        assert_on_device(tokens == tokens.clamp(0, vocab_size - 1), "A token id is outside the model's vocabulary.")
    return tokens


def get_state_batch_size(state: State) -> int:
    if not isinstance(state, dict) or state.keys() != {"blocks", "hidden"}:
        raise UsageError(
            f"state must be the second result of stream, or None; got {describe_value(state)}. Pass a mask as mask=."
        )
    return len(state["hidden"])


def validate_state(state: State, batch_size: int, dim: int) -> None:
    if (get_state_batch_size(state), state["hidden"].shape[1]) != (batch_size, dim):
        rows, width = state["hidden"].shape
        raise UsageError(f"The state is for a batch of {rows} at width {width}, not of {batch_size} at width {dim}.")


def convert_state(state: State, x: Tensor) -> State:
    """`state` with the device and dtype of the activations x, after `model.to`. Scan states keep their dtype."""
    if (state["hidden"].dtype, state["hidden"].device) == (x.dtype, x.device):
        return state

    def convert_leaf(path: KeyPath, leaf: Tensor) -> Tensor:
        return leaf.to(x) if path[-1] in (MappingKey("last"), MappingKey("hidden")) else leaf.to(x.device)

    return tree_map_with_path(convert_leaf, state)
