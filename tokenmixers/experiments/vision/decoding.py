"""Decodes a split once, into a temporary file of equal RGB squares, so that it need not fit in memory."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np
import torch
from PIL import Image, ImageOps

from tokenmixers.errors import UsageError
from tokenmixers.experiments.vision.sources import ImageSample, SplitSource

# Black and white drawings on a transparent background are both visible against it.
BACKGROUND = (128, 128, 128, 255)
_CHUNK_SIZE = 256


@dataclass(frozen=True)
class ImageSet:
    """A subset of the rows of an image store. All fields but `store` have one entry for each image."""

    store: np.ndarray
    """uint8 (rows, size, size, 3)."""
    rows: np.ndarray
    labels: np.ndarray
    names: np.ndarray
    digests: np.ndarray
    """Hashes of the pixels, which match for a copy under another name or in another lossless format."""

    def __len__(self) -> int:
        return len(self.rows)

    def select_images(self, mask: np.ndarray) -> Self:
        columns = {name: getattr(self, name)[mask] for name in ("rows", "labels", "names", "digests")}
        return replace(self, **columns)

    def get_pixels(self, indices: np.ndarray | slice) -> torch.Tensor:
        """uint8 (B, size, size, 3)."""
        return torch.from_numpy(np.array(self.store[self.rows[indices]]))

    def compute_fingerprint(self) -> str:
        text = "".join(f"{digest}{label!a}" for digest, label in zip(self.digests, self.labels, strict=True))
        return f"{len(self)} images, {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def decode_source(source: SplitSource, size: int, advance: Callable[[], None]) -> ImageSet:
    required, free = source.length * size * size * 3, shutil.disk_usage(tempfile.gettempdir()).free
    if required > free:
        raise UsageError(
            f"The {source.length} images of {source.name} need {required / 2**30:.1f} GiB at size {size}, and "
            f"{tempfile.gettempdir()} has {free / 2**30:.1f} GiB free. Set TMPDIR, or lower --image-size."
        )
    records = []
    with tempfile.TemporaryFile() as file:
        for sample, pixels in _decode_samples(source, size):
            file.write(pixels)
            records.append((sample.label, sample.name, hashlib.sha256(pixels).hexdigest()[:32]))
            advance()
        if not records:
            raise UsageError(f"The split {source.name} has no images.")
        file.flush()
        store = np.memmap(file, np.uint8, "r", shape=(len(records), size, size, 3))
    return ImageSet(store, np.arange(len(records)), *np.array(records, dtype=object).T)


def _decode_samples(source: SplitSource, size: int) -> Iterator[tuple[ImageSample, bytes]]:
    samples = iter(source.samples)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        while chunk := list(islice(samples, _CHUNK_SIZE)):
            yield from zip(chunk, pool.map(_decode_image, chunk, [size] * len(chunk)), strict=True)


def _decode_image(sample: ImageSample, size: int) -> bytes:
    try:
        with sample.image if isinstance(sample.image, Image.Image) else Image.open(sample.image) as image:
            return ImageOps.fit(_convert_to_rgb(image), (size, size), Image.Resampling.BICUBIC).tobytes()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {sample.name}: {error}. Repair or remove it.") from error


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return upright, opaque RGB. Pillow's `convert` would clip 16-bit images and expose transparent pixels."""
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        max_value = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= max_value):
            raise ValueError(f"its values are outside 0 to {max_value}")
        image = Image.fromarray((values * (255 / max_value)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    return image.convert("RGB")
