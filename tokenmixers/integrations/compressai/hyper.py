"""A hyperprior branch that gives the same side information on every machine."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from compressai.entropy_models import EntropyBottleneck
from compressai.latent_codecs import HyperLatentCodec
from compressai.registry import register_module
from torch import Tensor, nn

from tokenmixers.integrations.coding.weights import copy_as_float64
from tokenmixers.integrations.compressai.float64_model import validate_latent
from tokenmixers.integrations.compressai.initialization import create_resettable, record_constants
from tokenmixers.utils.modules import InitializerMixin


class _TablelessBottleneck(InitializerMixin, EntropyBottleneck):
    """Keeps no coding tables, so none can be missing, stale or of the wrong size for a state dict."""

    quantiles: nn.Parameter
    _update_quantiles: Callable[[], None]

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        record_constants(self, ("quantiles", "target"))

    def update(self, force: bool = False, update_quantiles: bool = False) -> bool:
        if update_quantiles:
            self._update_quantiles()
        return True

    def create_coder(self) -> EntropyBottleneck:
        """A float64 copy with tables for the current weights."""
        coder = copy_as_float64(self)
        validate_latent(coder.quantiles)
        EntropyBottleneck.update(coder, force=True)
        return coder


@register_module("ExactHyperLatentCodec")
class ExactHyperLatentCodec(HyperLatentCodec):
    """CompressAI's `HyperLatentCodec`, but coding computes its tables and `h_s` in float64, and needs no `update()`.

    Args:
        channels: The number of channels of z, which is the output of `h_a`.
        h_a: The hyper-analysis transform.
        h_s: The hyper-synthesis transform.
    """

    def __init__(self, channels: int, h_a: nn.Module, h_s: nn.Module) -> None:
        super().__init__(create_resettable(_TablelessBottleneck, channels), h_a, h_s, quantizer="ste")

    @torch.no_grad()
    def compress(self, y: Tensor) -> dict[str, Any]:
        z = self.h_a(y).to("cpu", torch.float64)
        validate_latent(z)
        strings, shape = [self.entropy_bottleneck.create_coder().compress(z)], tuple(z.shape[2:])
        return {"strings": strings, "shape": shape} | self.decompress(strings, shape)

    @torch.no_grad()
    def decompress(self, strings: list[list[bytes]], shape: Sequence[int], **_: object) -> dict[str, Any]:
        z_hat = self.entropy_bottleneck.create_coder().decompress(strings[0], shape)
        return {"params": copy_as_float64(self.h_s)(z_hat)}
