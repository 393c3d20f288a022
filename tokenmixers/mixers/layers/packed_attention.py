"""Attention on packed sequences. q is (B, H, T, N), k and v are (B, H_kv, T, N), and `seq_idx` and `mask` (B, T)."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenmixers.ops.backends import is_eager
from tokenmixers.ops.verification import is_capturing

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""(q, k, v, mask) -> y."""

CPU_CALL_COST, GPU_CALL_COST = 1 << 19, 1 << 28
"""The estimated overhead of a call, in products of a query's and a key's channel. A batch pads no more than this."""


def can_read_lengths(x: Tensor) -> bool:
    """Whether the host can read tensors that are computed along with x."""
    return is_eager(x) and x.shape[0] > 0 and not is_capturing(x)


def attend_separately(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, seq_idx: Tensor
) -> Tensor:
    """Call `attend` on batches of single sequences. The lengths are read on the host, which synchronizes a GPU."""
    batch, length = seq_idx.shape
    ids = (seq_idx.cpu() + length * torch.arange(batch, device="cpu")[:, None]).flatten()
    tokens = torch.arange(len(ids), device="cpu") if mask is None else mask.cpu().flatten().nonzero()[:, 0]
    if len(tokens) == 0:
        return attend(q[:, :, :1], k[:, :, :1], v[:, :, :1], None).expand_as(q)
    lengths = ids[tokens].unique_consecutive(return_counts=True)[1].tolist()
    max_padding = (CPU_CALL_COST if q.is_cpu else GPU_CALL_COST) // (q.shape[1] * q.shape[3])
    groups = _group_by_length(lengths, max_padding)
    shapes = [(len(group), lengths[group[0]]) for group in groups]
    sizes = [count * longest for count, longest in shapes]

    inputs = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    order = [sequence for group in groups for sequence in group]
    is_in_order = order == list(range(len(order))) and sum(sizes) == len(tokens) == len(ids)
    masks: list[Tensor | None] = [None] * len(groups)
    if not is_in_order:
        sources, is_valid = _find_sources(lengths, order, [longest for count, longest in shapes for _ in range(count)])
        sources = tokens[sources]
        destinations = torch.zeros_like(ids).index_put((sources[is_valid],), is_valid.nonzero()[:, 0]).to(q.device)
        sources = sources.to(q.device)
        inputs = [x.index_select(0, sources) for x in inputs]
        for index, part in enumerate(() if causal else is_valid.to(q.device).split(sizes)):
            if lengths[groups[index][-1]] < shapes[index][1]:
                masks[index] = part.view(shapes[index])

    outputs = []
    # The backward pass of `split` is one `cat`. Slices would each allocate a gradient of the full size.
    for shape, group_mask, *parts in zip(shapes, masks, *(x.split(sizes) for x in inputs), strict=True):
        group_q, group_k, group_v = (x.unflatten(0, shape).transpose(1, 2) for x in parts)
        outputs.append(attend(group_q, group_k, group_v, group_mask).transpose(1, 2).flatten(0, 1))
    y = torch.cat(outputs)
    return (y if is_in_order else y.index_select(0, destinations)).unflatten(0, (batch, length)).transpose(1, 2)


def _group_by_length(lengths: list[int], max_padding: int) -> list[list[int]]:
    """The sequences of each batch, longest first. Padding adds at most `max_padding` pairs of tokens to a batch."""
    groups: list[list[int]] = []
    padding = 0
    for sequence in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if groups and (padding := padding + lengths[groups[-1][0]] ** 2 - lengths[sequence] ** 2) <= max_padding:
            groups[-1].append(sequence)
        else:
            groups.append([sequence])
            padding = 0
    # Unless batching saves most of the calls, it is faster to leave the tokens in their order.
    return groups if 2 * len(groups) < len(lengths) else [[sequence] for sequence in range(len(lengths))]


def _find_sources(lengths: list[int], order: list[int], padded_lengths: list[int]) -> tuple[Tensor, Tensor]:
    """For each token of the padded sequences in `order`, its index among the valid tokens, and whether it is valid.

    Padding repeats the last token of its own sequence, so that it cannot bring in another sequence's NaN.
    """
    counts, padded_counts, sequences = (torch.tensor(x, device="cpu") for x in (lengths, padded_lengths, order))
    rows = torch.repeat_interleave(padded_counts)
    positions = torch.arange(len(rows), device="cpu") - (padded_counts.cumsum(0) - padded_counts)[rows]
    starts, counts = (counts.cumsum(0) - counts)[sequences][rows], counts[sequences][rows]
    return starts + positions.minimum(counts - 1), positions < counts


def attend_with_nan_isolation(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seq_idx: Tensor
) -> Tensor:
    """Call an `attend` that masks the other sequences' scores, through which their NaN and inf would still pass.

    Such tokens are replaced by zeros, and all the outputs of their sequences by NaN.
    """
    q_finite, k_finite, v_finite = (x.isfinite().all(3).all(1) for x in (q, k, v))
    is_finite, ids = q_finite & k_finite & v_finite, seq_idx.long()
    q, k, v = (torch.where(is_finite[:, None, :, None], x, 0.0) for x in (q, k, v))
    is_clean = torch.zeros_like(ids).scatter_add(1, ids, (~is_finite).long()).gather(1, ids) == 0
    return torch.where(is_clean[:, None, :, None], attend(q, k, v, mask), torch.nan)
