"""Helpers that the tests of the mixers share."""

import importlib.util
import runpy
from pathlib import Path

import pytest
import torch

from tokenmixers import create_mixer, list_mixers
from tokenmixers.mixers import ChannelMix

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RWKV_NAMES = ["rwkv4", "eagle", "finch", "goose"]
SCAN_NAMES = ["rnn", "gru", "s4d", "mamba", "mamba2", "gla", "gated_deltanet", "kda", "deltaproduct"]

for_each_mixer = pytest.mark.parametrize("name", list_mixers())
for_each_direction = pytest.mark.parametrize("causal", [True, False], ids=["causal", "bidirectional"])
requires_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")


def perturb_weights(module):
    """Add noise to every parameter, since a weight of zero hides the layers before it."""
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module


def create_perturbed_layer(name, dim, causal=True, **options):
    """`name` is a registered mixer, or "channel_mix" for RWKV's channel mix."""
    layer = ChannelMix(dim, causal) if name == "channel_mix" else create_mixer(name, dim, causal, **options)
    return perturb_weights(layer)


def assert_same_function(mixer, compute_reference, tolerance=2e-5):
    """`compute_reference(x)` uses the mixer's own parameters, so that their gradients can be compared."""
    x = torch.randn(3, 70, mixer.dim, dtype=mixer.output.weight.dtype, requires_grad=True)
    results = (
        (y, *torch.autograd.grad(y.sin().sum(), [x, *mixer.parameters()])) for y in (mixer(x), compute_reference(x))
    )
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def load_fla_reference(op):
    """Executes the one file, because importing the package takes seconds."""
    return runpy.run_path(str(Path(importlib.util.find_spec("fla").origin).parent / "ops" / op / "naive.py"))
