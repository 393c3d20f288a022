"""The layer of a transformers cache that stores one mixer's state."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer

from tokenmixers.errors import UsageError
from tokenmixers.mixers.base import Mixer, State
from tokenmixers.utils.torch_private import tree_map_only


class MixerCacheLayer(CacheLayerMixin):
    """A mixer's state, and the token count from which transformers derives positions and mask sizes.

    transformers' `LinearAttentionLayer` stores tensors of fixed shapes, whereas a state is any tree of tensors.
    """

    is_sliding = False
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.state: State | None = None
        self.token_count = 0

    def mix_chunk(self, mixer: Mixer, x: Tensor, mask: Tensor | None) -> Tensor:
        """Mix x (B, T, C), which follows the cached tokens, and update the state."""
        if mixer.capabilities.streams:
            y, self.state = mixer.stream(x, self.state, mask=mask)
        else:  # The state is every input so far, and the mixer processes all of them again.
            chunk = x, x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask
            if self.state is not None:
                chunk = torch.cat([self.state[0], x], 1), torch.cat([self.state[1], chunk[1]], 1)
            y, self.state = mixer(*chunk)[:, self.token_count :], chunk
        self.token_count += x.shape[1]
        return y

    def get_seq_length(self) -> int:
        return self.token_count

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """The key count and offset of a full attention layer, whose mask transformers may size from this layer."""
        return self.token_count + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map_state(lambda tensor: tensor.index_select(0, beam_idx.to(tensor.device)))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map_state(lambda tensor: tensor[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map_state(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise UsageError(
                f"Cannot crop the cache of a swapped model (tokens_to_remove={tokens_to_remove}): a mixer's state "
                "cannot be rolled back. To reuse a prefix, copy.deepcopy its cache."
            )

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError("This cache layer stores a mixer's state, not keys and values. Give each model its own cache.")

    lazy_initialization = update

    def _map_state(self, function: Callable[[Tensor], Tensor]) -> None:
        self.state = tree_map_only(Tensor, lambda tensor: function(tensor) if tensor.dim() else tensor, self.state)


def get_or_create_layer(cache: Cache, layer_index: int, past_length: int) -> MixerCacheLayer:
    """The cache's layer at `layer_index`. It replaces the empty key-value layer that transformers creates there."""
    while len(cache.layers) <= layer_index:  # A cache that was created without a config starts with no layers.
        cache.layers.append(DynamicLayer())
    layer = cache.layers[layer_index]
    if not isinstance(layer, MixerCacheLayer) and past_length == 0:
        layer = cache.layers[layer_index] = MixerCacheLayer()
    if not isinstance(layer, MixerCacheLayer) or layer.token_count != past_length:
        raise UsageError(
            f"The cache has {past_length} tokens, but layer {layer_index} has no mixer state for that count. The cache "
            "was cropped, or filled by another model or by prefix tuning. Start from an empty cache."
        )
    return layer
