"""Resolves the options of `atem compare` into mixers, model configurations and training recipes."""

import hashlib
import math
from dataclasses import replace

import torch

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem.settings import CompareSettings
from tokenmixers.experiments.matching import match_parameter_counts
from tokenmixers.experiments.recipe import Recipe
from tokenmixers.integrations.vct import VCTConfig, VideoModel
from tokenmixers.integrations.vct.config import DCT, LEARNED, PRESETS
from tokenmixers.integrations.vct.model import EntropyModel
from tokenmixers.mixers.spec import MixerSpec, split_specs

RECIPES = {"small": Recipe(0, 5e-3, "muon"), "paper": Recipe(0, 1e-4, "adamw")}
# These stages may update a pretrained transform, so their learning rates are capped.
MAX_TRANSFORM_LEARNING_RATE, MAX_JOINT_LEARNING_RATE = 2e-3, 5e-4
# The options that have the name and the meaning of a `VCTConfig` field.
_CONFIG_OPTIONS = (
    "dim",
    "heads",
    "conditioning",
    "ends",
    "transform",
    "patch",
    "margin",
    "color",
    "residual_prediction",
    "rdoq",
)


class ComparisonPlan:
    """The constructor raises `UsageError` for every invalid combination of options, before any video is read."""

    def __init__(self, settings: CompareSettings) -> None:
        self.settings = settings
        self.mixers = _parse_mixer_labels(settings.mixers)
        self.ablated = _parse_mixer_labels(settings.ablate) if settings.ablate else []
        if missing := [mixer for mixer in self.ablated if mixer not in self.mixers]:
            raise UsageError(f"--ablate names {', '.join(missing)}, which --mixers does not.")

        names = (*_CONFIG_OPTIONS, "depths", "channels", "quant_step")
        self._overrides = {name: value for name in names if (value := getattr(settings, name)) is not None}
        transform = self._overrides.get("transform", PRESETS[settings.preset].get("transform", DCT))
        if transform == DCT:
            self._overrides["channels"] = settings.channels  # The preset's count is that of its own transform.
            self._overrides.setdefault("rdoq", True)
        if (settings.transform_weights is None) != (transform in (DCT, LEARNED)):
            raise UsageError("--transform must be dct, learned, or a CompressAI model's name with --transform-weights.")
        self._image_model: torch.nn.Module | None = None
        self.transform_hash: str | None = None
        if settings.transform_weights is not None:
            from tokenmixers.integrations.vct.learned import read_image_model  # requires the compressai extra

            self._image_model = read_image_model(transform, settings.transform_weights)
            self.transform_hash = hashlib.sha256(settings.transform_weights.read_bytes()).hexdigest()[:16]
        if transform == DCT and (settings.transform_steps or settings.joint_steps):
            raise UsageError("--transform dct has no weights to train: omit --transform-steps and --joint-steps.")
        self._transform = transform
        self.learning_rates = settings.learning_rates or [RECIPES[settings.preset].learning_rate]
        self.is_searching = len(self.learning_rates) > 1
        self.search_steps = settings.search_steps or settings.steps
        self.recipes = self.create_recipes(self.learning_rates[0], settings.steps)

        self.parameter_target: int | None = None
        self._mlp_ratios: dict[str, float] = {}
        with torch.random.fork_rng([]):
            # Creating every model rejects a mixer that lacks the direction that one of its stages needs.
            configs = {mixer: self.create_model(mixer, settings.context_frames).config for mixer in self.mixers}
        self.config = configs[self.mixers[0]]
        if settings.match_parameters or settings.parameter_target is not None:
            self._match_parameters(configs)

    def create_model(self, mixer: str, context_frames: int) -> VideoModel:
        specs = split_specs(mixer, "+")
        mixers = specs if len(specs) > 1 else mixer
        overrides = self._overrides | ({"mlp_ratio": self._mlp_ratios[mixer]} if self._mlp_ratios else {})
        config = VCTConfig.preset(self.settings.preset, mixers, context_frames=context_frames, **overrides)
        if self._image_model is None:
            return VideoModel(config)
        return VideoModel.from_image_model(self._image_model, config)

    def create_recipes(self, learning_rate: float, steps: int) -> dict[str, Recipe]:
        """Return the recipe of each stage that has steps, in training order, for `steps` steps of the entropy stage.

        The joint stage scales with `steps`. The transform stage depends on neither argument, since arms share it.
        """
        settings, default = self.settings, RECIPES[self.settings.preset]
        default_steps = settings.steps if self._transform == LEARNED else 0
        transform_steps = default_steps if settings.transform_steps is None else settings.transform_steps
        transform_rate = default.learning_rate if self.is_searching else self.learning_rates[0]
        joint_steps = math.ceil(default_steps / 4) if settings.joint_steps is None else settings.joint_steps
        joint_steps = math.ceil(joint_steps * steps / settings.steps)
        entropy = Recipe(steps, learning_rate, settings.optimizer or default.optimizer)
        recipes = {
            "transform": Recipe(transform_steps, min(transform_rate, MAX_TRANSFORM_LEARNING_RATE)),
            "entropy": entropy,
            "joint": replace(entropy, steps=joint_steps, learning_rate=min(learning_rate, MAX_JOINT_LEARNING_RATE)),
        }
        return {stage: recipe for stage, recipe in recipes.items() if recipe.steps}

    def resolve_options(self) -> dict[str, object]:
        """Return the effective values, so that a study resumes whether or not a preset's value is passed explicitly."""
        config, recipes = self.config, self.recipes
        return {name: getattr(config, name) for name in _CONFIG_OPTIONS} | {
            "quant_step": list(config.quant_steps),
            "synthetic": None if self.settings.train else ",".join(self.settings.synthetic_kinds),
            "depths": [len(config.sep), len(config.joint), len(config.cur)],
            "channels": config.latent_channels,
            "learning_rate": self.learning_rates if self.is_searching else self.learning_rates[0],
            "search_steps": self.search_steps if self.is_searching else None,
            "match_parameters": self.parameter_target is not None,
            "parameter_target": self.parameter_target,
            "optimizer": recipes["entropy"].optimizer,
            **{f"{stage}_steps": recipes[stage].steps if stage in recipes else 0 for stage in ("transform", "joint")},
        }

    def _match_parameters(self, configs: dict[str, VCTConfig]) -> None:
        """Choose each mixer's MLP width. All arms have the same transform, so only the entropy models are counted."""
        dim = self.config.dim

        def create_entropy_model(mixer: str, width: int) -> EntropyModel:
            return EntropyModel(replace(configs[mixer], mlp_ratio=width / dim), torch.ones(self.config.latent_channels))

        default_width, target = round(self.config.mlp_ratio * dim), self.settings.parameter_target
        self.parameter_target, widths = match_parameter_counts(create_entropy_model, self.mixers, default_width, target)
        self._mlp_ratios = {mixer: width / dim for mixer, width in widths.items()}


def _parse_mixer_labels(text: str) -> list[str]:
    """Return each spec's canonical text. A hybrid's label is three of them joined by +."""
    labels: list[str] = []
    for entry in split_specs(text):
        names = [MixerSpec.from_text(spec).label for spec in split_specs(entry, "+")]
        if len(names) not in (1, 3):
            raise UsageError(f"A hybrid must name three mixers, for T_sep, T_joint and T_cur; got {entry!r}.")
        label = names[0] if len(set(names)) == 1 else "+".join(names)
        if label in labels:
            raise UsageError(f"The mixer {label} is named twice in {text!r}.")
        labels.append(label)
    return labels
