"""Reads a tensor, dataset or data loader as an infinite sequence of equal batches."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from tokenmixers.errors import UsageError
from tokenmixers.utils.devices import copy_to_device

Images = Tensor | Dataset[Any] | Iterable[Any]

_EXPECTED = "a tensor (N, C, H, W), a dataset or a data loader"


def cycle_batches(images: Images, batch_size: int, device: torch.device, dtype: torch.dtype) -> Iterator[Tensor]:
    """Batches (batch_size, C, H, W). Indexable `images` are shuffled in each epoch by PyTorch's global generator."""
    if isinstance(images, Iterator):
        raise UsageError(f"images is read several times, so it cannot be an iterator. Pass {_EXPECTED}.")
    if isinstance(images, Tensor) and images.dim() != 4:
        raise UsageError(f"images must be {_EXPECTED}, got a tensor of shape {tuple(images.shape)}.")
    if isinstance(images, str | Mapping) or not (_is_indexable(images) or isinstance(images, Iterable)):
        raise UsageError(f"images must be {_EXPECTED}, got a {type(images).__name__}.")
    stream = _cycle_images(images)
    while True:
        yield copy_to_device(torch.stack(list(islice(stream, batch_size))), device).to(dtype)


def _is_indexable(images: Images) -> bool:
    return hasattr(images, "__getitem__") and hasattr(images, "__len__") and not isinstance(images, IterableDataset)


def _cycle_images(images: Any) -> Iterator[Tensor]:
    if isinstance(images, Tensor) and images.is_cuda and len(images):
        images = _to_batch(images)  # Validated once, since validating each image would synchronise the host.
        while True:
            yield from (images[i] for i in torch.randperm(len(images)).tolist())
    shape = None
    while True:
        items = (images[i] for i in torch.randperm(len(images)).tolist()) if _is_indexable(images) else images
        is_empty = True
        for item in items:
            for image in _to_batch(item):
                shape, is_empty = shape or image.shape, False
                if image.shape != shape:
                    raise UsageError(f"All images must have one size, got {tuple(shape)} and {tuple(image.shape)}.")
                yield image
        if is_empty:
            raise UsageError("images is empty.")


def _to_batch(item: object) -> Tensor:
    """Validate an image or a batch, which may be the first element of a tuple with labels. Returns (N, C, H, W)."""
    x = item[0] if isinstance(item, tuple | list) and item else item
    if not isinstance(x, Tensor) or x.dim() not in (3, 4) or not x.is_floating_point():
        actual = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise UsageError(
            f"Each image must be a preprocessed floating-point tensor (C, H, W), got {actual}. "
            "timm.data.create_transform produces such tensors."
        )
    if not x.isfinite().all():
        raise UsageError("An image contains NaN or infinity.")
    return x.detach().reshape(-1, *x.shape[-3:])
