"""Converts the attention mask that timm passes to a block into the padding mask that a mixer takes."""

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.integrations.value_checks import assert_on_device, can_read_values
from tokenmixers.ops.validation import describe_value

_MAX_MASKED_BIAS = -1000.0  # exp(-1000) is 0 in every dtype.
_NOT_PADDING_MESSAGE = (
    "A swapped model does not support this attn_mask, since mixers take only a padding mask: every valid token must "
    "attend to all valid tokens of its sample, in every head, with a bias of 0."
)


def convert_to_padding_mask(attn_mask: object, x: Tensor) -> Tensor:
    """Return bool (B, T), False on the padding of x (B, T, C).

    `attn_mask` broadcasts to (B, heads, T, T), and is bool or an additive bias. It masks the keys of the padding,
    and may also mask all keys for the padding's queries. Any other mask is an error.
    """
    batch, length = x.shape[:2]
    if not isinstance(attn_mask, Tensor) or not (attn_mask.dtype == torch.bool or attn_mask.is_floating_point()):
        raise UsageError(f"attn_mask must be a bool or floating-point tensor, got {describe_value(attn_mask)}.")
    mask = attn_mask[(None,) * (4 - attn_mask.dim())]
    if (
        mask.dim() != 4
        or mask.shape[0] not in (1, batch)
        or mask.shape[2] not in (1, length)
        or mask.shape[3] != length
    ):
        raise UsageError(
            f"attn_mask must have a shape such as ({batch}, 1, 1, {length}) or ({batch}, 1, {length}, {length}), "
            f"got {tuple(attn_mask.shape)}."
        )
    is_allowed = mask if mask.dtype == torch.bool else mask == 0
    is_valid = is_allowed.flatten(1, 2).any(1)
    is_padding_row = (is_allowed == is_valid[:, None, None]).all(3)
    if mask.shape[2] != 1:
        is_padding_row = is_padding_row | ~(is_valid[:, None] | is_allowed.any(3))
    if mask.is_floating_point():
        is_padding_row = is_padding_row & (is_allowed | (mask <= _MAX_MASKED_BIAS)).all(3)
    if not can_read_values(mask):
        assert_on_device(is_padding_row, _NOT_PADDING_MESSAGE)
    elif not is_padding_row.all():
        raise UsageError(_NOT_PADDING_MESSAGE)
    return is_valid.expand(batch, length)
