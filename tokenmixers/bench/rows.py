"""The result of timing one implementation on one case, and its stored form, `rows.jsonl` (docs/benchmarks.md)."""

import importlib.metadata
import json
import math
import platform
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import torch

from tokenmixers.bench.settings import Clock
from tokenmixers.errors import UsageError

FORMAT_VERSION = 1
TOKENMIXERS = "tokenmixers"
"""The name of the implementation under test. Any other implementation is a peer."""
_STORED_KEYS = {"pass_name": "pass", "implementation": "contender"}
_METRICS = ("error", "peak_mib", "ms", "spread", "samples")
_PACKAGES = ("tokenmixers", "torch", "numba", "triton", "timm", "fla-core", "ggml-python", "transformers", "rwkv")


@dataclass(frozen=True)
class ResultRow:
    subject: str
    pass_name: str
    shape: str
    sizes: str
    dtype: str
    hardware: str
    threads: int
    versions: dict[str, str]
    clock: Clock = "wall"
    implementation: str = TOKENMIXERS
    setting: str = ""
    ms: float = math.inf
    spread: float | None = None
    samples: int = 0
    peak_mib: float | None = None
    error: float | None = None
    matmul_share: float | None = None
    skipped: str | None = None

    def to_json(self) -> str:
        """A skipped row has no metrics, and the optional keys are omitted at their defaults."""
        omitted = [name for name in ("clock", "matmul_share") if getattr(self, name) == getattr(ResultRow, name)]
        omitted += _METRICS if self.skipped else ["skipped"]
        record = {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items() if name not in omitted}
        return json.dumps({"format": FORMAT_VERSION, **record})

    @classmethod
    def from_json(cls, line: str) -> Self:
        record = json.loads(line)
        if (version := record.pop("format", None)) != FORMAT_VERSION:
            raise UsageError(f"A benchmark row must have format {FORMAT_VERSION}, got {version!r}.")
        return cls(**{name: record.pop(key) for name, key in _STORED_KEYS.items()}, **record)


def create_row(
    subject: str, pass_name: str, shape: str, sizes: str, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> ResultRow:
    """A row with the labels of a case and this machine's description, and no metrics yet."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    hardware = _get_cpu_name() if device == "cpu" else torch.cuda.get_device_name(device)
    dtype_name = str(dtype).removeprefix("torch.")
    return ResultRow(subject, pass_name, shape, sizes, dtype_name, hardware, torch.get_num_threads(), versions)


def _get_cpu_name() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    match = re.search(r"model name\s*: (.*)", cpu_info)
    return f"{match[1] if match else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
