"""Hooks, parametrizations, pruning, adapters and quantisation take effect on every layer of every mixer."""

import copy

import pytest
import torch
from mixer_cases import DEVICE, create_perturbed_layer
from torch import nn
from torch.nn.utils import parametrize, prune

from tokenmixers import create_stack, list_mixers
from tokenmixers.ops import define
from tokenmixers.ops.linear import Linear

DIM = 16
OPTIONS = {"mlp": {"max_len": 8}}
for_each_layer = pytest.mark.parametrize("name", [*list_mixers(), "channel_mix"])


def create_layer(name, causal=True):
    return create_perturbed_layer(name, DIM, causal, **OPTIONS.get(name, {}))


def stream_in_chunks(layer, x):
    first, state = layer.stream(x[:, :3])
    return torch.cat([first, layer.stream(x[:, 3:], state)[0]], dim=1)


def list_parameters(layer):
    return [(module, key) for module in layer.modules() for key, _ in module.named_parameters(recurse=False)]


def list_affine_paths(layer):
    return [path for path, module in layer.named_modules() if isinstance(module, nn.Linear | nn.GroupNorm)]


def scale_parameters(layer, path, factor):
    scaled = copy.deepcopy(layer)
    for parameter in scaled.get_submodule(path).parameters():
        parameter.data *= factor
    return scaled


class HalvingParametrization(nn.Module):
    def forward(self, x):
        return x / 2


class LowRankAdapter(nn.Module):
    """Like PEFT's layers, it exposes the weight of the layer that it wraps."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@for_each_layer
@pytest.mark.parametrize("method", ["hook", "global hook", "forward"])
def test_hook_that_halves_output_equals_halved_parameters(name, method):
    layer, x = create_layer(name), torch.randn(2, 7, DIM)
    for path in list_affine_paths(layer):
        expected, hooked = scale_parameters(layer, path, 0.5)(x), copy.deepcopy(layer)
        target = hooked.get_submodule(path)
        register = target.register_forward_hook if method == "hook" else nn.modules.module.register_module_forward_hook
        if method == "forward":
            target.forward = lambda x, forward=target.forward: forward(x) / 2
        with register(lambda module, _, y, target=target: y / 2 if module is target and method != "forward" else y):
            torch.testing.assert_close([hooked(x), stream_in_chunks(hooked, x)], [expected] * 2, msg=path)


@for_each_layer
def test_modules_with_parameters_run_pre_hooks(name):
    for register in (nn.Module.register_forward_pre_hook, nn.Module.register_full_backward_pre_hook):
        layer, called = create_layer(name), set()
        modules = {module for module, _ in list_parameters(layer) if module is not layer}
        is_backward = register is nn.Module.register_full_backward_pre_hook
        modules = {module for module in modules if not is_backward or isinstance(module, nn.Linear | nn.GroupNorm)}
        for module in modules:
            register(module, lambda module, _, called=called: called.add(module))
        layer(torch.randn(2, 7, DIM, requires_grad=True)).sum().backward()
        assert called == modules


@for_each_layer
@pytest.mark.parametrize("method", ["prune", "parametrize"])
def test_pruning_and_parametrization_affect_output_and_gradients(name, method):
    layer, x = create_layer(name), torch.randn(2, 7, DIM)
    expected = scale_parameters(layer, "", 0.5)(x)
    for module, key in list_parameters(layer):
        if method == "prune":
            prune.identity(module, key)
            getattr(module, f"{key}_mask").fill_(0.5)  # Only the hook brings this into the weight.
        else:
            parametrize.register_parametrization(module, key, HalvingParametrization())
    torch.testing.assert_close([stream_in_chunks(layer, x), layer(x)], [expected] * 2)
    for _ in range(2):  # A stale weight would reuse the first pass's graph.
        assert all(gradient.any() for gradient in torch.autograd.grad(layer(x).sin().sum(), list(layer.parameters())))


@for_each_layer
def test_low_rank_adapters_match_merged_weights_and_get_gradients(name):
    layer, x = create_layer(name, causal=False), torch.randn(2, 7, DIM)
    merged, mask, factors = copy.deepcopy(layer), torch.rand(2, 7) < 0.7, []
    for path, module in list(layer.named_modules()):
        if isinstance(module, nn.Linear):
            layer.set_submodule(path, adapter := LowRankAdapter(module))
            merged.get_submodule(path).weight.data += adapter.up.weight @ adapter.down.weight
            factors.append(adapter.up.weight)
    y = layer(x, mask)
    torch.testing.assert_close(y, merged(x, mask), atol=1e-4, rtol=1e-4)
    assert all(gradient.any() for gradient in torch.autograd.grad(y.sin().sum(), factors))


@pytest.mark.parametrize("name", ["finch", "goose"])
def test_head_norm_hook_runs_on_triton_backend(name, monkeypatch):
    pytest.importorskip("triton")
    layer, x = create_layer(name), torch.randn(1, 3, DIM)
    expected = scale_parameters(layer, "ln_x", 0.5)(x)
    layer.ln_x.register_forward_hook(lambda _, __, y: y / 2)
    monkeypatch.setattr(define, "get_device_backend", lambda _: "triton")
    with torch.no_grad():
        torch.testing.assert_close(layer.to(DEVICE)(x.to(DEVICE)).cpu(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["gru", "goose"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_op_hook_preserves_half_precision_output(name, dtype):
    layer, x = create_layer(name).to(dtype), torch.randn(2, 7, DIM, dtype=dtype)
    with torch.autocast("cpu", enabled=dtype == torch.float32):
        expected = layer(x)
        for module in layer.modules():
            module.register_forward_hook(lambda *_: None)
        torch.testing.assert_close(layer(x), expected, atol=0.03, rtol=0.03)


def test_head_norm_uses_modified_eps():
    layer, x = create_layer("eagle"), torch.randn(2, 7, DIM)
    layer.ln_x.eps = 1e20  # Only the norm's bias remains, as with a weight of 0.
    expected = copy.deepcopy(layer)
    expected.ln_x.weight.data.zero_()
    torch.testing.assert_close(layer(x), expected(x))


def test_stream_runs_stack_block_and_mixer_hooks():
    stack, x = create_stack(["goose", "attention"], DIM, depth=4), torch.randn(2, 7, DIM)
    unhooked = stack(x)
    for module in (stack, stack.blocks[1], stack.blocks[2].mixer):
        module.register_forward_hook(lambda _, __, y: y + torch.arange(DIM))
    assert not torch.allclose(stack(x), unhooked)
    torch.testing.assert_close(stream_in_chunks(stack, x), stack(x))


def test_module_compile_does_not_compile_stream():
    layer, x = create_layer("attention"), torch.randn(2, 7, DIM)
    layer.register_forward_hook(lambda _, __, y: y + 1)
    expected = layer(x)
    layer.compile(backend=lambda *_: pytest.fail("stream was compiled"))
    torch.testing.assert_close(stream_in_chunks(layer, x), expected)


@torch.no_grad()
def test_channel_mix_does_not_modify_hooked_output_in_place():
    layer, outputs = create_layer("channel_mix"), {}
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: outputs.update({module: y})):
        layer(torch.randn(2, 7, DIM))
    assert outputs[layer.key].min() < 0


@for_each_layer
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantize_dynamic_replaces_every_linear(name):
    layer, x = create_layer(name).eval(), torch.randn(2, 7, DIM)
    quantized, expected = torch.ao.quantization.quantize_dynamic(layer, {nn.Linear}), layer(x)
    assert not any(isinstance(module, nn.Linear) for module in quantized.modules())
    for y in (quantized(x), stream_in_chunks(quantized, x)):
        assert 0 < (y - expected).norm() < 0.1 * expected.norm()


def test_linear_subclass_does_not_compare_equal_to_torch_linear():
    subclass = type(Linear)("Subclass", (Linear,), {})
    assert {nn.Linear: 1}.get(Linear) == 1
    assert len({subclass, Linear, nn.Bilinear}) == 3 and subclass != nn.Linear
