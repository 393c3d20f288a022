"""The Triton kernel of wkv6 and wkv7, in the form that `ops/define.py` specifies. docs/triton.md has the design."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.gpu import launch as launcher
from tokenmixers.ops.gpu.launch import get_device_limits, get_pointer, is_amd
from tokenmixers.ops.matrix_scan.gpu.config import (
    MIN_TILE,
    LaunchConfig,
    create_config,
    create_launch_config,
    get_record_dtype,
    get_tiling,
    pad_to_tile,
)
from tokenmixers.ops.matrix_scan.gpu.gradients import gradient_kernel
from tokenmixers.ops.matrix_scan.gpu.prepare import prepare_kernel
from tokenmixers.ops.matrix_scan.gpu.scan import scan_kernel, single_token_kernel


def get_config(*arguments: Any) -> LaunchConfig:
    r, _, v, log_w, _, a, _, state, _, _, return_state, seq_idx = arguments
    (batch, length, head_count, key_size), limits = r.shape, get_device_limits(r.device)
    max_chunk_size = get_tiling(key_size, v.dtype).chunk_size
    has_chunks = length > max_chunk_size
    config = create_config(
        key_size,
        v.shape[3],
        v.dtype,
        chunk_size=min(max_chunk_size, pad_to_tile(length)),
        has_removal=a is not None,
        reads_state=has_chunks or state is not None,
        writes_state=has_chunks or return_state,
        has_constant_decay=log_w.dim() == 2,
        has_sequence_ids=seq_idx is not None,
        allow_tf32=v.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        is_nvidia=not is_amd(),
        shared_memory_bytes=limits.shared_memory_bytes,
    )
    return create_launch_config(config, has_chunks, batch * head_count, limits)


def allocate_saved(*arguments: Any) -> Tensor:
    """The records of all chunks in each direction. The size is arithmetic on T, so that a symbolic T gets no guard."""
    r, _, v, _, _, a, _, state, _, bidirectional, return_state, _ = arguments
    (batch, length, head_count, key_size), value_size = r.shape, int(v.shape[3])
    max_chunk_size = get_tiling(int(key_size), v.dtype).chunk_size

    def get_record_size(chunk_size: int, has_chunks: bool) -> int:
        flags = (a is not None, has_chunks or state is not None, has_chunks or return_state)
        return create_config(int(key_size), value_size, v.dtype, chunk_size, *flags).record.size

    chunk_size, size = MIN_TILE, get_record_size(MIN_TILE, False)
    while chunk_size <= max_chunk_size:
        if chunk_size < max_chunk_size:
            larger = get_record_size(2 * chunk_size, False)
        else:
            larger = get_record_size(chunk_size, True) * ((length - 1) // chunk_size + 1)
        exceeds_chunk = torch.sym_min(1, (length - 1) // chunk_size)
        size, chunk_size = size + exceeds_chunk * (larger - get_record_size(chunk_size, False)), 2 * chunk_size
    return v.new_empty((1 + bidirectional, batch * head_count * size), dtype=get_record_dtype(v.dtype))


def _count_chunks(v: Tensor, config: LaunchConfig) -> int:
    batch, length, head_count, _ = v.shape
    return batch * head_count * -(-length // config.chunk.chunk_size)


def _get_key_pointers(r: Tensor, k: Tensor, log_w: Tensor, a: Tensor | None, b: Tensor | None) -> tuple[Tensor, ...]:
    return (r, k, log_w, r, k) if a is None or b is None else (r, k, log_w, a, b)


def _launch_scan(
    config: LaunchConfig, values: Tensor, outputs: Tensor, initial: Tensor | None, final: Tensor | None,
    mask: Tensor | None, records: Tensor, record_size: int, d_states: Tensor | None, direction: int, save: bool,
) -> None:  # fmt: skip
    """The forward scan, or with `d_states` the backward scan."""
    batch, length, head_count, _ = values.shape
    launcher.launch(
        scan_kernel, batch * head_count * (config.chunk.padded_value_size // config.scan_value_block),
        values, outputs, get_pointer(initial, values), get_pointer(final, values),
        get_pointer(mask, values, torch.bool), records, record_size, records if d_states is None else d_states,
        int(initial is not None), int(final is not None), length, head_count, direction,
        BLOCK=config.scan_value_block, STAGES=config.scan_stages, BACKWARD=d_states is not None, SAVE=save,
        HAS_MASK=mask is not None, ACCUMULATE=direction == 1, CONFIG=config.chunk,
    )  # fmt: skip


def forward(*arguments: Any, save: bool, config: LaunchConfig) -> tuple[list[Tensor], Tensor | None]:
    r, k, v, log_w, u, a, b, state, mask, bidirectional, return_state, seq_idx = arguments
    (batch, length, head_count, key_size), chunk = r.shape, config.chunk
    y = torch.empty_like(v)
    final = v.new_empty((batch, head_count, key_size, v.shape[3]), dtype=torch.float32) if return_state else None
    outputs = [y] if final is None else [y, final]
    inputs = (*_get_key_pointers(r, k, log_w, a, b), get_pointer(u, v), get_pointer(mask, v, torch.bool))
    if length == 1 and not save and not bidirectional:
        block = config.scan_value_block
        launcher.launch(
            single_token_kernel, batch * head_count * (chunk.padded_value_size // block),
            *inputs, v, y, get_pointer(state, v), get_pointer(final, v),
            int(mask is not None), int(state is not None), int(return_state), head_count, BLOCK=block, CONFIG=chunk,
        )  # fmt: skip
        return outputs, None

    chunk_count, record_size = _count_chunks(v, config), chunk.record.size if save else chunk.record.inverse
    saved = v.new_empty((1 + (bidirectional and save), chunk_count * record_size), dtype=get_record_dtype(v.dtype))
    for direction in range(1 + bidirectional):
        records = saved[1] if direction and save else saved
        launcher.launch(
            prepare_kernel, chunk_count, *inputs, get_pointer(seq_idx, v, torch.int32), records, record_size,
            int(mask is not None), length, head_count, direction, int(save), CONFIG=chunk, num_warps=chunk.warps,
        )  # fmt: skip
        _launch_scan(config, v, y, state, final, mask, records, record_size, None, direction, save)
    return outputs, saved if save else None


def backward(*arguments: Any, saved: Tensor, d_outputs: Sequence[Any], config: LaunchConfig) -> list[Tensor | None]:
    r, k, v, log_w, u, a, b, state, mask, bidirectional, return_state, seq_idx = arguments
    (_, length, head_count, key_size), chunk = r.shape, config.chunk
    dy, d_final = d_outputs[0], d_outputs[1] if return_state else None
    dr, dk, dv, d_log_w = (torch.empty_like(x) for x in (r, k, v, log_w))
    da, db, d_state = (None if x is None else torch.empty_like(x) for x in (a, b, state))
    chunk_count, block_count = _count_chunks(v, config), chunk.padded_value_size // chunk.gradient_value_block
    d_states = saved.new_empty(chunk_count * chunk.padded_key_size * chunk.padded_value_size * chunk.writes_state)
    partial_sums = None
    if u is not None:
        row_count = (1 + bidirectional) * block_count * chunk_count // head_count
        partial_sums = u.new_empty(row_count, 1 + chunk.has_constant_decay, head_count, key_size)

    for direction in range(1 + bidirectional):
        records = saved[1] if direction else saved
        _launch_scan(config, dy, dv, d_final, d_state, mask, records, chunk.record.size, d_states, direction, True)
        for block in range(block_count):
            launcher.launch(
                gradient_kernel, chunk_count,
                *_get_key_pointers(r, k, log_w, a, b), get_pointer(u, v), get_pointer(mask, v, torch.bool), v, dy,
                *_get_key_pointers(dr, dk, d_log_w, da, db), get_pointer(partial_sums, v),
                get_pointer(seq_idx, v, torch.int32), records, d_states,
                int(mask is not None), length, head_count, direction, block,
                ACCUMULATE=direction + block > 0, CONFIG=chunk, num_warps=chunk.warps,
            )  # fmt: skip

    du = None
    if partial_sums is not None:
        sums = partial_sums.sum(0)
        # The outputs of a registered op must not share memory.
        du, d_log_w = sums[0], sums[1].to(log_w.dtype, copy=True) if chunk.has_constant_decay else d_log_w
    return [dr, dk, dv, d_log_w, du, da, db, d_state]
