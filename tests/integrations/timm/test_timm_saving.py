"""The timm entry point, and saved models."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf
from timm_cases import (
    FLAT,
    MODELS,
    create_base_model,
    create_images,
    create_swapped_model,
    find_mixers,
    randomize_zero_parameters,
)

from tokenmixers import UsageError, swap_mixers
from tokenmixers.integrations.timm import plan_swap, swap

TEST_DIRECTORY = Path(__file__).parent
VIT, SWIN = "vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"


def create_from_entry_point(**options):
    return timm.create_model("tokenmixers_swap", **{"base": VIT, "mixer": "finch", "num_classes": 5} | FLAT | options)


def save_model(model, directory):
    save_for_hf(model, directory, safe_serialization=True)
    return directory


def load_model(directory, **options):
    return timm.create_model(f"local-dir:{directory}", pretrained=True, **options).eval()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def edit_record(directory, edit):
    config = json.loads((directory / "config.json").read_text())
    edit(config["model_args"]["tokenmixers"])
    (directory / "config.json").write_text(json.dumps(config))


def test_entry_point_matches_swap_mixers():
    torch.manual_seed(0)
    model = create_from_entry_point(depth=3, mixer="finch,cnn", mixer_head_size=8, swap_depths=[0, 2])
    torch.manual_seed(0)
    expected = swap_mixers(create_base_model(depth=3), ["finch", "cnn"], head_size=8, depths=[0, 2])
    assert_equal(model.state_dict(), expected.state_dict())
    assert model.pretrained_cfg == expected.pretrained_cfg and model.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)


def test_pretrained_base_weights_load_before_swap(tmp_path):
    base_model = create_base_model()
    for model in (
        create_from_entry_point(base=f"local-dir:{save_model(base_model, tmp_path / 'base')}", pretrained=True),
        create_from_entry_point(
            pretrained=True, pretrained_cfg_overlay={"state_dict": base_model.state_dict(), "num_classes": 5}
        ),
    ):
        kept = {key: value for key, value in model.state_dict().items() if ".attn." not in key}
        assert_equal(kept, {key: base_model.state_dict()[key] for key in kept})
        assert_equal(load_model(save_model(model, tmp_path / "swapped")).state_dict(), model.state_dict())


def test_swapped_weights_load_as_checkpoint_but_not_as_base_weights(tmp_path):
    model = create_from_entry_point()
    file = str(save_model(model, tmp_path) / "model.safetensors")
    with pytest.raises(UsageError, match="checkpoint_path="):
        create_from_entry_point(pretrained=True, pretrained_cfg_overlay={"file": file})
    assert_equal(create_from_entry_point(checkpoint_path=file).state_dict(), model.state_dict())


def test_entry_point_accepts_timm_script_arguments(tmp_path):
    """The scripts resolve a model's name and configuration first, and pass every option, set or not."""
    options = {"num_classes": 3, "drop_rate": 0.0, "drop_path_rate": 0.1, "drop_block_rate": None, "global_pool": None}
    resolve = timm.models.resolve_model_input_args
    model = timm.create_model(**resolve("tokenmixers_swap", {"in_chans": 1}, base=VIT, mixer="cnn", **FLAT, **options))
    assert timm.data.resolve_model_data_config(model)["crop_pct"] == 0.9
    assert model(torch.randn(2, 1, 64, 96)).shape == (2, 3)
    loaded = timm.create_model(**resolve(f"local-dir:{save_model(model, tmp_path)}", {}, **options), pretrained=True)
    assert_equal(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base": None}, "needs base= and mixer="),
        ({"mixer": None}, "needs base= and mixer="),
        ({"mixer_heads": 2}, "num_heads"),
        ({"swap_depths": range(1)}, "saves these arguments as JSON"),
    ],
)
def test_entry_point_rejects_invalid_arguments(options, message):
    with pytest.raises(UsageError, match=message):
        create_from_entry_point(**options)


def test_model_modified_after_swaps_reloads(tmp_path):
    model = swap_mixers(
        create_from_entry_point(depth=4, swap_depths=[0, 1]), ["mlp", ("cnn", {"kernel_size": 5})], depths=[1, 2]
    )
    model.set_input_size((48, 32))
    model.reset_classifier(7)
    loaded, x = load_model(save_model(model, tmp_path / "first")), create_images((48, 32))
    assert [site.holds for site in plan_swap(loaded)] == ["finch", "mlp", "cnn", "Attention"]
    assert_equal(loaded(x), model.eval()(x))
    swap_mixers(loaded, "goose", depths=[0, 3])
    assert_equal(load_model(save_model(loaded, tmp_path / "second"))(x), loaded(x))


def test_backbone_swapped_inside_wrapper_reloads(tmp_path):
    backbone, x = create_base_model().eval(), create_images()
    swap_mixers(torch.nn.Sequential(backbone, torch.nn.Softmax(1)), "cnn")
    assert_equal(load_model(save_model(backbone, tmp_path))(x), backbone(x))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (VIT, {"num_classes": 3}),
        (VIT, {"img_size": (96, 128)}),
        (VIT, {"in_chans": 1}),
        (SWIN, {"num_classes": 3, "img_size": (96, 128), "in_chans": 1}),
    ],
)
def test_load_adapts_base_weights_and_preserves_mixers(name, change, tmp_path):
    base_model = randomize_zero_parameters(create_base_model(name, **{"window_size": 2} if name == SWIN else {}))
    expected = load_model(save_model(base_model, tmp_path / "base"), **change).state_dict()
    model = swap_mixers(base_model, "eagle")
    loaded = load_model(save_model(model, tmp_path / "swapped"), **change)
    for key, value in loaded.state_dict().items():
        if not (key.startswith("head") and "num_classes" in change):
            assert_equal(value, model.state_dict()[key] if ".attn." in key else expected[key])
    assert loaded.num_classes == change.get("num_classes", 5) and "state_dict" not in loaded.pretrained_cfg
    assert_equal(load_model(save_model(loaded, tmp_path / "again")).state_dict(), loaded.state_dict())


@pytest.mark.parametrize("name", [VIT, "test_convnext"])
def test_saved_model_loads_as_feature_extractor(name, tmp_path):
    model, x = randomize_zero_parameters(create_swapped_model(name, "eagle")).eval(), create_images()
    extractor = load_model(save_model(model, tmp_path), features_only=True, out_indices=(0,))
    assert [mixer.num_layers for mixer in find_mixers(extractor)] == [len(find_mixers(model))]
    assert_equal(extractor(x)[0], model.forward_intermediates(x, [0], intermediates_only=True)[0])


def test_load_rejects_mixer_overrides(tmp_path):
    save_model(create_from_entry_point(), tmp_path)
    for options in ({"mixer": "cnn"}, {"mixer_head_size": 4}, {"base": SWIN}):
        with pytest.raises(UsageError, match="cannot be overridden"):
            load_model(tmp_path, **options)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda record: record.update(version=3), "upgrade tokenmixers"),
        (lambda record: record.pop("version"), "malformed"),
        (lambda record: record["sites"][0].pop("options"), "malformed"),
        (lambda record: record.update(base="local-dir:elsewhere"), "not an architecture"),
        (lambda record: record["sites"][0].update(path="blocks.9.attn"), "not a site"),
        (lambda record: record["sites"][0].update(mixer="uninstalled"), "Unknown mixer 'uninstalled'"),
    ],
)
def test_load_rejects_malformed_or_newer_record(edit, message, tmp_path):
    edit_record(save_model(create_from_entry_point(), tmp_path), edit)
    with pytest.raises(UsageError, match=message):
        load_model(tmp_path)


def test_load_with_new_head_rejects_missing_mixer_weights(tmp_path):
    file = save_model(create_from_entry_point(), tmp_path) / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items() if "time_decay" not in key}, file)
    with pytest.raises(RuntimeError, match="time_decay"):
        load_model(tmp_path, num_classes=3)


@pytest.mark.parametrize("name", ["vit", "convnext"])
def test_version_1_fixture_reproduces_outputs(name):
    directory = TEST_DIRECTORY / "fixtures" / f"{name}-v1"
    example = load_file(TEST_DIRECTORY / "fixtures" / "examples-v1.safetensors")
    torch.testing.assert_close(load_model(directory)(example["images"]), example[name])


@pytest.mark.skipif(sys.platform != "linux", reason="It forks, and names the loopback interface.")
def test_launched_script_reloads_exactly_and_trains_with_ddp(tmp_path):
    name = "vit_small_patch16_rope_mixed_224"  # The swap orphans its learned frequencies.
    model = timm.create_model(name, num_classes=5, **MODELS[name] | {"depth": 3})
    model = randomize_zero_parameters(
        swap_mixers(swap_mixers(model, "finch", depths=0), ["cnn", "attention"], depths=[1, 2])
    )
    save_file({"x": (x := create_images(batch=4))}, save_model(model, tmp_path) / "images")
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tokenmixers.integrations.timm", TEST_DIRECTORY / "timm_ddp_worker.py", tmp_path]
    subprocess.run(command, env=os.environ | environment, check=True)

    model(x).sin().mean().backward()
    expected = {key: parameter.grad for key, parameter in model.named_parameters() if parameter.requires_grad}
    for rank in (0, 1):
        torch.testing.assert_close(load_file(tmp_path / f"gradients-{rank}"), expected)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # The summation order depends on the thread count.
    with torch.no_grad():
        logits = model.eval()(x)
    torch.set_num_threads(thread_count)
    assert_equal(load_file(tmp_path / "logits")["y"], logits)


def test_reswapping_submodule_updates_parent_record(tmp_path):
    model = copy.deepcopy(swap_mixers(timm.create_model("test_convnext"), "pooling")).eval()
    swap_mixers(model.stages[0], "identity", (24, 8, 8))  # The two have the same weights.
    names = [mixer.name for mixer in find_mixers(load_model(save_model(model, tmp_path)))]
    assert names == [mixer.name for mixer in find_mixers(model)] and names[0] == "identity" and names[-1] == "pooling"


def test_load_checks_prefix_receptive_field_once_per_mixer_config(tmp_path, monkeypatch):
    directory, checked = save_model(swap_mixers(timm.create_model("test_vit"), ["rwkv4", "cnn"]), tmp_path), []
    monkeypatch.setattr(swap, "_check_prefix_receptive_field", lambda mixer, _: checked.append(mixer.name))
    assert len(find_mixers(load_model(directory))) > 2 and checked == ["rwkv4", "cnn"]


def test_record_serializes_numpy_option(tmp_path):
    model = swap_mixers(timm.create_model("test_vit"), "finch", head_size=np.int64(16))
    assert load_model(save_model(model, tmp_path)).blocks[0].attn.mixer.num_heads == 4


def test_plan_finds_orphans_in_inference_mode():
    model = create_base_model("coat_tiny")
    with torch.inference_mode():
        orphans = plan_swap(model, mixer="pooling").orphans
    assert orphans and orphans == plan_swap(model, mixer="pooling").orphans
