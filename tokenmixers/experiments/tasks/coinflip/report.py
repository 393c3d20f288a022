"""The report: accuracy against the number of operations, and one problem with each method's output."""

import math
from statistics import fmean

from matplotlib.figure import Figure

from tokenmixers.experiments.report.document import Block, Document, PngImage, Section, Table, escape_unprintable
from tokenmixers.experiments.report.plot import ANCHOR_COLOR, CONTROL_COLOR, MIXER_COLOR, render_png
from tokenmixers.experiments.report_files import PLOT
from tokenmixers.experiments.results import Results, Run
from tokenmixers.experiments.tasks.coinflip.problems import EXAMPLE_PROBLEM, WORDS, decode_tokens
from tokenmixers.experiments.tasks.coinflip.settings import MAX_TRAINING_OPERATIONS, METHODS
from tokenmixers.utils.lists import group_by

_TITLES = {"direct": "direct answer", "chain": "chain of thought", "thinking": "Thinking States"}
_COLORS = {"direct": CONTROL_COLOR, "chain": ANCHOR_COLOR, "thinking": MIXER_COLOR}
_MAX_COLUMNS = 3

RunsByModel = dict[tuple[str, str], list[Run]]  # by mixer and method


def create_report(results: Results) -> Document:
    settings, mixers = results["settings"], [run["mixer"] for run in results["runs"]]
    runs = sorted(results["runs"], key=lambda run: (mixers.index(run["mixer"]), METHODS.index(run["method"])))
    runs_by_model = group_by(runs, lambda run: (run["mixer"], run["method"]))
    counts = [score["operations"] for score in runs[0]["scores"]]
    rows = [
        [" ".join(key), *(f"{mean:.1f}" for mean in _compute_means(model_runs, "accuracy"))]
        for key, model_runs in runs_by_model.items()
    ]
    first_runs = [model_runs[0] for model_runs in runs_by_model.values()]
    caption = "Lines are means, and dots are seeds. The training range is shaded."
    accuracy: list[Block] = [
        f"Percentage of {settings['problems']:,} {settings['split']} problems answered correctly, by number of "
        f"operations, as the mean over seeds. Guessing scores 50. Every model had {settings['steps']:,} steps of "
        f"{settings['batch_size']} problems with 1 to {MAX_TRAINING_OPERATIONS} operations.",
        Table(["model", *map(str, counts)], rows),
        PngImage(PLOT, caption, _plot_accuracies(runs_by_model, counts)),
    ]
    longest: list[Block] = [
        _create_longest_table(runs_by_model),
        "Flawless: the answer and every step or thought are correct. Unanswered: no side was named, so it is wrong.",
    ]
    return Document(
        "Coin flips: direct answers, chain of thought and Thinking States",
        [
            Section("Accuracy", accuracy),
            Section(f"At {counts[-1]} operations", longest),
            Section("A worked example", _format_example(first_runs, settings["chunk_size"])),
        ],
    )


def _get_percentages(run: Run, key: str) -> list[float]:
    return [100 * score[key] for score in run["scores"]]


def _compute_means(runs: list[Run], key: str) -> list[float]:
    return [fmean(values) for values in zip(*(_get_percentages(run, key) for run in runs), strict=True)]


def _create_longest_table(runs_by_model: RunsByModel) -> Table:
    rows = []
    for key, model_runs in runs_by_model.items():
        accuracies = [_get_percentages(run, "accuracy")[-1] for run in model_runs]
        percentages = [min(accuracies), max(accuracies)]
        percentages += [_compute_means(model_runs, metric)[-1] for metric in ("flawless", "unanswered")]
        costs = [f"{model_runs[0]['parameters']:,}", f"{fmean(run['train_seconds'] for run in model_runs):.0f}"]
        rows.append([" ".join(key), str(len(model_runs)), *(f"{value:.1f}" for value in percentages), *costs])
    header = ["model", "seeds", "worst seed", "best seed", "flawless", "unanswered", "parameters", "training s"]
    return Table(header, rows)


def _format_example(runs: list[Run], chunk_size: int) -> list[Block]:
    problem = EXAMPLE_PROBLEM
    prompt, answer = decode_tokens(problem.prompt), WORDS[problem.answer]
    blocks: list[Block] = [
        f"Each model's first seed, on one fixed problem of {len(problem.flips)} operations: {' '.join(prompt)} {answer}"
    ]
    for run in runs:
        predicted = run["example"]["answer"]
        outcome = "correct" if predicted == answer else "wrong"
        verdict = "gives no answer" if predicted is None else f"answers {predicted} ({outcome})"
        chain = f", having written: {' '.join(run['example']['working'])}" if run["method"] == "chain" else "."
        blocks.append(f"{run['mixer']}, {_TITLES[run['method']]}, {verdict}{chain}")
    if thinking_runs := [run for run in runs if run["method"] == "thinking"]:
        rows = [
            [
                " ".join(prompt[index * chunk_size : (index + 1) * chunk_size]),
                side,
                *(run["example"]["working"][index] for run in thinking_runs),
            ]
            for index, side in enumerate(decode_tokens(problem.compute_thoughts(chunk_size)))
        ]
        blocks.append(Table(["chunk", "side up", *(f"{run['mixer']} thinks" for run in thinking_runs)], rows))
    return blocks


@render_png
def _plot_accuracies(runs_by_model: RunsByModel, counts: list[int]) -> Figure:
    mixers = list(dict.fromkeys(mixer for mixer, _ in runs_by_model))
    column_count, row_count = min(len(mixers), _MAX_COLUMNS), math.ceil(len(mixers) / _MAX_COLUMNS)
    figure = Figure(figsize=(max(6.0, 4.2 * column_count), 0.6 + 3 * row_count))
    panels = {mixer: figure.add_subplot(row_count, column_count, index) for index, mixer in enumerate(mixers, 1)}
    for mixer, axes in panels.items():
        axes.axvspan(0, MAX_TRAINING_OPERATIONS, color=CONTROL_COLOR, alpha=0.12, linewidth=0)
        axes.axhline(50, color=CONTROL_COLOR, linestyle=":", linewidth=1)
        axes.set(title=escape_unprintable(mixer), xlabel="operations", ylabel="accuracy, %", ylim=(-3, 103))
    lines = {}
    for (mixer, method), model_runs in runs_by_model.items():
        (lines[_TITLES[method]],) = panels[mixer].plot(
            counts, _compute_means(model_runs, "accuracy"), color=_COLORS[method]
        )
        for run in model_runs:
            panels[mixer].plot(counts, _get_percentages(run, "accuracy"), ".", color=_COLORS[method], alpha=0.6)
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines))
    return figure
