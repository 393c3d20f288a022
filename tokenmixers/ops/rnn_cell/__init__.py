"""The recurrences of `torch.nn.RNN` and `GRU`, after their input projection.

Each takes the projected tokens x (B, T, G C), the hidden layer's weight (G C, C) and bias (G C,), and the hidden
vector `start` (B, C) that precedes them, and returns every hidden vector, (B, T, C). G is 1, or 3 for the GRU.
The preceding hidden vector is 0 where `seq_idx` (B, T) changes.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.ops.backends import is_eager, needs_grad
from tokenmixers.ops.define import Op
from tokenmixers.ops.recurrence import run_recurrence
from tokenmixers.ops.scan_order.boundaries import find_resets
from tokenmixers.ops.tensors import Shape

CellFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps (projected token, projected hidden vector, hidden vector) to the next hidden vector."""


def _step_gru(x: Tensor, hidden: Tensor, h: Tensor) -> Tensor:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = x.chunk(3, dim=-1), hidden.chunk(3, dim=-1)
    reset, update = torch.sigmoid(x_r + h_r), torch.sigmoid(x_z + h_z)
    return (1 - update) * torch.tanh(x_n + reset * h_n) + update * h


CELLS: dict[str, CellFunction] = {
    "relu": lambda x, hidden, _: torch.relu(x + hidden),
    "tanh": lambda x, hidden, _: torch.tanh(x + hidden),
    "gru": _step_gru,
}


def run_cell(
    cell: CellFunction,
    x: Tensor,
    h: Tensor,
    seq_idx: Tensor | None,
    hidden_layer: Callable[..., Tensor],
    *parameters: Tensor,
) -> Tensor:
    """The recurrence as a loop over tokens, which calls `hidden_layer(h, *parameters)` on each hidden vector (B, C)."""

    def step_cell(h: Tensor, x_t: Tensor, reset: Tensor | None, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        h = h if reset is None else torch.where(reset[:, None], 0, h)
        h = cell(x_t, hidden_layer(h, *parameters), h)
        return h, h

    return run_recurrence(step_cell, h, (x, None if seq_idx is None else find_resets(seq_idx)), parameters)[0]


def _define_scan(name: str, gate_count: int, network: Callable[..., tuple[Tensor, Tensor]]) -> Op:
    """The scan of `CELLS[name]`. `network` is PyTorch's implementation of the same recurrence."""

    def scan_tokens(x: Tensor, weight: Tensor, bias: Tensor, start: Tensor, seq_idx: Tensor | None) -> list[Tensor]:
        return [run_cell(CELLS[name], x, start, seq_idx, F.linear, weight, bias)]

    def run_network(x: Tensor, weight: Tensor, bias: Tensor, start: Tensor) -> Tensor:
        """`network`, with the identity as its input layer."""
        parts = [torch.eye(len(weight), dtype=x.dtype, device=x.device), weight, torch.zeros_like(bias), bias]
        joined = torch.cat([part.flatten() for part in parts])  # cuDNN needs the parameters in one buffer.
        views = [view.view_as(part) for view, part in zip(joined.split([p.numel() for p in parts]), parts, strict=True)]
        options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False, "batch_first": True}
        return network(x, start[None].contiguous(), views, train=needs_grad(x, joined, start), **options)[0]

    def run_packed_network(x: Tensor, weight: Tensor, bias: Tensor, start: Tensor, seq_idx: Tensor) -> Tensor:
        """`network` cannot reset its state. So each sequence's last token is replaced by one that saturates the cell
        to a constant, and the outputs of the replaced tokens are computed afterwards, all in one step.
        """
        resets = find_resets(seq_idx)[..., None]
        is_last, saturating = resets.roll(-1, 1), x.new_full(bias.shape, torch.finfo(x.dtype).min / 4)
        saturating[2 * weight.shape[1] :] = 0  # With both gates closed, a GRU's state is the tanh of this part.
        inputs = x + resets * weight.sum(1) if name == "tanh" else x  # Cancels tanh's constant, -1. The others' is 0.
        h = run_network(torch.where(is_last, saturating, inputs), weight, bias, start)
        previous = torch.where(resets, 0, torch.cat([start[:, None], h[:, :-1]], dim=1))
        return torch.where(is_last, CELLS[name](x, F.linear(previous, weight, bias), previous), h)

    def run_portable(x: Tensor, weight: Tensor, bias: Tensor, start: Tensor, seq_idx: Tensor | None) -> list[Tensor]:
        if not is_eager(x):  # `network` cannot be traced.
            return scan_tokens(x, weight, bias, start, seq_idx)
        inputs = (x, weight, bias, start)
        return [run_network(*inputs) if seq_idx is None else run_packed_network(*inputs, seq_idx)]

    def get_input_shapes(x: Tensor, weight: Tensor, *_: object) -> list[Shape]:
        size, width = weight.shape[1], gate_count * weight.shape[1]
        return [(*x.shape[:2], width), (width, size), (width,), (x.shape[0], size), x.shape[:2]]

    return Op(
        scan_tokens,
        name=f"{name}_scan",
        input_shapes=get_input_shapes,
        output_shapes=lambda x, weight, *_: [(*x.shape[:2], weight.shape[1])],
        portable=run_portable,
        kernels={"numba": f".cpu:{name.upper()}"},
        schema='(Tensor? x, Tensor? weight, Tensor? bias, Tensor? start, bool save=False, str backend="numba", '
        "Tensor? seq_idx=None) -> Tensor[]",
    )


relu_scan = _define_scan("relu", 1, torch.rnn_relu)
tanh_scan = _define_scan("tanh", 1, torch.rnn_tanh)
gru_scan = _define_scan("gru", 3, torch.gru)
