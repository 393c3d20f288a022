"""Padding masks, and NaFlex models. The oracle is the same model on each image alone, without a mask."""

import copy
import pickle

import pytest
import timm
import torch
from timm.models._hub import save_for_hf
from timm.models.naflexvit import batch_patchify, create_attention_mask
from timm_cases import create_base_model, randomize_zero_parameters

from tokenmixers import UsageError, convert_mixers, swap_mixers
from tokenmixers.integrations.conversion.projections import copy_projections, find_projections
from tokenmixers.integrations.timm import plan_swap

PATCH, LENGTH = 4, 14
GRIDS = [(3, 4), (4, 3), (2, 2), (3, 4), (1, 5)]
VARIANTS = {"learned positions": {}, "rotary": {"rope_type": "axial", "pos_embed": "none", "reg_tokens": 0}}


def create_naflex(**options):
    sizes = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": PATCH, "num_classes": 3, "init_values": None}
    config = {"input_size": (options.get("in_chans", 3), 16, 16)}
    return timm.create_model("naflexvit_base_patch16_gap", pretrained_cfg_overlay=config, **sizes | options)


def create_swapped_naflex(mixer, options=None, **selectors):
    return randomize_zero_parameters(swap_mixers(create_naflex(**options or {}), mixer, **selectors)).double()


def create_padded_batch(grids=GRIDS):
    """Images of different sizes, and their patches as one batch, in which the padding is random."""
    images = [torch.randn(1, 3, PATCH * height, PATCH * width, dtype=torch.float64) for height, width in grids]
    patches = torch.randn(len(grids), LENGTH, 3 * PATCH**2, dtype=torch.float64)
    coordinates = torch.zeros(len(grids), LENGTH, 2, dtype=torch.long)
    for index, (image, (height, width)) in enumerate(zip(images, grids, strict=True)):
        patches[index, : height * width] = batch_patchify(image, (PATCH, PATCH))[0][0]
        coordinates[index, : height * width] = torch.cartesian_prod(torch.arange(height), torch.arange(width))
    is_valid = torch.arange(LENGTH) < torch.tensor(grids).prod(1, keepdim=True)
    return images, {"patches": patches, "patch_coord": coordinates, "patch_valid": is_valid}


def compute_gradients(model, logits):
    return torch.autograd.grad(logits.square().sum(), list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("mixer", ["cnn", "finch", "attention:rotary=True", "mlp", "gru", [None, "pooling"]])
def test_padded_batch_gives_each_image_its_own_logits_and_gradients(mixer, variant):
    model, (images, batch) = create_swapped_naflex(mixer, VARIANTS[variant]), create_padded_batch()
    actual, expected = model(batch), torch.cat([model(image) for image in images])
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(
        compute_gradients(model, actual), compute_gradients(model, expected), rtol=1e-5, atol=1e-5
    )


def test_mixer_gets_grid_of_image():
    model, calls = create_swapped_naflex("cnn"), []
    model.blocks[0].attn.mixer.register_forward_pre_hook(lambda _, __, kwargs: calls.append(kwargs), with_kwargs=True)
    model(torch.randn(1, 3, 2 * PATCH, 5 * PATCH, dtype=torch.float64))
    assert calls == [{"mask": None, "grid": (2, 5), "num_prefix": 4}]


@pytest.mark.parametrize("mixer", ["cnn", "gru"])
def test_patches_are_placed_by_their_coordinates(mixer):
    model, (_, batch) = create_swapped_naflex(mixer, {"pos_embed": "none"}), create_padded_batch()
    order = torch.randperm(LENGTH)
    torch.testing.assert_close(model({key: value[:, order] for key, value in batch.items()}), model(batch))
    del batch["patch_valid"]
    with pytest.raises(UsageError, match="two valid patches one position"):
        model(batch)


def test_recomputed_blocks_keep_grids_of_their_own_batch():
    model = create_swapped_naflex("cnn")
    batches = [create_padded_batch(grids)[1] for grids in ([(3, 4), (2, 2)], [(4, 3), (1, 4)])]
    expected = compute_gradients(model, torch.cat([model(batch) for batch in batches]))
    model.set_grad_checkpointing()
    torch.testing.assert_close(compute_gradients(model, torch.cat([model(batch) for batch in batches])), expected)


def test_naflex_model_survives_second_swap_copying_and_saving(tmp_path):
    model = swap_mixers(create_swapped_naflex("cnn", depths=0), "pooling:kernel_size=5", depths=1).float()
    batch = create_padded_batch()[1]
    batch["patches"] = batch["patches"].float()
    expected = model(batch)
    save_for_hf(model, tmp_path, safe_serialization=True)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    torch.nn.init.zeros_(model.embeds.proj.weight)
    for other in (*copies, timm.create_model(f"local-dir:{tmp_path}", pretrained=True)):
        assert torch.equal(other(batch), expected)


def test_naflex_plan_and_conversion():
    assert [site.grid for site in plan_swap(create_naflex(in_chans=1))] == [(4, 4), (4, 4)]
    assert not plan_swap(create_naflex(rope_type="axial"))[0].needs_position
    model, images = create_naflex().eval(), torch.randn(4, 3, 16, 16)
    converted = convert_mixers(model, "attention:num_heads=2", images, site_steps=1, model_steps=1, batch_size=2)
    torch.testing.assert_close(converted(images), model(images))


@pytest.mark.parametrize("form", ["keys", "pairs", "bool"])
def test_vit_passes_padding_mask_to_mixers(form):
    model = create_base_model().eval()
    swapped, images = swap_mixers(copy.deepcopy(model), "attention:num_heads=2"), torch.randn(2, 3, 64, 96)
    for block, swapped_block in zip(model.blocks, swapped.blocks, strict=True):
        copy_projections(find_projections(block.attn), swapped_block.attn.mixer)
    is_valid = torch.rand(2, 24) > 0.5
    mask = create_attention_mask(is_valid, 1, symmetric=form == "pairs", q_len=1)
    mask = mask == 0 if form == "bool" else mask
    torch.testing.assert_close(swapped(images, attn_mask=mask), model(images, attn_mask=mask))
    assert not torch.allclose(swapped(images, attn_mask=mask), swapped(images), atol=1e-4)


@pytest.mark.parametrize(
    "mask",
    [
        torch.ones(25, 25, dtype=torch.bool).tril(),
        ~torch.eye(25, dtype=torch.bool),
        torch.block_diag(torch.ones(5, 5), torch.ones(20, 20)).bool(),
        (torch.arange(25) < 20)[:, None].expand(25, 25),  # It masks only queries.
        torch.arange(25) < torch.tensor([20, 25]).view(1, 2, 1, 1),  # It differs between heads.
        torch.linspace(-1, 0, 25),
        (torch.arange(25) < 20).float(),
        torch.full((25,), torch.nan),
        torch.ones(25, dtype=torch.long),
        torch.ones(2, 25, dtype=torch.bool),
    ],
)
def test_mask_that_is_not_padding_is_rejected(mask):
    with pytest.raises(UsageError, match="attn_mask"):
        swap_mixers(create_base_model(), "identity")(torch.randn(2, 3, 64, 96), attn_mask=mask)


def test_naflex_rejects_causal_mask():
    model, (_, batch) = create_swapped_naflex("cnn"), create_padded_batch()
    with pytest.raises(UsageError, match="attn_mask"):
        model(batch | {"attn_mask": torch.ones(LENGTH + 4, LENGTH + 4, dtype=torch.bool).tril()})
