"""wkv4 one token at a time in plain PyTorch: the definition that the other forms are tested against."""

import torch
from torch import Tensor

from tokenmixers.ops.recurrence import run_recurrence
from tokenmixers.ops.scan_order.boundaries import find_resets
from tokenmixers.ops.tensors import zero_masked

EMPTY_EXPONENT = -1e30
"""The exponent of a state that holds no token. It is finite so that differences of exponents are too."""

Average = tuple[Tensor, Tensor, Tensor]
"""A weighted average as (numerator, denominator, exponent), with both sums scaled by exp(-exponent)."""


def merge_averages(old: Average, new: Average, log_w: Tensor | float = 0.0) -> Average:
    """exp(log_w) old + new."""
    exponent = torch.maximum(old[2] + log_w, new[2])
    # Subtracting first cancels the rounding of the exponent, which would otherwise accumulate over a long sequence.
    old_scale, new_scale = torch.exp(old[2] - exponent + log_w), torch.exp(new[2] - exponent)
    return old_scale * old[0] + new_scale * new[0], old_scale * old[1] + new_scale * new[1], exponent


def unpack_state(state: Tensor) -> Average:
    return state[:, 0], state[:, 1], state[:, 2]


def select_average(condition: Tensor, if_true: Average, if_false: Average) -> Average:
    numerator, denominator, exponent = (torch.where(condition, x, y) for x, y in zip(if_true, if_false, strict=True))
    return numerator, denominator, exponent


def scan_tokens(
    k: Tensor, v: Tensor, log_w: Tensor, u: Tensor, state: Tensor | None, mask: Tensor | None,
    bidirectional: bool, return_state: bool, seq_idx: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """k, v (B, T, C); log_w, u (C,); state (B, 3, C); mask, seq_idx (B, T)."""
    k, v = zero_masked(k, mask), zero_masked(v, mask)
    initial_state = _create_empty_average(k[:, 0]) if state is None else unpack_state(state)
    output: Average = (v, torch.ones_like(v), u + k)
    for reverse in (False, True) if bidirectional else (False,):
        is_start = None
        if seq_idx is not None:
            is_start = find_resets(seq_idx.flip(1)).flip(1) if reverse else find_resets(seq_idx)
        past, final_state = run_recurrence(_step, initial_state, (k, v, mask, is_start), (log_w,), reverse)
        output = merge_averages(past, output)
    y = zero_masked(output[0] / output[1], mask)
    return [y, torch.stack(final_state, dim=1)] if return_state else [y]


def _create_empty_average(like: Tensor) -> Average:
    return torch.zeros_like(like), torch.zeros_like(like), torch.full_like(like, EMPTY_EXPONENT)


def _step(
    past: Average, k: Tensor, v: Tensor, mask: Tensor | None, is_start: Tensor | None, log_w: Tensor
) -> tuple[Average, Average]:
    """The average of the tokens before this one, and the average that includes it."""
    if is_start is not None:
        past = select_average(is_start[:, None], _create_empty_average(k), past)
    updated = merge_averages(past, (v, torch.ones_like(v), k), log_w)
    return past, updated if mask is None else select_average(mask[:, None], updated, past)
