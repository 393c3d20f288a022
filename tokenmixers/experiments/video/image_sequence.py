"""Videos stored as a directory with one image file for each frame."""

import hashlib
import os
import re
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
from pathlib import Path

from PIL import Image
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.clock_names import SequenceError
from tokenmixers.experiments.video.frame_names import get_name_template, order_frames
from tokenmixers.experiments.video.images import (
    IMAGE_SUFFIXES,
    ImageSource,
    convert_image,
    get_upright_size,
    list_pages,
    open_image,
)
from tokenmixers.experiments.video.source import clip_indices, hash_file, translate_read_errors
from tokenmixers.experiments.video.timing import FRAME_RATE_TAG, SAMPLE_ASPECT_RATIO_TAG, parse_ratio
from tokenmixers.utils.lists import format_truncated_list, group_by
from tokenmixers.utils.video import DEFAULT_FRAME_RATE, Color

_OTHER_IMAGE_SUFFIXES = ".avif .dng .dpx .exr .gif .hdr .heic .heif .j2k .jfif .jp2 .jpe .jxl .pam .pbm .pfm .pnm .tga"
_PREVIEW_NAME = re.compile("thumb|poster|cover|preview|folder", re.IGNORECASE)
# More images than this with one name template are a second sequence, and not previews.
_MAX_PREVIEW_COUNT = 2
_MAX_SHORT_CLIP_LENGTH = 7


def list_images(file_names: Iterable[str]) -> frozenset[str]:
    """The names of images in any format, supported or not, without hidden files."""
    suffixes = (*IMAGE_SUFFIXES, *_OTHER_IMAGE_SUFFIXES.split())
    return frozenset(name for name in file_names if name.lower().endswith(suffixes) and name[0] != ".")


def select_frames(directory: Path, image_names: frozenset[str]) -> tuple[str, ...]:
    """The frames among `image_names`, in order. Callers report the others with `warn_skipped_images`.

    An image is left out only if its format, size or name shows that it is not a frame of the largest sequence.
    """
    sequence, other_groups = _group_images(image_names)
    if not sequence:
        return ()
    candidates = set(sequence)
    for group in other_groups:
        may_be_previews = len(group) <= min(_MAX_PREVIEW_COUNT, len(sequence) - 1) or not _is_numbered(group)
        candidates.update(
            name
            for name in group
            if not may_be_previews or _is_frame_candidate(directory / name, directory / sequence[0])
        )
    try:
        return order_frames(frozenset(candidates))
    except SequenceError as error:
        if len(sequence) == 1:  # No two names are alike, so these are unrelated images.
            return ()
        raise UsageError(f"{directory} {error}") from None


def warn_skipped_images(paths: Iterable[Path]) -> None:
    if names := sorted(map(str, paths)):
        warnings.warn(
            f"Skipped {len(names)} image(s) that belong to no frame sequence: {format_truncated_list(names)}.",
            stacklevel=3,
        )


# The directories of a large dataset hold the same names.
@lru_cache(maxsize=16)
def _group_images(image_names: frozenset[str]) -> tuple[list[str], list[list[str]]]:
    """The supported images by name template: the largest numbered group, and all others."""
    names = sorted(name for name in image_names if name.lower().endswith(IMAGE_SUFFIXES))
    groups = sorted(
        group_by(names, get_name_template).values(), key=lambda group: (not _is_numbered(group), -len(group))
    )
    return (groups[0], groups[1:]) if groups and _is_numbered(groups[0]) else ([], groups)


def _is_numbered(group: Sequence[str]) -> bool:
    return bool(re.search(r"#|\bcopy$", get_name_template(group[0])))


def _is_frame_candidate(path: Path, frame_path: Path) -> bool:
    if _PREVIEW_NAME.search(path.name) and not _PREVIEW_NAME.search(frame_path.name):
        return False
    try:
        with open_image(path) as image, open_image(frame_path) as frame:
            return get_upright_size(image) == get_upright_size(frame)
    except UsageError:
        return False


class ImageSequence(ImageSource):
    """The images `names` in the directory `path`. Only the first one's header is read here."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.path, self.names, self.length = path, names, len(names)
        with open_image(path / names[0]) as image:
            self.frame_size = get_upright_size(image)
            self.nominal_frame_rate = parse_ratio(image.info.get(FRAME_RATE_TAG, "")) or DEFAULT_FRAME_RATE
            self._sample_aspect_ratio = parse_ratio(image.info.get(SAMPLE_ASPECT_RATIO_TAG, "")) or Fraction(1)

    def validate_headers(self) -> None:
        for name in self.names:
            with self._open_frame(name):
                pass

    def list_files(self) -> Iterator[Path]:
        return (self.path / name for name in self.names)

    def compute_digest(self) -> bytes:
        with translate_read_errors(self.path):
            sizes = [os.stat(f"{self.path}/{name}").st_size for name in self.names]
        # Datasets of short clips are huge. Files that differ in size are compressed, so sizes depend on the content.
        is_short_and_compressed = len(sizes) <= _MAX_SHORT_CLIP_LENGTH and len(set(sizes)) > 1
        sampled_names = self.names[:1] if is_short_and_compressed else self.names
        samples = b"".join(hash_file(self.path / name, 1 << 14) for name in sampled_names)
        return hashlib.sha256(str(sizes).encode() + samples).digest()

    def _read_frames(self, indices: Sequence[int] | None, color: Color) -> Generator[Tensor, None, None]:
        for index in clip_indices(indices, len(self.names)):
            with self._open_frame(self.names[index]) as image:
                frame = convert_image(image)
            yield frame

    @contextmanager
    def _open_frame(self, name: str) -> Iterator[Image.Image]:
        with open_image(self.path / name) as image:
            if (page_count := len(list_pages(image))) > 1:
                raise UsageError(
                    f"{self.path / name} is an animation of {page_count} frames. Open that file, and not its directory."
                )
            self._validate_size(image, name)
            yield image
