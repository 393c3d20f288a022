import copy

import pytest
import timm
import torch
from timm.models import MetaFormer, save_for_hf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tokenmixers.integrations.timm.models  # noqa: F401
from tokenmixers import Mixer, UsageError, list_mixers, register_mixer, swap_mixers
from tokenmixers.integrations.conversion.images import cycle_batches
from tokenmixers.integrations.timm import convert_mixers
from tokenmixers.integrations.timm.convert.losses import FeatureLoss, extract_features

FEW_STEPS = {"site_steps": 2, "model_steps": 2, "batch_size": 4}
UNTRAINED = {"site_steps": 0, "model_steps": 0}


def create_small_vit(name="vit_tiny_patch16_224", **arguments):
    """With weights large enough that attention matters to the features."""
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 1}
    model = timm.create_model(name, num_classes=3, **sizes | arguments)
    for name, parameter in model.named_parameters():
        if ".attn." in name:
            nn.init.normal_(parameter, std=0.2)
    return model


def create_images(count=32):
    return torch.randn(count, 3, 1, 1) + 0.5 * torch.randn(count, 3, 16, 16)


@torch.no_grad()
def compute_feature_error(model, original, batch):
    actual, expected = (extract_features(copy.deepcopy(m).eval(), batch) for m in (model, original))
    return ((actual - expected).square().mean() / expected.var(0).mean()).item()


def has_equal_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def test_each_stage_reduces_held_out_feature_error():
    model, train_images, test_images = create_small_vit(), create_images(128), create_images(64)
    untrained_error = compute_feature_error(swap_mixers(copy.deepcopy(model), "finch"), model, test_images)
    errors = []
    for steps in ((20, 0), (0, 20), (20, 20)):
        torch.manual_seed(0)
        converted = convert_mixers(model, "finch", train_images, site_steps=steps[0], model_steps=steps[1])
        errors.append(compute_feature_error(converted, model, test_images))
    assert errors[2] < min(errors[:2]) <= max(errors[:2]) < untrained_error
    assert errors[2] < untrained_error / 4


def test_conversion_changes_only_mixers_and_reloads(tmp_path):
    model, batch = create_small_vit(drop_path_rate=0.5), create_images()
    model.patch_embed.requires_grad_(False)
    model.set_grad_checkpointing()
    before = copy.deepcopy(model.state_dict())
    converted = convert_mixers(model, "pooling", batch, **FEW_STEPS)

    assert has_equal_weights(model.state_dict(), before)
    outside = [{k: v for k, v in state.items() if ".attn." not in k} for state in (before, converted.state_dict())]
    assert has_equal_weights(*outside)
    assert all(module.training for module in (*model.modules(), *converted.modules()))
    assert converted.grad_checkpointing
    assert all(p.requires_grad != name.startswith("patch_embed") for name, p in converted.named_parameters())
    assert all(p.grad is None for p in (*model.parameters(), *converted.parameters()))
    save_for_hf(converted, tmp_path, safe_serialization=True)
    reloaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    assert torch.equal(reloaded.eval()(batch), converted.eval()(batch))


@pytest.mark.parametrize("steps", [UNTRAINED, FEW_STEPS])
def test_attention_conversion_is_exact(steps):
    model, batch = create_small_vit().eval(), create_images()
    torch.testing.assert_close(convert_mixers(model, "attention", batch, **steps)(batch), model(batch))


@pytest.mark.parametrize("qkv_fused", [True, False])
def test_eva_biases_and_unfused_projections_are_copied(qkv_fused):
    model = create_small_vit("eva02_tiny_patch14_224", qkv_fused=qkv_fused, use_rot_pos_emb=False).eval()
    batch = create_images()
    converted = convert_mixers(model, "attention", batch, **UNTRAINED)
    torch.testing.assert_close(converted.forward_features(batch), model.forward_features(batch))


def test_projections_are_copied_by_role_across_two_conversions():
    model = create_small_vit()
    finch = convert_mixers(model, "finch", create_images(), **UNTRAINED)
    pooling = convert_mixers(finch, "pooling", create_images(), **UNTRAINED)
    old, first, second = model.blocks[1].attn, finch.blocks[1].attn.mixer, pooling.blocks[1].attn.mixer
    assert torch.equal(torch.cat([first.receptance.weight, first.key.weight, first.value.weight]), old.qkv.weight)
    assert torch.equal(second.input.weight, old.qkv.weight[32:])
    assert torch.equal(second.output.weight, old.proj.weight)
    assert not second.input.bias.any()


def test_unselected_sites_keep_weights():
    model = swap_mixers(create_small_vit(depth=3), "cnn", depths=0)
    converted = convert_mixers(model, "mlp", create_images(), depths=2, groups=2, **FEW_STEPS)
    assert has_equal_weights(converted.blocks[:2].state_dict(), model.blocks[:2].state_dict())
    assert converted.blocks[2].attn.mixer.first.weight.shape[0] == 2


@pytest.mark.parametrize(
    "create",
    [
        lambda: create_small_vit("eva02_tiny_patch14_224"),
        lambda: create_small_vit("deit_tiny_distilled_patch16_224"),
        lambda: create_small_vit("vit_small_patch14_reg4_dinov2", init_values=1.0),
        lambda: timm.create_model(
            "swin_tiny_patch4_window7_224", img_size=16, window_size=2, embed_dim=8, depths=(2,), num_heads=(1,)
        ),
        lambda: MetaFormer(depths=(1, 1), dims=(8, 8)),
    ],
    ids=["rotary", "distilled", "registers", "windows", "maps"],
)
def test_loss_decreases_for_each_family(create):
    losses = {"sites": [], "model": []}
    convert_mixers(
        create(),
        "cnn",
        create_images(8),
        site_steps=8,
        model_steps=8,
        batch_size=8,
        on_step=lambda stage, step, loss: losses[stage].append(loss),
    )
    assert all(len(curve) == 8 and curve[-1] < curve[0] for curve in losses.values())


@pytest.mark.slow
@pytest.mark.parametrize("mixer", [name for name in list_mixers() if name not in ("attention", "identity")])
def test_feature_error_decreases_for_each_mixer(mixer):
    model, batch = create_small_vit(), create_images()
    before, after = (convert_mixers(model, mixer, batch, site_steps=n, model_steps=n) for n in (0, 15))
    assert compute_feature_error(after, model, batch) < compute_feature_error(before, model, batch)


def test_feature_error_decreases_for_plugin(isolated_registry):
    @register_mixer("mean")
    class Mean(Mixer):
        def __init__(self, dim, causal):
            super().__init__(dim, causal)
            self.layer = nn.Linear(dim, dim, bias=False)

        def mix(self, x, context, state):
            return self.layer(x.mean(1, keepdim=True)).expand_as(x), {}

    model, batch = create_small_vit(), create_images()
    before, after = (convert_mixers(model, "mean", batch, site_steps=n, model_steps=n) for n in (0, 25))
    assert compute_feature_error(after, model, batch) < compute_feature_error(before, model, batch) / 2


def test_conversion_ignores_outer_grad_and_autocast_modes():
    model, batch, states = create_small_vit(), create_images(), []
    for mode in (torch.enable_grad(), torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        torch.manual_seed(0)
        with mode:
            states.append(convert_mixers(model, "pooling", batch, **FEW_STEPS).state_dict())
    assert all(has_equal_weights(states[0], state) for state in states[1:])


@pytest.mark.parametrize(("dtype", "bfloat16"), [(torch.bfloat16, False), (torch.float64, False), (torch.float, True)])
def test_conversion_preserves_dtype(dtype, bfloat16):
    model, batch = create_small_vit().to(dtype), create_images()
    converted = convert_mixers(model, "pooling", batch, bfloat16=bfloat16, site_steps=5, model_steps=5)
    assert {parameter.dtype for parameter in converted.parameters()} == {dtype}
    untrained = convert_mixers(model, "pooling", batch, **UNTRAINED)
    assert compute_feature_error(converted, model, batch.to(dtype)) < compute_feature_error(
        untrained, model, batch.to(dtype)
    )


@pytest.mark.parametrize(
    "wrap_images",
    [
        lambda x: x,
        list,
        lambda x: list(x.split(4)),
        lambda x: TensorDataset(x, torch.zeros(len(x))),
        lambda x: DataLoader(TensorDataset(x, torch.zeros(len(x))), batch_size=5),
    ],
)
def test_each_epoch_yields_every_image_once(wrap_images):
    batches = cycle_batches(wrap_images(torch.arange(6.0).view(6, 1, 1, 1)), 4, torch.device("cpu"), torch.float32)
    values = torch.cat([next(batches) for _ in range(3)]).flatten().tolist()
    assert sorted(values[:6]) == sorted(values[6:]) == list(range(6))


def test_feature_loss_of_mean_is_one():
    sample = torch.randn(500, 4) * torch.tensor([10.0, 1.0, 0.1, 0.0]) + 7
    assert FeatureLoss(sample)(sample.mean(0), sample).item() == pytest.approx(499 / 500, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": torch.zeros(8, 3, 16, 16, dtype=torch.uint8)}, "floating-point"),
        ({"images": torch.zeros(3, 16, 16)}, "shape"),
        ({"images": torch.zeros(0, 3, 16, 16)}, "images is empty"),
        ({"images": torch.ones(8, 3, 16, 16)}, "same features"),
        ({"images": torch.full((8, 3, 16, 16), torch.nan)}, "NaN"),
        ({"images": torch.ones(8, 1, 16, 16)}, r"does not run on images of shape \(1, 16, 16\)"),
        ({"images": torch.ones(8, 3, 20, 20)}, "does not run"),
        ({"images": [torch.ones(3, 16, 16), torch.ones(3, 20, 20)]}, "one size"),
        ({"images": iter([])}, "iterator"),
        ({"images": "photos"}, "got a str"),
        ({"mixer": "fnch"}, "finch"),
        ({"site_step": 3}, "site_step"),
        ({"batch_size": 1}, "batch_size"),
        ({"model_steps": -1}, "model_steps"),
        ({"learning_rate_scale": 0}, "learning_rate_scale"),
        ({"learning_rate_scale": 1e30}, "diverged"),
        ({"dry_run": True}, "dry run"),
        ({"model": nn.Linear(1, 1)}, "timm model"),
    ],
)
def test_failed_conversion_leaves_model_unchanged(change, message):
    model = create_small_vit()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UsageError, match=message):
        convert_mixers(**{"model": model, "mixer": "pooling", "images": create_images(), **FEW_STEPS} | change)
    assert has_equal_weights(model.state_dict(), before)
    assert all(module.training and not module._forward_hooks for module in model.modules())
