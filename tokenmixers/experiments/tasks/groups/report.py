"""The chart of fewest layers against length, and the tables behind it."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, cycle
from operator import eq
from typing import Any

from matplotlib.figure import Figure

from tokenmixers.experiments.report.document import Block, Document, PngImage, Section, Table, escape_unprintable
from tokenmixers.experiments.report.plot import render_png
from tokenmixers.experiments.report_files import PLOT
from tokenmixers.experiments.results import Results, Run
from tokenmixers.experiments.tasks.groups.curriculum import compute_stage_ends
from tokenmixers.experiments.tasks.groups.settings import MIN_LENGTH
from tokenmixers.experiments.tasks.groups.tables import TABLES
from tokenmixers.utils.lists import group_by

SOLVED_ACCURACY, TEST_WORDS = 0.9, 4000
GROUP_TYPES = {"Z60": "abelian", "A4xZ5": "solvable", "A5": "not solvable"}

Chart = Mapping[str, Mapping[str, Mapping[int, int | None]]]
"""Group -> mixer -> length -> the fewest layers that solved it, or None."""

CellFormatter = Callable[[Sequence[Run]], str]
"""The text for the trained models of one group, mixer, depth and seed."""


def create_report(results: Results) -> Document:
    settings, ended = results["settings"], [*results["runs"], *results["failures"]]
    lengths = range(MIN_LENGTH, settings["max_length"] + 1)
    by_group = group_by(sorted(ended, key=lambda run: list(TABLES).index(run["group"])), lambda run: run["group"])
    rows = {group: group_by(runs, lambda run: run["mixer"]) for group, runs in by_group.items()}
    is_per_length = settings["protocol"] == "per-length"
    results["fewest_layers"] = chart = {
        group: {
            mixer: {length: find_min_depth(runs, length, is_per_length) for length in lengths}
            for mixer, runs in mixers.items()
        }
        for group, mixers in rows.items()
    }
    depths = range(1, settings["max_depth"] + 1)
    header = ["group", "mixer", *(f"{depth} layer{'s' * (depth > 1)}" for depth in depths)]

    def create_table(format_cell: CellFormatter) -> Table:
        cells = [
            [
                group,
                mixer,
                *(_format_seeds([run for run in runs if run["depth"] == depth], format_cell) for depth in depths),
            ]
            for group, mixers in rows.items()
            for mixer, runs in mixers.items()
        ]
        return Table(header, cells)

    limit = settings["steps"]
    first_limit, second_limit, _ = compute_stage_ends(limit)
    if is_per_length:
        solved = create_table(_format_solved_ranges)
        explanation = (
            "The lengths solved, for each seed. Each has its own models, and none once fewer layers have solved it."
        )
    else:
        solved = create_table(lambda runs: _format_solved_length(runs[0], limit))
        explanation = (
            "The longest length solved, for each seed, by one model trained on growing words and scored on prefixes. "
            "A + means that a limit on steps, and not a lack of progress, lowered its rate or ended its training."
        )
    caption = (
        "The fewest layers that solved each length, with any seed. Lines are shifted a little, to keep them apart."
    )
    if results["failures"]:
        caption += " A model that diverged counts as solving nothing."
    blocks: list[Block] = [
        f"{explanation} A - marks a depth that was not trained, since fewer layers had solved every length.",
        solved,
        f"A length is solved when over {SOLVED_ACCURACY:.0%} of {TEST_WORDS:,} new words have "
        "every prefix product correct.",
        f"Each model had up to {limit:,} steps, at three falling learning rates. It left the first after "
        f"{settings['patience']:,} steps without progress on validation words, and the others after half as many. "
        f"At the latest, it left the first at step {first_limit:,} and the second at step {second_limit:,}. "
        "Unsolved means not solved in that budget. It does not show that more layers are needed.",
        PngImage(PLOT, caption, plot_chart(chart, settings["max_depth"], f"unsolved\n(budget: {limit:,}\nsteps)")),
    ]
    steps = Section("Steps taken", [create_table(_format_step_count)], detail=True)
    return Document("The word problem", [Section("Results", blocks), steps])


def find_min_depth(runs: Sequence[Run], length: int, is_per_length: bool) -> int | None:
    """With `is_per_length`, only a model that was trained for this length counts."""
    eligible = [run for run in runs if not is_per_length or run["length"] == length]
    return min((run["depth"] for run in eligible if run.get("solved_length", 0) >= length), default=None)


def _format_seeds(runs: Sequence[Run], format_cell: CellFormatter) -> str:
    def format_seed(seed_runs: Sequence[Run]) -> str:
        trained = [run for run in seed_runs if "solved_length" in run]
        diverged = sum("error" in run for run in seed_runs)
        if not trained:
            return "diverged" if diverged else "-"
        return format_cell(trained) + (f" ({diverged} diverged)" if diverged else "")

    runs_by_seed = group_by(runs, lambda run: run["seed"])
    return "; ".join(format_seed(seed_runs) for _, seed_runs in sorted(runs_by_seed.items()))


def _format_solved_length(run: Run, limit: int) -> str:
    limited = any(map(eq, accumulate(run["stage_steps"]), compute_stage_ends(limit)))
    return f"{run['solved_length']}{'+' * (limited and run['solved_length'] < run['length'])}"


def _format_solved_ranges(runs: Sequence[Run]) -> str:
    """Return text such as "5-8, 11". The longest alone would hide the unsolved lengths below it."""
    solved = sorted(run["length"] for run in runs if run["solved_length"] == run["length"])
    spans = group_by(solved, lambda length: length - solved.index(length)).values()
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans) or "none"


def _format_step_count(runs: Sequence[Run]) -> str:
    return f"{sum(run['steps'] for run in runs):,}"


@render_png
def plot_chart(chart: Chart, max_depth: int, unsolved_label: str) -> Figure:
    """Unsolved lengths are hollow marks in a separate band, which no line enters."""
    figure = Figure(figsize=(2 + 3.2 * len(chart), 4.2))
    panels = figure.subplots(1, len(chart), sharey=True, squeeze=False)[0]
    mixers = list(dict.fromkeys(mixer for lines in chart.values() for mixer in lines))
    unsolved, legend = max_depth + 1, {}
    for panel, (group, lines) in zip(panels, chart.items(), strict=True):
        panel.axhspan(unsolved - 0.5, unsolved + 0.5, color="#eeeeee")
        for index, (mixer, marker) in enumerate(zip(mixers, cycle("os^Dv<>ph"))):
            shift = 0.7 * ((index + 0.5) / len(mixers) - 0.5)
            style: dict[str, Any] = {"color": f"C{index}", "marker": marker, "markersize": 4}
            layers = lines.get(mixer, {})
            heights = [float("nan") if depth is None else depth + shift for depth in layers.values()]
            (legend[mixer],) = panel.plot(list(layers), heights, **style)
            unsolved_lengths = [length for length, depth in layers.items() if depth is None]
            panel.plot(
                unsolved_lengths,
                [unsolved + shift] * len(unsolved_lengths),
                linestyle="",
                markerfacecolor="none",
                **style,
            )
        panel.set(title=f"{group} ({GROUP_TYPES[group]})", xlabel="length", ylim=(0.5, unsolved + 0.5))
        panel.locator_params(axis="x", integer=True, nbins=4, steps=[1, 2, 5, 10])
        panel.grid(axis="y")
    panels[0].set_yticks(range(1, unsolved + 1), [*map(str, range(1, unsolved)), unsolved_label])
    panels[0].set_ylabel("fewest layers")
    figure.legend(
        legend.values(), map(escape_unprintable, legend), loc="outside lower center", ncols=min(len(mixers), 6)
    )
    return figure
