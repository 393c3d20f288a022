"""`tokenmixers lm`: trains each mixer as a byte-level language model, and scores it on the test text."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from rich.progress import Progress

from tokenmixers.errors import UsageError
from tokenmixers.experiments.matching import match_parameter_counts
from tokenmixers.experiments.progress import open_progress_bar
from tokenmixers.experiments.report import Document
from tokenmixers.experiments.results import Arm, Results, Run
from tokenmixers.experiments.runner import RunContext, run_experiment
from tokenmixers.experiments.study import Study
from tokenmixers.experiments.tasks.experiment import TaskExperiment
from tokenmixers.experiments.tasks.lm.corpus import (
    PASSAGE_LENGTH,
    Corpus,
    count_shared_passages,
    require_disjoint_files,
)
from tokenmixers.experiments.tasks.lm.evaluation import evaluate_model
from tokenmixers.experiments.tasks.lm.model import (
    compute_loss,
    create_language_model,
    parse_hybrid,
    validate_causality,
)
from tokenmixers.experiments.tasks.lm.report import POSITION_PLOT, create_report
from tokenmixers.experiments.tasks.lm.settings import LMSettings
from tokenmixers.experiments.tasks.model import TokenModel
from tokenmixers.experiments.throughput import ThroughputMeter
from tokenmixers.experiments.training import Recipe
from tokenmixers.mixers.spec import MixerSpec, split_specs


def compare_mixers(settings: LMSettings) -> Results:
    """Run or resume the comparison, write its report to `settings.out`, and return the contents of results.json."""
    return run_experiment(LMExperiment, settings)


class LMExperiment(TaskExperiment[LMSettings]):
    name = "lm"

    def __init__(self, settings: LMSettings, progress: Progress) -> None:
        self.labels = ["+".join(spec.label for spec in parse_hybrid(text)) for text in split_specs(settings.mixers)]
        default_width = max(1, round(settings.mlp_ratio * settings.dim))
        self.parameter_target, self.mlp_widths = None, dict.fromkeys(self.labels, default_width)
        if settings.match_parameters:
            self.parameter_target, self.mlp_widths = match_parameter_counts(
                partial(create_language_model, settings), self.labels, default_width, settings.parameter_target
            )
        super().__init__(settings, progress)

        for path in (*settings.train, *settings.test):
            if Path(settings.out).resolve().is_relative_to(Path(path).resolve()):
                raise UsageError(f"--out {settings.out} is inside {path}, so its files would be read as text.")
        with open_progress_bar(progress, "Reading the text", None):
            self.test, self.train = Corpus(settings.test), Corpus(settings.train)
        require_disjoint_files(self.train, self.test)
        if self.train.target_count < settings.length:
            raise UsageError(
                f"The training text has {self.train.byte_count} bytes, fewer than length={settings.length}."
            )

    def list_specs(self) -> list[MixerSpec]:
        return list({spec.label: spec for label in self.labels for spec in parse_hybrid(label)}.values())

    def list_arms(self) -> list[Arm]:
        return [{"mixer": label, "seed": seed} for seed in range(self.settings.seeds) for label in self.labels]

    def list_report_files(self) -> Sequence[str]:
        return (*super().list_report_files(), POSITION_PLOT)

    def get_options(self) -> dict[str, object]:
        return super().get_options() | {"parameter_target": self.parameter_target}

    def get_fixed_settings(self) -> dict[str, object]:
        return super().get_fixed_settings() | {"train": self.train.get_metadata(), "test": self.test.get_metadata()}

    def prepare_study(self, study: Study) -> None:
        torch.manual_seed(0)
        for spec in self.specs if study.pending else ():
            validate_causality(self.settings, spec, study.accelerator)
        if study.is_main and "notes" not in study.results:
            study.results["notes"] = self._create_overlap_notes()
            for note in study.results["notes"]:
                study.console.print(note)

    def create_model(self, arm: Arm) -> TokenModel:
        return create_language_model(self.settings, arm["mixer"], self.mlp_widths[arm["mixer"]])

    def run_arm(self, arm: Arm, context: RunContext) -> list[Run]:
        settings, model, meter = self.settings, self.create_model(arm), ThroughputMeter("tokens")
        recipe = Recipe(settings.steps, settings.learning_rate, settings.optimizer, weight_decay=settings.weight_decay)
        batch_at = partial(self.train.sample_windows, settings.batch_size, settings.length, arm["seed"])
        step_tokens = settings.batch_size * settings.length
        run = context.train_model(
            model, batch_at, compute_loss, recipe, on_step=lambda _: meter.record_step(step_tokens)
        )
        if not context.study.is_main:
            return []
        run |= {"mlp_width": self.mlp_widths[arm["mixer"]], **meter.compute_metrics("train", context.accelerator)}
        return [run | evaluate_model(model, self.test, settings, context)]

    def format_runs(self, runs: Sequence[Run]) -> str:
        return f"{runs[0]['bits_per_byte']:.3f} bits per byte"

    def create_report(self, results: Results) -> Document:
        return create_report(results)

    def _create_overlap_notes(self) -> list[str]:
        shared_count, sample_count = count_shared_passages(self.train, self.test)
        note = (
            f"{shared_count} of {sample_count} sampled test passages of up to {PASSAGE_LENGTH} bytes also occur in the "
            "training text, so the scores may reward memorization."
        )
        return [note] if shared_count else []
