"""Packed sequences for a mixer that does not read `seq_idx`: each sequence becomes a sample of a padded batch."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.mixers.context import Context
from tokenmixers.utils.torch_private import disable_dynamo

MAX_PADDING_RATIO = 1.25
"""The longest sequence of a batch has at most this many times the tokens of its shortest."""


@disable_dynamo  # Each set of lengths would be compiled again.
def mix_separately(mix: Callable[[Tensor, Context], Tensor], x: Tensor, context: Context) -> Tensor:
    """Apply `mix` to each sequence of x (B, T, C) alone. The lengths are read on the host, which synchronizes a GPU."""
    if torch.onnx.is_in_onnx_export() or torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise UsageError(
            "seq_idx cannot be exported for a mixer without the capability 'packs', or together with grid or "
            "num_prefix. Export the model without seq_idx, and pass a padded batch and its mask."
        )
    batches = list(_create_batches(context))
    if not batches:
        return mix(x[:, :1], Context()).expand_as(x)  # All padding, but every parameter still needs a gradient.
    shape, shared_carry = x.shape[:2], {} if context.carry is None else context.carry
    outputs, carries = [], []
    for index, mask in batches:
        inputs = {key: _gather_tokens(value, key, shape, index, mask) for key, value in shared_carry.items()}
        carry = dict(inputs)
        batch_context = replace(context, mask=mask, carry=None if context.carry is None else carry, seq_idx=None)
        outputs.append(mix(_gather_tokens(x, "x", shape, index, mask), batch_context))
        carries.append({key: value for key, value in carry.items() if value is not inputs.get(key)})
    for key in carries[0]:
        shared_carry[key] = _scatter_tokens([carry[key] for carry in carries], key, shape, batches)
    return _scatter_tokens(outputs, "y", shape, batches)


def _create_batches(context: Context) -> Iterator[tuple[Tensor, Tensor | None]]:
    """For each batch of similar lengths, the flat index (N, S) of its tokens in (B, T), and its mask or None."""
    assert context.seq_idx is not None
    device = context.seq_idx.device
    is_valid = torch.ones_like(context.seq_idx, dtype=torch.bool) if context.mask is None else context.mask
    is_valid = is_valid.flatten().cpu()
    ids = F.pad(context.seq_idx.diff(dim=1), (1, 0), value=1).flatten().cpu().cumsum(0)
    tokens = torch.arange(len(ids)) if context.grid else is_valid.nonzero()[:, 0]  # A grid keeps its empty cells.
    sequences = tokens.split(ids[tokens].unique_consecutive(return_counts=True)[1].tolist()) if len(tokens) else ()
    groups: list[list[Tensor]] = []
    for sequence in sorted(sequences, key=len, reverse=True):
        if context.grid:
            if not is_valid[sequence].any():
                continue
            if len(sequence) != (expected := context.num_prefix + torch.Size(context.grid).numel()):
                raise UsageError(
                    f"grid={context.grid} with num_prefix={context.num_prefix} makes {expected} tokens, "
                    f"but seq_idx has a sequence of {len(sequence)}."
                )
        if not groups or len(groups[-1][0]) > MAX_PADDING_RATIO * len(sequence):
            groups.append([])
        groups[-1].append(sequence)
    for group in groups:
        index = torch.nn.utils.rnn.pad_sequence(group, batch_first=True, padding_value=-1)
        index = F.pad(index, (0, max(context.num_prefix - index.shape[1], 0)), value=-1)
        mask = (index >= 0) & is_valid[index]
        yield index.clamp(min=0).to(device), None if mask.all() else mask.to(device)


def _gather_tokens(x: Tensor, name: str, shape: torch.Size, index: Tensor, mask: Tensor | None) -> Tensor:
    """x (B, T, ...) -> (N, S, ...), with zeros on padding."""
    _check_token_axes(x, name, shape)
    tokens = x.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)
    return tokens if mask is None else torch.where(mask.view(*mask.shape, *[1] * (x.dim() - 2)), tokens, 0)


def _scatter_tokens(
    parts: list[Tensor], name: str, shape: torch.Size, batches: list[tuple[Tensor, Tensor | None]]
) -> Tensor:
    """One (N, S, ...) tensor for each batch -> (B, T, ...), with zeros on padding."""
    for part, (index, _) in zip(parts, batches, strict=True):
        _check_token_axes(part, name, index.shape)
    spare_row = shape.numel()  # Receives the padding.
    rows = [(index if mask is None else index.where(mask, spare_row)).flatten() for index, mask in batches]
    tokens = torch.cat([part.flatten(0, 1) for part in parts])
    y = tokens.new_zeros(spare_row + 1, *tokens.shape[1:]).index_add(0, torch.cat(rows), tokens)
    return y[:spare_row].unflatten(0, shape)


def _check_token_axes(x: Tensor, name: str, shape: torch.Size) -> None:
    if x.shape[:2] != shape:
        raise UsageError(
            f"With seq_idx, carry[{name!r}] must have one entry for each token, (B, T, ...); got {tuple(x.shape)}."
        )
