from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from tokenmixers.errors import UsageError
from tokenmixers.experiments.results import read_results
from tokenmixers.experiments.runner import Experiment, run_experiment
from tokenmixers.experiments.settings import StudySettings
from tokenmixers.mixers.spec import MixerSpec, parse_options


@dataclass(frozen=True, kw_only=True)
class ToySettings(StudySettings):
    mixers: str = "rwkv6:head_size=8"
    seeds: int = 2
    data: Path | None = Path("private")
    width: int = 1
    comment: str = ""


class ToyExperiment(Experiment[ToySettings]):
    name = "toy"
    free_options = ("comment",)

    def run_arm(self, arm, context):
        return [{"torch_seed": torch.initial_seed(), "device": context.accelerator.device.type}]

    def write_report(self, study):
        study.results["summary"] = len(study.results["runs"])


def test_run_experiment_seeds_each_arm_and_saves_results_without_paths(tmp_path):
    results = run_experiment(ToyExperiment, ToySettings(out=tmp_path, device="cpu"))
    assert results == read_results(tmp_path / "results.json")
    assert results["runs"] == [
        {"mixer": "finch:head_size=8", "seed": seed, "torch_seed": seed, "device": "cpu"} for seed in range(2)
    ]
    assert (results["complete"], results["summary"]) == (True, 2)
    assert results["fixed"] == {"steps": 1000, "batch_size": 64, "width": 1}
    assert not {"out", "data"} & results["settings"].keys()


def test_resume_accepts_free_options_and_rejects_fixed_ones(tmp_path):
    settings = ToySettings(out=tmp_path)
    run_experiment(ToyExperiment, settings)
    assert run_experiment(ToyExperiment, replace(settings, seeds=3, comment="new"))["summary"] == 3
    with pytest.raises(UsageError, match="width was 1 and is now 2"):
        run_experiment(ToyExperiment, replace(settings, seeds=3, width=2))


def test_requires_float64_selects_cpu_over_mps(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("mps"))
    monkeypatch.setattr(ToyExperiment, "requires_float64", True)
    assert run_experiment(ToyExperiment, ToySettings(out=tmp_path))["runs"][0]["device"] == "cpu"


def test_mixer_spec_label_is_canonical_and_round_trips():
    spec = MixerSpec.from_text(" attention : head_size=8 : bias=false")
    assert spec.label == "attention:bias=False:head_size=8"
    assert MixerSpec.from_text(spec.label) == spec


@pytest.mark.parametrize("assignments", [["depth"], ["1=2"], ["depth=1", "depth=2"]])
def test_parse_options_rejects_malformed_assignments(assignments):
    with pytest.raises(UsageError, match="--flag takes NAME=VALUE"):
        parse_options("--flag", assignments)
