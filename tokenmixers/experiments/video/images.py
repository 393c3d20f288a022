"""Images that Pillow decodes: single frames, animated WebP and multi-page TIFF."""

import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.conversion import FrameConverter
from tokenmixers.experiments.video.source import DAMAGED_REASON, VideoSource, clip_indices
from tokenmixers.experiments.video.timing import Timing, create_timing
from tokenmixers.utils.video import DEFAULT_FRAME_RATE, MAX_FRAME_SIZE, Color, validate_frame_size

IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP")
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
# Browsers show a frame whose duration is 0 for this long.
_DEFAULT_DURATION_MS = 100


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """The image, not yet decoded. Pillow's errors in the block become a UsageError that names `path`."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            validate_frame_size(path, image.height, image.width)
            if image.mode == "F":
                raise UsageError(f"{path} has floating-point samples. Convert it to 8 or 16 bits.")
            yield image
    except UsageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UsageError(f"{path} has a width or height over {MAX_FRAME_SIZE} pixels.") from error
    except (OSError, SyntaxError, ValueError, EOFError, TypeError) as error:
        raise UsageError(f"Cannot read the image {path}: {getattr(error, 'strerror', None) or error}.") from error


def get_upright_size(image: Image.Image) -> tuple[int, int]:
    """The height and width after EXIF rotation."""
    # The PNG class's own `getexif` decodes the image. The TIFF class reports the upright size already.
    orientation = None if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return (image.width, image.height) if orientation in _TRANSPOSING_ORIENTATIONS else (image.height, image.width)


def list_pages(image: Any) -> Sequence[int]:
    """The indices of the image's frames, without embedded previews. It leaves `image` at the first one."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):  # A phone's JPEG with a preview is an MPO.
        return [0]
    if image.format != "TIFF":
        return range(image.n_frames)
    pages = []
    # Pillow only warns about a truncated list of pages.
    with warnings.catch_warnings(action="error", category=UserWarning):
        try:
            for page in range(image.n_frames):
                image.seek(page)
                if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1:  # the flag for reduced resolution
                    pages.append(page)
        except UserWarning as warning:
            raise EOFError(DAMAGED_REASON) from warning
    image.seek(pages[0] if pages else 0)
    return pages or [0]


def convert_image(image: Image.Image) -> Tensor:
    """uint8 RGB (H, W, 3), upright. It modifies `image`."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit gray to 255. This keeps the high byte, as Pillow does for 16-bit color.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    image.info.pop("transparency", None)
    return torch.from_numpy(np.array(image if image.mode == "RGB" else image.convert("RGB")))


class ImageSource(VideoSource):
    """A source whose frames come from Pillow."""

    def read_thumbnails(self, indices: Sequence[int] | None = None) -> Iterator[np.ndarray]:
        converter = FrameConverter(self.path)
        for frame in self._read_frames(indices, "rgb"):
            yield converter.create_thumbnail(av.VideoFrame.from_ndarray(frame.numpy(), format="rgb24"))

    def _validate_size(self, image: Image.Image, frame_name: str) -> None:
        height, width = get_upright_size(image)
        if (height, width) != self.frame_size:
            raise UsageError(
                f"{self.path} changes its frame size: {frame_name} is {width}x{height}, "
                f"and the first frame is {self.frame_size[1]}x{self.frame_size[0]}."
            )


class MultiFrameImage(ImageSource):
    """An animated WebP or a multi-page TIFF."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_image(path) as image:
            self._pages, self.frame_size = list_pages(image), get_upright_size(image)
            self.length, self._has_durations = len(self._pages), image.format == "WEBP"
            self.nominal_frame_rate = 1 / _read_duration(image, 0) if self._has_durations else DEFAULT_FRAME_RATE

    def _read_frames(self, indices: Sequence[int] | None, color: Color) -> Generator[Tensor, None, None]:
        with open_image(self.path) as image:
            for index in clip_indices(indices, len(self._pages)):
                image.seek(self._pages[index])
                self._validate_size(image, f"frame {index + 1}")
                if image.mode == "F":
                    raise UsageError(f"Frame {index + 1} of {self.path} has floating-point samples.")
                yield convert_image(image.copy())

    @cached_property
    def _timing(self) -> Timing:
        if not self._has_durations:
            return Timing(self.nominal_frame_rate)
        with open_image(self.path) as image:
            return create_timing([_read_duration(image, page) for page in self._pages], self.nominal_frame_rate)


def _read_duration(image: Image.Image, page: int) -> Fraction:
    """In seconds. Pillow knows a WebP frame's duration only after decoding it."""
    image.seek(page)
    image.load()
    return Fraction(image.info["duration"] or _DEFAULT_DURATION_MS) / 1000
