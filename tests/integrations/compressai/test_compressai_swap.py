import copy
import importlib
import sys

import pytest
import torch
from compressai_cases import (
    CHECKERBOARD,
    SCALE_TABLE,
    are_weights_equal,
    create_checkerboard_model,
    create_cheng_attention,
    create_elic,
    load_photograph,
    models,
    perturb_codec,
    perturb_mixers,
    run_round_trip,
)

from tokenmixers import Mixer, UsageError, list_mixers
from tokenmixers.integrations.compressai import plan_swap, swap_mixers
from tokenmixers.integrations.compressai.windows import Windows

ATTENTION = ["g_a.8", "g_a.14", "g_s.0", "g_s.6"]
CONTEXTS = [f"latent_codec.y.latent_codec.y{group}.context_prediction" for group in (0, 1)]


def list_swapped_paths(model):
    return [path.removesuffix(".stack") for path, _ in model.named_modules() if path.endswith(".stack")]


def get_window_options(name):
    return {"window": 3} if name == "mlp" else {}


@pytest.mark.parametrize("name", list_mixers())
def test_swapped_model_round_trips_and_has_no_unused_parameters(name):
    model = models.Elic2022Official(N=8, M=8, groups=[8])
    model, x = perturb_codec(swap_mixers(model, name, context_dim=16, **get_window_options(name))), load_photograph()
    assert {type(part).name for part in model.modules() if isinstance(part, Mixer)} - {""} == {name}
    out = model(x)
    (out["x_hat"].mean() + sum(part.log().sum() for part in out["likelihoods"].values()) + model.aux_loss()).backward()
    assert [path for path, weight in model.named_parameters() if weight.grad is None] == []
    model.update(SCALE_TABLE)
    coded, x_hat = run_round_trip(model, model, x)
    context = model.get_submodule(CONTEXTS[0])
    with torch.no_grad():
        eval_context = context(coded["y_hat"])
    assert torch.equal(context.train()(coded["y_hat"]), eval_context)  # An encoder may have left gradients on.
    assert coded["y_hat"].abs().max() > 1
    assert torch.equal(x_hat, model.g_s(coded["y_hat"]).clamp(0, 1).detach())
    torch.testing.assert_close(x_hat, out["x_hat"].clamp(0, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", list_mixers())
def test_checkerboard_context_reads_only_anchors(name):
    for parity, first_anchor in (("even", 0), ("odd", 1)):
        model = create_checkerboard_model()
        codec = model.latent_codec.y
        codec.anchor_parity, codec.non_anchor_parity = parity, ["odd", "even"][first_anchor]
        perturb_mixers(swap_mixers(model, name, context_dim=16, **get_window_options(name)))
        is_anchor = (torch.arange(4)[:, None] + torch.arange(6)) % 2 == first_anchor
        y, side_params, captured = 3 * torch.randn(1, 8, 4, 6), torch.randn(1, 16, 4, 6), []
        codec.y.register_forward_pre_hook(lambda _, args, captured=captured: captured.append(args[1]))
        # swap_mixers rejects the last, but a user can set it afterwards.
        for codec.forward_method in ("twopass", "twopass_faster", "onepass"):
            for latent in (y, y + 5 * ~is_anchor, y + 5 * is_anchor):
                codec(latent, side_params)
            before, others_changed, anchors_changed = captured[-3:]
            assert torch.equal(before, others_changed)
            assert torch.equal(before[..., is_anchor], anchors_changed[..., is_anchor])
            assert torch.equal(before, anchors_changed) == (name == "identity")


def test_local_mixer_reads_2d_neighbors_within_window():
    x = torch.randn(1, 8, 5, 7)
    changed = x.clone()
    changed[0, 0, 2, 3] += 1
    for window, rows, columns in ((None, slice(1, 4), slice(2, 5)), (3, slice(1, 3), slice(3, 5))):
        block = swap_mixers(create_elic(), "pooling", "g_a.8", window=window).g_a[8]
        expected = torch.zeros(5, 7, dtype=torch.bool)
        expected[rows, columns] = True
        assert torch.equal((block(x) != block(changed)).any(1)[0], expected)


def test_attention_uses_rotary_positions_by_default():
    block, x = swap_mixers(create_elic(), "attention", "g_a.8").g_a[8], torch.randn(1, 8, 3, 4)
    assert not torch.allclose(block(x.flip(3)).flip(3), block(x), atol=1e-4)


@pytest.mark.parametrize("size", [None, 2, 3, 9])
def test_windows_round_trip_preserves_memory_layout(size):
    x, windows = torch.randn(2, 3, 5, 7), Windows(5, 7, size)
    joined = windows.to_feature_map(windows.to_tokens(x))
    assert torch.equal(joined, x) and joined.stride() == x.stride()


@pytest.mark.parametrize(
    ("sites", "expected"),
    [
        (None, ATTENTION + CONTEXTS),
        ("context", CONTEXTS),
        ("g_s", ATTENTION[2:]),
        (["g_a.8", "*.y1.*"], [ATTENTION[0], CONTEXTS[1]]),
    ],
)
def test_sites_are_selected_and_other_weights_are_kept(sites, expected):
    model = create_elic()
    before = copy.deepcopy(model.state_dict())
    assert [site.path for site in plan_swap(model, sites) if not site.kept] == expected
    assert swap_mixers(model, "cnn", sites) is model and list_swapped_paths(model) == expected
    other_weights = {
        name: value for name, value in before.items() if not name.startswith(tuple(f"{p}." for p in expected))
    }
    after = model.state_dict()
    assert are_weights_equal(other_weights, {name: after[name] for name in other_weights})


def test_dry_run_prints_plan_without_side_effects(capsys):
    model = create_elic()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    swap_mixers(model, "finch", "attention", dry_run=True)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines] == [["swap", p] for p in ATTENTION] + [["keep", p] for p in CONTEXTS]
    assert are_weights_equal(before, model.state_dict()) and torch.equal(random_state, torch.get_rng_state())


def test_partial_swap_warns_about_kept_sites():
    with pytest.warns(UserWarning, match="keep context_prediction .* reads its weights"):
        assert len(list_swapped_paths(swap_mixers(create_cheng_attention(), "cnn"))) == 4


def create_onepass_model():
    model = create_elic()
    model.latent_codec.y["y1"].forward_method = "onepass"
    return model


@pytest.mark.parametrize(
    ("build", "arguments", "reason"),
    [
        (create_onepass_model, {}, "y1.context_prediction: forward_method='onepass'.*leak"),
        (lambda: models.JointAutoregressiveHierarchicalPriors(6, 6), {}, "reads its weights"),
        (create_cheng_attention, {"sites": "context"}, "reads its weights"),
        (lambda: models.ScaleHyperprior(4, 4), {}, "no AttentionBlock"),
        (create_checkerboard_model, {"mixer": "mlp"}, "maximum sequence length.*window="),
        (create_checkerboard_model, {"mixer": ["cnn", "mlp"], "max_len": 4096}, "maximum sequence length.*window="),
        (create_checkerboard_model, {"mixer": "flinch"}, "Did you mean 'finch'"),
        (create_checkerboard_model, {"sites": "contxt"}, "Did you mean 'context'"),
        (create_checkerboard_model, {"sites": []}, "Unknown site"),
        (create_checkerboard_model, {"causal": True}, "sets causal"),
        (create_checkerboard_model, {"window": 0}, "window must be"),
        (create_checkerboard_model, {"headsize": 4}, "Did you mean 'head_size'"),
        (create_checkerboard_model, {"head_size": torch.tensor(4)}, "JSON-serializable"),
        (create_elic, {"dropout": 0.1}, "y0.context_prediction with dropout"),
        (create_elic, {"head_size": 8}, "does not divide dim=12"),
    ],
)
def test_rejected_swap_leaves_model_unchanged(build, arguments, reason):
    model = build()
    before = list(model.modules())
    with pytest.raises(UsageError, match=reason):
        swap_mixers(model, **{"mixer": "finch"} | arguments)
    assert list(model.modules()) == before


def test_device_dtype_and_mode_are_copied():
    model = create_elic().to("meta", torch.float64)
    model.g_a.eval()
    swap_mixers(model, "finch")
    assert {(weight.device.type, weight.dtype) for weight in model.parameters()} == {("meta", torch.float64)}
    assert not any(part.training for part in model.g_a.modules()) and all(part.training for part in model.g_s.modules())


def test_second_swap_preserves_shared_block():
    model = create_elic()
    model.g_s[6] = model.g_a[8]
    swap_mixers(swap_mixers(model, "cnn"), ["pooling", "attention"])
    assert model.g_s[6] is model.g_a[8] and list_swapped_paths(model) == ATTENTION[:3] + CONTEXTS
    assert [block.mixer.name for block in model.get_submodule(CONTEXTS[0]).stack.blocks] == ["pooling", "attention"]


def test_context_model_has_gradients_under_autocast():
    model = swap_mixers(create_checkerboard_model(), "cnn")
    with torch.autocast("cpu", torch.bfloat16):
        out = model.latent_codec.y(torch.randn(1, 8, 4, 4), torch.randn(1, 16, 4, 4))
    out["likelihoods"]["y"].log().sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in model.get_submodule(CHECKERBOARD).parameters())


def test_import_without_compressai_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "compressai.models", None)
    monkeypatch.delitem(sys.modules, "tokenmixers.integrations.compressai")
    with pytest.raises(ImportError, match=r'Python 3\.12 or older.*pip install "tokenmixers\[compressai\]"') as caught:
        importlib.import_module("tokenmixers.integrations.compressai")
    assert isinstance(caught.value, UsageError) and caught.value.name == "compressai.models"
