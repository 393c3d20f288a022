"""Reorders tokens for a causal scan in each direction, with each sample's padding moved to its end, and back.

Both ops take a `mask` (B, T) and its cumulative sum `ranks`, or None for both when there is no padding.
"""

from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.define import define_op
from tokenmixers.ops.tensors import gather_tokens, zero_masked


def _compute_positions(mask: Tensor, ranks: Tensor, reverse: bool) -> Tensor:
    """Each token's index in the order of the scan: (B, T)."""
    counts, index = ranks[:, -1:], torch.arange(mask.shape[1], device=mask.device)
    return torch.where(mask, counts - ranks if reverse else ranks - 1, counts + index - ranks)


def _order_tokens(tensors: tuple[Tensor, ...], mask: Tensor | None, ranks: Any, reverse: bool) -> tuple[Tensor, ...]:
    if mask is None:
        return tuple(x.flip(1) for x in tensors) if reverse else tensors
    positions, index = _compute_positions(mask, ranks, reverse), torch.arange(mask.shape[1], device=mask.device)
    sources, is_valid = positions.scatter(1, positions, index.expand_as(mask)), index < ranks[:, -1:]
    return tuple(zero_masked(gather_tokens(x, sources), is_valid) for x in tensors)


def _restore_order(y: Tensor, mask: Tensor | None, ranks: Any, reverse: bool) -> Tensor:
    if mask is None:
        return y.flip(1) if reverse else y
    return gather_tokens(y, _compute_positions(mask, ranks, reverse))


def order_seq_idx(seq_idx: Tensor, mask: Tensor | None, ranks: Any, reverse: bool) -> Tensor:
    """A normalized `seq_idx` (B, T) in one of the orders of `split_directions`, renumbered to count up from 0."""
    ids = seq_idx[:, -1:] - seq_idx if reverse else seq_idx
    if mask is None:
        return ids.flip(1) if reverse else ids
    return ids.scatter(1, _compute_positions(mask, ranks, reverse), torch.where(mask, ids, seq_idx[:, -1:]))


def _find_mismatched_tokens(_: str, x: Tensor, *arguments: Any) -> str | None:
    if all(y.dim() == 3 and y.shape[:2] == x.shape[:2] and y.device == x.device for y in (x, *arguments[3:])):
        return None
    return "takes tensors of shape (B, T, width) with the same B, T and device"


@define_op(
    elementwise=True,
    is_linear=True,
    input_shapes=lambda x, *_: [x.shape, x.shape[:2], x.shape[:2]],
    kernels={"triton": ".gpu:SplitDirections"},
    find_unsupported=_find_mismatched_tokens,
)
def split_directions(
    x: Tensor, mask: Tensor | None, ranks: Tensor | None, bidirectional: bool, *others: Tensor
) -> tuple[Tensor, ...]:
    """x and `others`, each (B, T, any width), with the valid tokens first and zeros after them.

    If `bidirectional`, they are followed by the same tensors with the valid tokens in reverse order.
    """
    causal = _order_tokens((x, *others), mask, ranks, False)
    return causal + _order_tokens((x, *others), mask, ranks, True) if bidirectional else causal


@define_op(
    elementwise=True,
    is_linear=True,
    input_shapes=lambda y, *_: [y.shape[:3], y.shape, y.shape[:2], y.shape[:2]],
    kernels={"triton": ".gpu:MergeDirections"},
)
def merge_directions(causal: Tensor, anticausal: Tensor | None, mask: Tensor | None, ranks: Tensor | None) -> Tensor:
    """The sum of the scans' outputs (B, T, C), each moved back from the order of `split_directions`."""
    y = _restore_order(causal, mask, ranks, False)
    return y if anticausal is None else y + _restore_order(anticausal, mask, ranks, True)
