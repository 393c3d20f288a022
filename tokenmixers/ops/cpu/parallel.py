"""A parallel loop for Numba code that runs on PyTorch's intra-op thread pool.

Numba's `parallel=True` would start Numba's own threading layer. With GNU OpenMP, that layer terminates every forked
child that uses it afterwards, such as a DataLoader worker whose dataset has its own Numba code.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenmixers.ops.cpu.simd import flush_denormals, restore_denormals
from tokenmixers.utils.torch_private import EXTENSION_PATH

# The symbols are in a dependency of the extension. dlsym searches dependencies, but Windows does not.
_torch_library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else EXTENSION_PATH)
PARALLEL_FOR_ADDRESS = ctypes.cast(_torch_library.torch_parallel_for, ctypes.c_void_p).value
"""`at::parallel_for` in PyTorch's stable C ABI. It is a run-time argument, since cached code must hold no address."""

# GNU OpenMP's threads do not survive a fork, and the child's next parallel region would wait for them forever.
# Pausing the runtime joins them, and each process then starts its own.
_OMP_PAUSE_SOFT = 1
if sys.platform == "linux" and hasattr(_torch_library, "omp_pause_resource_all"):
    os.register_at_fork(before=lambda: _torch_library.omp_pause_resource_all(_OMP_PAUSE_SOFT))

_I64 = ir.IntType(64)
_CALLBACK_TYPE = ir.FunctionType(ir.VoidType(), [_I64, _I64, cgutils.voidptr_t])  # begin, end, payload
_PARALLEL_FOR_TYPE = ir.FunctionType(  # begin, end, grain size, callback, payload
    ir.IntType(32), [_I64, _I64, _I64, _CALLBACK_TYPE.as_pointer(), cgutils.voidptr_t]
)


def _create_thread_loop(body: Callable[..., None]) -> Callable[[int, int, Any], None]:
    def run_threads(first_thread: int, stop_thread: int, payload: Any) -> None:
        thread_count, task_count, args = payload
        mode = flush_denormals()
        for thread in range(first_thread, stop_thread):
            body(thread, task_count * thread // thread_count, task_count * (thread + 1) // thread_count, *args)
        restore_denormals(mode)

    # Symbols are named after the function, and those of kernels cached by different processes must not collide.
    run_threads.__qualname__ = f"{body.__module__}.{body.__qualname__}.run_threads"
    return run_threads


@intrinsic
def run_in_parallel(_: Any, address: Any, body: Any, payload: Any) -> Any:
    """Call the kernel `body(thread, first_task, stop_task, *args)`, which must not raise, once for each thread.

    `address` is `PARALLEL_FOR_ADDRESS`, and `payload` is (thread_count, task_count, args).
    """
    loop_signature = types.void(types.int64, types.int64, payload)

    def generate_code(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        loop = context.compile_subroutine(builder, _create_thread_loop(body.typing_key), loop_signature)
        payload_pointer = cgutils.alloca_once_value(builder, values[2])

        callback = ir.Function(builder.module, _CALLBACK_TYPE, builder.module.get_unique_name("callback"))
        callback.linkage = "internal"
        callback_builder, (begin, end, opaque_pointer) = ir.IRBuilder(callback.append_basic_block()), callback.args
        loaded_payload = callback_builder.load(callback_builder.bitcast(opaque_pointer, payload_pointer.type))
        context.call_internal_no_propagate(callback_builder, loop.fndesc, loop_signature, [begin, end, loaded_payload])
        callback_builder.ret_void()

        parallel_for = builder.inttoptr(values[0], _PARALLEL_FOR_TYPE.as_pointer())
        thread_count = builder.extract_value(values[2], 0)
        opaque_payload = builder.bitcast(payload_pointer, cgutils.voidptr_t)
        builder.call(parallel_for, [_I64(0), thread_count, _I64(1), callback, opaque_payload])
        return context.get_dummy_value()

    return types.void(types.int64, body, payload), generate_code
