"""The Triton kernels for padding and prefix tokens against their definitions."""

import pytest
import torch
from mixer_cases import DEVICE

from tokenmixers.mixers.layers.padding import add_mean_to_prefix, zero_masked, zero_padding

pytest.importorskip("triton")


def compute_gradient(op, backend, x, dy, *arguments):
    x = x.detach().requires_grad_()
    y = op(x, *arguments, backend=backend)
    return y.detach(), torch.autograd.grad(y, x, dy)[0]


def create_mask(length):
    """Samples with scattered padding, with only two valid tokens at the end, and with no valid token."""
    mask = torch.rand(3, length, device=DEVICE) > 0.3
    mask[0, 0], mask[1:], mask[1, -2:] = False, False, True
    return mask


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_triton_zero_padding_is_exact_and_removes_nan(dtype):
    mask, (x, dy) = create_mask(7), torch.randn(2, 3, 7, 300, dtype=dtype, device=DEVICE)
    x[~mask], dy[~mask] = torch.nan, torch.nan
    actual, expected = (compute_gradient(zero_padding, backend, x, dy, mask) for backend in ("triton", "reference"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("length", "has_mask", "grid", "num_prefix"),
    [(9, False, None, 2), (9, False, None, 9), (9, True, (2, 3), 3), (9, True, None, 3), (1100, True, None, 1)],
)
def test_triton_prefix_mean_matches_its_definition(length, has_mask, grid, num_prefix):
    mask, (x, dy) = create_mask(length) if has_mask else None, torch.randn(2, 3, length, 5, device=DEVICE)
    (y, dx), (expected_y, expected_dx) = (
        compute_gradient(add_mean_to_prefix, backend, x, zero_masked(dy, mask), mask, grid, num_prefix)
        for backend in ("triton", "reference")
    )
    torch.testing.assert_close(zero_masked(y, mask), zero_masked(expected_y, mask))
    torch.testing.assert_close(dx, expected_dx)
