"""Higher-order and forward-mode derivatives, checkpointing, export and functional calls."""

import pytest
import torch
from mixer_cases import RWKV_NAMES, SCAN_NAMES, for_each_mixer, perturb_weights
from torch.utils.checkpoint import checkpoint

from tokenmixers import UsageError, create_mixer, create_stack
from tokenmixers.ops import wkv6

for_each_recurrent_mixer = pytest.mark.parametrize("name", [*RWKV_NAMES, *SCAN_NAMES])


def create_perturbed_stack(name, depth):
    stack = create_stack(name, dim=16, depth=depth, channel_mix=name if name in RWKV_NAMES else "mlp")
    return perturb_weights(stack.double())


@for_each_recurrent_mixer
def test_second_and_forward_derivatives_match_finite_differences(name):
    stack = create_perturbed_stack(name, 2 if name == "goose" else 1)  # The second Goose layer has a value residual.
    (x, direction), step = torch.randn(2, 2, 6, 16, dtype=torch.float64), 1e-6

    def compute_loss(x):
        return stack(x).sin().sum()

    def compute_finite_difference(function):
        return (function(x + step * direction) - function(x - step * direction)) / (2 * step)

    _, hessian_product = torch.autograd.functional.hvp(compute_loss, x, direction)
    expected = compute_finite_difference(lambda x: torch.autograd.grad(compute_loss(x.requires_grad_()), x)[0])
    torch.testing.assert_close(hessian_product, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(
        torch.func.jvp(stack, (x,), (direction,))[1], compute_finite_difference(stack), atol=1e-6, rtol=1e-6
    )


def test_aliased_inputs_accumulate_gradients_with_create_graph():
    x = torch.rand(1, 5, 1, 4, requires_grad=True)
    without_graph, with_graph = (
        torch.autograd.grad(wkv6(x, x, x, -x, x[0, 0])[0].sum(), x, create_graph=graph) for graph in (False, True)
    )
    torch.testing.assert_close(with_graph, without_graph)
    with pytest.raises(UsageError, match="forward-mode"):
        torch.func.jvp(lambda x: wkv6(x, x, x, -x, x[0, 0], backend="numba")[0], (x,), (x,))


def test_goose_supports_only_non_reentrant_checkpointing():
    stack, x = create_perturbed_stack("goose", 3), torch.randn(2, 6, 16, dtype=torch.float64, requires_grad=True)

    def compute_gradient(reentrant):
        y, carry = x, {}
        for block in stack.blocks:
            y = checkpoint(block, y, None, None, 0, carry, use_reentrant=reentrant)
        y.sin().sum().backward()
        return x.grad

    torch.testing.assert_close(compute_gradient(False), torch.autograd.grad(stack(x).sin().sum(), x)[0])
    with pytest.raises(UsageError, match="use_reentrant=False"):
        compute_gradient(True)


@for_each_mixer
def test_empty_batch_gives_zero_gradients(name):
    mixer = create_mixer(name, 16)
    mixer(torch.randn(0, 5, 16)).sum().backward()
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in mixer.parameters())


@pytest.mark.parametrize("name", ["rwkv4", "finch", "gru", "s4d", "mamba", "mamba2", "deltaproduct"])
def test_export_supports_dynamic_length(name):
    """There is one mixer for each scan op. deltaproduct covers wkv7, and multiplies the length."""
    mixer, shapes = create_mixer(name, 16), ({1: torch.export.Dim("length")},)
    exported = torch.export.export(mixer, (torch.randn(2, 9, 16),), dynamic_shapes=shapes).module()
    for x in (torch.randn(2, 2, 16), torch.randn(2, 40, 16)):
        torch.testing.assert_close(exported(x), mixer(x))


def test_functional_call_broadcasts_parameters():
    mixer, x = create_mixer("rwkv4", 16), torch.randn(2, 9, 16)
    broadcast_parameters = {
        name: p.view(1, 1, 16) for name, p in mixer.named_parameters() if name.startswith("time_mix")
    }
    torch.testing.assert_close(torch.func.functional_call(mixer, broadcast_parameters, x), mixer(x))


def test_storage_stays_resizable_for_fsdp():
    mixer, x = create_mixer("goose", 16), torch.randn(2, 9, 16)
    mixer(x).sum().backward()
    assert all(tensor.untyped_storage().resizable() for tensor in (x, *mixer.parameters()))
