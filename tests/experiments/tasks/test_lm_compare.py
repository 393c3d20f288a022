import math
import os
import random
import subprocess
import sys
from statistics import fmean

import pytest
import torch

from tokenmixers import Capabilities, Mixer, register_mixer
from tokenmixers.cli import main, parse_settings
from tokenmixers.experiments.results import read_results
from tokenmixers.experiments.tasks.lm import compare, report
from tokenmixers.experiments.tasks.lm.corpus import Corpus
from tokenmixers.experiments.tasks.lm.model import create_language_model
from tokenmixers.experiments.tasks.lm.settings import LMSettings

OPTIONS = "--dim 16 --head-size 8 --length 8 --batch-size 8 --steps 2 --seeds 1 --length-factor 3"


def generate_text(seed, pair_count):
    """Each letter is followed by a space and itself, which a model without token mixing cannot predict."""
    letters = random.Random(seed).choices("abcdefgh", k=pair_count)
    return "".join(f"{letter} {letter.upper()}" for letter in letters)


@pytest.fixture
def run_lm(tmp_path, monkeypatch):
    """Runs the command in `tmp_path`, and returns its exit status. Plots are not drawn unless `draw_plots` is set."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.txt").write_text(generate_text(0, 2000))
    (tmp_path / "test.txt").write_text(generate_text(1, 201))

    def run_command(options, draw_plots=False):
        with monkeypatch.context() as patch:
            if not draw_plots:
                patch.setattr("tokenmixers.experiments.report.scores._plot_scores", lambda *_: b"")
                patch.setattr(report, "_plot_positions", lambda *_: b"")
            return main(f"lm --train train.txt --test test.txt --out out {OPTIONS} {options}".split())

    return run_command


@pytest.fixture
def trained_models(monkeypatch):
    models, evaluate_model = [], compare.evaluate_model

    def record_model(model, *arguments):
        models.append(model)
        return evaluate_model(model, *arguments)

    monkeypatch.setattr(compare, "evaluate_model", record_model)
    return models


def read_runs(tmp_path):
    return read_results(tmp_path / "out" / "results.json")["runs"]


@torch.no_grad()
def compute_byte_bits(model, context, byte):
    """The oracle: one forward pass for one byte, which the model is not given."""
    logits = model.head(model(torch.tensor([list(context)])))[0, -1]
    return -math.log2(logits.double().softmax(0)[byte])


def test_scores_equal_byte_by_byte_prediction(run_lm, trained_models, tmp_path):
    texts = ["é a\nb Bc Cd D 文字 e Ef Fg G", "h Ha Ab Bc Cd De Ef Fg Gh H"]
    for index, text in enumerate(texts):
        (tmp_path / f"{index}.txt").write_bytes(text.encode())
    assert run_lm("--mixers attention --steps 10 --test 0.txt 1.txt") == 0
    (run,), (model,) = read_runs(tmp_path), trained_models
    tokens = b"".join(b"\xff" + text.encode() for text in texts)
    byte_count = len("".join(texts).encode())
    assert (len(tokens), byte_count) == (60, 58)

    bits = [compute_byte_bits(model, tokens[(i - 1) // 8 * 8 : i], tokens[i]) for i in range(60) if tokens[i] != 255]
    assert run["scored_bytes"] == len(bits) == byte_count
    assert run["bits_per_byte"] == pytest.approx(fmean(bits), rel=1e-5)

    ranges = [(entry["first"], entry["last"]) for entry in run["loss_by_position"]]
    assert ranges == [(1, 1), (2, 2), (3, 4), (5, 8), (9, 16), (17, 24)]
    for entry in run["loss_by_position"]:
        bits = [
            compute_byte_bits(model, tokens[start : start + position], tokens[start + position])
            for start in (range(0, 60, 8) if entry["last"] <= 8 else (0, 29))
            for position in range(entry["first"], entry["last"] + 1)
            if start + position < 60 and tokens[start + position] != 255
        ]
        assert (entry["bytes"], entry["bits_per_byte"]) == (len(bits), pytest.approx(fmean(bits), rel=1e-5))


def test_token_mixing_approaches_the_entropy_and_the_control_cannot(run_lm, tmp_path):
    assert run_lm("--mixers cnn,identity --steps 60 --length 16 --learning-rate 0.05") == 0
    cnn, identity = read_runs(tmp_path)
    assert 1 < cnn["bits_per_byte"] < 1.5  # One byte in three has 3 bits of entropy.
    assert 1.95 < identity["bits_per_byte"] < 2.2  # Without context, two in three have.


def test_report_shows_hybrids_matched_sizes_and_length_limits(run_lm, trained_models, tmp_path):
    assert run_lm("--mixers identity+attention,mlp:max_len=20,mlp --depth 4", draw_plots=True) == 0
    runs, mixers = read_runs(tmp_path), [block.mixer for block in trained_models[0].stack.blocks]
    assert [mixer.name for mixer in mixers] == ["identity", "attention"] * 2 and mixers[1].rotary
    counts = [sum(parameter.numel() for parameter in model.parameters()) for model in trained_models]
    assert [run["parameters"] for run in runs] == counts and max(counts) < 1.01 * min(counts)
    assert [run["max_length"] for run in runs] == [None, 20, 8]
    assert [run["loss_by_position"][-1]["last"] for run in runs] == [24, 16, 8]
    assert all(run["train_tokens_per_second"] > 0 for run in runs)
    markdown = (tmp_path / "out" / "results.md").read_text()
    assert "| max 8 | max 8 |" in markdown and markdown.count("| max 20 |") == 1
    assert (tmp_path / "out" / "positions.png").read_bytes().startswith(b"\x89PNG")
    assert str(tmp_path) not in (tmp_path / "out" / "results.json").read_text()


def test_resumption_adds_arms_and_rejects_changed_text(run_lm, trained_models, tmp_path, capsys):
    assert run_lm("--mixers attention") == 0
    (first_run,) = read_runs(tmp_path)
    (tmp_path / "test.txt").rename(tmp_path / "moved.txt")
    assert run_lm("--mixers attention,identity --seeds 2 --test moved.txt") == 0
    assert read_runs(tmp_path)[0] == first_run and len(trained_models) == 4
    assert read_results(tmp_path / "out" / "results.json")["summary"]["attention"]["ties"]
    (tmp_path / "test.txt").write_text(generate_text(2, 201))
    assert run_lm("--mixers attention,identity --seeds 2") == 2
    assert "sha256" in capsys.readouterr().err


def test_interrupted_training_resumes_to_the_same_score(run_lm, tmp_path, monkeypatch):
    options, steps, sample_windows = "--mixers identity --steps 4", [], Corpus.sample_windows
    assert run_lm(f"{options} --out uninterrupted") == 0

    def interrupt_third_step(*arguments):
        steps.append(arguments[-1])
        if len(steps) == 3:
            raise KeyboardInterrupt
        return sample_windows(*arguments)

    monkeypatch.setattr(Corpus, "sample_windows", interrupt_third_step)
    monkeypatch.setattr("tokenmixers.experiments.training.loop.CHECKPOINT_SECONDS", 0)
    assert (run_lm(options), run_lm(options), steps) == (130, 0, [0, 1, 2, 2, 3])
    (expected,) = read_results(tmp_path / "uninterrupted" / "results.json")["runs"]
    assert read_runs(tmp_path)[0]["bits_per_byte"] == expected["bits_per_byte"]


def test_test_text_inside_a_training_file_is_reported(run_lm, tmp_path):
    (tmp_path / "train.txt").write_text(generate_text(0, 50) + generate_text(1, 201))
    assert run_lm("--mixers identity") == 0
    assert "2 of 2 sampled test passages" in (tmp_path / "out" / "results.md").read_text()


@pytest.fixture
def plugins(isolated_registry):
    @register_mixer("two_way")
    class TwoWay(Mixer):
        capabilities = Capabilities(causal=False)

    @register_mixer("lookahead")
    class Lookahead(Mixer):
        def __init__(self, dim=512, causal=True):
            super().__init__(dim, causal)
            self.gate = torch.nn.Parameter(torch.zeros(dim))

        def mix(self, x, context, state):
            return x + self.gate * torch.nn.functional.pad(x[:, 1:], (0, 0, 0, 1)), {}

    @register_mixer("overflow")
    class Overflow(Mixer):
        def mix(self, x, context, state):
            return x.masked_fill(torch.arange(x.shape[1])[:, None] >= 16, math.inf), {}


def test_overflow_past_the_training_length_keeps_the_score(run_lm, plugins, tmp_path):
    assert run_lm("--mixers overflow") == 0
    (run,) = read_runs(tmp_path)
    assert [entry["last"] for entry in run["loss_by_position"] if entry["bits_per_byte"] is None] == [24]
    assert "| not finite |" in (tmp_path / "out" / "results.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--mixers identity+two_way", "two_way lacks the capability 'causal'"),
        ("--mixers identity,identity+lookahead", "lookahead is not causal"),
        ("--mixers attention:causal=False", "cannot set causal"),
        ("--mixers mlp:max_len=4", "at most 4 tokens, got 8"),
        ("--mixers cnn+attention --depth 3", "multiple of the 2 mixers in cnn+attention, got 3"),
        ("--parameter-target 100", "Cannot match identity"),
        ("--parameter-target 20000 --no-match-parameters", "no effect"),
        ("--test train.txt", "cannot be in both sets"),
        ("--train .", "--out out is inside"),
        ("--length 7000", "6000 bytes, fewer than length=7000"),
        ("--length-factor 1000000", "at most 1048576"),
        ("--test", "test must list at least one file"),
    ],
)
def test_invalid_input_is_rejected_before_training(run_lm, plugins, tmp_path, capsys, options, message):
    assert run_lm(f"--mixers identity {options}") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("preset", LMSettings.presets)
def test_preset_is_valid_and_its_models_can_be_created(preset):
    settings = parse_settings(f"lm --train a b --test c --out d --preset {preset} --steps 7".split())
    settings.validate()
    assert (len(settings.train), settings.steps, settings.length) == (2, 7, LMSettings.presets[preset]["length"])
    with torch.device("meta"):
        assert len(create_language_model(settings, "cnn+attention", 8).stack.blocks) == settings.depth


@pytest.mark.slow
def test_torchrun_with_a_plugin_matches_a_single_process(run_lm, isolated_registry, tmp_path):
    (tmp_path / "my_mixers.py").write_text(
        "from tokenmixers.mixers import CNN, register_mixer\n@register_mixer('my_cnn')\nclass MyCNN(CNN): pass\n"
    )
    options = "--plugin my_mixers.py --mixers my_cnn+attention --steps 5 --device cpu"
    torchrun = "-m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    command = f"{torchrun} --nproc-per-node=2 -m tokenmixers lm --train train.txt --test test.txt --out parallel"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [sys.executable, *f"{command} {OPTIONS} {options}".split()], env=environment, check=True, timeout=600
    )
    assert run_lm(options) == 0
    (expected,), (actual,) = read_runs(tmp_path), read_results(tmp_path / "parallel" / "results.json")["runs"]
    assert actual["bits_per_byte"] == pytest.approx(expected["bits_per_byte"], rel=1e-3)
