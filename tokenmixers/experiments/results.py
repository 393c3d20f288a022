"""`results.json`, which every experiment writes (docs/formats.md)."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from tokenmixers.errors import UsageError
from tokenmixers.experiments.recipe import migrate_optimizer_names

VERSION = 3
CONTROL = "identity"

JsonObject = dict[str, Any]
Results = JsonObject
"""The contents of results.json."""
Arm = JsonObject
"""The keys that identify one unit of work in a study, which include `mixer` and `seed`."""
Run = JsonObject
"""One entry of `runs` in results.json: the keys of an arm, and the metrics measured for it."""


def read_results(path: Path) -> Results:
    """Read results.json of any format version, and convert it to the newest."""
    return migrate_results(read_stored_results(path))


def migrate_results(results: Results) -> Results:
    """Return `results` in the newest format version. No stored number changes."""
    if results["version"] == VERSION:
        return results
    results, is_atem = migrate_optimizer_names(results), results.get("experiment") == "atem"
    if results["version"] == 1:
        results |= {"failures": [], "fixed": {}}
        if is_atem:
            shared = {"quant_step": results["settings"]["quant_step"], "context_frames": 2}
            results["runs"] = [run | shared for run in results["runs"]]
    if is_atem:
        runs = [run | {"is_estimate": False} for run in results["runs"]]
        results |= {"runs": runs, "color": "rgb", "is_psnr_pooled": True}
    return results | {"version": VERSION}


def read_stored_results(path: Path) -> Results:
    """Read results.json without converting it to the newest format version."""
    try:
        results = json.loads(path.read_bytes())  # Given bytes, json detects UTF-16 and a byte order mark.
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the results {path}: {error}.") from error
    if not isinstance(results, dict) or results.get("version") not in range(1, VERSION + 1):
        raise UsageError(f"{path} does not hold results of format version 1 to {VERSION}.")
    return results


def describe_machine(device: torch.device) -> JsonObject:
    """Return the hardware and versions that affect timings. No host name or path is included."""
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": version("torch"),
    }
