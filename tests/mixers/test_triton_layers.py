"""Whole layers on the Triton back end against float64, on a GPU if there is one and otherwise in the interpreter."""

import copy

import pytest
import torch
from mixer_cases import DEVICE, create_perturbed_layer, requires_cuda
from torch.utils.checkpoint import checkpoint

from tokenmixers.ops import define

pytest.importorskip("triton")

DIM = 32
OPTIONS = {"goose": {"value_residual": True}, "attention": {"rotary": True}, "mlp": {"max_len": 8}}
NAMES = ["rwkv4", "eagle", "finch", "goose", "channel_mix", "cnn", "pooling", "mlp", "attention"]
MASK = torch.tensor([[False, True, True, False, True, True, True], [True] * 6 + [False]])
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-2, torch.bfloat16: 5e-2}
"""The relative error for each autocast dtype. Second derivatives amplify rounding, so they are tested in float16."""


def create_layer(name, causal):
    return create_perturbed_layer(name, DIM, causal, **OPTIONS.get(name, {}))


def compute_gradients(layer, x, v_first, call=None):
    """The output, and the gradients of the inputs and of all parameters."""
    x, v_first = x.detach().requires_grad_(), v_first.detach().requires_grad_()
    y = (call or call_with_mask)(layer, x, v_first)
    with torch.autocast(DEVICE, enabled=False):
        dy = torch.arange(y.numel(), device=y.device).view_as(y).cos().to(y.dtype)
        dx, dv_first, *others = torch.autograd.grad(y, [x, v_first, *layer.parameters()], dy, materialize_grads=True)
    return [y.detach(), dx, dv_first, *others]


def call_with_mask(layer, x, v_first):
    layout = {} if layer.causal else {"grid": (2, 3), "num_prefix": 1}
    v_first = v_first.to(torch.get_autocast_dtype(DEVICE)) if torch.is_autocast_enabled(DEVICE) else v_first
    return layer(x, MASK.to(x.device), carry={"v_first": v_first}, **layout)


def call_in_chunks(layer, x, v_first):
    outputs, state = [], None
    for chunk in (slice(3), slice(3, 4), slice(4, None)):
        y, state = layer.stream(x[:, chunk], state, MASK[:, chunk].to(x.device), carry={"v_first": v_first[:, chunk]})
        outputs.append(y)
    return torch.cat(outputs, dim=1)


def call_packed(layer, x, v_first):
    seq_idx = torch.tensor([0, 0, 1, 1, 1, 2, 2], device=x.device).expand(2, -1)
    return layer(x, MASK.to(x.device), carry={"v_first": v_first}, seq_idx=seq_idx)


def call_with_checkpoint(layer, x, v_first):
    return checkpoint(call_with_mask, layer, x, v_first, use_reentrant=False)


def compute_input_gradient(layer, x, v_first):
    y = call_with_mask(layer, x, v_first)
    with torch.autocast(DEVICE, enabled=False):
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def assert_matches_float64(layer, call, dtype, monkeypatch):
    inputs = torch.randn(2, *MASK.shape, DIM)
    monkeypatch.setattr(define, "get_device_backend", lambda _: "torch")
    expected = compute_gradients(copy.deepcopy(layer).double(), *inputs.double(), call)
    monkeypatch.setattr(define, "get_device_backend", lambda _: "triton")
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        actual = compute_gradients(layer.to(DEVICE), *inputs.to(DEVICE), call)
    names = ["y", "dx", "dv_first", *dict(layer.named_parameters())]
    for name, result, reference in zip(names, actual, expected, strict=True):
        assert (result.cpu() - reference).norm() <= TOLERANCE[dtype] * reference.norm(), name
        assert name == "y" or result.is_contiguous(), name


@pytest.mark.parametrize("name", NAMES)
def test_triton_matches_float64_under_autocast_with_padding(name, monkeypatch):
    monkeypatch.setattr("tokenmixers.mixers.attention.MIN_PACKED_TOKENS", 1)
    assert_matches_float64(
        create_layer(name, name in ("rwkv4", "eagle", "mlp", "attention")), call_with_mask, torch.bfloat16, monkeypatch
    )


def test_triton_gradients_flow_through_the_streaming_state(monkeypatch):
    assert_matches_float64(create_layer("channel_mix", True), call_in_chunks, torch.float32, monkeypatch)


def test_triton_matches_float64_on_packed_sequences(monkeypatch):
    assert_matches_float64(create_layer("finch", True), call_packed, torch.float32, monkeypatch)


def test_triton_matches_float64_under_checkpointing(monkeypatch):
    assert_matches_float64(create_layer("finch", True), call_with_checkpoint, torch.bfloat16, monkeypatch)


@pytest.mark.parametrize("name", ["finch", "goose"])
def test_triton_second_derivatives_under_autocast(name, monkeypatch):
    assert_matches_float64(create_layer(name, True), compute_input_gradient, torch.float16, monkeypatch)


@requires_cuda
@pytest.mark.parametrize("name", ["finch", "goose", "cnn", "pooling"])
def test_cuda_graph_replays_exactly_under_autocast(name):
    """Capture fails on a host synchronisation, and an reference match needs deterministic kernels."""
    layer, mask = create_layer(name, False).cuda(), MASK.cuda()
    inputs, new_inputs = torch.randn(2, 2, *MASK.shape, DIM, device="cuda")

    def call_on_grid(layer, x, v_first):
        return layer(x, mask, (2, 3), 1, {"v_first": v_first.bfloat16()})

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        expected = compute_gradients(layer, *new_inputs, call_on_grid)
        with torch.cuda.graph(graph, stream=stream):
            actual = compute_gradients(layer, *inputs, call_on_grid)
    inputs.copy_(new_inputs)
    graph.replay()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
