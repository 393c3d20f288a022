"""Times the video codec's rate estimate, encoder and decoder on one frame that has context."""

import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

from tokenmixers.integrations.vct import Codec, VCTConfig, VideoModel, estimate_frames, load_model, save_model
from tokenmixers.utils.video import Color, from_levels

Item = TypeVar("Item")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Time the last frame of a panning synthetic clip, by default with an untrained `small` model."""

    model: Path | None = None
    """A model file, which overrides `mixer`, `color` and `rdoq`."""
    mixer: str = "attention"
    color: Color = "yuv420"
    rdoq: bool = True
    width: int = 1920
    height: int = 1080
    frame_count: int = 2
    device: str = "cpu"


def create_frames(settings: Settings, color: Color) -> Tensor:
    """Smooth noise (frame_count, H, W, 3) that moves by one pixel in each frame."""
    size = settings.height, settings.width + settings.frame_count
    still = F.interpolate(255 * torch.rand(1, 3, size[0] // 16 + 1, size[1] // 16 + 1), size, mode="bicubic")
    return from_levels(still[0].unfold(2, settings.width, 1)[:, :, 1:].permute(2, 1, 3, 0), color, bit_depth=8)


def record_times(items: Iterable[Item], times: list[float]) -> Iterator[Item]:
    """Append the time to `times` after the consumer has finished with each item."""
    for item in items:
        yield item
        times.append(time.perf_counter())


def measure_coding(settings: Settings, model_path: Path) -> None:
    codec, model = Codec(model_path, settings.device), load_model(model_path).to(settings.device)
    frames = create_frames(settings, model.config.color)
    times: dict[str, list[float]] = {"estimate": [], "encode": [], "decode": []}
    bits = sum(frame.file_bits.item() for frame in record_times(estimate_frames(model, frames), times["estimate"]))
    data = codec.encode(record_times(frames, times["encode"])).data
    list(record_times(codec.decode(data), times["decode"]))
    print(", ".join(f"{name} {ends[-1] - ends[-2]:.2f} s" for name, ends in times.items()))
    print(f"The file has {len(data):,} bytes, and the estimate differs by {bits / 8 / len(data) - 1:+.3%}.")


def main(settings: Settings) -> None:
    if settings.frame_count < 2:
        raise SystemExit(f"error: frame_count must be at least 2, got {settings.frame_count}.")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory:
        model_path = settings.model or Path(directory) / "model.safetensors"
        if settings.model is None:
            config = VCTConfig.preset("small", settings.mixer, color=settings.color, rdoq=settings.rdoq)
            save_model(VideoModel(config), model_path)
        measure_coding(settings, model_path)


if __name__ == "__main__":
    main(tyro.cli(Settings))
