"""The report of `tokenmixers lm`."""

import math
from itertools import cycle
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure

from tokenmixers.experiments.report import Column, ReportConfig, create_score_section
from tokenmixers.experiments.report.document import Block, Document, PngImage, Section, Table, escape_unprintable
from tokenmixers.experiments.report.plot import CONTROL_COLOR, render_png
from tokenmixers.experiments.results import CONTROL, Results, Run
from tokenmixers.utils.lists import group_by

POSITION_PLOT = "positions.png"
SCORES = ReportConfig(
    title="Byte-level language models",
    score=Column("bits_per_byte", "bits per byte", ".3f"),
    other_columns=[
        Column("parameters", "parameters", ",.0f"),
        Column("mlp_width", "MLP width", ".0f"),
        Column("train_tokens_per_second", "training tokens/s", ",.0f"),
        Column("test_tokens_per_second", "test tokens/s", ",.0f"),
    ],
)


class _PositionCurve(NamedTuple):
    max_length: int | None
    means: dict[tuple[int, int], float]  # By the first and last position. NaN if a seed's loss is not finite.

    def format_cell(self, positions: tuple[int, int]) -> str:
        if positions not in self.means:
            return f"max {self.max_length}"
        return "not finite" if math.isnan(self.means[positions]) else f"{self.means[positions]:.3f}"


def create_report(results: Results) -> Document:
    """Return the report, and add each mixer's score over seeds to `results["summary"]`."""
    length, runs_by_mixer = results["settings"]["length"], group_by(results["runs"], lambda run: run["mixer"])
    score_section, results["summary"] = create_score_section(results["runs"], SCORES)
    curves = {mixer: _average_seeds(runs_by_mixer[mixer]) for mixer in results["summary"]}
    ranges = sorted({positions for curve in curves.values() for positions in curve.means})
    table_ranges = [(first, last) for first, last in ranges if last >= min(length // 2, ranges[-1][1])]
    position_blocks: list[Block] = [
        f"Bits per byte by position in the window, as the mean over seeds. Training used positions 1 to {length}. "
        "Each column covers other bytes of the test text, the same for all mixers.",
        Table(
            ["mixer", *(f"{first}-{last}" for first, last in table_ranges)],
            [[mixer, *map(curve.format_cell, table_ranges)] for mixer, curve in curves.items()],
        ),
        PngImage(POSITION_PLOT, "Bits per byte by position: lower is better.", _plot_positions(curves, length)),
    ]
    if any(curve.max_length for curve in curves.values()):
        position_blocks.insert(2, "max N marks a model that accepts at most N tokens.")
    sections = [
        Section(score_section.title, [_describe_protocol(results), *score_section.blocks]),
        Section("Loss by position", position_blocks),
    ]
    return Document(SCORES.title, sections)


def _describe_protocol(results: Results) -> str:
    settings, train_size, test_size = (
        results["settings"],
        *(results["fixed"][key]["bytes"] for key in ("train", "test")),
    )
    token_count = settings["steps"] * settings["batch_size"] * settings["length"]
    return (
        f"Each model trained on {token_count:,} bytes, {token_count / train_size:,.2f} times the training text. "
        f"It predicted each of the {test_size:,} test bytes once, in consecutive windows of {settings['length']} bytes."
    )


def _average_seeds(runs: list[Run]) -> _PositionCurve:
    entries = (entry for run in runs for entry in run["loss_by_position"])
    means = {
        positions: fmean(math.nan if entry["bits_per_byte"] is None else entry["bits_per_byte"] for entry in group)
        for positions, group in group_by(entries, lambda entry: (entry["first"], entry["last"])).items()
    }
    return _PositionCurve(runs[0]["max_length"], means)


@render_png
def _plot_positions(curves: dict[str, _PositionCurve], length: int) -> Figure:
    figure = Figure(figsize=(9, max(4.5, 1 + 0.25 * len(curves))))
    axes = figure.subplots()
    lines, labels = [], []
    for (mixer, curve), marker in zip(curves.items(), cycle("os^Dv<>")):
        color = CONTROL_COLOR if mixer == CONTROL else None
        lines += axes.plot([last for _, last in curve.means], list(curve.means.values()), marker=marker, color=color)
        labels.append(escape_unprintable(mixer) + (f" (max {curve.max_length})" if curve.max_length else ""))
    lines.append(axes.axvline(length, color="black", linestyle=":"))
    axes.set_xscale("log", base=2)
    ticks = sorted({positions for curve in curves.values() for positions in curve.means})
    axes.set_xticks([last for _, last in ticks], [f"{first}-{last}" for first, last in ticks], fontsize="small")
    axes.set(title="Loss by position", xlabel="positions in the window", ylabel="bits per byte, mean over seeds")
    axes.minorticks_off()
    axes.grid()
    figure.legend(lines, [*labels, "training length"], loc="outside right upper")
    return figure
