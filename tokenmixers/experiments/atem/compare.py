"""`tokenmixers atem compare`: trains and scores one video model per mixer, with the same recipe and clips."""

from contextlib import closing, suppress
from dataclasses import asdict, replace

import torch
from rich.progress import Progress

from tokenmixers.errors import translate_import_error
from tokenmixers.experiments.atem.scoring import ScoringExperiment, fingerprint_clips
from tokenmixers.experiments.atem.settings import CompareSettings
from tokenmixers.experiments.progress import open_progress_bar
from tokenmixers.experiments.results import Arm, Results, Run
from tokenmixers.experiments.runner import RunContext, run_experiment
from tokenmixers.experiments.study import Study
from tokenmixers.experiments.training import Accelerator, Diverged, get_shard_indices, run_on_main_process
from tokenmixers.integrations.vct import save_model

with translate_import_error(__name__, "experiments"):
    from tokenmixers.experiments.atem import evaluation, method_notes, synthetic
    from tokenmixers.experiments.atem.batches import CropSampler
    from tokenmixers.experiments.atem.clips import Clip, convert_clip
    from tokenmixers.experiments.atem.crops import CROP_FRAMES
    from tokenmixers.experiments.atem.data import load_video_sets
    from tokenmixers.experiments.atem.learning_rates import (
        RESULTS_KEY,
        LearningRateSearch,
        get_transform_checkpoint,
        remove_trial_checkpoints,
    )
    from tokenmixers.experiments.atem.plan import ComparisonPlan
    from tokenmixers.experiments.atem.stages import train_stages
    from tokenmixers.experiments.atem.training_overlap import describe_training_clips


def compare(settings: CompareSettings) -> Results:
    """Run or resume the comparison, write its report to `settings.out`, and return the contents of results.json."""
    return run_experiment(AtemExperiment, settings)


class AtemExperiment(ScoringExperiment[CompareSettings]):
    """Each arm trains a model, saves it, and scores the saved file on the test clips at each quantizer step."""

    free_options = (*ScoringExperiment.free_options, "ablate", "workers")

    def __init__(self, settings: CompareSettings, progress: Progress) -> None:
        super().__init__(settings, progress)
        self.plan = ComparisonPlan(settings)
        self.train_clips, test_clips, self.validation_clips = self._load_clips()
        self.set_test_clips(test_clips)

    def list_arms(self) -> list[Arm]:
        variants: list[Arm] = [{"mixer": mixer} for mixer in self.plan.mixers]
        frame_counts = range(self.settings.context_frames)
        variants += [{"mixer": mixer, "context_frames": count} for mixer in self.plan.ablated for count in frame_counts]
        return [variant | {"seed": seed} for seed in range(self.settings.seeds) for variant in variants]

    def get_options(self) -> dict[str, object]:
        return super().get_options() | self.plan.resolve_options()

    def get_fixed_settings(self) -> dict[str, object]:
        return super().get_fixed_settings() | {
            "train": fingerprint_clips(self.train_clips),
            "validation": fingerprint_clips(self.validation_clips),
            "transform_weights": self.plan.transform_hash,
        }

    def prepare_study(self, study: Study) -> None:
        super().prepare_study(study)
        settings, plan, accelerator = self.settings, self.plan, study.accelerator
        self._record_method(study)
        shard_indices = get_shard_indices(settings.batch_size, accelerator.process_index, accelerator.num_processes)
        steps = max(recipe.steps for recipe in plan.recipes.values())
        self.sampler = CropSampler(
            self.train_clips, plan.config, settings.batch_size, steps, settings.augment, shard_indices, settings.workers
        )
        pending_mixers = dict.fromkeys(arm["mixer"] for arm in study.pending)
        for mixer in pending_mixers:
            self._run_smoke_test(mixer, accelerator)
        if plan.is_searching:
            search = LearningRateSearch(plan, self.sampler, self.validation_clips, self.progress)
            for mixer in pending_mixers:
                search.run_trials(mixer, study)
            study.results["notes"].append(method_notes.format_search_note(plan, self.validation_clips))

    def run_arm(self, arm: Arm, context: RunContext) -> list[Run]:
        plan, study, label, mixer, seed = self.plan, context.study, context.label, arm["mixer"], arm["seed"]
        model = plan.create_model(mixer, arm.get("context_frames", self.settings.context_frames))
        rate = study.results[RESULTS_KEY][mixer]["learning_rate"] if plan.is_searching else plan.learning_rates[0]
        recipes = plan.create_recipes(rate, self.settings.steps)
        checkpoints = {stage: study.checkpoint(context.directory, stage) for stage in ("entropy", "joint")}
        checkpoints["transform"] = get_transform_checkpoint(seed, study)
        with closing(self.sampler) as sampler:
            # Loaded first, so that `train_seconds` of a seed's first arm does not include the wait.
            with open_progress_bar(self.progress, "Sampling training crops", None):
                sampler.load_pool(seed, 0)
            stages = train_stages(model, recipes, sampler, seed, study.accelerator, checkpoints, self.progress, label)

        path = context.directory / evaluation.MODEL_FILE
        run_on_main_process(study.accelerator, lambda: save_model(model.eval(), path))
        runs, config = self.score_model(path, context), model.config
        median_run = runs[config.quant_steps.index(config.resolve_quant_step(None))]
        median_run["training_loss"] = {stage: result.loss_curve for stage, result in stages.items()}
        if self.settings.sweeps and study.is_main and "context_frames" not in arm:
            with open_progress_bar(self.progress, f"{label}: sweeps", None):
                clips = synthetic.create_sweep_clips(config.patch, config.color)
                median_run["sweeps"] = evaluation.run_sweeps(model, clips)
        shared = {
            "model": path.relative_to(study.out).as_posix(),
            "learning_rate": rate,
            "train_seconds": sum(result.seconds for result in stages.values()),
        }
        return [shared | run for run in runs]

    def finalize_study(self, study: Study) -> None:
        super().finalize_study(study)
        remove_trial_checkpoints(study)

    def _load_clips(self) -> tuple[list[Clip], list[Clip], list[Clip]]:
        """Return the training, test and validation clips. There are validation clips only for a search."""
        settings, config = self.settings, self.plan.config
        if settings.train is None or settings.test is None:
            arguments = settings.synthetic_kinds, config.patch, config.color
            validation_clips = synthetic.create_validation_clips(*arguments) if self.plan.is_searching else []
            return (
                synthetic.create_training_clips(*arguments),
                synthetic.create_test_clips(*arguments),
                validation_clips,
            )
        conditions = settings.test_conditions
        return load_video_sets(
            settings.train,
            settings.test,
            settings.validation,
            self.progress,
            test_frames=conditions.frame_count,
            test_side=settings.test_side,
            min_frames=CROP_FRAMES,
            color=config.color,
            rgb_conversion=conditions.rgb_conversion,
        )

    def _record_method(self, study: Study) -> None:
        plan, is_synthetic = self.plan, self.settings.train is None
        train, test = (method_notes.format_clips(clips, is_synthetic) for clips in (self.train_clips, self.test_clips))
        study.console.print(data_note := f"Trained on {train}; tested on {test}.")
        recipes = {stage: asdict(recipe) for stage, recipe in plan.recipes.items()}
        for stage in recipes.keys() - {"transform"} if plan.is_searching else ():
            recipes[stage]["learning_rate"] = None  # Each run records its own.
        study.results.update(
            recipes=recipes,
            conditioning=method_notes.CONDITIONING_NOTES[plan.config.conditioning],
            notes=[data_note, *method_notes.format_training_notes(plan)],
            token_side=plan.config.patch,
        )
        sets = {"train": self.train_clips} | ({"validation": self.validation_clips} if plan.is_searching else {})
        study.results.update(dict.fromkeys(sets, "synthetic") if is_synthetic else describe_training_clips(**sets))
        if is_synthetic and self.settings.synthetic_kinds == ["pan"]:
            study.results["introduction"] = method_notes.PAN_INTRODUCTION

    def _run_smoke_test(self, mixer: str, accelerator: Accelerator) -> None:
        """Train for two steps and code a small clip, so that a mixer that cannot decode fails before any arm runs.

        This also excludes kernel compilation from the reported times.
        """
        config, label, batch_size = self.plan.config, f"Checking {mixer}", self.settings.batch_size
        size, generator = (config.block_pixels, 2 * config.block_pixels), torch.Generator().manual_seed(0)
        noise = torch.randint(96, 160, (CROP_FRAMES, *size, 3), dtype=torch.uint8, generator=generator)
        clip = convert_clip(Clip("noise", CROP_FRAMES, *size, lambda: iter(noise)), config.color)
        # A high learning rate moves the zero-initialized output weights, which would mask a causality violation.
        recipes = {"entropy": replace(self.plan.recipes["entropy"], steps=2, learning_rate=0.02, optimizer="adamw")}
        shard_indices = get_shard_indices(batch_size, accelerator.process_index, accelerator.num_processes)
        sampler = CropSampler([clip], config, batch_size, steps=2, augment=False, shard_indices=shard_indices)
        torch.manual_seed(0)
        model = self.plan.create_model(mixer, config.context_frames)
        with suppress(Diverged):  # Divergence is recorded by the arm.
            train_stages(model, recipes, sampler, 0, accelerator, {}, self.progress, label)
            run_on_main_process(accelerator, lambda: evaluation.check_model(model, clip, label))
