"""Compiles the Triton kernels for GPUs that need not be present, and writes their registers, spills and shared memory.

    python benchmarks/triton_resources.py [--all] [--subjects wkv7 goose] [--targets sm_90] [--out FILE]

A subject is a WKV op or a mixer. Its forward and backward passes run through the real launchers, and each launch is
compiled instead of executed.
"""

import argparse
import contextlib
import csv
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"  # Triton reads this when a kernel is defined.

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokenmixers import create_mixer, ops
from tokenmixers.ops import define, matrix_scan
from tokenmixers.ops.gpu import launch

OPS = ("wkv4", "wkv6", "wkv7")
HEAD_SIZES = (16, 32, 64, 128, 256)
DTYPES = ("bfloat16", "float16", "float32")
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), launch.DeviceLimits(108, 163 * 1024)),
    "sm_86": (GPUTarget("cuda", 86, 32), launch.DeviceLimits(82, 99 * 1024)),
    "sm_90": (GPUTarget("cuda", 90, 32), launch.DeviceLimits(132, 227 * 1024)),
    "sm_100": (GPUTarget("cuda", 100, 32), launch.DeviceLimits(148, 227 * 1024)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), launch.DeviceLimits(304, 64 * 1024)),
}


class Case(NamedTuple):
    subject: str
    target: str
    head_size: int
    dtype: str
    length: int


def run_subject(case: Case) -> None:
    """A training step on 64 heads. Nothing is executed, so the values do not matter."""
    x = torch.zeros(32, case.length, 2, case.head_size, dtype=getattr(torch, case.dtype), requires_grad=True)
    bonus = torch.zeros(x.shape[2:])
    if case.subject == "wkv4":
        y = ops.wkv4(x.flatten(2), x.flatten(2), bonus.flatten(), bonus.flatten())[0]
    elif case.subject in OPS:
        y = getattr(ops, case.subject)(x, x, x, x, *((bonus,) if case.subject == "wkv6" else (x, x)))[0]
    else:
        y = create_mixer(case.subject, dim=2 * case.head_size).to(x.dtype)(x.flatten(2))
    y.backward(torch.zeros_like(y))


def compile_launches(case: Case) -> list[Any]:
    """The distinct binaries that `case` launches."""
    (target, limits), binaries = TARGETS[case.target], {}

    def compile_launch(kernel: Any, programs: int, *args: Any, num_warps: int = 4, **constants: Any) -> None:
        binary = launch.run_kernel(
            kernel, *args, grid=(programs,), warmup=True, num_warps=num_warps, num_stages=1, **constants
        )
        binaries[binary.hash] = binary

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: case.target, get_current_stream=lambda _: 0
        )
    )
    with (
        mock.patch.object(launch, "launch", compile_launch),
        mock.patch.object(launch, "limits_without_gpu", limits),
        mock.patch.object(define, "get_device_backend", lambda _: "triton"),
        mock.patch.object(matrix_scan, "check_log_decay"),  # No kernel runs, so log_w is uninitialised.
        mock.patch.object(torch.version, "hip", "6" if target.backend == "hip" else None),
    ):
        run_subject(case)
    return list(binaries.values())


def measure_resources(binary: Any) -> dict[str, Any]:
    if "cubin" in binary.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(binary.asm["cubin"])
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        patterns = (r"REG:(\d+)", r"STACK:(\d+)")
    else:
        report, patterns = binary.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    registers, spilled_bytes = (int(re.findall(pattern, report)[0]) for pattern in patterns)
    # A product that is not on the tensor cores keeps a blocked layout.
    scalar_products = re.findall(r"tt\.dot .*-> tensor<[^,]*, #blocked", binary.asm["ttgir"])
    return {
        "kernel": binary.name,
        "registers": registers,
        "spilled_bytes": spilled_bytes,
        "shared_bytes": binary.metadata.shared,
        "scalar_products": len(scalar_products),
    }


def generate_rows(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    sizes, dtypes = (HEAD_SIZES, DTYPES) if arguments.all else (arguments.head_sizes, arguments.dtypes)
    for values in itertools.product(arguments.subjects, arguments.targets, sizes, dtypes, arguments.lengths):
        case = Case(*values)
        for binary in compile_launches(case):
            limit = {"shared_limit": TARGETS[case.target][1].shared_memory_bytes}
            yield {"triton": triton.__version__, **case._asdict(), **measure_resources(binary), **limit}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--subjects", nargs="+", default=OPS)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=["sm_80", "sm_90", "gfx942"])
    parser.add_argument("--head-sizes", nargs="+", type=int, default=[64])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["bfloat16"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[256])
    parser.add_argument("--all", action="store_true", help="every head size and dtype")
    parser.add_argument("--out", type=Path, help="default: standard output")
    arguments = parser.parse_args()
    with arguments.out.open("w") if arguments.out else contextlib.nullcontext(sys.stdout) as file:
        writer = csv.writer(file, lineterminator="\n")
        for index, row in enumerate(generate_rows(arguments)):
            writer.writerows([row.values()] if index else [row.keys(), row.values()])
            file.flush()


if __name__ == "__main__":
    main()
