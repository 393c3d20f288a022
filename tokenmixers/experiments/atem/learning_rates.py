"""The learning-rate search: every mixer tries the same candidates for the same steps, scored on validation clips."""

import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from rich.progress import Progress

from tokenmixers.experiments.atem.batches import STAGES, CropBatch, CropSampler
from tokenmixers.experiments.atem.clips import Clip
from tokenmixers.experiments.atem.plan import ComparisonPlan
from tokenmixers.experiments.atem.stages import compute_entropy_loss, compute_joint_loss, train_stages
from tokenmixers.experiments.study import Study
from tokenmixers.experiments.training import Accelerator, Diverged, run_on_main_process
from tokenmixers.integrations.vct import VideoModel

RESULTS_KEY = "learning_rate_search"
VALIDATION_BLOCKS = 512
SEARCH_SEED = 0  # The trials reuse this seed's crops and transform.


class LearningRateSearch:
    """Records each trial in results.json as it ends, so an interrupted search resumes. Every process runs it."""

    def __init__(self, plan: ComparisonPlan, sampler: CropSampler, clips: Sequence[Clip], progress: Progress) -> None:
        self._plan, self._sampler, self._progress, settings = plan, sampler, progress, plan.settings
        self._batch_count = -(-VALIDATION_BLOCKS // settings.batch_size)
        self._validation_sampler = CropSampler(
            clips, plan.config, settings.batch_size, self._batch_count, settings.augment, workers=settings.workers
        )

    def run_trials(self, mixer: str, study: Study) -> None:
        """Set `study.results[RESULTS_KEY][mixer]` to the `trials`, and the `learning_rate` with the lowest loss."""
        record = study.results.setdefault(RESULTS_KEY, {}).setdefault(mixer, {"learning_rate": None, "trials": []})
        trials, candidates = record["trials"], self._plan.learning_rates
        for learning_rate in candidates[len(trials) :]:
            label = f"{mixer} at learning rate {learning_rate:g}"
            loss = self._run_trial(mixer, learning_rate, study, label)
            trials.append({"learning_rate": learning_rate, "loss": loss})
            if len(trials) == len(candidates):  # If every trial diverged, `min` selects the lowest candidate.
                best = min(trials, key=lambda trial: math.inf if trial["loss"] is None else trial["loss"])
                record["learning_rate"] = best["learning_rate"]
            study.save()
            study.console.print(f"{label}: {'diverged' if loss is None else f'validation loss {loss:.4f}'}")

    def _run_trial(self, mixer: str, learning_rate: float, study: Study, label: str) -> float | None:
        """Return the validation loss, or None if the training diverged."""
        plan, accelerator = self._plan, study.accelerator
        torch.manual_seed(SEARCH_SEED)
        model = plan.create_model(mixer, plan.config.context_frames)
        recipes = plan.create_recipes(learning_rate, plan.search_steps)
        checkpoints = _get_trial_checkpoints(mixer, learning_rate, study)
        checkpoints["transform"] = get_transform_checkpoint(SEARCH_SEED, study)
        try:
            with closing(self._sampler) as sampler:
                train_stages(model, recipes, sampler, SEARCH_SEED, accelerator, checkpoints, self._progress, label)
        except Diverged:
            return None
        compute_loss = partial(self._compute_validation_loss, model, list(recipes)[-1], accelerator)
        return loss if math.isfinite(loss := run_on_main_process(accelerator, compute_loss)) else None

    @torch.no_grad()
    def _compute_validation_loss(self, model: VideoModel, stage: str, accelerator: Accelerator) -> float:
        """The objective of the last stage, in float32, on the same crops for every trial."""
        compute_loss, losses = compute_joint_loss if stage == "joint" else compute_entropy_loss, []
        model.eval()
        with closing(self._validation_sampler) as sampler:
            for step in range(self._batch_count):
                batch = sampler.get_batch(SEARCH_SEED, STAGES.index(stage), step)
                losses.append(compute_loss(model, CropBatch(*(part.to(accelerator.device) for part in batch))))
        return torch.stack(losses).mean().item()


def get_transform_checkpoint(seed: int, study: Study) -> Path:
    """The transform stage contains no mixer, so all trainings of a seed share it."""
    return study.shared_checkpoint(f"transform-seed{seed}")


def remove_trial_checkpoints(study: Study) -> None:
    """Call it after the arms have run: `Study` discards a directory that has neither a run nor a checkpoint."""
    for mixer, record in study.results.get(RESULTS_KEY, {}).items():
        for trial in record["trials"]:
            for path in _get_trial_checkpoints(mixer, trial["learning_rate"], study).values():
                path.unlink(missing_ok=True)


def _get_trial_checkpoints(mixer: str, learning_rate: float, study: Study) -> dict[str, Path]:
    return {stage: study.shared_checkpoint(f"search-{mixer}-{learning_rate}-{stage}") for stage in STAGES[1:]}
