"""The Triton kernels of `discretize_modes`. A program takes all modes of a block of channels."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmixers.ops.diagonal_scan.gpu_complex import conjugate, load_complex, multiply, store_complex
from tokenmixers.ops.gpu import launch as launcher
from tokenmixers.ops.gpu.precision import exp
from tokenmixers.ops.gpu.tiles import load_tile, store_tile

_MODES, _CHANNELS = tl.constexpr(16), tl.constexpr(8)


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    """exp(x) - 1, by its Taylor series where the subtraction would cancel."""
    series = 1 + x / 8
    for n in tl.static_range(7, 1, -1):
        series = 1 + series * x * (1 / n)
    return tl.where(tl.abs(x) < 0.5, x * series, exp(x) - 1)


@triton.jit(do_not_specialize=["modes", "channels"])
def discretize_kernel(
    w: tl.tensor, c: tl.tensor, inputs: tl.tuple, gradients: tl.tuple, modes: tl.int32, channels: tl.int32
) -> None:
    """Write w and c. If `gradients` is not empty, read the gradients of w and c instead, and write the inputs'."""
    dt, A_log, A_imag, C = inputs
    channel = tl.program_id(0) * _CHANNELS + tl.arange(0, _CHANNELS)[None, :]
    step, d_step = load_tile(dt + channel, channel < channels), tl.zeros((_MODES, _CHANNELS), tl.float32)
    for first_mode in range(0, modes, _MODES):
        mode = first_mode + tl.arange(0, _MODES)[:, None]
        offset, in_bounds = mode * channels + channel, (mode < modes) & (channel < channels)
        layout = (offset, in_bounds, modes * channels)
        a, b = -exp(load_tile(A_log + offset, in_bounds)), load_tile(A_imag + offset, in_bounds)
        shrink, sine, half_sine = _expm1(step * a), tl.sin(step * b), tl.sin(step * b / 2)
        change = (shrink - 2 * (1 + shrink) * half_sine * half_sine, (1 + shrink) * sine)  # w - 1
        decay, inverse_A = (1 + change[0], change[1]), (a / (a * a + b * b), -b / (a * a + b * b))
        hold, readout = multiply(change, inverse_A), load_complex(C, 0, layout)
        readout = (2 * readout[0], 2 * readout[1])
        if len(gradients) == 0:
            store_complex(w, 0, layout, decay)
            store_complex(c, 0, layout, multiply(readout, hold))
        else:
            dw, dc = load_complex(w, 0, layout), load_complex(c, 0, layout)
            d_change = multiply(conjugate(multiply(readout, inverse_A)), dc)
            d_exponent = multiply(conjugate(decay), (dw[0] + d_change[0], dw[1] + d_change[1]))
            d_divisor = multiply(conjugate(hold), d_change)
            d_step += a * d_exponent[0] + b * d_exponent[1]
            store_tile(gradients[1] + offset, a * (step * d_exponent[0] - d_divisor[0]), in_bounds)
            store_tile(gradients[2] + offset, step * d_exponent[1] - d_divisor[1], in_bounds)
            store_complex(gradients[3], 0, layout, multiply((2 * hold[0], -2 * hold[1]), dc))
    if len(gradients) > 0:
        store_tile(gradients[0] + channel, tl.sum(d_step, 0, keep_dims=True), channel < channels)


def _launch_discretization(inputs: tuple[Tensor, ...], w: Tensor, c: Tensor, gradients: tuple[Tensor, ...]) -> None:
    launcher.launch(discretize_kernel, triton.cdiv(w.shape[2], _CHANNELS.value), w, c, inputs, gradients, *w.shape[1:])


def forward(*inputs: Tensor, save: bool) -> tuple[tuple[Tensor, Tensor], None]:
    w, c = (torch.empty_like(inputs[3], dtype=torch.float32) for _ in range(2))
    _launch_discretization(inputs, w, c, ())
    return (w, c), None


def backward(*inputs: Tensor, saved: None, d_outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    gradients = tuple(torch.empty_like(x) for x in inputs)
    _launch_discretization(inputs, d_outputs[0], d_outputs[1], gradients)
    return gradients
