"""Samples the next token from logits, on their device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from tokenmixers.errors import UsageError, require_int, require_non_negative
from tokenmixers.integrations.value_checks import can_read_values
from tokenmixers.utils.devices import copy_to_device

NOT_FINITE = -1


@dataclass(frozen=True)
class TokenSampler:
    """Applies the temperature, then top-k, then top-p. A temperature of 0 takes the most probable token."""

    temperature: float
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        require_non_negative(temperature=self.temperature)
        if self.top_k is not None:
            require_int(1, top_k=self.top_k)
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise UsageError(f"top_p must be above 0 and at most 1, got {self.top_p!r}.")

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """(B, V) -> (B, V). A token as likely as the last one kept is kept too."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        temperature = max(self.temperature, torch.finfo(logits.dtype).tiny)
        scores = (logits - logits.amax(1, keepdim=True)) / temperature
        if self.top_k is not None and self.top_k < logits.shape[1]:
            scores = scores.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -math.inf)
        p = scores.softmax(1)
        if self.top_p is None or self.top_p == 1:
            return p
        candidates = self._sort_candidates(p, self.top_p)
        last_kept = (candidates.cumsum(1)[:, :-1] < self.top_p).sum(1, keepdim=True)
        p = p.masked_fill(p < candidates.gather(1, last_kept), 0)
        return p / p.sum(1, keepdim=True)

    def _sort_candidates(self, p: Tensor, top_p: float) -> Tensor:
        """The largest probabilities of p (B, V) in descending order, including all that `top_p` can keep."""
        if can_read_values(p):
            # Tokens below this threshold sum to less than 1 - top_p, so they need no sorting.
            return p.topk(max(int((p >= (1 - top_p) / p.shape[1]).sum(1).max()), 1)).values
        if self.top_k is not None and self.top_k < p.shape[1]:
            return p.topk(self.top_k).values
        return p.sort(descending=True).values

    def select_tokens(self, logits: Tensor, noise: Tensor | None) -> Tensor:
        """Token ids (B,) for logits (B, V), or `NOT_FINITE` in a row whose maximum is NaN or infinite.

        `noise` (B, V) is from `SamplingNoise`, and None at a temperature of 0.
        """
        max_logits, tokens = logits.max(1)
        if noise is not None:
            tokens = (self.compute_probabilities(logits) / noise).argmax(1)
        return torch.where(max_logits.isfinite(), tokens, NOT_FINITE)


class SamplingNoise:
    """Exponential noise `values` (B, V). The argmax of p / noise is a sample of p, as in `torch.multinomial`.

    The noise is drawn separately from the sampling, so that a CUDA graph works with any generator, on any device.
    """

    def __init__(self, generators: Sequence[torch.Generator | None], embedding: Tensor) -> None:
        self.generators = generators
        dtype = torch.promote_types(embedding.dtype, torch.float32)
        self.values = embedding.new_ones(len(generators), len(embedding), dtype=dtype)
        self.devices = [self.values.device if generator is None else generator.device for generator in generators]
        is_shared = all(generator is generators[0] for generator in generators)
        self.is_batched = is_shared and self.values.is_cuda and self.devices[0].type == "cuda"

    def draw(self, rows: Sequence[int]) -> None:
        """Replace the noise in `rows`. A generator on the CPU advances for those rows only."""
        if self.is_batched:
            self.values.exponential_(generator=self.generators[0])
            return
        for row in rows:
            noise = self.values.new_empty(self.values.shape[1], device=self.devices[row])
            self.values[row] = copy_to_device(noise.exponential_(generator=self.generators[row]), self.values.device)
