"""A case of `tokenmixers bench`, and the helpers that its op and mixer implementations share."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from tokenmixers.bench.rows import ResultRow, create_row
from tokenmixers.bench.settings import TRAINING, CaseShape

BIDIRECTIONAL = "tokenmixers, both ways"
UNPACKED, SEPARATE = "tokenmixers, one sequence", "tokenmixers, each sequence alone"
FLA_OP, FLA_LAYER = FLA_NAMES = ("fla", "fla layer")


@dataclass(frozen=True)
class Case:
    subject: str
    """The name of an op, or the spec of a mixer."""
    shape_name: str
    shape: CaseShape
    pass_name: str
    device: torch.device
    dtype: torch.dtype
    is_checked: bool = True
    """False omits the float64 reference, for calls that only compile or autotune."""
    includes_fla: bool = True
    """False omits fla's GPU kernels and layers."""

    def __str__(self) -> str:
        return f"{self.subject} {self.pass_name}, {self.shape}"

    @property
    def is_training(self) -> bool:
        return self.pass_name == TRAINING

    def sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)

    def create_row(self) -> ResultRow:
        return create_row(self.subject, self.pass_name, self.shape_name, str(self.shape), str(self.device), self.dtype)


def create_pass(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor | None, parameters: Sequence[Tensor] = ()
) -> Callable[[], list[Tensor]]:
    """A call that returns [y] or, given `dy`, [y, the gradient of each input and parameter]."""
    leaves = [x.detach().requires_grad_(dy is not None) for x in inputs]

    def run_pass() -> list[Tensor]:
        with torch.set_grad_enabled(dy is not None):
            y = function(*leaves)
        if dy is None:
            return [y]
        return [y.detach(), *torch.autograd.grad(y, [*leaves, *parameters], dy, allow_unused=True)]

    return run_pass


@functools.cache
def import_optional(module: str) -> ModuleType | None:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None
