"""`tokenmixers groups`: the fewest layers with which each mixer learns the word problem of each group."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from tokenmixers.experiments.report import Document
from tokenmixers.experiments.results import Arm, Results, Run
from tokenmixers.experiments.runner import RunContext, run_experiment
from tokenmixers.experiments.tasks.experiment import TaskExperiment, create_task_mixer_factory
from tokenmixers.experiments.tasks.groups.curriculum import STAGES, ConstantRateRecipe, Curriculum, compute_stage_ends
from tokenmixers.experiments.tasks.groups.model import WordModel
from tokenmixers.experiments.tasks.groups.report import SOLVED_ACCURACY, TEST_WORDS, create_report
from tokenmixers.experiments.tasks.groups.settings import MIN_LENGTH, GroupsSettings
from tokenmixers.experiments.tasks.groups.tables import TABLES
from tokenmixers.experiments.tasks.groups.words import (
    WordBatch,
    WordSplit,
    compute_prefix_accuracy,
    find_longest_prefix,
    sample_words,
)
from tokenmixers.experiments.training import all_gather_object
from tokenmixers.mixers import MixerStack

VALIDATION_WORDS = 256
INITIAL_LENGTH = 2
BETAS = (0.9, 0.99)


def compare_mixers(settings: GroupsSettings) -> Results:
    """Run or resume the comparison, write its report to `settings.out`, and return the contents of results.json."""
    return run_experiment(GroupsExperiment, settings)


class GroupsExperiment(TaskExperiment[GroupsSettings]):
    name = "groups"
    free_options = ("preset", "groups", "max_depth")

    def list_arms(self) -> list[Arm]:
        settings = self.settings
        min_length = settings.max_length if settings.protocol == "curriculum" else MIN_LENGTH
        return [
            {"mixer": spec.label, "seed": seed, "group": group, "depth": depth, "length": length}
            for seed in range(settings.seeds)
            for depth in range(1, settings.max_depth + 1)
            for group in settings.group_names
            for spec in self.specs
            for length in range(min_length, settings.max_length + 1)
        ]

    def list_validation_arms(self) -> list[Arm]:
        return [{"mixer": spec.label, "depth": 1, "length": self.settings.max_length} for spec in self.specs]

    def create_model(self, arm: Arm) -> WordModel:
        settings, length = self.settings, arm["length"]
        factory = create_task_mixer_factory(arm["mixer"], settings.head_size)
        stack = MixerStack(factory, settings.dim, arm["depth"], True, length + 1, channel_mix=settings.channel_mix)
        initial_length = INITIAL_LENGTH if settings.protocol == "curriculum" else length
        return WordModel(stack, settings.code_size, Curriculum(initial_length, length))

    def run_arm(self, arm: Arm, context: RunContext) -> list[Run]:
        if depth := _find_solving_depth(arm, context.study.results["runs"]):
            return [{"solved_by": depth}]
        settings, accelerator = self.settings, context.accelerator
        table, model = TABLES[arm["group"]](), self.create_model(arm)
        curriculum, token_count = model.curriculum, settings.batch_size * (arm["length"] + 1)

        def sample_batch(first_step: int, step: int) -> WordBatch:
            length = int(curriculum.length)
            word_count = token_count // (length + 1)
            return sample_words(table, word_count, length, WordSplit.TRAINING, arm["seed"], first_step + step)

        def validate_model(length: int) -> Tensor:
            words = sample_words(table, VALIDATION_WORDS, length, WordSplit.VALIDATION)
            return all_gather_object(accelerator, compute_prefix_accuracy(model, words, accelerator))[0]

        trainings, stage_steps = [], []
        for index, (stage, last_step) in enumerate(zip(STAGES, compute_stage_ends(settings.steps), strict=True)):
            first_step = int(curriculum.steps_taken)
            if (steps := last_step - first_step) > 0:
                rate, patience = stage.rate * settings.learning_rate, stage.patience * settings.patience
                recipe = ConstantRateRecipe(
                    steps, rate, settings.optimizer, betas=BETAS, weight_decay=settings.weight_decay
                )
                batch_at = partial(sample_batch, first_step)
                go_on = partial(curriculum.should_continue, patience=patience, validate=validate_model)
                trainings.append(
                    context.train_model(model, batch_at, _compute_loss, recipe, f"stage{index}", go_on=go_on)
                )
            stage_steps.append(int(curriculum.steps_taken) - first_step)

        test_words = sample_words(table, TEST_WORDS, arm["length"], WordSplit.TEST)
        accuracy = compute_prefix_accuracy(model, test_words, accelerator)
        run = {
            "solved_length": find_longest_prefix(accuracy, SOLVED_ACCURACY),
            "accuracy": accuracy.tolist(),
            "trained_length": int(curriculum.length),
            "steps": sum(stage_steps),
            "stage_steps": stage_steps,
            "parameters": trainings[0]["parameters"],
            "train_seconds": sum(training["train_seconds"] for training in trainings),
        }
        return [run]

    def create_report(self, results: Results) -> Document:
        return create_report(results)


def _find_solving_depth(arm: Arm, runs: Sequence[Run]) -> int | None:
    """Return the lowest depth that has already solved this arm's length, if any has."""
    matching = [run for run in runs if all(run[key] == arm[key] for key in ("mixer", "seed", "group", "length"))]
    return min((run["depth"] for run in matching if run.get("solved_length") == arm["length"]), default=None)


def _compute_loss(model: nn.Module, batch: WordBatch) -> Tensor:
    words, products = batch
    return nn.functional.cross_entropy(model(words).flatten(0, 1), products.flatten())
