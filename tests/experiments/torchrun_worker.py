"""Started by torchrun from test_experiment_distributed.py. Each rank has a directory, as if on its own machine."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from toy_study import (
    ARMS,
    Killed,
    ToyModel,
    compute_loss,
    compute_nan_loss,
    create_batch,
    create_kill_callback,
    open_study,
    run_study,
)

from tokenmixers.errors import UsageError
from tokenmixers.experiments.recipe import Recipe
from tokenmixers.experiments.training import create_accelerator, loop, train


class SgdRecipe(Recipe):
    """Unlike Adam, SGD exposes a wrongly scaled gradient."""

    def create_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.learning_rate)


RECIPES = {"sgd": SgdRecipe(8, 0.1, max_grad_norm=1e9), "adamw": Recipe(8, 0.01, max_grad_norm=0.1)}


def capture_error(function):
    try:
        function()
    except (UsageError, Killed) as error:
        return f"{type(error).__name__}: {error}"


def main(directory):
    accelerator = create_accelerator("cpu" if torch.cuda.is_available() else "auto")
    rank = accelerator.process_index
    directory = directory / str(rank)
    directory.mkdir()
    loop.CHECKPOINT_SECONDS = 0
    observations = {"sizes": [], "draws": []}

    def train_model(
        name, model, loss=compute_loss, batches=create_batch, recipe=RECIPES["adamw"], precision="no", **options
    ):
        observations[name] = train(model, batches, loss, recipe, create_accelerator("cpu", precision), **options)
        save_file(model.state_dict(), directory / name)

    def record_and_compute_loss(model, batch):
        observations["sizes"].append(len(batch.inputs))
        observations["draws"].append(torch.rand(()).item())
        return compute_loss(model, batch)

    for name, recipe in RECIPES.items():
        train_model(name, ToyModel(seed=rank, noisy=False), record_and_compute_loss, recipe=recipe)
    for precision in ("no", "fp16"):
        resumed = partial(
            train_model, f"resumed-{precision}", precision=precision, checkpoint=directory / f"state-{precision}"
        )
        train_model(f"uninterrupted-{precision}", ToyModel(), precision=precision)
        assert capture_error(partial(resumed, ToyModel(), on_step=create_kill_callback(3)))
        resumed(ToyModel())
    observations["small batch"] = capture_error(
        lambda: train_model("", ToyModel(), batches=partial(create_batch, size=1))
    )
    observations["nan in one"] = capture_error(
        lambda: train_model("", ToyModel(), compute_nan_loss if rank == 1 else compute_loss)
    )

    observations["uninterrupted"] = run_study(directory / "uninterrupted").results
    for name in ("resumed", "killed"):
        assert capture_error(partial(run_study, directory / name, on_step=create_kill_callback(1)))
    assert capture_error(lambda: run_study(directory / "resumed", on_step=create_kill_callback(1)))
    observations["resumed"] = run_study(directory / "resumed").results
    observations["changed"] = capture_error(lambda: run_study(directory / "uninterrupted", fixed={"steps": 3}))
    observations["unequal"] = capture_error(lambda: run_study(directory / "unequal", fixed={"data": rank}))
    with open_study(directory / "measured", ARMS[:1]) as study:
        with study.arm(ARMS[0]):
            if study.is_main:
                study.add(ARMS[0], [{"score": float("nan")}])
        observations["failures"] = study.results["failures"]

    accelerator.wait_for_everyone()
    if rank > 0:
        observations["main gone"] = capture_error(accelerator.wait_for_everyone)
    (directory / "observations.json").write_text(json.dumps(observations))
    os._exit(0)  # Exit without closing the process group, as a crash would.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
