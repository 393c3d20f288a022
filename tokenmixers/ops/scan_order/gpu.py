"""The Triton kernel of `split_directions` and `merge_directions`. Each one's gradient is the other's transfer."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmixers.ops.gpu import launch as launcher
from tokenmixers.ops.gpu.tiles import load_tile, store_tile

_ROWS, _COLUMNS = tl.constexpr(8), tl.constexpr(256)
Tensors = tuple[Tensor, ...]


@triton.jit(do_not_specialize=["token_count", "length"])
def reorder_kernel(
    _device_tensor: tl.tensor, originals: tl.tuple, rightward: tl.tuple, leftward: tl.tuple, widths: tl.tuple,
    mask: tl.tensor | None, ranks: tl.tensor | None, token_count: tl.int64, length: tl.int32,
    MERGE: tl.constexpr, ZERO_PADDING: tl.constexpr,
) -> None:  # fmt: skip
    """Copy each of `originals` to both orders, or with MERGE write the sum of both to it. An order may be empty."""
    token = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    has_token, start = token < token_count, token // length * length
    if mask is None:
        is_read, right, left = has_token, token, 2 * start + length - 1 - token
    else:
        is_valid, rank = tl.load(mask + token, has_token, False), tl.load(ranks + token, has_token, 0)
        count = tl.load(ranks + start + length - 1, has_token, 0)
        right = tl.where(is_valid, start + rank - 1, token + count - rank)
        left = tl.where(is_valid, start + count - rank, right)
        is_read = is_valid if ZERO_PADDING else has_token
    for i in tl.static_range(len(originals)):
        for first_column in range(0, widths[i], _COLUMNS):
            column = first_column + tl.arange(0, _COLUMNS)[None, :]
            in_bounds, read_mask = has_token & (column < widths[i]), is_read & (column < widths[i])
            if MERGE:
                total = load_tile(rightward[i] + right * widths[i] + column, read_mask)
                if len(leftward) > 0:
                    total += load_tile(leftward[i] + left * widths[i] + column, read_mask)
                store_tile(originals[i] + token * widths[i] + column, total, in_bounds)
            else:
                values = tl.load(originals[i] + token * widths[i] + column, read_mask, 0.0)
                if len(rightward) > 0:
                    tl.store(rightward[i] + right * widths[i] + column, values, in_bounds)
                if len(leftward) > 0:
                    tl.store(leftward[i] + left * widths[i] + column, values, in_bounds)


def _launch_reorder(originals: Tensors, rightward: Tensors, leftward: Tensors, *indices: Any, **constants: Any) -> None:
    (batch, length, _), widths = originals[0].shape, tuple(x.shape[2] for x in originals)
    arguments = (originals[0], originals, rightward, leftward, widths, *indices, batch * length, length)
    launcher.launch(reorder_kernel, triton.cdiv(batch * length, _ROWS.value), *arguments, **constants)


def _split_directions(originals: Tensors, mask: Any, ranks: Any, bidirectional: bool, zero_padding: bool) -> Tensors:
    rightward = () if mask is None else tuple(map(torch.empty_like, originals))
    leftward = tuple(map(torch.empty_like, originals)) if bidirectional else ()
    _launch_reorder(originals, rightward, leftward, mask, ranks, MERGE=False, ZERO_PADDING=zero_padding)
    return (rightward or originals) + leftward


def _merge_directions(rightward: Tensors, leftward: Tensors, mask: Any, ranks: Any, zero_padding: bool) -> Tensors:
    originals = tuple(map(torch.empty_like, rightward))
    _launch_reorder(originals, rightward, leftward, mask, ranks, MERGE=True, ZERO_PADDING=zero_padding)
    return originals


class SplitDirections:
    @staticmethod
    def forward(x: Tensor, mask: Any, ranks: Any, bidirectional: bool, *others: Tensor, save: bool) -> Any:
        return _split_directions((x, *others), mask, ranks, bidirectional, zero_padding=True), None

    @staticmethod
    def backward(x: Tensor, mask: Any, ranks: Any, _: bool, *others: Tensor, saved: None, d_outputs: Any) -> Any:
        count, d_outputs = 1 + len(others), tuple(d_outputs)
        dx, *d_others = _merge_directions(d_outputs[:count], d_outputs[count:], mask, ranks, zero_padding=True)
        return [dx, None, None, None, *d_others]


class MergeDirections:
    @staticmethod
    def forward(rightward: Tensor, leftward: Tensor | None, mask: Any, ranks: Any, *, save: bool) -> Any:
        return _merge_directions(
            (rightward,), () if leftward is None else (leftward,), mask, ranks, zero_padding=False
        )[0], None

    @staticmethod
    def backward(_: Tensor, leftward: Any, mask: Any, ranks: Any, *, saved: None, d_outputs: Sequence[Tensor]) -> Any:
        return _split_directions(tuple(d_outputs), mask, ranks, leftward is not None, zero_padding=False)
