"""The product of a few rows with a large weight."""

from torch import Tensor

from tokenmixers.ops.cpu.launch import choose_thread_count, run_tasks
from tokenmixers.ops.decode.cpu_kernels import STREAM_COUNT, VECTOR_TYPE, multiply_rows


def apply_few_rows_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x (..., I) times the transpose of weight (O, I), which is contiguous."""
    (outputs, inputs), x = weight.shape, x.contiguous()
    y, tasks = x.new_empty(*x.shape[:-1], outputs), -(-outputs // STREAM_COUNT)
    run_tasks(
        multiply_rows, choose_thread_count(tasks, weight.numel()), tasks, VECTOR_TYPE, x.numel() // inputs,
        x.data_ptr(), inputs, weight.data_ptr(), inputs, outputs, y.data_ptr(), outputs,
    )  # fmt: skip
    return y
