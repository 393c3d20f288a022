"""Vimeo-90k: directories of frames under `sequences/`, split by list files."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Literal

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.image_sequence import ImageSequence, list_images, select_frames, warn_skipped_images

Split = Literal["train", "test"]


def find_vimeo_list(directory: Path, entries: Iterable[str], split: Split) -> Path | None:
    """The list for `split`, if the directory with these `entries` is the root of a Vimeo-90k set."""
    lists = sorted(
        name for name in entries if name.lower().endswith(("trainlist.txt", "testlist.txt")) and name[0] != "."
    )
    if not lists or not (directory / "sequences").is_dir():
        return None
    split_lists = [name for name in lists if name.lower().endswith(f"{split}list.txt")]
    if len(split_lists) != 1:
        raise UsageError(
            f"{directory} has {len(split_lists) or 'no'} {split} lists among {', '.join(lists)}. "
            "Pass the list file instead of the directory."
        )
    return directory / split_lists[0]


def read_vimeo_list(path: Path, prefix: str = "") -> dict[str, partial[ImageSequence]]:
    """A function that opens each listed clip, by `prefix` and its name in the list."""
    sequences = path.parent / "sequences"
    if not sequences.is_dir():
        raise UsageError(f"{path} is read as a Vimeo-90k list, but there is no directory {sequences}.")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read the list {path} as UTF-8 text: {error}.") from error
    clips, skipped_images = {}, []
    for line_number, line in enumerate(lines, 1):
        if name := line.strip().replace("\\", "/").strip("/"):
            directory = sequences / name
            try:
                images = list_images(os.listdir(directory))
            except (OSError, ValueError) as error:
                raise UsageError(f"{path}, line {line_number}: {name!r} is not a directory in {sequences}.") from error
            clips[name] = select_frames(directory, images)
            skipped_images += [directory / image for image in images.difference(clips[name])]
    if not clips:
        raise UsageError(f"{path} lists no clips.")
    max_length = max(map(len, clips.values()))
    for name, frames in clips.items():
        if len(frames) < max(max_length, 1):
            raise UsageError(f"{sequences / name} is missing frames: it has {len(frames)}, and others {max_length}.")
    warn_skipped_images(skipped_images)
    return {prefix + name: partial(ImageSequence, sequences / name, frames) for name, frames in clips.items()}
