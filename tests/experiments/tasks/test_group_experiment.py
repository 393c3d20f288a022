import json
from dataclasses import replace

import pytest
import torch
from torch import nn

from tokenmixers.cli import main
from tokenmixers.errors import UsageError
from tokenmixers.experiments.report import Table
from tokenmixers.experiments.tasks.groups import compare as compare_module
from tokenmixers.experiments.tasks.groups import curriculum as curriculum_module
from tokenmixers.experiments.tasks.groups import report
from tokenmixers.experiments.tasks.groups.compare import compare_mixers
from tokenmixers.experiments.tasks.groups.curriculum import Curriculum
from tokenmixers.experiments.tasks.groups.settings import GroupsSettings
from tokenmixers.experiments.tasks.groups.tables import TABLES, create_cyclic_table
from tokenmixers.experiments.tasks.groups.words import compute_prefix_accuracy, find_longest_prefix
from tokenmixers.experiments.training import create_accelerator, loop

SMALL_OPTIONS = {
    "mixers": "attention",
    "groups": "A5",
    "max_depth": 1,
    "max_length": 6,
    "steps": 5,
    "dim": 16,
    "batch_size": 8,
}


def create_settings(out, **changes):
    return GroupsSettings(out=out, **SMALL_OPTIONS | changes)


def drop_timings(results):
    return [{key: value for key, value in run.items() if key != "train_seconds"} for run in results["runs"]]


@pytest.fixture
def few_test_words(monkeypatch):
    monkeypatch.setattr(compare_module, "TEST_WORDS", 200)


def test_prefix_accuracy_stops_at_first_error():
    class Echo(nn.Module):
        def forward(self, words):
            return nn.functional.one_hot(words, 60).float()

    words = torch.tensor([[1, 2, 3, 4]]).repeat(4, 1)
    products = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 0], [1, 0, 3, 4], [1, 0, 3, 4]])
    accuracy = compute_prefix_accuracy(Echo(), (words, products), create_accelerator("cpu"))
    assert accuracy.tolist() == [1, 0.5, 0.5, 0.25]
    assert find_longest_prefix(accuracy, 0.5) == 1  # over, and not equal


def run_curriculum(curriculum, learned_at):
    """The lengths at each step, for a model that has learned words up to `learned_at(step)` and no longer ones."""
    lengths = []
    while curriculum.should_continue(
        len(lengths), 100, lambda length: (torch.arange(length) < learned_at(len(lengths))).double()
    ):
        lengths.append(int(curriculum.length))
    assert int(curriculum.steps_taken) == len(lengths)
    return lengths


def test_curriculum_grows_to_max_length():
    assert run_curriculum(Curriculum(2, 20), lambda step: 20)[::25] == [2, 3, 4, 6, 8, 11, 14, 18, 20]


def test_curriculum_stops_without_progress_and_never_shrinks():
    lengths = run_curriculum(Curriculum(2, 20), lambda step: 3 if step < 100 else 1)
    assert lengths == [2] * 25 + [3] * 25 + [4] * 100


def test_command_trains_and_reports_each_depth(tmp_path, few_test_words, capsys):
    options = "--mixers rnn,attention:bias=False --groups z60,A5 --max-depth 2 --max-length 6 --steps 5 --dim 16"
    assert main(["groups", *options.split(), "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    labels = ["rnn", "attention:bias=False"]
    assert [(run["depth"], run["group"], run["mixer"], run["steps"]) for run in results["runs"]] == [
        (depth, group, mixer, 5) for depth in (1, 2) for group in ("Z60", "A5") for mixer in labels
    ]
    assert results["fewest_layers"] == {group: dict.fromkeys(labels, {"5": None, "6": None}) for group in ("Z60", "A5")}  # noqa: RUF024
    assert "attention:bias=False" in (printed := capsys.readouterr().out) and "%3A" not in printed
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_rnn_learns_products_and_identity_does_not(tmp_path, few_test_words, monkeypatch):
    monkeypatch.setitem(TABLES, "Z60", lambda: create_cyclic_table(16))  # A smaller group takes fewer steps.
    settings = create_settings(tmp_path, mixers="rnn,identity", groups="Z60", steps=200, dim=32, batch_size=64)
    learner, control = (run["accuracy"] for run in compare_mixers(settings)["runs"])
    assert learner[1] > 0.9
    assert control[0] == 1 and control[1] < 0.1


@pytest.mark.parametrize(("checkpoint_seconds", "interrupted_calls"), [(0, (4, 9)), (1000, (7,))])
def test_interrupted_curriculum_resumes_to_same_result(
    tmp_path, few_test_words, monkeypatch, checkpoint_seconds, interrupted_calls
):
    """The first stage stops early, after 6 steps. It must not be replayed, even without periodic checkpoints."""
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", checkpoint_seconds)
    monkeypatch.setattr(report, "plot_chart", lambda *_: b"")
    monkeypatch.setattr(curriculum_module, "VALIDATION_INTERVAL", 2)
    monkeypatch.setattr(curriculum_module, "LEARNED_ACCURACY", -1)  # Words grow at every validation.
    monkeypatch.setattr(curriculum_module, "MIN_IMPROVEMENT", 100)
    settings = create_settings(tmp_path / "expected", steps=50, patience=6, max_length=20)
    expected = compare_mixers(settings)
    assert [(run["stage_steps"], run["trained_length"]) for run in expected["runs"]] == [([6, 4, 4], 18)]

    loss, losses = compare_module._compute_loss, []

    def compute_loss_or_interrupt(model, batch):
        losses.append(loss(model, batch))
        if len(losses) in interrupted_calls:
            raise KeyboardInterrupt
        return losses[-1]

    monkeypatch.setattr(compare_module, "_compute_loss", compute_loss_or_interrupt)
    settings = replace(settings, out=tmp_path / "killed")
    for _ in interrupted_calls:
        with pytest.raises(KeyboardInterrupt):
            compare_mixers(settings)
    assert drop_timings(compare_mixers(settings)) == drop_timings(expected)
    assert len(losses) == 14 + len(interrupted_calls)


def test_added_depth_skips_solved_lengths(tmp_path, few_test_words, monkeypatch):
    def simulate_accuracy(model, batch, accelerator):
        return (torch.arange(batch[0].shape[1]) < 5).double()

    monkeypatch.setattr(compare_module, "compute_prefix_accuracy", simulate_accuracy)
    monkeypatch.setattr(report, "plot_chart", lambda *_: b"")
    settings = create_settings(tmp_path, protocol="per-length", code_size=0, channel_mix="mlp", optimizer="adamw")
    compare_mixers(settings)
    results = compare_mixers(replace(settings, max_depth=2))
    assert [
        (run["depth"], run["length"], run.get("solved_by"), run.get("trained_length")) for run in results["runs"]
    ] == [
        (1, 5, None, 5),
        (1, 6, None, 6),
        (2, 5, 1, None),
        (2, 6, None, 6),
    ]
    assert results["fewest_layers"] == {"A5": {"attention": {5: 1, 6: None}}}


def render_cells(protocol, runs):
    """The cells of the table of lengths and the table of steps, for one mixer and depth."""
    runs = [{"group": "A5", "mixer": "rnn", "depth": 1, "seed": 0, "length": 9} | run for run in runs]
    settings = {"protocol": protocol, "max_length": 9, "max_depth": 1, "steps": 100, "patience": 10}
    ended = {key: [run for run in runs if ("error" in run) == (key == "failures")] for key in ("runs", "failures")}
    sections = report.create_report({"settings": settings} | ended).sections
    return [block.rows[0][2] for section in sections for block in section.blocks if isinstance(block, Table)]


def test_curriculum_table_marks_step_limited_runs():
    ends = [(6, [50, 5, 5]), (6, [20, 65, 5]), (6, [20, 5, 75]), (6, [20, 5, 5]), (9, [50, 5, 5])]
    runs = [{"solved_length": length, "stage_steps": steps, "steps": sum(steps)} for length, steps in ends]
    runs = [run | {"seed": seed} for seed, run in enumerate([*runs, {"error": "nan"}, {"solved_by": 1}])]
    assert render_cells("curriculum", runs) == ["6+; 6+; 6+; 6; 9; diverged; -", "60; 90; 100; 30; 60; diverged; -"]


def test_per_length_table_shows_gaps_and_failures():
    runs = [
        {"length": length, "solved_length": solved, "steps": 10} for length, solved in {5: 5, 6: 6, 7: 3, 9: 9}.items()
    ]
    runs.append({"length": 8, "error": "nan"})
    assert render_cells("per-length", runs) == ["5-6, 9 (1 diverged)", "40 (1 diverged)"]


def test_chart_plots_min_depth_and_separates_unsolved_lengths():
    runs = [
        {"depth": 1, "length": 7, "solved_length": 5},
        {"depth": 2, "length": 7, "error": "diverged"},
        {"depth": 3, "length": 7, "solved_length": 6},
    ]
    layers = {length: report.find_min_depth(runs, length, is_per_length=False) for length in (5, 6, 7)}
    assert layers == {5: 1, 6: 3, 7: None}
    assert report.find_min_depth(runs, 5, is_per_length=True) is None
    solved, unsolved = report.plot_chart.__wrapped__({"A5": {"goose": layers}}, 4, "unsolved").axes[0].lines
    assert solved.get_ydata() == pytest.approx([1, 3, float("nan")], nan_ok=True)
    assert (list(unsolved.get_xdata()), list(unsolved.get_ydata()), unsolved.get_linestyle()) == ([7], [5], "None")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": "A6"}, "A5"),
        ({"groups": "A5,a5"}, "2 times"),
        ({"mixers": "gose"}, "goose"),
        ({"mixers": "rnn,goose:head_size=5"}, "head_size"),
        ({"max_length": 4}, "max_length"),
        ({"max_length": 10**6}, "at most 1024"),
        ({"learning_rate": 0.0}, "learning_rate"),
    ],
)
def test_invalid_settings_are_rejected_before_training(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        compare_mixers(create_settings(tmp_path / "out", **changes))
    assert not (tmp_path / "out").exists()
