"""The Triton kernel of `rotate_pairs`. Its backward pass is the inverse rotation."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tokenmixers.ops.gpu import launch as launcher
from tokenmixers.ops.gpu.tiles import load_tile, round_up_to_tile, store_tile

ACCEPTS_STRIDES = True
_ELEMENTS_PER_PROGRAM = 512


@triton.jit(do_not_specialize=["token_count", "angle_rows", "length", "head_count"])
def rotate_kernel(
    cosines: tl.tensor, sines: tl.tensor, inputs: tl.tuple, outputs: tl.tuple, strides: tl.tuple,
    token_count: tl.int64, angle_rows: tl.int64, length: tl.int64, head_count: tl.int32,
    SIGN: tl.constexpr, PAIRS: tl.constexpr, HEAD_SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes all heads of ROWS tokens, which share their sines and cosines."""
    token, pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    in_bounds = (token < token_count) & (pair < PAIRS)
    angle_offset = token % angle_rows * PAIRS + pair
    cos, sin = load_tile(cosines + angle_offset, in_bounds), load_tile(sines + angle_offset, in_bounds) * SIGN
    source = token // length * strides[0] + token % length * strides[1] + pair
    target = token * head_count * HEAD_SIZE + pair
    for _ in range(head_count):
        for n in tl.static_range(len(inputs)):
            first = load_tile(inputs[n] + source, in_bounds)
            second = load_tile(inputs[n] + source + PAIRS, in_bounds)
            store_tile(outputs[n] + target, first * cos - second * sin, in_bounds)
            store_tile(outputs[n] + target + PAIRS, first * sin + second * cos, in_bounds)
            for start in tl.static_range(2 * PAIRS, HEAD_SIZE, COLUMNS):
                is_copied = (token < token_count) & (start + pair < HEAD_SIZE)
                tl.store(outputs[n] + target + start, tl.load(inputs[n] + source + start, is_copied), is_copied)
        source += strides[2]
        target += HEAD_SIZE


def _rotate_pairs(q: Tensor, k: Tensor, angles: Tensor, sign: int) -> tuple[Tensor, ...]:
    cos, sin = angles.cos().contiguous(), angles.sin().contiguous()
    if q.shape == k.shape and q.stride() == k.stride():
        return _launch_rotation((q, k), cos, sin, sign)
    return _launch_rotation((q,), cos, sin, sign) + _launch_rotation((k,), cos, sin, sign)


def _launch_rotation(inputs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, sign: int) -> tuple[Tensor, ...]:
    """`inputs` have equal shapes and strides."""
    (batch, length, head_count, head_size), pairs = inputs[0].shape, cos.shape[2]
    outputs, columns = tuple(x.new_empty(x.shape) for x in inputs), round_up_to_tile(pairs)
    rows, sizes = max(1, _ELEMENTS_PER_PROGRAM // columns), (batch * length, len(cos) * length, length, head_count)
    arguments = (cos, sin, inputs, outputs, inputs[0].stride()[:3], *sizes)
    constants = {"SIGN": sign, "PAIRS": pairs, "HEAD_SIZE": head_size, "ROWS": rows, "COLUMNS": columns}
    launcher.launch(rotate_kernel, triton.cdiv(batch * length, rows), *arguments, **constants)
    return outputs


def forward(q: Tensor, k: Tensor, angles: Tensor, *, save: bool) -> Any:
    return _rotate_pairs(q, k, angles, 1), None


def backward(q: Tensor, k: Tensor, angles: Tensor, *, saved: None, d_outputs: Sequence[Tensor]) -> Any:
    return _rotate_pairs(d_outputs[0], d_outputs[1], angles, -1)
