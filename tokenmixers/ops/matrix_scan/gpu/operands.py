"""Tensor-core products at the precision that `ChunkConfig.operands` names."""

import triton
import triton.language as tl

from tokenmixers.ops.gpu.precision import IS_INTERPRETED, round_mantissa

# Masks two 16-bit values at once, without predicates, which ptxas spills. In each half of a register, the biased
# differences have bit 15 set if start <= column < stop, and prmt copies that bit over the half.
_MASK_PAIR = """{{
    .reg .b32 low, high;
    sub.s32 low, $2, $3;  add.s32 low, low, 0x80008000;
    sub.s32 high, $4, $2;  add.s32 high, high, 0x7FFF7FFF;
    and.b32 low, low, high;  prmt.b32 low, low, low, 0xBB99;  and.b32 $0, low, {values};
}}"""
_MASK_VALUES = tl.constexpr(_MASK_PAIR.format(values="$1"))
_MASK_BFLOAT16_ONES = tl.constexpr(_MASK_PAIR.format(values="0x3F803F80"))


@triton.jit
def to_half(x: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """`x` rounded to bfloat16 or float16."""
    if IS_INTERPRETED and tl.bfloat16 == DTYPE:
        x = round_mantissa(x.to(tl.float32), 16)  # The interpreter cannot multiply bfloat16.
    elif CONFIG.is_nvidia and not IS_INTERPRETED and x.dtype == tl.float32:
        # LLVM would move a plain cast ahead of a mask, and then convert and pack the values one by one.
        if tl.bfloat16 == DTYPE:
            x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, True, 2)
        else:
            x = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.float16, True, 2)
    else:
        x = x.to(DTYPE)
    return x


@triton.jit
def to_operand(x: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """`x` with exactly the value that the tensor cores will multiply."""
    if CONFIG.operands == "bfloat16":
        x = to_half(x, tl.bfloat16, CONFIG)
    elif CONFIG.operands == "tf32" and x.dtype == tl.float32:
        x = round_mantissa(x, 13)  # The tensor cores would truncate, and that bias accumulates.
    else:
        x = x.to(tl.float32)
    return x


@triton.jit
def to_inverse_operand(x: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """bfloat16 is too coarse for wkv7's inverse. float16 has the digits of TF32, and no decay there exceeds 1."""
    return x if CONFIG.operands == "float32" else to_half(x, tl.float16, CONFIG)


@triton.jit
def _split_tf32(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`x` rounded to TF32, and the remainder. A NaN survives in the remainder."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return rounded, x - rounded


@triton.jit
def dot(x: tl.tensor, y: tl.tensor, accumulator: tl.tensor | None, CONFIG: tl.constexpr) -> tl.tensor:
    """accumulator + x y, in float32."""
    if CONFIG.operands == "float32" and CONFIG.is_nvidia and not IS_INTERPRETED:
        # Triton's "tf32x3" takes twice as many instructions to split an operand.
        x, x_remainder = _split_tf32(x)
        y, y_remainder = _split_tf32(y)
        accumulator = tl.dot(x_remainder, y, accumulator, input_precision="tf32")
        accumulator = tl.dot(x, y_remainder, accumulator, input_precision="tf32")
    return tl.dot(x, y, accumulator, input_precision="tf32" if CONFIG.is_nvidia else "ieee")


@triton.jit
def compute_remainder(x: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """What `to_operand` rounds away, as an operand. A second product with it restores the lost digits."""
    x = x.to(tl.float32)
    return to_operand(x - to_operand(x, CONFIG), CONFIG)


@triton.jit
def keep_columns(
    x: tl.tensor, start: tl.tensor | None, stop: tl.tensor | None, CONFIG: tl.constexpr, ONES: tl.constexpr = False
) -> tl.tensor:
    """Zero each row of a (chunk_size, chunk_size) matrix outside the columns start <= column < stop.

    `start` and `stop` are (chunk_size, 1), or None for no limit. With ONES, the values of x are taken to be 1.
    """
    row, column = get_pair_indices(CONFIG)
    start = tl.zeros_like(row) if start is None else start
    stop = tl.full(row.shape, CONFIG.chunk_size, tl.int32) if stop is None else stop
    if CONFIG.is_nvidia and not IS_INTERPRETED and x.dtype.primitive_bitwidth == 16:
        arguments = [x, column.to(tl.int16), start.to(tl.int16), stop.to(tl.int16)]
        x = tl.inline_asm_elementwise(
            _MASK_BFLOAT16_ONES if ONES else _MASK_VALUES, "=r,r,r,r,r", arguments, x.dtype, True, 2
        )
    else:
        x = tl.where((start <= column) & (column < stop), 1.0 if ONES else x, 0.0).to(x.dtype)
    return x


@triton.jit
def sum_rows(selection: tl.tensor, x: tl.tensor, accumulator: tl.tensor | None, CONFIG: tl.constexpr) -> tl.tensor:
    """accumulator + selection x: cumulative sums on the tensor cores.

    `x` is split into bfloat16 terms, whose products with 0 and 1 are exact.
    """
    TERM_COUNT: tl.constexpr = 1 if x.dtype == tl.bfloat16 else 3 if CONFIG.operands == "float32" else 2
    for _ in tl.static_range(TERM_COUNT - 1):
        x = x.to(tl.float32)
        term = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        accumulator = tl.dot(selection, to_half(term, tl.bfloat16, CONFIG), accumulator)
        x -= term
    return tl.dot(selection, to_half(x, tl.bfloat16, CONFIG), accumulator)


@triton.jit
def get_pair_indices(CONFIG: tl.constexpr, SHIFT: tl.constexpr = 0) -> tuple[tl.tensor, tl.tensor]:
    """The row (chunk_size, 1) and the column (1, chunk_size) of a matrix over pairs of tokens, shifted right."""
    tokens = tl.arange(0, CONFIG.chunk_size) >> SHIFT
    if CONFIG.is_nvidia and not IS_INTERPRETED:
        # Triton 3.6's LLVM vectorizes arithmetic on these indices and corrupts one lane. The mov hides them from it.
        tokens = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tokens], tl.int32, True, 1)
    return tokens[:, None], tokens[None, :]
