import shutil
import struct
import unicodedata
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from rich.progress import Progress

from tokenmixers import UsageError
from tokenmixers.experiments.vision import decoding, sources
from tokenmixers.experiments.vision.batches import BatchLoader
from tokenmixers.experiments.vision.data import load_data
from tokenmixers.experiments.vision.settings import VisionSettings

NO_NORMALIZATION = {"mean": (0, 0, 0), "std": (1, 1, 1)}


def create_noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8).numpy()


def write_images(root, *directories, count=2):
    for directory in directories:
        (root / directory).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(create_noise(8, 8, 3)).save(root / directory / f"{index}.png")


def load_images(root, **options):
    return load_data(VisionSettings(data=root, out=root / "out", **options), 8, Progress(disable=True))


def decode_file(path):
    source = sources.SplitSource("split", [sources.ImageSample(path, "a", path.name)], 1)
    return decoding.decode_source(source, 8, lambda: None).get_pixels(slice(1))[0].numpy()


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "val"), ("Training", "Testing"), ("TRAIN", "valid"), ("seg_train", "seg_test"), ("train", "validation")],
)
def test_split_name_variants_are_recognized(tmp_path, train, test):
    write_images(tmp_path, f"{train}/a", f"{train}/b", f"{test}/a")
    data = load_images(tmp_path)
    assert (len(data.train), len(data.test)) == (4, 2)


def test_test_split_precedes_validation_unless_unlabeled(tmp_path):
    write_images(tmp_path, "train/a", "train/b", "valid/a", "test")
    assert "'valid'" in load_images(tmp_path).notes[0]
    write_images(tmp_path, "test/b")
    assert "'test'" in load_images(tmp_path).notes[0]
    assert "'valid'" in load_images(tmp_path, test_split="val").notes[0]


def test_class_missing_from_test_split_keeps_label_indices(tmp_path):
    write_images(tmp_path, "train/c2", "train/c10", "train/c1", "train/é", "test/c10")
    write_images(tmp_path, unicodedata.normalize("NFD", "test/é"))
    data = load_images(tmp_path)
    assert data.classes == ["c1", "c2", "c10", "é"]
    assert BatchLoader(data.test, data.classes, 4, NO_NORMALIZATION).labels.tolist() == [2, 2, 3, 3]
    assert "2 class(es) have no image to score on: 'c1', 'c2'." in data.notes


def test_other_files_are_skipped_and_subdirectories_are_included(tmp_path):
    write_images(tmp_path, "train/a/images", "train/b", "test/b", "train/.ipynb_checkpoints", "train/__MACOSX")
    (tmp_path / "train/a-empty").mkdir()
    (tmp_path / "train/b/loop").symlink_to(tmp_path / "train")
    (tmp_path / "train/b/1.png").rename(tmp_path / "train/b/1.JPG")
    for name in ("b/._0.png", "b/Thumbs.db", ".DS_Store", "b/notes.txt", "labels.csv"):
        (tmp_path / "train" / name).write_text("stray")
    data = load_images(tmp_path)
    assert data.train.labels.tolist() == ["a", "a", "b", "b"]
    assert any("2 file(s)" in note and "notes.txt" in note for note in data.notes)


@pytest.mark.parametrize(
    ("directories", "options", "message"),
    [
        (["train/cat", "train/dog", "test/Cat"], {}, "'Cat' meant to be 'cat'"),
        (["train/a", "test/a"], {}, "two or more classes"),
        (["train/a", "train/b"], {}, "no directory test or val"),
        (["a", "b"], {}, "--train-split . --holdout"),
        (["train", "test/a"], {}, "no images in class directories"),
        (["train/a", "train/b", "val/a", "valid/a"], {}, "Both"),
        (["train/a", "train/b", "val/a"], {"test_split": "test"}, "no directory 'test'"),
        (["train/a", "train/b"], {"test_split": "train"}, "4 training image"),
        (["train/a", "train/b"], {"holdout": 0.1}, "holds out no image"),
        (["train/a", "train/b"], {"dataset": "fashion_mnist"}, "must start with torch/"),
        (["train/a", "train/b"], {"dataset": "torch/fashion_mnist"}, "--download"),
        (["train/a", "train/b", "test/c"], {"dataset": "torch/folder"}, "no training image"),
    ],
)
def test_invalid_layout_is_rejected(tmp_path, directories, options, message):
    write_images(tmp_path, *directories)
    with pytest.raises(UsageError, match=message):
        load_images(tmp_path, **options)


def test_duplicate_is_found_under_other_name_and_format(tmp_path):
    write_images(tmp_path, "train/a", "train/b", "test/a")
    with Image.open(tmp_path / "train/b/1.png") as image:
        image.convert("RGBA").save(tmp_path / "test/a/other.tiff")
    with pytest.raises(UsageError, match=r"train/b/1\.png is test/a/other\.tiff"):
        load_images(tmp_path)
    data = load_images(tmp_path, drop_duplicates=True)
    assert (data.train.names.tolist(), len(data.test)) == (["train/a/0.png", "train/a/1.png", "train/b/0.png"], 3)


def test_holdout_is_stratified_and_keeps_duplicates_together(tmp_path):
    write_images(tmp_path, "a", "b", count=8)
    shutil.copytree(tmp_path / "a", tmp_path / "a-again")
    (tmp_path / "a-again").rename(tmp_path / "a/again")
    data = load_images(tmp_path, train_split=".", holdout=0.25)
    assert sorted(data.test.labels) == ["a"] * 4 + ["b"] * 2
    assert len(data.train) == 18


@pytest.mark.parametrize("keep", [0, 60])
def test_corrupt_image_error_names_file(tmp_path, keep):
    write_images(tmp_path, "train/a", "train/b", "test/a")
    path = tmp_path / "train/b/0.png"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UsageError, match=r"train/b/0\.png"):
        load_images(tmp_path)


def test_insufficient_disk_space_is_rejected(tmp_path, monkeypatch):
    write_images(tmp_path, "train/a", "train/b", "test/a")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(UsageError, match="TMPDIR"):
        load_images(tmp_path)


@pytest.mark.parametrize("variant", ["L", "LA", "P", "RGBA", "CMYK", "16 bits", "float", "turned", "wide"])
def test_image_modes_decode_to_same_pixels(tmp_path, variant):
    gray, path = create_noise(8, 8), tmp_path / "image.tiff"
    if variant == "turned":
        exif, path = Image.Exif(), tmp_path / "image.png"
        exif[0x0112] = 6
        Image.fromarray(np.rot90(gray)).save(path, exif=exif)
    else:
        arrays = {
            "16 bits": gray.astype(np.uint16) * 257,
            "float": gray.astype(np.float32) / 255,
            "wide": np.pad(gray, ((0, 0), (3, 3))),
        }
        (Image.fromarray(arrays[variant]) if variant in arrays else Image.fromarray(gray).convert(variant)).save(path)
    assert np.array_equal(decode_file(path), np.stack([gray] * 3, axis=2))


def test_transparent_pixels_decode_to_background(tmp_path):
    Image.fromarray(np.dstack([create_noise(8, 8, 3), np.zeros((8, 8), np.uint8)])).save(tmp_path / "clear.png")
    assert (decode_file(tmp_path / "clear.png") == 128).all()


def test_torchvision_dataset_keeps_class_indices(tmp_path):
    raw = tmp_path / "FashionMNIST/raw"
    raw.mkdir(parents=True)
    for split, labels in (("train", [9, 0, 3]), ("t10k", [9, 3])):
        header = struct.pack(">4i", 2051, len(labels), 8, 8)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(header + create_noise(len(labels), 8, 8).tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, len(labels)) + bytes(labels))
    data = load_images(tmp_path, dataset="torch/fashion_mnist")
    assert data.classes[9] == "Ankle boot"
    assert BatchLoader(data.test, data.classes, 4, NO_NORMALIZATION).labels.tolist() == [9, 3]


def test_iterable_dataset_matches_classes_by_name_and_requires_labels(tmp_path, monkeypatch):
    class Stream(torch.utils.data.IterableDataset):
        def __init__(self, names, labels):
            self.reader, self.labels = SimpleNamespace(class_to_idx={n: i for i, n in enumerate(names)}), labels

        def __len__(self):
            return 0

        def __iter__(self):
            return ((Image.fromarray(create_noise(8, 8, 3)), label) for label in self.labels)

    splits = {"train": Stream("xy", [0, 1, 1]), "val": Stream("yx", [0, 0, 1]), "test": Stream("xy", [-1])}
    monkeypatch.setattr(sources, "create_dataset", lambda name, root, split, download: splits[split])
    data = load_images(tmp_path, dataset="wds/shards", test_split="val")
    assert BatchLoader(data.test, data.classes, 4, NO_NORMALIZATION).labels.tolist() == [1, 1, 0]
    with pytest.raises(UsageError, match="label -1"):
        load_images(tmp_path, dataset="wds/shards")


def test_batches_are_deterministic_and_cover_each_epoch(tmp_path):
    write_images(tmp_path, *(f"train/{name}" for name in "abcdef"), "test/a", count=1)
    data = load_images(tmp_path)
    batches = BatchLoader(data.train, data.classes, 4, NO_NORMALIZATION)
    stored = data.train.get_pixels(slice(6)).permute(0, 3, 1, 2) / 255
    images, labels = map(
        torch.cat, zip(*(batches.get_training_batch(0, "none", step) for step in range(3)), strict=True)
    )
    assert sorted(labels[:6].tolist()) == sorted(labels[6:].tolist()) == list(range(6))
    assert torch.equal(images, stored[labels])
    assert torch.equal(batches.get_training_batch(0, "shift", 1)[0], batches.get_training_batch(0, "shift", 1)[0])
    assert not torch.equal(batches.get_training_batch(1, "none", 0)[1], labels[:4])

    for augment, expected in (("shift", {False}), ("shift-flip", {False, True})):
        flips = set()
        for step in range(3):
            for image, label in zip(*batches.get_training_batch(0, augment, step), strict=True):
                for is_flipped, original in ((False, stored[label]), (True, stored[label].flip(2))):
                    windows = original.unfold(1, 6, 1).unfold(2, 6, 1).permute(1, 2, 0, 3, 4)
                    if (windows == image[:, 1:7, 1:7]).flatten(2).all(2).any():
                        flips.add(is_flipped)
                        break
                else:
                    pytest.fail("An image is not its original, moved by at most a pixel.")
        assert flips == expected
