"""A streaming cache that grows without copying its earlier tokens in each call.

The caches of one stream are slices of one buffer. Each is a copy-on-write tensor, so PyTorch gives it memory of its
own before anything writes to it, through `.data` or NumPy too. Only `append_to_cache` writes to the buffer, and only
past the end of every cache.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack
from torch.utils.weak import WeakTensorKeyDictionary

from tokenmixers.ops.backends import is_eager, needs_grad
from tokenmixers.utils.torch_private import clone_lazily, get_data_address

MIN_SHARED_ELEMENTS = 1 << 16  # A smaller cache is copied faster than it is looked up.


class _CacheBuffer(NamedTuple):
    source: Tensor
    """The tensor that caches are lazily cloned from. While it is alive, a write to a cache copies that cache."""
    writable: Tensor
    """The same memory, in a storage that is not copy-on-write."""


_buffers = WeakTensorKeyDictionary()
"""For the newest cache of each stream, its buffer, its shape, and the index of its first token in the buffer."""


def append_to_cache(cache: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Return `torch.cat([cache, new], dim=-2)` twice: a tensor to read from, and the cache for the next state.

    The first must not be written to. It exists because some kernels request a writable pointer to their inputs, which
    would copy the second. Only the first continuation of a cache extends its buffer; a second one copies.
    """
    if cache.numel() < MIN_SHARED_ELEMENTS or needs_grad(cache, new) or not _can_share_memory(cache, new):
        joined = torch.cat([cache, new], dim=-2)
        return joined, joined
    past_length, length = cache.shape[-2], cache.shape[-2] + new.shape[-2]
    buffer, shape, start = _buffers.pop(cache, (None, None, 0))
    if shape != cache.shape or buffer.source.shape[-2] < start + length or not _is_slice(cache, buffer.source, start):
        with torch.inference_mode(False):  # The stream may continue outside inference mode.
            source = cache.new_empty(*cache.shape[:-2], length + length // 4, cache.shape[-1])
            buffer, start = _CacheBuffer(source, from_dlpack(to_dlpack(source))), 0
        buffer.writable[..., :past_length, :] = cache
    stop = start + length
    buffer.writable[..., start + past_length : stop, :] = new
    next_cache = clone_lazily(buffer.source)[..., start:stop, :]
    _buffers[next_cache] = buffer, next_cache.shape, start
    # Without `.data`, later writes to the buffer would increment the first result's autograd version counter.
    return buffer.writable.data[..., start:stop, :], next_cache


def keep_newest_tokens(cache: Tensor, length: int) -> Tensor:
    """Return the last `length` tokens of `cache` (..., S, N), which must not be used afterwards. For eager mode only.

    The result continues in the same buffer, unless it would keep more than twice its own size alive.
    """
    dropped_count = cache.shape[-2] - length
    newest = cache[..., dropped_count:, :]
    if cache.untyped_storage().nbytes() > 2 * newest.nbytes:
        return newest.clone()
    buffer, _, start = _buffers.pop(cache, (None, None, 0))
    if buffer is not None:
        _buffers[newest] = buffer, newest.shape, start + dropped_count
    return newest


def _can_share_memory(cache: Tensor, new: Tensor) -> bool:
    if not is_eager(new):
        return False
    # On a mismatch `cat` promotes or raises, where an assignment would cast or broadcast.
    cache_layout, new_layout = ((type(x), x.dtype, x.device, x.shape[:-2], x.shape[-1]) for x in (cache, new))
    if cache_layout != new_layout:
        return False
    # CUDA copies on write in the default stream. A graph, whose replays would overwrite the buffer, never captures it.
    return new.is_cpu or (new.is_cuda and torch.cuda.current_stream(new.device).cuda_stream == 0)


def _is_slice(cache: Tensor, source: Tensor, start: int) -> bool:
    """Whether `cache` is still `source` from token `start` on. `data_ptr` would trigger the copy-on-write."""
    expected_layout = get_data_address(source), start * source.stride(-2), source.stride()
    return (get_data_address(cache), cache.storage_offset(), cache.stride()) == expected_layout
