"""The module that replaces a self-attention module of a transformers model."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import Cache

from tokenmixers.errors import UsageError
from tokenmixers.integrations.swapping.plan import SwapSite
from tokenmixers.integrations.transformers.cache import get_or_create_layer
from tokenmixers.integrations.transformers.families import TransformersFamily
from tokenmixers.integrations.transformers.inputs import MixerInputs
from tokenmixers.mixers import mixer_factory
from tokenmixers.mixers.base import Mixer, Site
from tokenmixers.mixers.spec import MixerSpec


@dataclass(frozen=True)
class TransformersSite(SwapSite):
    """One self-attention module, and what a swap does with it. It adds these attributes to `SwapSite`.

    Attributes:
        layer_index: The index of its layer. It differs from `depth` if some layers have no attention.
        max_len: The default for a mixer that has a length limit.
    """

    layer_index: int = 0
    max_len: int = field(default=0, repr=False)
    block_path: str = field(default="", repr=False)
    family: TransformersFamily = field(default=TransformersFamily(), repr=False)

    def format_cells(self) -> dict[str, object]:
        action = f"kept: {self.kept}" if self.kept else MixerSpec(self.mixer or "swap", self.options).label
        return {"depth": self.depth, "site": self.path, "holds": self.holds, "width": self.dim, "plan": action}


class AttentionAdapter(nn.Module):
    """Runs `self.mixer` with the arguments and the return value of the attention module `replaced`.

    It keeps that module's output dropout, residual connection and norm, if the family's row names them.
    """

    def __init__(self, site: TransformersSite, site_count: int, replaced: nn.Module) -> None:
        super().__init__()
        self.site, family = site, site.family
        self.mixer_site = Site(site.dim, family.causal, site.depth, site_count, site.max_len)
        self.mixer = self.create_mixer()
        self.dropout: nn.Module | None
        self.norm: nn.Module | None
        if isinstance(replaced, AttentionAdapter):
            self.dropout, self.norm = replaced.dropout, replaced.norm
        else:
            paths = family.dropout, family.norm
            self.dropout, self.norm = (replaced.get_submodule(path) if path else None for path in paths)

    def create_mixer(self) -> Mixer:
        return mixer_factory(str(self.site.mixer), **self.site.options)(self.mixer_site)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        """Hidden states (B, T, C) -> the output (B, T, C), and None for the attention weights."""
        x = args[0] if args else kwargs["hidden_states"]
        inputs = cache = None
        for value in (*args, *kwargs.values()):  # Architectures differ in the names and the order of these arguments.
            if isinstance(value, MixerInputs):
                inputs = value
            elif isinstance(value, Cache):
                cache = value
        if inputs is None:
            raise UsageError(
                f"{self.site.path} did not receive mixer_inputs from the model. Call the model and not its layers. "
                "If its layers drop keyword arguments, register its family with passes_kwargs=False."
            )
        mask = None if inputs.mask is None else inputs.mask.to(x.device)
        if cache is not None:
            y = get_or_create_layer(cache, self.site.layer_index, inputs.past_length).mix_chunk(self.mixer, x, mask)
        elif inputs.seq_idx is not None:
            y = self.mixer(x, mask, seq_idx=inputs.seq_idx.to(x.device))
        elif inputs.grid is not None:
            y = self.mixer(x, mask, inputs.grid, x.shape[1] - inputs.grid[0] * inputs.grid[1])
        else:
            y = self.mixer(x, mask)
        if self.dropout is not None:
            y = self.dropout(y)
        if self.site.family.residual_index is not None:
            y = y + (x, *args[1:])[self.site.family.residual_index]
        return y if self.norm is None else self.norm(y), None


def find_adapters(module: nn.Module) -> dict[str, AttentionAdapter]:
    """The adapters in `module`, by path."""
    return {path: child for path, child in module.named_modules() if isinstance(child, AttentionAdapter)}
