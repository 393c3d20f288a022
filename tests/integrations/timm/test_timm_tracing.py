"""Swapped models under torch.jit.trace and FX."""

import copy
import io

import pytest
import timm
import torch
from timm.models import create_feature_extractor

from tokenmixers import create_mixer, create_stack, list_mixers, swap_mixers

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.* is deprecated")


def create_model(mixer):
    return swap_mixers(timm.create_model("test_vit", img_size=64, depth=1).eval(), mixer)


@pytest.mark.parametrize("name", list_mixers())
def test_saved_jit_trace_matches_eager_at_new_batch_size(name):
    model, file = create_model(name), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, torch.randn(2, 3, 64, 64), check_trace=False), file)
    images = torch.randn(3, 3, 64, 64, requires_grad=True)
    outputs = [function(images) for function in (torch.jit.load(io.BytesIO(file.getvalue())), model)]
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), images)) for y in outputs], atol=1e-4, rtol=1e-4)


def test_jit_trace_reads_grid_from_input():
    model = swap_mixers(timm.create_model("test_convnext", ls_init_value=1.0).eval(), "cnn", stages=0)
    traced, images = torch.jit.trace(model, torch.randn(1, 3, 32, 64), check_trace=False), torch.randn(1, 3, 64, 32)
    torch.testing.assert_close(traced(images), model(images))


def test_fx_features_match_module_outputs_on_any_grid():
    model, expected = create_model("cnn"), {}
    model.patch_embed.strict_img_size = False
    extractor = create_feature_extractor(model, ["blocks.0.attn", "norm"])
    for path in ("blocks.0.attn", "norm"):
        model.get_submodule(path).register_forward_hook(lambda _, __, y, path=path: expected.update({path: y}))
    for size in ((32, 128), (128, 32)):
        images = torch.randn(2, 3, *size)
        features = [function(images) for function in (copy.deepcopy(extractor), extractor)]
        model(images)
        torch.testing.assert_close(features, [expected] * 2)


def test_fx_treats_mixers_as_leaves_and_runs_hooks_once():
    stack = create_stack("cnn", 8)
    model, x = torch.nn.Sequential(create_mixer("cnn", 8), stack, stack.blocks[0]), torch.randn(2, 5, 8)
    model[0].register_forward_hook(lambda _, __, y: y + 1)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))
