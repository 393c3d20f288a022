"""Records the PyTorch ops of one decoding step as a `Program`.

The step runs once, on one sample, under a dispatch mode. Our elementwise ops then run their PyTorch definitions, and
our scans call their registered ops. A view takes no instruction, since an operand has an offset and strides.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.decode import cpu_kernels as opcodes
from tokenmixers.ops.decode.program import Instruction, Program, get_storage_address
from tokenmixers.ops.wkv4.reference import scan_tokens as scan_wkv4_tokens
from tokenmixers.utils.torch_private import TorchDispatchMode, tree_leaves


class UnsupportedOpError(Exception):
    """A `Program` cannot represent an op or an operand, so the caller must run the step in PyTorch."""


def trace_program(
    step: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], parameters: Sequence[Tensor]
) -> Program:
    """Trace `step(*inputs)`, which must treat each sample independently and read no tensors but these.

    Args:
        step: returns new tensors (B, ...).
        inputs: float32 CPU tensors (B, ...).
        parameters: the contiguous float32 CPU weights that `step` may read.

    Raises:
        UnsupportedOpError: if `step` cannot be replayed.
    """
    with torch.inference_mode():  # In this mode, composite ops such as `linear` reach the tracer undecomposed.
        inputs = [x[:1].clone(memory_format=torch.contiguous_format) for x in inputs]
        with _Tracer(inputs, parameters) as tracer:
            outputs = step(*inputs)
    if len({get_storage_address(x) for x in outputs} & tracer.result_addresses) < len(outputs) or not all(
        x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes() for x in outputs
    ):
        raise UnsupportedOpError("Each output must be contiguous, and have a new storage of its own.")
    return Program(tracer.instructions, inputs, outputs, list(tracer.constants.values()), parameters)


def _decompose_layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *_: bool
) -> Tensor:
    if shape != [x.shape[-1]]:
        raise UnsupportedOpError(f"layer_norm must cover the last axis only, got normalized_shape={shape}.")
    centered = x - x.sum(-1, keepdim=True) / shape[0]
    y = centered / (centered.square().sum(-1, keepdim=True) / shape[0] + eps).sqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _decompose_wkv4(*arguments: Any) -> tuple[Tensor | None, ...]:
    return *scan_wkv4_tokens(*arguments[:8]), None


# Ops in terms of other ops, which are traced in turn.
_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "neg": lambda x: x * -1.0,
    "square": lambda x: x * x,
    "relu": lambda x: x.clamp(min=0.0),
    "silu": lambda x: x * x.sigmoid(),
    "tanh": lambda x: (x + x).sigmoid() * 2.0 - 1.0,
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "addcmul": lambda x, y, z: x + y * z,
    "layer_norm": _decompose_layer_norm,
    "wkv4": _decompose_wkv4,
}
# Each op's opcode and its number of arguments. With more, as in `add(x, y, alpha=2)`, it is not supported.
_ELEMENTWISE_OPS = {
    "clone": (opcodes.COPY, 1),
    "add": (opcodes.ADD, 2),
    "sub": (opcodes.SUBTRACT, 2),
    "rsub": (opcodes.SUBTRACT, 2),
    "mul": (opcodes.MULTIPLY, 2),
    "div": (opcodes.DIVIDE, 2),
    "maximum": (opcodes.MAXIMUM, 2),
    "clamp": (opcodes.MAXIMUM, 2),
    "exp": (opcodes.EXP, 1),
    "sigmoid": (opcodes.SIGMOID, 1),
    "sqrt": (opcodes.SQRT, 1),
}


class _Tracer(TorchDispatchMode):
    """Runs each op, which checks its arguments and allocates its output, and appends its instructions."""

    def __init__(self, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.instructions: list[Instruction] = []
        self.constants: dict[float, Tensor] = {}
        self.parameter_addresses = set(map(get_storage_address, parameters))
        self.source_addresses = self.parameter_addresses | set(map(get_storage_address, inputs))
        self.result_addresses: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing Dynamo takes far longer than the trace.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name in _DECOMPOSITIONS and not kwargs:
            with self:
                return _DECOMPOSITIONS[name](*args)
        if name in ("zeros_like", "ones_like"):
            return self._get_constant(float(name == "ones_like")).expand_as(args[0])
        if name in ("wkv6", "wkv7"):
            return self._trace_matrix_scan(*args[:8])
        if op._schema.is_mutable:
            raise UnsupportedOpError(f"{op} modifies an argument.")
        out = op(*args, **kwargs)
        if name in _ELEMENTWISE_OPS and len(args) == _ELEMENTWISE_OPS[name][1] and not kwargs:
            self._trace_elementwise(_ELEMENTWISE_OPS[name][0], out, *(args[::-1] if name == "rsub" else args))
        elif name == "linear":
            self._trace_linear(out, *args)
        elif name == "sum" and args[1:] == ([-1], True):
            x = _view_rows(args[0], args[0].shape[-1])
            self._append_instruction(opcodes.SUM, (len(x), 1, x.shape[1]), [_view_rows(out, 1)], [x])
        elif name == "stack":
            for target, x in zip(out.unbind(*args[1:]), args[0], strict=True):
                self._trace_elementwise(opcodes.COPY, target, x)
        elif not all(_is_view_of(x, args[0]) for x in tree_leaves(out)):
            raise UnsupportedOpError(f"{op} has no instruction.")
        return out

    def _get_constant(self, value: float) -> Tensor:
        if value not in self.constants:
            self.constants[value] = torch.tensor(value, dtype=torch.float32, device="cpu")
            self.source_addresses.add(get_storage_address(self.constants[value]))
        return self.constants[value]

    def _append_instruction(
        self, opcode: int, sizes: tuple[int, int, int], outputs: list[Tensor], inputs: list[Tensor]
    ) -> None:
        for address in map(get_storage_address, inputs):
            if address not in self.source_addresses and address not in self.result_addresses:
                raise UnsupportedOpError("An operand is not an input, a parameter or an earlier result.")
        self.result_addresses.update(map(get_storage_address, outputs))
        self.instructions.append(Instruction(opcode, *sizes, outputs + inputs))

    def _trace_elementwise(self, opcode: int, out: Tensor, *args: Tensor | float) -> None:
        width = out.shape[-1]
        tensors = [x if isinstance(x, Tensor) else self._get_constant(x) for x in args]
        inputs = [_view_rows(x.expand_as(out), width, can_broadcast=True) for x in tensors]
        self._append_instruction(opcode, (out.numel() // width, 1, width), [_view_rows(out, width)], inputs)

    def _trace_linear(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        if x.numel() != x.shape[-1] or get_storage_address(weight) not in self.parameter_addresses:
            raise UnsupportedOpError("linear must take one row of x, and a weight that is a parameter.")
        # A low-rank factor is stored as (inputs, outputs), and arrives transposed.
        opcode, matrix = (opcodes.LINEAR, weight) if weight.is_contiguous() else (opcodes.VECTOR_MATRIX, weight.T)
        height, width = matrix.shape
        inputs = [_view_rows(x, x.numel()), _view_rows(matrix, height * width)]
        self._append_instruction(opcode, (1, height, width), [_view_rows(out, out.numel())], inputs)
        if bias is not None:
            self._trace_elementwise(opcodes.ADD, out, out, bias)

    def _trace_matrix_scan(
        self, r: Tensor, k: Tensor, v: Tensor, log_w: Tensor,
        u: Tensor | None, a: Tensor | None, b: Tensor | None, state: Tensor | None,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        """wkv6, which has u, or wkv7, which has a and b. The public functions have checked the shapes."""
        if state is None or r.shape[:2] != (1, 1):
            raise UnsupportedOpError(f"A scan must take a state and one token, got r of shape {tuple(r.shape)}.")
        y, next_state, w = (x.new_zeros(x.shape) for x in (v, state, log_w))
        self._trace_elementwise(opcodes.EXP, w, log_w)
        heads, key_size, value_size = state.shape[1:]
        y_rows, *rows = (
            _view_rows(x, x.numel() // heads) for x in (y, next_state, state, r, k, v, w, u, a, b) if x is not None
        )
        opcode = opcodes.WKV7 if u is None else opcodes.WKV6
        self._append_instruction(opcode, (heads, key_size, value_size), [y_rows, rows[0]], rows[1:])
        return y, next_state, None


def _view_rows(x: Tensor, width: int, can_broadcast: bool = False) -> Tensor:
    """x as (rows, width). Each row is contiguous, or with `can_broadcast` it may be one value with a stride of 0."""
    rows = x.reshape(-1, width)
    is_row_supported = width == 1 or rows.stride(1) == 1 or (can_broadcast and rows.stride(1) == 0)
    if not (x.dtype == torch.float32 and _is_view_of(rows, x) and is_row_supported):
        raise UnsupportedOpError(f"An operand is {x.dtype} with strides {x.stride()}, not float32 in rows of {width}.")
    return rows


def _is_view_of(x: object, base: object) -> bool:
    return isinstance(x, Tensor) and isinstance(base, Tensor) and get_storage_address(x) == get_storage_address(base)
