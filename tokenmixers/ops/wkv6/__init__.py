"""The recurrence of Eagle (RWKV-5) and Finch (RWKV-6)."""

import torch
from torch import Tensor

from tokenmixers.ops.backends import Backend
from tokenmixers.ops.matrix_scan import define_matrix_op, run_matrix_op
from tokenmixers.ops.recurrence import run_recurrence
from tokenmixers.ops.validation import check_rank, check_shapes
from tokenmixers.ops.wkv6.chunked import scan_chunks


def scan_tokens(
    r: Tensor, k: Tensor, v: Tensor, log_w: Tensor, u: Tensor, state: Tensor, is_start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The definition of `wkv6`, one token at a time. The other forms are tested against it."""
    return run_recurrence(_step, state, (r, k, v, log_w.exp(), is_start), (u,))


def _step(
    state: Tensor, r: Tensor, k: Tensor, v: Tensor, w: Tensor, is_start: Tensor | None, u: Tensor
) -> tuple[Tensor, Tensor]:
    if is_start is not None:
        state = torch.where(is_start[:, None, None, None], 0.0, state)
    kv = k[..., None] * v[..., None, :]
    return (r[..., None] * (state + u[..., None] * kv)).sum(-2), w[..., None] * state + kv


OP = define_matrix_op("wkv6", scan_tokens, scan_chunks)


def wkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    log_w: Tensor,
    u: Tensor,
    state: Tensor | None = None,
    backend: Backend | None = None,
    *,
    mask: Tensor | None = None,
    seq_idx: Tensor | None = None,
    bidirectional: bool = False,
    return_state: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """The WKV operator of Eagle and Finch (arXiv 2404.05892).

    For each head, `y_t = r_t (S + diag(u) k_t^T v_t)`, and then `S = diag(exp(log_w_t)) S + k_t^T v_t`.

    Args:
        r: The receptance, (B, T, H, K).
        k: The keys, (B, T, H, K).
        v: The values, (B, T, H, V).
        log_w: The logarithm of the decay, at most 0: (B, T, H, K) for Finch, or (H, K) for Eagle.
        u: The bonus of the current token, (H, K).
        state: The initial S, (B, H, K, V). None is zeros.
        backend: None selects Numba on a CPU, Triton on a GPU that supports it, and otherwise "torch".
        mask: Boolean (B, T). Tokens where it is False are skipped, and their outputs are 0.
        seq_idx: Integer (B, T), for packed sequences. The state is reset at each valid token whose value differs from
            the previous one's. `state` belongs to a row's first sequence, and the final state to its last.
        bidirectional: Whether to add a reverse scan, counting the current token once. `state` must then be None.
        return_state: False skips writing the final state, which is larger than the inputs when T is small.

    Returns:
        The output (B, T, H, V), and the final state, which is None if `bidirectional` or not `return_state`.
    """
    check_rank("r", r, "B, T, H, K")
    shape, device = r.shape, r.device
    check_shapes(device, "H, K", shape[2:], u=u)
    if isinstance(log_w, Tensor) and log_w.dim() == 2:
        check_shapes(device, "H, K", shape[2:], log_w=log_w)
    else:
        check_shapes(device, "B, T, H, K", shape, log_w=log_w)
    return run_matrix_op(OP, backend, r, k, v, log_w, u, None, None, state, mask, bidirectional, return_state, seq_idx)
