"""The comparison of a Triton kernel with the portable form before its first use, on a toy op with injected faults."""

import sys
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from wkv_cases import OPS, PER_TOKEN, assert_matches_float64, get_test_device, make_inputs

from tokenmixers.ops import verification
from tokenmixers.ops.define import Op
from tokenmixers.ops.kernel import load_kernel
from tokenmixers.ops.triton_support import FallbackWarning

pytest.importorskip("triton")


def compute_scaled_sum(x, scale):
    return [x.cumsum(1) * scale]


class ToyKernel:
    """Saves its cumulative sum, and records its calls."""

    def __init__(self):
        self.fault, self.calls = None, []

    def get_config(self, x, scale):
        return "wide" if x.shape[0] > 4 else "narrow"

    def allocate_saved(self, x, scale):
        return torch.full_like(x, torch.nan)

    def forward(self, x, scale, save, config):
        self.calls.append(SimpleNamespace(shape=x.shape, config=config, thread=threading.get_ident()))
        if self.fault == "launch":
            raise RuntimeError("out of resource: shared memory")
        sums = x.cumsum(1)
        error = {"output": 1.6, "nan": torch.nan, "wide output": 1.6 if config == "wide" else 1}.get(self.fault, 1)
        return [sums * scale * error], sums if save else None

    def backward(self, x, scale, saved, d_outputs, config):
        (dy,) = d_outputs
        return (dy * scale).flip(1).cumsum(1).flip(1), (dy * saved).sum((0, 1)) * (2 if self.fault == "gradient" else 1)


KERNEL = ToyKernel()
TOY = Op(
    compute_scaled_sum,
    kernels={"triton": f"{__name__}:KERNEL"},
    create_probe=lambda sampler, x, _: [sampler.sample_normal(2, sampler.length, 3), sampler.sample_normal(3)],
)


@pytest.fixture(autouse=True)
def forced_verification(monkeypatch):
    monkeypatch.setattr(verification, "is_verifiable", lambda x: True)
    monkeypatch.setattr(load_kernel(TOY, "triton"), "has_fallen_back", False)
    load_kernel(TOY, "triton").verifier.results.clear()
    KERNEL.__init__()


def run_toy_op(x, scale):
    return TOY(x, scale, backend="triton")[0]


def assert_toy_op_is_correct(function=run_toy_op, batch=3, length=600):
    inputs = [torch.randn(batch, length, 3, requires_grad=True), torch.randn(3, requires_grad=True)]
    results = [
        (y, *torch.autograd.grad(y.square().sum(), inputs)) for y in (function(*inputs), *compute_scaled_sum(*inputs))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-2)


def test_each_configuration_is_probed_once_in_each_pass():
    for batch, length in [(3, 600), (4, 1000), (5, 600), (6, 600)]:
        assert_toy_op_is_correct(batch=batch, length=length)
    probes = [(call.config, call.shape) for call in KERNEL.calls if call.thread != threading.get_ident()]
    assert probes == [("narrow", (2, 520, 3))] * 2 + [("wide", (2, 520, 3))] * 2
    assert len(KERNEL.calls) == len(probes) + 4


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("output", "relative error of 0.6 in output 0"),
        ("nan", "relative error of nan in output 0"),
        ("gradient", "in the gradient of scale"),
        ("launch", "failed to compile or launch .*shared memory"),
    ],
)
def test_faulty_kernel_falls_back_to_portable_form(fault, message, is_compiled):
    torch.compiler.reset()
    function = torch.compile(run_toy_op, fullgraph=True, backend="aot_eager") if is_compiled else run_toy_op
    KERNEL.fault = fault
    with pytest.warns(FallbackWarning, match=f"scaled_sum uses its portable form.*{message}"):
        assert_toy_op_is_correct(function)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        assert_toy_op_is_correct(function)


def test_fallback_applies_only_to_faulty_configuration():
    KERNEL.fault = "wide output"
    with pytest.warns(FallbackWarning, match="with wide"):
        assert_toy_op_is_correct(batch=5)
    assert_toy_op_is_correct(batch=3)
    assert (3, 600, 3) in [call.shape for call in KERNEL.calls]


def test_misaligned_argument_is_copied(monkeypatch):
    addresses, forward = [], KERNEL.forward
    monkeypatch.setattr(KERNEL, "forward", lambda x, *a, **k: addresses.append(x.data_ptr()) or forward(x, *a, **k))
    x, scale = torch.randn(31)[1:].view(2, 5, 3), torch.randn(3)
    torch.testing.assert_close(run_toy_op(x, scale), compute_scaled_sum(x, scale)[0])
    assert [address % 16 for address in addresses] == [0, 0]


def test_fallback_warning_is_an_error_under_pytest():
    """The project's pytest configuration makes the warning an error."""
    KERNEL.fault = "output"
    for _ in range(2):
        with pytest.raises(FallbackWarning):
            assert_toy_op_is_correct()


def test_probe_bypasses_caller_modes_hooks_and_rng():
    x, scale, shapes = torch.randn(3, 600, 3, requires_grad=True), torch.randn(3), []

    class ShapeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            shapes.extend(x.shape for x in args if torch.is_tensor(x))
            return op(*args, **(kwargs or {}))

    rng_state = torch.get_rng_state()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: (shapes.append(x.shape), x)[1], lambda x: x)
    with ShapeRecorder(), torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        with hooks:
            run_toy_op(x, scale).sum().backward()
        with torch.inference_mode():
            run_toy_op(x, scale)
    assert [call.shape[1] for call in KERNEL.calls].count(520) == 3
    assert shapes and not any(520 in shape for shape in shapes)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_unverified_kernel_is_not_captured_in_cuda_graph(monkeypatch):
    with monkeypatch.context() as capture, pytest.warns(FallbackWarning, match="warm-up"):
        capture.setattr(verification, "is_capturing", lambda x: True)
        assert_toy_op_is_correct()
    assert not KERNEL.calls
    assert_toy_op_is_correct()
    monkeypatch.setattr(verification, "is_capturing", lambda x: True)
    KERNEL.calls.clear()
    assert_toy_op_is_correct()
    assert [call.shape for call in KERNEL.calls] == [(3, 600, 3)]


@pytest.mark.parametrize("op", OPS)
def test_wkv_probe_accepts_bfloat16_kernel_and_detects_injected_fault(op, monkeypatch):
    kernel = load_kernel(sys.modules[OPS[op].__module__].OP, "triton")
    monkeypatch.setattr(kernel, "has_fallen_back", False)
    monkeypatch.setattr(kernel.verifier, "results", {})
    inputs, mask = make_inputs(op, batch=1, length=9, heads=1), torch.rand(1, 9) > 0.2
    seq_idx = torch.arange(9)[None] // 4 if op in ("wkv4", "wkv7") else None
    assert_matches_float64(op, inputs, "triton", torch.bfloat16, mask=mask, seq_idx=seq_idx)
    assert list(kernel.verifier.results.values()) == [True, True]

    def run_faulty_forward(*arguments, run_forward=kernel.module.forward, **options):
        outputs, saved = run_forward(*arguments, **options)
        outputs[0][:, 0] *= 2
        return outputs, saved

    monkeypatch.setattr(kernel.module, "forward", run_faulty_forward)
    inputs = {
        name: (x.bfloat16() if name in PER_TOKEN else x).to(get_test_device("triton")) for name, x in inputs.items()
    }
    with pytest.warns(FallbackWarning, match="in output 0"):
        y, _ = OPS[op](**inputs, backend="triton")
    assert torch.equal(y, OPS[op](**inputs, backend="torch")[0])
