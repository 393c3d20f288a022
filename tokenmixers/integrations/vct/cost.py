"""Counting the multiply-accumulate operations (MACs) of decoding."""

import math
from collections.abc import Callable

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

from tokenmixers.integrations.coding import Distribution
from tokenmixers.integrations.vct.model import EntropyModel, Window


class _HooklessTracker(ModuleTracker):
    """Registers no global hooks, with which the model would take its unfused paths and do more arithmetic."""

    def __enter__(self) -> "_HooklessTracker":
        return self

    def __exit__(self, *_: object) -> None:
        pass


def count_macs(function: Callable[[], object]) -> int:
    """Count the MACs of matrix products, convolutions, attention and recurrences, but no element-wise ops."""
    ops = torch.ops.tokenmixers
    cell_formula = _create_scan_formula(lambda weight, *_: math.prod(weight))
    formulas = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops,
        ops.wkv4: _create_wkv_formula(value_index=1, passes=4),  # two sums, updated and read
        ops.wkv6: _create_wkv_formula(value_index=2, passes=2),  # write and read
        ops.wkv7: _create_wkv_formula(value_index=2, passes=4),  # also look up and remove
        ops.short_convolution: _create_scan_formula(lambda taps, *_: math.prod(taps)),
        ops.selective_scan: _create_scan_formula(lambda _, A, *__: 2 * math.prod(A)),  # write and read
        ops.diagonal_scan: _create_scan_formula(lambda w, *_: 3 * math.prod(w)),  # rotate (4) and write (2)
        ops.relu_scan: cell_formula,
        ops.tanh_scan: cell_formula,
        ops.gru_scan: cell_formula,
    }
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    counter.mod_tracker = _HooklessTracker()
    with torch.no_grad(), counter:
        function()
    return counter.get_total_flops() // 2


def count_macs_per_block(model: EntropyModel, recompute: bool = False) -> int:
    """Count the MACs of decoding one block that has all its context frames.

    With `recompute`, count as VCT's public implementations decode: T_sep for each previous frame, and then T_joint and
    all of T_cur for each token.
    """
    config, zeros = model.config, model.cur_position.new_zeros
    symbols, mask = zeros(1, config.window**2, config.latent_channels), zeros(1, config.window**2, 1)
    block, log_step, frame_count = model.crop_block(symbols), zeros(1, 1, 1), config.context_frames
    windows: list[Window] = []
    window_macs = count_macs(lambda: windows.append(model.encode_window(symbols, mask, log_step))) if frame_count else 0

    def stream_block() -> None:
        context, state = model.compute_context(windows * frame_count, log_step), None
        for index in range(config.block**2):
            _, state = model.decode_token(context, block, index, state, _read_zeros)

    def recompute_token() -> None:
        context = model.compute_context(windows * frame_count, log_step)
        model.decode_token(context, block, 0, None, _read_zeros, recompute=True)

    if recompute:
        return frame_count * window_macs + config.block**2 * count_macs(recompute_token)
    return window_macs + count_macs(stream_block)


def _read_zeros(distribution: Distribution) -> Tensor:
    return torch.zeros_like(distribution.mean)


def _count_attention_flops(query: Size, key: Size, value: Size, *_: object, **__: object) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _create_wkv_formula(value_index: int, passes: int) -> Callable[..., int]:
    """`passes` MACs for each token and element of the state, in each direction."""

    def count_flops(*arguments: Size, **_: object) -> int:
        key, value = arguments[value_index - 1 : value_index + 1]
        bidirectional = next(bool(argument) for argument in arguments if isinstance(argument, bool))
        return 2 * passes * math.prod(value) * (key[-1] if len(key) == 4 else 1) * (1 + bidirectional)

    return count_flops


def _create_scan_formula(count_token_macs: Callable[..., int]) -> Callable[..., int]:
    """For an op on tokens (B, T, C). `count_token_macs` takes the shapes of its other arguments."""
    return lambda tokens, *others, **_: 2 * tokens[0] * tokens[1] * count_token_macs(*others)
