"""Distillation losses between a swapped model (the student) and the original (the teacher).

Each squared error is divided by the teacher's variance across images. The mean over images is often far larger than
that variation, especially in a class token, and carries no information.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError
from tokenmixers.integrations.conversion.training import Losses
from tokenmixers.integrations.timm.adapter import MixerAdapter
from tokenmixers.integrations.timm.naflex import restore_attn_mask
from tokenmixers.integrations.timm.sites import PlannedSite
from tokenmixers.ops.tensors import get_compute_dtype

_PREFIX_WEIGHT = 0.2
_PREFIX_VARIANCE_FLOOR = 0.1  # Relative to the patches' variance. In the first blocks, a class token is near constant.
_BLOCK_WEIGHT = 4.0
_WHITENING_RIDGE = 0.3  # Relative to the mean variance.


def extract_features(model: Any, images: Tensor) -> Tensor:
    """The classifier's input, (B, C)."""
    features = model.forward_head(model.forward_features(images), pre_logits=True)
    return features.to(get_compute_dtype(features.dtype)).flatten(0, -2)


class FeatureLoss:
    """The squared error of partly whitened features, since a classifier also uses low-variance directions."""

    def __init__(self, teacher_features: Tensor) -> None:
        if not teacher_features.isfinite().all():
            raise UsageError("The original model's features are not finite on these images.")
        if teacher_features.var(0).sum() <= 1e-10 * teacher_features.square().mean(0).sum():
            raise UsageError("The model gives the same features for all sampled images. Pass images that differ.")
        variances, directions = torch.linalg.eigh(teacher_features.cpu().double().T.cov())
        weights = 1 / (variances + _WHITENING_RIDGE * variances.mean())
        self.whitening = (directions * (weights / (weights * variances).sum()).sqrt()).to(teacher_features)

    def __call__(self, features: Tensor, target: Tensor) -> Tensor:
        return ((features - target) @ self.whitening).to(target.dtype).square().sum(1).mean()


def generate_site_losses(
    student: nn.Module, teacher: nn.Module, sites: list[PlannedSite], batches: Iterable[Tensor]
) -> Losses:
    """The mean error of the new mixers under teacher forcing, so that errors do not accumulate across sites."""
    errors: list[Tensor] = []

    def substitute_teacher_output(site: PlannedSite, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        block, method = teacher.get_submodule(site.block_path), site.family.method
        if not isinstance(layer := teacher.get_submodule(site.path), MixerAdapter):
            args, kwargs = restore_attn_mask(layer, args, kwargs)
        target = (getattr(block, method) if method else layer)(*args, **kwargs)
        errors.append(_compute_token_error(output, target, site))
        return target

    with ExitStack() as hooks:
        for site in sites:
            hook = partial(substitute_teacher_output, site)
            hooks.enter_context(student.get_submodule(site.path).register_forward_hook(hook, with_kwargs=True))
        for images in batches:
            errors.clear()
            extract_features(student, images)
            yield torch.stack(errors).mean()


def generate_model_losses(
    student: nn.Module,
    teacher: nn.Module,
    sites: list[PlannedSite],
    batches: Iterable[Tensor],
    feature_loss: FeatureLoss,
) -> Losses:
    """The error of the final features and of each swapped block's output, without teacher forcing."""
    blocks = {site.block_path: site for site in sites}
    outputs: dict[tuple[nn.Module, str], Tensor] = {}

    def record_output(model: nn.Module, path: str, _: nn.Module, __: Any, output: Any) -> None:
        outputs[model, path] = (output if isinstance(output, Tensor) else output[0]).clone()

    def compute_loss(images: Tensor) -> Tensor:
        error = feature_loss(extract_features(student, images), extract_features(teacher, images))
        errors = [_compute_token_error(outputs[student, path], outputs[teacher, path], blocks[path]) for path in blocks]
        return error + _BLOCK_WEIGHT * torch.stack(errors).mean()

    with ExitStack() as hooks:
        for model in (student, teacher):
            for path in blocks:
                hook = partial(record_output, model, path)
                hooks.enter_context(model.get_submodule(path).register_forward_hook(hook))
        yield from map(compute_loss, batches)


def _compute_token_error(output: Tensor, target: Tensor, site: PlannedSite) -> Tensor:
    """The relative squared error. The prefix tokens have a fixed weight, whatever the patch count."""
    output, target = (x.to(get_compute_dtype(x.dtype)) for x in (output, target))
    errors, variances = (output - target).square().mean(0), (target - target.mean(0)).square().mean(0)
    num_prefix = site.num_prefix if site.layout == "BTC" else 0
    # The extra terms keep the divisor positive in a batch of identical images.
    variance = variances[num_prefix:].mean() + 1e-4 * target.square().mean() + 1e-20
    error = errors[num_prefix:].mean() / variance
    if not num_prefix:
        return error
    prefix_variance = variances[:num_prefix].mean() + _PREFIX_VARIANCE_FLOOR * variance
    return error.lerp(errors[:num_prefix].mean() / prefix_variance, _PREFIX_WEIGHT)
