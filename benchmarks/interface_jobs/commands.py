"""Each command's start-up, in a new process."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from interface_jobs import Job


def run_python(arguments: list[str], expects_usage_error: bool) -> None:
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if not (process.stderr.startswith("error: ") if expects_usage_error else process.returncode == 0):
        raise SystemExit(f"python {' '.join(arguments)} exited with status {process.returncode}:\n{process.stderr}")


def create_command_jobs(directory: Path) -> Iterator[Job]:
    """A long-running command gets an unknown mixer or a missing file, which it rejects after its imports."""
    yield Job("start-up", "import torch", "small", "new process", partial(run_python, ["-c", "import torch"], False))
    study_options = ["--mixers", "unknown", "--out", str(directory / "out")]
    missing_files = [str(directory / name) for name in "abc"]
    for command, options in {
        "list": [],
        "check": ["unknown"],
        "bench": study_options,
        "atem compare": study_options,
        "atem encode": missing_files,
        "atem decode": missing_files,
        "vision": [*study_options, "--data", str(directory)],
        "groups": study_options,
        "coinflip": study_options,
        "recall": study_options,
    }.items():
        run = partial(run_python, ["-m", "tokenmixers", *command.split(), *options], command != "list")
        yield Job("start-up", command, "small", "new process", run)
