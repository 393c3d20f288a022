"""Inputs for the WKV tests, and the comparison of a back end with the float64 reference."""

import contextlib
import importlib.util
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tokenmixers.ops import wkv4, wkv6, wkv7

NEEDS_TRITON = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
KERNELS = ["numba", pytest.param("triton", marks=NEEDS_TRITON)]
BACKENDS = ["reference", "torch", *KERNELS]
OPS = {"wkv4": wkv4, "eagle": wkv6, "wkv6": wkv6, "wkv7": wkv7}
PER_TOKEN = ("r", "k", "v", "a", "b")

# The maximum error, as a fraction of the largest magnitude in the float64 result.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@contextlib.contextmanager
def split_wkv4_segments():
    """Makes Triton's wkv4 split about 50 tokens into three segments, and checks that both passes did so."""
    from tokenmixers.ops.gpu import launch, segments
    from tokenmixers.ops.wkv4 import gpu

    with (
        mock.patch.object(segments, "MIN_SEGMENT_LENGTH", 16),
        mock.patch.object(launch, "launch", wraps=launch.launch) as spy,
    ):
        yield
    summary_kernels = {call.args[0] for call in spy.call_args_list if call.kwargs.get("SUMMARIZE")}
    assert summary_kernels == {gpu.wkv4_forward_kernel, gpu.wkv4_backward_kernel}


def get_test_device(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def is_interpreted(backend):
    return backend == "triton" and not torch.cuda.is_available()


def get_small_sizes(backend):
    """Arguments of `make_inputs` for one sample and one head in Triton's interpreter, where each takes a second."""
    return {"batch": 1, "heads": 1} if is_interpreted(backend) else {}


def parametrize_backends(backends=BACKENDS, **axes):
    """Parametrize `backend` and the product of `axes`.

    With three axes, Triton's interpreter runs a subset that covers every pair of values. The shortest axis is last.
    """
    cases = []
    for parameter in backends:
        backend, marks = ("triton", NEEDS_TRITON) if not isinstance(parameter, str) else (parameter, ())
        for pairs in itertools.product(*map(enumerate, axes.values())):
            indexes, values = zip(*pairs, strict=True)
            if not is_interpreted(backend) or len(axes) < 3 or sum(indexes) % len([*axes.values()][-1]) == 0:
                cases.append(pytest.param(backend, *values, marks=marks, id="-".join(map(str, (backend, *values)))))
    return pytest.mark.parametrize(("backend", *axes), cases)


def make_inputs(op, batch=2, length=19, heads=2, key_size=16, value_size=None, with_state=True):
    """Keyword arguments for OPS[op], in float32."""
    value_size = value_size or key_size
    shape = (batch, length, heads, key_size)
    if op == "wkv4":
        channels = heads * key_size
        inputs = {
            "k": 2 * torch.randn(batch, length, channels),
            "v": torch.randn(batch, length, channels),
            "log_w": -torch.exp(2 * torch.randn(channels) - 2),
            "u": torch.randn(channels),
        }
        state = torch.randn(batch, 3, channels)
        state[:, 1] = state[:, 1].abs() + 0.5
    else:
        inputs = {
            "r": torch.randn(shape),
            "k": torch.randn(shape) / key_size**0.5,
            "v": torch.randn(batch, length, heads, value_size),
            "log_w": -torch.exp(1.5 * torch.randn(shape[2:] if op == "eagle" else shape) - 2),
        }
        if op == "wkv7":
            direction = F.normalize(torch.randn(shape), dim=-1)
            inputs |= {"a": -direction, "b": direction * torch.rand(shape)}
        else:
            inputs["u"] = torch.randn(heads, key_size)
        state = torch.randn(batch, heads, key_size, value_size)
    return inputs | {"state": state} if with_state else inputs


def compute_results(op, inputs, backend, **options):
    """The outputs and every gradient, by name, for output gradients that depend only on the shapes.

    `op` is a key of OPS, or a function with the same signature.
    """
    device = get_test_device(backend)
    leaves = {name: x.detach().to(device).requires_grad_() for name, x in inputs.items()}
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    y, state = OPS.get(op, op)(**leaves, backend=backend, **options)
    results = {"y": y} if state is None else {"y": y, "final state": state}
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results.values()]
    gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), weights, materialize_grads=True)
    results |= {f"d {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: x.detach().cpu() for name, x in results.items()}


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        error, scale = (actual[name].double() - value).abs().max(), value.abs().max().clamp(min=1.0)
        assert error <= tolerance * scale, f"{name}: error {error:.2e} on values up to {scale:.2e}"


def assert_matches_float64(op, inputs, backend, dtype=torch.float32, **options):
    inputs = {name: x.to(dtype) if name in PER_TOKEN or dtype == torch.float64 else x for name, x in inputs.items()}
    actual = compute_results(op, inputs, backend, **options)
    assert actual["y"].dtype == dtype
    assert all(actual[f"d {name}"].dtype == x.dtype for name, x in inputs.items())
    expected = compute_results(op, {name: x.double() for name, x in inputs.items()}, "reference", **options)
    assert_close(actual, expected, TOLERANCE[dtype])
    return actual
