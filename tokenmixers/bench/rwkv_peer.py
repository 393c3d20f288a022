"""The `rwkv` package, as the language models' test oracle and benchmark peer, and random weights for both."""

import contextlib
import importlib.util
import io
import os
import warnings
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.integrations.rwkv import RWKVConfig, RWKVLanguageModel


def load_package_model(path: Path, version: int, jit: bool = False) -> Any:
    """The package's model of a .pth file, in float32 on the CPU. Its RWKV-7 uses TorchScript whatever `jit` is."""
    os.environ["RWKV_CUDA_ON"] = "0"  # Not restored, because the package reads it on every call.
    is_goose = version == 7
    settings = {"RWKV_JIT_ON": str(int(jit)), "RWKV_V7_ON": str(int(is_goose))}
    with (
        mock.patch.dict(os.environ, settings),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        return _import_package(*settings.values()).RWKV(str(path.with_suffix("") if is_goose else path), "cpu fp32")


@cache
def _import_package(*settings: str) -> ModuleType:
    """The package reads its settings from the environment on import, so `settings` is the cache key of a module."""
    spec = importlib.util.find_spec("rwkv") and importlib.util.find_spec("rwkv.model")
    if spec is None or spec.loader is None:
        raise UsageError("The rwkv package is not installed. Run: pip install rwkv")
    module, precision = importlib.util.module_from_spec(spec), torch.get_float32_matmul_precision()
    with torch.backends.cudnn.flags():
        spec.loader.exec_module(module)
    torch.set_float32_matmul_precision(precision)  # The import turns TF32 on for the whole process.
    vars(module)["gc"] = mock.Mock()  # It would collect garbage after each layer, for seconds in a large process.
    return module


def create_random_weights(config: RWKVConfig) -> dict[str, Tensor]:
    """A checkpoint in which every weight affects the logits, unlike the official initialisation, which has zeros."""
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in RWKVLanguageModel(config).get_official_views().items()}
    return {name: torch.empty(shape).uniform_(*_get_value_range(name, shape)) for name, shape in shapes.items()}


def _get_value_range(name: str, shape: torch.Size) -> tuple[float, float]:
    part, _, last = name.rpartition(".")
    if last in ("time_decay", "w0"):
        return -6.0, 1.0
    if last == "weight" and len(shape) == 1:
        return 0.5, 1.5
    if part == "emb" or last in ("bias", "time_first", "time_faaaa", "r_k", "a0", "v0"):
        return -0.5, 0.5
    if shape[:2] == (1, 1):  # Mix coefficients, and the scales of Goose's keys.
        return 0.0, 1.0
    bound = shape[-1 if last == "weight" else -2] ** -0.5
    return -bound, bound
