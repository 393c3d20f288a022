"""The runner of all experiments: it opens a study, runs the pending arms and writes the report."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar
from urllib.parse import unquote

import torch
from rich.progress import Progress
from torch import Tensor, nn

from tokenmixers.console import create_console
from tokenmixers.experiments.matching import count_parameters
from tokenmixers.experiments.progress import create_progress, open_progress_bar
from tokenmixers.experiments.recipe import Recipe
from tokenmixers.experiments.report_files import REPORT_FILES
from tokenmixers.experiments.results import Arm, Results, Run
from tokenmixers.experiments.settings import ExperimentSettings, StudySettings
from tokenmixers.experiments.study import Study, format_arm_name
from tokenmixers.experiments.training import Accelerator, create_accelerator, train
from tokenmixers.mixers.spec import parse_mixer_specs

SettingsT = TypeVar("SettingsT", bound=ExperimentSettings)
BatchT = TypeVar("BatchT")

# These select arms or are checked by `Study` itself, so they are not among a study's fixed settings.
_FREE_OPTIONS = ("mixers", "seeds", "device", "precision")


@dataclass(frozen=True)
class RunContext:
    """The resources of one arm while it runs.

    Attributes:
        arm: The arm, with at least `mixer` and `seed`.
        directory: The directory for the arm's files. It exists only on the main process's machine.
        study: The open study.
        progress: The progress display.
    """

    arm: Arm
    directory: Path
    study: Study
    progress: Progress

    @property
    def accelerator(self) -> Accelerator:
        """The device, precision and processes of the study."""
        return self.study.accelerator

    @property
    def label(self) -> str:
        """The arm's name in console output, such as `finch:head_size=16-seed0`."""
        return unquote(format_arm_name(self.arm))

    def train_model(
        self,
        model: nn.Module,
        batch_at: Callable[[int], BatchT],
        loss_of: Callable[[nn.Module, BatchT], Tensor],
        recipe: Recipe,
        stage: str = "training",
        on_step: Callable[[int], object] = lambda done_steps: None,
        go_on: Callable[[int], bool] = lambda done_steps: True,
    ) -> Run:
        """Call `train` with a checkpoint and a progress bar. Each training of one arm needs its own `stage`.

        Returns:
            The start of a run, with the keys `parameters`, `train_seconds` and `loss_curve`.
        """
        checkpoint = self.study.checkpoint(self.directory, stage)
        with open_progress_bar(self.progress, self.label, recipe.steps) as update_bar:

            def report_step(done_steps: int) -> None:
                on_step(done_steps)
                update_bar(done_steps)

            result = train(model, batch_at, loss_of, recipe, self.accelerator, checkpoint, report_step, go_on)
        parameter_count = count_parameters(model)
        return {"parameters": parameter_count, "train_seconds": result.seconds, "loss_curve": result.loss_curve}


class Experiment(ABC, Generic[SettingsT]):
    """What `run_experiment` runs. A subclass sets `name` and implements `run_arm` and `write_report`.

    The constructor runs in every process, before the output directory is touched. Extend it to load data, and to
    reject anything that would otherwise fail after hours of training.

    Attributes:
        name: The value of `experiment` in results.json.
        free_options: The experiment's own settings that may change when a study is resumed, such as those that
            only select arms.
        requires_float64: Whether the device `auto` must skip accelerators other than CUDA, as MPS lacks float64.
    """

    name: ClassVar[str]
    free_options: ClassVar[Sequence[str]] = ()
    requires_float64: ClassVar[bool] = False

    def __init__(self, settings: SettingsT, progress: Progress) -> None:
        self.settings, self.progress = settings, progress

    @abstractmethod
    def run_arm(self, arm: Arm, context: RunContext) -> Sequence[Run]:
        """Train and evaluate one arm, in every process, after `torch.manual_seed(arm["seed"])`.

        Returns:
            One or more runs. Only the main process's are recorded, so the others may return an empty list.
        """

    @abstractmethod
    def write_report(self, study: Study) -> None:
        """Write the report of the finished study, in the main process. Keys added to `study.results` are saved."""

    def list_arms(self: "Experiment[Any]") -> list[Arm]:
        """Return one arm for each seed and mixer, ordered by seed so that an interrupted study covers all mixers."""
        labels = [spec.label for spec in parse_mixer_specs(self.settings.mixers)]
        return [{"mixer": label, "seed": seed} for seed in range(self.settings.seeds) for label in labels]

    def list_report_files(self) -> Sequence[str]:
        """Return the relative paths that `write_report` writes, which must not hold a user's files."""
        return REPORT_FILES

    def get_options(self) -> dict[str, object]:
        """Return the value of `settings` in results.json."""
        return self.settings.to_options()

    def get_fixed_settings(self) -> dict[str, object]:
        """Return what must not change when the study is resumed. Extend it with fingerprints of the data."""
        free_options = (*_FREE_OPTIONS, *self.free_options)
        return {name: value for name, value in self.get_options().items() if name not in free_options}

    def prepare_study(self, study: Study) -> None:
        """Do any work that precedes the arms, in every process. `study.pending` may be empty."""

    def run_baselines(self, study: Study) -> None:
        """Measure anything that depends on the runs of all arms, in every process."""

    def finalize_study(self, study: Study) -> None:
        """Do any work that follows the arms, in the main process, while the progress display is still open."""

    def format_runs(self, runs: Sequence[Run]) -> str:
        """Return the text that is printed after the name of a finished arm."""
        return "done"


def run_experiment(experiment_class: type[Experiment[SettingsT]], settings: SettingsT) -> Results:
    """Run or resume an experiment in `settings.out`, and write its report. Every process must call this.

    Returns:
        The contents of results.json.

    Raises:
        UsageError: If the settings are invalid, or the output directory holds an incompatible study.
    """
    settings.validate()
    use_cpu = experiment_class.requires_float64 and settings.device == "auto" and not torch.cuda.is_available()
    precision = settings.precision if isinstance(settings, StudySettings) else "no"
    accelerator = create_accelerator("cpu" if use_cpu else settings.device, precision)
    console = create_console()
    console.quiet = not accelerator.is_main_process
    with create_progress(console) as progress:
        experiment = experiment_class(settings, progress)
        fixed, arms, files = experiment.get_fixed_settings(), experiment.list_arms(), experiment.list_report_files()
        with Study(settings.out, experiment.name, fixed, arms, accelerator, console, files) as study:
            study.results["settings"] = experiment.get_options()
            experiment.prepare_study(study)
            for arm in progress.track(study.pending, description="Arms"):
                with study.arm(arm) as directory:
                    context = RunContext(arm, directory, study, progress)
                    torch.manual_seed(arm["seed"])
                    runs = experiment.run_arm(arm, context)
                    if study.is_main:
                        study.add(arm, runs)
                        console.print(f"{context.label}: {experiment.format_runs(runs)}", soft_wrap=True)
            experiment.run_baselines(study)
            if study.is_main:
                experiment.finalize_study(study)
                progress.stop()
                study.finish()
                experiment.write_report(study)
                study.save()
    return study.results
