"""S4D, the diagonal form of S4."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_int
from tokenmixers.mixers.base import Capabilities, Context, Mixer, State
from tokenmixers.mixers.layers import DirectionalScans, Scan
from tokenmixers.mixers.layers.scans import sample_step_sizes
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.ops.diagonal_scan import diagonal_scan, discretize_modes
from tokenmixers.ops.linear import Linear
from tokenmixers.ops.tensors import get_compute_dtype
from tokenmixers.utils.modules import fill_parameter


class DiagonalSSM(Scan):
    """The recurrence of `S4D`, in one direction. A is (modes, dim), and C is (real and imaginary, modes, dim)."""

    def __init__(self, dim: int, modes: int) -> None:
        super().__init__()
        self.log_dt = nn.Parameter(torch.empty(dim))
        self.A_log, self.A_imag = nn.Parameter(torch.empty(modes, dim)), nn.Parameter(torch.empty(modes, dim))
        self.C, self.D = nn.Parameter(torch.empty(2, modes, dim)), nn.Parameter(torch.empty(dim))
        self.state_shapes = {"ssm": (2, modes, dim)}
        self.reset_parameters()

    def reset_parameters(self) -> None:
        modes, dim = self.A_log.shape
        fill_parameter(self.log_dt, sample_step_sizes(dim).log())
        nn.init.constant_(self.A_log, math.log(0.5))
        fill_parameter(self.A_imag, math.pi * torch.arange(modes)[:, None])  # S4D-Lin
        fill_parameter(self.C, torch.randn(2, modes, dim) * 0.5**0.5)
        nn.init.normal_(self.D)

    def discretize_system(self) -> tuple[Tensor, Tensor]:
        dt = self.log_dt.to(get_compute_dtype(self.C.dtype)).exp()
        return discretize_modes(dt, self.A_log, self.A_imag, self.C)

    def forward(
        self, u: Tensor, mask: Tensor | None, state: State, seq_idx: Tensor | None = None
    ) -> tuple[Tensor, State]:
        lengths = None if mask is None else mask.sum(1)
        y, *h = diagonal_scan(u, *self.discretize_system(), self.D, lengths, state["ssm"], seq_idx)
        return y, dict(zip(state, h, strict=False))


@register_mixer("s4d")
class S4D(Mixer):
    """A diagonal, time-invariant state-space model (Gu et al. 2022, arXiv 2206.11893), with S4D-Lin's initialisation.

    For each channel, with A = -exp(A_log) + i A_imag and a zero-order hold of length dt:

        h_t = exp(dt A) h_{t-1} + (exp(dt A) - 1) / A x_t
        y_t = GLU(output(GELU(2 Re(C . h_t) + D x_t)))

    Args:
        state_size: The real numbers in each channel's state h, which has `state_size` / 2 complex modes.
    """

    capabilities = Capabilities(streams=True, packs=True, exports_onnx=True)

    def __init__(self, dim: int = 512, causal: bool = True, state_size: int = 64) -> None:
        super().__init__(dim, causal)
        require_int(2, state_size=state_size)
        if state_size % 2:
            raise UsageError(f"state_size must be even, since modes come in conjugate pairs; got {state_size}.")
        self.scans = DirectionalScans(lambda: DiagonalSSM(dim, state_size // 2), causal)
        self.output = Linear(dim, 2 * dim)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        y, state = self.scans(x, context=context, state=state)
        return F.glu(self.output(F.gelu(y))), state

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if name.endswith(("log_dt", "A_log", "A_imag", ".D"))}
