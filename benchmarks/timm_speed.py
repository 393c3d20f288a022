"""Times vit_tiny on a CPU, stock and swapped: the adapter's overhead, and a linear mixer at each image size."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import timm
import torch
from script import ScriptSettings, run_script
from torch import Tensor, nn

from tokenmixers import Mixer, swap_mixers
from tokenmixers.bench.rows import TOKENMIXERS, ResultRow, create_row
from tokenmixers.bench.settings import FORWARD
from tokenmixers.bench.timing import Implementation, Timer

ADAPTER_CASES = ((224, 1), (224, 4), (448, 1))
"""Image sizes and batch sizes. The adapter's overhead is constant for each call, so it shows most on a small input."""


@dataclass(frozen=True, kw_only=True)
class Settings(ScriptSettings):
    """Time float32 inference of vit_tiny_patch16_224 with swapped mixers against the stock model."""

    mixer: str = "finch"
    """The mixer to compare with stock attention."""
    sizes: tuple[int, ...] = (224, 448, 512, 576, 1024)
    """The image sizes at which that mixer is timed, with a batch of one."""
    seconds: float = 4.0
    """The minimum sampling time of each size. The adapter's cases get three times as long."""


class FixedGridMixer(nn.Module):
    """Calls a mixer with a constant grid, in place of the adapter and its hooks."""

    def __init__(self, mixer: Mixer, grid_size: int) -> None:
        super().__init__()
        self.mixer, self.grid = mixer, (grid_size, grid_size)

    def forward(self, x: Tensor, **_: object) -> Tensor:
        return self.mixer(x, grid=self.grid, num_prefix=1)


def create_vit(image_size: int, mixer: str | None = None, **options: int) -> nn.Module:
    """The model is swapped at a small image size, because the swap runs a forward pass."""
    model = timm.create_model("vit_tiny_patch16_224", img_size=32).eval()
    if mixer is not None:
        swap_mixers(model, mixer, **options)
    model.set_input_size((image_size, image_size))
    return model


def create_attention_models(image_size: int) -> dict[str, nn.Module]:
    """Three models that compute the same function."""
    stock, swapped = create_vit(image_size), create_vit(image_size, "attention", num_heads=3)
    swapped.load_state_dict({key.replace(".attn.", ".attn.mixer."): value for key, value in stock.state_dict().items()})
    without_adapter = copy.deepcopy(stock)
    for block, source in zip(without_adapter.blocks, swapped.blocks, strict=True):
        block.attn = FixedGridMixer(copy.deepcopy(source.attn.mixer), image_size // 16)
    return {TOKENMIXERS: swapped, "stock": stock, "tokenmixers, no adapter": without_adapter}


@torch.inference_mode()
def measure_models(subject: str, models: dict[str, nn.Module], size: int, batch: int, timer: Timer) -> list[ResultRow]:
    images, shape = torch.randn(batch, 3, size, size), f"{batch}x{size}x{size}"
    implementations = [Implementation(name, partial(model, images)) for name, model in models.items()]
    return timer.measure_implementations(create_row(subject, FORWARD, shape, shape), implementations)


def measure_cases(settings: Settings) -> Iterator[list[ResultRow]]:
    timer = Timer(min_seconds=3 * settings.seconds, clock=settings.clock)
    for size, batch in ADAPTER_CASES:
        yield measure_models("vit_tiny, stock weights", create_attention_models(size), size, batch, timer)
    timer = Timer(min_seconds=settings.seconds, clock=settings.clock)
    for size in settings.sizes:
        models = {TOKENMIXERS: create_vit(size, settings.mixer), "stock": create_vit(size)}
        yield measure_models(f"vit_tiny, {settings.mixer}", models, size, 1, timer)


if __name__ == "__main__":
    run_script(Settings, measure_cases)
