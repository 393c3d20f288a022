import copy
import itertools
import json
import math
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from toy_study import (
    Killed,
    ToyModel,
    assert_same_state,
    compute_loss,
    compute_nan_loss,
    create_batch,
    create_kill_callback,
)

from tokenmixers import create_mixer
from tokenmixers.errors import UsageError
from tokenmixers.experiments.recipe import Recipe
from tokenmixers.experiments.training import Diverged, create_accelerator, loop, step_log, train
from tokenmixers.experiments.training.checkpoint import METADATA_KEY, Checkpoint
from tokenmixers.experiments.training.sharding import Shard, shard_batch

RECIPE = Recipe(steps=6, learning_rate=0.02)


def train_model(model=None, recipe=RECIPE, precision="no", loss=compute_loss, batches=create_batch, **options):
    model = ToyModel() if model is None else model
    return model, train(model, batches, loss, recipe, create_accelerator("cpu", precision), **options)


def train_scalars(target, recipe, **options):
    """Two weights, each of which is trained from zero towards `target`."""
    model = nn.ParameterList([torch.zeros(()), torch.zeros(())])
    return train_model(model, recipe, loss=lambda model, _: sum((weight - target) ** 2 for weight in model), **options)


@pytest.fixture
def checkpoint_every_step(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)


def test_train_converges_in_requested_steps():
    steps = []
    model, trained = train_scalars(3.0, Recipe(steps=200, learning_rate=0.1), on_step=steps.append)
    assert steps == list(range(1, 201))
    assert model[0].item() == pytest.approx(3, abs=0.01)
    assert len(trained.loss_curve) == 20
    assert trained.loss_curve[-1] < 1e-3 < trained.loss_curve[0]


def test_schedule_scales_each_group_from_its_peak(tmp_path, checkpoint_every_step):
    class TwoRates(Recipe):
        def create_optimizer(self, model):
            return torch.optim.Adam([{"params": [model[0]], "lr": 0.01}, {"params": [model[1]], "lr": 0.03}])

    recipe = TwoRates(steps=10, learning_rate=1.0)
    with pytest.raises(Killed):
        train_scalars(1000.0, recipe, checkpoint=tmp_path / "state", on_step=create_kill_callback(6))
    model, _ = train_scalars(1000.0, recipe, checkpoint=tmp_path / "state")
    # Under a steady gradient, each Adam step is as long as the learning rate.
    distance = sum(map(recipe.compute_rate_factor, range(10)))
    assert [weight.item() for weight in model] == pytest.approx([0.01 * distance, 0.03 * distance], rel=1e-4)


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_unscaled_gradient_is_clipped(precision):
    class SgdRecipe(Recipe):
        def create_optimizer(self, model):
            return torch.optim.SGD(model.parameters(), 1.0)

    recipe = SgdRecipe(steps=1, learning_rate=1.0, max_grad_norm=0.5)
    model, _ = train_scalars(3.0, recipe, precision=precision)
    assert math.hypot(*(weight.item() for weight in model)) == pytest.approx(0.5 * recipe.compute_rate_factor(0))


@pytest.mark.parametrize(
    ("optimizer", "precision"), [("muon", "no"), ("adamw", "bf16"), ("adamw", "fp16"), ("muon", "fp16")]
)
def test_resume_at_any_step_is_bit_exact(tmp_path, checkpoint_every_step, optimizer, precision):
    settings = {"recipe": Recipe(6, 0.02, optimizer), "precision": precision}
    expected_model, expected = train_model(**settings)
    next_draw = torch.rand(())
    for step in range(1, 7):
        with pytest.raises(Killed):
            train_model(**settings, checkpoint=tmp_path / "state", on_step=create_kill_callback(step))
    steps = []
    resumed, trained = train_model(**settings, checkpoint=tmp_path / "state", on_step=steps.append)
    assert steps == [6]
    assert_same_state(resumed, expected_model)
    assert trained.loss_curve == expected.loss_curve
    assert torch.rand(()) == next_draw


def test_tied_frozen_and_channels_last_weights_resume(tmp_path, checkpoint_every_step):
    def train_convolutions(**options):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Conv2d(2, 2, 3, padding=1) for _ in range(3))).to(memory_format=torch.channels_last)
        model[1].weight = model[0].weight
        model[2].requires_grad_(False)
        return train_model(model, loss=lambda model, _: model(torch.randn(2, 2, 4, 4)).square().mean(), **options)[0]

    with pytest.raises(Killed):
        train_convolutions(checkpoint=tmp_path / "state", on_step=create_kill_callback(3))
    assert_same_state(train_convolutions(checkpoint=tmp_path / "state"), train_convolutions())


def test_checkpoint_interval_and_accumulated_seconds(tmp_path, monkeypatch):
    monkeypatch.setattr(step_log, "time", SimpleNamespace(perf_counter=itertools.count(step=11).__next__))
    path, saved = tmp_path / "state", []
    with pytest.raises(Killed):
        train_model(checkpoint=path, on_step=create_kill_callback(5))
    assert len(Checkpoint.from_file(path).losses) == 3
    first, trained = train_model(checkpoint=path)
    assert trained.seconds == 66

    reloaded_model, reloaded_result = train_model(ToyModel(seed=1), checkpoint=path, on_step=saved.append)
    assert saved == []
    assert reloaded_result == trained
    assert_same_state(reloaded_model, first)


def test_random_numbers_differ_between_steps_and_seeds():
    def collect_draws(seed):
        observed = []
        train_model(
            ToyModel(seed),
            loss=lambda model, batch: observed.append(torch.rand(()).item()) or compute_loss(model, batch),
        )
        return observed

    assert collect_draws(0) == collect_draws(0)
    assert len({*collect_draws(0), *collect_draws(1)}) == 12


def test_precision_is_per_accelerator_and_model_stays_unwrapped():
    dtypes = {"bf16": torch.bfloat16, "no": torch.float32, "fp16": torch.float16}
    accelerators = {precision: create_accelerator("cpu", precision) for precision in dtypes}
    for precision, dtype in dtypes.items():
        model, observed = ToyModel(), set()

        def record_dtypes(model, batch, observed=observed):
            observed.add((model.layers[0](batch.inputs).dtype, model(batch.inputs).dtype))
            return compute_loss(model, batch)

        train(model, create_batch, record_dtypes, RECIPE, accelerators[precision])
        assert observed == {(dtype, torch.float32)}
        assert model.layers(create_batch(0).inputs).dtype == torch.float32
        assert all(weight.grad is None and weight.dtype == torch.float32 for weight in model.parameters())
        assert "forward" not in vars(model)
        assert not model._forward_hooks
        assert_same_state(pickle.loads(pickle.dumps(model)), model)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_matches_float32_loss(precision):
    exact, mixed = (
        train_model(ToyModel(noisy=False), Recipe(60, 0.03), name)[1].loss_curve for name in ("no", precision)
    )
    assert mixed != exact
    assert sum(mixed[-5:]) == pytest.approx(sum(exact[-5:]), rel=0.1)


def test_fp16_skips_overflow_and_resets_loss_scale():
    accelerator, start, moved = create_accelerator("cpu", "fp16"), ToyModel(noisy=False), []
    for model in (copy.deepcopy(start), copy.deepcopy(start)):

        def record_update(_, model=model):
            moved.append(bool(model.offset != 0))

        train(
            model,
            create_batch,
            lambda *inputs: 100 * compute_loss(*inputs),
            Recipe(16, 0.01),
            accelerator,
            on_step=record_update,
        )
    assert moved[:16] == moved[16:]
    assert (moved[0], moved[-1]) == (False, True)


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_non_finite_loss_raises_diverged(precision):
    with pytest.raises(Diverged, match="diverged: the loss is nan at step 1"):
        train_model(loss=compute_nan_loss, precision=precision)


def test_non_finite_final_weights_raise_diverged(tmp_path):
    with pytest.raises(Diverged, match="offset is not finite"):
        train_model(recipe=Recipe(1, 0.1), loss=lambda model, _: model.offset.sqrt(), checkpoint=tmp_path / "state")
    assert not (tmp_path / "state").exists()


@pytest.fixture
def deferred_loss_reads(monkeypatch):
    """As on a CUDA device, where the losses are read at an interval."""
    monkeypatch.setattr(step_log, "get_read_interval", lambda device: 4)


def create_failing_loss(failing_step, compute_failing_loss):
    steps = itertools.count(1)
    return lambda model, batch: (compute_failing_loss if next(steps) == failing_step else compute_loss)(model, batch)


@pytest.mark.parametrize("failing_step", [2, 4, 5])
@pytest.mark.parametrize("step_limit", [5, 6])
def test_deferred_read_reports_diverged_step(deferred_loss_reads, failing_step, step_limit):
    with pytest.raises(Diverged, match=f"the loss is nan at step {failing_step}"):
        train_model(
            loss=create_failing_loss(failing_step, compute_nan_loss), go_on=lambda done_steps: done_steps < step_limit
        )


@pytest.mark.parametrize(
    "compute_failing_loss",
    [lambda *inputs: compute_loss(*inputs) + math.inf, lambda model, _: (0 * model.offset).sqrt()],
    ids=["loss", "weights"],
)
def test_no_checkpoint_is_written_after_divergence(
    tmp_path, checkpoint_every_step, deferred_loss_reads, compute_failing_loss
):
    with pytest.raises(Diverged):
        train_model(loss=create_failing_loss(2, compute_failing_loss), checkpoint=tmp_path / "state")
    assert len(Checkpoint.from_file(tmp_path / "state").losses) == 1


def test_deferred_reads_resume_bit_exactly(tmp_path, checkpoint_every_step, request):
    expected_model, expected = train_model()
    request.getfixturevalue("deferred_loss_reads")
    assert train_model()[1].loss_curve == expected.loss_curve
    with pytest.raises(Killed):
        train_model(checkpoint=tmp_path / "state", on_step=create_kill_callback(3))
    model, trained = train_model(checkpoint=tmp_path / "state")
    assert_same_state(model, expected_model)
    assert trained.loss_curve == expected.loss_curve


def test_infinite_buffer_does_not_raise_diverged():
    model = ToyModel()
    model.register_buffer("mask", torch.tensor(-math.inf))
    assert len(train_model(model)[1].loss_curve) == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"recipe": Recipe(7, 0.02)}, "steps was 6 and is now 7"),
        ({"precision": "bf16"}, 'precision was "no" and is now "bf16"'),
        ({"model": ToyModel(noisy=False)}, "of another model"),
    ],
)
def test_incompatible_checkpoint_is_rejected_and_kept(tmp_path, change, message):
    train_model(checkpoint=tmp_path / "state")
    before = (tmp_path / "state").read_bytes()
    with pytest.raises(UsageError, match=message):
        train_model(checkpoint=tmp_path / "state", **change)
    assert (tmp_path / "state").read_bytes() == before


def edit_checkpoint(path, edit):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path, metadata)


@pytest.fixture
def unfinished_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(Killed):
        train_model(checkpoint=tmp_path / "state", on_step=create_kill_callback(3))
    return tmp_path / "state"


def test_undersized_optimizer_state_is_rejected(unfinished_checkpoint):
    def shrink_state(tensors):
        return {name: torch.zeros(1) if name.endswith("exp_avg") else tensor for name, tensor in tensors.items()}

    edit_checkpoint(unfinished_checkpoint, shrink_state)
    with pytest.raises(UsageError, match=r"exp_avg has shape \(1,\), expected"):
        train_model(checkpoint=unfinished_checkpoint)


def test_empty_losses_with_huge_first_axis_are_not_expanded(unfinished_checkpoint):
    edit_checkpoint(unfinished_checkpoint, lambda tensors: tensors | {"losses": torch.empty(10**6, 0)})
    assert Checkpoint.from_file(unfinished_checkpoint).losses == []


def test_compiled_model_checkpoint_resumes_uncompiled(unfinished_checkpoint):
    def add_prefix(tensors):
        return {name.replace("model.", "model._orig_mod."): tensor for name, tensor in tensors.items()}

    edit_checkpoint(unfinished_checkpoint, add_prefix)
    assert_same_state(train_model(checkpoint=unfinished_checkpoint)[0], train_model()[0])


def test_unreadable_checkpoint_is_rejected(tmp_path):
    path = tmp_path / "state"
    train_model(checkpoint=path)
    for data in (path.read_bytes()[:-1], b"", pickle.dumps({})):
        path.write_bytes(data)
        with pytest.raises(UsageError, match="Cannot read the checkpoint"):
            train_model(checkpoint=path)
    save_file({}, path, metadata={METADATA_KEY: json.dumps({"version": 3})})
    with pytest.raises(UsageError, match="version 3"):
        train_model(checkpoint=path)


def test_version_1_checkpoint_resumes(tmp_path):
    path = Path(shutil.copy(Path(__file__).parent / "fixtures" / "checkpoint-v1.safetensors", tmp_path))
    steps = []
    resumed, trained = train_scalars(3.0, RECIPE, checkpoint=path, on_step=steps.append)
    expected_model, expected = train_scalars(3.0, RECIPE)
    assert steps == [4, 5, 6]
    assert trained.loss_curve == pytest.approx(expected.loss_curve)
    torch.testing.assert_close(resumed.state_dict(), expected_model.state_dict())


def train_token_mlp(optimizer, **options):
    torch.manual_seed(0)
    model, tokens = create_mixer("mlp:max_len=3", 2), torch.randn(4, 3, 2)
    recipe = Recipe(6, 0.02, optimizer)
    return train_model(model, recipe, loss=lambda model, _: (model(tokens) - tokens).square().mean(), **options)[0]


@pytest.mark.parametrize(("version", "optimizer", "other"), [(1, "muon-linear", "muon"), (2, "muon", "muon-linear")])
def test_stored_muon_checkpoint_resumes_only_with_its_own_rule(tmp_path, version, optimizer, other):
    path = Path(shutil.copy(Path(__file__).parent / "fixtures" / f"checkpoint-v{version}-muon.safetensors", tmp_path))
    with pytest.raises(UsageError, match=f'optimizer was "{optimizer}" and is now "{other}"'):
        train_token_mlp(other, checkpoint=path)
    steps = []
    resumed = train_token_mlp(optimizer, checkpoint=path, on_step=steps.append)
    assert steps == [4, 5, 6]
    torch.testing.assert_close(resumed.state_dict(), train_token_mlp(optimizer).state_dict())


@pytest.mark.parametrize(("size", "processes"), [(2, 2), (7, 2), (7, 3), (9, 8)])
def test_weighted_shards_give_batch_mean(size, processes):
    values = torch.randn(size)
    shards = [shard_batch({"x": [values]}, rank, processes) for rank in range(processes)]
    assert torch.equal(torch.cat([shard["x"][0] for shard, _ in shards]), values)
    torch.testing.assert_close(
        sum(shard["x"][0].mean() * weight for shard, weight in shards) / processes, values.mean()
    )


def test_preloaded_shard_is_weighted_and_its_size_is_checked():
    samples = torch.ones(3)
    assert shard_batch(Shard(samples, batch_size=5), 1, 2) == (samples, 1.2)
    with pytest.raises(UsageError, match="has 3 samples, expected 2"):
        shard_batch(Shard(samples, batch_size=5), 0, 2)


@pytest.mark.parametrize("batch", [(torch.ones(4), torch.ones(5)), torch.ones(()), SimpleNamespace(x=torch.ones(4))])
def test_shard_batch_rejects_inconsistent_first_axis(batch):
    with pytest.raises(UsageError, match="batch as first axis"):
        shard_batch(batch, 0, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "cuda"}, "no CUDA device"), ({"device": "gpu"}, "Unknown device"), ({"precision": "bf"}, "'bf16'")],
)
def test_invalid_device_or_precision_is_rejected(monkeypatch, options, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match=message):
        create_accelerator(**options)


def test_world_size_without_local_rank_is_rejected(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="LOCAL_RANK is unset"):
        create_accelerator("cpu")
