"""`tokenmixers coinflip`: trains each mixer and method on short problems, and evaluates it on long ones too."""

from statistics import fmean

import torch

from tokenmixers.experiments.report import Document
from tokenmixers.experiments.results import Arm, Results, Run
from tokenmixers.experiments.runner import RunContext, run_experiment
from tokenmixers.experiments.tasks.coinflip.methods import Chain, Direct, Reply, Thinking
from tokenmixers.experiments.tasks.coinflip.problems import (
    EXAMPLE_PROBLEM,
    MAX_PROMPT_LENGTH,
    WORDS,
    Problem,
    decode_tokens,
    sample_evaluation_problems,
    sample_training_problems,
)
from tokenmixers.experiments.tasks.coinflip.report import create_report
from tokenmixers.experiments.tasks.coinflip.settings import CoinflipSettings
from tokenmixers.experiments.tasks.experiment import TaskExperiment, create_task_mixer_factory
from tokenmixers.experiments.tasks.model import TokenModel
from tokenmixers.experiments.training import Recipe
from tokenmixers.mixers import MixerStack
from tokenmixers.mixers.layers.heads import count_heads

EVALUATION_BATCH_SIZE = 100


def compare_mixers(settings: CoinflipSettings) -> Results:
    """Run or resume the comparison, write its report to `settings.out`, and return the contents of results.json."""
    return run_experiment(CoinflipExperiment, settings)


class CoinflipExperiment(TaskExperiment[CoinflipSettings]):
    name = "coinflip"
    free_options = ("preset", "methods")

    def list_arms(self) -> list[Arm]:
        return [arm | {"method": method} for arm in super().list_arms() for method in self.settings.method_names]

    def create_model(self, arm: Arm) -> Direct:
        """The backbone is created first, so that with one seed every method starts from the same weights."""
        settings = self.settings
        factory = create_task_mixer_factory(arm["mixer"], settings.head_size)
        stack = MixerStack(factory, settings.dim, settings.depth, True, 2 * MAX_PROMPT_LENGTH)
        backbone = TokenModel(stack, len(WORDS), len(WORDS))
        if arm["method"] == "thinking":
            num_heads = count_heads(settings.dim, None, settings.head_size)
            return Thinking(backbone, settings.chunk_size, settings.layer_in, settings.layer_out, num_heads)
        return Chain(backbone) if arm["method"] == "chain" else Direct(backbone)

    def run_arm(self, arm: Arm, context: RunContext) -> list[Run]:
        settings, method, seed = self.settings, self.create_model(arm), arm["seed"]
        run = context.train_model(
            method,
            lambda step: method.create_batch(sample_training_problems(seed, step, settings.batch_size)),
            lambda model, batch: model(batch),
            Recipe(settings.steps, settings.learning_rate, settings.optimizer, weight_decay=settings.weight_decay),
        )
        if not context.study.is_main:
            return []
        method.eval()
        run["scores"] = []
        with torch.no_grad(), context.accelerator.autocast():
            for count in settings.operation_counts:
                problems = sample_evaluation_problems(settings.split, seed, count, settings.problems)
                run["scores"].append({"operations": count} | evaluate_method(method, problems))
            ((answer, reasoning),) = method.generate_replies([EXAMPLE_PROBLEM.prompt])
        run["example"] = {"answer": None if answer is None else WORDS[answer], "working": decode_tokens(reasoning)}
        return [run]

    def create_report(self, results: Results) -> Document:
        return create_report(results)


def evaluate_method(method: Direct, problems: list[Problem]) -> Run:
    """Return the fractions of `problems` with a correct answer, with correct reasoning too, and with no answer."""
    pairs: list[tuple[Problem, Reply]] = []
    for start in range(0, len(problems), EVALUATION_BATCH_SIZE):
        batch = problems[start : start + EVALUATION_BATCH_SIZE]
        pairs += zip(batch, method.generate_replies([problem.prompt for problem in batch]), strict=True)
    return {
        "accuracy": fmean(reply.answer == problem.answer for problem, reply in pairs),
        "flawless": fmean(reply == (problem.answer, method.get_reasoning(problem)) for problem, reply in pairs),
        "unanswered": fmean(reply.answer is None for _, reply in pairs),
    }
