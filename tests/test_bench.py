"""The timing harness, its rows and reports, and `tokenmixers bench`. No test asserts a wall-clock time."""

import json
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tokenmixers import UsageError
from tokenmixers.bench.case import Case
from tokenmixers.bench.chunked_peer import compute_chunked_wkv
from tokenmixers.bench.fla_autotune import create_proxy_cases, prune_configs
from tokenmixers.bench.gpu_runner import GpuRunner
from tokenmixers.bench.report import format_tables, read_rows, record_results
from tokenmixers.bench.rows import TOKENMIXERS, ResultRow
from tokenmixers.bench.settings import FORWARD, ONE_TOKEN, PASSES, TRAINING, BenchSettings, CaseShape
from tokenmixers.bench.timing import Implementation, Timer
from tokenmixers.bench.worker import Worker, WorkerLostError
from tokenmixers.cli import main
from tokenmixers.ops import wkv6, wkv7

ROOT = Path(__file__).parents[1]
CPU_ROWS_PATH = ROOT / "benchmarks" / "results" / "cpu" / "rows.jsonl"
VERSION_1_ROWS_PATH = Path(__file__).with_name("bench_rows_v1.jsonl")
CASE = Case("wkv6", "tiny", CaseShape(1, 1, 1), FORWARD, torch.device("cpu"), torch.float32)
ROW = ResultRow("wkv6", FORWARD, "tiny", "B1 T1 H1 N64", "float32", "test hardware", 1, {})


@pytest.fixture(autouse=True)
def disabled_garbage_collection(monkeypatch):
    """The harness runs a full collection for each case, which is slow in a process that has imported every test."""
    monkeypatch.setattr("tokenmixers.bench.timing.gc", SimpleNamespace(collect=lambda: None))


@pytest.fixture
def fake_clock(monkeypatch):
    """Both clocks advance only through `fake_clock.advance_time`."""
    clock = SimpleNamespace(wall=0.0, cpu=0.0)

    def advance_time(wall_seconds, cpu_seconds=0.0):
        clock.wall += wall_seconds
        clock.cpu += cpu_seconds

    fake_time = SimpleNamespace(perf_counter=lambda: clock.wall, process_time=lambda: clock.cpu)
    monkeypatch.setattr("tokenmixers.bench.timing.time", fake_time)
    return SimpleNamespace(advance_time=advance_time)


def test_bench_writes_verified_rows_tables_and_plot_and_never_overwrites(tmp_path, capsys):
    command = ["bench", "--mixers", "rwkv6,mlp", "--shapes", "2x20x2x16", "--seconds", "0", "--out", str(tmp_path)]
    assert main(command) == 0
    rows = read_rows(tmp_path / "rows.jsonl")
    tokenmixers_rows = [row for row in rows if row.implementation == TOKENMIXERS]
    assert [(row.subject, row.pass_name) for row in tokenmixers_rows] == [
        (subject, pass_name) for subject in ("wkv4", "wkv6", "wkv7", "finch", "mlp") for pass_name in PASSES
    ]
    assert all(row.ms > 0 and row.samples >= 5 and row.versions["torch"] for row in tokenmixers_rows)
    assert [row for row in rows if row.skipped and row.implementation != "ggml"] == []
    peer_rows = [row for row in rows if row.implementation in ("token loop", "chunked PyTorch")]
    assert len(peer_rows) > 9
    assert all(row.error < 1e-5 for row in peer_rows)
    assert (tmp_path / "tables.md").read_text() == format_tables(rows)
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")

    assert main(command) == 2
    assert "already holds results" in capsys.readouterr().err
    assert read_rows(tmp_path / "rows.jsonl") == rows


def test_second_concurrent_run_writes_nothing(tmp_path):
    def generate_results():
        (tmp_path / "rows.jsonl").write_text("the first run")
        yield [replace(ROW, ms=1.0)]

    with pytest.raises(FileExistsError):
        record_results(generate_results(), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the first run"]


def test_incorrect_result_skips_a_peer_and_raises_for_tokenmixers():
    expected = [torch.ones(1, 3, dtype=torch.float64)]
    correct = Implementation(TOKENMIXERS, lambda: [torch.ones(2, 3)], expected=expected)
    incorrect = Implementation("peer", lambda: [torch.full((2, 3), torch.nan)], expected=expected)
    row, peer_row = Timer().measure_implementations(ROW, [correct, incorrect])
    assert row.error == 0
    assert peer_row.samples == 0
    assert "against float64" in peer_row.skipped
    with pytest.raises(ArithmeticError):
        Timer().measure_implementations(ROW, [replace(incorrect, name=TOKENMIXERS)])


@pytest.mark.parametrize(("clock", "expected_ms"), [("wall", 500), ("cpu", 125)])
def test_timer_reports_time_per_call_on_the_selected_clock(clock, expected_ms, fake_clock):
    implementation = Implementation(TOKENMIXERS, partial(fake_clock.advance_time, 0.5, 0.125))
    (row,) = Timer(clock=clock, min_seconds=12, min_calls_per_sample=3).measure_implementations(ROW, [implementation])
    assert (row.clock, row.ms, row.samples, row.spread) == (clock, expected_ms, 8, 0)
    assert ResultRow.from_json(row.to_json()) == row


def test_timer_samples_a_long_call_once_only_if_it_is_marked_slow(fake_clock):
    implementation = Implementation(TOKENMIXERS, partial(fake_clock.advance_time, 3))
    rows = Timer().measure_implementations(ROW, [implementation, replace(implementation, is_slow=True)])
    assert [(row.ms, row.samples) for row in rows] == [(3000, 5), (3000, 1)]


def test_stored_rows_round_trip_with_the_same_keys():
    records = [json.loads(line) for line in CPU_ROWS_PATH.read_text().splitlines()]
    assert [json.loads(row.to_json()) for row in read_rows(CPU_ROWS_PATH)] == records
    with pytest.raises(UsageError, match="format 1, got 2"):
        ResultRow.from_json(json.dumps(records[0] | {"format": 2}))


def test_tables_use_the_fastest_setting_and_the_geometric_mean():
    lines = format_tables(read_rows(VERSION_1_ROWS_PATH)).splitlines()
    assert "| forward | tokenmixers: ms | 1 | 2 |  |" in lines
    assert "|  | peer | 2.00x | 8.0x | **4.0x** |" in lines


def test_fla_tables_use_the_fastest_setting_and_name_the_worst_shape():
    fields = ("shape", "implementation", "ms", "peak_mib", "error")
    measurements = [
        ("short", TOKENMIXERS, 1, 10, 1e-3),
        ("short", "fla", 9, 5, 1e-4),
        ("short", "fla", 8, 40, 2e-3),
        ("long", TOKENMIXERS, 2, 30, 1e-3),
        ("long", "fla", 1, 20, 4e-3),
        ("wide", TOKENMIXERS, 2, 30, 1e-3),
    ]
    rows = [replace(ROW, **dict(zip(fields, values, strict=True))) for values in measurements]
    lines = format_tables([*rows, replace(ROW, shape="failed", skipped="device fault")]).splitlines()
    assert "| wkv6 | forward | 2 of 4 | **2.00x** | 0.50x (long) |" in lines
    assert "|  | fla: peak MiB | 40 | 20 |  |  |  |" in lines
    assert "|  | fla: error | 2.0e-03 | 4.0e-03 |  |  |  |" in lines
    assert "Not timed: tokenmixers on wkv6 forward at failed: `device fault`." in lines


def test_proxy_cases_keep_the_program_count_and_the_length():
    case = replace(CASE, subject="goose", shape=CaseShape(32, 3136, 3))
    without_proxy = [replace(case, subject="wkv4"), replace(case, pass_name=ONE_TOKEN), CASE]
    (proxy,) = create_proxy_cases([case, replace(case, subject="wkv7", pass_name=TRAINING), *without_proxy])
    assert (proxy.subject, proxy.shape, proxy.pass_name) == ("wkv7", CaseShape(24, 3136, 4), TRAINING)


@pytest.mark.parametrize(
    ("kernel_name", "has_dot", "head_size", "expected_blocks", "expected_warps", "expected_stages"),
    [
        ("kernel_o", True, 64, {32, 64}, {4}, {2}),
        ("kernel_dh", True, 64, {32, 64}, {4, 16}, {2, 3}),
        ("elementwise_kernel", False, 16, {32, 64, 128}, {4, 16}, {2}),
    ],
)
def test_prune_configs_applies_each_rule(
    kernel_name, has_dot, head_size, expected_blocks, expected_warps, expected_stages
):
    configs = [
        SimpleNamespace(kwargs={"BK": block}, num_warps=warps, num_stages=stages)
        for block in (32, 64, 128)
        for warps in (4, 16, 32)
        for stages in (2, 3)
    ]
    pruned = prune_configs(configs, kernel_name, has_dot, head_size)
    assert {config.kwargs["BK"] for config in pruned} == expected_blocks
    assert {config.num_warps for config in pruned} == expected_warps
    assert {config.num_stages for config in pruned} == expected_stages


@pytest.mark.parametrize(
    ("call", "timeout", "check_health", "expected_error"),
    [
        (partial(int, "x"), 60, int, ValueError),
        (partial(int, "x"), 60, partial(int, "x"), WorkerLostError),
        (partial(os._exit, 1), 60, int, WorkerLostError),
        (partial(time.sleep, 600), 0, int, WorkerLostError),
    ],
    ids=["exception", "failed-health-check", "crash", "timeout"],
)
def test_worker_process_is_replaced_only_when_lost(call, timeout, check_health, expected_error):
    worker = Worker(int, check_health)
    process_id = worker.call_function(os.getpid, timeout=60)
    with pytest.raises(expected_error):
        worker.call_function(call, timeout=timeout)
    assert (worker.call_function(os.getpid, timeout=60) != process_id) == (expected_error is WorkerLostError)
    worker.close()


@pytest.mark.parametrize("fails_without_fla", [False, True])
def test_gpu_case_is_retried_without_fla_after_worker_loss(fails_without_fla, monkeypatch):
    def call_function(worker, function, case, settings, timeout):
        if case.includes_fla or fails_without_fla:
            raise WorkerLostError("illegal memory access")
        return [replace(ROW, ms=1.0)]

    monkeypatch.setattr(Worker, "call_function", call_function)
    runner = GpuRunner([CASE], BenchSettings())
    runner._has_fla = True
    rows = runner.run_case(CASE)
    assert [row.implementation for row in rows] == ([TOKENMIXERS] if fails_without_fla else [TOKENMIXERS, "fla"])
    assert "illegal memory access" in rows[-1].skipped
    assert bool(rows[0].skipped) == fails_without_fla


def test_documented_tables_match_the_committed_rows():
    page = (ROOT / "docs" / "results" / "speed.md").read_text(encoding="utf-8")
    assert [part for part in format_tables(read_rows(CPU_ROWS_PATH)).split("\n\n") if part not in page] == []


@pytest.mark.parametrize("op", [wkv6, wkv7])
def test_chunked_peer_matches_the_reference_backend(op):
    r, k, v, a, b = torch.randn(5, 2, 37, 3, 8, dtype=torch.float64) / 3
    inputs = (r, k, v, -torch.rand_like(r), *([a[0, 0]] if op is wkv6 else [a, b]))
    torch.testing.assert_close(compute_chunked_wkv(*inputs, chunk_size=16), op(*inputs, backend="reference")[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ops", "wkv5"], "Unknown op 'wkv5'"),
        (["--mixers", "fich"], "Did you mean 'finch'"),
        (["--shapes", "2x0x1x1"], "Unknown shape"),
        (["--shapes", "9999x99999x64x64"], "more than"),
        (["--passes", "backward"], "Unknown pass"),
        (["--ops", "", "--mixers", ""], "nothing to time"),
        (["--compile-only"], "requires --device cuda"),
        (["--device", "cuda:99"], "not available"),
    ],
)
def test_bench_rejects_invalid_options(arguments, message, tmp_path, capsys):
    assert main(["bench", *arguments, "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
