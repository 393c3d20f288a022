"""Explicit SIMD for Numba: a vector type that lives in registers, and pointers to the rows of arrays.

LLVM's auto-vectorizer keeps no accumulator in registers across a loop of unknown width, and does not vectorize exp.
These intrinsics do both, on any instruction set, for head sizes that are given at run time. A kernel creates one vector
of zeros, named `zero`, and passes it first to each function that creates vectors, which determines their type.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
_IS_X86 = llvmlite.binding.get_triple_parts(_TRIPLE).Arch == "x86_64"
# The backward kernels keep eight vectors live, in 32 registers or in 16.
_MAX_REGISTERS = 2 if _IS_X86 and REGISTER_BYTES < 64 else 4
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_CONTRACT_FLAGS = ("contract",)


def get_vector_width(size: int, itemsize: int) -> np.ndarray:
    """The `width` of `zeros` for rows of `size` values: an empty array whose rank is the number of registers.

    The rank is part of the array's Numba type, so each width gets its own compiled kernel.
    """
    register_count = -(-size * itemsize // REGISTER_BYTES)
    return np.empty((0,) * min(_MAX_REGISTERS, 1 << (register_count - 1).bit_length()))


def get_lane_count(width: np.ndarray, itemsize: int) -> int:
    """The number of values of `itemsize` bytes in a vector of `width`."""
    return width.ndim * REGISTER_BYTES // itemsize


class NumbaVector(types.Type):
    def __init__(self, dtype: Any, registers: int) -> None:
        self.dtype, self.registers = dtype, registers
        self.lanes = registers * REGISTER_BYTES * 8 // dtype.bitwidth
        self.suffix = f"v{self.lanes}f{dtype.bitwidth}"
        super().__init__(f"Vector({dtype}, {self.lanes})")

    @property
    def llvm(self) -> ir.VectorType:
        return ir.VectorType(ir.FloatType() if self.dtype.bitwidth == 32 else ir.DoubleType(), self.lanes)

    def create_constant(self, value: float) -> ir.Constant:
        return ir.Constant(self.llvm, [value] * self.lanes)


@register_model(NumbaVector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: NumbaVector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _define_intrinsic(resolve_types: Callable[..., Any]) -> Any:
    """An intrinsic from a function that maps argument types to (result type, emit_ir(builder, *values))."""

    def type_call(typing_context: Any, *args: types.Type) -> Any:
        result, emit_ir = resolve_types(*args)

        def generate_code(context: Any, builder: IRBuilder, _: Any, packed: Any) -> Any:
            builder.numba_context = context
            value = emit_ir(builder, *cgutils.unpack_tuple(builder, packed[0]))
            return context.get_dummy_value() if result is types.none else value

        return result(types.StarArgTuple.from_types(args)), generate_code

    type_call.__name__, type_call.__doc__ = resolve_types.__name__, resolve_types.__doc__
    return intrinsic(type_call)


def _call_llvm(builder: IRBuilder, name: str, result: ir.Type, *args: Value, **flags: object) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **flags)


def _shuffle_lanes(builder: IRBuilder, x: Value, y: Value, lanes: Sequence[int]) -> Value:
    return builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _broadcast_scalar(builder: IRBuilder, scalar: Value, count: int) -> Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _I32(0))
    return _shuffle_lanes(builder, single, single, [0] * count)


def _to_vector(builder: IRBuilder, value: Value, value_type: types.Type, vector: NumbaVector) -> Value:
    if isinstance(value_type, NumbaVector):
        return value
    scalar = builder.numba_context.cast(builder, value, value_type, vector.dtype)
    return _broadcast_scalar(builder, scalar, vector.lanes)


def _get_vector_address(builder: IRBuilder, vector: NumbaVector, pointer: Value, start: Value) -> Value:
    return builder.bitcast(builder.gep(pointer, [start]), vector.llvm.as_pointer())


def _build_lane_mask(builder: IRBuilder, vector: NumbaVector, start: Value, stop: Value) -> Value:
    count = _broadcast_scalar(builder, builder.trunc(builder.sub(stop, start), _I32), vector.lanes)
    return builder.icmp_signed("<", ir.Constant(count.type, list(range(vector.lanes))), count)


@_define_intrinsic
def zeros(like: types.Array, width: types.Array) -> Any:
    """A vector of zeros with the dtype of an array, and a width from `get_vector_width`."""
    vector = NumbaVector(like.dtype, width.ndim)
    return vector, lambda *_: vector.create_constant(0.0)


@_define_intrinsic
def count_lanes(vector: NumbaVector) -> Any:
    """The number of values in a vector."""
    return types.intp, lambda *_: _I64(vector.lanes)


@_define_intrinsic
def get_row(array: Any, *index: types.Type) -> Any:
    """A pointer to array[*index]. An axis of size 1 is broadcast. If `array` is None, so is the result."""
    if array is types.none:
        return types.none, lambda *_: None

    def emit_ir(builder: IRBuilder, value: Value, *positions: Value) -> Value:
        fields = builder.numba_context.make_array(array)(builder.numba_context, builder, value)
        offset = _I64(0)
        for axis, position in enumerate(positions):
            is_broadcast = builder.icmp_signed("==", builder.extract_value(fields.shape, axis), _I64(1))
            stride = builder.select(is_broadcast, _I64(0), builder.extract_value(fields.strides, axis))
            offset = builder.add(offset, builder.mul(position, stride))
        as_bytes = builder.bitcast(fields.data, cgutils.voidptr_t)
        return builder.bitcast(builder.gep(as_bytes, [offset]), fields.data.type)

    return types.CPointer(array.dtype), emit_ir


@_define_intrinsic
def get_pointer(like: types.Array, *_: types.Type) -> Any:
    """get_pointer(array, address, offset): a pointer with the array's dtype, `offset` values after `address`."""
    pointer = types.CPointer(like.dtype)
    return pointer, lambda builder, _, address, offset: builder.gep(
        builder.inttoptr(address, builder.numba_context.get_value_type(pointer)), [offset]
    )


@_define_intrinsic
def load(vector: NumbaVector, pointer: types.Type, start: types.Type, stop: types.Type | None = None) -> Any:
    """load(fill, pointer, start[, stop]): the values from `start` on, with those of `fill` from `stop` on."""

    def emit_ir(builder: IRBuilder, fill: Value, pointer: Value, start: Value, stop: Value | None = None) -> Value:
        address = _get_vector_address(builder, vector, pointer, start)
        if stop is None:
            return builder.load(address, align=1, typ=vector.llvm)
        in_bounds = _build_lane_mask(builder, vector, start, stop)
        name = f"llvm.masked.load.{vector.suffix}.p0"
        return _call_llvm(builder, name, vector.llvm, address, _I32(1), in_bounds, fill)

    return vector, emit_ir


@_define_intrinsic
def store(vector: NumbaVector, pointer: types.Type, start: types.Type, stop: types.Type | None = None) -> Any:
    """store(x, pointer, start[, stop]): write x from `start` on, up to but not including `stop`."""

    def emit_ir(builder: IRBuilder, x: Value, pointer: Value, start: Value, stop: Value | None = None) -> None:
        address = _get_vector_address(builder, vector, pointer, start)
        if stop is None:
            builder.store(x, address, align=1)
            return
        # On AMD processors without AVX-512 a masked store is microcoded, so whole vectors avoid it.
        is_whole = builder.icmp_signed(">=", builder.sub(stop, start), ir.Constant(start.type, vector.lanes))
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(x, address, align=1)
            with partial:
                name, in_bounds = (
                    f"llvm.masked.store.{vector.suffix}.p0",
                    _build_lane_mask(builder, vector, start, stop),
                )
                _call_llvm(builder, name, ir.VoidType(), x, address, _I32(1), in_bounds)

    return types.none, emit_ir


@_define_intrinsic
def prefetch(vector: NumbaVector, pointer: types.Type, start: types.Type) -> Any:
    """Prefetch one vector into the L1 cache. A None pointer is ignored."""

    def emit_ir(builder: IRBuilder, _: Value, value: Value, start: Value) -> None:
        if pointer is not types.none:
            for lane in range(0, vector.lanes, 512 // vector.dtype.bitwidth):
                line = builder.bitcast(builder.gep(value, [builder.add(start, _I64(lane))]), cgutils.voidptr_t)
                _call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))

    return types.none, emit_ir


def _define_arithmetic(python_operators: tuple[Any, ...], llvm_name: str) -> None:
    @_define_intrinsic
    def apply_operator(left: Any, right: Any) -> Any:
        vector = left if isinstance(left, NumbaVector) else right
        return vector, lambda builder, x, y: getattr(builder, llvm_name)(
            _to_vector(builder, x, left, vector), _to_vector(builder, y, right, vector), flags=_CONTRACT_FLAGS
        )

    def select_overload(x: types.Type, y: types.Type) -> Any:
        def call_intrinsic(x: types.Type, y: types.Type) -> Any:
            return apply_operator(x, y)

        return call_intrinsic if NumbaVector in (type(x), type(y)) else None

    for python_operator in python_operators:
        overload(python_operator)(select_overload)


_define_arithmetic((operator.add, operator.iadd), "fadd")
_define_arithmetic((operator.sub, operator.isub), "fsub")
_define_arithmetic((operator.mul, operator.imul), "fmul")
_define_arithmetic((operator.truediv,), "fdiv")


@_define_intrinsic
def where_greater(vector: NumbaVector, *_: NumbaVector) -> Any:
    """where_greater(x, y, a, b): a in the lanes where x > y, and b in the others."""
    return vector, lambda builder, x, y, a, b: builder.select(builder.fcmp_ordered(">", x, y), a, b)


@_define_intrinsic
def exp(vector: NumbaVector) -> Any:
    """exp(x), accurate to rounding error, as 2^n times a Taylor series. Subnormal results are flushed to 0."""
    info = np.finfo(str(vector.dtype))
    integers = ir.VectorType(ir.IntType(info.bits), vector.lanes)
    rounding_offset = 1.5 * 2.0**info.nmant  # Adding it leaves the nearest integer in the low bits.
    log2_high, log2_low = 0.693145751953125, 1.42860682030941723212e-6  # n log2_high is exact.

    def splat(value: float) -> ir.Constant:
        return vector.create_constant(float(info.dtype.type(value)))

    def emit_ir(builder: IRBuilder, x: Value) -> Value:
        def multiply_add(left: Value, right: Value, addend: Value) -> Value:
            return builder.fadd(builder.fmul(left, right, flags=_CONTRACT_FLAGS), addend, flags=_CONTRACT_FLAGS)

        rounded = multiply_add(x, splat(1 / math.log(2)), splat(rounding_offset))
        n = builder.fsub(rounded, splat(rounding_offset))
        rest = multiply_add(n, splat(-log2_low), multiply_add(n, splat(-log2_high), x))
        degree = 7 if info.bits == 32 else 13
        series = splat(1 / math.factorial(degree))
        for power in reversed(range(degree)):
            series = multiply_add(series, rest, splat(1 / math.factorial(power)))
        biased = builder.add(builder.bitcast(rounded, integers), ir.Constant(integers, info.maxexp - 1))
        scale = builder.bitcast(builder.shl(biased, ir.Constant(integers, info.nmant)), vector.llvm)
        result = builder.fmul(series, scale)
        result = builder.select(builder.fcmp_ordered("<", n, splat(info.minexp)), splat(0), result)
        return builder.select(builder.fcmp_ordered(">=", n, splat(info.maxexp)), splat(math.inf), result)

    return vector, emit_ir


@_define_intrinsic
def sum_lanes(vector: NumbaVector) -> Any:
    """The sum of the lanes."""
    element, name = vector.llvm.element, f"llvm.vector.reduce.fadd.{vector.suffix}"
    return vector.dtype, lambda builder, x: _call_llvm(builder, name, element, element(-0.0), x, fastmath=("reassoc",))


@_define_intrinsic
def store_dot(vector: NumbaVector, *_: types.Type) -> Any:
    """store_dot(x, y, pointer, i): store the partial sums of x . y in slot i, which is one register wide."""
    register = NumbaVector(vector.dtype, 1)

    def emit_ir(builder: IRBuilder, x: Value, y: Value, pointer: Value, slot: Value) -> None:
        partial = None
        for start in range(0, vector.lanes, register.lanes):
            part = range(start, start + register.lanes)
            product = builder.fmul(
                _shuffle_lanes(builder, x, x, part), _shuffle_lanes(builder, y, y, part), flags=_CONTRACT_FLAGS
            )
            partial = product if partial is None else builder.fadd(partial, product, flags=_CONTRACT_FLAGS)
        start = builder.mul(slot, _I64(register.lanes))
        builder.store(partial, _get_vector_address(builder, register, pointer, start), align=1)

    return types.none, emit_ir


@_define_intrinsic
def load_dots(vector: NumbaVector, *_: types.Type) -> Any:
    """load_dots(zero, pointer, i): the dot products that `store_dot` stored in slot i and the following slots.

    Reducing many slots together takes three instructions per slot, whereas reducing one takes eight.
    """
    register = NumbaVector(vector.dtype, 1)

    def emit_ir(builder: IRBuilder, _: Value, pointer: Value, first: Value) -> Value:
        base = builder.gep(pointer, [builder.mul(first, _I64(register.lanes))])
        slots = [_get_vector_address(builder, register, base, _I64(i * register.lanes)) for i in range(vector.lanes)]
        parts = [builder.load(address, align=1, typ=register.llvm) for address in slots]
        while len(parts) > 1:
            lane_indices = range(2 * parts[0].type.count)
            pairs = list(zip(parts[::2], parts[1::2], strict=True))
            if len(parts) > vector.registers:
                even, odd = lane_indices[::2], lane_indices[1::2]
                parts = [
                    builder.fadd(_shuffle_lanes(builder, x, y, even), _shuffle_lanes(builder, x, y, odd))
                    for x, y in pairs
                ]
            else:
                parts = [_shuffle_lanes(builder, x, y, lane_indices) for x, y in pairs]
        return parts[0]

    return vector, emit_ir


def _access_control_word(builder: IRBuilder, instruction: str, value: Value) -> Value:
    slot = cgutils.alloca_once_value(builder, value)
    if _IS_X86:
        _call_llvm(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), builder.bitcast(slot, cgutils.voidptr_t))
    return builder.load(slot)


@_define_intrinsic
def flush_denormals() -> Any:
    """Treat denormals as 0 on this thread, as x86 stalls on them. Returns the argument for `restore_denormals`."""

    def emit_ir(builder: IRBuilder) -> Value:
        previous = _access_control_word(builder, "stmxcsr", _I32(0))
        _access_control_word(builder, "ldmxcsr", builder.or_(previous, _I32(0x8040)))
        return previous

    return types.int32, emit_ir


@_define_intrinsic
def restore_denormals(_: types.Type) -> Any:
    return types.none, lambda builder, previous: _access_control_word(builder, "ldmxcsr", previous)
