"""The distribution of a symbol: a density integrated over the symbol's unit bin."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Distribution:
    """One mean and one positive scale for each symbol."""

    mean: Tensor
    scale: Tensor
    constriction_name: ClassVar[str]

    def compute_bits(self, symbols: Tensor) -> Tensor:
        """The ideal code length of each symbol, which is finite at any distance from the mean."""
        return self._compute_log_mass((symbols - self.mean).abs()) / -math.log(2)

    def compute_likelihoods(self, symbols: Tensor, max_bits: float) -> Tensor:
        """The probability of each symbol, clamped to at least 2^-`max_bits`. A clamped one keeps its gradient."""
        bits = self.compute_bits(symbols)
        return torch.exp2(-(bits.detach().clamp(max=max_bits) + (bits - bits.detach())))

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply `function`, such as an index or a cast, to both `mean` and `scale`."""
        return type(self)(function(self.mean), function(self.scale))

    def compute_log_tail(self, distance: Tensor) -> Tensor:
        """The logarithm of the mass on one side of the mean that lies beyond a positive `distance`."""
        raise NotImplementedError

    def _compute_log_mass(self, distance: Tensor) -> Tensor:
        raise NotImplementedError


class Laplace(Distribution):
    constriction_name = "QuantizedLaplace"

    def compute_log_tail(self, distance: Tensor) -> Tensor:
        return -distance / self.scale - math.log(2)

    def _compute_log_mass(self, distance: Tensor) -> Tensor:
        # Inside the mean's own bin the two tails are subtracted from 1. Each further unit of
        # distance scales that mass by exp(-1 / scale), which stays in the log domain.
        inside = distance.clamp(max=0.5)
        near_side = torch.expm1((inside - 0.5) / self.scale)
        far_side = torch.expm1((-inside - 0.5) / self.scale)
        return torch.log(-0.5 * (near_side + far_side)) - (distance - inside) / self.scale


class Gaussian(Distribution):
    constriction_name = "QuantizedGaussian"

    def compute_log_tail(self, distance: Tensor) -> Tensor:
        # In float32 the gradient overflows about 10,000 scales from the mean, which an untrained model reaches.
        return torch.special.log_ndtr(-distance.double() / self.scale)

    def _compute_log_mass(self, distance: Tensor) -> Tensor:
        near, far = self.compute_log_tail(distance - 0.5), self.compute_log_tail(distance + 0.5)
        return (near + torch.log(-torch.expm1((far - near).clamp(max=-1e-30)))).to(distance.dtype)
