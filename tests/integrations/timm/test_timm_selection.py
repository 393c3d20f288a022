"""Choosing sites and mixers, the plan, and registered blocks."""

import copy

import pytest
import timm
import torch
from timm_cases import SIZE, create_base_model, create_images, find_mixers
from torch import nn

from tokenmixers import UsageError, swap_mixers
from tokenmixers.integrations.timm import PartialSwapWarning, families, plan_swap, register_block

SWIN = "swin_tiny_patch4_window7_224"


def list_site_modules(model):
    return [site.holds for site in plan_swap(model)]


def list_swapped_depths(model):
    return [depth for depth, name in enumerate(list_site_modules(model)) if name.islower()]


@pytest.mark.parametrize(
    ("selection", "depths"),
    [
        ({"stages": 0}, [0, 1]),
        ({"stages": [1, -1]}, [2, 4]),
        ({"stages": slice(2, None)}, [3, 4]),
        ({"depths": -1}, [4]),
        ({"depths": range(3)}, [0, 1, 2]),
        ({"depths": slice(None, None, 2)}, [0, 2, 4]),
        ({"names": "layers.0"}, [0, 1]),
        ({"names": ["*.blocks.1.attn", "layers.3"]}, [1, 4]),
        ({"stages": [0, 1], "depths": slice(1, None), "names": "*.blocks.0"}, [2]),
    ],
)
def test_sites_are_selected_by_stage_depth_and_name(selection, depths):
    model = swap_mixers(create_base_model(SWIN), "finch", **selection)
    assert list_swapped_depths(model) == depths
    assert [(mixer.layer_index, mixer.num_layers) for mixer in find_mixers(model)] == [(depth, 5) for depth in depths]
    assert model(create_images()).shape == (2, 5)


def test_name_pattern_matches_whole_path_segments():
    assert list_swapped_depths(swap_mixers(create_base_model(depth=11), "cnn", names="blocks.1")) == [1]


def test_stage_indices_come_from_paths():
    assert {site.stage for site in plan_swap(create_base_model("test_coatnet"))} == {2, 3}
    assert [site.stage for site in plan_swap(create_base_model("levit_128s"))] == [0, 1, 1, 2, 2]
    assert [site.stage for site in plan_swap(create_base_model(SWIN, features_only=True))] == [0, 0, 1, 2, 3]
    assert [site.stage for site in plan_swap(nn.Sequential(nn.Identity(), create_base_model()))] == [0, 0]


@pytest.mark.parametrize(
    ("mixer", "expected"),
    [
        (["rwkv6", "cnn"], ["finch", "cnn", "finch", "cnn"]),
        ("finch, cnn,pooling", ["finch", "cnn", "pooling", "finch"]),
        ([None, "cnn"], ["Attention", "cnn", "Attention", "cnn"]),
        ({"blocks.1": None, "blocks.[0-2]": "cnn"}, ["cnn", "Attention", "cnn", "Attention"]),
        (lambda site: "mlp" if site.depth > 2 else "cnn", ["cnn", "cnn", "cnn", "mlp"]),
        (("cnn", {"kernel_size": 5}), ["cnn"] * 4),
    ],
)
def test_mixer_argument_assigns_mixer_per_site(mixer, expected):
    assert list_site_modules(swap_mixers(create_base_model(depth=4), mixer)) == expected


def test_site_options_override_shared_options():
    mixers = ["finch", "cnn", ("finch", {"num_heads": 4})]
    finch, cnn, other = find_mixers(swap_mixers(create_base_model(depth=3), mixers, num_heads=2, kernel_size=5))
    assert (finch.num_heads, cnn.kernel_size, other.num_heads) == (2, 5, 4)


def test_successive_swaps_share_one_tracker():
    model = swap_mixers(swap_mixers(create_base_model(depth=3), "cnn", depths=[0, 1]), "pooling", depths=[1, 2])
    assert list_site_modules(model) == ["cnn", "pooling", "pooling"]
    model.set_input_size(img_size=(48, 32), patch_size=8)
    model(create_images((48, 32)))
    assert {block.attn.tracker.grid for block in model.blocks} == {(6, 4)}
    assert len(model.patch_embed.proj._forward_hooks) == 1


@pytest.mark.parametrize(
    ("mixer", "options", "message"),
    [
        ("cnn", {"stages": 1}, "have the stages 0"),
        ("cnn", {"depths": 2}, "have the depths 0 to 1"),
        ("cnn", {"depths": -3}, "have the depths 0 to 1"),
        ("cnn", {"depths": "0"}, "must be an integer"),
        ("cnn", {"depths": [True]}, "must be an integer"),
        ("cnn", {"depths": []}, "No site has"),
        ("cnn", {"depths": 0, "names": "blocks.1"}, "No site has"),
        ("cnn", {"names": ["blocks.0", "block.1"]}, "'block.1' matches no site"),
        ("cnn", {"names": 0}, "must be a string"),
        ("cnn", {"input_size": 224}, "channels, height, width"),
        ("cnn", {"dry_run": "no"}, "True or False"),
        ("cnn", {"stage": 0}, "Unknown cnn option 'stage'"),
        (["cnn"] * 3, {}, "3 mixers for 2 sites"),
        ([], {}, "0 mixers"),
        (None, {}, "Pass a mixer's name"),
        ([None], {}, "No site was given a mixer"),
        ({"*": "cnn", "blocks.1": "finch"}, {}, "Put it before them"),
        (["cnn", "fintch"], {}, "Did you mean 'finch'"),
        (["cnn", ("finch", {"kernel_size": 3})], {}, "Unknown finch option"),
        (["cnn", ("finch", {"num_heads": 5})], {}, "At blocks.1.attn: num_heads=5"),
        (["cnn", ("finch", {"num_heads": 5})], {"dry_run": True}, "At blocks.1.attn: num_heads=5"),
        (nn.Identity(), {}, "must be a string"),
    ],
)
def test_invalid_selection_raises_and_leaves_model_unchanged(mixer, options, message):
    model = create_base_model()
    before = [(module, dict(vars(module))) for module in model.modules()]
    with pytest.raises(UsageError, match=message):
        swap_mixers(model, mixer, **options)
    assert [(module, vars(module)) for module in model.modules()] == before


def test_dry_run_prints_plan_without_side_effects(capsys):
    model, x = create_base_model("vit_small_patch16_rope_mixed_224").eval(), create_images()
    expected, random_state = model(x), torch.get_rng_state()
    assert swap_mixers(model, ["finch", "cnn"], dry_run=True) is model
    assert capsys.readouterr().out.splitlines() == [
        "depth  stage  site           holds          width  grid  prefix  plan",
        "0      0      blocks.0.attn  AttentionRope  16     4x6   1       finch + positions",
        "1      0      blocks.1.attn  AttentionRope  16     4x6   1       cnn + positions",
        "2 of 2 sites to swap.",
        "Unused parameters to freeze: rope.freqs.",
    ]
    assert torch.equal(model(x), expected) and torch.equal(torch.get_rng_state(), random_state)
    assert model.rope.freqs.requires_grad and model.pretrained_cfg["architecture"].startswith("vit")


def test_probe_preserves_statistics_modes_and_checkpointing():
    model = create_base_model("test_coatnet")
    model.set_grad_checkpointing(True)
    model.stem.eval()
    before = copy.deepcopy(model)
    plan_swap(model)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    for actual, expected in zip(model.modules(), before.modules(), strict=True):
        assert actual.training == expected.training and vars(actual).keys() == vars(expected).keys()
    assert all(stage.grad_checkpointing for stage in model.stages)


def test_partial_swap_warning_lists_kept_sites():
    model = create_base_model("levit_128s")
    message = r"3 of 5 sites.*stages.1.downsample.attn_downsample \(it changes the"
    with pytest.warns(PartialSwapWarning, match=message) as records:
        swap_mixers(model, "finch")
    assert records.pop(PartialSwapWarning).filename == __file__
    assert list_site_modules(model) == ["finch", "AttentionDownsample", "finch", "AttentionDownsample", "finch"]
    with pytest.raises(UsageError, match="token count from 24 to 6"):
        swap_mixers(model, "cnn", depths=1)


@pytest.mark.filterwarnings("error")
def test_unselected_sites_raise_no_warning():
    assert list_swapped_depths(swap_mixers(create_base_model("levit_128s"), "cnn", names="*.blocks")) == [0, 2, 4]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("hiera_tiny_224", "not in raster order"),
        ("mvitv2_tiny", "pools the tokens"),
        ("vit_base_patch16_xp_224", "share one projection"),
    ],
)
def test_unsupported_family_error_states_reason(name, reason):
    with pytest.raises(UsageError, match=reason):
        swap_mixers(timm.create_model(name, device="meta"), "finch")


class Block(nn.Module):
    def __init__(self, **arguments):
        super().__init__()
        self.spatial, self.arguments = RowShift(), arguments

    def forward(self, x):
        return x + self.spatial(x.movedim(1, 3), **self.arguments).movedim(3, 1)


class RowShift(nn.Module):
    def forward(self, x, **_):
        return x.roll(1, 1)


@pytest.fixture
def model_factory(monkeypatch):
    monkeypatch.setattr(families, "_families", copy.deepcopy(families._families))
    return lambda *blocks: nn.Sequential(nn.Conv2d(3, 8, 16, 16), *blocks)


def test_register_block_applies_to_subclasses(model_factory):
    class DerivedBlock(Block):
        pass

    model = model_factory(Block(), DerivedBlock(bias=torch.ones(1)))
    with pytest.raises(UsageError, match="register_block"):
        swap_mixers(model, "cnn")
    register_block(Block, "spatial", "BHWC", arguments="bias", norm=True)
    assert [(site.dim, site.grid) for site in plan_swap(model, (3, *SIZE))] == [(8, (4, 6))] * 2
    assert swap_mixers(model, "goose")(create_images()).shape == (2, 8, 4, 6)
    assert [mixer.name for mixer in find_mixers(model)] == ["goose"] * 2


@pytest.mark.parametrize(
    ("row", "create_blocks", "message"),
    [
        (("spatial", "BHWC"), lambda: [Block(mask=torch.ones(1))], "passed mask, which mixers do not support"),
        (("spatial", "BHWC"), lambda: [Block()] * 2, "runs 2 times"),
        (("spatial", "BTC"), lambda: [Block()], "not BTC"),
        (("spacial", "BHWC"), lambda: [Block()], "no such attribute"),
    ],
)
def test_swap_rejects_incompatible_registered_site(model_factory, row, create_blocks, message):
    register_block(Block, *row)
    with pytest.raises(UsageError, match=message):
        swap_mixers(model_factory(*create_blocks()), "cnn")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((Block(), "spatial"), {}, "subclass of nn.Module"),
        ((Block, "spatial", "NCHW"), {}, "Choose from: BCHW"),
        ((Block, "spatial"), {"nrom": True}, "Did you mean 'norm'"),
        ((Block, "spatial"), {"norm": "False"}, "True or False"),
        ((timm.models.vision_transformer.Block, "attn"), {}, "already registered"),
    ],
)
def test_register_block_rejects_invalid_arguments(model_factory, arguments, options, message):
    with pytest.raises(UsageError, match=message):
        register_block(*arguments, **options)
