"""`Study`, which opens or resumes an output directory and records each arm's outcome."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from rich.console import Console

from tokenmixers.errors import UsageError
from tokenmixers.experiments.config_diff import describe_changes, normalize_json
from tokenmixers.experiments.report_files import validate_report_files
from tokenmixers.experiments.results import VERSION, Arm, JsonObject, Results, Run, describe_machine
from tokenmixers.experiments.study.directory import (
    RunDirectory,
    flush_outputs,
    format_arm_name,
    get_checkpoint_path,
    list_checkpoints,
    remove_checkpoints,
)
from tokenmixers.experiments.training import Diverged
from tokenmixers.experiments.training.checkpoint import Checkpoint
from tokenmixers.experiments.training.distributed import Accelerator, all_gather_object, run_on_main_process

PROGRESS_KEYS = ("complete", "runs", "failures", "finished_arms", "machine", "several_machines")


class Study:
    """A context manager that locks an output directory. Every process enters it, and only the main one writes.

    Args:
        out: The output directory. If it holds a compatible study, that study is resumed.
        experiment: The experiment's name.
        fixed: The settings and data fingerprints that all arms share, as JSON values. A directory that was created
            with other values is rejected.
        arms: All arms, including those that have already finished.
        accelerator: The result of `create_accelerator`.
        console: The console for messages.
        report_files: The relative paths of the report's files. The study is rejected if one holds a user's file.

    Attributes:
        results: The contents of results.json. An experiment may add keys, which are kept on resumption.
        is_main: Whether this is the main process.
    """

    def __init__(
        self,
        out: Path,
        experiment: str,
        fixed: JsonObject,
        arms: Sequence[Arm],
        accelerator: Accelerator,
        console: Console,
        report_files: Sequence[str] = (),
    ) -> None:
        self.out, self.arms, self.accelerator, self.console = Path(out), list(arms), accelerator, console
        self.is_main: bool = accelerator.is_main_process
        self.results: Results = {}
        self._directory, self._report_files = RunDirectory(self.out), report_files
        header: Results = {"experiment": experiment, "precision": accelerator.mixed_precision, "fixed": fixed}
        self._header = normalize_json(header)
        if key := _find_non_finite_key([self._header["fixed"], *self.arms]):
            raise UsageError(f"The setting {key} must be finite.")
        for name, count in Counter(format_arm_name(arm).lower() for arm in self.arms).items():
            if count > 1:
                raise UsageError(f"The arm {name} is requested {count} times.")

    def __enter__(self) -> Self:
        main, *others = all_gather_object(self.accelerator, {**_get_fixed_settings(self._header), "arms": self.arms})
        for rank, other in enumerate(others, 1):
            if changes := describe_changes(main, other):
                raise UsageError(f"Process {rank} has other settings or data than the main process: {changes}.")
        try:
            self.results.update(run_on_main_process(self.accelerator, self._open_directory))
        except BaseException:
            self._directory.release_lock()
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        try:
            if self.is_main and self._directory.read_progress() is None:
                self._directory.remove_created_files()
            elif self.is_main and error_type is KeyboardInterrupt:
                self.console.print(f"Interrupted. Run the same command again to resume {self.out}.")
        finally:
            self._directory.release_lock()
        if error_type is None:  # torchrun on another machine would wait only minutes for the main process
            self.accelerator.wait_for_everyone()

    @property
    def pending(self) -> list[Arm]:
        """The arms that have neither finished nor diverged."""
        return self._list_pending_arms(self.results)

    @contextmanager
    def arm(self, arm: Arm) -> Iterator[Path]:
        """Run one arm, in every process. Yields its directory, which exists on the main process's machine.

        `Diverged` ends the block and is recorded. Any other error stops the study and leaves the arm pending.
        """
        self._require_pending(arm)
        directory = self._get_arm_directory(arm)

        def begin_arm() -> None:
            self.results["complete"] = False
            machine = describe_machine(self.accelerator.device)
            if self.results.setdefault("machine", machine) != machine:
                self.results["several_machines"] = True
            self.save()
            directory.mkdir(parents=True, exist_ok=True)

        run_on_main_process(self.accelerator, begin_arm)
        failure = None
        try:
            yield directory
        except Diverged as error:
            failure = str(error)
        failure = next((text for text in all_gather_object(self.accelerator, failure) if text is not None), None)
        self.results.update(run_on_main_process(self.accelerator, lambda: self._end_arm(arm, failure)))

    def checkpoint(self, folder: Path, stage: str = "training") -> Path:
        """Return the checkpoint path for one training of the arm in `folder`. It is removed when the arm ends."""
        return get_checkpoint_path(folder, stage)

    def shared_checkpoint(self, name: str) -> Path:
        """Return the checkpoint path for a training that several arms share. It is kept for arms added later."""
        return get_checkpoint_path(self._directory.runs, name)

    def add(self, arm: Arm, runs: Sequence[Run]) -> None:
        """Record all of an arm's runs, which finishes it. A metric that is not finite raises `Diverged`."""
        if not self.is_main:
            return
        self._require_pending(arm)
        if isinstance(runs, dict) or not runs:
            raise UsageError(f"The arm {format_arm_name(arm)} needs a list of one or more runs.")
        runs = normalize_json([{**arm, **run} for run in runs])
        if key := _find_non_finite_key(runs):
            raise Diverged(f"The measured {key} is not finite.")
        flush_outputs(self._get_arm_directory(arm))
        self._record_outcome(arm, runs=runs, finished_arms=[normalize_json(arm)])

    def save(self) -> None:
        """Write `results` now. Beginning or ending an arm does so too."""
        if self.is_main:
            self._directory.write_results(self.results)

    def finish(self) -> None:
        """Mark the results complete. Other processes need not call it."""
        if self.pending:
            raise UsageError(f"The study is not finished: {_format_arm_names(self.pending)} added no runs.")
        self.results["complete"] = True
        self.save()

    def _open_directory(self) -> Results:
        # Validate before locking too, so that no lock file is created in an incompatible directory.
        self._read_resumable_results()
        self._directory.acquire_lock()
        results = self._read_resumable_results()
        self._directory.remove_staging_directories()
        if results is None:
            results = {"version": VERSION, **self._header, "complete": False, "runs": [], "failures": []}
            results["finished_arms"] = []
            self._directory.write_results(results)
            return results
        # The process may have been killed between recording an arm and removing its checkpoints.
        for arm in _list_ended_arms(results):
            remove_checkpoints(self._get_arm_directory(arm))
        pending_count = len(self._list_pending_arms(results))
        self.console.print(f"Resuming {self.out}: {len(self.arms) - pending_count} of {len(self.arms)} arms are done.")
        return results

    def _read_resumable_results(self) -> Results | None:
        """Return the stored results, if any. Raises UsageError if this study cannot resume from them."""
        results = self._directory.read_progress()
        validate_report_files(self.out, self._report_files)
        if results is None:
            return None
        if changes := describe_changes(_get_fixed_settings(results), _get_fixed_settings(self._header)):
            raise UsageError(
                f"{self.out} holds a study with other settings: {changes}. Use the old ones, or another directory."
            )
        requested = normalize_json(self.arms)
        if dropped := [arm for arm in _list_ended_arms(results) if arm not in requested]:
            raise UsageError(
                f"{self.out} holds arms that are no longer requested: {_format_arm_names(dropped)}. "
                "Request them too (they are not run again), or choose another directory."
            )
        for directory in map(self._get_arm_directory, self._list_pending_arms(results)):
            # Starting an arm clears `complete`, so the study has not written to this directory.
            if results["complete"] and any(directory.glob("*")):
                raise UsageError(f"{directory} holds files that this study did not write. Move or remove it.")
        for directory in (self._directory.runs, *map(self._get_arm_directory, self._list_pending_arms(results))):
            for path in list_checkpoints(directory):
                Checkpoint.from_file(path, with_tensors=False).check_launch(path, self.accelerator)
        return results

    def _end_arm(self, arm: Arm, failure: str | None) -> Results:
        if failure is not None:
            if arm not in self.pending:
                raise Diverged(f"{format_arm_name(arm)}, after its runs were added: {failure}")
            self._record_outcome(arm, failures=[normalize_json({**arm, "error": failure})])
            self.console.print(f"{format_arm_name(arm)}: {failure}")
        return {key: self.results[key] for key in PROGRESS_KEYS if key in self.results}

    def _record_outcome(self, arm: Arm, **additions: Sequence[JsonObject]) -> None:
        # The file is written first, so that the arm stays pending in memory too if the write fails.
        extended = {key: [*self.results[key], *items] for key, items in additions.items()}
        self._directory.write_results(self.results | extended)
        for key, items in additions.items():
            self.results[key].extend(items)
        remove_checkpoints(self._get_arm_directory(arm))

    def _list_pending_arms(self, results: Results) -> list[Arm]:
        ended = _list_ended_arms(results)
        return [arm for arm in self.arms if normalize_json(arm) not in ended]

    def _require_pending(self, arm: Arm) -> None:
        if arm not in self.pending:
            raise UsageError(f"{format_arm_name(arm)} is not one of the study's pending arms.")

    def _get_arm_directory(self, arm: Arm) -> Path:
        return self._directory.runs / format_arm_name(arm)


def _get_fixed_settings(results: Results) -> Results:
    """Return all values that must not change in one directory, under the names that error messages use."""
    header = {key: results[key] for key in ("experiment", "precision")}
    reserved = (*header, "arms")
    return header | {f"fixed.{key}" if key in reserved else key: value for key, value in results["fixed"].items()}


def _list_ended_arms(results: Results) -> list[Arm]:
    diverged = [{key: value for key, value in failure.items() if key != "error"} for failure in results["failures"]]
    return [*results["finished_arms"], *diverged]


def _format_arm_names(arms: Sequence[Arm]) -> str:
    return ", ".join(map(format_arm_name, arms))


def _find_non_finite_key(value: object, key: str = "") -> str | None:
    """Return the key of the first NaN or infinity, which JSON cannot represent."""
    if isinstance(value, dict):
        keys = (_find_non_finite_key(item, name) for name, item in value.items())
    elif isinstance(value, list | tuple):
        keys = (_find_non_finite_key(item, key) for item in value)
    else:
        return key if isinstance(value, float) and not math.isfinite(value) else None
    return next(filter(None, keys), None)
