"""The compile-time constants of the wkv6 and wkv7 kernels, and the table of tile sizes."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tokenmixers.ops.gpu.launch import DeviceLimits

MIN_TILE = 16
"""The smallest side of a tensor-core product."""
_VALUE_BLOCK = 64
_WIDE_VALUES_SHARED_BYTES = 160 * 1024
"""Shared memory with which `gradient_kernel` takes twice `_VALUE_BLOCK` channels in bfloat16."""
_SCAN_SCRATCH_BYTES = 16 * 1024
"""Shared memory that the scan needs besides its pipeline."""


class ChunkTiling(NamedTuple):
    chunk_size: int
    key_block: int
    """Key channels in each product that accumulates scores."""
    gradient_key_block: int
    scan_value_block: int
    warps: int = 4
    """For a whole chunk. A shorter sequence gets fewer."""


# By the padded key size, then by whether operands are bfloat16. float32 operands take twice the shared memory.
TILINGS = {
    (64, True): ChunkTiling(64, 64, 16, 64),
    (64, False): ChunkTiling(32, 64, 64, 64),
    (128, True): ChunkTiling(64, 64, 16, 64),
    (128, False): ChunkTiling(32, 64, 32, 32),
    (256, True): ChunkTiling(64, 64, 16, 32),
    (256, False): ChunkTiling(32, 64, 32, 16),
}


@dataclass(frozen=True)
class RecordLayout:
    """Offsets, in operands, within the record that is stored for each chunk. `prepare.py` defines the fields."""

    scores: int
    queries: int
    keys: int
    transition: int
    header: int
    """float32: the decay applied before the update (K,), the decay applied after it (K,), and the is_mild flag."""
    inverse: int
    """This field and the later ones exist only if there will be a backward pass."""
    ak: int
    rb: int
    state: int
    size: int


@dataclass(frozen=True)
class ChunkConfig:
    key_size: int
    value_size: int
    padded_key_size: int
    padded_value_size: int
    chunk_size: int
    chunk_levels: int
    """log2(chunk_size)."""
    key_block: int
    gradient_key_block: int
    gradient_value_block: int
    """Wider values take one launch of `gradient_kernel` for each block."""
    warps: int
    has_removal: bool
    """True for wkv7, which has a and b. False for wkv6, which has u."""
    has_dense_transition: bool
    """Whether the K x K transition matrix is stored, or its two (chunk_size, K) factors."""
    has_constant_decay: bool
    """True for Eagle, whose log_w is (H, K)."""
    has_sequence_ids: bool
    reads_state: bool
    """False if there is one chunk and no initial state."""
    writes_state: bool
    """False if there is one chunk and no final state."""
    operands: str
    """What the tensor cores multiply: bfloat16, tf32 or float32."""
    max_exponent: float
    is_nvidia: bool
    record: RecordLayout


class LaunchConfig(NamedTuple):
    """`ChunkConfig`, and the constants that only the scan depends on."""

    chunk: ChunkConfig
    scan_value_block: int
    scan_stages: int


def pad_to_tile(size: int) -> int:
    return max(MIN_TILE, 1 << (size - 1).bit_length())


def get_tiling(key_size: int, dtype: torch.dtype) -> ChunkTiling:
    return TILINGS[max(64, pad_to_tile(key_size)), dtype == torch.bfloat16]


def get_record_dtype(dtype: torch.dtype) -> torch.dtype:
    """float16 has too little range for operands that are scaled by the decay."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


@functools.cache
def create_config(
    key_size: int, value_size: int, dtype: torch.dtype, chunk_size: int, has_removal: bool, reads_state: bool,
    writes_state: bool, has_constant_decay: bool = False, has_sequence_ids: bool = False, allow_tf32: bool = False,
    is_nvidia: bool = True, shared_memory_bytes: int = 0,
) -> ChunkConfig:  # fmt: skip
    """The record's layout depends on none of the arguments that have defaults."""
    tiling = get_tiling(key_size, dtype)
    padded_key_size = pad_to_tile(key_size)
    value_block = min(_VALUE_BLOCK, pad_to_tile(value_size))
    padded_value_size = -(-value_size // value_block) * value_block
    if dtype == torch.bfloat16 and shared_memory_bytes >= _WIDE_VALUES_SHARED_BYTES:
        value_block = math.gcd(padded_value_size, 2 * _VALUE_BLOCK)
    has_dense_transition = padded_key_size <= min(chunk_size, tiling.key_block)

    key_tile, score_tile = chunk_size * padded_key_size, chunk_size * chunk_size
    transition = padded_key_size**2 if has_dense_transition else 2 * key_tile
    header = (2 * padded_key_size + 32) * 4 // get_record_dtype(dtype).itemsize
    field_sizes = [
        score_tile,
        key_tile * reads_state,
        key_tile * writes_state,
        transition * (has_removal and reads_state and writes_state),
        header,
        *[score_tile * has_removal] * 3,
        padded_key_size * padded_value_size * reads_state,
    ]
    operands = "bfloat16" if dtype == torch.bfloat16 else "tf32" if dtype == torch.float16 or allow_tf32 else "float32"
    return ChunkConfig(
        key_size=key_size,
        value_size=value_size,
        padded_key_size=padded_key_size,
        padded_value_size=padded_value_size,
        chunk_size=chunk_size,
        chunk_levels=chunk_size.bit_length() - 1,
        key_block=min(tiling.key_block, padded_key_size),
        gradient_key_block=min(tiling.gradient_key_block, padded_key_size),
        gradient_value_block=value_block,
        warps=tiling.warps * chunk_size // tiling.chunk_size,
        has_removal=has_removal,
        has_dense_transition=has_dense_transition,
        has_constant_decay=has_constant_decay,
        has_sequence_ids=has_sequence_ids,
        reads_state=reads_state,
        writes_state=writes_state,
        operands=operands,
        # exp(48) leaves 17 decimal orders of float32 for the data. At 24, an exponent is accurate to 1e-6.
        max_exponent=24.0 if operands == "float32" else 48.0,
        is_nvidia=is_nvidia,
        record=RecordLayout(*(sum(field_sizes[:index]) for index in range(len(field_sizes) + 1))),
    )


def create_launch_config(
    config: ChunkConfig, has_chunks: bool, sequence_count: int, limits: DeviceLimits
) -> LaunchConfig:
    """The scan's tiles for `sequence_count` = B H independent scans."""
    dtype = torch.bfloat16 if config.operands == "bfloat16" else torch.float32
    block = min(get_tiling(config.key_size, dtype).scan_value_block, config.gradient_value_block)
    if not has_chunks:
        return LaunchConfig(config, block, 1)
    program_count = sequence_count * config.padded_value_size // block
    if 4 * program_count <= limits.multiprocessor_count:
        block = MIN_TILE
    # Two programs on a multiprocessor hide each other's latency. A single one needs a deeper pipeline.
    stage_bytes = (config.record.inverse + config.chunk_size * block) * dtype.itemsize
    max_stages = (limits.shared_memory_bytes - _SCAN_SCRATCH_BYTES) // stage_bytes
    stages = min(max_stages, 2 if program_count > limits.multiprocessor_count else 4)
    return LaunchConfig(config, block, max(1, stages))
