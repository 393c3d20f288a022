"""Launches the Triton kernels of the steps in `head_elementwise`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.gpu.partial_sums import allocate_partial_sums, launch_and_sum, sum_partial_sums
from tokenmixers.ops.gpu.tiles import TileConfig, Tiling
from tokenmixers.ops.head_elementwise import gpu_kernels as kernels

SINGLE_TILE = TileConfig(elements=1024)
"""For the kernels that have no loop over tiles."""
NORM_BACKWARD_TILES = TileConfig(elements=1024, max_tiles=16)
GROUP_TILES = TileConfig(elements=2048, max_tiles=16, warps=8)
"""For a norm over a group of heads, which can be thousands of channels wide."""


def _allocate_like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(x) for x in tensors)


class GatedRMSNorm:
    @staticmethod
    def forward(
        x: Tensor, gate: Tensor, weight: Tensor, uses_sigmoid: bool = False, *, save: bool
    ) -> tuple[Tensor, None]:
        y = torch.empty_like(x)
        Tiling(x, SINGLE_TILE).launch(kernels.norm_forward_kernel, y, x, gate, weight, USES_SIGMOID=uses_sigmoid)
        return y, None

    @staticmethod
    def backward(
        x: Tensor, gate: Tensor, weight: Tensor, uses_sigmoid: bool = False, *, saved: None, d_outputs: Sequence[Tensor]
    ) -> list[Tensor]:
        tiling, gradients = Tiling(x, NORM_BACKWARD_TILES), _allocate_like(x, gate)
        partial_sums = allocate_partial_sums(tiling.token_blocks * x.shape[2], weight)
        tensors = (partial_sums, x, gate, weight, *d_outputs, *gradients)
        tiling.launch(kernels.norm_backward_kernel, *tensors, USES_SIGMOID=uses_sigmoid)
        return [*gradients, *sum_partial_sums(partial_sums, weight)]


class NormAfterGate:
    @staticmethod
    def forward(*inputs: Tensor, save: bool) -> tuple[Tensor, None]:
        y = torch.empty_like(inputs[0])
        Tiling(y, GROUP_TILES).launch(kernels.norm_after_gate_kernel, y.new_empty(0), inputs, y, ())
        return y, None

    @staticmethod
    def backward(*inputs: Tensor, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        tiling, gradients = Tiling(inputs[0], GROUP_TILES), _allocate_like(*inputs[:2])
        d_weight = launch_and_sum(tiling, kernels.norm_after_gate_kernel, inputs[2:], inputs, *d_outputs, gradients)
        return [*gradients, *d_weight]


def _split_delta_rule_arguments(
    q: Tensor, k: Tensor, decay: Tensor, rate: Tensor, A_log: Tensor, dt_bias: Tensor, max_rate: float = 1.0
) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """The kernel's inputs and its compile-time constants."""
    return (q, k, decay, rate, A_log, dt_bias), {"PER_CHANNEL": decay.dim() == 4, "MAX_RATE": max_rate}


class DeltaRuleInputs:
    @staticmethod
    def forward(*arguments: Any, save: bool) -> tuple[tuple[Tensor, ...], None]:
        inputs, constants = _split_delta_rule_arguments(*arguments)
        q, k = inputs[:2]
        (r, a, b), log_w = _allocate_like(q, k, k), torch.empty_like(k, dtype=torch.float32)
        # The key shares b's memory. As a separate output, its gradient is added in the kernel and not by autograd.
        outputs = (r, b.detach(), log_w, a, b)
        Tiling(k, SINGLE_TILE).launch(kernels.delta_rule_kernel, log_w.new_empty(0), inputs, outputs, (), **constants)
        return outputs, None

    @staticmethod
    def backward(*arguments: Any, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        inputs, constants = _split_delta_rule_arguments(*arguments)
        tiling, gradients = Tiling(inputs[0], SINGLE_TILE), _allocate_like(*inputs[:4])
        d_parameters = launch_and_sum(
            tiling, kernels.delta_rule_kernel, inputs[4:], inputs, tuple(d_outputs), gradients, **constants
        )
        return [*gradients, *d_parameters]


class GatedAttentionInputs:
    @staticmethod
    def forward(q: Tensor, k: Tensor, decay: Tensor, *, save: bool) -> tuple[tuple[Tensor, ...], None]:
        score = q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
        outputs = (torch.empty_like(q), torch.empty_like(q, dtype=torch.float32), score)
        Tiling(q, SINGLE_TILE).launch(kernels.gated_attention_kernel, *outputs, (q, k, decay), ())
        return outputs, None

    @staticmethod
    def backward(*inputs: Tensor, saved: None, d_outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        gradients = _allocate_like(*inputs)
        Tiling(inputs[0], SINGLE_TILE).launch(kernels.gated_attention_kernel, *d_outputs, inputs, gradients)
        return gradients


class StateSpaceInputs:
    @staticmethod
    def forward(*inputs: Tensor, save: bool) -> tuple[tuple[Tensor, ...], None]:
        B, _, step = inputs[:3]
        r, k = (B.new_empty(*step.shape, B.shape[3]) for _ in range(2))
        log_w, score = torch.empty_like(r, dtype=torch.float32), r.new_empty(*step.shape, 1, dtype=torch.float32)
        outputs, tiling = (r, k, log_w, score), Tiling(r, SINGLE_TILE)
        tiling.launch(kernels.state_space_kernel, log_w.new_empty(0), inputs, outputs, (), GROUP_COUNT=B.shape[2])
        return outputs, None

    @staticmethod
    def backward(*inputs: Tensor, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        (B, _, step), tiling = inputs[:3], Tiling(d_outputs[0], SINGLE_TILE)
        head_gradients, d_step = B.new_empty(2, *d_outputs[0].shape), torch.empty_like(step)
        arguments = (inputs, tuple(d_outputs), (*head_gradients, d_step))
        d_parameters = launch_and_sum(
            tiling, kernels.state_space_kernel, inputs[3:], *arguments, GROUP_COUNT=B.shape[2]
        )
        return [*head_gradients.unflatten(3, (B.shape[2], -1)).sum(4), d_step, *d_parameters]


class CurrentValue:
    @staticmethod
    def forward(y: Tensor, score: Tensor, v: Tensor, *, save: bool) -> tuple[Tensor, None]:
        total = torch.empty_like(y)
        Tiling(y, SINGLE_TILE).launch(kernels.own_value_kernel, y, score, v, (total,))
        return total, None

    @staticmethod
    def backward(y: Tensor, score: Tensor, v: Tensor, *, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        gradients = _allocate_like(score, v)
        Tiling(y, SINGLE_TILE).launch(kernels.own_value_kernel, *d_outputs, score, v, gradients)
        return [*d_outputs, *gradients]
