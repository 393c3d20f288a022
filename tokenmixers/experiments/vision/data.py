"""The training images and the scored images: one list of classes, and no image in both."""

import difflib
from dataclasses import dataclass

import numpy as np
from natsort import natsorted
from rich.progress import Progress

from tokenmixers.errors import UsageError
from tokenmixers.experiments.progress import open_progress_bar
from tokenmixers.experiments.vision.decoding import ImageSet, decode_source
from tokenmixers.experiments.vision.settings import VisionSettings
from tokenmixers.experiments.vision.sources import SplitSource, open_dataset, open_directory
from tokenmixers.utils.lists import format_truncated_list


@dataclass(frozen=True)
class ImageData:
    train: ImageSet
    test: ImageSet
    classes: list[str]
    """A class's label is its index in this list."""
    notes: list[str]


def load_data(settings: VisionSettings, image_size: int, progress: Progress) -> ImageData:
    def open_source(split: str | None, is_train: bool) -> SplitSource:
        if settings.dataset is None:
            return open_directory(settings.data, split, is_train)
        return open_dataset(settings.dataset, settings.data, split, is_train, settings.download)

    def decode_split(split: SplitSource) -> ImageSet:
        with open_progress_bar(progress, f"Reading {split.name}", split.length or None) as advance:
            return decode_source(split, image_size, advance)

    sources = [open_source(settings.train_split, True)]
    if settings.holdout is None:
        sources.append(open_source(settings.test_split, False))
        if all(isinstance(split.samples, list) for split in sources):  # Fail before the slow decoding.
            _check_classes(*({sample.label for sample in split.samples} for split in sources))
        train, test = map(decode_split, sources)
    else:
        train, test = _split_holdout(decode_split(sources[0]), settings.holdout)
    train, notes = _remove_test_duplicates(train, test, settings.drop_duplicates)

    trained = set(train.labels)
    _check_classes(trained, set(test.labels))
    classes = list(dict.fromkeys([*sources[0].class_order, *natsorted(sorted(trained))]))
    if unscored := natsorted(sorted(trained - set(test.labels))):
        notes.append(f"{len(unscored)} class(es) have no image to score on: {_format_names(unscored)}.")
    scored_on = f"images of the split {sources[1].name!r}" if sources[1:] else "more, held out from it"
    summary = (
        f"Trained on {len(train)} images of the split {sources[0].name!r}, in {len(trained)} classes; "
        f"scored on {len(test)} {scored_on}."
    )
    return ImageData(train, test, classes, [summary, *notes, *(note for split in sources for note in split.notes)])


def _split_holdout(images: ImageSet, fraction: float) -> tuple[ImageSet, ImageSet]:
    """Images are selected by their digests, so that duplicates stay together and file names do not matter."""
    by_class: dict[str, set[str]] = {}
    for label, digest in zip(images.labels, images.digests, strict=True):
        by_class.setdefault(label, set()).add(digest)
    held: set[str] = set()
    for digests in by_class.values():
        held.update(sorted(digests)[: min(round(fraction * len(digests)), len(digests) - 1)])
    if not held:
        raise UsageError(f"--holdout {fraction} holds out no image: the classes are too small.")
    is_held = _match_digests(images, held)
    return images.select_images(~is_held), images.select_images(is_held)


def _remove_test_duplicates(train: ImageSet, test: ImageSet, drop_duplicates: bool) -> tuple[ImageSet, list[str]]:
    scored = dict(zip(test.digests, test.names, strict=True))
    is_scored = _match_digests(train, set(scored))
    if not is_scored.any():
        return train, []
    duplicates = train.select_images(is_scored)
    if not drop_duplicates:
        raise UsageError(
            f"{len(duplicates)} training image(s) are also among the scored ones, which would inflate the accuracy: "
            f"{duplicates.names[0]} is {scored[duplicates.digests[0]]}. Remove them, or pass --drop-duplicates."
        )
    note = f"Left out {len(duplicates)} training image(s) that are among the scored ones."
    return train.select_images(~is_scored), [note]


def _match_digests(images: ImageSet, digests: set[str]) -> np.ndarray:
    return np.array([digest in digests for digest in images.digests])


def _check_classes(trained: set[str], scored: set[str]) -> None:
    if len(trained) < 2:
        names = _format_names(list(trained)) or "none"
        raise UsageError(f"Training needs two or more classes, but its images have: {names}.")
    if unseen := natsorted(sorted(scored - trained)):
        by_lower = {name.lower(): name for name in sorted(trained)}
        nearest = difflib.get_close_matches(unseen[0].lower(), by_lower, n=1)
        hint = f" Is {unseen[0]!r} meant to be {by_lower[nearest[0]]!r}?" if nearest else ""
        raise UsageError(f"{len(unseen)} class(es) to score on have no training image: {_format_names(unseen)}.{hint}")


def _format_names(names: list[str]) -> str:
    return format_truncated_list(map(repr, names), max_count=5)
