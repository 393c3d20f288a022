"""Swaps in the ViT and MetaFormer families: gradients, grid tracking and error handling."""

import copy
import pickle
import threading
from itertools import cycle, product

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.models.metaformer import Attention, LayerNorm2dNoBias, LayerNormNoBias, MetaFormer, SepConv
from timm_cases import SIZE, create_images, find_mixers

from tokenmixers import UsageError, create_mixer, list_mixers, register_mixer, swap_mixers
from tokenmixers.integrations.timm import plan_swap
from tokenmixers.mixers import CNN

FLAT = {"img_size": SIZE, "embed_dim": 48, "depth": 2, "num_heads": 2}
STAGED = {"depths": [1, 1, 1, 1], "dims": [8, 16, 32, 64]}
CAFORMER_NORMS = [LayerNorm2dNoBias] * 2 + [LayerNormNoBias] * 2
MODELS = {
    "vit": ("vit_tiny_patch16_224", FLAT),
    "vit post-norm": ("vit_base_patch16_rpn_224", FLAT),
    "vit with registers": ("vit_small_patch14_reg4_dinov2", FLAT | {"patch_size": 16, "init_values": 1.0}),
    "deit": ("deit_tiny_distilled_patch16_224", FLAT),
    "eva": ("eva02_tiny_patch14_224", FLAT | {"patch_size": 16, "global_pool": "token"}),
    "eva post-norm": ("eva02_enormous_patch14_clip_224", FLAT | {"patch_size": 16}),
    "eva with learned rope": ("vit_small_patch16_rope_mixed_224", FLAT | {"init_values": 1.0}),
    "poolformer": (None, STAGED),
    "caformer": (
        None,
        STAGED | {"token_mixers": [SepConv, SepConv, Attention, Attention], "norm_layers": CAFORMER_NORMS},
    ),
}


def create_model(family="vit", **options):
    name, sizes = MODELS[family]
    options = {"num_classes": 5} | sizes | options
    return timm.create_model(name, **options) if name else MetaFormer(**options)  # Named MetaFormers fix their sizes.


@pytest.mark.parametrize(
    ("family", "name"),
    dict.fromkeys([*product(["vit"], list_mixers()), *product(MODELS, ["finch"]), *zip(cycle(MODELS), list_mixers())]),
)
def test_gradients_reach_every_patch_and_trainable_parameter(family, name):
    model, x = create_model(family), create_images().requires_grad_()
    assert swap_mixers(model, name) is model
    assert [(mixer.name, mixer.causal) for mixer in find_mixers(model)] == [(name, False)] * len(plan_swap(model))
    F.cross_entropy(model(x), torch.tensor([1, 3])).backward()
    assert [key for key, p in model.named_parameters() if p.requires_grad and p.grad is None] == []
    assert name == "identity" or F.max_pool2d(x.grad.abs().amax(1), 16).all()


@pytest.mark.parametrize("name", sorted(set(list_mixers()) - {"identity"}))
def test_class_token_depends_on_all_patches_of_large_image(name):
    size = (32, 24) if name in ("attention", "mlp") else (96, 64)  # These two take quadratic time.
    model, x = (
        swap_mixers(create_model(depth=1, patch_size=1, img_size=size), name),
        create_images(size, 1).requires_grad_(),
    )
    model(x)[0, 0].backward()
    influence = x.grad.norm(dim=1)
    assert influence.min() > 1e-3 * influence.mean()  # A plain scan's state would have decayed over this length.


@pytest.mark.parametrize("size", [(64, 96), (96, 64), (48, 160)])
def test_cnn_receptive_field_follows_image_size(size):
    model, x = swap_mixers(create_model(depth=1, dynamic_img_size=True), "cnn"), create_images(size, 1)
    changed = x.clone()
    changed[:, :, 16:32, :16] += 1
    differs = (model.forward_features(changed) != model.forward_features(x)).any(-1)[0, 1:].view(-1, size[1] // 16)
    assert differs.nonzero().tolist() == [[row, column] for row in range(3) for column in range(2)]


def test_metaformer_mixers_receive_stage_grids():
    model, grids = swap_mixers(create_model("caformer"), "pooling"), []
    for mixer in find_mixers(model):
        mixer.register_forward_pre_hook(lambda _, __, kwargs: grids.append(kwargs["grid"]), with_kwargs=True)
    model(create_images())
    assert grids == [(16, 24), (8, 12), (4, 6), (2, 3)]


def test_map_layout_preserves_row_and_column_order():
    adapter, x = (
        swap_mixers(create_model("poolformer"), "pooling").stages[0].blocks[0].token_mixer,
        torch.randn(2, 8, 5, 7),
    )
    pooled = F.avg_pool2d(adapter.mixer.input(x.movedim(1, 3)).movedim(3, 1), 3, 1, 1, count_include_pad=False)
    torch.testing.assert_close(adapter(x), adapter.mixer.output(pooled.movedim(1, 3)).movedim(3, 1))


def test_attention_with_copied_weights_preserves_output():
    original, x = create_model("deit").eval(), create_images()
    model = swap_mixers(copy.deepcopy(original), "attention", num_heads=2)
    model.load_state_dict(
        {key.replace(".attn.", ".attn.mixer."): value for key, value in original.state_dict().items()}
    )
    torch.testing.assert_close(model(x), original(x))


def test_plan_reports_shapes_and_swap_sets_layer_indices():
    model = create_model("deit")
    assert [(site.path, site.dim, site.grid, site.num_prefix) for site in plan_swap(model)] == [
        ("blocks.0.attn", 48, (4, 6), 2),
        ("blocks.1.attn", 48, (4, 6), 2),
    ]
    assert [(m.layer_index, m.num_layers) for m in find_mixers(swap_mixers(model, "goose"))] == [(0, 2), (1, 2)]


@pytest.mark.parametrize("family", ["vit", "eva", "caformer"])
def test_checkpointing_restores_grid_of_each_forward_pass(family):
    plain = swap_mixers(create_model(family, **({} if family == "caformer" else {"dynamic_img_size": True})), "cnn")
    checkpointed, batches = (
        copy.deepcopy(plain),
        [create_images((64, 96)), create_images((96, 64)), create_images((32, 32))],
    )
    checkpointed.set_grad_checkpointing(True)
    for model in (plain, checkpointed):
        sum(model(x).sin().sum() for x in batches).backward()
    torch.testing.assert_close([p.grad for p in checkpointed.parameters()], [p.grad for p in plain.parameters()])


def test_reentrant_checkpointing_rejects_second_image_size(monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_USE_REENTRANT_CKPT", True)
    model = swap_mixers(create_model(dynamic_img_size=True), "cnn")
    model.set_grad_checkpointing(True)
    model(create_images((96, 64))).sum().backward()
    with pytest.raises(UsageError, match="non-reentrant"):
        (model(create_images((64, 96))) + model(create_images((96, 64)))).sum().backward()


def test_compiled_blocks_reject_two_sizes_under_checkpointing():
    torch.compiler.reset()
    model = swap_mixers(create_model(depth=1, dynamic_img_size=True), "attention", rotary=True)
    model.blocks[0].compile(backend="aot_eager", dynamic=False)
    (model(create_images((64, 96))) + model(create_images((96, 64)))).sum().backward()
    model.set_grad_checkpointing(True)
    model(create_images((64, 96))).sum().backward()
    with pytest.raises(UsageError, match="individually compiled"):
        (model(create_images((64, 96))) + model(create_images((96, 64)))).sum().backward()


def test_tracker_follows_new_convolution_and_rejects_new_embedding():
    model = swap_mixers(create_model(dynamic_img_size=True), "cnn")
    model.patch_embed.proj = torch.nn.Conv2d(1, 48, 16, 16)
    model(torch.randn(1, 1, 96, 64))
    assert model.blocks[0].attn.tracker.grid == (6, 4)
    model.patch_embed = create_model(dynamic_img_size=True).patch_embed
    with pytest.raises(UsageError, match="replaced after the swap"):
        model(create_images())


def test_grid_is_thread_local():
    model, x = swap_mixers(create_model(dynamic_img_size=True), "cnn"), create_images((64, 96))
    expected, other = model(x), threading.Thread(target=model.patch_embed, args=(create_images((96, 64)),))
    model.blocks[0].register_forward_hook(lambda *_: other.start() or other.join())
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copied_model_has_independent_grid_and_weights(copy_model):
    model, x = swap_mixers(create_model(dynamic_img_size=True), "finch"), create_images((96, 64))
    expected = model(x)
    model(create_images((64, 96)))
    duplicate = copy_model(model)
    assert torch.equal(duplicate(x), expected)
    duplicate.init_weights()
    assert torch.equal(model(x), expected)


def test_tracker_follows_new_patch_size():
    model = swap_mixers(create_model(), "cnn")
    model.set_input_size(img_size=(48, 32), patch_size=8)
    model(create_images((48, 32)))
    assert model.blocks[0].attn.tracker.grid == (6, 4)


@pytest.mark.parametrize("family", ["vit", "eva"])
def test_init_weights_preserves_mixer_initialization(family):
    model = swap_mixers(create_model(family), "finch")
    model.init_weights()
    mixer = find_mixers(model)[0]
    torch.testing.assert_close(mixer.value.weight @ mixer.value.weight.T, torch.eye(48))
    torch.testing.assert_close(mixer.ln_x.weight, create_mixer("finch", 48, num_layers=2).ln_x.weight)


def test_rope_only_model_gets_position_encoding():
    model, x = swap_mixers(create_model("eva with learned rope"), "attention").eval(), create_images()
    assert not torch.allclose(model.forward_features(x.roll(16, 3))[:, 0], model.forward_features(x)[:, 0], atol=1e-4)
    assert not any(site.needs_position for site in plan_swap(create_model("eva")))


def test_swap_preserves_dtype_mode_dropout_and_other_weights():
    model = create_model(proj_drop_rate=0.25, in_chans=1).double().eval()
    kept = {key: value.clone() for key, value in model.state_dict().items() if ".attn." not in key}
    swap_mixers(swap_mixers(model, "cnn"), "finch")
    assert {p.dtype for p in model.parameters()} == {torch.float64}
    assert not any(module.training for module in model.modules())
    assert model.blocks[0].attn.proj_drop.p == 0.25
    assert all(torch.equal(model.state_dict()[key], value) for key, value in kept.items())


def test_swap_supports_meta_device_and_feature_extractors():
    with torch.device("meta"):
        model = create_model()
    assert all(p.is_meta for p in swap_mixers(model, "goose").parameters())
    assert swap_mixers(create_model(features_only=True, out_indices=(1,)), "finch")(create_images())[0].shape == (
        2,
        48,
        4,
        6,
    )
    model = timm.models.FeatureListNet(create_model("caformer"), out_indices=(2,), flatten_sequential=True)
    assert swap_mixers(model, "pooling")(create_images())[0].shape == (2, 32, 4, 6)


def test_compile_and_export_match_eager():
    torch.compiler.reset()
    model = swap_mixers(create_model(depth=1, dynamic_img_size=True), "finch").eval()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for x in (create_images((96, 64)), create_images((64, 96))):
        torch.testing.assert_close(compiled(x), model(x))
    x = create_images((96, 64))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_training_reduces_loss():
    model, x, labels = swap_mixers(create_model(), "finch"), create_images(batch=10), torch.arange(10) % 5
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-3), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(x), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("create", "name", "options", "message"),
    [
        (lambda: timm.create_model("test_resnet"), "finch", {}, "none of the supported blocks"),
        (lambda: timm.create_model("mobilevit_xxs"), "finch", {}, "strided sample"),
        (lambda: create_model(patch_drop_rate=0.5), "finch", {}, "patch_drop_rate=0"),
        (create_model, "fintch", {}, "Did you mean 'finch'"),
        (create_model, "finch", {"heads": 2}, "num_heads"),
        (create_model, "finch", {"causal": True}, "causal=False"),
        (create_model, "finch", {"input_size": (3, 32, 32)}, "input_size="),
        (create_model, "mlp", {"max_len": 5}, "max_len=25"),
        (create_model, "local", {}, "class token does not depend"),
        (lambda: create_model("caformer"), "finch", {"num_heads": 16}, "does not divide dim=8"),
    ],
)
def test_rejected_swap_leaves_model_unchanged(create, name, options, message, isolated_registry):
    @register_mixer("local")
    class PrefixIgnoringCNN(CNN):
        def forward(self, x, **_):
            return super().forward(x)

    model = create()
    before = list(model.modules())
    with pytest.raises(UsageError, match=message):
        swap_mixers(model, name, **options)
    assert list(model.modules()) == before
    assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in before)


@pytest.mark.parametrize("arguments", [{"attn_mask": torch.ones(25, 25, dtype=torch.bool).tril()}, {"is_causal": True}])
def test_forward_rejects_attention_masks(arguments):
    with pytest.raises(UsageError, match="does not support"):
        swap_mixers(create_model(), "finch")(create_images(), **arguments)
