"""The byte-level language model of a mixer or a hybrid, and its loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.errors import UsageError
from tokenmixers.experiments.tasks.experiment import create_task_mixer_factory
from tokenmixers.experiments.tasks.lm.corpus import SEPARATOR, VOCABULARY_SIZE
from tokenmixers.experiments.tasks.lm.settings import LMSettings
from tokenmixers.experiments.tasks.model import TokenModel
from tokenmixers.experiments.training import Accelerator
from tokenmixers.mixers import Mixer, MixerStack, Site
from tokenmixers.mixers.spec import MixerSpec, split_specs

# Relative to the largest output, by precision. A mixer that uses an FFT leaks rounding errors into the past.
_LEAK_TOLERANCES = {"no": 2e-3, "bf16": 0.05, "fp16": 0.05}


def parse_hybrid(text: str) -> list[MixerSpec]:
    """Parse the specs of `a+b`. A single mixer is a hybrid of one spec."""
    return [MixerSpec.from_text(part) for part in split_specs(text, "+")]


def create_language_model(settings: LMSettings, label: str, mlp_width: int) -> TokenModel:
    factories = [create_task_mixer_factory(spec.label, settings.head_size) for spec in parse_hybrid(label)]
    if settings.depth % len(factories):
        raise UsageError(f"depth must be a multiple of the {len(factories)} mixers in {label}, got {settings.depth}.")
    mlp_ratio = mlp_width / settings.dim
    stack = MixerStack(factories, settings.dim, settings.depth, True, settings.length, mlp_ratio=mlp_ratio)
    return TokenModel(stack, VOCABULARY_SIZE, VOCABULARY_SIZE)


def get_max_length(model: TokenModel) -> int | None:
    """Return the length of the longest window that all of the model's mixers accept, or None if there is no limit."""
    limits = [module.max_len for module in model.modules() if isinstance(module, Mixer) and module.max_len]
    return min(limits, default=None)


def compute_token_losses(model: TokenModel, windows: Tensor) -> Tensor:
    """windows (B, T + 1) -> the cross-entropy (B, T) in nats, which is 0 where the target is `SEPARATOR`."""
    logits, targets = model.head(model(windows[:, :-1])).float(), windows[:, 1:]
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=SEPARATOR, reduction="none")
    return losses.view_as(targets)


def compute_loss(model: nn.Module, windows: Tensor) -> Tensor:
    assert isinstance(model, TokenModel)
    return compute_token_losses(model, windows).mean()


@torch.no_grad()
def validate_causality(settings: LMSettings, spec: MixerSpec, accelerator: Accelerator) -> None:
    """Raise UsageError if an output depends on a later token. Such a model would read its target, and rank first."""
    dim, length, device = settings.dim, settings.length, accelerator.device
    mixer = create_task_mixer_factory(spec.label, settings.head_size)(Site(dim, causal=True, max_len=length))
    for parameter in mixer.parameters():  # A weight that starts at zero would hide a leak.
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    # Each sample equals the first one before its split index.
    is_past = torch.arange(length) < torch.tensor([length, 1, length // 2 + 1, length - 1])[:, None]
    x = torch.where(is_past[..., None], torch.randn(length, dim), 3 * torch.randn(len(is_past), length, dim))
    with accelerator.autocast():
        y = mixer.to(device).eval()(x.to(device)).float().cpu()
    if (y - y[0])[is_past].abs().max() > _LEAK_TOLERANCES[accelerator.mixed_precision] * y[0].abs().max():
        raise UsageError(
            f"{spec.label} is not causal: with causal=True, its outputs depend on later tokens. "
            f"For details, run: tokenmixers check {spec.name}"
        )
