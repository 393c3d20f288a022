"""Back-end selection on a GPU. The tensors are fake, and the GPU's properties and the installation are mocked."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tokenmixers import UsageError
from tokenmixers.ops import triton_support, wkv6
from tokenmixers.ops.triton_support import FallbackWarning
from tokenmixers.ops.wkv6 import OP

triton = pytest.importorskip("triton")


def clear_caches():
    triton_support._find_triton_error.cache_clear()
    triton_support._prefers_triton.cache_clear()


@pytest.fixture(autouse=True)
def mock_gpu(monkeypatch):
    """A working installation. Yields a function that sets the GPU to an NVIDIA capability or an AMD architecture."""
    gpu = SimpleNamespace(capability=(9, 0), gcnArchName="")
    cuda = SimpleNamespace(
        is_available=lambda: True, get_device_capability=lambda _: gpu.capability, get_device_properties=lambda _: gpu
    )
    mock_torch = SimpleNamespace(cuda=cuda, version=SimpleNamespace(hip=None))
    monkeypatch.setattr(triton_support, "torch", mock_torch)
    monkeypatch.setattr(triton_support, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=object)))
    monkeypatch.setenv("CC", sys.executable)

    def set_gpu(model):
        if isinstance(model, str):
            gpu.gcnArchName, mock_torch.version.hip = model, "7.0"
        else:
            gpu.capability = model

    clear_caches()
    yield set_gpu
    clear_caches()


def select_backend(backend=None, device="cuda:0", dtype=torch.bfloat16, key_size=64):
    with FakeTensorMode():
        r = torch.empty(1, 8, 2, key_size, dtype=dtype, device="meta")
    r.fake_device = torch.device(device)
    return OP.select_backend(backend, (r,))


@pytest.mark.parametrize("gpu", [(8, 0), (8, 9), (12, 0), "gfx90a:sramecc+:xnack-", "gfx942", "gfx1100"], ids=str)
def test_supported_gpu_selects_triton(gpu, mock_gpu):
    mock_gpu(gpu)
    assert select_backend() == select_backend("triton", key_size=256) == "triton"


@pytest.mark.parametrize(
    ("gpu", "arguments", "reason"),
    [
        ((7, 5), {}, "compute capability 8.0 or later, but cuda:0 has 7.5"),
        ("gfx906", {}, "cuda:0 is gfx906"),
        ((9, 0), {"device": "xpu:0"}, "a CUDA or ROCm device, not xpu:0"),
        ((9, 0), {"device": "mps:0"}, "a CUDA or ROCm device, not mps:0"),
        ((9, 0), {"dtype": torch.float64}, "no float64 kernels"),
        ((9, 0), {"key_size": 257}, "at most 256, got 257"),
    ],
)
def test_unsupported_case_selects_portable_form_without_warning(gpu, arguments, reason, mock_gpu):
    mock_gpu(gpu)
    with warnings.catch_warnings(action="error"):
        assert select_backend(**arguments) == "torch"
    with pytest.raises(UsageError, match=reason):
        select_backend("triton", **arguments)


def raise_build_error():
    raise RuntimeError("Python.h: No such file or directory")


@pytest.mark.parametrize(
    ("break_installation", "reason"),
    [
        (lambda patch: patch.setitem(sys.modules, "triton", None), "Triton, which is not installed"),
        (lambda patch: patch.setattr(triton, "__version__", "3.2.0"), "Triton 3.6 or later, not 3.2.0"),
        (lambda patch: patch.setenv("CC", "no-such-cc"), "a C compiler, and no-such-cc was not found"),
        (
            lambda patch: patch.setattr(triton.runtime.driver.active, "get_current_target", raise_build_error),
            "Python.h",
        ),
    ],
    ids=["no package", "old package", "no compiler", "no headers"],
)
def test_broken_installation_warns_once(break_installation, reason, monkeypatch):
    break_installation(monkeypatch)
    with pytest.warns(FallbackWarning, match=reason) as caught:
        assert select_backend() == select_backend() == "torch"
    assert len(caught) == 1
    with pytest.raises(UsageError, match=reason):
        select_backend("triton")


def test_cpu_selects_numba_for_any_dtype_and_head_size():
    assert select_backend(device="cpu", dtype=torch.float64, key_size=512) == "numba"


@pytest.mark.parametrize("has_triton", [False, True])
def test_program_exported_for_triton_runs_on_cpu(has_triton, monkeypatch):
    if has_triton:
        monkeypatch.setenv("TRITON_INTERPRET", "0")
    else:
        monkeypatch.setitem(sys.modules, "triton", None)
    x = torch.rand(1, 9, 2, 4, requires_grad=True)
    y, *_ = torch.ops.tokenmixers.wkv6(x, x, x, -x, x[0, 0], None, None, None, False, False, True, "triton")
    expected, _ = wkv6(x, x, x, -x, x[0, 0], backend="reference")
    torch.testing.assert_close(*((result, *torch.autograd.grad(result.sum(), x)) for result in (y, expected)))
