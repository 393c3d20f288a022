"""A tiny experiment for the tests of the shared loop."""

import io
from typing import NamedTuple

import torch
from rich.console import Console
from safetensors.torch import load_file, save, save_file
from torch import nn

from tokenmixers.experiments.recipe import Recipe
from tokenmixers.experiments.study import Study
from tokenmixers.experiments.training import create_accelerator, train

ARMS = [{"mixer": mixer, "seed": 0} for mixer in ("a", "nan", "b")]


class Killed(BaseException):
    pass


class Batch(NamedTuple):
    inputs: torch.Tensor
    extra: dict


class ToyModel(nn.Module):
    """With `noisy`, it has dropout and running statistics. `idle` never gets a gradient."""

    def __init__(self, seed=0, noisy=True):
        super().__init__()
        torch.manual_seed(seed)
        middle = [nn.BatchNorm1d(16), nn.Dropout(0.3)] if noisy else []
        self.layers = nn.Sequential(nn.Linear(4, 16), *middle, nn.Tanh(), nn.Linear(16, 1))
        self.idle = nn.Linear(2, 2)
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.layers(x)


def create_batch(step, size=7):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(step))
    return Batch(inputs, {"targets": inputs.sum(1, keepdim=True).sin()})


def compute_loss(model, batch):
    return (model(batch.inputs) + model.offset - batch.extra["targets"]).square().mean()


def compute_nan_loss(model, batch):
    return compute_loss(model, batch) * float("nan")


def create_kill_callback(steps):
    def kill_training(done):
        if done == steps:
            raise Killed

    return kill_training


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def open_study(out, arms=ARMS, fixed=None, precision="no"):
    console = Console(file=io.StringIO(), width=200)
    return Study(out, "toy", fixed or {"steps": 2}, arms, create_accelerator("cpu", precision), console)


def run_study(out, on_step=lambda done: None, **options):
    """One shared training, then two stages in each arm. The arm "nan" diverges in its second."""
    recipe = Recipe(steps=2, learning_rate=0.01)
    with open_study(out, **options) as study:

        def train_model(model, checkpoint, loss=compute_loss):
            return train(model, create_batch, loss, recipe, study.accelerator, checkpoint, on_step)

        if study.pending:
            base = ToyModel()
            train_model(base, study.shared_checkpoint("base"))
        for arm in study.pending:
            with study.arm(arm) as directory:
                model = ToyModel()
                model.load_state_dict(base.state_dict())
                torch.manual_seed(ord(arm["mixer"][0]) + arm["seed"])
                train_model(model, study.checkpoint(directory, "first"))
                trained = train_model(
                    model, study.checkpoint(directory), compute_nan_loss if arm["mixer"] == "nan" else compute_loss
                )
                if study.is_main:
                    save_file(model.state_dict(), directory / "model.safetensors")
                    study.add(arm, [{"rate": rate, "curve": trained.loss_curve} for rate in (1, 2)])
        study.finish()
    return study


def read_directory(directory):
    def read_file(path):
        if path.name == "base.safetensors":  # It stays after the study, and its metadata holds a time.
            return save(load_file(path))
        return path.is_file() and path.read_bytes()

    return {path.relative_to(directory).as_posix(): read_file(path) for path in directory.rglob("*")}
