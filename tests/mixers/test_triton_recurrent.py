"""The recurrent baselines on their GPU code path: results and CUDA graphs."""

import copy
from functools import partial

import pytest
import torch
from mixer_cases import DEVICE, SCAN_NAMES, requires_cuda

from tokenmixers import create_mixer
from tokenmixers.mixers import gated_deltanet, gla
from tokenmixers.ops import define
from tokenmixers.utils.torch_private import TorchDispatchMode

FUSED_NAMES = ["mamba", "gated_deltanet", "gla", "s4d"]
SMALL_OPTIONS = {"mamba": {"state_size": 1}, "s4d": {"state_size": 2}}


def compute_gradients(mixer, x, mask):
    x = x.detach().requires_grad_()
    y = mixer(x, mask, num_prefix=1)
    return [y.detach(), *torch.autograd.grad(y.sin().sum(), [x, *mixer.parameters()])]


@torch.no_grad()
def stream_in_two_chunks(mixer, x, mask):
    first, state = mixer.stream(x[:, :-1], mask=mask[:, :-1])
    last, state = mixer.stream(x[:, -1:], state, mask[:, -1:])
    return [first, last, *state.values()]


@pytest.mark.parametrize(("run_mixer", "causal"), [(compute_gradients, False), (stream_in_two_chunks, True)])
@pytest.mark.parametrize("name", FUSED_NAMES)
def test_triton_backend_matches_float64(name, run_mixer, causal, monkeypatch):
    pytest.importorskip("triton")
    mixer = create_mixer(name, 8, causal, **SMALL_OPTIONS.get(name, {}))
    x, mask = torch.randn(1, 6, 8), torch.tensor([[False, True, True, False, True, True]])
    expected_results = run_mixer(copy.deepcopy(mixer).double(), x.double(), mask)
    monkeypatch.setattr(define, "get_device_backend", lambda _: "triton")
    if DEVICE == "cpu":  # The WKV kernels have their own tests, and take most of a minute in the interpreter.
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # `DirectionalScans` handles padding differently on a CPU.
        monkeypatch.setattr(gla, "wkv6", partial(gla.wkv6, backend="torch"))
        monkeypatch.setattr(gated_deltanet, "wkv7", partial(gated_deltanet.wkv7, backend="torch"))
    for actual, expected in zip(
        run_mixer(mixer.to(DEVICE), x.to(DEVICE), mask.to(DEVICE)), expected_results, strict=True
    ):
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=1e-4 * expected.abs().max().item())
        assert actual.is_contiguous()


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", SCAN_NAMES)
def test_portable_backend_does_not_synchronize(name, monkeypatch):
    monkeypatch.setattr(define, "get_device_backend", lambda _: "torch")
    with torch.device("meta"):
        mixers = [create_mixer(name, 8, causal) for causal in (False, True)]
        x, mask = torch.empty(2, 3, 8), torch.empty(2, 3, dtype=torch.bool)
    with OpRecorder() as recorder:  # On the meta device, reading a value raises.
        assert compute_gradients(mixers[0], x, mask)[1].shape == x.shape
        assert stream_in_two_chunks(mixers[1], x, mask)[1].shape == (2, 1, 8)
    assert "cumprod" not in recorder.names  # Its gradient reads a value, but not on the meta device.


@requires_cuda
@pytest.mark.parametrize(("run_mixer", "causal"), [(compute_gradients, False), (stream_in_two_chunks, True)])
@pytest.mark.parametrize("name", SCAN_NAMES)
def test_cuda_graph_replays_on_new_inputs(name, run_mixer, causal):
    """Capture fails on any host synchronization."""
    mixer, graph, stream = create_mixer(name, 128, causal).cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    (x, new_x), (mask, new_mask) = torch.randn(2, 2, 160, 128).cuda(), torch.rand(2, 2, 160).cuda() > 0.2
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        expected = run_mixer(mixer, new_x, new_mask)
        with torch.cuda.graph(graph, stream=stream):
            actual = run_mixer(mixer, x, mask)
    x.copy_(new_x)
    mask.copy_(new_mask)
    graph.replay()
    torch.testing.assert_close(actual, expected)
