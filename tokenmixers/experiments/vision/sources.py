"""Sources of labeled images: a directory for each class, or one of timm's data sets."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from natsort import natsorted
from PIL import Image
from timm.data import ImageDataset, create_dataset
from torch.utils.data import IterableDataset

from tokenmixers.errors import UsageError

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing")
VALIDATION_NAMES = ("val", "valid", "validation", "eval", "evaluation", "dev")
# HEIC is listed so that such files raise an error, rather than being skipped, where Pillow cannot read them.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".apng", ".bmp", ".gif", ".tif", ".tiff", ".tga"),
    *(".webp", ".avif", ".heic", ".heif", ".pbm", ".pgm", ".ppm", ".pnm"),
}
_LAYOUT_HINT = "Use DATA/SPLIT/CLASS/IMAGE."
_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"}


class ImageSample(NamedTuple):
    image: Path | BinaryIO | Image.Image
    label: str
    name: str  # for messages


@dataclass
class SplitSource:
    """One split. Labels are names, so that they cannot be numbered differently in two splits."""

    name: str
    samples: Iterable[ImageSample]
    length: int
    """0 if unknown."""
    class_order: list[str] = field(default_factory=list)
    """The data set's own numbering, if it has one."""
    notes: list[str] = field(default_factory=list)


def open_directory(root: Path, split: str | None, is_train: bool) -> SplitSource:
    """`split` defaults to the training directory, or to the first test or validation directory that has classes."""
    if not root.is_dir():
        raise UsageError(f"{root} is not a directory{'. Unpack it first' if root.exists() else ''}.")
    directories = [path for path in _list_entries(root) if path.is_dir()]
    if split is not None:
        synonyms = next((names for names in (TRAIN_NAMES, TEST_NAMES, VALIDATION_NAMES) if split.lower() in names), ())
        exact = [root / split] if (root / split).is_dir() else []
        matches = exact or _find_split(directories, synonyms)
    elif is_train:
        matches = _find_split(directories, TRAIN_NAMES)
    else:
        matches = _find_split(directories, TEST_NAMES) + _find_split(directories, VALIDATION_NAMES)
    if not matches:
        expected = repr(split) if split is not None else "train" if is_train else "test or val"
        names = ", ".join(path.name for path in directories[:10]) or "no directory"
        advice = "If those are classes, pass --train-split . --holdout 0.2" if is_train else "Or pass --holdout 0.2"
        raise UsageError(f"{root} has no directory {expected}; it holds {names}. {_LAYOUT_HINT} {advice}")
    for directory in matches:
        source = _scan_classes(directory, root)
        if source.length:
            return source
    raise UsageError(f"{matches[0]} has no images in class directories. {_LAYOUT_HINT} Or pass --holdout 0.2")


def _find_split(directories: list[Path], names: tuple[str, ...]) -> list[Path]:
    """Find the directory that has one of `names`, ignoring case, or else contains it as in train_set or seg_train."""
    exact = [path for path in directories if path.name.lower() in names]
    matches = exact or [path for path in directories if set(re.split("[-_]", path.name.lower())) & set(names)]
    if len(matches) > 1:
        raise UsageError(f"Both {matches[0]} and {matches[1]} could be the split. Pass --train-split or --test-split.")
    return matches


def _list_entries(directory: Path) -> list[Path]:
    """Hidden files and operating system metadata are excluded."""
    names = (name for name in sorted(os.listdir(directory)) if name[0] != "." and name.lower() not in _SYSTEM_NAMES)
    return [directory / name for name in natsorted(names, key=_normalize_name)]


def _normalize_name(name: str) -> str:
    """macOS stores file names in decomposed form."""
    return unicodedata.normalize("NFC", name)


def _walk_files(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    for path in _list_entries(directory):
        if not path.is_dir():
            yield path
        elif path.resolve() not in ancestors:  # A symbolic link may point to an ancestor.
            yield from _walk_files(path, ancestors | {path.resolve()})


def _scan_classes(split: Path, root: Path) -> SplitSource:
    samples, skipped = [], []
    for entry in _list_entries(split):
        is_class = entry.is_dir()
        ancestors = frozenset(path.resolve() for path in (root, split, entry))
        for path in _walk_files(entry, ancestors) if is_class else [entry]:
            name = os.path.relpath(path, root)
            if is_class and path.suffix.lower() in IMAGE_SUFFIXES:
                samples.append(ImageSample(path, _normalize_name(entry.name), name))
            else:
                skipped.append(name)
    notes = [f"Skipped {len(skipped)} file(s) that are not images of a class, such as {skipped[0]}."] if skipped else []
    return SplitSource(os.path.relpath(split, root), samples, len(samples), notes=notes)


def open_dataset(dataset: str, root: Path, split: str | None, is_train: bool, download: bool) -> SplitSource:
    """`dataset` is a name that timm.data.create_dataset takes."""
    prefix, _, rest = dataset.lower().partition("/")
    if not dataset or (prefix == "torch" and rest in ("folder", "image_folder")):
        return open_directory(root, split, is_train)  # timm would number each split's classes separately.
    if prefix not in ("torch", "hfds", "hfids", "tfds", "wds"):
        raise UsageError(f"The data set {dataset!r} must start with torch/, hfds/, hfids/, tfds/ or wds/.")
    has_no_test_labels = prefix == "torch" and rest in ("imagenet", "places365", "inaturalist", "inat")
    split = split or ("train" if is_train else "validation" if has_no_test_labels else "test")
    description = f"split {split!r} of {dataset} in {root}"
    with _translate_read_errors(description):
        loaded = create_dataset(dataset, str(root), split, download=download)
    names = _get_class_names(loaded)
    return SplitSource(split, _iterate_samples(loaded, names, split, description), len(loaded), list(names.values()))


@contextmanager
def _translate_read_errors(description: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (AssertionError, EOFError, ImportError, KeyError, OSError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"Cannot read the {description}: {str(error).replace('download=True', '--download')}"
        ) from error


def _get_class_names(dataset: Any) -> dict[int, str]:
    """Return the names by class index, or an empty dict if they are not unique strings."""
    names = getattr(dataset, "classes", None)
    if names is not None:
        is_usable = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
        return dict(enumerate(names)) if is_usable else {}
    indices = getattr(getattr(dataset, "reader", None), "class_to_idx", None) or {}
    return dict(sorted((index, str(name)) for name, index in indices.items()))


def _iterate_samples(dataset: Any, names: dict[int, str], split: str, description: str) -> Iterator[ImageSample]:
    # ImageDataset itself would replace a damaged image with the next one.
    indexed = dataset.reader if isinstance(dataset, ImageDataset) else dataset
    items = dataset if isinstance(dataset, IterableDataset) else (indexed[i] for i in range(len(dataset)))
    with _translate_read_errors(description):
        for index, (image, label, *_) in enumerate(items):
            if not isinstance(label, Integral) or label < 0:
                raise UsageError(
                    f"Image {index} of the {description} has the label {label!r}, which is not a class index. "
                    "Name a labeled split with --test-split, or pass --holdout."
                )
            yield ImageSample(image, names.get(int(label), str(label)), f"{split} image {index}")
