"""`mamba2`, `kda` and `deltaproduct` against other libraries: outputs, and the gradient of every weight."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from mixer_cases import assert_same_function, create_perturbed_layer, load_fla_reference
from torch.func import functional_call

from tokenmixers import UsageError, create_mixer
from tokenmixers.mixers.layers import GatedNorm

DIM = 24
CONVERTERS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "transformers_layers.py"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mamba2", {"head_size": 16}),
        ("mamba2", {"num_heads": 12, "num_groups": 2, "state_size": 5, "expansion": 3, "conv_size": 2}),
        ("kda", {}),
        ("kda", {"num_heads": 3, "conv_size": 2}),
    ],
    ids=str,
)
def test_mixer_matches_transformers(name, options):
    mixer = create_perturbed_layer(name, DIM, **options)
    layer, weights = CONVERTERS[f"convert_{name}"](mixer)
    assert_same_function(mixer, lambda x: functional_call(layer, weights, x, strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_householder": 1, "negative_eigenvalues": False},
        {"num_householder": 3, "forget_gate": False, "conv_size": None},
    ],
    ids=str,
)
def test_deltaproduct_matches_fla(options):
    mixer, steps = (
        create_perturbed_layer("deltaproduct", DIM, num_heads=3, **options),
        options.get("num_householder", 2),
    )
    scan = mixer.scans.rightward
    recurrence = load_fla_reference("gated_delta_product")["naive_recurrent_gated_delta_product"]

    def project_heads(x, projection, name):
        x = projection(x)
        if "conv_size" not in options:
            x = F.conv1d(F.pad(x.mT, (3, 0)), scan.convs[name].taps.T[:, None], groups=x.shape[2]).mT
        return F.silu(x).reshape(len(x), -1, 3, 8)

    def compute_reference(x):
        q, k, v = (
            project_heads(x, mixer.query, "q"),
            project_heads(x, mixer.key, "k"),
            project_heads(x, mixer.value, "v"),
        )
        q, k = (tensor * (tensor.square().sum(3, keepdim=True) + 1e-6).rsqrt() for tensor in (q, k))
        beta = mixer.rate(x).sigmoid().reshape(len(x), -1, 3) * (1 if "negative_eigenvalues" in options else 2)
        log_alpha = None if "forget_gate" in options else -scan.A_log.exp() * F.softplus(mixer.decay(x) + scan.dt_bias)
        o = recurrence(q, k, v, log_alpha, beta, scale=8**-0.5, num_householder=steps)[0]
        return mixer.output(F.rms_norm(o, (8,), mixer.norm.weight, 1e-5).flatten(2) * F.silu(mixer.gate(x)))

    assert_same_function(mixer, compute_reference)


@pytest.mark.parametrize(("negative_eigenvalues", "steps", "expected"), [(True, 1, -1), (True, 2, 1), (False, 1, 0)])
@torch.no_grad()
def test_deltaproduct_transition_is_a_product_of_reflections(negative_eigenvalues, steps, expected):
    options = {"num_householder": steps, "negative_eigenvalues": negative_eigenvalues}
    mixer = create_mixer("deltaproduct", 8, forget_gate=False, conv_size=None, **options).double()
    mixer.value.weight.zero_()
    mixer.rate.weight.fill_(1)  # The input then saturates the sigmoid.
    identity = torch.eye(8, dtype=torch.float64)[None, None]
    _, state = mixer.stream(torch.full((1, 1, 8), 100.0).double(), {"wkv": identity})
    assert torch.linalg.det(state["wkv"]).item() == pytest.approx(expected, abs=1e-6)


def test_gated_norm_rejects_unknown_activation():
    with pytest.raises(UsageError, match="Did you mean 'sigmoid'"):
        GatedNorm(8, activation="Sigmoid")
