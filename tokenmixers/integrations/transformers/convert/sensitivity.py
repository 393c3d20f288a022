"""Measures how an error in each attention module's output affects the teacher's output.

An error e at one token adds about e^T F e / 2 to the objective, where the Fisher matrix F is the covariance of the
gradient of a sampled loss. So one backward pass measures all the sites.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.integrations.transformers.adapter import TransformersSite
from tokenmixers.integrations.transformers.convert.activations import (
    SiteActivations,
    attach_site_hook,
    copy_activations,
)
from tokenmixers.integrations.transformers.convert.objective import HiddenStateObjective
from tokenmixers.ops.linear import linear

_FISHER_RIDGE = 0.1  # Relative to the mean of the diagonal.
_LOSS_EPSILON, _FIRST_TOKEN_LOSS_WEIGHT = 1e-3, 0.5
_MAX_CHUNK_LENGTH, _MIN_CHUNK_COUNT = 64, 4


class SiteMetric(NamedTuple):
    matrix: Tensor
    """The regularized Fisher matrix F (C, C), scaled so that e^T F e is 1 on average for the error of the mean."""
    token_weights: Tensor
    """(T,). The first token, which is an attention sink or a class token, has its own weight."""
    mean_square_norm: Tensor
    """Of the site's output."""

    def compute_loss(self, error: Tensor) -> Tensor:
        """The mean of sqrt(e^T F e) over `error` (B, T, C). The root limits the influence of unpredictable tokens."""
        with torch.autocast(error.device.type, enabled=False):
            error = error.to(self.matrix.dtype)
            # F is symmetric, so detaching one factor saves a matrix product and only halves the gradient.
            squares = (error * linear(error.detach(), self.matrix)).sum(2)
            return (squares * self.token_weights + _LOSS_EPSILON).sqrt().mean()

    def compute_first_token_loss(self, error: Tensor) -> Tensor:
        """The relative norm of `error` (B, 1, C). F is a local estimate, and misses the collapse of a sink."""
        squares = error.square().sum(2) / self.mean_square_norm
        return _FIRST_TOKEN_LOSS_WEIGHT * (squares + _LOSS_EPSILON).sqrt().mean()


@dataclass
class SiteSensitivity:
    """One site's activations on a sample of batches, and the gradient (B, T, C) at its output for each batch."""

    repeat_call: Callable[..., Tensor]
    activations: list[SiteActivations] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)

    @torch.no_grad()
    def compute_metric(self) -> SiteMetric:
        gradients = torch.cat(self.gradients)
        energies = gradients.square().mean((0, 2))
        token_weights = torch.ones_like(energies)
        token_weights[0] = (energies[0] / energies.mean().clamp(min=1e-30)).clamp(min=1)
        gradients = gradients.flatten(0, 1)
        # A few tokens have most of the gradient, and would otherwise make the estimate noisy.
        gradients = gradients / gradients.norm(dim=1, keepdim=True).clamp(min=1e-30).sqrt()
        metric = gradients.T @ gradients
        metric /= metric.diagonal().mean().clamp(min=1e-30)
        metric.diagonal().add_(_FISHER_RIDGE)
        outputs = torch.cat([activations.output for activations in self.activations]).flatten(0, 1)
        variance = (metric * outputs.T.cov()).sum() + 1e-4 * outputs.square().sum(1).mean() + 1e-20
        return SiteMetric(metric / variance, token_weights, outputs.square().sum(1).mean() + 1e-20)

    @torch.no_grad()
    def estimate_context_loss(self, causal: bool) -> Tensor:
        """The objective's increase if the module sees other sequences' tokens outside each token's own chunk.

        Mixers reproduce local attention well, so this predicts the loss after a conversion. The loss after removing
        the module does not.
        """
        *inputs, output = map(torch.cat, zip(*((*a.inputs, a.output) for a in self.activations), strict=True))
        row_count, length = output.shape[:2]
        chunk_length = max(1, min(_MAX_CHUNK_LENGTH, length // _MIN_CHUNK_COUNT))
        positions = torch.arange(length, device=output.device)
        rows = (torch.arange(row_count, device=output.device)[:, None] + positions // chunk_length) % row_count
        batches = zip(*(x[rows, positions].chunk(len(self.activations)) for x in inputs), strict=True)
        errors = torch.cat([self.repeat_call(*batch) for batch in batches]) - output[rows, positions]
        changes = (errors * torch.cat(self.gradients)[rows, positions]).sum(2)
        # A causal chunk's first tokens also lose their nearest context.
        return (changes.square() * (positions % chunk_length >= (chunk_length // 8 if causal else 0))).mean()


def measure_sensitivities(
    teacher: Any, objective: HiddenStateObjective, sites: list[TransformersSite], batches: list[Tensor]
) -> dict[str, SiteSensitivity]:
    """The sensitivity of each site, by path."""
    sensitivities: dict[str, SiteSensitivity] = {}

    def record_site(site: TransformersSite, activations: SiteActivations, repeat_call: Callable[..., Tensor]) -> None:
        sensitivity = sensitivities.setdefault(site.path, SiteSensitivity(repeat_call))
        sensitivity.activations.append(copy_activations(activations))
        activations.output.requires_grad_().register_hook(sensitivity.gradients.append)

    with attach_site_hook(teacher, sites, record_site):
        for batch in batches:
            output = objective.compute_output(teacher, batch)
            if output.isnan().any():
                raise UsageError("The original model's output is not finite on this data.")
            objective.sample_loss(output).backward()
    return sensitivities
