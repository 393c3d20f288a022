"""The recurrent baselines against other libraries' implementations: outputs, and the gradient of every weight."""

import importlib.util
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import torch
import torch.nn.functional as F
from mixer_cases import create_perturbed_layer, for_each_direction
from torch import nn
from torch.func import functional_call

DIM, LENGTH = 24, 70


def assert_same_function(mixer, compute_reference, tolerance=2e-5):
    """`compute_reference(x)` uses the mixer's own parameters, so that their gradients can be compared."""
    x = torch.randn(3, LENGTH, DIM, dtype=mixer.output.weight.dtype, requires_grad=True)
    results = (
        (y, *torch.autograd.grad(y.sin().sum(), [x, *mixer.parameters()])) for y in (mixer(x), compute_reference(x))
    )
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def load_fla_reference(op):
    """Executes the one file, because importing the package takes seconds."""
    return runpy.run_path(str(Path(importlib.util.find_spec("fla").origin).parent / "ops" / op / "naive.py"))


@for_each_direction
@pytest.mark.parametrize(
    ("name", "options", "cls", "torch_options"),
    [
        ("rnn", {}, nn.RNN, {"nonlinearity": "relu"}),
        ("rnn", {"nonlinearity": "tanh"}, nn.RNN, {"nonlinearity": "tanh"}),
        ("gru", {}, nn.GRU, {}),
    ],
    ids=["relu", "tanh", "gru"],
)
def test_cells_match_torch(name, options, cls, torch_options, causal):
    mixer = create_perturbed_layer(name, DIM, causal, **options).double()
    reference = cls(DIM, DIM, batch_first=True, bidirectional=not causal, **torch_options).double()
    weights = {
        f"{parameter_name}_{source}_l0{suffix}": getattr(layer, parameter_name)
        for cell, suffix in zip(mixer.scans.children(), ("", "_reverse"), strict=False)
        for layer, source in ((cell.input, "ih"), (cell.hidden, "hh"))
        for parameter_name in ("weight", "bias")
    }

    def compute_reference(x):
        return mixer.output(sum(functional_call(reference, weights, x, strict=True)[0].split(DIM, dim=2)))

    assert_same_function(mixer, compute_reference, 1e-11)


@pytest.mark.parametrize("options", [{}, {"state_size": 5, "expansion": 3, "conv_size": 2, "dt_rank": 7}], ids=str)
def test_mamba_matches_transformers(options):
    from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

    mixer = create_perturbed_layer("mamba", DIM, **options)
    names = {"state_size": "state_size", "expansion": "expand", "conv_size": "conv_kernel", "dt_rank": "time_step_rank"}
    reference = MambaMixer(MambaConfig(hidden_size=DIM, **{names[key]: value for key, value in options.items()}), 0)
    scan = mixer.scans.rightward
    weights = {name: p for name, p in scan.named_parameters() if "conv" not in name} | {
        "in_proj.weight": torch.cat([mixer.input.weight, mixer.gate.weight]),
        "conv1d.weight": scan.conv.taps.T[:, None],
        "conv1d.bias": scan.conv.bias,
        "A_log": scan.A_log.T,
        "out_proj.weight": mixer.output.weight,
    }
    assert_same_function(mixer, lambda x: functional_call(reference, weights, x, strict=True))


@torch.no_grad()
def test_s4d_matches_scipy_zero_order_hold():
    mixer, x = (
        create_perturbed_layer("s4d", DIM, state_size=6).double(),
        torch.randn(1, LENGTH, DIM, dtype=torch.float64),
    )
    ssm, channels = mixer.scans.rightward, []
    for i, u in enumerate(x[0].T.numpy()):
        # A real system of N states: tensor mode is a rotation block, driven on its real part.
        modes = zip(-ssm.A_log[:, i].exp().numpy(), ssm.A_imag[:, i].numpy(), strict=True)
        A = scipy.linalg.block_diag(*([[a, -b], [b, a]] for a, b in modes))
        B, C = np.tile([[1.0], [0.0]], (3, 1)), (ssm.C[..., i].T.numpy() * [2, -2]).reshape(1, -1)
        A, B, C, _, dt = scipy.signal.cont2discrete((A, B, C, [[0.0]]), ssm.log_dt[i].exp().item(), "zoh")
        # SciPy reads the state before a token updates it, and S4 after.
        channels.append(scipy.signal.dlsim((A, B, C @ A, C @ B + ssm.D[i].item(), dt), u)[1][:, 0])
    expected = F.glu(mixer.output(F.gelu(torch.tensor(np.stack(channels, axis=1)))))
    torch.testing.assert_close(mixer(x)[0], expected, rtol=0, atol=1e-11)


def test_gla_matches_fla():
    mixer, recurrence = (
        create_perturbed_layer("gla", DIM, num_heads=3),
        load_fla_reference("gla")["naive_recurrent_gla"],
    )

    def compute_reference(x):
        log_alpha = F.logsigmoid(mixer.scans.rightward.decay(x)) / 16
        inputs = (mixer.query(x), mixer.key(x), mixer.value(x), log_alpha)
        o = recurrence(*(tensor.unflatten(2, (3, -1)) for tensor in inputs))[0]
        normalized = F.rms_norm(o, o.shape[3:], mixer.norm.weight, 1e-5)
        return mixer.output(normalized.flatten(2) * F.silu(mixer.gate(x)))

    assert_same_function(mixer, compute_reference)


def test_gated_deltanet_matches_fla():
    mixer = create_perturbed_layer("gated_deltanet", DIM, num_heads=3)
    scan, recurrence = mixer.scans.rightward, load_fla_reference("gated_delta_rule")["naive_recurrent_gated_delta_rule"]

    def apply_convolution(x, name):
        y = F.conv1d(F.pad(x.mT, (3, 0)), scan.convs[name].taps.T[:, None], groups=DIM)
        return F.silu(y.mT).unflatten(2, (3, -1))

    def compute_reference(x):
        q, k, v = (
            apply_convolution(mixer.query(x), "q"),
            apply_convolution(mixer.key(x), "k"),
            apply_convolution(mixer.value(x), "v"),
        )
        q, k = (tensor * (tensor.square().sum(3, keepdim=True) + 1e-6).rsqrt() for tensor in (q, k))
        log_alpha = -scan.A_log.exp() * F.softplus(scan.decay(x) + scan.dt_bias)
        o = recurrence(q, k, v, scan.rate(x).sigmoid(), log_alpha)[0]
        normalized = F.rms_norm(o, o.shape[3:], mixer.norm.weight, 1e-5)
        return mixer.output(normalized.flatten(2) * F.silu(mixer.gate(x)))

    assert_same_function(mixer, compute_reference)
