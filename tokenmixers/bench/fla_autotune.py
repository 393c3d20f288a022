"""Autotunes fla's Triton kernels for each shape, with parallel compilation and stored results.

fla's autotuners compile their configurations one at a time, hundreds for each op and head count, and they
reuse the first shape's result for other batch sizes and lengths. This module replaces their search. Once a kernel's
configuration is chosen, its launches go through fla's and Triton's unmodified code.
"""

import functools
import importlib.metadata
import json
import math
import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from tokenmixers.bench.case import FLA_NAMES, Case
from tokenmixers.bench.case_runner import create_implementations
from tokenmixers.bench.settings import ONE_TOKEN, TRAINING, CaseShape

_PROXY_HEADS = 4
_KERNEL_MILLISECONDS, _MAX_KERNEL_SAMPLES = 1.0, 5
# Shapes with equal B x H and T share a result, as do calls with and without a final state (`ht`) or a float32 `u`.
_IGNORED_ARGUMENTS = ("H", "HV", "ht", "u")
# The kernels that loop over chunks. In the others, loops with `tl.dot` have too few iterations to pipeline.
_STATE_SCAN_SUFFIXES = ("_h", "_dh", "_dhu")

Compilations = dict[tuple[int, str], Callable[[], Any]]
_compilations: list[Callable[[], Any]] = []  # Inherited by forked processes, since kernels cannot be pickled.


def create_proxy_cases(cases: list[Case]) -> list[Case]:
    """The cases on which to autotune the scans of `cases`: the same B x H and T, with H = 4.

    fla compiles each kernel for one H. A proxy has its case's grid and work for each program, and all proxies share
    one set of binaries, so only the fastest configuration has to be compiled for the real H.
    """
    proxies = []
    for case in cases:
        batch, length, heads, head_size = case.shape
        op = {"finch": "wkv6", "goose": "wkv7"}.get(case.subject, case.subject)
        if op in ("wkv6", "wkv7") and case.pass_name != ONE_TOKEN and batch * heads % _PROXY_HEADS == 0:
            shape = CaseShape(batch * heads // _PROXY_HEADS, length, _PROXY_HEADS, head_size)
            proxies.append(replace(case, subject=op, shape_name="proxy", shape=shape, pass_name=TRAINING))
    return list(dict.fromkeys(proxies))


def prune_configs(configs: list[Any], kernel_name: str, has_dot: bool, head_size: int) -> list[Any]:
    """Drop the `triton.Config`s that duplicate another, leave threads idle or spill. No rule drops all of them."""
    is_state_scan = kernel_name.endswith(_STATE_SCAN_SUFFIXES)
    rules: list[Callable[[Any], bool]] = [
        lambda config: all(config.kwargs.get(block, 0) <= head_size for block in ("BK", "BV")),
        lambda config: config.num_warps <= (8 if has_dot and not is_state_scan else 16),
        lambda config: config.kwargs.get("B", 0) <= 32 * 32 * config.num_warps,  # An activation's values per thread.
        lambda config: is_state_scan or config.num_stages == 2,
    ]
    for rule in rules:
        configs = list(filter(rule, configs)) or configs
    return configs


@functools.cache
def _get_results_path() -> Path:
    import triton

    name = f"{torch.cuda.get_device_name()} triton {triton.__version__} fla {importlib.metadata.version('fla-core')}"
    directory = Path(triton.knobs.cache.dir)
    directory.mkdir(parents=True, exist_ok=True)
    return directory / f"tokenmixers-autotune-{re.sub(r'[^A-Za-z0-9.]+', '-', name)}.jsonl"


@functools.cache
def _load_results() -> dict[str, str]:
    """The fastest configuration for each key that this process or an earlier one has autotuned."""
    results = {}
    for line in _get_results_path().read_bytes().splitlines() if _get_results_path().exists() else []:
        with suppress(ValueError):  # A damaged line is autotuned again.
            record = json.loads(line)
            results[record["key"]] = record["config"]
    return results


def _store_result(key: str, config: Any, milliseconds: float) -> None:
    _load_results()[key] = str(config)
    with _get_results_path().open("a") as file:
        file.write(json.dumps({"key": key, "config": str(config), "ms": milliseconds}) + "\n")


def _select_candidates(case: Case, autotuner: Any, configs: list[Any], kwargs: dict[str, Any]) -> tuple[str, list[Any]]:
    """The key of this launch, and its stored configuration if there is one, or else the configurations to time."""
    batch, length, heads, head_size = case.shape
    kernel, arguments = autotuner.base_fn, {**autotuner.nargs, **kwargs}
    parts = [kernel.__module__, kernel.__name__, batch * heads, 1 if case.pass_name == ONE_TOKEN else length, head_size]
    for name, value in sorted(arguments.items()):
        if name not in _IGNORED_ARGUMENTS and (name in autotuner.keys or torch.is_tensor(value)):
            parts.append(f"{name}={getattr(value, 'dtype', value)}")
    key = " ".join(map(str, parts))
    jit_function = autotuner.fn
    while not hasattr(jit_function, "src"):
        jit_function = jit_function.fn
    stored = [config for config in configs if str(config) == _load_results().get(key)]
    return key, stored or prune_configs(configs, kernel.__name__, "tl.dot(" in jit_function.src, head_size)


def _create_fla_runs(case: Case) -> list[Callable[[], object]]:
    if case.pass_name == ONE_TOKEN and not case.subject.startswith("wkv"):
        return []
    return [peer.run for peer in create_implementations(replace(case, is_checked=False)) if peer.name in FLA_NAMES]


def _call_ignoring_errors(runs: list[Callable[[], object]]) -> None:
    for run in runs:
        with suppress(Exception):  # The measurement reports the same exception in the setting's row.
            run()


def trace_compilations(cases: list[Case]) -> Compilations:
    """Call fla on `cases` without launching its Triton kernels, and return the compilations that it would need."""
    from triton.runtime import Autotuner, JITFunction

    compilations: Compilations = {}
    traced_keys: set[str] = set()
    run_kernel, compile_kernel = JITFunction.run, JITFunction._do_compile

    def trace_autotuner(autotuner: Any, *args: Any, **kwargs: Any) -> None:
        autotuner.nargs = dict(zip(autotuner.arg_names, args, strict=False))
        key, configs = _select_candidates(case, autotuner, autotuner.prune_configs(kwargs), kwargs)
        autotuner.nargs = None
        if len(configs) == 1 or key not in traced_keys:  # Only the first launch with a key times its candidates.
            for config in configs:
                autotuner.fn.run(*args, **kwargs, **config.all_kwargs())
        traced_keys.add(key)

    def trace_compilation(kernel: Any, key: str, *args: Any) -> None:
        compilations[id(kernel), key] = functools.partial(compile_kernel, kernel, key, *args)

    for case in cases:
        runs = _create_fla_runs(case)
        with (
            patch.object(Autotuner, "run", trace_autotuner),
            patch.object(JITFunction, "run", lambda *args, **kwargs: run_kernel(*args, **kwargs | {"warmup": True})),
            patch.object(JITFunction, "_do_compile", trace_compilation),
        ):
            _call_ignoring_errors(runs)
        del runs
        torch.cuda.empty_cache()
    return compilations


def _run_compilation(index: int) -> None:
    import triton

    with suppress(Exception):  # The autotuner skips a configuration that does not compile.
        kernel = _compilations[index]()
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)  # Triton 3.6 runs a C compiler here.


def compile_fla_kernels(cases: list[Case]) -> int:
    """Compile what fla needs for `cases` into Triton's disk cache, on all cores. Returns the number of binaries."""
    with torch.compiler.set_stance("force_eager"):
        _compilations[:] = trace_compilations(cases).values()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        return len(list(pool.map(_run_compilation, range(len(_compilations)))))


def _time_kernel(launch: Callable[[], None], quantiles: Any = None) -> float:
    """The minimum milliseconds of a few launches."""
    launch()
    times: list[float] = []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    flush_buffer = torch.empty(64 << 20, dtype=torch.int32, device="cuda")
    while sum(times) < _KERNEL_MILLISECONDS and len(times) < _MAX_KERNEL_SAMPLES:
        for _ in range(2):  # Evicts the L2 cache, and keeps the GPU busy until the host has issued the launch.
            flush_buffer.zero_()
        start.record()
        launch()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times)


@contextmanager
def use_autotune_results(case: Case) -> Iterator[None]:
    """Give each fla kernel its stored configuration for `case`. A kernel without one is autotuned on its first call."""
    from triton.runtime import Autotuner

    get_configs, autotuners = Autotuner.prune_configs, set()

    def time_config(autotuner: Any, config: Any, kwargs: dict[str, Any]) -> float:
        with suppress(Exception):  # For example, a compiler error in this configuration.
            milliseconds = autotuner._bench(*autotuner.nargs.values(), config=config, **kwargs)
            return milliseconds if isinstance(milliseconds, float) else math.inf
        return math.inf

    def select_config(autotuner: Any, kwargs: dict[str, Any]) -> list[Any]:
        configs = get_configs(autotuner, kwargs)
        if not autotuner.base_fn.__module__.startswith("fla."):
            return configs
        key, configs = _select_candidates(case, autotuner, configs, kwargs)
        if len(configs) > 1:
            autotuner.do_bench = _time_kernel
            times = {config: time_config(autotuner, config, kwargs) for config in configs}
            torch.cuda.synchronize()  # Raises after a device fault, which would invalidate `times`.
            configs = [min(times, key=times.__getitem__)]
            if math.isfinite(times[configs[0]]):
                _store_result(key, configs[0], times[configs[0]])
        autotuner.do_bench, autotuner.cache_results = lambda launch, quantiles: 0.0, False
        autotuners.add(autotuner)
        return configs

    try:
        with patch.object(Autotuner, "prune_configs", select_config):  # Called only on a miss in `autotuner.cache`.
            yield
    finally:
        for autotuner in autotuners:
            autotuner.cache.clear()


def autotune_case(case: Case) -> None:
    runs = _create_fla_runs(case)
    with use_autotune_results(case):
        _call_ignoring_errors(runs)
    torch.cuda.synchronize()
