"""The output of a model that a conversion reproduces, and the error of that output."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.integrations.transformers.families import TransformersFamily
from tokenmixers.ops.tensors import get_compute_dtype

_FIRST_TOKEN_WEIGHT = 0.2


class HiddenStateObjective:
    """The relative squared error of the last hidden states, which any task head reads."""

    def __init__(self, family: TransformersFamily) -> None:
        self.family = family

    def run_backbone(self, model: Any, batch: Tensor) -> Tensor:
        """Token ids (B, T) or images (B, C, H, W) -> the last hidden states (B, T, C)."""
        return model.base_model(**self.get_arguments(batch)).last_hidden_state

    def get_arguments(self, batch: Tensor) -> dict[str, Any]:
        arguments = {"pixel_values" if self.family.is_vision else "input_ids": batch, "return_dict": True}
        return arguments | ({"use_cache": False} if self.family.causal else {})

    def compute_output(self, model: Any, batch: Tensor) -> Tensor:
        output = self.run_backbone(model, batch)
        return output.to(get_compute_dtype(output.dtype))

    def compute_error(self, output: Tensor, target: Tensor) -> Tensor:
        variance = target.var((0, 1)).mean() + 1e-20
        return ((output - target).square().mean((0, 2)) * self._compute_token_weights(target)).sum() / variance

    def sample_loss(self, output: Tensor) -> Tensor:
        """A random loss, whose gradient's covariance is proportional to the Hessian of `compute_error`."""
        return (output * torch.randn_like(output) * self._compute_token_weights(output).sqrt()[:, None]).sum()

    def _compute_token_weights(self, output: Tensor) -> Tensor:
        """(T,), with a sum of 1. An encoder's classifier reads only the first token."""
        extra_weight = 0.0 if self.family.causal else _FIRST_TOKEN_WEIGHT
        weights = output.new_full(output.shape[1:2], (1 - extra_weight) / output.shape[1])
        weights[:1] += extra_weight
        return weights


class LogitObjective(HiddenStateObjective):
    """The Kullback-Leibler divergence from the teacher's next-token distribution, in nats per token."""

    def compute_output(self, model: Any, batch: Tensor) -> Tensor:
        """Log probabilities (B T, vocabulary size)."""
        logits = model(**self.get_arguments(batch)).logits
        return logits.flatten(0, 1).log_softmax(1, dtype=get_compute_dtype(logits.dtype))

    def compute_error(self, output: Tensor, target: Tensor) -> Tensor:
        return F.kl_div(output, target, reduction="batchmean", log_target=True)

    def sample_loss(self, output: Tensor) -> Tensor:
        # `multinomial` draws a random number for each entry of the vocabulary, which is slow on a CPU.
        cumulative = output.detach().exp().cumsum_(1)
        tokens = torch.searchsorted(cumulative, torch.rand_like(cumulative[:, :1]) * cumulative[:, -1:])
        return output.gather(1, tokens.clamp(max=output.shape[1] - 1)).sum()


def create_objective(model: Any, family: TransformersFamily) -> HiddenStateObjective:
    has_logits = family.causal and model.get_output_embeddings() is not None
    return (LogitObjective if has_logits else HiddenStateObjective)(family)
