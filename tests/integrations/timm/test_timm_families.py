"""Each row of the table of families, in a small timm model."""

import copy
import functools
import math

import numpy._core.multiarray  # noqa: F401  timm's iFormer loader needs this imported under numpy 1.
import pytest
import timm
import torch
import torch.nn.functional as F
from timm.models._hub import save_for_hf
from timm_cases import (
    MODELS,
    create_base_model,
    create_images,
    create_swapped_model,
    find_parameters_without_gradient,
    get_image_size,
    randomize_zero_parameters,
)

from tokenmixers import swap_mixers
from tokenmixers.integrations.timm import families, plan_swap
from tokenmixers.integrations.timm.adapter import find_adapters

pytestmark = pytest.mark.filterwarnings("ignore::tokenmixers.integrations.timm.PartialSwapWarning")


@functools.cache
def get_cnn_model(name):
    """With `cnn` at every site. Tests must not modify its weights."""
    torch.manual_seed(0)
    return randomize_zero_parameters(create_swapped_model(name))


def get_table_row(model, site):
    names = [f"{cls.__module__}.{cls.__qualname__}" for cls in type(model.get_submodule(site.block_path)).__mro__]
    return next(name for name in names if site.family in families._families.get(name, [])), site.family


def find_first_adapter_per_row(model):
    return {get_table_row(model, adapter.site): adapter for adapter in reversed(find_adapters(model).values())}


def compute_loss(output):
    return sum(y.sin().sum() for y in (output if isinstance(output, tuple | list) else [output]) if torch.is_tensor(y))


def test_models_cover_every_family_row():
    covered = {row for name in MODELS for row in find_first_adapter_per_row(get_cnn_model(name))}
    unswappable_blocks = {"timm.models.levit.LevitDownsample", "timm.models.efficientformer_v2.Downsample"}
    rows = {(f"timm.models.{name}", family) for name, family in families._TIMM_ROWS}
    assert {name for name, _ in rows - covered} == unswappable_blocks


@pytest.mark.parametrize("name", MODELS)
def test_gradients_reach_whole_image_and_all_parameters(name):
    model, x = copy.deepcopy(get_cnn_model(name)).train(), create_images(get_image_size(name)).requires_grad_()
    compute_loss(model(x)).backward()
    if orphans := find_parameters_without_gradient(model):
        compute_loss((base_model := create_base_model(name))(x.detach())).backward()
        assert orphans <= find_parameters_without_gradient(base_model)
    assert all(p.grad.isfinite().all() for adapter in find_adapters(model).values() for p in adapter.parameters())
    assert F.max_pool2d(x.grad.abs().amax(1), 16).all()


@pytest.mark.parametrize("name", MODELS)
def test_cnn_receptive_field_matches_grid_neighbors(name):
    model, x, calls, tokens = get_cnn_model(name).eval(), create_images(get_image_size(name)).requires_grad_(), {}, {}
    adapters = find_first_adapter_per_row(model).values()
    hooks = [
        hook
        for adapter in adapters
        for hook in (
            adapter.register_forward_pre_hook(
                lambda m, args, kwargs: calls.update({m: (args, kwargs)}), with_kwargs=True
            ),
            adapter.mixer.register_forward_pre_hook(lambda m, args: tokens.update({m: args[0]})),
        )
    ]
    model(x)
    for hook in hooks:
        hook.remove()
    for adapter in adapters:
        site, ((site_input, *args), kwargs) = adapter.site, calls[adapter]
        rows, columns = infer_expected_grid(site, site_input, x.shape[2:])
        assert_in_raster_order(tokens[adapter.mixer][0, site.num_prefix :].unflatten(0, (rows, columns)), x)

        block, site_input = model.get_submodule(site.block_path), torch.randn(site_input.shape, requires_grad=True)
        y = (getattr(block, site.family.method) if site.family.method else adapter)(site_input, *args, **kwargs)
        (influence,) = torch.autograd.grad(
            compute_loss(to_feature_map(y, site, rows, columns)[rows - 1, 0]), site_input
        )
        expected = [[row, column] for row in (rows - 2, rows - 1) for column in (0, 1)]
        assert to_feature_map(influence, site, rows, columns).any(-1).nonzero().tolist() == expected


def infer_expected_grid(site, site_input, size):
    """From the image's shape, and not from the plan. The windows in these models are square."""
    cells = site_input[0].numel() // site.dim - site.num_prefix
    aspect = 1 if site.is_windowed else size[1] / size[0]
    rows = round(math.sqrt(cells / aspect))
    assert rows * round(rows * aspect) == cells
    return rows, cells // rows


def to_feature_map(x, site, rows, columns):
    """The first sample as (rows, columns, C)."""
    return x[0].movedim(site.layout.index("C") - 1, -1).flatten(0, -2)[site.num_prefix :].unflatten(0, (rows, columns))


def assert_in_raster_order(cells, image):
    """The top right token has its receptive field above and to the right of the bottom left one."""
    centroids = []
    for token in (cells[0, -1], cells[-1, 0]):
        (gradient,) = torch.autograd.grad(token @ torch.randn_like(token), image, retain_graph=True)
        weight = gradient[0].double().square().sum(0)
        centroids.append(
            [(line * torch.arange(len(line))).sum() / line.sum() for line in (weight.sum(1), weight.sum(0))]
        )
    assert centroids[0][0] < centroids[1][0] and centroids[0][1] > centroids[1][1]


@pytest.mark.parametrize("name", ["convmixer", "inception_next_atto", "repvit_m0_9", "botnet", "fastvit_sa12"])
def test_batch_norm_gradient_is_correct_at_batch_size_one(name):
    model, x = get_cnn_model(name).eval(), create_images().requires_grad_()
    (single,), (batched,) = (torch.autograd.grad(compute_loss(model(batch)[:1]), x) for batch in (x[:1], x))
    torch.testing.assert_close(single / batched.norm(), batched / batched.norm())


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_finch_supports_timm_utilities_in_every_family(name):
    model, x = (
        randomize_zero_parameters(swap_mixers(create_swapped_model(name), "finch", (3, *get_image_size(name)))).eval(),
        create_images(get_image_size(name)),
    )
    assert {site.holds for site in plan_swap(model, x.shape[1:]).swapped} == {"finch"}
    expected = model(x)
    torch.testing.assert_close(timm.utils.reparameterize_model(model)(x), expected, atol=1e-3, rtol=1e-3)

    duplicate = copy.deepcopy(model)
    for module in duplicate.modules():
        if hasattr(module, "grad_checkpointing"):
            module.grad_checkpointing = True
    for network in (model, duplicate):
        compute_loss(network(x)).backward()
    torch.testing.assert_close([p.grad for p in duplicate.parameters()], [p.grad for p in model.parameters()])
    with torch.autocast("cpu", torch.bfloat16):
        assert compute_loss(model(x)).isfinite()
    if hasattr(model, "init_weights"):
        model.init_weights()
        for adapter in find_adapters(model).values():
            weight = adapter.mixer.value.weight
            torch.testing.assert_close(weight @ weight.T, torch.eye(len(weight)))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in MODELS.items() if not callable(case)])
def test_saved_model_reloads_as_classifier_and_feature_extractor(name, tmp_path):
    model, x = (
        randomize_zero_parameters(create_swapped_model(name, "eagle")).eval(),
        create_images(get_image_size(name)),
    )
    save_for_hf(
        model, tmp_path, safe_serialization="coat" not in name
    )  # CoaT shares tensors, which safetensors rejects.
    loaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert torch.equal(loaded(x), model(x))
    resized = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, num_classes=3).eval()
    torch.testing.assert_close(resized.forward_features(x), model.forward_features(x), atol=0, rtol=0)
    depth = {"out_indices": (0, 1)} if MODELS[name].get("depth") == 2 else {}
    try:
        create_base_model(name, features_only=True, **depth)(x)
    except RuntimeError:  # Some families have none.
        return
    features = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, features_only=True, **depth).eval()
    assert len(features(x)) == len(features.feature_info.channels())
    expected = [adapter.state_dict() for adapter in find_adapters(model).values()]
    actual = [adapter.state_dict() for adapter in find_adapters(features).values()]
    assert actual
    torch.testing.assert_close(actual, expected[: len(actual)], atol=0, rtol=0)
