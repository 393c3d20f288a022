"""Properties of the recurrent baselines that the contract does not cover."""

import pytest
import torch
from mixer_cases import SCAN_NAMES

from tokenmixers import UsageError, create_mixer, create_stack

for_each_scan_mixer = pytest.mark.parametrize("name", SCAN_NAMES)


@pytest.mark.parametrize("length", [3, 12])
def test_relu_rnn_does_not_overflow_on_padding(length):
    mixer, x = create_mixer("rnn", 8), torch.rand(1, 300, 8)
    cell = mixer.scans.rightward
    cell.hidden.weight.data, cell.hidden.bias.data = 3 * torch.eye(8), torch.ones(8)
    padded, expected = (
        torch.autograd.grad(y.sum(), list(mixer.parameters()))
        for y in (mixer(x, mask=torch.arange(300)[None] < length), mixer(x[:, :length]))
    )
    torch.testing.assert_close(padded, expected)


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_gru_state_accumulates_small_updates_in_bfloat16(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    mixer, x, state = create_mixer("gru", 8).to(dtype), torch.ones(1, 300, 8, dtype=dtype), None
    mixer.scans.rightward.input.bias[8:16] = 6  # The update gate z is 399/400.
    with torch.autocast("cpu", enabled=autocast):
        for token in x.split(1, dim=1):
            state = mixer.stream(token, state)[1]
        torch.testing.assert_close(state, mixer.stream(x)[1], atol=1e-3, rtol=0)


def test_s4d_discretization_is_accurate_for_small_dt():
    ssm = create_mixer("s4d", 4).scans.rightward
    ssm.log_dt.data.fill_(-16.0)
    actual, expected = ssm.discretize_system()[1], ssm.double().discretize_system()[1]
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5 * expected.abs().max().item())


@for_each_scan_mixer
def test_stream_rejects_state_of_another_mixer(name):
    mixer, x = create_mixer(name, 16), torch.randn(2, 3, 16)
    for other in (create_mixer(name, 8), create_mixer("attention", 8), create_stack(name, 8, depth=1)):
        with pytest.raises(UsageError, match="another class or size"):
            mixer.stream(x, other.stream(x[..., :8])[1])


@for_each_scan_mixer
@torch.no_grad()
def test_compiled_stream_matches_forward(name):
    mixer, x = create_mixer(name, 16), torch.randn(2, 6, 16)
    stream = torch.compile(mixer.stream, fullgraph=True, backend="eager")
    torch.testing.assert_close(stream(x[:, 5:], mixer.stream(x[:, :5])[1])[0], mixer(x)[:, 5:])


@pytest.mark.parametrize(
    ("name", "excluded_names"), [("s4d", {"log_dt", "A_log", "A_imag", "D"}), ("mamba", {"A_log", "D", "dt_proj.bias"})]
)
def test_no_weight_decay_lists_ssm_parameters(name, excluded_names):
    expected = {f"scans.{direction}.{part}" for direction in ("rightward", "leftward") for part in excluded_names}
    assert create_mixer(name, 8, causal=False).no_weight_decay() == expected
