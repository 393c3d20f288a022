"""Padding and prefix tokens. A mask is bool (B, T), True on valid tokens and False on padding."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenmixers.mixers.context import Context, Grid, State
from tokenmixers.ops import tensors
from tokenmixers.ops.define import Op, define_op


def _define_padding_op(kernel_name: str) -> Callable[..., Op]:
    """A decorator for an op that is linear in x (B, T, C), and whose second argument is a mask."""
    kernels = {"triton": f"tokenmixers.ops.padding.gpu:{kernel_name}"}
    return define_op(
        elementwise=True, is_linear=True, input_shapes=lambda x, *_: [x.shape[:3], x.shape[:2]], kernels=kernels
    )


@_define_padding_op("ZeroPadding")
def zero_padding(x: Tensor, mask: Tensor) -> Tensor:
    """One kernel launch for each pass on a GPU, where `torch.where` needs a second one to create its scalar."""
    return tensors.zero_masked(x, mask)


def zero_masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return x (B, T, C) with 0 wherever `mask` is False, even where x is NaN."""
    return x if mask is None else zero_padding(x, mask)


class Packing:
    """A permutation that moves each sample's valid tokens to the front, in order. It is the identity without a mask.

    A mixer whose output depends on the distance between tokens packs its input, so that padding adds no distance.
    """

    def __init__(self, mask: Tensor | None) -> None:
        self.mask = self.packed_mask = mask
        if mask is not None:
            self.counts = mask.sum(1, keepdim=True)
            index = torch.arange(mask.shape[1], device=mask.device)
            self.packed_mask = index < self.counts
            self.destinations = torch.where(mask, mask.cumsum(1), self.counts + (~mask).cumsum(1)) - 1
            self.sources = self.destinations.scatter(1, self.destinations, index.expand_as(mask))

    def pack(self, x: Tensor) -> Tensor:
        """Return x (B, T, C) with its valid tokens first and zeros after them, as in `packed_mask`."""
        return x if self.mask is None else zero_masked(tensors.gather_tokens(x, self.sources), self.packed_mask)

    def unpack(self, x: Tensor) -> Tensor:
        """Move the tokens of x (B, T, C) back to their original positions."""
        return x if self.mask is None else tensors.gather_tokens(x, self.destinations)

    def prepend_history(self, history: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Concatenate history (B, N, C) and packed x. Return the result (B, N + T, C) and its last N valid tokens."""
        joined = torch.cat([history, self.pack(x)], dim=1)
        if self.mask is None:
            return joined, joined[:, x.shape[1] :].clone()  # A view would keep the whole chunk alive.
        return joined, tensors.gather_tokens(joined, self.counts + torch.arange(history.shape[1], device=x.device))


def extend_mask(state: State | None, mask: Tensor | None, past_length: int, x: Tensor) -> Tensor | None:
    """Return the mask (B, past_length + T) of `state["mask"]` followed by chunk x, or None if neither has a mask."""
    past_mask = None if state is None else state.get("mask")
    if past_mask is None and mask is None:
        return None
    ones = x.new_ones(x.shape[0], past_length + x.shape[1], dtype=torch.bool)
    past_mask = ones[:, :past_length] if past_mask is None else past_mask
    return torch.cat([past_mask, ones[:, past_length:] if mask is None else mask], dim=1)


def split_prefix(x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor | None, Packing]:
    """The prefix, the other tokens and their mask. A sequence is packed first, so that padding is never the prefix."""
    packing, count = Packing(context.mask if context.grid is None else None), context.num_prefix
    x, mask = packing.pack(x), packing.packed_mask if context.grid is None else context.mask
    prefix, body = x.split_with_sizes([count, x.shape[1] - count], dim=1)  # One backward op; slices need two.
    return prefix, body, None if mask is None else mask[:, count:], packing


def compute_masked_mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean (B, 1, C) of the valid tokens of x (B, T, C), or 0 where there are none."""
    if mask is None:
        return x.mean(1, keepdim=True) if x.shape[1] else x.sum(1, keepdim=True)
    # Dividing the mean, not a sum, keeps half precision in range.
    fraction = mask.sum(1).clamp(min=1).to(torch.promote_types(x.dtype, torch.float32)) / max(x.shape[1], 1)
    return (compute_masked_mean(zero_masked(x, mask), None) / fraction[:, None, None]).to(x.dtype)


@_define_padding_op("PrefixMean")
def add_mean_to_prefix(x: Tensor, mask: Tensor | None, grid: Grid | None, num_prefix: int) -> Tensor:
    """Add the mean of the valid tokens after the prefix of x (B, T, C) to each prefix token. Padding is undefined."""
    prefix, body, body_mask, packing = split_prefix(x, Context(mask, grid, num_prefix))
    return packing.unpack(torch.cat([prefix + compute_masked_mean(body, body_mask), body], dim=1))
