"""Reads the projections of a transformers attention module in the layout of a mixer."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from tokenmixers.integrations.conversion.projections import Projection, find_projections
from tokenmixers.integrations.transformers.adapter import AttentionAdapter, TransformersSite
from tokenmixers.mixers.registry import get_mixer_class


def add_head_options(site: TransformersSite, attention: nn.Module, config: PreTrainedConfig) -> dict[str, Any]:
    """`site.options`, with the head size of `attention` as the default, so that copied heads keep their boundaries."""
    if isinstance(attention, AttentionAdapter) or not site.family.projections:
        return site.options
    head_size = _read_layer(attention, site.family.projections[-1]).weight.shape[1] // config.num_attention_heads
    accepts_heads = "num_heads" in get_mixer_class(str(site.mixer)).get_option_names()
    if not accepts_heads or site.dim % head_size or site.options.keys() & {"num_heads", "head_size"}:
        return site.options
    return {"num_heads": site.dim // head_size} | site.options


@torch.no_grad()
def read_projections(
    attention: nn.Module, adapter: AttentionAdapter, config: PreTrainedConfig
) -> dict[str, Projection]:
    """The query, key, value and output projections of `attention`, resized for `adapter.mixer`."""
    family, dim = adapter.site.family, adapter.site.dim
    if isinstance(attention, AttentionAdapter):
        return find_projections(attention.mixer)
    if not family.projections:
        return {}
    *inputs, output = (_read_layer(attention, path) for path in family.projections)
    head_count, width = config.num_attention_heads, output.weight.shape[1]
    # If the heads have more channels than the model, the last are dropped. If they have fewer, the first are repeated.
    channels = torch.arange(dim, device=output.weight.device) % width

    def resize_rows(tensors: list[Tensor]) -> list[Tensor]:
        if len(tensors) == 1 and family.qkv_layout == "per_head":
            tensors = [part.flatten(0, 1) for part in tensors[0].unflatten(0, (head_count, 3, -1)).unbind(1)]
        elif len(tensors) == 1:
            tensors = [tensors[0][:width], *tensors[0][width:].chunk(2)]
        heads = [tensor.unflatten(0, (-1, width // head_count)) for tensor in tensors]
        q, k, v = (x.repeat_interleave(head_count // len(x), 0).flatten(0, 1)[channels] for x in heads)
        return [q, _average_groups(k, adapter.mixer), _average_groups(v, adapter.mixer)]

    weights = resize_rows([weight for weight, _ in inputs])
    biases = resize_rows([weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in inputs])
    output = Projection(output.weight[:, channels] / channels.bincount()[channels], output.bias)
    return dict(zip("qkvo", [*map(Projection, weights, biases), output], strict=True))


def _read_layer(attention: nn.Module, path: str) -> Projection:
    layer: Any = attention.get_submodule(path)
    return Projection(layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)


def _average_groups(rows: Tensor, mixer: Any) -> Tensor:
    """For a mixer with grouped heads, the mean of the key or value heads in each group (arXiv 2305.13245)."""
    if not (getattr(mixer, "num_kv_heads", None) and hasattr(mixer, "num_heads")):
        return rows
    return rows.unflatten(0, (mixer.num_kv_heads, mixer.num_heads // mixer.num_kv_heads, -1)).mean(1).flatten(0, 1)
