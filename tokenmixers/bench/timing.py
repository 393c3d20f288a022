"""The timing harness: it verifies each implementation of a case, then times them all in alternation."""

import ctypes
import gc
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenmixers.bench.rows import TOKENMIXERS, ResultRow
from tokenmixers.bench.settings import Clock
from tokenmixers.ops.cpu.memory import free_list

# Above this relative root-mean-square error against float64, a result is incorrect.
_MAX_ERROR = {"float32": 5e-3, "float16": 2e-2, "bfloat16": 1e-1}
_LONG_CALL_SECONDS = 2.0
# Shorter calls are repeated within a sample. On a GPU that amortises the synchronisation, which takes tens of
# microseconds, and lets each call's launches overlap the previous call's kernels, as they do in a model.
_MIN_SAMPLE_SECONDS = {"cpu": 0.002, "cuda": 0.01}


@dataclass(frozen=True)
class Implementation:
    name: str
    """All settings of one peer share a name. The report uses the fastest setting."""
    run: Callable[[], Any]
    """The call that is timed."""
    setting: str = ""
    expected: Sequence[Tensor] | None = None
    """The float64 results of `run` for the first sample, or None if there is no reference."""
    to_expected_layout: Callable[[Any], Sequence[Tensor]] = lambda results: results
    """Converts the results of `run` to the layout of `expected`, outside the timed region."""
    is_slow: bool = False
    """If so, and its second warm-up call exceeds `_LONG_CALL_SECONDS`, that call is its only sample."""
    skip_reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Timer:
    """Samples the implementations in rounds, until both `min_rounds` and `min_seconds` are reached."""

    min_seconds: float = 0.0
    min_rounds: int = 5
    min_calls_per_sample: int = 1
    clock: Clock = "wall"
    device: str = "cpu"

    def measure_implementations(
        self, case_row: ResultRow, implementations: Sequence[Implementation]
    ) -> list[ResultRow]:
        """Complete `case_row` for each implementation. An exception is recorded for a peer, and otherwise raised."""
        rows: list[ResultRow] = []
        samples: dict[int, list[float]] = {}
        calls_per_sample: dict[int, int] = {}
        for index, implementation in enumerate(implementations):
            row = replace(
                case_row, implementation=implementation.name, setting=implementation.setting, clock=self.clock
            )
            row = self._warm_up(row, implementation)
            rows.append(row)
            if not row.skipped and not (implementation.is_slow and row.ms > 1e3 * _LONG_CALL_SECONDS):
                call_count = int(1e3 * _MIN_SAMPLE_SECONDS[torch.device(self.device).type] / row.ms)
                samples[index], calls_per_sample[index] = [], max(self.min_calls_per_sample, call_count)

        gc.collect()
        deadline, round_count = time.perf_counter() + self.min_seconds, 0
        while samples and (round_count < self.min_rounds or time.perf_counter() < deadline):
            round_count += 1
            for index, call_count in calls_per_sample.items():
                start = self._read_clock()
                for _ in range(call_count):
                    implementations[index].run()
                samples[index].append((self._read_clock() - start) / call_count)
        return [_summarize_samples(row, samples[index]) if index in samples else row for index, row in enumerate(rows)]

    def _warm_up(self, row: ResultRow, implementation: Implementation) -> ResultRow:
        """Call twice. Returns `row` with the error, the peak memory and the second call's time, or as skipped."""
        if implementation.skip_reason:
            return replace(row, skipped=implementation.skip_reason)
        # Tracking memory on a CPU trims the heap, which would slow the one call that times a slow implementation.
        tracked_call = 0 if implementation.is_slow and self.device == "cpu" else 1
        try:
            for call_index in range(2):
                get_peak_mib = _track_peak_memory(self.device) if call_index == tracked_call else None
                start = self._read_clock()
                results = implementation.run()
                seconds = self._read_clock() - start
                if get_peak_mib:
                    row = replace(row, peak_mib=round(get_peak_mib(), 1))
                if call_index == 0:
                    row = replace(row, error=_verify_results(implementation, results, row.dtype))
                del results
        except Exception as error:
            if implementation.name == TOKENMIXERS:
                raise
            return replace(row, skipped=format_exception(error))
        return _summarize_samples(row, [seconds])

    def _read_clock(self) -> float:
        if self.clock == "cpu":
            times = os.times()
            return time.process_time() + times.children_user + times.children_system
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


def format_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _verify_results(implementation: Implementation, results: Any, dtype: str) -> float | None:
    """Return the largest relative error against `implementation.expected`, or raise if it exceeds `_MAX_ERROR`."""
    if implementation.expected is None:
        return None
    pairs = zip(implementation.to_expected_layout(results), implementation.expected, strict=False)
    errors = [
        (actual[:1].to(expected) - expected).norm() / expected.norm().clamp(min=1e-30) for actual, expected in pairs
    ]
    error = float(torch.stack(errors).max())
    if not error <= _MAX_ERROR[dtype]:
        raise ArithmeticError(f"{implementation.name} has a relative error of {error:.2g} against float64")
    return error


def _summarize_samples(row: ResultRow, seconds: list[float]) -> ResultRow:
    median = max(statistics.median(seconds), 1e-6)  # A coarse CPU clock can measure a short call as 0.
    if len(seconds) > 1:
        lower_quartile, _, upper_quartile = statistics.quantiles(seconds, method="inclusive")
        row = replace(row, spread=round((upper_quartile - lower_quartile) / median, 3))
    return replace(row, ms=float(f"{median * 1e3:.4g}"), samples=len(seconds))


def _track_peak_memory(device: str) -> Callable[[], float] | None:
    """A function that returns the peak MiB allocated since this call. On a CPU, None without Linux and glibc."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        return lambda: (torch.cuda.max_memory_allocated(device) - initial_bytes) / 2**20
    if platform.libc_ver()[0] != "glibc":
        return None
    free_list.clear()
    ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, the peak resident size.
    except OSError:
        return None
    initial_mib = _read_resident_mib("VmRSS")
    return lambda: max(0.0, _read_resident_mib("VmHWM") - initial_mib)


def _read_resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
