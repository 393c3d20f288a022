import copy

import pytest
import torch
from torch import nn

from tokenmixers import Mixer, create_mixer, list_mixers
from tokenmixers.optim import MOMENTUM, Muon


def test_muon_matches_torch_muon_and_adamw():
    model = nn.Sequential(nn.Linear(8, 24), nn.LayerNorm(24), nn.Linear(24, 8), nn.Linear(8, 8))
    reference, initial_model = copy.deepcopy(model), copy.deepcopy(model)
    matrices = [p for p in reference.parameters() if p.dim() == 2]
    optimizers = [
        Muon(model, lr=0.01, weight_decay=0.5),
        torch.optim.Muon(matrices, lr=0.01, weight_decay=0.5, momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([p for p in reference.parameters() if p.dim() == 1], 0.01, (0.9, 0.95), weight_decay=0),
    ]
    for _ in range(4):
        for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
            actual.grad = torch.randn_like(actual)
            expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected, initial in zip(
        model.parameters(), reference.parameters(), initial_model.parameters(), strict=True
    ):
        tolerance = 0.05 if actual.dim() == 2 else 1e-4  # torch orthogonalises in bfloat16
        assert (actual - expected).norm() < tolerance * (expected - initial).norm()


def test_step_leaves_frozen_and_zero_gradient_parameters_unchanged():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))
    before = copy.deepcopy(model.state_dict())
    (0 * model(torch.ones(1, 4)).sum()).backward()
    Muon(model, lr=0.1).step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("unscales_first", [False, True])
def test_muon_skips_step_on_grad_scaler_overflow(unscales_first):
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)), torch.randn(8, 4)
    reference, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu")
    optimizer, reference_optimizer = (Muon(module, lr=0.1, weight_decay=0.5) for module in (model, reference))
    for overflows in (True, False, True, False):
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean() * (torch.inf if overflows else 1)).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if not overflows:
            reference_optimizer.zero_grad()
            reference(x).square().mean().backward()
            reference_optimizer.step()
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_muon_accepts_tensor_learning_rate():
    model = nn.Linear(4, 6)
    reference = copy.deepcopy(model)
    for module, lr in ((model, torch.tensor(0.1)), (reference, 0.1)):
        module(torch.eye(4)).square().sum().backward()
        Muon(module, lr, weight_decay=0.5).step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", list_mixers())
def test_muon_covers_every_matrix_of_every_mixer(name, causal):
    mixer = create_mixer("mlp:max_len=64" if name == "mlp" else name, 64, causal=causal)
    if parameter_count := sum(parameter.numel() for parameter in mixer.parameters()):
        groups = Muon(mixer, lr=0.1).param_groups
        uncovered = [parameter for group in groups if not group["linear"] for parameter in group["params"]]
        assert all(parameter.dim() == 1 for parameter in uncovered)
        assert sum(parameter.numel() for parameter in uncovered) < 0.05 * parameter_count


def compute_first_update(parameter, model, gradient, **options):
    before, parameter.grad = parameter.detach().clone(), gradient
    Muon(model, lr=1.0, **options).step()
    return parameter.detach() - before


def compute_linear_update(gradient):
    layer = nn.Linear(*reversed(gradient.shape))
    return compute_first_update(layer.weight, layer, gradient.clone())


@pytest.mark.parametrize("causal", [False, True])
def test_token_axis_weights_get_update_of_linear_layer(causal):
    mixer = create_mixer("mlp", 4, causal=causal, max_len=6, groups=2)
    is_stored = torch.ones(6, 6, dtype=torch.bool).tril(0 if causal else 6)
    gradients = torch.randn(2, 6, 6) * is_stored
    expected = torch.stack([compute_linear_update(gradient) for gradient in gradients])[:, is_stored]
    torch.testing.assert_close(compute_first_update(mixer.first.weight, mixer, gradients[:, is_stored]), expected)


class PluginWithMatrices(Mixer):
    def __init__(self):
        super().__init__(dim=4)
        self.stack, self.factor = nn.Parameter(torch.ones(3, 8, 4)), nn.Parameter(torch.ones(4, 2))
        self.convolution, self.table = nn.Conv1d(4, 5, 3), nn.Embedding(7, 4)
        self.gain = nn.Parameter(torch.ones(1, 1, 4))

    def no_weight_decay(self):
        return {"factor"}


@pytest.mark.parametrize(("name", "stack_shape"), [("stack", (3, 8, 4)), ("convolution.weight", (1, 5, 12))])
def test_plugin_matrices_get_update_of_linear_layer(name, stack_shape):
    mixer, gradients = PluginWithMatrices(), torch.randn(stack_shape)
    parameter = mixer.get_parameter(name)
    expected = torch.stack([compute_linear_update(gradient) for gradient in gradients]).view_as(parameter)
    torch.testing.assert_close(compute_first_update(parameter, mixer, gradients.view_as(parameter)), expected)


def test_groups_separate_tables_vectors_and_undecayed_matrices():
    model = nn.ModuleDict({"mixer": PluginWithMatrices(), "stem": nn.Conv1d(4, 4, 3, bias=False)})
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = Muon(model, lr=0.1, weight_decay=0.5).param_groups
    assert [(group["linear"], group["weight_decay"], [names[p] for p in group["params"]]) for group in groups] == [
        (True, 0.5, ["mixer.stack", "mixer.convolution.weight"]),
        (True, 0, ["mixer.factor"]),
        (False, 0, ["mixer.gain", "mixer.convolution.bias", "mixer.table.weight", "stem.weight"]),
    ]
    assert [group["linear"] for group in Muon(model, lr=0.1, linear_only=True).param_groups] == [False]
