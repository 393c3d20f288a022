"""The base class of the experiments on token sequences."""

import inspect
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, TypeVar

import torch
from rich.progress import Progress
from torch import nn

from tokenmixers.experiments.report import Document, Section, create_closing_sections, write_report
from tokenmixers.experiments.results import Arm, Results
from tokenmixers.experiments.runner import Experiment
from tokenmixers.experiments.study import Study
from tokenmixers.experiments.tasks.settings import TaskSettings
from tokenmixers.mixers import MixerFactory, mixer_factory
from tokenmixers.mixers.spec import MixerSpec, parse_mixer_specs

SettingsT = TypeVar("SettingsT", bound=TaskSettings)


class TaskExperiment(Experiment[SettingsT]):
    """Compares causal mixers. A subclass implements `create_model`, `run_arm` and `create_report`."""

    free_options: ClassVar[Sequence[str]] = ("preset",)

    def __init__(self, settings: SettingsT, progress: Progress) -> None:
        super().__init__(settings, progress)
        self.specs = self.list_specs()
        for spec in self.specs:
            spec.mixer_class.require_capability("causal")
        with torch.device("meta"):  # An invalid mixer option must fail before any arm has trained.
            for arm in self.list_validation_arms():
                self.create_model(arm)

    @abstractmethod
    def create_model(self, arm: Arm) -> nn.Module:
        """Create the arm's model, with new weights."""

    @abstractmethod
    def create_report(self, results: Results) -> Document:
        """Return the report without its closing sections. There is at least one run. May add keys to `results`."""

    def list_specs(self) -> list[MixerSpec]:
        """Return every mixer that an arm uses."""
        return parse_mixer_specs(self.settings.mixers)

    def list_validation_arms(self) -> list[Arm]:
        """Return the arms whose models are created in advance, to validate the options."""
        return [arm for arm in self.list_arms() if arm["seed"] == 0]

    def write_report(self, study: Study) -> None:
        report = Document(self.name, [Section("Results", ["No run has finished."])])
        if study.results["runs"]:
            report = self.create_report(study.results)
        sections = [*report.sections, *create_closing_sections(study.results)]
        write_report(study.out, Document(report.title, sections), study.console)


def create_task_mixer_factory(label: str, head_size: int) -> MixerFactory:
    """Return a factory for the spec `label`. The task's defaults never replace a default that a plugin has chosen."""
    spec = MixerSpec.from_text(label)
    constructor = spec.mixer_class.__init__
    defaults = {name: parameter.default for name, parameter in inspect.signature(constructor).parameters.items()}
    task_options: dict[str, object] = {}
    if "rotary" in defaults and constructor.__module__.startswith("tokenmixers."):
        task_options["rotary"] = True  # The tasks depend on token order.
    options = defaults | spec.options
    if "head_size" in options and options["head_size"] is None and options.get("num_heads") is None:
        task_options["head_size"] = head_size
    return mixer_factory(spec.name, **task_options | spec.options)
