import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tokenmixers.errors import UsageError
from tokenmixers.experiments.report import Table
from tokenmixers.experiments.results import read_results
from tokenmixers.experiments.runner import RunContext
from tokenmixers.experiments.tasks.recall import compare as compare_module
from tokenmixers.experiments.tasks.recall import report
from tokenmixers.experiments.tasks.recall.data import RecallSplit, iterate_held_out_batches
from tokenmixers.experiments.tasks.recall.model import Score, evaluate_model
from tokenmixers.experiments.tasks.recall.published import list_differences
from tokenmixers.experiments.tasks.recall.settings import RecallSettings, RecallShape
from tokenmixers.experiments.training import create_accelerator

ROOT = Path(__file__).parents[3]
SMALL_OPTIONS = {
    "mixers": "attention",
    "shapes": "16:2,8:2",
    "vocabulary": 32,
    "dim": 16,
    "head_size": 16,
    "primer_steps": 2,
    "steps": 2,
    "batch_size": 1,
    "test_sequences": 20,
    "device": "cpu",
}


def run_recall(out, **options):
    return compare_module.compare_mixers(RecallSettings(out=out, **SMALL_OPTIONS | options))


def drop_timings(value):
    if isinstance(value, dict):
        return {key: drop_timings(item) for key, item in value.items() if key != "train_seconds"}
    return list(map(drop_timings, value)) if isinstance(value, list) else value


@pytest.fixture
def stubbed_plot(monkeypatch):
    monkeypatch.setattr(report, "_plot_accuracies", lambda cells: b"")


@pytest.fixture
def trainings(monkeypatch, stubbed_plot):
    """Each training's first batch, and its embeddings before and after."""
    seen, train = [], RunContext.train_model

    def record_training(self, model, batch_at, *rest):
        before = model.embedding.weight.detach().clone()
        trained = train(self, model, batch_at, *rest)
        seen.append({"tokens": batch_at(0).tokens, "before": before, "after": model.embedding.weight.detach().clone()})
        return trained

    monkeypatch.setattr(RunContext, "train_model", record_training)
    return seen


def test_eagle_learns_recall_and_identity_stays_at_chance(tmp_path):
    options = {"dim": 32, "head_size": 32, "primer_steps": 100, "steps": 100, "batch_size": 4, "learning_rates": "0.02"}
    results = run_recall(tmp_path, mixers="rwkv5,identity", shapes="24:4", test_sequences=200, **options)
    accuracy = {run["mixer"]: run["accuracy"] for run in results["runs"]}
    assert accuracy["eagle"] > 0.9
    assert accuracy["identity"] == pytest.approx(1 / 16, abs=0.03)
    assert json.loads((tmp_path / "results.json").read_text()) == results
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    assert results["published"] == []


def test_evaluate_model_counts_queries_over_uneven_batches():
    class FirstValueModel(torch.nn.Module):
        def forward(self, tokens, positions):
            return F.one_hot(tokens[:, 1:2] - 8, 8).expand(-1, 4, -1).float()

    result = evaluate_model(
        FirstValueModel(),
        iterate_held_out_batches(11, RecallShape(512, 4), 16, RecallSplit.TEST),
        create_accelerator("cpu"),
    )
    assert result == pytest.approx((0.25, math.log(7 + math.e) - 0.25))


def test_validation_selects_model_for_next_shape(tmp_path, monkeypatch, trainings):
    validation = iter([(0.2, 1.0), (0.6, 2.0), (0.9, 1.0), (0.1, 0.5), (1.0, 0.2), (1.0, 0.1)])
    tested = []

    def simulate_evaluation(self, model, shape, split, count, context):
        if split == RecallSplit.VALIDATION:
            return Score(*next(validation))
        tested.append(model.embedding.weight.detach().clone())
        return Score(0.5, 3.0)

    monkeypatch.setattr(compare_module.RecallExperiment, "_evaluate_split", simulate_evaluation)
    short, long = run_recall(tmp_path)["runs"]
    assert (short["length"], long["length"]) == (8, 16)
    assert [stage["learning_rate"] for stage in (short["primer"], short, long)] == [0.02, 0.005, 0.02]
    for winner, successors in ((1, (2, 3)), (2, (4, 5))):
        assert all(torch.equal(trainings[winner]["after"], trainings[successor]["before"]) for successor in successors)
    assert torch.equal(torch.stack(tested), torch.stack([trainings[2]["after"], trainings[5]["after"]]))


def test_batches_depend_on_seed_but_not_mixer_or_rate(tmp_path, trainings):
    run_recall(tmp_path, mixers="attention,mlp", seeds=2, shapes="32:2", primer_steps=0)
    same = [torch.equal(training["tokens"], trainings[0]["tokens"]) for training in trainings]
    assert same == [True] * 4 + [False] * 4


def test_each_shape_starts_from_new_weights_without_primer(tmp_path, trainings):
    runs = run_recall(tmp_path, primer_steps=0, learning_rates="0.01")["runs"]
    first, second = trainings
    assert (first["after"] - second["before"]).std() > 0.5
    assert all("primer" not in run for run in runs)


def test_interrupted_study_resumes_to_same_results(tmp_path, monkeypatch, stubbed_plot):
    train = RunContext.train_model

    def train_or_interrupt(self, model, batch_at, loss_of, recipe, stage):
        if stage == "16:2-rate0.02":
            raise KeyboardInterrupt
        return train(self, model, batch_at, loss_of, recipe, stage)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunContext, "train_model", train_or_interrupt)
        run_recall(tmp_path / "stopped")
    resumed, expected = (run_recall(tmp_path / name, seeds=2)["runs"] for name in ("stopped", "expected"))
    assert drop_timings(resumed) == drop_timings(expected)


def test_arm_fails_only_if_all_rates_diverge(tmp_path, stubbed_plot):
    results = run_recall(tmp_path / "one", learning_rates="0.01,1e30")
    assert [run["learning_rate"] for run in results["runs"]] == [0.01, 0.01]
    assert "(1 diverged)" in (tmp_path / "one" / "results.md").read_text().replace("\\", "")
    results = run_recall(tmp_path / "all", learning_rates="1e30")
    assert results["runs"] == []
    assert "Every learning rate failed at primer" in results["failures"][0]["error"]


def test_published_accuracy_requires_stock_mixer_and_shape(tmp_path, stubbed_plot):
    results = run_recall(tmp_path, mixers="attention,attention:bias=False", shapes="64:4,64:5", precision="bf16")
    assert results["published"] == [{"mixer": "attention", "length": 64, "pairs": 4, "accuracy": 1.0}]
    scores, setup, _ = (
        next(block for block in section.blocks if isinstance(block, Table))
        for section in report.create_report(results).sections
    )
    assert [row for row in scores.rows if "published" in row[0]] == [["attention, published", "", "1.00", ""]]
    assert ("width", "16", "64") in setup.rows


def test_paper_preset_matches_published_budget(tmp_path):
    settings = RecallSettings(out=tmp_path, preset="paper")
    stages = [settings.create_stage(shape) for shape in settings.shape_list]
    assert [stage.batch_size for stage in stages] == [1024, 512, 256, 128]
    assert {stage.steps * stage.batch_size for stage in stages} == {64 * 100_000}
    differing = {name for name, _, _ in list_differences(vars(settings), len(settings.rate_list))}
    assert not differing & {"width", "blocks", "vocabulary", "curriculum", "optimizer", "test sequences"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": "64"}, "LENGTH:PAIRS"),
        ({"shapes": "64:4,"}, "LENGTH:PAIRS"),
        ({"shapes": "64:0"}, "at least 1 pair"),
        ({"shapes": "64:17"}, "4 times its pairs"),
        ({"shapes": "63:4"}, "even length"),
        ({"shapes": "1000000000:4"}, "to 65536"),
        ({"shapes": "64:16"}, "from 34"),
        ({"vocabulary": 8}, "For 4 pairs"),
        ({"vocabulary": 33}, "even number"),
        ({"learning_rates": "fast"}, "must list numbers"),
        ({"learning_rates": "0.01,nan"}, "positive"),
        ({"primer_steps": -1}, "primer_steps"),
        ({"weight_decay": -1.0}, "weight_decay"),
        ({"mixers": "attention,fnch"}, "finch"),
        ({"mixers": "attention,finch:num_heads=5"}, "num_heads"),
    ],
)
def test_invalid_settings_are_rejected_before_training(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        run_recall(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_stored_results_match_cpu_preset(tmp_path):
    stored = read_results(ROOT / "benchmarks/results/recall/cpu.json")
    assert stored["settings"] | {"out": tmp_path} == vars(RecallSettings(out=tmp_path, preset="cpu"))
