"""Launchers for the Triton kernels of the ops in the parent package. `shift.py` has those of the token shift."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.gpu import launch as launcher
from tokenmixers.ops.gpu.partial_sums import launch_and_sum
from tokenmixers.ops.gpu.tiles import TileConfig, Tiling, get_product_dtype
from tokenmixers.ops.rwkv_elementwise.gpu import head_kernels, pointwise_kernels
from tokenmixers.ops.rwkv_elementwise.gpu.low_rank import backpropagate_product, prepare_product

FINCH_DECAY_FORWARD = TileConfig(elements=4096, max_tiles=4, stages=2, min_rows=16)
FINCH_DECAY_BACKWARD = TileConfig(max_tiles=8)
VALUE_RESIDUAL_FORWARD = TileConfig(elements=2048, max_tiles=8, stages=2, min_rows=16)
VALUE_RESIDUAL_BACKWARD = TileConfig(elements=2048, max_tiles=8, stages=2, min_rows=16)
GOOSE_UPDATE_FORWARD = TileConfig(elements=2048, max_tiles=8, stages=2, min_rows=16)
GOOSE_UPDATE_BACKWARD = TileConfig(max_tiles=16, stages=2, min_rows=16)
GOOSE_OUTPUT_FORWARD = TileConfig(elements=2048, max_tiles=8, stages=2, min_rows=16)
GOOSE_OUTPUT_BACKWARD = TileConfig(max_tiles=16, stages=2, min_rows=16)
NORM_FORWARD = TileConfig()
NORM_BACKWARD = TileConfig(max_tiles=8)
_ELEMENTS_PER_PROGRAM = 2048


def _get_log_decay_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of log_w beside keys of `dtype`.

    A relative error e in log_w changes a decay exp(sum of log_w) by at most 0.37 e, so bfloat16 adds less error than
    rounding the keys does. float16 lacks the range for a slow decay and for its gradient.
    """
    return dtype if dtype == torch.bfloat16 else torch.float32


def _launch_pointwise(kernel: Any, x: Tensor, *args: Any) -> None:
    programs = -(-x.numel() // _ELEMENTS_PER_PROGRAM)
    launcher.launch(kernel, programs, x, *args, x.numel(), BLOCK=_ELEMENTS_PER_PROGRAM)


def _cast_tensors(inputs: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> tuple[Tensor, ...]:
    outputs = tuple(torch.empty_like(x, dtype=dtype) for x, dtype in zip(inputs, dtypes, strict=True))
    sizes = tuple(x.numel() for x in inputs)
    kernel, programs = pointwise_kernels.cast_kernel, -(-max(sizes) // _ELEMENTS_PER_PROGRAM)
    launcher.launch(kernel, programs, inputs[0], tuple(inputs), outputs, sizes, BLOCK=_ELEMENTS_PER_PROGRAM)
    return outputs


class CastFactors:
    @staticmethod
    def forward(*factors: Tensor, save: bool) -> Any:
        return _cast_tensors(factors, [get_product_dtype(factors[0])] * len(factors)), None

    @staticmethod
    def backward(*factors: Tensor, saved: None, d_outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return _cast_tensors(d_outputs, [factor.dtype for factor in factors])


class SquaredRelu:
    @staticmethod
    def forward(x: Tensor, *, save: bool) -> Any:
        output = torch.empty_like(x)
        _launch_pointwise(pointwise_kernels.squared_relu_kernel, x, None, output)
        return output, None

    @staticmethod
    def backward(x: Tensor, *, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        dx = torch.empty_like(x)
        _launch_pointwise(pointwise_kernels.squared_relu_kernel, x, *d_outputs, dx)
        return [dx]


class SigmoidGate:
    @staticmethod
    def forward(r: Tensor, y: Tensor, *, save: bool) -> Any:
        output = torch.empty_like(y, dtype=torch.promote_types(r.dtype, y.dtype))
        _launch_pointwise(pointwise_kernels.sigmoid_gate_forward_kernel, r, y, output)
        return output, None

    @staticmethod
    def backward(r: Tensor, y: Tensor, *, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        gradients = [torch.empty_like(r), torch.empty_like(y)]
        _launch_pointwise(pointwise_kernels.sigmoid_gate_backward_kernel, r, y, *d_outputs, *gradients)
        return gradients


class FinchDecay:
    @staticmethod
    def forward(hidden: Tensor, weight: Tensor, bias: Tensor, *, save: bool) -> Any:
        log_w = hidden.new_empty(*hidden.shape[:2], len(bias), dtype=_get_log_decay_dtype(hidden.dtype))
        tiling = Tiling(log_w, FINCH_DECAY_FORWARD)
        *product, rank = prepare_product(hidden, weight, tiling)
        tiling.launch(pointwise_kernels.finch_decay_forward_kernel, *product, bias, log_w, RANK=rank)
        return log_w, log_w

    @staticmethod
    def backward(hidden: Tensor, weight: Tensor, bias: Tensor, *, saved: Tensor, d_outputs: Sequence[Tensor]) -> Any:
        d_decay, kernel = torch.empty_like(saved, dtype=hidden.dtype), pointwise_kernels.finch_decay_backward_kernel
        d_bias = launch_and_sum(Tiling(saved, FINCH_DECAY_BACKWARD), kernel, [bias], saved, *d_outputs, d_decay)
        return [*backpropagate_product(d_decay, hidden, weight), *d_bias]


class ValueResidual:
    @staticmethod
    def forward(v: Tensor, v_first: Tensor, hidden: Tensor, v2: Tensor, v0: Tensor, *, save: bool) -> Any:
        tiling, output = Tiling(v, VALUE_RESIDUAL_FORWARD), torch.empty_like(v)
        *product, rank = prepare_product(hidden, v2, tiling)
        tiling.launch(pointwise_kernels.value_residual_forward_kernel, v, v_first, *product, v0, output, RANK=rank)
        return output, None

    @staticmethod
    def backward(
        v: Tensor, v_first: Tensor, hidden: Tensor, v2: Tensor, v0: Tensor, *, saved: None, d_outputs: Sequence[Tensor]
    ) -> list[Tensor]:
        tiling, kernel = Tiling(v, VALUE_RESIDUAL_BACKWARD), pointwise_kernels.value_residual_backward_kernel
        *product, rank = prepare_product(hidden, v2, tiling)
        dv, dv_first, d_logit = torch.empty_like(v), torch.empty_like(v_first), torch.empty_like(v, dtype=hidden.dtype)
        d_v0 = launch_and_sum(
            tiling, kernel, [v0], v, v_first, *product, v0, *d_outputs, dv, dv_first, d_logit, RANK=rank
        )
        return [dv, dv_first, *backpropagate_product(d_logit, hidden, v2), *d_v0]


def _prepare_update(arguments: Sequence[Tensor], config: TileConfig) -> tuple[Tiling, list[Any], dict[str, int]]:
    """The tiling, and the leading arguments and the constants that both of `goose_update`'s kernels take."""
    r, k, decay_hidden, w2, rate_hidden, a2, *parameters = arguments
    tiling = Tiling(k, config)
    *decay, decay_rank = prepare_product(decay_hidden, w2, tiling)
    *rate, rate_rank = prepare_product(rate_hidden, a2, tiling)
    return tiling, [r, k, *decay, *rate, tuple(parameters)], {"DECAY_RANK": decay_rank, "RATE_RANK": rate_rank}


class GooseUpdate:
    @staticmethod
    def forward(*arguments: Tensor, save: bool) -> Any:
        (r, k), (tiling, inputs, ranks) = arguments[:2], _prepare_update(arguments, GOOSE_UPDATE_FORWARD)
        outputs = [
            torch.empty_like(k, dtype=dtype) for dtype in (k.dtype, _get_log_decay_dtype(k.dtype), k.dtype, k.dtype)
        ]
        bonus = k.new_empty(*k.shape[:3], 1, dtype=torch.float32)
        tiling.launch(head_kernels.goose_update_forward_kernel, *inputs, *outputs, bonus, **ranks)
        return (r, *outputs, bonus), None

    @staticmethod
    def backward(*arguments: Tensor, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        r, k, decay_hidden, w2, rate_hidden, a2, *parameters = arguments
        tiling, inputs, ranks = _prepare_update(arguments, GOOSE_UPDATE_BACKWARD)
        dr, dk, d_decay, d_rate = (torch.empty_like(k, dtype=x.dtype) for x in (r, k, decay_hidden, rate_hidden))
        inputs += [tuple(d_outputs[:-1]), d_outputs[-1], dr, dk, d_decay, d_rate]
        d_parameters = launch_and_sum(tiling, head_kernels.goose_update_backward_kernel, parameters, *inputs, **ranks)
        d_factors = (*backpropagate_product(d_decay, decay_hidden, w2), *backpropagate_product(d_rate, rate_hidden, a2))
        return [dr, dk, *d_factors, *d_parameters]


class NormalizeAndGate:
    @staticmethod
    def forward(y: Tensor, gate: Tensor, weight: Tensor, bias: Tensor, *, save: bool) -> Any:
        output, kernel = torch.empty_like(gate, dtype=y.dtype), head_kernels.norm_forward_kernel
        Tiling(y, NORM_FORWARD).launch(kernel, y, gate, None, (weight, bias), None, None, output, RANK=0)
        return output, None

    @staticmethod
    def backward(
        y: Tensor, gate: Tensor, *parameters: Tensor, saved: None, d_outputs: Sequence[Tensor]
    ) -> list[Tensor]:
        gradients, tiling = [torch.empty_like(y), torch.empty_like(gate)], Tiling(y, NORM_BACKWARD)
        inputs = (y, gate, None, parameters, None, None, *d_outputs, *gradients, None, None)
        return gradients + launch_and_sum(tiling, head_kernels.norm_backward_kernel, parameters, *inputs, RANK=0)


class GooseOutput:
    @staticmethod
    def forward(
        y: Tensor, bonus: Tensor, v: Tensor, hidden: Tensor, g2: Tensor, *parameters: Tensor, save: bool
    ) -> Any:
        tiling, output = Tiling(y, GOOSE_OUTPUT_FORWARD), y.new_empty(*y.shape[:2], g2.shape[1])
        *gate, rank = prepare_product(hidden, g2, tiling)
        tiling.launch(head_kernels.norm_forward_kernel, y, *gate, parameters, bonus, v, output, RANK=rank)
        return output, None

    @staticmethod
    def backward(*arguments: Tensor, saved: None, d_outputs: Sequence[Tensor]) -> list[Tensor]:
        (y, bonus, v, hidden, g2), parameters = arguments[:5], arguments[5:]
        tiling = Tiling(y, GOOSE_OUTPUT_BACKWARD)
        *gate, rank = prepare_product(hidden, g2, tiling)
        dy, d_bonus, dv = (torch.empty_like(x) for x in (y, bonus, v))
        d_gate = torch.empty_like(y, dtype=hidden.dtype)
        inputs = (y, *gate, parameters, bonus, v, *d_outputs, dy, d_gate, d_bonus, dv)
        d_parameters = launch_and_sum(tiling, head_kernels.norm_backward_kernel, parameters, *inputs, RANK=rank)
        return [dy, d_bonus, dv, *backpropagate_product(d_gate, hidden, g2), *d_parameters]
