"""Finds the models that the arguments of `atem evaluate` name, and gives each a row of the report."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmixers.errors import UsageError
from tokenmixers.experiments.results import Arm, Results, Run, read_results
from tokenmixers.experiments.study.directory import RESULTS, RUNS
from tokenmixers.integrations.vct import VCTConfig, load_model
from tokenmixers.utils.lists import group_by


@dataclass(frozen=True)
class StoredModel:
    path: Path
    arm: Arm
    source: Path  # the study's directory, or the model file if it belongs to no study
    study: Results  # empty without a study
    run: Run  # one of the model's runs in that study


def find_models(paths: Sequence[Path]) -> list[StoredModel]:
    """Return the models of study directories and model files, without duplicates."""
    models = {model.path.resolve(): model for path in paths for model in _find_path_models(Path(path).resolve(), path)}
    return list(models.values())


def assign_distinct_labels(models: Sequence[StoredModel]) -> list[StoredModel]:
    """Add the source to the label of a mixer that has several, so that unrelated models are not averaged as seeds."""
    by_mixer, labeled = group_by(models, lambda model: model.arm["mixer"]), []
    for model in models:
        mixer = model.arm["mixer"]
        if len(sources := {other.source for other in by_mixer[mixer]}) > 1:
            common_parent = os.path.commonpath([source.parent for source in sources])
            mixer += f" ({model.source.relative_to(common_parent).as_posix().removesuffix('.safetensors')})"
        labeled.append(replace(model, arm=model.arm | {"mixer": mixer}))
    return labeled


def _find_path_models(path: Path, argument: Path) -> list[StoredModel]:
    if not path.exists():
        raise UsageError(f"There is no study directory or model file at {argument}.")
    if path.is_dir() or path.name == RESULTS:
        directory = path if path.is_dir() else path.parent
        if not (directory / RESULTS).is_file():
            raise UsageError(
                f"{argument} has no {RESULTS}. Pass the --out directory of `atem compare`, or model files."
            )
        if not (models := _read_study_models(directory)):
            raise UsageError(f"{argument} has no trained model: it is not a study with a finished `atem compare` arm.")
        return models
    # A study stores its models as runs/ARM/model.safetensors.
    directory = path.parent.parent.parent
    is_in_study = path.parent.parent.name == RUNS and (directory / RESULTS).is_file()
    if is_in_study and (models := [model for model in _read_study_models(directory) if model.path == path]):
        return models
    return [StoredModel(path, {"mixer": _format_mixer_label(load_model(path).config), "seed": 0}, path, {}, {})]


def _read_study_models(directory: Path) -> list[StoredModel]:
    results, models = read_results(directory / RESULTS), {}
    for run in results.get("runs", []) if results.get("experiment") == "atem" else ():
        if "model" in run:
            arm = {"mixer": run["mixer"], "seed": run["seed"]}
            if run["context_frames"] != results.get("settings", {}).get("context_frames", 2):
                arm["context_frames"] = run["context_frames"]
            models[run["model"]] = StoredModel(directory / run["model"], arm, directory, results, run)
    return list(models.values())


def _format_mixer_label(config: VCTConfig) -> str:
    stages = ["/".join(dict.fromkeys(mixers)) for mixers in (config.sep, config.joint, config.cur)]
    return stages[0] if len(set(stages)) == 1 else "+".join(stages)
