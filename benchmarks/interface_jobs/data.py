"""Reading and writing videos, and loading the datasets of `atem compare` and `vision`."""

import shutil
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from rich.progress import Progress
from torch import Tensor

from interface_jobs import Job, label_sizes
from tokenmixers.experiments.atem.data import load_videos
from tokenmixers.experiments.video.finding import read_frames
from tokenmixers.experiments.video.writing import write_video
from tokenmixers.experiments.vision.data import load_data
from tokenmixers.experiments.vision.settings import VisionSettings

HEIGHT, WIDTH = 90, 170
FILE_NAMES = {".mp4": "clip.mp4", ".y4m": "clip.y4m", ".yuv": f"clip_{WIDTH}x{HEIGHT}_420.yuv", "PNG directory": "clip"}


def create_image(rng: np.random.Generator, height: int, width: int) -> Image.Image:
    return Image.fromarray(rng.integers(256, size=(6, 9, 3), dtype=np.uint8)).resize((width, height))


def generate_panning_frames(length: int, seed: int) -> Iterator[Tensor]:
    image = torch.from_numpy(np.array(create_image(np.random.default_rng(seed), HEIGHT, WIDTH)))
    return (image.roll(3 * index, dims=1) for index in range(length))


def write_clip(path: Path, length: int, seed: int = 0) -> None:
    shutil.rmtree(path, ignore_errors=True)
    write_video(path, generate_panning_frames(length, seed), Fraction(25))


def read_clip(path: Path) -> None:
    deque(read_frames(path), maxlen=0)


def create_video_file_jobs(directory: Path) -> Iterator[Job]:
    for subject, name in FILE_NAMES.items():
        for size, length in label_sizes(3, 45, 450):
            yield Job(subject, "write", size, f"{length} frames", partial(write_clip, directory / name, length))
            yield Job(subject, "read", size, f"{length} frames", partial(read_clip, directory / name))


def create_dataset_jobs(directory: Path) -> Iterator[Job]:
    progress, rng = Progress(disable=True), np.random.default_rng(0)
    for size, count in label_sizes(2, 14, 140):
        splits = [directory / f"videos{count}" / split for split in ("train", "test")]
        for index in range(count):
            splits[index % 2].mkdir(parents=True, exist_ok=True)
            write_clip(splits[index % 2] / f"{index}.mp4", 7, seed=index)
        yield Job("video dataset", "load", size, f"{count} clips", partial(load_videos, *splits, progress))
    for size, count in label_sizes(12, 230, 2300):
        root = directory / f"images{count}"
        for index in range(count):
            class_directory = root / ("train", "test")[index % 2] / f"class{index % 3}"
            class_directory.mkdir(parents=True, exist_ok=True)
            create_image(rng, HEIGHT, WIDTH).save(class_directory / f"{index}.jpg")
        settings = VisionSettings(data=root, out=directory / "unused")
        yield Job("image dataset", "load", size, f"{count} images", partial(load_data, settings, 64, progress))
