"""`tokenmixers bench`: validates the options, creates the cases and runs them."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import closing

import torch

from tokenmixers.bench.case import Case
from tokenmixers.bench.case_runner import run_case
from tokenmixers.bench.gpu_runner import GpuRunner
from tokenmixers.bench.ops import OPS
from tokenmixers.bench.report import record_results
from tokenmixers.bench.rows import TOKENMIXERS
from tokenmixers.bench.settings import (
    GRIDS,
    MIXER_SHAPES,
    OP_SHAPES,
    PASSES,
    SEQUENCE_COUNTS,
    SHAPES,
    BenchSettings,
    CaseShape,
)
from tokenmixers.errors import UsageError, create_unknown_name_error, require_non_negative
from tokenmixers.mixers.spec import parse_mixer_specs
from tokenmixers.utils.devices import resolve_device
from tokenmixers.utils.lists import split_list

_MAX_ELEMENTS = 1 << 32


def run_benchmark(settings: BenchSettings) -> int:
    """Validate all cases, then run them. Returns the exit status: 1 if tokenmixers failed in a GPU case."""
    device = resolve_device(settings.device)
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"--device must be cpu or cuda, got {settings.device}.")
    if settings.compile_only and device.type != "cuda":
        raise UsageError(f"--compile-only requires --device cuda, got {settings.device}.")
    if settings.clock == "cpu" and device.type != "cpu":
        raise UsageError(f"--clock cpu requires --device cpu, got {settings.device}.")
    require_non_negative(seconds=settings.seconds)
    cases = list(_create_cases(settings, device))
    if not cases:
        raise UsageError("There is nothing to time: select at least one op or mixer, one pass and one shape.")

    if device.type == "cpu":
        record_results((run_case(case, settings) for case in cases), settings.out)
        return 0
    with closing(GpuRunner(cases, settings)) as runner:
        if settings.compile_only:
            runner.compile_kernels()
            return 0
        rows = record_results(runner.run_cases(), settings.out)
    return int(any(row.implementation == TOKENMIXERS and row.skipped for row in rows))


def _create_cases(settings: BenchSettings, device: torch.device) -> Iterator[Case]:
    dtype = getattr(torch, settings.dtype or ("float32" if device.type == "cpu" else "bfloat16"))
    mixers = dict.fromkeys(spec.label for spec in parse_mixer_specs(settings.mixers)) if settings.mixers else {}
    for subject in [*_parse_names("op", settings.ops, OPS), *mixers]:
        default_shapes = OP_SHAPES[device.type] if subject in OPS else MIXER_SHAPES
        for pass_name in _parse_names("pass", settings.passes, PASSES):
            for name in default_shapes if settings.shapes is None else _split_names(settings.shapes):
                if subject in OPS and (name in GRIDS or name in SEQUENCE_COUNTS):
                    raise UsageError(f"The shape {name} is only for mixers, but --ops has {subject}. Pass --ops ''.")
                yield Case(subject, name, _parse_shape(name, device), pass_name, device, dtype)


def _split_names(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, split_list(text))))


def _parse_names(category: str, text: str, choices: Collection[str]) -> list[str]:
    for name in _split_names(text):
        if name not in choices:
            raise create_unknown_name_error(category, name, choices)
    return _split_names(text)


def _parse_shape(name: str, device: torch.device) -> CaseShape:
    if name in SHAPES:
        return SHAPES[name][device.type == "cuda"]
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){3}", name):
        raise create_unknown_name_error("shape", name, [*SHAPES, "BxTxHxN"])
    shape = CaseShape(*map(int, name.split("x")))
    if math.prod(shape) > _MAX_ELEMENTS:
        raise UsageError(f"The shape {name} has more than {_MAX_ELEMENTS} elements.")
    return shape
