"""Prints and stores a benchmark's rows, and derives its tables and its plot from them."""

import importlib.util
import statistics
from collections.abc import Iterable
from pathlib import Path

from rich.markdown import Markdown

from tokenmixers.bench.case import BIDIRECTIONAL, FLA_NAMES, SEPARATE, UNPACKED
from tokenmixers.bench.rows import TOKENMIXERS, ResultRow
from tokenmixers.bench.settings import ONE_TOKEN
from tokenmixers.console import create_console
from tokenmixers.errors import UsageError, create_missing_extra_error
from tokenmixers.files import replace_file, write_atomically
from tokenmixers.utils.lists import group_by

ROWS_FILE, TABLES_FILE, PLOT_FILE = OUTPUT_FILES = ("rows.jsonl", "tables.md", "speed.png")
_METRIC_FORMATS = {
    "ms": ("ms", ".4g"),
    "matmul_share": ("time in matrix products", ".0%"),
    "peak_mib": ("peak MiB", ".0f"),
    "error": ("error", ".1e"),
}


def read_rows(path: Path) -> list[ResultRow]:
    return [ResultRow.from_json(line) for line in path.read_text(encoding="utf-8").splitlines()]


def record_results(results: Iterable[list[ResultRow]], output_directory: Path | None) -> list[ResultRow]:
    """Print and store each case's rows as `results` yields them, so that an interrupted run keeps what it measured."""
    console, rows = create_console(), list[ResultRow]()
    if output_directory is not None:
        if existing := [name for name in OUTPUT_FILES if (output_directory / name).exists()]:
            raise UsageError(f"{output_directory} already holds results ({existing[0]}). Choose another --out.")
        output_directory.mkdir(parents=True, exist_ok=True)
    for case_rows in filter(None, results):
        console.print(_format_progress(case_rows), soft_wrap=True)
        if output_directory is not None:
            mode = "a" if rows else "x"  # Of two concurrent runs, the second fails here.
            with (output_directory / ROWS_FILE).open(mode, encoding="utf-8") as file:
                file.writelines(row.to_json() + "\n" for row in case_rows)
            replace_file(output_directory / TABLES_FILE, format_tables(rows + case_rows).encode())
        rows += case_rows
    if not rows:
        raise UsageError("There is nothing to time: no selected mixer supports the selected passes and shapes.")
    console.print("\nA ratio is the peer's time divided by that of tokenmixers.", Markdown(format_tables(rows)))
    if output_directory is not None and importlib.util.find_spec("matplotlib"):
        with write_atomically(output_directory / PLOT_FILE, overwrite=False) as temporary_path:
            save_plot(rows, temporary_path)
    elif output_directory is not None:
        console.print(str(create_missing_extra_error("The plot", "matplotlib", "experiments")))
    return rows


def _format_progress(rows: list[ResultRow]) -> str:
    times = []
    for name, settings in group_by(rows, lambda row: row.implementation).items():
        fastest = min(settings, key=lambda row: row.ms)
        times.append(f"{name} not timed" if fastest.skipped else f"{name} {fastest.ms:g} ms")
    return f"{rows[0].subject} {rows[0].pass_name}, {rows[0].sizes}: {'; '.join(times)}"


def _group_by_pass(rows: list[ResultRow]) -> dict[tuple[str, str], list[ResultRow]]:
    return group_by(rows, lambda row: (row.subject, row.pass_name))


def _select_fastest_rows(rows: list[ResultRow], *names: str) -> dict[str, ResultRow]:
    """For one subject and pass: the fastest row at each shape, among the implementations `names`."""
    timed_rows = [row for row in rows if row.implementation in names and not row.skipped]
    by_shape = group_by(timed_rows, lambda row: row.shape)
    return {shape: min(shape_rows, key=lambda row: row.ms) for shape, shape_rows in by_shape.items()}


def _compute_ratios(rows: list[ResultRow], *names: str) -> dict[str, float]:
    """For one subject and pass: the fastest time of the peers `names` over that of tokenmixers, at each shape."""
    base_rows = _select_fastest_rows(rows, TOKENMIXERS)
    return {shape: row.ms / base_rows[shape].ms for shape, row in _select_fastest_rows(rows, *names).items()}


def _list_peers(rows: list[ResultRow]) -> list[str]:
    return list(dict.fromkeys(row.implementation for row in rows if row.implementation != TOKENMIXERS))


def _format_markdown_table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *lines])


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 3 else 1 if ratio < 20 else 0}f}x"


def _format_mean_ratio(ratios: dict[str, float]) -> str:
    return f"**{_format_ratio(statistics.geometric_mean(ratios.values()))}**"


def _format_pass_cells(rows: list[ResultRow]) -> dict[str, dict[str, str]]:
    """For one subject and pass: the table's cells, by line label and column."""
    metrics = ["ms", "matmul_share"]
    if rows[0].pass_name != ONE_TOKEN:
        metrics += ["peak_mib", "error"] if _select_fastest_rows(rows, *FLA_NAMES) else ["peak_mib"]
    cells: dict[str, dict[str, str]] = {}
    for name in (TOKENMIXERS, *FLA_NAMES):
        for metric in metrics:
            label, format_spec = _METRIC_FORMATS[metric]
            values = {shape: getattr(row, metric) for shape, row in _select_fastest_rows(rows, name).items()}
            cells[f"{name}: {label}"] = {shape: format(x, format_spec) for shape, x in values.items() if x is not None}
    for name in _list_peers(rows):
        if ratios := _compute_ratios(rows, name):
            suffixes = {
                shape: " (once)" * (row.samples == 1) for shape, row in _select_fastest_rows(rows, name).items()
            }
            cells[name] = {shape: _format_ratio(ratio) + suffixes[shape] for shape, ratio in ratios.items()}
            cells[name]["geometric mean"] = _format_mean_ratio(ratios)
    return {label: line for label, line in cells.items() if line}


def _format_subject_table(rows: list[ResultRow]) -> str:
    columns, lines = [*dict.fromkeys(row.shape for row in rows), "geometric mean"], []
    for (_, pass_name), pass_rows in _group_by_pass(rows).items():
        for index, (label, cells) in enumerate(_format_pass_cells(pass_rows).items()):
            lines.append(["" if index else pass_name, label, *(cells.get(column, "") for column in columns)])
    return _format_markdown_table([rows[0].subject, "", *columns], lines)


def _format_fla_summary(rows: list[ResultRow]) -> str:
    """One line for each subject and pass in which fla was timed, at its fastest setting for each shape."""
    lines = []
    for labels, pass_rows in _group_by_pass(rows).items():
        if ratios := _compute_ratios(pass_rows, *FLA_NAMES):
            worst_shape = min(ratios, key=ratios.__getitem__)
            cells = [*labels, f"{len(ratios)} of {len({row.shape for row in pass_rows})}", _format_mean_ratio(ratios)]
            lines.append([*cells, f"{_format_ratio(ratios[worst_shape])} ({worst_shape})"])
    header = ["against fla", "pass", "shapes", "geometric mean", "worst shape"]
    return _format_markdown_table(header, lines) if lines else ""


def format_tables(rows: list[ResultRow]) -> str:
    """Markdown: the machine, the summary against fla, a table for each subject, and the skipped implementations."""
    first = rows[0]
    versions = ", ".join(f"{name} {version}" for name, version in first.versions.items())
    clock = "CPU time" if first.clock == "cpu" else "wall-clock time"
    parts = [f"{first.hardware}, {first.threads} threads, {first.dtype}, {clock}. {versions}."]
    parts += [_format_fla_summary(rows), *map(_format_subject_table, group_by(rows, lambda row: row.subject).values())]
    skipped = group_by((row for row in rows if row.skipped), lambda row: (row.implementation, row.skipped))
    for (name, reason), skipped_rows in skipped.items():
        cases = ", ".join(dict.fromkeys(f"{row.subject} {row.pass_name} at {row.shape}" for row in skipped_rows))
        parts.append(f"Not timed: {name} on {cases}: `{reason.replace('`', '')}`.")
    return "\n\n".join(filter(None, parts)) + "\n"


def save_plot(rows: list[ResultRow], path: Path) -> None:
    """For each subject and pass, the fastest peer's time over that of tokenmixers, with a marker for each shape."""
    from matplotlib.figure import Figure

    peers = [name for name in _list_peers(rows) if name not in (BIDIRECTIONAL, UNPACKED, SEPARATE)]
    lines = {", ".join(key): _compute_ratios(pass_rows, *peers) for key, pass_rows in _group_by_pass(rows).items()}
    lines = {label: ratios for label, ratios in lines.items() if ratios}
    figure = Figure(figsize=(9, 1.6 + 0.32 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for shape in dict.fromkeys(shape for ratios in lines.values() for shape in ratios):
        points = [(ratios[shape], y) for y, ratios in enumerate(lines.values()) if shape in ratios]
        axes.scatter(*zip(*points, strict=True), label=shape, alpha=0.8, zorder=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(lines)), list(lines))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(xlabel="time of the fastest peer / time of tokenmixers", title=f"{rows[0].hardware}, {rows[0].dtype}")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    if lines:
        figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)
