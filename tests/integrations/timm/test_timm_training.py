"""What the adapter supplies, and swapped models under the training tools of timm and PyTorch."""

import copy
import pickle

import pytest
import timm
import timm.optim
import torch
from timm_cases import (
    SIZE,
    create_base_model,
    create_images,
    create_swapped_model,
    find_mixers,
    find_parameters_without_gradient,
    randomize_zero_parameters,
)
from torch import nn

from tokenmixers import UsageError, register_mixer, swap_mixers
from tokenmixers.integrations.timm import plan_swap
from tokenmixers.integrations.timm.adapter import find_adapters
from tokenmixers.mixers import CNN, Identity

SWIN = "swin_tiny_patch4_window7_224"
ANY_SIZE = {
    "xcit_nano_12_p16_224": {},
    "davit_tiny": {},
    "edgenext_xx_small": {},
    "pvt_v2_b0": {},
    SWIN: {"strict_img_size": False},
    "maxvit": {},
    "test_convnext": {},
}


def list_gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_prefix_receptive_field_is_checked_for_each_hybrid_mixer(isolated_registry):
    @register_mixer("local")
    class PrefixIgnoringCNN(CNN):
        def forward(self, x, **_):
            return super().forward(x)

    for model in (
        create_base_model(),
        create_base_model("convit_tiny"),
    ):  # ConViT's class token joins after the first block.
        with pytest.raises(UsageError, match="class token does not depend"):
            swap_mixers(model, ["finch", "local"])


def test_shifted_window_block_mixes_whole_map_without_wraparound():
    block, x = create_swapped_model(SWIN, "pooling").layers[0].blocks[1], torch.randn(1, 16, 24, 8, requires_grad=True)
    assert any(block.shift_size)
    for cell, rows, columns in [((0, 0), (0, 1), (0, 1)), ((2, 6), (1, 2, 3), (5, 6, 7))]:
        (influence,) = torch.autograd.grad(block(x)[0][cell].square().sum(), x)
        assert influence[0].any(-1).nonzero().tolist() == [[row, column] for row in rows for column in columns]


@pytest.mark.parametrize("name", ANY_SIZE)
def test_checkpointed_step_supports_several_image_sizes(name):
    reference, batches = (
        randomize_zero_parameters(create_swapped_model(name, **ANY_SIZE[name])).eval(),
        [create_images((64, 96)), create_images((96, 64))],
    )
    checkpointed = copy.deepcopy(reference)
    checkpointed.set_grad_checkpointing(True)
    sum(checkpointed(x).sin().sum() for x in batches).backward()
    for x in batches:
        reference(x).sin().sum().backward()
    torch.testing.assert_close(list_gradients(checkpointed), list_gradients(reference))


@pytest.mark.parametrize(
    ("name", "prefixes"),
    [
        ("vit_small_patch16_rope_mixed_224", ("rope.",)),
        ("vit_srelpos_small_patch16_224", ("shared_rel_pos.",)),
        ("beit_base_patch16_224", ("rel_pos_bias.",)),
        ("coat_tiny", ("crpe",)),
        ("gcvit", tuple(f"stages.{stage}.global_block." for stage in range(4))),
    ],
)
def test_shared_parameters_are_frozen_only_when_unused(name, prefixes):
    model = swap_mixers(create_base_model(name), "pooling", (3, *SIZE), depths=0)
    shared = {key for key, _ in model.named_parameters() if key.startswith(prefixes)}
    still_used = {key for key in shared if not key.startswith("crpe1")}
    assert still_used and {key for key in shared if model.get_parameter(key).requires_grad} == still_used
    swap_mixers(model, "pooling", (3, *SIZE))(create_images()).sum().backward()
    assert {key for key, parameter in model.named_parameters() if not parameter.requires_grad} == shared
    assert not find_parameters_without_gradient(model)


def test_plan_finds_orphans_under_no_grad_and_reentrant_checkpointing(monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_USE_REENTRANT_CKPT", True)
    model = create_base_model("gcvit")
    expected = plan_swap(model, (3, *SIZE)).orphans
    model.set_grad_checkpointing(True)
    with torch.no_grad():
        assert expected and plan_swap(model, (3, *SIZE)).orphans == expected


@pytest.mark.parametrize(
    "name", ["vit_srelpos_small_patch16_224", "beit_base_patch16_224", "deepseek_vit_412m", SWIN, "mixer", "convmixer"]
)
def test_adapter_replaces_position_encoding(name):
    model, x = randomize_zero_parameters(create_swapped_model(name, "attention")).eval(), create_images()
    with torch.no_grad():
        for adapter in find_adapters(model).values():
            adapter.mixer.qkv.weight.mul_(4)
        shifted, unshifted = model(x.roll(32, 3)), model(x)
        assert (shifted - unshifted).norm() > 1e-4 * unshifted.norm()
        for adapter in find_adapters(model).values():
            adapter.adds_position = False
        if name != "deepseek_vit_412m":  # Its head merges neighbours.
            assert (model(x.roll(32, 3)) - model(x)).norm() < 1e-5 * unshifted.norm()


@pytest.mark.parametrize("name", ["levit_128s", "tiny_vit_5m_224", "fastvit_sa12", "test_convnext"])
def test_adapter_normalizes_input_when_block_has_no_norm(name):
    model, inputs = create_swapped_model(name, "pooling").eval(), []
    find_mixers(model)[0].register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    next(iter(find_adapters(model).values())).register_forward_pre_hook(lambda _, args: (1e4 * args[0],))
    model(create_images())
    assert 0.5 < inputs[0].std() < 2


@pytest.mark.parametrize(
    ("name", "expected"), [("fastvit_sa12", lambda x: x), ("repvit_m0_9", lambda x: x), ("gmlp", torch.ones_like)]
)
def test_zero_mixer_output_gives_residual_or_unit_gate(name, expected):
    adapter = next(iter(find_adapters(create_swapped_model(name, "pooling")).values()))
    adapter.mixer.output.requires_grad_(False).weight.zero_()
    adapter.mixer.output.bias.zero_()
    x = torch.randn(2, adapter.site.dim, *((24,) if name == "gmlp" else (4, 6)))
    assert torch.equal(adapter(x), expected(x))


@pytest.mark.parametrize(
    "name", ["beit_base_patch16_224", "vit_srelpos_small_patch16_224", "swinv2_cr_tiny_224", "gmlp"]
)
def test_init_weights_preserves_constructor_initialization(name, isolated_registry):
    @register_mixer("constant_bias")
    class ConstantBiasCNN(CNN):
        def __init__(self, dim, causal):
            super().__init__(dim, causal)
            nn.init.constant_(self.reduce.bias, 3.0)

    model = create_swapped_model(name, "constant_bias")
    model.init_weights()
    assert all((mixer.reduce.bias == 3).all() for mixer in find_mixers(model))


def test_fix_init_weight_supports_mixer_without_output_projection(isolated_registry):
    @register_mixer("no_projection")
    class NoProjectionMixer(Identity):
        def __init__(self, dim, causal):
            super().__init__(dim, causal)
            self.output = nn.Identity()

    model = swap_mixers(create_base_model(), ["no_projection", "finch"])
    before = model.blocks[1].attn.mixer.output.weight.clone()
    model.fix_init_weight()
    torch.testing.assert_close(model.blocks[1].attn.mixer.output.weight, before / 2)


def test_meta_model_supports_deferred_initialization():
    model = swap_mixers(create_base_model(device="meta"), "finch").to_empty(device="cpu")
    model.init_weights()
    assert model(create_images()).isfinite().all()


@pytest.mark.parametrize(
    "name",
    ["beit_base_patch16_224", "vit_relpos_base_patch16_rpn_224", SWIN, "swinv2_tiny_window8_256", "swinv2_cr_tiny_224",
     "maxvit", "test_coatnet", "efficientvit_m0"],
)  # fmt: skip
def test_set_input_size_updates_grid(name):
    model, grids = create_swapped_model(name, "pooling").eval(), []
    find_mixers(model)[0].register_forward_pre_hook(
        lambda _, __, kwargs: grids.append(kwargs["grid"]), with_kwargs=True
    )
    model(create_images())
    model.set_input_size((192, 128))
    model(create_images((192, 128)))
    assert grids[1] == (grids[0][0] * 3, grids[0][1] * 4 // 3)


@pytest.mark.parametrize("name", ["nextvit", "fastvit_sa12", "repvit_m0_9", "levit_128s"])
def test_reparameterization_preserves_output(name):
    model, x = randomize_zero_parameters(create_swapped_model(name)).eval(), create_images()
    torch.testing.assert_close(timm.utils.reparameterize_model(model)(x), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "options"), [("vit_tiny_patch16_224", {"layer_decay": 0.9}), ("test_convnext", {})])
def test_timm_optimizer_decays_only_rwkv_projections(name, options):
    model = copy.deepcopy(create_swapped_model(name, ["finch", "goose"]))
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.1, **options)
    decayed = {parameter for group in optimizer.param_groups if group["weight_decay"] for parameter in group["params"]}
    for mixer in find_mixers(model):
        projections = {f"{key}.weight" for key, layer in mixer.named_children() if isinstance(layer, nn.Linear)}
        assert {key for key, parameter in mixer.named_parameters() if parameter in decayed} == projections
    assert getattr(model, "pos_embed", None) not in decayed


def test_no_weight_decay_includes_mixer_names(isolated_registry):
    @register_mixer("no_decay")
    class NoDecayCNN(CNN):
        def no_weight_decay(self):
            return {"taps"}

    names = swap_mixers(create_base_model(), ["cnn", "no_decay"]).no_weight_decay()
    assert {name for name in names if ".mixer." in name} == {"blocks.1.attn.mixer.taps"}


def test_patch_dropout_added_after_swap_raises():
    model = create_swapped_model()
    model.patch_drop = timm.layers.PatchDropout(0.5)
    with pytest.raises(UsageError, match="makes 25 tokens"):
        model(create_images())


@pytest.mark.parametrize("name", ["vit_small_patch16_18x2_224", "eva02_enormous_patch14_clip_224"])
def test_parallel_and_post_norm_blocks_reject_is_causal(name):
    with pytest.raises(UsageError, match="does not support is_causal"):
        create_swapped_model(name)(create_images(), is_causal=True)


@pytest.mark.parametrize("width", [40, 96, 152])
def test_swap_supports_widths_not_divisible_by_64(width):
    model = create_swapped_model(mixer=["attention", "finch", "goose"], depth=3, embed_dim=width)
    assert model(create_images()).isfinite().all()


def test_widening_site_gets_projection():
    model = create_swapped_model("test_coatnet")
    widened = [adapter for adapter in find_adapters(model).values() if adapter.resize is not None]
    assert widened and all(adapter.resize.out_features > adapter.mixer.dim for adapter in widened)
    assert model(create_images()).shape == (2, 5)


@pytest.mark.parametrize("name", [SWIN, "davit_tiny"])
def test_ema_and_pickled_copies_have_independent_mixers(name):
    model, x = create_swapped_model(name).eval(), create_images()
    ema, expected = timm.utils.ModelEmaV3(model, decay=0.5), model(x)
    unpickled = pickle.loads(pickle.dumps(model))
    with torch.no_grad():
        for mixer in find_mixers(model):
            mixer.output.weight.mul_(3)
    assert torch.equal(ema(x), expected) and torch.equal(unpickled(x), expected)
    assert not torch.allclose(model(x), expected)
    ema.update(model)
    torch.testing.assert_close(find_mixers(ema)[0].output.weight, find_mixers(unpickled)[0].output.weight * 2)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", SWIN, "fastvit_sa12", "pvt_v2_b0"])
def test_autocast_output_is_close_to_float32(name):
    model, x = create_swapped_model(name, "finch").eval(), create_images()
    expected = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    y.float().square().sum().backward()
    assert (y - expected).norm() < 0.1 * expected.norm()
    assert all(gradient.isfinite().all() for gradient in list_gradients(model))


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", SWIN, "test_convnext", "pvt_v2_b0"])
def test_forward_intermediates_matches_feature_extractor(name):
    model, x = create_swapped_model(name).eval(), create_images()
    extractor = create_swapped_model(name, features_only=True, out_indices=(0, 1)).eval()
    for target, source in zip(extractor.parameters(), model.parameters(), strict=False):
        target.data.copy_(source)
    maps = model.forward_intermediates(x, [0, 1], stop_early=True, intermediates_only=True)
    expected = [y.movedim(1, 3) for y in maps] if name == SWIN else maps
    torch.testing.assert_close(list(extractor(x)), expected)


class MixedSiteModel(nn.Module):
    """A window method, a convolution, a size argument and a tracked grid, in one graph."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 8, 8)
        self.convnext = timm.models.convnext.ConvNeXtBlock(8, ls_init_value=1.0)
        self.swin = timm.models.swin_transformer.SwinTransformerBlock(8, (8, 12), 2, window_size=4, shift_size=2)
        self.twins, self.vit = timm.models.twins.Block(8, 2, ws=1), timm.models.vision_transformer.Block(8, 2)

    def forward(self, x):
        x = self.swin(self.convnext(self.stem(x)).permute(0, 2, 3, 1))
        return self.vit(self.twins(x.flatten(1, 2), x.shape[1:3]))


def test_compiled_gradients_match_eager():
    torch.compiler.reset()
    model, x = (
        swap_mixers(MixedSiteModel(), ["cnn", "finch", "identity", "attention"], (3, *SIZE)),
        create_images((96, 64)),
    )
    duplicate = copy.deepcopy(model)
    torch.compile(duplicate, fullgraph=True, backend="aot_eager")(x).sin().mean().backward()
    model(x).sin().mean().backward()
    torch.testing.assert_close(list_gradients(duplicate), list_gradients(model))


def test_export_supports_dynamic_shapes():
    model = swap_mixers(MixedSiteModel(), ["identity", "identity", "attention", "cnn"], (3, *SIZE)).eval()
    dynamic_axes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    exported, x = (
        torch.export.export(model, (create_images(),), dynamic_shapes=[dynamic_axes]).module(),
        create_images((96, 64), 3),
    )
    torch.testing.assert_close(exported(x), model(x))
