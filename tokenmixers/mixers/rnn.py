"""The classical recurrent networks: Elman's RNN and the GRU, as in `torch.nn.RNN` and `torch.nn.GRU`."""

import torch
from torch import Tensor, nn

from tokenmixers.errors import create_unknown_name_error
from tokenmixers.mixers.base import Capabilities, Context, Mixer, State
from tokenmixers.mixers.layers import DirectionalScans, Scan
from tokenmixers.mixers.layers.scans import compute_next_history
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.ops.linear import Linear
from tokenmixers.ops.rnn_cell import CELLS, gru_scan, relu_scan, run_cell, tanh_scan
from tokenmixers.ops.tensors import get_compute_dtype
from tokenmixers.utils.modules import get_fusable_parameters

_SCANS = {"relu": relu_scan, "tanh": tanh_scan, "gru": gru_scan}


class CellScan(Scan):
    """`input` is PyTorch's weight_ih and bias_ih, and `hidden` its weight_hh and bias_hh, with their initialisation."""

    def __init__(self, dim: int, cell_type: str) -> None:
        super().__init__()
        self.cell_type, self.state_shapes = cell_type, {"hidden": (1, dim)}
        self.input, self.hidden = (Linear(dim, 3 * dim if cell_type == "gru" else dim) for _ in range(2))

    def forward(
        self, x: Tensor, mask: Tensor | None, state: State, seq_idx: Tensor | None = None
    ) -> tuple[Tensor, State]:
        h_0 = x.new_zeros(x.shape[0], x.shape[2]) if state["hidden"] is None else state["hidden"][:, 0]
        x = self.input(x)
        dtype, x = (
            x.dtype,
            x.to(get_compute_dtype(x.dtype)),
        )  # A state in half precision would round small updates away.
        if mask is not None:  # A ReLU cell could overflow on padding, which would make the gradients NaN.
            x = torch.where(mask[..., None], x, torch.finfo(x.dtype).min / 4)
        if parameters := get_fusable_parameters(self.hidden, (Linear.forward, nn.Linear.forward)):
            (h,) = _SCANS[self.cell_type](x, *parameters, h_0, seq_idx)
        else:
            h = run_cell(CELLS[self.cell_type], x, h_0.to(x.dtype), seq_idx, lambda h: self.hidden(h.to(dtype)))
        return h.to(dtype), {"hidden": compute_next_history(state["hidden"], h, mask)}


class CellMixer(Mixer):
    """A recurrent cell with a hidden state of size `dim`, followed by a projection."""

    capabilities = Capabilities(streams=True, packs=True, exports_onnx=True)

    def __init__(self, dim: int, causal: bool, cell_type: str) -> None:
        super().__init__(dim, causal)
        self.scans = DirectionalScans(lambda: CellScan(dim, cell_type), causal)
        self.output = Linear(dim, dim)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        h, state = self.scans(x, context=context, state=state)
        return self.output(h), state


@register_mixer("rnn")
class RNN(CellMixer):
    """Elman's recurrent network (Finding Structure in Time, 1990), followed by a projection.

        h_t = f(input(x_t) + hidden(h_{t-1}))
        y_t = output(h_t)

    Args:
        nonlinearity: f, which is "relu", as in Merrill et al. (arXiv 2404.08819), or "tanh".
    """

    def __init__(self, dim: int = 512, causal: bool = True, nonlinearity: str = "relu") -> None:
        if nonlinearity not in ("relu", "tanh"):
            raise create_unknown_name_error("nonlinearity", nonlinearity, ("relu", "tanh"))
        super().__init__(dim, causal, nonlinearity)


@register_mixer("gru")
class GRU(CellMixer):
    """A gated recurrent unit (Cho et al. 2014, arXiv 1406.1078) in PyTorch's form, followed by a projection.

    (x_r, x_z, x_n), (h_r, h_z, h_n) = input(x_t), hidden(h_{t-1})
    r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    h_t = (1 - z) tanh(x_n + r h_n) + z h_{t-1}
    y_t = output(h_t)
    """

    def __init__(self, dim: int = 512, causal: bool = True) -> None:
        super().__init__(dim, causal, "gru")
