"""Measures the samples a second that `atem compare` loads from a Vimeo-like tree, for the `paper` preset."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
import torch
import tyro
from PIL import Image
from rich.progress import Progress

from tokenmixers.experiments.atem.batches import CropSampler
from tokenmixers.experiments.atem.data import load_videos
from tokenmixers.integrations.vct import VCTConfig

FRAME_COUNT, HEIGHT, WIDTH = 7, 256, 448
DISTINCT_CLIP_COUNT = 8


@dataclass(frozen=True)
class Settings:
    """Request batches as the training loop does. The files are in the page cache, so disk speed is not measured."""

    workers: tuple[int, ...] = (1, 2)
    """The worker counts to measure. 0 passes no count, for releases that load in the training thread."""
    batch_size: int = 256
    steps: int = 48
    step_seconds: float = 0.0
    """Sleep this long after each batch, as the host does while a GPU runs the step."""
    clip_count: int = 1000


def write_vimeo_tree(root: Path, clip_count: int) -> None:
    """Write septuplets of PNG frames that move across a photograph. Most are hard links, which saves disk space."""
    names = [f"{index // 1000 + 1:05}/{index % 1000 + 1:04}" for index in range(clip_count + 1)]
    train_image, test_image = skimage.data.astronaut(), skimage.data.coffee()
    for index, name in enumerate(names):
        (directory := root / "sequences" / name).mkdir(parents=True)
        for frame in range(FRAME_COUNT):
            path = directory / f"im{frame + 1}.png"
            if DISTINCT_CLIP_COUNT <= index < clip_count:
                path.hardlink_to(root / "sequences" / names[index % DISTINCT_CLIP_COUNT] / path.name)
            else:
                image, top = (test_image, 0) if index == clip_count else (train_image, 30 * index)
                Image.fromarray(np.array(image[top : top + HEIGHT, 4 * frame : 4 * frame + WIDTH])).save(path)
    (root / "sep_trainlist.txt").write_text("\n".join(names[:-1]))
    (root / "sep_testlist.txt").write_text(names[-1])


def main(settings: Settings) -> None:
    torch.set_num_threads(1)  # as under torchrun
    config = VCTConfig.preset("paper", "attention")
    with tempfile.TemporaryDirectory() as directory:
        write_vimeo_tree(root := Path(directory), settings.clip_count)
        clips, _ = load_videos(root, root, Progress(disable=True))
        for workers in settings.workers:
            options: dict[str, Any] = {"workers": workers} if workers else {}
            sampler = CropSampler(clips, config, settings.batch_size, settings.steps, True, **options)
            start, start_cpu = time.perf_counter(), time.process_time()
            for step in range(settings.steps):
                sampler.get_batch(0, 1, step)
                time.sleep(settings.step_seconds)
            seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
            sample_count = settings.steps * settings.batch_size
            print(
                f"workers={workers}: {sample_count / seconds:.0f} samples a second, "
                f"{sample_count / cpu_seconds:.0f} a CPU second"
            )


if __name__ == "__main__":
    main(tyro.cli(Settings))
