"""`wkv4` as Vision-RWKV's Bi-WKV (arXiv 2403.02308), compared with a dense float64 form."""

import pytest
import torch
from wkv_cases import NEEDS_TRITON, TOLERANCE, assert_close, compute_results, split_wkv4_segments

from tokenmixers.errors import UsageError
from tokenmixers.ops import wkv4

DECAYS = [-200.0, -20.0, -5.0, -0.1, 0.0, 3.0, 20.0, 200.0]


def assert_matches_dense_form(backend, length, dtype=torch.float32):
    """At most 49 outputs are compared and differentiated, so that the dense form fits in memory at any length."""
    rows = torch.linspace(0, length - 1, min(length, 49)).round().long()

    def run_wkv4(k, v, decay, first, backend):
        return wkv4(k, v, -decay / length, first / length, backend=backend, bidirectional=True)[0][:, rows], None

    def run_dense_form(k, v, decay, first, backend):
        distances = (rows[:, None] - torch.arange(length)).abs()[..., None]
        bias = torch.where(distances == 0, first, -(distances - 1) * decay) / length
        return ((k[:, None] + bias).softmax(2) * v[:, None]).sum(2), None

    k, v = torch.randn(2, 1, length, len(DECAYS))
    inputs = {"k": 3 * k, "v": v, "decay": torch.tensor(DECAYS), "first": length * torch.randn(len(DECAYS))}
    expected = compute_results(run_dense_form, {name: x.double() for name, x in inputs.items()}, "reference")
    actual = compute_results(run_wkv4, {name: x.to(dtype) for name, x in inputs.items()}, backend)
    for results in (actual, expected):  # `assert_close` would not detect an error in a gradient of size 1 / T.
        results["d first"] *= length
    # A token-by-token scan multiplies up to T rounded decay factors. The portable form's depth is only log T.
    accumulated_rounding = 0.0 if backend == "torch" else length * torch.finfo(dtype).eps / 4
    assert_close(actual, expected, max(TOLERANCE[dtype], accumulated_rounding))


@pytest.mark.parametrize(
    ("backend", "length"),
    [
        *[(backend, length) for backend in ("reference", "torch", "numba") for length in (1, 2, 196)],
        ("torch", 4096),
        ("numba", 4096),
        pytest.param("torch", 16_384, marks=pytest.mark.slow),
        pytest.param("numba", 16_384, marks=pytest.mark.slow),
        pytest.param("reference", 4096, marks=pytest.mark.slow),
        pytest.param("triton", 520, marks=[NEEDS_TRITON, pytest.mark.slow]),
    ],
)
def test_decays_of_either_sign_match_dense_form(backend, length):
    assert_matches_dense_form(backend, length)


@pytest.mark.slow
def test_numba_matches_dense_form_in_float64():
    assert_matches_dense_form("numba", 16_384, torch.float64)


@NEEDS_TRITON
def test_triton_segments_match_dense_form():
    with split_wkv4_segments():
        assert_matches_dense_form("triton", 48)


def test_causal_scan_rejects_positive_log_decay():
    k, v = torch.randn(2, 1, 5, 4)
    with pytest.raises(UsageError, match=r"log_w must be at most 0, got values up to 0\.5"):
        wkv4(k, v, torch.full((4,), 0.5), torch.zeros(4))
