"""Distributes scoring tasks over the processes, and stores each result so that an interrupted command resumes."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem.metrics import Metrics
from tokenmixers.experiments.training import Accelerator, all_gather_object, run_on_main_process
from tokenmixers.files import replace_file

VERSION = 1  # Entries of another version are computed again.


class TaskResult(NamedTuple):
    metrics: Metrics
    files: Mapping[str, bytes] = {}  # by name; they are written beside the cache file


class ScoreCache:
    """An append-only JSON Lines file, which only the main process accesses. Every process must make the same calls."""

    def __init__(self, path: Path, accelerator: Accelerator) -> None:
        self._path, self._accelerator = path, accelerator
        self._metrics = run_on_main_process(accelerator, self._read_entries)

    def run_tasks(
        self, tasks: Mapping[str, Callable[[], TaskResult]], on_task: Callable[[str], None] = lambda key: None
    ) -> dict[str, Metrics]:
        """Return the metrics for each key, which must identify all of its task's inputs.

        Each process runs one task of a round, so consecutive tasks should take about the same time.
        `on_task` is called for each task that is cached or that another process has run.
        """
        accelerator, rank = self._accelerator, self._accelerator.process_index
        pending = [key for key in tasks if key not in self._metrics]
        for key in tasks.keys() - pending:
            on_task(key)
        for start in range(0, len(pending), accelerator.num_processes):
            keys = pending[start : start + accelerator.num_processes]
            outcome: TaskResult | Exception | None
            try:
                outcome = tasks[keys[rank]]() if rank < len(keys) else None
            except (UsageError, OSError) as error:
                outcome = error
            outcomes = dict(zip(keys, all_gather_object(accelerator, outcome), strict=False))
            self._store_scores({key: score for key, score in outcomes.items() if isinstance(score, TaskResult)})
            for index, (key, result) in enumerate(outcomes.items()):
                if isinstance(result, Exception):
                    raise result
                if index != rank:
                    on_task(key)
        return {key: self._metrics[key] for key in tasks}

    def _read_entries(self) -> dict[str, Metrics]:
        entries = {}
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # A killed process may leave a truncated line.
                if (entry := json.loads(line))["version"] == VERSION:
                    entries[entry["key"]] = entry["metrics"]
        return entries

    def _store_scores(self, scores: Mapping[str, TaskResult]) -> None:
        def append_entries() -> None:
            for key, score in scores.items():
                self._path.parent.mkdir(exist_ok=True)
                for name, data in score.files.items():
                    replace_file(self._path.with_name(name), data)
                with self._path.open("a") as file:  # The leading newline terminates a truncated line.
                    file.write("\n" + json.dumps({"version": VERSION, "key": key, "metrics": score.metrics}))

        run_on_main_process(self._accelerator, append_entries)
        self._metrics |= {key: score.metrics for key, score in scores.items()}
