"""Creates and measures the implementations of a case, whether its subject is an op or a mixer."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from tokenmixers.bench.case import Case
from tokenmixers.bench.mixers import create_mixer_implementations
from tokenmixers.bench.ops import OPS, create_op_implementations
from tokenmixers.bench.rows import ResultRow
from tokenmixers.bench.settings import ONE_TOKEN, BenchSettings
from tokenmixers.bench.timing import Implementation, Timer

_MATMULS = ("aten::mm", "aten::addmm", "aten::bmm", "mkldnn::_linear_pointwise")


def create_implementations(case: Case) -> list[Implementation]:
    torch.manual_seed(0)
    return create_op_implementations(case) if case.subject in OPS else create_mixer_implementations(case)


def run_case(case: Case, settings: BenchSettings) -> list[ResultRow]:
    implementations = [entry for entry in create_implementations(case) if settings.slow_peers or not entry.is_slow]
    timer = Timer(min_seconds=settings.seconds, clock=settings.clock, device=str(case.device))
    rows = timer.measure_implementations(case.create_row(), implementations)
    if case.subject not in OPS and case.device.type == "cpu" and case.pass_name != ONE_TOKEN:
        fractions = [_profile_matmul_fraction(implementations[0].run) for _ in range(3)]
        rows[0] = replace(rows[0], matmul_share=round(statistics.median(fractions), 3))
    return rows


def _profile_matmul_fraction(run: Callable[[], object]) -> float:
    """The fraction of one call's time on a CPU that PyTorch's matrix products take."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Disables the profiler's log output.
    with torch.autograd.profiler.profile() as profile:
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
    return sum(event.self_cpu_time_total for event in profile.key_averages() if event.key in _MATMULS) / 1e6 / seconds
