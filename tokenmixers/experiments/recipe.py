"""The optimizer and the learning rate schedule, which all arms of a comparison share."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from tokenmixers.optim import Muon, create_parameter_groups

OptimizerName = Literal["adamw", "muon", "muon-linear"]


@dataclass(frozen=True)
class Recipe:
    """Optimization settings, with a linear warm-up and then a linear decay of the learning rate to zero.

    Attributes:
        optimizer: "muon" uses Muon for linear layers and all of the mixers' matrices, and AdamW for the rest.
            "muon-linear" uses Muon for linear layers only.
        warmup_share: The fraction of `steps` that the warm-up takes.
        weight_decay: It applies only to the weights of linear layers, and with "muon" to the matrices.
    """

    steps: int
    learning_rate: float
    optimizer: OptimizerName = "adamw"
    warmup_share: float = 0.15
    betas: tuple[float, float] = (0.8, 0.95)
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0

    def compute_rate_factor(self, step: int) -> float:
        """Return the learning rate at `step` as a fraction of the peak."""
        warmup = math.ceil(self.warmup_share * self.steps)
        return min((step + 1) / (warmup + 1), (self.steps - step) / max(self.steps - warmup, 1))

    def create_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Create the optimizer, with each parameter group at its peak learning rate."""
        if self.optimizer != "adamw":
            return Muon(model, self.learning_rate, self.betas, self.weight_decay, self.optimizer == "muon-linear")
        return torch.optim.AdamW(
            create_parameter_groups(model, self.weight_decay), self.learning_rate, self.betas, fused=True
        )


def migrate_optimizer_names(record: Any) -> Any:
    """Convert JSON from checkpoint version 1 or results version 2, where "muon" meant today's "muon-linear"."""
    if not isinstance(record, dict):
        return record
    return {
        key: "muon-linear" if (key, value) == ("optimizer", "muon") else migrate_optimizer_names(value)
        for key, value in record.items()
    }
