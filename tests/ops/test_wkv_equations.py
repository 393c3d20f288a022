"""The first four steps of RWKV-4, Eagle and Finch, and two of Goose, written out term by term."""

import pytest
import torch
from torch import diag, exp, outer
from wkv_cases import BACKENDS, get_test_device

from tokenmixers.ops import wkv4, wkv6, wkv7

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def call_op(op, backend, *inputs):
    """Run one sample with one head: inputs are (T, N), or (N,) where they do not depend on time."""
    if op is wkv4:
        shaped = [x[None] if x.dim() == 2 else x for x in inputs]
    else:
        shaped = [x[None, :, None] if x.dim() == 2 else x[None] for x in inputs]
    y, state = op(*(x.to(get_test_device(backend)) for x in shaped), backend=backend)
    return y.squeeze().cpu(), state.squeeze().cpu()


def test_wkv4_matches_expanded_equations(backend):
    (k, v), u, w = torch.randn(2, 4, 5), torch.randn(5), -torch.rand(5)
    expected = [
        v[0],
        (exp(k[0]) * v[0] + exp(u + k[1]) * v[1]) / (exp(k[0]) + exp(u + k[1])),
        (exp(w + k[0]) * v[0] + exp(k[1]) * v[1] + exp(u + k[2]) * v[2]) / (exp(w + k[0]) + exp(k[1]) + exp(u + k[2])),
        (exp(2 * w + k[0]) * v[0] + exp(w + k[1]) * v[1] + exp(k[2]) * v[2] + exp(u + k[3]) * v[3])
        / (exp(2 * w + k[0]) + exp(w + k[1]) + exp(k[2]) + exp(u + k[3])),
    ]
    torch.testing.assert_close(call_op(wkv4, backend, k, v, w, u)[0], torch.stack(expected))


def test_eagle_matches_expanded_equations(backend):
    (r, k), v, u, w = torch.randn(2, 4, 5), torch.randn(4, 3), torch.randn(5), torch.rand(5)
    kv = [outer(k[t], v[t]) for t in range(4)]
    expected = [
        r[0] @ (diag(u) @ kv[0]),
        r[1] @ (diag(u) @ kv[1] + kv[0]),
        r[2] @ (diag(u) @ kv[2] + kv[1] + diag(w) @ kv[0]),
        r[3] @ (diag(u) @ kv[3] + kv[2] + diag(w) @ kv[1] + diag(w**2) @ kv[0]),
    ]
    y, state = call_op(wkv6, backend, r, k, v, w.log(), u)
    torch.testing.assert_close(y, torch.stack(expected))
    torch.testing.assert_close(state, kv[3] + diag(w) @ kv[2] + diag(w**2) @ kv[1] + diag(w**3) @ kv[0])


def test_finch_matches_expanded_equations(backend):
    (r, k), v, u, w = torch.randn(2, 4, 5), torch.randn(4, 3), torch.randn(5), torch.rand(4, 5)
    kv = [outer(k[t], v[t]) for t in range(4)]
    expected = [
        r[0] @ (diag(u) @ kv[0]),
        r[1] @ (diag(u) @ kv[1] + kv[0]),
        r[2] @ (diag(u) @ kv[2] + kv[1] + diag(w[1]) @ kv[0]),
        r[3] @ (diag(u) @ kv[3] + kv[2] + diag(w[2]) @ kv[1] + diag(w[2] * w[1]) @ kv[0]),
    ]
    torch.testing.assert_close(call_op(wkv6, backend, r, k, v, w.log(), u)[0], torch.stack(expected))

    # The variant that docs/ops.md describes, in which the current token's decay also applies to the state.
    variant = r[3] @ (diag(u) @ kv[3] + diag(w[3]) @ (kv[2] + diag(w[2]) @ kv[1] + diag(w[2] * w[1]) @ kv[0]))
    y = call_op(wkv6, backend, r * w, k, v, w.log(), 0 * u)[0] + (r * u * k).sum(1, keepdim=True) * v
    torch.testing.assert_close(y[3], variant)


def test_goose_matches_expanded_equations(backend):
    (r, k, a, b), v, w = torch.randn(4, 2, 5), torch.randn(2, 3), torch.rand(2, 5)
    first = outer(k[0], v[0])
    second = (diag(w[1]) + outer(b[1], a[1])) @ first + outer(k[1], v[1])
    y, state = call_op(wkv7, backend, r, k, v, w.log(), a, b)
    torch.testing.assert_close(y, torch.stack([r[0] @ first, r[1] @ second]))
    torch.testing.assert_close(state, second)


def test_bidirectional_scan_counts_current_token_once(backend):
    (r, k, v), u, w = torch.randn(3, 3, 5), torch.randn(5), -torch.rand(5)

    def make_bidirectional(op):
        return lambda *args, **kwargs: (op(*args, **kwargs, bidirectional=True)[0], torch.zeros(()))

    device = get_test_device(backend)
    y = wkv4(k[None].to(device), v[None].to(device), w.to(device), u.to(device), backend=backend, bidirectional=True)[0]
    weights = torch.stack([exp(k[0]), exp(u + k[1]), exp(k[2])])
    torch.testing.assert_close(y[0, 1].cpu(), (weights * v).sum(0) / weights.sum(0))

    kv = [outer(k[t], v[t]) for t in range(3)]
    y = call_op(make_bidirectional(wkv6), backend, r, k, v, w, u)[0]
    torch.testing.assert_close(y[0], r[0] @ (diag(u) @ kv[0] + kv[1] + diag(exp(w)) @ kv[2]))
    y = call_op(make_bidirectional(wkv7), backend, r, k, v, w.expand(3, 5), 0 * k, 0 * k)[0]
    torch.testing.assert_close(y[1], r[1] @ (kv[1] + diag(exp(w)) @ (kv[0] + kv[2])))
