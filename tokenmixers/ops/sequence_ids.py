"""Packed sequences: several sequences in one row of a batch, which `seq_idx` tells apart."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.ops.recurrence import compute_running_max
from tokenmixers.ops.validation import describe_value


def normalize_seq_idx(seq_idx: Tensor | None, mask: Tensor | None, x: Tensor) -> Tensor | None:
    """Validate a user's `seq_idx` (B, T) for x (B, T, ...), and number each row's sequences 0, 1, 2, ... in int32.

    A sequence starts at each valid token whose value differs from that of the previous valid token. The values on
    padding are ignored: padding joins the preceding sequence, or the first one at the start of a row.
    """
    if seq_idx is None:
        return None
    is_tensor = isinstance(seq_idx, Tensor)
    if not is_tensor or seq_idx.shape != x.shape[:2] or seq_idx.is_floating_point() or seq_idx.dtype == torch.bool:
        raise UsageError(
            f"seq_idx must be an integer tensor of shape (B, T) = {tuple(x.shape[:2])}, got {describe_value(seq_idx)}."
        )
    if seq_idx.device != x.device:
        raise UsageError(f"seq_idx is on {seq_idx.device}, but the input is on {x.device}.")
    if mask is None:
        is_start = seq_idx[:, 1:] != seq_idx[:, :-1]
    else:
        previous_valid = compute_running_max(torch.where(mask, torch.arange(x.shape[1], device=x.device), -1))[:, :-1]
        is_start = (seq_idx[:, 1:] != seq_idx.gather(1, previous_valid.clamp(min=0))) & mask[:, 1:]
        is_start = is_start & (previous_valid >= 0)
    return F.pad(is_start.int(), (1, 0))[:, : x.shape[1]].cumsum(1, dtype=torch.int32)
