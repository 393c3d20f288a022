"""A study's directory on disk. Only the main process uses it."""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from tokenmixers.errors import UsageError
from tokenmixers.experiments.results import Arm, Results, migrate_results, read_stored_results
from tokenmixers.experiments.training.checkpoint import METADATA_KEY
from tokenmixers.files import STAGING_SUFFIX, flush_to_disk, replace_file
from tokenmixers.utils.records import is_record_file

RESULTS, RUNS, LOCK = "results.json", "runs", ".lock"
CHECKPOINTS = "checkpoints"
_MAX_NAME_LENGTH = 255  # The limit of common file systems, which a hybrid of three specs can exceed.


def format_arm_name(arm: Arm) -> str:
    """Return MIXER-seedN[-KEYVALUE...], escaped for use as a file name."""
    keys = sorted(arm, key=lambda key: (key != "mixer", key != "seed", key))
    return _quote_file_name("-".join(str(arm[key]) if key == "mixer" else f"{key}{arm[key]}" for key in keys))


def _quote_file_name(text: str) -> str:
    name = quote(text, safe="+,=@")
    if len(name) > _MAX_NAME_LENGTH:
        name = f"{name[:100]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return name if name.strip(".") else f"_{name}"


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.runs = path / RUNS
        self._lock = FileLock(path / LOCK, timeout=0)
        self._created_directories: list[Path] = []

    def read_progress(self) -> Results | None:
        """Return the stored results, or None if no arm has produced output. Rejects a directory of other files."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"The output directory {self.path} is a file.")
        if not (self.path / RESULTS).exists():
            for path in (*self.path.glob("results.*"), *self.path.glob(RUNS)):
                raise UsageError(f"{self.path} already holds {path.name}. Choose another directory or remove it.")
            if (self.path / LOCK).is_file() and (self.path / LOCK).stat().st_size:  # Locking may truncate it.
                raise UsageError(f"{self.path} already holds {LOCK}. Choose another directory or remove it.")
            return None
        try:
            results = read_stored_results(self.path / RESULTS)
        except UsageError as error:
            raise UsageError(f"{error} Choose another directory.") from error
        if results["version"] < 3 and results.get("experiment") == "atem":
            raise UsageError(
                f"{self.path} holds a study of an earlier release, whose training recipe and metrics differ, so it "
                "cannot be resumed. Choose another directory. `tokenmixers atem evaluate` still scores its models."
            )
        if "finished_arms" not in results:
            raise UsageError(
                f"{self.path} already holds results, of format version {results['version']}, that cannot be resumed. "
                "Choose another directory or remove it."
            )
        results = migrate_results(results)
        files = (path for path in self.runs.rglob("*") if path.is_file() and path.parent.suffix != STAGING_SUFFIX)
        return results if results["runs"] or results["failures"] or results["complete"] or any(files) else None

    def acquire_lock(self) -> None:
        self._created_directories = [
            directory for directory in (self.path, *self.path.parents) if not directory.exists()
        ]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout as error:
            raise UsageError(
                f"Another command is running in {self.path}. Wait, or choose another directory."
            ) from error
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}.") from error

    def remove_staging_directories(self) -> None:
        """Remove the temporary directories that a killed study left. The caller must hold the lock."""
        for path in (*self.path.glob(f".results.*{STAGING_SUFFIX}"), *self.runs.rglob(f".*{STAGING_SUFFIX}")):
            shutil.rmtree(path)

    def release_lock(self) -> None:
        self._lock.release()

    def write_results(self, results: Results) -> None:
        """Replace the file atomically, so that a killed run never leaves it truncated."""
        replace_file(self.path / RESULTS, f"{json.dumps(results, indent=1, allow_nan=False)}\n".encode())

    def remove_created_files(self) -> None:
        """Remove what `acquire_lock` and `write_results` created. For a study in which no arm has produced output."""
        if self.runs.exists():
            shutil.rmtree(self.runs)
        (self.path / RESULTS).unlink(missing_ok=True)
        self.release_lock()
        (self.path / LOCK).unlink(missing_ok=True)
        for directory in self._created_directories:
            if not any(directory.iterdir()):
                directory.rmdir()


def get_checkpoint_path(directory: Path, name: str) -> Path:
    return directory / CHECKPOINTS / f"{_quote_file_name(name)}.safetensors"


def list_checkpoints(directory: Path) -> list[Path]:
    return sorted((directory / CHECKPOINTS).glob("*.safetensors"))


def remove_checkpoints(directory: Path) -> None:
    """Remove the training checkpoints, and their directory unless it holds other files."""
    for path in list_checkpoints(directory):
        if is_record_file(path, METADATA_KEY):
            path.unlink()
    with suppress(OSError):
        (directory / CHECKPOINTS).rmdir()


def flush_outputs(directory: Path) -> None:
    """Flush an arm's files, which must survive a power failure once its checkpoints are removed."""
    for path in (*directory.rglob("*"), directory, directory.parent):
        if path.exists():
            flush_to_disk(path)
