"""`linear` and `Linear` against `F.linear`, on oneDNN and on the Numba kernel."""

import pytest
import torch
import torch.nn.functional as F

from tokenmixers import create_mixer, list_mixers
from tokenmixers.ops import linear as module
from tokenmixers.ops.linear import linear


@pytest.fixture(autouse=True)
def zero_onednn_threshold(monkeypatch):
    monkeypatch.setattr(module, "MIN_MULTIPLY_ADDS", 1)


@pytest.mark.parametrize("bias", [None, torch.arange(7.0), torch.arange(14.0)[::2], torch.ones(1).expand(7)])
@pytest.mark.parametrize("weight", [torch.arange(35.0).view(7, 5), torch.arange(70.0).view(5, 14).T[::2]])
def test_strided_layouts_match_torch(weight, bias):
    source = torch.randn(3, 4, 10)
    for x in (source[..., :5], source[..., ::2].transpose(0, 1), source[0, :1, :5].expand(6, 5), source[0, 0, :5]):
        torch.testing.assert_close(linear(x, weight, bias), F.linear(x, weight, bias))


@pytest.mark.parametrize("outputs", [3, 7])
@pytest.mark.parametrize("frozen", [None, 0, 1, 2])
def test_first_and_second_derivatives_match_torch(outputs, frozen):
    torch.manual_seed(0)
    inputs = [torch.randn(4, 2, 5).transpose(0, 1), torch.randn(outputs, 5), torch.randn(outputs)]
    leaves = [x.requires_grad_() for index, x in enumerate(inputs) if index != frozen]

    def compute_derivatives(function):
        without_graph = torch.autograd.grad(function(*inputs).sum(), leaves)
        first = torch.autograd.grad(function(*inputs).relu_().square().sum(), leaves, create_graph=True)
        return without_graph, first, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    torch.testing.assert_close(compute_derivatives(linear), compute_derivatives(F.linear), rtol=1e-5, atol=1e-3)


def test_autocast_dtype_is_respected():
    with torch.autocast("cpu"):
        assert linear(torch.randn(4, 5), torch.randn(7, 5)).dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["rwkv4", "eagle", "finch", "goose"])
def test_layer_output_is_independent_of_grad_mode(name):
    mixer, x = create_mixer(name, dim=32), torch.randn(2, 9, 32)
    for parameter in mixer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    with torch.inference_mode():
        inferred = mixer(x)
    torch.testing.assert_close(inferred, mixer(x).detach())


@pytest.mark.parametrize(("outputs", "inputs"), [(512, 512), (513, 541), (515, 1024)])
def test_few_rows_use_numba_kernel(outputs, inputs, two_threads, monkeypatch):
    weight, source = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(2, 4, 2 * inputs)
    cases = [source[0, 0, :inputs], source[:, :1, ::2], source[..., inputs:], source[0, :1, :inputs].expand(5, -1)]
    expected = [F.linear(x.double(), weight.double()).float() for x in cases]
    monkeypatch.delattr(F, "linear")
    monkeypatch.delattr(module, "_run_onednn_in_blocks")
    torch.testing.assert_close([linear(x, weight) for x in cases], expected)


def test_unsupported_few_row_inputs_fall_back_to_torch():
    x, weight, bias = torch.randn(2, 512), torch.randn(512, 512) / 23, torch.randn(512)
    for inputs in ((x, weight.T), (x, weight, bias), (x.double(), weight.double()), (x[:0], weight)):
        torch.testing.assert_close(linear(*inputs), F.linear(*inputs))
    assert linear(x, weight.requires_grad_()).requires_grad
    with torch.no_grad(), pytest.raises(RuntimeError):
        linear(x.view(4, 256), weight)


@pytest.mark.parametrize("name", list_mixers())
@pytest.mark.parametrize("causal", [True, False])
def test_gradients_are_contiguous(name, causal):
    mixer, x = create_mixer(name, 40, causal), torch.randn(2, 37, 40, requires_grad=True)
    inputs = {"x": x, **dict(mixer.named_parameters())}
    for layout in ({}, {"mask": torch.rand(2, 37) < 0.8}, {"grid": (6, 6), "num_prefix": 1}):
        gradients = torch.autograd.grad(mixer(x, **layout).sum(), list(inputs.values()))
        assert [key for key, gradient in zip(inputs, gradients, strict=True) if not gradient.is_contiguous()] == []


@pytest.mark.parametrize("is_transposed", [False, True])
def test_varying_row_counts_match_torch_with_bounded_onednn_shapes(is_transposed, monkeypatch):
    shapes, multiply = set(), module.run_onednn_linear

    def record_shapes(x, weight, bias=None):
        shapes.add((x.numel(), weight.shape))
        return multiply(x, weight, bias)

    monkeypatch.setattr(module, "run_onednn_linear", record_shapes)
    monkeypatch.setattr(module, "_exact_shapes", set())
    monkeypatch.setattr(module, "MAX_EXACT_SHAPES", 4)
    weight = (torch.randn(5, 7).T if is_transposed else torch.randn(7, 5)).requires_grad_()
    bias = torch.randn(7, requires_grad=True)
    for length in range(1, 130):
        inputs = [torch.randn(3, length, 5, requires_grad=True), weight, bias]
        actual, expected = (function(*inputs).sin_() for function in (linear, F.linear))
        actual, expected = ([y, *torch.autograd.grad(y.sum(), inputs)] for y in (actual, expected))
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4, check_stride=True)
    assert len(shapes) <= 4 + 3 * 4  # Three products, in blocks of 32 to 256 rows.


def test_fsdp_wrapper_class_preserves_initializer():
    """FSDP2 assigns such a class, from a cache in which `Linear` and `nn.Linear` are one key."""
    layer = module.Linear(4, 4)
    layer.set_initializer("weight", torch.nn.init.zeros_)
    wrapper = type("Wrapper", (), {})
    layer.__class__ = type("WrappedLinear", (wrapper, torch.nn.Linear), {})
    layer.reset_parameters()
    assert isinstance(layer, wrapper)
    assert not layer.weight.any()
