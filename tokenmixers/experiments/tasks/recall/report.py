"""The report of `tokenmixers recall`."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from tokenmixers.experiments.report.document import Block, Document, PngImage, Section, Table, escape_unprintable
from tokenmixers.experiments.report.plot import ANCHOR_COLOR, CONTROL_COLOR, MIXER_COLOR, render_png
from tokenmixers.experiments.report_files import PLOT
from tokenmixers.experiments.results import Results, Run
from tokenmixers.experiments.tasks.recall.published import PUBLISHED, SOURCE, list_differences
from tokenmixers.experiments.tasks.recall.settings import RecallShape
from tokenmixers.utils.lists import group_by

TITLE = "Multi-query associative recall"
MAX_COLUMNS = 4


class _RunGrid:
    """The runs of each mixer and shape, one for each seed."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = group_by(runs, lambda run: (run["mixer"], RecallShape(run["length"], run["pairs"])))
        self.mixers = list(dict.fromkeys(mixer for mixer, _ in self.runs))
        self.shapes = sorted({shape for _, shape in self.runs})

    def get_accuracies(self, mixer: str, shape: RecallShape) -> list[float]:
        return [run["accuracy"] for run in self.runs[mixer, shape]]

    def format_row(self, mixer: str, format_cell: Callable[[list[Run]], str]) -> list[str]:
        return [format_cell(self.runs[mixer, shape]) for shape in self.shapes]


def create_report(results: Results) -> Document:
    grid = _RunGrid(results["runs"])
    results["published"] = [
        {"mixer": mixer, **shape._asdict(), "accuracy": accuracy}
        for (mixer, shape), accuracy in PUBLISHED.items()
        if (mixer, shape) in grid.runs
    ]
    rate_count = len(results["runs"][0]["validation"])
    difference_table = Table(["setting", "here", "Zoology"], list_differences(results["settings"], rate_count))
    scores: list[Block] = [
        "The fraction of test queries answered correctly, for each LENGTH:PAIRS: the mean over seeds, and their "
        "range. A low score says what was learned in this budget, not a mixer's capacity.",
        _create_accuracy_table(grid),
        PngImage(PLOT, "Test accuracy for each mixer and shape: higher is better.", _plot_accuracies(grid)),
    ]
    if results["published"]:
        scores.append(f"{SOURCE} Their set-up differs from this one, as the full report lists.")
    sections = [
        Section("Results", scores),
        Section("Differences from the published set-up", [difference_table], detail=True),
        Section("Learning rates that validation chose, for each seed", [_create_rate_table(grid)], detail=True),
    ]
    return Document(TITLE, sections)


def _create_accuracy_table(grid: _RunGrid) -> Table:
    def format_cell(runs: list[Run]) -> str:
        values = [run["accuracy"] for run in runs]
        return f"{fmean(values):.3f}" + (f" ({min(values):.2f}-{max(values):.2f})" if len(values) > 1 else "")

    rows = []
    for mixer in grid.mixers:
        rows.append([mixer, str(len(grid.runs[mixer, grid.shapes[0]])), *grid.format_row(mixer, format_cell)])
        published = [PUBLISHED.get((mixer, shape)) for shape in grid.shapes]
        if any(value is not None for value in published):
            rows.append([f"{mixer}, published", "", *("" if value is None else f"{value:.2f}" for value in published)])
    rows.append(["guessing a listed value", "", *(f"{1 / shape.pairs:.3f}" for shape in grid.shapes)])
    return Table(["mixer", "seeds", *map(str, grid.shapes)], rows)


def _create_rate_table(grid: _RunGrid) -> Table:
    def format_cell(runs: list[Run]) -> str:
        diverged = sum("error" in trial for run in runs for trial in run["validation"])
        return ", ".join(f"{run['learning_rate']:g}" for run in runs) + (f" ({diverged} diverged)" if diverged else "")

    rows = [[mixer, *grid.format_row(mixer, format_cell)] for mixer in grid.mixers]
    return Table(["mixer", *map(str, grid.shapes)], rows)


@render_png
def _plot_accuracies(grid: _RunGrid) -> Figure:
    column_count, row_count = min(MAX_COLUMNS, len(grid.shapes)), math.ceil(len(grid.shapes) / MAX_COLUMNS)
    figure = Figure(figsize=(max(7, 2.4 * column_count + 1), 0.8 + row_count * (0.9 + 0.38 * len(grid.mixers))))
    figure.suptitle(TITLE)
    panels = list(figure.subplots(row_count, column_count, sharey=True, squeeze=False).flat)
    legend: dict[str, Any] = {}  # Matplotlib's stubs omit the bar containers that legends accept.
    for axes, shape in zip(panels, grid.shapes, strict=False):
        for row, mixer in enumerate(grid.mixers):
            values = grid.get_accuracies(mixer, shape)
            legend["mean over seeds"] = axes.barh(row, fmean(values), 0.7, color=MIXER_COLOR, alpha=0.55)
            (legend["one seed"],) = axes.plot(values, [row + 0.17] * len(values), ".", color=MIXER_COLOR)
            if (mixer, shape) in PUBLISHED:
                (legend["published"],) = axes.plot(
                    PUBLISHED[mixer, shape], row - 0.15, "D", color=ANCHOR_COLOR, markeredgecolor="black"
                )
        legend["guessing a listed value"] = axes.axvline(1 / shape.pairs, color=CONTROL_COLOR, linestyle=":")
        axes.set(title=f"length {shape.length}, {shape.pairs} pairs", xlabel="test accuracy", xlim=(-0.05, 1.05))
        axes.set_yticks(range(len(grid.mixers)), map(escape_unprintable, grid.mixers))
        axes.set_ylim(len(grid.mixers) - 0.4, -0.6)
    for axes in panels[len(grid.shapes) :]:
        axes.remove()
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend))
    return figure
