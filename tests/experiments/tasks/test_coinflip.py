import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tokenmixers import list_mixers, register_mixer
from tokenmixers.errors import UsageError
from tokenmixers.experiments.tasks.coinflip import problems, report
from tokenmixers.experiments.tasks.coinflip.compare import CoinflipExperiment, compare_mixers, evaluate_method
from tokenmixers.experiments.tasks.coinflip.methods import Reply
from tokenmixers.experiments.tasks.coinflip.problems import (
    HEADS,
    SO,
    TAILS,
    WORDS,
    Problem,
    decode_tokens,
    sample_evaluation_problems,
)
from tokenmixers.experiments.tasks.coinflip.settings import METHODS, CoinflipSettings
from tokenmixers.mixers.attention import Attention
from tokenmixers.mixers.base import Capabilities

SMALL_OPTIONS = {
    "mixers": "attention",
    "steps": 2,
    "dim": 16,
    "head_size": 8,
    "batch_size": 4,
    "problems": 4,
    "device": "cpu",
}


def create_settings(out=Path("unused"), **options):
    return CoinflipSettings(out=out, **SMALL_OPTIONS | {"operations": "2,11"} | options)


def create_method(method, mixer="attention"):
    torch.manual_seed(0)
    return CoinflipExperiment(create_settings(), None).create_model({"mixer": mixer, "method": method}).eval()


def test_problem_encodes_prompt_chain_and_thoughts():
    problem = Problem([WORDS.index(name) for name in ("P7", "P2", "P40")], [True, False, True])
    assert " ".join(decode_tokens(problem.prompt)) == (
        "the coin is heads . P7 flips . P2 doesn't . P40 flips . which side is up now ? answer :"
    )
    assert problem.answer == HEADS
    assert " ".join(decode_tokens(problem.chain)) == "P7 flips tails P2 doesn't tails P40 flips heads so heads"
    assert decode_tokens(problem.compute_thoughts(4)) == ["heads", "tails", "tails", "heads", "heads"]


def test_prompt_length_is_independent_of_answer():
    samples = sample_evaluation_problems("test", 0, 100, 200)
    assert {len(problem.prompt) for problem in samples} == {problems.MAX_PROMPT_LENGTH}
    assert 80 < sum(problem.answer == TAILS for problem in samples) < 120


def test_splits_are_disjoint():
    trained = [problem for step in range(10) for problem in problems.sample_training_problems(0, step, 32)]
    assert {len(problem.flips) for problem in trained} == set(range(1, 11))
    assert problems.sample_training_problems(0, 0, 32) == trained[:32]
    scored = [sample_evaluation_problems(split, seed, 10, 50) for split in ("test", "validation") for seed in (0, 1)]
    for first, second in itertools.combinations([trained, *scored], 2):
        assert not [problem for problem in first if problem in second]


def test_methods_share_initial_backbone():
    for method in ("chain", "thinking"):
        assert_close(
            create_method(method).backbone.state_dict(), create_method("direct").backbone.state_dict(), atol=0, rtol=0
        )


@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_batched_problems_are_independent(method):
    model, samples = create_method(method), problems.sample_training_problems(0, 0, 3)
    model.backbone.head.bias[[HEADS, TAILS, SO]] += 1.2  # so that chains end, and at different steps
    single_losses = torch.stack([model(model.create_batch([problem])) for problem in samples])
    assert_close(model(model.create_batch(samples)), single_losses.mean())
    prompts = [problem.prompt for problem in samples]
    assert model.generate_replies(prompts) == [model.generate_replies([prompt])[0] for prompt in prompts]


@pytest.mark.parametrize("mixer", ["attention", "goose", "unstreamed"])
@torch.no_grad()
def test_chain_is_greedy_and_limited_to_prompt_length(mixer, isolated_registry):
    register_mixer("unstreamed")(type("Unstreamed", (Attention,), {"capabilities": Capabilities()}))
    model, prompts = (
        create_method("chain", mixer),
        [sample_evaluation_problems("test", 0, count, 1)[0].prompt for count in (1, 3)],
    )
    for parameter in model.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    model.backbone.head.bias[SO] = -100
    for prompt, reply in zip(prompts, model.generate_replies(prompts), strict=True):
        assert reply.answer is None and len(reply.reasoning) == len(prompt)
        logits = model.backbone.head(model.backbone(torch.tensor([prompt + reply.reasoning])))
        assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == reply.reasoning


@pytest.mark.parametrize("mixer", list_mixers())
def test_thinking_method_runs_with_every_mixer(mixer):
    model, samples = create_method("thinking", mixer), sample_evaluation_problems("test", 0, 1, 2)
    assert model(model.create_batch(samples)).isfinite()
    assert [len(reply.reasoning) for reply in model.generate_replies([problem.prompt for problem in samples])] == [4, 4]


def test_evaluate_method_counts_each_outcome(monkeypatch):
    model, samples = create_method("chain"), sample_evaluation_problems("test", 0, 3, 4)
    replies = [
        Reply(samples[0].answer, samples[0].chain),
        Reply(samples[1].answer, []),
        Reply(1 - samples[2].answer, samples[2].chain),
        Reply(None, []),
    ]
    monkeypatch.setattr(model, "generate_replies", lambda prompts: replies)
    assert evaluate_method(model, samples) == {"accuracy": 0.5, "flawless": 0.25, "unanswered": 0.25}


@pytest.mark.parametrize("method", METHODS)
def test_overflowing_model_gives_no_answer(method):
    model = create_method(method)
    torch.nn.init.constant_(model.backbone.norm.weight, torch.nan)
    assert evaluate_method(model, sample_evaluation_problems("test", 0, 1, 4))["unanswered"] == 1


def test_thinking_states_learn_task(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_plot_accuracies", lambda *_: b"")
    options = {"steps": 130, "dim": 32, "head_size": 16, "depth": 1, "batch_size": 16, "chunk_size": 3}
    settings = create_settings(
        tmp_path, methods="thinking", operations="20", problems=50, split="validation", **options
    )
    (run,) = compare_mixers(settings)["runs"]
    assert run["scores"][0]["flawless"] >= 0.9
    assert run["example"]["working"] == decode_tokens(problems.EXAMPLE_PROBLEM.compute_thoughts(3))


def test_study_is_reported_and_can_be_extended(tmp_path, capsys):
    settings = create_settings(tmp_path, methods="direct", precision="bf16")
    (first,) = compare_mixers(settings)["runs"]
    results = compare_mixers(replace(settings, methods="thinking, chain,direct"))
    assert results == json.loads((tmp_path / "results.json").read_text()) and results["complete"]
    assert [run["method"] for run in results["runs"]] == ["direct", "thinking", "chain"]
    assert results["runs"][0] == first and [entry["operations"] for entry in first["scores"]] == [2, 11]
    assert (tmp_path / "results.png").exists()
    thought = results["runs"][1]["example"]["working"][0]
    assert f"| the coin is heads | heads | {thought} |" in (tmp_path / "results.md").read_text()
    assert "the coin is heads" in capsys.readouterr().out
    with pytest.raises(UsageError, match="split"):
        compare_mixers(replace(settings, methods="thinking,chain,direct", split="validation"))


@pytest.mark.parametrize("preset", ["quick", *CoinflipSettings.presets])
def test_presets_create_valid_models(preset, tmp_path):
    settings = CoinflipSettings(out=tmp_path, preset=preset)
    settings.validate()
    experiment = CoinflipExperiment(settings, None)
    with torch.device("meta"):
        model = experiment.create_model(experiment.list_arms()[-1])
    assert len(model.backbone.stack.blocks) == settings.depth


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "thinkng"}, "Did you mean 'thinking'"),
        ({"methods": "direct,direct"}, "requested 2 times"),
        ({"mixers": "attention,gose"}, "Did you mean 'goose'"),
        ({"operations": "5,101"}, "from 1 to 100"),
        ({"operations": ""}, "from 1 to 100"),
        ({"chunk_size": 17}, "shortest prompt"),
        ({"layer_out": 3}, "layer_out <= 2"),
        ({"head_size": 5}, "does not divide"),
        ({"weight_decay": -1.0}, "weight_decay"),
        ({"problems": 0}, "problems must be"),
        ({"split": "train"}, "Unknown split"),
    ],
)
def test_invalid_settings_are_rejected_before_training(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        compare_mixers(create_settings(tmp_path / "out", **options))
    assert not (tmp_path / "out").exists()
