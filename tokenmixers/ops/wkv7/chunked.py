"""The portable form of wkv7: matrix products over chunks, as `matrix_scan/chunked.py` describes.

With S the state before token t and removed_t = a_t S, the recurrence is that of wkv6 with two writes:

    y_t = query_t S + (r_t . k_t) v_t,  where query_t = r_t w_t + (r_t . b_t) a_t
    S <- diag(w_t) S + k_t^T v_t + b_t^T removed_t

Within a chunk, `removed` depends on its own earlier rows, which is a triangular linear system.
"""

import torch
from torch import Tensor

from tokenmixers.ops.matrix_scan.chunked import (
    compute_decays,
    compute_level_scores,
    merge_chunks,
    scan_chunk_states,
    split_chunks,
)


def _invert_by_levels(level_scores: Tensor) -> Tensor:
    """(I - the sum of `level_scores` over levels)^-1, by block inversion from the smallest blocks up."""
    first, *others = level_scores.unbind(-3)
    inverse = first + torch.eye(first.shape[-1], dtype=first.dtype, device=first.device)
    for scores in others:
        inverse = inverse + inverse @ scores @ inverse
    return inverse


def scan_chunks(
    r: Tensor, k: Tensor, v: Tensor, log_w: Tensor, a: Tensor, b: Tensor, state: Tensor, is_start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    length, current_token = r.shape[1], (r * k).sum(-1, keepdim=True) * v
    query = (r * log_w.exp()).addcmul((r * b).sum(-1, keepdim=True), a)
    query, k, v, log_w, a, b = split_chunks(query, k, v, log_w, a, b)
    decays = compute_decays(log_w, is_start)
    *readers, k_by_level, b_by_level = (x.unsqueeze(-3) * decays.to_midpoint for x in (query, a, k, b))
    query_k, a_k = (compute_level_scores(x, k_by_level, decays).sum(-3) for x in readers)
    query_b, a_b = (compute_level_scores(x, b_by_level, decays) for x in readers)
    inverse = _invert_by_levels(a_b)
    # For the state S before the chunk, removed = from_state S + from_values.
    from_state, from_values = inverse @ (a * decays.from_start), inverse @ (a_k @ v)
    k_to_end, b_to_end = (k * decays.to_end).transpose(-1, -2), (b * decays.to_end).transpose(-1, -2)
    transitions = torch.diag_embed(decays.total) + b_to_end @ from_state
    states, state = scan_chunk_states(transitions, k_to_end @ v + b_to_end @ from_values, state, torch.matmul)
    removed = from_state @ states + from_values
    y = (query * decays.from_start) @ states + query_k @ v + query_b.sum(-3) @ removed
    return current_token + merge_chunks(y, length), state
