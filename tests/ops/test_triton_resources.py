"""The kernels compile for each GPU architecture, fit in its shared memory, and multiply on its tensor cores."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "triton_resources.py"
MIXERS = ["rwkv4", "eagle", "finch", "goose", "mamba", "gated_deltanet", "gla", "s4d", "cnn", "pooling"]
MIXERS += ["mamba2", "kda", "deltaproduct"]


def assert_kernels_fit(arguments):
    """Compiles in another process, since a process has either Triton's interpreter or its compiler."""
    result = subprocess.run([sys.executable, SCRIPT, *arguments.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert rows
    for row in rows:
        assert int(row["shared_bytes"]) <= int(row["shared_limit"]), row
        assert row["scalar_products"] == "0", row


@pytest.mark.parametrize(
    "arguments",
    [
        "--targets sm_90 --subjects goose wkv4",
        "--targets sm_86 --subjects finch mamba --head-sizes 16",
        "--targets gfx942 --subjects wkv6 --dtypes float32 --head-sizes 16 --lengths 16",
    ],
)
def test_kernels_fit_gpu_resources(arguments):
    assert_kernels_fit(arguments)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_86", "sm_90", "gfx942"])
@pytest.mark.parametrize("subjects", ["wkv4 --all", "wkv6 --all", "wkv7 --all", *MIXERS])
def test_every_configuration_compiles(subjects, target):
    assert_kernels_fit(f"--targets {target} --subjects {subjects}")


def test_corrupt_cache_is_bypassed(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    arguments = "--targets sm_90 --subjects wkv4 --lengths 1"
    assert_kernels_fit(arguments)
    paths = list(tmp_path.glob("*/wkv4_*_kernel.json"))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[:20])
    assert_kernels_fit(arguments)
