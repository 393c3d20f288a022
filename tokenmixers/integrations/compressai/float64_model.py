"""Runs a CompressAI model's own `compress` and `decompress` with the entropy model in float64 on the CPU."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from compressai.entropy_models import EntropyBottleneck, GaussianConditional
from compressai.models import CompressionModel, base
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tokenmixers.errors import UsageError
from tokenmixers.integrations.coding.weights import copy_as_float64
from tokenmixers.utils.torch_private import tree_map_only

MAX_LATENT = 2**24  # float32 is exact for integers up to this. CompressAI's coder hangs on slightly larger ones.
TABLE_NAMES = ("_quantized_cdf", "_cdf_length", "_offset", "scale_table")
_TRANSFORMS = ("g_a", "g_s")
_FACTORIES = {torch.zeros, torch.ones, torch.empty, torch.full}
_SCALE_STEPS_PER_OCTAVE = 256


class Float64Model:
    """A float64 copy of `model`, with coding tables that are the same on every machine.

    g_a and g_s affect no probability, so they run in the original model, on its device and in its dtype.
    """

    def __init__(self, model: CompressionModel) -> None:
        self._parameter, self.copy, self._mode = next(model.parameters()), copy_as_float64(model), _Float64Default()
        for module in self.copy.modules():
            if isinstance(module, CompressionModel):  # The copy uses its classes' methods, which add no header.
                vars(module).pop("compress", None)
                vars(module).pop("decompress", None)
            _recompute_tables(module)
        for name in _TRANSFORMS:
            if isinstance(transform := getattr(model, name, None), nn.Module):
                vars(getattr(self.copy, name))["forward"] = partial(_run_transform, transform, self._mode)

    def call_method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """The floating-point tensors in the result have the original model's device and dtype."""
        args, kwargs = _cast_floats((args, kwargs), "cpu", torch.float64)
        with self._mode:
            result = getattr(self.copy, name)(*args, **kwargs)
        return _cast_floats(result, self._parameter)


class _Float64Default(TorchFunctionMode):
    """Makes float64 the default dtype of one thread.

    CompressAI's decoders collect their latents in `torch.zeros(shape)`, which would round them, unlike the encoder's.
    """

    is_enabled = True

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_enabled and function is Tensor.float:
            return args[0].double(**kwargs)
        if self.is_enabled and function in _FACTORIES and kwargs.get("dtype") is None:
            return _cast_floats(function(*args, **kwargs), torch.float64)
        return function(*args, **kwargs)


def validate_latent(latent: Tensor) -> None:
    if not latent.abs().max().item() <= MAX_LATENT:
        raise UsageError(f"The latent contains NaN or a value beyond ±{MAX_LATENT}. Check the image and the weights.")


def _recompute_tables(coder: Any) -> None:
    """`update()` computes in float32, so its tables depend on the instruction set. A subclass keeps its own."""
    if type(coder) is EntropyBottleneck:
        validate_latent(coder.quantiles)
        coder.update(force=True)
    elif type(coder) is GaussianConditional:
        scales = round_scale_table(coder.scale_table if coder.scale_table.numel() else base.get_scale_table())
        tables = _compute_gaussian_tables(tuple(scales.tolist()), coder.tail_mass, coder.entropy_coder_precision)
        for name, table in tables.items():
            setattr(coder, name, table)


def round_scale_table(scales: Tensor) -> Tensor:
    """Round up by under 0.3%, to drop the last digits. Rounding down would put the first under the scales' bound."""
    # The offset keeps a power of two with a rounding error from being rounded up.
    steps = (torch.as_tensor(scales, dtype=torch.float64).log2() * _SCALE_STEPS_PER_OCTAVE - 0.01).ceil()
    return (steps / _SCALE_STEPS_PER_OCTAVE).exp2().to(torch.float32)


@lru_cache(maxsize=8)
def _compute_gaussian_tables(scales: tuple[float, ...], tail_mass: float, precision: int) -> dict[str, Tensor]:
    coder = GaussianConditional(list(scales), tail_mass=tail_mass, entropy_coder_precision=precision).double()
    with _Float64Default():
        coder.update()
    return {name: coder.get_buffer(name) for name in TABLE_NAMES}


def _run_transform(transform: nn.Module, mode: _Float64Default, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _cast_floats((args, kwargs), next(transform.parameters(), torch.empty(0)))
    mode.is_enabled = False
    try:
        return _cast_floats(transform.forward(*args, **kwargs), "cpu", torch.float64)
    finally:
        mode.is_enabled = True


def _cast_floats(tree: Any, *target: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(*target) if tensor.is_floating_point() else tensor, tree)
