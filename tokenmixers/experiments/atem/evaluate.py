"""`tokenmixers atem evaluate`: scores stored models on any clips and rates, without training."""

from collections.abc import Sequence

from rich.progress import Progress

from tokenmixers.errors import UsageError, create_unknown_name_error, translate_import_error
from tokenmixers.experiments.atem.scoring import ScoringExperiment
from tokenmixers.experiments.atem.scoring_settings import EvaluateSettings
from tokenmixers.experiments.results import Arm, Results, Run
from tokenmixers.experiments.runner import RunContext, run_experiment
from tokenmixers.experiments.study import Study, format_arm_name
from tokenmixers.integrations.vct import VCTConfig, load_model
from tokenmixers.mixers.spec import split_specs
from tokenmixers.utils.lists import format_truncated_list

with translate_import_error(__name__, "experiments"):
    from tokenmixers.experiments.atem.data import load_test_clips
    from tokenmixers.experiments.atem.model_scoring import hash_model
    from tokenmixers.experiments.atem.stored_models import StoredModel, assign_distinct_labels, find_models
    from tokenmixers.experiments.atem.training_overlap import find_training_overlap

_TRAINING_KEYS = ("train_seconds", "learning_rate")  # copied from the study's runs


def evaluate(settings: EvaluateSettings) -> Results:
    """Run or resume the evaluation, write its report to `settings.out`, and return the contents of results.json."""
    return run_experiment(EvaluationExperiment, settings)


class EvaluationExperiment(ScoringExperiment[EvaluateSettings]):
    """Each arm scores one stored model."""

    free_options = (*ScoringExperiment.free_options, "allow_training_clips")

    def __init__(self, settings: EvaluateSettings, progress: Progress) -> None:
        super().__init__(settings, progress)
        models = assign_distinct_labels(_select_models(find_models(settings.models), settings))
        self.models = {format_arm_name(model.arm): model for model in models}
        self.studies = {model.source: model.study for model in models if model.study}
        if settings.out.resolve() in self.studies:
            raise UsageError(f"--out {settings.out} is the study that is being evaluated. Choose another directory.")
        configs = {model.arm["mixer"]: load_model(model.path).config for model in models}
        self.steps = _resolve_steps(configs, settings.quant_step)
        if len(colors := {config.color: label for label, config in configs.items()}) > 1:
            found = " and ".join(f"{label} codes {color}" for color, label in colors.items())
            raise UsageError(f"{found}. Their PSNRs are not comparable: evaluate them separately.")
        self.hashes = {name: _hash_stored_model(model) for name, model in self.models.items()}
        (color,), conditions = colors, settings.test_conditions
        limits = conditions.frame_count, settings.test_side
        self.set_test_clips(load_test_clips(settings.test, progress, *limits, color, conditions.rgb_conversion))
        self.warnings = self._check_training_overlap() + self._format_diverged_arms()

    def list_arms(self) -> list[Arm]:
        return sorted((model.arm for model in self.models.values()), key=lambda arm: arm["seed"])

    def get_options(self) -> dict[str, object]:
        return super().get_options() | {"quant_step": self.steps, "color": self.color}

    def prepare_study(self, study: Study) -> None:
        # Models may be added on resumption, so their hashes are not among the fixed settings.
        for name in self.models.keys() - set(map(format_arm_name, study.pending)):
            if study.results["model_hashes"][name] != self.hashes[name]:
                path = self.models[name].path
                raise UsageError(f"{path} differs from the model that {study.out} scored. Choose another directory.")
        super().prepare_study(study)
        for warning in self.warnings:
            study.console.print(f"warning: {warning}", soft_wrap=True)
        names = format_truncated_list((clip.name for clip in self.test_clips), 5)
        notes = [
            f"Scored {len(self.models)} stored model(s) on {names} ({sum(c.length for c in self.test_clips)} frames)."
        ]
        for directory, results in self.studies.items():
            if results.get("notes"):
                notes.append(f"The notes of the study {directory.name}: {' '.join(results['notes'])}")
        searches = {
            model.arm["mixer"]: search
            for model in self.models.values()
            if (search := model.study.get("learning_rate_search", {}).get(model.run.get("mixer")))
        }
        study.results.update(
            learning_rate_search=searches, model_hashes=self.hashes, notes=notes, warnings=self.warnings
        )

    def run_arm(self, arm: Arm, context: RunContext) -> list[Run]:
        model = self.models[format_arm_name(arm)]
        training = {key: model.run[key] for key in _TRAINING_KEYS if key in model.run}
        return [run | training for run in self.score_model(model.path, context, self.steps)]

    def _check_training_overlap(self) -> list[str]:
        """Return warnings. Raises UsageError for a test clip that a study trained on, unless the settings allow it."""
        warnings = []
        for directory, results in self.studies.items():
            overlap = find_training_overlap(results, self.test_clips)
            if overlap.identical:
                message = (
                    f"The study {directory.name} was trained or validated on {format_truncated_list(overlap.identical)}"
                )
                if not self.settings.allow_training_clips:
                    raise UsageError(f"{message}. Remove such clips from --test, or pass --allow-training-clips.")
                warnings.append(f"{message}, so these are not held-out results.")
            warnings += overlap.warnings
        if labels := [model.arm["mixer"] for model in self.models.values() if "train" not in model.study]:
            listed = format_truncated_list(dict.fromkeys(labels))
            warnings.append(f"The training clips of {listed} are not recorded, so the test clips may be among them.")
        return list(dict.fromkeys(warnings))

    def _format_diverged_arms(self) -> list[str]:
        """Return a warning for each study in which a selected mixer diverged, since that arm has no model."""
        selected = {(model.source, model.run.get("mixer")) for model in self.models.values()}
        warnings = []
        for directory, results in self.studies.items():
            failures = [arm for arm in results.get("failures", []) if (directory, arm["mixer"]) in selected]
            if arms := format_truncated_list(f"{arm['mixer']} with seed {arm['seed']}" for arm in failures):
                warnings.append(
                    f"In the study {directory.name}, {arms} diverged. Means exclude such runs, which may favor a mixer."
                )
        return warnings


def _hash_stored_model(model: StoredModel) -> str:
    """Raises UsageError if the study recorded another hash, since its label and training clips then do not apply."""
    model_hash = hash_model(model.path.read_bytes())
    if model.run.get("model_hash", model_hash) != model_hash:
        raise UsageError(
            f"{model.path} is not the model that the study {model.source.name} trained. "
            "To score it, copy it out of the study's directory."
        )
    return model_hash


def _select_models(models: list[StoredModel], settings: EvaluateSettings) -> list[StoredModel]:
    labels = {model.arm["mixer"] for model in models}
    requested = labels if settings.mixers is None else split_specs(settings.mixers)
    for label in requested:
        if label not in labels:
            raise create_unknown_name_error("stored mixer", label, labels)
    models = [model for model in models if model.arm["mixer"] in requested]
    if not (selected := [model for model in models if settings.seeds is None or model.arm["seed"] < settings.seeds]):
        raise UsageError(f"No selected model has a seed below --seeds {settings.seeds}.")
    return selected


def _resolve_steps(configs: dict[str, VCTConfig], requested: Sequence[float]) -> list[float]:
    """Return the ascending quantizer steps, which every model must support."""
    steps = sorted(requested or {step for config in configs.values() for step in config.quant_steps})
    for label, config in configs.items():
        try:
            steps = [config.resolve_quant_step(step) for step in steps]
        except UsageError as error:
            raise UsageError(f"{label}: {error} Pass a --quant-step that all models support.") from error
    return steps
