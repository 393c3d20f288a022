"""The boundaries of packed sequences, for the scans that take a `seq_idx` (B, T) which never decreases along a row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.ops.validation import describe_value


def check_no_state(seq_idx: Tensor | None, name: str, state: Tensor | None) -> None:
    """Raise UsageError if both are given: every packed sequence starts from a zero state."""
    if seq_idx is not None and state is not None:
        raise UsageError(f"{name} must be None when seq_idx is given, got {describe_value(state)}.")


def find_resets(seq_idx: Tensor) -> Tensor:
    """Bool (B, T), True on the first token of each sequence except a row's first."""
    return seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], dim=1)


def find_sequence_bounds(seq_idx: Tensor) -> tuple[Tensor, Tensor]:
    """For each token t, the int32 indices start <= t < stop of its sequence. Both are (B, T)."""
    ids = find_resets(seq_idx).cumsum(1)  # Sorted whatever the input, since kernels index with the result.
    return torch.searchsorted(ids, ids, out_int32=True), torch.searchsorted(ids, ids, out_int32=True, right=True)


def find_optional_bounds(seq_idx: Tensor | None, like: Tensor) -> tuple[Tensor, ...]:
    """`find_sequence_bounds`, or two empty tensors for None, so that one compiled Numba kernel takes both."""
    return (like.new_empty(0, 0, dtype=torch.int32),) * 2 if seq_idx is None else find_sequence_bounds(seq_idx)


def delay_tokens(x: Tensor, seq_idx: Tensor, lag: int) -> Tensor:
    """x (B, T, C) delayed by `lag` tokens, with zeros on the first `lag` tokens of each sequence."""
    length = x.shape[1]
    is_same_sequence = F.pad(seq_idx, (lag, 0))[:, :length] == seq_idx
    return torch.where(is_same_sequence[..., None], F.pad(x, (0, 0, lag, 0))[:, :length], 0)
