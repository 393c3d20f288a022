"""The kernel launches, time and peak memory of each mixer's forward and backward pass, under bfloat16 autocast.

python benchmarks/launch_counts.py --compile-only     # optional: compiles the kernels in parallel processes
python benchmarks/launch_counts.py                    # prints a Markdown table, one line as each case ends
"""

import multiprocessing
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
import tyro
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile

from tokenmixers.bench.case import create_pass
from tokenmixers.bench.mixers import create_mixer_for_shape
from tokenmixers.bench.rows import TOKENMIXERS, create_row
from tokenmixers.bench.settings import TRAINING, CaseShape
from tokenmixers.bench.timing import Implementation, Timer, format_exception
from tokenmixers.mixers import get_mixer_class, list_mixers

SEQUENTIAL_MIXERS = ("rnn", "gru")
"""These launch kernels for each token, and are slow to profile, so they come last."""
COMPILE_PROCESSES = 4


@dataclass(frozen=True)
class Settings:
    mixers: tuple[str, ...] = ()
    """By default, all registered mixers."""
    shape: tuple[int, int, int, int] = (8, 4096, 16, 64)
    """B, T, H and the head size. The width is H times the head size."""
    compile_only: bool = False
    """Fill Triton's disk cache and measure nothing."""


def list_variants(name: str) -> list[str]:
    capabilities = get_mixer_class(name).capabilities
    return ["causal"] * capabilities.causal + ["masked"] + ["bidirectional"] * capabilities.bidirectional


def create_implementation(name: str, shape: CaseShape, variant: str) -> Implementation:
    cls = get_mixer_class(name)
    mixer = create_mixer_for_shape(cls, shape, cls.capabilities.causal and variant != "bidirectional").cuda()
    x = torch.randn(shape.batch, shape.length, mixer.dim, device="cuda")
    lengths = torch.linspace(shape.length, shape.length // 2, shape.batch, device="cuda")
    mask = torch.arange(shape.length, device="cuda") < lengths[:, None] if variant == "masked" else None

    def forward(x: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return mixer(x, mask)

    with torch.no_grad():
        dy = torch.randn_like(forward(x))
    run = create_pass(forward, [x], dy, list(mixer.parameters()))
    return Implementation(TOKENMIXERS, run, is_slow=name in SEQUENTIAL_MIXERS)


def compile_kernels(name: str, shape: CaseShape) -> None:
    for variant in list_variants(name):
        with suppress(Exception):  # The measurement reports the same exception.
            create_implementation(name, shape, variant).run()
        torch.cuda.empty_cache()


def count_launches(implementation: Implementation) -> int:
    """Kernels, copies and fills on the device."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        implementation.run()
        torch.cuda.synchronize()
    return sum(event.device_type() == DeviceType.CUDA for event in profiler.profiler.kineto_results.events())


def main(settings: Settings) -> int:
    shape, has_failure = CaseShape(*settings.shape), False
    names = sorted(settings.mixers or list_mixers(), key=lambda name: name in SEQUENTIAL_MIXERS)
    if settings.compile_only:
        with multiprocessing.get_context("spawn").Pool(COMPILE_PROCESSES) as pool:
            pool.map(partial(compile_kernels, shape=shape), names, chunksize=1)
        return 0
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {shape}, forward + backward, bfloat16 autocast\n"
    )
    print("| mixer | variant | launches | ms | peak MiB |\n| --- | --- | --- | --- | --- |")
    for name in names:
        for variant in list_variants(name):
            try:
                implementation = create_implementation(name, shape, variant)
                case_row = create_row(name, TRAINING, variant, str(shape), "cuda")
                (row,) = Timer(device="cuda").measure_implementations(case_row, [implementation])
                cells = f"{count_launches(implementation)} | {row.ms} | {row.peak_mib:.0f}"
            except Exception as error:
                cells, has_failure = f"{format_exception(error)} | |", True
            print(f"| {name} | {variant} | {cells} |", flush=True)
    return int(has_failure)


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Settings, description=__doc__)))
