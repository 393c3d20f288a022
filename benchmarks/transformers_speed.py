"""Times `mamba`, `mamba2` and `kda` against transformers' layers on a CPU, in a forward and backward pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from script import ScriptSettings, run_script
from transformers_layers import LayerAndWeights, convert_kda, convert_mamba, convert_mamba2

from tokenmixers import create_mixer
from tokenmixers.bench.case import create_pass, import_optional
from tokenmixers.bench.rows import TOKENMIXERS, ResultRow, create_row
from tokenmixers.bench.settings import TRAINING
from tokenmixers.bench.timing import Implementation, Timer


@dataclass(frozen=True, kw_only=True)
class Settings(ScriptSettings):
    """Time each mixer, with its default options, against transformers' layer with the same weights."""

    mixers: tuple[Literal["mamba", "mamba2", "kda"], ...] = ("mamba", "mamba2", "kda")
    shapes: tuple[str, ...] = ("48x21x64", "16x64x128", "4x197x192", "1x256x768")
    """Each is batch x length x width. MambaMixer's backward pass is quadratic in the length."""
    seconds: float = 3.0
    """The minimum sampling time of each mixer and shape."""
    calls: int = 1
    """Consecutive passes in each sample. With one, each pass starts from the heap and cache that a peer left."""


def list_peers(name: str) -> dict[str, Callable[[Any], LayerAndWeights]]:
    if name == "kda":
        return {"KimiLinearDeltaAttention": convert_kda}
    if name == "mamba2":  # Mamba2Mixer pads a sequence to whole chunks, of 256 tokens by default.
        return {"Mamba2Mixer": convert_mamba2, "Mamba2Mixer with chunk_size=64": partial(convert_mamba2, chunk_size=64)}
    if import_optional("mambapy"):
        return {"MambaMixer": convert_mamba, "MambaMixer with mambapy": partial(convert_mamba, use_mambapy=True)}
    return {"MambaMixer": convert_mamba}


def create_implementations(name: str, batch: int, length: int, dim: int) -> Iterator[Implementation]:
    mixer, (x, dy) = create_mixer(name, dim), torch.randn(2, batch, length, dim)
    expected = create_pass(mixer.double(), [x[:1].double()], dy[:1].double())()
    yield Implementation(TOKENMIXERS, create_pass(mixer.float(), [x], dy, list(mixer.parameters())), expected=expected)
    for peer_name, convert_mixer in list_peers(name).items():
        layer, weights = convert_mixer(mixer)
        layer.load_state_dict(weights)
        run = create_pass(layer, [x], dy, list(layer.parameters()))
        yield Implementation(peer_name, run, expected=expected, is_slow=True)


def measure_cases(settings: Settings) -> Iterator[list[ResultRow]]:
    timer = Timer(min_seconds=settings.seconds, min_calls_per_sample=settings.calls, clock=settings.clock)
    for name in settings.mixers:
        for shape in settings.shapes:
            implementations = list(create_implementations(name, *map(int, shape.split("x"))))
            yield timer.measure_implementations(create_row(name, TRAINING, shape, shape), implementations)


if __name__ == "__main__":
    run_script(Settings, measure_cases)
