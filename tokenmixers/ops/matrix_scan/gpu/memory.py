"""Addressing: which tokens a chunk holds, and the loads and stores of its tiles. Tiles are (tokens, channels)."""

from typing import NamedTuple

import triton
import triton.language as tl

from tokenmixers.ops.gpu.precision import cast_for_store
from tokenmixers.ops.matrix_scan.gpu.operands import to_operand


class KeyInputs(NamedTuple):
    """The inputs that have K channels: pointers, tiles or gradients. In wkv6, a and b repeat r and k and are unused."""

    r: tl.tensor
    k: tl.tensor
    log_w: tl.tensor
    a: tl.tensor
    b: tl.tensor


class ChunkIndex(NamedTuple):
    """One chunk of one head, with its tokens in scan order. A row is one head of one token."""

    head: tl.tensor
    first_token: tl.tensor  # int64, an index into (B T,)
    token_step: tl.tensor  # -1 in the reverse direction
    first_row: tl.tensor  # int64
    row_offsets: tl.tensor  # (chunk_size, 1)
    is_valid: tl.tensor  # (chunk_size, 1), False for padding and past the end of the sequence
    record_index: tl.tensor  # int64


class Boundaries(NamedTuple):
    """Which connections remain in a chunk of packed sequences."""

    sequence_start: tl.tensor  # (chunk_size, 1): the first token of the chunk that is in the same sequence
    reads_state: tl.tensor  # (chunk_size, 1)
    writes_state: tl.tensor  # (chunk_size, 1)
    keeps_state: tl.tensor


@triton.jit
def locate_chunk(
    sample: tl.tensor, head: tl.tensor, index: tl.tensor, length: tl.tensor, head_count: tl.tensor,
    is_reversed: tl.tensor, mask: tl.tensor, has_mask: tl.tensor, CONFIG: tl.constexpr,
) -> ChunkIndex:  # fmt: skip
    """Chunk number `index` in scan order."""
    start, step, tokens = index * CONFIG.chunk_size, 1 - 2 * is_reversed, tl.arange(0, CONFIG.chunk_size)[:, None]
    first_token = sample.to(tl.int64) * length + tl.where(is_reversed != 0, length - 1 - start, start)
    is_valid = tokens < length - start
    is_valid &= tl.load(mask + first_token + tokens * step, is_valid & has_mask, 1) != 0
    record_index = (sample.to(tl.int64) * tl.cdiv(length, CONFIG.chunk_size) + index) * head_count + head
    first_row = first_token * head_count + head
    return ChunkIndex(head, first_token, step, first_row, tokens * (step * head_count), is_valid, record_index)


@triton.jit
def split_program_id(length: tl.tensor, head_count: tl.tensor, CONFIG: tl.constexpr) -> tuple:
    """(sample, head, chunk index) in a grid with one program for each chunk. Adjacent programs read adjacent rows."""
    chunk_count, program = tl.cdiv(length, CONFIG.chunk_size), tl.program_id(0)
    return program // head_count // chunk_count, program % head_count, program // head_count % chunk_count


@triton.jit
def load_boundaries(
    sequence_ids: tl.tensor, chunk: ChunkIndex, index: tl.tensor, length: tl.tensor, CONFIG: tl.constexpr
) -> Boundaries:
    if CONFIG.has_sequence_ids:
        last = tl.minimum(length - index * CONFIG.chunk_size, CONFIG.chunk_size) - 1
        sequence_ids += chunk.first_token
        ids = tl.load(sequence_ids + tl.minimum(tl.arange(0, CONFIG.chunk_size), last) * chunk.token_step)
        previous_id = tl.load(sequence_ids - tl.minimum(index, 1) * chunk.token_step)
        last_id = tl.load(sequence_ids + last * chunk.token_step)
        rows = ids[:, None]
        tokens = tl.arange(0, CONFIG.chunk_size)[None, :]
        start = tl.min(tl.where(rows == ids[None, :], tokens, CONFIG.chunk_size), 1, keep_dims=True)
        boundaries = Boundaries(start, rows == previous_id, rows == last_id, previous_id == last_id)
    else:
        true = tl.full((), 1, tl.int1)
        boundaries = Boundaries(tl.full((), 0, tl.int32), true, true, true)
    return boundaries


@triton.jit
def _locate_tile(
    pointer: tl.tensor, chunk: ChunkIndex, start: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple:
    channels = start + tl.arange(0, BLOCK)[None, :]
    return pointer + chunk.first_row * SIZE + (chunk.row_offsets * SIZE + channels), channels < SIZE


@triton.jit
def load_tokens(
    pointer: tl.tensor, chunk: ChunkIndex, start: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Channels start to start + BLOCK of a (B, T, H, SIZE) tensor, with zeros for padding."""
    pointers, has_channel = _locate_tile(pointer, chunk, start, SIZE, BLOCK)
    return tl.load(pointers, chunk.is_valid & has_channel, 0.0)


@triton.jit
def store_tokens(
    pointer: tl.tensor, x: tl.tensor, chunk: ChunkIndex, start: tl.tensor, token_count: tl.tensor,
    SIZE: tl.constexpr, ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    """Store, or add to what is stored. The sequence has `token_count` tokens from the start of the chunk."""
    pointers, has_channel = _locate_tile(pointer, chunk, start, SIZE, x.shape[1])
    in_bounds = (tl.arange(0, x.shape[0])[:, None] < token_count) & has_channel
    if ACCUMULATE:
        x += tl.load(pointers, in_bounds, 0.0)
    tl.store(pointers, cast_for_store(x, pointer), in_bounds)


@triton.jit
def load_parameter(
    pointer: tl.tensor, head: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """(1, BLOCK) of an (H, K) tensor."""
    channels = start + tl.arange(0, BLOCK)[None, :]
    return tl.load(pointer + head * CONFIG.key_size + channels, channels < CONFIG.key_size, 0.0)


@triton.jit
def load_key_inputs(
    pointers: KeyInputs, chunk: ChunkIndex, start: tl.tensor, BLOCK: tl.constexpr, CONFIG: tl.constexpr
) -> KeyInputs:
    if CONFIG.has_constant_decay:
        log_w = tl.where(chunk.is_valid, load_parameter(pointers.log_w, chunk.head, start, BLOCK, CONFIG), 0.0)
    else:
        log_w = load_tokens(pointers.log_w, chunk, start, CONFIG.key_size, BLOCK)
    r = load_tokens(pointers.r, chunk, start, CONFIG.key_size, BLOCK)
    k = load_tokens(pointers.k, chunk, start, CONFIG.key_size, BLOCK)
    a, b = r, k
    if CONFIG.has_removal:
        a = load_tokens(pointers.a, chunk, start, CONFIG.key_size, BLOCK)
        b = load_tokens(pointers.b, chunk, start, CONFIG.key_size, BLOCK)
    return KeyInputs(r, k, log_w, a, b)


@triton.jit
def get_matrix_offsets(ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def load_matrix(
    pointer: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """An operand that `store_matrix` stored."""
    x = tl.load(pointer + get_matrix_offsets(ROWS, COLUMNS, STRIDE))
    return to_operand(x, CONFIG) if CONFIG.operands == "bfloat16" else x


@triton.jit
def store_matrix(pointer: tl.tensor, operand: tl.tensor, STRIDE: tl.constexpr, is_enabled: tl.tensor = None) -> None:
    tl.store(pointer + get_matrix_offsets(operand.shape[0], operand.shape[1], STRIDE), operand, is_enabled)


@triton.jit
def get_header(record: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return (record + CONFIG.record.header).to(tl.pointer_type(tl.float32))


@triton.jit
def locate_d_state(d_states: tl.tensor, chunk: ChunkIndex, CONFIG: tl.constexpr) -> tl.tensor:
    return d_states + chunk.record_index * CONFIG.padded_key_size * CONFIG.padded_value_size


@triton.jit
def locate_inverse(record: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The inverse is float16 in a bfloat16 record."""
    pointer = record + CONFIG.record.inverse
    return pointer.to(tl.pointer_type(tl.float16)) if CONFIG.operands == "bfloat16" else pointer
