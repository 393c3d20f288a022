"""Conversion: swaps a copy of a pretrained model, and distils the original's features into the new mixers."""

import copy
import math
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_int
from tokenmixers.integrations.conversion.images import Images, cycle_batches
from tokenmixers.integrations.conversion.projections import copy_projections, find_projections
from tokenmixers.integrations.conversion.training import (
    ConversionStage,
    ConversionTrainer,
    StepCallback,
    create_training_copy,
    translate_forward_error,
    validate_conversion,
)
from tokenmixers.integrations.swapping.selection import MixerAssignment
from tokenmixers.integrations.timm.adapter import MixerAdapter, find_adapters
from tokenmixers.integrations.timm.convert import losses
from tokenmixers.integrations.timm.swap import Model, swap_mixers
from tokenmixers.optim import Muon

_MAX_EVALUATION_IMAGES = 512
# For the matrices, relative to their RMS, which varies widely between models; and for the vectors.
_SITE_LEARNING_RATES, _MODEL_LEARNING_RATES = (0.35, 0.05), (0.04, 0.003)


@torch.inference_mode(False)
@torch.enable_grad()
def convert_mixers(
    model: Model,
    mixer: MixerAssignment,
    images: Images,
    *,
    site_steps: int = 250,
    model_steps: int = 1000,
    batch_size: int = 16,
    learning_rate_scale: float = 1.0,
    bfloat16: bool = False,
    on_step: StepCallback | None = None,
    **options: Any,
) -> Model:
    """Return a swapped copy of a timm model, with the new mixers trained to reproduce the original's features.

    Args:
        model: The pretrained model. It is never modified, and the copy differs from it only in the swapped sites.
        mixer: As for `swap_mixers`.
        images: Preprocessed images: a tensor (N, C, H, W), a dataset or a data loader. Labels are ignored.
        site_steps: The number of steps that train each mixer to match the module that it replaces.
        model_steps: The number of further steps that train the mixers to match the whole model's features.
        batch_size: The number of images in a step, at least 2.
        learning_rate_scale: A factor for all learning rates.
        bfloat16: Whether to train under bfloat16 autocast.
        on_step: Called after each step with the stage ("sites" or "model"), its step count so far and the loss.
        **options: Site selectors and mixer options, as for `swap_mixers`.

    Raises:
        UsageError: If an argument or an image is invalid, or the loss is not finite.
    """
    if not all(hasattr(type(model), method) for method in ("forward_features", "forward_head")):
        raise UsageError(
            f"model must be a timm model with forward_features and forward_head, got a {type(model).__name__}. "
            "Convert a model before wrapping or compiling it."
        )
    validate_conversion(model, site_steps, model_steps, learning_rate_scale, options)
    require_int(2, batch_size=batch_size)
    trainer = ConversionTrainer(bfloat16, on_step)
    converted, new_adapters = _create_swapped_copy(model, mixer, options)
    student, teacher = create_training_copy(converted, new_adapters), create_training_copy(model)
    adapters = nn.ModuleList(student.get_submodule(path) for path in new_adapters)
    parameter = next(student.parameters())
    batches = cycle_batches(images, batch_size, parameter.device, parameter.dtype)
    sample = list(islice(batches, min(math.ceil(_MAX_EVALUATION_IMAGES / batch_size), 1 + site_steps + model_steps)))

    def extract_sample_features(network: nn.Module) -> Tensor:
        with translate_forward_error(f"images of shape {tuple(sample[0].shape[1:])}"):
            return torch.cat([losses.extract_features(network, batch) for batch in sample])

    with torch.no_grad(), trainer.enter_autocast(parameter.device):
        targets = extract_sample_features(teacher)
    feature_loss = losses.FeatureLoss(targets)
    sites = [adapter.site for adapter in new_adapters.values()]
    create_optimizer = partial(_create_optimizer, adapters, learning_rate_scale)
    site_losses = losses.generate_site_losses(student, teacher, sites, batches)
    model_losses = losses.generate_model_losses(student, teacher, sites, batches, feature_loss)
    trainer.train_mixers(
        adapters,
        nn.ModuleList(new_adapters.values()),
        [
            ConversionStage("sites", site_steps, partial(create_optimizer, *_SITE_LEARNING_RATES), site_losses),
            ConversionStage("model", model_steps, partial(create_optimizer, *_MODEL_LEARNING_RATES), model_losses),
        ],
        lambda: feature_loss(extract_sample_features(student), targets),
    )
    return converted


def _create_swapped_copy(
    model: Model, mixer: MixerAssignment, options: dict[str, Any]
) -> tuple[Model, dict[str, MixerAdapter]]:
    """The copy, and its new adapters by path."""
    converted = copy.deepcopy(model)
    old_adapters = list(find_adapters(converted).values())
    swap_mixers(converted, mixer, **options)
    new_adapters = {path: adapter for path, adapter in find_adapters(converted).items() if adapter not in old_adapters}
    for path, adapter in new_adapters.items():
        replaced = model.get_submodule(path)
        source = replaced.mixer if isinstance(replaced, MixerAdapter) else replaced
        copy_projections(find_projections(source), adapter.mixer)
    return converted, new_adapters


def _create_optimizer(adapters: nn.Module, scale: float, matrix_rate: float, vector_rate: float) -> Muon:
    """Vectors (decays, mixing coefficients, norms) must move much further than matrices, so their rate differs."""
    vectors = [parameter for parameter in adapters.parameters() if parameter.dim() < 2]
    matrices = [parameter for parameter in adapters.parameters() if parameter.dim() >= 2]
    rms = math.sqrt(sum(m.detach().square().sum().item() for m in matrices) / sum(m.numel() for m in matrices))
    for parameter in adapters.parameters():  # Muon collects only the trainable parameters.
        parameter.requires_grad_(parameter.dim() >= 2)
    optimizer = Muon(adapters, scale * matrix_rate * rms, betas=(0.9, 0.98), linear_only=True)
    adapters.requires_grad_(True)
    optimizer.add_param_group({"params": vectors, "linear": False, "weight_decay": 0, "lr": scale * vector_rate})
    return optimizer
