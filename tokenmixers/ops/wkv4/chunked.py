"""The portable form of wkv4: a tree of chunks, whose depth is the logarithm of T to the base CHUNK_LENGTH.

A node is the `Average` of a span of tokens, with the number of unmasked tokens in that span. The decay between two
nodes is log_w times an exact integer, and each sum is scaled by its own largest exponent, so nothing overflows.

With packed sequences, a node averages only the last sequence in its span, and the log decay across a reset is -inf.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.ops.scan_order.boundaries import find_resets
from tokenmixers.ops.tensors import zero_masked
from tokenmixers.ops.wkv4.reference import EMPTY_EXPONENT, Average, merge_averages, unpack_state

CHUNK_LENGTH = 8


def _sum_nodes(nodes: Average, log_decay: Tensor, is_returned: bool) -> Average:
    """The sum over axis -2 of exp(log_decay) nodes. The exponent's gradient cancels, unless it `is_returned`."""
    numerators, denominators, exponents = nodes
    decayed = exponents + log_decay if is_returned else exponents.detach() + log_decay.detach()
    exponent = decayed.amax(-2, keepdim=True).clamp(min=EMPTY_EXPONENT)
    weights = torch.exp(exponents - exponent + log_decay)
    return (weights * numerators).sum(-2), (weights * denominators).sum(-2), exponent.squeeze(-2)


def _scan_nodes(
    nodes: Average, counts: Tensor, resets: Tensor | None, log_w: Tensor, state: Average
) -> tuple[Average, Average]:
    """The average before each of N nodes (B, N, C), and the one after the last.

    `counts` (B or 1, N, 1) is each node's number of tokens, and `resets` (B, N, 1) its number of resets.
    """
    node_count = counts.shape[1]
    if node_count == 1:
        before = state[0][:, None], state[1][:, None], state[2][:, None]
        log_decay = counts[:, 0] * log_w
        if resets is not None:
            log_decay = torch.where(resets[:, 0] > 0, -torch.inf, log_decay)
        return before, merge_averages(state, (nodes[0][:, 0], nodes[1][:, 0], nodes[2][:, 0]), log_decay)
    size = min(node_count, CHUNK_LENGTH)

    def split_chunks(x: Tensor, padding_value: float = 0.0) -> Tensor:
        padded = F.pad(x, (0, 0, 0, -node_count % size), value=padding_value) if node_count % size else x
        return padded.unflatten(1, (-1, size))

    nodes = split_chunks(nodes[0]), split_chunks(nodes[1]), split_chunks(nodes[2], EMPTY_EXPONENT)
    counts = split_chunks(counts)
    ends = counts.cumsum(2)
    decay_to_end, chunk_resets = (ends[:, :, -1:] - ends) * log_w, None
    causal_bias = log_w.new_full((size, size), -torch.inf).triu(1)[..., None]
    if resets is not None:
        reset_totals = F.pad(split_chunks(resets).cumsum(2), (0, 0, 1, 0))  # Before each node, and after the last.
        chunk_resets = reset_totals[:, :, -1]
        decay_to_end = torch.where(reset_totals[:, :, 1:] == reset_totals[:, :, -1:], decay_to_end, -torch.inf)
        is_same_sequence = reset_totals[:, :, :-1, None] == reset_totals[:, :, None, :-1]
        causal_bias = torch.where(is_same_sequence, causal_bias, -torch.inf)
    chunks = _sum_nodes(nodes, decay_to_end, is_returned=True)
    before_chunks, final_state = _scan_nodes(chunks, ends[:, :, -1], chunk_resets, log_w, state)

    # The sources of node i are the average before its chunk, at index 0, and the nodes before it, at 1 to i.
    numerators, denominators, exponents = (
        torch.cat([before[:, :, None], x[:, :, :-1]], dim=2)[:, :, None]
        for before, x in zip(before_chunks, nodes, strict=True)
    )
    starts = ends - counts
    ages = (starts[:, :, :, None] - starts[:, :, None]).clamp(min=0)
    sums = _sum_nodes((numerators, denominators, exponents), causal_bias + ages * log_w, is_returned=False)
    numerator, denominator, exponent = (x.flatten(1, 2)[:, :node_count] for x in sums)
    return (numerator, denominator, exponent), final_state


def _scan_direction(
    tokens: Average, counts: Tensor, seq_idx: Tensor | None, log_w: Tensor, state: Average
) -> tuple[Average, Average]:
    """`_scan_nodes` over tokens. The reset after a sequence belongs to its last token, whose node is thus empty."""
    if seq_idx is None:
        return _scan_nodes(tokens, counts, None, log_w, state)
    is_end = find_resets(seq_idx.flip(1)).flip(1)[..., None]
    denominators = torch.where(is_end, 0.0, counts)
    nodes = tokens[0] * denominators, denominators.expand_as(tokens[0]), torch.where(is_end, EMPTY_EXPONENT, tokens[2])
    return _scan_nodes(nodes, counts, is_end.to(counts.dtype), log_w, state)


def scan_chunks(
    k: Tensor, v: Tensor, log_w: Tensor, u: Tensor, state: Tensor | None, mask: Tensor | None,
    bidirectional: bool, return_state: bool, seq_idx: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """As `reference.scan_tokens`."""
    k, v = zero_masked(k, mask), zero_masked(v, mask)
    log_w = log_w.clamp(min=EMPTY_EXPONENT)  # The same decay as -inf, but 0 tokens of it are not NaN.
    counts = k.new_ones(1, k.shape[1], 1) if mask is None else mask[..., None].to(k.dtype)
    exponents = k if mask is None else torch.where(mask[..., None], k, EMPTY_EXPONENT)
    tokens, zeros = (v, counts.expand_as(k), exponents), torch.zeros_like(k[:, 0])
    initial_state = (zeros, zeros, zeros + EMPTY_EXPONENT) if state is None else unpack_state(state)
    past, final_state = _scan_direction(tokens, counts, seq_idx, log_w, initial_state)
    output = merge_averages(past, (v, k.new_ones(()), u + k))
    if bidirectional:
        flipped = tokens[0].flip(1), tokens[1].flip(1), tokens[2].flip(1)
        flipped_seq_idx = None if seq_idx is None else seq_idx.flip(1)
        future, _ = _scan_direction(flipped, counts.flip(1), flipped_seq_idx, log_w, initial_state)
        output = merge_averages((future[0].flip(1), future[1].flip(1), future[2].flip(1)), output)
    y = zero_masked(output[0] / output[1], mask)
    return [y, torch.stack(final_state, dim=1)] if return_state else [y]
