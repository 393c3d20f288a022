"""Runs Numba kernels on tensors, on PyTorch's threads."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from tokenmixers.ops.cpu.disk_cache import cache_on_disk
from tokenmixers.ops.cpu.parallel import PARALLEL_FOR_ADDRESS, run_in_parallel

# Annotations for kernel code, whose types exist only inside Numba. An `Array` or a `Pointer` may be None.
Array: TypeAlias = Any
Pointer: TypeAlias = Any
Vector: TypeAlias = Any

_JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
kernel = register_jitable(**_JIT_OPTIONS)
"""Marks a function for `run_tasks`. It cannot allocate, so scratch memory is an argument, indexed by thread."""
inlined = register_jitable(forceinline=True, **_JIT_OPTIONS)
"""Marks a function that kernels call."""

_MIN_WORK_PER_THREAD = 200_000  # In multiply-adds. Below this, waking a thread costs more than it saves.
_OPS_DIRECTORY = Path(__file__).parents[1]


def list_sources(kernel_path: Path) -> list[Path]:
    """The files that a kernel's cache key covers: `ops/cpu/`, and its op's directory without the GPU code."""
    op_directory = _OPS_DIRECTORY / kernel_path.relative_to(_OPS_DIRECTORY).parts[0]
    paths = {*Path(__file__).parent.glob("*.py"), *op_directory.rglob("*.py")}
    return sorted(path for path in paths if not path.relative_to(_OPS_DIRECTORY).parts[1].startswith("gpu"))


@functools.cache
def _compile_kernel(body: Callable[..., None]) -> Callable[..., None]:
    def run_body(parallel_for_address: int, thread_count: int, task_count: int, args: tuple[object, ...]) -> None:
        run_in_parallel(parallel_for_address, body, (thread_count, task_count, args))  # type: ignore[call-arg]

    dispatcher = numba.njit(run_body, nogil=True)
    sources = b"".join(map(Path.read_bytes, list_sources(Path(inspect.getfile(body)))))
    cache_on_disk(dispatcher, body.__name__, body.__module__.encode() + sources)
    return dispatcher


def choose_thread_count(task_count: int, work: int) -> int:
    """The number of threads for tasks that total about `work` multiply-adds."""
    return max(1, min(torch.get_num_threads(), task_count, work // _MIN_WORK_PER_THREAD))


def _to_array(x: Tensor) -> np.ndarray:
    """Converts an alias of x, because `x.numpy()` would make the storage non-resizable, and FSDP resizes it."""
    return from_dlpack(to_dlpack(x)).numpy()


def run_tasks(body: Callable[..., None], thread_count: int, task_count: int, *args: object) -> None:
    """Call `body(thread, first_task, stop_task, *args)` on each thread, with the tensors converted to arrays."""
    arrays = tuple([_to_array(x) if isinstance(x, Tensor) else x for x in args])
    _compile_kernel(body)(PARALLEL_FOR_ADDRESS, thread_count, task_count, arrays)
