"""The options and the entry point that the timing scripts share."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import tyro

from tokenmixers import UsageError
from tokenmixers.bench.report import record_results
from tokenmixers.bench.rows import ResultRow
from tokenmixers.bench.settings import Clock


@dataclass(frozen=True, kw_only=True)
class ScriptSettings:
    out: Path | None = None
    """A new directory for rows.jsonl, tables.md and speed.png. Without it, results are only printed."""
    threads: int = torch.get_num_threads()
    """The thread count of PyTorch and of the CPU kernels."""
    clock: Clock = "wall"
    """cpu measures CPU time, summed over all threads, which other processes affect less than wall-clock time."""


Settings = TypeVar("Settings", bound=ScriptSettings)


def run_script(settings_class: type[Settings], measure_cases: Callable[[Settings], Iterator[list[ResultRow]]]) -> None:
    """Parse the command line, then print and store the rows that `measure_cases` yields for each case."""
    settings = tyro.cli(settings_class)
    torch.set_num_threads(settings.threads)
    torch.manual_seed(0)
    gc.freeze()  # Each case starts with a garbage collection, which need not visit the imported modules.
    try:
        record_results(measure_cases(settings), settings.out)
    except UsageError as error:
        raise SystemExit(f"error: {error}") from None
