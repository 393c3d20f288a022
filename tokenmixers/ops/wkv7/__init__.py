"""The recurrence of Goose (RWKV-7): a generalised delta rule."""

import torch
from torch import Tensor

from tokenmixers.ops.backends import Backend
from tokenmixers.ops.matrix_scan import define_matrix_op, run_matrix_op
from tokenmixers.ops.recurrence import run_recurrence
from tokenmixers.ops.validation import check_rank, check_shapes
from tokenmixers.ops.wkv7.chunked import scan_chunks


def scan_tokens(
    r: Tensor, k: Tensor, v: Tensor, log_w: Tensor, a: Tensor, b: Tensor, state: Tensor, is_start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The definition of `wkv7`, one token at a time. The other forms are tested against it."""
    return run_recurrence(_step, state, (r, k, v, log_w.exp(), a, b, is_start))


def _step(
    state: Tensor, r: Tensor, k: Tensor, v: Tensor, w: Tensor, a: Tensor, b: Tensor, is_start: Tensor | None
) -> tuple[Tensor, Tensor]:
    if is_start is not None:
        state = torch.where(is_start[:, None, None, None], 0.0, state)
    r, k, w, a, b = (x[..., None] for x in (r, k, w, a, b))
    state = w * state + k * v[..., None, :] + b * (a * state).sum(-2, keepdim=True)
    return (r * state).sum(-2), state


OP = define_matrix_op("wkv7", scan_tokens, scan_chunks)


def wkv7(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    log_w: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    backend: Backend | None = None,
    *,
    mask: Tensor | None = None,
    seq_idx: Tensor | None = None,
    bidirectional: bool = False,
    return_state: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """The WKV operator of Goose (arXiv 2503.14456).

    For each head, `S = diag(exp(log_w_t)) S + b_t^T (a_t S) + k_t^T v_t`, and then `y_t = r_t S`.
    `log_w`, `a` and `b` are (B, T, H, K). The other arguments and the results are those of `wkv6`.
    """
    check_rank("r", r, "B, T, H, K")
    check_shapes(r.device, "B, T, H, K", r.shape, log_w=log_w, a=a, b=b)
    return run_matrix_op(OP, backend, r, k, v, log_w, None, a, b, state, mask, bidirectional, return_state, seq_idx)
