"""Measures the throughput of training or evaluation steps."""

import time
from statistics import median

import numpy as np

from tokenmixers.experiments.training import Accelerator


class ThroughputMeter:
    """Measures items per second in the median step, which excludes kernel compilation and checkpoint writes."""

    def __init__(self, unit: str) -> None:
        """`unit` names the items in the metrics' keys, such as "tokens"."""
        self._unit = unit
        self._item_counts: list[int] = []
        self._clocks: list[tuple[float, float]] = []

    def record_step(self, item_count: int) -> None:
        """Call after each step. The first only starts the clocks."""
        self._item_counts.append(item_count)
        self._clocks.append((time.perf_counter(), time.process_time()))

    def compute_metrics(self, name: str, accelerator: Accelerator) -> dict[str, float | None]:
        """Return the rates by wall time, and by CPU time if this process's CPU does all the work."""
        counts_all_work = accelerator.device.type == "cpu" and accelerator.num_processes == 1
        by_cpu = self._compute_rate(1) if counts_all_work else None
        prefix = f"{name}_{self._unit}_per"
        return {f"{prefix}_second": self._compute_rate(0), f"{prefix}_cpu_second": by_cpu}

    def _compute_rate(self, clock: int) -> float | None:
        seconds = np.diff([clocks[clock] for clocks in self._clocks]) / self._item_counts[1:]
        return 1 / float(median(seconds)) if len(seconds) and median(seconds) > 0 else None
