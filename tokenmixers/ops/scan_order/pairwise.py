"""A linear recurrence in depth log T, for the portable forms of the scans."""

import torch
import torch.nn.functional as F
from torch import Tensor


def clear_at_resets(x: Tensor, resets: Tensor | None) -> Tensor:
    """x (..., N, C) with zeros where `resets` (...) is True. Multiplying by 0 would let NaN through."""
    return x if resets is None else torch.where(resets[..., None, None], 0, x)


def compute_states(decay: Tensor, update: Tensor, resets: Tensor | None) -> Tensor:
    """Every h_t = decay_t h_{t-1} + update_t, (B, T, N, C). Each recursion combines pairs of tokens.

    h_{t-1} is 0 at t = 0, and where the bool `resets` (B, T) is True.
    """
    length = update.shape[1]
    if length == 1:
        return update
    if length % 2:
        decay, update = (F.pad(tensor, (0, 0, 0, 0, 0, 1)) for tensor in (decay, update))
    (decay_0, decay_1), (update_0, update_1) = (tensor.unflatten(1, (-1, 2)).unbind(2) for tensor in (decay, update))
    resets_0 = resets_1 = pair_resets = None
    if resets is not None:
        resets_0, resets_1 = F.pad(resets, (0, length % 2)).unflatten(1, (-1, 2)).unbind(2)
        pair_resets = resets_0 | resets_1
    pair_update = update_1.addcmul(decay_1, clear_at_resets(update_0, resets_1))
    odd = compute_states(clear_at_resets(decay_0, resets_1) * decay_1, pair_update, pair_resets)
    even = update_0.addcmul(decay_0, clear_at_resets(F.pad(odd, (0, 0, 0, 0, 1, -1)), resets_0))
    return torch.stack([even, odd], dim=2).flatten(1, 2)[:, :length]
