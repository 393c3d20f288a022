"""The baselines' scans on packed sequences, against their definitions on each sequence alone."""

import itertools
from functools import partial

import pytest
import torch
from test_baseline_scans import CASES, assert_near, compute_results

from tokenmixers import UsageError
from tokenmixers.ops import selective_scan as selective

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTHS = [[1, 1, 2, 28, 32, 1, 70], [135], [64, 3, 67, 1], [13, 122], [131, 1, 3]]
"""Each row's sequences. They start on, before and after the boundaries of chunks, and span several."""
TOKEN_ARGUMENTS = {"selective": (0, 1, 3, 4, 6)}
"""The indices of the arguments with a token axis, where there are others than the first."""
TRITON_CASES = {
    "convolution": ([[1, 2, 28, 2, 27, 3, 2]], 3),
    "selective": ([[1, 15, 4, 20], [5, 35]], 2),
    "diagonal": ([[1, 4, 11, 3, 21], [7, 33], [21, 19]], 2),
}
"""(lengths, channels). The two scans divide 40 tokens into segments of 16."""


def create_packed_inputs(name, lengths, channels, **options):
    inputs = CASES[name][1](len(lengths), sum(lengths[0]), channels, False, **options)
    inputs[-1] = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in lengths]).int()
    return inputs


def run_sequences_alone(name, lengths, *inputs):
    rows = []
    for n, row in enumerate(lengths):
        parts = []
        for start, stop in itertools.pairwise([0, *itertools.accumulate(row)]):
            token_indices = TOKEN_ARGUMENTS.get(name, (0,))
            arguments = [x[n : n + 1, start:stop] if i in token_indices else x for i, x in enumerate(inputs[:-1])]
            if name in ("relu", "tanh", "gru"):
                arguments[3] = arguments[3][n : n + 1] * (start == 0)
            parts.append(CASES[name][0].definition(*arguments, None)[0])
        rows.append(torch.cat(parts, dim=1))
    return [torch.cat(rows)]


def run_on_device(op, backend, *inputs):
    device = DEVICE if backend == "triton" else "cpu"
    return [op(*(None if x is None else x.to(device) for x in inputs), backend=backend)[0].cpu()]


@pytest.fixture
def short_segments(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("tokenmixers.ops.gpu.segments.MIN_SEGMENT_LENGTH", 8)


@pytest.mark.parametrize("name", CASES)
def test_packed_scan_matches_separate_sequences(name, monkeypatch):
    monkeypatch.setattr(selective, "MAX_EXPANDED_SIZE", 5 * 5 * 19 * 13)  # Chunks of 13 tokens.
    inputs = create_packed_inputs(name, LENGTHS, 19)
    if name in ("relu", "tanh", "gru"):
        inputs[3] = torch.randn_like(inputs[3])
    expected = compute_results(partial(run_sequences_alone, name, LENGTHS), inputs)
    for backend in ("reference", "torch", "numba"):
        assert_near(compute_results(partial(CASES[name][0], backend=backend), inputs), expected)
        assert_near(compute_results(partial(CASES[name][0], backend=backend), inputs, torch.float32), expected, 2e-5)


def assert_nan_stays_in_sequence(name, backend, inputs, sequence):
    """Fills the inputs of the first row's `sequence`, and so its output gradients, with NaN."""
    op, token_indices = CASES[name][0], TOKEN_ARGUMENTS.get(name, (0,))
    is_nan = (inputs[-1] == sequence) & (torch.arange(len(inputs[0])) == 0)[:, None]
    inputs = [x.float() if i < len(inputs) - 1 and x is not None else x for i, x in enumerate(inputs)]
    leaves = [inputs[i].masked_fill_(is_nan[..., None], torch.nan).requires_grad_() for i in token_indices]
    (y,) = run_on_device(op, backend, *inputs)
    assert y[is_nan].isnan().all()
    for result in (y, *torch.autograd.grad(y, leaves, y)):
        assert result[~is_nan].isfinite().all()


@pytest.mark.parametrize("backend", ["reference", "torch", "numba"])
@pytest.mark.parametrize("name", CASES)
def test_nan_does_not_reach_other_sequences(name, backend):
    if backend == "torch" and name in ("relu", "tanh", "gru"):
        pytest.skip("PyTorch's RNN carries NaN to the end of the row")
    assert_nan_stays_in_sequence(name, backend, create_packed_inputs(name, [[5, 65, 61]], 3), 1)


@pytest.mark.parametrize("name", TRITON_CASES)
def test_triton_packed_scan_matches_separate_sequences(name, short_segments):
    lengths, channels = TRITON_CASES[name]
    inputs = create_packed_inputs(name, lengths, channels, **{} if name == "convolution" else {"modes": 1})
    if name == "selective":
        inputs[1] = inputs[1] / 4 - 3  # Small steps, so that the state survives a segment.
    expected = compute_results(partial(run_sequences_alone, name, lengths), inputs)
    actual = compute_results(partial(run_on_device, CASES[name][0], "triton"), inputs, torch.float32)
    assert_near(actual, expected, 1e-5)


@pytest.mark.parametrize("name", TRITON_CASES)
def test_triton_nan_does_not_reach_other_sequences(name, short_segments):
    lengths, options = ([[3, 4, 3]], {}) if name == "convolution" else ([[3, 14, 3]], {"modes": 1})
    assert_nan_stays_in_sequence(name, "triton", create_packed_inputs(name, lengths, 1, **options), 1)


@pytest.mark.parametrize("name", TRITON_CASES)
def test_state_with_seq_idx_is_rejected(name):
    op, create_inputs = CASES[name]
    with pytest.raises(UsageError, match="must be None when seq_idx is given"):
        op(*create_inputs(2, 3, 4, True)[:-1], torch.zeros(2, 3, dtype=torch.int32))
