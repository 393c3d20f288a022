"""Batches for training and scoring. All mixers with one seed see the same images in the same order."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tokenmixers.experiments.results import JsonObject
from tokenmixers.experiments.vision.decoding import ImageSet

ImageBatch = tuple[Tensor, Tensor]
"""Normalized images (B, 3, size, size) and class indices (B,)."""

_SHIFT_DIVISOR = 16


class BatchLoader:
    """`config` is the backbone's, with its `mean` and `std`."""

    def __init__(self, images: ImageSet, classes: list[str], batch_size: int, config: JsonObject) -> None:
        class_indices = {name: index for index, name in enumerate(classes)}
        self.images, self.batch_size = images, batch_size
        self.labels = torch.tensor([class_indices[label] for label in images.labels])
        self.mean, self.std = (torch.tensor(config[key]).view(-1, 1, 1) for key in ("mean", "std"))

    def iterate_batches(self) -> Iterator[ImageBatch]:
        for start in range(0, len(self.images), self.batch_size):
            part = slice(start, start + self.batch_size)
            yield self._normalize_pixels(self.images.get_pixels(part)), self.labels[part]

    def get_training_batch(self, seed: int, augment: str, step: int) -> ImageBatch:
        """Return the batch of `step`. The images are shuffled again for each epoch."""
        count = len(self.images)
        epochs, positions = np.divmod(np.arange(step * self.batch_size, (step + 1) * self.batch_size), count)
        indices = np.concatenate(
            [_shuffle_indices(seed, int(epoch), count)[positions[epochs == epoch]] for epoch in np.unique(epochs)]
        )
        pixels = self.images.get_pixels(indices)
        if augment != "none":
            pixels = _augment_images(pixels, augment == "shift-flip", np.random.default_rng([seed, 1, step]))
        return self._normalize_pixels(pixels), self.labels[indices]

    def _normalize_pixels(self, pixels: Tensor) -> Tensor:
        return (pixels.permute(0, 3, 1, 2).contiguous() / 255 - self.mean) / self.std


@lru_cache(maxsize=2)
def _shuffle_indices(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


def _augment_images(pixels: Tensor, flip: bool, generator: np.random.Generator) -> Tensor:
    """Shift each image of (B, size, size, 3) with edge padding, and mirror half of them if `flip`."""
    count, size = pixels.shape[:2]
    max_shift = max(size // _SHIFT_DIVISOR, 1)
    shifts = generator.integers(-max_shift, max_shift + 1, (2, count, 1))
    rows, columns = (np.arange(size) + shifts).clip(0, size - 1)
    if flip:
        columns = np.where(generator.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    return torch.from_numpy(pixels.numpy()[np.arange(count)[:, None, None], rows[:, :, None], columns[:, None]])
