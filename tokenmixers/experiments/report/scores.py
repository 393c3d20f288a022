"""The report of an experiment that has one score for each mixer and seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure
from rich.console import Console

from tokenmixers.errors import UsageError
from tokenmixers.experiments.report.document import Block, Document, PngImage, Section, Table
from tokenmixers.experiments.report.plot import CONTROL_COLOR, MIXER_COLOR, draw_seeds, render_png
from tokenmixers.experiments.report.significance import RULE, Ranking
from tokenmixers.experiments.report.writer import create_closing_sections, write_report
from tokenmixers.experiments.report_files import PLOT
from tokenmixers.experiments.results import CONTROL, JsonObject, Results, Run
from tokenmixers.utils.lists import group_by


class Column(NamedTuple):
    """A metric in a table.

    Attributes:
        key: The metric's key in each run.
        title: The column's heading.
        format: A format specification, such as ".2f" or ".1%".
    """

    key: str
    title: str
    format: str

    def compute_mean(self, runs: Sequence[Run]) -> float | None:
        """Return the metric's mean, or None unless every run has it."""
        values = [run[self.key] for run in runs if run.get(self.key) is not None]
        return fmean(values) if values and len(values) == len(runs) else None

    def format_value(self, value: float | None) -> str:
        """Return the text of a cell, which is empty for None."""
        return "" if value is None else format(value, self.format)


@dataclass(frozen=True)
class ReportConfig:
    """The contents of the report that `report_scores` writes.

    Attributes:
        title: The report's title.
        score: The metric that ranks the mixers.
        other_columns: Further metrics, shown as means over seeds.
        higher_is_better: The direction of `score`.
    """

    title: str
    score: Column
    other_columns: Sequence[Column] = ()
    higher_is_better: bool = False


def report_scores(out: Path, results: Results, config: ReportConfig, console: Console) -> JsonObject:
    """Print a ranking of the mixers, and write it to `out` with a plot.

    Returns:
        The `mean`, `sd`, `seeds` and `ties` of each mixer.

    Raises:
        UsageError: If `results["runs"]` has several runs for one mixer and seed.
    """
    section, summary = create_score_section(results["runs"], config)
    write_report(out, Document(config.title, [section, *create_closing_sections(results)]), console)
    return summary


def create_score_section(runs: Sequence[Run], config: ReportConfig) -> tuple[Section, JsonObject]:
    """Return the section and the summary of `report_scores`, for a report that has further sections."""
    score = config.score
    if len({(run["mixer"], run["seed"]) for run in runs}) < len(runs):
        raise UsageError("report_scores takes one run for each mixer and seed, but some have several.")
    runs_by_mixer = group_by(runs, lambda run: run["mixer"])
    scores = {mixer: [run[score.key] for run in mixer_runs] for mixer, mixer_runs in runs_by_mixer.items()}
    ranking = Ranking(scores, config.higher_is_better)
    blocks: list[Block] = ["No run has finished."]
    if runs:
        caption = f"{score.title} for each mixer: {'higher' if config.higher_is_better else 'lower'} is better."
        blocks = [
            _create_score_table(runs_by_mixer, config, ranking),
            ranking.format_verdict(CONTROL),
            *([RULE] if len(ranking.tested) > 1 else []),
            PngImage(PLOT, caption, _plot_scores(config, ranking)),
        ]
    return Section("Results", blocks), {mixer: ranking.summarize_scores(mixer) for mixer in ranking.scores}


def _create_score_table(runs_by_mixer: dict[str, list[Run]], config: ReportConfig, ranking: Ranking) -> Table:
    score, control_scores, rows = config.score, ranking.scores.get(CONTROL), []
    for mixer in ranking.scores:
        summary, gain = ranking.summarize_scores(mixer), ""
        if control_scores and mixer != CONTROL:
            gain = score.format_value(summary["mean"] - fmean(control_scores))
        row = [mixer, score.format_value(summary["mean"]), score.format_value(summary["sd"]), summary["ties"]]
        row += [str(len(summary["seeds"])), f"+{gain}" if gain[:1].isdigit() else gain]
        row += [column.format_value(column.compute_mean(runs_by_mixer[mixer])) for column in config.other_columns]
        rows.append(row)
    other_titles = [column.title for column in config.other_columns]
    header = ["mixer", score.title, "sd", "ties", "seeds", f"minus {CONTROL}", *other_titles]
    return Table(header, rows).drop_empty_columns()


@render_png
def _plot_scores(config: ReportConfig, ranking: Ranking) -> Figure:
    """The left panel shows means from zero, and the right one zooms in on the seeds."""
    score, mixers, means = config.score, list(ranking.scores), list(map(fmean, ranking.scores.values()))
    figure = Figure(figsize=(9, 1.5 + 0.36 * len(mixers)))
    figure.suptitle(config.title)
    overview, detail = figure.subplots(1, 2, sharey=True)

    colors = [CONTROL_COLOR if mixer == CONTROL else MIXER_COLOR for mixer in mixers]
    bars = overview.barh(range(len(mixers)), means, color=colors)
    overview.bar_label(bars, list(map(score.format_value, means)), padding=3)
    overview.margins(x=0.18)
    overview.set_xlabel(f"{score.title}, mean over seeds")
    draw_seeds(detail, ranking, CONTROL, mixers, colors)
    detail.set_xlabel(f"{score.title}, one dot for each seed (zoomed)")
    if score.format.endswith("%"):
        for axes in (overview, detail):
            axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:.4g}%")
    return figure
