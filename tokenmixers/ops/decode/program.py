"""A list of instructions for one sample, which a Numba kernel runs on a batch with no Python between them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmixers.ops.cpu.launch import choose_thread_count, run_tasks
from tokenmixers.ops.cpu.memory import allocate_output
from tokenmixers.ops.cpu.parallel import PARALLEL_FOR_ADDRESS
from tokenmixers.ops.decode.cpu_kernels import LINEAR, MAX_OPERANDS, STREAM_COUNT, VECTOR_TYPE, run_instructions

_CACHE_LINE_FLOATS = 16


class Instruction(NamedTuple):
    """One op on the tensors of a trace. Each operand is a 2-D view, and the outputs are first."""

    opcode: int
    rows: int
    height: int
    width: int
    operands: Sequence[Tensor]


def get_storage_address(x: Tensor) -> int:
    """The key of the memory that x shares with its views."""
    return x.untyped_storage().data_ptr()


def is_contiguous_cpu_float32(x: object) -> bool:
    """Whether a kernel can read x from its address."""
    return (
        isinstance(x, Tensor)
        and type(x) in (Tensor, torch.nn.Parameter)
        and x.dtype == torch.float32
        and x.is_cpu
        and x.layout == torch.strided
        and x.is_contiguous()
        and x.data_ptr() != 0
    )


class Program:
    """Replays traced `instructions` on new inputs of any batch size.

    The kernel finds an operand by (region, offset, row stride, column stride), and a region of memory by (address,
    stride between samples). Region 0 is scratch memory for all intermediate results. Each input, output, constant and
    parameter is one more region, and the last two kinds have a stride of 0.

    The parameters are read in place and are not kept alive. Before each run, the caller must ensure that they still
    have the addresses, shapes and strides that they had in the trace.
    """

    def __init__(
        self,
        instructions: Sequence[Instruction],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        constants: Sequence[Tensor],
        parameters: Sequence[Tensor],
    ) -> None:
        self.input_shapes = [x.shape[1:] for x in inputs]
        self.output_shapes = [x.shape[1:] for x in outputs]
        self._constants = constants
        addresses = [get_storage_address(x) for x in (*inputs, *outputs, *constants, *parameters)]
        locations = {address: (region, 0) for region, address in enumerate(addresses, start=1)}
        scratch_size = _allocate_scratch(instructions, locations)
        strides = [x.numel() for x in (*inputs, *outputs)] + [0] * (len(constants) + len(parameters))
        self._regions = np.array([(0, scratch_size), *zip(addresses, strides, strict=True)], np.intp)
        self._instructions = np.array([instruction[:4] for instruction in instructions], np.intp)
        self._operands = np.zeros((len(instructions), MAX_OPERANDS, 4), np.intp)
        for row, instruction in zip(self._operands, instructions, strict=True):
            for index, x in enumerate(instruction.operands):
                region, offset = locations[get_storage_address(x)]
                row[index:] = region, offset + x.storage_offset(), *x.stride()  # Unused operands repeat the last one.
        self._schedules: dict[tuple[int, int], np.ndarray] = {}

    def accepts_inputs(self, inputs: Sequence[Tensor], batch_size: int) -> bool:
        return len(inputs) == len(self.input_shapes) and all(
            is_contiguous_cpu_float32(x) and x.shape == (batch_size, *shape)
            for x, shape in zip(inputs, self.input_shapes, strict=True)
        )

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """New output tensors, for inputs that pass `accepts_inputs`."""
        like, batch_size, regions = inputs[0], inputs[0].shape[0], self._regions.copy()
        outputs = [allocate_output(like, (batch_size, *shape)) for shape in self.output_shapes]
        scratch = allocate_output(like, (batch_size, int(regions[0, 1])))
        addresses = [x.data_ptr() for x in (scratch, *inputs, *outputs)]
        regions[: len(addresses), 0] = addresses
        tables = (self._instructions, self._operands, regions, self._get_schedule(batch_size))
        run_tasks(run_instructions, 1, 1, VECTOR_TYPE, PARALLEL_FOR_ADDRESS, *tables, batch_size)
        return outputs

    def _get_schedule(self, batch_size: int) -> np.ndarray:
        """The thread count and the task count of each instruction."""
        key = (batch_size, torch.get_num_threads())
        if key not in self._schedules:
            schedule = []
            for opcode, rows, height, width in self._instructions.tolist():
                tasks = -(-height // STREAM_COUNT) if opcode == LINEAR else batch_size
                schedule.append((choose_thread_count(tasks, batch_size * rows * height * width), tasks))
            self._schedules[key] = np.array(schedule, np.intp)
        return self._schedules[key]


def _allocate_scratch(instructions: Sequence[Instruction], locations: dict[int, tuple[int, int]]) -> int:
    """Add a (region, offset) for each storage that has none, and return the floats of scratch memory for one sample.

    An offset is reused after the last instruction that reads it, so that the scratch memory stays in cache.
    """
    last_uses = {get_storage_address(x): instruction for instruction in instructions for x in instruction.operands}
    free_offsets: dict[int, list[int]] = defaultdict(list)
    scratch_size = 0
    for instruction in instructions:
        sizes = {get_storage_address(x): x.untyped_storage().nbytes() // x.itemsize for x in instruction.operands}
        for address, size in sizes.items():
            if address not in locations:
                if not free_offsets[size]:
                    free_offsets[size].append(scratch_size)
                    scratch_size += -(-size // _CACHE_LINE_FLOATS) * _CACHE_LINE_FLOATS
                locations[address] = (0, free_offsets[size].pop())
        for address, size in sizes.items():
            region, offset = locations[address]
            if region == 0 and last_uses[address] is instruction:
                free_offsets[size].append(offset)
    return scratch_size
