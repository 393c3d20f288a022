"""Small codecs and a photograph. Importing this skips a test file where CompressAI is missing."""

from functools import cache
from pathlib import Path

import pytest
import torch

# This directory alone would satisfy `import compressai`, as a namespace package.
models = pytest.importorskip("compressai.models")
skimage_data = pytest.importorskip("skimage.data")

FIXTURES = Path(__file__).parent / "fixtures"
SCALE_TABLE = [0.11 * 1.3**level for level in range(20)]  # The default's widest scales take long to tabulate.
CHECKERBOARD = "latent_codec.y.context_prediction"


@cache
def load_pixels(name):
    return getattr(skimage_data, name)()


def load_photograph(height=64, width=64, name="astronaut"):
    pixels = torch.from_numpy(load_pixels(name)[40 : 40 + height, 150 : 150 + width].copy())
    return (pixels.permute(2, 0, 1)[None] / 255).contiguous()


def create_elic():
    return models.Elic2022Official(N=8, M=12, groups=[4, 8])


def create_checkerboard_model():
    return models.Cheng2020AnchorCheckerboard(N=8)


def create_cheng_attention():
    return models.Cheng2020Attention(N=6)


@torch.no_grad()
def perturb_mixers(model):
    """Adds noise to the mixers' weights, since a new RWKV block outputs exactly 0, which would hide any fault."""
    for name, weight in model.named_parameters():
        if ".stack." in f".{name}":
            weight.add_(0.1 * torch.randn_like(weight))
    return model.eval()


@torch.no_grad()
def perturb_codec(model):
    """Perturbs the mixers, and scales the analysis transform so that the latent does not round to all zeros."""
    last_convolution = [module for module in model.g_a if isinstance(module, torch.nn.Conv2d)][-1]
    last_convolution.weight.mul_(40)
    return perturb_mixers(model)


@torch.no_grad()
def run_round_trip(encoder, decoder, x):
    coded = encoder.compress(x)
    return coded, decoder.decompress(coded["strings"], coded["shape"])["x_hat"]


def count_bits(coded):
    return 8 * sum(len(string) for strings in coded["strings"] for string in strings)


def are_weights_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
