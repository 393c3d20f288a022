"""Train, save, load, compress and evaluate, as CompressAI's users do."""

import copy
import json
import os
import subprocess
import sys
import warnings

import pytest
import torch
from compressai_cases import (
    FIXTURES,
    SCALE_TABLE,
    are_weights_equal,
    count_bits,
    create_checkerboard_model,
    create_cheng_attention,
    create_elic,
    load_photograph,
    models,
    perturb_codec,
    run_round_trip,
)
from safetensors.torch import load_file, save_file

from tokenmixers import UsageError
from tokenmixers.integrations.compressai import MixerHyperprior, load_model, restore, save_model, swap_mixers

BUILDERS = {
    "hyperprior": lambda: MixerHyperprior(8, 8, "finch", dim=16, window=4),
    "elic": lambda: swap_mixers(models.Elic2022Official(8, 8, [8]), "finch", context_dim=16),
    "checkerboard": lambda: swap_mixers(create_checkerboard_model(), "mlp", window=4, context_dim=16),
    "cheng": lambda: swap_mixers(create_cheng_attention(), "attention", "attention"),
}


@pytest.fixture(autouse=True)
def _short_scale_table(monkeypatch):
    monkeypatch.setattr(models.base, "get_scale_table", lambda: SCALE_TABLE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def eval_module():
    threads = torch.get_num_threads()
    with torch.backends.cudnn.flags():
        from compressai.utils.eval_model import __main__ as module  # The import sets both.
    torch.set_num_threads(threads)
    return module


def train_model(model, steps):
    """The loss and the auxiliary loss at each step."""
    from compressai.losses import RateDistortionLoss
    from compressai.optimizers import net_aux_optimizer

    x, adam, history = load_photograph(64, 64), {"type": "Adam", "lr": 5e-3}, []
    optimizers = net_aux_optimizer(model, {"net": adam, "aux": adam})
    for _ in range(steps):
        model.zero_grad()
        losses = torch.stack([RateDistortionLoss(0.01)(model(x), x)["loss"], model.aux_loss()])
        losses.sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizers["net"].step()
        optimizers["aux"].step()
        history.append(losses.detach())
    return torch.stack(history).T


@pytest.mark.parametrize("architecture", ["hyperprior", "elic", "cheng"])
def test_train_save_load_and_evaluate(architecture, path, eval_module):
    from PIL import Image

    model = BUILDERS[architecture]()
    loss, aux_loss = train_model(model, 16)
    assert loss[-3:].max() < loss[0] / 2 and aux_loss[-1] < aux_loss[0]
    assert {weight.grad.any().item() for name, weight in model.named_parameters() if ".mixer." in name} == {True}

    save_model(model, path)
    loaded, x = load_model(path), load_photograph(192, 192, "chelsea")
    assert are_weights_equal(dict(model.named_parameters()), dict(loaded.named_parameters()))
    model.eval().update()
    coded, x_hat = run_round_trip(model, loaded, x)
    assert torch.equal(x_hat, model.decompress(coded["strings"], coded["shape"])["x_hat"])

    image_path = path.with_name("cat.png")
    Image.fromarray((255 * x[0]).round().byte().permute(1, 2, 0).numpy()).save(image_path)
    options = {"architecture": architecture, "half": False, "per_image": False}
    measured, estimate = (
        eval_module.eval_model(loaded, path.parent, path.parent, [image_path], entropy_estimation, **options)
        for entropy_estimation in (False, True)
    )
    assert measured["bpp"] == count_bits(coded) / 192**2
    assert measured["psnr-rgb"] == pytest.approx(estimate["psnr-rgb"], abs=0.1)
    # CompressAI's tables are coarser than its estimate, and each string has a fixed overhead.
    overhead_bpp = 0 if architecture == "hyperprior" else 8 * 21 / 192**2
    assert measured["bpp"] - overhead_bpp == pytest.approx(
        estimate["bpp"], abs=0.05 * estimate["bpp"] + 8 * 26 / 192**2
    )


@pytest.mark.parametrize("architecture", ["hyperprior", "checkerboard", "unswapped"])
def test_strings_from_stale_tables_decode_after_saving(architecture, path):
    model = BUILDERS.get(architecture, create_checkerboard_model)()
    model.update()
    model.latent_codec.hyper.entropy_bottleneck.quantiles.data *= 3
    before = copy.deepcopy(model.state_dict())
    with warnings.catch_warnings(record=True, action="always") as caught:
        save_model(model, path)
    assert are_weights_equal(before, model.state_dict())
    assert any("older than its weights" in str(warning.message) for warning in caught) == (architecture == "unswapped")
    with torch.no_grad():
        coded = model.eval().compress(torch.rand(1, 3, 64, 64))
        expected, actual = (
            decoder.decompress(coded["strings"], coded["shape"])["x_hat"] for decoder in (model, load_model(path))
        )
    assert torch.equal(actual, expected)


def test_save_preserves_existing_tables(path):
    model = BUILDERS["checkerboard"]()
    model.update([0.5, 2.0])
    model.latent_codec.hyper.entropy_bottleneck.quantized_cdf[0, 3] += 1
    save_model(model, path)
    assert are_weights_equal(model.state_dict(), load_model(path).state_dict())


@pytest.mark.parametrize(
    "build",
    [
        lambda: swap_mixers(
            swap_mixers(create_elic(), "goose", "g_s", head_size=4), ["cnn", "mlp"], "context", window=2
        ),
        lambda: swap_mixers(models.Elic2022Chandelier(4, 6, [2, 4]), "rwkv6").double(),
        lambda: MixerHyperprior(4, 6, ["cnn", "attention"], dim=8, depth=4, window=None, rotary=False).double(),
        lambda: models.MeanScaleHyperprior(4, 6),
    ],
)
def test_load_restores_sizes_swaps_and_dtype(build, path):
    model = build()
    model.update()
    save_model(model, str(path))
    loaded = load_model(str(path))
    assert repr(loaded) == repr(model) and are_weights_equal(model.state_dict(), loaded.state_dict())
    assert next(loaded.parameters()).dtype == next(model.parameters()).dtype


def test_custom_architecture_loads_with_build(path):
    class CustomModel(models.Cheng2020AnchorCheckerboard):
        pass

    model = swap_mixers(CustomModel(4), "cnn")
    model.update()
    save_model(model, path)
    with pytest.raises(UsageError, match="Pass build="):
        load_model(path)
    with pytest.raises(UsageError, match="do not fit"):
        load_model(path, lambda: CustomModel(6))
    assert are_weights_equal(model.state_dict(), load_model(path, lambda: CustomModel(4)).state_dict())


def test_restore_applies_swaps_from_training_checkpoint(tmp_path):
    path = tmp_path / "checkpoint.pth.tar"
    model, unswapped = swap_mixers(create_checkerboard_model(), "pooling", window=2), create_checkerboard_model()
    unswapped.update()
    torch.save({"state_dict": {f"module.{name}": value for name, value in model.state_dict().items()}}, path)
    restore(unswapped, torch.load(path, weights_only=True)["state_dict"])
    assert are_weights_equal(model.state_dict(), unswapped.state_dict())
    for mixer, window in (("identity", 2), ("pooling", 4)):  # These have the same weight shapes.
        with pytest.raises(UsageError, match=r"weights are for .*pooling"):
            swap_mixers(create_checkerboard_model(), mixer, window=window).load_state_dict(model.state_dict())


def test_hyperprior_is_registered_in_compressai():
    from compressai.registry import MODELS

    state = BUILDERS["hyperprior"]().state_dict()
    assert are_weights_equal(state, MODELS["mixer-hyperprior"].from_state_dict(state).state_dict())
    with pytest.raises(UsageError, match="not the state dict"):
        MixerHyperprior.from_state_dict(create_checkerboard_model().state_dict())


def test_invalid_files_are_rejected(path):
    with pytest.raises(UsageError, match="Cannot load"):
        load_model(path)
    path.write_bytes((FIXTURES / "hyperprior-v1.safetensors").read_bytes()[:-9])
    with pytest.raises(UsageError, match="Cannot load"):
        load_model(path)
    for metadata, reason in ((None, "not written by"), ({"tokenmixers.compressai": '{"version": 2}'}, "upgrade")):
        save_file({"weight": torch.ones(1)}, path, metadata)
        with pytest.raises(UsageError, match=reason):
            load_model(path)
    with pytest.raises(UsageError, match="Cannot write"):
        save_model(create_checkerboard_model(), path / "model.safetensors")


def test_version_1_fixtures_load():
    expected = load_file(FIXTURES / "outputs-v1.safetensors")
    x_hat = load_model(FIXTURES / "elic-v1.safetensors")(load_photograph(64, 64))["x_hat"]
    torch.testing.assert_close(x_hat[..., ::8, ::8], expected["elic.x_hat"], atol=1e-4, rtol=0)
    coded = json.loads((FIXTURES / "strings-v1.json").read_text())
    strings = [[bytes.fromhex(string)] for string in coded["strings"]]
    y_hat = load_model(FIXTURES / "hyperprior-v1.safetensors").decompress(strings, coded["shape"])["y_hat"]
    assert torch.equal(y_hat, expected["hyperprior.y_hat"]) and y_hat.abs().max() > 1


DECODE_SCRIPT = """
import sys, torch
from tokenmixers.integrations.compressai import load_model
for path in sys.argv[1:]:
    coded, model = torch.load(path + ".strings", weights_only=True), load_model(path)
    model.update(force=True)  # In float32, this gives other tables than on the encoder's instruction set.
    model.g_s.register_forward_pre_hook(lambda _, inputs: latents.append(inputs[0]))
    latents = []
    model.decompress(coded["strings"], coded["shape"])
    torch.testing.assert_close(latents[0], coded["y_hat"].to(latents[0]), atol=coded["atol"], rtol=0)
print(torch.backends.cpu.get_cpu_capability())
"""


def test_decoding_is_independent_of_instruction_set_and_thread_count(tmp_path, monkeypatch):
    monkeypatch.undo()  # Both processes use CompressAI's default scale table.
    codecs = {
        tmp_path / "hyperprior": (MixerHyperprior(16, 48, ["finch", "attention", "cnn"], dim=32, window=6), 0),
        tmp_path / "elic": (swap_mixers(models.Elic2022Official(32, 24, [8, 16]), ["finch", "attention"]), 1e-10),
    }
    for path, (model, atol) in codecs.items():
        latents = []
        hook = perturb_codec(model).g_s.register_forward_pre_hook(
            lambda _, inputs, seen=latents: seen.append(inputs[0])
        )
        coded = run_round_trip(model, model, load_photograph(192, 256))[0]
        hook.remove()
        save_model(model, path)
        torch.save(coded | {"y_hat": latents[0], "atol": atol}, f"{path}.strings")
    environment = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}
    environment |= {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    command = [sys.executable, "-c", DECODE_SCRIPT, *codecs]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.strip() == "DEFAULT" and "FutureWarning" not in run.stderr


def test_failed_restore_leaves_model_unchanged():
    other, model = swap_mixers(models.Cheng2020Attention(8), "cnn", "attention"), models.Cheng2020Attention(12)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UsageError, match="do not fit"):
        restore(model, other.state_dict())
    assert are_weights_equal(before, model.state_dict())
