"""Runs the programs in examples/."""

import json
import runpy
from pathlib import Path

import pytest
import timm
import torch
from timm.models import save_for_hf

import tokenmixers.integrations.timm.models  # noqa: F401
from tokenmixers import register_mixer, swap_mixers
from tokenmixers.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def plugin(isolated_registry):
    register_mixer("running_mean")(runpy.run_path(EXAMPLES / "plugin" / "running_mean.py")["RunningMean"])
    return "running_mean"


def test_plugin_in_swin_saves_and_loads(plugin, tmp_path):
    model_arguments = {"embed_dim": 12, "depths": (2, 2), "num_heads": (1, 2), "img_size": 56, "num_classes": 2}
    model = swap_mixers(timm.create_model("swin_tiny_patch4_window7_224", **model_arguments), plugin).eval()
    save_for_hf(model, tmp_path, safe_serialization=True)
    loaded, x = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval(), torch.randn(1, 3, 56, 56)
    assert [block.attn.mixer.name for stage in loaded.layers for block in stage.blocks] == [plugin] * 4
    assert torch.equal(loaded(x), model(x))


def test_plugin_runs_in_atem_compare(plugin, write_video, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tokenmixers.experiments.atem.scoring.report_study", lambda *_, **__: None)
    write_video(tmp_path / "a.mkv", 1)
    write_video(tmp_path / "b.mkv", 2, length=2, size=(16, 16))
    arguments = (
        "--train a.mkv --test b.mkv --steps 2 --batch-size 2 --seeds 1 --dim 16 --no-sweeps --device cpu --out out"
    )
    assert main(["atem", "compare", "--mixers", plugin, "--anchors", "none", *arguments.split()]) == 0
    (run,) = json.loads(Path("out/results.json").read_text())["runs"]
    assert run["mixer"] == plugin and run["bpp"] > 0


def test_finetune_vit_example_reloads_model(tmp_path, capsys):
    model_arguments = {"img_size": 32, "depth": 1}
    base = timm.create_model("test_vit", pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **model_arguments)
    save_for_hf(base, tmp_path / "base", model_args=model_arguments, safe_serialization=True)
    finetune = runpy.run_path(EXAMPLES / "finetune_vit.py")["main"]
    finetune(f"local-dir:{tmp_path / 'base'}", "cnn", steps=1, out=tmp_path / "tuned")
    assert "Its logits are the same: True." in capsys.readouterr().out
    with pytest.raises(SystemExit, match="not empty"):
        finetune(out=tmp_path / "base")
