"""The timm model that every arm shares, and each arm's version of it."""

import warnings
from contextlib import suppress
from pathlib import Path

import timm
import torch
from timm.models import PretrainedCfg, get_pretrained_cfg, save_for_hf
from torch import nn

from tokenmixers.errors import UsageError
from tokenmixers.experiments.vision.settings import VisionSettings
from tokenmixers.integrations.timm import PartialSwapWarning, plan_swap, swap_mixers
from tokenmixers.integrations.timm.plan import format_kept_sites
from tokenmixers.mixers.spec import MixerSpec, parse_options, split_specs, validate_option_names

STOCK = "stock"
_RESERVED_ARGUMENTS = {"num_classes", "in_chans", "img_size", "pretrained", "checkpoint_path", "device", "dtype"}
_MODEL_ERRORS = (
    AssertionError,
    AttributeError,
    IndexError,
    KeyError,
    RuntimeError,
    TypeError,
    ValueError,
    ArithmeticError,
)


class Backbone:
    """The constructor validates the names and arguments, and builds the stock model on the meta device."""

    def __init__(self, settings: VisionSettings) -> None:
        self.name = settings.backbone
        names = split_specs(settings.mixers)
        self.mixers = [STOCK if name.lower() == STOCK else MixerSpec.from_text(name).label for name in names]
        self.specs = [MixerSpec.from_text(mixer) for mixer in self.mixers if mixer != STOCK]
        self.mixer_options = parse_options("--mixer-args", settings.mixer_args)
        validate_option_names(self.mixer_options, [spec.mixer_class for spec in self.specs])
        self.arguments = parse_options("--backbone-args", settings.backbone_args)
        for name in sorted(_RESERVED_ARGUMENTS & set(self.arguments)):
            raise UsageError(f"--backbone-args cannot set {name}: the comparison sets it, and trains from scratch.")
        if not timm.is_model(self.name):
            similar = ", ".join(timm.list_models(f"{self.name[:6]}*")[:8])
            raise UsageError(f"timm has no architecture {self.name!r}." + (f" It has {similar}." if similar else ""))
        try:
            defaults = (get_pretrained_cfg(self.name) or PretrainedCfg()).to_dict()
        except RuntimeError as error:
            raise UsageError(f"{self.name}: {error}") from error
        self.image_size: int = settings.image_size or defaults["input_size"][-1]
        self.input_size = (3, self.image_size, self.image_size)
        self.config = {"input_size": self.input_size, "mean": defaults["mean"], "std": defaults["std"]}
        self.config |= {"crop_pct": 1.0, "crop_mode": "center", "interpolation": "bicubic", "test_input_size": None}

        with torch.device("meta"):
            self.reads_class_token = getattr(self._create_stock_model(2), "global_pool", None) == "token"
            if self.reads_class_token and "global_pool" not in self.arguments:
                # Without token mixing a class token never sees the image, so the control's accuracy would be chance.
                with suppress(UsageError):
                    self._create_stock_model(2, global_pool="avg")
                    self.arguments["global_pool"], self.reads_class_token = "avg", False

    def create_model(self, mixer: str, num_classes: int) -> nn.Module:
        """The swap comes second, so that after one seed all mixers start with the same weights around them."""
        model = self._create_stock_model(num_classes)
        if mixer == STOCK:
            return model
        spec = MixerSpec.from_text(mixer)
        options = spec.select_options(self.mixer_options) | spec.options
        with warnings.catch_warnings(action="ignore", category=PartialSwapWarning):  # The report lists these sites.
            return swap_mixers(model, (spec.name, options), self.input_size)

    def describe_unswapped_sites(self) -> str:
        """List the stock mixers that stay in every arm, each with the reason."""
        if not self.specs:
            return ""
        return format_kept_sites(plan_swap(self._create_stock_model(2), self.input_size).unswappable)

    def run_smoke_test(self, mixer: str) -> None:
        """Run one forward pass, so that an incompatible mixer fails before any arm has trained."""
        model = self.create_model(mixer, 2)
        try:
            with torch.no_grad():
                logits = model(torch.zeros(2, *self.input_size))
        except _MODEL_ERRORS as error:
            raise UsageError(f"{self.name} with {mixer} fails at image_size={self.image_size}: {error}") from error
        if getattr(logits, "shape", None) != (2, 2):
            raise UsageError(f"With these arguments, {self.name} does not give one row of logits for each image.")

    def _create_stock_model(self, num_classes: int, **overrides: object) -> nn.Module:
        arguments = {"num_classes": num_classes, **self.arguments, **overrides}
        try:
            return timm.create_model(self.name, pretrained_cfg_overlay=dict(self.config), **arguments)
        except _MODEL_ERRORS as error:
            raise UsageError(f"timm cannot create {self.name} with {self.arguments}: {error!r}") from error


def save_model(model: nn.Module, directory: Path, classes: list[str]) -> None:
    """Save in the format that `timm.create_model("local-dir:DIRECTORY", pretrained=True)` reads."""
    save_for_hf(model, str(directory), model_config={"label_names": classes}, safe_serialization=True)
