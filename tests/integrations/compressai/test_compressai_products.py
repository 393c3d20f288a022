"""Stored strings depend on floating-point rounding, so a swapped model's matrix products are pinned."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compressai_cases import CHECKERBOARD, create_checkerboard_model, create_elic, perturb_mixers
from torch import nn

from tokenmixers.integrations.compressai import swap_mixers
from tokenmixers.mixers.rwkv.layer import RWKVLayer
from tokenmixers.ops import linear as products


@pytest.fixture
def marked_products(monkeypatch):
    """Makes every product eligible for oneDNN, and scales oneDNN's results by 1.5 to identify them on any machine."""
    assert products.MIN_MULTIPLY_ADDS == 1 << 22
    monkeypatch.setattr(products, "MIN_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(products, "MIN_FEW_ROWS_WIDTH", 1)
    monkeypatch.setattr(products, "_run_onednn_in_blocks", lambda *terms: 1.5 * F.linear(*terms))


def create_reference_adapter(adapter):
    """A copy in which RWKV's projections use the marked oneDNN product, and all other layers F.linear."""
    adapter = copy.deepcopy(adapter)
    for parent in adapter.modules():
        for layer in parent.children():
            if isinstance(layer, nn.Linear):
                scale = 1.5 if isinstance(parent, RWKVLayer) else 1
                layer.forward = lambda x, layer=layer, scale=scale: scale * F.linear(x, layer.weight, layer.bias)
    return adapter


@pytest.mark.parametrize("mixer", ["attention", "pooling", "mlp", "cnn", "identity", "rwkv4"])
@torch.no_grad()
def test_swapped_site_uses_pinned_matrix_products(mixer, marked_products):
    options = {"attention": {"bias": False}, "rwkv4": {"channel_mix": "rwkv4"}}.get(mixer, {})
    context = perturb_mixers(swap_mixers(create_checkerboard_model(), mixer, window=2, **options)).get_submodule(
        CHECKERBOARD
    )
    block = perturb_mixers(swap_mixers(create_elic(), mixer, "g_s.0", window=2, **options)).g_s[0]
    for adapter, x in ((context, torch.randn(1, 8, 2, 2)), (block, torch.randn(1, 12, 2, 2))):
        assert torch.equal(adapter(x), create_reference_adapter(adapter)(x))


def test_matrix_products_are_unpinned_in_training_and_outside_adapters(marked_products):
    context = perturb_mixers(swap_mixers(create_checkerboard_model(), "pooling")).get_submodule(CHECKERBOARD)
    x = torch.randn(1, 8, 4, 4)
    assert not torch.allclose(context.train()(x), context.eval()(x))
    tokens = torch.randn(16, 8)
    assert torch.equal(context.embed(tokens), 1.5 * F.linear(tokens, context.embed.weight, context.embed.bias))
