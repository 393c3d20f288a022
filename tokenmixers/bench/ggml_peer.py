"""llama.cpp's WKV kernels, through the `ggml-python` package, which builds them for the machine."""

import ctypes
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


class GgmlScan:
    """One forward pass as a ggml graph. Its decays are exponentiated and its output allocated beforehand."""

    def __init__(self, ggml: ModuleType, inputs: Sequence[Tensor], state: Tensor | None) -> None:
        r, k, v, log_w, *others = inputs
        batch, length, heads, size = r.shape
        self._ggml = ggml
        self._input_tensors: list[Tensor] = []  # ggml holds raw pointers into these.
        self._context = ggml.ggml_init(ggml.ggml_init_params(mem_size=16 << 20, mem_buffer=None, no_alloc=True))
        weakref.finalize(self, ggml.ggml_free, self._context)
        state = r.new_zeros(batch, heads, size, size) if state is None else state
        r_, k_, v_, w_ = (self._wrap_tensor(x.flatten(0, 1)) for x in (r, k, v, log_w.exp()))
        if len(others) == 1:
            u_, state_ = self._wrap_tensor(others[0]), self._wrap_tensor(state.flatten(1))
            result = ggml.ggml_rwkv_wkv6(self._context, k_, v_, r_, u_, w_, state_)
        else:
            a_, b_ = (self._wrap_tensor(x.flatten(0, 1)) for x in others)
            result = ggml.ggml_rwkv_wkv7(self._context, r_, w_, k_, v_, a_, b_, self._wrap_tensor(state.mT.flatten(1)))
        self._output = r.new_zeros(v.numel() + state.numel())
        self._y = self._output[: v.numel()].view(batch, length, heads, size)
        result.contents.data = self._output.data_ptr()
        self._graph = ggml.ggml_new_graph(self._context)
        ggml.ggml_build_forward_expand(self._graph, result)
        self._plan = ggml.ggml_graph_plan(self._graph, torch.get_num_threads(), None)
        self._work = (ctypes.c_uint8 * self._plan.work_size)()
        self._plan.work_data = self._work

    def _wrap_tensor(self, x: Tensor) -> Any:
        self._input_tensors.append(x.contiguous())
        sizes = (ctypes.c_int64 * x.dim())(*reversed(x.shape))
        tensor = self._ggml.ggml_new_tensor(self._context, self._ggml.GGML_TYPE_F32, x.dim(), sizes)
        tensor.contents.data = self._input_tensors[-1].data_ptr()
        return tensor

    def __call__(self) -> list[Tensor]:
        self._ggml.ggml_graph_compute(self._graph, ctypes.pointer(self._plan))
        return [self._y]
