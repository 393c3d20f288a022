"""`tokenmixers vision`: one backbone, one recipe and one set of images, with only the mixer changing."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from rich.progress import Progress
from torch import Tensor, nn

from tokenmixers.experiments.report import Column, ReportConfig, report_scores
from tokenmixers.experiments.results import Arm, Results, Run
from tokenmixers.experiments.runner import Experiment, RunContext, run_experiment
from tokenmixers.experiments.study import Study
from tokenmixers.experiments.throughput import ThroughputMeter
from tokenmixers.experiments.training import Recipe
from tokenmixers.experiments.vision.backbone import Backbone, save_model
from tokenmixers.experiments.vision.batches import BatchLoader, ImageBatch
from tokenmixers.experiments.vision.data import load_data
from tokenmixers.experiments.vision.measure import evaluate_model
from tokenmixers.experiments.vision.settings import VisionSettings

# The options that select images are covered by the fingerprints, and the optimizer's by the recipe.
FIXED_OPTIONS = ("backbone", "image_size", "augment", "batch_size")
LABEL_SMOOTHING = 0.1
ACCURACY = Column("accuracy", "accuracy %", ".2f")
COLUMNS = (
    Column("parameters", "parameters", ",.0f"),
    Column("train_images_per_second", "trained/s", ",.0f"),
    Column("train_images_per_cpu_second", "trained/CPU s", ",.0f"),
    Column("test_images_per_second", "scored/s", ",.0f"),
    Column("test_images_per_cpu_second", "scored/CPU s", ",.0f"),
)


def compare_mixers(settings: VisionSettings) -> Results:
    """Run or resume the comparison, write its report to `settings.out`, and return the contents of results.json."""
    return run_experiment(VisionExperiment, settings)


class VisionExperiment(Experiment[VisionSettings]):
    name = "vision"

    def __init__(self, settings: VisionSettings, progress: Progress) -> None:
        super().__init__(settings, progress)
        self.backbone = Backbone(settings)
        for mixer in self.backbone.mixers:
            self.backbone.run_smoke_test(mixer)
        self.data = load_data(settings, self.backbone.image_size, progress)
        self.recipe = Recipe(
            settings.steps, settings.learning_rate, settings.optimizer, weight_decay=settings.weight_decay
        )

    def list_arms(self) -> list[Arm]:
        return [{"mixer": mixer, "seed": seed} for seed in range(self.settings.seeds) for mixer in self.backbone.mixers]

    def get_options(self) -> dict[str, object]:
        return super().get_options() | {"image_size": self.backbone.image_size}

    def get_fixed_settings(self) -> dict[str, object]:
        return {name: value for name, value in self.get_options().items() if name in FIXED_OPTIONS} | {
            "backbone_args": self.backbone.arguments,
            "mixer_args": self.backbone.mixer_options,
            "recipe": asdict(self.recipe),
            "train": self.data.train.compute_fingerprint(),
            "test": self.data.test.compute_fingerprint(),
        }

    def prepare_study(self, study: Study) -> None:
        study.results.update(classes=self.data.classes, notes=self._create_notes())
        for note in study.results["notes"]:
            study.console.print(note, soft_wrap=True)

    def run_arm(self, arm: Arm, context: RunContext) -> list[Run]:
        settings, classes = self.settings, self.data.classes
        model = self.backbone.create_model(arm["mixer"], len(classes))
        train_loader, test_loader = (
            BatchLoader(images, classes, settings.batch_size, self.backbone.config)
            for images in (self.data.train, self.data.test)
        )
        meter = ThroughputMeter("images")
        batch_at = partial(train_loader.get_training_batch, arm["seed"], settings.augment)
        run = context.train_model(
            model, batch_at, _compute_loss, self.recipe, on_step=lambda _: meter.record_step(settings.batch_size)
        )
        if not context.study.is_main:
            return []
        run |= evaluate_model(model, test_loader.iterate_batches(), context.accelerator)
        run |= meter.compute_metrics("train", context.accelerator)
        save_model(model.cpu(), context.directory / "model", classes)
        run["parameters"] = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        run["model"] = (context.directory / "model").relative_to(context.study.out).as_posix()
        return [run]

    def format_runs(self, runs: Sequence[Run]) -> str:
        return f"{runs[0]['accuracy']:.2f}% accuracy"

    def write_report(self, study: Study) -> None:
        config = ReportConfig(f"Mixers in {self.backbone.name}", ACCURACY, COLUMNS, higher_is_better=True)
        study.results["summary"] = report_scores(study.out, study.results, config, study.console)

    def _create_notes(self) -> list[str]:
        settings, backbone = self.settings, self.backbone
        epochs = settings.steps * settings.batch_size / len(self.data.train)
        notes = [
            *self.data.notes,
            f"Each run has {settings.steps} steps of {settings.batch_size} images ({epochs:.2f} epochs) at "
            f"{backbone.image_size} x {backbone.image_size}, from scratch, and is scored once, after its last step.",
            "Throughputs are measured on the median step, and include the preparation of its batch.",
        ]
        if arguments := ", ".join(f"{name}={value}" for name, value in backbone.arguments.items()):
            notes.append(f"The backbone has {arguments}.")
        if sites := backbone.describe_unswapped_sites():
            notes.append(f"These stock mixers stay in every arm: {sites}.")
        controls = [spec.label for spec in backbone.specs if not spec.mixer_class.capabilities.mixes_tokens]
        if controls and backbone.reads_class_token:
            notes.append(f"The head reads a class token, so expect chance accuracy from {', '.join(controls)}.")
        return notes


def _compute_loss(model: nn.Module, batch: ImageBatch) -> Tensor:
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels, label_smoothing=LABEL_SMOOTHING)
