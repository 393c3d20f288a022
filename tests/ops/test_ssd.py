"""Mamba-2's scan against a loop over its equations, and the kernels around the scans of Mamba-2 and KDA."""

import pytest
import torch
import torch.nn.functional as F

from tokenmixers.ops.head_elementwise import (
    apply_gated_rms_norm,
    normalize_after_gate,
    prepare_delta_rule,
    prepare_state_space,
)
from tokenmixers.ops.ssd import ssd_scan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def scan_tokens(x, B, C, step, A_log, dt_bias, D, seq_idx):
    B, C = (tensor.repeat_interleave(x.shape[2] // B.shape[2], 2) for tensor in (B, C))
    dt, S, outputs = F.softplus(step + dt_bias)[..., None, None], 0, []
    for t in range(x.shape[1]):
        if seq_idx is not None and t:
            S = S * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None]
        S = (-A_log.exp()[:, None, None] * dt[:, t]).exp() * S + dt[:, t] * B[:, t, :, :, None] * x[:, t, :, None]
        outputs.append((C[:, t, :, :, None] * S).sum(2) + D[:, None] * x[:, t])
    return torch.stack(outputs, 1)


def create_inputs(length, heads, groups, state_size, head_size, step_mean=-3.0):
    x, (B, C) = torch.randn(2, length, heads, head_size), torch.randn(2, 2, length, groups, state_size)
    return [x, B, C, torch.randn(2, length, heads) + step_mean, *torch.randn(3, heads)]


def compute_results(function, inputs, *conversion):
    """The outputs, and then the gradient of each input."""
    leaves = [x.detach().to(*conversion).requires_grad_() for x in inputs]
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    d_outputs = [(torch.arange(y.numel()) + i).sin().view(y.shape).to(y) for i, y in enumerate(outputs)]
    return [*outputs, *torch.autograd.grad(outputs, leaves, d_outputs)]


def assert_matches_float64(function, reference, inputs, device="cpu"):
    results = zip(
        compute_results(function, inputs, device), compute_results(reference, inputs, torch.float64), strict=True
    )
    for actual, expected in results:
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=2e-5 * expected.abs().max().item())


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(
    ("sizes", "sequence_lengths"),
    [
        ((1, 1, 1, 1, 1), None),
        ((64, 2, 2, 33, 5), None),
        ((101, 10, 2, 7, 37), None),
        ((101, 3, 1, 7, 5, 5.0), None),  # The decay underflows within a chunk.
        ((101, 3, 1, 7, 5, -30.0), None),
        ((101, 5, 1, 7, 5), [1, 2, 65, 33]),
    ],
    ids=str,
)
def test_ssd_scan_matches_loop(sizes, sequence_lengths, backend, two_threads):
    seq_idx = None
    if sequence_lengths:
        lengths = torch.tensor(sequence_lengths)
        seq_idx = torch.stack([torch.repeat_interleave(lengths), torch.repeat_interleave(lengths.flip(0))]).int()
    assert_matches_float64(
        lambda *inputs: ssd_scan(*inputs, seq_idx, None, None, backend=backend),
        lambda *inputs: scan_tokens(*inputs, seq_idx),
        create_inputs(*sizes),
    )


def test_ssd_kernel_isolates_sequences_from_nan():
    inputs, seq_idx = create_inputs(120, 2, 1, 7, 5), torch.arange(120).expand(2, -1).div(40).int()
    expected = compute_results(lambda *x: ssd_scan(*x, seq_idx, None, None, backend="numba"), inputs, "cpu")
    for tensor in inputs[:4]:
        tensor[:, 40:80] = torch.nan
    actual = compute_results(lambda *x: ssd_scan(*x, seq_idx, None, None, backend="numba"), inputs, "cpu")
    for actual_tokens, expected_tokens in zip(actual[:5], expected[:5], strict=True):
        assert torch.equal(actual_tokens[seq_idx != 1], expected_tokens[seq_idx != 1])


@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        (prepare_state_space, [(2, 35, 2, 5)] * 2 + [(2, 35, 4)] + [(4,)] * 3, ()),
        (prepare_delta_rule, [(2, 35, 2, 5)] * 3 + [(2, 35, 2), (2,), (2, 5)], ()),
        (prepare_delta_rule, [(2, 35, 2, 5)] * 2 + [(2, 35, 2)] * 2 + [(2,)] * 2, (2.0,)),
        (apply_gated_rms_norm, [(2, 35, 2, 5)] * 2 + [(5,)], (True,)),
        (normalize_after_gate, [(2, 35, 2, 21)] * 2 + [(42,)], ()),
    ],
    ids=["state space", "decay for each channel", "doubled rate", "sigmoid gate", "norm after gate"],
)
def test_triton_kernel_matches_definition(op, shapes, options):
    pytest.importorskip("triton")
    inputs = [torch.randn(shape) for shape in shapes]
    if op is prepare_delta_rule:
        inputs[2][:, 1::2] = -torch.inf  # DeltaProduct's logit for a step without decay.
    assert_matches_float64(
        lambda *x: op(*x, *options, backend="triton"), lambda *x: op.definition(*x, *options), inputs, DEVICE
    )
