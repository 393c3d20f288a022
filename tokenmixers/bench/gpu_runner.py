"""Runs GPU cases in three phases: parallel compilation, fla's autotuning, and measurement.

All GPU work is in subprocesses, because a device fault or a hung kernel makes a process's CUDA context unusable.
"""

import gc
import importlib.util
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from tokenmixers.bench import fla_autotune
from tokenmixers.bench.case import FLA_LAYER, FLA_OP, Case, import_optional
from tokenmixers.bench.case_runner import create_implementations, run_case
from tokenmixers.bench.ops import OPS
from tokenmixers.bench.rows import TOKENMIXERS, ResultRow
from tokenmixers.bench.settings import FORWARD, TRAINING, BenchSettings
from tokenmixers.bench.timing import format_exception
from tokenmixers.bench.worker import Worker, WorkerLostError
from tokenmixers.console import create_console
from tokenmixers.utils.lists import group_by

_CASE_TIMEOUT, _COMPILE_TIMEOUT_PER_CORE = 60, 7200
_MAX_WARM_UP_PROCESSES = 6  # Each holds the tensors of one case, up to 12 GiB at the default shapes.
_SHORT_LENGTH = 32


def _initialize_process(device: torch.device) -> None:
    import torch._dynamo

    torch.cuda.set_device(device)
    # fla's RWKV-7 layer calls torch.compile. It gets a static kernel for each shape, as a user with one shape does,
    # and no compiler subprocesses that start up during a measurement.
    torch._dynamo.config.automatic_dynamic_shapes = False
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


def _initialize_worker(device: torch.device) -> None:
    _initialize_process(device)
    import_optional("fla")
    gc.freeze()  # Each case starts with a garbage collection, which need not visit the imported modules.


def _call_implementations(case: Case) -> None:
    for implementation in create_implementations(replace(case, is_checked=False, includes_fla=False)):
        implementation.run()


def _warm_up_inductor(cases: list[Case]) -> None:
    """Compile what fla's layers pass to torch.compile into Inductor's disk cache."""
    fla_autotune.trace_compilations(cases)


def _warm_up_cases(cases: list[Case]) -> None:
    """Compile the tokenmixers kernels into Triton's disk cache, by calling them."""
    for case in cases:
        with suppress(Exception):  # The measurement reports the same exception.
            _call_implementations(case)
        torch.cuda.empty_cache()


def _run_tuned_case(case: Case, settings: BenchSettings) -> list[ResultRow]:
    if not case.includes_fla:
        return run_case(case, settings)
    with fla_autotune.use_autotune_results(case):
        return run_case(case, settings)


class GpuRunner:
    def __init__(self, cases: list[Case], settings: BenchSettings) -> None:
        # Training comes first, so that a run that is stopped early has the most important rows.
        self._cases = sorted(cases, key=lambda case: (case.pass_name != TRAINING, case.pass_name != FORWARD))
        self._settings, self._start = settings, time.monotonic()
        self._has_fla = all(importlib.util.find_spec(package) for package in ("triton", "fla"))
        self._proxies = fla_autotune.create_proxy_cases(self._cases)
        self._compile_timeout = _COMPILE_TIMEOUT_PER_CORE / (os.cpu_count() or 1)
        self._worker = Worker(partial(_initialize_worker, cases[0].device), torch.cuda.synchronize)

    def close(self) -> None:
        self._worker.close()

    def _log_progress(self, message: str) -> None:
        create_console().print(f"{time.monotonic() - self._start:4.0f} s: {message}", soft_wrap=True)

    def _run_fla_setup(
        self, function: Callable[..., int | None], argument: Case | list[Case], timeout: float
    ) -> int | None:
        """A failure here is only logged: the measurement compiles and autotunes whatever is missing."""
        try:
            return self._worker.call_function(function, argument, timeout=timeout)
        except Exception as error:
            self._log_progress(f"{function.__name__} failed: {format_exception(error)}")
            return None

    def _compile_fla(self, cases: list[Case]) -> None:
        if self._has_fla:
            count = self._run_fla_setup(fla_autotune.compile_fla_kernels, cases, self._compile_timeout)
            self._log_progress(f"{count or 0} fla binaries are in the disk cache")

    def compile_kernels(self) -> None:
        """Compile the tokenmixers kernels and fla's candidate configurations. Nothing is timed."""
        # Cases in one group mostly share their binaries, so they would compile the same ones if run concurrently.
        groups = group_by(self._cases, lambda case: (case.subject, case.pass_name, case.shape.length <= _SHORT_LENGTH))
        layer_cases = [case for case in self._cases if self._has_fla and case.subject == "goose" and case.is_training]
        process_count = min(_MAX_WARM_UP_PROCESSES, os.cpu_count() or 1, len(groups))
        context = multiprocessing.get_context("spawn")
        with context.Pool(process_count, _initialize_process, [self._cases[0].device]) as pool:
            tasks = [pool.apply_async(_warm_up_inductor, [layer_cases])] if layer_cases else []
            tasks += [pool.apply_async(_warm_up_cases, [group]) for group in groups.values()]
            self._compile_fla([*self._proxies, *self._cases])
            for task in tasks:
                task.wait(max(0, self._start + self._compile_timeout - time.monotonic()))
        self._log_progress("the tokenmixers kernels are in the disk cache")

    def run_cases(self) -> Iterator[list[ResultRow]]:
        """Compile, autotune fla on the proxy cases, compile its fastest configurations, and yield each case's rows."""
        self.compile_kernels()
        for proxy in self._proxies if self._has_fla else ():
            self._run_fla_setup(fla_autotune.autotune_case, proxy, _CASE_TIMEOUT)
            self._log_progress(f"autotuned fla for {proxy}")
        self._compile_fla(self._cases)
        yield from map(self.run_case, self._cases)

    def run_case(self, case: Case) -> list[ResultRow]:
        """The rows of `case`. If the worker is lost, the case is repeated without fla."""
        timeout, fla_rows = _CASE_TIMEOUT + 2 * self._settings.seconds, []
        try:
            if self._has_fla:
                try:
                    return self._worker.call_function(_run_tuned_case, case, self._settings, timeout=timeout)
                except WorkerLostError as error:
                    fla_rows = [_create_failure_row(case, FLA_OP if case.subject in OPS else FLA_LAYER, error)]
            case = replace(case, includes_fla=False)
            return self._worker.call_function(_run_tuned_case, case, self._settings, timeout=timeout) + fla_rows
        except Exception as error:
            self._log_progress(f"{case} failed: {format_exception(error)}")
            return [_create_failure_row(case, TOKENMIXERS, error)]


def _create_failure_row(case: Case, name: str, error: Exception) -> ResultRow:
    return replace(case.create_row(), implementation=name, skipped=format_exception(error))
