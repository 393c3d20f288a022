"""The Numba kernels and the portable forms of the recurrent baselines, against their definitions."""

from functools import partial

import pytest
import torch

from tokenmixers import UsageError
from tokenmixers.ops import diagonal_scan as diagonal
from tokenmixers.ops import rnn_cell as cells
from tokenmixers.ops import selective_scan as selective
from tokenmixers.ops.short_convolution import short_convolution


def sample_normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def create_convolution_inputs(batch, length, channels, stateful):
    extras = (sample_normal(channels), sample_normal(batch, 3, channels)) if stateful else (None, None)
    return [sample_normal(batch, length, channels), sample_normal(4, channels), *extras, None]


def create_selective_inputs(batch, length, channels, stateful, modes=5):
    (x, dt, z), (b, c) = sample_normal(3, batch, length, channels), sample_normal(2, batch, length, modes)
    state = sample_normal(batch, modes, channels) if stateful else None
    return [x, 4 * dt - 2, -sample_normal(modes, channels).exp(), b, c, sample_normal(channels), z, state, None, None]


def create_diagonal_inputs(batch, length, channels, stateful, modes=3):
    w = torch.polar(1 - torch.rand(modes, channels).double() ** 3, sample_normal(modes, channels))
    state = sample_normal(batch, 2, modes, channels) if stateful else None
    u, c = sample_normal(batch, length, channels), sample_normal(2, modes, channels)
    return [u, torch.stack([w.real, w.imag]), c, sample_normal(channels), None, state, None]


def create_cell_inputs(gates, batch, length, size, stateful):
    weight, start = sample_normal(gates * size, size) * 0.8 / size**0.5, sample_normal(batch, size) * stateful
    return [sample_normal(batch, length, gates * size), weight, sample_normal(gates * size), start, None]


CASES = {
    "convolution": (short_convolution, create_convolution_inputs),
    "selective": (selective.selective_scan, create_selective_inputs),
    "diagonal": (diagonal.diagonal_scan, create_diagonal_inputs),
    "relu": (cells.relu_scan, partial(create_cell_inputs, 1)),
    "tanh": (cells.tanh_scan, partial(create_cell_inputs, 1)),
    "gru": (cells.gru_scan, partial(create_cell_inputs, 3)),
}
each_op = pytest.mark.parametrize(("op", "create_inputs"), CASES.values(), ids=CASES)
with_and_without_state = pytest.mark.parametrize("stateful", [False, True])


def compute_results(function, inputs, dtype=torch.float64):
    """The outputs, and then the gradient of each input."""
    inputs = [x if x is None or not x.is_floating_point() else x.detach().to(dtype).requires_grad_() for x in inputs]
    outputs = function(*inputs)
    weights = [torch.arange(y.numel()).double().sin().view(y.shape).to(dtype) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [x for x in inputs if x is not None and x.requires_grad], weights)]


def assert_near(actual, expected, tolerance=1e-11):
    for x, target in zip(actual, expected, strict=True):
        torch.testing.assert_close(x.double(), target, rtol=0, atol=tolerance * target.abs().max().item())


@each_op
@with_and_without_state
@pytest.mark.parametrize("shape", [(1, 1, 1), (6, 1, 40), (5, 2, 7), (2, 32, 64), (1, 33, 130), (3, 70, 33)], ids=str)
def test_numba_kernel_matches_definition(op, create_inputs, stateful, shape):
    inputs = create_inputs(*shape, stateful)
    expected = compute_results(op.definition, inputs)
    assert_near(compute_results(op, inputs), expected)
    assert_near(compute_results(op, inputs, torch.float32), expected, 2e-5)


@each_op
def test_output_is_independent_of_thread_count(op, create_inputs, two_threads):
    inputs = create_inputs(9, 40, 150, True)
    threaded = compute_results(op, inputs)
    torch.set_num_threads(1)
    serial = compute_results(op, inputs)
    assert torch.equal(threaded[0], serial[0])
    assert_near(threaded, serial)


@each_op
@with_and_without_state
@pytest.mark.parametrize("length", [1, 2, 9, 37])
def test_portable_form_matches_definition(op, create_inputs, stateful, length, monkeypatch):
    monkeypatch.setattr(selective, "MAX_EXPANDED_SIZE", 2 * 5 * 6 * 13)  # Chunks of 13 tokens.
    inputs = create_inputs(2, length, 6, stateful)
    expected = compute_results(op.definition, inputs)
    assert_near(compute_results(partial(op, backend="torch"), inputs), expected)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = op(*(None if x is None else x.float() for x in inputs), backend="torch")
    assert_near(outputs, expected[: len(outputs)], 2e-5)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_diagonal_final_state_respects_lengths(backend):
    inputs, lengths = create_diagonal_inputs(4, 40, 5, True), torch.tensor([0, 1, 33, 40])
    inputs[4], is_valid = lengths, (torch.arange(40) < lengths[:, None])[..., None]

    def run_masked_scan(backend, *inputs):
        y, state = diagonal.diagonal_scan(*inputs, backend=backend)
        return y * is_valid, state

    assert_near(*(compute_results(partial(run_masked_scan, name), inputs) for name in (backend, "reference")))


def test_selective_scan_handles_extreme_step_sizes():
    inputs = create_selective_inputs(1, 4, 3, True)
    inputs[1][0] = torch.tensor([-torch.inf, 500.0, -800.0, -torch.inf])[:, None]
    expected = compute_results(selective.selective_scan.definition, inputs)
    assert_near(compute_results(selective.selective_scan, inputs), expected)
    assert_near(compute_results(selective.scan_in_pairs, inputs), expected)


@each_op
def test_nan_input_propagates(op, create_inputs):
    inputs = create_inputs(2, 3, 4, False)
    inputs[0][0, 1] = torch.nan
    assert op(*inputs)[0].isnan().any(2)[:, :2].tolist() == [[False, True], [False, False]]


@each_op
def test_mismatched_shape_is_rejected(op, create_inputs):
    inputs = create_inputs(2, 3, 4, True)
    last = max(index for index, x in enumerate(inputs) if x is not None)
    with pytest.raises(UsageError, match=r"must be \(2, "):
        op(*inputs[:last], inputs[last][:1], *inputs[last + 1 :])
