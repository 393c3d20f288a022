"""Memory for the kernels' large outputs.

A kernel fills an output faster than the operating system maps new pages, and malloc returns large blocks to
the system. So on Linux they are allocated on huge pages, and freed ones are cached for reuse.
"""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 2 << 20, 256 << 20
_MAX_FREE_BYTES = 512 << 20
_MAX_SIZE_RATIO = 4  # An output may take a free block of up to this many times its size.
_HAS_MADVISE = hasattr(mmap, "MADV_HUGEPAGE") and hasattr(mmap, "MADV_FREE")
free_list: deque[mmap.mmap] = deque()
"""Oldest first. Finalizers run at any moment on any thread, so this uses only a deque's atomic operations."""


def _advise_block(block: mmap.mmap, advice: int) -> None:
    with suppress(OSError):  # Some Linux builds do not support the advice.
        block.madvise(advice)


def _release_block(block: mmap.mmap) -> None:
    _advise_block(block, mmap.MADV_FREE)  # The system may reclaim the pages under memory pressure.
    free_list.append(block)
    with suppress(IndexError):
        while sum(map(len, free_list.copy())) > _MAX_FREE_BYTES:
            free_list.popleft()


def _remove_free_block(block: mmap.mmap) -> bool:
    """False if another thread removed it first."""
    with suppress(ValueError, IndexError):
        free_list.remove(block)
        return True
    return False


def _acquire_block(size: int) -> mmap.mmap:
    """The smallest free block that fits, or a new block that evicts a smaller one, so that varying sizes share."""
    blocks = sorted(free_list.copy(), key=len, reverse=True)  # The most recently freed block of a size is last.
    for block in reversed(blocks):
        if size <= len(block) <= size * _MAX_SIZE_RATIO and _remove_free_block(block):
            return block
    for block in blocks:
        if len(block) < size <= len(block) * _MAX_SIZE_RATIO and _remove_free_block(block):
            break
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    _advise_block(block, mmap.MADV_HUGEPAGE)
    return block


def allocate_output(like: Tensor, shape: Sequence[int]) -> Tensor:
    """`like.new_empty(shape)`, for float32 and float64."""
    size = math.prod(shape) * like.itemsize
    if not (_HAS_MADVISE and _MIN_BLOCK_BYTES <= size <= _MAX_BLOCK_BYTES):
        return like.new_empty(shape)
    block = _acquire_block(size)
    array: np.ndarray = np.ndarray(shape, f"f{like.itemsize}", block)
    weakref.finalize(array, _release_block, block).atexit = False  # The tensor's storage holds the array.
    return torch.from_numpy(array)


def allocate_scratch(like: Tensor, thread_count: int, count: int, *shape: int) -> Tensor:
    """(thread_count, at least count, *shape). A page separates the threads, so that prefetches do not contend."""
    gap = -(-4096 // (math.prod(shape) * like.itemsize)) if thread_count > 1 else 0
    return allocate_output(like, (thread_count, count + gap, *shape))


def replace_none(x: Tensor | None, like: Tensor) -> Tensor:
    """x, or if it is None, an empty tensor with the rank and dtype of `like`. One compiled kernel then takes both."""
    return like.new_empty((0,) * like.dim()) if x is None else x
