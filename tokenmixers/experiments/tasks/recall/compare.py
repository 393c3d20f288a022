"""`tokenmixers recall`: trains each mixer on each shape, with a learning rate search for every shape."""

import math
from copy import deepcopy
from functools import partial
from typing import NamedTuple

from tokenmixers.experiments.report import Document
from tokenmixers.experiments.results import Arm, Results, Run
from tokenmixers.experiments.runner import RunContext, run_experiment
from tokenmixers.experiments.tasks.experiment import TaskExperiment, create_task_mixer_factory
from tokenmixers.experiments.tasks.recall.data import RecallSplit, iterate_held_out_batches, sample_batch
from tokenmixers.experiments.tasks.recall.model import RecallModel, Score, compute_loss, evaluate_model
from tokenmixers.experiments.tasks.recall.report import create_report
from tokenmixers.experiments.tasks.recall.settings import PRIMER, RecallSettings, RecallShape, RecallStage
from tokenmixers.experiments.training import Diverged, Recipe, run_on_main_process
from tokenmixers.mixers import MixerStack

TEST_TO_VALIDATION_RATIO = 5


class _Trial(NamedTuple):
    model: RecallModel
    validation: Score
    metrics: Run


def compare_mixers(settings: RecallSettings) -> Results:
    """Run or resume the comparison, write its report to `settings.out`, and return the contents of results.json."""
    return run_experiment(RecallExperiment, settings)


class RecallExperiment(TaskExperiment[RecallSettings]):
    name = "recall"

    def create_model(self, arm: Arm, shapes: list[RecallShape] | None = None) -> RecallModel:
        settings = self.settings
        max_len = max(shape.length for shape in [PRIMER, *(shapes or settings.shape_list)])
        factory = create_task_mixer_factory(arm["mixer"], settings.head_size)
        stack = MixerStack(factory, settings.dim, settings.depth, True, max_len, mlp_ratio=settings.mlp_ratio)
        return RecallModel(stack, settings.vocabulary, settings.embedding_std)

    def run_arm(self, arm: Arm, context: RunContext) -> list[Run]:
        return [run for shapes in self.settings.curricula for run in self._run_curriculum(shapes, context)]

    def create_report(self, results: Results) -> Document:
        return create_report(results)

    def _run_curriculum(self, shapes: list[RecallShape], context: RunContext) -> list[Run]:
        """Train one new model on each of `shapes` in turn, and evaluate it after each."""
        settings, runs = self.settings, []
        model, primer = self.create_model(context.arm, shapes), {}
        if settings.primer_steps:
            model, primer["primer"] = self._search_learning_rates(model, settings.primer_stage, context)
        for shape in shapes:
            model, metrics = self._search_learning_rates(model, settings.create_stage(shape), context)
            test = self._evaluate_split(model, shape, RecallSplit.TEST, settings.test_sequences, context)
            runs.append({**shape._asdict(), "accuracy": test.accuracy, "test_loss": test.loss, **metrics})
        runs[0] |= primer
        return runs

    def _search_learning_rates(
        self, initial_model: RecallModel, stage: RecallStage, context: RunContext
    ) -> tuple[RecallModel, Run]:
        """Train a copy of the model at each rate, on the same batches, and keep the best on the validation split."""
        settings, (name, shape, steps, batch_size), seed = self.settings, stage, context.arm["seed"]
        batch_at = partial(sample_batch, batch_size, shape, settings.vocabulary, RecallSplit.TRAINING, seed=seed)
        validation_count = math.ceil(settings.test_sequences / TEST_TO_VALIDATION_RATIO)
        trials: list[_Trial] = []
        outcomes: list[Run] = []
        for rate in settings.rate_list:
            model = deepcopy(initial_model)
            recipe = Recipe(steps, rate, settings.optimizer, weight_decay=settings.weight_decay)
            try:
                metrics = context.train_model(model, batch_at, compute_loss, recipe, f"{name}-rate{rate}")
                validation = self._evaluate_split(model, shape, RecallSplit.VALIDATION, validation_count, context)
            except Diverged as error:
                outcomes.append({"learning_rate": rate, "error": str(error)})
                continue
            outcomes.append({"learning_rate": rate, **validation._asdict()})
            trials.append(_Trial(model, validation, {"learning_rate": rate, **metrics}))
        if not trials:
            raise Diverged(f"Every learning rate failed at {name}. With the lowest: {outcomes[0]['error']}")
        best = max(trials, key=lambda trial: (trial.validation.accuracy, -trial.validation.loss))
        return best.model, best.metrics | {"steps": steps, "batch_size": batch_size, "validation": outcomes}

    def _evaluate_split(
        self, model: RecallModel, shape: RecallShape, split: RecallSplit, count: int, context: RunContext
    ) -> Score:
        """Only the main process evaluates, so that all processes choose the same rate."""
        batches = iterate_held_out_batches(count, shape, self.settings.vocabulary, split)
        score = run_on_main_process(context.accelerator, lambda: evaluate_model(model, batches, context.accelerator))
        if not math.isfinite(score.loss):
            raise Diverged(f"The {split.name.lower()} loss at {shape} is not finite.")
        return score
